"""`--kbench-concurrency`: many trials at once, each in a fork of the process that has collected them.

A fork runs one trial at a time, so fixtures, `os.environ`, the working folder and signals stay the trial's
own. It shares the parent's memory, and so costs a fraction of an xdist worker. The parent logs its reports.
"""

import contextlib
import ctypes
import gc
import hashlib
import importlib
import os
import pickle
import resource
import signal
import sys
import sysconfig
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NoReturn

import pytest

from pytest_kbench import gateway
from pytest_kbench.engine import private
from pytest_kbench.engine.interrupts import INTERRUPTS, WORKER
from pytest_kbench.engine.state import PLANNED, Engine, usage_errors
from pytest_kbench.records.base import Record
from pytest_kbench.records.errors import UsageError
from pytest_kbench.system import scratch
from pytest_kbench.system.process import environment

_REPORTING_HOOKS = (
    "pytest_runtest_logstart",
    "pytest_runtest_logreport",
    "pytest_runtest_logfinish",
    "pytest_warning_recorded",
)
_CLEANUP_S = 8
_WARM_UP_S = 20
_START_S = 0.5
_SPARE_FILES = 64
_TASKS_FOR_A_TRIAL = 5
"""Its fork, its lifeline, the gateway's threads and one command."""
_PR_SET_PDEATHSIG = 1

ForkEvent = tuple[str, Any]


def is_debugged(config: pytest.Config) -> bool:
    return config.getoption("usepdb", False) or config.getoption("trace", False) or "pydevd" in sys.modules


def why_no_forks(config: pytest.Config) -> str | None:
    if is_debugged(config):
        return "a debugger is in use"
    if sys.platform != "linux":
        return "forking is safe only on Linux"
    return None


def use_workers_instead(config: pytest.Config, count: int) -> None:
    """Before xdist's `pytest_configure`, which reads these."""
    config.option.tx = (config.option.tx or ["popen"]) * count
    config.option.dist = "load" if config.option.dist == "no" else config.option.dist


def refuse_beyond_limits(in_one_process: int, in_all: int) -> None:
    needs = [
        (
            "open files",
            "ulimit -n",
            resource.getrlimit(resource.RLIMIT_NOFILE)[0],
            in_one_process + _SPARE_FILES,
        ),
        ("processes", "ulimit -u", resource.getrlimit(resource.RLIMIT_NPROC)[0], in_all * _TASKS_FOR_A_TRIAL),
    ]
    with contextlib.suppress(OSError, ValueError):  # no cgroup, or "max"
        most, used = (int(Path("/sys/fs/cgroup", name).read_text()) for name in ("pids.max", "pids.current"))
        needs.append(("processes", "the cgroup's pids.max", most - used, in_all * _TASKS_FOR_A_TRIAL))
    for what, setting, limit, needed in needs:
        if limit != resource.RLIM_INFINITY and needed > limit:
            raise UsageError(
                f"--kbench-concurrency: {in_all} trials in flight need about {needed} {what}, and {setting} "
                f"allows {limit}. Raise that limit, or ask for fewer."
            )


@dataclass(eq=False)
class _Fork:
    pid: int
    connection: Connection
    item: pytest.Item | None = None
    """What it is running."""
    has_verdict: bool = False
    is_new: bool = True
    starts_until: float = 0
    """Its first trial counts as starting until then, or until it first waits."""


