import re
import subprocess
import sys
import xml.etree.ElementTree as ET

import pytest

from pytest_kbench.engine.config import given_options
from tests.support.toy import started, toy_project

BOTH = pytest.mark.parametrize("workers", ["0", "2"])
ROWS = [
    {"id": "dj-1", "tags": ["web", "skip"], "labels": {"repo": "django/django", "difficulty": "easy"}},
    {"id": "dj-10", "tags": ["Data Science"], "labels": {"repo": "django/django", "difficulty": "hard"}},
    {"id": "sy-2", "labels": {"repo": "sympy/sympy", "difficulty": "easy"}},
]


def collected(project, *args):
    done = project.pytest(*args, "--collect-only", "-q", "--strict-markers")
    assert done.code == 0, done
    return re.findall(r"^kbench/toy::test_instance\[(.*)\]$", done.out, re.MULTILINE)


def test_an_unrelated_run_loads_nothing_and_writes_nothing(project):
    project.write(
        "test_plain.py",
        """
        import sys
        def test_light():
            ours = {name for name in sys.modules if name.startswith("pytest_kbench")}
            assert ours == {"pytest_kbench", "pytest_kbench.plugin", "pytest_kbench.hookspecs"}
            assert not {"pydantic", "httpx", "yaml", "click"} & sys.modules.keys()
        """,
    )
    assert project.pytest().code == 0
    assert not (project.path / ".kbench").exists()


def test_a_run_leaves_the_interpreter_as_it_found_it(project):
    project.write("agent.py", "agent = lambda text: text")
    project.write(
        "test_a.py", "def test_a(kbench_harness):\n    assert kbench_harness.run('hi').text == 'hi'"
    )
    script = """if True:
        import gc, os, signal, sys, pytest
        def state():
            handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)]
            blocked = [name for name, module in sys.modules.items() if module is None]
            collector = gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()
            return list(sys.meta_path), list(sys.path), dict(os.environ), collector, handlers, blocked
        before = state()
        code = pytest.main(["--import-mode=importlib", "test_a.py", "--kbench-harness=agent:agent", *sys.argv[1:]])
        assert state() == before, [pair for pair in zip(before, state()) if pair[0] != pair[1]]
        sys.exit(code)
    """
    done = project.run("python", "-P", "-c", script, env={"OPENAI_API_KEY": "dummy-key-0000"})
    assert done.code == 0, done


@pytest.mark.slow
@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        (["-m", "toy and easy and oracle"], ["dj-1", "sy-2"]),
        (["-m", "kbench(repo='django/django') and data_science"], ["dj-10"]),
        (["-k", "dj-1"], ["dj-1", "dj-10"]),
        (["--kbench-instance=dj-1", "--kbench-instance=s*"], ["dj-1", "sy-2"]),
        (["--kbench-limit=2", "--deselect=kbench/toy::test_instance[dj-1-oracle]"], ["dj-10"]),
    ],
)
def test_selection(project, selection, expected):
    options = toy_project(project, ROWS)
    assert collected(project, *options, *selection) == [f"{id}-oracle" for id in expected]
    assert not (project.path / ".kbench").exists()


@pytest.mark.slow
@BOTH
def test_matrix_gives_one_run_for_each_harness(project, workers):
    options = toy_project(project, ROWS)
    matrix = ["--kbench-harness=oracle", "--kbench-harness=nop", "--kbench-attempts=2", "-n", workers]
    done = project.pytest(*options, *matrix, "-m", "easy", "--kbench-run-dir=run", "--junitxml=junit.xml")
    assert done.code == 1, done
    trials = ["dj-1", "dj-1#2", "sy-2", "sy-2#2"]
    assert project.statuses("run/toy-oracle") == dict.fromkeys(trials, "ok")
    assert project.statuses("run/toy-nop") == dict.fromkeys(trials, "unresolved")
    run = project.json("run/toy-nop/run.json")
    assert run["planned"] == {"dj-1": [1, 2], "sy-2": [1, 2]}
    assert "2 of 3 instances" in done.out
    cases = ET.parse(project.path / "junit.xml").findall(".//testcase")
    failed = {case.get("name") for case in cases if case.find("failure") is not None}
    assert len(cases) == 8
    assert failed == {f"test_instance[{id}-nop-attempt{n}]" for id in ("dj-1", "sy-2") for n in (1, 2)}

    project.pytest(*options, *matrix, "--lf", "-k", "sy-2", "--kbench-run-dir=again")
    assert project.statuses("again") == {"sy-2": "unresolved", "sy-2#2": "unresolved"}


@pytest.mark.slow
@BOTH
def test_node_ids_are_arguments(project, workers):
    toy_project(project, ROWS)
    common = ["--kbench-sandbox=local", "-n", workers]
    assert project.pytest("../kbench/toy::test_instance[dj-1-oracle]", *common).code == 0
    assert started(project) == [("dj-1", "oracle", 1)]
    done = project.pytest("kbench/toy::test_instance[dj-2-oracle]", *common)
    assert done.code == 4, done
    assert "no trial is called kbench/toy::test_instance[dj-2-oracle]" in done.err


@pytest.mark.slow
def test_project_tests_run_only_when_named(project):
    options = toy_project(project, ["a"])
    project.write("test_own.py", "def test_own(): assert False")
    assert project.pytest(*options).code == 0
    done = project.pytest(*options, "test_own.py", "-n2")
    assert done.code == 1
    assert "1 failed, 1 passed" in done.out


