"""The `swe` benchmark: an issue, a repository, and hidden tests that judge the agent's diff."""

import contextlib
import dataclasses
import errno
import functools
import json
import os
import shutil
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TextIO

from pydantic import Field

from pytest_kbench.benchmarks.swe.datasets import Problem, list_rows, task_instance
from pytest_kbench.benchmarks.swe.grading import FLAGS, Grading
from pytest_kbench.benchmarks.swe.logs import RULES
from pytest_kbench.benchmarks.swe.rows import SUFFIXES
from pytest_kbench.benchmarks.swe.verifier import Verifier
from pytest_kbench.benchmarks.swe.workspace import (
    BadWorkspace,
    PatchedTree,
    StartingTree,
    apply_patch,
    take_patch,
    tree_of_folder,
    tree_of_image,
)
from pytest_kbench.records.benchmark import Benchmark, Dataset, Instance, Trial
from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.harness import Task
from pytest_kbench.records.outcome import Outcome
from pytest_kbench.records.result import Result, Verdict
from pytest_kbench.records.run import RunInfo
from pytest_kbench.records.sandbox import Command, Sandbox
from pytest_kbench.records.settings import Options, Settings
from pytest_kbench.records.status import SCORED
from pytest_kbench.runs.store import RunDirectory
from pytest_kbench.system.files import samples_dir
from pytest_kbench.system.patches import changes, to_text, without_packed_secrets
from pytest_kbench.system.scratch import scratch_folder
from pytest_kbench.system.secrets import MASK


def write_predictions(run: RunInfo, results: Iterable[Result], folder: Path) -> dict[str, Any]:
    """One file for each attempt, since the reader takes one row for each id. Returns the run's counts."""
    model = "__".join(filter(None, (run.harness_name or run.harness, run.model)))
    counts = {"resolved": 0, "officiallyResolved": 0, "emptyPatches": 0}
    files: dict[int, TextIO] = {}
    with contextlib.ExitStack() as stack:
        for result in results:
            if not result.scored:
                continue
            if result.attempt not in files:
                aside = folder / f"{_name(result.attempt)}.tmp"
                files[result.attempt] = stack.enter_context(open(aside, "w", encoding="ascii"))
            row = {"instance_id": result.instance_id, "model_name_or_path": model}
            files[result.attempt].write(json.dumps(row | {"model_patch": result.patch or ""}) + "\n")
            counts["resolved"] += result.ok
            counts["officiallyResolved"] += (
                (result.benchmark_result or {}).get("official", {}).get("resolved", 0)
            )
            counts["emptyPatches"] += not result.patch
    for attempt, file in files.items():
        os.replace(file.name, folder / _name(attempt))
    return counts | {"predictions": [_name(attempt) for attempt in sorted(files)]}


def _name(attempt: int) -> str:
    return "predictions.jsonl" if attempt == 1 else f"predictions.attempt{attempt}.jsonl"


OFFICIAL = "swebench-verified"
_GRADER_VERSION = "1"
_TREES_KEPT = 8


class SweOptions(Options):
    registry: Path | None = None
    """A Harbor registry file that says where a named dataset is."""
    test_timeout: float | None = Field(None, gt=0, allow_inf_nan=False)
    """Seconds for one run of the tests, in place of the instance's own limit."""


