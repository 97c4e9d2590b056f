"""Grading the stored patches of a `swe` run again, without the agent.

This module is also the pytest plugin that offers those patches as a harness.
"""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import pytest

from pytest_kbench.benchmarks.swe.benchmark import Swe
from pytest_kbench.benchmarks.swe.grading import FLAGS
from pytest_kbench.benchmarks.swe.workspace import apply_patch
from pytest_kbench.engine.state import SLOT
from pytest_kbench.plugin import ENGINE
from pytest_kbench.project.launch import launch
from pytest_kbench.records.base import timestamp
from pytest_kbench.records.benchmark import Trial
from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.harness import Context, Harness, HarnessInfo, Task
from pytest_kbench.records.outcome import Outcome
from pytest_kbench.records.result import FileRef, Result
from pytest_kbench.records.settings import Options, Settings
from pytest_kbench.runs.store import DEFAULT_RUNS, TRIAL_ENTRIES, RunDirectory, refuse_used
from pytest_kbench.system.patches import to_text

_HARNESS = "stored"
_REPEATED = ("dataset", "sandbox", "mount", "attempts", "timeout_multiplier")
_MADE_ANEW = ("verifier-log", "patch", "manifest", "normalized")


def regrade(
    runs: Sequence[RunDirectory], target: Path | None = None, pytest_args: Sequence[str] = ()
) -> tuple[RunDirectory, list[str]]:
    """Write a new run, derived from the only one of `runs`. Returns it, and a line for each change of status."""
    if len(runs) > 1:
        raise UsageError(f"{runs[0].path.parent} holds {len(runs)} runs. Name one, such as {runs[0].path}.")
    old = runs[0]
    if old.info.benchmark != "swe":
        raise UsageError(f"{old.path} is a {old.info.benchmark} run. Only swe stores patches to grade again.")
    if not any(_has_work(result) for result in old.results()):
        raise UsageError(f"{old.path} holds no patch to grade.")
    stamp = timestamp().replace(":", "-").replace(".", "-")
    target = (target or DEFAULT_RUNS / f"regrade-{stamp}").absolute()
    refuse_used(target)
    options = {name: old.info.options.get(name) for name in _REPEATED}
    own = [option for option in old.info.options.get("option", ()) if option.startswith("swe.")]
    options |= {"benchmark": "swe", "harness": _HARNESS, "run_dir": target}
    options |= {"option": [*own, f"{_HARNESS}.run={old.path}"], "dataset": options["dataset"] or "sample"}
    # The project's defaults for these would leave trials out, or run them more than once.
    cleared = [
        f"--override-ini=kbench_{name}=" for name in ("model", "instance", "limit", "shard", "exclude")
    ]
    try:
        launch(options, ["-p", __name__, *cleared, *pytest_args])
    finally:
        changed = _derive(RunDirectory.open(target), old) if (target / "run.json").exists() else []
    return RunDirectory.open(target), changed


def _has_work(result: Result) -> bool:
    """False where the agent never ran, or left nothing that could be stored."""
    if result.scored:
        return bool(result.patch) or "emptyPatch" in (result.benchmark_result or {})
    return result.agent_status in ("ok", "timeout", "agent_error") and _stored_patch(result) is not None


def _stored_patch(result: Result) -> FileRef | None:
    return next((file for file in result.artifacts or () if file.kind == "patch"), None)


def _derive(new: RunDirectory, old: RunDirectory) -> list[str]:
    """Make `new` speak of the original agent, and give it the trials that had nothing to grade."""
    ours = (
        "run_id",
        "started_at",
        "ended_at",
        "dataset",
        "grader",
        "kbench_version",
        "format_version",
        "case_twins",
    )
    info = old.info.model_copy(update={name: getattr(new.info, name) for name in ours})
    options = old.info.options | {k: v for k, v in new.info.options.items() if k in _REPEATED}
    changed = []
    with new.lock():
        new.save_info(info.model_copy(update={"derived_from": str(old.path), "options": options}))
        for before in old.results():
            if not _has_work(before):
                new.add(_carried(before, old, new))
            elif after := _result(new, *before.key):
                new.add(after.model_copy(update={"model": before.model, "agent_ms": before.agent_ms}))
                if after.status != before.status:
                    attempt = f" (attempt {after.attempt})" * (after.attempt > 1)
                    changed.append(f"{after.instance_id}{attempt}: {before.status} -> {after.status}")
        new.rebuild(Swe(Settings()).finish(new.info, new.results(), new.path))
    return changed


def _result(run: RunDirectory, instance_id: str, attempt: int) -> Result | None:
    file = run.trial_dir(instance_id, attempt) / "result.json"
    return Result.model_validate(json.loads(file.read_bytes())) if file.is_file() else None


def _carried(result: Result, old: RunDirectory, new: RunDirectory) -> Result:
    source, target = old.trial_dir(*result.key), new.trial_dir(*result.key)

    def others(folder: str, names: list[str]) -> set[str]:
        return set(names).difference(TRIAL_ENTRIES) if Path(folder) == source else set()

    def moved(files: Sequence[FileRef] | None) -> tuple[FileRef, ...] | None:
        return (
            tuple(f.model_copy(update={"path": f"{new.path}/{f.relative_path}"}) for f in files or ()) or None
        )

    shutil.copytree(source, target, symlinks=True, ignore=others, dirs_exist_ok=True)
    return result.model_copy(update={"artifacts": moved(result.artifacts), "trace": moved(result.trace)})


class _Options(Options):
    run: Path


class _StoredPatches(Harness):
    """Stands in for the agent of a run, under its name: it repeats what that agent left."""

    def __init__(self, settings: Settings) -> None:
        self.source = RunDirectory.open(settings.options_for(_HARNESS, _Options).run)
        run = self.source.info
        self._info = HarnessInfo(
            name=run.harness_name or run.harness,
            id=run.harness,
            uses_model="never",
            reads_answers=bool(run.oracle),
        )

    @property
    def info(self) -> HarnessInfo:
        return self._info

    def run(self, task: Task, context: Context) -> Outcome:
        result = _result(self.source, context.instance_id, cast(Trial, context).attempt)
        assert result
        stored = _stored_patch(result)
        file = stored and self.source.locate(stored)
        patch = to_text(file.read_bytes()) if file else result.patch or ""
        if complaint := apply_patch(context.sandbox, patch):
            message = f"the stored patch does not apply to this dataset: {complaint}"
            raise TrialError(message, status="benchmark_error", kind="bad_patch")
        folder = self.source.trial_dir(*result.key).resolve()
        for ref in (*(result.artifacts or ()), *(result.trace or ())):
            if (
                ref.kind not in _MADE_ANEW
                and (path := self.source.locate(ref))
                and path.is_relative_to(folder)
            ):
                context.files.adopt(path, str(path.relative_to(folder)), kind=ref.kind)
        for flag in result.integrity:
            if flag.kind not in FLAGS:
                context.flag(flag.kind, flag.detail)
        return Outcome(
            status=result.agent_status or "ok",
            error=result.error if result.scored else None,
            final_text=result.final_text,
            trace=tuple(self.source.trace(result)),
            usage=result.usage,
        )


def pytest_kbench_harnesses() -> Mapping[str, Any]:
    return {_HARNESS: _StoredPatches}


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    source = cast(_StoredPatches, config.stash[ENGINE].catalog.harness(_HARNESS)).source
    wanted = {result.key for result in source.results() if _has_work(result)}
    slots = ((item, item.stash.get(SLOT, None)) for item in items)
    items[:] = [item for item, slot in slots if slot and (slot.instance.id, slot.attempt) in wanted]
