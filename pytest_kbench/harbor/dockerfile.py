"""A task's Dockerfile. A plain one only places files and sets variables, so it needs no container."""

import contextlib
import json
import posixpath
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pytest_kbench.harbor.task_toml import read_text
from pytest_kbench.records.errors import UsageError

_WITHOUT_EFFECT = ("CMD", "EXPOSE", "LABEL", "MAINTAINER")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::-([^}$]*))?\})")
_BEYOND_US = re.compile(r"^--|<<|\\\$|'[^']*\$[^']*'|\$\{(?!\w+(?::-[^}$]*)?\})")


@dataclass(frozen=True, slots=True)
class Copy:
    sources: tuple[str, ...]
    """Patterns, from the build context."""
    target: str
    """Absolute. It ends with `/` if it was written as a folder."""


@dataclass(slots=True)
class ImageLayout:
    workdirs: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    copies: list[Copy] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class PlainDockerfile:
    steps: tuple[tuple[str, tuple[str, ...]], ...] = ()

    @property
    def reads_variables(self) -> bool:
        return any("$" in word for _, words in self.steps for word in words)

    def layout(self, inherited: Mapping[str, str]) -> ImageLayout:
        """What the steps come to, over the variables that the base has."""
        layout = ImageLayout()
        for instruction, written in self.steps:
            known = {**inherited, **layout.env}
            words = [_substituted(word, known) for word in written]
            here = layout.workdirs[-1] if layout.workdirs else "/"
            path = posixpath.normpath(posixpath.join(here, words[-1]))
            if instruction == "ENV":
                layout.env.update(word.partition("=")[::2] for word in words)
            elif instruction == "WORKDIR":
                layout.workdirs.append(path)
            else:
                is_folder = posixpath.basename(words[-1]) in ("", ".")
                layout.copies.append(Copy(tuple(words[:-1]), path.rstrip("/") + "/" * is_folder or "/"))
        return layout


def read_plain(file: Path) -> PlainDockerfile | None:
    """None if only a real build can give what the Dockerfile describes."""
    text = read_text(file)
    if re.match(r"(?i)(?:#.*\n)*#\s*escape\s*=", text) or (file.parent / ".dockerignore").exists():
        return None
    parts = _instructions(text)
    stages = sum(instruction == "FROM" for instruction, _ in parts)
    if not stages:
        raise UsageError(f"{file} has no FROM line.")
    steps = []
    for instruction, rest in parts:
        if instruction == "FROM" or instruction in _WITHOUT_EFFECT:
            continue
        if instruction not in ("WORKDIR", "COPY", "ENV") or _BEYOND_US.search(rest):
            return None
        try:
            steps.append((instruction, _words(instruction, rest)))
        except ValueError as error:
            raise UsageError(f"{file}: cannot read `{instruction} {rest[:80]}`: {error}.") from error
    return PlainDockerfile(tuple(steps)) if stages == 1 else None


def read_entrypoint(file: Path) -> list[str]:
    """The ENTRYPOINT of the last stage, if it has one."""
    entrypoint: list[str] = []
    for instruction, rest in _instructions(read_text(file)):
        # A `from x import y` in a here-document starts no stage.
        if instruction == "FROM" and " import " not in rest:
            entrypoint = []
        elif instruction == "ENTRYPOINT":
            entrypoint = ["/bin/sh", "-c", rest]
            with contextlib.suppress(ValueError):
                entrypoint = [str(word) for word in json.loads(rest)] if rest.startswith("[") else entrypoint
    return entrypoint


def _instructions(text: str) -> list[tuple[str, str]]:
    text = re.sub(r"(?m)^[ \t]*(?:#.*)?\n", "", text + "\n")
    lines = (line.strip().split(None, 1) for line in re.sub(r"\\[ \t]*\n", "", text).splitlines())
    return [(words[0].upper(), "".join(words[1:])) for words in lines if words]


def _words(instruction: str, rest: str) -> tuple[str, ...]:
    if instruction == "COPY":
        words = json.loads(rest) if re.match(r'\[\s*"', rest) else shlex.split(rest)
        if len(words) < 2:
            raise ValueError("it needs a source and a target")
        return tuple(map(str, words))
    if not (words := shlex.split(rest)):
        raise ValueError("it needs a value")
    if instruction == "WORKDIR":
        return (" ".join(words),)
    if "=" not in words[0] and len(words) > 1:  # the old form, `ENV NAME some value`
        return (f"{words[0]}={' '.join(words[1:])}",)
    if not all(word.find("=") > 0 for word in words):
        raise ValueError("it needs NAME=VALUE")
    return tuple(words)


def _substituted(word: str, known: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda match: known.get(match[1] or match[2]) or match[3] or "", word)
