"""The official loop: one action a step, until the user or a transfer ends the talk."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from pytest_kbench.records.benchmark import Trial
from pytest_kbench.records.harness import Turn
from pytest_kbench.records.outcome import Outcome, ToolCall, TraceEvent
from pytest_kbench.records.result import Verdict

RESPOND = "respond"
STOP = "###STOP###"


@dataclass(frozen=True)
class Opening:
    policy: str
    tools: Sequence[Mapping[str, Any]]
    greeting: str
    """The user's first message."""
    actions: Sequence[Mapping[str, Any]]
    """The answer, for the oracle alone: each with `name` and `kwargs`, and none that ends the talk."""
    outputs: Sequence[str]
    """What the agent must have said."""


@dataclass(frozen=True)
class Reaction:
    observation: str
    done: bool = False
    reward: float = 0.0
    info: Mapping[str, Any] = field(default_factory=dict)
    """When done. It holds the answer."""


class AgentFault(Exception):
    """The agent's own action broke the environment, so it earns no retry."""


class Environment(Protocol):
    def reset(self) -> Opening: ...

    def step(self, name: str, arguments: Mapping[str, Any]) -> Reaction:
        """Call a tool, or `respond` with `content`. Not to be called after `done`."""


CONVERSATION = "conversation.json"
STEP_TIMEOUT_S = 300


def play(trial: Trial, environment: Environment, *, max_steps: int, simulator: str) -> Verdict:
    opening = environment.reset()
    messages: list[dict[str, Any]] = [
        {"role": "system", "content": opening.policy},
        {"role": "user", "content": opening.greeting},
    ]
    trial.add_trace([said("user", opening.greeting)])
    step, ended_by, reason, steps = Reaction(""), "step_limit", f"no end within {max_steps} steps", 0
    try:
        while steps < max_steps and not step.done:
            solve = functools.partial(_solution, opening, steps)
            timeout_s = trial.agent_timeout(STEP_TIMEOUT_S)
            turn = Turn(
                messages=tuple(messages), tools=opening.tools, timeout_s=timeout_s, index=steps, solve=solve
            )
            outcome = trial.step_agent(turn)
            steps += 1
            if outcome.status in ("timeout", "agent_error"):
                ended_by, reason = "agent", ""
                break
            trial.add_trace(_dropped(outcome, opening))
            step = _act(trial, environment, outcome, messages, f"call_{steps}")
    except AgentFault as fault:
        ended_by, reason = "environment_fault", str(fault)
    finally:
        record = {"info": step.info, "traj": messages}
        trial.files.write(f"artifacts/{CONVERSATION}", json.dumps(record, indent=2), kind="benchmark-native")
    passed = abs(step.reward - 1) <= 1e-6
    kind = ended_by
    if step.done:
        ended_by = "user" if messages[-1]["role"] == "user" else "transfer"
        kind, reason = _shortfall(step)
    expected = {} if passed else {"expectedActions": opening.actions, "expectedOutputs": opening.outputs}
    return Verdict(
        passed=passed,
        reason="" if passed else reason,
        failure_kind=None if passed else kind,
        details={"reward": step.reward, "steps": steps, "endedBy": ended_by, "simulator": simulator}
        | expected,
    )


def _dropped(outcome: Outcome, opening: Opening) -> Iterator[TraceEvent]:
    """A step is one action. Whatever else the agent sent with it has no effect."""
    action, offered = outcome.action, {RESPOND, *(tool["function"]["name"] for tool in opening.tools)}
    sent = [call for call in outcome.tool_calls if call.result is None and call.name in offered]
    taken = traced_ids(outcome, [action] if action else [])
    yield from undelivered(outcome)
    for call in [call for call in sent if call.id not in taken] or outcome.further_actions:
        yield TraceEvent(type="not_run", source="benchmark", tool_name=call.name, call_id=call.id)


def undelivered(outcome: Outcome) -> Iterator[TraceEvent]:
    """The user does not see text that comes beside a tool call."""
    if (action := outcome.action) and (text := outcome.final_text or "").strip():
        is_said = action.name == RESPOND and text == action.arguments.get("content")
        yield from () if is_said else [TraceEvent(type="undelivered", source="benchmark", message=text)]


def _act(
    trial: Trial, environment: Environment, outcome: Outcome, messages: list[dict[str, Any]], spare_id: str
) -> Reaction:
    call, text = outcome.action, outcome.final_text or ""
    if call is None or call.name == RESPOND:
        text = str(call.arguments.get("content", "")) if call else text
        messages.append({"role": "assistant", "content": text})
        if not any(event.message == text for event in outcome.trace):
            trial.add_trace([said("assistant", text)])
        step = environment.step(RESPOND, {"content": text})
        messages.append({"role": "user", "content": step.observation})
        trial.add_trace([said("user", step.observation)])
        return step
    id = call.id or spare_id
    function = {"name": call.name, "arguments": json.dumps(dict(call.arguments))}
    tool_calls = [{"id": id, "type": "function", "function": function}]
    messages.append({"role": "assistant", "content": text or None, "tool_calls": tool_calls})
    if not any(event.type == "tool_call" for event in outcome.trace):
        extra = {"parameters": dict(call.arguments)}
        trial.add_trace([TraceEvent(type="tool_call", tool_name=call.name, call_id=id, extra=extra)])
    step = environment.step(call.name, call.arguments)
    messages.append({"role": "tool", "tool_call_id": id, "name": call.name, "content": step.observation})
    result = TraceEvent(
        type="tool_result",
        source="benchmark",
        tool_name=call.name,
        call_id=traced_ids(outcome, [call])[0] or id,
        message=step.observation,
        extra={"isError": step.observation.startswith("Error")},
    )
    trial.add_trace([result])
    return step


def traced_ids(outcome: Outcome, calls: Sequence[ToolCall]) -> list[str | None]:
    """The ids that the calls have in the trace. The gateway makes up its own where a model gives none."""
    free = [call for call in outcome.tool_calls if call.result is None]
    ids = []
    for call in calls:
        alike = [one for one in free if one.name == call.name]
        twin = next((one for one in alike if one.id == call.id), alike[0] if alike else call)
        free = [one for one in free if one is not twin]
        ids.append(twin.id)
    return ids


def _solution(opening: Opening, index: int) -> Outcome:
    if index < len(opening.actions):
        return Outcome(action=ToolCall(opening.actions[index]["name"], opening.actions[index]["kwargs"]))
    return Outcome(final_text=" ".join(["Done.", *opening.outputs]))


def _shortfall(step: Reaction) -> tuple[str, str]:
    outputs = ((step.info.get("reward_info") or {}).get("info") or {}).get("outputs") or {}
    if unsaid := [output for output, said in outputs.items() if not said]:
        return "missing_output", f"the agent never told the user: {', '.join(unsaid)}"
    return "wrong_database", "the database does not end in the expected state"


def said(role: str, text: str) -> TraceEvent:
    return TraceEvent(
        type="message", source="benchmark" if role == "user" else "agent", role=role, message=text
    )
