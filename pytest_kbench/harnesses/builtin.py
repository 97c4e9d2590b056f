"""Our own small agent: a model, and in task mode one shell tool. It needs nothing else installed."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field

import pytest_kbench
from pytest_kbench.harnesses.git_changes import GitChanges
from pytest_kbench.harnesses.task_tools import McpTools, skills_prompt
from pytest_kbench.providers.access import WireName
from pytest_kbench.providers.client import Completion, complete
from pytest_kbench.providers.wires.shapes import NATIVE, given, up_to_first_call
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.harness import MCP_TRANSPORTS, Context, Harness, HarnessInfo, Task, Turn
from pytest_kbench.records.outcome import ErrorInfo, Outcome, ToolCall, TraceEvent, Usage
from pytest_kbench.records.sandbox import Command, Isolation
from pytest_kbench.records.settings import Options, Settings
from pytest_kbench.system.clock import CLOCK
from pytest_kbench.system.text import shortened

SYSTEM_PROMPT = """\
You are working on a task alone: nobody will answer questions. The bash tool runs commands in the task's \
folder. Look before you change anything, keep changes to what the task needs, and check your work. \
When you are finished, or if the task needs no commands, give your answer without calling the tool."""

SHELL_TOOL = {
    "type": "function",
    "function": {
        "name": "bash",
        "description": "Run a command in a new shell with no terminal and no input, and get its output. "
        "Files and background jobs last between calls; variables and `cd` do not.",
        "parameters": {
            "type": "object",
            "properties": {"command": {"type": "string", "description": "The shell command."}},
            "required": ["command"],
        },
    },
}

# The command comes on stdin, since one argument holds only 128 KiB. Some images have no bash.
_SHELL = ("sh", "-c", """exec "$(command -v bash || echo sh)" -c 'eval "$(cat)"'""")

_TRIES_AT_A_TOOL_CALL = 3
"""A server that cannot parse the model's call shows none of it, so all that we can do is ask again."""
_STOPS = {
    "max_tokens": "the model's reply hit its token limit (--kbench-option builtin.max_tokens=N)",
    "content_filter": "the provider's content filter held the model's reply back",
}


class BuiltinOptions(Options):
    max_steps: int = Field(100, gt=0)
    """Model calls for one task."""
    output_limit: int = Field(16_000, ge=100)
    """Bytes of one command's output that the model sees: the start and the end."""
    command_timeout: float = Field(300, gt=0, allow_inf_nan=False)
    """Seconds for one command."""
    max_tokens: int | None = Field(None, gt=0)
    """Output tokens for one reply."""


