"""`kbench regrade`"""

from pathlib import Path

import click

from pytest_kbench.cli.arguments import passed_to_pytest
from pytest_kbench.records.status import ERRORS
from pytest_kbench.system.text import printable


@click.command()
@click.argument("run")
@click.option("--run-dir", type=click.Path(path_type=Path), help="The new run. Default: below .kbench/runs.")
@passed_to_pytest
def regrade(run: str, run_dir: Path | None, pytest_args: tuple[str, ...]) -> int:
    """Grade the stored patches of a swe run again, without the agent.

    RUN stays as it is: the verdicts go to a new run that names it in derivedFrom. What follows -- goes to
    pytest, such as -n 4 or --kbench-dataset=PATH. Exits with 1 if a trial is missing or ends in an error.
    """
    from pytest_kbench.project import regrade as regrading
    from pytest_kbench.runs.listing import find_runs

    new, changed = regrading.regrade(find_runs(run), run_dir, pytest_args)
    for line in changed:
        click.echo(printable(line))
    finished = {result.key: result.ok for result in new.results() if result.status not in ERRORS}
    planned = set(new.info.planned_trials())
    click.echo(printable(f"{len(changed)} changed since {new.info.derived_from}"))
    click.echo(printable(f"{sum(finished.values())}/{len(planned)} passed in the new run, {new.path}"))
    return int(not planned <= finished.keys())
