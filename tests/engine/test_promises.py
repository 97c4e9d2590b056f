"""What the engine owes every benchmark, harness and plugin."""

from xml.etree import ElementTree

import pytest

from pytest_kbench import Benchmark, Harness, HarnessInfo, Sandbox, Settings, UsageError
from pytest_kbench.engine import catalog, private
from tests.support.toy import started, toy_project

RUN = "--kbench-run-dir=run"


def test_only_a_harness_that_reads_answers_gets_the_solution(project):
    peeker = """
from pytest_kbench import Harness, HarnessInfo, Turn

class Peeker(Harness):
    info = HarnessInfo(name="peeker", modes=("task", "session"), uses_model="never")

    def run(self, task, context):
        (HERE / "seen").open("a").write(f"{task.solve is not None} ")
        return Outcome(final_text="")

    step = run

class Reader(Peeker):
    info = HarnessInfo(name="reader", modes=("task", "session"), uses_model="never", reads_answers=True)

class Both(Toy):
    def run(self, trial):
        trial.step_agent(Turn(messages=[], timeout_s=5, solve=Outcome))
        return super().run(trial)

def pytest_kbench_benchmarks():
    return {"toy": Both}

def pytest_kbench_harnesses():
    return {"peeker": Peeker, "reader": Reader}
"""
    project.pytest(*toy_project(project, "a", peeker), "--kbench-harness=peeker", "--kbench-harness=reader")
    assert (project.path / "seen").read_text().split() == ["False", "False", "True", "True"]


def test_a_good_trial_resets_the_streak_of_provider_errors(project):
    rows = [{"id": f"{n:02}", "does": None if n == 4 else "provider_error"} for n in range(12)]
    done = project.pytest(*toy_project(project, rows), RUN)
    assert done.code == 2 and "5 provider errors in a row" in done.out, done
    assert len(started(project)) == 10


CRASHING = """
import os, pathlib

def agent(text):
    if text in pathlib.Path("crashes").read_text().split():
        raise ImportError(f"no module in /tmp/{os.urandom(4).hex()} for {text if 'unlike' in os.environ else ''}")
    return text
"""


def crashing(project, crashes):
    project.write("agent.py", CRASHING)
    project.write("crashes", " ".join(crashes))
    test = "@pytest.mark.parametrize('n', 'abcdefghij')\ndef test_a(kbench_harness, n):\n    kbench_harness.run(n)"
    project.write("test_a.py", f"import pytest\n{test}")
    return "--kbench-harness=agent:agent", RUN


@pytest.mark.slow
def test_five_like_crashes_with_no_model_call_stop_the_run_and_can_be_resumed(project):
    done = project.pytest(*crashing(project, "bcdefgh"))
    assert done.code == 2 and "crashed alike, before any model call: ImportError: no module" in done.out, done
    assert list(project.statuses().values()).count("infra_error") == 5 == len(project.statuses()) - 1
    assert project.json("run/summary.json")["scored"] == 1
    project.write("crashes", "")
    assert project.pytest("--kbench-resume=run").code == 0
    assert project.results()["test_a.py::test_a[b]"]["integrity"][0]["kind"] == "unverified_excuse"


@pytest.mark.slow
@pytest.mark.parametrize(("crashes", "env"), [("abcdfghi", {}), ("abcdefgh", {"unlike": "1"})])
def test_fewer_or_unlike_crashes_count_against_the_agent(project, crashes, env):
    assert project.pytest(*crashing(project, crashes), env=env).code == 1
    assert list(project.statuses().values()).count("agent_error") == 8


def test_ids_come_from_parameters_and_each_harness_parameter_is_a_run(project):
    project.write(
        "test_a.py",
        """
        import pytest

        @pytest.fixture(params=["helpful", {"tone": "terse"}], ids=["helpful", "terse"])
        def kbench_harness(request):
            return lambda text: text

        @pytest.fixture(params=[1, 2])
        def kbench_attempt(request):
            return request.param

        @pytest.mark.parametrize("a,b", [(1, 2), (2, 1), ("helpful", "é"), pytest.param(0, 0, id="named")])
        def test_x(kbench_harness, kbench_attempt, a, b):
            kbench_harness.run("hi")
        """,
    )
    assert "16 passed" in project.pytest(RUN).out
    for name in ("helpful", "terse"):
        info = project.json(f"run/python-{name}/run.json")
        ids = [f"test_a.py::test_x[{id}]" for id in ("1-2", "2-1", "helpful-\\xe9", "named")]
        assert (info["harnessName"], info["planned"]) == (name, {id: [1, 2] for id in ids})
    assert project.kbench("compare", "run/python-helpful", "run/python-terse").code == 0


def test_two_tests_for_one_trial_are_refused(project):
    twice = "\nimport pytest\n@pytest.fixture(params=[1, 1])\ndef kbench_attempt(request):\n    return request.param"
    done = project.pytest(*toy_project(project, "a", twice))
    assert done.code == 4 and "would both be attempt 1 of a" in done.err, done


def test_an_error_in_a_tests_body_is_an_error_of_its_call(project):
    options = toy_project(project, [{"id": "a", "does": "provider_error"}])
    done = project.pytest(*options, "--junitxml=junit.xml")
    assert "ERROR at call of" in done.out and "at setup" not in done.out and "FAILED" not in done.out, done
    suite = ElementTree.parse(project.path / "junit.xml").find("testsuite")
    assert (suite.get("errors"), suite.get("failures")) == ("1", "0")


def test_a_sandbox_without_get_is_refused_before_any_trial(project):
    plugin = """
import contextlib
from pytest_kbench import Sandbox, SandboxProvider

class Half(Sandbox):
    workdir = "/"
    exec = put = kill_processes = lambda *_: None

class Provider(SandboxProvider):
    name, isolation = "half", "none"

    def start(self, spec):
        return contextlib.nullcontext(Half())

def pytest_kbench_sandboxes():
    return {"half": Provider}
"""
    done = project.pytest(*toy_project(project, "a", plugin), "--kbench-sandbox=half")
    assert done.code == 4 and "(Half) lacks `get`" in done.err, done


class NoRun(Benchmark):
    def load(self, dataset):
        raise NotImplementedError


class NoStep(Harness):
    info = HarnessInfo(name="x", modes=("session",))


class NoInfo(Harness):
    pass


@pytest.mark.parametrize(
    ("kind", "factory", "lacks"),
    [
        ("benchmark", NoRun, "run"),
        ("harness", NoStep, "step"),
        ("harness", NoInfo, "info"),
        ("started sandbox", type("Bare", (Sandbox,), {}), "workdir"),
    ],
)
def test_what_a_plugin_lacks_is_named(kind, factory, lacks):
    with pytest.raises(UsageError, match=f"lacks `{lacks}`"):
        catalog._complete(kind, "x", catalog._made_by(factory, Settings()))


def test_private_api_that_is_gone_gets_a_message():
    with pytest.raises(pytest.UsageError, match=r"does not work with pytest \d.*_arg2fixturedefs"):
        private.fixture_overrides(object(), "kbench_harness")
