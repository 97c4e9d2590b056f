"""The commands that read stored runs."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from pytest_kbench.cli.output import text_format, text_or_json, write_output
from pytest_kbench.reports.analysis import analysis_blocks, analyze_trials, stored_trials
from pytest_kbench.reports.blocks import one_line, terminal_text
from pytest_kbench.reports.export import trials_csv, write_trajectories
from pytest_kbench.reports.figures import counted
from pytest_kbench.reports.functions import (
    Format,
    TextFormat,
    compare_runs,
    gate_run,
    make_baseline,
    render_comparison,
    render_report,
    render_runs,
    stored_runs,
)
from pytest_kbench.runs.gate import parse_bounds
from pytest_kbench.runs.listing import find_runs
from pytest_kbench.runs.store import DEFAULT_RUNS


@click.command()
@click.argument("folder", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@text_format
def runs(folder: Path | None, format: TextFormat) -> None:
    """List runs with their commit and score, newest first.

    FOLDER holds the runs, and is .kbench/runs by default.
    """
    write_output([render_runs(stored_runs(folder or DEFAULT_RUNS), format).encode()])


def _gate_options(command: Callable[..., Any]) -> Callable[..., Any]:
    def bounds(end: str, help: str) -> Callable[..., Any]:
        flag = f"--{end}-metric"
        return click.option(
            flag,
            f"{end}_metrics",
            multiple=True,
            metavar="NAME=X",
            help=help,
            callback=lambda context, option, entries: parse_bounds(flag, entries),
        )

    for option in (
        bounds("max", "Fail if its mean is above X. Every trial also has cost_usd and time_s."),
        bounds("min", "Fail if this metric's mean is below X."),
        click.option(
            "--baseline", metavar="RUN", help="Fail on a regression from this run or baseline file."
        ),
        click.option(
            "--min-pass-rate", type=float, metavar="X", help="Fail below this pass rate, from 0 to 1."
        ),
    ):
        command = option(command)
    return command


_BY_SUFFIX: dict[str, Format] = {".md": "markdown", ".json": "json", ".html": "html", ".htm": "html"}


@click.command()
@click.argument("runs", nargs=-1, metavar="[RUN]...")
@click.option(
    "--format",
    type=click.Choice(["terminal", "markdown", "json", "html"], case_sensitive=False),
    help="By default what the name of the output file says, else terminal.",
)
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write to this file.")
@click.option("--audit", type=click.Path(dir_okay=False, path_type=Path), help="Show this audit's floor.")
@_gate_options
def report(
    runs: tuple[str, ...], format: Format | None, output: Path | None, audit: Path | None, **gate: Any
) -> None:
    """Report on stored runs, by default the latest.

    RUN is a run directory, or its name in .kbench/runs. Later runs are compared with the first.
    With a gate's options it shows the verdict and what broke, and still exits with 0.
    """
    format = format or _BY_SUFFIX.get(output.suffix.lower() if output else "", "terminal")
    if format == "html" and output is None and sys.stdout.isatty():
        raise click.UsageError("a page is not for the terminal. Add -o report.html.")
    write_output(render_report(runs, format=format, audit=audit, **gate), output)
    if output:
        click.echo(f"Wrote {click.format_filename(output)}", err=True)


@click.command()
@click.argument("runs", nargs=-1, required=True, metavar="A B...")
@text_format
def compare(runs: tuple[str, ...], format: TextFormat) -> None:
    """Compare runs with the first, instance by instance.

    Each is a run directory, its name in .kbench/runs, or a baseline file.
    """
    write_output([render_comparison(compare_runs(runs), format).encode()])


@click.command()
@click.argument("run", required=False)
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write to this file.")
def baseline(run: str | None, output: Path | None) -> None:
    """Save a run as a small file to commit and gate on.

    RUN is a run directory or its name in .kbench/runs, by default the latest.
    """
    text, notes = make_baseline(run)
    write_output([text.encode()], output)
    if output:
        notes.append(f"Wrote {output}. Gate on it with --kbench-baseline={output}")
    for note in notes:
        click.echo(one_line(note), err=True)


@click.command()
@click.argument("run", required=False)
@_gate_options
def gate(run: str | None, **options: Any) -> int:
    """Gate a stored run on its pass rate or metrics, or against a baseline.

    RUN is a run directory or its name in .kbench/runs, by default the latest.
    """
    decision = gate_run(run, **options)
    write_output(f"{line}\n".encode() for line in decision.lines)
    return decision.exit_code


@click.command()
@click.argument("runs", nargs=-1, metavar="[RUN]...")
@click.option(
    "--trace-dir", type=click.Path(path_type=Path), help="A folder of runs, or of span files (.jsonl)."
)
@text_or_json
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write to this file.")
def analyze(runs: tuple[str, ...], trace_dir: Path | None, format: str, output: Path | None) -> None:
    """Find the slow, costly, looping and failing trials of stored runs, by default the latest."""

    analysis = analyze_trials(stored_trials(runs, trace_dir))
    text = (
        json.dumps(analysis, indent=2) + "\n"
        if format == "json"
        else terminal_text(analysis_blocks(analysis))
    )
    write_output([text.encode()], output)


@click.command()
@click.argument("runs", nargs=-1, metavar="[RUN]...")
@click.option(
    "--format",
    type=click.Choice(["atif", "csv"], case_sensitive=False),
    help="By default csv, unless the output is a folder or has no suffix.",
)
@click.option("-o", "--output", type=Path, help="The file for csv, or the folder for atif.")
def export(runs: tuple[str, ...], format: str | None, output: Path | None) -> None:
    """Write trials as Harbor's ATIF trajectories, or as a CSV for a spreadsheet.

    RUN is a run directory or its name in .kbench/runs, by default the latest.
    """
    found = list({run.path.resolve(): run for name in runs or [None] for run in find_runs(name)}.values())
    is_folder = output and (output.is_dir() or not (output.suffix or output.exists()))
    if not format and output and not is_folder and output.suffix.lower() not in ("", ".csv"):
        raise click.UsageError(f"{output} is no folder and no .csv file. Name one, or add --format.")
    if format == "csv" or not (format or is_folder):
        write_output([trials_csv(found).encode("utf-8-sig" if output else "utf-8", "replace")], output)
        notes = [f"Wrote {output}"] if output else []
    elif output is None or output.is_file():
        raise click.UsageError("ATIF is one file for each trial. Name a folder: -o trajectories.")
    else:
        notes = [f"Wrote {counted(write_trajectories(found, output), 'trajectory file')} in {output}"]
    damaged = [f"left out {run.path / file}: {why}" for run in found for file, why in run.damaged.items()]
    for note in (*damaged, *notes):
        click.echo(one_line(note), err=True)
