"""The user's own copy of tau-bench, driven in a child process."""

import contextlib
import importlib.util
import json
import os
import select
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from subprocess import Popen
from typing import IO, Any

from pytest_kbench.benchmarks.tau.episode import RESPOND, AgentFault, Opening, Reaction
from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.system.process import child_process
from pytest_kbench.system.text import tail

TESTED_COMMIT = "59a200c6d575d595120f1cb70fea53cef0632f6b"
Simulate = Callable[[Sequence[Mapping[str, Any]]], str]


def find_package(checkout: Path | None) -> Path:
    """The `tau_bench` folder, without importing it."""
    if checkout:
        package = checkout.expanduser().absolute() / "tau_bench"
        if not (package / "envs").is_dir():
            raise UsageError(f"--kbench-option tau.checkout: {checkout} has no tau_bench/envs folder.")
        return package
    if (spec := importlib.util.find_spec("tau_bench")) and spec.origin:
        return Path(spec.origin).parent
    raise UsageError(
        "tau-bench is not installed, and is not on PyPI. Install it with\n"
        f"  pip install --no-deps git+https://github.com/sierra-research/tau-bench@{TESTED_COMMIT}\n"
        "or name a clone of it with --kbench-option tau.checkout=PATH."
    )


@contextlib.contextmanager
def official_environment(package: Path, domain: str, split: str, timeout_s: float) -> Iterator["Official"]:
    argv = [
        sys.executable,
        "-P",
        str(Path(__file__).with_name("child.py")),
        str(package.parent),
        domain,
        split,
    ]
    env = {name: os.environ[name] for name in ("HOME", "PYTHONPATH", "LD_LIBRARY_PATH") if name in os.environ}
    with tempfile.TemporaryFile() as log, child_process(argv, env=env, stderr=log) as process:
        yield Official(process, log, timeout_s)


class Official:
    """Implements `Environment`, once `choose` has been called."""

    def __init__(self, process: Popen[bytes], log: IO[bytes], timeout_s: float) -> None:
        self._process = process
        self._log = log
        self._timeout_s = timeout_s
        self._choice: dict[str, Any] = {}
        self._simulator: Simulate | None = None
        self.tasks: int = self._receive()["tasks"]

    def choose(self, task: int, strategy: str, simulator: Simulate | None) -> None:
        """With no simulator, the user leaves at the agent's first word."""
        self._choice = {"task": task, "strategy": simulator and strategy}
        self._simulator = simulator

    def reset(self) -> Opening:
        return Opening(**self._ask(self._choice))

    def step(self, name: str, arguments: Mapping[str, Any]) -> Reaction:
        try:
            return Reaction(**self._ask({"name": name, "arguments": dict(arguments)}))
        except TrialError as error:
            # `calculate` can be made to run for ever, and a flood of text overflows the simulator.
            if error.kind == "context_overflow" or (name != RESPOND and error.kind == "environment_stopped"):
                raise AgentFault(f"the agent's {name} action stopped the environment: {error}") from error
            raise

    def _ask(self, request: Mapping[str, Any]) -> dict[str, Any]:
        assert self._process.stdin
        while True:
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
            reply = self._receive()
            if "complete" not in reply:
                return reply
            assert self._simulator
            request = {"text": self._simulator(reply["complete"])}

    def _receive(self) -> dict[str, Any]:
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], self._timeout_s)[0]:
            problem = f"gave no answer within {self._timeout_s:g} s"
        elif line := self._process.stdout.readline():
            reply: dict[str, Any] = json.loads(line)
            return reply
        else:
            self._log.seek(0)
            problem = f"stopped: {tail(self._log.read(), lines=1)}"
        raise TrialError(f"tau-bench {problem}", status="benchmark_error", kind="environment_stopped")
