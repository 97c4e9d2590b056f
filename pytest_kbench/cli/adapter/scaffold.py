"""Writing a new adapter's folder."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from pytest_kbench.harnesses.adapter.manifest import MANIFEST, MODE_OF, SCHEMA, Kind, capabilities
from pytest_kbench.records.errors import UsageError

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
