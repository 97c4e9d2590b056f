"""Slow, costly, looping and failing trials. The keys and thresholds are kensa's."""

import json
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from pytest_kbench.checks.yaml_file import read_text
from pytest_kbench.gateway.otlp.merge import traced_by
from pytest_kbench.gateway.otlp.spans import read_span_file
from pytest_kbench.providers.prices import Prices
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.outcome import Outcome, TraceEvent
from pytest_kbench.records.result import Result
from pytest_kbench.reports.blocks import Block, Heading, Lines, Table
from pytest_kbench.reports.figures import UNKNOWN, counted, dollars, milliseconds, percent
from pytest_kbench.runs.listing import Reference, find_runs, list_runs
from pytest_kbench.runs.scorecard import agent_ms
from pytest_kbench.runs.statistics import percentile
from pytest_kbench.runs.store import DEFAULT_RUNS, RunDirectory

KENSA_TRACES = Path(".kensa/traces")
_LARGEST_SPAN_FILE = 64 * 2**20


@dataclass(frozen=True, slots=True)
class StoredTrial:
    name: str
    """Distinct among the trials that were read together."""
    scenario: str | None
    outcome: Outcome
    duration_s: float | None
    result: Result | None = None
    """A span file has none."""

    @property
    def model_calls(self) -> list[TraceEvent]:
        return [event for event in self.outcome.trace if event.type == "model_call"]

    @property
    def cost_usd(self) -> float | None:
        return self.outcome.usage.cost_usd if self.outcome.usage else None


def default_trace_dir() -> Path | None:
    """kensa's traces, in a project that has no run of ours yet."""
    return KENSA_TRACES if KENSA_TRACES.is_dir() and not any(DEFAULT_RUNS.glob("*")) else None


def stored_trials(runs: Sequence[Reference] = (), folder: Path | None = None) -> Iterator[StoredTrial]:
    """Of the named runs and of all in `folder`; with neither, of the latest session. One at a time."""
    folder = folder or (None if runs else default_trace_dir())
    found = [run for reference in runs for run in find_runs(reference)]
    files: list[Path] = []
    if folder:
        held = [run for run, _ in list_runs(folder)[0]]
        files = [] if held else sorted(folder.glob("*.jsonl"))
        if not held and not files:
            raise UsageError(f"{folder} holds no run and no span file (.jsonl). Name a folder that does.")
        found += _without_regraded(held)
    elif not runs:
        found = find_runs()
    found = list({run.path.resolve(): run for run in found}.values())
    for run in found:
        prefix = f"{run.info.run_id}/" if len(found) > 1 else ""
        yield from (_of_result(run, result, prefix) for result in run.results())
    yield from map(span_file_trial, files)


def _without_regraded(runs: Sequence[RunDirectory]) -> list[RunDirectory]:
    """A run that was graded again holds its source's trials a second time."""
    names = {run.path.name for run in runs}
    return [run for run in runs if Path(run.info.derived_from or "").name not in names]


def _of_result(run: RunDirectory, result: Result, prefix: str) -> StoredTrial:
    facts = result.benchmark_result if isinstance(result.benchmark_result, dict) else {}
    outcome = Outcome(final_text=result.final_text, trace=tuple(run.trace(result)), usage=result.usage)
    # The command's own time leaves out the gateway's start, which only a process's first trial pays.
    time_ms = facts.get("commandMs", agent_ms(result)) if result.scored else None
    name = prefix + result.instance_id + (f"#{result.attempt}" if result.attempt > 1 else "")
    return StoredTrial(
        name, facts.get("scenario"), outcome, None if time_ms is None else time_ms / 1000, result
    )


def span_file_trial(file: Path) -> StoredTrial:
    """A file is one trial, however many trace ids it holds. kensa names it `SCENARIO_TIME.jsonl`."""
    try:
        spans = read_span_file(read_text(file, _LARGEST_SPAN_FILE))
    except ValueError as error:
        raise UsageError(f"{file} is no span file: {error}") from error
    duration_s = max(span.end for span in spans) - min(span.start for span in spans) if spans else None
    outcome = traced_by(Outcome(), spans, Prices({}))
    return StoredTrial(file.stem, re.sub(r"_\d+$", "", file.stem), outcome, duration_s)


OUTLIER_FACTOR = 3
MOST_TURNS = 20
_MOST_ROWS = 40
_LONGEST_DETAIL = 300
_ORDER = ("error", "failed", "repeated_tool_call", "high_turn_count", "cost_outlier", "latency_outlier")

_Observation = tuple[str, str, str]
"""The trial, the flag and its detail."""


def analyze_trials(trials: Iterable[StoredTrial]) -> dict[str, Any]:
    """Keeps only figures of each trial. An unknown cost or time is left out, never counted as 0."""
    count, tools = 0, _ToolTally()
    costs: dict[str, float] = {}
    times: dict[str, float] = {}
    flags: list[_Observation] = []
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


def _outliers(
    flag: str, figures: Mapping[str, float], shown: Callable[[float], str]
) -> Iterator[_Observation]:
    median = statistics.median(figures.values()) if figures else 0
    for name, figure in sorted(figures.items(), key=lambda pair: -pair[1]):
        if figure > OUTLIER_FACTOR * median > 0:
            yield name, flag, f"{shown(figure)}, {figure / median:.1f} times the median of {shown(median)}"


def _distribution(figures: Mapping[str, float]) -> dict[str, float | None]:
    ordered = sorted(figures.values())
    shares = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}
    points = {name: percentile(ordered, share) if ordered else None for name, share in shares.items()}
    return points | {"known": len(ordered)}


class _ToolTally:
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


def analysis_blocks(analysis: Mapping[str, Any]) -> Iterator[Block]:

    trials, flags = analysis["trace_count"], analysis["flagged_traces"]
    yield Lines([f"{counted(trials, 'trial')}, {percent(analysis['success_rate'])} without an error", ""])
    points = ("p50", "p90", "p99", "max")
    spreads = (
        ("cost", analysis["cost_distribution"], dollars),
        ("time", analysis["latency_distribution"], lambda seconds: milliseconds(seconds * 1000)),
    )
    rows = [
        (
            name,
            *(shown(spread[point]) if spread["known"] else UNKNOWN for point in points),
            str(spread["known"]),
        )
        for name, spread, shown in spreads
    ]
    yield Table(("", *points, "known for"), rows, "<>>>>>")
    if tools := analysis["tool_usage"]:
        rows = [
            (
                tool["tool"],
                str(tool["call_count"]),
                milliseconds(tool["avg_latency_ms"]) if tool["metrics_available"] else UNKNOWN,
                percent(tool["error_rate"]) if tool["metrics_available"] else UNKNOWN,
            )
            for tool in tools
        ]
        yield Heading("Tools")
        yield Table(("tool", "calls", "mean time", "errors"), rows, "<>>>")
    yield Heading("Flagged")
    rows = [(flag["trace_id"], flag["flag"], flag["detail"][:160]) for flag in flags[:_MOST_ROWS]]
    yield Table(("trial", "flag", "detail"), rows, "<<<") if rows else Lines(["Nothing."])
    if len(flags) > _MOST_ROWS:
        yield Lines([f"and {len(flags) - _MOST_ROWS} more, which --format=json lists"])
