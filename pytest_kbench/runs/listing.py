"""Finding runs: by path, by id, or the latest."""

import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast

from pytest_kbench.records.base import timestamp
from pytest_kbench.records.errors import UsageError, choices
from pytest_kbench.records.run import FORMAT_VERSION, RunInfo
from pytest_kbench.records.summary import Summary
from pytest_kbench.runs.scorecard import Scorecard, own_score
from pytest_kbench.runs.store import DEFAULT_RUNS, RunDirectory
from pytest_kbench.runs.summary import summarize
from pytest_kbench.system.files import parse_json

Reference = str | os.PathLike[str]
"""A run directory, the folder of a session with several runs, or the name of either in `.kbench/runs`."""


def find_runs(reference: Reference | None = None, *, root: Path = Path()) -> list[RunDirectory]:
    """The runs that `reference` names, by default those of the latest session. `root` is the project."""
    home = root / DEFAULT_RUNS
    if reference is None:
        sessions = [
            (_started(run), session) for session in _subfolders(home) for run in _run_folders(session)
        ]
        if not sessions:
            raise UsageError(f"there is no run in {home}. Name a run directory, or make a run first.")
        folder = max(sessions)[1]
    else:
        folder = root / os.path.expanduser(reference)
        if not folder.exists():
            folder = home / reference
        if not folder.exists():
            known = [path.name for path in reversed(_subfolders(home))]
            hint = f", and {home} has no such run. {choices(str(reference), known, most=5)}" if known else "."
            raise UsageError(f"{root / reference} does not exist{hint}")
        if is_file_of_run(folder):
            folder = folder.parent
    return sorted(map(_open, _run_folders(folder) or [folder]), key=_place_in_session)


def is_file_of_run(path: Path) -> bool:
    """Any `run.json` is: it makes its folder a run directory."""
    return path.name == "run.json" or (path.name == "summary.json" and _is_run(path.parent))


def list_runs(folder: Path = DEFAULT_RUNS) -> tuple[list[tuple[RunDirectory, Summary]], list[str]]:
    """The runs in `folder` with their summaries, newest first, and why any others cannot be read."""
    runs, problems = [], []
    sessions = [folder] if _is_run(folder) else _subfolders(folder)
    for path in (path for session in sessions for path in _run_folders(session)):
        try:
            runs.append(_open(path))
        except UsageError as error:
            problems.append(str(error))
    runs.sort(key=lambda run: run.info.started_at, reverse=True)
    return [(run, read_summary(run)) for run in runs], problems


def with_benchmark_result(summary: Summary, run: RunDirectory) -> Summary:
    """Adds the one part of the stored summary that the results cannot give again."""
    result = _stored_summary(run).get("benchmarkResult")
    return {**summary, "benchmarkResult": result} if isinstance(result, dict) else summary


def read_scorecard(run: RunDirectory) -> Scorecard:
    card = Scorecard(run.info, run.results())
    card.own_score = own_score(_stored_summary(run).get("benchmarkResult"))
    return card


def read_summary(run: RunDirectory) -> Summary:
    stored = _stored_summary(run)
    if run.info.ended_at and stored.keys() >= summarize(run.info, ()).keys():
        return cast(Summary, stored)
    return with_benchmark_result(summarize(run.info, run.results()), run)


def _stored_summary(run: RunDirectory) -> dict[str, Any]:
    try:
        stored = parse_json((run.path / "summary.json").read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        run.damaged["summary.json"] = str(error)
        return {}
    return stored if isinstance(stored, dict) else {}


def _open(folder: Path) -> RunDirectory:
    """Where `run.json` is lost or damaged, the results still say much of what it did."""
    try:
        return RunDirectory.open(folder)
    except UsageError as error:
        if (folder / "run.json").exists() and error.__cause__ is None:
            raise  # a newer format
        run = RunDirectory(folder.absolute(), RunInfo(run_id="", benchmark="", harness="", started_at=""))
        if (first := next(run.results(), None)) is None:
            raise
    run.info = RunInfo(
        format_version=FORMAT_VERSION,
        run_id=run.path.name,
        **first.model_dump(include={"benchmark", "harness", "model", "started_at"}, by_alias=False),
        oracle=first.harness == "oracle",
    )
    run.damaged["run.json"] = "lost or unreadable, so the dataset and the planned trials are unknown"
    return run


def _place_in_session(run: RunDirectory) -> list[int]:
    """The order of the command line, since later runs are compared with the first."""
    info, places = run.info, []
    chosen = {"benchmark": info.benchmark, "harness": info.harness_name, "model": info.model}
    for option, value in chosen.items():
        given = info.options.get(option) or ()
        matches = (place for place, name in enumerate(given) if value in (name, os.path.basename(name)))
        places.append(next(matches, len(given)))
    return places


def _started(folder: Path) -> str:
    try:
        return str(parse_json((folder / "run.json").read_bytes())["startedAt"])
    except (OSError, ValueError, KeyError, TypeError):
        return timestamp(datetime.fromtimestamp(folder.stat().st_mtime, UTC))


def _is_run(folder: Path) -> bool:
    return (folder / "run.json").exists() or (folder / "instances").is_dir()


def _run_folders(session: Path) -> list[Path]:
    return [session] if _is_run(session) else list(filter(_is_run, _subfolders(session)))


def _subfolders(folder: Path) -> list[Path]:
    return sorted(filter(Path.is_dir, folder.iterdir())) if folder.is_dir() else []
