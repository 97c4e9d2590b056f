import json
import os

import pytest

from pytest_kbench.benchmarks.tb2.guard import call, read_report
from pytest_kbench.records.sandbox import Command
from pytest_kbench.system.process import run_process
from tests.support.harbor_tasks import SOLVED_IF_DONE, outcomes, run_tasks, why, write_task

LOCAL = "--kbench-sandbox=local"
NO_REWARD = ("benchmark_error", "no_valid_reward")
FAILED = ("unresolved", "tests_failed")
PASSED = ("ok", None)


def reward(text, name="reward.txt"):
    return f"printf '%s' '{text}' > \"$logs/{name}\"\n"


@pytest.mark.slow
def test_the_oracle_passes_every_sample_and_nop_none(project):
    done = project.pytest(
        "--kbench-benchmark=tb2",
        LOCAL,
        "--kbench-harness=oracle",
        "--kbench-harness=nop",
        "--kbench-run-dir=run",
    )
    statuses = {
        json.loads(run.read_text())["harness"]: list(project.statuses(run.parent).values())
        for run in project.path.glob("run/*/run.json")
    }
    assert statuses == {"oracle": ["ok"] * 6, "nop": ["unresolved"] * 6}, done
    assert "test_counts_by_path" in done.out and "terminal-bench@2.0" in done.out


@pytest.mark.slow
def test_what_each_reward_means(project):
    ctrf = {
        "results": {"tests": [{"name": "a", "status": "passed"}, {"name": "t.py::b", "status": "failed"}]}
    }
    cases = {
        "exit-code-ignored": (reward("1") + "exit 1", PASSED),
        "as-on-windows": (reward("\ufeff1.0\r\n"), PASSED),
        "above-one": (reward("7"), PASSED),
        "partial": (reward("0.5"), FAILED),
        "json-first": (reward("0") + reward('{"reward": 1,\n "speed": 0.2}', "reward.json"), PASSED),
        "json-all-keys": (reward('{"style": 1, "tests": 0}', "reward.json"), FAILED),
        "ctrf": (reward("0") + reward(json.dumps(ctrf), "ctrf.json"), FAILED),
        "log": (reward("0") + r"printf '\377\nFAILED t.py::c - assert 1\n' >&2", FAILED),
        "missing": ("echo oops", NO_REWARD),
        "empty": (reward(""), NO_REWARD),
        "word": (reward("PASS"), NO_REWARD),
        "nan": (reward("nan"), NO_REWARD),
        "infinite": (reward("inf"), NO_REWARD),
        "huge": ('yes 1 | head -c 99999 > "$logs/reward.txt"', NO_REWARD),
        "bare-json": (reward("1", "reward.json"), NO_REWARD),
        "no-keys": (reward("{}", "reward.json"), NO_REWARD),
        "text-value": (reward('{"reward": "1"}', "reward.json"), NO_REWARD),
        "no-download": (
            "echo 'curl: (6) Could not resolve host: example.com'\n" + reward("0"),
            ("infra_error", "verifier_download_failed"),
        ),
        "no-package-lists": (
            "echo \"E: Package 'curl' has no installation candidate\"\n" + reward("0"),
            ("infra_error", "verifier_download_failed"),
        ),
        "own-service-down": (
            "echo 'curl: (7) Failed to connect to localhost port 1'\n" + reward("0"),
            FAILED,
        ),
        "tests-ran-anyway": ("echo 'curl: (6) No host'; echo 'Ran 2 tests in 0s'\n" + reward("0"), FAILED),
    }
    for name, (test, _) in cases.items():
        write_task(project.path / "tasks" / name, test=test)
    done = run_tasks(project, LOCAL, "--kbench-harness=nop")
    assert outcomes(project) == {name: expected for name, (_, expected) in cases.items()}, done
    results = project.results()
    assert results["partial"]["benchmarkResult"]["reward"] == 0.5
    assert results["json-first"]["metrics"] == {"reward": 1, "speed": 0.2}
    assert results["ctrf"]["benchmarkResult"]["failedTests"] == ["t.py::b"]
    assert why(results["log"]) == "reward 0, 1 failed:\n  t.py::c"
    assert "'PASS', not a number" in why(results["word"])
    assert not any(result["integrity"] for result in results.values())
    [log] = [file for file in results["missing"]["artifacts"] if file["kind"] == "verifier-log"]
    assert (project.path / "run" / log["relativePath"]).read_text() == "oops\n"


