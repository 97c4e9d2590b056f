"""Finding the instances of a dataset that say nothing about an agent."""

import os
from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_kbench.plugin import ENGINE
from pytest_kbench.project.launch import TrialOptions, launch
from pytest_kbench.records.base import timestamp
from pytest_kbench.records.errors import UsageError
from pytest_kbench.runs.audit import Audit, audit_of, read_audit
from pytest_kbench.runs.store import RunDirectory
from pytest_kbench.system.files import write_json

# A project's defaults for scoring its agent must not stop or thin out the controls.
_NO_DEFAULTS = ("exclude", "min_pass_rate", "baseline", "stop_early", "resume", "shard")


def run_audit(
    options: TrialOptions, extra: Sequence[str], *, attempts: int, output: Path, folder: Path | None = None
) -> tuple[Audit, Path]:
    """Run `oracle` `attempts` times and `nop` once, and write `output`. Also returns the folder of both runs."""
    _check_writable(output)
    stamp = timestamp().replace(":", "-").replace(".", "-")
    folder = folder or Path(".kbench/audits", f"audit-{stamp}")
    extra = ["--tb=no", "-rN", *(f"--override-ini=kbench_{name}=" for name in _NO_DEFAULTS), *extra]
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
