"""Recording and replaying the judge's calls when a stored run is graded again."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from pytest_kbench.checks.judge import judge_model
from pytest_kbench.engine.plan import RunKey
from pytest_kbench.gateway.models import Models
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.harness import Context, HarnessInfo, ModelAccess
from pytest_kbench.records.result import Result
from pytest_kbench.records.run import RunInfo
from pytest_kbench.records.settings import Settings
from pytest_kbench.runs.trial_files import TrialFolder

_NO_AGENT = HarnessInfo(name="judge", uses_model="never")


@dataclass(frozen=True)
class _Regrading:
    """The part of a `Context` that a judge's link uses."""

    settings: Settings
    instance_id: str
    model: str | None
    files: TrialFolder

    def flag(self, kind: str, detail: str) -> None:
        """The stored flags are about the agent, which does not run."""


class JudgeTape:
    def __init__(self, settings: Settings, run: RunInfo) -> None:
        """A `UsageError` for a missing key or recording."""
        self._settings = settings = dataclasses.replace(settings, max_cost_usd=None, max_trial_cost_usd=None)
        self._model, self._judge = run.model, judge_model(settings)
        self._models = Models(settings)
        self._models.check(_NO_AGENT, run.model, "none", [self._judge])
        self._one_start = threading.Lock()
        # Files of its own, so that recording never replaces the agent's calls.
        harness = _NO_AGENT.name
        if settings.replay and not (settings.replay / run.benchmark / harness).is_dir():
            harness = run.harness_name or run.harness
        self._key = RunKey(run.benchmark, harness, run.model)

    @contextlib.contextmanager
    def access(
        self, result: Result, files: TrialFolder, run_dir: Path
    ) -> Iterator[Callable[[], ModelAccess]]:
        context = cast(Context, _Regrading(self._settings, result.instance_id, self._model, files))
        stack = contextlib.ExitStack()

        def connected() -> ModelAccess:
            with self._one_start:
                link = self._models.connect(context, _NO_AGENT, self._key, result.attempt, run_dir)
                return stack.enter_context(link).helper("judge", self._judge)

        try:
            yield connected
        finally:
            # A link objects to recorded calls of the agent's that were not made. The judge's own divergence
            # has already failed its call.
            with contextlib.suppress(TrialError):
                stack.close()

    def close(self) -> None:
        self._models.close()
