"""The files that a trial takes out of its sandbox."""

import fnmatch
import posixpath
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

from pytest_kbench.harbor.task_toml import CollectTable, TaskToml
from pytest_kbench.records.benchmark import Trial
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.sandbox import MAIN, Command, Neighbour, Sandbox, WithServices
from pytest_kbench.system.text import tail

_PREPARE_FOLDER = 'mkdir -p -- "$1" && find "$1" -mindepth 1 -delete && chmod 777 "$1"'


def collect(config: TaskToml, sandbox: Sandbox, trial: Trial, *, stops_agent: bool) -> dict[str, Path]:
    """Run the collect commands, and store what `task.toml` lists. Returns the copies, by their path in the sandbox.

    The agent's service comes first, so that what it left running can be stopped before the others are asked.
    """
    hooks, copies = config.verifier.collect, {}
    for is_main in (True, False):
        for hook in (hook for hook in hooks if (hook.service == MAIN) == is_main):
            _run_hook(hook, _service(hook.service, sandbox), trial)
        if is_main and stops_agent:
            sandbox.kill_processes()
        for number, artifact in enumerate(config.artifacts):
            source = posixpath.normpath(artifact.source)
            is_log = is_main and source == "/logs/artifacts" and not artifact.destination
            if (artifact.service == MAIN) != is_main or is_log:  # `keep_logs` stores that
                continue
            inside = path_inside(source, sandbox)
            holder = _service(artifact.service, sandbox)
            copy = copies[inside] = _take(inside, trial.scratch / f"artifact-{number}", holder, trial)
            _remove_matching(copy, artifact.exclude)
            trial.files.adopt(copy, f"artifacts/task/{artifact.destination or source}", kind="task-artifact")
    return copies


def _service(name: str, sandbox: Sandbox) -> Neighbour:
    return sandbox if name == MAIN else cast(WithServices, sandbox).service(name)


def path_inside(path: str, sandbox: Sandbox) -> str:
    """Where a path of `task.toml` is."""
    return sandbox.path(path) if path.startswith("/") else f"{sandbox.workdir}/{path}"


def _run_hook(hook: CollectTable, place: Neighbour, trial: Trial) -> None:
    """As in Harbor, a failure does not end the trial: the agent may have broken the service."""
    argv = ["bash" if hook.service == MAIN else "sh", "-c", hook.command]
    done = place.exec(
        Command(argv, trial.settings.scaled(hook.timeout_sec), user=hook.user, merge_stderr=True)
    )
    if done.exit_code:
        said = (
            f"a collect command in {hook.service} exited with {done.exit_code}\n{tail(done.stdout, lines=2)}"
        )
        trial.flag("artifact_left_out", said.strip())


def take_agent_logs(sandbox: Sandbox, trial: Trial) -> dict[str, Path]:
    """Before a separate verifier: store `/logs/agent`, and return what `hand_over` needs of `/logs`."""
    logs = _take("/logs/agent", trial.scratch / "agent-logs", sandbox, trial)
    trial.files.adopt(logs, "artifacts/logs/agent", kind="task-log")
    return {"/logs/artifacts": _take("/logs/artifacts", trial.scratch / "agent-artifacts", sandbox, trial)}


def hand_over(copies: Mapping[str, Path], sandbox: Sandbox) -> None:
    """Put each copy where the agent had it."""
    for target, copy in copies.items():
        if copy.is_dir():
            empty_folders([target], sandbox)
        if copy.exists():
            sandbox.put(copy, target)


def empty_folders(folders: Sequence[str], sandbox: Sandbox) -> None:
    for folder in folders:
        sandbox.exec(Command(["sh", "-c", _PREPARE_FOLDER, "sh", folder], 600, user="root"))


def _take(source: str, copy: Path, sandbox: Neighbour, trial: Trial) -> Path:
    try:
        _report(sandbox.get(source, copy) or (), trial)
    except TrialError as error:  # an agent must not earn another try with a file that cannot be copied
        trial.flag("artifact_left_out", f"{source}: {error}")
    return copy


def keep_logs(sandbox: Sandbox, trial: Trial) -> tuple[Path, list[str]]:
    """Store `/logs`. Returns the copy of `/logs/verifier`, and the paths that are missing from that copy."""
    logs = trial.scratch / "logs"
    left_out = sandbox.get(sandbox.path("/logs"), logs) or []
    trial.files.adopt(logs, "artifacts/logs", kind="task-log")
    if not left_out:
        return logs / "verifier", []
    _report(left_out, trial)
    # Gigabytes in /logs/agent must not crowd out the reward.
    alone = trial.scratch / "verifier"
    return alone, sandbox.get(sandbox.path("/logs/verifier"), alone) or []


def _report(left_out: Sequence[str], trial: Trial) -> None:
    if left_out:
        more = f" and {len(left_out) - 3} more" if len(left_out) > 3 else ""
        names = ", ".join(left_out[:3])
        trial.flag(
            "artifact_left_out", f"not stored, being a link, a special file or too large: {names}{more}"
        )


def _remove_matching(folder: Path, patterns: Sequence[str]) -> None:
    """As `tar --exclude`: a pattern may match from any folder on."""
    patterns = [f"*/{pattern.removeprefix('./').rstrip('/')}" for pattern in patterns]
    for path in sorted(folder.rglob("*"), reverse=True) if patterns else ():
        if any(fnmatch.fnmatchcase(f"/{path.relative_to(folder)}", pattern) for pattern in patterns):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
