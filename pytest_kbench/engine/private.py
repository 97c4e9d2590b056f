"""All that we use of pytest, pluggy and xdist beyond their public API, each with its reason.

It imports nothing else of the engine: every xdist session loads it.
"""

import atexit
import contextlib
import functools
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import metadata
from typing import Any, ParamSpec, TypeVar

import pluggy
import pytest

_P = ParamSpec("_P")
_T = TypeVar("_T")
_WORKER_CLEANUP_S = 8


def _unsupported(what: str) -> pytest.UsageError:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("pytest", "pluggy", "pytest-xdist"))
    return pytest.UsageError(
        f"pytest-kbench does not work with {versions}: {what}. Upgrade pytest-kbench, or install pytest 9.2 "
        "and pytest-xdist 3.9."
    )


def _checked(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Turns a private name that is gone into a message. Errors of the code that it calls pass through."""

    @functools.wraps(function)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return function(*args, **kwargs)
        except (AttributeError, ImportError) as error:
            frames = error.__traceback__
            while frames and frames.tb_next:
                frames = frames.tb_next
            if frames and frames.tb_frame.f_globals is globals():
                raise _unsupported(str(error)) from None
            raise

    return checked


@_checked
def check_versions() -> None:
    """For the names that we override: if one were gone, nothing would raise."""
    _ = pytest.Module._getobj


class ModuleInMemory(pytest.Module):
    """Benchmark items have no test file, and pytest has no public way to give a collector its module."""

    @staticmethod
    def module_object() -> object:
        raise NotImplementedError

    def _getobj(self) -> Any:
        return self.module_object()


@_checked
def fixture_overrides(metafunc: pytest.Metafunc, name: str) -> Sequence[pytest.FixtureDef[Any]]:
    """The project's definitions of one of our fixtures, nearest first. No public API shows them."""
    return (metafunc._arg2fixturedefs.get(name) or ())[:0:-1]


@_checked
def fixture_value(item: pytest.Item, name: str) -> Any:
    """`item.funcargs` lacks a fixture that an override of `kbench_harness` did not ask for."""
    return item._request.getfixturevalue(name)  # type: ignore[attr-defined]


@_checked
def replace_fixture_value(fixture: pytest.FixtureDef[Any], value: object) -> None:
    """A wrapper of `pytest_fixture_setup` cannot change the value: pytest has cached it by then."""
    assert fixture.cached_result
    fixture.cached_result = (value, fixture.cached_result[1], None)


IdParts = Mapping[tuple[str, ...], str | None]
"""For each `parametrize` call, by its argument names: what it adds to a test's id. None is a hidden id."""


@_checked
def watch_ids(metafunc: pytest.Metafunc) -> Callable[[], list[tuple[Any, IdParts]]]:
    """Returns a function that gives each callspec so far, with the parts of its id.

    pytest keeps the parts, but not which parameters each is for, so we look after every call.
    """
    parametrize = metafunc.parametrize
    known: list[tuple[Any, IdParts]] = []

    @_checked
    def watched(*args: Any, **kwargs: Any) -> None:
        parametrize(*args, **kwargs)
        before = known[:] or [(None, {})]
        known.clear()
        for position, call in enumerate(metafunc._calls):  # a product, in which the new call varies fastest
            parts = before[position * len(before) // len(metafunc._calls)][1]
            names = tuple(name for name in call.params if not any(name in earlier for earlier in parts))
            is_shown = len(call._idlist) > sum(part is not None for part in parts.values())
            known.append((call, {**parts, names: call._idlist[-1] if is_shown else None}))

    metafunc.parametrize = watched  # type: ignore[method-assign]
    return lambda: known


def worker_input(config: pytest.Config) -> dict[str, Any]:
    """What the controller sent to this xdist worker. Empty in any other process."""
    return getattr(config, "workerinput", {})


@_checked
def open_channel(node: Any) -> None:
    """xdist has no public way from a worker to the controller but reports, and the plan precedes those."""
    node.workerinput["kbench_channel"] = node.gateway.newchannel()


@_checked
def send_to_controller(config: pytest.Config, text: str) -> None:
    worker_input(config)["kbench_channel"].send(text)


@_checked
def receive_from_worker(node: Any) -> str | None:
    channel = node.workerinput["kbench_channel"]
    with contextlib.suppress(channel.TimeoutError, EOFError):
        return str(channel.receive(timeout=0))
    return None


@_checked
def terminate_with_controller(config: pytest.Config, is_working: Callable[[], bool]) -> None:
    """Left to xdist, a worker goes on for five seconds, spending money on results that nobody stores."""

    def stop(_: None) -> None:
        if is_working():
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    worker_input(config)["kbench_channel"].setcallback(stop, endmarker=None)


@_checked
def stop_workers(config: pytest.Config) -> None:
    """After an interrupt xdist drops the reports in its queue, and with them results that were paid for."""
    dsession: Any = config.pluginmanager.getplugin("dsession")
    if dsession is None or dsession.sched is None:
        return
    for node in dsession.sched.nodes:
        with contextlib.suppress(OSError):
            node.workerinput["kbench_channel"].close()
    deadline = time.monotonic() + _WORKER_CLEANUP_S
    with contextlib.suppress(KeyboardInterrupt):  # a second one ends the wait
        for node in dsession.sched.nodes:
            with contextlib.suppress(OSError, EOFError, node.channel.RemoteError):
                node.channel.waitclose(max(deadline - time.monotonic(), 0))
    for name, arguments in list(dsession.queue.queue):  # not `get`: the interrupt may have left its lock held
        if name == "testreport":
            dsession.worker_testreport(**arguments)


@_checked
def stop_session(session: pytest.Session, reason: str) -> None:
    """xdist's controller has a flag of its own, and never looks at the session's."""
    loop = session.config.pluginmanager.getplugin("dsession") or session
    loop.shouldstop = loop.shouldstop or reason


class Spacer(pytest.Item):
    """Stands where pytest or xdist wants a next item, and none is known yet. It never runs."""

    def runtest(self) -> None:
        pass


@_checked
def one_at_a_time(
    config: pytest.Config, log: Any, expected_seconds: Callable[[], Mapping[str, float]], *, batches: bool
) -> Any:
    """A scheduler that deals trials singly, longest first. Workers must append a `Spacer` to their items.

    An xdist worker starts an item only once it holds the next one, and that one cannot be taken back. So
    xdist's own scheduler parks trials behind long ones. We send the spacer as the next item instead.
    """
    from xdist.scheduler import LoadScheduling

    _ = LoadScheduling._check_nodes_have_same_collection, LoadScheduling.check_schedule
    # Trials much shorter than this go in batches, or a worker would mostly wait for the next one.
    batch_s = 0.1 if batches else 0

    class OneAtATime(LoadScheduling):  # type: ignore[misc]
        collection: list[str] | None

        def __init__(self, config: pytest.Config, log: Any) -> None:
            super().__init__(config, log)
            self._trials: set[int] = set()
            self._slowest_s: float | None = None

        @property
        def tests_finished(self) -> bool:
            return bool(
                self.collection_is_completed and not self.pending and not any(self.node2pending.values())
            )

        def schedule(self) -> None:
            if self.collection is None:
                if not self._check_nodes_have_same_collection():
                    return
                self.collection = next(iter(self.node2collection.values()))
                expected = expected_seconds()
                trials = {
                    index: expected[id] for index, id in enumerate(self.collection or ()) if id in expected
                }
                self._trials = set(trials)
                others = [index for index in range(len(self.collection or ())) if index not in trials]
                self.pending[:] = sorted(trials, key=lambda index: -trials[index]) + others
            for node in self.nodes:
                self.check_schedule(node)

        def mark_test_complete(self, node: Any, item_index: int, duration: float = 0) -> None:
            if item_index != len(self.collection or ()):
                self._slowest_s = max(duration, (self._slowest_s or 0) * 0.98)
                super().mark_test_complete(node, item_index, duration)

        def check_schedule(self, node: Any, duration: float = 0) -> None:
            if node.shutting_down or node not in self.node2collection or self.node2pending[node]:
                return
            if not self.pending:
                node.shutdown()
                return
            share = max(len(self.pending) // len(self.nodes) // 4, 1)
            if self.pending[0] not in self._trials:
                size = max(share, 2)  # runs of neighbours, as xdist deals them, so that they share fixtures
            else:
                size = min(share, max(int(batch_s / self._slowest_s), 1)) if self._slowest_s else 1
            batch, self.pending[:size] = self.pending[:size], []
            self.node2pending[node].extend(batch)
            # If it has just died, xdist will hear of that and take the batch back.
            with contextlib.suppress(OSError):
                node.send_runtest_some([*batch, len(self.collection or ())])

    return OneAtATime(config, log)


class HookSwitch:
    """Puts one function in place of all implementations of a hook. pluggy can only unregister whole plugins.

    A fork must not log to the terminal or JUnit, and its parent must not run the fork's item.
    """

    def __init__(self, config: pytest.Config, name: str) -> None:
        self._hook = getattr(config.hook, name)
        self._others: list[pluggy.HookImpl] = []

    def replaced_by(self, function: Callable[..., object]) -> contextlib.AbstractContextManager[None]:
        self._others = self._hook.get_hookimpls()
        options = pluggy.HookimplOpts(
            wrapper=False, hookwrapper=False, optionalhook=False, tryfirst=False, trylast=False, specname=None
        )
        return self._using([pluggy.HookImpl(self, "kbench-forks", function, options)])

    def restored(self) -> contextlib.AbstractContextManager[None]:
        return self._using(self._others)

    @contextlib.contextmanager
    def _using(self, implementations: list[pluggy.HookImpl]) -> Iterator[None]:
        live = _implementations(self._hook)
        before, live[:] = live[:], implementations
        try:
            yield
        finally:
            live[:] = before


@_checked
def _implementations(hook: Any) -> list[pluggy.HookImpl]:
    implementations: list[pluggy.HookImpl] = hook._hookimpls
    return implementations


@contextlib.contextmanager
def reporting_as(config: pytest.Config, position: int) -> Iterator[None]:
    """An xdist worker files each report under the item that it took last, and its forks run several."""
    worker = _worker_loop(config)
    if worker is None:
        yield
        return
    before, worker.item_index = worker.item_index, position
    try:
        yield
    finally:
        worker.item_index = before


@_checked
def _worker_loop(config: pytest.Config) -> Any:
    if not worker_input(config):
        return None
    loops = [p for p in config.pluginmanager.get_plugins() if type(p).__name__ == "WorkerInteractor"]
    if not (loops and hasattr(loops[0], "item_index")):
        raise AttributeError("a worker has no WorkerInteractor.item_index")
    return loops[0]


@_checked
def tear_down_before(session: pytest.Session, following: pytest.Item | None) -> None:
    """pytest ends wider fixtures only in an item's teardown, when a fork does not yet know its next item."""
    session._setupstate.teardown_exact(following)


@_checked
def capturing(item: pytest.Item, when: str) -> contextlib.AbstractContextManager[None]:
    """Capturing is public only around a whole phase of an item."""
    manager: Any = item.config.pluginmanager.getplugin("capturemanager")
    return manager.item_capture(when, item) if manager else contextlib.nullcontext()


@_checked
def own_capture_files(config: pytest.Config) -> None:
    """In a fork. Restarting the capture would close files that the project's log handlers hold."""
    manager: Any = config.pluginmanager.getplugin("capturemanager")
    if manager and config.getoption("capture") == "fd":
        for stream in (manager._global_capturing.out, manager._global_capturing.err):
            with tempfile.TemporaryFile() as fresh:
                os.dup2(fresh.fileno(), stream.tmpfile.fileno(), inheritable=False)


@_checked
def prepare_tmp_path(config: pytest.Config) -> None:
    """Before forking, or each fork would clear `--basetemp` anew. Only a fixture gives the factory."""
    if config.pluginmanager.hasplugin("tmpdir"):
        config._tmp_path_factory.getbasetemp()  # type: ignore[attr-defined]


@_checked
def own_tmp_path(config: pytest.Config, name: str) -> None:
    """In a fork. pytest gives up numbering a folder after losing ten races."""
    if config.pluginmanager.hasplugin("tmpdir"):
        factory = config._tmp_path_factory  # type: ignore[attr-defined]
        factory._basetemp = factory.mktemp(name, numbered=False)


def forget_exit_functions() -> None:
    """In a fork, as `multiprocessing` does: the parent's are the parent's."""
    atexit._clear()


def run_exit_functions() -> None:
    """A fork ends with `os._exit`, since it must not return into the parent's session."""
    atexit._run_exitfuncs()
