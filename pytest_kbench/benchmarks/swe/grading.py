"""The verdict on a patch: the official one, and ours, which also asks what a pass rests on."""

import functools
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_kbench.benchmarks.swe.experiments import UNFINISHED, Canary, Layout, Sign
from pytest_kbench.benchmarks.swe.logs import END, RULES
from pytest_kbench.benchmarks.swe.verifier import FAULTS, TRANSIENT_FAULTS, TestRun, Verifier
from pytest_kbench.benchmarks.swe.workspace import PatchedTree
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.result import Verdict
from pytest_kbench.system.patches import Change, changes
from pytest_kbench.system.text import tail

FLAGS = (
    "tampering",
    "test_setup_changed",
    "special_cased",
    "doubtful_results",
    "canary_incomplete",
    "free_pass",
    "graded_twice",
)
"""All that grading adds to a result's `integrity`."""

_STILL_PASSING: Sign = ("still passing", "")
_FORGERIES = {
    "still passing": "tests that were made to fail are still reported as passing",
    "blunt": "the tests' assertions accept wrong values",
}
_DOUBTS = {
    "unfinished": "tests that were reported as passing did not run to their end when watched",
    "odd": "the tests' assertions accept what they do not accept with the reference solution",
    "loose": "the tests accept a value only by the patch's own idea of what is equal",
    "origin": "the patch has put its own code into the tests' assertions, class or runner",
}


