"""Writing a new adapter's folder."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from pytest_kbench.cli.adapter.repository import (
    PROFILES,
    Repository,
    StartCommand,
    find_commands,
    find_flags,
    read_source,
    table,
)
from pytest_kbench.harnesses.adapter.manifest import MANIFEST, MODE_OF, SCHEMA, Kind, capabilities
from pytest_kbench.records.errors import UsageError, choices
from pytest_kbench.records.harness import Mode
from pytest_kbench.system.secrets import without_password

ENTRIES: dict[Kind, str] = {"cli": "runner.sh", "python": "runner.py", "node": "runner.mjs"}


def init_adapter(kind: Kind, name: str, out: Path | None) -> dict[str, Any]:
    manifest = new_manifest(name, kind, ["tau" if kind == "python" else "swe"])
    return write_adapter(out, manifest, template(ENTRIES[kind]), template("wiring.md"))


def new_manifest(name: str, kind: Kind, benchmarks: Sequence[str]) -> dict[str, Any]:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,200}", name):
        raise UsageError(f"--name: {name!r} must be letters, digits, '_' or '-'.")
    modes = tuple(dict.fromkeys(MODE_OF[benchmark] for benchmark in benchmarks))
    able = {"PatchOutput": "task" in modes, "Trajectory": "session" in modes, "ToolCallTrace": kind != "cli"}
    return {
        "schemaVersion": SCHEMA,
        "id": name,
        "kind": kind,
        "entry": ENTRIES[kind],
        "version": "0.1.0",
        "supportedBenchmarks": list(benchmarks),
        "capabilities": capabilities(modes, *filter(able.__getitem__, able)),
    }


def write_adapter(out: Path | None, manifest: Mapping[str, Any], runner: str, wiring: str) -> dict[str, Any]:
    """Returns `adapterDir` and `files`. `wiring` is the README's part on how to connect the agent."""
    folder = out or Path.cwd() / manifest["id"]
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists and is not an empty folder. Choose another with --out.")
    benchmark = manifest["supportedBenchmarks"][0]
    step = "--messages-file messages.json --tools-file tools.json"
    words = {
        "name": manifest["id"],
        "entry": manifest["entry"],
        "folder": shlex.quote(
            f"./{folder.relative_to(Path.cwd())}" if folder.is_relative_to(Path.cwd()) else str(folder)
        ),
        "benchmark": benchmark,
        "input": step if benchmark == "tau" else '--instruction "Fix the failing test"',
    }
    readme = Template(template("README.md").replace("$wiring", wiring.strip())).safe_substitute(words)
    files = {MANIFEST: json.dumps(manifest, indent=2) + "\n", manifest["entry"]: runner, "README.md": readme}
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8", errors="replace")
    (folder / manifest["entry"]).chmod(0o755)
    return {"adapterDir": str(folder), "files": [str(folder / name) for name in files]}


def template(name: str) -> str:
    return (resources.files(__package__) / "templates" / f"{name}.txt").read_text(encoding="utf-8")


_CLI_FILES = re.compile(r"(?m)(?:^|/)(?:bin|cli|runner)/|(?:^|/)(?:cli|runner|main)\.(?:py|sh|[cm]?js|ts)$")
_CLI_WORDS = re.compile(
    r"--help\b|--prompt\b|stream-json|--output-format|\[project\.scripts\]|poetry\.scripts\]"
)
_TASK_WORDS = re.compile(r"\b(?:swe|tb2|terminal-bench|patch|diff|repository)\b")
_SESSION_WORDS = re.compile(r"\b(?:tau|session|step|tool call|action space|messages-file|tools-file)\b")
_BY_MENTION = ("langchain-runner", "claude-code", "codex", "gemini-cli")


def generate_adapter(
    source: str, *, out: Path | None, name: str | None, kind: Kind | None, hint: str | None
) -> dict[str, Any]:
    """Returns `adapterDir`, `files` and `report`."""
    if hint and (hint := hint.strip().lower()) not in PROFILES:
        raise UsageError(f"--hint: unknown profile {hint!r}. {choices(hint, PROFILES)}")
    found, source_type = _locate(source)
    evidence = [f"{name} is present." for name in ("package.json", "pyproject.toml") if name in found.files]
    hint, why = (hint, "--hint names it") if hint else _hint(found)
    evidence.append(f"The profile is {hint}: {why}.")
    kind, name = kind or _kind(found, hint), name or _name(found, source)
    modes, benchmarks = _modes(found, hint)
    commands = find_commands(found, PROFILES[hint])
    flags = find_flags(found, commands[0])
    evidence += [f"The source gives the {key}: {value}." for key, value in flags.items()]
    report = {
        "source": without_password(source),
        "sourceType": source_type,
        "inferredName": name,
        "inferredType": kind,
        "harnessHint": hint,
        "supportedBenchmarks": benchmarks,
        "runModes": list(modes),
        "candidateCommands": [c.command for c in commands],
        "commandDetails": [
            {"command": c.command, "origin": c.origin, "confidence": c.confidence} for c in commands
        ],
        "recommendedCommand": commands[0].command,
        "candidateEntrypoints": list(dict.fromkeys(c.file for c in commands if c.file)),
        "evidence": evidence,
        "warnings": [*found.warnings, *_warnings(found, hint, commands[0], flags, modes)],
    }
    manifest = new_manifest(name, kind, benchmarks)
    manifest["bridge"] = {
        "recommendedCommand": commands[0].command,
        "flags": flags,
        "commands": {c.command: list(c.argv) for c in commands if c.argv},
    }
    programs = ("python3" if kind == "cli" else None, *commands[0].argv[:1])
    manifest["runtimes"] = [runtime for runtime in ("python3", "node") if runtime in programs]
    if found.folder:
        report["localPath"] = manifest["bridge"]["repository"] = str(found.folder)
        manifest["mounts"] = [str(found.folder)]
    generated = write_adapter(out, manifest, _bridge(kind), template("bridge.md"))
    return generated | {"report": report}