@pytest.mark.slow
def test_each_phase_has_its_own_limit(project):
    tasks = project.path / "tasks"
    write_task(tasks / "agent", toml="[agent]\ntimeout_sec = 0.1", solve="sleep 60")
    write_task(tasks / "late-but-done", toml="[agent]\ntimeout_sec = 1", solve=": > done; sleep 60")
    write_task(tasks / "verifier", toml="[verifier]\ntimeout_sec = 0.1", test=reward("1") + "sleep 60")
    slow = "[verifier]\ntimeout_sec = 1"
    write_task(
        tasks / "mirror", toml=slow, test=": apt-get; echo 'Get:1 http://example.invalid curl'; sleep 60"
    )
    write_task(
        tasks / "after-mirror", toml=slow, test=": apt-get; printf 'Get:1 http://a\\nDone\\n'; sleep 60"
    )
    health = "[environment.healthcheck]\ninterval_sec = 0\n"
    write_task(tasks / "health", toml=health + "command = 'sleep 60'\ntimeout_sec = 0.1\nretries = 1")
    write_task(tasks / "healthy-later", toml=health + "command = 'echo >> n; [ $(wc -l < n) -eq 3 ]'")
    write_task(tasks / "unhealthy", toml=health + "command = 'echo >> n; [ $(wc -l < n) -eq 4 ]'")
    run_tasks(project, LOCAL, "--kbench-timeout-multiplier=2")
    results = project.results()
    assert project.statuses() == {
        "agent": "timeout",
        "late-but-done": "ok",
        "verifier": "unresolved",
        "mirror": "infra_error",
        "after-mirror": "unresolved",
        "health": "infra_error",
        "healthy-later": "ok",
        "unhealthy": "infra_error",
    }
    assert results["late-but-done"]["agentStatus"] == "timeout"
    for name, phase in {
        "agent": "agent phase",
        "verifier": "verifier phase",
        "health": "health check",
    }.items():
        assert f"the {phase} passed its limit of 0.2 s" in why(results[name])


def test_variables_files_and_artifacts(project):
    tasks = project.path / "tasks"
    write_task(
        tasks / "variables",
        toml="""
            [environment.env]
            EVERYWHERE = "${UNSET_ON_HOST:-fallback}"
            [solution.env]
            SOLVER = "${FROM_HOST}"
            [verifier.env]
            GRADER = "${FROM_HOST}"
        """,
        dockerfile="FROM a\nENV PATH=/extra:$PATH EVERYWHERE=image",
        solve='echo "$EVERYWHERE,$SOLVER,$GRADER" > seen',
        test='cat seen; echo "$EVERYWHERE,$SOLVER,$GRADER,${PATH%%:*}"\n' + reward("1"),
    )
    write_task(tasks / "unset", toml='[verifier.env]\nA = "${UNSET_ON_HOST}"')
    write_task(
        tasks / "artifacts",
        toml='artifacts = ["/app/done", "/none", {source = "/app/out", destination = "kept", exclude = ["*.tmp"]}]',
        solve='mkdir out; touch done out/a.txt out/b.tmp "$logs/../artifacts/c" "$logs/../agent/d"',
    )
    write_task(
        tasks / "image-only",
        toml='[environment]\ndocker_image = "a"\nworkdir = "/srv"',
        dockerfile=None,
        files={"environment/seed": ""},
        solve="[[ $PWD == */srv ]] && mv seed done",
    )
    write_task(tasks / "copies-host-file", dockerfile="FROM a\nCOPY ../tests /app/")
    windows = f"\ufeff#!/bin/bash\nlogs=$KBENCH_ROOT/logs/verifier\n{SOLVED_IF_DONE}\n".replace("\n", "\r\n")
    write_task(tasks / "saved-on-windows", files={"tests/test.sh": windows})
    write_task(tasks / "shebang", files={"solution/solve.sh": "#!/usr/bin/env python3\nopen('done', 'w')"})
    done = run_tasks(project, LOCAL, env={"FROM_HOST": "a-private-value"})
    assert {id: it for id, it in outcomes(project).items() if it != PASSED} == {
        "unset": ("infra_error", "missing_variable"),
        "copies-host-file": ("benchmark_error", "broken_task"),
    }, done
    instances = project.path / "run/instances"
    log = (instances / "variables/artifacts/verifier.log").read_text()
    assert log == "fallback,[redacted],\nfallback,,[redacted],/extra\n"
    kept = instances / "artifacts/artifacts"
    assert {str(file.relative_to(kept)) for file in kept.rglob("*") if file.is_file()} == {
        *("manifest.json", "verifier.log", "task/app/done", "task/kept/a.txt"),
        *("logs/verifier/reward.txt", "logs/artifacts/c", "logs/agent/d"),
    }


