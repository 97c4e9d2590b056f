"""One trial while it runs: what a benchmark and a harness are given."""

import contextlib
import dataclasses
import errno
import functools
import itertools
import json
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from pytest_kbench.engine.catalog import UnfitSandbox
from pytest_kbench.engine.state import Engine, PlannedTrial
from pytest_kbench.gateway.models import TrialModels
from pytest_kbench.harnesses.task_tools import McpTools
from pytest_kbench.records.base import timestamp
from pytest_kbench.records.errors import KbenchError, NotStarted, TrialError, UsageError
from pytest_kbench.records.harness import (
    Harness,
    Mode,
    ModelAccess,
    SessionHarness,
    SetsUp,
    SetupPlace,
    Task,
    TaskHarness,
    Turn,
)
from pytest_kbench.records.outcome import ErrorInfo, Outcome, TraceEvent, Usage
from pytest_kbench.records.result import Flag, Result, Verdict
from pytest_kbench.records.sandbox import (
    OFFLINE,
    PUBLIC,
    Isolation,
    Mount,
    Sandbox,
    SandboxProvider,
    SandboxSpec,
)
from pytest_kbench.records.status import SCORED, Status
from pytest_kbench.runs.live import LiveTrace, live_file
from pytest_kbench.runs.trial_files import TrialFolder
from pytest_kbench.system.files import is_full
from pytest_kbench.system.scratch import scratch_folder


