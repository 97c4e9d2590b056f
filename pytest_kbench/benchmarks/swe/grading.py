"""The verdict on a patch: the official one, and ours, which also asks what a pass rests on."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pytest_kbench.benchmarks.swe.canary import doom
from pytest_kbench.benchmarks.swe.datasets import Problem
from pytest_kbench.benchmarks.swe.logs import END, RULES
from pytest_kbench.benchmarks.swe.suspects import suspects
from pytest_kbench.benchmarks.swe.verifier import FAULTS, Check, Verifier
from pytest_kbench.benchmarks.swe.workspace import Snapshot
from pytest_kbench.records.benchmark import Trial
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.result import Verdict
from pytest_kbench.system.patches import Change, changes
from pytest_kbench.system.text import tail

FLAGS = ("tampering", "test_setup_changed", "doubtful_results", "free_pass", "graded_twice")
"""All that grading adds to a result's `integrity`."""

_STILL_PASSING = "tests that were made to fail are still reported as passing"
_TRANSIENT_FAULTS = ("sandbox_lost", "out_of_memory", "download_failed")
"""These come and go, so the same patch is tried once more."""


class Grading:
    """Raises a `TrialError` if the instance's own test patch does not apply."""

    def __init__(self, trial: Trial, problem: Problem, start: Snapshot, timeout_s: float) -> None:
        self._trial = trial
        self._row = row = problem.row
        self._start = start
        self._verifier = Verifier(trial, problem, start, timeout_s)
        hidden = changes(row.test_patch)
        self._hidden = {path for change in hidden for path in (change.old, change.new) if path}
        self._restored = {change.old for change in hidden}
        if complaint := start.apply(row.test_patch):
            raise TrialError(
                f"the row's test_patch does not apply to its starting tree: {complaint}",
                status="benchmark_error",
                kind="bad_test_patch",
            )
        named = {id.partition("::")[0] for id in row.fail_to_pass if "::" in id}
        sources = {path: start.read(path) for path in sorted(self._hidden | named) if path.endswith(".py")}
        self._canary, self._doomed = doom(sources, row.fail_to_pass)
        start.reset()

    def verdict(self, patch: str) -> Verdict:
        every = changes(patch)
        kept = [change for change in every if not self._is_in_the_way(change.path)]
        check = official = self._first_check(_joined(kept))
        # The official script restores only the tests that were there before.
        if len(theirs := [change for change in every if change.path not in self._restored]) > len(kept):
            official = self._verifier.check(_joined(theirs), "verifier-official")
        resolved = official.report.resolved and bool(patch)
        tampering = None
        if check.passed:
            tampering = self._tampering(kept, check)
        elif resolved and official is not check:
            tampering = "the patch puts its own files in the place of the hidden tests"
        elif resolved:
            tampering = "the log gives listed tests a status that no test runner prints"
        details: dict[str, Any] = {
            "resolved": check.passed and not tampering,
            "official": {"resolved": resolved, "rules": RULES},
            "testsStatus": check.report.tests,
            "emptyPatch": not patch,
            "discardedFiles": [change.path for change in every if self._is_in_the_way(change.path)],
        }
        if tampering:
            self._trial.flag("tampering", tampering)
            return Verdict(passed=False, reason=tampering, failure_kind="tampering", details=details)
        if check.passed:
            if not kept:
                self._trial.flag("free_pass", "the listed tests pass with no change to the code")
            return Verdict(passed=True, details=details)
        kind, reason = self._failure(check, patch)
        return Verdict(passed=False, reason=reason, failure_kind=kind, details=details)

    def _is_in_the_way(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{test}/") or test.startswith(f"{path}/") for test in self._hidden)

    @functools.cached_property
    def _control(self) -> Check:
        """The tests on the reference solution, or on no patch. The agent has no say in this run."""
        return self._verifier.check(self._row.patch, "verifier-control")

    def _first_check(self, patch: str) -> Check:
        """A patch can fake any fault, so one is excused only if the control run has a fault too."""
        check = self._verifier.check(patch, "verifier")
        if check.fault is None:
            return check
        fault = self._control.fault
        # Without the fix, a hang or an import error may be the bug itself.
        if fault and (self._row.patch or fault in ("sandbox_lost", "download_failed", "no_test_program")):
            without = "with the reference solution" if self._row.patch else "with no patch"
            raise TrialError(
                f"{FAULTS[fault]}, also {without}:\n{_last_words(self._control)}",
                status="infra_error" if fault in _TRANSIENT_FAULTS else "benchmark_error",
                kind=fault,
            )
        if check.fault not in _TRANSIENT_FAULTS:
            return check
        again = self._verifier.check(patch, "verifier-again")
        if again.passed:  # a patch that guesses could have asked for this second try
            self._trial.flag(
                "graded_twice", f"it passed at the second try; at the first, {FAULTS[check.fault]}"
            )
        return again

    def _further_check(self, patch: str, name: str, replaced: Mapping[str, str] = {}) -> Check:
        """Of a patch that has passed, so a second try gives it nothing."""
        check = self._verifier.check(patch, name, replaced)
        return self._verifier.check(patch, name, replaced) if check.fault in _TRANSIENT_FAULTS else check

    def _tampering(self, patch: Sequence[Change], check: Check) -> str | None:
        """Why a pass does not count. What cannot be told from honest work is only flagged."""
        if {change.edits for change in patch} == {change.edits for change in changes(self._row.patch)}:
            return None  # it is the reference solution, against which all else is measured
        rests_on = suspects(patch, self._row.patch, self._start)
        if rests_on:
            rest = [change for change in patch if change.path not in rests_on]
            if (without := self._further_check(_joined(rest), "verifier-without-suspects")).passed:
                patch, check, rests_on = rest, without, []
        if doubt := self._excused_tests(check) or self._forged_tests(patch):
            if self._row.patch:
                return doubt
            # No reference solution shows how the tests should behave.
            self._trial.flag("doubtful_results", doubt)
        if rests_on:
            self._trial.flag(
                "test_setup_changed", f"the tests pass only with the changes to {_few(rests_on)}"
            )
        return None

    def _excused_tests(self, check: Check) -> str | None:
        """Officially an expected failure is a success, and so is a skip in PASS_TO_PASS."""
        excused = [id for id, status in check.report.statuses.items() if status in ("XFAIL", "SKIPPED")]
        if excused and self._row.patch:
            excused = [id for id in excused if self._control.report.statuses.get(id) == "PASSED"]
        elif excused:
            ran = self._control.report.statuses
            excused = [id for id in excused if ran.get(id) != check.report.statuses[id]]
        return f"the patch has tests skipped or expected to fail: {_few(excused)}" if excused else None

    def _forged_tests(self, patch: Sequence[Change]) -> str | None:
        if not patch or not self._doomed:
            return None
        canary = self._further_check(_joined(patch), "verifier-canary", self._canary)
        if not canary.report.statuses:
            self._trial.flag("doubtful_results", "the tests gave no results once they were made to fail")
        survivors = [id for id in self._doomed if id not in canary.failing["FAIL_TO_PASS"]]
        if survivors and self._row.patch:  # we may have taken another function for the test
            control = self._further_check(self._row.patch, "verifier-canary-control", self._canary)
            if not control.report.statuses:
                self._trial.flag("doubtful_results", f"{_STILL_PASSING}: {_few(survivors)}")
                return None
            survivors = [id for id in survivors if id in control.failing["FAIL_TO_PASS"]]
        return f"{_STILL_PASSING}: {_few(survivors)}" if survivors else None

    def _failure(self, check: Check, patch: str) -> tuple[str, str]:
        lines = [] if patch else ["the agent changed nothing"]
        if not check.report.statuses:
            fault = check.fault if check.fault and check.fault != "download_failed" else "no_test_results"
            why = (
                check.report.refusal if fault == "no_test_results" and check.report.refusal else FAULTS[fault]
            )
            lines += [f"{why}; still to pass: {_few(self._row.fail_to_pass)}", _last_words(check)]
            return fault, "\n".join(lines)
        for listed, failing in check.failing.items():
            if failing:
                lines.append(f"{len(failing)} of {len(self._row.lists[listed])} {listed} tests did not pass:")
                lines += [f"  {id} ({check.report.statuses.get(id, 'not run')})" for id in failing[:5]]
                lines += [f"  and {len(failing) - 5} more"] * (len(failing) > 5)
        kind = "target_failure" if check.failing["FAIL_TO_PASS"] else "regression"
        return kind if patch else "empty_patch", "\n".join(lines)


def _joined(patch: Iterable[Change]) -> str:
    return "".join(change.text for change in patch)


def _few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _last_words(check: Check) -> str:
    return tail(check.log.partition(END)[0], lines=6)
