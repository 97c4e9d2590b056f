"""A few of the kills of scripts/kill-and-resume, and signals at the moments that matter most."""

from signal import SIGINT, SIGKILL, SIGTERM

import pytest

from tests.support.faults import (
    Kill,
    KillRig,
    assert_nothing_left,
    assert_whole,
    launched,
    private_temp,
    terminal,
)
from tests.support.sandboxing import eventually
from tests.support.toy import started, toy_project

pytestmark = pytest.mark.slow

BOTH = pytest.mark.parametrize("workers", ["-n0", "-n2"])


@pytest.mark.parametrize(
    ("sandbox", "kill"),
    [
        ("local", Kill(SIGINT, "group", 2, 1)),
        ("local", Kill(SIGKILL, "controller", 2, 7)),
        ("bwrap", Kill(SIGTERM, "controller", 0, 3)),
        ("bwrap", Kill(SIGKILL, "worker", 2, 4)),
        ("podman", Kill(SIGKILL, "group", 0, 7)),
    ],
    ids=str,
)
def test_a_seeded_kill_and_a_resume_give_the_verdicts_of_an_undisturbed_run(project, request, sandbox, kill):
    engine = sandbox != "local" and request.getfixturevalue(sandbox)
    options = {"podman": engine, "tasks": ("serves", "hangs")} if sandbox == "podman" else {}
    aftermath = KillRig(project, sandbox, **options).kill_and_resume(kill, longest_delay_s=0.1)
    assert aftermath.exit_code is not None


def test_the_run_is_stored_though_the_first_worker_dies_while_collecting(project):
    extra = """
def pytest_collection_modifyitems():
    if os.environ["PYTEST_XDIST_WORKER"] == "gw0":
        os.kill(os.getpid(), signal.SIGKILL)
"""
    done = project.pytest(*toy_project(project, ["a", "b"], extra), "--kbench-run-dir=run", "-n2")
    assert (done.code, project.statuses()) == (0, {"a": "ok", "b": "ok"}), done


@BOTH
def test_an_interrupt_just_after_a_verdict_does_not_lose_it(project, workers):
    extra = """
import pytest

@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(item, call):
    if call.when == "call" and "[a-" in item.name:
        os.killpg(0, signal.SIGTERM)
        time.sleep(0.3)
"""
    options = toy_project(project, ["a", {"id": "b", "does": "hang"}], extra)
    with launched(project, *options, "--kbench-run-dir=run", workers) as controller:
        assert controller.wait(120) == 2
    assert project.statuses() == {"a": "ok"}, terminal(project)
    assert project.json("run/summary.json")["missing"] == 1


def test_an_interrupt_while_closing_leaves_a_summary_and_fails_the_session(project):
    extra = """
def pytest_sessionfinish():
    os.kill(os.getpid(), signal.SIGTERM)
"""
    done = project.pytest(*toy_project(project, ["a"], extra), "--kbench-run-dir=run")
    assert (done.code, done.err) == (2, "")
    assert_whole(project.path / "run")


def test_an_agent_that_swallows_the_interrupt_is_not_scored_for_it(project):
    project.write(
        "test_it.py",
        """
        import os, signal, time
        import pytest

        def stubborn(instruction):
            try:
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(60)
            except BaseException:
                return "gave up"

        @pytest.fixture
        def kbench_harness():
            return stubborn

        def test_ordinary_tests_may_catch_their_own():
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGTERM)

        def test_it(kbench_harness):
            assert kbench_harness.run("go").text == "done"
        """,
    )
    done = project.pytest("--kbench-run-dir=run")
    assert (done.code, project.statuses(), "1 passed" in done.out) == (2, {}, True), done


def test_workers_stop_at_once_when_their_controller_is_killed(project):
    """Left to xdist they would go on for five seconds, and these trials would reach their end."""
    extra = """
class Toy(Toy):
    def run(self, trial):
        verdict = super().run(trial)
        (HERE / f"{trial.instance_id}.waits").touch()
        while os.getppid() == CONTROLLER:
            time.sleep(0.01)
        time.sleep(4)
        (HERE / "went-on").touch()
        return verdict

CONTROLLER = os.getppid()
"""
    temp = private_temp(project)
    with launched(project, *toy_project(project, ["a", "b"], extra), "-n2") as controller:
        eventually(lambda: len(list(project.path.glob("*.waits"))) == 2, 120)
        controller.kill()
    assert_nothing_left(temp)
    assert not (project.path / "went-on").exists()


def test_resume_waits_for_the_worker_of_a_killed_controller(project):
    extra = """
import pytest

class Toy(Toy):
    def run(self, trial):
        try:
            return super().run(trial)
        except KeyboardInterrupt:  # a slow cleanup, which outlasts the start of the resume
            while not (HERE / "resuming").exists():
                time.sleep(0.01)
            time.sleep(1.5)
            trial.files.write("stale.txt", "from the first session")
            raise

@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_sessionstart(session):
    if session.config.option.kbench_resume:
        (HERE / "resuming").touch()
    yield
"""
    temp = private_temp(project)
    options = toy_project(project, [{"id": "a", "does": "hang"}], extra)
    with launched(project, *options, "--kbench-run-dir=run", "-n1") as controller:
        eventually(lambda: started(project), 120)
        controller.kill()
    project.write("mended", "")
    done = project.pytest("--kbench-resume=run")
    assert done.code == 0, done
    assert_nothing_left(temp)
    assert not list(project.path.rglob("stale.txt"))


def test_a_session_killed_between_the_folders_of_its_runs_is_not_resumed_as_whole(project):
    extra = """
import sys

def die_before_the_second_run(event, args):
    if event == "os.rename" and str(args[1]).endswith("toy-nop/run.json"):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(die_before_the_second_run)
"""
    harnesses = ["--kbench-harness=oracle", "--kbench-harness=nop"]
    assert project.pytest(*toy_project(project, ["a"], extra), *harnesses, "--kbench-run-dir=run").code == -9
    done = project.pytest("--kbench-resume=run")
    assert (done.code, "died before any trial" in done.err) == (4, True), done


def test_two_sessions_that_start_on_one_run_directory(project):
    options = [*toy_project(project, ["a", {"id": "b", "sleep": 0.2}]), "--kbench-run-dir=run"]
    with project.start("pytest", *options) as one, project.start("pytest", *options) as other:
        said = one.communicate()[1] + other.communicate()[1]
    assert sorted((one.returncode, other.returncode)) == [0, 4]
    assert b"another process is writing" in said or b"already holds a run" in said
    assert len(started(project)) == 2
    assert_whole(project.path / "run")


def test_resume_mends_torn_files_before_it_adds_to_them_and_spares_the_users(project):
    extra = """
def pytest_kbench_result(run_dir):
    if (HERE / "mended").exists():
        (HERE / "seen").write_text((run_dir / "output.jsonl").read_text())
"""
    options = toy_project(project, ["a", "b", {"id": "c", "does": "infra_error"}], extra)
    project.pytest(*options, "--kbench-run-dir=run")
    project.write("mended", "")
    project.write("run/instances/b/result.json", "")  # as after a power cut
    project.write("run/output.jsonl", '{"benchmark":"to')
    for name in ("run.json.7.tmp", "predictions.jsonl.tmp", "instances/c/result.json.7.tmp", "notes.tmp"):
        project.write(f"run/{name}", "{")
    assert project.pytest("--kbench-resume=run").code == 0
    (project.path / "run/notes.tmp").unlink()
    assert_whole(project.path / "run")
    assert (project.path / "seen").read_text() == (project.path / "run/output.jsonl").read_text()
