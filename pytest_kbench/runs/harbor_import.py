"""Harbor's job folders as one run of ours."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pytest_kbench.harbor.job import HarborJob, HarborTrial, read_atif
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.run import FORMAT_VERSION, DatasetInfo, RunInfo, by_instance
from pytest_kbench.runs.merge import Merged
from pytest_kbench.runs.store import RunDirectory
from pytest_kbench.runs.trial_files import TrialFolder
from pytest_kbench.system.secrets import Redactor


def import_jobs(jobs: Sequence[HarborJob], out: Path) -> Merged:
    """A later job on the same tasks is a re-run, and replaces the earlier one."""
    _refuse_mixed(jobs)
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


def _refuse_mixed(jobs: Sequence[HarborJob]) -> None:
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
