"""The user's own copy of tau-bench, driven in a child process. tau2 is driven in the same way."""

import contextlib
import importlib.util
import json
import os
import select
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from subprocess import Popen
from typing import IO, TYPE_CHECKING, Any

from pytest_kbench.benchmarks.tau.episode import RESPOND, AgentFault, Opening, Reaction
from pytest_kbench.records.benchmark import Trial
from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.settings import Settings
from pytest_kbench.system.process import child_process
from pytest_kbench.system.text import tail

if TYPE_CHECKING:
    from pytest_kbench.providers.client import Completion

TESTED_COMMIT = "59a200c6d575d595120f1cb70fea53cef0632f6b"
_HELPER_TIMEOUT_S = 600
_PASSED_ON = ("HOME", "PYTHONPATH", "LD_LIBRARY_PATH", "TAU2_DATA_DIR")
_Messages = Sequence[Mapping[str, Any]]


def find_package(checkout: Path | None) -> Path:
    """The `tau_bench` folder, without importing it."""
    if checkout:
        package = Path(os.path.expanduser(checkout)).absolute() / "tau_bench"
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


def holds_talks(harness: str) -> bool:
    """The controls cannot, so they need no simulator and no key."""
    return harness.lower() not in ("oracle", "nop")


def needs_simulator(settings: Settings) -> bool:
    return any(map(holds_talks, settings.harnesses)) or bool(settings.models)


def sendable(text: str) -> str:
    """Providers refuse a blank message and a lone surrogate, and an agent must not earn an error with one."""
    return text.encode(errors="replace").decode() if text.strip() else "..."


class HelperModel:
    """A simulator or a judge, which reads the agent's words."""

    def __init__(self, trial: Trial, role: str, model: str) -> None:
        self._trial = trial
        self._role = role
        self._model = model
        self._access = trial.helper_model(role, model)

    def ask(
        self, messages: _Messages, tools: _Messages = (), temperature: float | None = None
    ) -> "Completion":
        from pytest_kbench.providers.client import complete

        sent = [m if m["content"] is None else {**m, "content": sendable(m["content"])} for m in messages]
        try:
            return complete(self._access, sent, tools, timeout_s=_HELPER_TIMEOUT_S, temperature=temperature)
        except TrialError as error:
            if error.kind in ("http_400", "http_422"):
                doubt = f"the {self._role}'s provider may have refused the agent's words"
                self._trial.flag("unverified_excuse", doubt)
            name = "user simulator" if self._role == "simulator" else self._role
            message = f"the {name} ({self._model}) failed: {error}"
            status = error.status if error.kind == "replay_divergence" else "provider_error"
            raise TrialError(message, status=status, kind=error.kind) from error


class JsonChild:
    """A process that answers each line of JSON with one."""

    def __init__(self, name: str, process: Popen[bytes], log: IO[bytes], timeout_s: float) -> None:
        self._name = name
        self._process = process
        self._log = log
        self._timeout_s = timeout_s
        self._has_answered = False

    @property
    def is_ready(self) -> bool:
        return self._has_answered and self._process.poll() is None

    def ask(self, request: Mapping[str, Any], *, timeout_s: float | None = None) -> dict[str, Any]:
        assert self._process.stdin
        self._has_answered = False
        with contextlib.suppress(BrokenPipeError):  # its log says why
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        return self.receive(timeout_s)

    def receive(self, timeout_s: float | None = None) -> dict[str, Any]:
        assert self._process.stdout
        timeout_s = timeout_s or self._timeout_s
        if not select.select([self._process.stdout], [], [], timeout_s)[0]:
            problem = f"gave no answer within {timeout_s:g} s"
        elif (line := self._process.stdout.readline()).startswith(b'{"') and line.endswith(b"}\n"):
            self._has_answered = True
            reply: dict[str, Any] = json.loads(line)
            return reply
        else:
            self._log.seek(0)
            problem = f"stopped: {tail(line or self._log.read(), lines=1) or 'it gave no reason'}"
        raise TrialError(f"{self._name} {problem}", status="benchmark_error", kind="environment_stopped")


@contextlib.contextmanager
def json_child(name: str, argv: Sequence[str], timeout_s: float) -> Iterator[JsonChild]:
    """It gets no key."""
    env = {variable: os.environ[variable] for variable in _PASSED_ON if variable in os.environ}
    with tempfile.TemporaryFile() as log, child_process(argv, env=env, stderr=log) as process:
        yield JsonChild(name, process, log, timeout_s)


@contextlib.contextmanager
def official_environment(package: Path, domain: str, split: str, timeout_s: float) -> Iterator["Official"]:
    script = [sys.executable, "-P", str(Path(__file__).with_name("child.py"))]
    with json_child("tau-bench", [*script, str(package.parent), domain, split], timeout_s) as child:
        yield Official(child)


class Official:
    """Implements `Environment`, once `choose` has been called."""

    def __init__(self, child: JsonChild) -> None:
        self._child = child
        self._choice: dict[str, Any] = {}
        self._simulator: HelperModel | None = None
        self.tasks: int = child.receive()["tasks"]

    def choose(self, task: int, strategy: str, simulator: HelperModel | None) -> None:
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
        while "complete" in (reply := self._child.ask(request)):
            assert self._simulator
            request = {"text": self._simulator.ask(reply["complete"]).text}
        return reply
