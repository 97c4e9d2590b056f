"""From an adapter's exit, report and files to an outcome."""

import dataclasses
import posixpath
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_kbench.harnesses.adapter.report import File, Report, last_object, parse_report
from pytest_kbench.records.harness import Context, Mode
from pytest_kbench.records.outcome import ErrorInfo, Outcome, ToolCall
from pytest_kbench.records.sandbox import OUTPUT_LIMIT, TRANSFER_LIMIT, Completed
from pytest_kbench.system.text import tail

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


def _claimed(report: Report, native: dict[str, Any], context: Context) -> Outcome:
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
