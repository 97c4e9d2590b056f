"""From a client's arguments to files, none of them outside the project, which is the current folder."""

import contextlib
import os
import re
from pathlib import Path

from pytest_kbench.benchmarks.scenarios.scenario import read_scenario
from pytest_kbench.checks.rubric import yaml_files
from pytest_kbench.mcp.refusals import Refusal, refusing_as
from pytest_kbench.project.evaluation import default_folder, scenario_files, scenario_folder
from pytest_kbench.records.errors import UsageError, choices
from pytest_kbench.runs.listing import find_runs
from pytest_kbench.runs.store import DEFAULT_RUNS, RunDirectory

# The second part names one of the runs of a session.
_RUN_ID = re.compile(r"(?!\.)[\w.-]{1,200}(/(?!\.)[^/\0]{1,200})?")


def is_inside(path: str | Path) -> bool:
    return "\0" not in str(path) and Path(os.path.realpath(path)).is_relative_to(Path.cwd())


def inside(path: str | Path) -> Path:
    if not is_inside(path):
        raise Refusal("path_escape", f"{str(path)!r} leads outside the project, {Path.cwd()}.")
    return Path(path)


def wholly_inside(folder: str | Path) -> Path:
    """`folder`, if no link at any depth leads out of the project."""
    waiting, seen = [str(inside(folder))], set()
    while waiting:
        if (real := os.path.realpath(waiting.pop())) not in seen and os.path.isdir(real):
            seen.add(real)
            with os.scandir(real) as entries:
                for entry in entries:
                    if entry.is_symlink():
                        inside(entry.path)
                    waiting += [entry.path] if entry.is_dir() else []
    return Path(folder)


def scenarios_at(given: str | None) -> Path:
    """The scenarios' folder or file, once every file that they read is known to be inside."""
    path = inside(given or default_folder())
    with refusing_as("scenario_invalid"):
        path = scenario_folder(path if given else None)
        files = scenario_files(path)
    for file in map(inside, files):
        with contextlib.suppress(UsageError):  # the run reports the faults of all files at once
            scenario = read_scenario(file)
            inside(os.path.normpath(file.parent / (scenario.dataset or "")))
            if scenario.judge:
                judge_files(file.parent)
    return path


def judge_files(scenarios: Path) -> list[Path]:
    return list(map(inside, yaml_files(inside(scenarios.absolute().parent / "judges"))))


def runs_of(run_id: str | None) -> tuple[str, list[RunDirectory]]:
    """The id and the runs of a session in `.kbench/runs`, by default the latest."""
    home = inside(DEFAULT_RUNS).absolute()
    with refusing_as("run_not_found"):
        run_id = run_id or find_runs()[0].path.relative_to(home).parts[0]
        if not _RUN_ID.fullmatch(run_id):
            raise Refusal("invalid_run_id", f"{run_id[:200]!r} is not the id of a run.")
        if not inside(home / run_id).is_dir():
            known = sorted((path.name for path in home.glob("*")), reverse=True)
            raise UsageError(f"there is no run {run_id!r}. {choices(run_id, known, most=5)}")
        return run_id, find_runs(wholly_inside(home / run_id))
