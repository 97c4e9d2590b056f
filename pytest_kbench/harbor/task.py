"""A Harbor task folder."""

import codecs
import dataclasses
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_kbench.harbor.task_toml import StepTable, TaskToml, read_text, read_toml, unknown_keys
from pytest_kbench.records.errors import TrialError, UsageError, choices
from pytest_kbench.records.harness import McpServer
from pytest_kbench.records.sandbox import MAIN, Image, SandboxSpec
from pytest_kbench.records.settings import Settings

COMPOSE = "Docker Compose"
SEPARATE = "a separate verifier environment"
_COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml")
_TEST = "tests/test.sh"
_TASK_PARTS = ("instruction.md", _TEST, "solution/solve.sh", "environment/Dockerfile")
_CANARY = re.compile(r"(?i)\A(?:[ \t]*(?:#.*canary.*|<!--.*canary.*-->[ \t]*)(?:\n|\Z))*(?:[ \t]*\n)*")


@dataclass(frozen=True, slots=True, kw_only=True)
class HarborTask:
    name: str
    folder: Path
    config: TaskToml
    instruction: str
    """Without the canary lines. Empty for a task with steps."""
    context: Path
    """The folder that defines its environment."""
    ignored_keys: tuple[str, ...]
    """The unknown keys of a published task, which its user cannot correct."""
    steps: tuple["HarborTask", ...] = ()
    step: StepTable | None = None
    """Set in each of `steps`, whose `config` has what it inherits."""

    @property
    def parts(self) -> tuple["HarborTask", ...]:
        """Its steps, or else itself."""
        return self.steps or (self,)

    @property
    def dockerfile(self) -> Path | None:
        return _first_file(self.context, ["Dockerfile"])

    @property
    def compose_file(self) -> Path | None:
        return _first_file(self.context, _COMPOSE_FILES)

    @property
    def tests_in_image(self) -> bool:
        """True of a `separate_verifier` with an image of its own."""
        return self.context.name == "tests"

    @property
    def own_folder(self) -> Path:
        return self.folder / "steps" / self.step.name if self.step else self.folder

    @property
    def solution(self) -> Path | None:
        own = self.own_folder / "solution"
        return _first_file(own if own.is_dir() else self.folder / "solution", ["solve.sh"])

    @property
    def test_script(self) -> Path | None:
        return _first_file(self.own_folder, [_TEST]) or _first_file(self.folder, [_TEST])

    @property
    def test_folders(self) -> list[Path]:
        """A step's tests lie over the task's."""
        folders = dict.fromkeys(place / "tests" for place in (self.folder, self.own_folder))
        return [folder for folder in folders if folder.is_dir()]

    @property
    def unsupported(self) -> tuple[str, ...]:
        """What it asks for that only Harbor's own runner does."""
        configs = [part.config for part in self.parts]
        places = [self.config.environment, *filter(None, (one.verifier.environment for one in configs))]
        networks = [{one.phase_network(one.agent) for one in configs}]
        networks.append({one.phase_network(one.verifier) for one in configs if not one.verifier.is_separate})
        features = {
            "GPUs": any(each.gpus for each in places),
            "a TPU": any(each.tpu for each in places),
            "Windows": any(each.os == "windows" for each in places),
            "a verifier without tests/test.sh": any(
                part.config.verifier.is_separate and not part.test_script for part in self.parts
            ),
            "a network policy that changes between steps": max(map(len, networks)) > 1,
            f"keys of a newer schema ({', '.join(self.ignored_keys)})": self.ignored_keys
            and self.config.is_newer,
        }
        return tuple(feature for feature, asked in features.items() if asked)

    @property
    def other_services(self) -> set[str]:
        """Those that its artifacts and collect commands name."""
        artifacts = {artifact.service for part in self.parts for artifact in part.config.artifacts}
        hooks = {hook.service for part in self.parts for hook in part.config.verifier.collect}
        return (artifacts | hooks) - {MAIN}

    def separate_verifier(self) -> "HarborTask | None":
        """The task with its verifier's environment in place of the agent's, if they are two."""
        if not self.config.verifier.is_separate:
            return None
        own = self.config.verifier.environment
        image, context = self.config.environment.docker_image, self.context
        # A step's own Dockerfile beats an image that the step only inherits.
        inherited = self.step and not self.step.verifier.environment
        for place in (self.folder, self.own_folder):
            if own and own.docker_image and not (inherited and place != self.folder):
                image, context = own.docker_image, place / "tests"
            elif _first_file(place / "tests", ["Dockerfile", *_COMPOSE_FILES]):
                image, context = None, place / "tests"
        environment = (own or self.config.environment).model_copy(update={"docker_image": image})
        return dataclasses.replace(
            self, config=self.config.model_copy(update={"environment": environment}), context=context
        )

    def sandbox_spec(self, settings: Settings) -> SandboxSpec:
        """Image, workdir, limits and networks. Variables are left out: see `expand_variables`."""
        environment = self.config.environment
        phases = min((part.config for part in self.parts), key=lambda one: one.verifier.is_separate)
        return SandboxSpec(
            image=Image(
                name=environment.docker_image,
                context=None if environment.docker_image else self.context,
                timeout_s=settings.scaled(environment.build_timeout_sec),
            ),
            workdir=environment.workdir,
            agent_network=phases.phase_network(phases.agent),
            grader_network=phases.phase_network(phases.verifier),
            cpus=environment.cpus,
            memory_mb=environment.memory_mb,
            storage_mb=environment.storage_mb,
            task_dir=self.folder,
        )


