"""What a Harbor task sends into a sandbox: its scripts, their folders and its variables."""

import codecs
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_kbench.harbor.task_toml import read_text
from pytest_kbench.records.errors import TrialError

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
