"""The commands that may start the agent of a repository."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pytest_kbench.harnesses.adapter.manifest import Kind
from pytest_kbench.records.harness import Mode
from pytest_kbench.system.files import parse_json, parse_toml


@dataclass(frozen=True)
class Profile:
    description: str
    placeholder: str
    """The command that is reported where the source shows none."""
    kind: Kind | None = "cli"
    modes: tuple[Mode, ...] = ("task",)
    """Empty where the source decides."""
    mentions: tuple[str, ...] = ()
    """Words in the source that suggest it."""
    tool: str | None = None
    """A command that names this is preferred."""


_BOTH: tuple[Mode, ...] = ("task", "session")
PROFILES = {
    "generic": Profile("Any repository: the modes and the language are inferred.", "./agent", None, ()),
    "cli-harness": Profile("An agent with a command line that takes a prompt.", "./agent"),
    "codex": Profile("A wrapper or fork of the Codex CLI.", "codex exec", mentions=("codex",), tool="codex"),
    "claude-code": Profile(
        "A wrapper of Claude Code.", "claude --print", mentions=("claude code", "claude-code"), tool="claude"
    ),
    "gemini-cli": Profile(
        "A wrapper or fork of Gemini CLI.", "gemini", mentions=("gemini cli", "gemini-cli"), tool="gemini"
    ),
    "langchain-runner": Profile(
        "An agent built on LangChain or LangGraph.",
        "python3 agent.py",
        "python",
        _BOTH,
        ("langchain", "langgraph"),
        "langchain",
    ),
    "kode-agent-sdk": Profile(
        "An agent built on the kode agent SDK.", "node agent.mjs", "node", _BOTH, tool="kode"
    ),
}


DEEPEST = 4
MOST_FILES = 1200
_MOST_TEXT = 2**18
_SKIPPED = frozenset(
    {"node_modules", "venv", "env", "__pycache__", "dist", "build", "target", "coverage", "vendor"}
)


@dataclass
class Repository:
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


def read_source(folder: Path) -> Repository:
    source = Repository(folder)
    level = [""]
    for _ in range(DEEPEST):
        level = [inner for name in level for inner in _list_into(source, folder, name)]
    if len(source.files) > MOST_FILES:
        del source.files[MOST_FILES:]
        source.warnings.append(f"Only the first {MOST_FILES} files were looked at.")
    source.package = _parsed(source, "package.json", parse_json)
    source.pyproject = _parsed(source, "pyproject.toml", parse_toml)
    readmes = [name for name in source.files if name.lower().partition(".")[0] == "readme"]
    texts = map(source.read, (*readmes[:1], "package.json", "pyproject.toml"))
    source.text = "\n".join((*source.files, *texts)).lower()
    return source


def table(value: Any, *keys: str) -> dict[str, Any]:
    """The mapping below these keys of a project file; empty if there is none."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def _list_into(source: Repository, root: Path, folder: str) -> list[str]:
    """Add one folder's files. Returns its subfolders."""
    if len(source.files) > MOST_FILES:
        return []
    _, folders, files = next(os.walk(root / folder), ("", [], []))
    source.files += [folder + name for name in sorted(files)]
    kept = (name for name in sorted(folders) if name not in _SKIPPED and not name.startswith("."))
    return [f"{folder}{name}/" for name in kept if not (root / folder / name).is_symlink()]


def _parsed(source: Repository, name: str, parse: Callable[[str], Any]) -> dict[str, Any]:
    try:
        return table(parse(source.read(name))) if name in source.files else {}
    except ValueError as error:
        source.warnings.append(f"{name} could not be parsed: {error}.")
        return {}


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
class StartCommand:
    command: str
    origin: str
    confidence: Literal["high", "medium", "low"]
    argv: tuple[str, ...] = ()
    """The same, as it works from another folder and with nothing installed. Empty if `command` must do."""
    file: str | None = None
    """The script that it starts, from the repository."""


def find_commands(source: Repository, profile: Profile) -> list[StartCommand]:
    """The best first."""
    found: dict[str, StartCommand] = {}
    for candidate in (*_from_package(source), *_from_pyproject(source), *_from_files(source)):
        found.setdefault(candidate.command, candidate)
    ranked = sorted(found.values(), key=lambda candidate: -_score(candidate, profile))
    return ranked or [StartCommand(profile.placeholder, "hint-fallback", "low")]


def is_agent_code(name: str) -> bool:
    return posixpath.splitext(name)[1] in _LAUNCHERS and not _TESTS.search(name)


def _score(candidate: StartCommand, profile: Profile) -> int:
    command = candidate.command
    return (
        _SCORES[candidate.confidence]
        + 70 * bool(profile.tool and profile.tool in command)
        + 40 * bool(re.search(r"(^|[ /])(bin|src/cli)/", command))
        + 15 * command.startswith(("python3 ", "node ", "npx "))
        + 30 * (candidate.origin.startswith(("package.json#bin", "pyproject")))
    )


def _from_package(source: Repository) -> Iterator[StartCommand]:
    bins = source.package.get("bin")
    if isinstance(bins, str):
        bins = {str(source.package.get("name") or "agent").rpartition("/")[2]: bins}
    for name, target in table(bins).items():
        file, origin = posixpath.normpath(str(target)), f"package.json#bin:{name}"
        argv = _script_argv(source, file)
        yield StartCommand(name, origin, "high", argv, file)
        yield StartCommand(f"npx {name}", origin, "medium", argv, file)
        yield StartCommand(f"{_launcher(source, file)} {file}", origin, "medium", argv, file)
    for name, line in table(source.package, "scripts").items():
        if not _CHORES.search(name):
            # npm would run it in the repository, and the agent must start in the task's folder.
            plain = re.fullmatch(r"(?:node|tsx|python3?|bash) +([\w./-]+\.\w+)((?: +[\w.=-]+)*)", str(line))
            script = posixpath.normpath(plain[1]) if plain else None
            argv = ("npm", "run", "--silent", f"--prefix={source.folder}", name, "--")
            if plain and script:
                argv = (*_script_argv(source, script), *plain[2].split())
            confidence: Literal["high", "medium"] = "high" if name in _MAIN_SCRIPTS else "medium"
            yield StartCommand(f"npm run {name}", f"package.json#scripts.{name}", confidence, argv, script)


