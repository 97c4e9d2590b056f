"""Correcting a harness's account of a trial by what was seen on the wire."""

import dataclasses
import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_kbench.records.outcome import ErrorInfo, Outcome, TraceEvent, Usage
from pytest_kbench.records.status import SCORED, Status

_FROM_THE_WIRE = ("model_call", "tool_call", "tool_result")
_CLAIMED_EXCUSES = ("provider_error", "infra_error", "benchmark_error")


@dataclass(frozen=True, slots=True)
class Ending:
    """How the gateway says that a trial ends, whatever the agent says."""

    status: Status
    kind: str
    message: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Traffic:
    """What the gateway saw of one task or step."""

    events: Sequence[TraceEvent] = ()
    usage: Usage | None = None
    ending: Ending | None = None
    healthy: bool = False
    """The agent called, and nothing that went wrong was a provider's doing."""
    overflow: str | None = None
    """The provider's message, if the last call was too large for the model."""


def settled(outcome: Outcome, traffic: Traffic, flag: Callable[[str, str], None]) -> Outcome:
    outcome = _with_wire_trace(outcome, traffic)
    said = outcome.error.message if outcome.error else outcome.status
    if traffic.ending:
        ending = traffic.ending
    elif traffic.overflow and outcome.status not in ("ok", "timeout"):
        ending = Ending("agent_error", "context_overflow", traffic.overflow)
    elif traffic.healthy and outcome.status not in SCORED:
        message = f"{said}\n(reported as {outcome.status}, but the gateway saw no fault of the provider's)"
        ending = Ending("agent_error", "false_excuse", message)
    else:
        if outcome.status in _CLAIMED_EXCUSES:
            flag(
                "unverified_excuse",
                f"the harness reported {outcome.status}, which the gateway cannot confirm",
            )
        return outcome
    error = ErrorInfo(type=ending.kind, message=ending.message)
    return dataclasses.replace(outcome, status=ending.status, failure_kind=ending.kind, error=error)


def _with_wire_trace(outcome: Outcome, traffic: Traffic) -> Outcome:
    if not any(event.type == "model_call" for event in traffic.events):
        trace = (*outcome.trace, *traffic.events)
        return dataclasses.replace(outcome, trace=trace, usage=outcome.usage or traffic.usage)
    spans = [event for event in outcome.trace if event.source == "spans"]
    own = [event for event in outcome.trace if event.source != "spans" and event.type not in _FROM_THE_WIRE]
    # Each keeps its own order: a sort would tear calls that overlap apart from their tool calls.
    trace = tuple(heapq.merge(own, traffic.events, key=lambda event: event.ts))
    outcome = dataclasses.replace(outcome, trace=trace, usage=traffic.usage)
    if spans:
        from pytest_kbench.gateway.otlp.merge import with_spans

        return with_spans(outcome, spans)
    return outcome
