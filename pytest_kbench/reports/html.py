"""A report as one page that works offline.

The page's program comes before the trials, so it answers while they load, and it parses a trial only when
that is opened. A trace is copied in without being parsed.
"""

import base64
import hashlib
import html
import json
import os
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_kbench.records.result import FileRef, Result
from pytest_kbench.reports import document, figures, overview
from pytest_kbench.reports.blocks import one_line
from pytest_kbench.reports.report import build_report
from pytest_kbench.runs.audit import Audit
from pytest_kbench.runs.gate import Gate
from pytest_kbench.runs.store import RunDirectory

ALL_TRACES_BYTES = 256 * 2**20
"""Shared out evenly. A trace over its share has its long texts cut, and then its middle."""
LONGEST_TRACE_BYTES = 8 * 2**20
LONGEST_TEXT = 256 * 2**10
"""Of a diff, an answer or the end of a verifier's log."""

_LOG_BYTES = {"verifier-log": LONGEST_TEXT, "stdout": 16 * 2**10, "stderr": 16 * 2**10}
_PAGE = Path(__file__).with_name("page")
_SCRIPTS = ("dom", "data", "headline", "breakdown", "grid", "timeline", "trial", "main")


@dataclass(frozen=True, slots=True)
class _ShownTrial:
    run: RunDirectory
    result: dict[str, Any]
    trace: FileRef | None
    logs: Sequence[FileRef]


def html_parts(
    runs: Sequence[RunDirectory], *, audit: Audit | None = None, gate: Gate | None = None
) -> Iterator[bytes]:
    """The page in pieces, so that no more than one trace is in memory."""
    trials: list[_ShownTrial] = []
    report = build_report(
        runs, audit=audit, gate=gate, visit=lambda run, result: trials.append(_trial(run, result))
    )
    script = "".join((_PAGE / f"{name}.js").read_text(encoding="utf-8") for name in _SCRIPTS)
    page = string.Template((_PAGE / "page.html").read_text(encoding="utf-8")).substitute(
        title=html.escape(one_line(document.title(report))),
        style=(_PAGE / "page.css").read_text(encoding="utf-8"),
        report=_embedded(_compact(_with_wording(report))).decode(),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    yield page.encode()
    share = min(LONGEST_TRACE_BYTES, ALL_TRACES_BYTES // max(len(trials), 1))
    for number, trial in enumerate(trials):
        logs = [_log(trial.run, file) for file in trial.logs]
        yield _element(
            f"result-{number}", _compact({**trial.result, "logs": logs, "traced": bool(trial.trace)})
        )
        if trial.trace:
            yield _element(f"trace-{number}", _trace(trial.run, trial.trace, share))


def _with_wording(report: dict[str, Any]) -> dict[str, Any]:
    """The page says in the same words what the other formats say."""
    for entry in report["runs"]:
        summary = entry["summary"]
        entry["facts"] = document.facts(entry["run"])
        del entry["path"], entry["run"]  # a page is passed around, and needs no local paths or options
        entry["score"] = figures.score(summary)
        entry["rated"] = figures.has_pass_rate(summary)
        entry["cost"] = figures.run_cost(summary)
        entry["notes"] += [f"gate {line}" for line in report["gate"]["findings"]] if report["gate"] else []
        entry["flagNotes"] = overview.flag_notes(summary)
    for comparison in report["comparisons"]:
        comparison["lines"] = overview.comparison_lines(comparison)
        comparison["word"] = overview.verdict_words(comparison)
    return report


def _trial(run: RunDirectory, result: Result) -> _ShownTrial:
    stored = result.model_dump(exclude_none=True, exclude={"trace", "artifacts"})
    stored = _shortened(stored, LONGEST_TEXT)
    stored["folder"] = os.path.relpath(run.trial_dir(*result.key), run.path)
    trace = next((file for file in result.trace or () if file.kind == "normalized"), None)
    told_by_trace = result.ok and (result.model_calls or result.tool_calls)
    wanted = ("verifier-log",) if told_by_trace else _LOG_BYTES
    return _ShownTrial(run, stored, trace, [file for file in result.artifacts or () if file.kind in wanted])


def _log(run: RunDirectory, file: FileRef) -> dict[str, Any]:
    """The end of a log. It has no `text` if the file is gone."""
    log: dict[str, Any] = {"kind": file.kind, "name": os.path.basename(file.path)}
    if path := run.locate(file):
        try:
            with open(path, "rb") as content:
                log["skipped"] = content.seek(max(0, path.stat().st_size - _LOG_BYTES[file.kind]))
                log["text"] = content.read(_LOG_BYTES[file.kind]).decode(errors="replace")
        except OSError:
            return log
    return log


def _trace(run: RunDirectory, file: FileRef, most: int) -> bytes:
    """The page reports whatever does not parse as a trace."""
    path = run.locate(file)
    try:
        stored = path.read_bytes() if path else b""
        if len(stored) <= most:
            return stored.replace(b"\n      ", b"")  # most of the indentation; a string holds no raw newline
        events = json.loads(stored)["events"]
        for longest in (16_000, 2_000, 300):
            if len(shortened := _compact({"events": (events := _shortened(events, longest))})) <= most:
                return shortened
        kept = max(1, len(events) * most // len(shortened) // 2)
        gap = {"type": "left_out", "message": f"{len(events) - 2 * kept} events are left out of this page"}
        return _compact({"events": [*events[:kept], gap, *events[-kept:]]})
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return b""


def _shortened(value: Any, longest: int) -> Any:
    if isinstance(value, str) and len(value) > longest:
        return f"{value[:longest]}\n… the rest is left out of this page, and is in the trial's folder"
    if isinstance(value, dict):
        return {key: _shortened(inner, longest) for key, inner in value.items()}
    return [_shortened(inner, longest) for inner in value] if isinstance(value, list | tuple) else value


def _compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _embedded(text: bytes) -> bytes:
    """JSON that cannot end its script element."""
    return text.replace(b"<", b"\\u003c")


def _element(name: str, text: bytes) -> bytes:
    return b'<script type="application/json" id="%b">%b</script>\n' % (name.encode(), _embedded(text))
