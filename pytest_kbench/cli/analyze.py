"""`kbench analyze`"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pytest_kbench.cli.output import text_or_json, write_output

if TYPE_CHECKING:
    from pytest_kbench.reports.blocks import Block

_MOST_ROWS = 40


@click.command()
@click.argument("runs", nargs=-1, metavar="[RUN]...")
@click.option(
    "--trace-dir", type=click.Path(path_type=Path), help="A folder of runs, or of span files (.jsonl)."
)
@text_or_json
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write to this file.")
def analyze(runs: tuple[str, ...], trace_dir: Path | None, format: str, output: Path | None) -> None:
    """Find the slow, costly, looping and failing trials of stored runs, by default the latest."""
    from pytest_kbench.project.analysis import analyze_trials
    from pytest_kbench.project.stored_trials import stored_trials
    from pytest_kbench.reports.blocks import terminal_text

    analysis = analyze_trials(stored_trials(runs, trace_dir))
    text = json.dumps(analysis, indent=2) + "\n" if format == "json" else terminal_text(_blocks(analysis))
    write_output([text.encode()], output)


def _blocks(analysis: Mapping[str, Any]) -> Iterator["Block"]:
    from pytest_kbench.reports.blocks import Heading, Lines, Table
    from pytest_kbench.reports.figures import UNKNOWN, counted, dollars, milliseconds, percent

    trials, flags = analysis["trace_count"], analysis["flagged_traces"]
    yield Lines([f"{counted(trials, 'trial')}, {percent(analysis['success_rate'])} without an error", ""])
    points = ("p50", "p90", "p99", "max")
    spreads = (
        ("cost", analysis["cost_distribution"], dollars),
        ("time", analysis["latency_distribution"], lambda seconds: milliseconds(seconds * 1000)),
    )
    rows = [
        (
            name,
            *(shown(spread[point]) if spread["known"] else UNKNOWN for point in points),
            str(spread["known"]),
        )
        for name, spread, shown in spreads
    ]
    yield Table(("", *points, "known for"), rows, "<>>>>>")
    if tools := analysis["tool_usage"]:
        rows = [
            (
                tool["tool"],
                str(tool["call_count"]),
                milliseconds(tool["avg_latency_ms"]) if tool["metrics_available"] else UNKNOWN,
                percent(tool["error_rate"]) if tool["metrics_available"] else UNKNOWN,
            )
            for tool in tools
        ]
        yield Heading("Tools")
        yield Table(("tool", "calls", "mean time", "errors"), rows, "<>>>")
    yield Heading("Flagged")
    rows = [(flag["trace_id"], flag["flag"], flag["detail"][:160]) for flag in flags[:_MOST_ROWS]]
    yield Table(("trial", "flag", "detail"), rows, "<<<") if rows else Lines(["Nothing."])
    if len(flags) > _MOST_ROWS:
        yield Lines([f"and {len(flags) - _MOST_ROWS} more, which --format=json lists"])
