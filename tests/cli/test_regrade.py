from pathlib import Path

import pytest

from pytest_kbench import ScriptedModel
from pytest_kbench.system.files import digest_paths
from tests.support.scenarios import RUN, asking, scenario, verdict
from tests.support.swe import FIX, TARGET, artifact, run_scripts, sample_row, write_rows
from tests.support.toy import toy_project


@pytest.mark.slow
def test_regrade_grades_the_stored_patches_and_keeps_the_agents_facts(project, tmp_path):
    usage = '{"schema_version": "1.0", "instance_id": "x", "prompt_tokens": 7, "completion_tokens": 2}'
    scripts = {
        "fixed": rf"""{FIX}; printf '\0\377' >blob; printf '\351\r\n' >text; echo said
                      echo '{usage}' >"$OUTPUT_DIR/trajectory.json" """,
        "misgraded": FIX,
        "errored": FIX,
        "crashed": "exit 3",
        "huge": "truncate -s 300M textkit/slug.py",
    }
    scripts = {id: f"echo >>{tmp_path}/calls\n{script}" for id, script in scripts.items()}
    broken = {
        "misgraded": sample_row("misgraded", FAIL_TO_PASS=[f"{TARGET}_typo"]),
        "errored": sample_row("errored", test_command="no-such-test-runner"),
    }
    before = run_scripts(project, scripts, "--kbench-attempts=1", rows=broken)
    untouched = digest_paths([project.path / "run"])
    write_rows(project, map(sample_row, [*scripts, "never-run"]))

    done = project.kbench("regrade", "run", "--run-dir=again", "--", "-n2")

    assert done.code == 0, done
    assert "errored: benchmark_error -> ok\nmisgraded: benchmark_error -> ok\n2 changed" in done.out
    assert "3/5 passed in the new run" in done.out
    after = project.results("again")
    assert project.statuses("again") == project.statuses() | {"misgraded": "ok", "errored": "ok"}
    assert (tmp_path / "calls").read_text() == "\n" * 5 and digest_paths([project.path / "run"]) == untouched
    for name in ("patch", "usage", "finalText", "harness", "agentMs"):
        assert after["fixed"][name] == before["fixed"][name]
    assert artifact(after["fixed"], "runner.stdout.txt").read_text() == "said\n"
    files = [Path(file["path"]) for result in after.values() for file in result.get("artifacts", ())]
    assert all(file.is_file() and file.is_relative_to(project.path / "again") for file in files)
    info, old = project.json("again/run.json"), project.json("run/run.json")
    assert info["derivedFrom"] == str(project.path / "run") and info["dataset"] != old["dataset"]
    assert all(info[name] == old[name] for name in ("harnessName", "harnessVersion", "planned"))
    summary = project.json("again/summary.json")
    assert (summary["passed"], summary["scored"], summary["benchmarkResult"]["resolved"]) == (3, 5, 3)


@pytest.mark.slow
def test_a_regrade_of_a_masked_patch_is_flagged(project):
    project.write(".env", "POSTGRES_PASSWORD=postgres\nDB=mysql://shop:madeup1234567@db\n")
    # The first release stored the last of these, with no flag.
    notes = {"word": "postgres", "secret": "madeup1234567", "earlier": "[redacted]"}
    run_scripts(project, {id: f"{FIX}; echo '{note}' >note" for id, note in notes.items()})
    assert project.kbench("regrade", "run", "--run-dir=again").code == 0
    for run, flagged in (("run", {"secret"}), ("again", {"secret", "earlier"})):
        results = project.results(run)
        assert "+postgres" in results["word"]["patch"] and "+[redacted]" in results["secret"]["patch"]
        flags = {(id, flag["kind"]) for id, result in results.items() for flag in result["integrity"]}
        assert flags == {(id, "secret_masked") for id in flagged}


