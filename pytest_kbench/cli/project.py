"""`kbench init` and `kbench doctor`"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from pytest_kbench.cli.output import print_json, text_or_json
from pytest_kbench.system.text import printable

if TYPE_CHECKING:
    from pytest_kbench.project.doctor import Finding


@click.command()
@click.option("--blank", is_flag=True, help="Make the folders, and no example.")
@click.option(
    "--force", is_flag=True, help="Write the example even beside your scenarios, replacing its files."
)
def init(blank: bool, force: bool) -> None:
    """Make evals/ in this folder, with an example that `kbench eval` passes with no key."""
    from pytest_kbench.project.doctor import examine
    from pytest_kbench.project.init import start_project

    started = start_project(blank=blank, force=force)
    for name in (*(f"{folder}/" for folder in started.directories_created), *started.files_written):
        click.echo(f"wrote {name}")
    if started.example_already_existed and not force:
        click.echo("There are scenarios already, so no example was written. --force writes it.")
    if started.provider:
        click.echo(
            f"Your {started.provider} key is set, so the scenario `triage` makes two short paid calls."
        )
    click.echo()
    _show(examine(offline=True, programs=False))
    click.echo("\nNext: " + ("write a scenario, then run `kbench eval`." if blank else "kbench eval"))


@click.command()
@click.option(
    "--model", "models", multiple=True, metavar="PROVIDER/NAME", help="Call this model. Repeatable."
)
@click.option("--offline", is_flag=True, help="Call no provider, even one that has a key.")
@text_or_json
def doctor(models: tuple[str, ...], offline: bool, format: str) -> int:
    """Check the scenarios, keys, tracing, sandboxes and harnesses, and say how to fix each.

    A small agent calls a scripted model through the gateway, and then each provider that has a key, for a
    few tokens. The exit code is 1 if something is broken. What is merely not set up gives 0.
    """
    from pytest_kbench.project.doctor import examine, verdict

    if models and offline:
        raise click.UsageError("--model makes a call, which --offline forbids. Give one of the two.")
    findings = examine(models=models, offline=offline)
    result = verdict(findings)
    if format == "json":
        print_json(result)
    else:
        _show(findings)
        click.echo("\nReady." if result["ready"] else f"\nTo fix: {', '.join(result['hard_failures'])}.")
    return 0 if result["ready"] else 1


def _show(findings: Sequence["Finding"]) -> None:
    width = max(len(finding.name) for finding in findings)
    for finding in findings:
        mark = "ok" if finding.ok else "FAIL" if finding.hard else "--"
        detail = finding.detail.replace("\n", "\n" + " " * (width + 8))
        click.echo(printable(f"{mark:4}  {finding.name:{width}}  {detail}"))
