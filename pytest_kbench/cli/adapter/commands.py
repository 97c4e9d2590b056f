"""The commands that may start the agent of a repository."""

import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pytest_kbench.cli.adapter.profiles import Profile
from pytest_kbench.cli.adapter.source import Source, table

_SCORES = {"high": 300, "medium": 200, "low": 100}
_LAUNCHERS = {
    ".py": "python3",
    ".sh": "bash",
    ".js": "node",
    ".mjs": "node",
    ".cjs": "node",
    ".ts": "npx tsx",
}
_SCRIPT_NAMES = ("agent", "cli", "main", "runner", "__main__", "app", "server", "bench", "eval")
_MAIN_SCRIPTS = ("start", "cli", "run", "agent", "eval", "bench")
_CHORES = re.compile(r"build|test|lint|format|typecheck|clean|prepare|install|publish|release")
_TESTS = re.compile(r"(^|/)(tests?|__tests__|examples?|docs?)/|(^|/)test_|\.(test|spec|d)\.")


@dataclass(frozen=True)
class Candidate:
    command: str
    origin: str
    confidence: Literal["high", "medium", "low"]
    argv: tuple[str, ...] = ()
    """The same, as it works from another folder and with nothing installed. Empty if `command` must do."""
    file: str | None = None
    """The script that it starts, from the repository."""


def find_commands(source: Source, profile: Profile) -> list[Candidate]:
    """The best first."""
    found: dict[str, Candidate] = {}
    for candidate in (*_from_package(source), *_from_pyproject(source), *_from_files(source)):
        found.setdefault(candidate.command, candidate)
    ranked = sorted(found.values(), key=lambda candidate: -_score(candidate, profile))
    return ranked or [Candidate(profile.placeholder, "hint-fallback", "low")]


def is_agent_code(name: str) -> bool:
    return posixpath.splitext(name)[1] in _LAUNCHERS and not _TESTS.search(name)


def _score(candidate: Candidate, profile: Profile) -> int:
    command = candidate.command
    return (
        _SCORES[candidate.confidence]
        + 70 * bool(profile.tool and profile.tool in command)
        + 40 * bool(re.search(r"(^|[ /])(bin|src/cli)/", command))
        + 15 * command.startswith(("python3 ", "node ", "npx "))
        + 30 * (candidate.origin.startswith(("package.json#bin", "pyproject")))
    )


def _from_package(source: Source) -> Iterator[Candidate]:
    bins = source.package.get("bin")
    if isinstance(bins, str):
        bins = {str(source.package.get("name") or "agent").rpartition("/")[2]: bins}
    for name, target in table(bins).items():
        file, origin = posixpath.normpath(str(target)), f"package.json#bin:{name}"
        argv = _script_argv(source, file)
        yield Candidate(name, origin, "high", argv, file)
        yield Candidate(f"npx {name}", origin, "medium", argv, file)
        yield Candidate(f"{_launcher(source, file)} {file}", origin, "medium", argv, file)
    for name, line in table(source.package, "scripts").items():
        if not _CHORES.search(name):
            # npm would run it in the repository, and the agent must start in the task's folder.
            plain = re.fullmatch(r"(?:node|tsx|python3?|bash) +([\w./-]+\.\w+)((?: +[\w.=-]+)*)", str(line))
            script = posixpath.normpath(plain[1]) if plain else None
            argv = ("npm", "run", "--silent", f"--prefix={source.folder}", name, "--")
            if plain and script:
                argv = (*_script_argv(source, script), *plain[2].split())
            confidence: Literal["high", "medium"] = "high" if name in _MAIN_SCRIPTS else "medium"
            yield Candidate(f"npm run {name}", f"package.json#scripts.{name}", confidence, argv, script)


def _from_pyproject(source: Source) -> Iterator[Candidate]:
    scripts = table(source.pyproject, "tool", "poetry", "scripts") | table(
        source.pyproject, "project", "scripts"
    )
    for name, target in scripts.items():
        if match := re.match(r"\s*([\w.]+)\s*:\s*([\w.]+)", str(target)):
            module, function = match.groups()
            call = f"import importlib; sys.exit(importlib.import_module({module!r}).{function}())"
            argv = _python_argv(source, f"sys.argv[0] = {name!r}; {call}")
            stem = module.replace(".", "/")
            places = (f"{root}{stem}{end}" for root in ("", "src/") for end in (".py", "/__init__.py"))
            file = next((place for place in places if place in source.files), None)
            yield Candidate(name, f"pyproject:{name}", "high", argv, file)
            yield Candidate(f"python3 -m {module}", f"pyproject:{name}", "medium", argv, file)


def _from_files(source: Source) -> Iterator[Candidate]:
    for file in filter(is_agent_code, source.files):
        stem = posixpath.splitext(posixpath.basename(file))[0]
        is_named = stem in _SCRIPT_NAMES
        if is_named or (file.startswith(("bin/", "scripts/", "src/cli/")) and stem != "__init__"):
            starts = re.search(r"__main__|argv|argparse|commander|yargs|parseArgs|\$[1@]", source.read(file))
            likely = (is_named or not file.startswith("scripts/")) and (starts or stem == "__main__")
            command = f"{_launcher(source, file)} {file}"
            yield Candidate(
                command, f"source:{file}", "medium" if likely else "low", _script_argv(source, file), file
            )


def _launcher(source: Source, file: str) -> str:
    first_line = source.read(file).partition("\n")[0]
    by_shebang = "python3" if "python" in first_line else "bash" if first_line.endswith("sh") else "node"
    return _LAUNCHERS.get(posixpath.splitext(file)[1], by_shebang)


def _script_argv(source: Source, file: str) -> tuple[str, ...]:
    launcher, path = _launcher(source, file), f"{source.folder}/{file}"
    if launcher == "python3":
        if posixpath.join(posixpath.dirname(file), "__init__.py") not in source.files:
            return _python(source), path
        module = (
            file.removeprefix("src/").removesuffix(".py").replace("/", ".")
        )  # its imports need the package
        return _python_argv(
            source, f"import runpy; runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
        )
    if launcher == "npx tsx" and os.path.exists(own := f"{source.folder}/node_modules/.bin/tsx"):
        return own, path
    return (*launcher.split(), path)


def _python_argv(source: Source, code: str) -> tuple[str, ...]:
    """The repository takes the task's folder's place on the import path."""
    roots = [str(source.folder), f"{source.folder}/src"]
    return _python(source), "-c", f"import sys; sys.path[:] = {roots!r} + [p for p in sys.path if p]; {code}"


def _python(source: Source) -> str:
    own = (f"{source.folder}/{name}/bin/python" for name in (".venv", "venv"))
    return next(filter(os.path.exists, own), "python3")
