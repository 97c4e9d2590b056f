"""Spans as trace events, and joining them to what the gateway saw so that each call counts once."""

import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from pytest_kbench.gateway.otlp.spans import Span, interval_of, kind_of, model_of, reply_of, tool_of, usage_of
from pytest_kbench.providers.prices import Prices
from pytest_kbench.records.base import timestamp
from pytest_kbench.records.outcome import Outcome, ToolCall, TraceEvent, Usage

SOURCE = "spans"


def traced_by(outcome: Outcome, spans: Sequence[Span], prices: Prices) -> Outcome:
    """`outcome` with the trace and the usage of these spans."""
    distinct = {
        (s.id or index, s.start, s.name): s for index, s in enumerate(spans)
    }.values()  # exports are retried
    ordered = sorted(distinct, key=lambda span: span.start)
    wrappers = _wrappers(ordered)
    models = [span for span in ordered if kind_of(span) == "model" and span.id not in wrappers]
    models = [span for index, span in enumerate(models) if not _repeated_within(span, models[index + 1 :])]
    asked = [event for index, span in enumerate(models) for event in _model_events(span, index, prices)]
    rest = [event for index, span in enumerate(ordered) for event in _other_events(span, index)]
    return _with_trace(outcome, _joined(asked, rest), ())


def with_spans(outcome: Outcome, spans: Sequence[TraceEvent]) -> Outcome:
    """`outcome`, which has the gateway's trace and usage, plus what only the spans show."""
    wire = [event for event in outcome.trace if event.type == "model_call"]
    unclaimed, bypassed = list(wire), []
    for call in (event for event in spans if event.type == "model_call"):
        twin = next((seen for seen in wire if _overlap(seen, call) and _may_agree(seen, call)), None)
        # An agent that writes its own spans may make their times up.
        twin = twin or next((seen for seen in unclaimed if _tokens(seen) == _tokens(call)), None)
        unclaimed = [seen for seen in unclaimed if seen is not twin]
        if twin is None:
            bypassed.append(call)
    kept = [event for event in spans if event.type != "model_call" or event in bypassed]
    return _with_trace(outcome, _joined(outcome.trace, kept), [outcome.usage or Usage(source="gateway")])


def _with_trace(outcome: Outcome, trace: list[TraceEvent], seen: Sequence[Usage]) -> Outcome:
    added = [_usage(event) for event in trace if event.type == "model_call" and event.source == SOURCE]
    return dataclasses.replace(outcome, trace=tuple(trace), usage=Usage.total([*seen, *added]))


def _wrappers(spans: Sequence[Span]) -> set[str]:
    """The ids above a model span: a framework's span around its SDK's is the same call."""
    parents = {span.id: span.parent_id for span in spans if span.id and kind_of(span) != "tool"}
    found: set[str] = set()
    for above in (span.parent_id for span in spans if kind_of(span) == "model"):
        while above and above not in found:
            found.add(above)
            above = parents.get(above, "")
    return found


def _repeated_within(span: Span, later: Sequence[Span]) -> bool:
    """LangChain's instrumentor and the SDK's each report a call, in spans that do not name each other."""
    inside = itertools.takewhile(lambda other: other.start <= span.end, later)
    others = (other for other in inside if other.end <= span.end and other.name != span.name)
    return any(reply_of(other) == reply_of(span) and _same_tokens(other, span) for other in others)


def _same_tokens(one: Span, other: Span) -> bool:
    return usage_of(one).output_tokens == usage_of(other).output_tokens


def _event(type: str, moment: float, **fields: Any) -> TraceEvent:
    return TraceEvent(type=type, ts=timestamp(datetime.fromtimestamp(moment, UTC)), source=SOURCE, **fields)


def _latency_ms(span: Span) -> int:
    return max(round((span.end - span.start) * 1000), 0)


def _model_events(span: Span, index: int, prices: Prices) -> Iterator[TraceEvent]:
    (provider, model), usage, (text, calls) = model_of(span), usage_of(span), reply_of(span)
    if span.failed and usage.output_tokens is None and not calls:
        yield _event("error", span.start, message=f"the model call {span.name} failed")
        return
    if usage.cost_usd is None and model:
        usage = prices.priced(provider or "openai", model, usage)
    extra = {"model": model or None, "latencyMs": _latency_ms(span), "usage": usage.to_json()}
    yield _event("model_call", span.start, message=text, extra=extra)
    for position, call in enumerate(calls):
        yield _tool_call(call, f"span-call-{index}-{position}", span.start)


def _other_events(span: Span, index: int) -> Iterator[TraceEvent]:
    if (kind := kind_of(span)) == "tool":
        call = tool_of(span)
        yield (event := _tool_call(call, f"span-tool-{index}", span.start))
        extra: dict[str, Any] = {"isError": span.failed}
        yield _event("tool_result", span.end, call_id=event.call_id, message=call.result, extra=extra)
    elif kind == "other" and not span.parent_id:
        extra = {"isError": span.failed, "latencyMs": _latency_ms(span)}
        yield _event("span", span.start, message=span.name, extra=extra)


def _tool_call(call: ToolCall, default_id: str, moment: float) -> TraceEvent:
    extra = {"parameters": call.arguments}
    return _event("tool_call", moment, tool_name=call.name, call_id=call.id or default_id, extra=extra)


def _joined(first: Sequence[TraceEvent], second: Sequence[TraceEvent]) -> list[TraceEvent]:
    """Both by time. A tool call of `second` that `first` has too is dropped, one for one."""
    free = [event for event in first if event.type == "tool_call"]
    twins: dict[int, TraceEvent] = {}
    for same in _SAME_CALL:
        for position, call in enumerate(second):
            if call.type == "tool_call" and position not in twins:
                at = next(
                    (
                        at
                        for at, one in enumerate(free)
                        if one.tool_name == call.tool_name and same(one, call)
                    ),
                    None,
                )
                if at is not None:
                    twins[position] = free.pop(at)
    renamed = {second[position].call_id: twin.call_id for position, twin in twins.items()}
    answered = {event.call_id for event in first if event.type == "tool_result"}
    added = []
    for position, event in enumerate(second):
        if event.type == "tool_result" and event.call_id in renamed:
            if renamed[event.call_id] not in answered:
                added.append(event.model_copy(update={"call_id": renamed[event.call_id]}))
        elif position not in twins:
            added.append(event)
    return list(heapq.merge(first, sorted(added, key=lambda event: event.ts), key=lambda event: event.ts))


def _arguments(call: TraceEvent) -> Any:
    return (call.extra or {}).get("parameters") or {}


_SAME_CALL: tuple[Callable[[TraceEvent, TraceEvent], bool], ...] = (
    lambda asked, ran: asked.call_id == ran.call_id,
    lambda asked, ran: _arguments(asked) == _arguments(ran),
    lambda asked, ran: _arguments(ran).keys() <= {"raw"},  # many instrumentors leave the arguments out
)


def _usage(call: TraceEvent) -> Usage:
    return Usage.model_validate((call.extra or {}).get("usage") or {})


def _tokens(call: TraceEvent) -> tuple[int | None, int | None]:
    usage = _usage(call)
    return usage.input_tokens, usage.output_tokens


def _may_agree(one: TraceEvent, other: TraceEvent) -> bool:
    """By output tokens: instrumentors differ on whether input includes the cache."""
    counts = {_tokens(one)[1], _tokens(other)[1]}
    return len(counts) == 1 or None in counts


def _overlap(one: TraceEvent, other: TraceEvent) -> bool:
    (start, end), (other_start, other_end) = interval_of(one), interval_of(other)
    return start <= other_end and other_start <= end
