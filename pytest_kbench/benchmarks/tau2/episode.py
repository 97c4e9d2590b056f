"""One tau2 conversation: the library leads, and asks us whenever a model is to speak."""

import json
from collections.abc import Iterator, Mapping, Sequence

from pytest_kbench.benchmarks.tau.episode import (
    RESPOND,
    STEP_TIMEOUT_S,
    STOP,
    AgentFault,
    said,
    traced_ids,
    undelivered,
)
from pytest_kbench.benchmarks.tau.official import HelperModel, JsonChild, sendable
from pytest_kbench.checks.judge import shortened, unfenced
from pytest_kbench.providers.wires.shapes import MALFORMED, Json, chat_call, given
from pytest_kbench.records.benchmark import Trial
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.harness import Turn
from pytest_kbench.records.outcome import Outcome, ToolCall, TraceEvent
from pytest_kbench.records.result import CheckResult, Verdict

JUDGED = "NL_ASSERTION"
_YOUR_TURN = "Please do the next step on your side."
_ENDINGS = {
    "user_stop": ("user", ""),
    "max_steps": ("step_limit", "no end within {max_steps} steps"),
    "too_many_errors": ("error_limit", "{max_errors} tool calls failed"),
}
_FAILURE_KINDS = {
    "DB": "wrong_database",
    "ENV_ASSERTION": "wrong_state",
    "ACTION": "missing_action",
    "COMMUNICATE": "missing_output",
    JUDGED: "judge",
}


def needs_judge(task: Json) -> bool:
    criteria = task["evaluation_criteria"] or {}
    return bool(criteria.get("nl_assertions")) and JUDGED in criteria["reward_basis"]


