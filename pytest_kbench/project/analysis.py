"""Slow, costly, looping and failing trials. The keys and thresholds are kensa's."""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any

from pytest_kbench.project.stored_trials import StoredTrial
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.outcome import TraceEvent
from pytest_kbench.reports.figures import dollars, milliseconds
from pytest_kbench.runs.statistics import percentile

OUTLIER_FACTOR = 3
MOST_TURNS = 20
_LONGEST_DETAIL = 300
_ORDER = ("error", "failed", "repeated_tool_call", "high_turn_count", "cost_outlier", "latency_outlier")

_Flag = tuple[str, str, str]
"""The trial, the flag and its detail."""


def analyze_trials(trials: Iterable[StoredTrial]) -> dict[str, Any]:
    """Keeps only figures of each trial. An unknown cost or time is left out, never counted as 0."""
    count, tools = 0, _Tools()
    costs: dict[str, float] = {}
    times: dict[str, float] = {}
    flags: list[_Flag] = []
    for trial in trials:
        count += 1
        tools.add(trial.outcome.trace)
        flags += ((trial.name, *flag) for flag in _own_flags(trial))
        for figures, figure in ((costs, trial.cost_usd), (times, trial.duration_s)):
            if figure is not None:
                figures[trial.name] = figure
    if not count:
        raise UsageError("there is no finished trial to analyze. `kbench runs` lists the runs.")
    flags += _outliers("cost_outlier", costs, dollars)
    flags += _outliers("latency_outlier", times, lambda seconds: milliseconds(seconds * 1000))
    return {
        "trace_count": count,
        "success_rate": 1 - sum(flag == "error" for _, flag, _ in flags) / count,
        "cost_distribution": _distribution(costs),
        "latency_distribution": _distribution(times),
        "tool_usage": tools.usage(),
        "flagged_traces": [
            {"trace_id": name, "flag": flag, "detail": detail[:_LONGEST_DETAIL]}
            for name, flag, detail in sorted(flags, key=lambda one: _ORDER.index(one[1]))
        ],
    }


def _own_flags(trial: StoredTrial) -> Iterator[tuple[str, str]]:
    result = trial.result
    if result and result.status not in ("ok", "unresolved", "unsupported_capability"):
        yield "error", result.status + (f": {result.error.message}" if result.error else "")
    elif event := next(filter(_is_error, trial.outcome.trace), None):
        yield "error", f"{event.tool_name or event.type}: {event.message or 'failed'}"
    if result and result.status == "unresolved":
        yield "failed", result.reason or result.failure_kind or "unresolved"
    calls = Counter(
        (call.name, json.dumps(call.arguments, sort_keys=True)) for call in trial.outcome.tool_calls
    )
    for (tool, arguments), times in calls.most_common(1):
        if times > 1:
            yield "repeated_tool_call", f"{times} times {tool}({arguments})"
    if (turns := len(trial.model_calls)) > MOST_TURNS:
        yield "high_turn_count", f"{turns} model calls"


def _is_error(event: TraceEvent) -> bool:
    return event.type == "error" or bool((event.extra or {}).get("isError"))


def _outliers(flag: str, figures: Mapping[str, float], shown: Callable[[float], str]) -> Iterator[_Flag]:
    median = statistics.median(figures.values()) if figures else 0
    for name, figure in sorted(figures.items(), key=lambda pair: -pair[1]):
        if figure > OUTLIER_FACTOR * median > 0:
            yield name, flag, f"{shown(figure)}, {figure / median:.1f} times the median of {shown(median)}"


def _distribution(figures: Mapping[str, float]) -> dict[str, float | None]:
    ordered = sorted(figures.values())
    shares = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}
    points = {name: percentile(ordered, share) if ordered else None for name, share in shares.items()}
    return points | {"known": len(ordered)}


class _Tools:
    def __init__(self) -> None:
        self._calls: Counter[str] = Counter()
        self._answers: defaultdict[str, list[tuple[float, bool]]] = defaultdict(list)
        """The milliseconds until each result, and whether it was an error."""

    def add(self, trace: Iterable[TraceEvent]) -> None:
        waiting: dict[str | None, TraceEvent] = {}
        for event in trace:
            if event.type == "tool_call":
                self._calls[event.tool_name or ""] += 1
                waiting[event.call_id] = event
            elif event.type == "tool_result" and (call := waiting.pop(event.call_id, None)):
                try:
                    wait = datetime.fromisoformat(event.ts) - datetime.fromisoformat(call.ts)
                except (ValueError, TypeError):  # an adapter may put any text there
                    continue
                self._answers[call.tool_name or ""].append(
                    (max(wait.total_seconds(), 0) * 1000, _is_error(event))
                )

    def usage(self) -> list[dict[str, Any]]:
        return [
            {
                "tool": tool,
                "call_count": count,
                "metrics_available": bool(answers := self._answers[tool]),
                "avg_latency_ms": statistics.fmean(wait for wait, _ in answers) if answers else None,
                "error_rate": statistics.fmean(failed for _, failed in answers) if answers else None,
            }
            for tool, count in self._calls.most_common()
        ]
