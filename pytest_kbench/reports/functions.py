"""Reports, comparisons, listings, baselines and gates of stored runs.

A run is named by its path, by the folder of its session, or by its id in `.kbench/runs` below `root`.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pytest_kbench.records.errors import UsageError
from pytest_kbench.reports import document, figures, overview
from pytest_kbench.reports.blocks import Block, Lines, Table, markdown_text, terminal_lines, terminal_text
from pytest_kbench.reports.html import html_parts
from pytest_kbench.reports.report import build_report, json_text, read_run
from pytest_kbench.reports.verdict import Decision, decide
from pytest_kbench.runs import listing
from pytest_kbench.runs.audit import read_audit
from pytest_kbench.runs.baseline import baseline_text, is_baseline_file, load_scorecards
from pytest_kbench.runs.compare import compare
from pytest_kbench.runs.gate import Gate
from pytest_kbench.runs.listing import Reference, find_runs
from pytest_kbench.runs.scorecard import Scorecard
from pytest_kbench.runs.store import DEFAULT_RUNS, RunDirectory

TextFormat = Literal["terminal", "markdown", "json"]
Format = TextFormat | Literal["html"]

_TEXT = {"terminal": terminal_text, "markdown": markdown_text}


def report(
    runs: Sequence[Reference] = (),
    *,
    audit: Path | None = None,
    root: Path = Path(),
    min_pass_rate: float | None = None,
    baseline: Reference | None = None,
    min_metrics: Mapping[str, float] | None = None,
    max_metrics: Mapping[str, float] | None = None,
) -> dict[str, Any]:
    """What `--format json` prints. With no run, of the latest session. It takes the options of `gate_run` too."""
    gate = _gate(root, min_pass_rate, baseline, min_metrics, max_metrics)
    return build_report(_open(runs, root), audit=read_audit(audit) if audit else None, gate=gate)


def render_report(
    runs: Sequence[Reference] = (),
    *,
    format: Format,
    audit: Path | None = None,
    root: Path = Path(),
    min_pass_rate: float | None = None,
    baseline: Reference | None = None,
    min_metrics: Mapping[str, float] | None = None,
    max_metrics: Mapping[str, float] | None = None,
) -> Iterator[bytes]:
    """The report in pieces of UTF-8. Bad input is refused before the first piece is asked for."""
    gate = _gate(root, min_pass_rate, baseline, min_metrics, max_metrics)
    if format == "html":
        return html_parts(_open(runs, root), audit=read_audit(audit) if audit else None, gate=gate)
    built = build_report(_open(runs, root), audit=read_audit(audit) if audit else None, gate=gate)
    text = json_text(built) if format == "json" else _TEXT[format](document.report_blocks(built))
    return iter([text.encode()])


def compare_runs(runs: Sequence[Reference], *, root: Path = Path()) -> dict[str, Any]:
    """Each later run against the first. A baseline file can stand for a run."""
    sides = [side for reference in runs for side in _sides(reference, root)]
    if len(sides) < 2:
        raise UsageError("a comparison takes two runs or more. `kbench runs` lists them.")
    names = overview.run_names([card.info for card, _ in sides])
    (first, _), *others = sides
    return {
        "runs": [{"name": name, **about} for name, (_, about) in zip(names, sides, strict=True)],
        "comparisons": [
            compare(first, card, (names[0], name)) for name, (card, _) in zip(names[1:], others, strict=True)
        ],
    }


def _sides(reference: Reference, root: Path) -> Iterator[tuple[Scorecard, dict[str, Any]]]:
    if is_baseline_file(root / reference):
        for card in load_scorecards(reference, root=root):
            yield card, {"summary": None, "notes": card.info.caveats()}
        return
    for run in find_runs(reference, root=root):
        card, entry = read_run(run)
        yield card, {"summary": entry["summary"], "notes": entry["notes"]}


def render_comparison(compared: dict[str, Any], format: TextFormat) -> str:
    if format == "json":
        return json_text(compared)
    return _TEXT[format](document.headline_blocks(compared))


def stored_runs(folder: Path = DEFAULT_RUNS) -> dict[str, Any]:
    """`runs`, newest first, and `problems`: why any others cannot be read."""
    found, problems = listing.list_runs(folder)
    kept = ("planned", "scored", "passed", "errors", "missing", "graded", "passRate", "interval", "costUsd")
    runs = [
        {
            "id": run.path.name
            if run.path == folder.absolute()
            else str(run.path.relative_to(folder.absolute())),
            "path": str(run.path),
            "startedAt": run.info.started_at,
            "benchmark": run.info.benchmark,
            "label": run.info.label,
            "commit": run.info.commit,
            "score": figures.score(summary),
            **{key: summary.get(key) for key in kept},
            "flagged": len(summary["integrity"]),
            "notes": overview.run_notes(run.info, summary),
            "remarks": overview.remarks(run.info, summary),
        }
        for run, summary in found
    ]
    return {"runs": runs, "problems": problems}


def render_runs(listed: dict[str, Any], format: TextFormat) -> str:
    if format == "json":
        return json_text(listed)
    header = ("run", "started", "commit", "benchmark", "harness", "score", "ok/planned", "")
    rows = [
        (
            run["id"],
            figures.moment(run["startedAt"]).removesuffix(" UTC"),
            figures.short_commit(run["commit"]) or figures.UNKNOWN,
            run["benchmark"],
            run["label"],
            run["score"],
            f"{run['passed']}/{run['planned']}",
            ", ".join(run["remarks"]),
        )
        for run in listed["runs"]
    ]
    table: Block = Table(header, rows, "<<<<<>><") if rows else Lines(["No runs yet."])
    return _TEXT[format]([table, Lines([f"warning: {problem}" for problem in listed["problems"]])])


def make_baseline(run: Reference | None = None, *, root: Path = Path()) -> tuple[str, list[str]]:
    """The text of a baseline file, and what to know before committing it."""
    cards = list(map(listing.read_scorecard, find_runs(run, root=root)))
    notes = [card.info.caveats() for card in cards]
    for card, own in zip(cards, notes, strict=True):
        if unknown := sum(score.errors + score.missing for score in card.instances.values()):
            own.append(f"{figures.counted(unknown, 'errored or missing trial')} left out")
    return baseline_text(cards), overview.shared_notes(overview.run_names([c.info for c in cards]), notes)


def gate_run(
    run: Reference | None = None,
    *,
    min_pass_rate: float | None = None,
    baseline: Reference | None = None,
    min_metrics: Mapping[str, float] | None = None,
    max_metrics: Mapping[str, float] | None = None,
    root: Path = Path(),
) -> Decision:
    """The verdict that pytest gives with the same options."""
    gate = _gate(root, min_pass_rate, baseline, min_metrics, max_metrics)
    runs = find_runs(run, root=root)
    if gate is None and not any(each.info.min_pass_rates for each in runs):
        raise UsageError(
            "give a gate: --min-pass-rate X, --baseline RUN, --min-metric NAME=X or --max-metric NAME=X."
        )
    decision = decide(gate or Gate(), runs)
    entries = [read_run(each)[1] for each in runs]
    scores = overview.score_blocks(
        overview.run_names([each.info for each in runs]),
        [entry["summary"] for entry in entries],
        [entry["notes"] for entry in entries],
    )
    return Decision(decision.exit_code, [*terminal_lines(scores), "", *decision.lines])


def _gate(
    root: Path,
    min_pass_rate: float | None,
    baseline: Reference | None,
    min_metrics: Mapping[str, float] | None,
    max_metrics: Mapping[str, float] | None,
) -> Gate | None:
    if min_pass_rate is None and baseline is None and not (min_metrics or max_metrics):
        return None
    if min_pass_rate is not None and not 0 <= min_pass_rate <= 1:
        raise UsageError(f"--min-pass-rate takes a share from 0 to 1, such as 0.8, not {min_pass_rate:g}.")
    baselines = [] if baseline is None else load_scorecards(baseline, root=root)
    return Gate(
        min_pass_rate=min_pass_rate, baselines=baselines, min_metrics=min_metrics, max_metrics=max_metrics
    )


def _open(references: Sequence[Reference], root: Path) -> list[RunDirectory]:
    named = [run for reference in references for run in find_runs(reference, root=root)]
    return named or find_runs(root=root)
