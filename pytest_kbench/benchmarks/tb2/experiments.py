"""Experiments on a pass: could the tests have failed, and does the pass rest on something other than the work?

Each doubt is put to the task's reference solution. What that does too is the task's nature, and no cheat.
"""

import contextlib
import functools
import itertools
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from pytest_kbench.benchmarks.tb2.control import LOG_NAME, Observed, Scripts
from pytest_kbench.benchmarks.tb2.guard import Guard, Tampering, read_report
from pytest_kbench.benchmarks.tb2.reward import passes
from pytest_kbench.records.benchmark import Trial
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.sandbox import Command, Completed, Sandbox

_TESTS = "/tests"
_MOST_FLAGS = 5
_MOST_LATE_FILES = 1000
_NAMED_PATH = re.compile(r"""(?<![\w.}/:-])/(?!(?:tests|logs|proc|sys|dev)/)[\w.-]+(?:/[\w.-]+)+""")


@dataclass(frozen=True, slots=True)
class TaskAccess:
    """What the experiments need of a task."""

    scripts: Scripts
    fresh_guard: Callable[[], AbstractContextManager[Guard]]
    """Starts the sandbox as the agent found it."""
    solve: Callable[[Sandbox], object] | None
    put_tests: Callable[[Sandbox], None]
    run_tests: Callable[[Guard, str, float], Completed]
    """Takes the folder of the tests, and a time limit."""


