"""The files that a trial takes out of its sandbox."""

import fnmatch
import posixpath
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_kbench.harbor.task_toml import Artifact
from pytest_kbench.records.benchmark import Trial
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.sandbox import Command, Sandbox

_PREPARE_FOLDER = 'mkdir -p -- "$1" && find "$1" -mindepth 1 -delete && chmod 777 "$1"'


def keep_declared(artifacts: Sequence[Artifact], sandbox: Sandbox, trial: Trial) -> dict[str, Path]:
    """Store what `task.toml` lists, as the agent left it. Returns the copies, by their path in the sandbox."""
    copies = {}
    for number, artifact in enumerate(artifacts):
        source = posixpath.normpath(artifact.source)
        if source == "/logs/artifacts" and not artifact.destination:
            continue  # `keep_logs` stores it
        inside = sandbox.path(source) if source.startswith("/") else f"{sandbox.workdir}/{source}"
        copy = copies[inside] = _take(inside, trial.scratch / f"artifact-{number}", sandbox, trial)
        _remove_matching(copy, artifact.exclude)
        trial.files.adopt(copy, f"artifacts/task/{artifact.destination or source}", kind="task-artifact")
    return copies


def take_agent_logs(sandbox: Sandbox, trial: Trial) -> dict[str, Path]:
    """Before a separate verifier: store `/logs/agent`, and return what `hand_over` needs of `/logs`."""
    logs = _take("/logs/agent", trial.scratch / "agent-logs", sandbox, trial)
    trial.files.adopt(logs, "artifacts/logs/agent", kind="task-log")
    return {"/logs/artifacts": _take("/logs/artifacts", trial.scratch / "agent-artifacts", sandbox, trial)}


def hand_over(copies: Mapping[str, Path], sandbox: Sandbox) -> None:
    """Put each copy where the agent had it."""
    for target, copy in copies.items():
        if copy.is_dir():
            sandbox.exec(Command(["sh", "-c", _PREPARE_FOLDER, "sh", target], 600, user="root"))
        if copy.exists():
            sandbox.put(copy, target)


def _take(source: str, copy: Path, sandbox: Sandbox, trial: Trial) -> Path:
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
