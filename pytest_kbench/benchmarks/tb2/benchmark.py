"""`tb2`: Terminal-Bench 2, and any other task in Harbor's format."""

import contextlib
import dataclasses
import functools
import glob
import os
import posixpath
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_kbench.benchmarks.tb2.artifacts import hand_over, keep_declared, take_agent_logs
from pytest_kbench.benchmarks.tb2.grading import TaskGrader
from pytest_kbench.harbor.dockerfile import ImageLayout, PlainDockerfile, read_entrypoint, read_plain
from pytest_kbench.harbor.registry import open_dataset
from pytest_kbench.harbor.task import (
    COMPOSE,
    SEPARATE,
    HarborTask,
    broken_task,
    expand_variables,
    script_folder,
)
from pytest_kbench.harbor.task_toml import Healthcheck
from pytest_kbench.records.benchmark import Benchmark, Dataset, Instance, Requirement, Trial
from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.harness import Task
from pytest_kbench.records.outcome import ErrorInfo, Outcome
from pytest_kbench.records.result import Verdict
from pytest_kbench.records.sandbox import Command, Sandbox, SandboxSpec
from pytest_kbench.records.settings import Options, Settings
from pytest_kbench.system.clock import CLOCK
from pytest_kbench.system.files import samples_dir
from pytest_kbench.system.text import tail

_RUNS_ANYWHERE = "kbench_runs_anywhere"
_LOG_FOLDERS = ("/logs/agent", "/logs/verifier", "/logs/artifacts")
_SETUP_TIMEOUT_S = 60


@dataclass(frozen=True, slots=True)
class TaskSetup:
    task: HarborTask
    requires: Requirement
    dockerfile: PlainDockerfile | None = None
    """What stands in for the image where there is no container."""

    @classmethod
    def of(cls, task: HarborTask) -> "TaskSetup":
        if task.unsupported:  # its trial says so, also on a machine with no container engine
            return cls(task, "nothing")
        dockerfile = read_plain(task.dockerfile) if task.dockerfile else PlainDockerfile()
        has_own_users = {task.config.agent.user, task.config.verifier.user} - {None, "root", "0"}
        needs_image = dockerfile is None or has_own_users or task.config.verifier.is_separate
        anywhere = task.config.metadata.get(_RUNS_ANYWHERE, False)
        if not isinstance(anywhere, bool) or (anywhere and needs_image):
            raise UsageError(
                f"{task.folder / 'task.toml'}: metadata.{_RUNS_ANYWHERE} must be false, or true for a task that "
                "runs as root, has no separate verifier and whose Dockerfile has only FROM, WORKDIR, COPY and ENV."
            )
        return cls(task, "nothing" if anywhere else "image" if needs_image else "root", dockerfile)


@contextlib.contextmanager
def started(environment: TaskSetup, trial: Trial, *, for_agent: bool = True) -> Iterator[Sandbox]:
    task, context = environment.task, environment.task.folder / "environment"
    layout = ImageLayout()
    if trial.isolation in ("none", "namespace") and environment.dockerfile:
        dockerfile = environment.dockerfile
        layout = dockerfile.layout(_sandbox_variables(trial) if dockerfile.reads_variables else {})
    spec = task.sandbox_spec(trial.settings)
    spec = dataclasses.replace(
        spec,
        workdir=spec.workdir or (layout.workdirs[-1] if layout.workdirs else None),
        folders=_LOG_FOLDERS,
        keeps_services=True,
        env=layout.env | expand_variables(task.config.environment.env, trial.files.add_secret),
    )
    with (trial.agent_sandbox if for_agent else trial.grader_sandbox)(spec) as sandbox:
        if others := [sandbox.path(folder) for folder in layout.workdirs if folder != spec.workdir]:
            sandbox.exec(Command(["mkdir", "-p", *others], _SETUP_TIMEOUT_S))
        for source, target in _placements(layout, context):
            sandbox.put(source, sandbox.path(target))
        if not (task.dockerfile or task.unsupported or task.tests_in_image) and context.is_dir():
            sandbox.put(context, sandbox.workdir)
        if trial.isolation == "container" and task.dockerfile:
            _start_entrypoint(read_entrypoint(task.dockerfile), sandbox)
        if task.config.environment.healthcheck:
            _await_health(task.config.environment.healthcheck, sandbox, trial)
        yield sandbox


def _sandbox_variables(trial: Trial) -> dict[str, str]:
    """What `$PATH` means in a Dockerfile that no image is built from."""
    with trial.grader_sandbox(SandboxSpec()) as sandbox:
        path = sandbox.exec(Command(["printenv", "PATH"], _SETUP_TIMEOUT_S)).stdout
    return {"PATH": os.fsdecode(path).strip()}


