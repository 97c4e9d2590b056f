"""Checks of which tools were called."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pytest_kbench.checks.shape import Cell
from pytest_kbench.checks.work import Finding, Params, Unknown, Work
from pytest_kbench.records.result import CheckResult


def tools_called(work: Work, params: Params) -> Finding:
    called = _names(work)
    if missing := [tool for tool in params["tools"] if tool not in called]:
        return False, f"never called {listed(missing)}; called {listed(called)}"
    return True, f"called {listed(params['tools'])}"


def tools_not_called(work: Work, params: Params) -> Finding:
    called = _names(work)
    if forbidden := [tool for tool in params["tools"] if tool in called]:
        return False, f"called {listed(forbidden)}"
    return True, f"never called {listed(params['tools'])}"


def tool_order(work: Work, params: Params) -> Finding:
    called = _names(work)
    rest = iter(called)
    in_order = all(tool in rest for tool in params["order"])
    return in_order, f"expected {listed(params['order'])} in that order; called {listed(called)}"


def no_repeat_calls(work: Work, params: Params) -> Finding:
    seen = set()
    for call in work.tool_calls:
        if (key := (call.name, json.dumps(call.arguments, sort_keys=True, default=str))) in seen:
            return False, f"repeated {described(call.name, call.arguments)}"
        seen.add(key)
    return True, f"no repeat in {len(seen)} calls"


def listed(names: list[str], most: int = 12) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more or "nothing"


def described(tool: str, arguments: Any) -> str:
    text = json.dumps(arguments, ensure_ascii=False, default=str) if arguments else ""
    return f"{tool}({text if len(text) <= 160 else text[:160] + '…'})"


def _names(work: Work) -> list[str]:
    return [call.name for call in work.tool_calls]


ToolStep = dict[str, Any]
"""`index`, `tool` and `args`."""


TRAJECTORY_SCORES = ("trajectory_accuracy", "step_efficiency")


def trajectory(work: Work, params: Params) -> CheckResult:
    expected = [_step(index, step["tool"], step.get("args")) for index, step in enumerate(params["steps"])]
    actual = [_step(index, call.name, call.arguments) for index, call in enumerate(work.tool_calls)]
    in_order, any_args = params.get("ordering", "exact") == "exact", params.get("args") == "ignore"

    def same_tool(step: ToolStep, call: ToolStep) -> bool:
        return step["tool"] == call["tool"] and (not in_order or step["index"] == call["index"])

    def same_call(step: ToolStep, call: ToolStep) -> bool:
        return same_tool(step, call) and (any_args or _equal(step["args"], call["args"]))

    matches, missing, unexpected = _paired(expected, actual, same_call)
    mismatches, missing, unexpected = _paired(missing, unexpected, same_tool)
    accuracy = round(2 * len(matches) / (len(expected) + len(actual)), 6)
    efficiency = round(len(matches) / len(actual), 6) if actual else 0.0
    violations, unknowns = _budgets(work, params, len(actual))
    faults = [
        *(f"expected {_shown(step)}, got {_shown(call)}" for step, call in mismatches[:2]),
        *(f"missing step {step['index'] + 1}: {_shown(step)}" for step in missing[:2]),
        *(f"unexpected call {call['index'] + 1}: {_shown(call)}" for call in unexpected[:2]),
    ]
    figures = (
        f"matched {len(matches)} of {len(expected)} steps in {len(actual)} calls; "
        f"accuracy {accuracy:.3f}, efficiency {efficiency:.3f}"
    )
    return CheckResult(
        check="trajectory",
        passed=accuracy >= params.get("min_accuracy", 1) and not violations and not unknowns,
        detail="; ".join([figures, *faults, *violations, *unknowns]),
        scores=dict(zip(TRAJECTORY_SCORES, (accuracy, efficiency), strict=True)),
        diagnostics={
            "missing_steps": missing,
            "unexpected_steps": unexpected,
            "argument_mismatches": [
                {
                    "index": step["index"],
                    "tool": step["tool"],
                    "expected": step["args"],
                    "actual": call["args"],
                }
                for step, call in mismatches
            ],
            "budget_violations": violations,
            "budget_warnings": unknowns,
        },
    )


def _step(index: int, tool: str, args: Mapping[str, Any] | None) -> ToolStep:
    return {"index": index, "tool": tool, "args": dict(args or {})}


def _shown(step: ToolStep) -> str:
    return described(step["tool"], step["args"])


def _paired(
    steps: Sequence[ToolStep], calls: Sequence[ToolStep], fits: Callable[[ToolStep, ToolStep], bool]
) -> tuple[list[tuple[ToolStep, ToolStep]], list[ToolStep], list[ToolStep]]:
    """Each step with the first unused call that fits it; then the steps and the calls left over."""
    pairs, lone, unused = [], [], list(calls)
    for step in steps:
        position = next((at for at, call in enumerate(unused) if fits(step, call)), None)
        if position is None:
            lone.append(step)
        else:
            pairs.append((step, unused.pop(position)))
    return pairs, lone, unused


def _equal(expected: Any, actual: Any) -> bool:
    """As JSON values: 25 is 25.0, but true is not 1."""
    if isinstance(expected, Cell) and not isinstance(actual, str):
        expected = expected.as_json()
    if isinstance(expected, Mapping) and isinstance(actual, Mapping):
        return expected.keys() == actual.keys() and all(_equal(expected[key], actual[key]) for key in actual)
    if isinstance(expected, list) and isinstance(actual, list):
        return len(expected) == len(actual) and all(map(_equal, expected, actual))
    return bool(expected == actual) and isinstance(expected, bool) == isinstance(actual, bool)


def _budgets(work: Work, params: Params, steps: int) -> tuple[list[str], list[str]]:
    """The budgets that were exceeded, and those that could not be checked."""
    measures: dict[str, Callable[[], float]] = {
        "max_steps": lambda: steps,
        "max_tokens": lambda: work.tokens,
        "max_duration_seconds": lambda: round(work.duration_s, 3),
    }
    violations, unknowns = [], []
    for name, measure in measures.items():
        try:
            if name in params and (spent := measure()) > params[name]:
                violations.append(f"{name}: {spent} is over {params[name]}")
        except Unknown as unknown:
            unknowns.append(f"{name} is unknown: {unknown}")
    return violations, unknowns
