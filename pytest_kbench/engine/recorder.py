"""The controller: it opens the run directories, and stores each result as its report arrives."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from pytest_kbench.engine import private, resume
from pytest_kbench.engine.closing import Ending, Gates, close_runs
from pytest_kbench.engine.preflight import Preflight, refuse_bad_plan, refuse_bad_selection
from pytest_kbench.engine.scheduling import Durations
from pytest_kbench.engine.state import Engine, Plan, PlannedRun, usage_errors
from pytest_kbench.engine.terminal import Terminal
from pytest_kbench.gateway.rate_limit import forget_rate_limits
from pytest_kbench.records.base import timestamp
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.outcome import ErrorInfo
from pytest_kbench.records.result import Flag, Result
from pytest_kbench.records.run import RunInfo
from pytest_kbench.records.status import SCORED
from pytest_kbench.reports.figures import counted
from pytest_kbench.runs.gate import allowed_failures
from pytest_kbench.runs.live import live_file, watchable
from pytest_kbench.runs.store import RunDirectory, refuse_half_begun, refuse_used, reserve
from pytest_kbench.system.scratch import sweep
from pytest_kbench.system.text import printable, tail

PROVIDER_ERRORS_TO_STOP = 5
"""In a row. By then the key or the provider is down, and the rest would fail too."""
CRASHES_TO_STOP = 5
"""Alike, in a row, and with no model call. By then the agent cannot start, which says nothing of its skill."""


@dataclass
class _OpenRun:
    directory: RunDirectory
    retries: dict[tuple[str, int], int] = field(default_factory=dict)
    failures: Counter[str] = field(default_factory=Counter)
    """By instance."""
    crashes: list[Result] = field(default_factory=list)
    """The latest results, for as long as each was a crash like the first."""

    def note_crash(self, result: Result) -> str | None:
        """Once there are enough of them, they are stored anew as errors, and this says why the run stops."""
        likeness = _crash_likeness(result)
        if likeness is None or (self.crashes and likeness != _crash_likeness(self.crashes[0])):
            self.crashes.clear()
        if likeness is None or self.directory.info.derived_from:
            return None
        self.crashes.append(result)
        if len(self.crashes) < CRASHES_TO_STOP:
            return None
        doubt = Flag(
            kind="unverified_excuse", detail="the agent crashed as it did in other trials, with no model call"
        )
        for crash in self.crashes if len(self.crashes) == CRASHES_TO_STOP else [result]:
            if crash.scored:
                excused = {"status": "infra_error", "failure_kind": "agent_cannot_start", "reason": None}
                self.directory.add(
                    crash.model_copy(update={**excused, "integrity": (*crash.integrity, doubt)})
                )
        said = result.error.message if result.error else result.status
        return (
            f"{CRASHES_TO_STOP} trials in a row crashed alike, before any model call: {printable(tail(said))}"
        )


def _crash_likeness(result: Result) -> str | None:
    """What a crash with no model call says, without what differs from one trial to the next."""
    crashed = result.agent_status in ("agent_error", "invalid_adapter", "infra_error")
    if result.ok or not crashed or result.model_calls or result.usage or result.error is None:
        return None
    said = re.sub(rf"(?<!\w){re.escape(result.instance_id)}(?!\w)", "", result.error.message)
    return re.sub(r"\S*[/\d]\S*", "", said)  # paths, times and process ids


class Recorder:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._runs: dict[str, _OpenRun] = {}
        """By folder."""
        self._awaited: dict[str, PlannedRun] = {}
        """By node id, until the trial has its result."""
        self._trial_ids: frozenset[str] = frozenset()
        self._allowed: dict[str, str] = {}
        """By node id: why a trial may fail. A rerun plugin reports the failure after the result is stored."""
        self._gates: Gates | None = None
        self._session: pytest.Session | None = None
        self._begun = False
        self._stopped: str | None = None
        self._other_failure = False
        self._provider_errors = 0
        self._model_s = 0.0
        """How long the trials have waited for models."""
        self._durations = Durations(engine.config)
        self._terminal = Terminal(engine)
        engine.config.pluginmanager.register(self._terminal, "kbench-terminal")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        """Before xdist starts its workers: find bad input, and download once."""
        engine, settings = self._engine, self._engine.settings
        with usage_errors():
            if settings.resume:
                refuse_half_begun(settings.resume)
                for run in RunDirectory.open_all(settings.resume):
                    engine.run_locks.enter_context(run.lock())
                    run.wait_for_workers()
                    self._runs[str(run.path)] = _OpenRun(run)
                engine.remaining = resume.remaining_trials(run.directory for run in self._runs.values())
            elif not engine.config.option.collectonly:
                refuse_used(engine.folder)
            refuse_bad_selection(engine)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if self._engine.remaining is not None:
            node.workerinput["kbench_remaining"] = resume.encode_remaining(self._engine.remaining)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None, None, None]:
        yield
        if not session.testsfailed or session.config.option.continue_on_collection_errors:
            self._begin(session)

    def receive_plan(self, session: pytest.Session, text: str) -> None:
        """Every worker sends the plan, and the first to arrive counts."""
        if self._session is None:
            self._engine.plan = Plan.from_json(text)
            self._begin(session)

    def _begin(self, session: pytest.Session) -> None:
        """The plan is known: check it, and open its run directories."""
        engine = self._engine
        self._session = session
        with usage_errors():
            refuse_bad_plan(engine)
            self._terminal.warn(each for dataset in engine.datasets.values() for each in dataset.warnings)
            option = engine.config.option
            if option.collectonly or option.setuponly or option.setupplan or option.showfixtures:
                return
            settings = engine.settings
            known: list[PlannedRun | RunInfo] = [
                *engine.plan.runs,
                *(r.directory.info for r in self._runs.values()),
            ]
            if settings.is_gated or settings.stop_early or any(run.min_pass_rates for run in known):
                self._gates = Gates(
                    settings,
                    has_ordinary_tests=bool(engine.plan.ordinary_tests),
                    stopped_before=any(run.directory.info.stopped_early for run in self._runs.values()),
                )
            trials = sum(len(run.trials) for run in engine.plan.runs)
            if settings.concurrency > 1:
                from pytest_kbench.engine.forks import refuse_beyond_limits

                refuse_beyond_limits(min(settings.concurrency, trials), min(engine.in_flight, trials))
            preflight = Preflight(engine)
            planned = [run for run in engine.plan.runs if run.trials or not settings.resume]
            described = [(run, preflight.describe(run)) for run in planned]
            self._terminal.warn(sorted(engine.models.warnings))
            for run, info in described:
                if settings.resume:
                    resume.refuse_other_identity(self._runs[run.folder].directory, info)
                else:
                    refuse_used(Path(run.folder))
                if self._gates:
                    self._gates.check(info, engine.datasets.get(info.benchmark))
            sweep()
            for run in planned:
                preflight.set_up(run, self._terminal.say)
            if not settings.resume and len(described) > 1:
                reserve(Path(run.folder) for run, _ in described)
            for run, info in described:
                if settings.resume:
                    self._reopen(run, info.harness_version)
                else:
                    directory = RunDirectory.create_locked(Path(run.folder), info, engine.run_locks)
                    self._runs[run.folder] = _OpenRun(directory)
                self._awaited.update(dict.fromkeys(run.trials, run))
            self._trial_ids = frozenset(self._awaited)
            self._begun = bool(self._runs)
            for opened in self._runs.values():
                engine.run_locks.enter_context(watchable(opened.directory.path))
                if self._gates:
                    self._gates.begin(opened.directory)
                self._terminal.header(
                    opened.directory, preflight.sandboxes.get(str(opened.directory.path), [])
                )
            self._terminal.pace(engine.in_flight if settings.concurrency > 1 else 1, engine.pace_note)
            self._terminal.expect(self._trial_ids, alone=not engine.plan.ordinary_tests)

    def _reopen(self, planned: PlannedRun, version: str | None) -> None:
        run = self._runs[planned.folder]
        directory = run.directory
        reopened = {"ended_at": None, "stopped_early": None, "harness_version": version}
        try:
            directory.save_info(directory.info.model_copy(update=reopened))
            run.retries = {trial: directory.set_aside(*trial) for trial in planned.trials.values()}
            directory.rebuild_outputs()
            if directory.info.min_pass_rates:
                run.failures.update(r.instance_id for r in directory.results() if r.scored and not r.ok)
        except OSError as error:
            raise UsageError(
                f"--kbench-resume: cannot write to {directory.path}: {error.strerror}."
            ) from error
        finally:
            directory.remove_torn_files()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._other_failure |= report.failed

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, report: pytest.TestReport) -> None:
        if report.nodeid in self._trial_ids:
            report.when = "setup"  # an error, not a failure of the agent
            report.kbench = json.dumps({"crashed": True})  # type: ignore[attr-defined]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        self._allow_failure(report)
        try:
            yield
        finally:  # also if the terminal is a closed pipe, or a file on a full disk
            self._receive(report)

    def _allow_failure(self, report: pytest.TestReport) -> None:
        """A failure that an instance's own minimum allows is an expected one, to pytest and to JUnit."""
        if report.when != "call":
            return
        if (planned := self._awaited.get(report.nodeid)) and planned.min_pass_rates:
            run, (id, _) = self._runs[planned.folder], planned.trials[report.nodeid]
            status = json.loads(getattr(report, "kbench", "{}")).get("result", {}).get("status")
            allowed = allowed_failures(run.directory.info, id)
            if status in SCORED - {"ok"} and run.failures[id] < allowed:
                self._allowed[report.nodeid] = f"its minimum pass rate allows {counted(allowed, 'failure')}"
        if report.failed and report.nodeid in self._allowed:
            report.outcome, report.wasxfail = "skipped", self._allowed[report.nodeid]

    def _receive(self, report: pytest.TestReport) -> None:
        payload = json.loads(report.__dict__.pop("kbench", "{}"))  # pytest keeps reports to the end
        if payload.get("error_in_body") or "crashed" in payload:
            self._terminal.show_as_error(report)
        if report.failed and (report.nodeid not in self._trial_ids or report.when == "teardown"):
            self._other_failure = True
        planned = self._awaited.get(report.nodeid)
        if planned is None or report.when == "teardown" or "subtest" in payload:
            return
        if "stop" in payload:
            self._stop(payload["stop"])
        elif "result" in payload:
            result = Result.model_validate(payload["result"])
            self._model_s += payload["model_s"]
            if result.scored or str(report.outcome) != "rerun":
                self._store(report.nodeid, planned, result)
                self._terminal.fold_divergence(report, result)
        elif report.failed or report.skipped:
            self._store(report.nodeid, planned, self._without_trial(report, planned, "crashed" in payload))

    def _without_trial(self, report: pytest.TestReport, planned: PlannedRun, crashed: bool) -> Result:
        """The result of an item whose worker died, whose fixture failed, or that a marker skipped."""
        info = self._runs[planned.folder].directory.info
        instance_id, attempt = planned.trials[report.nodeid]
        text = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        kind = "skipped" if report.skipped else "worker_crash" if crashed else "setup_failed"
        return Result(
            benchmark=info.benchmark,
            harness=info.harness,
            model=info.model,
            instance_id=instance_id,
            attempt=attempt,
            ok=False,
            graded=True,
            status="unsupported_capability" if report.skipped else "infra_error",
            failure_kind=kind,
            started_at=timestamp(),
            ended_at=timestamp(),
            elapsed_ms=round(report.duration * 1000),
            error=ErrorInfo(message=tail(self._engine.redactor.text(text))),
        )

    def _store(self, node_id: str, planned: PlannedRun, result: Result) -> None:
        run = self._runs[planned.folder]
        directory = run.directory
        if earlier := run.retries.get(result.key):
            result = resume.after_errors(result, earlier, directory.flags_set_aside(*result.key))
        try:
            directory.add(result)
            live_file(directory.path, *result.key).unlink(missing_ok=True)
            cannot_start = run.note_crash(result)
            shown = {"harness": result.harness, "model": result.model}  # news if a fixture supplied them
            if any(getattr(directory.info, name) != value for name, value in shown.items()):
                directory.save_info(directory.info.model_copy(update=shown))
        except OSError as error:
            self._stop(f"cannot write to {directory.path}: {error.strerror}")
            return
        del self._awaited[node_id]
        run.failures[result.instance_id] += result.scored and not result.ok
        self._durations.note(planned.key, result)
        self._terminal.progress(directory, result)
        self._engine.config.hook.pytest_kbench_result(result=result, run_dir=directory.path)
        self._provider_errors = self._provider_errors + 1 if result.status == "provider_error" else 0
        reason = self._gates.observe(directory, result) if self._gates else None
        if self._provider_errors >= PROVIDER_ERRORS_TO_STOP:
            reason = f"{self._provider_errors} provider errors in a row"
        if cannot_start:
            self._stop(cannot_start)
        elif reason and self._awaited:
            self._stop(reason)

    def _stop(self, reason: str) -> None:
        self._stopped = self._stopped or reason
        assert self._session
        private.stop_session(self._session, f"kbench stopped: {self._stopped}")

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._begun:
            return
        with contextlib.suppress(OSError):
            self._durations.save()
        forget_rate_limits(self._engine.folder)
        runs = [run.directory for run in self._runs.values()]
        ending = Ending(session.exitstatus, self._stopped is not None, self._other_failure)
        session.exitstatus, self._terminal.closing = close_runs(
            self._engine, runs, self._gates, ending, self._terminal.short(self._engine.folder)
        )
        if self._engine.in_flight == 1 and not (self._engine.pace_note or self._engine.settings.replay):
            self._terminal.hint_at_concurrency(self._model_s)
