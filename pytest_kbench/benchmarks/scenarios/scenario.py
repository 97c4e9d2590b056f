"""A scenario file: kensa 0.6's keys, and ours."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from pytest_kbench.checks.shape import (
    FLAG,
    SECONDS,
    TEXT,
    WORDS,
    Misshapen,
    Place,
    Schema,
    check_workspace_path,
    list_of,
    mapping,
    one_of,
    without_nulls,
)
from pytest_kbench.checks.yaml_file import Document, read_yaml
from pytest_kbench.records.result import metric_name_problem

LONGEST_ID = 200
CHECK_SCHEMA = mapping({"type": WORDS, "params": {"type": "object"}, "description": TEXT}, "type")
_TEXTS = {"type": "object", "additionalProperties": TEXT}
_TURN = mapping({"say": WORDS, "checks": list_of(CHECK_SCHEMA)}, "say")
_MESSAGE = mapping({"role": one_of("system", "user", "assistant"), "content": TEXT}, "role", "content")
_KEYS: dict[str, tuple[Schema, str]] = {
    "id": (WORDS, "Unique among the scenarios. It names the test and its results."),
    "name": (TEXT, "A title, shown to the judge. Default: the id."),
    "description": (TEXT, "Shown to the judge."),
    "expected_outcome": (TEXT, "Shown to the judge."),
    "input": ({"type": ["string", "object"]}, "The request: the command's last argument, a mapping as JSON."),
    "history": (list_of(_MESSAGE), "What counts as said before the chat begins."),
    "turns": (
        list_of({**_TURN, "type": ["string", "object"], "minLength": 1}, least=1),
        "A chat: the user's messages, after any `input`. Each is a text, or `say` with the `checks` of its reply.",
    ),
    "simulate": (
        mapping({"user": WORDS, "max_turns": {"type": "integer", "minimum": 1}}, "user"),
        "After any `input` and `turns`, a model plays this `user` for at most `max_turns` turns.",
    ),
    "stdin": (FLAG, "Send the input on stdin, and not as an argument."),
    "run_command": (list_of(TEXT), "The agent: a program and its arguments. No shell is involved."),
    "env_overrides": (_TEXTS, "Variables for the agent."),
    "files": (_TEXTS, "Starting files, as path: text. The agent works in a fresh folder that holds them."),
    "timeout": (SECONDS, "The agent's limit in seconds."),
    "min_pass_rate": (
        {"type": "number", "minimum": 0, "maximum": 1},
        "The share of its attempts that must pass. With a dataset, of each row's.",
    ),
    "tags": (list_of(WORDS), "pytest markers."),
    "dataset": (WORDS, "A .jsonl or .csv file beside the scenario: one trial for each row."),
    "input_field": (WORDS, "The field of each row that is the input."),
    "id_field": (
        WORDS,
        "The field that names each row, so that a new row moves no ids. Default: its number.",
    ),
    "output": (
        one_of("stdout", "reply"),
        "What is checked: what the agent printed, or the last model reply.",
    ),
    "checks": (list_of(CHECK_SCHEMA), "All must pass."),
    "criteria": (TEXT, "A rubric for the judge, which is asked once every check has passed."),
    "judge": (WORDS, "The name of a judge file or of a ready rubric, in place of criteria."),
    "rate": (
        {"type": "object", "additionalProperties": WORDS},
        "Metrics for the judge to rate from 0 to 1, as name: rubric.",
    ),
    "context": (TEXT, "Shown to the judge: material to judge by, such as a policy."),
    "source": (one_of("code", "traces", "user"), "A label: where the scenario came from."),
    "trace_refs": (list_of(TEXT), "A label: the traces that it was made from."),
    "failure_pattern": (TEXT, "A label: the failure that it guards against."),
}
SCENARIO_SCHEMA = mapping({key: {**shape, "description": text} for key, (shape, text) in _KEYS.items()}, "id")


@dataclass(frozen=True, slots=True)
class Check:
    type: str
    params: Mapping[str, Any] = field(default_factory=dict)
    description: str = ""
    place: Place = ()
    """In the file."""
    turn: int | None = None
    """The turn that it looks at, from 1. None looks at all of the work."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Scenario:
    document: Document = field(repr=False)
    id: str
    name: str = ""
    description: str = ""
    expected_outcome: str = ""
    input: str | Mapping[str, Any] | None = None
    history: list[dict[str, str]] = field(default_factory=list)
    turns: list[str] = field(default_factory=list)
    simulate: Mapping[str, Any] | None = None
    stdin: bool = False
    run_command: list[str] = field(default_factory=list)
    env_overrides: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] | None = None
    timeout: float | None = None
    min_pass_rate: float | None = None
    tags: list[str] = field(default_factory=list)
    dataset: str | None = None
    input_field: str | None = None
    id_field: str | None = None
    output: str = "stdout"
    checks: list[Check] = field(default_factory=list)
    """Those of the turns first."""
    rate: Mapping[str, str] = field(default_factory=dict)
    context: str = ""
    criteria: str = ""
    judge: str | None = None
    source: str = "code"
    trace_refs: list[str] = field(default_factory=list)
    failure_pattern: str = ""

    @property
    def is_judged(self) -> bool:
        return bool(self.judge or self.criteria.strip())

    @property
    def uses_judge(self) -> bool:
        return self.is_judged or bool(self.rate)

    @property
    def is_chat(self) -> bool:
        return bool(self.turns or self.simulate or self.history)


