"""A session with an agent that speaks the Agent Client Protocol on its standard streams, in a sandbox."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import json
import os
import threading
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar, cast

import acp
from acp import schema
from pydantic import ValidationError

from pytest_kbench.harnesses.event_stream import LONGEST_LINE, ODD_SHAPE, Event, Failure, json_objects
from pytest_kbench.records.base import timestamp
from pytest_kbench.records.errors import TrialError, field_problems
from pytest_kbench.records.harness import Context, McpServer, Task
from pytest_kbench.records.outcome import ErrorInfo, Outcome, TraceEvent, Usage
from pytest_kbench.records.sandbox import Command, Completed, LiveInput
from pytest_kbench.system.clock import CLOCK
from pytest_kbench.system.text import tail

GRACE_S = 3
"""To stop after `session/cancel`, and to exit once its input has ended."""
_LOG_LIMIT = 64 * 2**20
_MOST_GARBAGE = 2**20
"""Bytes of stdout that are not the protocol's, before the session begins. A banner is forgiven."""
_AUTH_REQUIRED = -32000
_NO_LIMIT_S = 10**9

_T = TypeVar("_T")


class AcpUpdates:
    """One turn's trace. It reads the raw updates, so that a kind which the SDK does not know loses nothing."""

    def __init__(self) -> None:
        self.trace: list[TraceEvent] = []
        self.final_text: str | None = None
        self.has_answered = False
        self.session_cost_usd: float | None = None
        self._chunks: list[str] = []
        self._began = ""
        self._calls: dict[str, tuple[int, Event]] = {}

    def read(self, update: Event) -> None:
        kind = update["sessionUpdate"]
        self.has_answered |= kind in ("agent_message_chunk", "agent_thought_chunk", "tool_call", "plan")
        if kind == "agent_message_chunk":
            self._began = self._began if self._chunks else timestamp()
            self._chunks.append(_text(update["content"]))
        elif kind in ("tool_call", "tool_call_update"):
            self._tool(update)
        elif kind == "usage_update" and update["cost"]["currency"] == "USD":
            amount = float(update["cost"]["amount"])
            self.session_cost_usd = amount if 0 <= amount < 10**9 else None

    def end_message(self) -> None:
        if text := "".join(self._chunks).strip():
            self.trace.append(TraceEvent(type="message", ts=self._began, role="assistant", message=text))
            self.final_text = text
        self._chunks = []

    def _tool(self, update: Event) -> None:
        id = str(update["toolCallId"])
        if id not in self._calls:
            self.end_message()
            name = update.get("name") or update.get("title") or update.get("kind") or "tool"
            self.trace.append(TraceEvent(type="tool_call", call_id=id, tool_name=str(name), extra={}))
            self._calls[id] = len(self.trace) - 1, {}
        position, call = self._calls[id]
        call |= {key: value for key, value in update.items() if value}
        extra = {"parameters": call.get("rawInput", {})}
        self.trace[position] = self.trace[position].model_copy(update={"extra": extra})
        if update.get("status") in ("completed", "failed"):
            parts = [_text(part.get("content", part)) for part in call.get("content", ())]
            raw = call.get("rawOutput", "")
            text = "\n".join(parts) or (raw if isinstance(raw, str) else json.dumps(raw))
            failed = {"isError": update["status"] == "failed"}
            self.trace.append(TraceEvent(type="tool_result", call_id=id, message=text, extra=failed))


def _text(block: Event) -> str:
    return str(block["text"]) if block["type"] == "text" else f"[{block['type']}]"


