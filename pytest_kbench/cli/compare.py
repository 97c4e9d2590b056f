"""`kbench compare`"""

import click

from pytest_kbench.cli.output import text_format, write_output
from pytest_kbench.reports.functions import TextFormat, compare_runs, render_comparison


@click.command()
@click.argument("runs", nargs=-1, required=True, metavar="A B...")
@text_format
def compare(runs: tuple[str, ...], format: TextFormat) -> None:
    """Compare runs with the first, instance by instance.

    Each is a run directory, its name in .kbench/runs, or a baseline file.
    """
    write_output([render_comparison(compare_runs(runs), format).encode()])
