"""The eight resources, whose docstrings a client's model reads, and a run in a few lines."""

import functools
import json
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mcp import MCPError
from mcp.types import INTERNAL_ERROR, INVALID_PARAMS

from pytest_kbench.benchmarks.scenarios.scenario import Scenario, read_scenario
from pytest_kbench.checks.rubric import named_file, read_rubric
from pytest_kbench.mcp.refusals import (
    Answer,
    Refusal,
    envelope,
    inside,
    is_inside,
    judge_files,
    refusing_as,
    runs_of,
)
from pytest_kbench.project.evaluation import default_folder, scenario_files
from pytest_kbench.records.errors import UsageError, choices
from pytest_kbench.records.result import Result
from pytest_kbench.records.status import ERRORS
from pytest_kbench.reports.functions import stored_runs
from pytest_kbench.runs.store import DEFAULT_RUNS
from pytest_kbench.runs.summary import summarize
from pytest_kbench.system.secrets import is_secret_name

MOST_RUNS = 50
_LONGEST_TEXT = 2000


def runs() -> object:
    """The newest 50 runs, each with its score."""
    listed = stored_runs(inside(DEFAULT_RUNS))["runs"]
    own = (
        run for run in listed if all(is_inside(Path(run["path"], f)) for f in ("run.json", "summary.json"))
    )
    return [run | {"uri": run_uri(run["id"])} for run in own][:MOST_RUNS]


def run(id: str) -> object:
    """A run's counts, and what was planned."""
    return summary_of(id) | {"runs": [one.info.to_json() for one in runs_of(id)[1]]}


def results(id: str) -> object:
    """Every trial of a run: status, reason, checks, the judge's verdict, usage and the start of the output."""
    found, seen = [], dict[str, int]()
    for result in (result for one in runs_of(id)[1] for result in one.results()):
        seen[result.instance_id] = index = seen.get(result.instance_id, -1) + 1
        stored = {
            key: value
            for key, value in result.to_json().items()
            if key not in ("trace", "artifacts", "patch")
        }
        if result.final_text:
            stored["finalText"] = result.final_text[:_LONGEST_TEXT]
        found.append(stored | {"trace_uri": run_uri(id, "trace", result.instance_id, index)})
    return found


def trace(id: str, scenario: str, index: int) -> object:
    """One trial's whole result, with its model and tool calls. `index` counts a scenario's trials from 0."""
    every = [(one, result) for one in runs_of(id)[1] for result in one.results()]
    own = [pair for pair in every if pair[1].instance_id == scenario]
    rows = [pair for pair in every if (pair[1].labels or {}).get("scenario") == scenario]
    trials = own or sorted(rows, key=lambda pair: (len(pair[1].instance_id), pair[1].instance_id))
    if not trials:
        known = dict.fromkeys(result.instance_id for _, result in every)
        raise Refusal("scenario_not_found", f"{id} has no trial of {scenario!r}. {choices(scenario, known)}")
    if not 0 <= index < len(trials):
        raise Refusal("scenario_not_found", f"the index of {scenario!r} is from 0 to {len(trials) - 1}.")
    one, result = trials[index]
    return {"result": result.to_json(), "events": [event.to_json() for event in one.trace(result)]}


def scenarios() -> object:
    """The project's scenarios. A file that cannot be read has an `error`."""
    return [
        {"file": str(file), "error": found}
        if isinstance(found, str)
        else {"file": str(file), "id": found.id, "name": found.name or found.id, "tags": found.tags}
        | {
            "dataset": found.dataset,
            "checks": [check.type for check in found.checks],
            "judged": found.is_judged,
        }
        for file, found in _read_scenarios().items()
    ]


def scenario(id: str) -> object:
    """One scenario's keys."""
    by_id = {found.id: found for found in _read_scenarios().values() if isinstance(found, Scenario)}
    if id not in by_id:
        raise Refusal("scenario_not_found", f"no readable scenario has the id {id!r}. {choices(id, by_id)}")
    found = by_id[id]
    env = {
        name: "[redacted]" if is_secret_name(name) else value for name, value in found.env_overrides.items()
    }
    return found.document.value | {"file": str(found.document.path)} | ({"env_overrides": env} if env else {})


def judges() -> object:
    """The names of the project's judge files."""
    return [file.stem for file in judge_files(default_folder())]


def judge(name: str) -> object:
    """One judge file: its criterion, definitions and examples."""
    judge_files(default_folder())
    with refusing_as("scenario_invalid"):
        rubric = read_rubric(named_file(default_folder().parent / "judges", name))
    keys = ("criterion", "pass_definition", "fail_definition", "examples")
    return {"name": name} | {key: getattr(rubric, key) for key in keys}


def _read_scenarios() -> dict[Path, Scenario | str]:
    found: dict[Path, Scenario | str] = {}
    for file in scenario_files(inside(default_folder())):
        try:
            found[file] = read_scenario(inside(file))
        except (UsageError, Refusal) as error:
            found[file] = str(error)
    return found


def as_json(read: Callable[..., object]) -> Callable[..., str]:
    """A failure is a protocol error, with the tools' envelope as its data."""

    @functools.wraps(read)
    def text(**parts: Any) -> str:
        try:
            return json.dumps(read(**parts))
        except Exception as error:
            said = envelope(error)
            number = INTERNAL_ERROR if said["code"] == "internal" else INVALID_PARAMS
            raise MCPError(code=number, message=said["error"], data=said) from error

    return text


RESOURCES: dict[str, Callable[..., object]] = {
    "runs": runs,
    "runs/{id}": run,
    "runs/{id}/results": results,
    "runs/{id}/trace/{scenario}/{index}": trace,
    "scenarios": scenarios,
    "scenarios/{id}": scenario,
    "judges": judges,
    "judges/{name}": judge,
}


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
        "metrics": summaries[0]["metrics"] if len(summaries) == 1 else None,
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
