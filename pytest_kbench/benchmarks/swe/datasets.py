"""Listing the instances of a name or a path. A listing keeps each row's place, not the row."""

import dataclasses
import functools
import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

from pytest_kbench.benchmarks.swe.other_parsers import why_unreadable
from pytest_kbench.benchmarks.swe.problem import Problem, problem_of_row, tree_of
from pytest_kbench.benchmarks.swe.rows import Row, read_rows
from pytest_kbench.benchmarks.swe.scripts import harbor_script
from pytest_kbench.harbor.task import SEPARATE, HarborTask, expand_variables, script_folder
from pytest_kbench.harbor.task_toml import read_text
from pytest_kbench.records.benchmark import Instance, Trial
from pytest_kbench.records.errors import TrialError, UsageError

_VERIFIED_DIFFICULTY = {
    "<15 min fix": "easy",
    "15 min - 1 hour": "medium",
    "1-4 hours": "hard",
    ">4 hours": "hard",
}


def list_rows(file: Path, root: Path) -> tuple[list[Instance], list[Path]]:
    """The instances, and the paths that they are made of."""
    instances = []
    trees: dict[str, Path] = {}
    numbers: dict[str, int] = {}
    for place, row in read_rows(file):
        if problem := row.why_it_cannot_run() or why_unreadable(row):
            raise UsageError(f"{place}: {problem.rstrip('.')}.")
        if (first := numbers.setdefault(row.instance_id, place.number)) != place.number:
            raise UsageError(
                f"{place}: instance_id {row.instance_id!r} is also used at {first}. Give each row its own."
            )
        if row.repo_path and row.repo_path not in trees:
            tree = trees[row.repo_path] = tree_of(place, row)
            if not os.path.isdir(tree):
                raise UsageError(
                    f"{place}: repo_path: {tree} is not a folder. Give it relative to this file."
                )
        instances.append(
            instance_of(row, functools.partial(problem_of_row, place), in_image=not row.repo_path)
        )
    # A checkout, or a folder that holds the project, changes as people work: it cannot identify a dataset.
    fixed = [
        tree
        for tree in dict.fromkeys(trees.values())
        if not ((tree / ".git").exists() or root.is_relative_to(tree) or file.is_relative_to(tree))
    ]
    return instances, [file, *fixed]


def instance_of(
    row: Row, load: Callable[[Trial], Problem], *, in_image: bool, timeout_s: float | None = None
) -> Instance:
    difficulty = _VERIFIED_DIFFICULTY.get(row.difficulty, row.difficulty.lower())
    return Instance(
        id=row.instance_id,
        tags=tuple(map(sys.intern, row.tags)),
        labels=_labels(row.repo, difficulty),
        requires="image" if in_image else "nothing",
        timeout_s=timeout_s,
        data=load,
    )


@functools.cache
def _labels(repo: str, difficulty: str) -> dict[str, str]:
    return {name: value for name, value in (("repo", repo), ("difficulty", difficulty)) if value}


_ROW = "tests/config.json"
_TESTS_FOLDER = re.compile(r"(?<![\w.])/tests\b")
"""Not the repository's own `./tests` or `a/tests`."""


def task_instance(task: HarborTask) -> Instance:
    row = _row_of(task)
    if problem := why_unreadable(row):
        raise UsageError(f"{task.folder / _ROW}: {problem}")
    load = functools.partial(_problem, task)
    return instance_of(row, load, in_image=True, timeout_s=task.config.agent.timeout_sec)


def _row_of(task: HarborTask) -> Row:
    if not (task.folder / _ROW).is_file():
        raise UsageError(
            f"{task.folder} has no {_ROW} with a SWE-bench row. Run other Harbor tasks with "
            "--kbench-benchmark=tb2."
        )
    rows = [row for _, row in read_rows(task.folder / _ROW)]
    if len(rows) != 1:
        raise UsageError(f"{task.folder / _ROW} must hold one row, not {len(rows)}.")
    return rows[0]


def _problem(task: HarborTask, trial: Trial) -> Problem:
    config = task.config
    only_in_tb2 = {"a health check": config.environment.healthcheck, SEPARATE: config.verifier.is_separate}
    if unsupported := [*task.unsupported, *(feature for feature, asked in only_in_tb2.items() if asked)]:
        message = f"the task needs {', '.join(unsupported)}, which swe does not run"
        raise TrialError(message, status="unsupported_capability", kind="unsupported_capability")
    script = harbor_script(read_text(task.folder / "tests/test.sh"))
    files: dict[str, Path | bytes] = {}
    if _TESTS_FOLDER.search(script.text()):
        files["/tests"] = script_folder(task.folder / "tests/test.sh", lambda: trial.scratch).path
        # The code under test can read this file.
        carried = json.loads(read_text(task.folder / _ROW))
        files[f"/{_ROW}"] = json.dumps(carried | {"patch": "", "hints_text": ""}).encode()
    return Problem(
        row=_row_of(task),
        instruction=task.instruction,
        spec=dataclasses.replace(
            task.sandbox_spec(trial.settings),
            folders=("/logs/agent", "/logs/verifier", "/logs/artifacts"),
            env=expand_variables(config.environment.env, trial.files.add_secret),
        ),
        script=script,
        agent_user=config.agent.user,
        test_user=config.verifier.user,
        test_timeout_s=config.verifier.timeout_sec,
        test_env=expand_variables(config.verifier.env, trial.files.add_secret),
        test_files=files,
    )