class RunningTrial:
    """Implements `Trial` and `Context`. It must be closed."""

    def __init__(
        self,
        engine: Engine,
        planned: PlannedTrial,
        harness: Harness,
        model: str | None,
        sandbox: str | SandboxProvider,
        mode: Mode,
    ) -> None:
        self.settings = engine.settings
        self.benchmark = planned.run.key.benchmark
        self.instance = planned.instance
        self.instance_id = planned.instance.id
        self.attempt = planned.attempt
        self.harness = harness.info
        self.model = model
        self.run_dir = Path(planned.run.folder)
        self.files = TrialFolder(self.run_dir, planned.folder, engine.redactor.copy())
        self.started_at = timestamp()
        self.began = time.monotonic()
        self._live = LiveTrace(live_file(self.run_dir, self.instance_id, self.attempt), self.files.redactor)
        self.task: str | None = None
        """The first instruction."""
        self.outcomes: list[Outcome] = []
        self.events: list[TraceEvent] = []
        self.flags: list[Flag] = []
        self.findings = Verdict(passed=False)
        """What grading had found, to be stored if the trial ends in an error."""
        self.provider: SandboxProvider | None = None
        """Set once a sandbox is chosen."""
        self.in_place = False
        self._engine = engine
        self._checked_late = bool(planned.run.own_fixtures)
        self._key = planned.run.key
        self.agent = harness
        self._asked = sandbox
        self._mode: Mode = mode
        self._sandbox: Sandbox | None = None
        self._stack = contextlib.ExitStack()
        self._in_sandbox = contextlib.ExitStack()
        self.models: TrialModels | None = None

    def open(self) -> None:
        """Raises `NotStarted` if the trial must stay missing."""
        for folder in (self.run_dir, tempfile.gettempdir()):
            if is_full(folder):
                raise NotStarted(f"the disk of {folder} is full")
        if self._engine.unready:
            raise self._engine.unready
        if self._mode not in self.harness.modes:
            raise _unsupported(f"{self.harness.name} has no {self._mode} mode")
        if self._checked_late:
            self._check_late()
        if isinstance(self.agent, SetsUp):
            try:
                self.agent.set_up(SetupPlace(self._chosen, self.private_paths))
            except UsageError as error:
                raise NotStarted(str(error)) from error
        connection = self._engine.models.connect(self, self.harness, self._key, self.attempt, self.run_dir)
        self.models = self._stack.enter_context(connection)
        self._live.begin(self.instance_id, self.attempt, self.started_at)

    def _check_late(self) -> None:
        """What the controller could not check, because a fixture supplies part of the run."""
        engine = self._engine
        try:
            key = self.harness.name, self.model, self.isolation
            if key not in engine.checked_late:
                engine.models.check(self.harness, self.model, self.isolation, ())
                self.agent.probe(self.isolation)
                engine.checked_late.add(key)
        except UsageError as error:
            raise NotStarted(str(error)) from error

    def close(self) -> None:
        self._stack.close()

    @property
    def agent_s(self) -> float:
        """Without the gateway's waits."""
        return self.models.agent_s if self.models else 0

    @property
    def isolation(self) -> Isolation:
        return self._chosen().isolation

    @property
    def private_paths(self) -> Sequence[Path]:
        return self._engine.private_paths

    @functools.cached_property
    def scratch(self) -> Path:
        return self._stack.enter_context(scratch_folder())

    @property
    def sandbox(self) -> Sandbox:
        return self._sandbox or self._stack.enter_context(self.agent_sandbox(SandboxSpec()))

    def flag(self, kind: str, detail: str) -> None:
        if (flag := Flag(kind=kind, detail=detail)) not in self.flags:
            self.flags.append(flag)

    def before_sandbox_ends(self, close: Callable[[], None]) -> None:
        self._in_sandbox.callback(close)

    def doubt(self, error: TrialError) -> None:
        """For an error of the agent's sandbox. An agent that is root there can make it exit."""
        if self.agent_s and error.kind in ("sandbox_lost", "engine_run", "engine_exec"):
            self.flag("unverified_excuse", "the sandbox was lost after the agent had started in it")

    def keep_details(self, details: Mapping[str, Any]) -> None:
        self.findings = dataclasses.replace(self.findings, details={**self.findings.details, **details})

    def add_trace(self, events: Iterable[TraceEvent]) -> None:
        self.events.extend(added := list(events))
        self._live.add(added)

    def show_live(self, events: Iterable[TraceEvent]) -> None:
        self._live.add(events)

    def agent_env(self) -> dict[str, str]:
        assert self.models
        return {**self.settings.env, **self.models.env()}

    def model_access(self, *, from_host: bool = False) -> ModelAccess | None:
        assert self.models
        return self.models.access(from_host=from_host)

    def helper_model(self, role: str, model: str) -> ModelAccess:
        assert self.models
        return self.models.helper(role, model)

    def agent_timeout(self, default_s: float | None = None) -> float:
        limit = self.settings.timeout_s or self.instance.timeout_s or default_s or self.harness.timeout_s
        return self.settings.scaled(limit)

    @contextlib.contextmanager
    def agent_sandbox(self, spec: SandboxSpec) -> Iterator[Sandbox]:
        needs = self.agent.needs(self.isolation)
        network = {None: spec.agent_network, "all": PUBLIC}.get(self.settings.network, OFFLINE)
        if self.models and self.models.keeps_offline:
            network = OFFLINE
        spec = dataclasses.replace(
            spec,
            agent_network=network,
            mounts=(*spec.mounts, *needs.mounts),
            runtimes=tuple(dict.fromkeys((*spec.runtimes, *needs.runtimes))),
            folders=(*spec.folders, *needs.folders),
            hidden=(*spec.hidden, *needs.hidden),
        )
        self.in_place = spec.in_place is not None
        with self.grader_sandbox(spec) as self._sandbox:
            try:
                with self._in_sandbox:
                    yield self._sandbox
            except TrialError as error:
                self.doubt(error)
                raise
            finally:
                self._sandbox = None

    def grader_sandbox(self, spec: SandboxSpec) -> contextlib.AbstractContextManager[Sandbox]:
        mounts = (*spec.mounts, *(Mount(path, str(path)) for path in self.settings.mounts))
        spec = dataclasses.replace(spec, mounts=mounts, hidden=(*spec.hidden, *self.private_paths))
        return self._chosen().start(spec)

    def run_agent(self, task: Task) -> Outcome:
        if not self.harness.reads_answers:
            task = dataclasses.replace(task, solve=None)
        if task.mcp_servers and self.harness.uses_model != "never":
            # Most agents go on without a server that does not start, and would get the blame.
            with contextlib.closing(McpTools(task, self)) as servers:
                servers.connect()
        asked = TraceEvent(type="message", source="benchmark", role="user", message=task.instruction)
        position, self.task = len(self.events), self.task or task.instruction
        self._live.add(() if task.messages else [asked])
        outcome = self._call(lambda: cast(TaskHarness, self.agent).run(task, self), task.timeout_s)
        # Reports show the task. A chat adds its own messages.
        if outcome.trace and not (task.messages or any(event.role == "user" for event in outcome.trace)):
            self.events.insert(position, asked)
        return outcome

    def step_agent(self, turn: Turn) -> Outcome:
        if not self.harness.reads_answers:
            turn = dataclasses.replace(turn, solve=None)
        return self._call(lambda: cast(SessionHarness, self.agent).step(turn, self), turn.timeout_s)

    def _call(self, agent: Callable[[], Outcome], timeout_s: float) -> Outcome:
        assert self.models
        shown = self._live.count
        outcome = self.models.run_agent(agent, timeout_s)
        if self._live.count == shown:
            self._live.add(outcome.trace)
        if outcome.status == "timeout" and outcome.error is None:
            error = ErrorInfo(type="timeout", message=f"the agent phase passed its limit of {timeout_s:g} s")
            outcome = dataclasses.replace(outcome, error=error)
        self.outcomes.append(outcome)
        if self.files.redact(answer := _answer(outcome)) != answer:
            self.flag("secret_masked", "the agent's answer holds a secret, which is masked in it")
        # A session's tool results are added by the benchmark, and seen again in the agent's next request.
        latest = itertools.takewhile(lambda event: event.type == "tool_result", reversed(self.events))
        answered = {event.call_id for event in latest}
        for event in outcome.trace:
            if event.type == "tool_result" and event.call_id in answered:
                answered.remove(event.call_id)
            else:
                self.events.append(event)
        if outcome.status not in SCORED:
            message = outcome.error.message if outcome.error else f"{self.harness.name} gave {outcome.status}"
            raise TrialError(message, status=outcome.status, kind=outcome.failure_kind)
        return outcome

    def _chosen(self) -> SandboxProvider:
        if self.provider is None:
            try:
                self.provider = self._engine.placement.choose(
                    self._asked, self.instance.requires, self.harness, self._mode
                )
            except UnfitSandbox as error:
                raise _unsupported(str(error)) from error
        return self.provider


