"""`kbench generate`"""

import shlex
from pathlib import Path

import click

from pytest_kbench.system.text import printable

_FOLDER = click.Path(path_type=Path)


@click.command()
@click.option("--run-id", metavar="RUN", help="The run to learn from. Default: the latest.")
@click.option(
    "--trace",
    "traces",
    multiple=True,
    metavar="ID|FILE",
    help="Only this instance of the run, or this span file. Repeatable.",
)
@click.option("-n", "--count", type=click.IntRange(1, 20), default=3, show_default=True, help="How many.")
@click.option("--model", metavar="PROVIDER/NAME", help="The writer. Default: the judge's model.")
@click.option("--dry-run", is_flag=True, help="Print the scenarios, and write none.")
@click.option("--force", is_flag=True, help="Replace a file of the same name.")
@click.option("--scenario-dir", type=_FOLDER, help="Where they go. Default: the project's scenarios.")
@click.option("--source-scenario-dir", type=_FOLDER, help="The scenarios that the trials came from.")
@click.option(
    "--run-command",
    "commands",
    multiple=True,
    metavar="'PROGRAM ARGS'",
    help="The agent. Default: the one that each trial used. Repeatable.",
)
def generate(
    run_id: str | None,
    traces: tuple[str, ...],
    count: int,
    model: str | None,
    dry_run: bool,
    force: bool,
    scenario_dir: Path | None,
    source_scenario_dir: Path | None,
    commands: tuple[str, ...],
) -> int:
    """Have a model write new scenarios from stored trials.

    Each is validated before it is written. The model writes inputs and checks, never a command. The exit
    code is 1 if no scenario was usable.
    """
    from pytest_kbench.project.evaluation import default_folder
    from pytest_kbench.project.generation import chosen_trials, propose

    agents = list(map(_words, commands))
    target = scenario_dir or default_folder()
    proposal = propose(
        chosen_trials(run_id, traces),
        count=count,
        model=model,
        target=target,
        source=source_scenario_dir,
        commands=agents,
        force=force,
    )
    for problem in proposal.problems:
        click.echo(printable(f"left out {problem}"), err=True)
    if dry_run:
        click.echo(printable("".join(f"---\n{text}" for text in proposal.files.values())), nl=False)
    else:
        proposal.write()
        for file in proposal.files:
            click.echo(printable(f"wrote {file}"))
    if len(proposal.files) < count:
        click.echo(f"warning: {len(proposal.files)} of {count} scenarios are usable.", err=True)
    if proposal.files and not dry_run:
        click.echo("A model wrote these. Read them before `kbench eval` gives their input to your agent.")
    return 0 if proposal.files else 1


def _words(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError:
        words = []
    if not words:
        raise click.UsageError(f"--run-command takes a line such as 'python agent.py', not {command!r}.")
    return words
