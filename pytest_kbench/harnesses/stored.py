"""The `stored` harness: it repeats what the agent of an earlier run did, for today's grader."""

import contextlib
import dataclasses
import json
from collections.abc import Collection, Iterator
from typing import Any, Protocol, cast, runtime_checkable

from pytest_kbench.records.benchmark import Benchmark, Dataset, Instance, Trial
from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.harness import Context, Harness, HarnessInfo, Task
from pytest_kbench.records.outcome import Outcome
from pytest_kbench.records.result import Result, Verdict
from pytest_kbench.records.run import RunInfo
from pytest_kbench.records.sandbox import Sandbox, SandboxSpec
from pytest_kbench.records.settings import Settings
from pytest_kbench.records.status import SCORED
from pytest_kbench.runs.store import RunDirectory

_AGENT_IN_RESULT = (
    *("harness", "model", "usage", "agent_status", "task", "final_text", "sandbox", "isolation", "retries"),
    *("started_at", "ended_at", "elapsed_ms", "agent_ms"),
    *("wait_ms", "models", "cached_calls", "cached_cost_usd"),
)
_GRADING_IN_RUN = (
    *("format_version", "run_id", "started_at", "ended_at", "dataset", "grader", "case_twins"),
    *("kbench_version", "min_pass_rates"),
)
_GRADING_OPTIONS = ("dataset", "option", "timeout_multiplier")
_WRITTEN_BY_ENGINE = ("patch", "manifest", "normalized")


@runtime_checkable
class Regrader(Protocol):
    """A benchmark that needs more than the stored outcome. Any other is regraded by its `run`."""

    grader_marks: Collection[str]
    """The flag kinds, file kinds and file names that its grading adds, which are not carried over."""

    def outdated(self, instance: Instance, source: RunDirectory, before: Result) -> str | None:
        """Why the stored work is no answer to today's instance."""

    def regrade(self, trial: Trial, source: RunDirectory, before: Result) -> Verdict | None:
        """As `run`. None where there is no work to grade, so that `before` stands."""


