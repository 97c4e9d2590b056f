"""Starting a task's sandbox, and making it ready for the agent or a step."""

import contextlib
import dataclasses
import glob
import os
import posixpath
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from pytest_kbench.harbor.dockerfile import ImageLayout, PlainDockerfile, read_entrypoint, read_plain
from pytest_kbench.harbor.task import (
    HarborTask,
    broken_task,
    expand_variables,
    script_folder,
)
from pytest_kbench.harbor.task_toml import Healthcheck
from pytest_kbench.records.benchmark import Requirement, Trial
from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.sandbox import (
    MAIN,
    Command,
    Completed,
    Compose,
    Sandbox,
    SandboxSpec,
    WithServices,
)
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
        configs = [part.config for part in task.parts]
        users = {table.user for one in configs for table in (one.agent, one.verifier)}
        has_own_verifier = any(one.verifier.is_separate for one in configs)
        needs_image = dockerfile is None or users - {None, "root", "0"} or has_own_verifier
        anywhere = task.config.metadata.get(_RUNS_ANYWHERE, False)
        if not isinstance(anywhere, bool) or (anywhere and needs_image):
            raise UsageError(
                f"{task.folder / 'task.toml'}: metadata.{_RUNS_ANYWHERE} must be false, or true for a task that "
                "runs as root, has no separate verifier and whose Dockerfile has only FROM, WORKDIR, COPY and ENV."
            )
        if needs_image or task.compose_file:
            return cls(task, "image", dockerfile)
        return cls(task, "nothing" if anywhere else "root", dockerfile)


@contextlib.contextmanager
def started(environment: TaskSetup, trial: Trial, *, for_agent: bool = True) -> Iterator[Sandbox]:
    task, context = environment.task, environment.task.context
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
    if trial.isolation == "container" and task.compose_file:
        from pytest_kbench.benchmarks.tb2.compose import read_compose  # YAML is slow to import

        spec = dataclasses.replace(spec, compose=read_compose(task, spec, trial.files.add_secret))
    elif trial.isolation == "remote" and task.compose_file:
        _refuse_host_access(task, spec, trial)
    start = trial.agent_sandbox if for_agent else trial.grader_sandbox
    with start(spec) as sandbox, _keeping_logs(spec.compose if for_agent else None, sandbox, trial):
        if others := [sandbox.path(folder) for folder in layout.workdirs if folder != spec.workdir]:
            sandbox.exec(Command(["mkdir", "-p", *others], _SETUP_TIMEOUT_S))
        for source, target in _placements(layout, context):
            sandbox.put(source, sandbox.path(target))
        if not (task.dockerfile or task.compose_file or task.tests_in_image) and context.is_dir():
            sandbox.put(context, sandbox.workdir)
        if trial.isolation == "container" and task.dockerfile and not spec.compose:
            _start_entrypoint(read_entrypoint(task.dockerfile), sandbox)
        if task.config.environment.healthcheck:
            _await_health(task.config.environment.healthcheck, sandbox, trial)
        yield sandbox


def _refuse_host_access(task: HarborTask, spec: SandboxSpec, trial: Trial) -> None:
    from pytest_kbench.benchmarks.tb2.compose import asks_as_written
    from pytest_kbench.sandboxes.container.compose import host_refusal
    from pytest_kbench.sandboxes.container.engine import ContainerOptions

    is_allowed = trial.settings.options_for("container", ContainerOptions).allow_host
    if not is_allowed and (asks := asks_as_written(task, spec, trial.files.add_secret)):
        raise host_refusal(asks)


@contextlib.contextmanager
def _keeping_logs(compose: Compose | None, sandbox: Sandbox, trial: Trial) -> Iterator[None]:
    def keep() -> None:
        for name in sorted(compose.services.keys() - {MAIN}) if compose else ():
            if log := cast(WithServices, sandbox).service_log(name):
                trial.files.write(f"artifacts/services/{name}.log", log, kind="task-log")

    try:
        yield
    except TrialError:
        keep()
        raise
    keep()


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


def _await_health(check: Healthcheck, sandbox: Sandbox, trial: Trial, user: str | None = None) -> None:
    """As Docker does it: failures count only after the start period."""
    timeout_s = trial.settings.scaled(check.timeout_sec)
    counts_from = time.monotonic() + trial.settings.scaled(check.start_period_sec)
    failures = 0
    while True:
        is_starting = time.monotonic() < counts_from
        done = sandbox.exec(Command(["bash", "-c", check.command], timeout_s, user=user, merge_stderr=True))
        if not done.exit_code:
            return
        failures += not is_starting
        if failures >= max(check.retries, 1):
            how = _ending(done, timeout_s)
            message = f"the health check {how}, on try {failures} of {failures}\n{tail(done.stdout, lines=3)}"
            raise TrialError(message.strip(), kind="healthcheck_failed")
        time.sleep(check.start_interval_sec if is_starting else check.interval_sec)


def prepare_step(task: HarborTask, sandbox: Sandbox, trial: Trial) -> None:
    """Copy the step's `workdir`, run the `setup.sh` in it, and wait for its health check."""
    if not task.step:
        return
    files, user = task.own_folder / "workdir", task.config.agent.user
    if not files.resolve().is_relative_to(task.folder.resolve()):
        raise broken_task(f"{files} is a link that leads out of its task")
    if has_setup := (files / "setup.sh").is_file():
        files = script_folder(files / "setup.sh", lambda: trial.scratch, task=task.folder).path
    if files.is_dir():
        sandbox.put(files.resolve(), sandbox.workdir)
    if has_setup:
        timeout_s = trial.settings.scaled(task.config.environment.build_timeout_sec)
        done = sandbox.exec(
            Command(["bash", f"{sandbox.workdir}/setup.sh"], timeout_s, user=user, merge_stderr=True)
        )
        if done.stdout:
            trial.files.write("artifacts/setup.log", done.stdout, kind="stdout")
        if done.exit_code:
            message = f"workdir/setup.sh {_ending(done, timeout_s)}\n{tail(done.stdout, lines=3)}"
            raise TrialError(message.strip(), kind="step_setup_failed")
    if task.step.healthcheck:
        _await_health(task.step.healthcheck, sandbox, trial, user)


def _ending(done: Completed, timeout_s: float) -> str:
    return f"passed its limit of {timeout_s:g} s" if done.timed_out else f"exited with {done.exit_code}"