class Episode:
    """Without `models`, by role, the user follows the reference solution and nothing is judged."""

    def __init__(self, trial: Trial, child: JsonChild, setting: Json, models: Mapping[str, str]) -> None:
        self._trial = trial
        self._child = child
        self._setting = setting
        self._models = models
        self._helpers: dict[str, HelperModel] = {}
        self._task: Json = trial.instance.data
        self._criteria: Json = self._task["evaluation_criteria"] or {}
        self._actions: list[Json] = list(self._criteria.get("actions") or ())
        self._simulators_own: dict[str, Json] = {}
        self._traced: dict[str | None, tuple[str, str | None]] = {}
        """Each call's tool, and its id in the trace."""
        self._steps = 0

    def play(self) -> Verdict:
        task, details = self._task, {"simulator": self._models.get("simulator", "none")}
        if needs_judge(task) and not self._models:
            task = {**task, "evaluation_criteria": {**self._criteria, "nl_assertions": None}}
            details["notJudged"] = JUDGED
        self._trial.keep_details(details)
        try:
            request = self._ask({"task": task, **self._setting})
            while "simulation" not in request:
                if (reply := self._answer(request)) is None:
                    return self._cut_short("agent", "")
                request = self._ask(reply, by_agent=request["role"] == "agent")
        except AgentFault as fault:
            return self._cut_short("environment_fault", str(fault))
        simulation = request["simulation"]
        self._trial.files.write(
            "artifacts/simulation.json", json.dumps(simulation, indent=2), kind="benchmark-native"
        )
        ending = simulation["termination_reason"]
        ended_by, reason = _ENDINGS.get(ending, (ending, ending))
        if reason:
            return self._cut_short(ended_by, reason.format(**self._setting))
        return self._graded(simulation["reward_info"])

    def _ask(self, message: Json, *, by_agent: bool = False) -> Json:
        try:
            request = self._child.ask(message)
        except TrialError as error:
            if by_agent and "tool_calls" in message:  # `calculate` can be made to run for ever
                raise AgentFault(f"the agent's tool call stopped the environment: {error}") from error
            raise
        if "error" in request:
            if self._steps:
                self._trial.flag("unverified_excuse", "tau2 failed after the agent had acted in it")
            raise TrialError(f"tau2: {request['error']}", status="benchmark_error", kind="environment_error")
        self._trial.add_trace(event for message in request["news"] for event in self._events(message))
        return request

    def _answer(self, request: Json) -> Json | None:
        """The next message, in OpenAI's chat format. None if the agent has crashed or timed out."""
        messages = [_standard(message) for message in request["messages"]]
        if (role := request["role"]) == "agent":
            return self._of_agent(messages, request["tools"])
        if not self._models:
            return self._of_scripted_user(messages[-1])
        if role not in self._helpers:
            self._helpers[role] = HelperModel(self._trial, role, self._models[role])
        # A provider wants its own signatures back with its tool calls.
        messages = [self._simulators_own.get(json.dumps(m.get("tool_calls")), m) for m in messages]
        try:
            reply = self._helpers[role].ask(messages, request["tools"], request["temperature"])
        except TrialError as error:
            if error.kind == "context_overflow":
                raise AgentFault(f"the conversation grew too long: {error}") from error
            raise
        if role == "judge":
            return {"content": self._readable_verdicts(unfenced(reply.text))}
        if not (reply.text.strip() or reply.tool_calls):
            message = f"the user simulator ({self._models[role]}) gave an empty reply"
            raise TrialError(message, status="provider_error", kind="empty_reply")
        if reply.tool_calls:
            self._simulators_own[json.dumps(reply.message["tool_calls"])] = reply.message
        return _message(reply.text, reply.tool_calls)

    def _of_agent(self, messages: Sequence[Json], tools: Sequence[Json]) -> Json | None:
        trial, timeout_s = self._trial, self._trial.agent_timeout(STEP_TIMEOUT_S)
        turn = Turn(messages=messages, tools=tools, timeout_s=timeout_s, index=self._steps, solve=self._solve)
        outcome = trial.step_agent(turn)
        self._steps += 1
        if outcome.status in ("timeout", "agent_error"):
            return None
        if outcome.action and outcome.action.name == RESPOND:  # as an agent that was written for tau speaks
            outcome = Outcome(
                final_text=str(outcome.action.arguments.get("content", "")), trace=outcome.trace
            )
        text = outcome.final_text or ""
        calls = [
            ToolCall(call.name, dict(call.arguments), call.id or f"call_{self._steps}_{index}")
            for index, call in enumerate((outcome.action, *outcome.further_actions))
            if call
        ]
        for call, id in zip(calls, traced_ids(outcome, calls), strict=True):
            self._traced[call.id] = call.name, id or call.id
        if (text or not calls) and not any(event.message == text for event in outcome.trace):
            trial.add_trace([said("assistant", text)])
        if not any(event.type == "tool_call" for event in outcome.trace):
            trial.add_trace(_called("tool_call", "agent", call) for call in calls)
        trial.add_trace(undelivered(outcome))
        return _message(text, calls)

    def _solve(self) -> Outcome:
        if not self._actions:
            return Outcome(final_text=" ".join(["Done.", *(self._criteria.get("communicate_info") or ())]))
        if self._actions[0]["requestor"] == "user":
            return Outcome(final_text=_YOUR_TURN)
        return Outcome(action=self._next_action())

    def _of_scripted_user(self, last: Json) -> Json:
        if last["content"] == _YOUR_TURN:
            return _message("", [self._next_action()])
        return _message("Done." if last["role"] == "tool" else STOP if self._steps else "Hello.", ())

    def _next_action(self) -> ToolCall:
        action = self._actions.pop(0)
        return ToolCall(action["name"], action["arguments"], f"solution_{len(self._actions)}")

    def _readable_verdicts(self, text: str) -> str:
        """tau2 itself passes a task whose judge gives no verdict at all."""
        try:
            results = json.loads(text)["results"]
            keys = {"expectedOutcome": str, "reasoning": str, "metExpectation": bool}
            if results and all(isinstance(one[key], kind) for one in results for key, kind in keys.items()):
                return text
        except MALFORMED:
            pass
        self._trial.flag("unverified_excuse", "the agent's words may have misled the judge")
        message = f"the judge ({self._models['judge']}) gave no readable verdict: {shortened(text, 300)}"
        raise TrialError(message, status="provider_error", kind="judge_unreadable")

    def _events(self, message: Json) -> Iterator[TraceEvent]:
        """Of all but the agent's own replies. The user's tools have their own types, so no check counts them."""
        role, text = message["role"], message["content"]
        prefix = "user_" if message.get("requestor", role) == "user" else ""
        if role == "tool":
            name, id = self._traced[message["id"]]
            yield TraceEvent(
                type=f"{prefix}tool_result",
                source="benchmark",
                tool_name=name,
                call_id=id,
                message=text,
                extra={"isError": message["error"]},
            )
        elif role == "user" or not self._steps:
            if text:
                yield TraceEvent(type="message", source="benchmark", role=role, message=text)
            for call in message["tool_calls"] or ():
                self._traced[call["id"]] = call["name"], call["id"]
                yield _called(
                    f"{prefix}tool_call", "benchmark", ToolCall(call["name"], call["arguments"], call["id"])
                )

    def _cut_short(self, ended_by: str, reason: str) -> Verdict:
        details = {"reward": 0.0, "steps": self._steps, "endedBy": ended_by, **self._expected()}
        return Verdict(passed=False, reason=reason, failure_kind=ended_by, details=details)

    def _expected(self) -> Json:
        own = (action for action in self._criteria.get("actions") or () if action["requestor"] != "user")
        return {"expectedActions": [{"name": one["name"], "kwargs": one["arguments"]} for one in own]}

    def _graded(self, info: Json) -> Verdict:
        parts = dict(info["reward_breakdown"] or {})
        if needs_judge(self._task) and not self._models:
            del parts[JUDGED]
        checks = tuple(check for check in _checks(info) if check.check in parts)
        failed = [check for check in checks if not check.passed]
        return Verdict(
            passed=abs(info["reward"] - 1) <= 1e-6,
            reason="\n".join(f"{check.check}: {check.detail}" for check in failed),
            failure_kind=_FAILURE_KINDS[failed[0].check] if failed else None,
            checks=checks,
            details={"reward": info["reward"], "rewardParts": parts, "steps": self._steps, "endedBy": "user"}
            | (self._expected() if failed else {}),
        )


