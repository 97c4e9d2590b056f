"""Joining the shards of a run into the run that one machine would have written."""

import contextlib
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_kbench.harbor.job import HarborJob, HarborTrial, read_atif
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.result import FileRef, Result
from pytest_kbench.records.run import FORMAT_VERSION, DatasetInfo, RunInfo, by_instance
from pytest_kbench.runs.store import TRIAL_ENTRIES, RunDirectory
from pytest_kbench.runs.trial_files import TrialFolder
from pytest_kbench.system.files import parse_json, write_json
from pytest_kbench.system.secrets import Redactor


@dataclass
class Merged:
    run: RunDirectory
    notes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    """What is missing from it."""


class Merge:
    """Making one checks the parts, and writes nothing."""

    def __init__(self, parts: Sequence[RunDirectory]) -> None:
        for part in parts:
            _refuse_mixed(parts[0], part)
        self._notes: list[str] = []
        latest: dict[object, RunDirectory] = {}
        for part in sorted(parts, key=lambda part: (part.info.started_at, part.info.ended_at or "")):
            place = part.info.shard.index if part.info.shard else frozenset(part.info.planned_trials())
            if place in latest:
                self._notes.append(f"{part.path} replaces the earlier {latest[place].path}")
            latest[place] = part
        self._parts = list(latest.values())
        owners: dict[tuple[str, int], RunDirectory] = {}
        for part in self._parts:
            for trial in part.info.planned_trials():
                if (other := owners.setdefault(trial, part)) is not part:
                    raise UsageError(
                        f"{other.path} and {part.path} both hold {trial[0]!r}, and neither is a re-run of the "
                        "other. Merge runs of different instances, or the shards of one run."
                    )
        shard = parts[0].info.shard
        self._planned = shard.whole if shard else by_instance(owners)
        self._absent = (
            [f"{n}/{shard.count}" for n in range(1, shard.count + 1) if n not in latest] if shard else []
        )

    def write(self, out: Path) -> Merged:
        merged = Merged(RunDirectory.create(out, self._info(out)), self._notes)
        for part in self._parts:
            planned = set(part.info.planned_trials())
            for result in part.results():
                if result.key in planned:
                    planned.remove(result.key)
                    _copy_trial(part, merged.run, result)
            if (part.path / "artifacts").is_dir():
                _copy(part.path / "artifacts", out / "artifacts")
            merged.gaps += [f"{part.path / file} is damaged: {why}" for file, why in part.damaged.items()]
            if planned:
                merged.gaps.append(f"{part.path} lacks {len(planned)} of its trials")
        if self._absent:
            merged.gaps.append(f"missing shards: {', '.join(self._absent)}")
        return merged

    def _info(self, out: Path) -> RunInfo:
        infos = [part.info for part in self._parts]
        first = min(infos, key=lambda info: (not info.planned, info.started_at))
        options = {name: value for name, value in first.options.items() if name != "shard"}
        if not first.shard:  # each part chose its own instances
            options = {name: value for name, value in options.items() if name not in ("instance", "limit")}
        rates = {id: rate for info in infos for id, rate in (info.min_pass_rates or {}).items()}
        return first.model_copy(
            update={
                "run_id": out.name,
                "started_at": min(info.started_at for info in infos),
                "ended_at": max(info.ended_at or info.started_at for info in infos),
                "planned": self._planned,
                "min_pass_rates": rates or None,
                "shard": None,
                "sample": first.sample if all(info.sample == first.sample for info in infos) else None,
                "stopped_early": None,
                "options": options,
            }
        )


def _refuse_mixed(first: RunDirectory, other: RunDirectory) -> None:
    if other.info.planned is None:
        raise UsageError(f"{other.path} was written by the original kbench, and has no plan to merge by.")

    if other.info.order is not None:
        raise UsageError(
            f"{other.path} is a sequential run, whose gate reads it alone. Run it without that option."
        )

    def facts(info: RunInfo) -> dict[str, object]:
        return {**info.identity(), "shard count": info.shard and info.shard.count}

    for (name, one), two in zip(facts(first.info).items(), facts(other.info).values(), strict=True):
        if one != two:
            raise UsageError(
                f"the {name} is {one!r} in {first.path} and {two!r} in {other.path}, so they do not make one "
                "run. `kbench compare` sets different runs side by side."
            )
    if first.info.shard and other.info.shard and first.info.shard.whole != other.info.shard.whole:
        raise UsageError(
            f"{first.path} and {other.path} are shards of different selections. Give every shard the same options."
        )