def is_kensas(path: Path) -> bool:
    """Whether a file keeps kensa's meaning where ours differs."""
    return ".kensa" in path.parts


def read_scenario(path: Path) -> Scenario:
    """All but the checks' types and params is validated."""
    document = read_yaml(path)
    document.require(SCENARIO_SCHEMA)
    given = without_nulls(document.value)
    turns = [{"say": turn} if isinstance(turn, str) else turn for turn in given.get("turns", ())]
    first = 2 if "input" in given or "dataset" in given else 1
    checks = [
        check for index, turn in enumerate(turns) for check in _checks(turn, ("turns", index), first + index)
    ]
    given |= {"turns": [turn["say"] for turn in turns], "checks": [*checks, *_checks(given, (), None)]}
    given.setdefault("output", "reply" if is_kensas(path) else "stdout")
    scenario = Scenario(document=document, **given)
    try:
        _check_rules(scenario)
    except Misshapen as error:
        raise document.refusal(error.place, error) from None
    return scenario


def _checks(owner: Mapping[str, Any], place: Place, turn: int | None) -> list[Check]:
    return [
        Check(**without_nulls(check), place=(*place, "checks", index), turn=turn)
        for index, check in enumerate(owner.get("checks") or ())
    ]


def _check_rules(scenario: Scenario) -> None:
    if not scenario.id.isprintable() or len(scenario.id) > LONGEST_ID:
        raise Misshapen(("id",), f"must be one line of at most {LONGEST_ID} characters.")
    if not scenario.checks and not scenario.is_judged:
        raise Misshapen((), "the scenario asserts nothing. Add `checks`, `criteria` or `judge`.")
    if scenario.history and not (scenario.turns or scenario.simulate or scenario.dataset or scenario.input):
        raise Misshapen(("history",), "nothing is said after it. Add `input`, `turns` or `simulate`.")
    if scenario.context and not scenario.uses_judge:
        raise Misshapen(
            ("context",), "only the judge sees it. Add `criteria`, `judge` or `rate`, or remove it."
        )
    for name in scenario.rate:
        if problem := metric_name_problem(name):
            raise Misshapen(("rate", name), problem)
    if scenario.judge and scenario.criteria.strip():
        raise Misshapen(("judge",), "`criteria` is given too. Keep one of the two.")
    if scenario.dataset and not scenario.input_field:
        raise Misshapen(("dataset",), "add `input_field`, the field of each row that is the input.")
    for key in ("input_field", "id_field"):
        if getattr(scenario, key) and not scenario.dataset:
            raise Misshapen((key,), "add `dataset`, the file of rows, or remove this key.")
    trajectories = [check for check in scenario.checks if check.type == "trajectory"]
    for one, other in itertools.pairwise(trajectories):
        if one.turn == other.turn:
            raise Misshapen(other.place, "a scenario or a turn has one trajectory check at most. Remove one.")
    if any("\0" in word for word in scenario.run_command):
        raise Misshapen(("run_command",), "an argument cannot hold a NUL character. Remove it.")
    for name, value in scenario.env_overrides.items():
        if name in ("KBENCH_TRACE_DIR", "KENSA_TRACE_DIR"):
            raise Misshapen(("env_overrides", name), "each trial sets this itself. Remove it.")
        if not re.fullmatch(r"[^=\0]+", name) or "\0" in value:
            raise Misshapen(("env_overrides", name), "this cannot be a variable. Write NAME: value.")
    files = set(map(PurePosixPath, scenario.files or ()))
    for name in scenario.files or ():
        check_workspace_path(name, ("files", name))
        if clash := files.intersection(PurePosixPath(name).parents):
            raise Misshapen(("files", name), f"{clash.pop()} is listed as a file, not a folder. Rename one.")
