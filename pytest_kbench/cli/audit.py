"""`kbench audit`."""

import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import pytest

from pytest_kbench.cli.arguments import passed_to_pytest
from pytest_kbench.engine.state import ENGINE
from pytest_kbench.project.launch import TrialOptions, launch, without_defaults
from pytest_kbench.records.base import id_stamp
from pytest_kbench.records.errors import UsageError
from pytest_kbench.runs.audit import FAULTS, Audit, audit_of, read_audit
from pytest_kbench.runs.store import RunDirectory
from pytest_kbench.system.files import write_json
from pytest_kbench.system.text import printable

_LISTED = 20
_UNDECIDED = 10


@click.command()
@click.option("--benchmark", required=True, metavar="NAME", help="swe, tb2, tau, tau2 or one of your own.")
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
    """

    found, folder = run_audit(options, pytest_args, attempts=attempts, output=output, folder=run_dir)
    click.echo(printable("\n".join(_lines(found, output))))
    click.echo(printable(f"runs: {folder}"))
    return 1 if found.having(*FAULTS) else _UNDECIDED if found.having("unchecked") else 0


def _lines(found: Audit, output: Path) -> Iterator[str]:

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


# A project's defaults for scoring its agent must not stop or thin out the controls.
_NO_DEFAULTS = (
    "exclude",
    "min_pass_rate",
    "min_metric",
    "max_metric",
    "baseline",
    "stop_early",
    "sequential",
    "sample",
    "history",
    "resume",
    "shard",
)


def run_audit(
    options: TrialOptions, extra: Sequence[str], *, attempts: int, output: Path, folder: Path | None = None
) -> tuple[Audit, Path]:
    """Run `oracle` `attempts` times and `nop` once, and write `output`. Also returns the folder of both runs."""
    _check_writable(output)
    folder = folder or Path(".kbench/audits", f"audit-{id_stamp()}")
    extra = ["--tb=no", "-rN", *without_defaults(*_NO_DEFAULTS), *extra]
    runs = []
    for harness, times in (("oracle", attempts), ("nop", 1)):
        launched = launch(
            {**options, "harness": harness, "attempts": times, "run_dir": folder / harness},
            extra,
            plugins=[_OnlyRepeatable()],
        )
        found = RunDirectory.open_all(launched.folder) if launched.folder else []
        if [run.info.harness for run in found] != [harness]:
            raise UsageError(
                f"an audit needs one run of {harness}, and pytest made {len(found)}. See its output above."
            )
        runs += found
    oracle, nop = runs
    audit = audit_of(oracle.info, oracle.results(), nop.results())
    try:
        write_json(output, audit.to_json())
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}. The runs are in {folder}.") from error
    return audit, folder


class _OnlyRepeatable:
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        engine = session.config.stash[ENGINE]
        for name in engine.settings.benchmarks:
            if not engine.catalog.benchmark(name).repeatable:
                raise pytest.UsageError(
                    f"{name} cannot be audited: each of its trials spends a scarce attempt."
                )


def _check_writable(output: Path) -> None:
    """Before hours are spent. An earlier audit is replaced, but no other file."""
    if output.exists():
        try:
            read_audit(output)
        except UsageError:
            raise UsageError(
                f"--output: {output} exists and is not an audit file. Choose another name."
            ) from None
    if not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise UsageError(f"--output: {output.parent} is not a folder that can be written to.")