def _copy_trial(source: RunDirectory, target: RunDirectory, result: Result) -> None:
    old, new = source.trial_dir(*result.key), target.trial_dir(*result.key)
    new.mkdir(parents=True, exist_ok=True)
    for entry in (*TRIAL_ENTRIES, "retries"):
        if entry != "result.json":
            _copy(old / entry, new / entry)

    def moved(file: FileRef) -> FileRef:
        return file.model_copy(update={"path": f"{target.path}/{file.relative_path}"})

    with contextlib.suppress(OSError, ValueError, KeyError):  # a trial need not have files
        files = parse_json((new / "artifacts/manifest.json").read_bytes())["files"]
        listed = [moved(FileRef.model_validate(file)).to_json() for file in files]
        write_json(new / "artifacts/manifest.json", {"files": listed})
    lists = {"trace": result.trace, "artifacts": result.artifacts}
    target.add(
        result.model_copy(update={name: refs and tuple(map(moved, refs)) for name, refs in lists.items()})
    )


def _copy(source: Path, target: Path) -> None:
    """Links are left out: a downloaded shard must not pull in this machine's files."""
    if source.is_symlink():
        return
    if source.is_dir():
        target.mkdir(exist_ok=True)
        for entry in source.iterdir():
            _copy(entry, target / entry.name)
    elif source.is_file():
        shutil.copyfile(source, target)


def import_jobs(jobs: Sequence[HarborJob], out: Path) -> Merged:
    """A later job on the same tasks is a re-run, and replaces the earlier one."""
    _refuse_mixed_jobs(jobs)
    notes, latest = [], dict[frozenset[str], HarborJob]()
    for job in sorted(jobs, key=lambda job: job.trials[0].result.started_at):
        tasks = frozenset(trial.result.instance_id for trial in job.trials)
        for earlier in [each for each in latest if each <= tasks]:
            notes.append(f"{job.path} replaces the earlier {latest.pop(earlier).path}")
        for earlier in latest:
            if shared := earlier & tasks:
                raise UsageError(
                    f"{latest[earlier].path} and {job.path} both hold {min(shared)!r}, and the later does not "
                    "repeat all tasks of the earlier. Merge jobs of different tasks, or a whole re-run."
                )
        latest[tasks] = job
    attempts: Counter[str] = Counter()
    numbered = []
    for job in latest.values():
        for trial in job.trials:
            attempts[trial.result.instance_id] += 1
            numbered.append((trial, attempts[trial.result.instance_id]))
    results = [trial.result for trial, _ in numbered]
    # A trial that never reached its agent knows only Harbor's name for it.
    first = next((result for result in results if result.agent_status), results[0])
    info = RunInfo(
        format_version=FORMAT_VERSION,
        run_id=out.name,
        benchmark=first.benchmark,
        harness=first.harness,
        oracle=first.harness == "oracle" or None,
        model=first.model,
        started_at=min(result.started_at for result in results),
        ended_at=max(result.ended_at for result in results),
        dataset=DatasetInfo(name=jobs[0].dataset, kind="path", size=len(attempts)),
        grader={"runner": "harbor"},
        attempts=max(attempts.values()),
        planned=by_instance((trial.result.instance_id, attempt) for trial, attempt in numbered),
        derived_from=", ".join(str(job.path) for job in latest.values()),
    )
    run = RunDirectory.create(out, info)
    for trial, attempt in numbered:
        _import_trial(run, trial, attempt)
    gaps = [f"{job.path} lacks {job.unfinished} of its trials" for job in latest.values() if job.unfinished]
    return Merged(run, notes, gaps)


def _refuse_mixed_jobs(jobs: Sequence[HarborJob]) -> None:
    trials = [trial for job in jobs for trial in job.trials]
    for kinds in (
        {job.dataset for job in jobs},
        {" ".join(filter(None, (trial.agent, trial.result.model))) for trial in trials},
        {trial.result.harness for trial in trials if trial.result.agent_status},
    ):
        if len(kinds) > 1:
            raise UsageError(
                f"these Harbor jobs do not make one run: they mix {' and '.join(sorted(kinds))}."
            )


def _import_trial(run: RunDirectory, trial: HarborTrial, attempt: int) -> None:
    redactor = Redactor()
    redactor.add_environment(os.environ)
    files = TrialFolder(run.path, run.trial_dir(trial.result.instance_id, attempt), redactor)
    files.adopt(trial.folder / "verifier/test-stdout.txt", "artifacts/verifier.log", kind="verifier-log")
    # Not the agent's whole folder: the original kbench left logins in it.
    trajectory = trial.folder / "agent/trajectory.json"
    files.adopt(trajectory, "trace/native/trajectory.json", kind="trajectory")
    if trial.result.patch:
        files.write("artifacts/patch.diff", trial.result.patch, kind="patch")
    trace, artifacts = files.finish([] if trajectory.is_symlink() else list(read_atif(trajectory)), None)
    known = {"attempt": attempt, "trace": tuple(trace) or None, "artifacts": tuple(artifacts) or None}
    run.add(
        trial.result.model_copy(update=known | {"benchmark": run.info.benchmark, "harness": run.info.harness})
    )