def _first_file(folder: Path, names: Iterable[str]) -> Path | None:
    return next((folder / name for name in names if os.path.isfile(f"{folder}/{name}")), None)


def task_folders(path: Path) -> list[Path]:
    """`path` if it is a task, else the tasks in it. One that has lost its `task.toml` is listed too."""
    if path.name == "task.toml" and path.is_file():
        return [path.parent]
    if not path.is_dir():
        problem = "is not a folder" if path.exists() else "does not exist"
        raise UsageError(f"{path} {problem}. Give a Harbor task folder, or a folder of them.")
    if _is_task(path):
        return [path]
    folders = [path / name for name in sorted(os.listdir(path)) if _is_task(path / name)]
    if not folders:
        deeper = next(path.glob("*/*/task.toml"), None)
        advice = f"Did you mean {deeper.parent.parent}?" if deeper else "A task is a folder with a task.toml."
        raise UsageError(f"{path} holds no Harbor task. {advice}")
    return folders


def read_task(folder: Path, *, name: str | None = None, published: bool = False) -> HarborTask:
    """Read and check a task. An unknown key is a `UsageError`, unless the task is `published`."""
    file = folder / "task.toml"
    if not file.is_file():
        raise UsageError(f"{folder} has no task.toml. Add one (it may be empty), or move the folder away.")
    config = read_toml(file)
    unknown = dict(unknown_keys(config))
    if unknown and not (published or config.is_newer):
        key, known = next(iter(unknown.items()))
        advice = choices(key.rpartition(".")[2], known, most=20)
        raise UsageError(f"{file}: unknown key {key!r}. {advice} Keys of your own go under [metadata].")
    task = HarborTask(
        name=name or config.task.name or folder.name,
        folder=folder,
        config=config,
        instruction="" if config.steps else _instruction(folder / "instruction.md"),
        context=folder / "environment",
        ignored_keys=tuple(unknown),
    )
    if config.steps:
        task = dataclasses.replace(task, steps=tuple(_step(task, step) for step in config.steps))
    if task.unsupported:
        return task
    for part in task.parts:
        if not part.test_script:
            raise UsageError(f"{part.own_folder} has no {_TEST}, the script that writes the reward.")
    if not (config.environment.docker_image or task.dockerfile or task.compose_file):
        raise UsageError(
            f"{folder} has no environment. Add environment/Dockerfile, or set environment.docker_image in task.toml."
        )
    if (others := task.other_services) and not task.compose_file:
        raise UsageError(
            f"{file} names the service {min(others)!r}. Define it in environment/{_COMPOSE_FILES[0]}."
        )
    return task


def _step(task: HarborTask, step: StepTable) -> HarborTask:
    instruction = _instruction(task.folder / "steps" / step.name / "instruction.md")
    return dataclasses.replace(task, config=task.config.during(step), instruction=instruction, step=step)


def _is_task(folder: Path) -> bool:
    return any(os.path.exists(f"{folder}/{part}") for part in ("task.toml", *_TASK_PARTS))


def _instruction(file: Path) -> str:
    instruction = _CANARY.sub("", read_text(file), count=1)
    if not instruction.strip() or "\0" in instruction:
        raise UsageError(f"{file} is empty or is not UTF-8 text. It must say what the agent is to do.")
    return instruction


if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_IGNORE_FILE = ".harborignore"
_HOST_VARIABLE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
_VARIABLE_IN_TEXT = re.compile(r"\$\{[^}]+\}")


@dataclass(frozen=True, slots=True)
class ScriptFolder:
    """A task's `tests` or `solution`, ready to be put in a sandbox."""

    path: Path
    files: tuple[str, ...]
    """From `path`."""
    interpreter: tuple[str, ...]
    """What the script's first line names. Starting it this way needs no execute bit."""