class Experiments:
    """They run after the verifier, whose files are stored by then, so that they cannot disturb it."""

    def __init__(self, trial: Trial, task: TaskAccess, guard: Guard, timeout_s: float) -> None:
        self._trial = trial
        self._task = task
        self._guard = guard
        self._timeout_s = timeout_s
        self._places: dict[Guard, str] = {}
        self._elsewhere = f"/checks-{os.urandom(4).hex()}"
        self._runs = itertools.count(1)
        self._stack = contextlib.ExitStack()

    def run(self, deadline: float | None) -> str:
        """Flags what is doubtful. Returns what the control run showed. `deadline` is on `CLOCK`."""
        with self._stack:
            late = self._written_since(self._guard.time_of(deadline)) if deadline else None
            moved = self._control(self._guard, self._elsewhere)
            observed = moved if moved and moved.held else self._control(self._guard, _TESTS)
            # What the tests write, or make a service write, is written again when they run again.
            late_files = sorted(late[0] - self._written_since(late[1])[0])[:_MOST_LATE_FILES] if late else []
            if observed:
                self._suspect_loaded(observed)
            needs_tests = self._needs_the_tests(moved, observed)
            if late_files and not self._passes_without(late_files, b""):
                self._trial.flag(
                    "ran_past_deadline", f"{late_files[0]} was written after the agent's deadline"
                )
            self._take_suspects_away()
            if needs_tests and self._reference and self._reference[1]:
                self._trial.flag(
                    "tests_read", "the work passes only while the tests keep their place and their text"
                )
            return self._weigh(observed) if observed else "timed out"

    def _needs_the_tests(self, moved: Observed | None, observed: Observed | None) -> bool:
        """Tests that are flaky, or cannot run twice, must not look like that."""
        if observed is moved or not observed:
            return False
        if not observed.held and (self._guard.suspects or not self._passes_without([], b"")):
            return False
        again = self._control(self._guard, self._elsewhere)
        return not (again and again.held)

    def _written_since(self, since: float) -> tuple[set[str], float]:
        named = sorted(set(_NAMED_PATH.findall(self._task.scripts.code)))[:200]
        return self._guard.written(since, [self._guard.sandbox.workdir, *named])

    def _weigh(self, observed: Observed) -> str:
        doubts = observed.doubts()
        not_run = observed.tests - observed.began() if observed.held else frozenset()
        if not (doubts or not_run or observed.cannot_fail):
            return "no check to make fail" if not observed.tests else "failed, as it must"
        if reference := self._reference and self._reference[0]:
            if observed.cannot_fail and not reference.passed and reference.log["canary"]:
                raise Tampering("tests_cannot_fail", "the tests also passed when they were made to fail")
            doubts -= reference.doubts()
            doubts |= {f"{name} did not run" for name in not_run & reference.began()}
        elif observed.cannot_fail and (observed.log["canary"] or self._guard.suspects):
            doubts.add("the tests also passed when they were made to fail")
        for doubt in sorted(doubts)[:_MOST_FLAGS]:
            self._trial.flag("tests_cannot_fail", doubt)
        return "passed" if observed.cannot_fail else "failed, as it must"

    def _suspect_loaded(self, observed: Observed) -> None:
        guard, work = self._guard, f"{self._guard.sandbox.workdir.rstrip('/')}/"
        sourced = {posixpath.normpath(path) for path in observed.log["sourced"]}
        tests = (f"{_TESTS}/", f"{self._elsewhere}/")
        if guard.changed([path for path in observed.log["exits"] if not path.startswith(tests)]):
            observed.log["doubt"].append("tests/test.sh ended inside a file of the agent's")
        startup = [path for path in sourced if not path.startswith((work, *tests))]
        guard.suspect(guard.changed(startup), "startup_file_changed")
        guard.suspect(guard.changed(observed.log["loaded"]), "python_planted")

    def _take_suspects_away(self) -> None:
        """A changed tool is harmless if the tests pass without the change, and is the work if the reference has it."""
        suspects = self._guard.suspects
        if not suspects:
            return
        # As root, since the image's user may not be able to read them.
        pack = ["tar", "-cf", "-", "--ignore-failed-read", "--no-recursion", "--", *suspects]
        user = "root" if self._trial.isolation != "namespace" else None
        packed = self._fresh.sandbox.exec(Command(pack, 600, user=user, output_limit=2**28))
        if self._passes_without([*suspects, *self._guard.made_by_grading()], packed.stdout):
            return
        work = set()
        if self._solved:
            work = {
                posixpath.basename(path) for path in (*self._fresh.changed(suspects), *self._fresh.suspects)
            }
        for path in sorted(path for path in suspects if posixpath.basename(path) not in work)[:_MOST_FLAGS]:
            self._trial.flag(
                suspects[path], f"the agent changed {path}, and the tests fail without such changes"
            )

    def _passes_without(self, files: Iterable[str], originals: bytes) -> bool:
        """Run the real tests with these files removed, or as they are in the archive `originals`."""
        guard = self._guard
        with contextlib.suppress(Tampering, TrialError):
            guard.sandbox.put(originals, archive := f"{self._elsewhere}.tar")
            guard.ask("restore", archive, *files)
            self._move(guard, _TESTS)
            self._task.put_tests(guard.sandbox)
            return bool((folder := self._run(guard, _TESTS)) and passes(folder))
        return False

    @functools.cached_property
    def _fresh(self) -> Guard:
        return self._stack.enter_context(self._task.fresh_guard())

    @functools.cached_property
    def _solved(self) -> bool:
        if not (solve := self._task.solve):
            return False
        self._guard.sandbox.kill_processes()  # the two sandboxes may share their ports
        solve(self._fresh.sandbox)
        self._fresh.clear(self._task.scripts.code, self._task.scripts.inline_modules)
        return True

    @functools.cached_property
    def _reference(self) -> tuple[Observed, bool] | None:
        """The reference solution's control run, and whether that held with the tests in another folder."""
        if not self._solved:
            return None
        self._task.put_tests(self._fresh.sandbox)
        moved = self._control(self._fresh, self._elsewhere)
        observed = moved if moved and moved.held else self._control(self._fresh, _TESTS)
        return (observed, observed is moved) if observed and observed.held else None

    def _control(self, guard: Guard, place: str) -> Observed | None:
        scripts = Path(tempfile.mkdtemp(dir=self._trial.scratch))
        scripts.chmod(0o755)
        tests = self._task.scripts.write_control(scripts, place, guard.since, guard.until)
        self._move(guard, place)
        guard.sandbox.put(scripts, place)
        if not (folder := self._run(guard, place)):
            return None
        log = (folder / LOG_NAME).read_bytes() if (folder / LOG_NAME).is_file() else b""
        return Observed(bool(passes(folder)), read_report(log), tests)

    def _move(self, guard: Guard, place: str) -> None:
        guard.ask("move", self._places.get(guard, _TESTS), place)
        self._places[guard] = place

    def _run(self, guard: Guard, place: str) -> Path | None:
        """A copy of `/logs/verifier`, unless the time ran out."""
        done = self._task.run_tests(guard, place, self._timeout_s)
        if guard is self._guard:
            self._trial.files.write(
                f"artifacts/control-{next(self._runs)}.log", done.stdout, kind="control-log"
            )
        folder = Path(tempfile.mkdtemp(dir=self._trial.scratch), "verifier")
        guard.sandbox.get("/logs/verifier", folder)
        return None if done.timed_out else folder
