"""From what an agent did to a scenario's verdict: the checks, then the judge."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_kbench.benchmarks.scenarios.scenario import Check, Scenario, is_kensas
from pytest_kbench.benchmarks.scenarios.suite import Case, short_digest
from pytest_kbench.chats import ChatTurn, transcript, whole
from pytest_kbench.checks.judge import Evidence, UnreadableVerdict, judge, rate
from pytest_kbench.checks.registry import BUILT_IN, CheckFunction, run_check
from pytest_kbench.checks.tools import TRAJECTORY_SCORES
from pytest_kbench.checks.work import Work
from pytest_kbench.gateway.otlp.spans import interval_of
from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.harness import ModelAccess, TrialFiles
from pytest_kbench.records.outcome import Outcome, TraceEvent, Usage
from pytest_kbench.records.result import CheckResult, Result, Verdict
from pytest_kbench.records.settings import Settings
from pytest_kbench.runs.store import RunDirectory

CHECKS_VERSION = "1"
"""Part of a run's identity: raise it when a built-in check changes its verdicts."""

REPLY = "artifacts/judge-reply.txt"
EVIDENCE = "artifacts/checks.json"
"""The checks of a trial whose judge failed, so that it can be graded again without the agent."""
CHAT = "artifacts/chat.json"
"""A chat's turns, so that each can be checked again."""
JUDGE_FACTS = ("expectedOutcome", "criterion", "judge", "context", "judgedOutput")
"""The keys of `benchmarkResult` that say how a trial was judged."""


def output_of(case: Case, outcome: Outcome) -> str:
    """`outcome.final_text` is what the agent printed."""
    reply = _last_reply(outcome.trace) if case.scenario.output == "reply" else None
    return (outcome.final_text or "") if reply is None else reply


def work_of(case: Case, turns: Sequence[ChatTurn], turn: int | None = None) -> Work:
    """What the checks see: of one turn, from 1, or of all."""
    turns = turns[turn - 1 : turn] if turn else turns
    outcome, agent_s = whole(turns), sum(one.duration_s for one in turns)
    traced_s = _traced_seconds(outcome.trace) if is_kensas(case.scenario.document.path) else None
    return Work(
        output="\n".join(output_of(case, one.outcome) for one in turns),
        input=turns[0].said if turn else case.input,
        row=case.row,
        trace=outcome.trace,
        usage=outcome.usage,
        duration_s=agent_s if traced_s is None else traced_s,
    )


def keep_chat(turns: Sequence[ChatTurn], files: TrialFiles) -> None:
    stored = [
        {
            "said": turn.said,
            "reply": turn.outcome.final_text,
            "durationS": turn.duration_s,
            "usage": turn.outcome.usage and turn.outcome.usage.to_json(),
            "trace": [event.to_json() for event in turn.outcome.trace],
        }
        for turn in turns
    ]
    files.write(CHAT, json.dumps(stored, indent=1, default=str), id="chat")


def stored_chat(source: RunDirectory, result: Result) -> list[ChatTurn]:
    file = stored_file(source, result, CHAT)
    try:
        return [
            ChatTurn(
                turn["said"],
                Outcome(
                    final_text=turn["reply"],
                    usage=turn["usage"] and Usage.model_validate(turn["usage"]),
                    trace=tuple(map(TraceEvent.model_validate, turn["trace"])),
                ),
                turn["durationS"],
            )
            for turn in json.loads(file.read_bytes() if file else b"")
        ]
    except (ValueError, TypeError, KeyError) as error:
        raise UsageError(
            f"{CHAT} of {result.instance_id} is lost or damaged. Run the scenarios again."
        ) from error


def facts_of(case: Case) -> dict[str, Any]:
    """A result's `benchmarkResult`."""
    facts = {
        "scenario": case.scenario.id,
        "input": case.input,
        "expected": case.expected,
        "question": case.question_digest(),
        "expectedOutcome": case.scenario.expected_outcome or None,
        "criterion": case.rubric and case.rubric.criterion,
        "judge": case.scenario.judge,
        "context": case.filled(case.scenario.context) or None,
    }
    return {key: fact for key, fact in facts.items() if fact is not None}


def run_checks(
    case: Case,
    types: Mapping[str, CheckFunction],
    work: Work,
    turn: int | None = None,
    earlier: Sequence[CheckResult] = (),
) -> tuple[CheckResult, ...]:
    """Every check of one turn, or of all the work, whatever the others found.

    One that needs the workspace is marked with a hash of its params. When a stored run is graded again,
    the result in `earlier` with the same mark stands.
    """
    kept = {result.diagnostics.get("workspaceCheck"): result for result in earlier}
    results = []
    for check in (check for check in case.scenario.checks if check.turn == turn):
        params, watched = case.params(check, types[check.type]), dataclasses.replace(work)
        result = run_check(check.type, types[check.type], watched, params)
        if turn:
            result = result.model_copy(update={"diagnostics": result.diagnostics | {"turn": turn}})
        if watched.used_workspace:
            mark = short_digest([check.type, params, *filter(None, [turn])])
            marks = {"workspaceCheck": mark} if work.sandbox else {"workspaceGone": True}
            result = kept.get(mark) or result.model_copy(update={"diagnostics": result.diagnostics | marks})
        results.append(result.model_copy(update={"description": check.description or None}))
    return tuple(results)


