"""A plain Python function, sync or async, as the harness. It runs in this process."""

import atexit
import contextlib
import contextvars
import dataclasses
import datetime
import decimal
import enum
import functools
import inspect
import json
import os
import signal
import threading
import traceback
import uuid
from collections.abc import AsyncIterable, Awaitable, Callable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel

from pytest_kbench.records.errors import KbenchError
from pytest_kbench.records.harness import Context, Harness, HarnessInfo, Task, Turn
from pytest_kbench.records.outcome import ErrorInfo, Outcome, ToolCall
from pytest_kbench.system.clock import CLOCK
from pytest_kbench.system.process import environment

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")


class _Deadline(BaseException):
    """Not an `Exception`, so that an agent's own retry loop does not swallow it."""


class FunctionHarness(Harness):
    """`agent(instruction)` or `agent(messages)`. It may also take `workdir`, `model` and a session's `tools`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._parameters = list(inspect.signature(function).parameters)
        name = getattr(function, "__name__", type(function).__name__).strip("<>")
        self._info = HarnessInfo(name=name, on_host=True)
        if self._parameters[:1] == ["messages"]:
            self._info = dataclasses.replace(self._info, modes=("task", "session"), chats="messages")

    @property
    def info(self) -> HarnessInfo:
        return self._info

    def run(self, task: Task, context: Context) -> Outcome:
        workdir = Path(context.sandbox.workdir)
        first: object = task.instruction
        offered: dict[str, Any] = {"workdir": workdir}
        if self._info.chats:
            first, offered["tools"] = list(task.messages) or [{"role": "user", "content": first}], []
        with contextlib.chdir(workdir):
            return self._call(first, offered, task.timeout_s, context)

    def step(self, turn: Turn, context: Context) -> Outcome:
        return self._call(list(turn.messages), {"tools": list(turn.tools)}, turn.timeout_s, context)

    def _call(self, first: object, offered: dict[str, Any], timeout_s: float, context: Context) -> Outcome:
        offered["model"] = context.model
        wanted = {name: offered[name] for name in self._parameters[1:] if offered.get(name) is not None}
        deadline = CLOCK.now() + timeout_s
        with environment(context.agent_env()):
            try:
                answer = _answer_of(functools.partial(self._function, first, **wanted), deadline)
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
                where = ([frame for frame in frames if frame.filename == own_file] or frames)[-1]
                message = f"{name}: {error} (at {os.path.basename(where.filename)}:{where.lineno})"
                info = ErrorInfo(type=name, message=message, stack=stack)
                return Outcome(status="agent_error", failure_kind="exception", error=info)
        return _as_outcome(answer)


def _answer_of(call: Callable[[], object], deadline: float) -> object:
    if awaiting := _AWAITING.get():
        return awaiting.answer_of(call, deadline)
    answer = _begun(call, deadline)
    return _awaited(_finished(answer), deadline) if isinstance(answer, Awaitable | AsyncIterable) else answer


def _begun(call: Callable[[], object], deadline: float) -> object:
    with _alarm(deadline):
        answer = call()
        return answer if isinstance(answer, Awaitable | AsyncIterable) else _drained(answer)


class AwaitingTest:
    """Lets a test await blocking work. That runs in a thread, and calls a function agent back on the test's loop."""

    def __init__(self) -> None:
        import anyio

        self._agent: anyio.CancelScope | None = None
        self._given_up = False

    async def result_of(self, work: Callable[[], T]) -> T:
        import anyio

        ended = threading.Event()

        def in_thread() -> T:
            _AWAITING.set(self)
            try:
                return work()
            finally:
                ended.set()

        try:
            return await anyio.to_thread.run_sync(in_thread, abandon_on_cancel=True)
        finally:
            self._given_up = True
            if self._agent and not ended.is_set():  # the thread has the folder and the variables to put back
                self._agent.cancel()
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(ended.wait)

    def answer_of(self, call: Callable[[], object], deadline: float) -> object:
        import anyio

        answer, error = anyio.from_thread.run(self._limited, call, deadline)
        if error:
            raise error
        if CLOCK.now() > deadline:  # it blocked the loop, so nothing could stop it
            raise _Deadline
        return answer

    async def _limited(
        self, call: Callable[[], object], deadline: float
    ) -> tuple[object, BaseException | None]:
        """An error is returned, since a task group would wrap it, and a `SystemExit` would stop the loop."""
        import anyio

        ending: tuple[object, BaseException | None] = None, _Deadline()
        with anyio.CancelScope(
            shield=True
        ):  # only `result_of` cancels, so that the thread always gets an answer
            async with anyio.create_task_group() as tasks:
                self._agent = tasks.cancel_scope

                async def expire() -> None:
                    while (left_s := deadline - CLOCK.now()) > 0:
                        await anyio.sleep(left_s)
                    tasks.cancel_scope.cancel()

                tasks.start_soon(expire)
                try:
                    if not self._given_up:
                        ending = await _finished(_begun(call, deadline)), None
                except (anyio.get_cancelled_exc_class(), KeyboardInterrupt):
                    raise
                except BaseException as error:
                    ending = None, error
                tasks.cancel_scope.cancel()
        return ending


_AWAITING: contextvars.ContextVar[AwaitingTest | None] = contextvars.ContextVar("awaiting", default=None)


class _Streamed(list[object]):
    """All that a stream gave."""


def _drained(answer: object) -> object:
    return _Streamed(answer) if isinstance(answer, Iterator) else answer


async def _finished(answer: object) -> object:
    if inspect.isawaitable(answer):
        answer = await answer
    if isinstance(answer, AsyncIterable):
        return _Streamed([piece async for piece in answer])
    return _drained(answer)


def _as_outcome(answer: object) -> Outcome:
    if isinstance(answer, Outcome):
        return answer
    if isinstance(answer, ToolCall):
        return Outcome(action=answer)
    try:
        return Outcome(
            final_text=_as_text(answer), value=list(answer) if isinstance(answer, _Streamed) else answer
        )
    except Exception as error:  # a model's own serializer may raise anything
        message = (
            f"the function's answer is not text: {error}. Return text, a stream of text, JSON values, a "
            "pydantic model, a dataclass or an Outcome."
        )
        return Outcome(
            status="invalid_adapter", failure_kind="bad_return_value", error=ErrorInfo(message=message)
        )


def _as_text(answer: object) -> str:
    if isinstance(answer, _Streamed):
        whole = b"".join(_encoded(piece) for piece in answer if piece is not None)
        return whole.decode(errors="replace")
    if not isinstance(answer, enum.Enum) and isinstance(answer, str | int | float | None):
        return "" if answer is None else str(answer)
    if not isinstance(answer, dict | list | tuple) and isinstance(answer := as_json(answer), str):
        return answer
    return json.dumps(answer, ensure_ascii=False, default=as_json)


def _encoded(piece: object) -> bytes:
    if isinstance(piece, str):
        return piece.encode(errors="replace")
    if isinstance(piece, bytes):  # a character may be split between two
        return piece
    raise TypeError(f"its stream holds a {type(piece).__name__}")


def as_json(value: object) -> object:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="replace")
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal | uuid.UUID | PurePath):
        return str(value)
    raise TypeError(f"a {type(value).__name__} has no JSON form")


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
