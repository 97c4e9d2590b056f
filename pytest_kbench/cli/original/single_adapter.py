"""The `custom-adapter` harness of `kbench run`."""

from collections.abc import Callable, Mapping
from pathlib import Path

from pytest_kbench.harnesses.adapter.harness import Adapter
from pytest_kbench.project.descriptors import ADAPTER, NO_ADAPTER
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.harness import Context, Harness, HarnessInfo, Task, Turn
from pytest_kbench.records.outcome import ErrorInfo, Outcome
from pytest_kbench.records.sandbox import Command, Completed, Isolation, Sandbox
from pytest_kbench.records.settings import Settings

Observer = Callable[[Command, Completed], None]


def adapter_in_place(
    settings: Settings, path: Path | None, config: Mapping[str, str], observer: Observer | None
) -> Harness:
    """A missing or broken adapter is a recorded result here, not a usage error."""
    if path is None:
        return _Unusable(NO_ADAPTER)
    try:
        adapter = _InPlace(settings, path, config=config)
    except UsageError as error:
        return _Unusable(str(error))
    adapter.observer = observer
    return adapter


class _InPlace(Adapter):
    observer: Observer | None = None

    def probe(self, isolation: Isolation) -> str:
        return self.manifest.version  # nothing is copied, so nothing is listed or hashed

    def vouch(self, outcome: Outcome, context: Context) -> Outcome:
        return outcome  # with no grade there is no retry to earn

    def execute(self, command: Command, sandbox: Sandbox) -> Completed:
        done = sandbox.exec(command)
        if self.observer:
            self.observer(command, done)
        return done


class _Unusable(Harness):
    info = HarnessInfo(name=ADAPTER, modes=("task", "session"), uses_model="never")

    def __init__(self, problem: str) -> None:
        self._problem = problem

    def run(self, task: Task | Turn, context: Context) -> Outcome:
        error = ErrorInfo(message=self._problem)
        return Outcome(status="invalid_adapter", failure_kind="adapter_runtime_error", error=error)

    step = run
