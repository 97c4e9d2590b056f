"""What a report says, as JSON. Each format shows this."""

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Any

from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.result import LARGEST_METRIC, Result
from pytest_kbench.reports import overview
from pytest_kbench.reports.figures import counted, percent
from pytest_kbench.reports.verdict import decide
from pytest_kbench.runs.audit import FAULTS, Audit
from pytest_kbench.runs.compare import compare, compare_with_first, some_of
from pytest_kbench.runs.gate import EXIT_CODES, Gate
from pytest_kbench.runs.listing import with_benchmark_result
from pytest_kbench.runs.scorecard import Scorecard, agent_ms, own_score
from pytest_kbench.runs.store import RunDirectory
from pytest_kbench.runs.summary import Tally

REPORT_VERSION = 1
NOT_ENDED = "the run has not ended: it was interrupted, or is still going"
NO_RESULTS = "the run has no results"

_LONGEST_REASON = 300

ResultVisitor = Callable[[RunDirectory, Result], object]


def build_report(
    runs: Sequence[RunDirectory],
    *,
    audit: Audit | None = None,
    visit: ResultVisitor | None = None,
    gate: Gate | None = None,
) -> dict[str, Any]:
    """Reads each result once, and shows it to `visit` in the order of the report's trials."""
    read = [read_run(run, audit=audit, visit=visit) for run in runs]
    report = report_of(read)
    cards, names = [card for card, _ in read], [entry["name"] for entry in report["runs"]]
    return report | {"gate": _verdict(gate, runs, cards, names) if gate else None}


def report_of(read: Sequence[tuple[Scorecard, dict[str, Any]]]) -> dict[str, Any]:
    names = overview.run_names([card.info for card, _ in read])
    return {
        "reportVersion": REPORT_VERSION,
        "runs": [{"name": name, **entry} for name, (_, entry) in zip(names, read, strict=True)],
        "comparisons": compare_with_first([card for card, _ in read], names),
    }


def _verdict(
    gate: Gate, runs: Sequence[RunDirectory], cards: Sequence[Scorecard], names: Sequence[str]
) -> dict[str, Any]:
    decision, comparisons = decide(gate, runs), []
    for card, name in zip(cards, names, strict=True):
        if baseline := gate.baseline_of(card):
            with contextlib.suppress(UsageError):  # nothing was scored, as the verdict says
                comparisons.append(compare(baseline, card, ("the baseline", name)))
    return {
        "answer": next(answer for answer, code in EXIT_CODES.items() if code == decision.exit_code),
        "findings": [line.strip() for line in decision.lines[1:]],
        "comparisons": comparisons,
    }


def read_run(
    run: RunDirectory, *, audit: Audit | None = None, visit: ResultVisitor | None = None
) -> tuple[Scorecard, dict[str, Any]]:
    tally, trials = Tally(run.info), []
    for result in run.results():
        tally.add(result)
        trials.append(trial_entry(result))
        if visit:
            visit(run, result)
    return tally.card, {**run_entry(run, tally, audit), "trials": trials}


def json_text(value: object) -> str:
    """ASCII, without the `##[` that GitHub Actions obeys anywhere in a log."""
    return json.dumps(value, indent=2).replace("##[", "#\\u0023[") + "\n"


def run_entry(run: RunDirectory, tally: Tally, audit: Audit | None = None) -> dict[str, Any]:
    summary = with_benchmark_result(tally.summary(), run)
    tally.card.own_score = own_score(summary.get("benchmarkResult"))
    notes = overview.run_notes(run.info, summary)
    if not run.info.ended_at and run.info.planned is not None:
        notes.append(NOT_ENDED)
    if not summary["total"]:
        notes.append(NO_RESULTS)
    if run.damaged:
        notes.append(f"cannot read {counted(len(run.damaged), 'file')}: {some_of(run.damaged)}")
    floor = None
    if audit and not audit.covers(run.info):
        notes.append("the audit is of another dataset, so it gives no floor")
    elif audit:
        floor = _floor(audit, tally.card, notes)
    return {
        "path": str(run.path),
        "run": run.info.model_dump(exclude_none=True, exclude={"planned"}),
        "summary": summary,
        "notes": notes,
        "floor": floor,
        "missing": [{"instanceId": name, "attempt": attempt} for name, attempt in tally.card.missing()],
        "damaged": dict(run.damaged),
    }


def _floor(audit: Audit, card: Scorecard, notes: list[str]) -> dict[str, Any] | None:
    floor = audit.floor(card.instances)
    if floor:
        notes.append(f"floor: doing nothing passes {percent(floor.rate)} ({floor.passed} of {floor.of})")
    else:
        notes.append("the audit graded none of these instances, so it gives no floor")
    for finding in FAULTS:
        if found := [name for name in audit.having(finding) if name in card.instances]:
            notes.append(f"the audit found {counted(len(found), f'{finding} instance')}: {some_of(found)}")
    return {"passed": floor.passed, "of": floor.of, "rate": floor.rate} if floor else None


def trial_entry(result: Result) -> dict[str, Any]:
    reason = result.reason or (result.error and result.error.message)
    trial = {
        "instanceId": result.instance_id,
        "attempt": result.attempt,
        "status": result.status,
        "failureKind": result.failure_kind,
        "reason": reason and reason[:_LONGEST_REASON],
        "agentMs": agent_ms(result),
        "costUsd": result.usage and result.usage.cost_usd,
        "metrics": {k: v for k, v in (result.metrics or {}).items() if abs(v) <= LARGEST_METRIC} or None,
        "labels": result.labels,
        "tags": result.tags,
        "flags": [flag.kind for flag in result.integrity] or None,
    }
    return {key: value for key, value in trial.items() if value is not None}