def _answer(outcome: Outcome) -> str:
    """All of an outcome that a check or a judge may read, now or when it is graded again."""
    replies = [event.message for event in outcome.trace if event.type == "model_call"]
    calls = [event.extra for event in outcome.trace if event.type == "tool_call"]
    return (outcome.final_text or "") + json.dumps(
        [replies, calls, outcome.action, outcome.further_actions], default=str
    )


def _unsupported(message: str) -> TrialError:
    return TrialError(message, status="unsupported_capability", kind="unsupported_capability")


LONGEST_FINAL_TEXT = 2**20
"""Characters kept in the result. The harness's own logs hold the rest."""

LONGEST_PATCH = 16 * 2**20

_LONGEST_SECRET = 2**16
_AGENT_FAULTS: tuple[Status, ...] = ("timeout", "agent_error")


def conclude(trial: RunningTrial, ending: Verdict | Exception, *, graded: bool) -> Result:
    """Write the trial's last files, and give its result with secrets removed."""
    last = trial.outcomes[-1] if trial.outcomes else Outcome()
    ending = _unless_disk_was_full(trial, ending)
    try:
        return _redacted(
            trial, Result(**_work(trial, ending, last, graded), **_essentials(trial, ending, last, graded))
        )
    except Exception as error:
        # Neither a full disk nor output that cannot be stored may undo a verdict, or earn another try.
        trial.flag("details_lost", f"only the verdict could be stored: {type(error).__name__}: {error}"[:500])
        return _redacted(trial, Result(**_essentials(trial, ending, last, graded)))


def _unless_disk_was_full(trial: RunningTrial, ending: Verdict | Exception) -> Verdict | Exception:
    """The trial's own temporary files are gone by now, so an agent cannot fill the disk for a retry."""
    failed = isinstance(ending, Verdict) and not ending.passed
    if not (failed and trial.provider and is_full(folder := tempfile.gettempdir())):
        return ending
    message = f"the work did not pass, but the disk of {folder} is full"
    if trial.provider.isolation != "container":
        return TrialError(message, kind="enospc")
    trial.flag("disk_full", message)  # a container's files may not be gone yet
    return ending


def _essentials(
    trial: RunningTrial, ending: Verdict | Exception, last: Outcome, graded: bool
) -> dict[str, Any]:
    return {
        "benchmark": trial.benchmark,
        "harness": trial.harness.id or trial.harness.name,
        "instance_id": trial.instance_id,
        "attempt": trial.attempt,
        "graded": graded,
        **(_by_verdict(ending, last, graded) if isinstance(ending, Verdict) else _by_error(ending)),
        "agent_status": last.status if trial.outcomes else None,
        "model": trial.model,
        "sandbox": trial.provider and trial.provider.name,
        "isolation": trial.provider.isolation if trial.provider else "none",
        "started_at": trial.started_at,
        "ended_at": timestamp(),
        "elapsed_ms": round((time.monotonic() - trial.began) * 1000),
        "agent_ms": round(trial.agent_s * 1000),
        **(trial.models.result_fields(trial.events) if trial.models else {}),
        "usage": Usage.total(outcome.usage for outcome in trial.outcomes if outcome.usage),
        "tags": trial.instance.tags or None,
        "labels": dict(trial.instance.labels) or None,
        "integrity": tuple(trial.flags),
    }


