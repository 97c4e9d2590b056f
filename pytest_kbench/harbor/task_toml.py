"""Harbor's `task.toml`. Its versions differ only in spellings, so one model reads them all."""

import re
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from pytest_kbench.records.errors import UsageError, field_problems
from pytest_kbench.records.harness import McpTransport
from pytest_kbench.records.sandbox import MAIN, OFFLINE, PUBLIC, Network
from pytest_kbench.system.text import shortened

NEWEST_SCHEMA = (1, 4)
LARGEST_TEXT = 2**20
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*([GMK])", re.IGNORECASE)
_MOST_KEY_PARTS = 32
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:\\.|[^"\\\n])*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?m)(?:^[ \t\[]*+|[{{,])(?:{_KEY_PART}\.){{{_MOST_KEY_PARTS}}}")
_MB_PER_UNIT = {"G": 1024, "M": 1, "K": 1 / 1024}


def _folded(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number of seconds")
    return value


def _usable_variables(variables: dict[str, str]) -> dict[str, str]:
    for name, value in variables.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r} cannot be a variable: it is empty, or has '=' or a NUL")
    return variables


def _as_table(artifact: object) -> object:
    return {"source": artifact} if isinstance(artifact, str) else artifact


def _as_transport(value: object) -> object:
    return "streamable-http" if _folded(value) == "http" else _folded(value)


def _as_thresholds(value: object) -> object:
    return value if isinstance(value, dict) else {"reward": value}


def _one_folder(name: str) -> str:
    if not name.strip(". ") or re.search(r"[/\\\x00-\x1f]", name) or len(name.encode()) > 255:
        raise ValueError("must be the name of a folder in steps/")
    return name


_Seconds = Annotated[float, Field(gt=0, le=10**7), BeforeValidator(_not_boolean)]
_Pause = Annotated[float, Field(ge=0, le=10**7), BeforeValidator(_not_boolean)]
_EnvTable = Annotated[dict[str, str], AfterValidator(_usable_variables)]


class _TomlTable(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True, coerce_numbers_to_str=True)


class _Networked(_TomlTable):
    network_mode: Annotated[Literal["public", "no-network", "allowlist"] | None, BeforeValidator(_folded)] = (
        None
    )
    allowed_hosts: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _hosts_need_an_allowlist(self) -> Self:
        if self.allowed_hosts and self.network_mode != "allowlist":
            raise ValueError('allowed_hosts needs network_mode = "allowlist" in the same table')
        return self

    def network(self, otherwise: Network) -> Network:
        if self.network_mode == "allowlist":
            return Network("allowlist", self.allowed_hosts) if self.allowed_hosts else OFFLINE
        return {None: otherwise, "public": PUBLIC, "no-network": OFFLINE}[self.network_mode]


class PackageTable(_TomlTable):
    name: Annotated[str, Field(min_length=1)] | None = None
    version: str | None = None
    description: str = ""
    authors: Any = None
    keywords: tuple[str, ...] = ()


class AgentTable(_Networked):
    timeout_sec: _Seconds | None = None
    user: str | None = None


class Healthcheck(_TomlTable):
    command: str
    interval_sec: _Pause = 5
    timeout_sec: _Seconds = 30
    retries: Annotated[int, Field(ge=0)] = 3
    start_period_sec: _Pause = 0
    start_interval_sec: _Pause = 5


class McpServerTable(_TomlTable):
    name: Annotated[str, Field(min_length=1)]
    transport: Annotated[McpTransport, BeforeValidator(_as_transport)] = "sse"
    url: Annotated[str, Field(pattern=r"^https?://\S+$")] = ""
    command: str = ""
    args: tuple[str, ...] = ()
    headers: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _can_be_reached(self) -> Self:
        if not getattr(self, key := "command" if self.transport == "stdio" else "url"):
            raise ValueError(f'transport = "{self.transport}" needs a {key}')
        return self


