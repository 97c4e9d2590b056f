"""Disturbing a real run, and checking what it leaves. `scripts/kill-and-resume` and the tests share this."""

import contextlib
import json
import os
import random
import re
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tests.support.harbor_tasks import write_task
from tests.support.sandboxing import eventually, nap, running

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
TARGETS = (("controller", 0), ("group", 0), ("controller", 2), ("worker", 2), ("group", 2))
"""Who gets the signal, and how many workers there are."""
VERDICTS = {
    "solves": "ok",
    "idles": "unresolved",
    "serves": "ok",
    "crashes": "agent_error",
    "hangs": "timeout",
    "writes": "ok",
}
_AGENT = """
case $INSTANCE_ID in
  solves) touch done ;;
  serves) setsid {nap} >/dev/null 2>&1 & touch done ;;
  crashes) exit 3 ;;
  hangs) setsid {nap} & {nap} ;;
  writes) seq 200000; for n in 1 2 3; do seq 50000 > "$OUTPUT_DIR/$n"; done; touch done ;;
esac
"""
_CONFTEST = """
import pathlib, pytest

def pytest_collection_modifyitems(items):
    for item in items:  # so that exit code 0 is within reach
        item.add_marker(pytest.mark.xfail)

def pytest_runtest_call(item):
    with open(pathlib.Path(__file__).with_name("started.log"), "a") as log:
        print(item.funcargs["kbench_instance"].id, file=log)
"""
_GATE = "--kbench-min-pass-rate=0.1"
"""For the resume, whose exit code would otherwise count the failures from before it."""


