import json

import pytest

from pytest_kbench import ScriptedModel
from pytest_kbench.benchmarks.sae.server import ExamOffice, serving
from pytest_kbench.cli.original.variables import read_variables
from tests.support.adapters import write_adapter
from tests.support.outside import REPOSITORY
from tests.support.toy import toy_project

RUN = ["benchmark", "run", "--run-dir", "run", "--benchmark"]
LOCAL = ["--", "--kbench-sandbox=local"]


@pytest.mark.slow
def test_the_variables_select_and_a_low_score_is_no_failure(project):
    project.write("pytest.ini", "[pytest]\naddopts = --no-such-option tests\ntestpaths = tests\n")
    project.write("tests/conftest.py", "import no_such_module")
    env = {"TASK_NAMES": "*textkit-1, *ledger-1", "N_TASKS": "1", "N_ATTEMPTS": "2", "N_CONCURRENT": "2"}
    env |= {"TIMEOUT_MULTIPLIER": "1.5", "HARBOR_REF": "main", "HARBOR_DIR": ""}

    done = project.kbench(*RUN, "swe", "--dataset", "sample", "--harness", "nop", *LOCAL, env=env)

    assert done.code == 0 and "HARBOR_REF is not used" in done.err, done
    run = project.json("run/run.json")
    assert run["planned"] == {"sample__ledger-1": [1, 2], "sample__textkit-1": [1, 2]}
    assert (run["runId"], run["concurrency"], run["timeoutMultiplier"]) == ("run", 2, 1.5)
    assert project.json("run/summary.json")["unresolved"] == 4


def test_a_gate_decides_the_exit_code(project):
    arguments = ["benchmark", "run", "--benchmark", "tb2", "--dataset", "sample", "--harness", "nop"]
    done = project.kbench(*arguments, *LOCAL, "--kbench-min-pass-rate=0.5", env={"N_TASKS": "1"})
    (run,) = project.path.glob(".kbench/runs/benchmark-tb2-2*Z")
    assert done.code == 1 and list(project.statuses(run).values()) == ["unresolved"], done


def test_errors_are_retried_as_asked_and_then_fail_the_command(project):
    adapter = ["--harness", "custom-adapter", "--adapter", write_adapter(project, "sys.exit(3)")]
    env = {"N_TASKS": "1", "HARBOR_MAX_RETRIES": "2"}
    done = project.kbench(*RUN, "swe", "--dataset", "sample", *adapter, *LOCAL, env=env)
    assert done.code == 2, done
    assert [(r["status"], r["retries"]) for r in project.results().values()] == [("invalid_adapter", 2)]


@pytest.mark.slow
def test_tau_takes_a_range_of_tasks(project):
    env = {"TAU_START_INDEX": "1", "TAU_END_INDEX": "3", "TAU_NUM_TRIALS": "2", "TAU_MAX_CONCURRENCY": "2"}
    done = project.kbench(*RUN, "tau", "--dataset", "sample", "--harness", "oracle", env=env)
    assert done.code == 0, done
    stored = project.json("run/results.json")
    assert sorted((r["task_id"], r["trial"], r["reward"]) for r in stored["results"]) == [
        (task, trial, 1) for task in ("late-fee", "reserve-a-ladder") for trial in (0, 1)
    ]


def test_the_variables_of_tau():
    given = {"TAU_ENV": "Airline", "TAU_TASK_IDS": "3, 5 8", "TAU_START_INDEX": "2", "TAU_TASK_SPLIT": " "}
    given |= {"TAU_USER_MODEL": "org/m", "TAU_USER_MODEL_PROVIDER": "glm", "TAU_RETRY_MAX_DELAY": "1.5"}
    found = read_variables("tau", given)
    assert found.options == {
        "dataset": "airline",
        "instance": ["3", "5", "8"],
        "attempts": None,
        "temperature": 0,
    }
    assert (found.owner_options, found.pytest_args) == (["tau.user_model=glm/org/m"], [])
    assert found.environment == {"KODE_BENCH_RETRY_MAX_DELAY_MS": "1500"}


