"""Running an item's trial, and putting its result on the pytest report."""

import contextlib
import dataclasses
import functools
import json
import os
import stat
from collections.abc import Generator
from typing import NoReturn

import pytest

from pytest_kbench.engine import private
from pytest_kbench.engine.interrupts import INTERRUPTS
from pytest_kbench.engine.resume import after_errors
from pytest_kbench.engine.state import ENGINE, PLANNED, PYTHON, Engine
from pytest_kbench.engine.trial import RunningTrial, conclude
from pytest_kbench.harnesses.stored import Stored
from pytest_kbench.records.errors import NotStarted, TrialError
from pytest_kbench.records.harness import Harness, Mode
from pytest_kbench.records.result import Result, Verdict
from pytest_kbench.records.status import ERRORS
from pytest_kbench.system.secrets import Redactor
from pytest_kbench.system.text import printable

_RESULT: pytest.StashKey[Result] = pytest.StashKey()
_MODEL_S: pytest.StashKey[float] = pytest.StashKey()
_NOT_STARTED: pytest.StashKey[str] = pytest.StashKey()
_REDACTOR: pytest.StashKey[Redactor] = pytest.StashKey()
"""The trial's own, which also knows the keys that it was given."""
IN_BODY: pytest.StashKey[bool] = pytest.StashKey()
"""True while the test function runs, so that a report is one of a subtest."""

LONGEST_CAPTURE = 2**20
"""Bytes of each stream. The controller keeps them until the session ends."""


def _shorten_captured_output() -> None:
    """Keep the start and the end of pytest's two capture files, which it is about to read whole."""
    half = LONGEST_CAPTURE // 2
    for descriptor in (1, 2):
        status = os.fstat(descriptor)
        if status.st_size > LONGEST_CAPTURE and stat.S_ISREG(status.st_mode) and not status.st_nlink:
            end = os.pread(descriptor, half, status.st_size - half)
            os.ftruncate(descriptor, half)
            os.lseek(descriptor, half, os.SEEK_SET)
            os.write(descriptor, b"\n[%d bytes left out]\n%b" % (status.st_size - LONGEST_CAPTURE, end))


class ItemTrial:
    """The life cycle of an item's trial, for benchmarks and Python tests alike: `open`, `close`, `end`."""

    def __init__(self, engine: Engine, item: pytest.Item) -> None:
        self.engine = engine
        self.item = item
        self.running: RunningTrial | None = None
        self.resources = contextlib.ExitStack()
        """Closed when the trial ends, by any road."""

    @property
    def result(self) -> Result | None:
        """Before `end`, that of an earlier try, if a rerun plugin runs the item again."""
        return self.item.stash.get(_RESULT, None)

    def open(self, harness: Harness | None = None, mode: Mode = "task") -> RunningTrial:
        trial = self._create(harness, mode)
        self.resources.callback(trial.close)
        trial.open()
        return trial

    def _create(self, harness: Harness | None = None, mode: Mode = "task") -> RunningTrial:
        fixture = functools.partial(private.fixture_value, self.item)
        planned = self.engine.planned(self.item)
        if planned.run.key.benchmark != PYTHON:
            planned = dataclasses.replace(planned, instance=fixture("kbench_instance"))
        harness = harness or fixture("kbench_harness").harness
        self.running = RunningTrial(
            self.engine, planned, harness, fixture("kbench_model"), fixture("kbench_sandbox"), mode
        )
        self.item.stash[_REDACTOR] = self.running.files.redactor
        return self.running

    def abandon(self) -> None:
        with contextlib.suppress(Exception):
            self.resources.close()

    def close(self) -> TrialError | None:
        """Returns an error that voids the verdict. Any other fault of the cleanup is an error at teardown."""
        try:
            self.item.config.stash[INTERRUPTS].hold_until_reported()
        except KeyboardInterrupt:
            self.abandon()
            raise
        try:
            self.resources.close()
        except TrialError as error:
            return error
        except Exception as error:
            message = printable(f"the verdict stands, but closing the trial failed: {error!r}")
            self.item.addfinalizer(lambda: pytest.fail(message, pytrace=False))
        return None

    def stop_the_run(self, why: NotStarted) -> NoReturn:
        self.item.stash[_NOT_STARTED] = str(why)
        pytest.skip(f"not started: {why}")

    def end(self, ending: Verdict | Exception, *, graded: bool = True) -> Result:
        """Make the result, which will ride on the item's report."""
        trial = self.running or self._create()
        result = conclude(trial, ending, graded=graded)
        if isinstance(trial.agent, Stored):
            result = trial.agent.restated(result)
        if earlier := self.result:
            result = after_errors(result, (earlier.retries or 0) + 1, earlier.integrity)
        self.item.stash[_RESULT] = result
        calls = (event.extra or {} for event in trial.events if event.type == "model_call")
        self.item.stash[_MODEL_S] = (
            sum(ms for call in calls if isinstance(ms := call.get("latencyMs"), int | float)) / 1000
        )
        return result

    def end_test(self, result: Result) -> None:
        """End the test as the result says."""
        if result.status == "unsupported_capability":
            why = result.error.message if result.error else result.reason
            pytest.skip(printable(f"{result.instance_id}: {why}"))
        if not result.ok:
            pytest.fail(self.explain(result), pytrace=False)

    def explain(self, result: Result) -> str:
        why = result.reason or (result.error and result.error.message) or "the work did not pass"
        flags = (f"flagged {flag.kind}: {flag.detail}" for flag in result.integrity)
        return printable("\n".join([f"{result.status}: {why}", *flags, self.where]))

    @property
    def where(self) -> str:
        here = f"{self.item.config.invocation_params.dir}{os.sep}"
        return printable(f"artifacts: {str(self.engine.planned(self.item).folder).removeprefix(here)}")


