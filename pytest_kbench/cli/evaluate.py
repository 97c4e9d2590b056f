"""`kbench eval`"""

import os
from pathlib import Path

import click

from pytest_kbench.cli.arguments import passed_to_pytest
from pytest_kbench.cli.output import print_json, text_format, write_output


@click.command("eval")
@click.option(
    "--scenario-dir", type=click.Path(path_type=Path), help="Default: evals/scenarios, else .kensa/scenarios."
)
@click.option("-s", "--scenario-id", "ids", multiple=True, metavar="ID", help="Only this one. Repeatable.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="The agent's limit in a trial.",
)
@click.option("--model", metavar="PROVIDER/NAME", help="The judge's model.")
@click.option("--dry-run", is_flag=True, help="Validate and list the trials, and run none.")
@text_format
@passed_to_pytest
def evaluate(
    scenario_dir: Path | None,
    ids: tuple[str, ...],
    timeout: float | None,
    model: str | None,
    dry_run: bool,
    format: str,
    pytest_args: tuple[str, ...],
) -> int:
    """Run and grade this project's scenarios, and write a page about the run.

    The exit code is pytest's: 0 if every trial passes, else 1. With a gate it is the gate's.
    """
    from pytest_kbench.project.evaluation import scenario_folder, trial_options, write_page
    from pytest_kbench.project.launch import launch
    from pytest_kbench.reports.functions import render_report
    from pytest_kbench.runs.listing import find_runs

    if dry_run and format != "terminal":
        raise click.UsageError(f"--dry-run gives no results to write as {format}. Leave --format out.")
    options = trial_options(scenario_folder(scenario_dir), ids, timeout_s=timeout, judge=model)
    listing = ("--collect-only", "-q") if dry_run else ()
    done = launch(options, (*listing, *pytest_args), quiet=format != "terminal")
    # Where stdout is for a program, pytest's account and a gate's verdict still reach the log.
    click.echo(done.output, err=True, nl=False)
    if done.folder:
        if format == "json":
            print_json([result.to_json() for run in find_runs(done.folder) for result in run.results()])
        elif format == "markdown":
            write_output(render_report([done.folder], format="markdown"))
        page = click.format_filename(os.path.relpath(write_page(done.folder)))
        click.echo(f"Report: {page}", err=format != "terminal")
    return done.exit_code
