"""Whose fault a failed call is. An error is a free retry, so the agent must not be able to earn one."""

from __future__ import annotations

import dataclasses
import heapq
import json
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pytest_kbench.records.outcome import ErrorInfo, Outcome, TraceEvent, Usage
from pytest_kbench.records.status import SCORED, Status
from pytest_kbench.system.clock import CLOCK

if TYPE_CHECKING:
    from pytest_kbench.gateway.calls import ModelCall
    from pytest_kbench.providers.failures import ProviderFailure

_FROM_THE_WIRE = ("model_call", "tool_call", "tool_result")
_CLAIMED_EXCUSES = ("provider_error", "infra_error", "benchmark_error")


@dataclass(frozen=True, slots=True)
class Ruling:
    """How the gateway says that a trial ends, whatever the agent says."""

    status: Status
    kind: str
    message: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Traffic:
    """What the gateway saw of one task or step."""

    events: Sequence[TraceEvent] = ()
    usage: Usage | None = None
    ruling: Ruling | None = None
    healthy: bool = False
    """The agent called, and nothing that went wrong was a provider's doing."""
    overflow: str | None = None
    """The provider's message, if the last call was too large for the model."""


def settled(outcome: Outcome, traffic: Traffic, flag: Callable[[str, str], None]) -> Outcome:
    outcome = _with_wire_trace(outcome, traffic)
    said = outcome.error.message if outcome.error else outcome.status
    if traffic.ruling:
        ruling = traffic.ruling
    elif traffic.overflow and outcome.status not in ("ok", "timeout"):
        ruling = Ruling("agent_error", "context_overflow", traffic.overflow)
    elif traffic.healthy and outcome.status not in SCORED:
        message = f"{said}\n(reported as {outcome.status}, but the gateway saw no fault of the provider's)"
        ruling = Ruling("agent_error", "false_excuse", message)
    else:
        if outcome.status in _CLAIMED_EXCUSES:
            flag(
                "unverified_excuse",
                f"the harness reported {outcome.status}, which the gateway cannot confirm",
            )
        return outcome
    error = ErrorInfo(type=ruling.kind, message=ruling.message)
    return dataclasses.replace(outcome, status=ruling.status, failure_kind=ruling.kind, error=error)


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


CUTS_TO_GIVE_UP = 3
"""In a row. A stream that has begun cannot be tried again here, so the agent gets the chance."""

_USUAL_PATHS = {
    "chat": r"(?:/deployments/[^/]+)?/chat/completions|/responses|/api/(?:chat|generate)",
    "messages": r"/v1/messages",
    "gemini": r"/v1(?:beta|alpha)?/models/[^/]+",
}
_REFERENCE = re.compile(
    r'"(?:previous_response_id|conversation|prompt|container|cached_?[cC]ontent|file_id|file_?[uU]ri'
    r'|vector_store_ids)": (?:"|\["|\{"id")|"item_reference"'
)


class AgentTime:
    """One task or step: its limit, and how much of its time went to the gateway's waits."""

    def __init__(self, limit_s: float, longest_wait_s: float | None) -> None:
        self.limit_s = limit_s
        self.waited_s = 0.0
        # An agent can work on while a call of its own waits, so the clock must not stop for ever.
        self._longest_wait_s = max(3 * limit_s, 60) if longest_wait_s is None else longest_wait_s
        self._began = self._counted_until = time.monotonic()
        self._ended: float | None = None

    @property
    def own_s(self) -> float:
        return max((self._ended or time.monotonic()) - self._began - self.waited_s, 1e-6)

    def end(self) -> None:
        self._ended = time.monotonic()

    def count_wait(self, start: float, end: float) -> None:
        """Calls that wait side by side stop the clock once."""
        if self._ended is None and (new_s := end - max(start, self._counted_until)) > 0:
            CLOCK.give_back(min(new_s, max(self._longest_wait_s - self.waited_s, 0)))
            self.waited_s += new_s
            self._counted_until = end

    def was_cut_short(self) -> Ruling | None:
        """For an agent that timed out: the waits passed their bound, or its own timer knew nothing of them."""
        if not self.own_s < 0.9 * self.limit_s < self.own_s + self.waited_s:
            return None
        message = (
            f"the agent had only {self.own_s:.0f} s of its {self.limit_s:g} s: its calls waited {self.waited_s:.0f} s "
            "for rate limits and retries. Run fewer trials at once, or raise --kbench-option gateway.max_wait=SECONDS."
        )
        return Ruling("provider_error", "long_waits", message)


class Blame:
    """Follows the agent's calls to generate during one trial. Not safe for threads by itself."""

    def __init__(self, provider: str, model: str | None, *, fixed_opening: bool) -> None:
        """With `fixed_opening`, the first request is a known program's, and no doing of the model's."""
        self._provider, self._model, self._fixed_opening = provider, model, fixed_opening
        self._served = False
        self._cuts = 0
        self.trouble: Ruling | None = None
        """A fault of the provider's that no good reply has followed."""
        self.doubt = False
        """The agent has met a fault that does not end the trial: a cut stream, or another provider's."""
        self.overflow: str | None = None

    def succeeded(self, call: ModelCall) -> None:
        self._served, self.overflow = True, None
        if self.counts(call):
            self._cuts, self.trouble = 0, None

    def failed(self, call: ModelCall, failure: ProviderFailure, *, for_good: bool) -> Ruling | None:
        """The end of the trial, if this is one. `for_good` says that the gateway has done its retries."""
        self.overflow = failure.message if failure.kind == "context_overflow" else None
        if self._opening_is_refused(call, failure):
            for_good = False  # the program may ask again in another form
        elif not (failure.providers_fault or self._model_is_refused(call, failure)):
            return None
        if not (failure.passing or _on_usual_path(call)):
            return None
        if not self.counts(call):
            self.doubt = True
            return None
        self.trouble = Ruling(
            "provider_error", failure.kind, f"{call.upstream.provider.name}: {failure.message}"
        )
        return self.trouble if for_good else None

    def was_cut(self, call: ModelCall, failure: ProviderFailure) -> Ruling | None:
        self.doubt |= failure.providers_fault
        self._cuts += failure.providers_fault and self.counts(call)
        return self.failed(call, failure, for_good=failure.account or self._cuts >= CUTS_TO_GIVE_UP)

    def counts(self, call: ModelCall) -> bool:
        return self._model is None or call.upstream.provider.name == self._provider

    def _opening_is_refused(self, call: ModelCall, failure: ProviderFailure) -> bool:
        """The model does not take this harness's tools or settings, so it was never tried."""
        invalid = failure.kind in ("http_400", "http_422", "needs_responses") and not failure.account
        return invalid and self._fixed_opening and not self._served and call.model == self._model

    def _model_is_refused(self, call: ModelCall, failure: ProviderFailure) -> bool:
        """The user's own choice of model or address is wrong. It shows before the agent has done anything."""
        if self._served or failure.status is None or call.model != (self._model or call.model):
            return False
        redirected = 300 <= failure.status < 400
        if self._model is None:
            return redirected or failure.status == 403
        return redirected or failure.status == 403 or (failure.status == 404 and not _refers_back(call))


def _on_usual_path(call: ModelCall) -> bool:
    return bool(re.fullmatch(_USUAL_PATHS[call.upstream.provider.wire], call.path))


def _refers_back(call: ModelCall) -> bool:
    """Whether the request names something kept at the provider, which may be what was not found."""
    return bool(_REFERENCE.search(json.dumps(call.fields)))
