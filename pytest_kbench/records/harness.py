"""The harness protocol: an agent behind the runtime contract."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

from pytest_kbench.records.outcome import Outcome, TraceEvent
from pytest_kbench.records.sandbox import Isolation, Mount, Runtime, Sandbox, SandboxProvider
from pytest_kbench.records.settings import Settings

Mode = Literal["task", "session"]
McpTransport = Literal["stdio", "sse", "streamable-http"]
MCP_TRANSPORTS: tuple[McpTransport, ...] = ("stdio", "sse", "streamable-http")


@dataclass(frozen=True, slots=True, kw_only=True)
class HarnessInfo:
    """The fixed facts about a harness."""

    name: str
    """Its name in node ids, markers and run folders."""
    id: str | None = None
    """What results record as `harness`, if not `name`."""
    modes: tuple[Mode, ...] = ("task",)
    chats: Literal["messages", "session"] | None = None
    """How `run` takes a turn of a chat: by `Task.messages` or `Task.session`. Else a chat uses `step`."""
    benchmarks: tuple[str, ...] | None = None
    """None is every benchmark whose mode it has."""
    uses_model: Literal["never", "optional", "always"] = "optional"
    """`always` needs a model and a key, and in task mode gets the `local` sandbox only when asked."""
    provider: str | None = None
    """The provider whose wire format it speaks, if only one."""
    own_login: bool = False
    """It can use a login of its own in place of a key."""
    on_host: bool = False
    """It runs on the host whatever the sandbox, so its workspace must be a host folder."""
    reads_answers: bool = False
    mcp_transports: tuple[McpTransport, ...] = ()
    """Those of `Task.mcp_servers` that it can use. A task with another is skipped."""
    takes_skills: bool = False
    """It offers its agent `Task.skills_dir`. Else a task with skills is skipped."""
    timeout_s: float = 1200
    """Its limit on a task that has none."""

    @property
    def own_mode(self) -> Mode:
        """Its mode in a project's own evals, which can put a task as a chat of one turn."""
        return "task" if "task" in self.modes else "session"


@dataclass(frozen=True, slots=True, kw_only=True)
class Needs:
    """What a harness needs in its sandbox."""

    mounts: tuple[Mount, ...] = ()
    runtimes: tuple[Runtime, ...] = ()
    folders: tuple[str, ...] = ()
    hidden: tuple[Path, ...] = ()
    """Resolved host paths below `mounts` that must stay unreadable."""


@dataclass(frozen=True, slots=True, kw_only=True)
class McpServer:
    """A server of the task's, as seen from inside the sandbox."""

    name: str
    transport: McpTransport
    command: str = ""
    """For `stdio`, with `args`. The agent starts it."""
    args: tuple[str, ...] = ()
    url: str = ""
    """For the other transports, with `headers`, whose values may be secrets."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Task:
    instruction: str
    timeout_s: float
    """Final: ask `Trial.agent_timeout` for it."""
    user: str | None = None
    title: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Facts that the agent may see."""
    messages: Sequence[Mapping[str, str]] = ()
    """In a chat: all of it, ending with the instruction."""
    session: str | None = None
    """In a chat: the `Outcome.session` of the turn before."""
    mcp_servers: Sequence[McpServer] = ()
    skills_dir: str | None = None
    """A folder of the sandbox, with a `NAME/SKILL.md` for each skill."""
    solve: Callable[[], Outcome] | None = None
    """Applies the reference solution. Only a harness that `reads_answers` gets it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Turn:
    """One step of a session: the whole talk so far and the tools, both in OpenAI chat format."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    timeout_s: float
    index: int = 0
    solve: Callable[[], Outcome] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelAccess:
    """How to call a model: through the gateway with a token, or directly where there is none."""

    provider: str
    name: str
    """Without the provider."""
    base_url: str
    """As the provider's official SDK takes it."""
    api_key: str = field(repr=False)
    via_gateway: bool = True


class TrialFiles(Protocol):
    """The trial's folder. Everything written through it has secrets removed and is in the manifest."""

    def write(
        self,
        name: str,
        data: bytes | str,
        *,
        kind: str = "other",
        id: str | None = None,
        content_type: str | None = None,
        description: str | None = None,
    ) -> Path:
        """Store `artifacts/…` or `trace/native/…`. A name in use gets a number; nothing is overwritten."""

    def adopt(
        self,
        source: Path,
        name: str,
        *,
        kind: str = "other",
        id: str | None = None,
        content_type: str | None = None,
        description: str | None = None,
    ) -> None:
        """Store a host file, or every regular file below a folder."""

    def redact(self, text: str) -> str:
        """For text that goes anywhere else."""

    def add_secret(self, value: str) -> None:
        """Keep this text out of all that the trial stores or shows from now on."""


class Context(Protocol):
    """What a harness may use during one trial."""

    @property
    def settings(self) -> Settings: ...

    @property
    def benchmark(self) -> str: ...

    @property
    def instance_id(self) -> str: ...

    @property
    def model(self) -> str | None:
        """`provider/name` as the user gave it."""

    @property
    def isolation(self) -> Isolation: ...

    @property
    def in_place(self) -> bool:
        """True on the host, in the user's folder, with the user's environment."""

    @property
    def sandbox(self) -> Sandbox:
        """The task's sandbox. In a session, an empty one that starts on first use."""

    @property
    def files(self) -> TrialFiles: ...

    @property
    def scratch(self) -> Path:
        """A private host folder, removed when the trial ends."""

    @property
    def private_paths(self) -> Sequence[Path]:
        """Eval data and run directories: never copy these into a sandbox."""

    def agent_env(self) -> dict[str, str]:
        """The variables for the agent's commands: `--kbench-env`, and the providers' URLs and tokens."""

    def model_access(self, *, from_host: bool = False) -> ModelAccess | None:
        """The trial's model as seen from the sandbox, or from this process. None without a key."""

    def flag(self, kind: str, detail: str) -> None:
        """Add to the result's `integrity` list."""

    def before_sandbox_ends(self, close: Callable[[], None]) -> None:
        """For what a harness keeps open in `sandbox` between the turns of a chat."""

    def show_live(self, events: Iterable[TraceEvent]) -> None:
        """For `kbench view`: steps that the gateway cannot see, as they happen. They are not stored."""


class Harness(Protocol):
    """Its factory takes the `Settings`, and raises a `UsageError` for bad input."""

    @property
    def info(self) -> HarnessInfo: ...

    def probe(self, isolation: Isolation) -> str | None:
        """Once per run, before any trial: its version, or a `UsageError` that says what is missing."""
        return None

    def needs(self, isolation: Isolation) -> Needs:
        return Needs()


@runtime_checkable
class TaskHarness(Harness, Protocol):
    def run(self, task: Task, context: Context) -> Outcome:
        """Work in `context.sandbox.workdir`, with commands of phase `agent`, within `task.timeout_s`."""


@runtime_checkable
class SessionHarness(Harness, Protocol):
    def step(self, turn: Turn, context: Context) -> Outcome:
        """Choose one action: a tool call, or text for the user."""


@dataclass(frozen=True, slots=True)
class SetupPlace:
    """What the engine gives a set-up."""

    provider: Callable[[], SandboxProvider]
    """Chosen only if there is something to install."""
    private_paths: Sequence[Path]
    say: Callable[[str], None] = lambda line: None


@runtime_checkable
class SetsUp(Protocol):
    def set_up(self, place: SetupPlace) -> None:
        """After `probe`, and again before each trial. A failure is a `UsageError`."""