def run_benchmark_item(item: pytest.Item, harness: Harness) -> None:
    engine = item.config.stash[ENGINE]
    benchmark = engine.catalog.benchmark(engine.planned(item).run.key.benchmark)
    trial = ItemTrial(engine, item)
    # A rerun plugin gets the first verdict again: only an error earns another try.
    result = trial.result
    if result is None or (result.status in ERRORS and benchmark.repeatable):
        ending: Verdict | Exception
        try:
            running = trial.open(harness, benchmark.mode_for(harness.info))
            ending = (
                harness.grade(benchmark, running) if isinstance(harness, Stored) else benchmark.run(running)
            )
        except Exception as error:
            ending = error
        except BaseException:
            trial.abandon()
            raise
        ending = trial.close() or ending
        if isinstance(ending, NotStarted):
            trial.stop_the_run(ending)
        result = trial.end(ending, graded=benchmark.graded)
    trial.end_test(result)


def _redact(report: pytest.TestReport, redactor: Redactor) -> None:
    """Captured output and tracebacks go to the terminal and to JUnit."""
    report.sections = [(title, redactor.text(text)) for title, text in report.sections]
    report.user_properties = [
        (name, value if (shown := redactor.text(str(value))) == str(value) else shown)
        for name, value in report.user_properties
    ]
    if isinstance(report.longrepr, tuple):
        file, line, reason = report.longrepr
        report.longrepr = file, line, redactor.text(reason)
    elif report.longrepr is not None:
        crash = getattr(report.longrepr, "reprcrash", None)
        if crash:  # JUnit and the short summary show it, whatever --tb says
            crash.message = redactor.text(crash.message)
        if (clean := redactor.text(text := report.longreprtext)) != text:
            report.longrepr = clean


class Execution:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @pytest.hookimpl(wrapper=True, trylast=True)  # inside pytest's capturing
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        item.stash[IN_BODY] = True
        try:
            yield
        finally:
            item.stash[IN_BODY] = False
            if PLANNED in item.stash and item.config.getoption("capture", None) == "fd":
                with contextlib.suppress(OSError):
                    _shorten_captured_output()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if PLANNED not in item.stash:
            return report
        _redact(report, item.stash.get(_REDACTOR, self._engine.redactor))
        if item.stash.get(IN_BODY, False):
            report.kbench = json.dumps({"subtest": True})  # type: ignore[attr-defined]
        elif report.when == "teardown":
            if report.passed and not item.config.pluginmanager.hasplugin("rerunfailures"):
                with contextlib.suppress(KeyError):  # items live as long as the session
                    del item.stash[_REDACTOR], item.stash[_RESULT]
        elif _NOT_STARTED in item.stash:
            report.kbench = json.dumps({"stop": item.stash[_NOT_STARTED]})  # type: ignore[attr-defined]
        elif (call.when == "call" or not report.passed) and (result := item.stash.get(_RESULT, None)):
            is_error = result.status in ERRORS and report.failed
            payload = {
                "result": result.to_json(),
                "error_in_body": is_error and call.when == "call",
                "model_s": item.stash[_MODEL_S],
            }
            # One ASCII string: anything richer can kill an xdist worker.
            report.kbench = json.dumps(payload, default=str)  # type: ignore[attr-defined]
            if is_error:
                report.when = "setup"  # what makes JUnit call it an error
        return report