def _placements(layout: ImageLayout, context: Path) -> Iterator[tuple[Path, str]]:
    """What the COPY lines copy, and to where."""
    folders = {"/tmp", "/root", "/etc", "/opt", "/usr/bin", "/usr/local/bin", *layout.workdirs}
    for copy in layout.copies:
        sources = [source for pattern in copy.sources for source in _matches(pattern, context)]
        for source in sources:
            target = posixpath.normpath(copy.target)
            if source.is_dir():
                folders.add(target)
            elif copy.target.endswith("/") or len(sources) > 1 or target in folders:
                folders.add(target)
                target = posixpath.join(target, source.name)
            yield source.resolve(), target


def _matches(pattern: str, context: Path) -> list[Path]:
    names = glob.glob(pattern.lstrip("/") or ".", root_dir=context, include_hidden=True)
    found = [context / name for name in sorted(names)]
    if not found or not all(
        path.exists() and path.resolve().is_relative_to(context.resolve()) for path in found
    ):
        raise broken_task(f"the Dockerfile copies {pattern}, which is not in {context}")
    return found


def _start_entrypoint(entrypoint: list[str], sandbox: Sandbox) -> None:
    """Our containers have a first process of their own. Harbor's run the entry point, with this command."""
    if entrypoint:
        in_background = ["sh", "-c", '"$@" >/dev/null 2>&1 &', "sh"]
        sandbox.exec(Command([*in_background, *entrypoint, "sh", "-c", "sleep infinity"], _SETUP_TIMEOUT_S))


def _await_health(check: Healthcheck, sandbox: Sandbox, trial: Trial) -> None:
    """As Docker does it: failures count only after the start period."""
    timeout_s = trial.settings.scaled(check.timeout_sec)
    counts_from = time.monotonic() + trial.settings.scaled(check.start_period_sec)
    failures = 0
    while True:
        is_starting = time.monotonic() < counts_from
        done = sandbox.exec(Command(["bash", "-c", check.command], timeout_s, merge_stderr=True))
        if not done.exit_code:
            return
        failures += not is_starting
        if failures >= max(check.retries, 1):
            how = (
                f"passed its limit of {timeout_s:g} s" if done.timed_out else f"exited with {done.exit_code}"
            )
            message = f"the health check {how}, on try {failures} of {failures}\n{tail(done.stdout, lines=3)}"
            raise TrialError(message.strip(), kind="healthcheck_failed")
        time.sleep(check.start_interval_sec if is_starting else check.interval_sec)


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
        separate = task.separate_verifier()
        graded_in = TaskSetup(separate, "image") if separate else environment
        grading = TaskGrader(
            trial,
            graded_in.task,
            start=lambda: started(graded_in, trial, for_agent=False),
            solve=_solver(task, trial) if not separate else None,
            runs_controls=self._options.controls,
        )
        if separate:
            with started(environment, trial) as sandbox:
                _run_agent(task, trial)
                sandbox.kill_processes()
                work = take_agent_logs(sandbox, trial) | keep_declared(task.config.artifacts, sandbox, trial)
            with started(graded_in, trial, for_agent=False) as sandbox:
                grading.before_agent(sandbox)
                hand_over(work, sandbox)
                verdict = grading.after_agent(None)
        else:
            with started(environment, trial) as sandbox:
                grading.before_agent(sandbox)
                deadline = _run_agent(task, trial)
                keep_declared(task.config.artifacts, sandbox, trial)
                verdict = grading.after_agent(deadline)
        details = {**verdict.details, "imageUsed": trial.isolation in ("container", "remote")}
        if task.ignored_keys:
            details["ignoredKeys"] = list(task.ignored_keys)
        return dataclasses.replace(verdict, details=details)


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


def _run_agent(task: HarborTask, trial: Trial) -> float:
    """Returns its deadline on `CLOCK`."""
    timeout_s, solve = trial.agent_timeout(), _solver(task, trial)
    deadline = CLOCK.now() + timeout_s
    outcome = trial.run_agent(
        Task(
            instruction=task.instruction,
            timeout_s=timeout_s,
            user=task.config.agent.user,
            title=task.name,
            solve=(lambda: solve(trial.sandbox)) if solve else None,
        )
    )
    if outcome.status == "timeout" and trial.isolation == "none":  # nothing there would see late work
        trial.sandbox.kill_processes()
    return max(deadline, CLOCK.now())  # a harness may start the agent some time after it is called


def _solver(task: HarborTask, trial: Trial) -> Callable[[Sandbox], Outcome] | None:
    has_solution = (task.folder / "solution" / "solve.sh").is_file()
    return functools.partial(_solve, task, trial) if has_solution else None


def _solve(task: HarborTask, trial: Trial, sandbox: Sandbox) -> Outcome:
    solution = script_folder(task.folder / "solution" / "solve.sh", lambda: trial.scratch)
    sandbox.put(solution.path, sandbox.path("/solution"))
    variables = expand_variables(task.config.solution.env, trial.files.add_secret)
    done = sandbox.exec(
        Command(
            [*solution.interpreter, sandbox.path("/solution/solve.sh")],
            trial.agent_timeout(),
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
