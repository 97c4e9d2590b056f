"""Agent evals as ordinary pytest tests. The names in `__all__` are the public Python surface."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from pytest_kbench.checks.registry import CHECK_REGISTRY
    from pytest_kbench.checks.work import Unknown, Work
    from pytest_kbench.engine.python_tests import Agent, AgentOutcome, Chat, Judge, Workspace
    from pytest_kbench.providers.scripted import Call, Fault, Request, ScriptedModel, Shell, Step
    from pytest_kbench.records.benchmark import Benchmark, Dataset, Instance, Requirement, Trial
    from pytest_kbench.records.errors import KbenchError, TrialError, UsageError
    from pytest_kbench.records.harness import (
        Context,
        Harness,
        HarnessInfo,
        McpServer,
        Mode,
        ModelAccess,
        Needs,
        Task,
        TrialFiles,
        Turn,
    )
    from pytest_kbench.records.outcome import ErrorInfo, Outcome, ToolCall, TraceEvent, Usage
    from pytest_kbench.records.result import CheckResult, FileRef, Flag, Judgement, Rating, Result, Verdict
    from pytest_kbench.records.run import DatasetInfo, RunInfo, Sample, Shard
    from pytest_kbench.records.sandbox import (
        Command,
        Completed,
        Compose,
        ComposeService,
        Image,
        Isolation,
        LiveInput,
        Mount,
        Network,
        Runtime,
        Sandbox,
        SandboxProvider,
        SandboxSpec,
    )
    from pytest_kbench.records.settings import Options, Settings
    from pytest_kbench.records.status import Status
    from pytest_kbench.records.summary import (
        Estimate,
        FailureCause,
        FlakyInstance,
        GroupRate,
        MetricMean,
        Spread,
        Summary,
        TrialFlag,
    )
    from pytest_kbench.reports.functions import (
        compare_runs,
        gate_run,
        make_baseline,
        render_report,
        report,
        stored_runs,
    )
    from pytest_kbench.reports.verdict import Decision
    from pytest_kbench.runs.store import RunDirectory
else:
    # Every pytest run in the environment imports this package, so a name loads on first use. Light modules first.
    _MODULES = (
        "records.benchmark",
        "records.errors",
        "records.harness",
        "records.outcome",
        "records.result",
        "records.run",
        "records.sandbox",
        "records.settings",
        "records.status",
        "records.summary",
        "checks.work",
        "checks.registry",
        "runs.store",
        "providers.scripted",
        "reports.verdict",
        "reports.functions",
        "engine.python_tests",
    )

    def __getattr__(name: str) -> object:
        for module in _MODULES if name in __all__ else ():
            if name in (found := vars(importlib.import_module(f"{__name__}.{module}"))):
                return found[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


__all__ = [
    "CHECK_REGISTRY",
    "Agent",
    "AgentOutcome",
    "Benchmark",
    "Call",
    "Chat",
    "CheckResult",
    "Command",
    "Completed",
    "Compose",
    "ComposeService",
    "Context",
    "Dataset",
    "DatasetInfo",
    "Decision",
    "ErrorInfo",
    "Estimate",
    "FailureCause",
    "Fault",
    "FileRef",
    "Flag",
    "FlakyInstance",
    "GroupRate",
    "Harness",
    "HarnessInfo",
    "Image",
    "Instance",
    "Isolation",
    "Judge",
    "Judgement",
    "KbenchError",
    "LiveInput",
    "McpServer",
    "MetricMean",
    "Mode",
    "ModelAccess",
    "Mount",
    "Needs",
    "Network",
    "Options",
    "Outcome",
    "Rating",
    "Request",
    "Requirement",
    "Result",
    "RunDirectory",
    "RunInfo",
    "Runtime",
    "Sample",
    "Sandbox",
    "SandboxProvider",
    "SandboxSpec",
    "ScriptedModel",
    "Settings",
    "Shard",
    "Shell",
    "Spread",
    "Status",
    "Step",
    "Summary",
    "Task",
    "ToolCall",
    "TraceEvent",
    "Trial",
    "TrialError",
    "TrialFiles",
    "TrialFlag",
    "Turn",
    "Unknown",
    "Usage",
    "UsageError",
    "Verdict",
    "Work",
    "Workspace",
    "compare_runs",
    "gate_run",
    "make_baseline",
    "render_report",
    "report",
    "stored_runs",
]
