"""`kbench runs`"""

from pathlib import Path

import click

from pytest_kbench.cli.output import text_format, write_output
from pytest_kbench.reports.functions import TextFormat, render_runs, stored_runs
from pytest_kbench.runs.store import DEFAULT_RUNS


@click.command()
@click.argument("folder", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@text_format
def runs(folder: Path | None, format: TextFormat) -> None:
    """List runs with their commit and score, newest first.

    FOLDER holds the runs, and is .kbench/runs by default.
    """
    write_output([render_runs(stored_runs(folder or DEFAULT_RUNS), format).encode()])
