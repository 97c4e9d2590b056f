"""The `trajectory.json` that a `runner.sh` agent may leave in its output folder (Benchspan's schema 1.0)."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pytest_kbench.records.errors import field_problems
from pytest_kbench.records.outcome import TraceEvent, Usage

LARGEST = 32 * 2**20

_Tokens = Annotated[int, Field(ge=0, le=10**12)] | None
_Milliseconds = Annotated[float, Field(ge=0, allow_inf_nan=False)] | None


class Step(BaseModel):
    model_config = ConfigDict(defer_build=True)

    step: int | None = None
    type: str | None = None
    tool: str | None = None
    input: Any = None
    output_tokens: _Tokens = None
    latency_ms: _Milliseconds = None
    cache_hit: bool | None = None


class Trajectory(BaseModel):
    model_config = ConfigDict(defer_build=True)

    model: str | None = None
    total_tokens: _Tokens = None
    prompt_tokens: _Tokens = None
    completion_tokens: _Tokens = None
    cache_read_tokens: _Tokens = None
    cache_write_tokens: _Tokens = None
    steps: list[Step] | None = None

    def usage(self) -> Usage | None:
        read, written = self.prompt_tokens, self.completion_tokens
        if self.total_tokens is not None:
            if read is None and written is not None:
                read = max(self.total_tokens - written, 0)
            elif written is None and read is not None:
                written = max(self.total_tokens - read, 0)
        cached = (self.cache_read_tokens or 0) + (self.cache_write_tokens or 0)
        if read is not None and cached > read:  # copied from Anthropic, whose input leaves the cache out
            read += cached
        if read is None and written is None and not cached:
            return None
        return Usage(
            input_tokens=read,
            output_tokens=written,
            cache_tokens=self.cache_read_tokens,
            cache_write_tokens=self.cache_write_tokens,
            source="harness",
        )

    def events(self) -> tuple[TraceEvent, ...]:
        events, call_id = [], None
        for position, step in enumerate(self.steps or (), 1):
            kind = (step.type or ("tool_call" if step.tool else "model_call")).lower()
            extra: dict[str, Any] = {"latencyMs": step.latency_ms, "cacheHit": step.cache_hit}
            details: dict[str, Any] = {}
            if step.output_tokens is not None:
                extra["usage"] = {"outputTokens": step.output_tokens}
            if kind == "tool_call":
                call_id = f"step-{position}"
                details = {"tool_name": step.tool, "call_id": call_id}
                extra["parameters"] = step.input
            elif kind == "observation":
                text = step.input if isinstance(step.input, str | None) else json.dumps(step.input)
                kind, details, call_id = "tool_result", {"call_id": call_id, "message": text}, None
            else:
                extra["model"] = self.model
            known = {key: value for key, value in extra.items() if value is not None}
            step_id = position if step.step is None else step.step
            events.append(TraceEvent(type=kind, step_id=step_id, extra=known or None, **details))
        return tuple(events)


def read_trajectory(file: Path) -> Trajectory:
    """A `ValueError` names what is wrong."""
    if file.stat().st_size > LARGEST:
        raise ValueError(f"it is larger than {LARGEST >> 20} MiB")
    try:
        return Trajectory.model_validate_json(file.read_text(encoding="utf-8-sig", errors="replace"))
    except ValidationError as error:
        raise ValueError(field_problems(error)[:500]) from error