class _AcpStreams:
    """The SDK's transport, over a command's streams. It lives on the session's loop."""

    def __init__(self, stdin: asyncio.WriteTransport) -> None:
        self.updates = AcpUpdates()
        self.log = bytearray()
        self.garbage = bytearray()
        self.in_session = False
        self._stdin = stdin
        self._pending = bytearray()
        self._inbox: asyncio.Queue[Event | None] = asyncio.Queue()

    def feed(self, chunk: bytes) -> None:
        whole, newline, rest = chunk.rpartition(b"\n")
        if newline:
            lines, self._pending = (bytes(self._pending) + whole).split(b"\n"), bytearray()
            for line in lines:
                self._read(line)
        if len(self._pending) < LONGEST_LINE:
            self._pending += rest
        if len(self.garbage) > _MOST_GARBAGE and not self.in_session:
            self.end()

    def end(self) -> None:
        self._read(bytes(self._pending))
        self._pending.clear()
        self._inbox.put_nowait(None)

    async def send(self, message: Event) -> None:
        line = json.dumps(message).encode()
        self._note(line)
        if not self._stdin.is_closing():
            self._stdin.write(line + b"\n")

    async def receive(self) -> Event | None:
        return await self._inbox.get()

    async def close(self) -> None:
        if not self._stdin.is_closing():
            self._stdin.abort()

    def _read(self, line: bytes) -> None:
        message = next(json_objects([line]), {}) if line.lstrip().startswith(b"{") else {}
        if message.get("jsonrpc") != "2.0":
            if len(self.garbage) <= _MOST_GARBAGE:
                self.garbage += line + b"\n"
            return
        self._note(line)
        if message.get("method") == "session/update":
            with contextlib.suppress(*ODD_SHAPE):
                if len(self.log) < _LOG_LIMIT:
                    self.updates.read(message["params"]["update"])
        elif "id" in message:
            if not isinstance(error := message.get("error"), dict | None):  # the SDK would stop listening
                message["error"] = {"message": str(error)}
            self._inbox.put_nowait(message)

    def _note(self, line: bytes) -> None:
        if len(self.log) < _LOG_LIMIT:
            self.log += line + b"\n"


class _Permissive:
    """Isolation is the sandbox's job. We offer no files or terminals, so the agent uses its own, in there."""

    async def request_permission(
        self, session_id: str, tool_call: Any, options: list[schema.PermissionOption], **more: Any
    ) -> schema.RequestPermissionResponse:
        for option in sorted(
            options, key=lambda option: option.kind != "allow_once"
        ):  # "always" may be saved
            if option.kind.startswith("allow"):
                chosen = schema.AllowedOutcome(outcome="selected", option_id=option.option_id)
                return schema.RequestPermissionResponse(outcome=chosen)
        return schema.RequestPermissionResponse(outcome=schema.DeniedOutcome(outcome="cancelled"))