class Forks:
    """The parent's plugin. It takes the place of running a trial, in pytest's loop or in an xdist worker's."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._config = engine.config
        self._most = engine.settings.concurrency
        self._forks: list[_Fork] = []
        self._events: deque[tuple[_Fork, ForkEvent]] = deque()
        self._positions: dict[pytest.Item, int] = {}
        self._run_here = private.HookSwitch(engine.config, "pytest_runtest_protocol")
        self._made = 0
        self._left = 0
        """Trials not yet handed over. Under xdist, other workers take some of them."""
        self._is_warm = False
        self._asked_for_imports, self._ask_for_imports = Pipe(duplex=False)
        engine.config.add_cleanup(self._asked_for_imports.close)
        engine.config.add_cleanup(self._ask_for_imports.close)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        yield
        items.sort(key=lambda item: PLANNED not in item.stash)  # ordinary tests wait for all forks to end

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        self._positions = {item: n for n, item in enumerate(session.items) if PLANNED in item.stash}
        self._left = len(self._positions)
        if self._left < 2 or self._config.option.setuponly:
            return (yield)
        # Other plugins' wrappers, such as pytest-timeout's, belong around the trial and not around our waiting.
        with self._run_here.replaced_by(self._hand_over):
            try:
                result = yield
            except (session.Failed, session.Interrupted):
                self._finish()
                raise
            self._finish()
        if not self._engine.is_worker and (session.shouldfail or session.shouldstop):
            raise (
                session.Failed(session.shouldfail)
                if session.shouldfail
                else session.Interrupted(session.shouldstop)
            )
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        """After an interrupt: let the forks clean up, and store what they had finished."""
        for fork in self._forks:
            os.kill(fork.pid, signal.SIGTERM)
        deadline = time.monotonic() + _CLEANUP_S
        with contextlib.suppress(KeyboardInterrupt):  # a second one ends the wait
            while (self._forks or self._events) and time.monotonic() < deadline:
                self._listen(is_ending=True)
        for fork in self._forks[:]:
            os.kill(fork.pid, signal.SIGKILL)
            self._reap(fork)

    def _hand_over(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        if item not in self._positions:
            if not isinstance(item, private.Spacer):
                self._finish()
                if not (item.session.shouldfail or item.session.shouldstop):
                    with self._run_here.restored():
                        self._config.hook.pytest_runtest_protocol(item=item, nextitem=nextitem)
            return True
        self._left -= 1
        # All in one go: a page that we write between two forks is no longer shared by them.
        for _ in range(1 + self._left * self._is_warm if self._idle() is None else 0):
            if not self._fork(item.session):
                break
        while (fork := self._idle()) is None:
            self._listen()
            if not self._forks:
                self._fork(item.session)
        if fork.is_new:
            fork.starts_until = time.monotonic() + _START_S
        fork.item, fork.has_verdict, fork.is_new = item, False, False
        with contextlib.suppress(OSError):  # it has just died, and `_listen` will find that
            fork.connection.send(self._positions[item])
        # The loop looks for a stop once we return, so we return when the next trial can start at once.
        if not self._is_warm:
            self._learn_imports(fork)
        while not self._idle() and len(self._forks) >= self._most:
            self._listen()
        while (fork := self._idle()) and fork.is_new and self._cores_are_taken():
            self._listen(0.005)
        return True

    def _cores_are_taken(self) -> bool:
        """A fork's first trial makes its clients. If all did so at once, no call would go out until the last had."""
        starting = [fork for fork in self._forks if fork.starts_until > time.monotonic()]
        for fork in starting:
            if _is_asleep(fork.pid):
                fork.starts_until = 0
        return sum(bool(fork.starts_until) for fork in starting) > len(os.sched_getaffinity(0))

    def _learn_imports(self, first: _Fork) -> None:
        """Once the first trial only waits, load the libraries that it has loaded, for all later forks to share."""
        deadline, asleep = time.monotonic() + _WARM_UP_S, 0
        while first.item and first in self._forks and asleep < 4 and time.monotonic() < deadline:
            self._listen(0.02)
            asleep = asleep + 1 if _is_asleep(first.pid) else 0
        self._ask_for_imports.send(None)
        while not self._is_warm and first in self._forks and time.monotonic() < deadline + 1:
            self._listen()
        self._is_warm = True

    def _idle(self) -> _Fork | None:
        return next((fork for fork in self._forks if fork.item is None), None)

    def _finish(self) -> None:
        """Wait for the trials in flight, and for each fork to tear its fixtures down."""
        dismissed: set[_Fork] = set()
        while self._forks:
            for fork in self._forks:
                if fork.item is None and fork not in dismissed:
                    dismissed.add(fork)
                    with contextlib.suppress(OSError):
                        fork.connection.send(None)
            self._listen()

    def _fork(self, session: pytest.Session) -> bool:
        """False if no more may run, or the machine has no room."""
        if len(self._forks) >= self._most:
            return False
        if not self._forks:
            private.tear_down_before(session, None)  # no fork may share a live fixture
            private.prepare_tmp_path(self._config)
            _preload()
        sys.stdout.flush()
        sys.stderr.flush()
        ours, theirs = Pipe()
        parent, self._made = os.getpid(), self._made + 1
        with theirs, self._config.stash[INTERRUPTS].held():
            try:
                with warnings.catch_warnings():  # the threads of our gateway and of execnet are idle
                    warnings.simplefilter("ignore", DeprecationWarning)
                    pid = os.fork()
            except OSError as error:
                if not self._forks:
                    raise pytest.UsageError(
                        f"--kbench-concurrency: cannot fork: {error.strerror}."
                    ) from error
                self._most = len(self._forks)
                return False
            if pid == 0:
                inherited = [ours, *(fork.connection for fork in self._forks)]
                child = _Child(self._engine, session, theirs)
                child.live(
                    parent,
                    self._made,
                    inherited,
                    self._run_here,
                    None if self._is_warm else self._asked_for_imports,
                )
            self._forks.append(_Fork(pid, ours))
        return True

    def _listen(self, timeout_s: float = 1, *, is_ending: bool = False) -> None:
        ready = wait([fork.connection for fork in self._forks], 0 if self._events else timeout_s)
        with self._config.stash[INTERRUPTS].held():
            for fork in self._forks[:]:
                if fork.connection in ready:
                    try:
                        self._events.extend(
                            (fork, event) for event in pickle.loads(fork.connection.recv_bytes())
                        )
                    except (EOFError, OSError):
                        self._events.append((fork, ("ended", self._reap(fork))))
                elif not ready and _has_ended(fork):
                    self._events.append((fork, ("ended", self._reap(fork))))
        while self._events:
            fork, (name, value) = self._events.popleft()
            if not (is_ending and name in ("ended", "raised", "imported")):
                self._handle(fork, name, value)

    def _reap(self, fork: _Fork) -> int:
        self._forks.remove(fork)
        fork.connection.close()
        return os.waitstatus_to_exitcode(os.waitpid(fork.pid, 0)[1])

    def _handle(self, fork: _Fork, name: str, value: Any) -> None:
        config = self._config
        if name == "imported":
            self._import(value)
        elif name == "raised":
            raise value
        elif name == "warning":
            config.hook.pytest_warning_recorded.call_historic(kwargs=value)
        elif name == "ended":
            if fork.item:
                self._log_crash(fork.item, value, "teardown" if fork.has_verdict else "setup")
        elif name == "done":
            fork.item = None
        elif name == "report":
            position, data = value
            report = config.hook.pytest_report_from_serializable(config=config, data=data)
            fork.has_verdict |= '"result"' in data.get("kbench", "")[:16]
            self._log(position, report)
        elif fork.item:
            getattr(fork.item.ihook, name)(nodeid=fork.item.nodeid, location=fork.item.location)

    def _log(self, position: int, report: pytest.TestReport) -> None:
        session = next(iter(self._positions)).session
        with private.reporting_as(self._config, position):
            session.items[position].ihook.pytest_runtest_logreport(report=report)

    def _log_crash(self, item: pytest.Item, exit_code: int, when: Any) -> None:
        how = f"of {signal.Signals(-exit_code).name}" if exit_code < 0 else f"with exit code {exit_code}"
        message = f"the process that ran {item.nodeid} died {how}"
        crash = {"kbench": '{"crashed": true}'} if when == "setup" else {}
        report = pytest.TestReport(item.nodeid, item.location, {}, "failed", message, when, **crash)  # type: ignore[arg-type]
        self._log(self._positions[item], report)

    def _import(self, modules: Iterable[str]) -> None:
        self._is_warm = True
        with usage_errors(), environment(self._engine.models.standing_env()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name in modules:
                with contextlib.suppress(Exception):  # the fork that needs it will meet the error itself
                    importlib.import_module(name)
        _preload()


def _is_asleep(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return all(b") S " in thread.read_bytes() for thread in Path(f"/proc/{pid}/task").glob("*/stat"))
    return False


def _has_ended(fork: _Fork) -> bool:
    """For when a process that its trial has forked holds the connection open."""
    has_exited = os.waitid(os.P_PID, fork.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    return bool(has_exited) and not fork.connection.poll()


def _preload() -> None:
    gateway.preload()
    hashlib.sha256()  # OpenSSL builds its tables on first use
    for record in Record.__subclasses__():
        record.model_rebuild()


class _Child:
    """A fork's side: it runs the items that it is sent, and sends back what pytest would log."""

    def __init__(self, engine: Engine, session: pytest.Session, connection: Connection) -> None:
        self._engine = engine
        self._config = engine.config
        self._session = session
        self._connection = connection
        self._sending = threading.Lock()
        self._held_back: list[ForkEvent] = []
        self._position = 0

    def live(
        self,
        parent: int,
        number: int,
        inherited: Iterable[Connection],
        run_here: private.HookSwitch,
        asked_for_imports: Connection | None,
    ) -> NoReturn:
        try:
            gc.freeze()  # a collection would write to every page that we share with the parent
            for connection in inherited:
                connection.close()
            self._part_from(parent, number)
            with contextlib.ExitStack() as stack:
                stack.enter_context(run_here.restored())
                for hook in _REPORTING_HOOKS:
                    stack.enter_context(
                        private.HookSwitch(self._config, hook).replaced_by(getattr(self, hook))
                    )
                if asked_for_imports:
                    threading.Thread(
                        target=self._tell_imports, args=[asked_for_imports, set(sys.modules)], daemon=True
                    ).start()
                try:
                    self._serve()
                finally:
                    self._clean_up()
        except (KeyboardInterrupt, EOFError):
            self._last_words(KeyboardInterrupt())
        except pytest.exit.Exception as error:
            self._last_words(pytest.exit.Exception(error.msg, error.returncode))
        except pytest.UsageError as error:
            self._last_words(error)
        except BaseException:
            self._last_words(RuntimeError(f"a fork failed:\n{traceback.format_exc()}"))
        finally:
            with contextlib.suppress(BaseException):
                private.run_exit_functions()
                sys.stdout.flush()
            os._exit(0)

    def _part_from(self, parent: int, number: int) -> None:
        """Give up what must stay the parent's alone."""
        config = self._config
        private.forget_exit_functions()
        scratch.start_afresh()
        private.own_capture_files(config)
        private.own_tmp_path(config, f"fork{number}")
        self._engine.models.after_fork()
        config.stash[WORKER].after_fork()
        config.stash[INTERRUPTS].after_fork()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        if os.getppid() != parent:
            raise KeyboardInterrupt

    def _serve(self) -> None:
        last: pytest.Item | None = None
        while (position := self._connection.recv()) is not None:
            item = self._session.items[position]
            assert item.parent
            if last and last.parent is not item.parent:
                self._tear_down(last, item)
            self._position, last = position, item
            neighbour = private.Spacer.from_parent(item.parent, name="kbench-spacer")
            self._config.hook.pytest_runtest_protocol(item=item, nextitem=neighbour)
            self._send(("done", None))
        if last:
            self._tear_down(last, None)

    def _tear_down(self, last: pytest.Item, following: pytest.Item | None) -> None:
        """The fixtures of wider scope that `last` left standing, since its successor was not known."""
        with private.capturing(last, "teardown"):
            call = pytest.CallInfo.from_call(
                lambda: private.tear_down_before(self._session, following), "teardown", KeyboardInterrupt
            )
        if call.excinfo:
            self.pytest_runtest_logreport(last.ihook.pytest_runtest_makereport(item=last, call=call))
            self._send()

    def _clean_up(self) -> None:
        with contextlib.suppress(BaseException):
            self._config.pluginmanager.getplugin("kbench-python-tests").pytest_sessionfinish()
            private.tear_down_before(self._session, None)

    def _tell_imports(self, asked: Connection, known: set[str]) -> None:
        """The project's own modules are left out: importing them may do things."""
        asked.poll(None)
        paths = sysconfig.get_paths()
        libraries = (paths["stdlib"], paths["purelib"], paths["platlib"], str(Path(__file__).parents[1]))
        names = [
            name
            for name, module in sys.modules.copy().items()
            if name not in known
            and str(getattr(module, "__dict__", {}).get("__file__")).startswith(libraries)
        ]
        with contextlib.suppress(OSError), self._sending:
            self._connection.send_bytes(pickle.dumps([("imported", names)]))

    def _last_words(self, error: BaseException) -> None:
        with contextlib.suppress(BaseException):
            self._send(("raised", error))

    def _send(self, *events: ForkEvent) -> None:
        with self._config.stash[INTERRUPTS].held(releasing=True), self._sending:
            batch, self._held_back = [*self._held_back, *events], []
            try:
                self._connection.send_bytes(pickle.dumps(batch))
            except BrokenPipeError:
                raise KeyboardInterrupt from None

    def pytest_runtest_logstart(self) -> None:
        self._held_back.append(("pytest_runtest_logstart", None))

    def pytest_runtest_logfinish(self) -> None:
        self._held_back.append(("pytest_runtest_logfinish", None))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        data["user_properties"] = [
            (name, _portable(value, str(value))) for name, value in report.user_properties
        ]
        self._held_back.append(("report", (self._position, data)))
        if report.when == "call" or not report.passed:  # so that a trial's lines stay together
            self._send()

    def pytest_warning_recorded(
        self, warning_message: warnings.WarningMessage, when: str, nodeid: str, location: object
    ) -> None:
        seen = warning_message
        category = _portable(seen.category, Warning)
        message = warnings.WarningMessage(str(seen.message), category, seen.filename, seen.lineno)
        arguments = {"warning_message": message, "when": when, "nodeid": nodeid, "location": location}
        self._held_back.append(("warning", arguments))


def _portable(value: Any, otherwise: Any) -> Any:
    try:
        pickle.dumps(value)
    except Exception:
        return otherwise
    return value
