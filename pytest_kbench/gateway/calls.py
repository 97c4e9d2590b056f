"""One request to the gateway, and the trace that a trial's requests make."""

import functools
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from pytest_kbench.providers.access import Upstream, WireName
from pytest_kbench.providers.failures import ProviderFailure
from pytest_kbench.providers.wires import WIRES, model_and_stream, wire_of
from pytest_kbench.providers.wires.shapes import MALFORMED, Json, Message, ModelReply, Prompt, given
from pytest_kbench.records.base import timestamp
from pytest_kbench.records.outcome import ToolCall, TraceEvent, Usage


@dataclass(kw_only=True, eq=False)
class ModelCall:
    role: str
    upstream: Upstream
    method: str
    path: str
    """From the provider's base URL."""
    query: str
    headers: Mapping[str, str]
    body: bytes
    started_at: str = field(default_factory=timestamp)
    began: float = field(default_factory=time.monotonic)
    silent_since: float | None = None
    """When the provider got it, or last sent a part of its reply. None while the gateway holds it back."""
    abandoned: bool = False
    """The agent that made it has ended."""
    cached: bool = False
    """A recording answered it."""

    @functools.cached_property
    def wire(self) -> WireName | None:
        """None unless it makes a model generate."""
        return wire_of(self.path) if self.method == "POST" else None

    @functools.cached_property
    def fields(self) -> Json | None:
        """None unless the body is a JSON object."""
        try:
            value = json.loads(self.body)
        except (ValueError, RecursionError):
            return None
        return value if isinstance(value, dict) else None

    @property
    def model(self) -> str:
        return model_and_stream(self.path, self.fields or {})[0]

    @property
    def stream(self) -> bool:
        return model_and_stream(self.path, self.fields or {})[1]

    @functools.cached_property
    def prompt(self) -> Prompt:
        """What is in no format that we know counts as one message."""
        try:
            if self.wire and self.fields:
                prompt = WIRES[self.wire].read_request(self.fields)
                names = [
                    *prompt.tools,
                    *(name for m in prompt.messages for name in (m.role, m.call_id or "")),
                ]
                if all(isinstance(name, str) for name in names):
                    return prompt
        except MALFORMED:
            pass
        return Prompt([Message("user", self.body.decode(errors="replace"))], {})


@dataclass(frozen=True, slots=True)
class _Seen:
    """All that is kept of a call: requests repeat the whole conversation, so they are not."""

    began: float
    started_at: str
    latency_ms: int
    results: list[Message]
    model: str
    asked_for: str
    cached: bool
    answer: ModelReply


@dataclass
class Tracer:
    """Not safe for threads by itself."""

    _seen: list[_Seen] = field(default_factory=list)
    _result_ids: set[str | None] = field(default_factory=lambda: {None})
    _unanswered: list[tuple[ToolCall, str]] = field(default_factory=list)
    """Tool calls with the id that each has in the trace, those of the latest reply first."""
    _call_ids: set[str] = field(default_factory=set)
    _steps: int = 0

    def take_results(self, call: ModelCall) -> list[TraceEvent]:
        """The tool results that a request brings, without waiting for its reply."""
        return list(filter(None, (self._result_event(one, call.started_at) for one in self._results(call))))

    def _results(self, call: ModelCall) -> list[Message]:
        messages = call.prompt.messages
        last_reply = max((i for i, message in enumerate(messages) if message.role == "assistant"), default=-1)
        results = [
            message
            for index, message in enumerate(messages)
            if message.role == "tool" and (index > last_reply or message.call_id not in self._result_ids)
        ]
        self._result_ids.update(result.call_id for result in results)
        return results

    def add(self, call: ModelCall, answer: ModelReply, latency_s: float) -> None:
        results = self._results(call)
        model = answer.model or call.model
        latency_ms = round(latency_s * 1000)
        self._seen.append(
            _Seen(call.began, call.started_at, latency_ms, results, model, call.model, call.cached, answer)
        )

    def take(self) -> list[TraceEvent]:
        """The events since the last time."""
        seen, self._seen = sorted(self._seen, key=lambda one: one.began), []
        events: list[TraceEvent] = []
        for one in seen:
            events += filter(None, (self._result_event(result, one.started_at) for result in one.results))
            if one.answer.failure:
                events.append(_error_event(one.answer.failure, one.started_at))
            else:
                events += self._reply_events(one)
        return events

    def _result_event(self, result: Message, ts: str) -> TraceEvent | None:
        """None for a result that was seen before, or whose call was not."""
        by_id = (pair for pair in self._unanswered if pair[0].id and pair[0].id == result.call_id)
        by_name = (pair for pair in self._unanswered if not pair[0].id and pair[0].name == result.tool_name)
        if (pair := next(by_id, None) or next(by_name, None)) is None:
            return None
        self._unanswered.remove(pair)
        return TraceEvent(
            type="tool_result",
            ts=ts,
            tool_name=pair[0].name,
            call_id=pair[1],
            message=result.text,
            extra={"isError": result.is_error},
        )

    def _reply_events(self, seen: _Seen) -> list[TraceEvent]:
        self._steps += 1
        extra = {"model": seen.model, "latencyMs": seen.latency_ms, "usage": _stored(seen.answer.usage)}
        extra |= given(reasoning=seen.answer.reasoning, stoppedBy=seen.answer.stopped_by)
        if seen.asked_for != seen.model:
            extra["requestedModel"] = seen.asked_for
        if seen.cached:
            extra["cached"] = True
        text = seen.answer.text or None
        events = [
            TraceEvent(type="model_call", ts=seen.started_at, step_id=self._steps, message=text, extra=extra)
        ]
        ended_at = timestamp(
            datetime.fromisoformat(seen.started_at) + timedelta(milliseconds=seen.latency_ms)
        )
        for index, call in enumerate(seen.answer.calls):
            # Gemini may give no id, and some servers give the same one each time.
            id = call.id if call.id and call.id not in self._call_ids else f"call-{self._steps}-{index}"
            self._call_ids.add(id)
            self._unanswered.insert(index, (call, id))
            events.append(
                TraceEvent(
                    type="tool_call",
                    ts=ended_at,
                    step_id=self._steps,
                    tool_name=call.name,
                    call_id=id,
                    extra={"parameters": dict(call.arguments)},
                )
            )
        return events


def _error_event(failure: ProviderFailure, ts: str) -> TraceEvent:
    return TraceEvent(
        type="error", ts=ts, source="runtime", message=failure.message, extra={"kind": failure.kind}
    )


def _stored(usage: Usage) -> dict[str, object]:
    return {key: value for key, value in usage.to_json().items() if key != "source"}
