"""Under `-n`: workers stop when their controller does, and what they had finished is kept.

Left to xdist, they would go on for five seconds, spending money on results that nobody stores.
"""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any

import pytest

from pytest_kbench.engine.state import SLOT
from pytest_kbench.runs.store import worker_lock

_CLEANUP_S = 8


class Worker:
    """The plugin of a worker."""

    def __init__(self, config: pytest.Config) -> None:
        self._locks = contextlib.ExitStack()
        config.add_cleanup(self._locks.close)
        self._joined: set[str] = set()
        self._controller = os.getppid()
        self._working = True
        config.workerinput["kbench_channel"].setcallback(self._stop, endmarker=None)  # type: ignore[attr-defined]

    def _stop(self, _: None) -> None:
        if self._working:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        slot = item.stash.get(SLOT, None)
        if slot and slot.run.folder not in self._joined and not item.config.option.setuponly:
            self._locks.enter_context(worker_lock(Path(slot.run.folder)))
            self._joined.add(slot.run.folder)
            if os.getppid() != self._controller:  # a resume may have come before our lock
                raise KeyboardInterrupt

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._working = False


class Controller:
    """The plugin of the controller."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def pytest_keyboard_interrupt(self) -> None:
        dsession: Any = self._config.pluginmanager.getplugin("dsession")
        if dsession is None or dsession.sched is None:
            return
        for node in dsession.sched.nodes:
            with contextlib.suppress(OSError):
                node.workerinput["kbench_channel"].close()
        deadline = time.monotonic() + _CLEANUP_S
        with contextlib.suppress(KeyboardInterrupt):  # a second one ends the wait
            for node in dsession.sched.nodes:
                with contextlib.suppress(OSError, EOFError, node.channel.RemoteError):
                    node.channel.waitclose(max(deadline - time.monotonic(), 0))
        for name, arguments in list(
            dsession.queue.queue
        ):  # not `get`: the interrupt may have left its lock held
            if name == "testreport":
                dsession.worker_testreport(**arguments)
