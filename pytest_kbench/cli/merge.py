"""`kbench merge`."""

import contextlib
import dataclasses
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import click

from pytest_kbench.engine.catalog import Catalog
from pytest_kbench.engine.state import Engine
from pytest_kbench.harbor.job import is_job, read_job
from pytest_kbench.project.launch import in_project
from pytest_kbench.records.benchmark import Benchmark
from pytest_kbench.records.errors import UsageError
from pytest_kbench.runs.listing import list_runs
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
        imported = import_jobs([read_job(job) for job in jobs], out)
        imported.run.rebuild()
        return [imported]
    groups = _by_run([RunDirectory.open(part) for part in found])
    return in_project(lambda engine: _merged(engine, groups, out), optional=True)


def _merged(engine: Engine, groups: dict[str, list[RunDirectory]], out: Path) -> list[Merged]:
    checked = [(name, Merge(parts), _benchmark_of(parts, engine)) for name, parts in groups.items()]
    merged = []
    for name, merge, benchmark in checked:
        merged.append(whole := merge.write(out / name))
        run = whole.run
        run.rebuild(benchmark.finish(run.info, run.results(), run.path) if benchmark else None)
    return merged


def _benchmark_of(parts: Sequence[RunDirectory], engine: Engine) -> Benchmark | None:
    """As the shards had it. It gives the run its own score, on which a gate decides."""
    info = parts[0].info
    options = dict(option.split("=", 1) for option in info.options.get("option", ()))
    settings = dataclasses.replace(engine.settings, options=options, dataset=info.options.get("dataset"))
    catalog = Catalog(engine.config, settings, engine.models.standing_env)
    if info.benchmark not in catalog.names("benchmark"):
        if any("benchmarkResult" in summary for part in parts for _, summary in list_runs(part.path)[0]):
            raise UsageError(
                f"{info.benchmark} adds its own figures to a run, and no plugin here has that benchmark. "
                "Merge in the project whose conftest.py has it."
            )
        return None
    benchmark = catalog.benchmark(info.benchmark)
    # A plugin may count on `load` having run. Ours do not, and would download their dataset.
    if not type(benchmark).__module__.startswith("pytest_kbench."):
        with contextlib.suppress(UsageError, OSError):  # the dataset may be on the shards' machines alone
            benchmark.load(settings.dataset)
    return benchmark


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

    A shard that was run again replaces the old one. If shards or trials are missing, the run is
    written all the same, and `pytest --kbench-resume` can finish it.
    """

    merged = merge_runs(folders, output)
    for each in merged:
        for line in (*each.notes, *each.gaps):
            click.echo(printable(line), err=True)
        click.echo(each.run.path)
    return 2 if any(each.gaps for each in merged) else 0
