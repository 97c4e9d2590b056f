"""Test logs, read as `swebench` 5.0.2 reads them.

The ids that a row expects are the official parsers' output, so their defects are part of the format. The
code under test writes much of a log: every parser here takes linear time.
"""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

Statuses = dict[str, str]
"""A status word by test id. A later line overrides an earlier one."""

_WORDS = ("PASSED", "FAILED", "ERROR", "SKIPPED", "XFAIL")
_SKIP_COUNT = re.compile(r"\[\d+\]")
_COLOUR_CODE = re.compile(r"\[\d+m")
_CONTROL_CHARACTER = re.compile(r"[\x01-\x1f]")


def _names_a_test(words: list[str]) -> bool:
    return len(words) > 1 and not (words[0] == "SKIPPED" and _SKIP_COUNT.fullmatch(words[1]))


def _summary_lines(log: str) -> Iterator[tuple[str, str]]:
    """The id, cut at its first space, and the status of each line of `pytest -rA`."""
    for line in log.split("\n"):
        if line.startswith(_WORDS):
            words = (line.replace(" - ", " ") if line.startswith("FAILED") else line).split()
            if _names_a_test(words):
                yield words[1], words[0]


def _pytest(log: str) -> Statuses:
    return dict(_summary_lines(log))


def _matplotlib(log: str) -> Statuses:
    return _pytest(log.replace("MouseButton.LEFT", "1").replace("MouseButton.RIGHT", "3"))


def _pytest_short_paths(log: str) -> Statuses:
    return {_with_short_path(test): status for test, status in _summary_lines(log)}


def _with_short_path(test: str) -> str:
    name, _, rest = test.partition("[")
    parameter, closed, _ = rest.rpartition("]")
    if not closed:
        return test
    if parameter[:1] == "/" and parameter[:2] != "//" and "*" not in parameter:
        parameter = parameter[parameter.rindex("/") :]
    return f"{name}[{parameter}]"


def _pytest_whole_ids(log: str) -> Statuses:
    found = {}
    for coloured in log.split("\n"):
        line = _CONTROL_CHARACTER.sub("", _COLOUR_CODE.sub("", coloured))
        if line.startswith(_WORDS):
            words = (line.partition(" - ")[0] if line.startswith("FAILED") else line).split()
            if _names_a_test(words):
                found[" ".join(words[1:])] = words[0]
        elif line.endswith(_WORDS) and len(words := line.split()) > 1:
            found[" ".join(words[:-1])] = words[-1]
    return found


def _seaborn(log: str) -> Statuses:
    found = {}
    for line in log.split("\n"):
        match line.split(maxsplit=2):
            case [_, test, *_] if line.startswith("FAILED"):
                found[test] = "FAILED"
            case [test, second, *_] if " PASSED " in line:
                if second == "PASSED":
                    found[test] = "PASSED"
            case [_, test, *_] if line.startswith("PASSED"):
                found[test] = "PASSED"
    return found


_SYMPY_ENDINGS = {"ok": "PASSED", "F": "FAILED", "E": "ERROR"}


def _sympy(log: str) -> Statuses:
    banners, tests = {}, {}
    for line in log.split("\n"):
        title = line.partition(" ")[2].rpartition(" ")[0]
        if ".py:" in title:  # ____ path.py:test_x ____
            banners[title] = "FAILED"
        start, _, ending = line.strip().rpartition(" ")
        if start.startswith("test_") and ending in _SYMPY_ENDINGS:
            tests[start.split()[0]] = _SYMPY_ENDINGS[ending]
    return banners | tests


_DJANGO_VERSION_TEST = "--version is equivalent to version"
_DJANGO_GLUED_LINE = "Applying sites.0002_alter_domain_unique...test_no_migrations"
_DJANGO_BANNER_END = " silenced).\nok"
_DJANGO_BANNER = re.compile(
    r"^(?>(.*?)\s\.\.\.\sTesting against Django installed in )(?s:.*?) silenced\)\.\nok$", re.M
)
_DJANGO_INTERRUPTIONS = (
    re.compile(r"^(?>(.*?)\s\.\.\.\sInternal Server Error: /).*/\nok$", re.M),
    re.compile(r"^(.*?)\s\.\.\.\sSystem check identified no issues \(0 silenced\)\nok$", re.M),
)


