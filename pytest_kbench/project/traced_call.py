"""One real trial, whose agent makes one model call through the gateway. Run as a program, this is that agent."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from pytest_kbench.providers.access import (
    AZURE_VERSION_VARIABLES,
    find_upstream,
    known_providers,
    split_model,
)
from pytest_kbench.providers.client import complete
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.result import Result
from pytest_kbench.records.settings import Settings
from pytest_kbench.runs.store import RunDirectory
from pytest_kbench.system.text import tail

_TIMEOUT_S = 90


def traced_call(model: str, variables: Mapping[str, str], options: Mapping[str, object]) -> Result:
    """The passing result, or a `UsageError` with the cause. `variables` are the trial's whole environment."""
    from pytest_kbench.project.launch import session_arguments

    scenario = {
        "id": "doctor",
        "input": model,
        "run_command": [sys.executable, "-P", "-m", __name__, json.dumps(options.get("provider", []))],
        "checks": [{"type": "max_turns", "params": {"max": 1}}],
    }
    env = {name: value for name, value in variables.items() if not name.startswith("PYTEST_")}
    with tempfile.TemporaryDirectory(prefix="kbench-doctor-") as scratch:
        folder = Path(scratch).resolve()
        (folder / ".env").touch()  # or one further up would be read
        (folder / "doctor.yaml").write_text(json.dumps(scenario), encoding="ascii")
        own = {"benchmark": "scenarios", "dataset": "doctor.yaml", "run_dir": "run", "timeout": _TIMEOUT_S}
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *session_arguments({**own, **options}, bare=True, cwd=folder)],
            cwd=folder,
            env=env | {"KBENCH_RETRY_MAX_ATTEMPTS": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        began = (folder / "run/run.json").exists()
        result = next(RunDirectory.open(folder / "run").results(), None) if began else None
    if result is None:
        raise UsageError(tail(done.stderr or done.stdout).removeprefix("ERROR: "))
    if not result.ok or not result.model_calls:
        raise UsageError(result.error.message if result.error else result.reason or result.status)
    return result


def _call(declared: str, model: str) -> str:
    provider, model_name = split_model(
        model, known_providers(Settings(providers=tuple(json.loads(declared))))
    )
    # The gateway applies the user's proxy and headers, as it does for any agent.
    names = (
        *provider.key_variables,
        *provider.url_variables,
        *AZURE_VERSION_VARIABLES,
        f"{provider.prefix}_API",
    )
    upstream = find_upstream(provider, {name: os.environ[name] for name in names if name in os.environ}, None)
    if upstream is None:
        sys.exit(f"the gateway did not set {provider.key_variables[0]}.")
    messages = [{"role": "user", "content": "Say OK."}]
    return complete(upstream.direct(model_name), messages, timeout_s=_TIMEOUT_S, max_tokens=256).text


if __name__ == "__main__":
    print(_call(*sys.argv[-2:]))
