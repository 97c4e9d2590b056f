"""A Harbor task folder."""

import dataclasses
import os
import re
from dataclasses import dataclass
from pathlib import Path

from pytest_kbench.harbor.task_toml import TaskToml, read_text, read_toml, unknown_keys
from pytest_kbench.records.errors import UsageError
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
        key, advice = next(iter(unknown.items()))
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
