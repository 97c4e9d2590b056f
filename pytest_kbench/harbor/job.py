"""A job folder written by Harbor's own runner, read into our records."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pytest_kbench.records.base import timestamp
from pytest_kbench.records.errors import UsageError, field_problems
from pytest_kbench.records.outcome import ErrorInfo, TraceEvent, Usage
from pytest_kbench.records.result import Result
from pytest_kbench.records.status import Status

_AGENT_FAULTS = ("NonZeroAgentExitCode", "ContextWindow", "ContextLength", "Output", "AgentSafetyRefusal")
_PROVIDER_FAULTS = ("Api", "UnknownApi", "AgentAuthentication", "ModelNotFound", "NetworkConnection")


@dataclass(frozen=True)
class HarborTrial:
    folder: Path
    agent: str
    """Harbor's name for it. The result has kbench's harness in its place, where that was the agent."""
    result: Result
    """Always attempt 1: Harbor does not number them."""


@dataclass(frozen=True)
class HarborJob:
    path: Path
    dataset: str
    trials: list[HarborTrial]
    unfinished: int


def is_job(folder: Path) -> bool:
    return (folder / "job.log").is_file() and (folder / "config.json").is_file()


def read_job(path: Path) -> HarborJob:
    trials, sources = [], set()
    for file in sorted(path.glob("*/result.json")):
        stored = _json(file)
        try:
            trials.append(
                HarborTrial(file.parent, stored["agent_info"]["name"], _result(stored, file.parent))
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            problem = field_problems(error) if isinstance(error, ValidationError) else repr(error)
            raise UsageError(f"{file} is not the result of a Harbor trial: {problem}.") from error
        sources.add(stored.get("source") or "harbor")
    if not trials:
        raise UsageError(f"the Harbor job {path} has no finished trial.")
    planned = _json(path / "result.json").get("n_total_trials") if (path / "result.json").is_file() else None
    trials.sort(key=lambda trial: trial.result.started_at)
    return HarborJob(path, ", ".join(sorted(sources)), trials, max((planned or 0) - len(trials), 0))


def read_atif(file: Path) -> Iterator[TraceEvent]:
    """The steps of an agent's `trajectory.json`, as far as they can be read."""
    try:
        for step in json.loads(file.read_bytes())["steps"]:
            common = {"step_id": step["step_id"], "ts": step.get("timestamp") or timestamp()}
            text = step["message"] if isinstance(step["message"], str) else json.dumps(step["message"])
            role = "assistant" if step["source"] == "agent" else step["source"]
            yield TraceEvent(type="message", role=role, message=text, **common)
            for call in step.get("tool_calls") or ():
                name, id, extra = (
                    call["function_name"],
                    call["tool_call_id"],
                    {"parameters": call["arguments"]},
                )
                yield TraceEvent(type="tool_call", tool_name=name, call_id=id, extra=extra, **common)
            for each in (step.get("observation") or {}).get("results", ()):
                id, content = each.get("source_call_id"), str(each.get("content") or "")
                yield TraceEvent(type="tool_result", source="runtime", call_id=id, message=content, **common)
    except (OSError, KeyError, TypeError, ValueError):
        return


def _result(trial: dict[str, Any], folder: Path) -> Result:
    own = _kbench_result(folder)
    started = datetime.fromisoformat(trial["started_at"]).astimezone(UTC)
    ended = datetime.fromisoformat(trial.get("finished_at") or trial["started_at"]).astimezone(UTC)
    rewards = (trial.get("verifier_result") or {}).get("rewards") or {}
    failure = trial.get("exception_info") or {}
    status = _status(
        rewards, failure.get("exception_type") or "", trial.get("reward_valid", True), own.get("status")
    )
    model = trial["agent_info"].get("model_info") or {}
    counts = trial.get("agent_result") or {}
    names = {
        "inputTokens": "n_input_tokens",
        "outputTokens": "n_output_tokens",
        "cacheTokens": "n_cache_tokens",
    }
    usage = {ours: counts[its] for ours, its in (names | {"costUsd": "cost_usd"}).items() if counts.get(its)}
    usage = own.get("usage") or usage
    error = own.get("error")
    if failure:
        error = ErrorInfo(type=failure["exception_type"], message=failure.get("exception_message") or "")
    is_swe = "swe" in (trial.get("source") or "").lower()
    return Result(
        benchmark=own.get("benchmark") or ("swe" if is_swe else "tb2"),
        harness=own.get("harness") or trial["agent_info"]["name"],
        model="/".join(filter(None, (model.get("provider"), model.get("name")))) or None,
        instance_id=trial["task_name"].rpartition("/")[2],
        ok=status == "ok",
        status=status,
        graded=True,
        agent_status=own.get("status"),
        failure_kind=None if status == "ok" else failure.get("exception_type"),
        started_at=timestamp(started),
        ended_at=timestamp(ended),
        elapsed_ms=round((ended - started).total_seconds() * 1000),
        final_text=own.get("finalText"),
        patch=own.get("patch"),
        usage=Usage.model_validate({**usage, "source": "harness"}) if usage else None,
        metrics=rewards if trial.get("reward_valid", True) and rewards else None,
        benchmark_result={"rewards": rewards, "trialName": folder.name},
        error=error,
    )


def _status(rewards: dict[str, float], exception: str, valid: bool, own: str | None) -> Status:
    if rewards and valid and all(reward >= 1 - 1e-9 for reward in rewards.values()):
        return "ok"
    if own == "provider_error" or exception.startswith(_PROVIDER_FAULTS):
        return "provider_error"
    if exception == "VerifierTimeoutError":
        return "unresolved"
    # Harbor may skip the verifier after the agent's own fault, and that is no excuse.
    is_graded = (rewards and valid) or exception.startswith(("AgentTimeout", *_AGENT_FAULTS))
    if not is_graded or own in ("infra_error", "invalid_adapter"):
        return "benchmark_error" if exception.startswith(("Reward", "Verifier")) else "infra_error"
    if exception == "AgentTimeoutError" or own == "timeout":
        return "timeout"
    return "agent_error" if exception or own == "agent_error" else "unresolved"


def _kbench_result(folder: Path) -> dict[str, Any]:
    """What `kbench run` wrote, where it was the agent inside the trial."""
    for instances in (folder / "agent/instances", folder / "instances"):
        files = list(instances.glob("*/result.json"))
        named = [file for file in files if file.parent.name == folder.name] or files
        if len(named) == 1:
            return _json(named[0])
    return {}


def _json(file: Path) -> dict[str, Any]:
    try:
        value = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"{file} is damaged: {error}.") from error
    if not isinstance(value, dict):
        raise UsageError(f"{file} is damaged: it must hold a JSON object.")
    return value
