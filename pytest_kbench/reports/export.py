"""Trials for other programs: Harbor's ATIF trajectories, and a CSV."""

import contextlib
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from pytest_kbench.checks.judge import shortened
from pytest_kbench.records.outcome import TraceEvent, Usage
from pytest_kbench.records.result import Result
from pytest_kbench.records.run import RunInfo
from pytest_kbench.runs.store import RunDirectory
from pytest_kbench.system.files import case_twins, folder_name, write_atomically

_Json = dict[str, Any]


def write_trajectories(runs: Sequence[RunDirectory], folder: Path) -> int:
    """One file for each finished trial, as `RUN/INSTANCE+ATTEMPT.json`. Returns how many."""
    count, names = 0, Counter[str]()
    for run in runs:
        names[name := folder_name(run.info.run_id)] += 1
        target = folder / (name if names[name] == 1 else f"{name}+{names[name]}")
        target.mkdir(parents=True, exist_ok=True)
        twins = case_twins(run.info.planned or ())
        for result in run.results():
            stem = folder_name(result.instance_id, hashed=result.instance_id in twins)
            text = json.dumps(trajectory(run.info, result, run.trace(result)), indent=2, ensure_ascii=False)
            write_atomically(target / f"{stem}+{result.attempt}.json", f"{text}\n".encode(errors="replace"))
            count += 1
    return count


def trajectory(run: RunInfo, result: Result, trace: Sequence[TraceEvent]) -> _Json:
    talk = _Steps()
    for event in trace:
        talk.add(event)
    answer = result.final_text or ""
    replies = (step["message"].strip() for step in talk.steps if step["source"] == "agent")
    if not talk.steps or (answer.strip() and answer.strip() not in replies):
        talk.begin("agent", answer, result.ended_at)
    verdict = result.model_dump(include=_VERDICT, exclude_none=True, mode="json")
    agent = {"name": run.harness_name or run.harness, "version": run.harness_version or "unknown"}
    return _given(
        schema_version="ATIF-v1.7",
        session_id=f"{run.run_id}/{result.instance_id}/{result.attempt}",
        agent=_given(**agent, model_name=result.model),
        steps=talk.steps,
        notes="; ".join([*run.caveats(), *([] if trace else ["this trial has no trace"])]) or None,
        final_metrics={f"total_{key}": n for key, n in _metrics(result.usage).items()}
        | {"total_steps": len(talk.steps)},
        extra=_given(kbench=verdict, events=talk.asides),
    )


_VERDICT = {
    "benchmark",
    "instance_id",
    "attempt",
    "ok",
    "status",
    "failure_kind",
    "reason",
    "metrics",
    "integrity",
}


class _Steps:
    """ATIF has one step for a reply, with its tool calls and their results."""

    def __init__(self) -> None:
        self.steps: list[_Json] = []
        self.asides: list[_Json] = []
        """The events that are no part of the agent's talk, such as a retried call or a user's own tools."""
        self._open_calls: list[tuple[_Json, _Json]] = []

    def begin(self, source: str, message: str, moment: str, **fields: Any) -> _Json:
        step = {"step_id": len(self.steps) + 1, "source": source, "message": message}
        with contextlib.suppress(ValueError):  # an adapter's own trace may hold anything
            datetime.fromisoformat(moment.replace("Z", "+00:00"))
            step["timestamp"] = moment
        self.steps.append(step | _given(**fields))
        return self.steps[-1]

    def add(self, event: TraceEvent) -> None:
        extra, text = dict(event.extra or {}), event.message or ""
        reply = self.steps[-1] if self.steps and self.steps[-1]["source"] == "agent" else {}
        if event.type == "model_call":
            model, reasoning = (str(extra.pop(key, None) or "") or None for key in ("model", "reasoning"))
            metrics = _metrics(extra.pop("usage", None))
            fields = {"model_name": model, "reasoning_content": reasoning, "metrics": metrics}
            self.begin("agent", text, event.ts, **fields, llm_call_count=1, extra=extra)
        elif event.type == "message":
            source = {"user": "user", "system": "system", "developer": "system"}.get(
                event.role or "", "agent"
            )
            if not (source == "agent" and reply.get("message") == text and "llm_call_count" in reply):
                self.begin(source, text, event.ts, extra=extra)
        elif event.type == "tool_call":
            if not reply or ("observation" in reply and "llm_call_count" not in reply):
                reply = self.begin("agent", "", event.ts)
            arguments = extra.pop("parameters", {})
            calls = reply.setdefault("tool_calls", [])
            call = {
                "tool_call_id": event.call_id or f"call-{reply['step_id']}-{len(calls)}",
                "function_name": event.tool_name or "",
                "arguments": arguments if isinstance(arguments, dict) else {"raw": arguments},
            }
            calls.append(call | _given(extra=extra))
            self._open_calls.append((reply, call))
        elif event.type == "tool_result" and (answered := self._answered_by(event)):
            step, call = answered
            result = _given(source_call_id=call["tool_call_id"], content=event.message, extra=extra)
            step.setdefault("observation", {"results": []})["results"].append(result)
        else:
            self.asides.append({"afterStep": len(self.steps), **event.to_json()})

    def _answered_by(self, result: TraceEvent) -> tuple[_Json, _Json] | None:
        """The latest that fits, since the turns of a chat may use the same ids again."""
        for index in reversed(range(len(self._open_calls))):
            if result.call_id in (None, self._open_calls[index][1]["tool_call_id"]):
                return self._open_calls.pop(index)
        return None