@pytest.mark.slow
def test_ini_defaults_and_their_benchmark_stays_out_of_named_tests(project):
    toy_project(project, ROWS)
    project.write("test_own.py", "def test_own(): pass")
    project.write(
        "pyproject.toml",
        """
        [tool.pytest.ini_options]
        kbench_benchmark = ["toy"]
        kbench_harness = ["nop"]
        kbench_attempts = 2
        kbench_limit = "1"
        """,
    )
    assert collected(project) == ["dj-1-nop-attempt1", "dj-1-nop-attempt2"]
    assert collected(project, "--kbench-harness=oracle", "--kbench-attempts=1") == ["dj-1-oracle"]
    assert collected(project, "test_own.py") == []


def test_the_command_line_replaces_only_the_ini_entries_that_it_contradicts(pytester):
    pytester.makeini(
        """
        [pytest]
        kbench_option =
            service.answer=reply
            judge.timeout=1
        kbench_min_metric = clarity=0.8
        kbench_cache = recording
        kbench_sample = 5
        """
    )
    names = ["option", "min_metric", "cache", "replay", "sample", "limit"]
    typed = ["option=judge.timeout=9", "min-metric=turns=2", "replay=/recording", "limit=1"]
    config = pytester.parseconfig("-p", "kbench", *(f"--kbench-{flag}" for flag in typed))
    assert given_options(config, names) == {
        "option": ["service.answer=reply", "judge.timeout=9"],
        "min_metric": ["clarity=0.8", "turns=2"],
        "replay": "/recording",
        "limit": "1",
    }
    resumed = given_options(config, names, resumed={"option": ["price.m=1,2", "judge.timeout=1"]})
    assert resumed["option"] == ["price.m=1,2", "judge.timeout=9"]


@pytest.mark.slow
@BOTH
def test_conftest_overrides_the_matrix(project, workers):
    extra = """
import pytest

def writer(instruction, workdir, model):
    (workdir / "answer").write_text(instruction if model == "openai/good" else "")

@pytest.fixture(params=[writer, "nop"])
def kbench_harness(request):
    return request.param

@pytest.fixture(params=["openai/good", "openai/bad"])
def kbench_model(request):
    return request.param

@pytest.fixture
def kbench_sandbox():
    return "local"
"""
    toy_project(project, ["a"], extra)
    done = project.pytest("--kbench-benchmark=toy", "--kbench-run-dir=run", "-n", workers)
    statuses = {
        run.name: project.statuses(f"run/{run.name}")["a"] for run in (project.path / "run").glob("toy-*")
    }
    assert statuses == {
        "toy-writer-openai-good": "ok",
        "toy-writer-openai-bad": "unresolved",
        "toy-nop-openai-good": "unresolved",
        "toy-nop-openai-bad": "unresolved",
    }, done


@pytest.mark.slow
def test_awkward_ids_get_distinct_folders_inside_the_run(project):
    ids = ["../x", "x", "A", "a", "Only", "a/b", "a_b", "é [1]::", ".", "..", "z" * 300]
    done = project.pytest(*toy_project(project, ids), "--kbench-run-dir=run", "-n2")
    assert project.statuses() == dict.fromkeys(ids, "ok"), done
    folders = [folder.name for folder in (project.path / "run/instances").iterdir()]
    assert len({name.casefold() for name in folders}) == len(ids)
    assert {"x", "a", "Only"} <= set(folders)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--kbench-benchmark=sw"], "unknown benchmark 'sw'. Did you mean 'swe'?"),
        (["--kbench-harness=orakle"], "Did you mean 'oracle'?"),
        (["--kbench-harness=./nowhere"], "nowhere does not exist"),
        (["--kbench-sandbox=dokker"], "Did you mean 'docker'?"),
        (["--kbench-instance=dj-3"], "no instance matches 'dj-3'"),
        (["-k", "nothing"], "no trial is selected"),
        (["-k", "nothing", "-n2"], "no trial is selected"),
        (["--kbench-attempts=0"], "--kbench-attempts takes a whole number"),
        (["--kbench-timeout=nan"], "--kbench-timeout takes seconds"),
        (["--kbench-shard=0/2"], "--kbench-shard takes I/N"),
        (["--kbench-min-pass-rate=80"], "a share from 0 to 1"),
        (["--kbench-env=NOT_SET_ANYWHERE"], "NOT_SET_ANYWHERE is not set"),
        (["--kbench-option=tua.split=dev"], "Did you mean 'tau'?"),
        (["--kbench-network=none", "-n2"], "cannot be enforced on the host"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(project, args, message):
    done = project.pytest(*toy_project(project, ROWS), *args)
    assert done.code == 4, done
    assert message in done.err
    assert "Traceback" not in done.text
    assert not started(project)
    assert not (project.path / ".kbench").exists()


def test_duplicate_ids_are_refused(project):
    done = project.pytest(*toy_project(project, ["a", "b", "a"]))
    assert (done.code, "the id 'a' is used 2 times" in done.err) == (4, True), done


def test_a_path_without_equals_sign_that_moves_the_rootdir_is_refused(project):
    options = toy_project(project, ["a"])
    (project.path.parent / "other").mkdir()
    (project.path.parent / "other/pytest.ini").write_text("[pytest]\n")
    done = project.pytest(*options, "--kbench-run-dir", "../other")
    assert done.code == 4, done
    assert "write --kbench-run-dir=../other" in done.err


def test_works_without_xdist(project):
    done = project.pytest(*toy_project(project, ["a"]), env={"PYTEST_ADDOPTS": "-p kbench"})
    assert done.code == 0, done


def test_public_names_import():
    code = "import pytest_kbench as k; [getattr(k, name) for name in k.__all__]"
    subprocess.run([sys.executable, "-c", code], check=True)