class Swe(Benchmark):
    grader_marks = (*FLAGS, "verifier-log")

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._options = settings.options_for("swe", SweOptions)
        self._tree_of_folder = functools.lru_cache(_TREES_KEPT)(tree_of_folder)

    @functools.cached_property
    def _controls(self) -> Path:
        stack = contextlib.ExitStack()
        weakref.finalize(self, stack.close)
        return stack.enter_context(scratch_folder())

    def load(self, dataset: str | None) -> Dataset:
        if not shutil.which("git"):
            raise UsageError("swe needs git on this machine to take the agent's diff. Install git.")
        grader = {"swe": _GRADER_VERSION, "rules": RULES}
        if self._options.test_timeout:
            grader["testTimeout"] = f"{self._options.test_timeout:g}"
        described = functools.partial(Dataset, grader=grader, metrics=())
        if dataset is None or dataset.lower() == "sample":
            instances, paths = list_rows(samples_dir() / "swe/rows.jsonl", self._settings.root)
            return described(
                name="sample", kind="sample", instances=instances, paths=(*paths,), official=OFFICIAL
            )
        path = Path(dataset)
        if path.is_file() and path.name != "task.toml":
            instances, paths = list_rows(path, self._settings.root)
            return described(name=path.name, kind="path", instances=instances, paths=(*paths,))
        if path.suffix.lower() in SUFFIXES:
            raise UsageError(f"--kbench-dataset: the file {path} does not exist.")
        from pytest_kbench.harbor.registry import open_dataset

        rows = [*path.glob("*.jsonl"), *path.glob("*.parquet")] if path.is_absolute() else []
        if rows and not any(path.glob("task.toml")) and not any(path.glob("*/task.toml")):
            raise UsageError(f"--kbench-dataset: {path} is a folder. Did you mean {min(rows)}?")
        found = open_dataset(dataset, self._settings, "swe")
        instances = [task_instance(task) for task in found.tasks]
        return described(
            name=found.name, kind=found.kind, instances=instances, paths=found.paths, digest=found.digest
        )

    def run(self, trial: Trial, stored_patch: str = "") -> Verdict:
        problem = _loaded(trial)
        row = problem.row
        timeout_s = self._settings.scaled(self._options.test_timeout or problem.test_timeout_s)
        with trial.agent_sandbox(problem.spec) as sandbox:
            if problem.tree is None:
                start = tree_of_image(sandbox, trial.scratch / "swe-start")
            else:
                start = self._tree_of_folder(problem.tree, row.base_commit, tuple(trial.private_paths))
                sandbox.put(start.tree, sandbox.workdir)
            grading = Grading(Verifier(trial, problem, start, timeout_s, self._controls))
            if complaint := _apply(sandbox, problem, start, stored_patch, of_row=False):
                message = f"the stored patch does not apply to this dataset: {complaint}"
                raise TrialError(message, status="benchmark_error", kind="bad_patch")
            trial.run_agent(
                Task(
                    instruction=problem.prompt,
                    timeout_s=trial.agent_timeout(),
                    user=problem.agent_user,
                    metadata={"repo": row.repo, "baseCommit": row.base_commit},
                    solve=functools.partial(_solve, sandbox, problem, start) if row.patch else None,
                )
            )
            try:
                patch, bulk = _take_patch(trial, problem, sandbox, start)
            except BadWorkspace as fault:
                details = {"resolved": False, "official": {"resolved": False, "rules": RULES}}
                return Verdict(
                    passed=False, reason=str(fault), failure_kind=fault.kind, details=details, patch=""
                )
        stored, left_out = without_packed_secrets(patch, trial.files.redact)
        for path in left_out:
            trial.flag("patch_file_left_out", f"{path} holds a secret, so it was graded but not stored")
        try:
            return dataclasses.replace(grading.verdict(patch, bulk), patch=stored)
        except TrialError:
            trial.files.write("artifacts/patch.diff", stored, kind="patch")  # for `kbench regrade`
            raise

    def outdated(self, instance: Instance, source: RunDirectory, before: Result) -> None:
        """A patch that no longer applies is an error of its trial."""

    def regrade(self, trial: Trial, source: RunDirectory, before: Result) -> Verdict | None:
        file = next((source.locate(file) for file in before.artifacts or () if file.kind == "patch"), None)
        was_empty = "emptyPatch" in (before.benchmark_result or {})
        if before.agent_status not in SCORED or not (file or before.patch or was_empty):
            return None
        patch = to_text(file.read_bytes()) if file else before.patch or ""
        if MASK in patch and all(flag.kind != "secret_masked" for flag in before.integrity):
            trial.flag(
                "secret_masked", f"the stored patch holds {MASK}, perhaps in place of what the agent wrote"
            )
        return self.run(trial, patch)

    def finish(self, run: RunInfo, results: Iterable[Result], folder: Path) -> Mapping[str, Any]:
        return write_predictions(run, results, folder)


def _loaded(trial: Trial) -> Problem:
    try:
        problem: Problem = trial.instance.data(trial)
        if problem.row.instance_id == trial.instance_id:
            return problem
        why = f"{problem.row.instance_id} is in its place"
    except (UsageError, OSError, StopIteration) as error:
        why = str(error)
    raise TrialError(f"the dataset changed during the run: {why}", status="benchmark_error", kind="bad_row")


def _apply(
    sandbox: Sandbox, problem: Problem, start: StartingTree, patch: str, *, of_row: bool
) -> str | None:
    """Returns the complaint if `patch` does not apply to the untouched workspace."""
    if problem.tree is None:
        return apply_patch(sandbox, patch)
    with scratch_folder() as scratch:
        patched = PatchedTree(start, scratch)
        if not (complaint := patched.apply(patch, of_row=of_row)):
            patched.put(sandbox)
        return complaint


def _solve(sandbox: Sandbox, problem: Problem, start: StartingTree) -> Outcome:
    if complaint := _apply(sandbox, problem, start, problem.row.patch, of_row=True):
        message = f"the row's own patch does not apply: {complaint}"
        raise TrialError(message, status="benchmark_error", kind="bad_patch")
    return Outcome(final_text="Applied the reference patch.")


def _take_patch(
    trial: Trial, problem: Problem, sandbox: Sandbox, start: StartingTree
) -> tuple[str, list[str]]:
    needed = {change.path for change in changes(problem.row.patch)}
    try:
        sandbox.kill_processes()
        return take_patch(sandbox, start, trial.scratch / "swe-work", needed)
    except (TrialError, OSError, RecursionError) as error:
        disk_is_full = getattr(error.__cause__ or error, "errno", None) == errno.ENOSPC
        if disk_is_full or getattr(error, "kind", None) == "git_failed":
            raise
        # Wrecking the sandbox must not earn another try. If the engine is to blame, a new one fails too.
        with trial.grader_sandbox(problem.spec) as fresh:
            fresh.exec(Command(["true"], 60))
        raise BadWorkspace(f"the workspace cannot be read: {error}") from error
