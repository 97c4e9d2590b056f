"""Listing the instances of a name or a path. A listing keeps each row's place, not the row."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path

from pytest_kbench.benchmarks.swe.other_parsers import why_unreadable
from pytest_kbench.benchmarks.swe.problem import Problem, problem_of_row, tree_of
from pytest_kbench.benchmarks.swe.rows import Row, read_rows
from pytest_kbench.records.benchmark import Instance, Trial
from pytest_kbench.records.errors import UsageError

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
