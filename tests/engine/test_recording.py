import json
import os
import signal
import time
import xml.etree.ElementTree as ET
from collections import Counter

import pytest

from tests.support.toy import started, toy_project

BOTH = pytest.mark.parametrize("workers", ["0", "2"])
MIXED = [
    "good",
    {"id": "wrong", "does": "fail"},
    {"id": "infra", "does": "infra_error"},
    {"id": "bug", "does": "raise"},
    {"id": "gpu", "does": "unsupported_capability"},
]
VARYING = {"startedAt", "endedAt", "elapsedMs", "agentMs", "runId"}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def lines(project, name):
    return [json.loads(line) for line in (project.path / name).read_text().splitlines()]


@pytest.mark.slow
@BOTH
def test_statuses_reach_pytest_junit_and_the_run_directory(project, workers):
    options = toy_project(project, MIXED)
    done = project.pytest(*options, "--kbench-run-dir=run", "--junitxml=junit.xml", "-n", workers)
    assert done.code == 1
    assert "1 failed, 1 passed, 1 skipped, 2 errors" in done.out
    assert "unresolved: wrong answer\nartifacts: run/instances/wrong" in done.out
    assert "pytest_kbench/" not in done.out
    cases = ET.parse(project.path / "junit.xml").findall(".//testcase")
    assert Counter(child.tag for case in cases for child in case) == {"failure": 1, "error": 2, "skipped": 1}
    assert [line["instanceId"] for line in lines(project, "run/output.jsonl")] == ["good", "wrong"]
    assert [line["instanceId"] for line in lines(project, "run/output_errors.jsonl")] == [
        "bug",
        "gpu",
        "infra",
    ]
    summary = project.json("run/summary.json")
    assert [summary[key] for key in ("planned", "scored", "passed", "passRate")] == [5, 2, 1, 0.5]
    assert "KeyError" in project.results()["bug"]["error"]["stack"]


@pytest.mark.slow
def test_the_run_is_the_same_with_and_without_workers(project):
    options = toy_project(project, MIXED)
    runs = []
    for workers in "02":
        project.pytest(*options, f"--kbench-run-dir={workers}", "--kbench-attempts=2", "-n", workers)
        folder = project.path / workers
        files = sorted(str(file.relative_to(folder)) for file in folder.rglob("*"))
        output = lines(project, f"{workers}/output.jsonl") + lines(project, f"{workers}/output_errors.jsonl")
        runs.append((files, [{k: v for k, v in line.items() if k not in VARYING} for line in output]))
    assert runs[0] == runs[1]
    assert len(runs[0][1]) == 10


@pytest.mark.slow
def test_a_crashed_worker_is_an_error_that_resume_runs_again(project):
    options = toy_project(project, ["a", {"id": "b", "does": "kill"}, "c", "d"])
    done = project.pytest(*options, "--kbench-run-dir=run", "-n2")
    assert done.code == 1
    assert "3 passed, 1 error" in done.out
    assert project.results()["b"]["failureKind"] == "worker_crash"
    project.write("mended", "")
    assert project.pytest("--kbench-resume=run").code == 0
    assert project.results()["b"]["retries"] == 1
    assert project.json("run/instances/b/retries/1/result.json")["status"] == "infra_error"
    assert not (project.path / "run/output_errors.jsonl").exists()


