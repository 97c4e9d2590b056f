"""A Harbor task folder."""

import codecs
import dataclasses
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_kbench.harbor.task_toml import TaskToml, read_text, read_toml, unknown_keys
from pytest_kbench.records.errors import TrialError, UsageError, choices
from pytest_kbench.records.sandbox import Image, SandboxSpec
from pytest_kbench.records.settings import Settings

COMPOSE = "Docker Compose"
SEPARATE = "a separate verifier environment"
_COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml")
_TASK_PARTS = ("instruction.md", "tests/test.sh", "solution/solve.sh", "environment/Dockerfile")
_CANARY = re.compile(r"(?i)\A(?:[ \t]*(?:#.*canary.*|<!--.*canary.*-->[ \t]*)(?:\n|\Z))*(?:[ \t]*\n)*")


@dataclass(frozen=True, slots=True, kw_only=True)
class HarborTask:
    name: str
    folder: Path
    config: TaskToml
    instruction: str
    """Without the canary lines. Empty for a task with steps."""
    dockerfile: Path | None
    unsupported: tuple[str, ...]
    """What it asks for that only Harbor's own runner does."""
    ignored_keys: tuple[str, ...]
    """The unknown keys of a published task, which its user cannot correct."""
    tests_in_image: bool = False
    """True of a `separate_verifier` with an image of its own."""

    def separate_verifier(self) -> "HarborTask | None":
        """The task with its verifier's environment in place of the agent's, if they are two."""
        if not self.config.verifier.is_separate:
            return None
        own, dockerfile = self.config.verifier.environment, self.folder / "tests" / "Dockerfile"
        if own and own.docker_image:
            image, built_from = own.docker_image, None
        elif dockerfile.is_file():
            image, built_from = None, dockerfile
        else:
            image, built_from = self.config.environment.docker_image, self.dockerfile
        environment = (own or self.config.environment).model_copy(update={"docker_image": image})
        return dataclasses.replace(
            self,
            config=self.config.model_copy(update={"environment": environment}),
            dockerfile=built_from,
            tests_in_image=bool(own and own.docker_image) or built_from == dockerfile,
        )

    def sandbox_spec(self, settings: Settings) -> SandboxSpec:
        """Image, workdir, limits and networks. Variables are left out: see `expand_variables`."""
        environment = self.config.environment
        context = self.folder / ("tests" if self.tests_in_image else "environment")
        return SandboxSpec(
            image=Image(
                name=environment.docker_image,
                context=None if environment.docker_image else context,
                timeout_s=settings.scaled(environment.build_timeout_sec),
            ),
            workdir=environment.workdir,
            agent_network=self.config.phase_network(self.config.agent),
            grader_network=self.config.phase_network(self.config.verifier),
            cpus=environment.cpus,
            memory_mb=environment.memory_mb,
            storage_mb=environment.storage_mb,
            task_dir=self.folder,
        )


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
    unsupported = _unsupported(folder, config)
    if unknown and config.is_newer:
        unsupported.append(f"keys of a newer schema ({', '.join(unknown)})")
    elif unknown and not published:
        key, known = next(iter(unknown.items()))
        advice = choices(key.rpartition(".")[2], known, most=20)
        raise UsageError(f"{file}: unknown key {key!r}. {advice} Keys of your own go under [metadata].")
    dockerfile = folder / "environment" / "Dockerfile"
    task = HarborTask(
        name=name or config.task.name or folder.name,
        folder=folder,
        config=config,
        instruction="" if config.steps else _instruction(folder / "instruction.md"),
        dockerfile=dockerfile if dockerfile.is_file() else None,
        unsupported=tuple(unsupported),
        ignored_keys=tuple(unknown),
    )
    if set(unsupported) <= {COMPOSE} and not (folder / "tests" / "test.sh").is_file():
        raise UsageError(f"{folder} has no tests/test.sh, the script that writes the reward.")
    if not (unsupported or task.dockerfile or config.environment.docker_image):
        raise UsageError(
            f"{folder} has no environment. Add environment/Dockerfile, or set environment.docker_image in task.toml."
        )
    return task


def _is_task(folder: Path) -> bool:
    return any(os.path.exists(f"{folder}/{part}") for part in ("task.toml", *_TASK_PARTS))


def _instruction(file: Path) -> str:
    instruction = _CANARY.sub("", read_text(file), count=1)
    if not instruction.strip() or "\0" in instruction:
        raise UsageError(f"{file} is empty or is not UTF-8 text. It must say what the agent is to do.")
    return instruction


def _unsupported(folder: Path, config: TaskToml) -> list[str]:
    environment, verifier = config.environment, config.verifier
    both = (environment, verifier.environment or environment)
    features = {
        COMPOSE: any(os.path.exists(f"{folder}/environment/{name}") for name in _COMPOSE_FILES),
        "steps": config.steps,
        "GPUs": any(each.gpus for each in both),
        "a TPU": any(each.tpu for each in both),
        "Windows": any(each.os == "windows" for each in both),
        "MCP servers": environment.mcp_servers,
        "a skills folder": environment.skills_dir,
        "a verifier with Compose or without tests/test.sh": verifier.is_separate
        and (
            any(os.path.exists(f"{folder}/tests/{name}") for name in _COMPOSE_FILES)
            or not os.path.exists(f"{folder}/tests/test.sh")
        ),
        "collect commands": verifier.collect,
        "artifacts of another service": any(a.service not in (None, "main") for a in config.artifacts),
    }
    return [feature for feature, asked in features.items() if asked]


if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_IGNORE_FILE = ".harborignore"
_HOST_VARIABLE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")


@dataclass(frozen=True, slots=True)
class ScriptFolder:
    """A task's `tests` or `solution`, ready to be put in a sandbox."""

    path: Path
    files: tuple[str, ...]
    """From `path`."""
    interpreter: tuple[str, ...]
    """What the script's first line names. Starting it this way needs no execute bit."""


def script_folder(script: Path, scratch: Callable[[], Path]) -> ScriptFolder:
    """The folder of `script`, less what `.harborignore` names, with links inside the task followed.

    It is copied below `scratch()` only if it differs from the folder on disk.
    """
    folder = script.parent
    entries = list(_entries(folder, folder.parent.resolve(), ()))
    kept = [path for path, is_kept in entries if is_kept]
    if script not in kept:
        raise broken_task(f"{script} is left out by {_IGNORE_FILE}, and the task needs it")
    saved = script.read_bytes()
    text = saved.removeprefix(codecs.BOM_UTF8)
    first_line = text.partition(b"\n")[0]
    if first_line.endswith(b"\r"):
        text = text.replace(b"\r\n", b"\n")
    ready = folder
    if text != saved or len(kept) < len(entries) or any(map(os.path.islink, (folder, *kept))):
        ready = scratch() / folder.name
        ready.mkdir()
        for path in kept:
            copy = ready / path.relative_to(folder)
            if path.is_dir():
                copy.mkdir()
            else:
                shutil.copy(path, copy)
        (ready / script.name).unlink()
        (ready / script.name).write_bytes(text)
    words = os.fsdecode(first_line[2:]).strip().split(maxsplit=1) if first_line.startswith(b"#!") else []
    files = tuple(str(path.relative_to(folder)) for path in kept if not path.is_dir())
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