def verdict_of(
    case: Case,
    turns: Sequence[ChatTurn],
    checks: tuple[CheckResult, ...],
    *,
    judge_access: Callable[[], ModelAccess],
    settings: Settings,
    files: TrialFiles,
) -> Verdict:
    """The judge gives a verdict only if every check has passed. If it fails, that is a `TrialError`.

    It rates failed work too, or a metric's mean would be that of the passes alone.
    """
    reasons = [
        ": ".join(
            filter(
                None,
                (
                    f"turn {check.turn}" if check.turn else "",
                    check.type,
                    check.description,
                    result.detail or "failed",
                ),
            )
        )
        for check, result in zip(case.scenario.checks, checks, strict=True)
        if not result.passed
    ]
    verdict = Verdict(
        passed=not reasons,
        reason="\n".join(reasons),
        failure_kind="check_failed" if reasons else None,
        details=facts_of(case),
        checks=checks,
        metrics={
            _metric_name(check, name): score
            for check, result in zip(case.scenario.checks, checks, strict=True)
            for name, score in result.scores.items()
        },
    )
    scenario = case.scenario
    task = {
        "name": scenario.name,
        "description": scenario.description,
        "input": case.input,
        "expected_outcome": scenario.expected_outcome,
        "expected": case.expected,
    }
    context = case.filled(scenario.context) or None
    if scenario.is_chat:
        shown = Evidence(None, task, transcript(scenario.history, turns), context)
    else:
        work = Outcome(final_text=output_of(case, turns[0].outcome), trace=turns[0].outcome.trace)
        shown = Evidence(work, task, (), context)
        if case.rubric and work.final_text != (turns[0].outcome.final_text or ""):
            verdict = dataclasses.replace(
                verdict, details={**verdict.details, "judgedOutput": work.final_text}
            )
    try:
        judgement = (
            judge(judge_access(), case.rubric, shown, settings) if case.rubric and not reasons else None
        )
        ratings = [
            rate(judge_access(), rubric, shown, settings, name=name) for name, rubric in scenario.rate.items()
        ]
    except Exception as error:
        _keep_evidence(case, checks, files)
        if isinstance(error, UnreadableVerdict):
            files.write(REPLY, error.reply, id="judge-reply")
        raise
    metrics = {**verdict.metrics, **{rating.name: rating.score for rating in ratings}}
    verdict = dataclasses.replace(verdict, ratings=tuple(ratings), metrics=metrics)
    if judgement is None or judgement.verdict == "pass":
        return dataclasses.replace(verdict, judge=judgement)
    reason = f"the judge said {judgement.verdict}: {judgement.reasoning}"
    kind = f"judge_{judgement.verdict}"
    return dataclasses.replace(verdict, passed=False, judge=judgement, reason=reason, failure_kind=kind)


def _keep_evidence(case: Case, checks: Sequence[CheckResult], files: TrialFiles) -> None:
    evidence = {"benchmarkResult": facts_of(case), "checks": [result.to_json() for result in checks]}
    files.write(EVIDENCE, json.dumps(evidence), id="checks")


def stored_file(source: RunDirectory, result: Result, name: str) -> Path | None:
    return next(
        (source.locate(file) for file in result.artifacts or () if file.path.endswith(f"/{name}")), None
    )


def stored_findings(source: RunDirectory, result: Result) -> tuple[dict[str, Any], Sequence[CheckResult]]:
    """A stored trial's facts and checks, which are in a file if its grading ended in an error."""
    found = result
    if file := stored_file(source, result, EVIDENCE):
        try:
            found = Result.model_validate(result.to_json() | json.loads(file.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UsageError(f"{file} is damaged. Run the scenarios again.") from error
    return {**(result.benchmark_result or {}), **(found.benchmark_result or {})}, found.checks or ()


def refuse_unknowable(case: Case, checks: Sequence[CheckResult], files: TrialFiles) -> None:
    """A new check of the workspace cannot be run on stored work, which is no fault of the agent's."""
    failed = [check for check in checks if not check.passed]
    if failed and all(check.diagnostics.get("workspaceGone") for check in failed):
        _keep_evidence(case, checks, files)
        message = f"{failed[0].check} is {failed[0].detail}."
        raise TrialError(message, status="benchmark_error", kind="workspace_gone")


def _last_reply(trace: Sequence[TraceEvent]) -> str | None:
    """The text of the model call that ended last. If it has none, the tool calls that it asked for."""
    calls = [(interval_of(event)[1], at) for at, event in enumerate(trace) if event.type == "model_call"]
    if not calls:
        return None
    _, last = max(calls)
    if text := trace[last].message:
        return text
    asked = [
        {"name": c.name, "arguments": c.arguments} for c in Outcome(trace=tuple(trace[last:])).tool_calls
    ]
    return json.dumps(asked, ensure_ascii=False) if asked else None  # spans often leave the text out


def _traced_seconds(trace: Sequence[TraceEvent]) -> float | None:
    """From the first traced call's start to the last one's end, which is kensa's duration."""
    spans = [
        interval_of(event)
        for event in trace
        if event.type in ("model_call", "tool_call", "tool_result", "span")
    ]
    return max(end for _, end in spans) - min(start for start, _ in spans) if spans else None


def _metric_name(check: Check, score: str) -> str:
    return f"turn{check.turn}_{score}" if check.turn else score


def metric_names(scenarios: Iterable[Scenario], types: Mapping[str, CheckFunction]) -> tuple[str, ...] | None:
    """None if a check of the project's own could give any."""
    names: set[str] = set()
    for scenario in scenarios:
        names.update(scenario.rate)
        for check in scenario.checks:
            if types[check.type] is not BUILT_IN.get(check.type):
                return None
            if check.type == "trajectory":
                names.update(_metric_name(check, score) for score in TRAJECTORY_SCORES)
    return tuple(sorted(names))