def test_what_cannot_run_here_is_reported_for_each_task(project):
    features = {
        "GPUs": {"toml": "[environment]\ngpus = 1"},
        "Windows": {"toml": "[environment]\nos = 'Windows'"},
        "a verifier without tests/test.sh": {
            "toml": "[verifier.environment]",
            "files": {"tests/test.sh": None},
        },
        "its own file system": {},
    }
    for number, how in enumerate(features.values()):
        write_task(project.path / f"tasks/{number}", anywhere=False, **how)
    write_task(project.path / "tasks/plain")
    done = run_tasks(project, LOCAL)
    results = project.results()
    assert results["plain"]["status"] == "ok", done
    for number, feature in enumerate(features):
        assert results[str(number)]["status"] == "unsupported_capability"
        assert f"needs {feature}" in why(results[str(number)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"toml": "[agent]\ntimeout = 5"}, "b/task.toml: unknown key 'agent.timeout'"),
        ({"toml": "[task]\nname = 'a'"}, "the id 'a' is used 2 times"),
        ({"dockerfile": "FROM a\nRUN true"}, "b/task.toml: metadata.kbench_runs_anywhere"),
    ],
)
def test_a_broken_task_stops_the_run_before_it_starts(project, other, message):
    write_task(project.path / "tasks/a")
    write_task(project.path / "tasks/b", **other)
    done = run_tasks(project, LOCAL)
    assert (done.code, project.results()) == (4, {})
    assert message in done.err and "Traceback" not in done.text


STAND_IN = """
import contextlib, dataclasses
from pytest_kbench.sandboxes.local import Local

class Cloud(Local):
    name, isolation = "cloud", "remote"

    @contextlib.contextmanager
    def start(self, spec):
        assert (spec.task_dir / "task.toml").is_file()
        with super().start(spec) as sandbox:
            run = sandbox.exec
            sandbox.exec = lambda command: dataclasses.replace(
                done := run(command), out_of_memory=done.exit_code == 137
            )
            yield sandbox

def pytest_kbench_sandboxes():
    return {"cloud": Cloud}
"""


def test_a_remote_sandbox_takes_compose_and_may_run_out_of_memory(project):
    project.write("conftest.py", STAND_IN)
    compose = "services: {main: {}, cache: {image: redis}}"
    write_task(project.path / "tasks/compose", files={"environment/docker-compose.yaml": compose})
    write_task(project.path / "tasks/memory", test=reward("0") + "exit 137")
    done = run_tasks(project, "--kbench-sandbox=cloud")
    assert outcomes(project) == {"compose": PASSED, "memory": ("infra_error", "verifier_out_of_memory")}, done


@pytest.mark.parametrize(("kills", "seen"), [(3, False), (4, True)])
def test_a_kill_for_memory_is_seen_even_if_the_script_goes_on(tmp_path, kills, seen):
    counters = tmp_path / "memory.events"
    counters.write_text("max 0\noom_kill 3\n")
    script = f"printf 'max 9\\noom_kill {kills}\\n' > {counters}"
    command = Command(["verify", str(tmp_path), str(counters), "sh", "-c", script], 60)
    report = read_report(run_process(call("bash", command), base_env=os.environ).stderr)
    assert (bool(report["oom_kill"]), bool(report["end"])) == (seen, True)
