"""From the log of an eval script to each listed test's verdict, by the rules of `swebench` 5.0.2."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pytest_kbench.benchmarks.swe.logs import PARSERS, Statuses

RULES = "swebench 5.0.2"
START = ">>>>> Start Test Output"
END = ">>>>> End Test Output"
EXIT_CODE = ">>>>> Test Exit Code"
APPLY_FAILED = ">>>>> Patch Apply Failed"

_REFUSALS = (APPLY_FAILED, ">>>>> Reset Failed", ">>>>> Tests Errored", ">>>>> Tests Timed Out")
_EXIT_CODE = re.compile(rf"{EXIT_CODE}:\s*(-?\d+)")
_PASSING = ("PASSED", "XFAIL")
_FAILING = ("FAILED", "ERROR")
_SUCCESS = {"FAIL_TO_PASS": _PASSING, "PASS_TO_PASS": (*_PASSING, "SKIPPED")}


@dataclass(frozen=True, slots=True)
class Report:
    tests: Mapping[str, Mapping[str, Sequence[str]]]
    """The official `tests_status`: by list, the ids under `success` and `failure`."""
    statuses: Statuses = field(default_factory=dict)
    """Of the listed tests that the log names."""
    refusal: str | None = None
    """Why the log as a whole does not count."""

    @property
    def resolved(self) -> bool:
        return self.refusal is None and not any(tests["failure"] for tests in self.tests.values())


def read_report(log: str, parser: str, lists: Mapping[str, Sequence[str]]) -> Report:
    """Grade `log` against the ids of `FAIL_TO_PASS` and `PASS_TO_PASS`."""
    found, refusal = _parsed(log.replace("\r\n", "\n").replace("\r", "\n"), parser)
    statuses = listed_statuses(found, lists)
    tests = {}
    for name, ids in lists.items():
        # A garbled status word, such as `PASSED:`, is officially neither a success nor a failure.
        failing = {None, "SKIPPED", *_FAILING}.difference(_SUCCESS[name])
        tests[name] = {
            "success": [id for id in ids if statuses.get(id) in _SUCCESS[name]],
            "failure": [id for id in ids if statuses.get(id) in failing],
        }
    return Report(tests, statuses, refusal)


def listed_statuses(found: Statuses, lists: Mapping[str, Sequence[str]]) -> Statuses:
    return {id: status for ids in lists.values() for id in ids if (status := _status_of(id, found))}


def exit_code(log: str) -> str | None:
    """The test command's, as written: a forged one may have more digits than `int` takes."""
    match = _EXIT_CODE.search(log)
    return match[1] if match else None


def _parsed(log: str, parser: str) -> tuple[Statuses, str | None]:
    for marker in _REFUSALS:
        if marker in log:
            return {}, f"the log says {marker.strip('> ')!r}"
    if START not in log or END not in log:
        return {}, "the test script did not reach its end"
    parse = PARSERS[parser]
    found = parse(log.split(START, 2)[1].partition(END)[0]) or parse(log)
    if not found:
        return {}, "the log holds no test results"
    code = exit_code(log)
    if code and code.strip("-0") and not any(status in _FAILING for status in found.values()):
        return {}, f"the test command exited with {code[:9]}, yet the log shows no failure"
    return found, None


def _status_of(id: str, found: Statuses) -> str | None:
    if id in found or id.count("[") <= id.count("]"):
        return found.get(id)
    # The dataset has ids that were cut inside their parameter.
    candidates = [status for test, status in found.items() if test.startswith(id)]
    return candidates[0] if len({status in _PASSING for status in candidates}) == 1 else None
