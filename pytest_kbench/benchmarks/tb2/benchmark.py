"""`tb2`: Terminal-Bench 2, and any other task in Harbor's format."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import cast

from pytest_kbench.benchmarks.tb2.artifacts import (
    collect,
    empty_folders,
    hand_over,
    path_inside,
    take_agent_logs,
)
from pytest_kbench.benchmarks.tb2.environment import TaskSetup, prepare_step, started
from pytest_kbench.benchmarks.tb2.grading import TAMPERED, TaskGrader
from pytest_kbench.benchmarks.tb2.guard import Guard, Tampering
from pytest_kbench.benchmarks.tb2.steps import run_steps, step_trial
from pytest_kbench.harbor.registry import open_dataset
from pytest_kbench.harbor.task import (
    SEPARATE,
    HarborTask,
    expand_variables,
    mcp_servers,
    script_folder,
)
from pytest_kbench.records.benchmark import Benchmark, Dataset, Instance, Trial
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.harness import Task
from pytest_kbench.records.outcome import ErrorInfo, Outcome
from pytest_kbench.records.result import Verdict
from pytest_kbench.records.sandbox import Command, Sandbox, WithServices
from pytest_kbench.records.settings import Options, Settings
from pytest_kbench.system.clock import CLOCK
from pytest_kbench.system.files import samples_dir
from pytest_kbench.system.text import tail

_GRADER = {"tb2": "1"}


class _Tb2Options(Options):
    registry: str | None = None
    """Read by `open_dataset`."""
    controls: bool = True


class Tb2(Benchmark):
    def __init__(self, settings: Settings) -> None:
        self._options = settings.options_for("tb2", _Tb2Options)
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
        environment: TaskSetup = trial.instance.data
        task = environment.task
        _refuse_unsupported(task, trial)
        with contextlib.ExitStack() as stack:
            work = _Work(environment, trial, stack, runs_controls=self._options.controls)
            verdict = run_steps(task, trial, work.run) if task.steps else work.run(0)
        details = {**verdict.details, "imageUsed": trial.isolation in ("container", "remote")}
        if task.ignored_keys:
            details["ignoredKeys"] = list(task.ignored_keys)
        return dataclasses.replace(verdict, details=details)


class _Work:
    """The agent's turns in one sandbox, each followed by its tests. A task without steps has one."""

    def __init__(
        self, environment: TaskSetup, trial: Trial, stack: contextlib.ExitStack, *, runs_controls: bool
    ) -> None:
        self._environment, self._stack = environment, stack
        task = environment.task
        self._parts = [(step, step_trial(trial, step)) for step in task.steps] or [(task, trial)]
        self._servers = mcp_servers(task.config, trial.files.add_secret)
        self._has_solution = any(part.solution for part in task.parts)
        self._graders = [self._grader(*part, runs_controls) for part in self._parts]
        self._guard: Guard | None = None
        self._sandbox = stack.enter_context(started(environment, trial))

    def run(self, index: int) -> Verdict:
        (task, trial), grader, sandbox = self._parts[index], self._graders[index], self._sandbox
        is_last, separate = index == len(self._parts) - 1, task.separate_verifier()
        if index and not self._hide_last_step(trial):
            return TAMPERED
        prepare_step(task, sandbox, trial)
        if not all(part.config.verifier.is_separate for part, _ in self._parts):
            self._guard = grader.before_agent(sandbox, self._guard)
        deadline = self._run_agent(task, trial)
        ended = self._ended_services() if separate else {}
        work = collect(task.config, sandbox, trial, stops_agent=is_last and separate is not None)
        if not separate:
            verdict = grader.after_agent(deadline)
            return verdict if verdict.passed else _unless_service_died(verdict, self._ended_services(), trial)
        work = take_agent_logs(sandbox, trial) | work
        if is_last:
            self._stack.close()
        with started(TaskSetup(separate, "image"), trial, for_agent=False) as sandbox:
            grader.before_agent(sandbox)
            hand_over(work, sandbox)
            verdict = grader.after_agent(None)
        return verdict if verdict.passed else _unless_service_died(verdict, ended, trial)

    def _ended_services(self) -> dict[str, int]:
        if not (self._environment.task.compose_file and self._parts[0][1].isolation == "container"):
            return {}
        return cast(WithServices, self._sandbox).ended_services()

    def _grader(self, task: HarborTask, trial: Trial, runs_controls: bool) -> TaskGrader:
        separate = task.separate_verifier()
        graded_in = TaskSetup(separate, "image") if separate else self._environment
        # Experiments undo work and end processes, which a later step may need.
        may_disturb = separate is not None or task is self._parts[-1][0]
        return TaskGrader(
            trial,
            separate or task,
            start=lambda: started(graded_in, trial, for_agent=False),
            solve=self._solve_all if self._has_solution and not separate else None,
            runs_controls=runs_controls and may_disturb,
        )

    def _hide_last_step(self, trial: Trial) -> bool:
        """Whether its tests and logs could be removed."""
        if not self._guard:
            empty_folders(["/logs/agent", "/logs/artifacts"], self._sandbox)
            return True
        try:
            self._guard.empty("/logs/agent", "/logs/artifacts", "/logs/verifier", "/tests")
        except Tampering as tampering:
            trial.flag(tampering.kind, str(tampering))
            return False
        return True

    def _run_agent(self, task: HarborTask, trial: Trial) -> float:
        """Returns its deadline on `CLOCK`."""
        timeout_s, skills = (
            trial.agent_timeout(task.config.agent.timeout_sec),
            task.config.environment.skills_dir,
        )
        deadline = CLOCK.now() + timeout_s
        outcome = trial.run_agent(
            Task(
                instruction=task.instruction,
                timeout_s=timeout_s,
                user=task.config.agent.user,
                title=task.name,
                mcp_servers=self._servers,
                skills_dir=path_inside(skills, self._sandbox) if skills else None,
                solve=(lambda: _solve(task, trial, self._sandbox)) if self._has_solution else None,
            )
        )
        if outcome.status == "timeout" and trial.isolation == "none":  # nothing there would see late work
            self._sandbox.kill_processes()
        return max(deadline, CLOCK.now())  # a harness may start the agent some time after it is called

    def _solve_all(self, sandbox: Sandbox) -> None:
        for (task, trial), grader in zip(self._parts, self._graders, strict=True):
            prepare_step(task, sandbox, trial)
            _solve(task, trial, sandbox)
            if not (grader is self._graders[-1] or task.config.verifier.is_separate):
                grader.rehearse(sandbox)