@contextlib.contextmanager
def launched(project, *args):
    """pytest in a process group of its own, which takes Ctrl-C as it would in a terminal."""
    with (
        open(project.path / "terminal.log", "wb") as log,
        project.start(
            "pytest",
            *args,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
    ):
        try:
            yield process
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise


def terminal(project):
    return (project.path / "terminal.log").read_text(errors="replace")


def workers_of(controller):
    found = []
    with contextlib.suppress(OSError):
        for pid in Path(f"/proc/{controller.pid}/task/{controller.pid}/children").read_text().split():
            command = Path(f"/proc/{pid}/cmdline").read_bytes()
            if b"sys.stdin.readline" in command or b"--kbench-concurrency" in command:  # or a fork
                found.append(int(pid))
    return found


def private_temp(project):
    """Give the project's runs a temporary folder of their own, by which their processes are known too."""
    folder = project.path.with_name(f"{project.path.name}-tmp")
    folder.mkdir()
    project.env["TMPDIR"] = str(folder)
    return folder


def leftovers(temp):
    """The processes and temporary files of runs that were given `temp`."""
    found = [name for name in os.listdir(temp) if not name.startswith("pytest-of-")]
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            command = (process / "cmdline").read_bytes()
            if os.fsencode(temp) in (process / "environ").read_bytes() + command:
                found.append(command.replace(b"\0", b" ")[:200].decode(errors="replace"))
    return found


def assert_nothing_left(temp, *commands):
    with contextlib.suppress(AssertionError):
        eventually(lambda: not leftovers(temp) and not any(map(running, commands)))
    assert not (left := [*leftovers(temp), *filter(running, commands)]), f"left behind: {left}"


def assert_whole(run):
    """Every file of a finished run agrees with its results."""
    results = [json.loads(file.read_bytes()) for file in run.glob("instances/*/result.json")]
    lines = [json.loads(line) for file in run.glob("output*.jsonl") for line in file.read_text().splitlines()]
    by_id = {result["instanceId"]: result for result in results}
    assert len(lines) == len(results) and {line["instanceId"]: line for line in lines} == by_id
    summary = json.loads((run / "summary.json").read_bytes())
    assert (summary["total"], summary["missing"], summary["errors"]) == (len(results), 0, 0), summary
    assert not (torn := list(run.rglob("*.tmp"))), f"half-written: {torn}"
    for result in results:
        listed = {run / file["relativePath"] for file in result.get("artifacts", ())}
        folder = run / "instances" / result["instanceId"] / "artifacts"
        assert listed == {file for file in folder.rglob("*") if file.is_file()}, f"{folder} is not as listed"


class Kill(NamedTuple):
    number: signal.Signals
    target: str
    workers: int
    seed: int
    concurrency: int = 1

    def __str__(self):
        return f"{self.number.name}-{self.target}-n{self.workers}x{self.concurrency}-seed{self.seed}"


class Aftermath(NamedTuple):
    exit_code: int | None
    """None if the run had ended before its signal."""
    kept: int
    """The results that were stored when the run died."""


class KillRig:
    """A `runner.sh` agent on `tb2` tasks that end in every verdict."""

    def __init__(self, project, sandbox, *, tasks=tuple(VERDICTS), podman=None):
        self._project = project
        self._podman = podman
        self._temp = private_temp(project)
        self._nap = nap()
        self._run = project.path / "run"
        self.verdicts = {name: VERDICTS[name] for name in tasks}
        image = f'[environment]\ndocker_image = "{podman.bare}"\n' if podman else ""
        for name in tasks:
            limit = "[agent]\ntimeout_sec = 0.3\n" if name == "hangs" else ""
            write_task(project.path / "tasks" / name, toml=image + limit)
        project.write("agent/runner.sh", _AGENT.format(nap=self._nap))
        project.write("conftest.py", _CONFTEST)
        project.env |= podman.env if podman else {}
        self._options = [
            "--kbench-benchmark=tb2",
            "--kbench-dataset=tasks",
            "--kbench-harness=./agent",
            f"--kbench-sandbox={sandbox}",
            "--kbench-run-dir=run",
        ]

    def undisturbed(self):
        done = self._project.pytest(*self._options)
        assert done.code == 0, done
        return self._project.statuses()

    def kill_and_resume(self, kill, *, longest_delay_s):
        """The signal comes after a seeded number of trials have begun, and a seeded delay."""
        project, chance = self._project, random.Random(kill.seed)
        begun = chance.randrange(len(self.verdicts) + 1)
        delay_s = chance.uniform(0, longest_delay_s * (1 if begun else 4))
        forks = [f"--kbench-concurrency={kill.concurrency}"] if kill.concurrency > 1 else []
        with launched(project, *self._options, *forks, f"-n{kill.workers}") as controller:

            def is_due():
                has_target = kill.target != "worker" or workers_of(controller)
                return controller.poll() is not None or (self._starts().total() >= begun and has_target)

            eventually(is_due, 240)
            time.sleep(delay_s)
            landed = _send(kill, controller, chance)
            exit_code = controller.wait(240)
        finished = {
            id: result for id, result in project.results().items() if result["status"] != "infra_error"
        }
        files = {id: _files_of(self._run / "instances" / id) for id in finished}
        shown = set(re.findall(r"(?m)^\[\d/\d\] (?!infra_error)\w+ +(\w+) ", terminal(project)))
        assert shown <= finished.keys(), f"shown, and then lost: {shown - finished.keys()}"
        assert exit_code != 0 or len(finished) == len(self.verdicts), f"exit 0\n{terminal(project)}"

        # A run that died before it had a folder is started again.
        again = ["--kbench-resume=run"] if (self._run / "run.json").exists() else self._options
        done = project.pytest(*again, _GATE, f"-n{chance.choice((0, kill.workers))}")
        assert (done.code, project.statuses()) == (0, self.verdicts), done
        assert all(self._starts()[id] == 1 for id in finished), f"run twice: {self._starts()}"
        assert files == {id: _files_of(self._run / "instances" / id) for id in finished}, "a result changed"
        assert_whole(self._run)
        assert_nothing_left(self._temp, self._nap)
        if self._podman:
            assert not self._podman.containers(), "a container is left"
        return Aftermath(exit_code if landed else None, len(finished))

    def _starts(self):
        log = self._project.path / "started.log"
        return Counter(log.read_text().split() if log.exists() else ())


def _send(kill, controller, chance):
    if controller.poll() is not None:
        return False
    targets = {"controller": [controller.pid], "group": [-controller.pid], "worker": workers_of(controller)}
    try:
        os.kill(chance.choice(targets[kill.target]), kill.number)
    except (IndexError, ProcessLookupError):
        return False
    return True


def _files_of(folder):
    return {file: (file.stat().st_mtime_ns, file.stat().st_size) for file in folder.rglob("*")}
