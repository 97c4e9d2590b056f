"""Agent evals as ordinary pytest tests.

The names in `__all__` are the public Python surface. Each is imported on first use, because every pytest
run in the environment imports this package.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

_HOMES = {
    "checks.registry": "CHECK_REGISTRY",
    "checks.work": "Unknown Work",
    "engine.python_tests": "Agent AgentOutcome Judge",
    "providers.scripted": "Call Fault ScriptedModel Shell",
    "records.benchmark": "Benchmark Dataset Instance Trial",
    "records.errors": "KbenchError TrialError UsageError",
    "records.harness": "Context Harness HarnessInfo ModelAccess Needs Task Turn",
    "records.outcome": "ErrorInfo Outcome ToolCall TraceEvent Usage",
    "records.result": "CheckResult Judgement Result Verdict",
    "records.sandbox": "Command Completed Image Mount Sandbox SandboxProvider SandboxSpec",
    "records.settings": "Options Settings",
    "runs.store": "RunDirectory",
}
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names.split()}
__all__ = sorted(_HOME_OF)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOME_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOME_OF[name]}"), name)
