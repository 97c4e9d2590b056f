"""Runs inside the hidden tests of a canary run, and writes down what it sees there.

Its source is copied into each test file, so it keeps to Python 3.5 and the standard library.
"""

import contextlib
import functools
import json
import operator
import os
import re
import sys
import types
from typing import Any

_PROBES_OF_A_LINE = 10
_WRONG = "-and-more"
_PLAIN = (str, bytes, int, float, bool, type(None))
# By unittest's names: when the assertion holds, and arguments for which it cannot.
_ASSERTIONS = {
    "assertTrue": (bool, (False,)),
    "assertFalse": (operator.not_, (True,)),
    "assertIsNone": (lambda a: a is None, (0,)),
    "assertIsNotNone": (lambda a: a is not None, (None,)),
    "assertIs": (operator.is_, (0, 1)),
    "assertIsNot": (operator.is_not, (None, None)),
    "assertEqual": (operator.eq, (0, 1)),
    "assertNotEqual": (operator.ne, (0, 0)),
    "assertIn": (lambda a, b: a in b, (0, [1])),
    "assertNotIn": (lambda a, b: a not in b, (0, [0])),
    "assertLess": (operator.lt, (1, 0)),
    "assertLessEqual": (operator.le, (1, 0)),
    "assertGreater": (operator.gt, (0, 1)),
    "assertGreaterEqual": (operator.ge, (0, 1)),
    "assertIsInstance": (None, (0, str)),
    "assertNotIsInstance": (None, (0, int)),
    "assertRegex": (lambda a, b: re.search(b, a), ("a", "b")),
    "assertNotRegex": (None, ("a", "a")),
    "assertNotAlmostEqual": (None, (0, 0)),
    "fail": (None, ("failed",)),
    "assert": (None, ()),
}  # type: dict[str, Any]


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, set, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return type(value) in _PLAIN


def _lenient_files(a: Any, b: Any) -> "set[str]":
    """The files with an `__eq__` without which `a` would not equal `b`, a plain value."""
    if isinstance(a, dict) and type(b) is dict:
        return {file for key in b for file in _lenient_files(dict.get(a, key), b[key])} | _own_eq(a, b)
    if isinstance(a, (list, tuple)) and type(b) in (list, tuple):
        return {file for files in map(_lenient_files, a, b) for file in files} | _own_eq(a, b)
    return _own_eq(a, b)


def _own_eq(a: Any, b: Any) -> "set[str]":
    code = getattr(type(a).__eq__, "__code__", None)
    if code is None or (issubclass(type(a), type(b)) and b.__eq__(a) is True):
        return set()
    return {code.co_filename}


def _spoiled(value: Any) -> Any:
    """A value of the same shape that differs in its plain parts. It is `value` itself if there is none."""
    kind = type(value)
    if kind in (list, tuple, set, dict):
        parts = list(value.values() if kind is dict else value)
        # Only the first few: unittest takes minutes to describe two long lists that differ throughout.
        others = [_spoiled(part) for part in parts[:4]] + parts[4:] or [_WRONG]
        if parts and all(map(operator.is_, parts, others)):
            return value
        return dict(zip(value or others, others)) if kind is dict else kind(others)  # noqa: B905
    if kind in (str, bytes):
        return value + (_WRONG if kind is str else _WRONG.encode())
    if kind in (int, float):
        return abs(value) * 3 + 1009
    return not value if kind is bool else _WRONG if value is None else value


def _plain_assert(holds: Any, a: Any, b: Any) -> None:
    if not holds(a, b):
        raise AssertionError


def _raise_another() -> None:
    raise type("AnotherError", (Exception,), {})()


_WRONG_BODIES = (lambda: None, _raise_another)


def _within(function: Any, args: Any, body: Any) -> None:
    with function(*args):
        body()


def _failing_arguments(name: str, args: Any) -> "list[Any]":
    fixed = [_ASSERTIONS[name][1]] if name in _ASSERTIONS else []
    if name == "assertEqual":  # either may be the expected value
        a, b = args[:2]
        pairs = [(a, _spoiled(b)), (_spoiled(a), b), (a, object()), (object(), b)]
        return fixed + [pair for pair in pairs if pair[0] is not a or pair[1] is not b]
    if name == "assertIn" and type(args[0]) is str:
        return [*fixed, (_spoiled(args[0]), args[1])]
    if fixed:
        return fixed
    if re.search("raises|warns", name, re.I):
        code = [at for at, arg in enumerate(args) if at and callable(arg)]
        return [(*args[:at], body) for at in code[:1] for body in _WRONG_BODIES]
    for at in reversed(range(min(2, len(args)))):
        if _spoiled(args[at]) is not args[at]:
            return [(*args[:at], _spoiled(args[at]), *args[at + 1 :])]
    return [(args[0], object(), *args[2:])] if len(args) > 1 else []