def _metrics(stored: object) -> _Json:
    try:
        usage = Usage.model_validate(stored)
    except ValueError:
        return {}
    return _given(
        prompt_tokens=usage.input_tokens,
        completion_tokens=usage.output_tokens,
        cached_tokens=usage.cache_tokens,
        cost_usd=usage.cost_usd,
    )


def _given(**fields: Any) -> _Json:
    return {name: value for name, value in fields.items() if value not in (None, {}, [])}


_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_LONGEST_CELL = 32_000
"""Excel holds 32,767 characters, and spills the rest into a new row."""


def trials_csv(runs: Sequence[RunDirectory]) -> str:
    """One row for each planned trial. An unknown figure is empty."""
    rows = [row for run in runs for row in _rows(run)]
    columns = list(dict.fromkeys(column for row in sorted(rows, key=len, reverse=True) for column in row))
    text = io.StringIO()
    lines: list[Sequence[object]] = [columns, *([row.get(column) for column in columns] for row in rows)]
    csv.writer(text).writerows([_cell(value) for value in line] for line in lines)
    return text.getvalue()


def _rows(run: RunDirectory) -> Iterator[Mapping[str, object]]:
    info, missing = run.info, dict.fromkeys(run.info.planned_trials())
    common = {
        "run": info.run_id,
        "benchmark": info.benchmark,
        "dataset": info.dataset and info.dataset.name,
        "harness": info.harness_name or info.harness,
        "model": info.model,
    }
    for result in run.results():
        missing.pop(result.key, None)
        usage = result.usage or Usage()
        yield common | {
            "instance": result.instance_id,
            "attempt": result.attempt,
            "status": result.status,
            "passed": int(result.ok) if result.scored else None,
            "failure_kind": result.failure_kind,
            "flags": " ".join(dict.fromkeys(flag.kind for flag in result.integrity)),
            "started_at": result.started_at,
            "elapsed_ms": result.elapsed_ms,
            "agent_ms": result.agent_ms,
            "model_calls": result.model_calls,
            "tool_calls": sum(result.tool_calls.values()) if result.tool_calls else None,
            **{
                key: getattr(usage, key)
                for key in ("input_tokens", "output_tokens", "cache_tokens", "cost_usd")
            },
            "reason": result.reason or (result.error and result.error.message),
            "answer": result.final_text,
            **{f"metric:{name}": value for name, value in (result.metrics or {}).items()},
            **{f"label:{name}": value for name, value in (result.labels or {}).items()},
        }
    for instance, attempt in missing:
        yield common | {"instance": instance, "attempt": attempt, "status": "missing"}


def _cell(value: object) -> object:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    text = shortened(value.replace("\0", ""), _LONGEST_CELL)
    return f"'{text}" if _FORMULA.match(text) else text