class EnvironmentTable(_Networked):
    build_timeout_sec: _Seconds = 600
    docker_image: Annotated[str, Field(pattern=r"^\w\S*$")] | None = None
    os: Annotated[Literal["linux", "windows"], BeforeValidator(_folded)] = "linux"
    cpus: Annotated[float, Field(gt=0, le=10**4)] | None = None
    memory_mb: Annotated[int, Field(gt=0)] | None = None
    storage_mb: Annotated[int, Field(gt=0)] | None = None
    gpus: Annotated[int, Field(ge=0)] | None = None
    gpu_types: tuple[str, ...] = ()
    tpu: dict[str, Any] | None = None
    allow_internet: bool = True
    workdir: str | None = None
    env: _EnvTable = Field(default_factory=dict)
    skills_dir: str | None = None
    mcp_servers: tuple[McpServerTable, ...] = ()
    healthcheck: Healthcheck | None = None

    @model_validator(mode="before")
    @classmethod
    def _sizes_with_units(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        table = dict(table)
        for key in ("memory", "storage"):
            if key not in table:
                continue
            written = table.pop(key)
            if not (size := _SIZE.fullmatch(str(written).strip())):
                raise ValueError(f'{key} = {written!r} must be like "2G" or "512M", or write {key}_mb = 2048')
            megabytes = int(float(size[1]) * _MB_PER_UNIT[size[2].upper()])
            if table.setdefault(f"{key}_mb", megabytes) != megabytes:
                raise ValueError(f"{key} and {key}_mb disagree. Keep one of them")
        return table

    @model_validator(mode="after")
    def _workdir_is_absolute(self) -> Self:
        if self.workdir is not None and (not self.workdir.startswith("/") or ".." in self.workdir.split("/")):
            raise ValueError(f'workdir must be an absolute path such as "/app", not {self.workdir!r}')
        return self


class CollectTable(_TomlTable):
    command: str
    service: str = MAIN
    timeout_sec: _Seconds = 60
    user: str | None = None


class VerifierTable(_Networked):
    timeout_sec: _Seconds = 600
    user: str | None = None
    env: _EnvTable = Field(default_factory=dict)
    environment_mode: Literal["shared", "separate"] | None = None
    environment: EnvironmentTable | None = None
    collect: tuple[CollectTable, ...] = ()

    @property
    def is_separate(self) -> bool:
        return self.environment_mode == "separate" or self.environment is not None


class SolutionTable(_TomlTable):
    env: _EnvTable = Field(default_factory=dict)


class Artifact(_TomlTable):
    source: Annotated[str, Field(min_length=1)]
    destination: str | None = None
    exclude: tuple[str, ...] = ()
    service: str = MAIN

    @model_validator(mode="after")
    def _stays_in_place(self) -> Self:
        if ".." in f"{self.source}/{self.destination}".split("/"):
            raise ValueError("source and destination must not contain '..'")
        return self


_Artifacts = tuple[Annotated[Artifact, BeforeValidator(_as_table)], ...]


class StepTable(_TomlTable):
    name: Annotated[str, AfterValidator(_one_folder)]
    agent: AgentTable = Field(default_factory=AgentTable.model_construct)
    verifier: VerifierTable = Field(default_factory=VerifierTable.model_construct)
    min_reward: Annotated[dict[str, float], BeforeValidator(_as_thresholds)] = Field(default_factory=dict)
    healthcheck: Healthcheck | None = None
    artifacts: _Artifacts = ()


class TaskToml(_TomlTable):
    schema_version: str | None = None
    version: str | None = None
    task: PackageTable = Field(default_factory=PackageTable.model_construct)
    metadata: dict[str, Any] = Field(default_factory=dict)
    agent: AgentTable = Field(default_factory=AgentTable.model_construct)
    verifier: VerifierTable = Field(default_factory=VerifierTable.model_construct)
    environment: EnvironmentTable = Field(default_factory=EnvironmentTable.model_construct)
    solution: SolutionTable = Field(default_factory=SolutionTable.model_construct)
    source: str | None = None
    artifacts: _Artifacts = ()
    steps: tuple[StepTable, ...] = ()
    multi_step_reward_strategy: Annotated[Literal["mean", "final"], BeforeValidator(_folded)] = "mean"

    @model_validator(mode="after")
    def _steps_differ(self) -> Self:
        if len({step.name.casefold() for step in self.steps}) < len(self.steps):
            raise ValueError("two steps have the same name. Rename one")
        return self

    def during(self, step: StepTable) -> "TaskToml":
        """As a task of one step. Like Harbor, it takes the verifier's time limit from the step alone."""

        def merged(whole: _Networked, own: _Networked, **more: Any) -> _Networked:
            given = own.model_fields_set | ({"allowed_hosts"} if own.network_mode else set())
            return whole.model_copy(update={key: getattr(own, key) for key in given} | more)

        whole, own = self.verifier, step.verifier
        is_separate = own.is_separate if own.environment_mode or own.environment else whole.is_separate
        verifier = merged(
            whole,
            own,
            timeout_sec=own.timeout_sec,
            env=whole.env | own.env,
            collect=whole.collect + own.collect,
            environment_mode="separate" if is_separate else "shared",
            environment=(own.environment or whole.environment) if is_separate else None,
        )
        agent, artifacts = merged(self.agent, step.agent), self.artifacts + step.artifacts
        return self.model_copy(
            update={"agent": agent, "verifier": verifier, "artifacts": artifacts, "steps": ()}
        )

    @property
    def is_newer(self) -> bool:
        """Whether it may have keys that mean something to a later Harbor."""
        numbers = re.findall(r"\d{1,9}", self.schema_version or self.version or "")
        return tuple(map(int, numbers[:2])) > NEWEST_SCHEMA

    def phase_network(self, phase: AgentTable | VerifierTable) -> Network:
        return phase.network(self.environment.network(PUBLIC if self.environment.allow_internet else OFFLINE))


def read_text(file: Path) -> str:
    """A small text file of a task, with line ends as on Linux."""
    try:
        if file.stat().st_size > LARGEST_TEXT:
            raise UsageError(f"{file} is larger than the limit of {LARGEST_TEXT // 2**20} MiB.")
        return file.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise UsageError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}.") from error


def read_toml(file: Path) -> TaskToml:
    text = read_text(file)
    # tomllib's time grows with the square of a key's parts.
    if deep := _DEEP_KEY.search(text):
        line = text.count("\n", 0, deep.start()) + 1
        raise UsageError(f"{file}, line {line}: a key has more than {_MOST_KEY_PARTS} parts. Shorten it.")
    try:
        return TaskToml.model_validate(tomllib.loads(text))
    except ValidationError as error:
        raise UsageError(f"{file}: {shortened(field_problems(error), 2000)}.") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not valid TOML: {shortened(str(error), 300)}.") from error


def unknown_keys(table: BaseModel, prefix: str = "") -> Iterator[tuple[str, Iterable[str]]]:
    """Each key that Harbor would ignore, with those that its table may have."""
    known = type(table).model_fields
    for key in table.model_extra or ():
        yield prefix + shortened(key, 80), known
    for name in known:
        value = getattr(table, name)
        for inner in value if isinstance(value, tuple) else (value,):
            if isinstance(inner, BaseModel):
                yield from unknown_keys(inner, f"{prefix}{name}.")
