"""OpenTelemetry spans, and kensa's file of them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from pytest_kbench.records.outcome import TraceEvent

_LAST_SECOND = 1e11
"""The year 5138. A larger epoch time is in milli-, micro- or nanoseconds."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Span:
    name: str
    id: str
    parent_id: str
    start: float
    """Seconds since the epoch."""
    end: float
    failed: bool
    attributes: Mapping[str, Any]


def read_span_file(text: str) -> list[Span]:
    """One span on each line. A `ValueError` names the first line that is none."""
    spans = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                spans.append(_span(json.loads(line)))
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
            why = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"line {number} is not a span ({why})") from error
    return spans


def epoch_seconds(time: Any) -> float:
    """From ISO text, or from seconds, milliseconds, microseconds or nanoseconds."""
    try:
        seconds = float(time)
    except ValueError:
        moment = datetime.fromisoformat(time)
        seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    for _ in range(3):
        seconds = seconds / 1000 if seconds > _LAST_SECOND else seconds
    if not 0 <= seconds <= _LAST_SECOND:
        raise ValueError(f"{time!r} is not a time")
    return seconds


def interval_of(event: TraceEvent) -> tuple[float, float]:
    """The start and the end of an event, in seconds since the epoch."""
    try:
        start = epoch_seconds(event.ts)
        return start, start + float((event.extra or {}).get("latencyMs") or 0) / 1000
    except (TypeError, ValueError):  # an adapter's own trace may hold anything
        return 0.0, 0.0


def _span(fields: Mapping[str, Any]) -> Span:
    status = fields.get("status") or ""
    start = epoch_seconds(fields["start_time"])
    is_stored = "attributes" not in fields and "kind" in fields
    return Span(
        name=str(fields.get("name") or ""),
        id=str(fields.get("span_id") or ""),
        parent_id=str(fields.get("parent_span_id") or ""),
        start=start,
        end=max(start, epoch_seconds(fields.get("end_time") or start)),
        failed=str(status.get("status_code") if isinstance(status, dict) else status).lower() == "error",
        attributes=_stored_attributes(fields) if is_stored else {**(fields.get("attributes") or {})},
    )


def _stored_attributes(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of a span as kensa keeps it under `.kensa/traces`."""
    attributes = {
        "openinference.span.kind": fields["kind"],
        "llm.model_name": fields.get("model"),
        "llm.provider": fields.get("provider"),
        "llm.output_messages": (fields.get("output") or {}).get("messages"),
        "output.value": (fields.get("output") or {}).get("value"),
        **{f"llm.token_count.{name}": count for name, count in (fields.get("tokens") or {}).items()},
        **{f"llm.cost.{name}": usd for name, usd in (fields.get("cost") or {}).items()},
    }
    for index, tool in enumerate(fields.get("tools") or ()):
        call = f"llm.tool_calls.{index}.tool_call.function"
        attributes |= {f"{call}.name": tool["name"], f"{call}.arguments": tool.get("args")}
        attributes |= {"tool.name": tool["name"], "tool.parameters": tool.get("args")}
    return attributes