def test_regrade_keeps_attempts_and_the_oracles_label_and_never_overwrites(project):
    options = ("--kbench-limit=1", "--kbench-attempts=2", "--kbench-sandbox=local", "--kbench-run-dir=run")
    project.pytest("--kbench-benchmark=swe", *options)
    project.write(
        "pytest.ini", "[pytest]\nkbench_model = openai/x\nkbench_instance = *ledger*\nkbench_limit = 1\n"
    )
    done = project.kbench("regrade", "run", "--run-dir=again")
    assert done.code == 0, done
    assert project.statuses("again") == {"sample__textkit-1": "ok", "sample__textkit-1#2": "ok"}
    assert project.json("again/run.json")["oracle"]
    refused = project.kbench("regrade", "run", "--run-dir=again")
    assert refused.code == 1 and "already holds a run" in refused.err


ECHO = """
import json, pathlib, pytest
from pytest_kbench import Benchmark, Dataset, Instance, SandboxSpec, Task, Verdict

HERE = pathlib.Path(__file__).parent

class Echo(Benchmark):
    def __init__(self, settings): pass

    def load(self, dataset):
        return Dataset(name="echo", kind="path", digest="1", instances=[Instance(id=id) for id in "ab"])

    def run(self, trial):
        with trial.agent_sandbox(SandboxSpec()):
            said = trial.run_agent(Task(instruction=trial.instance_id, timeout_s=60)).final_text
        trial.files.write("artifacts/wanted.txt", wanted := (HERE / "wanted").read_text())
        return Verdict(passed=said == wanted)

def agent(instruction):
    with open(HERE / "agent.log", "a") as log:
        log.write(instruction)
    return instruction

@pytest.fixture
def kbench_harness():
    return agent

def pytest_kbench_benchmarks():
    return {"echo": Echo}

def pytest_kbench_result(result, run_dir):
    with open(HERE / f"{run_dir.name}.log", "a") as log:
        log.write(f"{result.instance_id}={result.status} ")
"""


def test_a_projects_benchmark_is_graded_again_with_its_hooks_and_without_its_agent(project):
    project.write("conftest.py", ECHO)
    project.write("wanted", "a")
    project.pytest("--kbench-benchmark=echo", "--kbench-run-dir=run")
    project.write("wanted", "b")

    done = project.kbench("regrade", "run", "--run-dir=again")

    assert (done.code, (project.path / "again.log").read_text()) == (0, "a=unresolved b=ok "), done
    assert (project.path / "agent.log").read_text() == "ab"
    assert [file.read_text() for file in project.path.glob("again/instances/a/artifacts/*.txt")] == ["b"]
    assert project.results("again")["a"]["harness"] == project.results()["a"]["harness"]
    assert project.kbench("judge", "run").code == 1
    assert project.kbench("judge", "run", "--", "--kbench-min-pass-rate=0.5").code == 0


def test_a_grader_that_reads_the_workspace_is_an_error_and_no_failure(project):
    project.pytest(*toy_project(project, ["a", {"id": "b", "does": "infra_error"}]), "--kbench-run-dir=run")
    done = project.kbench("regrade", "run", "--run-dir=again")
    after = project.results("again")
    assert (done.code, after["a"]["status"], after["a"]["failureKind"]) == (
        1,
        "benchmark_error",
        "workspace_gone",
    )
    assert after["b"] == project.results()["b"]


def test_work_that_is_never_stored_is_refused(project):
    project.pytest("--kbench-benchmark=tau", "--kbench-limit=1", "--kbench-run-dir=run")
    done = project.kbench("regrade", "run", "--run-dir=again")
    assert done.code == 1 and "live session" in done.err and not (project.path / "again").exists()


def test_the_cost_cap_counts_the_judge_and_not_the_stored_agent(project):
    for id in "abc":
        scenario(
            project,
            id,
            asking("agent"),
            criteria="Good.",
        )
    prices = "kbench_option =\n  price.agent=9000,0\n  price.judge=400,0\n  judge.model=openai/judge\n"
    project.write("pytest.ini", f"[pytest]\n{prices}")
    with ScriptedModel([verdict("pass")]) as model:
        assert project.pytest(*RUN, env=model.env("openai")).code == 0
        project.write("pytest.ini", f"[pytest]\nkbench_max_cost = 0.5\n{prices}")
        done = project.kbench("judge", "run", "--run-dir=again", env=model.env("openai"))
    assert (done.code, project.statuses("again")) == (1, {"a": "ok", "b": "ok"})
    assert project.results("again")["a"]["usage"]["costUsd"] == 9