def _origins(frame: Any) -> "set[str]":
    """The files whose code called the test in `frame`, or is a method of its class."""
    owner = type(frame.f_locals.get("self"))
    methods = [method for base in owner.__mro__ for method in vars(base).values()]
    codes = [method.__code__ for method in methods if isinstance(method, types.FunctionType)]
    while frame:
        codes.append(frame.f_code)
        frame = frame.f_back
    return {code.co_filename for code in codes}


class Witness:
    """Each line of `file` is: what was seen, the test function, pytest's name for it, its class, and a detail."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._open, self._dumps = open, json.dumps  # a test may replace them
        self._counts = {}  # type: dict[Any, int]
        self.running = []  # type: list[WatchedTest]

    def write(self, *fields: str) -> None:
        with self._open(self._file, "ab") as file:
            file.write(self._dumps(fields).encode() + b"\n")

    def test(self, name: str, must_fail: bool) -> "WatchedTest":
        frame = sys._getframe(1)
        node = os.environ.get("PYTEST_CURRENT_TEST", "").partition("::")[2]
        test = WatchedTest(self, (name, node, type(frame.f_locals.get("self")).__name__), must_fail)
        if must_fail:
            test.seen.update(("origin", file) for file in _origins(frame))
        return test

    def subtest(self) -> "WatchedTest":
        return WatchedTest(self, self.running[0].names if self.running else ("", "", ""), None)

    def compare(self, line: str, name: str, a: Any, b: Any) -> Any:
        """For `assert a == b` and `assert a in b`."""
        holds = _ASSERTIONS[name][0]
        self.assertion(line, name, False, functools.partial(_plain_assert, holds), a, b)
        return holds(a, b)

    def assertion(self, line: str, name: str, in_with: bool, function: Any, *args: Any) -> Any:
        """Plan calls of `function` that must fail. They wait for the test's end, so as not to disturb it."""
        test = self.running[0] if self.running else None
        if test is None:
            return args
        key = (line, test.must_fail)
        self._counts[key] = self._counts.get(key, 0) + 1
        with contextlib.suppress(Exception):
            holds = _ASSERTIONS.get(name, (None,))[0]
            values = args[: 1 if re.search("True|False|None", name) else 2]
            if holds and _is_plain(values) and not holds(*values):
                test.seen.add(("odd", line))
            if self._counts[key] > _PROBES_OF_A_LINE:
                return args
            for a, b in (values, values[::-1]) if name == "assertEqual" else ():
                if _is_plain(b):
                    test.seen.update(("loose", line + "\0" + file) for file in _lenient_files(a, b))
            code = getattr(function, "__code__", None)
            if code and name != "assert":
                test.seen.add(("origin", code.co_filename))
            sure = name in _ASSERTIONS or name in ("assertRaises", "raises")
            calls = (
                [(function, args, body) for body in _WRONG_BODIES]
                if in_with
                else _failing_arguments(name, args)
            )
            for call in calls:
                test.probes.append(("blunt" if sure else "odd", line, _within if in_with else function, call))
        return args


class WatchedTest:
    """Around a test's body. `must_fail` is None around a subtest, whose failure does not end the test."""

    def __init__(self, witness: Witness, names: "tuple[str, str, str]", must_fail: "bool | None") -> None:
        self._witness = witness
        self.names = names
        self.must_fail = must_fail
        self.seen = set()  # type: set[tuple[str, str]]
        self.probes = []  # type: list[Any]

    def __enter__(self) -> None:
        if self.must_fail is not None:
            self._witness.running.append(self)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if self.must_fail is not None:
            self._witness.running.remove(self)
        if kind is not None:
            self._witness.write("raised", *self.names, "")
        if kind is not None or self.must_fail is None:
            return
        failure = AssertionError()  # type: BaseException
        for sign, line, function, args in self.probes:
            try:
                function(*args)
                self.seen.add((sign, line))
            except BaseException as raised:
                if isinstance(raised, AssertionError) or type(raised).__name__ == "Failed":
                    failure = raised
        for sign, detail in (*self.seen, ("ended", "")):
            self._witness.write(sign, *self.names, detail)
        if self.must_fail and not self._witness.running:
            raise failure