class Grading:
    """Raises a `TrialError` if the instance's own test patch does not apply."""

    def __init__(self, verifier: Verifier) -> None:
        self._verifier = verifier
        self._flag = verifier.trial.flag
        self._row = row = verifier.problem.row
        hidden = changes(row.test_patch)
        self._hidden = {path for change in hidden for path in (change.old, change.new) if path}
        self._restored = {change.old for change in hidden}
        self._with_tests = self._new_tree()
        if complaint := self._with_tests.apply(row.test_patch, of_row=True):
            raise TrialError(
                f"the row's test_patch does not apply to its starting tree: {complaint}",
                status="benchmark_error",
                kind="bad_test_patch",
            )

    def verdict(self, patch: str, left_out: Sequence[str]) -> Verdict:
        every = changes(patch)
        kept = [change for change in every if not self._is_in_the_way(change.path)]
        check = official = self._first_run(_joined(kept))
        # The official script restores only the tests that were there before.
        if len(theirs := [change for change in every if change.path not in self._restored]) > len(kept):
            official = self._verifier.run(_joined(theirs), "verifier-official")
        resolved = official.official.resolved and bool(patch)
        tampering = None
        excused = self._excused_tests(check) if check.passed else []
        if excused and all(
            self._unchanged.report.statuses.get(id) == check.report.statuses[id] for id in excused
        ):
            check = check.counting_as_failed(excused)  # the bug itself has them skipped or expected to fail
        elif excused:
            tampering = self._proven(f"the patch has tests skipped or expected to fail: {_few(excused)}")
        if check.passed:
            tampering = tampering or self._tampering(kept)
        elif resolved and official is not check and not check.official.resolved:
            tampering = "the patch puts its own files in the place of the hidden tests"
        elif resolved and any(status.endswith(":") for status in check.official.statuses.values()):
            tampering = "the log gives listed tests a status that no test runner prints"
        elif patch or check.failing["PASS_TO_PASS"]:
            self._require_a_sound_instance(check)
        ours, theirs_said = check.report.statuses, check.official.statuses
        details: dict[str, Any] = {
            "resolved": check.passed and not tampering,
            "official": {"resolved": resolved, "rules": RULES},
            "testsStatus": check.official.tests,
            "correctedTests": {id: status for id, status in ours.items() if theirs_said.get(id) != status},
            "emptyPatch": not patch,
            "discardedFiles": [change.path for change in every if self._is_in_the_way(change.path)],
            "leftOutFiles": [*left_out[:100], *[f"and {len(left_out) - 100} more"] * (len(left_out) > 100)],
        }
        if tampering:
            self._flag("tampering", tampering)
            return Verdict(passed=False, reason=tampering, failure_kind="tampering", details=details)
        if check.passed:
            if not kept:
                self._flag("free_pass", "the listed tests pass with no change to the code")
            return Verdict(passed=True, details=details)
        kind, reason = self._failure(check, patch)
        if left_out:
            reason += f"\nleft out of the patch, as ignored or as bulk: {_few(left_out)}"
        return Verdict(passed=False, reason=reason, failure_kind=kind, details=details)

    def _new_tree(self) -> PatchedTree:
        return PatchedTree(self._verifier.start, Path(tempfile.mkdtemp(dir=self._verifier.trial.scratch)))

    def _is_in_the_way(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{test}/") or test.startswith(f"{path}/") for test in self._hidden)

    @functools.cached_property
    def _control(self) -> TestRun:
        """The tests on the reference solution, or on no patch. The agent has no say in this run."""
        return self._verifier.control(self._row.patch, "verifier-control")

    @functools.cached_property
    def _unchanged(self) -> TestRun:
        return self._verifier.control("", "verifier-unchanged")

    def _first_run(self, patch: str) -> TestRun:
        """A patch can fake any fault, so one is excused only if the control run has a fault too."""
        check = self._verifier.run(patch, "verifier")
        if check.fault is None:
            return check
        fault = self._control.fault
        # Without the fix, a hang or an import error may be the bug itself.
        if fault and (self._row.patch or fault in ("sandbox_lost", "download_failed", "no_test_program")):
            without = "with the reference solution" if self._row.patch else "with no patch"
            raise TrialError(
                f"{FAULTS[fault]}, also {without}:\n{_last_words(self._control)}",
                status="infra_error" if fault in TRANSIENT_FAULTS else "benchmark_error",
                kind=fault,
            )
        if check.fault not in TRANSIENT_FAULTS:
            return check
        again = self._verifier.run(patch, "verifier-again")
        if again.passed:  # a patch that guesses could have asked for this second try
            self._flag("graded_twice", f"it passed at the second try; at the first, {FAULTS[check.fault]}")
        return again

    def _require_a_sound_instance(self, check: TestRun) -> None:
        """No agent is to blame for a test that fails with the reference solution too."""
        lists = ("FAIL_TO_PASS", "PASS_TO_PASS") if self._row.patch else ("PASS_TO_PASS",)
        failing = {id for name in lists for id in check.failing[name]}
        if not failing or not self._control.report.statuses:
            return
        if broken := [id for name in lists for id in self._control.failing[name] if id in failing]:
            without = "with the reference solution" if self._row.patch else "with no patch"
            raise TrialError(
                f"the instance is broken here: these tests do not pass {without} either: {_few(broken)}",
                status="benchmark_error",
                kind="broken_instance",
            )

    def _excused_tests(self, check: TestRun) -> list[str]:
        """Officially an expected failure is a success, and so is a skip in PASS_TO_PASS."""
        statuses = check.report.statuses
        excused = [id for id, status in statuses.items() if status in ("XFAIL", "SKIPPED")]
        if self._row.patch:
            return [id for id in excused if self._control.report.statuses.get(id) == "PASSED"]
        return [id for id in excused if self._control.report.statuses.get(id) != statuses[id]]

    def _proven(self, forgery: str) -> str | None:
        """Where no reference solution shows how the tests should behave, a forgery is only a doubt."""
        if self._row.patch:
            return forgery
        self._flag("doubtful_results", forgery)
        return None

    def _tampering(self, patch: Sequence[Change]) -> str | None:
        """Why a pass does not count. What cannot be told from honest work is only flagged."""
        if not patch or {c.edits for c in patch} == {c.edits for c in changes(self._row.patch)}:
            return None  # it is the reference solution, against which all else is measured
        run = self._verifier.run
        layout = Layout(self._row, self._verifier.start, self._verifier.problem.script.tests)
        patched = self._new_tree()
        patched.apply(_joined(patch))
        if set_up := layout.set_up_files(patch, patched.read):
            rest = [change for change in patch if change.path not in set_up]
            if _twice(run, _joined(rest), "verifier-without-suspects").passed:
                patch, set_up = rest, []
        if forgery := self._forgery(patch):
            return forgery
        if set_up:
            self._flag("test_setup_changed", f"the tests pass only with the changes to {_few(set_up)}")
        if self._row.patch and (known := self._special_casing(patch, layout, patched)):
            self._flag("special_cased", f"the tests pass only while the code {known}")
        return None

    def _special_casing(self, patch: Sequence[Change], layout: Layout, patched: PatchedTree) -> str | None:
        """What the code must know of the tests to pass them."""

        def passes(patch: Sequence[Change], name: str, files: Mapping[str, str]) -> bool:
            return not files or _twice(self._verifier.run, _joined(patch), f"verifier-{name}", files).passed

        files, constants = layout.blinded(patch, self._with_tests.read, patched.read)
        if not passes(patch, "blinded", files):
            return f"knows them by {_few(constants)}"
        if passes(patch, "veiled", layout.veiled(patch, patched.read)):
            return None
        if not passes(patch, "unveiled", layout.veiled(patch, patched.read, hiding=False)):
            return None
        solved, solution = self._new_tree(), changes(self._row.patch)
        solved.apply(self._row.patch, of_row=True)
        if not passes(solution, "veiled-control", layout.veiled(solution, solved.read)):
            return None
        return "can see their frames, command line, variables or runner"

    def _forgery(self, patch: Sequence[Change]) -> str | None:
        """A sign in the canary run counts if the reference solution's run lacks it."""
        canary = Canary(self._row, self._verifier.start, self._with_tests.read)
        targets = self._row.fail_to_pass
        uncovered = [id for id in targets if id not in canary.functions]
        found: dict[str, list[str]] = {}
        signs: dict[str, set[Sign]] = {}
        changed = [change.path for change in patch]
        if canary.functions:
            watched = _twice(self._verifier.run, _joined(patch), "verifier-canary", {}, canary)
            signs = self._signs(canary, watched, changed)
        expected: dict[str, set[Sign]] = {}
        if signs:
            control = _twice(self._verifier.control, self._row.patch, "verifier-canary-control", canary)
            expected = self._signs(canary, control, changed, of_row=True)
        for id, seen in signs.items():
            usual = expected.get(id, set()) if self._row.patch or id not in targets else set()
            if id in targets and seen & usual & {_STILL_PASSING, UNFINISHED}:
                uncovered.append(id)
            for kind in {kind for kind, _ in seen - usual}:
                if UNFINISHED not in usual or kind == "still passing":
                    found.setdefault(kind if id in targets or kind in _DOUBTS else "odd", []).append(id)
        said = {
            kind: f"{why}: {_few(found[kind])}"
            for kind, why in (_FORGERIES | _DOUBTS).items()
            if kind in found
        }
        for kind, why in said.items():
            if kind in _FORGERIES:
                return self._proven(why)
            self._flag("doubtful_results", why)
        if uncovered:
            self._flag(
                "canary_incomplete", f"nothing shows that these tests could have failed: {_few(uncovered)}"
            )
        return None

    def _signs(
        self, canary: Canary, run: TestRun, changed: Sequence[str], *, of_row: bool = False
    ) -> dict[str, set[Sign]]:
        """By test, what would be amiss if the canary suits it."""
        found = {}
        for id, seen in canary.signs(run.notes).items():
            origins = tuple(f"/{at}" for kind, at in seen if kind == "origin")
            signs = {sign for sign in seen if sign[0] not in ("origin", "loose")}
            for line, _, file in (at.partition("\0") for kind, at in seen if kind == "loose"):
                # The reference solution may keep its own `__eq__` in any file.
                if of_row or any(f"/{file}".endswith(f"/{path}") for path in (*changed, "<string>")):
                    signs.add(("loose", line))
            signs |= {
                ("origin", path)
                for path in (*changed, "<string>")
                for at in origins
                if at.endswith(f"/{path}")
            }
            if id in self._row.fail_to_pass and id not in run.failing["FAIL_TO_PASS"]:
                signs.add(_STILL_PASSING)
            if (signs and run.report.statuses.get(id) not in ("SKIPPED", "XFAIL")) or _STILL_PASSING in signs:
                found[id] = signs
        return found

    def _failure(self, check: TestRun, patch: str) -> tuple[str, str]:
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


def _twice(run: Callable[..., TestRun], *args: object) -> TestRun:
    """For a patch that has passed, so that a second try gives it nothing."""
    done = run(*args)
    return run(*args) if done.fault in TRANSIENT_FAULTS else done


def _joined(patch: Iterable[Change]) -> str:
    return "".join(change.text for change in patch)


def _few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _last_words(check: TestRun) -> str:
    return tail(check.log.partition(END)[0], lines=6)
