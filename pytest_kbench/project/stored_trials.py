"""Stored trials with their traces, from run directories or from kensa's span files."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_kbench.checks.yaml_file import read_text
from pytest_kbench.gateway.otlp.merge import traced_by
from pytest_kbench.gateway.otlp.spans import read_span_file
from pytest_kbench.providers.prices import Prices
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.outcome import Outcome, TraceEvent
from pytest_kbench.records.result import Result
from pytest_kbench.runs.listing import Reference, find_runs, list_runs
from pytest_kbench.runs.scorecard import agent_ms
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
