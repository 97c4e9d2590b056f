"""What running any of the agent CLIs takes."""

import abc
import contextlib
import dataclasses
import glob
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from pytest_kbench.harnesses.agent_clis.installation import Installation, keep_secret
from pytest_kbench.harnesses.agent_clis.program import Package
from pytest_kbench.harnesses.event_stream import ODD_SHAPE, Event, EventStream, json_objects
from pytest_kbench.harnesses.git_changes import GitChanges
from pytest_kbench.harnesses.probe_report import ProbeReport
from pytest_kbench.harnesses.setup_phase import ExactVersion
from pytest_kbench.harnesses.task_tools import copy_skills
from pytest_kbench.providers.access import PROVIDERS, find_upstream, missing_key, provider_variables
from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.harness import (
    MCP_TRANSPORTS,
    Context,
    HarnessInfo,
    McpServer,
    McpTransport,
    ModelAccess,
    Needs,
    Task,
)
from pytest_kbench.records.outcome import Outcome, TraceEvent, Usage
from pytest_kbench.records.sandbox import Command, Completed, Isolation
from pytest_kbench.records.settings import Options, Settings
from pytest_kbench.system.secrets import MASK

_HOME = "/kbench-agent/home"
"""The CLI's configuration and caches: outside the workspace, so never in the patch."""
_STREAM_LIMIT = 64 * 2**20


class CliOptions(Options):
    args: str = ""
    """More arguments for the CLI, as a shell would split them."""
    version: ExactVersion | None = None
    """Fetch this one with npm, and leave the user's own install aside."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Setup:
    model: str
    access: ModelAccess | None
    """None when the CLI uses its own login."""
    home: str
    """This trial's own folder, as the CLI sees it."""
    inherited: Path | None
    """The user's configuration folder, if all of its settings apply. We write nothing to it."""
    users_home: bool
    """The CLI runs on that folder, and not on `home`."""
    offline: bool
    """It may reach its model alone, so the provider must not search the web for it."""
    session: str | None = None
    """The CLI's own session to continue, in a chat."""
    mcp_servers: Sequence[McpServer] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Launch:
    args: Sequence[str]
    env: Mapping[str, str]
    files: Mapping[str, str] = field(default_factory=dict)
    """Written below `Setup.home`."""


def cli_info(
    name: str, provider: str, mcp_transports: tuple[McpTransport, ...] = MCP_TRANSPORTS
) -> HarnessInfo:
    return HarnessInfo(
        name=name,
        chats="session",
        uses_model="always",
        provider=provider,
        own_login=True,
        timeout_s=1800,
        mcp_transports=mcp_transports,
        takes_skills=True,
    )


def _without_tokens(event: TraceEvent) -> TraceEvent:
    """A token that the CLI renews is known only once it has stopped. Until then, what looks like one is masked."""

    def masked(word: re.Match[str]) -> str:
        return MASK if all(re.search(kind, word[0]) for kind in ("[a-z]", "[A-Z]", "[0-9]")) else word[0]

    return event.model_copy(
        update={"message": event.message and re.sub(r"[\w.~+-]{40,}", masked, event.message)}
    )


def _since(before: Usage, now: Usage) -> Usage:
    earlier = dict(before)
    figures = {name: value for name, value in now if isinstance(value, int | float)}
    return now.model_copy(
        update={name: max(value - (earlier.get(name) or 0), 0) for name, value in figures.items()}
    )