@pytest.mark.slow
@BOTH
def test_kill_then_resume_repeats_no_finished_trial(project, workers):
    rows = ["a", {"id": "b", "does": "fail"}, {"id": "c", "does": "hang"}, {"id": "d", "does": "hang"}, "e"]
    options = [*toy_project(project, rows), "--kbench-run-dir=run", "-n", workers]
    with project.start("pytest", *options, start_new_session=True) as process:
        try:
            wait_for(
                lambda: {"a", "b"} <= project.results().keys() and ("c", "oracle", 1) in started(project)
            )
            busy = project.pytest("--kbench-resume=run")
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    assert (busy.code, "another process is writing" in busy.err) == (4, True), busy
    project.write("mended", "")
    done = project.pytest("--kbench-resume=run", "-n", workers)
    assert project.statuses() == {"a": "ok", "b": "unresolved", "c": "ok", "d": "ok", "e": "ok"}, done
    assert done.code == 1  # the whole run counts, not this session's part
    tries = Counter(id for id, _, _ in started(project))
    assert (tries["a"], tries["b"]) == (1, 1)
    assert project.json("run/summary.json")["missing"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_is_summarized_and_fails(project, signum):
    options = toy_project(project, ["a", {"id": "b", "does": "hang"}])
    restore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with project.start("pytest", *options, "--kbench-run-dir=run", **restore) as process:
        wait_for(lambda: len(started(project)) == 2)
        process.send_signal(signum)
        out, _ = process.communicate(timeout=60)
    assert process.returncode == 2
    assert b"pytest --kbench-resume=run" in out
    assert project.json("run/summary.json")["missing"] == 1


@pytest.mark.slow
def test_resume_of_several_runs_and_of_a_whole_one(project):
    options = toy_project(project, ["a", {"id": "b", "does": "infra_error"}])
    project.pytest(*options, "--kbench-harness=oracle", "--kbench-harness=nop", "--kbench-run-dir=run")
    project.write("mended", "")
    assert project.pytest("--kbench-resume=run/toy-oracle").code == 0
    assert project.statuses("run/toy-nop")["b"] == "infra_error"
    project.pytest("--kbench-resume=run", "-n2")
    assert project.statuses("run/toy-nop") == {"a": "unresolved", "b": "unresolved"}
    assert len(started(project)) == 6
    for workers in "02":
        assert project.pytest("--kbench-resume=run/toy-oracle", "-n", workers).code == 0
    assert len(started(project)) == 6


@pytest.mark.slow
def test_a_run_is_never_overwritten_or_mixed(project):
    options = toy_project(project, ["a", {"id": "b", "does": "infra_error"}])
    project.pytest(*options, "--kbench-run-dir=run")
    before = project.results()

    def refused(*args):
        done = project.pytest(*args)
        assert done.code == 4, done
        return done.err

    assert "already holds a run" in refused(*options, "--kbench-run-dir=run")
    assert "is a run of toy oracle" in refused("--kbench-resume=run", "--kbench-harness=nop")
    assert "the timeout of" in refused("--kbench-resume=run", "--kbench-timeout=5")
    assert "has no run.json" in refused("--kbench-resume=elsewhere")
    project.write("toy.json", '[{"id": "a"}, {"id": "b"}]')
    assert "the dataset digest of" in refused("--kbench-resume=run")
    assert project.results() == before


def test_a_run_with_nothing_scored_is_never_exit_0(project):
    assert project.pytest(*toy_project(project, [{"id": "a", "does": "unsupported_capability"}])).code == 1


@pytest.mark.slow
@BOTH
def test_provider_errors_in_a_row_stop_the_run(project, workers):
    rows = [{"id": f"t{n:02}", "does": "provider_error", "sleep": 0.11} for n in range(30)]
    done = project.pytest(*toy_project(project, rows), "--kbench-run-dir=run", "-n", workers)
    assert done.code == 2
    assert "5 provider errors in a row" in done.out
    assert project.json("run/summary.json")["missing"] >= 20


@pytest.mark.slow
@BOTH
def test_a_rerun_plugin_retries_errors_alone(project, workers):
    options = toy_project(project, [{"id": "wrong", "does": "fail"}, {"id": "infra", "does": "infra_error"}])
    done = project.pytest(
        *options, "--kbench-run-dir=run", "-p", "rerunfailures", "--reruns=2", "-n", workers
    )
    assert Counter(id for id, _, _ in started(project)) == {"wrong": 1, "infra": 3}, done
    assert project.results()["infra"]["retries"] == 2
    assert project.json("run/summary.json")["total"] == 2


def test_a_projects_short_test_timeout_does_not_apply(project):
    options = toy_project(project, [{"id": "a", "sleep": 0.3}])
    assert project.pytest(*options, "-p", "timeout", "--timeout=0.05").code == 0


def test_secrets_and_escapes_stay_out_of_files_and_the_terminal(project):
    secret = "canary-0123456789"
    rows = [{"id": "a\x1b[2J\n::error::x", "does": "fail", "says": f"my key is {secret}"}]
    options = [*toy_project(project, rows), "--kbench-run-dir=run", f"--kbench-env=MY_API_KEY={secret}"]
    done = project.pytest(*options)
    assert [result["finalText"] for result in project.results().values()] == ["my key is [redacted]"]
    assert not [f for f in (project.path / "run").rglob("*") if f.is_file() and secret in f.read_text()]
    assert "\x1b" not in done.out
    assert "\n::error::" not in done.out


@pytest.mark.slow
def test_the_result_hook_sees_each_result(project):
    extra = """
def pytest_kbench_result(result, run_dir):
    with open(HERE / "seen", "a") as seen:
        print(result.instance_id, result.status, run_dir.name, file=seen)
"""
    project.pytest(*toy_project(project, ["a", "b"], extra), "--kbench-run-dir=run", "-n2")
    assert sorted((project.path / "seen").read_text().splitlines()) == ["a ok run", "b ok run"]
