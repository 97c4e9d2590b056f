"""A full disk, a closed terminal and an engine that hangs."""

import subprocess
from pathlib import Path

import pytest

from tests.support.faults import assert_nothing_left, assert_whole, private_temp
from tests.support.harbor_tasks import outcomes, run_tasks, write_task
from tests.support.outside import need_program, unavailable
from tests.support.project import Project
from tests.support.sandboxing import eventually, nap
from tests.support.toy import started, toy_project

pytestmark = pytest.mark.slow

BOTH = pytest.mark.parametrize("workers", ["-n0", "-n2"])
FILLS_THE_DISK = """
class Toy(Toy):
    def run(self, trial):
        verdict = super().run(trial)
        if trial.instance.data.get("fills") and not (HERE / "mended").exists():
            os.system(f"cat /dev/zero > {HERE}/disk/ballast 2>/dev/null")
            if trial.instance.data["fills"] == "and writes":
                trial.files.write("big.log", "x" * 10**6)
        return verdict
"""


class OnSmallDisk(Project):
    """Its programs run in a private mount namespace, where `disk/` holds 32 MiB."""

    def __init__(self, project, holder):
        self.path, self.env = project.path, project.env
        self._holder = holder
        self.disk = Path(f"/proc/{holder}/root{self.path}/disk")

    def start(self, program, *args, env=None, **options):
        enter = ["nsenter", f"--target={self._holder}", "--mount", "env", f"--chdir={self.path}"]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([*enter, program, *args], env=self.env | (env or {}), **pipes)

    def mend(self):
        self.write("mended", "")
        (self.disk / "ballast").unlink()


@pytest.fixture
def small(project):
    (project.path / "disk").mkdir()
    hold = [
        need_program("unshare"),
        "--mount",
        "sh",
        "-c",
        "mount -t tmpfs -o size=32m small disk && echo && exec cat",
    ]
    with subprocess.Popen(hold, cwd=project.path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            unavailable("a small disk needs root, for a mount namespace")
        yield OnSmallDisk(project, holder.pid)


@pytest.mark.parametrize(("workers", "fills"), [("-n0", "and writes"), ("-n1", "quietly")])
def test_a_full_run_disk_stops_the_run_and_resume_completes_it(small, workers, fills):
    rows = ["a", {"id": "b", "fills": fills}, "c", "d"]
    options = toy_project(small, rows, FILLS_THE_DISK)
    done = small.pytest(*options, "--kbench-run-dir=disk/run", "--kbench-min-pass-rate=0.1", workers)
    assert done.code == 2, done
    assert "cannot write to disk/run: No space left on device" in done.out
    assert "Traceback" not in done.text and "INTERNALERROR" not in done.text
    run = small.disk / "run"
    assert small.statuses(run) == {"a": "ok"}
    assert not list(run.rglob("*.tmp")) and not list(run.rglob("big.log"))
    subprocess.run(
        ["sh", "-c", "cat /dev/zero >> ballast"], cwd=small.disk
    )  # the run freed a little as it ended
    refused = small.pytest("--kbench-resume=disk/run")
    assert (refused.code, "No space left on device" in refused.err) == (4, True), refused
    small.mend()
    assert small.pytest("--kbench-resume=disk/run").code == 0
    assert_whole(run)
    assert [id for id, _, _ in started(small)] == ["a", "b", "b", "c", "d"]


def test_a_full_temporary_disk_is_no_zero_and_starts_no_trial(small):
    options = toy_project(small, ["a", {"id": "b", "fills": "quietly", "does": "fail"}, "c"], FILLS_THE_DISK)
    done = small.pytest(*options, "--kbench-run-dir=run", env={"TMPDIR": f"{small.path}/disk"})
    assert outcomes(small) == {"a": ("ok", None), "b": ("infra_error", "enospc")}, done
    assert (done.code, "/disk is full" in done.out) == (2, True)
    small.mend()
    assert small.pytest("--kbench-resume=run").code == 0


def test_an_agent_that_fills_the_disk_earns_no_retry(small):
    small.write("agent/runner.sh", "cat /dev/zero > ballast")
    options = [*toy_project(small, ["a", "b"]), "--kbench-harness=./agent", "--kbench-run-dir=run"]
    done = small.pytest(*options, env={"TMPDIR": f"{small.path}/disk"})
    assert small.statuses() == {"a": "agent_error", "b": "agent_error"}, done


def test_a_terminal_that_closes_loses_no_result(project):
    extra = """
class Toy(Toy):
    def run(self, trial):
        verdict = super().run(trial)
        while not (HERE / "closed").exists():
            time.sleep(0.01)
        return verdict
"""
    with project.start(
        "pytest", *toy_project(project, ["a", "b"], extra), "--kbench-run-dir=run", "-v"
    ) as run:
        eventually(lambda: started(project), 120)
        run.stdout.close()
        project.write("closed", "")
        run.stderr.read()
    assert run.returncode != 0
    assert project.statuses()["a"] == "ok"


@pytest.mark.parametrize("verb", ["version", "image", "run", "cp", "exec"])
def test_an_engine_that_hangs_is_an_error_and_leaves_nothing(project, podman, verb):
    temp, stuck = private_temp(project), nap()
    script = (
        f'#!/bin/sh\ncase $1 in {verb}) exec {stuck};; version) exit;; esac\nexec {podman.program} "$@"\n'
    )
    stand_in = project.write("bin/podman", script, executable=True)
    limits = f'[environment]\ndocker_image = "{podman.bare}"\nbuild_timeout_sec = 5\n'
    write_task(project.path / "tasks/a", toml=limits)
    env = podman.env | {"PATH": f"{stand_in.parent}:{podman.env['PATH']}"}
    done = run_tasks(project, "--kbench-sandbox=podman", "--kbench-option=container.timeout=3", env=env)
    assert "did not finish within" in done.text, done
    if verb == "version":
        assert done.code == 4
    else:
        assert (done.code, outcomes(project)) == (1, {"a": ("infra_error", "engine_timeout")})
    assert_nothing_left(temp, stuck)
    assert not podman.containers()
