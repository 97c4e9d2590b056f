"""Ordinary tests that take `kbench_harness`: each is a trial, and its assertions are the grader."""

import abc
import contextlib
import dataclasses
import functools
import itertools
import json
import math
import os
import re
import reprlib
import subprocess
import tempfile
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn, SupportsFloat, TypeVar, final

import pytest

from pytest_kbench import chats
from pytest_kbench.checks import judge
from pytest_kbench.checks.rubric import READY_RUBRICS
from pytest_kbench.checks.work import Unknown, Work
from pytest_kbench.engine import private
from pytest_kbench.engine.execution import IN_BODY, ItemTrial
from pytest_kbench.engine.state import PLANNED, PYTHON, Engine
from pytest_kbench.engine.trial import RunningTrial
from pytest_kbench.harnesses.function import AwaitingTest, as_json
from pytest_kbench.records.errors import KbenchError, NotStarted, TrialError, UsageError
from pytest_kbench.records.harness import Harness, ModelAccess
from pytest_kbench.records.outcome import Outcome, ToolCall, TraceEvent, Usage
from pytest_kbench.records.result import LARGEST_METRIC, Judgement, Rating, Verdict, metric_name_problem
from pytest_kbench.records.sandbox import Command, Sandbox, SandboxSpec
from pytest_kbench.records.settings import Settings
from pytest_kbench.records.status import Status
from pytest_kbench.system.text import printable

T = TypeVar("T")
StartingFiles = Mapping[str, str | bytes | Path]


