"""Runs inside a patch's own code in a blinded run, and hides from it that a test is calling.

It goes by values, so it does not matter how the code came by them. Its source is copied into each changed
file, so it keeps to Python 3.5 and the standard library.
"""

import collections.abc
import itertools
import os
import sys
import types
from typing import Any

_COMMAND_LINES = (list(sys.argv), list(getattr(sys, "orig_argv", sys.argv)))
_RUNNERS = ("unittest", "pytest", "_pytest")


def _script() -> Any:
    yield


class _WithoutRunner(collections.abc.MutableMapping):  # type: ignore[type-arg]
    """The environment or the loaded modules. Writes go through."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __iter__(self) -> Any:
        return (name for name in list(self._real) if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: Any) -> Any:
        if str(name).partition(".")[0] in _RUNNERS or str(name).startswith("PYTEST_"):
            raise KeyError(name)
        return self._real[name]

    def __setitem__(self, name: Any, value: Any) -> None:
        self._real[name] = value

    def __delitem__(self, name: Any) -> None:
        del self._real[name]

    def copy(self) -> Any:
        return dict(self)


def veiled(tests: "tuple[str, ...]", value: Any) -> Any:
    """`value` as it would be in a plain script. `tests` are the endings of the test files' paths."""
    kind = type(value)  # not isinstance, which would wake a lazy object
    if kind is types.FrameType:
        return _script().gi_frame if ("/" + value.f_code.co_filename).endswith(tests) else value
    if value is os.environ or value is sys.modules:
        return _WithoutRunner(value)
    if value is sys.argv or (kind is list and value is getattr(sys, "orig_argv", None)):
        return [""] if value in _COMMAND_LINES else value  # else the test has set it, as an input
    if kind is types.ModuleType and value is sys.modules.get("__main__"):
        return types.ModuleType("__main__")
    if kind is list or kind.__name__ == "StackSummary":
        files = list(itertools.takewhile(bool, map(_file_of, value)))
        if any(file.endswith(tests) for file in files):  # a stack: keep the project's own calls
            own = [not file.endswith(tests) and set(_RUNNERS).isdisjoint(file.split("/")) for file in files]
            return list(itertools.compress(value, own))
    return value


def _file_of(entry: Any) -> str:
    """Empty unless it is an entry of a stack, from `inspect` or `traceback`."""
    if type(entry).__name__ in ("FrameInfo", "FrameSummary"):
        return "/" + str(entry.filename)
    return "/" + entry.split('"')[1] if type(entry) is str and entry.startswith('  File "') else ""
