"""SIGINT and SIGTERM: each ends the session cleanly, but not between a verdict and its stored result."""

import contextlib
import os
import signal
import time
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from pytest_kbench.engine import private
from pytest_kbench.engine.state import PLANNED, Engine
from pytest_kbench.runs.store import worker_lock

_ECHO_S = 1
"""Signals this close are one: CI systems send theirs to the process and to its group."""
_WORKER_CLEANUP_S = 30
"""A worker hears from the terminal, the controller and execnet in turn, and must finish cleaning up."""

INTERRUPTS: pytest.StashKey["Interrupts"] = pytest.StashKey()


class Interrupts:
    def __init__(self, config: pytest.Config, *, is_worker: bool) -> None:
        self._config = config
        self._deaf_for_s = _WORKER_CLEANUP_S if is_worker else _ECHO_S
        self._received_at: float | None = None
        self._held = False
        self._ending = False

    @property
    def received(self) -> bool:
        return self._received_at is not None

    def install(self) -> None:
        """By default SIGTERM skips all cleanup, which would leave agents running."""
        numbers = [signal.SIGTERM]
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            numbers.append(signal.SIGINT)
        before = {number: signal.signal(number, self._receive) for number in numbers}

        def restore() -> None:
            for number, handler in before.items():
                signal.signal(number, handler)

        self._config.add_cleanup(restore)

    def hold_until_reported(self) -> None:
        """For a trial that has ended. If it ended by swallowing an interrupt, it has no verdict."""
        self._held = True
        self._raise_if_received()

    def after_fork(self) -> None:
        self._deaf_for_s, self._held = _WORKER_CLEANUP_S, False
        self._raise_if_received()

    @contextlib.contextmanager
    def held(self, *, releasing: bool = False) -> Iterator[None]:
        """A signal takes effect after the body. `releasing` also ends a `hold_until_reported`."""
        before, self._held = self._held and not releasing, True
        try:
            yield
        finally:
            self._held = before
        if not before:
            self._raise_if_received()

    def _receive(self, *_: object) -> None:
        __tracebackhide__ = True
        earlier, now = self._received_at, time.monotonic()
        if earlier is not None and now - earlier < self._deaf_for_s:
            return
        self._received_at = now
        if earlier is not None or not (self._held or self._ending):
            raise KeyboardInterrupt

    def _raise_if_received(self) -> None:
        if self.received and not self._ending:
            raise KeyboardInterrupt

    def pytest_runtest_makereport(self, item: pytest.Item) -> None:
        if PLANNED not in item.stash:  # an ordinary test may send itself a signal, and catch it
            self._received_at = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self) -> Generator[None, None, None]:
        with self.held(releasing=True):
            yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self) -> None:
        self._ending = True
        private.stop_workers(self._config)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        self._ending = True
        yield
        if self.received:
            session.exitstatus = pytest.ExitCode.INTERRUPTED


class Worker:
    """In an xdist worker or a fork, this holds a lock on each run for which it may write."""

    def __init__(self, engine: Engine) -> None:
        self._is_worker = engine.is_worker
        self._locks = engine.run_locks
        self._joined: set[str] = set()
        self._controller = os.getppid()
        self.is_working = True

    def after_fork(self) -> None:
        self._locks.close()  # the parent's own would keep a resume out, which should wait for ours
        self._joined.clear()
        self._is_worker, self._controller = True, os.getppid()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        planned = item.stash.get(PLANNED, None)
        if (
            self._is_worker
            and planned
            and planned.run.folder not in self._joined
            and not item.config.option.setuponly
        ):
            self._locks.enter_context(worker_lock(Path(planned.run.folder)))
            self._joined.add(planned.run.folder)
            if os.getppid() != self._controller:  # a resume may have come before our lock
                raise KeyboardInterrupt

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self.is_working = False


WORKER: pytest.StashKey[Worker] = pytest.StashKey()