@dataclasses.dataclass
class _ModelMemory:
    """What one conversation has shown of its model."""

    takes_temperature: bool = True
    wire: WireName | None = None
    replies: dict[int, Completion] = dataclasses.field(default_factory=dict)
    """Those of a session, by their place in its messages."""

    def restored(self, messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        """A benchmark keeps only text and calls. A provider also wants its reasoning and signatures back."""
        whole = list(messages)
        for index, message in enumerate(messages):
            reply = self.replies.get(index)
            # A test's chats may take turns, so a place alone does not tell whose reply it is.
            if reply and message["role"] == "assistant" and (message.get("content") or "") == reply.text:
                ids = [call["id"] for call in message.get("tool_calls") or ()]
                natives = reply.message.get(NATIVE, {})
                if ids == [call.id for call in reply.tool_calls[:1]]:
                    whole[index] = {**message, NATIVE: {w: up_to_first_call(n) for w, n in natives.items()}}
                elif ids == [call.id for call in reply.tool_calls]:
                    whole[index] = {**message, NATIVE: natives}
        return whole


class Builtin(Harness):
    info = HarnessInfo(
        name="builtin",
        modes=("task", "session"),
        uses_model="always",
        mcp_transports=MCP_TRANSPORTS,
        takes_skills=True,
    )

    def __init__(self, settings: Settings) -> None:
        self._options = settings.options_for("builtin", BuiltinOptions)
        self._session = _ModelMemory()

    def probe(self, isolation: Isolation) -> str:
        return pytest_kbench.__version__

    def run(self, task: Task, context: Context) -> Outcome:
        changes = GitChanges(context)
        talk = _ModelCalls(context, self._options, task.timeout_s, _ModelMemory())
        messages: list[Mapping[str, Any]] = [
            {"role": "system", "content": SYSTEM_PROMPT + skills_prompt(task, context)},
            {"role": "user", "content": task.instruction},
        ]
        servers = McpTools(task, context)
        try:
            outcome = talk.outcome(final_text=self._work(talk, messages, servers, task, context))
        except TrialError as error:
            outcome = talk.failed(error)
        finally:
            servers.close()
            lines = "".join(f"{json.dumps(message)}\n" for message in messages)
            context.files.write("trace/native/builtin-messages.jsonl", lines, kind="trajectory")
        return dataclasses.replace(outcome, patch=changes.patch())

    def step(self, turn: Turn, context: Context) -> Outcome:
        if turn.index == 0:
            self._session = _ModelMemory()
        talk = _ModelCalls(context, self._options, turn.timeout_s, self._session)
        try:
            reply = talk.ask(self._session.restored(turn.messages), turn.tools)
        except TrialError as error:
            return talk.failed(error)
        self._session.replies[len(turn.messages)] = reply
        action = next(iter(reply.tool_calls), None)
        for call in reply.tool_calls:
            talk.note_call(call)
        return talk.outcome(final_text=reply.text, action=action, further_actions=reply.tool_calls[1:])

    def _work(
        self,
        talk: "_ModelCalls",
        messages: list[Mapping[str, Any]],
        servers: McpTools,
        task: Task,
        context: Context,
    ) -> str:
        tools = [SHELL_TOOL, *servers.connect()]
        for _ in range(self._options.max_steps):
            reply = talk.ask(messages, tools)
            messages.append(reply.message)
            if not reply.tool_calls:
                if reply.stopped_by == "max_tokens" or (reply.stopped_by and not reply.text):
                    raise TrialError(_STOPS[reply.stopped_by], status="agent_error", kind=reply.stopped_by)
                return reply.text
            for call in reply.tool_calls:
                talk.note_call(call)
                if call.name in servers:
                    limit_s = min(context.settings.scaled(self._options.command_timeout), talk.time_left())
                    output, failed = servers.call(call, limit_s)
                    output = shortened(output, self._options.output_limit)
                else:
                    output, failed = self._shell(call, talk.time_left(), task, context)
                talk.note_result(call, output, failed)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": output})
        message = f"no answer after {self._options.max_steps} steps (--kbench-option builtin.max_steps=N)"
        raise TrialError(message, status="agent_error", kind="max_steps")

    def _shell(self, call: ToolCall, time_left_s: float, task: Task, context: Context) -> tuple[str, bool]:
        """What the model is told, and whether it is a failure."""
        script = call.arguments.get("command")
        if call.name != "bash" or not isinstance(script, str):
            which = "other tool" if task.mcp_servers else "tool"
            return f'Nothing was run. The only {which} is bash, and it takes {{"command": "..."}}.', True
        limit_s = context.settings.scaled(self._options.command_timeout)
        done = context.sandbox.exec(
            Command(
                _SHELL,
                min(limit_s, time_left_s),
                env=context.settings.env,
                stdin=script.encode(errors="replace"),
                user=task.user,
                phase="agent",
                merge_stderr=True,
                output_limit=self._options.output_limit,
            )
        )
        ending = (
            f"stopped at its time limit of {limit_s:g} s" if done.timed_out else f"exit code {done.exit_code}"
        )
        return f"{done.stdout.decode(errors='replace').rstrip()}\n[{ending}]".lstrip(
            "\n"
        ), done.exit_code != 0


class _ModelCalls:
    """The model calls of one task or step, with their deadline, trace and usage."""

    def __init__(
        self, context: Context, options: BuiltinOptions, timeout_s: float, memory: _ModelMemory
    ) -> None:
        access = context.model_access(from_host=True)
        if access is None:
            raise TrialError(
                f"no key for {context.model}", status="provider_error", kind="missing_or_invalid_auth"
            )
        self._access = access
        self._context = context
        self._memory = memory
        self._max_tokens = options.max_tokens
        self._deadline = CLOCK.now() + timeout_s
        self._trace: list[TraceEvent] = []
        self._usages: list[Usage] = []

    def time_left(self) -> float:
        if (left := self._deadline - CLOCK.now()) <= 0:
            raise TrialError("out of time", status="timeout", kind="timeout")
        return left

    def ask(self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]]) -> Completion:
        for _ in range(_TRIES_AT_A_TOOL_CALL):
            try:
                reply = self._ask_once(messages, tools)
            except TrialError as error:
                if error.kind != "malformed_tool_call":
                    raise
            else:
                if reply.stopped_by != "malformed_tool_call":
                    return reply
        message = f"the model wrote a malformed tool call, {_TRIES_AT_A_TOOL_CALL} times in a row"
        raise TrialError(message, status="agent_error", kind="malformed_tool_call")

    def _ask_once(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]]
    ) -> Completion:
        reply = complete(
            self._access,
            messages,
            tools,
            timeout_s=self.time_left(),
            temperature=self._context.settings.temperature if self._memory.takes_temperature else None,
            max_tokens=self._max_tokens,
            wire=self._memory.wire,
        )
        self._memory.wire = reply.wire
        if reply.temperature_refused:
            self._memory.takes_temperature = False
            self._context.flag("temperature_refused", f"{self._context.model} ran at its own temperature")
        self._usages.append(reply.usage)
        extra = {"model": self._access.name, "latencyMs": reply.latency_ms, "usage": reply.usage.to_json()}
        extra |= given(reasoning=reply.reasoning, stoppedBy=reply.stopped_by)
        self._trace.append(TraceEvent(type="model_call", message=reply.text or None, extra=extra))
        return reply

    def note_call(self, call: ToolCall) -> None:
        extra = {"parameters": dict(call.arguments)}
        self._trace.append(TraceEvent(type="tool_call", tool_name=call.name, call_id=call.id, extra=extra))

    def note_result(self, call: ToolCall, output: str, failed: bool) -> None:
        event = TraceEvent(type="tool_result", call_id=call.id, message=output, extra={"isError": failed})
        self._trace.append(event)

    def outcome(self, **fields: Any) -> Outcome:
        return Outcome(trace=tuple(self._trace), usage=Usage.total(self._usages), **fields)

    def failed(self, error: TrialError) -> Outcome:
        """The work so far is kept, and graded if the fault is the agent's. The engine words a timeout."""
        info = None if error.status == "timeout" else ErrorInfo(message=str(error))
        return self.outcome(status=error.status, failure_kind=error.kind, error=info)
