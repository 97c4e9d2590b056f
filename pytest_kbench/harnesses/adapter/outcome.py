"""From an adapter's exit, report and files to an outcome."""

import dataclasses
import json
import posixpath
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError
from pydantic.alias_generators import to_camel

from pytest_kbench.records.errors import field_problems
from pytest_kbench.records.harness import Context, Mode
from pytest_kbench.records.outcome import ErrorInfo, Outcome, ToolCall, TraceEvent, Usage
from pytest_kbench.records.sandbox import OUTPUT_LIMIT, TRANSFER_LIMIT, Completed
from pytest_kbench.records.status import Status
from pytest_kbench.system.text import tail

MOST_FILES = 1000
_CALL = re.compile(r"\s*([\w.-]+)\((.*)\)\s*", re.DOTALL)

_Tokens = Annotated[int, Field(ge=0, le=10**12)] | None
_Amount = Annotated[float, Field(ge=0, strict=True, allow_inf_nan=False)]


class _ReportPart(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, frozen=True, defer_build=True)


class File(_ReportPart):
    kind: str
    path: str = Field(min_length=1, pattern=r"^[^\x00]*$")
    content_type: str | None = None
    description: str | None = None


class Event(TraceEvent):
    ts: str
    source: str


class Trace(_ReportPart):
    normalized: list[Event] | None = None
    native: list[File] | None = Field(None, max_length=MOST_FILES)


class Spent(_ReportPart):
    input_tokens: _Tokens = None
    output_tokens: _Tokens = None
    cache_tokens: _Tokens = None
    cost_usd: _Amount | None = None


class AdapterReport(_ReportPart):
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


def parse_report(output: dict[str, Any]) -> AdapterReport:
    """A `ValueError` names the fields that are wrong."""
    try:
        return AdapterReport.model_validate(output)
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


_NATIVE_LOG = 2**20
"""Bytes of each stream in the native result. The artifacts hold the rest."""
_ORIGINAL_STUBS = ("task stub response", "session stub response")
"""What the scaffolds of the original kbench answer."""


def read_outcome(done: Completed, context: Context, *, home: str, mode: Mode) -> Outcome:
    """`home` is the adapter's folder in the sandbox."""
    native: dict[str, Any] = {"exitCode": done.exit_code}
    for name, data in (("stdout", done.stdout), ("stderr", done.stderr)):
        description = f"What the adapter wrote to {name}."
        context.files.write(f"artifacts/adapter.{name}.txt", data, kind=name, description=description)
        native[name] = data[-_NATIVE_LOG:].decode(errors="replace")
    if done.timed_out:
        return Outcome(status="timeout", failure_kind="exit_124", native=native)
    try:
        native["output"] = last_object(done.stdout[-OUTPUT_LIMIT:].decode(errors="replace"))
        report = parse_report(native["output"])
        step = report.step() if mode == "session" and report.ok else None
    except ValueError as error:
        native["error"] = message = _why_invalid(done, str(error))
        return Outcome(status="invalid_adapter", error=ErrorInfo(message=message), native=native)
    _keep_files(report.artifacts or (), "artifacts/adapter-files", "adapter-artifact", context, home)
    _keep_files((report.trace and report.trace.native) or (), "trace/native", "native-trace", context, home)
    outcome = _claimed(report, native, context)
    if isinstance(step, ToolCall):
        return dataclasses.replace(outcome, action=step)
    return outcome if step is None else dataclasses.replace(outcome, final_text=step)


def _claimed(report: AdapterReport, native: dict[str, Any], context: Context) -> Outcome:
    details = report.benchmark_result
    stub = details if isinstance(details, dict) and details.get("mode") == "stub" else {}
    if stub or report.final_text in _ORIGINAL_STUBS:
        context.flag("unwired_adapter", str(stub.get("message") or "the adapter is a scaffold: no agent ran"))
    return Outcome(
        status="unresolved" if report.status == "ok" and not report.ok else report.status,
        failure_kind=report.failure_kind,
        error=report.error,
        final_text=report.final_text,
        shown_action=report.action,
        patch=report.patch,
        trace=tuple((report.trace and report.trace.normalized) or ()),
        usage=report.spent(),
        native=native if report.native_result is None else report.native_result,
        details=details if isinstance(details, dict | None) else {"value": details},
    )


def _why_invalid(done: Completed, problem: str) -> str:
    if done.exit_code:
        lines = [f"Runner exited with code {done.exit_code}.", "It ran out of memory." * done.out_of_memory]
    else:
        lines = [f"The adapter gave no valid report: {problem}."]
        if len(done.stdout) >= OUTPUT_LIMIT // 2 and done.truncated:
            lines.append(f"A report may have {OUTPUT_LIMIT >> 21} MiB: list larger things under `artifacts`.")
    return "\n".join(filter(None, (*lines, tail(done.stderr))))


def _keep_files(files: Sequence[File], folder: str, id: str, context: Context, home: str) -> None:
    room = TRANSFER_LIMIT
    for number, file in enumerate(files, 1):
        name = posixpath.normpath(file.path)
        source = posixpath.normpath(posixpath.join(home, name))
        if name.startswith(("/", "..")):
            name = posixpath.basename(name)
        with tempfile.TemporaryDirectory(dir=context.scratch) as aside:
            copy = Path(aside, "file")
            left_out = context.sandbox.get(source, copy, limit=room)
            if left_out is None or left_out:
                why = (
                    "does not exist" if left_out is None else "is or holds a link, or is past the size limit"
                )
                context.flag("artifacts_left_out", f"{file.path[:200]} {why}")
            room = max(room - sum(part.lstat().st_size for part in Path(aside).rglob("*")), 0)
            context.files.adopt(
                copy,
                f"{folder}/{name}",
                kind="trajectory" if folder == "trace/native" else file.kind,
                id=f"{id}-{number}",
                content_type=file.content_type,
                description=file.description,
            )
