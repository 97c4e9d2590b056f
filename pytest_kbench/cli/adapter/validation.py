"""`kbench adapter validate`: the manifest, the entry, and one real `kbench run` in each mode."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pytest_kbench.cli.original.single import Request, run_once
from pytest_kbench.harnesses.adapter.harness import entry_problem
from pytest_kbench.harnesses.adapter.manifest import MODE_OF, Manifest, manifest_file, read_manifest_json
from pytest_kbench.harnesses.adapter.outcome import Report, last_object, parse_report
from pytest_kbench.records.errors import field_problems
from pytest_kbench.records.harness import Mode
from pytest_kbench.records.sandbox import Command, Completed
from pytest_kbench.system.scratch import scratch_folder
from pytest_kbench.system.secrets import Redactor

DEFAULT_TIMEOUT_MS = 60_000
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


def validate_adapter(path: Path, timeout_ms: int | None = None) -> dict[str, Any]:
    """A manifest that is missing or is not JSON is a `UsageError`; all else is in the report."""
    file = manifest_file(path)
    stored = read_manifest_json(file)
    report: dict[str, Any] = {"ok": False, "adapterPath": str(file.parent), "manifestPath": str(file)}
    try:
        manifest = Manifest.model_validate(stored)
    except ValidationError as error:
        return report | {
            "manifestValidation": _findings(field_problems(error).split("; ")),
            "entryValidation": _findings(["not checked: mend the manifest first."]),
            "executionChecks": [],
        }
    undeclared = ["supportedBenchmarks is left out, so every benchmark of its run modes is taken."]
    entry = Path(os.path.normpath(file.parent / manifest.entry))
    problem = entry_problem(manifest, entry)
    outside = ["the entry lies outside the adapter's folder, so only `kbench run` can use it."]
    modes = () if problem else dict.fromkeys(manifest.capabilities.run_modes)
    checks = [_execute(file, manifest, mode, timeout_ms or DEFAULT_TIMEOUT_MS) for mode in modes]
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


def _execute(file: Path, manifest: Manifest, mode: Mode, timeout_ms: int) -> dict[str, Any]:
    calls: list[tuple[Command, Completed]] = []
    fitting = [name for name, needed in MODE_OF.items() if needed == mode]
    with scratch_folder() as folder:
        (folder / "work").mkdir()
        request = Request(
            benchmark=next(
                (name for name in fitting if name in (manifest.supported_benchmarks or ())), fitting[0]
            ),
            adapter=file,
            model_name="openai/gpt-4.1-mini",
            instance_id=f"fixture-{mode}-001",
            run_dir=folder / "run",
            workdir=folder / "work",
            timeout_ms=timeout_ms,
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
        errors = [f"The adapter did not end within {timeout_ms} ms. --timeout-ms gives it longer."]
    logs = {
        name: getattr(done, name)[-_LONGEST_LOG:].decode(errors="replace") for name in ("stdout", "stderr")
    }
    return {"mode": mode, **_findings(errors, warnings), "command": list(command.argv), **logs, **shown}


def _surprises(report: Report, manifest: Manifest, mode: Mode) -> list[str]:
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
