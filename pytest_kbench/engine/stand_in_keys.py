"""In a replay with no key: SDKs refuse to make a client without one, and agents make theirs on import."""

import builtins
import contextlib
import functools
import os
import re
import sys
import threading
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from pytest_kbench.providers.access import stand_in_variables
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.settings import Settings


class StandInKeys:
    """Sets the missing variables while conftest files and tests are imported, and while a trial runs.

    A test file that looks whether a key is set, as for `skipif`, sees the truth. What it imports does not.
    """

    def __init__(self, config: pytest.Config) -> None:
        given = config.known_args_namespace
        self._variables: dict[str, str] = {}
        with contextlib.suppress(UsageError, TypeError):  # the engine will say what is wrong
            base = config.invocation_params.dir if given.kbench_replay else config.rootpath
            settings = Settings(
                root=config.rootpath,
                replay=base / os.path.expanduser(given.kbench_replay or config.getini("kbench_replay")),
                providers=tuple(given.kbench_provider or config.getini("kbench_provider") or ()),
            )
            self._variables = stand_in_variables(settings)
        self._shown: list[str] | None = None
        self._depth = 0
        self._looks_for_key = functools.cache(self._read_whether_it_looks)

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        original, thread = builtins.__import__, threading.current_thread()

        def with_keys(*args: Any, **options: Any) -> Any:
            __tracebackhide__ = True
            code = sys._getframe(1).f_code
            if self._depth or code.co_name != "<module>" or threading.current_thread() is not thread:
                return original(*args, **options)
            self._depth += 1
            self._show()
            try:
                return original(*args, **options)
            finally:
                self._depth -= 1
                if self._looks_for_key(code.co_filename):
                    self._hide()

        builtins.__import__ = with_keys if self._variables else original
        try:
            yield
        finally:
            builtins.__import__ = original
            self._hide()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        with self.importing():
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        if "kbench_harness" in getattr(item, "fixturenames", ()):
            self._show()
        yield

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        try:
            yield
        finally:
            self._hide()

    def _show(self) -> None:
        if self._shown is None:
            self._shown = [name for name in self._variables if name not in os.environ]
            os.environ.update({name: self._variables[name] for name in self._shown})

    def _hide(self) -> None:
        for name in self._shown or ():
            if os.environ.get(name) == self._variables[name]:  # else the project has set it since
                del os.environ[name]
        self._shown = None

    def _read_whether_it_looks(self, file: str) -> bool:
        """`environ["NAME"]` does not look: it needs the key."""
        with contextlib.suppress(OSError):
            source = Path(file).read_text(encoding="utf-8", errors="replace")
            return bool(re.search(rf"(?<!environ\[.)\b(?:load_dotenv|{'|'.join(self._variables)})\b", source))
        return False
