"""`kbench baseline` and `kbench gate`"""

from pathlib import Path

import click

from pytest_kbench.cli.output import write_output
from pytest_kbench.reports.blocks import one_line
from pytest_kbench.reports.functions import gate_run, make_baseline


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
@click.option("--min-pass-rate", type=float, metavar="X", help="Fail below this pass rate, from 0 to 1.")
@click.option("--baseline", metavar="RUN", help="Fail on a regression from this run or baseline file.")
def gate(run: str | None, min_pass_rate: float | None, baseline: str | None) -> int:
    """Gate a stored run: exit 0 passed, 1 failed, 10 undecided.

    RUN is a run directory or its name in .kbench/runs, by default the latest.
    """
    decision = gate_run(run, min_pass_rate=min_pass_rate, baseline=baseline)
    write_output(f"{line}\n".encode() for line in decision.lines)
    return decision.exit_code