def _django(log: str) -> Statuses:
    found = {}
    running = None
    for line in map(str.strip, log.split("\n")):
        if _DJANGO_VERSION_TEST in line:
            found[_DJANGO_VERSION_TEST] = "PASSED"
        if " ... " in line:
            running = line.partition(" ... ")[0]
        if line.endswith((" ... ok", " ... OK", " ...  OK")):
            ending = line[line.rindex(" ... ") :]
            if line.startswith(_DJANGO_GLUED_LINE):
                line = line.partition("...")[2]
            found[line.removesuffix(ending)] = "PASSED"
        found.update(_django_other_endings(line))
        if running is not None and line.startswith("ok"):  # the test printed something first
            found[running] = "PASSED"
    # Past the last banner's end nothing can match, and each try would read on to the end of the log.
    last_banner = f"{log}\n".rfind(f"{_DJANGO_BANNER_END}\n") + len(_DJANGO_BANNER_END)
    interrupted = _DJANGO_BANNER.findall(log[:last_banner])
    interrupted += [test for pattern in _DJANGO_INTERRUPTIONS for test in pattern.findall(log)]
    return found | dict.fromkeys(interrupted, "PASSED")


def _django_other_endings(line: str) -> Iterator[tuple[str, str]]:
    if " ... skipped" in line:
        yield line.partition(" ... skipped")[0], "SKIPPED"
    for word, status in (("FAIL", "FAILED"), ("ERROR", "ERROR")):
        if line.endswith(f" ... {word}"):
            yield line.partition(f" ... {word}")[0], status
        if line.startswith(f"{word}:") and len(words := line.split()) > 1:
            yield words[1], status


_UNITTEST_HEADING = re.compile(r"(?:(FAIL|ERROR): )?(\w+) \(([\w.]+)\)")
_UNITTEST_ENDING = re.compile(
    r"(?:^| \.\.\. )(ok$|FAIL$|ERROR$|expected failure$|unexpected success$|skipped )"
)
_UNITTEST_STATUSES = {"ok": "PASSED", "ERROR": "ERROR", "expected failure": "XFAIL", "skipped ": "SKIPPED"}


def _unittest(log: str) -> Statuses:
    """Ours alone: `python -m unittest -v`, with ids of the form `module.Class.test_x` on every Python."""
    found = {}
    running = None
    for line in log.split("\n"):
        if heading := _UNITTEST_HEADING.match(line):
            failure, name, place = heading.groups()
            running = f"{place.removesuffix(f'.{name}')}.{name}"
            if failure:
                found[running], running = _UNITTEST_STATUSES.get(failure, "FAILED"), None
        if running and (ending := _UNITTEST_ENDING.search(line)):
            found[running], running = _UNITTEST_STATUSES.get(ending[1], "FAILED"), None
    return found


PARSERS: dict[str, Callable[[str], Statuses]] = {
    f"parse_log_{name}": parser
    for parser, names in (
        (_pytest, "pytest flask xarray"),
        (_pytest_short_paths, "pytest_options pylint requests"),
        (_pytest_whole_ids, "pytest_v2 astropy scikit sphinx"),
        (_matplotlib, "matplotlib"),
        (_seaborn, "seaborn"),
        (_sympy, "sympy"),
        (_django, "django"),
        (_unittest, "unittest"),
    )
    for name in names.split()
}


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
class LogReport:
    tests: Mapping[str, Mapping[str, Sequence[str]]]
    """The official `tests_status`: by list, the ids under `success` and `failure`."""
    statuses: Statuses = field(default_factory=dict)
    """Of the listed tests that the log names."""
    refusal: str | None = None
    """Why the log as a whole does not count."""

    @property
    def resolved(self) -> bool:
        return self.refusal is None and not any(tests["failure"] for tests in self.tests.values())


