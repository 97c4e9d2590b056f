"""`kbench merge`."""

import os
import pkgutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import click

from pytest_kbench.engine.catalog import pytest_kbench_benchmarks
from pytest_kbench.harbor.job import is_job, read_job
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.settings import Settings
from pytest_kbench.runs.merge import Merge, Merged, import_jobs
from pytest_kbench.runs.store import RunDirectory, refuse_used
from pytest_kbench.system.text import printable


def merge_runs(folders: Sequence[Path], out: Path) -> list[Merged]:
    """One run, or one for each harness and model if the shards ran several."""
    out = out.absolute()
    refuse_used(out)
    found = list(dict.fromkeys(part for folder in folders for part in _parts_below(folder)))
    jobs = [part for part in found if is_job(part)]
    if jobs and len(jobs) < len(found):
        raise UsageError(f"{jobs[0]} is a Harbor job and the rest are not. Import it on its own.")
    if jobs:
        merged = [import_jobs([read_job(job) for job in jobs], out)]
    else:
        merges = {
            name: Merge(parts) for name, parts in _by_run([RunDirectory.open(p) for p in found]).items()
        }
        merged = [each.write(out / name) for name, each in merges.items()]
    for each in merged:
        run, extra = each.run, None
        if not jobs and (factory := pytest_kbench_benchmarks().get(run.info.benchmark)):
            extra = pkgutil.resolve_name(factory)(Settings()).finish(run.info, run.results(), run.path)
        run.rebuild(extra)
    return merged


def _parts_below(folder: Path) -> list[Path]:
    parts = []
    for path, folders, files in os.walk(folder.resolve()):
        folders.sort()
        if "run.json" in files or is_job(Path(path)):
            parts.append(Path(path))
            folders.clear()
    if not parts:
        raise UsageError(f"{folder} holds no run directory and no Harbor job.")
    return parts


def _by_run(parts: list[RunDirectory]) -> dict[str, list[RunDirectory]]:
    """By subfolder. Different runs belong together only if one command line asked for them all."""
    groups = defaultdict(list)
    for part in parts:
        groups[part.info.benchmark, part.info.label].append(part)
    asked = {
        str([part.info.options.get(name) for name in ("benchmark", "harness", "model")]) for part in parts
    }
    named = {group[0].path.name: group for group in groups.values()}
    return named if len(asked) == 1 and 1 < len(groups) == len(named) else {"": parts}


@click.command()
@click.argument("folders", nargs=-1, required=True, metavar="DIR...", type=click.Path(path_type=Path))
@click.option(
    "-o", "--output", required=True, type=click.Path(path_type=Path), help="A new folder for the run."
)
def merge(folders: tuple[Path, ...], output: Path) -> int:
    """Join the shards below each DIR into one run, or import Harbor job folders.

    A shard that was run again replaces the old one. Exits with 2 if shards or trials are missing; the run is
    written all the same, and `pytest --kbench-resume` can finish it.
    """

    merged = merge_runs(folders, output)
    for each in merged:
        for line in (*each.notes, *each.gaps):
            click.echo(printable(line), err=True)
        click.echo(each.run.path)
    return 2 if any(each.gaps for each in merged) else 0
