"""Ordinary tests that take `kbench_harness`: each is a trial, and its assertions are the grader."""

import contextlib
import re
from typing import NoReturn

import pytest

from pytest_kbench.engine.execution import (
    NOT_STARTED,
    REDACTOR,
    RESULT,
    close_trial,
    end_as,
    explain,
    keep_result,
)
from pytest_kbench.engine.plan import PlannedRun
from pytest_kbench.engine.state import Engine
from pytest_kbench.engine.trial import RunningTrial, conclude
from pytest_kbench.records.benchmark import Instance
from pytest_kbench.records.errors import KbenchError, NotStarted, TrialError
from pytest_kbench.records.harness import Harness
from pytest_kbench.records.result import Judgement, Verdict
from pytest_kbench.records.sandbox import Sandbox, SandboxSpec
from pytest_kbench.system.text import printable

_NOT_TAGS = frozenset(
    {"parametrize", "usefixtures", "filterwarnings", "skipif", "timeout", "flaky", "kbench"}
)


def instance_of(item: pytest.Item, run: PlannedRun) -> Instance:
    """The test's node id without harness, model and attempt, so that it is the same in every run."""
    tags = tuple(sorted({mark.name for mark in item.iter_markers()} - _NOT_TAGS))
    callspec = getattr(item, "callspec", None)
    if callspec is None:
        return Instance(id=item.nodeid, tags=tags)
    harness, attempt = callspec.params.get("kbench_harness"), callspec.params.get("kbench_attempt")
    spellings = (
        [f"attempt{attempt}", str(attempt)] if attempt else [],
        [run.key.model] if run.key.model else [],
        [str(harness), run.key.harness, f"kbench_harness{callspec.indices.get('kbench_harness')}"]
        if harness
        else [],
    )
    rest = f"-{callspec.id}-"
    for candidates in spellings:
        for candidate in candidates:
            before, found, after = rest.rpartition(f"-{candidate.encode('unicode_escape').decode()}-")
            if found:
                rest = f"{before}-{after}"
                break
    function = item.nodeid.removesuffix(f"[{callspec.id}]")
    return Instance(id=f"{function}[{rest[1:-1]}]" if len(rest) > 1 else function, tags=tags)


class PythonTrial:
    """The trial of the test that is running now."""

    def __init__(self, engine: Engine, item: pytest.Item) -> None:
        assert isinstance(item, pytest.Function)
        self._engine = engine
        self._item = item
        self._stack = contextlib.ExitStack()
        self._trial: RunningTrial | None = None
        self._sandbox: Sandbox | None = None
        self._error: Exception | None = None
        self._failed_subtest: pytest.CallInfo[None] | None = None
        self._repeat = RESULT in item.stash and item.stash[RESULT].scored
        self.judgement: Judgement | None = None

    def trial(self, harness: Harness | None = None) -> RunningTrial:
        if self._repeat:  # a rerun plugin gets the first verdict again
            end_as(self._item, self._item.stash[RESULT])
        if self._trial is None:
            self._trial = self._new_trial(harness)
            self._item.stash[REDACTOR] = self._trial.files.redactor
            self._stack.callback(self._trial.close)
            self._trial.open()
        return self._trial

    def sandbox(self, *, fresh_folder: bool) -> Sandbox:
        """One workspace for the whole test. A function gets the user's own folder unless `fresh_folder`."""
        if self._sandbox is None:
            trial = self.trial()
            here = self._engine.config.invocation_params.dir
            spec = SandboxSpec(in_place=here if trial.harness.on_host and not fresh_folder else None)
            self._sandbox = self._stack.enter_context(trial.agent_sandbox(spec))
        return self._sandbox

    def abort(self, error: Exception) -> NoReturn:
        """End the test for a cause that is not the agent's."""
        if isinstance(error, NotStarted):
            self._item.stash[NOT_STARTED] = str(error)
            pytest.skip(f"not started: {error}")
        self._error = error
        message = printable(str(error) if isinstance(error, KbenchError) else repr(error))
        if getattr(error, "status", None) == "unsupported_capability":
            pytest.skip(message)
        raise pytest.fail.Exception(f"{getattr(error, 'status', 'infra_error')}: {message}", False) from None

    def close(self) -> None:
        self._engine.python_trial = None
        self._stack.close()

    def observe_subtest(self, call: pytest.CallInfo[None]) -> None:
        """The trial goes on, and fails at the end if any subtest did."""
        if call.excinfo and not call.excinfo.errisinstance((pytest.skip.Exception, pytest.xfail.Exception)):
            self._failed_subtest = self._failed_subtest or call

    def observe(self, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
        """Once the test's body or a fixture has decided the matter, make the result."""
        if call.when == "setup" and report.passed:
            return
        if call.excinfo is None or call.excinfo.errisinstance(pytest.skip.Exception):
            call = self._failed_subtest or call
        raised = call.excinfo.value if call.excinfo else None
        skipped = isinstance(raised, pytest.skip.Exception)
        # Such as a sandbox that was lost under `outcome.shell`.
        lost = raised if isinstance(raised, TrialError) else None
        voided = close_trial(self._item, self.close)
        self._error = self._error or lost or voided
        if self._repeat:
            report.outcome, report.longrepr = "failed", explain(self._item, self._item.stash[RESULT])
            return
        if self._error is None and (skipped or (call.when == "setup" and self._trial is None)):
            return
        trial = self._trial or self._new_trial(None)
        if isinstance(self._error, TrialError):
            trial.doubt(self._error)
        result = conclude(trial, self._error or self._verdict(call), graded=True)
        keep_result(self._item, result)
        if report.passed and not result.scored:
            report.outcome, report.longrepr = "failed", explain(self._item, result)
        elif report.failed:
            report.sections.append(("kbench", explain(self._item, result).rpartition("\n")[2]))

    def _verdict(self, call: pytest.CallInfo[None]) -> Verdict:
        if call.excinfo is None:
            return Verdict(passed=True, judge=self.judgement)
        reason = re.sub(r"^(Failed|AssertionError): ", "", call.excinfo.exconly(tryshort=True))
        judged_out = self.judgement is not None and self.judgement.verdict != "pass"
        return Verdict(
            passed=False,
            reason="\n".join(printable(reason).splitlines()[:8])[:2000],
            failure_kind="judge" if judged_out else "assertion",
            judge=self.judgement,
        )

    def _new_trial(self, harness: Harness | None) -> RunningTrial:
        # An override of kbench_harness may not have asked for the other two, so funcargs is not enough.
        fixture = self._item._request.getfixturevalue
        harness = harness or fixture("kbench_harness").harness
        slot = self._engine.slot(self._item)
        return RunningTrial(
            self._engine, slot, harness, fixture("kbench_model"), fixture("kbench_sandbox"), "task"
        )