def _from_pyproject(source: Repository) -> Iterator[StartCommand]:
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
            yield StartCommand(name, f"pyproject:{name}", "high", argv, file)
            yield StartCommand(f"python3 -m {module}", f"pyproject:{name}", "medium", argv, file)


def _from_files(source: Repository) -> Iterator[StartCommand]:
    for file in filter(is_agent_code, source.files):
        stem = posixpath.splitext(posixpath.basename(file))[0]
        is_named = stem in _SCRIPT_NAMES
        if is_named or (file.startswith(("bin/", "scripts/", "src/cli/")) and stem != "__init__"):
            starts = re.search(r"__main__|argv|argparse|commander|yargs|parseArgs|\$[1@]", source.read(file))
            likely = (is_named or not file.startswith("scripts/")) and (starts or stem == "__main__")
            command = f"{_launcher(source, file)} {file}"
            yield StartCommand(
                command, f"source:{file}", "medium" if likely else "low", _script_argv(source, file), file
            )


def _launcher(source: Repository, file: str) -> str:
    first_line = source.read(file).partition("\n")[0]
    by_shebang = "python3" if "python" in first_line else "bash" if first_line.endswith("sh") else "node"
    return _LAUNCHERS.get(posixpath.splitext(file)[1], by_shebang)


def _script_argv(source: Repository, file: str) -> tuple[str, ...]:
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


def _python_argv(source: Repository, code: str) -> tuple[str, ...]:
    """The repository takes the task's folder's place on the import path."""
    roots = [str(source.folder), f"{source.folder}/src"]
    return _python(source), "-c", f"import sys; sys.path[:] = {roots!r} + [p for p in sys.path if p]; {code}"


def _python(source: Repository) -> str:
    own = (f"{source.folder}/{name}/bin/python" for name in (".venv", "venv"))
    return next(filter(os.path.exists, own), "python3")


_PROMPT_NAMES = ("prompt", "instruction", "task", "message", "query", "question", "goal", "input")
_MOST_FILES = 200
_PARSER = re.compile(
    r"argparse|\bclick\b|\btyper\b|commander|yargs|parseArgs|minimist|\b(?:sys|process)\.argv"
)
_OPTIONS = (
    r"""["'`](?:-\w[, |]+)?--([a-z][\w-]*)""",  # argparse, click, commander, and by hand
    r"""\.option\(\s*["']([a-z][\w-]*)["']""",  # yargs
    r"""["']?\b([a-z][\w-]*)["']?: *\{[^{}]{0,80}\btype: *["']string""",  # node:util
)
_TYPER_OPTION = r"\b([a-z]\w*): *[^\n=(]{0,60}(?:= *)?typer\.Option"
_POSITIONALS = (
    r"""(?:add_argument|\.argument|\.arguments|\.positional)\(\s*["'`][<\[]?([a-zA-Z]\w*)""",
    r"""\.command\(\s*["'`][\w$]+ [<\[](\w+)""",
    r"\b([a-z]\w*): *[^\n=(]{0,60}(?:= *)?typer\.Argument",
    r"(\bsys\.argv\[1|\bprocess\.argv\[2|\bprocess\.argv\.slice\(2\)|allowPositionals: *true|\btyper\.(?:run|Typer)\()",
)
_SUBCOMMAND = re.compile(r"""(?:add_parser|\.command)\(\s*["'`](run|exec|solve|ask)\b""")
_GROUP_COMMAND = re.compile(r"(?m)^(?:async )?def (run|exec|solve|ask)\(")


def find_flags(source: Repository, command: StartCommand) -> dict[str, str]:
    """The bridge's `flags`. Empty where the source shows no way to pass a prompt."""
    entry = source.read(command.file) if command.file else ""
    if _PARSER.search(entry) and (flags := _flags_in(entry)):
        return flags
    others = map(source.read, [name for name in source.files if is_agent_code(name)][:_MOST_FILES])
    return _flags_in("\n".join(filter(_PARSER.search, others)))


def _flags_in(code: str) -> dict[str, str]:
    options = {name for pattern in _OPTIONS for name in re.findall(pattern, code)}
    options |= {name.replace("_", "-") for name in re.findall(_TYPER_OPTION, code)}
    positionals = {name.lower() for pattern in _POSITIONALS for name in re.findall(pattern, code)}

    def first(*names: str) -> str:
        return next((f"--{name}" for name in names if name in options), "none")

    prompt = "none" if positionals & set(_PROMPT_NAMES[:3]) else first(*_PROMPT_NAMES)
    if prompt == "none" and not positionals:
        return {}
    flags = {
        "promptFlag": prompt,
        "modelFlag": first("model", "model-name", "model_name"),
        "outputFlag": first("output-format"),
    }
    is_group = "click.group" in code or ("typer.Typer(" in code and code.count(".command(") > 1)
    if subcommand := _SUBCOMMAND.search(code) or (_GROUP_COMMAND.search(code) if is_group else None):
        flags["subcommand"] = subcommand[1]
    return flags
