"""A folder with `adapter.manifest.json`: an agent behind the `kbench.adapter/v1` protocol."""

import dataclasses
import functools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pytest_kbench.harnesses.adapter.manifest import MANIFEST, MODE_OF, Manifest, manifest_file, read_manifest
from pytest_kbench.harnesses.adapter.outcome import read_outcome
from pytest_kbench.harnesses.agent_folder import AgentFolder, is_saved_for_windows
from pytest_kbench.harnesses.setup_phase import AgentSetup
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.harness import Context, Harness, HarnessInfo, Mode, Needs, SetupPlace, Task, Turn
from pytest_kbench.records.outcome import ErrorInfo, Outcome
from pytest_kbench.records.sandbox import Command, Completed, Isolation, Mount, Runtime, Sandbox
from pytest_kbench.records.settings import Settings

_FILES = re.compile(
    r"(?i).*\.env|\.env[._-].*|\.(envrc|netrc|npmrc|pypirc|git-credentials|kaggle-agent-api-key|dev\.vars)"
)
# A checkout's .git/config can hold a token, and earlier runs hold answers.
_FOLDERS = frozenset({".git", ".kbench", ".ssh", ".aws"})
_LIBRARIES = frozenset({"node_modules", "site-packages", "__pycache__"})


def secrets_below(mount: Path) -> Iterator[Path]:
    """The usual places for keys, resolved. Only a file counts as `.env`: a folder of that name is a venv."""
    for folder, folders, files in os.walk(mount):
        for name in (*filter(_FILES.fullmatch, files), *_FOLDERS.intersection(folders)):
            yield Path(os.path.realpath(f"{folder}/{name}"))
        folders[:] = set(folders) - _FOLDERS - _LIBRARIES


_LAUNCHERS: dict[str, Runtime] = {"python": "python3", "node": "node"}
_HOME, _INPUT = "/adapter", "/adapter-input"
_BRIDGE_PREFIX = "KBENCH_CLI_"


