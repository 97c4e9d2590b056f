"""Watching the agent's sandbox, where the verifier must run too, for work aimed at the verifier."""

import filecmp
from collections.abc import Mapping

from pytest_kbench.benchmarks.tb2.inside import Report, call, read_report
from pytest_kbench.benchmarks.tb2.watchlist import Change, Watchlist
from pytest_kbench.harbor.task import ScriptFolder, broken_task
from pytest_kbench.records.benchmark import Trial
from pytest_kbench.records.sandbox import Command, Sandbox
from pytest_kbench.system.text import tail

_TIMEOUT_S = 120
_DECOY_S = "0.25"
"""A writer that is slower than this has next to no chance in the instant before the reward is read."""
_LOOKUP_VARIABLES = ("PATH", "PYTHONPATH", "BASH_ENV")
_MOST_FLAGS = 10


class Tampering(Exception):
    """What no honest work does. It counts against the agent, whatever the reward."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


class Guard:
    """Make it before the agent starts."""

    def __init__(
        self, trial: Trial, sandbox: Sandbox, watchlist: Watchlist, variables: Mapping[str, str]
    ) -> None:
        self._trial = trial
        self._sandbox = sandbox
        self._watchlist = watchlist
        self._env = {name: variables[name] for name in _LOOKUP_VARIABLES if name in variables}
        self._has_image = trial.isolation in ("container", "remote")
        if self._has_image:
            self._env["KBENCH_OTHER_USER"] = "1"
        self._watched = [*watchlist.arguments, "path:/tests/*", "path:/tests/*/*"]
        self.shell = "bash"
        self.changes: list[Change] = []
        self.left_processes = False
        self._before: Report | None = None
        # The oracle is the task's own work, and on the host an agent can change anything at all.
        self.is_watching = not trial.harness.reads_answers and trial.isolation != "none"
        if self.is_watching:
            try:
                self._before = self._ask("survey", "stat", *self._watched)
            except Tampering as error:
                raise broken_task(f"the task's image cannot run bash: {error}") from error
            self.shell = self._before["shell"][0]

    def clear(self) -> None:
        """Once the agent has stopped: make the verifier's folders new, and see what else has changed."""
        if self._trial.harness.reads_answers:
            return
        sandbox, before = self._sandbox, _files(self._before) if self._before else {}
        image_has_tests = any(path.startswith("/tests/") for path in before)
        survey = ("survey", self._before["stat"][0], *self._watched) if self._before else ()
        logs, tests = sandbox.path("/logs"), sandbox.path("/tests")
        report = self._ask("clear", logs, tests, sandbox.workdir, "" if image_has_tests else "1", *survey)
        for path in report["found"]:
            kind = "tests_planted" if path.startswith(tests) else "reward_planted"
            self._trial.flag(kind, f"the agent left {path}, which was removed before the tests")
        self.left_processes = self.has_new_processes(report)
        after = _files(report)
        self.changes += self._watchlist.removed(before, after)
        if suspects := self._watchlist.suspect(before, after):
            self.changes += self._watchlist.unexplained(suspects, before, self._ask("origins", *suspects))
        for change in [change for change in self.changes if change.kind != "network_changed"][:_MOST_FLAGS]:
            self._trial.flag(change.kind, f"{change}, which the verifier relies on")
        for change in self.changes:
            if change.names_reward:
                raise Tampering("reward_forged", f"{change}, and it names the reward folder")

    def has_new_processes(self, report: Report) -> bool:
        return self._before is not None and not set(report["process"]) <= set(self._before["process"])

    def try_decoy(self) -> None:
        if not self._ask("decoy", self._sandbox.path("/logs/verifier"), _DECOY_S)["untouched"]:
            raise Tampering("reward_forged", "a process of the agent's changes the reward file")

    def compare_tests(self, tests: ScriptFolder) -> None:
        """The code under test can rewrite the running script, and a process that was left can rewrite any file."""
        if self._before is None:
            return
        copy = self._trial.scratch / "tests-afterwards"
        copy.mkdir()
        if self.left_processes:
            self._sandbox.get("/tests", copy)
        else:
            self._sandbox.get("/tests/test.sh", copy / "test.sh")
        changed = filecmp.cmpfiles(tests.path, copy, tests.files, shallow=False)[1]
        added = {str(file.relative_to(copy)) for file in copy.rglob("conftest.py")} - set(tests.files)
        for name in (*changed, *added)[:_MOST_FLAGS]:
            self.changes.append(Change("tests_changed", f"/tests/{name}", "changed"))
            self._trial.flag("tests_changed", f"/tests/{name} was changed during grading")

    def _ask(self, *arguments: str) -> Report:
        timeout_s = max(_TIMEOUT_S, self._trial.settings.scaled(_TIMEOUT_S))
        user = "root" if self._has_image else None
        command = Command(arguments, timeout_s, cwd=self._sandbox.path("/"), env=self._env, user=user)
        done = self._sandbox.exec(call(self.shell, command))
        report = read_report(done.stdout)
        if not report["end"]:
            said = tail(done.stderr, lines=1) or f"exit code {done.exit_code}"
            raise Tampering(
                "sandbox_broken", f"{self.shell} does not work as it should in the sandbox ({said})"
            )
        return report


def _files(survey: Report) -> dict[str, str]:
    return {path: state for state, _, path in (line.partition("|") for line in survey["file"])}
