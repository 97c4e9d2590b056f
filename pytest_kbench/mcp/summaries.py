"""A run in a few lines. A client that wants more follows the URIs."""

from collections import Counter
from datetime import datetime
from urllib.parse import quote

from pytest_kbench.mcp.refusals import Answer, runs_of
from pytest_kbench.records.result import Result
from pytest_kbench.records.status import ERRORS
from pytest_kbench.runs.summary import summarize

MOST_LISTED = 20
_LONGEST_REASON = 300


def run_uri(run_id: str, *below: object) -> str:
    return "kbench://runs/" + "/".join(quote(str(part), safe="") for part in (run_id, *below))


def summary_of(run_id: str) -> Answer:
    """`passed`, `failed`, `uncertain`, `errored`, `unsupported` and `missing` add up to `total`."""
    _, runs = runs_of(run_id)
    kinds: Counter[str] = Counter()
    seen: Counter[str] = Counter()
    failures, summaries, completed = [], [], 0
    for run in runs:
        results = list(run.results())
        summaries.append(summarize(run.info, results))
        for result in results:
            kinds[_kind(result)] += 1
            completed += result.agent_status == "ok"
            if not result.ok:
                failures.append(
                    _failure(result, run_uri(run_id, "trace", result.instance_id, seen[result.instance_id]))
                )
            seen[result.instance_id] += 1
    costs = [summary["costUsd"] for summary in summaries]
    began, ended = runs[0].info.started_at, runs[-1].info.ended_at
    return {
        "run_id": run_id,
        "total": sum(summary["planned"] for summary in summaries),
        "completed": completed,
        **{kind: kinds[kind] for kind in ("passed", "failed", "uncertain", "errored", "unsupported")},
        "missing": sum(summary["missing"] for summary in summaries),
        "failed_scenarios": list(dict.fromkeys(failure["id"] for failure in failures))[:MOST_LISTED],
        "failures": failures[:MOST_LISTED],
        "duration_seconds": ended
        and (datetime.fromisoformat(ended) - datetime.fromisoformat(began)).total_seconds(),
        "cost_usd": None if None in costs else sum(costs),
        "notes": list(dict.fromkeys(note for run in runs for note in run.info.caveats())),
        "manifest_uri": run_uri(run_id),
        "results_uri": run_uri(run_id, "results"),
    }


def _kind(result: Result) -> str:
    if result.status in ERRORS:
        return "errored"
    if not result.scored:
        return "unsupported"
    if result.judge and result.judge.verdict == "uncertain":
        return "uncertain"
    return "passed" if result.ok else "failed"


def _failure(result: Result, trace_uri: str) -> Answer:
    why = result.reason or (result.error.message if result.error else "")
    return {
        "id": result.instance_id,
        "status": result.status,
        "why": why[:_LONGEST_REASON],
        "trace_uri": trace_uri,
    }
