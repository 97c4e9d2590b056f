"""An agent that is a few lines of data: how to install it, point it at its model and start it.

Ours are in `agents/`, a user's is a folder with `agent.toml`, and the `acp` harness takes the same from options.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import json
import os
import re
import string
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    JsonValue,
    PositiveFloat,
    ValidationError,
    model_validator,
)

from pytest_kbench.harnesses.agent_folder import AgentFolder
from pytest_kbench.harnesses.git_changes import GitChanges
from pytest_kbench.harnesses.runner import run_script
from pytest_kbench.harnesses.setup_phase import AgentSetup, ExactVersion
from pytest_kbench.harnesses.task_tools import copy_skills
from pytest_kbench.providers.access import Provider, WireName, known_providers, split_model
from pytest_kbench.records.errors import TrialError, UsageError, field_problems
from pytest_kbench.records.harness import (
    MCP_TRANSPORTS,
    Context,
    Harness,
    HarnessInfo,
    Needs,
    SetupPlace,
    Task,
)
from pytest_kbench.records.outcome import Outcome
from pytest_kbench.records.sandbox import Command, Isolation
from pytest_kbench.records.settings import Options, Settings
from pytest_kbench.system.files import parse_toml

if TYPE_CHECKING:
    from pytest_kbench.harnesses.acp import AcpSession

_HOME = "/kbench-agent/home"
_LARGEST = 2**20


def _below_home(path: str) -> str:
    if not path or path.startswith("/") or ".." in path.split("/"):
        raise ValueError("give a relative path, which is taken from $KBENCH_AGENT_HOME")
    return path


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError("this is not the name of a variable")
    return name


_BelowHome = Annotated[str, AfterValidator(_below_home)]
_Variables = dict[Annotated[str, AfterValidator(_variable_name)], JsonValue]


class Declaration(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    version: ExactVersion | None = None
    setup: str | None = None
    acp: str | None = None
    run: str | None = None
    apis: dict[WireName, _Variables] = {}
    env: _Variables = {}
    files: dict[_BelowHome, JsonValue] = {}
    skills: _BelowHome | None = None

    @model_validator(mode="after")
    def _has_one_command(self) -> Self:
        if bool(self.acp) == bool(self.run):
            raise ValueError("give the agent's command as either `acp` or `run`")
        return self


def _read(file: Path) -> Declaration:
    try:
        if file.stat().st_size > _LARGEST:
            raise ValueError(f"it is larger than the limit of {_LARGEST >> 20} MiB")
        return Declaration.model_validate(parse_toml(file.read_text("utf-8-sig")))
    except ValidationError as error:
        keys = ", ".join(Declaration.model_fields)
        raise UsageError(f"{file}: {field_problems(error)}. Its keys are {keys}.") from error
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {file}: {error}.") from error


class NamedOptions(Options):
    version: ExactVersion | None = None
    args: str = ""
    """Added to its command, as a shell takes them."""


class AcpOptions(Options):
    command: str = ""
    setup: str | None = None
    start_timeout: PositiveFloat = 120
    """Seconds for any ACP agent to open its session."""


def from_name(name: str, settings: Settings) -> "DeclaredAgent":
    declared = _read(Path(__file__).with_name("agents") / f"{name}.toml")
    options, how = settings.options_for(name, NamedOptions), "acp" if declared.acp else "run"
    changes = {
        "version": options.version or declared.version,
        how: f"{getattr(declared, how)} {options.args}",
    }
    return DeclaredAgent(name, declared.model_copy(update=changes), settings)


def from_folder(settings: Settings, path: Path) -> "DeclaredAgent":
    file = path / "agent.toml"
    return DeclaredAgent(path.name, _read(file), settings, AgentFolder(path, file, settings))


def from_options(settings: Settings) -> "DeclaredAgent":
    options = settings.options_for("acp", AcpOptions)
    declared = Declaration.model_construct(acp=options.command.strip(), setup=options.setup)
    return DeclaredAgent("acp", declared, settings)


class DeclaredAgent(Harness):
    def __init__(
        self, name: str, declared: Declaration, settings: Settings, folder: AgentFolder | None = None
    ) -> None:
        self._declared, self._settings, self._folder = declared, settings, folder
        self._start_timeout_s = settings.scaled(settings.options_for("acp", AcpOptions).start_timeout)
        self._chats: dict[str, AcpSession] = {}
        speaks_acp = declared.run is None
        self._info = HarnessInfo(
            name=name,
            chats="session" if speaks_acp else None,
            uses_model="always" if declared.apis else "optional",
            mcp_transports=MCP_TRANSPORTS if speaks_acp else (),
            takes_skills=declared.skills is not None,
            timeout_s=1800,
        )

    @property
    def info(self) -> HarnessInfo:
        return self._info

    def probe(self, isolation: Isolation) -> str:
        declared, name = self._declared, self.info.name
        if declared.run is None:
            if not declared.acp:
                raise UsageError(
                    "acp needs the agent's command: --kbench-option 'acp.command=my-agent --acp'."
                )
            if not importlib.util.find_spec("acp"):
                raise UsageError(f"{name} needs the protocol's SDK: pip install 'pytest-kbench[acp]'.")
            if isolation == "remote":
                raise UsageError(
                    f"{name} speaks ACP, which needs the sandbox local, bwrap, docker or podman."
                )
        if declared.apis and self._settings.network == "none":
            raise UsageError(f"{name} cannot reach its model with --kbench-network=none. Use model instead.")
        for model in self._settings.models if declared.apis else ():
            self._api_variables(split_model(model, known_providers(self._settings))[0])
        if self._folder:
            return "+".join(filter(None, (declared.version, self._folder.digest)))
        return declared.version or f"sha256:{hashlib.sha256(repr(declared).encode()).hexdigest()[:16]}"

    def set_up(self, place: SetupPlace) -> None:
        if self._declared.acp:  # the SDK takes a second to load, which is not the agent's time
            importlib.import_module("pytest_kbench.harnesses.acp")
        if self._setup:
            self._setup.ensure(place)

    def needs(self, isolation: Isolation) -> Needs:
        needs = Needs(folders=(_HOME, "/output") if self._declared.run else (_HOME,))
        return self._setup.added_to(needs, isolation) if self._setup else needs

    def run(self, task: Task, context: Context) -> Outcome:
        changes = GitChanges(context)
        if script := self._declared.run:
            env, home = self._prepare(task, context), context.sandbox.path(_HOME)
            outcome = run_script(self.info.name, ["sh", "-c", script], env, task, context, home=home)
        else:
            outcome = self._ask(task, context)
        return dataclasses.replace(outcome, patch=changes.patch())

    @functools.cached_property
    def _setup(self) -> AgentSetup | None:
        declared, folder, name = self._declared, self._folder, self.info.name
        version = f"VERSION={declared.version}; " if declared.version else ""
        own = (
            declared.setup is None and folder and AgentSetup.of_folder(name, folder, self._settings, version)
        )
        if own:
            return own
        if not (declared.setup or folder):
            return None
        script = f"VERSION={declared.version or ''}; {declared.setup or ''}"
        return AgentSetup(name, script, self._settings, folder=folder)

    def _ask(self, task: Task, context: Context) -> Outcome:
        from pytest_kbench.harnesses.acp import AcpSession

        key = task.session or os.urandom(8).hex()
        if (session := self._chats.get(key)) is None:
            argv, env = ["sh", "-c", self._declared.acp or ""], self._prepare(task, context)
            command = Command(argv, task.timeout_s, env=env, user=task.user, phase="agent")
            session = self._chats[key] = AcpSession(self.info.name, command, context, self._start_timeout_s)
            context.before_sandbox_ends(lambda: self._end(key))
        elif not session.is_open:
            raise TrialError("the chat's session has ended with its last turn", status="agent_error")
        else:
            context.agent_env()  # which tells the gateway that the agent is at work again
        return dataclasses.replace(session.ask(task), session=key if task.messages else None)

    def _end(self, key: str) -> None:
        with contextlib.suppress(TrialError):  # a lost sandbox is the trial's to report
            self._chats.pop(key).close()

    def _prepare(self, task: Task, context: Context) -> dict[str, str]:
        """Write the agent's files, and return its variables."""
        declared, sandbox = self._declared, context.sandbox
        home, access = sandbox.path(_HOME), context.model_access()
        env = {**context.agent_env(), "KBENCH_AGENT_HOME": home}
        env |= self._setup.env(context.isolation) if self._setup else {}
        if context.model:
            env.setdefault("KBENCH_MODEL", context.model)
        own = dict(declared.env)
        if access:
            env |= {"KBENCH_PROVIDER": access.provider, "KBENCH_MODEL_NAME": access.name}
            env |= {"KBENCH_BASE_URL": access.base_url, "KBENCH_API_KEY": access.api_key}
            if declared.apis:
                own = {**self._api_variables(known_providers(self._settings)[access.provider]), **own}
        for name, value in own.items():
            if name not in self._settings.env or env[name] != self._settings.env[name]:
                env[name] = _as_text(_expanded(value, env))
        for name, value in declared.files.items():
            sandbox.put(_as_text(_expanded(value, env)).encode(), f"{home}/{name}")
        if declared.files:  # for a task's other user
            sandbox.exec(Command(["chmod", "-R", "a+rwX", home], 60, user="0"))
        copy_skills(task, context, f"{home}/{declared.skills}")
        return env

    def _api_variables(self, provider: Provider) -> Mapping[str, JsonValue]:
        apis = self._declared.apis
        wire = "responses" if provider.name == "openai" and "responses" in apis else provider.wire
        if wire not in apis:
            raise UsageError(
                f"{self.info.name} speaks the API {' or '.join(apis)}, and the provider {provider.name} has "
                f"{provider.wire}. Choose another --kbench-model."
            )
        return apis[wire]


def _expanded(value: Any, variables: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {_expanded(key, variables): _expanded(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [_expanded(item, variables) for item in value]
    return string.Template(value).safe_substitute(variables) if isinstance(value, str) else value


def _as_text(value: JsonValue) -> str:
    return value if isinstance(value, str) else json.dumps(value)
