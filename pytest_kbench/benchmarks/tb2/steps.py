"""A task with steps: Harbor's rules for stopping and for combining rewards, and each step's own files."""

import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import mean
from tempfile import mkdtemp
from typing import Any, cast

from pytest_kbench.benchmarks.tb2.reward import overall
from pytest_kbench.harbor.task import HarborTask
from pytest_kbench.records.benchmark import Trial
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.harness import TrialFiles
from pytest_kbench.records.result import Verdict

_PREPARING = ("step_setup_failed", "healthcheck_failed", "mcp_unavailable")


def run_steps(task: HarborTask, trial: Trial, run: Callable[[int], Verdict]) -> Verdict:
    verdicts: dict[str, Verdict] = {}
    for index, step in enumerate(task.config.steps):
        try:
            verdicts[step.name] = verdict = run(index)
        except TrialError as error:
            failed = [name for name, earlier in verdicts.items() if not earlier.passed]
            # A step may build on the work before it, so bad work must not earn another try.
            if not (failed and error.kind in (*_PREPARING, "no_valid_reward", "service_died")):
                if index and error.kind in _PREPARING and not trial.harness.reads_answers:
                    trial.flag("unverified_excuse", "the step was prepared in the agent's sandbox")
                raise TrialError(
                    f"step {step.name}: {error}", status=error.status, kind=error.kind, details=error.details
                ) from error
            reason = f"after {failed[-1]} had failed, {error}"
            verdicts[step.name] = verdict = Verdict(passed=False, failure_kind="tests_failed", reason=reason)
        trial.keep_details({"steps": [{"name": name, **one.details} for name, one in verdicts.items()]})
        if not verdict.metrics or _shortfall(verdict.metrics, step.min_reward):
            break
    return _combined(task, verdicts)


def _shortfall(rewards: Mapping[str, float], least: Mapping[str, float]) -> str | None:
    missed = (f"{key} {wanted:g}" for key, wanted in least.items() if rewards.get(key, -math.inf) < wanted)
    return next(missed, None)


def _combined(task: HarborTask, verdicts: Mapping[str, Verdict]) -> Verdict:
    """Harbor leaves a step without a reward out of the mean. So does our reward, but that is no pass."""
    steps, (last_name, last) = task.config.steps, list(verdicts.items())[-1]
    counted = {last_name: last} if task.config.multi_step_reward_strategy == "final" else verdicts
    graded = [verdict.metrics for verdict in counted.values() if verdict.metrics]
    rewards = {key: float(mean(one.get(key, 0) for one in graded)) for each in graded for key in each}
    details = {"reward": overall(rewards), "rewards": rewards} if rewards else {}
    # By position, so that a dataset's steps make a few means, whatever their names.
    numbered = enumerate(verdicts.values(), 1)
    metrics = rewards | {
        f"step{number}.reward": one.details["reward"] for number, one in numbered if one.metrics
    }
    not_run = len(steps) - len(verdicts)
    failed = [name for name, verdict in counted.items() if not verdict.passed]
    # Steps that name their rewards differently can all pass, and still have no mean of 1.
    if last.metrics and not not_run and (overall(rewards) >= 1 or not failed):
        return Verdict(passed=True, details=details, metrics=metrics)
    name = failed[0] if failed and last.metrics else last_name
    lines = [f"step {name}: {verdicts[name].reason or 'it passed'}"]
    if not_run:
        missed = last.metrics and _shortfall(last.metrics, steps[len(verdicts) - 1].min_reward)
        why = f"missed its min_reward ({missed})" if missed else "got no reward"
        lines.append(f"{not_run} of {len(steps)} steps did not run, since {last_name} {why}")
    kind = verdicts[name].failure_kind or "tests_failed"
    return Verdict(passed=False, failure_kind=kind, reason="\n".join(lines), details=details, metrics=metrics)


def step_trial(trial: Trial, step: HarborTask) -> Trial:
    """The trial, with a scratch folder of the step's own, and its files below `artifacts/steps/NAME`."""
    return cast(Trial, _StepTrial(trial, step.own_folder.name))


class _StepTrial:
    def __init__(self, trial: Trial, name: str) -> None:
        self._trial = trial
        self.files = _StepFiles(trial.files, name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trial, name)

    @functools.cached_property
    def scratch(self) -> Path:
        return Path(mkdtemp(dir=self._trial.scratch))


class _StepFiles:
    def __init__(self, files: TrialFiles, step: str) -> None:
        self._files, self._folder = files, f"artifacts/steps/{step}/"
        self.redact, self.add_secret = files.redact, files.add_secret

    def write(self, name: str, data: bytes | str, **facts: Any) -> Path:
        return self._files.write(name.replace("artifacts/", self._folder, 1), data, **facts)

    def adopt(self, source: Path, name: str, **facts: Any) -> None:
        self._files.adopt(source, name.replace("artifacts/", self._folder, 1), **facts)
