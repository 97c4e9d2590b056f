"""The sandbox protocol: where commands run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from pytest_kbench.records.errors import TrialError

Isolation = Literal["none", "namespace", "container", "remote"]
Runtime = Literal["python3", "node"]

MAIN = "main"
"""The Compose service that is the sandbox."""

OUTPUT_LIMIT = 8 * 2**20
TRANSFER_LIMIT = 256 * 2**20

LONGEST_ARGUMENT = 128 * 1024 - 1
"""Bytes in one argument of a command: Linux's limit."""


@dataclass(frozen=True, slots=True)
class Network:
    """What one phase may reach, besides the sandbox's own loopback and ports given to `Sandbox.reach`."""

    mode: Literal["public", "allowlist", "none"] = "public"
    allowed_hosts: tuple[str, ...] = ()


PUBLIC = Network("public")
OFFLINE = Network("none")


@dataclass(frozen=True, slots=True)
class Mount:
    """A host path, read-only at `target`."""

    source: Path
    target: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Image:
    """A prebuilt image by `name`, or one built from the Dockerfile in `context`."""

    name: str | None = None
    context: Path | None = None
    timeout_s: float = 1800
    """For each of pull, build and start."""
    dockerfile: str = "Dockerfile"
    """From `context`."""
    build_flags: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class ComposeService:
    image: Image
    settings: Mapping[str, Any]
    """Its other keys, for the compose tool. `environment`, `networks` and `volumes` are in their long form."""
    waits_for: Mapping[str, str]
    """`depends_on`: the condition for each service."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Compose:
    """A Compose file, with its variables filled in and its paths absolute."""

    services: Mapping[str, ComposeService]
    """In the order in which they can start."""
    networks: Mapping[str, Mapping[str, Any]]
    volumes: Mapping[str, Mapping[str, Any]]
    asks_of_host: tuple[str, ...]
    """Each place where it reaches beyond its own containers and folder."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxSpec:
    image: Image | None = None
    """Used by containers alone, which take a default image where there is none."""
    compose: Compose | None = None
    """For containers: the sandbox is then its service `MAIN`, with that service's image."""
    workdir: str | None = None
    """Made if absent. None is the image's own, else `/app`."""
    folders: tuple[str, ...] = ()
    """Made empty and writable for every user before the first command."""
    env: Mapping[str, str] = field(default_factory=dict)
    agent_network: Network = PUBLIC
    grader_network: Network = PUBLIC
    cpus: float | None = None
    memory_mb: int | None = None
    storage_mb: int | None = None
    mounts: tuple[Mount, ...] = ()
    runtimes: tuple[Runtime, ...] = ()
    """Interpreters that `Sandbox.program` must offer, whatever the image holds."""
    hidden: tuple[Path, ...] = ()
    """Host paths that must stay unreadable even below a mounted folder."""
    keeps_services: bool = False
    """Asks that the timeout of an agent's command spare what it has detached or put in the background."""
    task_dir: Path | None = None
    """The Harbor task folder, for sandboxes that read it themselves."""
    in_place: Path | None = None
    """Run in this host folder with the user's own environment, and leave the folder there."""


@dataclass(frozen=True, slots=True)
class LiveInput:
    """Two descriptors of the caller's, by which another thread talks to a running command."""

    stdin: int
    """The command reads this, in place of `Command.stdin`."""
    stop: int
    """Once this is readable, the command's time is up."""


@dataclass(frozen=True, slots=True)
class Command:
    argv: Sequence[str]
    timeout_s: float
    """At the limit, the command and all that it started are killed. The sandbox lives on."""
    cwd: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    stdin: bytes = b""
    user: str | None = None
    """None is the image's user."""
    phase: Literal["agent", "grader"] = "grader"
    """Chooses the network. Setting up a trial is `grader` work."""
    merge_stderr: bool = False
    output_limit: int = OUTPUT_LIMIT
    """Bytes kept of each stream: past it, the start and the end with a note between them."""
    on_stdout: Callable[[bytes], None] | None = None
    """Sees every chunk as it arrives, kept or not."""
    live: LiveInput | None = None
    """Remote sandboxes do not offer it."""


@dataclass(frozen=True, slots=True)
class Completed:
    exit_code: int
    """128 + N after signal N; 124 after a timeout; 127 if there is no such program."""
    stdout: bytes = b""
    stderr: bytes = b""
    timed_out: bool = False
    truncated: bool = False
    out_of_memory: bool = False


class Neighbour(Protocol):
    """As much of a `Sandbox` as it takes to collect evidence."""

    def exec(self, command: Command) -> Completed: ...

    def get(self, source: str, target: Path) -> list[str] | None: ...


class WithServices(Protocol):
    """A sandbox whose spec has `compose`."""

    def service(self, name: str) -> Neighbour: ...

    def service_log(self, name: str) -> bytes: ...

    def ended_services(self) -> dict[str, int]:
        """The exit code of each that ran when the sandbox was ready, and no longer does."""


class Sandbox(Protocol):
    """A started sandbox. A fault of its own is a `TrialError`; a command's failure is not.

    Paths are the sandbox's own: pass each fixed absolute path (`/logs`, `/tests`) through `path` first.
    """

    @property
    def workdir(self) -> str: ...

    def path(self, fixed: str) -> str:
        """Where a fixed path such as `/logs` is. Only `local` moves it, to below `$KBENCH_ROOT`."""
        return fixed

    def exec(self, command: Command) -> Completed:
        """Run until the command itself exits. What it leaves in the background goes on."""

    def put(self, source: Path | bytes, target: str) -> None:
        """Make `target` a copy of a file, a folder's contents or these bytes, replacing a link there."""

    def get(self, source: str, target: Path, *, limit: int = TRANSFER_LIMIT) -> list[str] | None:
        """Copy a file or folder to `target`, never through a link. None if it does not exist.

        Returns the sandbox paths left out: links, special files and all past `limit` bytes.
        """

    def kill_processes(self) -> None:
        """End everything that commands have left running. The sandbox lives on."""

    def program(self, runtime: Runtime) -> str:
        """The command that runs one of the spec's `runtimes`."""
        raise TrialError(f"this trial needs {type(self).__name__}.program, which is not defined")

    def reach(self, port: int) -> str:
        """The origin (`http://127.0.0.1:N`) at which commands reach this port of the host's loopback."""
        raise TrialError(f"this trial needs {type(self).__name__}.reach, which is not defined")


class SandboxProvider(Protocol):
    """One kind of sandbox. Its factory takes the `Settings` and does no work."""

    @property
    def name(self) -> str: ...

    @property
    def isolation(self) -> Isolation: ...

    def check(self) -> None:
        """Raise a `UsageError` that says what to install, if this machine cannot run it."""
        return None

    def start(self, spec: SandboxSpec) -> AbstractContextManager[Sandbox]:
        """On exit, by any road, nothing of the sandbox is left."""
