"""Check types by name: their params, and running one."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pytest_kbench.checks import text, tools
from pytest_kbench.checks.shape import (
    AMOUNT,
    COUNT,
    FLAG,
    SECONDS,
    TEXT,
    WORDS,
    Misshapen,
    Schema,
    check_shape,
    check_workspace_path,
    list_of,
    mapping,
    one_of,
    without_nulls,
)
from pytest_kbench.checks.text import json_schema, validate_schema
from pytest_kbench.checks.tools import trajectory
from pytest_kbench.checks.work import Finding, Params, Unknown, Work
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.result import LARGEST_METRIC, CheckResult, metric_name_problem
from pytest_kbench.records.sandbox import Command
from pytest_kbench.system.scratch import scratch_folder
from pytest_kbench.system.text import tail


def max_cost(work: Work, params: Params) -> Finding:
    # A sum of prices is a hair off in binary.
    return _within(round(work.cost_usd, 10), params.get("max_usd", params.get("max")), "USD")


def validate_max_cost(params: Params) -> None:
    if not params:
        raise Misshapen((), "`max_usd` is missing. Add it.")


def max_turns(work: Work, params: Params) -> Finding:
    return _within(len(work.model_calls), params["max"], "model calls")


def max_duration(work: Work, params: Params) -> Finding:
    return _within(round(work.duration_s, 3), params["max_seconds"], "s")


def _within(spent: float, limit: float, unit: str) -> Finding:
    return (
        spent <= limit,
        f"{spent:g} {unit}, {'within' if spent <= limit else 'over'} the limit of {limit:g}",
    )


LARGEST_FILE = 8 * 2**20
COMMAND_TIMEOUT_S = 60


def of_file(compare: Callable[[str, Params], Finding]) -> Callable[[Work, Params], Finding]:
    """The check that applies `compare` to the file at `path`."""

    def check(work: Work, params: Params) -> Finding:
        path, sandbox = params["path"], work.workspace
        with scratch_folder() as folder:
            copy = folder / "copy"
            if sandbox.get(f"{sandbox.workdir}/{path}", copy, limit=LARGEST_FILE) is None:
                return False, f"{path} does not exist"
            if not copy.is_file():
                raise Unknown(f"{path} is a folder, a link, or larger than {LARGEST_FILE // 2**20} MiB")
            passed, detail = compare(copy.read_text(encoding="utf-8-sig", errors="replace"), params)
        return passed, f"{path}: {detail}"

    return check


def validate_path(params: Params) -> None:
    check_workspace_path(params["path"], ("path",))


def command_exits(work: Work, params: Params) -> Finding:
    command, wanted = params["command"], params.get("code", 0)
    argv = ["sh", "-c", command] if isinstance(command, str) else command
    timeout_s = params.get("timeout", COMMAND_TIMEOUT_S) * work.timeout_multiplier
    done = work.workspace.exec(Command(argv, timeout_s, merge_stderr=True))
    shown = command if isinstance(command, str) else " ".join(command)
    if done.timed_out:
        return False, f"`{shown}` passed its limit of {timeout_s:g} s"
    if done.exit_code == wanted:
        return True, f"`{shown}` exited with {wanted}"
    return False, f"`{shown}` exited with {done.exit_code}, not {wanted}\n{tail(done.stdout)}".strip()


CheckFunction = Callable[[Work, Params], bool | Finding | CheckResult]


@dataclass(frozen=True, slots=True)
class BuiltIn:
    """A check function that knows its params, so that bad ones are refused before anything runs."""

    function: CheckFunction
    schema: Schema
    rules: tuple[Callable[[Params], None], ...] = field(default=())
    """What the schema cannot say. Each raises `Misshapen`."""

    def __call__(self, work: Work, params: Params) -> bool | Finding | CheckResult:
        return self.function(work, without_nulls(params))

    def validate(self, params: Params) -> None:
        check_shape(params, self.schema)
        for rule in self.rules:
            rule(without_nulls(params))


def _text_checks() -> dict[str, BuiltIn]:
    """Each comparison twice: of the output, and of a file."""
    found = {}
    for compare, key, keys, rules in (
        (text.contains, "value", {"value": WORDS, "case_sensitive": FLAG}, ()),
        (text.equals, "value", {"value": TEXT, "case_sensitive": FLAG}, ()),
        (text.matches, "pattern", {"pattern": WORDS}, (text.validate_pattern,)),
    ):
        found[f"output_{compare.__name__}"] = BuiltIn(_of_output(compare), mapping(keys, key), rules)
        found[f"file_{compare.__name__}"] = BuiltIn(
            of_file(compare),
            mapping({"path": WORDS, **keys}, "path", key),
            (validate_path, *rules),
        )
    return found


def _of_output(compare: Callable[[str, Params], Finding]) -> CheckFunction:
    return lambda work, params: compare(work.output, params)


_TOOLS = list_of(WORDS, least=1)
_TRAJECTORY = {
    "steps": list_of(mapping({"tool": WORDS, "args": {"type": "object"}}, "tool"), least=1),
    "ordering": one_of("exact", "any_order"),
    "args": one_of("exact", "ignore"),
    "min_accuracy": {**AMOUNT, "maximum": 1},
    "max_steps": COUNT,
    "max_tokens": COUNT,
    "max_duration_seconds": AMOUNT,
}
_COMMAND = {
    "command": {**list_of(TEXT, least=1), **WORDS, "type": ["array", "string"]},
    "code": {**COUNT, "maximum": 255},
    "timeout": SECONDS,
}

BUILT_IN: Mapping[str, BuiltIn] = {
    **_text_checks(),
    "json_schema": BuiltIn(
        json_schema, mapping({"schema": {"type": "object"}}, "schema"), (validate_schema,)
    ),
    "command_exits": BuiltIn(command_exits, mapping(_COMMAND, "command")),
    "tools_called": BuiltIn(tools.tools_called, mapping({"tools": _TOOLS}, "tools")),
    "tools_not_called": BuiltIn(tools.tools_not_called, mapping({"tools": _TOOLS}, "tools")),
    "tool_order": BuiltIn(tools.tool_order, mapping({"order": _TOOLS}, "order")),
    "no_repeat_calls": BuiltIn(tools.no_repeat_calls, mapping({})),
    "trajectory": BuiltIn(trajectory, mapping(_TRAJECTORY, "steps")),
    "max_cost": BuiltIn(max_cost, mapping({"max_usd": AMOUNT, "max": AMOUNT}), (validate_max_cost,)),
    "max_turns": BuiltIn(max_turns, mapping({"max": COUNT}, "max")),
    "max_duration": BuiltIn(max_duration, mapping({"max_seconds": AMOUNT}, "max_seconds")),
}

FILE_CHECKS = frozenset(name for name in BUILT_IN if name.startswith("file_"))

CHECK_REGISTRY: dict[str, CheckFunction] = dict(BUILT_IN)
"""Add a type here from `conftest.py`, or through the `pytest_kbench_checks` hook."""


def run_check(name: str, function: CheckFunction, work: Work, params: Params) -> CheckResult:
    """A check that raises has failed: the agent's output may be the cause, and an error is a free retry."""
    try:
        return _as_result(name, function(work, params))
    except TrialError:
        raise
    except Unknown as unknown:
        return CheckResult(
            check=name, passed=False, detail=f"unknown: {unknown}", diagnostics={"unknown": True}
        )
    except Exception as error:
        return CheckResult(
            check=name, passed=False, detail=f"the check raised {type(error).__name__}: {error}"
        )


def _as_result(name: str, answer: Any) -> CheckResult:
    match answer:
        case CheckResult():
            for score, value in answer.scores.items():
                if not abs(value) <= LARGEST_METRIC:
                    message = f"the check {name}: the score {score!r} must be a finite number, not {value:g}."
                    raise TrialError(message, status="benchmark_error")
                if problem := metric_name_problem(score):
                    raise TrialError(f"the check {name}: {problem}", status="benchmark_error")
            storable = json.loads(json.dumps(answer.diagnostics, default=str))
            return answer.model_copy(update={"check": name, "diagnostics": storable})
        case bool():
            return CheckResult(check=name, passed=answer)
        case (bool() as passed, str() as detail):
            return CheckResult(check=name, passed=passed, detail=detail)
    raise TypeError(f"it must return a bool, (bool, text) or a CheckResult, not {type(answer).__name__}")