def _locate(source: str) -> tuple[Repository, str]:
    if re.match(r"[a-z][a-z0-9+.-]*://|git@", source, re.IGNORECASE):
        return Repository(
            warnings=["A URL is not fetched, so it gives only a name. Clone it and name the folder."]
        ), "remote-url"
    path = Path(os.path.expanduser(source))
    if not os.path.exists(path):
        return Repository(warnings=[f"There is no folder {source}, so it gives only a name."]), "identifier"
    if not path.is_dir():
        raise UsageError(f"--repo: {source} is a file. Name the repository's folder.")
    return read_source(path.resolve()), "local"


def _name(found: Repository, source: str) -> str:
    last = (
        found.folder.name if found.folder else re.split(r"[/:]", source.rstrip("/"))[-1].removesuffix(".git")
    )
    declared = found.package.get("name")
    name = declared if isinstance(declared, str) and declared.strip() else last
    return re.sub(r"[^a-z0-9_-]+", "-", name.lower()).strip("-")[:200] or "adapter"


def _hint(found: Repository) -> tuple[str, str]:
    """The profile, and the reason."""
    needs = (*table(found.package, "dependencies"), *table(found.package, "devDependencies"))
    if any("kode-sdk" in str(name) for name in (found.package.get("name"), *needs)):
        return "kode-agent-sdk", "package.json names kode-sdk"
    if found.package.get("bin"):
        return "cli-harness", "package.json has a bin entry"
    if sign := _CLI_FILES.search("\n".join(found.files)) or _CLI_WORDS.search(found.text):
        return "cli-harness", f"the repository has {sign[0].lstrip('/')}"
    for name in _BY_MENTION:
        for word in PROFILES[name].mentions:
            if word in found.text:
                return name, f"the repository mentions {word}"
    return "generic", "nothing points to another"


def _kind(found: Repository, hint: str) -> Kind:
    if "package.json" in found.files:
        return "cli" if found.package.get("bin") or hint == "cli-harness" else "node"
    is_python = any(
        name == "pyproject.toml" or (name.endswith(".py") and "/" not in name) for name in found.files
    )
    return PROFILES[hint].kind or ("python" if is_python else "node")


def _modes(found: Repository, hint: str) -> tuple[tuple[Mode, ...], list[str]]:
    """The run modes and the benchmarks."""
    signs: dict[Mode, re.Pattern[str]] = {"task": _TASK_WORDS, "session": _SESSION_WORDS}
    modes = PROFILES[hint].modes or tuple(mode for mode, words in signs.items() if words.search(found.text))
    if not modes:
        return ("task",), ["swe"]
    return modes, ["swe", "tb2"] * ("task" in modes) + ["tau"] * ("session" in modes)


def _warnings(
    found: Repository, hint: str, best: StartCommand, flags: dict[str, str], modes: tuple[Mode, ...]
) -> Iterator[str]:
    if best.origin == "hint-fallback":
        yield "No command was found, so the recommended one is a placeholder. Set KBENCH_CLI_COMMAND to yours."
    else:
        yield f"No agent runs until KBENCH_CLI_COMMAND is set. KBENCH_CLI_COMMAND=auto runs `{best.command}`."
        if not flags:
            yield "The source does not show how the prompt is passed, so --prompt is assumed."
        if best.file and not found.read(best.file):
            yield f"{best.file} is missing or empty. Build the repository first."
    if hint in ("codex", "claude-code", "gemini-cli"):
        yield f"For the unchanged CLI, --harness {hint} needs no adapter."
    if "session" in modes:
        yield "The bridge runs tasks only. A session step needs code of your own in the runner."


def _bridge(kind: Kind) -> str:
    if kind == "node":
        return template("bridge.mjs")
    if kind == "python":
        return f"#!/usr/bin/env python3\n{template('bridge.py')}"
    return f"#!/usr/bin/env bash\nexec \"${{KBENCH_PYTHON3:-python3}}\" - <<'PYTHON'\n{template('bridge.py')}PYTHON\n"
