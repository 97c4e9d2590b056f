import json
import shutil

import pytest

from tests.support.toy import toy_project

VARYING = {"startedAt", "endedAt", "elapsedMs", "agentMs", "runId", "run_id", "ts", "latency"}


def contents(folder):
    """Every JSON file of a run, without times and with its own place taken out."""

    def steady(pairs):
        return {
            key: value for key, value in pairs if key not in VARYING and not key.endswith(("Ms", "Seconds"))
        }

    found = {}
    for file in sorted(path for path in folder.rglob("*") if path.is_file()):
        text = file.read_text().replace(str(folder), "RUN")
        documents = text.splitlines() if file.suffix == ".jsonl" else [text] if file.suffix == ".json" else []
        found[str(file.relative_to(folder))] = [
            json.loads(each, object_pairs_hook=steady) for each in documents
        ]
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("benchmark", "attempts"), [("swe", 1), ("tau", 3)])
def test_three_shards_merged_equal_the_unsharded_run(project, benchmark, attempts):
    options = [f"--kbench-benchmark={benchmark}", f"--kbench-attempts={attempts}", "--kbench-limit=4"]
    project.pytest(*options, "--kbench-run-dir=whole")
    for index in (1, 2, 3):
        project.pytest(*options, f"--kbench-shard={index}/3", f"--kbench-run-dir=elsewhere/{index}")
    shutil.move(project.path / "elsewhere", project.path / "downloads")
    done = project.kbench("merge", "downloads", "-o", "merged")
    assert done.code == 0, done
    assert len(project.results("merged")) == 4 * attempts
    assert contents(project.path / "merged") == contents(project.path / "whole")


@pytest.mark.slow
def test_missing_rerun_and_mixed_shards(project):
    options = toy_project(project, ["a", {"id": "b", "does": "infra_error"}, "c"])

    def shard(index, folder, *more):
        project.pytest(*options, f"--kbench-shard={index}/3", f"--kbench-run-dir={folder}", *more)

    shard(1, "shards/1")
    shard(2, "shards/2")
    project.write("mended", "")
    shard(2, "shards/2-again")
    done = project.kbench("merge", "shards", "-o", "merged")
    assert (done.code, "missing shards: 3/3" in done.err, "replaces the earlier" in done.err) == (
        2,
        True,
        True,
    )
    assert project.statuses("merged") == {"a": "ok", "b": "ok"}
    assert project.json("merged/summary.json")["missing"] == 1
    assert project.pytest("--kbench-resume=merged").code == 0
    assert len(project.results("merged")) == 3

    shard(3, "other-harness", "--kbench-harness=nop")
    shard(3, "other-selection", "--kbench-limit=2")
    for folder, message in [
        ("other-harness", "the harness is 'oracle'"),
        ("other-selection", "different selections"),
        ("nowhere", "holds no run directory"),
    ]:
        done = project.kbench("merge", "shards", folder, "-o", "refused")
        assert (done.code, message in done.err) == (1, True), done
    assert not (project.path / "refused").exists()
    assert "already holds a run" in project.kbench("merge", "shards", "-o", "merged").err


@pytest.mark.slow
def test_shards_of_a_matrix_merge_into_its_runs(project):
    options = [*toy_project(project, ["a", "b"]), "--kbench-harness=oracle", "--kbench-harness=nop"]
    for index in (1, 2):
        project.pytest(*options, f"--kbench-shard={index}/2", f"--kbench-run-dir=shards/{index}")
    assert project.kbench("merge", "shards", "-o", "merged").code == 0
    assert project.statuses("merged/toy-oracle") == {"a": "ok", "b": "ok"}
    assert project.statuses("merged/toy-nop") == {"a": "unresolved", "b": "unresolved"}


