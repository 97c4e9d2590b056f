"""`--kbench-concurrency`. Trials meet at a barrier, so none of these passes unless they really overlap."""

import os
import resource
import signal
from collections import Counter
from xml.etree import ElementTree

import pytest

from tests.support.faults import eventually
from tests.support.toy import started, toy_project

MEET = """
import os, pathlib, time, pytest
HERE = pathlib.Path(__file__).parent

def meet(count):
    (HERE / f"here-{os.getpid()}").touch()
    deadline = time.monotonic() + 120
    while len(list(HERE.glob("here-*"))) < count:
        assert time.monotonic() < deadline, "the trials do not overlap"
        time.sleep(0.01)
"""
ECHO = """
import pytest
@pytest.fixture
def kbench_harness():
    return lambda text: text
"""
RUN = "--kbench-run-dir=run"


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--kbench-concurrency=4"], ["--kbench-concurrency=2", "-n2"]])
def test_each_trial_keeps_its_own_fixtures_environment_and_output(project, options):
    project.write("conftest.py", ECHO)
    tests = """
import warnings

@pytest.fixture(scope="session")
def shared():
    yield os.getpid()
    (HERE / f"torn-down-{os.getpid()}").touch()

def test_ordinary(shared):
    assert shared == os.getpid()

@pytest.mark.parametrize("n", range(6))
def test_trial(kbench_harness, monkeypatch, tmp_path, shared, request, n):
    monkeypatch.setenv("MINE", str(n))
    monkeypatch.chdir(tmp_path)
    print(f"output of {n}")
    request.node.user_properties.append(("odd", n if n == 2 else lambda: n))
    warnings.warn("heard by the parent")
    meet(4)
    assert (os.environ["MINE"], os.getcwd(), shared) == (str(n), str(tmp_path), os.getpid())
    assert kbench_harness.run(str(n)).text != "2"
"""
    project.write("test_a.py", MEET + tests)
    done = project.pytest(*options, RUN, "--junitxml=junit.xml", "--basetemp=temp")
    assert done.code == 1 and "1 failed, 6 passed, 6 warnings" in done.out, done
    assert [n for n in range(6) if f"output of {n}\n" in done.out] == [2]
    assert Counter(project.statuses().values()) == {"ok": 5, "unresolved": 1}
    assert project.json("run/run.json")["concurrency"] == 4
    assert len(list(project.path.glob("torn-down-*"))) == 5
    suite = ElementTree.parse(project.path / "junit.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["7", "1", "0"]
    assert "1 failed" in project.pytest("--lf", *options).out.splitlines()[-1]


@pytest.mark.slow
def test_calls_of_a_client_made_on_import_go_to_their_own_trial_and_replay(project, kbench_scripted_model):
    model = kbench_scripted_model("fine")
    agent = """
import openai
client = openai.OpenAI()

def agent(text):
    meet(4)
    for _ in range(int(text)):
        client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": text}])
    return "done"
"""
    project.write("agent.py", MEET + agent)
    test = "@pytest.mark.parametrize('n', range(1, 7))\ndef test_a(kbench_harness, n):\n    kbench_harness.run(str(n))"
    project.write("test_a.py", f"import pytest\n{test}")
    options = ["--kbench-harness=agent:agent", "--kbench-concurrency=4"]
    env = {"OPENAI_API_KEY": model.key, "OPENAI_BASE_URL": f"{model.url}/v1"}
    assert project.pytest(*options, RUN, "--kbench-record=saved", env=env).code == 0
    assert project.pytest(*options, "--kbench-run-dir=again", "--kbench-replay=saved").code == 0
    for run in ("run", "again"):
        calls = {id: result["modelCalls"] for id, result in project.results(run).items()}
        assert calls == {f"test_a.py::test_a[{n}]": n for n in range(1, 7)}
    assert len(model.requests) == 21


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", pytest.param("1", marks=pytest.mark.slow)])
def test_a_crash_costs_one_trial_which_resume_mends(project, workers):
    options = toy_project(project, ["a", {"id": "b", "does": "kill"}, "c", "d", "e"])
    done = project.pytest(*options, RUN, "--kbench-concurrency=2", "-n", workers)
    assert done.code == 1 and "4 passed, 1 error" in done.out and "died of SIGKILL" in done.out, done
    assert project.results()["b"]["failureKind"] == "worker_crash"
    project.write("mended", "")
    assert project.pytest("--kbench-resume=run").code == 0


@pytest.mark.slow
def test_shards_with_trials_in_flight_merge_into_the_whole_run(project):
    options = [*toy_project(project, [*"abcde", {"id": "f", "does": "fail"}]), "--kbench-concurrency=2"]
    for shard in (1, 2):
        project.pytest(*options, f"--kbench-shard={shard}/2", f"--kbench-run-dir=shard-{shard}")
    project.kbench("merge", "shard-1", "shard-2", "-o", "run")
    assert project.statuses() == dict.fromkeys("abcde", "ok") | {"f": "unresolved"}
    assert len(started(project)) == 6


@pytest.mark.slow
def test_x_starts_no_further_trial_and_keeps_those_in_flight(project):
    rows = [{"id": "a", "sleep": 1.5}, {"id": "b", "does": "fail"}, *"cdef"]
    done = project.pytest(*toy_project(project, rows), RUN, "--kbench-concurrency=2", "-x")
    assert done.code == 1 and "stopping after 1 failures" in done.out, done
    assert project.statuses()["a"] == "ok" and len(project.statuses()) == len(started(project)) < 6


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_parent_ends_the_forks_and_leaves_a_run_to_resume(project, number):
    rows = ["a", {"id": "b", "does": "hang"}, {"id": "c", "does": "hang"}, "d"]
    options = [*toy_project(project, rows), RUN, "--kbench-concurrency=2"]
    with project.start("pytest", *options) as process:
        eventually(lambda: len(started(project)) == 3 and project.results(), 120)
        os.kill(process.pid, number)
        process.communicate(timeout=50)  # a fork that lived on would hold the pipes for a minute
    assert process.returncode == (2 if number == signal.SIGTERM else -9)
    project.write("mended", "")
    assert project.pytest("--kbench-resume=run").code == 0
    assert Counter(id for id, _, _ in started(project)) == {"a": 1, "b": 2, "c": 2, "d": 1}


@pytest.mark.slow
def test_pytest_timeout_times_the_trial_and_not_the_wait_for_a_fork(project):
    project.write("conftest.py", ECHO)
    tests = """
@pytest.mark.parametrize("n", range(2))
def test_long(kbench_harness, n):
    time.sleep(3)

@pytest.mark.timeout(2)
def test_short(kbench_harness):
    pass
"""
    project.write("test_a.py", MEET + tests)
    done = project.pytest("-p", "timeout", "--kbench-concurrency=2")
    assert done.code == 0, done


@pytest.mark.slow
@pytest.mark.parametrize(
    ("conftest", "option", "said"),
    [
        ("", "--pdb", "has no effect, since a debugger is in use"),
        (
            "forks.sys = type('Mac', (), {'platform': 'darwin', 'modules': {}})",
            "-q",
            "starts 2 xdist workers, since forking is safe only",
        ),
    ],
)
def test_where_forking_is_unsafe_it_says_what_it_does(project, conftest, option, said):
    options = toy_project(project, "abc", extra=f"\nfrom pytest_kbench.engine import forks\n{conftest}")
    done = project.pytest(*options, "--kbench-concurrency=2", option)
    assert done.code == 0 and said in done.out, done


def test_more_trials_than_the_limit_on_files_allows_are_refused(project):
    options = toy_project(project, map(str, range(100)))
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))}
    done = project.pytest(*options, "--kbench-concurrency=100", **limit)
    assert done.code == 4 and "ulimit -n allows 100" in done.err, done
    assert not started(project)


@pytest.mark.slow
@pytest.mark.parametrize("latency_ms", [0, 60_000])
def test_a_serial_run_that_waits_on_a_model_ends_with_a_hint(project, latency_ms):
    project.write(
        "test_a.py",
        f"""
        import pytest
        from pytest_kbench import Outcome, TraceEvent

        @pytest.fixture
        def kbench_harness():
            return lambda text: Outcome(trace=(TraceEvent(type="model_call", extra={{"latencyMs": {latency_ms}}}),))

        @pytest.mark.parametrize("n", range(3))
        def test_a(kbench_harness, n):
            kbench_harness.run("hi")
        """,
    )
    assert ("--kbench-concurrency=3" in project.pytest().out) == bool(latency_ms)
