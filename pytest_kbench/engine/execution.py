"""Running an item's trial, and putting its result on the pytest report."""

import contextlib
import dataclasses
import json
import os
import stat
from collections.abc import Callable, Generator
from typing import Any

import pytest

from pytest_kbench.engine.agent import Agent
from pytest_kbench.engine.interrupts import INTERRUPTS
from pytest_kbench.engine.plan import PYTHON
from pytest_kbench.engine.resume import after_errors
from pytest_kbench.engine.state import SLOT, Engine
from pytest_kbench.engine.trial import RunningTrial, conclude
from pytest_kbench.harnesses.stored import Stored
from pytest_kbench.plugin import ENGINE
from pytest_kbench.records.benchmark import Instance
from pytest_kbench.records.errors import NotStarted, TrialError
from pytest_kbench.records.harness import Harness
from pytest_kbench.records.result import Result, Verdict
from pytest_kbench.records.sandbox import SandboxProvider
from pytest_kbench.records.status import ERRORS
from pytest_kbench.system.secrets import Redactor
from pytest_kbench.system.text import printable

LONGEST_CAPTURE = 2**20
"""Bytes of each stream. The controller keeps them until the session ends."""


def shorten_captured_output() -> None:
    """Keep the start and the end of pytest's two capture files, which it is about to read whole."""
    half = LONGEST_CAPTURE // 2
    for descriptor in (1, 2):
        status = os.fstat(descriptor)
        if status.st_size > LONGEST_CAPTURE and stat.S_ISREG(status.st_mode) and not status.st_nlink:
            end = os.pread(descriptor, half, status.st_size - half)
            os.ftruncate(descriptor, half)
            os.lseek(descriptor, half, os.SEEK_SET)
            os.write(descriptor, b"\n[%d bytes left out]\n%b" % (status.st_size - LONGEST_CAPTURE, end))


RESULT: pytest.StashKey[Result] = pytest.StashKey()
NOT_STARTED: pytest.StashKey[str] = pytest.StashKey()
REDACTOR: pytest.StashKey[Redactor] = pytest.StashKey()
"""The trial's own, which also knows the keys that it was given."""


def run_item(
    item: pytest.Item, instance: Instance, harness: Harness, model: str | None, sandbox: str | SandboxProvider
) -> None:
    engine = item.config.stash[ENGINE]
    slot = dataclasses.replace(engine.slot(item), instance=instance)
    benchmark = engine.catalog.benchmark(slot.run.key.benchmark)
    # A rerun plugin gets the first verdict again: only an error earns another try.
    earlier = item.stash.get(RESULT, None)
    if earlier is None or (earlier.status in ERRORS and benchmark.repeatable):
        trial = RunningTrial(engine, slot, harness, model, sandbox, benchmark.mode_for(harness.info))
        item.stash[REDACTOR] = trial.files.redactor
        ending: Verdict | Exception
        try:
            trial.open()
            ending = harness.grade(benchmark, trial) if isinstance(harness, Stored) else benchmark.run(trial)
        except Exception as error:
            ending = error
        except BaseException:
            with contextlib.suppress(Exception):
                trial.close()
            raise
        ending = close_trial(item, trial.close) or ending
        if isinstance(ending, NotStarted):
            item.stash[NOT_STARTED] = str(ending)
            pytest.skip(f"not started: {ending}")
        result = conclude(trial, ending, graded=benchmark.graded)
        keep_result(item, harness.restated(result) if isinstance(harness, Stored) else result)
    end_as(item, item.stash[RESULT])


def close_trial(item: pytest.Item, close: Callable[[], None]) -> TrialError | None:
    """Returns an error that voids the verdict. Any other fault of the cleanup is an error at teardown."""
    try:
        item.config.stash[INTERRUPTS].hold_until_reported()
    except KeyboardInterrupt:
        with contextlib.suppress(Exception):
            close()
        raise
    try:
        close()
    except TrialError as error:
        return error
    except Exception as error:
        message = printable(f"the verdict stands, but closing the trial failed: {error!r}")
        item.addfinalizer(lambda: pytest.fail(message, pytrace=False))
    return None


def keep_result(item: pytest.Item, result: Result) -> None:
    if earlier := item.stash.get(RESULT, None):
        result = after_errors(result, (earlier.retries or 0) + 1, earlier.integrity)
    item.stash[RESULT] = result


def end_as(item: pytest.Item, result: Result) -> None:
    """End the test as the result says."""
    if result.status == "unsupported_capability":
        pytest.skip(
            printable(f"{result.instance_id}: {result.error.message if result.error else result.reason}")
        )
    if not result.ok:
        pytest.fail(explain(item, result), pytrace=False)


def explain(item: pytest.Item, result: Result) -> str:
    why = result.reason or (result.error and result.error.message) or "the work did not pass"
    lines = [f"{result.status}: {why}", *(f"flagged {flag.kind}: {flag.detail}" for flag in result.integrity)]
    folder = str(item.stash[SLOT].folder)
    here = f"{item.config.invocation_params.dir}{os.sep}"
    return printable("\n".join([*lines, f"artifacts: {folder.removeprefix(here)}"]))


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
        self._in_body = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if self._engine.python_trial:  # interrupted in mid-test
            self._engine.python_trial.close()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        """Whatever an override of `kbench_harness` returns, tests get an `Agent`."""
        value = yield
        if fixturedef.argname == "kbench_harness" and not isinstance(value, Agent):
            assert fixturedef.cached_result
            value = Agent(self._engine, self._engine.catalog.harness(value))
            fixturedef.cached_result = (value, fixturedef.cached_result[1], None)
        return value

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        slot = item.stash.get(SLOT, None)
        if slot and slot.run.key.benchmark == PYTHON:
            from pytest_kbench.engine.python_tests import PythonTrial

            self._engine.python_trial = PythonTrial(self._engine, item)
        yield

    @pytest.hookimpl(wrapper=True, trylast=True)  # inside pytest's capturing
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        self._in_body = True
        try:
            yield
        finally:
            self._in_body = False
            if SLOT in item.stash and item.config.getoption("capture", None) == "fd":
                with contextlib.suppress(OSError):
                    shorten_captured_output()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if SLOT not in item.stash:
            return report
        if python_trial := self._engine.python_trial:
            if self._in_body:
                python_trial.observe_subtest(call)
            else:
                python_trial.observe(call, report)
        _redact(report, item.stash.get(REDACTOR, self._engine.redactor))
        if self._in_body:
            report.kbench = json.dumps({"subtest": True})  # type: ignore[attr-defined]
        elif report.when == "teardown":
            if report.passed and not item.config.pluginmanager.hasplugin("rerunfailures"):
                with contextlib.suppress(KeyError):  # items live as long as the session
                    del item.stash[REDACTOR], item.stash[RESULT]
        elif NOT_STARTED in item.stash:
            report.kbench = json.dumps({"stop": item.stash[NOT_STARTED]})  # type: ignore[attr-defined]
        elif (call.when == "call" or not report.passed) and (result := item.stash.get(RESULT, None)):
            # One ASCII string: anything richer can kill an xdist worker.
            report.kbench = json.dumps({"result": result.to_json()}, default=str)  # type: ignore[attr-defined]
            if result.status in ERRORS and report.failed:
                report.when = "setup"  # what makes the terminal and JUnit call it an error
        return report