class AgentCli(abc.ABC):
    info: ClassVar[HarnessInfo]
    package: ClassVar[Package]
    help_args: ClassVar[Sequence[str]] = ("--help",)
    help_strings: ClassVar[Mapping[str, Sequence[str]]]
    """By probe check id: what the help text must hold."""
    fixed_env: ClassVar[Mapping[str, str]] = {}
    home_variable: ClassVar[str]
    home_folders: ClassVar[Sequence[str]] = ()
    skills_folder: ClassVar[str] = "skills"
    """Below the home."""
    login_file: ClassVar[str]
    login_variables: ClassVar[Sequence[str]] = ()
    inherits_in_place: ClassVar[bool] = True
    key_needs_own_home: ClassVar[bool] = False
    counts_whole_session: ClassVar[bool] = True
    """The usage in a continued session's stream includes that of the earlier turns."""
    stream: ClassVar[type[EventStream]]
    stream_file: ClassVar[str]
    sessions_folder: ClassVar[str]
    """Below the home."""
    sessions_artifact: ClassVar[str]

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._counted: dict[str, Usage | None] = {}
        """What each chat's session has used so far."""
        options = settings.options_for(self.info.name, CliOptions)
        self._installation = Installation(
            self.info.name,
            self.package,
            home_variable=self.home_variable,
            env=self.fixed_env,
            wanted=options.version,
        )
        try:
            self._extra_args = shlex.split(options.args)
        except ValueError as error:
            raise UsageError(f"--kbench-option {self.info.name}.args: {error}.") from error

    @abc.abstractmethod
    def launch(self, setup: Setup) -> Launch: ...

    @abc.abstractmethod
    def default_home(self) -> Path: ...

    @abc.abstractmethod
    def transcript_glob(self, session_id: str) -> str:
        """Below `sessions_folder`."""

    @abc.abstractmethod
    def transcript_usage(self, entries: Iterable[Event]) -> Usage | None:
        """For a run that broke off before its stream gave totals."""

    def inspect(self) -> ProbeReport:
        return self._installation.inspect(self.help_args, self.help_strings)

    def probe(self, isolation: Isolation) -> str | None:
        version = self.inspect().usable_version()
        if isolation != "none" and self._settings.config_mode == "inherit":
            self._check_key_or_login()
        self._installation.check_fits(isolation)
        return version

    def needs(self, isolation: Isolation) -> Needs:
        folders = (_HOME, *(f"{_HOME}/{name}" for name in self.home_folders))
        return dataclasses.replace(self._installation.needs(isolation), folders=folders)

    def run(self, task: Task, context: Context) -> Outcome:
        sandbox, access = context.sandbox, context.model_access()
        by_default = "inherit" if context.in_place and self.inherits_in_place else "isolated"
        inherit = (self._settings.config_mode or by_default) == "inherit"
        inherited = self._users_home if inherit and context.in_place else None
        setup = Setup(
            model=access.name if access else (context.model or "").split("/", 1)[-1],
            access=access,
            home=sandbox.path(_HOME),
            inherited=inherited,
            offline=self._settings.network == "model",
            users_home=inherited is not None and not (access and self.key_needs_own_home),
            session=task.session,
            mcp_servers=task.mcp_servers,
        )
        launch = self.launch(setup)
        own_folders = {} if setup.users_home else {self.home_variable: setup.home}
        env = {**own_folders, **self.fixed_env, **context.agent_env(), **launch.env}
        if access is None:
            env |= self._bring_login(setup, context, inherit)
        for name, content in launch.files.items():
            sandbox.put(content.encode(), f"{setup.home}/{name}")
            if not inherited:  # the user's settings may hold secrets that we do not know
                context.files.write(f"artifacts/{self.package.command}-home/{name}", content)

        copy_skills(task, context, f"{setup.home}/{self.skills_folder}")

        changes, stream = GitChanges(context), self.stream()
        self._keep_login_secret(setup, context)

        def feed(chunk: bytes) -> None:
            seen = len(stream.trace)
            stream.feed(chunk)
            if not (access and access.via_gateway):
                context.show_live(map(_without_tokens, stream.trace[seen:]))

        # At the very start, a slash would make the instruction one of the CLI's own commands.
        prompt = f"\n{task.instruction}" if task.instruction.startswith("/") else task.instruction
        completed = sandbox.exec(
            Command(
                [*self._installation.argv(context), *launch.args, *self._extra_args],
                task.timeout_s,
                env=env,
                stdin=prompt.encode(errors="replace"),
                user=task.user,
                phase="agent",
                output_limit=_STREAM_LIMIT,
                on_stdout=feed,
            )
        )
        outcome = dataclasses.replace(stream.outcome(completed), patch=changes.patch())
        self._keep_login_secret(setup, context)
        outcome = self._store(
            outcome, completed, self._transcripts(stream.session_id, setup, context), context
        )
        if not (task.messages and stream.session_id):
            return outcome
        before = self._counted.pop(task.session or "", None)
        counts_session = self.counts_whole_session or stream.usage is None  # a transcript always does
        usage = outcome.usage and before and counts_session and _since(before, outcome.usage)
        self._counted[stream.session_id] = Usage.total(filter(None, (before, usage or outcome.usage)))
        return dataclasses.replace(outcome, session=stream.session_id, usage=usage or outcome.usage)

    @property
    def _users_home(self) -> Path:
        return Path(os.environ.get(self.home_variable) or self.default_home()).absolute()

    def _check_key_or_login(self) -> None:
        provider, settings = PROVIDERS[self.info.provider or ""], self._settings
        if (
            settings.replay
            or self._has_login()
            or find_upstream(provider, provider_variables(settings), settings)
        ):
            return
        raise UsageError(
            f"{missing_key(provider, self.info.name, settings)} Or log in: --kbench-config-mode=inherit "
            f"found no {self._users_home / self.login_file}."
        )

    def _has_login(self) -> bool:
        return (self._users_home / self.login_file).is_file() or any(
            map(os.environ.get, self.login_variables)
        )

    def _bring_login(self, setup: Setup, context: Context, inherit: bool) -> dict[str, str]:
        """Copy the login alone into the trial's home. Returns the variables that are part of it."""
        if setup.users_home:
            return {}
        login = self._users_home / self.login_file
        if not (inherit and self._has_login()):
            lack = f"{login} does not exist" if inherit else "its configuration is isolated"
            raise TrialError(
                f"{self.info.name} has no key that it can reach, and no login: {lack}",
                status="provider_error",
                kind="missing_or_invalid_auth",
            )
        if login.is_file():
            context.sandbox.put(login.read_bytes(), f"{setup.home}/{self.login_file}")
        return {name: value for name in self.login_variables if (value := os.environ.get(name))}

    def _keep_login_secret(self, setup: Setup, context: Context) -> None:
        """Called again once the agent has stopped, as the CLI may have renewed its tokens."""
        logins = []
        if setup.access is None or context.isolation == "none":  # on the host, any agent can read it
            logins.append(self._users_home / self.login_file)
        if setup.access is None and not setup.users_home:
            logins.append(context.scratch / f"login-{os.urandom(4).hex()}")
            context.sandbox.get(f"{setup.home}/{self.login_file}", logins[-1], limit=2**20)
        for login in logins:
            with contextlib.suppress(OSError):
                keep_secret(login.read_bytes(), context.files)

    def _transcripts(self, session_id: str | None, setup: Setup, context: Context) -> list[Path]:
        if not session_id:
            return []
        folder = self._users_home / self.sessions_folder
        if not setup.users_home:
            folder = context.scratch / f"sessions-{os.urandom(4).hex()}"
            context.sandbox.get(f"{setup.home}/{self.sessions_folder}", folder, limit=_STREAM_LIMIT)
        pattern = self.transcript_glob(glob.escape(re.sub(r"[^\w-]", "", session_id)))
        return sorted(file for file in folder.glob(pattern) if file.is_file())

    def _store(
        self, outcome: Outcome, completed: Completed, transcripts: list[Path], context: Context
    ) -> Outcome:
        files, name = context.files, self.info.name
        stdout = files.write(f"artifacts/{name}.stdout.txt", completed.stdout, kind="stdout")
        stderr = files.write(f"artifacts/{name}.stderr.txt", completed.stderr, kind="stderr")
        trace = files.write(
            f"trace/native/{self.stream_file}", completed.stdout, kind="trajectory", id="trace-1"
        )
        usage, sessions = outcome.usage, []
        for number, transcript in enumerate(transcripts, 1):
            content, target = transcript.read_bytes(), f"artifacts/{self.sessions_artifact}/{transcript.name}"
            sessions.append(str(files.write(target, content, kind="session", id=f"session-{number}")))
            with contextlib.suppress(*ODD_SHAPE):
                usage = usage or self.transcript_usage(json_objects(content.splitlines()))
        native: dict[str, Any] = {
            "ok": outcome.status == "ok",
            "exitCode": completed.exit_code,
            "finalText": outcome.final_text,
            "patch": outcome.patch,
            "usage": usage
            and {
                "input_tokens": usage.input_tokens,
                "cached_input_tokens": usage.cache_tokens,
                "output_tokens": usage.output_tokens,
            },
            "stdoutPath": str(stdout),
            "stderrPath": str(stderr),
            "sessionFiles": sessions,
            "artifactManifestPath": str(stdout.with_name("manifest.json")),
            "traceFiles": [str(trace)],
            "error": outcome.error and outcome.error.message,
        }
        native = {key: value for key, value in native.items() if value is not None}
        return dataclasses.replace(outcome, usage=usage, native=native)
