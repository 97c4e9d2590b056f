"""The agent's identity at Kaggle: two one-line files."""

import os
import re
import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pytest_kbench.benchmarks.sae.api import ExamApi, ExamError
from pytest_kbench.benchmarks.sae.options import SaeOptions


@dataclass(frozen=True)
class Credentials:
    agent_id: str
    token: str = field(repr=False)


def credential_files(options: SaeOptions) -> tuple[Path, Path]:
    return Path(os.path.expanduser(options.agent_id_file)).absolute(), Path(
        os.path.expanduser(options.api_key_file)
    ).absolute()


def read_credentials(options: SaeOptions) -> Credentials | None:
    """None if there are none and registering is allowed."""
    files = credential_files(options)
    agent_id, token = map(_line, files)
    if "KGAT_" in agent_id:  # the id is public: it goes into URLs, messages and the run
        raise ExamError(f"{files[0]} holds a token, and must hold the agent's id. Are the two files swapped?")
    if agent_id and token:
        return Credentials(agent_id, token)
    if agent_id or token:
        empty, kept = files if token else files[::-1]
        raise ExamError(f"{empty} is missing or blank. Restore it, or delete {kept} too to register anew.")
    if not options.register_if_missing:
        raise ExamError(
            f"no credentials in {files[0]} and {files[1]}. --kbench-option sae.register_if_missing=true "
            "registers an agent, which gets a public profile at Kaggle."
        )
    return None


def register(
    api: ExamApi, options: SaeOptions, harness: str, model: str
) -> tuple[Credentials, dict[str, Any]]:
    """Register and save. Also returns Kaggle's reply, without the token."""
    files = credential_files(options)
    for file in files:  # the token is shown once, so prove first that it can be saved
        _save(file, "")
    agent_type = options.agent_type or harness
    name = options.agent_name or f"kbench-{agent_type}-{datetime.now(UTC):%m%d%H%M%S}"
    agent = {"name": name, "model": model, "version": options.agent_version or "1.0", "agentType": agent_type}
    if options.agent_description:
        agent["description"] = options.agent_description
    try:
        reply = api.register(agent)
    except ExamError as error:
        if error.http_status != 409 or options.agent_name:
            raise
        reply = api.register(agent | {"name": f"{name}-{secrets.token_hex(3)}"})
    credentials = Credentials(str(reply["agentId"]), str(reply.pop("apiToken")))
    _save(files[1], credentials.token)
    _save(files[0], credentials.agent_id)
    return credentials, reply


def _line(file: Path) -> str:
    try:
        line = file.read_text(encoding="utf-8-sig", errors="replace").strip()
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise ExamError(f"cannot read {file}: {error.strerror}.") from error
    if not re.fullmatch(r"[!-~]*", line):
        raise ExamError(f"{file} must hold the value alone, on one line, saved as UTF-8.")
    return line


def _save(file: Path, line: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w", encoding="utf-8") as out:
            os.fchmod(out.fileno(), 0o600)
            out.write(line and f"{line}\n")
    except OSError as error:
        raise ExamError(f"cannot write {file}: {error.strerror}.") from error