class Stored(Harness):
    def __init__(self, settings: Settings, source: RunDirectory) -> None:
        self.source = source
        self.results = {result.key: result for result in source.results()}
        self.left_out: dict[str, str] = {}
        """The instances that cannot be graded today, with the reason."""
        self._standing: set[tuple[str, int]] = set()
        self._info = HarnessInfo(name=_recorded_as(settings, source.info), uses_model="never")

    @property
    def info(self) -> HarnessInfo:
        return self._info

    def run(self, task: Task, context: Context) -> Outcome:
        """It has no usage, which the gateway would count as spent today."""
        before = self.results[context.instance_id, cast(Trial, context).attempt]
        native = self.source.trial_dir(*before.key) / "native_result.json"
        ended_so = before.status == before.agent_status
        return Outcome(
            status=before.agent_status or "ok",
            failure_kind=before.failure_kind if ended_so else None,
            error=before.error if before.scored else None,
            final_text=before.final_text,
            patch=before.patch,
            trace=tuple(self.source.trace(before)),
            native=json.loads(native.read_bytes()) if native.is_file() and not native.is_symlink() else None,
        )

    def match(self, benchmark: Benchmark, dataset: Dataset) -> None:
        """Before collection: find what is `left_out`. A `UsageError` if that is all."""
        path, name = self.source.path, self.source.info.benchmark
        instances = {instance.id: instance for instance in dataset.instances}
        if not isinstance(benchmark, Regrader) and (
            benchmark.mode != "task"
            or not benchmark.repeatable
            or any(instance.requires != "nothing" for instance in dataset.instances)
        ):
            raise UsageError(
                f"{path} is a run of {name}, which grades a sandbox or a live session. Neither is stored, so "
                "run the agent again."
            )
        reasons = self.left_out
        for (id, _), before in self.results.items():
            if id not in instances:
                reasons[id] = "the dataset no longer has this id"
            elif isinstance(benchmark, Regrader) and (
                why := benchmark.outdated(instances[id], self.source, before)
            ):
                reasons[id] = why
        if all(id in reasons for id, _ in self.results):
            listed = "".join(f"\n  {id}: {why}" for id, why in list(reasons.items())[:5])
            raise UsageError(f"{path} holds no trial to grade. Run the agent again.{listed}")

    def grade(self, benchmark: Benchmark, trial: Trial) -> Verdict:
        """In place of `benchmark.run`."""
        before = self.results[trial.instance_id, trial.attempt]
        marks: Collection[str] = ()
        self._standing.discard(before.key)
        try:
            if isinstance(benchmark, Regrader):
                marks = benchmark.grader_marks
                if verdict := benchmark.regrade(trial, self.source, before):
                    return verdict
            elif before.agent_status in SCORED:
                return benchmark.run(cast(Trial, _OutcomeOnly(trial, before)))
            marks = ()
            self._standing.add(before.key)
            with contextlib.suppress(TrialError):
                trial.run_agent(Task(instruction="", timeout_s=trial.agent_timeout()))
            return Verdict(passed=before.ok)
        finally:
            self._carry_over(trial, before, marks)

    def restated(self, result: Result) -> Result:
        """Today's verdict, with the facts of the agent that did the work."""
        before = self.results[result.key]
        if result.key in self._standing:
            return before.model_copy(update={"trace": result.trace, "artifacts": result.artifacts})
        return result.model_copy(update={name: getattr(before, name) for name in _AGENT_IN_RESULT})

    def described(self, info: RunInfo) -> RunInfo:
        """The source's `run.json`, with today's dataset and grader."""
        old = self.source.info
        options = old.options | {
            name: info.options[name] for name in _GRADING_OPTIONS if name in info.options
        }
        planned = {id: attempts for id, attempts in (old.planned or {}).items() if id not in self.left_out}
        new = {"derived_from": str(self.source.path), "options": options, "planned": planned}
        return old.model_copy(update={name: getattr(info, name) for name in _GRADING_IN_RUN} | new)

    def _carry_over(self, trial: Trial, before: Result, marks: Collection[str]) -> None:
        """The agent's flags and files. A file that the benchmark has written anew keeps its place."""
        for flag in before.integrity:
            if flag.kind not in marks:
                trial.flag(flag.kind, flag.detail)
        old_run, folder = self.source.path.resolve(), self.source.trial_dir(*before.key).resolve()
        for file in (*(before.artifacts or ()), *(before.trace or ())):
            path = self.source.locate(file)
            if (
                path
                and path.is_relative_to(folder)
                and not {file.kind, path.name} & {*marks, *_WRITTEN_BY_ENGINE}
                and not (trial.run_dir / path.relative_to(old_run)).exists()
            ):
                trial.files.adopt(path, str(path.relative_to(folder)), kind=file.kind)


def _recorded_as(settings: Settings, source: RunInfo) -> str:
    """A harness's name is its folder in a recording. New verdicts must not replace the agent's calls."""
    if settings.replay and not (settings.replay / source.benchmark / "judge").is_dir():
        return source.harness_name or source.harness
    return "judge" if settings.record or settings.replay else "stored"


class _OutcomeOnly:
    """A trial, or its sandbox, that ends in an error once the grader asks for more than was stored.

    An empty workspace would fail good work, and no benchmark has to declare what it reads.
    """

    def __init__(self, inner: object, before: Result, trial: "_OutcomeOnly | None" = None) -> None:
        self._inner: Any = inner
        self._before = before
        self._trial = trial
        self._answered = False

    def __getattr__(self, name: str) -> Any:
        if self._trial and self._trial._answered:
            raise _not_stored("the agent's workspace")
        value = getattr(self._inner, name)
        return _OutcomeOnly(value, self._before, self) if name == "sandbox" else value

    @contextlib.contextmanager
    def agent_sandbox(self, spec: SandboxSpec) -> Iterator[Sandbox]:
        with self._inner.agent_sandbox(spec) as sandbox:
            yield cast(Sandbox, _OutcomeOnly(sandbox, self._before, self))

    def add_trace(self, events: object) -> None:
        """The stored trace has them."""

    def run_agent(self, task: Task) -> Outcome:
        if self._answered:
            raise _not_stored("more than one outcome")
        outcome: Outcome = self._inner.run_agent(task)
        self._answered = True
        return dataclasses.replace(outcome, usage=self._before.usage)


def _not_stored(what: str) -> TrialError:
    message = f"the grader needs {what}, which is not stored. Run the agent again."
    return TrialError(message, status="benchmark_error", kind="workspace_gone")
