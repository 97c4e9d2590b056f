"""`kbench harness`."""

import click

from pytest_kbench.cli.arguments import BENCHMARKS, flag
from pytest_kbench.cli.output import print_json

_HARNESS = flag("--harness", "name", metavar="NAME", required=True, help="From `kbench harness list`.")


@click.group()
def harness() -> None:
    """List the built-in harnesses, and check one."""


@harness.command("list")
def list_harnesses() -> None:
    """Print each harness: id, kind, benchmarks and description, separated by tabs."""
    from pytest_kbench.project.descriptors import DESCRIPTORS

    for known in DESCRIPTORS.values():
        click.echo("\t".join((known.id, known.kind, ",".join(known.benchmarks), known.description)))


@harness.command()
@_HARNESS
def probe(name: str) -> None:
    """Print, as JSON, whether the harness can run here. Exits with 0 either way: read `probe.ok`."""
    from pytest_kbench.project import descriptors

    print_json(descriptors.probe(name))


@harness.command()
@_HARNESS
@flag("--benchmark", metavar="swe|tb2|tau|sae", kind=BENCHMARKS, required=True, help="The benchmark to fit.")
def validate(name: str, benchmark: str) -> int:
    """Print, as JSON, whether the harness fits the benchmark. Exits with 2 if it does not."""
    from pytest_kbench.project import descriptors

    report = descriptors.validate(name, benchmark)
    print_json(report)
    return 0 if report["validation"]["ok"] else 2