def test_sae_prints_one_json_object_and_registers_only_when_asked(project):
    exam = json.loads((REPOSITORY / "benchmarks/sae/exam.json").read_bytes())
    # A crash on the last question does not make the exam unfinished.
    code = "report(finalText='A', status='agent_error' if 'question 6' in str(request) else 'ok')"
    adapter = write_adapter(project, code, modes=["task"], supportedBenchmarks=["sae"])
    project.env["HOME"] = str(project.path)
    with serving(ExamOffice(exam)) as base:
        given = [
            "sae",
            "--adapter",
            adapter,
            "--sae-api-base",
            base,
            "--sae-agent-name",
            "",
            "--workdir",
            ".",
        ]
        given += ["--sae-agent-id-file", "~/id", "--sae-api-key-file", "key", "--sae-poll-interval-ms", "1"]
        refused = project.kbench(
            *RUN, *given, "--sae-register-if-missing", "ture", "--run-dir", "refused", *LOCAL
        )
        assert not (project.path / "key").exists()
        sat = project.kbench(*RUN, *given, "--sae-register-if-missing", "YES", "--run-id", "mine", *LOCAL)

    report = json.loads(refused.out)
    assert (refused.code, report["completed"]) == (2, False), refused
    assert report["benchmarkError"]["failureKind"] == "benchmark_runtime_error"
    report = json.loads(sat.out)
    assert (sat.code, report["completed"], report["runId"]) == (0, True, "mine"), sat
    assert report["benchmarkResult"]["passed"] is False
    assert report["profileUrl"].endswith((project.path / "id").read_text().strip())
    assert project.json("run/run.json")["harnessConfig"]["workDir"] == str(project.path)
    assert (project.path / "key").read_text().strip() not in sat.text


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        (["swe", "--run-id", "other"], {}, "--run-id other"),
        (["swe", "--workdir", "."], {}, "--workdir goes with --benchmark sae"),
        (["swe", "--harness", "custom-adapter"], {}, "--adapter PATH"),
        (["tau", "--dataset", "sample"], {}, "add --model=PROVIDER"),
        (["tb2"], {"N_ATTEMPTS": "two"}, "N_ATTEMPTS"),
        (["swe", "--harness", "nop"], {"HARBOR_DIR": "gone"}, "gone/registry.json"),
        (
            ["tau", "--dataset", "sample", "--harness", "codex", "--model-name", "openai/m"],
            {},
            "session mode",
        ),
    ],
)
def test_bad_input(project, arguments, env, cause):
    done = project.kbench(*RUN, *arguments, env=env)
    assert done.code == 1 and cause in done.err and not (project.path / "run").exists(), done


def test_the_projects_plugins_are_seen_but_not_its_addopts(project):
    broken = """
from pytest_kbench import Harness, HarnessInfo, UsageError

class Mine(Harness):
    info = HarnessInfo(name="mine", benchmarks=("toy",))
    def __init__(self, settings): pass
    def run(self, task, context): ...
    def probe(self, isolation): raise UsageError("install mine")

def pytest_kbench_harnesses():
    return {"mine": Mine}
"""
    toy_project(project, ["a", "b"], broken)
    project.write("pytest.ini", "[pytest]\naddopts = --no-such-option\nkbench_sandbox = local\n")
    assert project.kbench("benchmark", "list").out.split() == ["swe", "tb2", "tau", "sae", "tau2", "toy"]
    done = project.kbench(*RUN, "toy", "--timeout", "7", "--", "-k", "not [a-")
    assert (done.code, project.statuses(), project.json("run/run.json")["timeoutS"]) == (0, {"b": "ok"}, 7)

    assert project.kbench("harness", "list").out.splitlines()[-1].startswith("mine\tworkflow\ttoy\t")
    probe = json.loads(project.kbench("harness", "probe", "--harness", "mine").out)["probe"]
    assert (probe["ok"], probe["errors"]) == (False, ["install mine"])
    fits = [
        project.kbench("harness", "validate", "--harness=mine", f"--benchmark={one}")
        for one in ("toy", "swe")
    ]
    assert [done.code for done in fits] == [0, 2]


def test_a_merged_run_keeps_a_plugins_own_score(project):
    own_score = """
def finish(self, run, results, folder):
    return {"score": 1, "maxScore": len(self.rows)}

Toy.finish, listed = finish, Toy.load
Toy.load = lambda self, dataset: setattr(self, "rows", (found := listed(self, dataset)).instances) or found
"""
    options = toy_project(project, ["a", "b"], own_score)
    for shard in (1, 2):
        project.pytest(*options, f"--kbench-shard={shard}/2", f"--kbench-run-dir=shards/{shard}")
    assert project.kbench("merge", "shards", "-o", "run").code == 0
    assert project.json("run/summary.json")["benchmarkResult"] == {"score": 1, "maxScore": 2}

    project.write("conftest.py", "import not_installed_here")
    listed = project.kbench("benchmark", "list")
    assert (
        listed.out.split() == ["swe", "tb2", "tau", "sae", "tau2"]
        and "without this project's plugins" in listed.err
    )
    done = project.kbench("merge", "shards", "-o", "elsewhere")
    assert done.code == 1 and "no plugin here" in done.err and not (project.path / "elsewhere").exists()


def test_with_no_harness_and_no_kode_sdk_it_is_builtin(project):
    with ScriptedModel(["Done."]) as model:
        arguments = ["swe", "--dataset=sample", "--model=openai/m", *LOCAL]
        done = project.kbench(*RUN, *arguments, env=model.env("openai") | {"N_TASKS": "1"})
        assert (done.code, project.json("run/run.json")["harness"]) == (0, "builtin"), done
        assert "the harness is builtin" in done.err
        named = project.kbench(
            *RUN[:2], "--benchmark", *arguments, "--kbench-option=kode.sdk=gone", env=model.env("openai")
        )
    assert named.code == 1 and "kode-agent-sdk needs" in named.err and "the harness is" not in named.err