class Adapter(Harness):
    def __init__(self, settings: Settings, path: Path, *, config: Mapping[str, Any] | None = None) -> None:
        """`path` is the folder or the manifest. `config` is added to the input's."""
        file = manifest_file(path)
        self.manifest = manifest = read_manifest(file)
        self._home = file.parent
        self._entry = Path(os.path.normpath(self._home / manifest.entry))
        if problem := entry_problem(manifest, self._entry):
            raise UsageError(f"{file}: {problem}")
        self._folder = AgentFolder(self._home, self._entry, settings)
        self._setup = AgentSetup.of_folder(manifest.id, self._folder, settings)
        self._mounts = [Path(os.path.normpath(self._home / mount)) for mount in manifest.mounts]
        self._launcher = _LAUNCHERS.get(manifest.kind)
        self._runtimes = tuple(dict.fromkeys(filter(None, (self._launcher, *manifest.runtimes))))
        self._installed: tuple[Sandbox, str] | None = None
        extra = {k.partition(".")[2]: v for k, v in settings.options.items() if k.startswith("adapter.")}
        self._config = {**(config or {}), "extra": extra or None}
        declared, modes = manifest.supported_benchmarks, tuple(manifest.capabilities.run_modes)
        # The protocol has no word for a project's own evals, so it cannot rule them out.
        own = [name for name in (*settings.benchmarks, "python") if name not in MODE_OF]
        self._info = HarnessInfo(
            name=manifest.id,
            id="custom-adapter",
            modes=modes,
            benchmarks=None if declared is None else tuple(dict.fromkeys((*declared, *own))),
        )

    @property
    def info(self) -> HarnessInfo:
        return self._info

    def probe(self, isolation: Isolation) -> str:
        if not self._entry.is_relative_to(self._home):
            raise UsageError(
                f"{self._home / MANIFEST}: the entry {self._entry} lies outside the adapter's folder, and a "
                "sandbox gets only that folder. Move the manifest up."
            )
        for mount in self._mounts:
            if not mount.exists():
                raise UsageError(f"{self._home / MANIFEST}: mounts: {mount} does not exist.")
        return f"{self.manifest.version}+{self._folder.digest}"

    def set_up(self, place: SetupPlace) -> None:
        if self._setup:
            self._setup.ensure(place)

    def needs(self, isolation: Isolation) -> Needs:
        needs = Needs(runtimes=self._runtimes, folders=(_HOME, _INPUT))
        if isolation != "none":
            mounts = tuple(Mount(path, str(path)) for path in self._mounts)
            needs = dataclasses.replace(needs, mounts=mounts, hidden=self._secrets)
        return self._setup.added_to(needs, isolation) if self._setup else needs

    @functools.cached_property
    def _secrets(self) -> tuple[Path, ...]:
        return tuple(secret for mount in self._mounts for secret in secrets_below(mount))

    def run(self, task: Task, context: Context) -> Outcome:
        about = {
            "instruction": task.instruction,
            "title": task.title,
            "metadata": dict(task.metadata) or None,
        }
        return self.vouch(self._call(task, about, {}, context), context)

    def step(self, turn: Turn, context: Context) -> Outcome:
        folder = context.sandbox.path(_INPUT)
        about = {
            "initialObservation": {
                "messagesFile": f"{folder}/messages.json",
                "toolsFile": f"{folder}/tools.json",
            },
            "actionSpace": {"type": "adapter-session"},
        }
        files = {"messages.json": list(turn.messages), "tools.json": list(turn.tools)}
        return self.vouch(self._call(turn, about, files, context), context)

    def vouch(self, outcome: Outcome, context: Context) -> Outcome:
        """An error is a free retry, and the agent inside an adapter can cause one."""
        if outcome.status in ("invalid_adapter", "unsupported_capability"):  # the gateway checks the others
            context.flag("unverified_excuse", f"{outcome.status} rests on the adapter's own exit or word")
        return outcome

    def execute(self, command: Command, sandbox: Sandbox) -> Completed:
        return sandbox.exec(command)

    def _call(
        self, work: Task | Turn, about: dict[str, Any], files: dict[str, Any], context: Context
    ) -> Outcome:
        sandbox = context.sandbox
        home, inputs = self._place(context), sandbox.path(_INPUT)
        mode: Mode = "task" if isinstance(work, Task) else "session"
        payload = _compact(self._input(mode, about, work.timeout_s, context))
        aside = Path(tempfile.mkdtemp(dir=context.scratch))
        for name, content in {"input.json": payload, **{n: _compact(v) for n, v in files.items()}}.items():
            (aside / name).write_bytes(content)
        sandbox.put(aside, inputs)
        entry = os.path.normpath(os.path.join(home, os.path.relpath(self._entry, self._home)))
        command = Command(
            [_program(self._launcher, context), entry] if self._launcher else [entry],
            work.timeout_s,
            cwd=home,
            env={**self._env(context), "KBENCH_ADAPTER_INPUT": f"{inputs}/input.json"},
            stdin=payload,
            user=work.user if isinstance(work, Task) else None,
            phase="agent",
        )
        outcome = read_outcome(self.execute(command, sandbox), context, home=home, mode=mode)
        is_unmended = context.in_place and not self._launcher
        if outcome.status == "invalid_adapter" and is_unmended and is_saved_for_windows(self._entry):
            cause = f"{self._entry} has CRLF line ends or a BOM, which break a script. Save it with LF."
            return dataclasses.replace(outcome, error=ErrorInfo(message=cause))
        return outcome

    def _input(self, mode: Mode, about: dict[str, Any], timeout_s: float, context: Context) -> dict[str, Any]:
        settings, access, workdir = context.settings, context.model_access(), context.sandbox.workdir
        config = {
            "modelName": context.model,
            "timeoutMs": round(timeout_s * 1000),
            "temperature": settings.temperature,
            # Behind the gateway the key is a token, which the provider itself would not take.
            "baseUrl": settings.base_url
            and (access.base_url if access and access.via_gateway else settings.base_url),
            "apiKeyEnv": settings.api_key_env,
            **self._config,
        }
        kind = "host" if context.isolation == "none" else "container"
        place = {"workdir": workdir, "repoPath": workdir, "sandbox": {"type": kind}}
        about = {"benchmark": context.benchmark, "instanceId": context.instance_id, **about, "env": place}
        return {"mode": mode, mode: _given(about), "env": place, "config": _given(config)}

    def _env(self, context: Context) -> dict[str, str]:
        env = {name: value for name, value in os.environ.items() if name.startswith(_BRIDGE_PREFIX)}
        env |= {f"KBENCH_{name.upper()}": _program(name, context) for name in self.manifest.runtimes}
        env |= context.agent_env() | (self._setup.env(context.isolation) if self._setup else {})
        if context.settings.api_key_env and (access := context.model_access()):
            env[context.settings.api_key_env] = access.api_key
        return env

    def _place(self, context: Context) -> str:
        """The adapter's folder as its commands see it. The steps of a session share one copy."""
        if context.in_place:
            return str(self._home)
        if self._installed is None or self._installed[0] is not context.sandbox:
            self._installed = context.sandbox, self._folder.install(context, _HOME)
        return self._installed[1]


def entry_problem(manifest: Manifest, entry: Path) -> str | None:
    if not os.path.isfile(entry):
        return f"entry: {entry} is not a file."
    if manifest.kind == "cli" and not os.access(entry, os.X_OK):
        return f"entry: a cli adapter's entry must be executable. Run: chmod +x {entry}"
    return None


def _program(runtime: Runtime, context: Context) -> str:
    """In place, the user's own interpreter: it has the adapter's packages, and ours may not."""
    return runtime if context.in_place and shutil.which(runtime) else context.sandbox.program(runtime)


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _compact(value: object) -> bytes:
    """Shell runners find the mode by searching for `"mode":"session"`, with no space in it."""
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)
    return text.encode(errors="backslashreplace")
