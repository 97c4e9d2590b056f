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
from pytest_kbench.runs.compare import are_alike
from pytest_kbench.runs.gate import Gate
from pytest_kbench.runs.scorecard import Scorecard
from pytest_kbench.runs.store import RunDirectory
from pytest_kbench.system.text import shortened_texts

ALL_TRACES_BYTES = 256 * 2**20
"""Shared out evenly. A trace over its share has its long texts cut, and then its middle."""
LONGEST_TRACE_BYTES = 8 * 2**20
LONGEST_TEXT = 256 * 2**10
"""Of a diff, an answer or the end of a verifier's log."""

_LOG_BYTES = {"verifier-log": LONGEST_TEXT, "stdout": 16 * 2**10, "stderr": 16 * 2**10}
_PAGE = Path(__file__).with_name("page")
_SCRIPTS = ("dom", "data", "search", "headline", "breakdown", "grid", "timeline", "trial")
_VIEWER_SCRIPTS = ("live", "history", "labels", "viewer")
_LEFT_OUT = "\n… the rest is left out of this page, and is in the trial's folder"


@dataclass(frozen=True, slots=True)
class ShownTrial:
    """What the page has of a trial. Its files are read when they are asked for."""

    run: RunDirectory
    result: dict[str, Any]
    trace_file: FileRef | None
    logs: Sequence[FileRef]

    @classmethod
    def of(cls, run: RunDirectory, result: Result) -> "ShownTrial":
        stored = result.model_dump(exclude_none=True, exclude={"trace", "artifacts"})
        stored = shortened_texts(stored, LONGEST_TEXT, _LEFT_OUT)
        stored["folder"] = os.path.relpath(run.trial_dir(*result.key), run.path)
        trace = next((file for file in result.trace or () if file.kind == "normalized"), None)
        told_by_trace = result.ok and (result.model_calls or result.tool_calls)
        wanted = ("verifier-log",) if told_by_trace else _LOG_BYTES
        return cls(run, stored, trace, [file for file in result.artifacts or () if file.kind in wanted])

    def with_logs(self) -> dict[str, Any]:
        logs = [_log(self.run, file) for file in self.logs]
        return {**self.result, "logs": logs, "traced": bool(self.trace_file)}

    def trace(self, most: int = LONGEST_TRACE_BYTES) -> bytes | None:
        return _trace(self.run, self.trace_file, most) if self.trace_file else None


def html_parts(
    runs: Sequence[RunDirectory], *, audit: Audit | None = None, gate: Gate | None = None
) -> Iterator[bytes]:
    """The page in pieces, so that no more than one trace is in memory."""
    trials: list[ShownTrial] = []
    report = build_report(
        runs, audit=audit, gate=gate, visit=lambda *trial: trials.append(ShownTrial.of(*trial))
    )
    yield page_start(for_page(report, runs))
    share = min(LONGEST_TRACE_BYTES, ALL_TRACES_BYTES // max(len(trials), 1))
    for number, trial in enumerate(trials):
        yield _element(f"result-{number}", _compact(trial.with_logs()))
        if (trace := trial.trace(share)) is not None:
            yield _element(f"trace-{number}", trace)


def page_start(report: dict[str, Any] | None) -> bytes:
    """With no report it is the viewer's page, which asks its server for one."""
    names = (*_SCRIPTS, *(() if report else _VIEWER_SCRIPTS), "main")
    script = "".join((_PAGE / f"{name}.js").read_text(encoding="utf-8") for name in names)
    page = string.Template((_PAGE / "page.html").read_text(encoding="utf-8")).substitute(
        title=html.escape(report["title"] if report else "Runs"),
        style=(_PAGE / "page.css").read_text(encoding="utf-8"),
        connect="'none'" if report else "'self'",
        report=_embedded(_compact(report)).decode(),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode()


def for_page(report: dict[str, Any], runs: Sequence[RunDirectory]) -> dict[str, Any]:
    """The page says in the same words what the other formats say. A `family` shares its instances."""
    report["title"] = one_line(document.title(report))
    cards = [Scorecard(run.info) for run in runs] if len(runs) > 1 else []
    for index, entry in enumerate(report["runs"]):
        summary = entry["summary"]
        entry["family"] = next((n for n in range(index) if are_alike(cards[n], cards[index])), index)
        entry["subject"] = document.subject(entry["run"])
        entry["facts"] = document.facts(entry["run"])
        del entry["path"], entry["run"]  # a page is passed around, and needs no local paths or options
        entry["score"] = figures.score(summary)
        entry["rated"] = figures.has_pass_rate(summary)
        entry["cost"] = figures.run_cost(summary)
        entry["flagNotes"] = overview.flag_notes(summary)
    for comparison in report["comparisons"]:
        comparison["lines"] = overview.comparison_lines(comparison)
        comparison["word"] = overview.verdict_words(comparison)
    for comparison in (report.get("gate") or {}).get("comparisons", ()):
        comparison["lines"] = overview.comparison_lines(comparison)
    return report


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
            events = shortened_texts(events, longest, _LEFT_OUT)
            if len(shortened := _compact({"events": events})) <= most:
                return shortened
        kept = max(1, len(events) * most // len(shortened) // 2)
        gap = {"type": "left_out", "message": f"{len(events) - 2 * kept} events are left out of this page"}
        return _compact({"events": [*events[:kept], gap, *events[-kept:]]})
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return b""


def _compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _embedded(text: bytes) -> bytes:
    """JSON that cannot end its script element."""
    return text.replace(b"<", b"\\u003c")


def _element(name: str, text: bytes) -> bytes:
    return b'<script type="application/json" id="%b">%b</script>\n' % (name.encode(), _embedded(text))