def harbor_job(project, job, *, planned=0, model="m"):
    """Gives a function that adds a trial."""

    def trial(name, minute, rewards, exception=None, own=None):
        stored = {
            "task_name": f"terminal-bench/{name}",
            "source": "terminal-bench",
            "started_at": f"2026-01-01T00:0{minute}:00Z",
            "finished_at": f"2026-01-01T00:0{minute}:30Z",
            "agent_info": {
                "name": "kbench-installed-agent",
                "model_info": {"name": model, "provider": "openai"},
            },
            "verifier_result": rewards and {"rewards": rewards},
            "exception_info": exception and {"exception_type": exception, "exception_message": "why"},
        }
        folder = f"{job}/{name}__{minute}"
        project.write(f"{folder}/result.json", json.dumps(stored))
        project.write(f"{folder}/verifier/test-stdout.txt", "log")
        if own:
            inner = {"benchmark": "tb2", "harness": "kode-agent-sdk", "status": own, "finalText": "bye"}
            project.write(f"{folder}/agent/instances/kbench-step/result.json", json.dumps(inner))

    files = {"job.log": "", "config.json": "{}", "result.json": json.dumps({"n_total_trials": planned})}
    for name, text in files.items():
        project.write(f"{job}/{name}", text)
    return trial


@pytest.mark.slow
def test_only_a_whole_rerun_by_the_same_agent_replaces_a_harbor_job(project):
    for job, model, names, minute in [
        ("first", "m", "ab", 1),
        ("again", "m", "ab", 2),
        ("other", "n", "ab", 3),
        ("part", "m", "a", 4),
    ]:
        for name in names:
            harbor_job(project, job, model=model)(name, minute, {"reward": minute - 1})
    assert project.kbench("merge", "first", "again", "-o", "run").code == 0
    assert project.statuses() == {"a": "ok", "b": "ok"}
    for job, message in [
        ("other", "openai/m and kbench-installed-agent openai/n"),
        ("part", "both hold 'a'"),
    ]:
        done = project.kbench("merge", "first", job, "-o", "refused")
        assert (done.code, message in done.err) == (1, True), done


def test_harbor_jobs_are_imported_with_the_agents_own_result(project):
    trial = harbor_job(project, "job", planned=10)
    trial("a", 1, {"reward": 1.0}, own="ok")
    trial("a", 2, {"reward": 1.0, "style": 0.5}, own="ok")
    trial("b", 3, {"reward": 0.0}, own="provider_error")
    trial("c", 4, {"reward": 0.0}, "AgentTimeoutError")
    trial("d", 5, None, "EnvironmentStartTimeoutError")
    trial("e", 6, None, "RewardFileNotFoundError")
    trial("f", 7, None, "NonZeroAgentExitCodeError")
    trial("g", 8, None, "ContextWindowExceededError")
    trial("h", 9, {"reward": 0.0}, "AgentAuthenticationError")
    done = project.kbench("merge", "job", "-o", "run")
    assert (done.code, "lacks 1 of its trials" in done.err) == (2, True), done
    metrics = project.json("run/summary.json")["metrics"]
    assert {name: (m["mean"], m["trials"]) for name, m in metrics.items()} == {
        "reward": (2 / 3, 3),
        "style": (0.5, 1),
    }
    assert project.statuses() == {
        "a": "ok",
        "a#2": "unresolved",
        "b": "provider_error",
        "c": "timeout",
        "d": "infra_error",
        "e": "benchmark_error",
        "f": "agent_error",
        "g": "agent_error",
        "h": "provider_error",
    }
    assert project.results()["a"]["finalText"] == "bye"
    assert project.json("run/run.json")["harness"] == "kode-agent-sdk"
    assert (project.path / "run/instances/a/artifacts/verifier.log").read_text() == "log"


@pytest.mark.slow
def test_resume_and_merge_refuse_a_changed_grader(project):
    graded = """
load = Toy.load
Toy.load = lambda *args: __import__("dataclasses").replace(load(*args), grader={"judge": os.environ["JUDGE"]})
"""
    toy = toy_project(project, [{"id": "a", "does": "infra_error"}, "b"], graded)
    for index, judge in ((1, "strict"), (2, "lenient")):
        project.pytest(*toy, f"--kbench-shard={index}/2", f"--kbench-run-dir=s/{index}", env={"JUDGE": judge})
    project.write("mended", "")
    resumed = project.pytest("--kbench-resume=s/1", env={"JUDGE": "lenient"})
    assert resumed.code == 4 and "the grader of" in resumed.err, resumed
    assert project.statuses("s/1") == {"a": "infra_error"}
    merged = project.kbench("merge", "s", "-o", "merged", env={"JUDGE": "strict"})
    assert merged.code != 0 and all(word in merged.err for word in ("grader", "strict", "lenient")), merged
    assert not (project.path / "merged/run.json").exists()