def _checks(info: Json) -> Iterator[CheckResult]:
    def check(part: str, passed: bool, expected: str) -> CheckResult:
        return CheckResult(check=part, passed=passed, detail=f"expected {expected}")

    if database := info["db_check"]:
        yield check("DB", database["db_match"], "the database as the reference solution leaves it")
    for one in info["env_assertions"] or ():
        name, arguments = one["env_assertion"]["func_name"], one["env_assertion"]["arguments"]
        yield check("ENV_ASSERTION", one["met"], f"{name}({json.dumps(arguments)})")
    for one in info["action_checks"] or ():
        name, arguments = one["action"]["name"], one["action"]["arguments"]
        yield check("ACTION", one["action_match"], f"the call {name}({json.dumps(arguments)})")
    for one in info["communicate_checks"] or ():
        yield check("COMMUNICATE", one["met"], f"that the agent says {one['info']!r}")
    for one in info["nl_assertions"] or ():
        yield check(JUDGED, one["met"], f"{one['nl_assertion']!r}. The judge: {one['justification']}")


def _called(type: str, source: str, call: ToolCall) -> TraceEvent:
    extra = {"parameters": dict(call.arguments)}
    return TraceEvent(type=type, source=source, tool_name=call.name, call_id=call.id, extra=extra)


def _standard(message: Json) -> Json:
    """Without the keys that only litellm takes."""
    calls = [
        {key: call[key] for key in ("id", "type", "function")} for call in message.get("tool_calls") or ()
    ]
    return {key: value for key, value in message.items() if key != "tool_calls"} | given(tool_calls=calls)


def _message(text: str, calls: Sequence[ToolCall]) -> Json:
    """tau2 raises at a blank message or a lone surrogate, and an agent must not earn an error with one."""
    if not calls:
        return {"content": sendable(text)}
    plain = json.dumps([[call.name, call.arguments, call.id] for call in calls], ensure_ascii=False)
    tool_calls = [chat_call(ToolCall(*call)) for call in json.loads(sendable(plain))]
    return {"content": sendable(text) if text.strip() else None, "tool_calls": tool_calls}
