"""The report that an adapter prints at the end of its stdout."""

import json
import re
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError
from pydantic.alias_generators import to_camel

from pytest_kbench.records.errors import field_problems
from pytest_kbench.records.outcome import ErrorInfo, ToolCall, TraceEvent, Usage
from pytest_kbench.records.status import Status

MOST_FILES = 1000
_CALL = re.compile(r"\s*([\w.-]+)\((.*)\)\s*", re.DOTALL)

_Tokens = Annotated[int, Field(ge=0, le=10**12)] | None
_Amount = Annotated[float, Field(ge=0, strict=True, allow_inf_nan=False)]


class _Part(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, frozen=True, defer_build=True)


class File(_Part):
    kind: str
    path: str = Field(min_length=1, pattern=r"^[^\x00]*$")
    content_type: str | None = None
    description: str | None = None


class Event(TraceEvent):
    ts: str
    source: str


class Trace(_Part):
    normalized: list[Event] | None = None
    native: list[File] | None = Field(None, max_length=MOST_FILES)


class Spent(_Part):
    input_tokens: _Tokens = None
    output_tokens: _Tokens = None
    cache_tokens: _Tokens = None
    cost_usd: _Amount | None = None


class Report(_Part):
    ok: StrictBool
    status: Status
    elapsed_ms: _Amount
    failure_kind: str | None = None
    final_text: str | None = None
    action: str | None = None
    patch: str | None = None
    usage: Spent | None = None
    benchmark_result: Any = None
    native_result: Any = None
    error: ErrorInfo | None = None
    artifacts: list[File] | None = Field(None, max_length=MOST_FILES)
    trace: Trace | None = None

    def spent(self) -> Usage | None:
        figures = self.usage.model_dump(exclude_none=True) if self.usage else {}
        cost = _member(self.native_result, "usage", "cost_usd")
        if isinstance(cost, int | float) and 0 <= cost < 10**9:
            figures.setdefault("cost_usd", cost)
        return Usage(**figures, source="harness") if figures else None

    def step(self) -> ToolCall | str | None:
        """A session's tool call or its text for the user. A `ValueError` if the action is malformed."""
        action = _member(self.native_result, "action")
        if isinstance(action, dict):
            return _structured(action)
        shown = _CALL.fullmatch(self.action or "")
        if shown and shown[1] == "respond":
            return shown[2] if self.final_text is None else self.final_text
        if shown and (arguments := _object(shown[2] or "{}")) is not None:
            return ToolCall(shown[1], arguments)
        return self.action if self.final_text is None else self.final_text


def last_object(stdout: str) -> dict[str, Any]:
    """The JSON object that ends `stdout`, on one line or pretty-printed. A `ValueError` says what is there."""
    text = stdout.removeprefix("\ufeff").strip()
    if not text:
        raise ValueError("it printed nothing; its last line must be one JSON object")
    last_line = text[text.rfind("\n") + 1 :]
    for candidate in (last_line, text[text.rfind("\n{") + 1 :]):
        if (found := _object(candidate)) is not None:
            return found
    raise ValueError(f"its last line is not a JSON object: {last_line[:200]!r}")


def parse_report(output: dict[str, Any]) -> Report:
    """A `ValueError` names the fields that are wrong."""
    try:
        return Report.model_validate(output)
    except ValidationError as error:
        raise ValueError(f"its report is wrong: {field_problems(error)[:1000]}") from error


def _structured(action: dict[str, Any]) -> ToolCall | str:
    if action.get("type") == "respond" and isinstance(text := action.get("text"), str):
        return text
    name, arguments, id = (_member(action, "tool_call", key) for key in ("name", "arguments", "id"))
    arguments = _object(arguments or "{}") if isinstance(arguments, str | None) else arguments
    if action.get("type") == "tool_call" and isinstance(name, str) and isinstance(arguments, dict):
        return ToolCall(name, arguments, None if id is None else str(id))
    raise ValueError(
        'nativeResult.action must be {"type": "respond", "text": …} or '
        '{"type": "tool_call", "tool_call": {"name": …, "arguments": {…}}}'
    )


def _object(text: str) -> dict[str, Any] | None:
    try:
        # NaN is not JSON: stored, it would break every other reader of the run.
        value = json.loads(text, parse_constant=lambda _: None)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _member(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