class PythonTrial(ItemTrial):
    """The trial of the test that is running now. It opens when the test first uses its agent."""

    def __init__(self, engine: Engine, item: pytest.Item) -> None:
        super().__init__(engine, item)
        self._sandbox: Sandbox | None = None
        self._error: Exception | None = None
        self._failed_subtest: pytest.CallInfo[None] | None = None
        self._first_verdict = self.result if self.result and self.result.scored else None
        """A rerun plugin gets it again."""
        self._one_turn_at_a_time = threading.Lock()
        """A trial's model calls are told apart by when they are made."""
        self.chats: list[chats.Conversation] = []
        self.judgements: list[Judgement] = []
        self.ratings: list[Rating] = []
        self.metrics: dict[str, float] = {}

    def trial(self, harness: Harness | None = None) -> RunningTrial:
        if self._first_verdict:
            self.end_test(self._first_verdict)
        harness = harness or private.fixture_value(self.item, "kbench_harness").harness
        return self.running or self.open(harness, harness.info.own_mode)

    def sandbox(self, *, fresh_folder: bool) -> Sandbox:
        """One workspace for the whole test. A function gets the user's own folder unless `fresh_folder`."""
        if self._sandbox is None:
            trial = self.trial()
            here = self.engine.config.invocation_params.dir
            spec = SandboxSpec(in_place=here if trial.harness.on_host and not fresh_folder else None)
            self._sandbox = self.resources.enter_context(trial.agent_sandbox(spec))
        return self._sandbox

    def furnish(self, harness: Harness, files: StartingFiles | None) -> RunningTrial:
        """Open the trial and its workspace, and put `files` there."""
        trial = self.trial(harness)
        _check_files(files or {})
        sandbox = self.sandbox(fresh_folder=files is not None)
        for name, content in (files or {}).items():
            if trial.in_place:
                raise _misuse("files= would go into your own folder. Pass files={} to the first run too.")
            sandbox.put(
                content.encode() if isinstance(content, str) else content, f"{sandbox.workdir}/{name}"
            )
        return trial

    async def awaited(self, work: Callable[[], T]) -> T:
        def alone() -> T:
            with self._one_turn_at_a_time:
                return work()

        return await AwaitingTest().result_of(alone)

    def checked(self, outcome: Outcome, check: bool) -> None:
        """With `check`, fail the test if the agent timed out or crashed."""
        __tracebackhide__ = True
        if check and outcome.status != "ok":
            why = outcome.error.message if outcome.error else "the agent did not finish"
            pytest.fail(
                printable(self.trial().files.redactor.text(f"{outcome.status}: {why}")), pytrace=False
            )

    def helper_model(self, choose: Callable[[Settings], str]) -> str:
        try:
            return choose(self.engine.settings)
        except UsageError as error:  # every later test would pay for its agent and then end here too
            raise NotStarted(str(error)) from error

    def check_new_metric(self, name: str) -> None:
        if problem := metric_name_problem(name):
            raise _misuse(problem)
        if name in self.metrics:
            raise _misuse(f"this test has a metric {name!r} already. Give each value its own name.")

    @contextlib.contextmanager
    def errors_abort(self) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            yield
        except Exception as error:
            self.abort(error)

    def abort(self, error: Exception) -> NoReturn:
        """End the test for a cause that is not the agent's."""
        if isinstance(error, NotStarted):
            self.stop_the_run(error)
        if isinstance(error, TrialError) and error.kind == "missing_key":  # a helper's, as in `helper_model`
            self.stop_the_run(NotStarted(str(error)))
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
        if self.running:
            self.running.findings = self._findings()
        result = self.end(self._error or self._verdict(call))
        if report.passed and not result.scored:
            report.outcome, report.longrepr = "failed", self.explain(result)
        elif report.failed:
            report.sections.append(("kbench", self.where))

    def _findings(self) -> Verdict:
        return Verdict(
            passed=False,
            details={"chats": [chat.facts() for chat in self.chats]} if self.chats else {},
            judge=self.judgements[-1] if self.judgements else None,
            judgements=tuple(self.judgements),
            ratings=tuple(self.ratings),
        )

    def _verdict(self, call: pytest.CallInfo[None]) -> Verdict:
        found = dataclasses.replace(self._findings(), metrics=self.metrics)
        if call.excinfo is None:
            return dataclasses.replace(found, passed=True)
        reason = re.sub(r"^(Failed|AssertionError): ", "", call.excinfo.exconly(tryshort=True))
        return dataclasses.replace(
            found,
            reason="\n".join(printable(reason).splitlines()[:8])[:2000],
            failure_kind="judge" if found.judge and found.judge.verdict != "pass" else "assertion",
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
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        with contextlib.nullcontext() if PLANNED in item.stash else self._engine.models.outside_trials():
            return (yield)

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


class _AgentWork(abc.ABC):
    """What an outcome and a chat both tell."""

    def __init__(self, trial: RunningTrial) -> None:
        self.files = Workspace(trial)
        self._sandbox = trial.sandbox

    @property
    @abc.abstractmethod
    def _outcome(self) -> Outcome: ...

    @abc.abstractmethod
    def _evidence(self) -> judge.Evidence: ...

    @property
    def trace(self) -> tuple[TraceEvent, ...]:
        return self._outcome.trace

    @property
    def usage(self) -> Usage:
        return self._outcome.usage or Usage()

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Fails the test if nothing was traced: a forbidden tool must not look unused for lack of data."""
        __tracebackhide__ = True
        try:
            return Work(output="", trace=self.trace).tool_calls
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


@final
class AgentOutcome(_AgentWork):
    """What the agent did with one instruction, or in one turn of a chat."""

    def __init__(
        self, turn: chats.ChatTurn, trial: RunningTrial, earlier: Sequence[chats.ChatMessage | Outcome] = ()
    ) -> None:
        super().__init__(trial)
        self.instruction = turn.said
        self.status: Status = turn.outcome.status
        self.text: str = trial.files.redact(turn.outcome.final_text or "")
        self.value: Any = turn.outcome.value
        """The object that a function returned. None for any other harness."""
        self.duration_s = turn.duration_s
        self._turn, self._earlier = turn, earlier

    @property
    def _outcome(self) -> Outcome:
        return dataclasses.replace(self._turn.outcome, final_text=self.text)

    def _evidence(self) -> judge.Evidence:
        return judge.Evidence(self._outcome, {"input": self.instruction}, self._earlier)

    def __repr__(self) -> str:
        names = [call.name for call in self._outcome.tool_calls[:20]]
        return f"AgentOutcome(text={self.text[:200]!r}{f', tool_names={names}' if names else ''})"


@final
class Chat(_AgentWork):
    """A conversation with the agent. Its tool calls, cost and trace are those of all its turns."""

    def __init__(self, test: PythonTrial, conversation: chats.Conversation) -> None:
        super().__init__(test.trial())
        self._test, self._trial, self._conversation = test, test.trial(), conversation

    @property
    def messages(self) -> list[dict[str, str]]:
        """The history and all that was said since, each with `role` and `content`."""
        return self._conversation.messages

    @property
    def turns(self) -> list[AgentOutcome]:
        return [self._reply(turn) for turn in self._conversation.turns]

    @property
    def ended_by(self) -> chats.ChatEnding:
        """`script`; the simulated `user` or its `max_turns`; or the `agent`, by a crash or a timeout; or an `error`."""
        return self._conversation.ended_by

    def say(self, message: str, *, timeout_s: float | None = None, check: bool = True) -> AgentOutcome:
        """Send the user's next message. With `check`, an agent that timed out or crashed fails the test."""
        __tracebackhide__ = True
        with self._test.errors_abort():
            turn = self._saying(message, timeout_s)()
        self._test.checked(turn.outcome, check)
        return self._reply(turn)

    async def asay(self, message: str, *, timeout_s: float | None = None, check: bool = True) -> AgentOutcome:
        """`say`, with the test's event loop running. A function agent runs on that loop."""
        __tracebackhide__ = True
        with self._test.errors_abort():
            turn = await self._test.awaited(self._saying(message, timeout_s))
        self._test.checked(turn.outcome, check)
        return self._reply(turn)

    def simulate(
        self,
        user: str,
        *,
        max_turns: int = chats.MAX_TURNS,
        timeout_s: float | None = None,
        check: bool = True,
    ) -> None:
        """Let a model play the person that `user` describes, until it leaves or has had `max_turns` turns."""
        __tracebackhide__ = True
        with self._test.errors_abort():
            self._simulating(user, max_turns, timeout_s)()
        self._test.checked(self._outcome, check)

    async def asimulate(
        self,
        user: str,
        *,
        max_turns: int = chats.MAX_TURNS,
        timeout_s: float | None = None,
        check: bool = True,
    ) -> None:
        """`simulate`, with the test's event loop running."""
        __tracebackhide__ = True
        with self._test.errors_abort():
            await self._test.awaited(self._simulating(user, max_turns, timeout_s))
        self._test.checked(self._outcome, check)

    def _saying(self, message: str, timeout_s: float | None) -> Callable[[], chats.ChatTurn]:
        _check_task("the message", message, timeout_s)
        return functools.partial(self._open().say, message, timeout_s)

    def _simulating(self, user: str, max_turns: int, timeout_s: float | None) -> Callable[[], None]:
        _check_task("the simulated user", user, timeout_s)
        if not user.strip():
            raise _misuse("the simulated user is blank. Say who they are and what they want.")
        if type(max_turns) is not int or max_turns < 1:
            raise _misuse(f"max_turns must be a whole number from 1, not {max_turns!r}.")
        model = self._test.helper_model(chats.simulator_model)
        return functools.partial(self._open().simulate, user, model, max_turns, timeout_s)

    def _open(self) -> chats.Conversation:
        if _running_test(self._test.engine) is not self._test:
            pytest.fail("this chat ended with its test. Start one in each test.", pytrace=False)
        return self._conversation

    def _reply(self, turn: chats.ChatTurn) -> AgentOutcome:
        before = itertools.takewhile(lambda other: other is not turn, self._conversation.turns)
        return AgentOutcome(turn, self._trial, chats.transcript(self._conversation.history, list(before)))

    @property
    def _outcome(self) -> Outcome:
        return chats.whole(self._conversation.turns)

    def _evidence(self) -> judge.Evidence:
        if not self._conversation.turns:
            raise _misuse("the chat has no turn to judge. Call say or simulate first.")
        return judge.Evidence(chat=chats.transcript(self._conversation.history, self._conversation.turns))

    def __repr__(self) -> str:
        said = [f"{message['role']}: {message['content'][:80]}" for message in self.messages[-6:]]
        return f"Chat(turns={len(self._conversation.turns)}, ending={said})"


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
        with test.errors_abort():
            turn = self._running(test, instruction, files, timeout_s)()
        test.checked(turn.outcome, check)
        return AgentOutcome(turn, test.trial())

    async def arun(
        self,
        instruction: str,
        *,
        files: StartingFiles | None = None,
        timeout_s: float | None = None,
        check: bool = True,
    ) -> AgentOutcome:
        """`run`, with the test's event loop running. A function agent runs on that loop."""
        __tracebackhide__ = True
        test = _running_test(self._engine)
        with test.errors_abort():
            turn = await test.awaited(self._running(test, instruction, files, timeout_s))
        test.checked(turn.outcome, check)
        return AgentOutcome(turn, test.trial())

    def chat(self, *, history: Sequence[chats.ChatMessage] = (), files: StartingFiles | None = None) -> Chat:
        """Start a conversation. `history` is what counts as said already: messages with `role` and `content`."""
        __tracebackhide__ = True
        test = _running_test(self._engine)
        with test.errors_abort():
            test.chats.append(chats.Conversation(test.trial(self.harness), history))
            test.furnish(self.harness, files)
            return Chat(test, test.chats[-1])

    def _running(
        self, test: PythonTrial, instruction: str, files: StartingFiles | None, timeout_s: float | None
    ) -> Callable[[], chats.ChatTurn]:
        test.trial(self.harness)
        _check_task("the instruction", instruction, timeout_s)
        return functools.partial(chats.single_turn, test.furnish(self.harness, files), instruction, timeout_s)

    def __repr__(self) -> str:
        return f"Agent({self.harness.info.name})"


@final
class Judge:
    """`context` is material to judge by, such as a policy or sources. `expected` is the right answer."""

    FAITHFUL = READY_RUBRICS["faithful"]
    ANSWERS = READY_RUBRICS["answers"]
    MATCHES_EXPECTED = READY_RUBRICS["matches_expected"]

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def __call__(
        self,
        outcome: AgentOutcome | Chat | str,
        criteria: str,
        *,
        context: object = None,
        expected: object = None,
    ) -> Judgement:
        """Fail the test unless the judge's model finds that `outcome` meets `criteria`."""
        __tracebackhide__ = True
        test = _running_test(self._engine)
        with test.errors_abort():
            evidence = self._evidence(outcome, criteria, context, expected)
            judgement = judge.judge(self._access(test), criteria, evidence, self._engine.settings)
        test.judgements.append(judgement)
        if judgement.verdict != "pass":
            pytest.fail(printable(f"the judge says {judgement.verdict}: {judgement.reasoning}"))
        return judgement

    def rate(
        self,
        outcome: AgentOutcome | Chat | str,
        criteria: str,
        *,
        name: str,
        context: object = None,
        expected: object = None,
    ) -> float:
        """How well `outcome` meets `criteria`, from 0 to 1. It is kept as the metric `name`, and fails nothing."""
        __tracebackhide__ = True
        test = _running_test(self._engine)
        with test.errors_abort():
            test.check_new_metric(name)
            evidence = self._evidence(outcome, criteria, context, expected)
            rating = judge.rate(self._access(test), criteria, evidence, self._engine.settings, name=name)
        test.ratings.append(rating)
        test.metrics[name] = rating.score
        return rating.score

    def _access(self, test: PythonTrial) -> ModelAccess:
        return test.trial().helper_model("judge", test.helper_model(judge.judge_model))

    def _evidence(
        self, outcome: object, criteria: object, context: object, expected: object
    ) -> judge.Evidence:
        if not (isinstance(outcome, _AgentWork | str) and isinstance(criteria, str) and criteria.strip()):
            raise _misuse("kbench_judge takes an outcome, a chat or a text, and then the criteria as text.")
        if criteria == self.MATCHES_EXPECTED and expected in (None, ""):
            raise _misuse("MATCHES_EXPECTED needs the right answer. Pass it as expected=.")
        shown = (
            judge.Evidence(Outcome(final_text=outcome)) if isinstance(outcome, str) else outcome._evidence()
        )
        task = {**shown.task, "expected": _as_data("expected", expected)}
        return dataclasses.replace(shown, task=task, context=_as_data("context", context))


def keep_metric(engine: Engine, name: str, value: SupportsFloat) -> None:
    __tracebackhide__ = True
    test = _running_test(engine)
    with test.errors_abort():
        test.check_new_metric(name)
        try:
            is_finite = math.isfinite(value)
        except (TypeError, ValueError, OverflowError):
            is_finite = False
        if not is_finite:
            raise _misuse(f"the metric {name!r} must be a finite number, not {reprlib.repr(value)}.")
        if abs(float(value)) > LARGEST_METRIC:
            raise _misuse(f"the metric {name!r} is {float(value):g}, and the limit is {LARGEST_METRIC:g}.")
        test.metrics[name] = float(value)


def chosen_agent(engine: Engine, choice: object) -> Agent:
    if choice is None:
        pytest.fail(
            "no harness is set. Pass --kbench-harness=NAME (builtin, codex, ./my-agent, module:function), "
            "set kbench_harness in the ini file, or return your agent from a kbench_harness fixture in "
            "conftest.py.",
            pytrace=False,
        )
    return Agent(engine, engine.catalog.harness(choice))


def _as_data(argument: str, value: object) -> object:
    """An object's `repr` would tell the judge nothing, and could hold an address that no replay has again."""

    def plain(part: object) -> object:
        return part.read_text(encoding="utf-8-sig") if isinstance(part, Path) else as_json(part)

    try:
        return json.loads(json.dumps(value, default=plain))
    except (TypeError, ValueError, OSError) as error:
        raise _misuse(
            f"{argument}= must be text, JSON values or the Path of a text file: {error}."
        ) from error


def _check_task(what: str, text: object, timeout_s: float | None) -> None:
    if not isinstance(text, str):
        raise _misuse(f"{what} must be text, not {type(text).__name__}.")
    if timeout_s is not None and not timeout_s > 0:
        raise _misuse(f"timeout_s must be more than 0, not {timeout_s}.")


def _check_files(files: Mapping[str, object]) -> None:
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