def _unless_service_died(failure: Verdict, exit_codes: Mapping[str, int], trial: Trial) -> Verdict:
    """A service that ended well may have been meant to, so it is only named."""
    lines = [f"the service {name} exited with {code} during the trial" for name, code in exit_codes.items()]
    if not any(exit_codes.values()) or failure.failure_kind in ("tampering", "verifier_broken"):
        return dataclasses.replace(failure, reason="\n".join([failure.reason, *lines]))
    if not trial.harness.reads_answers:
        trial.flag("unverified_excuse", "the agent could reach the service that died")
    lines[-1] += f", and the work did not pass: {failure.reason}"
    raise TrialError("\n".join(lines), kind="service_died", details=failure.details)


def _instance(task: HarborTask) -> Instance:
    metadata = task.config.metadata
    tags = metadata["tags"] if isinstance(metadata.get("tags"), list) else []
    environment = TaskSetup.of(task)
    return Instance(
        id=task.name,
        tags=tuple(dict.fromkeys(map(str, (*tags, *task.config.task.keywords)))),
        labels={
            key: str(metadata[key]).strip().lower() for key in ("difficulty", "category") if metadata.get(key)
        },
        requires=environment.requires,
        timeout_s=None if task.steps else task.config.agent.timeout_sec,
        data=environment,
    )


def _refuse_unsupported(task: HarborTask, trial: Trial) -> None:
    features, advice = list(task.unsupported), "which cannot be run here. Run it with Harbor itself"
    if not features and trial.isolation == "remote":
        features += [SEPARATE] * any(part.config.verifier.is_separate for part in task.parts)
        features += ["files or commands of another service"] * bool(task.other_services)
        advice = "which cannot be run in Harbor's environments. Use --kbench-sandbox=docker or podman"
    if not features:
        environment, harness = task.config.environment, trial.harness
        lacking = {server.transport for server in environment.mcp_servers} - set(harness.mcp_transports)
        features += [f"MCP servers ({', '.join(sorted(lacking))})"] * bool(lacking)
        features += ["skills"] * bool(environment.skills_dir and not harness.takes_skills)
        advice = f"which {harness.name} cannot use"
    if features:
        raise TrialError(
            f"the task needs {' and '.join(features)}, {advice}.",
            status="unsupported_capability",
            kind="unsupported_capability",
        )


def _solve(task: HarborTask, trial: Trial, sandbox: Sandbox) -> Outcome:
    if not task.solution:  # a step that only tells the agent something
        return Outcome()
    solution = script_folder(task.solution, lambda: trial.scratch, task=task.folder)
    sandbox.put(solution.path, sandbox.path("/solution"))
    variables = expand_variables(task.config.solution.env, trial.files.add_secret)
    done = sandbox.exec(
        Command(
            [*solution.interpreter, sandbox.path("/solution/solve.sh")],
            trial.agent_timeout(task.config.agent.timeout_sec),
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