def _work(trial: RunningTrial, ending: Verdict | Exception, last: Outcome, graded: bool) -> dict[str, Any]:
    """What the agent did and the grader found. This writes files, and may add flags."""
    verdict = ending if isinstance(ending, Verdict) else trial.findings
    if isinstance(ending, TrialError):
        verdict = dataclasses.replace(verdict, details=ending.details)
    if any(
        opinion and opinion.evidence_cut for opinion in (verdict.judge, *verdict.judgements, *verdict.ratings)
    ):
        trial.flag(
            "evidence_cut", "the judge saw only part of the record (--kbench-option judge.budget=CHARACTERS)"
        )
    patch = last.patch if verdict.patch is None else verdict.patch
    if patch and len(patch) > LONGEST_PATCH:
        trial.flag("artifacts_left_out", f"the patch is larger than the limit of {LONGEST_PATCH >> 20} MiB")
        patch = None
    if patch:
        trial.files.write("artifacts/patch.diff", patch, kind="patch")
    if trial.files.patch_masked:
        trial.flag(
            "secret_masked", "the patch holds a secret: it was graded as written, and is stored masked"
        )
    if trial.files.left_out:
        trial.flag("artifacts_left_out", f"{trial.files.left_out} files were past the limit for one trial")
    traces, artifacts = trial.files.finish(trial.events, last.native)
    calls = Counter(event.tool_name or "" for event in trial.events if event.type == "tool_call")
    text = last.final_text and trial.files.redact(last.final_text[-LONGEST_FINAL_TEXT - _LONGEST_SECRET :])
    return {
        "task": trial.files.redact(trial.task)[:LONGEST_FINAL_TEXT]
        if trial.task and not trial.events
        else None,
        "final_text": text and text[-LONGEST_FINAL_TEXT:],
        "action": _action(last) if not graded else None,
        "patch": patch or None,
        "model_calls": sum(event.type == "model_call" for event in trial.events) or None,
        "tool_calls": dict(calls) or None,
        "checks": verdict.checks or None,
        "judge": verdict.judge,
        "judgements": verdict.judgements or None,
        "ratings": verdict.ratings or None,
        "metrics": dict(verdict.metrics) or None,
        "benchmark_result": {**(last.details or {}), **trial.findings.details, **verdict.details} or None,
        "trace": tuple(traces) or None,
        "artifacts": tuple(artifacts) or None,
    }


def _redacted(trial: RunningTrial, result: Result) -> Result:
    stored = result.to_json()
    # The keys and paths must stay true, even if a careless secret is part of one.
    ours = {key: stored.pop(key) for key in _NEVER_REDACTED if key in stored}
    redacted = trial.files.redactor.for_work().value(stored)
    redacted |= {key: trial.files.redactor.value(stored[key]) for key in ("error", "reason") if key in stored}
    return result if redacted == stored else Result.model_validate({**redacted, **ours})


_NEVER_REDACTED = ("benchmark", "harness", "instanceId", "status", "agentStatus", "trace", "artifacts")


def _by_verdict(verdict: Verdict, last: Outcome, graded: bool) -> dict[str, Any]:
    status: Status = "ok" if verdict.passed else "unresolved"
    kind, reason = verdict.failure_kind, verdict.reason
    if not graded:
        status, kind = last.status, last.failure_kind
    elif not verdict.passed and last.status in _AGENT_FAULTS:
        status, kind = last.status, last.failure_kind or kind
        said = last.error.message if last.error else ""
        # A Python test that stops at the crash only repeats it.
        repeats = said and f"{status}: {said}".startswith(reason)
        reason = said if repeats else "\n".join(filter(None, (said, reason)))
    return {
        "ok": status == "ok",
        "status": status,
        "failure_kind": kind,
        "reason": reason or None,
        "error": last.error,
    }


def _by_error(error: Exception) -> dict[str, Any]:
    status: Status = error.status if isinstance(error, TrialError) else "infra_error"
    kind = error.kind if isinstance(error, TrialError) else "runtime_exception"
    if isinstance(error, OSError) and error.errno and error.errno in errno.errorcode:
        kind = errno.errorcode[error.errno].lower()
    if isinstance(error, KbenchError):
        info = ErrorInfo(message=str(error))
    else:
        name = type(error).__name__
        info = ErrorInfo(
            type=name, message=f"{name}: {error}", stack="".join(traceback.format_exception(error))
        )
    return {"ok": False, "status": status, "failure_kind": kind, "error": info}


def _action(outcome: Outcome) -> str | None:
    if outcome.shown_action or outcome.action is None:
        return outcome.shown_action
    return f"{outcome.action.name}({json.dumps(outcome.action.arguments, separators=(',', ':'))})"
