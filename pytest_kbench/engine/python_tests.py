"""Ordinary tests that take `kbench_harness`: each is a trial, and its assertions are the grader."""

import os
import re
import subprocess
import tempfile
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn, final

import pytest

from pytest_kbench.checks.work import Unknown, Work
from pytest_kbench.engine import private
from pytest_kbench.engine.execution import IN_BODY, ItemTrial
from pytest_kbench.engine.state import PLANNED, PYTHON, Engine
from pytest_kbench.engine.trial import RunningTrial
from pytest_kbench.records.errors import KbenchError, NotStarted, TrialError, UsageError
from pytest_kbench.records.harness import Harness, Task
from pytest_kbench.records.outcome import Outcome, ToolCall, TraceEvent, Usage
from pytest_kbench.records.result import Judgement, Verdict
from pytest_kbench.records.sandbox import Command, Sandbox, SandboxSpec
from pytest_kbench.records.status import Status
from pytest_kbench.system.text import printable


class PythonTrial(ItemTrial):
    """The trial of the test that is running now. It opens when the test first uses its agent."""

    def __init__(self, engine: Engine, item: pytest.Item) -> None:
        super().__init__(engine, item)
        self._sandbox: Sandbox | None = None
        self._error: Exception | None = None
        self._failed_subtest: pytest.CallInfo[None] | None = None
        self._first_verdict = self.result if self.result and self.result.scored else None
        """A rerun plugin gets it again."""
        self.judgement: Judgement | None = None

    def trial(self, harness: Harness | None = None) -> RunningTrial:
        if self._first_verdict:
            self.end_test(self._first_verdict)
        return self.running or self.open(harness)

    def sandbox(self, *, fresh_folder: bool) -> Sandbox:
        """One workspace for the whole test. A function gets the user's own folder unless `fresh_folder`."""
        if self._sandbox is None:
            trial = self.trial()
            here = self.engine.config.invocation_params.dir
            spec = SandboxSpec(in_place=here if trial.harness.on_host and not fresh_folder else None)
            self._sandbox = self.resources.enter_context(trial.agent_sandbox(spec))
        return self._sandbox

    def abort(self, error: Exception) -> NoReturn:
        """End the test for a cause that is not the agent's."""
        if isinstance(error, NotStarted):
            self.stop_the_run(error)
        self._error = error
        message = printable(str(error) if isinstance(error, KbenchError) else repr(error))
        if getattr(error, "status", None) == "unsupported_capability":
            pytest.skip(message)
        raise pytest.fail.Exception(f"{getattr(error, 'status', 'infra_error')}: {message}", False) from None

    def observe_subtest(self, call: pytest.CallInfo[None]) -> None:
        """The trial goes on, and fails at the end if any subtest did."""
        if call.excinfo and not call.excinfo.errisinstance((pytest.skip.Exception, pytest.xfail.Exception)):
            self._failed_subtest = self._failed_subtest or call

    def observe(self, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
        """Once the test's body or a fixture has decided the matter, make the result."""
        if call.excinfo is None or call.excinfo.errisinstance(pytest.skip.Exception):
            call = self._failed_subtest or call
        raised = call.excinfo.value if call.excinfo else None
        skipped = isinstance(raised, pytest.skip.Exception)
        # Such as a sandbox that was lost under `outcome.shell`.
        lost = raised if isinstance(raised, TrialError) else None
        voided = self.close()
        self._error = self._error or lost or voided
        if self._first_verdict:
            report.outcome, report.longrepr = "failed", self.explain(self._first_verdict)
            return
        if self._error is None and (skipped or (call.when == "setup" and self.running is None)):
            return
        if self.running and isinstance(self._error, TrialError):
            self.running.doubt(self._error)
        result = self.end(self._error or self._verdict(call))
        if report.passed and not result.scored:
            report.outcome, report.longrepr = "failed", self.explain(result)
        elif report.failed:
            report.sections.append(("kbench", self.where))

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


_RUNNING: pytest.StashKey[PythonTrial | None] = pytest.StashKey()


class PythonTests:
    """The plugin that gives each such test its trial, and ends that trial with the test's body."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stash = engine.config.stash
        self._stash[_RUNNING] = None

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        """Whatever an override of `kbench_harness` returns, tests get an `Agent`."""
        value = yield
        if fixturedef.argname == "kbench_harness" and not isinstance(value, Agent):
            value = Agent(self._engine, self._engine.catalog.harness(value))
            private.replace_fixture_value(fixturedef, value)
        return value

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        planned = item.stash.get(PLANNED, None)
        if planned and planned.run.key.benchmark == PYTHON:
            self._stash[_RUNNING] = PythonTrial(self._engine, item)
        yield

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        test = self._stash[_RUNNING]
        if test and item.stash.get(IN_BODY, False):
            test.observe_subtest(call)
        elif test and not (call.when == "setup" and report.passed):
            self._stash[_RUNNING] = None
            test.observe(call, report)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if test := self._stash[_RUNNING]:  # interrupted in mid-test
            test.abandon()


StartingFiles = Mapping[str, str | bytes | Path]


@final
class Workspace(Mapping[str, str]):
    """The text of the agent's files by relative path, as they are now."""

    def __init__(self, trial: RunningTrial) -> None:
        self._trial = trial
        self._sandbox = trial.sandbox

    def read_bytes(self, name: str) -> bytes:
        __tracebackhide__ = True
        with tempfile.TemporaryDirectory(dir=self._trial.scratch) as folder:
            copy = Path(folder, "file")
            self._sandbox.get(f"{self._sandbox.workdir}/{name}", copy)
            if not copy.is_file():
                raise KeyError(f"the workspace has no file {name!r}")
            content = copy.read_bytes()
        if (masked := self._trial.files.redactor.for_work().data(content)) != content:
            self._trial.flag("secret_masked", f"{name} holds a secret, so the test read it masked")
        return masked

    def __getitem__(self, name: str) -> str:
        __tracebackhide__ = True
        return self.read_bytes(name).decode(errors="replace")

    def __iter__(self) -> Iterator[str]:
        find = ["find", ".", "-name", ".git", "-prune", "-o", "-type", "f", "-print0"]
        listing = self._sandbox.exec(Command(find, 60)).stdout
        return iter(sorted(os.fsdecode(name[2:]) for name in listing.split(b"\0") if name))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"Workspace({list(self)[:20]})"


@final
class AgentOutcome:
    """What the agent did with one instruction."""

    def __init__(self, instruction: str, outcome: Outcome, trial: RunningTrial, seconds: float) -> None:
        self.instruction = instruction
        self.status: Status = outcome.status
        self.text: str = trial.files.redact(outcome.final_text or "")
        self.trace: tuple[TraceEvent, ...] = outcome.trace
        self.usage: Usage = outcome.usage or Usage()
        self.duration_s = seconds
        self.files = Workspace(trial)
        self._sandbox = trial.sandbox
        self._work = Work(output=self.text, trace=outcome.trace, usage=outcome.usage)

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Fails the test if nothing was traced: a forbidden tool must not look unused for lack of data."""
        __tracebackhide__ = True
        try:
            return self._work.tool_calls
        except Unknown as unknown:
            raise pytest.fail.Exception(f"the tool calls are unknown: {unknown}") from None

    @property
    def tool_names(self) -> list[str]:
        __tracebackhide__ = True
        return [call.name for call in self.tool_calls]

    @property
    def cost_usd(self) -> float:
        """Fails the test if the cost is unknown: a budget must not pass for lack of data."""
        __tracebackhide__ = True
        if self.usage.cost_usd is None:
            pytest.fail(
                "the cost is unknown: no model call was traced, or the model has no price "
                "(--kbench-option price.MODEL=… gives it one)"
            )
        return self.usage.cost_usd

    def shell(self, command: str, *, timeout_s: float = 300) -> subprocess.CompletedProcess[str]:
        """Run a bash line in the agent's workspace, inside its sandbox."""
        done = self._sandbox.exec(Command(["bash", "-c", command], timeout_s))
        stdout, stderr = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
        return subprocess.CompletedProcess(command, done.exit_code, stdout, stderr)

    def __repr__(self) -> str:
        names = [call.name for call in Outcome(trace=self.trace).tool_calls[:20]]
        return f"AgentOutcome(text={self.text[:200]!r}{f', tool_names={names}' if names else ''})"


@final
class Agent:
    def __init__(self, engine: Engine, harness: Harness) -> None:
        self._engine = engine
        self.harness = harness

    def run(
        self,
        instruction: str,
        *,
        files: StartingFiles | None = None,
        timeout_s: float | None = None,
        check: bool = True,
    ) -> AgentOutcome:
        """Give the agent one task. The calls of one test share a workspace.

        `files` are put there first: text, bytes, or a `Path` to copy. With `check`, an agent that timed out
        or crashed fails the test here.
        """
        __tracebackhide__ = True
        test = _running_test(self._engine)
        try:
            trial = test.trial(self.harness)
            _check_task(instruction, files or {}, timeout_s)
            sandbox = test.sandbox(fresh_folder=files is not None)
            for name, content in (files or {}).items():
                if trial.in_place:
                    raise _misuse("files= would go into your own folder. Pass files={} to the first run too.")
                sandbox.put(
                    content.encode() if isinstance(content, str) else content, f"{sandbox.workdir}/{name}"
                )
            before_s = trial.agent_s
            limit_s = trial.agent_timeout(timeout_s)
            outcome = trial.run_agent(Task(instruction=instruction, timeout_s=limit_s))
        except Exception as error:
            test.abort(error)
        if check and outcome.status != "ok":
            why = outcome.error.message if outcome.error else "the agent did not finish"
            pytest.fail(printable(trial.files.redactor.text(f"{outcome.status}: {why}")), pytrace=False)
        return AgentOutcome(instruction, outcome, trial, trial.agent_s - before_s)

    def __repr__(self) -> str:
        return f"Agent({self.harness.info.name})"


@final
class Judge:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def __call__(self, outcome: AgentOutcome | str, criteria: str) -> Judgement:
        """Fail the test unless the judge's model finds that `outcome` meets `criteria`."""
        __tracebackhide__ = True
        from pytest_kbench.checks.judge import judge, judge_model, judge_timeout

        test, settings = _running_test(self._engine), self._engine.settings
        if not (isinstance(outcome, AgentOutcome | str) and isinstance(criteria, str) and criteria.strip()):
            test.abort(_misuse("kbench_judge takes an outcome or a text, and then the criteria as text."))
        if isinstance(outcome, str):
            work, task = Outcome(final_text=outcome), {}
        else:
            work, task = Outcome(final_text=outcome.text, trace=outcome.trace), {"input": outcome.instruction}
        try:
            access = test.trial().helper_model("judge", judge_model(settings))
            judgement = judge(access, criteria, work, task=task, timeout_s=judge_timeout(settings))
        except UsageError as error:  # every later test would pay for its agent and then end here too
            test.abort(NotStarted(str(error)))
        except Exception as error:
            test.abort(error)
        test.judgement = judgement
        if judgement.verdict != "pass":
            pytest.fail(printable(f"the judge says {judgement.verdict}: {judgement.reasoning}"))
        return judgement


def chosen_agent(engine: Engine, choice: object) -> Agent:
    if choice is None:
        pytest.fail(
            "no harness is set. Pass --kbench-harness=NAME (builtin, codex, ./my-agent, module:function), "
            "set kbench_harness in the ini file, or return your agent from a kbench_harness fixture in "
            "conftest.py.",
            pytrace=False,
        )
    return Agent(engine, engine.catalog.harness(choice))


def _check_task(instruction: object, files: Mapping[str, object], timeout_s: float | None) -> None:
    if not isinstance(instruction, str):
        raise _misuse(f"the instruction must be text, not {type(instruction).__name__}.")
    if timeout_s is not None and not timeout_s > 0:
        raise _misuse(f"timeout_s must be more than 0, not {timeout_s}.")
    for name, content in files.items():
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise _misuse(f"files=: {name!r} must be a path inside the workspace.")
        if not isinstance(content, str | bytes | Path):
            raise _misuse(f"files=: {name!r} must be text, bytes or a Path, not {type(content).__name__}.")
        if isinstance(content, Path) and not content.exists():
            raise _misuse(f"files=: {name!r} is to be a copy of {content.absolute()}, which does not exist.")


def _misuse(problem: str) -> TrialError:
    """The test is at fault, and neither the agent nor the machine."""
    return TrialError(problem, status="benchmark_error", kind="bad_argument")


def _running_test(engine: Engine) -> PythonTrial:
    if (test := engine.config.stash[_RUNNING]) is None:
        pytest.fail("this works only while a test that takes the kbench_harness fixture runs.", pytrace=False)
    return test
