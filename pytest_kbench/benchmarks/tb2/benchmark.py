"""`tb2`: Terminal-Bench 2, and any other task in Harbor's format."""

import dataclasses
import time

from pytest_kbench.benchmarks.tb2.artifacts import hand_over, keep_declared, take_agent_logs
from pytest_kbench.benchmarks.tb2.environment import Environment, started
from pytest_kbench.benchmarks.tb2.grading import Grading
from pytest_kbench.harbor.registry import open_dataset
from pytest_kbench.harbor.task import COMPOSE, SEPARATE, HarborTask
from pytest_kbench.harbor.task_files import expand_variables, script_folder
from pytest_kbench.records.benchmark import Benchmark, Dataset, Instance, Trial
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.harness import Task
from pytest_kbench.records.outcome import ErrorInfo, Outcome
from pytest_kbench.records.result import Verdict
from pytest_kbench.records.sandbox import Command
from pytest_kbench.records.settings import Options, Settings
from pytest_kbench.system.folders import samples_dir
from pytest_kbench.system.text import tail

_GRADER = {"tb2": "1"}


class _Options(Options):
    registry: str | None = None
    """Read by `open_dataset`."""


class Tb2(Benchmark):
    def __init__(self, settings: Settings) -> None:
        settings.options_for("tb2", _Options)
        self._settings = settings

    def load(self, dataset: str | None) -> Dataset:
        is_sample = dataset is None or dataset.lower() == "sample"
        found = open_dataset(str(samples_dir() / "tb2" if is_sample else dataset), self._settings)
        return Dataset(
            name="sample" if is_sample else found.name,
            kind="sample" if is_sample else found.kind,
            instances=[_instance(task) for task in found.tasks],
            paths=found.paths,
            digest=found.digest,
            official="terminal-bench@2.0" if is_sample else None,
            grader=_GRADER,
        )

    def run(self, trial: Trial) -> Verdict:
        environment: Environment = trial.instance.data
        task = environment.task
        _refuse_unsupported(task, trial)
        separate = task.separate_verifier()
        grading = Grading(trial, separate or task)
        if separate:
            with started(environment, trial) as sandbox:
                _run_agent(task, trial)
                sandbox.kill_processes()
                work = take_agent_logs(sandbox, trial) | keep_declared(task.config.artifacts, sandbox, trial)
            with started(Environment(separate, "image"), trial, for_agent=False) as sandbox:
                grading.before_agent(sandbox)
                hand_over(work, sandbox)
                verdict = grading.after_agent(sandbox, None)
        else:
            with started(environment, trial) as sandbox:
                grading.before_agent(sandbox)
                deadline = _run_agent(task, trial)
                if deadline is None:
                    sandbox.kill_processes()
                keep_declared(task.config.artifacts, sandbox, trial)
                verdict = grading.after_agent(sandbox, deadline)
        details = {**verdict.details, "imageUsed": trial.isolation in ("container", "remote")}
        if task.ignored_keys:
            details["ignoredKeys"] = list(task.ignored_keys)
        return dataclasses.replace(verdict, details=details)


def _instance(task: HarborTask) -> Instance:
    metadata = task.config.metadata
    tags = metadata["tags"] if isinstance(metadata.get("tags"), list) else []
    environment = Environment.of(task)
    return Instance(
        id=task.name,
        tags=tuple(dict.fromkeys(map(str, (*tags, *task.config.task.keywords)))),
        labels={
            key: str(metadata[key]).strip().lower() for key in ("difficulty", "category") if metadata.get(key)
        },
        requires=environment.requires,
        timeout_s=task.config.agent.timeout_sec,
        data=environment,
    )


def _refuse_unsupported(task: HarborTask, trial: Trial) -> None:
    features = [name for name in task.unsupported if name != COMPOSE or trial.isolation != "remote"]
    if task.config.verifier.is_separate and trial.isolation == "remote":
        features.append(SEPARATE)
    if features:
        advice = "Use --kbench-sandbox=harbor:ENV" if features == [COMPOSE] else "Run it with Harbor itself"
        raise TrialError(
            f"the task needs {' and '.join(features)}, which cannot be run here. {advice}.",
            status="unsupported_capability",
            kind="unsupported_capability",
        )


def _run_agent(task: HarborTask, trial: Trial) -> float | None:
    """Returns its deadline on the monotonic clock, unless it was stopped there."""
    timeout_s = trial.agent_timeout()
    has_solution = (task.folder / "solution" / "solve.sh").is_file()
    deadline = time.monotonic() + timeout_s
    outcome = trial.run_agent(
        Task(
            instruction=task.instruction,
            timeout_s=timeout_s,
            user=task.config.agent.user,
            title=task.name,
            solve=(lambda: _solve(task, trial, timeout_s)) if has_solution else None,
        )
    )
    return None if outcome.status == "timeout" else deadline


def _solve(task: HarborTask, trial: Trial, timeout_s: float) -> Outcome:
    sandbox = trial.sandbox
    solution = script_folder(task.folder / "solution" / "solve.sh", lambda: trial.scratch)
    sandbox.put(solution.path, sandbox.path("/solution"))
    variables = expand_variables(task.config.solution.env, trial.files.add_secret)
    done = sandbox.exec(
        Command(
            [*solution.interpreter, sandbox.path("/solution/solve.sh")],
            timeout_s,
            env={"DEBIAN_FRONTEND": "noninteractive", **variables},
            user=task.config.agent.user,
            phase="agent",
            merge_stderr=True,
        )
    )
    if done.stdout:
        trial.files.write("artifacts/oracle.log", done.stdout, kind="stdout")
    if done.timed_out:
        return Outcome(status="timeout")
    if done.exit_code:
        message = f"solution/solve.sh exited with {done.exit_code}\n{tail(done.stdout, lines=3)}".strip()
        return Outcome(status="agent_error", failure_kind="solution_failed", error=ErrorInfo(message=message))
    return Outcome()
