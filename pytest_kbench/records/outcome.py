"""What a harness did. An outcome holds no verdict."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from pytest_kbench.records.base import Record, timestamp
from pytest_kbench.records.status import Status


class Usage(Record):
    """Tokens and cost. An unknown figure is `None`, never 0."""

    input_tokens: int | None = None
    """All input, cached tokens included."""
    output_tokens: int | None = None
    """All output, reasoning included."""
    cache_tokens: int | None = None
    """The part of the input that was read from the provider's cache."""
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost_usd: float | None = None
    source: str | None = None
    """`gateway` if counted on the wire, `harness` if the agent reported it, `spans` if exported."""

    @classmethod
    def total(cls, parts: Iterable["Usage"]) -> "Usage | None":
        """The sum. The cost is known only if every part's is."""
        usages = list(parts)
        if not usages:
            return None
        sums: dict[str, Any] = {}
        for name in cls.model_fields.keys() - {"source"}:
            known = [value for usage in usages if (value := getattr(usage, name)) is not None]
            if known and (name != "cost_usd" or len(known) == len(usages)):
                sums[name] = sum(known)
        return cls(**sums, source=usages[0].source)


class TraceEvent(Record):
    """One event of the normalized trace (`kbench.trace/v1`).

    `type` is free. Ours are `message` (`role`, `message`); `model_call` (`message` is the reply's text;
    `extra` has `model`, `latencyMs`, `usage`, and any `reasoning` or `stoppedBy`);
    `tool_call` (`toolName`, `callId`, `extra.parameters`);
    `tool_result` (`callId`, `message`, `extra.isError`); and `error`.
    """

    type: str
    ts: str = Field(default_factory=timestamp)
    source: str = "agent"
    step_id: int | float | None = None
    raw_ref: str | None = None
    message: str | None = None
    role: str | None = None
    tool_name: str | None = None
    call_id: str | None = None
    extra: dict[str, Any] | None = None


class ErrorInfo(Record):
    message: str
    type: str | None = None
    stack: str | None = None


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    id: str | None = None
    result: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    """How one task, or one step of a session, went. `ok` means only that the agent finished."""

    status: Status = "ok"
    failure_kind: str | None = None
    error: ErrorInfo | None = None
    final_text: str | None = None
    value: Any = field(default=None, repr=False, compare=False)
    """What a function returned. It is never stored."""
    session: str | None = None
    """The agent's own name for its session, by which a chat continues it."""
    action: ToolCall | None = None
    """Session mode: the tool to call. Without one, `final_text` is said to the user."""
    further_actions: tuple[ToolCall, ...] = ()
    """The later tool calls of the same reply. `tau2` runs them too, and `tau` does not."""
    shown_action: str | None = None
    """An adapter's own wording of the action, for the result."""
    patch: str | None = None
    """The diff that the harness claims. A benchmark that grades a diff takes its own."""
    trace: tuple[TraceEvent, ...] = ()
    usage: Usage | None = None
    duration_s: float | None = None
    """The agent's own time, where the harness knows it without its own start-up."""
    native: Any = None
    """Stored as `native_result.json`."""
    details: Mapping[str, Any] | None = None
    """What the harness wants under `benchmarkResult`. The benchmark's own keys win."""

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The trace's tool calls in order, each with its result if one was seen."""
        results: dict[str | None, list[str | None]] = {}
        for event in self.trace:
            if event.type == "tool_result" and event.call_id:
                results.setdefault(event.call_id, []).append(event.message)
        # The turns of a chat may use the same ids again.
        left = Counter(event.call_id for event in self.trace if event.type == "tool_call")
        calls = []
        for event in self.trace:
            if event.type == "tool_call":
                arguments = (event.extra or {}).get("parameters", {})
                if not isinstance(arguments, Mapping):
                    arguments = {"raw": arguments}
                seen = results.get(event.call_id, [None])
                result = seen[-min(left[event.call_id], len(seen))]
                left[event.call_id] -= 1
                calls.append(ToolCall(event.tool_name or "", arguments, event.call_id, result))
        return calls
