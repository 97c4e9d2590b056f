"""`kbench audit`."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pytest_kbench.cli.passing import passed_to_pytest
from pytest_kbench.system.text import printable

if TYPE_CHECKING:
    from pytest_kbench.runs.audit import Audit

_LISTED = 20
_UNDECIDED = 10


@click.command()
@click.option("--benchmark", required=True, metavar="NAME", help="swe, tb2, tau or one of your own.")
@click.option("--dataset", metavar="NAME|PATH", help="Default: the benchmark's sample.")
@click.option(
    "--attempts", type=click.IntRange(1, 1000), default=3, show_default=True, help="Tries of the oracle."
)
@click.option("--instance", multiple=True, metavar="GLOB", help="Only these instances.")
@click.option("--sandbox", metavar="NAME", help="As --kbench-sandbox.")
@click.option("--option", multiple=True, metavar="KEY=VALUE", help="As --kbench-option.")
@click.option("--run-dir", type=Path, metavar="DIR", help="For both runs. Default: below .kbench/audits.")
@click.option(
    "-o",
    "--output",
    type=Path,
    metavar="FILE",
    default="kbench-audit.json",
    show_default=True,
    help="The findings.",
)
@passed_to_pytest
def audit(
    attempts: int, run_dir: Path | None, output: Path, pytest_args: tuple[str, ...], **options: Any
) -> int:
    """List the instances of a dataset that are broken, flaky or free.

    Runs the oracle several times, and nop once. --kbench-exclude=FILE leaves out what was found.
    Exits with 0 if all are sound, 1 if some are not, and 10 if errors leave that open.
    """
    from pytest_kbench.cli.auditing import run_audit
    from pytest_kbench.runs.audit import FAULTS

    found, folder = run_audit(options, pytest_args, attempts=attempts, output=output, folder=run_dir)
    click.echo(printable("\n".join(_lines(found, output))))
    click.echo(printable(f"runs: {folder}"))
    return 1 if found.having(*FAULTS) else _UNDECIDED if found.having("unchecked") else 0


def _lines(found: "Audit", output: Path) -> Iterator[str]:
    from pytest_kbench.runs.audit import FAULTS

    size = found.dataset.size if found.dataset else len(found.instances)
    name = found.dataset.name if found.dataset else ""
    yield f"\naudit of {found.benchmark} {name}: {len(found.instances)} of {size} instances"
    yield f"sound: {len(found.having('sound'))}"
    for finding in (*FAULTS, "unchecked"):
        ids = found.having(finding)
        yield f"{finding}: {len(ids)}"
        yield from (f"  {id}: {found.instances[id].reason}" for id in ids[:_LISTED])
        if len(ids) > _LISTED:
            yield f"  and {len(ids) - _LISTED} more"
    if floor := found.floor():
        yield f"floor: doing nothing passes {floor.passed} of {floor.of} ({floor.rate:.0%})"
    yield f"findings: {output}"
    if faults := found.having(*FAULTS):
        yield f"leave those {len(faults)} out with --kbench-exclude={shlex.quote(str(output))}"