def read_report(
    log: str, parser: str, lists: Mapping[str, Sequence[str]], *, official: bool = True
) -> LogReport:
    """Grade `log` against the ids of `FAIL_TO_PASS` and `PASS_TO_PASS`.

    Unless `official`, what the parser misreads of pytest's summary is put right.
    """
    parse = PARSERS[parser]
    if not official and parse not in (_django, _sympy, _unittest):
        parse = functools.partial(_pytest_as_meant, parse, {id for ids in lists.values() for id in ids})
    found, refusal = _parsed(log.replace("\r\n", "\n").replace("\r", "\n"), parse)
    statuses = listed_statuses(found, lists)
    tests = {}
    for name, ids in lists.items():
        # A garbled status word, such as `PASSED:`, is officially neither a success nor a failure.
        failing = {None, "SKIPPED", *_FAILING}.difference(_SUCCESS[name])
        tests[name] = {
            "success": [id for id in ids if statuses.get(id) in _SUCCESS[name]],
            "failure": [id for id in ids if statuses.get(id) in failing],
        }
    return LogReport(tests, statuses, refusal)


_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# pytest 9 prints `SUBFAILED(i=1) ID`; pytest-subtests, `SUBFAIL ID` with the subtest's name before or after.
_SUBTEST_FAILED = re.compile(r"(?:[\[(].{0,500}? )?SUBFAIL(?:ED)?(?=[ (\[])")
_MEANING = {"PASSED": "PASSED", "XPASS": "PASSED", "XFAIL": "XFAIL", "FAILED": "FAILED", "ERROR": "ERROR"}


def _pytest_as_meant(parse: Callable[[str], Statuses], listed: Collection[str], log: str) -> Statuses:
    """Listed ids are matched letter for letter, and a failure stands whatever else is said of its test."""
    log = _COLOUR.sub("", log)
    exact: Statuses = {}
    for line in log.split("\n"):
        word, _, rest = line.partition(" ")
        if subtest := _SUBTEST_FAILED.match(line):
            exact["a subtest"], status = "FAILED", "FAILED"  # it explains the exit code, listed or not
            places = re.finditer(r" (?=[^ :]++::)", line[subtest.end() : 4000])
            tails = [line[subtest.end() + place.end() :] for place in itertools.islice(places, 8)]
        elif status := _MEANING.get(word, ""):
            tails = [rest]
        else:
            continue
        for id in (id for tail in tails for id in _ids_at_start(tail, listed, cut=bool(subtest))):
            if exact.get(id) not in _FAILING:
                exact[id] = status
    return parse(log) | exact


def _ids_at_start(text: str, ids: Collection[str], *, cut: bool) -> list[str]:
    """The longest of `ids` that is all of `text`, or all but a reason. With `cut`, or all up to a space."""
    ends = [gap.start() for gap in itertools.islice(re.finditer(" " if cut else " - ", text), 32)]
    if not text.partition(" ")[0].count("["):  # an older pytest gives an XPASS its reason without a dash
        ends.insert(0, len(text.partition(" ")[0]))
    return [text[:end] for end in (*ends, len(text)) if text[:end] in ids][-1:]


def listed_statuses(found: Statuses, lists: Mapping[str, Sequence[str]]) -> Statuses:
    return {id: status for ids in lists.values() for id in ids if (status := _status_of(id, found))}


def exit_code(log: str) -> str | None:
    """The test command's, as written: a forged one may have more digits than `int` takes."""
    match = _EXIT_CODE.search(log)
    return match[1] if match else None


def _parsed(log: str, parse: Callable[[str], Statuses]) -> tuple[Statuses, str | None]:
    for marker in _REFUSALS:
        if marker in log:
            return {}, f"the log says {marker.strip('> ')!r}"
    if START not in log or END not in log:
        return {}, "the test script did not reach its end"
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
