"""`kbench workflow`."""

from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import click

if TYPE_CHECKING:
    from pytest_kbench.cli.original.workflow_steps import Workflow

_PATH = click.Path(path_type=Path)


@click.group()
@click.option("--benchmark", envvar="KBENCH_BENCHMARK", show_envvar=True, default="", help="Which to run.")
@click.option("--inputs", envvar="KBENCH_INPUTS", show_envvar=True, default="{}", help="Its inputs, as JSON.")
def workflow(benchmark: str, inputs: str) -> None:
    """The steps of the eval-*.yml GitHub workflows."""


def _chosen() -> "Workflow":
    from pytest_kbench.cli.original.workflow_steps import Workflow

    group = click.get_current_context().parent
    assert group
    return Workflow(group.params["benchmark"], group.params["inputs"])


@workflow.command()
@click.option("--manifest", type=_PATH, help="Write the instances of each shard to this JSON file.")
def plan(manifest: Path | None) -> None:
    """Check the inputs, and print the shard matrix as job outputs."""
    from pytest_kbench.system.files import write_json

    outputs, shards = _chosen().plan()
    if manifest:
        manifest.parent.mkdir(parents=True, exist_ok=True)
        write_json(manifest, shards)
    for name, value in outputs.items():
        click.echo(f"{name}={value}")


@workflow.command()
@click.argument("part", metavar="I/N")
@click.option("--run-dir", type=_PATH, required=True, help="A new folder for the shard.")
def shard(part: str, run_dir: Path) -> int:
    """Run one shard. Exits with 2 if trials are missing or ended in an error, and with 0 on a low score."""
    return 0 if _chosen().run_shard(part, run_dir) else 2


@workflow.command()
@click.argument("shards", type=_PATH, metavar="DIR")
@click.option("--output", type=_PATH, required=True, help="A new folder for the run and its report.html.")
@click.option("--summary", type=click.File("ab"), help="Append the Markdown report to this file.")
def merge(shards: Path, output: Path, summary: BinaryIO | None) -> int:
    """Merge the shards, and write the reports. Exits as the gate says, else with 2 if the run is not whole."""
    from pytest_kbench.cli.merging import merge
    from pytest_kbench.cli.original.benchmark_run import is_whole
    from pytest_kbench.cli.output import write_output
    from pytest_kbench.reports.functions import gate_run, render_report
    from pytest_kbench.system.text import printable

    chosen = _chosen()
    gaps = [gap for merged in merge([shards], output) for gap in merged.gaps]
    write_output(render_report([output], format="html"), output / "report.html")
    if summary:
        summary.writelines(render_report([output], format="markdown"))
    code, lines = 2 if gaps else 0, gaps
    if chosen.min_pass_rate is None and chosen.baseline is None:
        write_output(render_report([output], format="terminal"))
        code = code if is_whole(output) else 2
    else:
        decision = gate_run(output, min_pass_rate=chosen.min_pass_rate, baseline=chosen.baseline)
        code, lines = decision.exit_code or code, [*gaps, *decision.lines]
    for line in lines:
        click.echo(printable(line))
    return code
