"""A plain Python function, sync or async, as the harness. It runs in this process."""

import atexit
import contextlib
import contextvars
import functools
import inspect
import json
import os
import signal
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_kbench.records.errors import KbenchError
from pytest_kbench.records.harness import Context, Harness, HarnessInfo, Task, Turn
from pytest_kbench.records.outcome import ErrorInfo, Outcome, ToolCall
from pytest_kbench.system.clock import CLOCK

if TYPE_CHECKING:
    import asyncio


class _Deadline(BaseException):
    """Not an `Exception`, so that an agent's own retry loop does not swallow it."""


class FunctionHarness(Harness):
    """`agent(instruction)`, or `agent(messages, tools)` for sessions. It may also take `workdir` and `model`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._parameters = list(inspect.signature(function).parameters)
        name = getattr(function, "__name__", type(function).__name__).strip("<>")
        is_session = self._parameters[:1] == ["messages"]
        self._info = HarnessInfo(name=name, modes=("session",) if is_session else ("task",), on_host=True)

    @property
    def info(self) -> HarnessInfo:
        return self._info

    def run(self, task: Task, context: Context) -> Outcome:
        workdir = Path(context.sandbox.workdir)
        with contextlib.chdir(workdir):
            return self._call(task.instruction, {"workdir": workdir}, task.timeout_s, context)

    def step(self, turn: Turn, context: Context) -> Outcome:
        return self._call(list(turn.messages), {"tools": list(turn.tools)}, turn.timeout_s, context)

    def _call(self, first: object, offered: dict[str, Any], timeout_s: float, context: Context) -> Outcome:
        offered["model"] = context.model
        wanted = {name: offered[name] for name in self._parameters[1:] if offered.get(name) is not None}
        deadline = CLOCK.now() + timeout_s
        with environment(context.agent_env()):
            try:
                with _alarm(deadline):
                    answer = self._function(first, **wanted)
                if inspect.isawaitable(answer):
                    answer = _awaited(answer, deadline)
            except _Deadline:
                return Outcome(status="timeout", failure_kind="timeout")
            except KbenchError:
                raise
            except (Exception, SystemExit) as error:
                name = type(error).__name__
                stack = "".join(traceback.format_exception(error))
                context.files.write("artifacts/traceback.txt", stack, kind="stderr")
                frames = traceback.extract_tb(error.__traceback__)
                own_file = getattr(getattr(self._function, "__code__", None), "co_filename", None)
                where = [frame for frame in frames if frame.filename == own_file or frame is frames[0]][-1]
                message = f"{name}: {error} (at {os.path.basename(where.filename)}:{where.lineno})"
                info = ErrorInfo(type=name, message=message, stack=stack)
                return Outcome(status="agent_error", failure_kind="exception", error=info)
        return _as_outcome(answer)


def _as_outcome(answer: object) -> Outcome:
    if isinstance(answer, Outcome):
        return answer
    if isinstance(answer, ToolCall):
        return Outcome(action=answer)
    if isinstance(answer, dict | list):
        return Outcome(final_text=json.dumps(answer, ensure_ascii=False, default=str))
    return Outcome(final_text="" if answer is None else str(answer))


def _awaited(answer: Awaitable[object], deadline: float) -> object:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    async def limited() -> object:
        async def expire() -> None:
            while (left_s := deadline - CLOCK.now()) > 0:
                await asyncio.sleep(left_s)
            limit.reschedule(0)

        try:
            async with asyncio.timeout(None) as limit:
                watch = asyncio.create_task(expire())
                try:
                    return await answer
                finally:
                    watch.cancel()
        except TimeoutError:
            if limit.expired():
                raise _Deadline from None
            raise

    def run() -> object:
        loop = _runner().get_loop()
        try:
            return _runner().run(limited(), context=contextvars.copy_context())
        finally:
            if leftovers := asyncio.all_tasks(loop):
                for task in leftovers:
                    task.cancel()
                loop.run_until_complete(asyncio.gather(*leftovers, return_exceptions=True))

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        with _alarm(deadline + 1):  # for an agent that blocks the loop
            return run()
    with ThreadPoolExecutor(1) as thread:  # an async test's loop is busy running us
        return thread.submit(run).result()


@functools.cache
def _runner() -> "asyncio.Runner":
    """One loop for all trials: a client that the agent keeps is tied to the loop that first used it."""
    import asyncio

    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    atexit.register(runner.get_loop().close)
    return runner


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _alarm(deadline: float) -> Iterator[None]:
    """Raise `_Deadline` in the body at the limit. Only the main thread can be interrupted."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def expire(*_: object) -> None:
        if (left_s := deadline - CLOCK.now()) <= 0:
            raise _Deadline
        signal.setitimer(signal.ITIMER_REAL, max(left_s, 0.001), 1)

    handler = signal.signal(signal.SIGALRM, expire)
    first_s = max(deadline - CLOCK.now(), 0.001)
    outer_s, _ = signal.setitimer(signal.ITIMER_REAL, first_s, 1)  # pytest-timeout's, if any
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, outer_s)
        signal.signal(signal.SIGALRM, handler)