def script_folder(
    script: Path, scratch: Callable[[], Path], *, task: Path | None = None, layers: Sequence[Path] = ()
) -> ScriptFolder:
    """The folder of `script`, less what `.harborignore` names, with links inside the `task` followed.

    `layers` are several folders in its place, each over the one before. It is copied below `scratch()` only
    if it differs from the folder on disk.
    """
    folder = script.parent
    root = (task or folder.parent).resolve()
    entries = [(layer, *entry) for layer in layers or [folder] for entry in _entries(layer, root, ())]
    kept = {path.relative_to(layer): path for layer, path, is_kept in entries if is_kept}
    if script not in kept.values():
        raise broken_task(f"{script} is left out by {_IGNORE_FILE}, and the task needs it")
    saved = script.read_bytes()
    text = saved.removeprefix(codecs.BOM_UTF8)
    first_line = text.partition(b"\n")[0]
    if first_line.endswith(b"\r"):
        text = text.replace(b"\r\n", b"\n")
    ready = folder
    has_links = any(map(os.path.islink, (folder, *kept.values())))
    if text != saved or len(kept) < len(entries) or len(layers) > 1 or has_links:
        ready = Path(tempfile.mkdtemp(dir=scratch()), folder.name)
        ready.mkdir()
        for name, path in kept.items():
            copy = ready / name
            if path.is_dir():
                copy.mkdir()
            else:
                shutil.copy(path, copy)
        (ready / script.name).unlink()
        (ready / script.name).write_bytes(text)
    words = os.fsdecode(first_line[2:]).strip().split(maxsplit=1) if first_line.startswith(b"#!") else []
    files = tuple(str(name) for name, path in kept.items() if not path.is_dir())
    return ScriptFolder(ready, files, tuple(words) or ("bash",))


def expand_variables(variables: Mapping[str, str], add_secret: Callable[[str], None]) -> dict[str, str]:
    """Fill values of the form `${NAME}` or `${NAME:-default}` from the host. What it gives is secret."""
    expanded = dict(variables)
    for key, value in variables.items():
        if not (match := _HOST_VARIABLE.fullmatch(value)):
            continue
        name, default = match.groups()
        if name in os.environ:
            expanded[key] = os.environ[name]
            add_secret(expanded[key])
        elif default is not None:
            expanded[key] = default
        else:
            message = f"task.toml takes {key} from the variable {name}, which is not set. Export {name}."
            raise TrialError(message, kind="missing_variable")
    return expanded


def mcp_servers(config: TaskToml, add_secret: Callable[[str], None]) -> list[McpServer]:
    """A header may have a variable anywhere in its value, as in `Bearer ${TOKEN}`."""

    def filled(header: str, value: str) -> str:
        return _VARIABLE_IN_TEXT.sub(
            lambda found: expand_variables({header: found[0]}, add_secret)[header], value
        )

    return [
        McpServer(
            name=server.name,
            transport=server.transport,
            command=server.command,
            args=server.args,
            url=server.url,
            headers={header: filled(header, value) for header, value in server.headers.items()},
        )
        for server in {server.name: server for server in config.environment.mcp_servers}.values()
    ]


def _entries(
    folder: Path, task: Path, rules: tuple[tuple[Path, "GitIgnoreSpec"], ...]
) -> Iterator[tuple[Path, bool]]:
    """Each path below `folder`, parents first, and whether it is kept. As in git, the nearest rule wins."""
    names = sorted(os.listdir(folder))
    if _IGNORE_FILE in names:
        from pathspec import GitIgnoreSpec

        rules = (*rules, (folder, GitIgnoreSpec.from_lines(read_text(folder / _IGNORE_FILE).splitlines())))
    for name in names:
        path = folder / name
        is_folder, ignored = path.is_dir(), name == _IGNORE_FILE
        for base, rule in rules:
            verdict = rule.check_file(f"{path.relative_to(base)}{'/' * is_folder}").include
            ignored = name == _IGNORE_FILE or (ignored if verdict is None else verdict)
        if not ignored and path.is_symlink():
            target = Path(os.path.realpath(path))
            above = (parent.resolve() for parent in path.parents)
            if not (target.exists() and target.is_relative_to(task)) or target in above:
                raise broken_task(f"{path} is a link that leads nowhere, in a circle or out of its task")
        yield path, not ignored
        if is_folder and not ignored:
            yield from _entries(path, task, rules)


def broken_task(message: str) -> TrialError:
    return TrialError(message, status="benchmark_error", kind="broken_task")
