"""`kbench harness`."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from pytest_kbench.cli.arguments import BENCHMARKS, flag
from pytest_kbench.cli.output import print_json
from pytest_kbench.engine.catalog import pytest_kbench_harnesses
from pytest_kbench.harnesses.adapter.manifest import MANIFEST, MODE_OF, SCHEMA, capabilities
from pytest_kbench.records.errors import UsageError, choices
from pytest_kbench.records.harness import Mode
from pytest_kbench.records.settings import Settings

_HARNESS = flag("--harness", "name", metavar="NAME", required=True, help="From `kbench harness list`.")


@click.group()
def harness() -> None:
    """List the built-in harnesses, and check one."""


@harness.command("list")
def list_harnesses() -> None:
    """Print each harness: id, kind, benchmarks and description, separated by tabs."""

    for known in DESCRIPTORS.values():
        click.echo("\t".join((known.id, known.kind, ",".join(known.benchmarks), known.description)))


@harness.command()
@_HARNESS
def probe(name: str) -> None:
    """Print, as JSON, whether the harness can run here. Exits with 0 either way: read `probe.ok`."""

    print_json(probe_report(name))


@harness.command()
@_HARNESS
@flag("--benchmark", metavar="swe|tb2|tau|sae", kind=BENCHMARKS, required=True, help="The benchmark to fit.")
def validate(name: str, benchmark: str) -> int:
    """Print, as JSON, whether the harness fits the benchmark. Exits with 2 if it does not."""

    report = fit_report(name, benchmark)
    print_json(report)
    return 0 if report["validation"]["ok"] else 2


ADAPTER = "custom-adapter"
NO_ADAPTER = f"{ADAPTER} needs --adapter PATH, a folder with {MANIFEST}."


@dataclass(frozen=True)
class Descriptor:
    id: str
    kind: str
    description: str
    supports: tuple[str, ...] = ()
    benchmarks: tuple[str, ...] = tuple(MODE_OF)
    needs_model: bool = True

    @property
    def modes(self) -> tuple[Mode, ...]:
        return tuple(dict.fromkeys(MODE_OF[name] for name in self.benchmarks))

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "kind": self.kind,
            "description": self.description,
            "supportedBenchmarks": list(self.benchmarks),
            "capabilities": capabilities(self.modes, *self.supports),
        }


_CODING = ("swe", "tb2")
_CLI = ("PatchOutput", "ToolCallTrace")
_TRACED = (*_CLI, "Trajectory")
DESCRIPTORS = {
    descriptor.id: descriptor
    for descriptor in (
        Descriptor("kode-agent-sdk", "sdk", "The kode agent SDK, run with Node.", ("PromptTemplate",)),
        Descriptor("codex", "cli", "OpenAI's Codex CLI.", _CLI, _CODING),
        Descriptor("claude-code", "cli", "Anthropic's Claude Code.", _CLI, _CODING),
        Descriptor("gemini-cli", "cli", "Google's Gemini CLI.", (*_TRACED, "Resume"), _CODING),
        Descriptor(ADAPTER, "workflow", "Your own agent, named with --adapter.", _TRACED, needs_model=False),
        Descriptor("builtin", "sdk", "A minimal agent with one shell tool. It needs only a key.", _TRACED),
        Descriptor("oracle", "workflow", "Applies the reference solution.", needs_model=False),
        Descriptor("nop", "workflow", "Does nothing.", needs_model=False),
    )
}


def descriptor(name: str) -> Descriptor:
    if name.lower() not in DESCRIPTORS:
        raise UsageError(f"--harness: unknown harness {name!r}. {choices(name, DESCRIPTORS)}")
    return DESCRIPTORS[name.lower()]


def chosen_harness(name: str | None, adapter: Path | None) -> str:
    """What `--harness` and `--adapter` come to. An adapter's folder is `custom-adapter` by either."""
    if adapter:
        if (name or ADAPTER).lower() != ADAPTER:
            raise UsageError(f"--adapter goes with --harness {ADAPTER}, not with {name}.")
        return ADAPTER
    if name is None:
        raise UsageError(f"Missing option '--harness'. Choose from: {', '.join(DESCRIPTORS)}, or a folder.")
    if name.lower() in DESCRIPTORS:
        return name.lower()
    path = Path(name).expanduser()
    return ADAPTER if path.name == MANIFEST or (path / MANIFEST).is_file() else name


def probe_report(name: str) -> dict[str, Any]:
    """Whether the harness can run on this machine."""
    known = descriptor(name)
    described = known.to_json()
    found: dict[str, Any] = {"ok": True, "command": "internal"}
    if known.id == ADAPTER:
        details = {"manifest-required": NO_ADAPTER, "protocol": f"The protocol is {SCHEMA}."}
        found["command"] = "adapter-manifest"
    else:
        details = {f"{mode}-mode": f"It has {mode} mode." for mode in known.modes}
    found["checks"] = [{"id": id, "ok": True, "detail": detail} for id, detail in details.items()]
    factory = pytest_kbench_harnesses().get(known.id)
    if factory and hasattr(harness := pkgutil.resolve_name(factory)(Settings()), "inspect"):
        found = harness.inspect().to_json()
    return {"descriptor": described, "probe": {**found, "capabilities": described["capabilities"]}}


def fit_report(name: str, benchmark: str) -> dict[str, Any]:
    """Whether the harness fits the benchmark."""
    known, mode = descriptor(name), MODE_OF[benchmark]
    errors, warnings = [], []
    if benchmark not in known.benchmarks:
        errors.append(f"{known.id} supports {', '.join(known.benchmarks)}, and not {benchmark}.")
    if mode not in known.modes:
        errors.append(f"{benchmark} needs {mode} mode, which {known.id} lacks.")
    if benchmark == "tau" and "PromptTemplate" in known.supports:
        warnings.append("tau's policy is the system prompt: a prompt template of your own changes the score.")
    validation = {"ok": not errors, "requiredRunMode": mode, "errors": errors, "warnings": warnings}
    return {"descriptor": known.to_json(), "validation": validation}
