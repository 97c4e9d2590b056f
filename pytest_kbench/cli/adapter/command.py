"""`kbench adapter`."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import click
from pydantic import ValidationError

from pytest_kbench.cli.adapter.repository import PROFILES
from pytest_kbench.cli.adapter.scaffold import generate_adapter, init_adapter
from pytest_kbench.cli.arguments import PATH, flag, seconds, timeout
from pytest_kbench.cli.original.run import SingleRun, run_once
from pytest_kbench.cli.output import print_json
from pytest_kbench.harnesses.adapter.harness import entry_problem
from pytest_kbench.harnesses.adapter.manifest import MODE_OF, Manifest, manifest_file, read_manifest_json
from pytest_kbench.harnesses.adapter.outcome import AdapterReport, last_object, parse_report
from pytest_kbench.project.launch import changed_variables
from pytest_kbench.records.errors import each_field_problem
from pytest_kbench.records.harness import Mode
from pytest_kbench.records.sandbox import Command, Completed
from pytest_kbench.system.files import write_json
from pytest_kbench.system.scratch import scratch_folder
from pytest_kbench.system.secrets import Redactor

_TIMEOUT_S = 60
_LONGEST_LOG = 2**16
_MESSAGES = [
    {"role": "system", "content": "You help the customers of a shop."},
    {"role": "user", "content": "Where is my order W1?"},
]
_ORDER_ID = {"type": "object", "properties": {"order_id": {"type": "string"}}, "required": ["order_id"]}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": "get_order", "description": "Find an order.", "parameters": _ORDER_ID},
    }
]


def validate_adapter(path: Path, timeout_s: float | None = None) -> dict[str, Any]:
    """A manifest that is missing or is not JSON is a `UsageError`; all else is in the report."""
    file = manifest_file(path)
    stored = read_manifest_json(file)
    report: dict[str, Any] = {"ok": False, "adapterPath": str(file.parent), "manifestPath": str(file)}
    try:
        manifest = Manifest.model_validate(stored)
    except ValidationError as error:
        return report | {
            "manifestValidation": _findings(each_field_problem(error)),
            "entryValidation": _findings(["not checked: mend the manifest first."]),
            "executionChecks": [],
        }
    undeclared = ["supportedBenchmarks is left out, so every benchmark of its run modes is taken."]
    entry = Path(os.path.normpath(file.parent / manifest.entry))
    problem = entry_problem(manifest, entry)
    outside = ["the entry lies outside the adapter's folder, so only `kbench run` can use it."]
    modes = () if problem else dict.fromkeys(manifest.capabilities.run_modes)
    checks = [_execute(file, manifest, mode, timeout_s or _TIMEOUT_S) for mode in modes]
    redactor = Redactor()
    redactor.add_environment(os.environ)
    return report | {
        "ok": not problem and all(check["ok"] for check in checks),
        "entryPath": str(entry),
        "manifestValidation": _findings([], [] if manifest.supported_benchmarks else undeclared)
        | {"manifest": stored},
        "entryValidation": _findings(
            [problem] if problem else [], [] if entry.is_relative_to(file.parent) else outside
        ),
        "executionChecks": redactor.value(checks),
    }


def _execute(file: Path, manifest: Manifest, mode: Mode, timeout_s: float) -> dict[str, Any]:
    calls: list[tuple[Command, Completed]] = []
    fitting = [name for name, needed in MODE_OF.items() if needed == mode]
    with scratch_folder() as folder:
        (folder / "work").mkdir()
        request = SingleRun(
            benchmark=next(
                (name for name in fitting if name in (manifest.supported_benchmarks or ())), fitting[0]
            ),
            adapter=file,
            model_name="openai/gpt-4.1-mini",
            instance_id=f"fixture-{mode}-001",
            run_dir=folder / "run",
            workdir=folder / "work",
            timeout_s=timeout_s,
            observer=lambda command, done: calls.append((command, done)),
        )
        if mode == "task":
            request = dataclasses.replace(
                request,
                instruction="Reply with one short sentence, and change no file.",
                title="Adapter validation",
                metadata={"source": "kbench-fixture"},
            )
        else:
            (folder / "messages.json").write_text(json.dumps(_MESSAGES))
            (folder / "tools.json").write_text(json.dumps(_TOOLS))
            request = dataclasses.replace(
                request, messages_file=folder / "messages.json", tools_file=folder / "tools.json"
            )
        result, _ = run_once(request)
    command, done = calls[0] if calls else (Command([], 0), Completed(0))
    errors, warnings, shown = [], [flag.detail for flag in result.integrity], {}
    try:
        shown["output"] = output = last_object(done.stdout.decode(errors="replace"))
        warnings += _surprises(parse_report(output), manifest, mode)
        if done.exit_code:
            errors.append(f"Runner exited with code {done.exit_code}.")
    except ValueError as error:
        errors.append(result.error.message if result.error else str(error))
    if done.timed_out:
        errors = [f"The adapter did not end within {timeout_s:g} s. --timeout gives it longer."]
    logs = {
        name: getattr(done, name)[-_LONGEST_LOG:].decode(errors="replace") for name in ("stdout", "stderr")
    }
    return {"mode": mode, **_findings(errors, warnings), "command": list(command.argv), **logs, **shown}


def _surprises(report: AdapterReport, manifest: Manifest, mode: Mode) -> list[str]:
    able, trace = manifest.capabilities, report.trace
    events = (trace and trace.normalized) or []
    undeclared = {
        ("a patch", "supportsPatchOutput"): report.patch and not able.supports_patch_output,
        ("a trace", "supportsTrajectory"): (events or (trace and trace.native))
        and not able.supports_trajectory,
        ("tool events", "supportsToolCallTrace"): any("tool" in event.type for event in events)
        and not able.supports_tool_call_trace,
    }
    warnings = [
        f"It gave {what}, but capabilities.{key} is false." for (what, key), so in undeclared.items() if so
    ]
    if mode == "session" and report.ok and report.step() is None:
        warnings.append("An ok session step has neither `action` nor `finalText`.")
    return warnings


def _findings(errors: list[str], warnings: list[str] | None = None) -> dict[str, Any]:
    return {"ok": not errors, "errors": errors, "warnings": warnings or []}


_KINDS = click.Choice(("cli", "python", "node"), case_sensitive=False)
_OUT = flag("--out", metavar="DIR", kind=PATH, help="A new or empty folder. Default: ./<name>.")


@click.group()
def adapter() -> None:
    """Make and check adapters, which connect your own agent."""


@adapter.command()
def profiles() -> None:
    """Print the profiles that `generate --hint` takes: name, tab, description."""

    for name, profile in PROFILES.items():
        click.echo(f"{name}\t{profile.description}")


@adapter.command()
@flag("--type", "kind", metavar="cli|python|node", kind=_KINDS, required=True, help="The runner's language.")
@flag("--name", metavar="NAME", required=True, help="Letters, digits, '_' and '-'.")
@_OUT
def init(kind: Any, name: str, out: Path | None) -> None:
    """Write a manifest, a runner to fill in and a README. Prints the files as JSON."""

    print_json(init_adapter(kind, name, out))


@adapter.command()
@flag("--adapter", "path", metavar="PATH", kind=PATH, required=True, help="Its folder or manifest.")
@timeout("The limit for each mode. Default: 60.")
def validate(path: Path, timeout_s: float | None, timeout_ms: int | None) -> int:
    """Check the manifest, then run the adapter once in each mode, as `kbench run` would.

    It works in an empty temporary folder. Prints a JSON report.
    """

    report = validate_adapter(path, seconds(timeout_s, timeout_ms))
    print_json(report)
    return 0 if report["ok"] else 2


@adapter.command()
@flag(
    "--repo",
    "--source",
    "source",
    metavar="PATH|URL",
    required=True,
    help="The agent's repository. Only a local one is read; nothing is fetched or run.",
)
@_OUT
@flag("--name", metavar="NAME", help="Default: from package.json, or the folder's name.")
@flag("--type", "kind", metavar="cli|python|node", kind=_KINDS, help="Default: inferred.")
@flag("--hint", metavar="PROFILE", help="From `kbench adapter profiles`. Default: inferred.")
@flag("--validate", metavar="true|false", help="`false` skips the validation.")
def generate(validate: str | None, **flags: Any) -> int:
    """Write an adapter for an agent's repository. Prints a JSON report.

    The adapter runs the agent in the task's folder once KBENCH_CLI_COMMAND is set.

    \b
    KBENCH_CLI_COMMAND       `auto` for the recommended command, or any other
    KBENCH_CLI_PROMPT_FLAG   default: as found in the source, else --prompt
    KBENCH_CLI_MODEL_FLAG    default: as found, else --model
    KBENCH_CLI_OUTPUT_FLAG   default: as found, else --output-format
    KBENCH_CLI_OUTPUT_VALUE  default: text
    KBENCH_CLI_EXTRA_ARGS    placed last
    `none` turns a flag off; the prompt is then positional.
    """

    generated = generate_adapter(**flags)
    folder = Path(generated["adapterDir"])
    if (validate or "").strip().lower() != "false":
        with changed_variables({"KBENCH_CLI_COMMAND": None}):  # it may be set for another adapter
            generated["validation"] = validate_adapter(folder)
    for key, file in (("report", "adapter.generate.json"), ("validation", "adapter.validate.json")):
        if key in generated:
            write_json(folder / file, generated[key])
            generated["files"].append(str(folder / file))
    print_json(generated)
    return 0 if generated.get("validation", {"ok": True})["ok"] else 2
