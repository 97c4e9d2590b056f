"""`kbench report`"""

import sys
from pathlib import Path

import click

from pytest_kbench.cli.output import write_output
from pytest_kbench.reports.functions import Format, render_report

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
def report(runs: tuple[str, ...], format: Format | None, output: Path | None, audit: Path | None) -> None:
    """Report on stored runs, by default the latest.

    RUN is a run directory, or its name in .kbench/runs. Later runs are compared with the first.
    """
    format = format or _BY_SUFFIX.get(output.suffix.lower() if output else "", "terminal")
    if format == "html" and output is None and sys.stdout.isatty():
        raise click.UsageError("a page is not for the terminal. Add -o report.html.")
    write_output(render_report(runs, format=format, audit=audit), output)
    if output:
        click.echo(f"Wrote {click.format_filename(output)}", err=True)
