"""`kbench harness`, and how the original command describes a harness."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from pytest_kbench.cli.arguments import BENCHMARK, flag, own_flag_names
from pytest_kbench.cli.output import print_json
from pytest_kbench.engine.catalog import DECLARED_AGENTS, Catalog
from pytest_kbench.engine.state import Engine
from pytest_kbench.harnesses.adapter.manifest import MANIFEST, MODE_OF, SCHEMA, capabilities
from pytest_kbench.harnesses.probe_report import ProbeCheck, ProbeReport
from pytest_kbench.project.launch import in_project
from pytest_kbench.records.errors import UsageError, choices
from pytest_kbench.records.harness import HarnessInfo, Mode, SetsUp, SetupPlace
from pytest_kbench.reports.blocks import one_line
from pytest_kbench.system.text import printable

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
    modes: tuple[Mode, ...] = ("task", "session")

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
        Descriptor("codex", "cli", "OpenAI's Codex CLI.", _CLI, _CODING, modes=("task",)),
        Descriptor("claude-code", "cli", "Anthropic's Claude Code.", _CLI, _CODING, modes=("task",)),
        Descriptor(
            "gemini-cli", "cli", "Google's Gemini CLI.", (*_TRACED, "Resume"), _CODING, modes=("task",)
        ),
        Descriptor(ADAPTER, "workflow", "Your own agent, named with --adapter.", _TRACED, needs_model=False),
        Descriptor("builtin", "sdk", "A minimal agent with one shell tool. It needs only a key.", _TRACED),
        *(
            Descriptor(name, "cli", "Installed on first use.", _CLI, _CODING, modes=("task",))
            for name in DECLARED_AGENTS
        ),
        Descriptor("acp", "cli", "Any Agent Client Protocol agent.", _CLI, _CODING, False, ("task",)),
        Descriptor("oracle", "workflow", "Applies the reference solution.", needs_model=False),
        Descriptor("nop", "workflow", "Does nothing.", needs_model=False),
    )
}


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
    path = Path(os.path.expanduser(name))
    return ADAPTER if path.name == MANIFEST or (path / MANIFEST).is_file() else name


def _descriptors(catalog: Catalog) -> dict[str, Descriptor]:
    """Ours, then those of the project's plugins."""
    found = dict(DESCRIPTORS)
    for name in catalog.names("harness"):
        if name not in (*DESCRIPTORS, "command"):
            try:
                info, about = catalog.harness(name).info, "From a plugin."
            except UsageError as error:
                info, about = HarnessInfo(name=name), one_line(f"From a plugin. {error}")
            fitting = tuple(one for one, mode in MODE_OF.items() if mode in info.modes)
            found[name] = Descriptor(
                name, "workflow", about, (), info.benchmarks or fitting, modes=info.modes
            )
    return found


def _described(catalog: Catalog, name: str) -> Descriptor:
    known = _descriptors(catalog)
    if found := known.get(name.lower()) or known.get(name):
        return found
    raise UsageError(f"--harness: unknown harness {name!r}. {choices(name, known)}")


def _probed(catalog: Catalog, name: str) -> dict[str, Any]:
    known = _described(catalog, name)
    if known.id == ADAPTER:
        details = {"manifest-required": NO_ADAPTER, "protocol": f"The protocol is {SCHEMA}."}
        report = ProbeReport(ok=True, command="adapter-manifest", checks=_passed(details))
    else:
        checks = _passed({f"{mode}-mode": f"It has {mode} mode." for mode in known.modes})
        try:
            made = catalog.harness(known.id)
            report = (
                made.inspect()
                if hasattr(made, "inspect")
                else ProbeReport(
                    ok=True, command="internal", detected_version=made.probe("none"), checks=checks
                )
            )
        except UsageError as error:
            report = ProbeReport(ok=False, command="internal", errors=[str(error)])
    described = known.to_json()
    return {"descriptor": described, "probe": report.to_json() | {"capabilities": described["capabilities"]}}


def _passed(details: dict[str, str]) -> list[ProbeCheck]:
    return [ProbeCheck(id=id, ok=True, detail=detail) for id, detail in details.items()]


def _fit(catalog: Catalog, name: str, benchmark: str) -> dict[str, Any]:
    known = _described(catalog, name)
    declared: tuple[str, ...] | None = known.benchmarks
    if (mode := MODE_OF.get(benchmark)) is None:
        info = (
            HarnessInfo(name=ADAPTER, modes=known.modes)
            if known.id == ADAPTER
            else catalog.harness(known.id).info
        )
        mode, declared = catalog.benchmark(benchmark).mode_for(info), info.benchmarks
    errors, warnings = [], []
    if declared is not None and benchmark not in declared:
        errors.append(f"{known.id} supports {', '.join(declared)}, and not {benchmark}.")
    if mode not in known.modes:
        errors.append(f"{benchmark} needs {mode} mode, which {known.id} lacks.")
    if benchmark in ("tau", "tau2") and "PromptTemplate" in known.supports:
        warnings.append("tau's policy is the system prompt: a prompt template of your own changes the score.")
    validation = {"ok": not errors, "requiredRunMode": mode, "errors": errors, "warnings": warnings}
    return {"descriptor": known.to_json(), "validation": validation}


_HARNESS = flag("--harness", "name", metavar="NAME", required=True, help="From `kbench harness list`.")


@click.group()
def harness() -> None:
    """List the harnesses, your project's included, and check one."""


@harness.command("list")
def list_harnesses() -> None:
    """Print each harness: id, kind, benchmarks and description, separated by tabs."""
    for known in in_project(lambda engine: _descriptors(engine.catalog), optional=True).values():
        click.echo("\t".join((known.id, known.kind, ",".join(known.benchmarks), known.description)))


@harness.command()
@_HARNESS
def probe(name: str) -> None:
    """Print, as JSON, whether the harness can run here: read `probe.ok`."""
    print_json(in_project(lambda engine: _probed(engine.catalog, name), optional=True))


@harness.command()
@_HARNESS
@BENCHMARK
def validate(name: str, benchmark: str) -> int:
    """Print, as JSON, whether the harness fits the benchmark."""
    with own_flag_names():
        report = in_project(lambda engine: _fit(engine.catalog, name, benchmark), optional=True)
    print_json(report)
    return 0 if report["validation"]["ok"] else 2


@harness.command()
@flag("--harness", "name", metavar="NAME|FOLDER", required=True, help="As for --kbench-harness.")
@flag(
    "--sandbox",
    metavar="NAME",
    help="The one that its trials will use. By default, that of a task with no image.",
)
@click.option("--option", "options", metavar="KEY=VALUE", multiple=True, help="As for --kbench-option.")
def setup(name: str, sandbox: str | None, options: tuple[str, ...]) -> None:
    """Install an agent now, as its first run would, so that the run needs no package index."""

    def say(line: str) -> None:
        print(printable(line), file=stderr, flush=True)

    def set_up(engine: Engine) -> str:
        made = engine.catalog.harness(name)
        provider = engine.placement.choose(sandbox or engine.settings.sandbox, "nothing", made.info, "task")
        version = made.probe(provider.isolation)
        if isinstance(made, SetsUp):
            made.set_up(SetupPlace(lambda: provider, engine.private_paths, say))
        return " ".join(filter(None, (made.info.name, version, f"is ready for {provider.name}")))

    with open(os.dup(2), "w") as stderr:  # pytest will capture the usual one
        click.echo(in_project(set_up, [f"--kbench-option={option}" for option in options]))