class AcpSession:
    """One process of the agent, for a task or for all turns of a chat. It must be closed.

    The SDK gets a loop in a thread of its own, since the test may be running one.
    """

    def __init__(self, name: str, command: Command, context: Context, start_timeout_s: float) -> None:
        self._name, self._context, self._start_timeout_s = name, context, start_timeout_s
        self._id: str | None = None
        self._cost_usd = 0.0
        self.is_open = True
        stdin, to_agent = os.pipe()
        stop, self._stop = os.pipe()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._connect(to_agent), self._loop).result()
        self._ended: concurrent.futures.Future[Completed] = concurrent.futures.Future()
        live = LiveInput(stdin, stop)
        command = dataclasses.replace(command, timeout_s=_NO_LIMIT_S, live=live, on_stdout=self._heard)
        threading.Thread(target=self._execute, args=(command, live), daemon=True).start()

    def ask(self, task: Task) -> Outcome:
        """One turn. The session stays open only for a chat whose turn went well."""
        deadline = CLOCK.now() + task.timeout_s
        updates = self._streams.updates = AcpUpdates()
        reply, failure, prompted = None, None, False
        try:
            if self._id is None:
                self._id = self._wait(self._begin(task), min(deadline, CLOCK.now() + self._start_timeout_s))
            prompted = True
            # At the very start, a slash would make the instruction one of the agent's own commands.
            text = f"\n{task.instruction}" if task.instruction.startswith("/") else task.instruction
            reply = self._wait(self._prompt(self._id, text), deadline, cancel=True)
            if reply.stop_reason not in ("end_turn", "refusal"):
                failure = Failure(f"{self._name} stopped early: {reply.stop_reason}", kind=reply.stop_reason)
        except TimeoutError:
            self.close(at_once=True)
            if updates.has_answered:
                failure = Failure("", "timeout", "exit_124")
            else:
                awaited = "the prompt" if prompted else "initialize and session/new"
                failure = self._fault(f"did not answer {awaited} in time", "acp_no_answer", updates)
        except (acp.RequestError, ValidationError, ConnectionError) as error:
            self.close()
            failure = self._explained(error, updates)
        if failure or not task.messages:
            self.close()
        updates.end_message()
        return Outcome(
            status=failure.status if failure else "ok",
            failure_kind=failure.kind if failure else None,
            error=ErrorInfo(message=failure.message) if failure and failure.message else None,
            final_text=updates.final_text,
            trace=tuple(updates.trace),
            usage=self._usage(updates),
            native=reply and reply.model_dump(mode="json", by_alias=True, exclude_none=True),
        )

    def close(self, *, at_once: bool = False) -> None:
        if not self.is_open:
            return
        self.is_open = False
        try:
            if not at_once:
                asyncio.run_coroutine_threadsafe(self._streams.close(), self._loop)
                concurrent.futures.wait([self._ended], GRACE_S)
        finally:
            with contextlib.suppress(BrokenPipeError):
                os.write(self._stop, b".")  # a fork may hold this end too, so closing it would not do
            os.close(self._stop)
            concurrent.futures.wait([self._ended])
            asyncio.run_coroutine_threadsafe(self._agent.close(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
        files, done = self._context.files, self._ended.result()
        files.write("trace/native/acp.jsonl", bytes(self._streams.log), kind="trajectory")
        files.write(f"artifacts/{self._name}.stderr.txt", done.stderr, kind="stderr")
        if self._streams.garbage.strip():
            files.write(f"artifacts/{self._name}.stdout.txt", bytes(self._streams.garbage), kind="stdout")
        if len(self._streams.log) >= _LOG_LIMIT:
            self._context.flag(
                "output_truncated", f"the agent's messages past {_LOG_LIMIT >> 20} MiB are lost"
            )

    async def _connect(self, to_agent: int) -> None:
        stdin, _ = await self._loop.connect_write_pipe(asyncio.Protocol, open(to_agent, "wb", buffering=0))  # noqa: SIM115
        self._streams = _AcpStreams(stdin)
        self._agent = acp.connect_to_agent(cast(acp.Client, _Permissive()), self._streams)

    def _execute(self, command: Command, live: LiveInput) -> None:
        try:
            try:
                done = self._context.sandbox.exec(command)
            finally:
                os.close(live.stdin)
                os.close(live.stop)
                self._loop.call_soon_threadsafe(self._streams.end)
            self._ended.set_result(done)
        except BaseException as error:
            self._ended.set_exception(error)

    def _heard(self, chunk: bytes) -> None:
        async def feed() -> None:
            self._streams.feed(chunk)

        asyncio.run_coroutine_threadsafe(feed(), self._loop).result()  # waiting keeps a flood out of memory

    def _wait(self, call: Coroutine[Any, Any, _T], deadline: float, *, cancel: bool = False) -> _T:
        future = asyncio.run_coroutine_threadsafe(call, self._loop)
        while not future.done() and (left_s := deadline - CLOCK.now()) > 0:
            concurrent.futures.wait([future], min(left_s, 3600))
        if future.done():
            return future.result()
        if cancel and self._id:
            asyncio.run_coroutine_threadsafe(self._agent.cancel(session_id=self._id), self._loop)
            concurrent.futures.wait([future], GRACE_S)
        raise TimeoutError

    async def _begin(self, task: Task) -> str:
        hello = await self._agent.initialize(protocol_version=acp.PROTOCOL_VERSION)
        if hello.protocol_version != acp.PROTOCOL_VERSION:
            message = (
                f"{self._name} speaks version {hello.protocol_version} of ACP, not {acp.PROTOCOL_VERSION}"
            )
            raise TrialError(message, kind="acp_protocol")
        able = hello.agent_capabilities and hello.agent_capabilities.mcp_capabilities
        speaks = {"stdio": True, "sse": able and able.sse, "streamable-http": able and able.http}
        for server in task.mcp_servers:
            if not speaks[server.transport]:
                message = (
                    f"{self._name} cannot use the MCP server {server.name}, which needs {server.transport}"
                )
                raise TrialError(message, status="unsupported_capability", kind="unsupported_capability")
        servers = _mcp_servers(task.mcp_servers)
        session = await self._agent.new_session(cwd=self._context.sandbox.workdir, mcp_servers=servers)
        self._streams.in_session = True
        return session.session_id

    async def _prompt(self, id: str, text: str) -> schema.PromptResponse:
        block = schema.TextContentBlock(type="text", text=text.encode(errors="replace").decode())
        return await self._agent.prompt(session_id=id, prompt=[block])

    def _usage(self, updates: AcpUpdates) -> Usage | None:
        """The protocol's counts of tokens are still a draft, so those come from the gateway alone."""
        if not updates.session_cost_usd:  # some say 0 for a model that they have no price for
            return None
        before_usd, self._cost_usd = self._cost_usd, updates.session_cost_usd
        return Usage(cost_usd=max(self._cost_usd - before_usd, 0), source="harness")

    def _explained(self, error: Exception, updates: AcpUpdates) -> Failure:
        if isinstance(error, ValidationError):
            return self._fault(
                f"gave an invalid answer: {field_problems(error)[:500]}", "acp_protocol", updates
            )
        if isinstance(error, acp.RequestError):
            said = f"answered with an error: {error} {json.dumps(error.data) if error.data else ''}"[
                :1000
            ].strip()
            if error.code == _AUTH_REQUIRED and not updates.has_answered:
                return Failure(f"{self._name} {said}", "provider_error", "missing_or_invalid_auth")
            return self._fault(said, "acp_error", updates)
        done = self._ended.result()
        if done.timed_out or len(self._streams.garbage) > _MOST_GARBAGE:
            return self._fault("does not speak ACP", "acp_protocol", updates)
        how = "ran out of memory" if done.out_of_memory else f"exited with code {done.exit_code}"
        return self._fault(f"{how} before its answer", f"exit_{done.exit_code}", updates)

    def _fault(self, problem: str, kind: str, updates: AcpUpdates) -> Failure:
        """Until the agent has begun its work, a fault is its program's. The gateway overrules this if it saw more."""
        lines = [f"{self._name} {problem}."]
        if garbage := tail(bytes(self._streams.garbage), lines=4):
            lines.append(f"On stdout, which is for ACP alone, it wrote:\n{garbage}")
        if stderr := tail(self._ended.result().stderr):
            lines.append(f"On stderr it wrote:\n{stderr}")
        return Failure("\n".join(lines), "agent_error" if updates.has_answered else "infra_error", kind)


def _mcp_servers(servers: Sequence[McpServer]) -> list[Any]:
    described: list[Any] = []
    for server in servers:
        name, headers = server.name, [schema.HttpHeader(name=k, value=v) for k, v in server.headers.items()]
        if server.transport == "stdio":
            described.append(
                schema.McpServerStdio(name=name, command=server.command, args=[*server.args], env=[])
            )
        elif server.transport == "sse":
            described.append(schema.SseMcpServer(type="sse", name=name, url=server.url, headers=headers))
        else:
            described.append(schema.HttpMcpServer(type="http", name=name, url=server.url, headers=headers))
    return described
