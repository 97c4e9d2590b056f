"""What `kbench adapter generate` reads of an agent's repository. Nothing in it is run."""

import json
import os
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

DEEPEST = 4
MOST_FILES = 1200
_MOST_TEXT = 2**18
_SKIPPED = frozenset(
    {"node_modules", "venv", "env", "__pycache__", "dist", "build", "target", "coverage", "vendor"}
)


@dataclass
class Source:
    folder: Path | None = None
    """None for a URL or a bare name."""
    files: list[str] = field(default_factory=list)
    """From the folder, the shallow ones first."""
    package: dict[str, Any] = field(default_factory=dict)
    pyproject: dict[str, Any] = field(default_factory=dict)
    text: str = ""
    """The file names, the README and the two project files, in lower case."""
    warnings: list[str] = field(default_factory=list)

    def read(self, name: str) -> str:
        """The start of a file; empty if it cannot be read."""
        if self.folder is None or not os.path.isfile(self.folder / name):
            return ""
        try:
            with open(self.folder / name, encoding="utf-8-sig", errors="replace") as file:
                return file.read(_MOST_TEXT)
        except OSError:
            return ""


def read_source(folder: Path) -> Source:
    source = Source(folder)
    level = [""]
    for _ in range(DEEPEST):
        level = [inner for name in level for inner in _list_into(source, folder, name)]
    if len(source.files) > MOST_FILES:
        del source.files[MOST_FILES:]
        source.warnings.append(f"Only the first {MOST_FILES} files were looked at.")
    source.package = _parsed(source, "package.json", json.loads)
    source.pyproject = _parsed(source, "pyproject.toml", tomllib.loads)
    readmes = [name for name in source.files if name.lower().partition(".")[0] == "readme"]
    texts = map(source.read, (*readmes[:1], "package.json", "pyproject.toml"))
    source.text = "\n".join((*source.files, *texts)).lower()
    return source


def table(value: Any, *keys: str) -> dict[str, Any]:
    """The mapping below these keys of a project file; empty if there is none."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def _list_into(source: Source, root: Path, folder: str) -> list[str]:
    """Add one folder's files. Returns its subfolders."""
    if len(source.files) > MOST_FILES:
        return []
    _, folders, files = next(os.walk(root / folder), ("", [], []))
    source.files += [folder + name for name in sorted(files)]
    kept = (name for name in sorted(folders) if name not in _SKIPPED and not name.startswith("."))
    return [f"{folder}{name}/" for name in kept if not (root / folder / name).is_symlink()]


def _parsed(source: Source, name: str, parse: Callable[[str], Any]) -> dict[str, Any]:
    try:
        return table(parse(source.read(name))) if name in source.files else {}
    except (ValueError, RecursionError) as error:
        source.warnings.append(f"{name} could not be parsed: {error}.")
        return {}
