"""A scenario file: kensa 0.6's keys, plus `tags`, `timeout`, `files`, `stdin` and `output`."""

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
    Schema,
    check_workspace_path,
    list_of,
    mapping,
    one_of,
    without_nulls,
)
from pytest_kbench.checks.yaml_file import Document, read_yaml

LONGEST_ID = 200
CHECK_SCHEMA = mapping({"type": WORDS, "params": {"type": "object"}, "description": TEXT}, "type")
_TEXTS = {"type": "object", "additionalProperties": TEXT}
_KEYS: dict[str, tuple[Schema, str]] = {
    "id": (WORDS, "Unique among the scenarios. It names the test and its results."),
    "name": (TEXT, "A title, shown to the judge. Default: the id."),
    "description": (TEXT, "Shown to the judge."),
    "expected_outcome": (TEXT, "Shown to the judge."),
    "input": ({"type": ["string", "object"]}, "The request: the command's last argument, a mapping as JSON."),
    "stdin": (FLAG, "Send the input on stdin, and not as an argument."),
    "run_command": (list_of(TEXT), "The agent: a program and its arguments. No shell is involved."),
    "env_overrides": (_TEXTS, "Variables for the agent."),
    "files": (_TEXTS, "Starting files, as path: text. The agent works in a fresh folder that holds them."),
    "timeout": (SECONDS, "The agent's limit in seconds."),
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
    "judge": (WORDS, "The name of a judge file, in place of criteria."),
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


@dataclass(frozen=True, slots=True, kw_only=True)
class Scenario:
    document: Document = field(repr=False)
    id: str
    name: str = ""
    description: str = ""
    expected_outcome: str = ""
    input: str | Mapping[str, Any] | None = None
    stdin: bool = False
    run_command: list[str] = field(default_factory=list)
    env_overrides: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] | None = None
    timeout: float | None = None
    tags: list[str] = field(default_factory=list)
    dataset: str | None = None
    input_field: str | None = None
    id_field: str | None = None
    output: str = "stdout"
    checks: list[Check] = field(default_factory=list)
    criteria: str = ""
    judge: str | None = None
    source: str = "code"
    trace_refs: list[str] = field(default_factory=list)
    failure_pattern: str = ""

    @property
    def is_judged(self) -> bool:
        return bool(self.judge or self.criteria.strip())


def is_kensas(path: Path) -> bool:
    """Whether a file keeps kensa's meaning where ours differs."""
    return ".kensa" in path.parts


def read_scenario(path: Path) -> Scenario:
    """All but the checks' types and params is validated."""
    document = read_yaml(path)
    document.require(SCENARIO_SCHEMA)
    given = without_nulls(document.value)
    given["checks"] = [Check(**without_nulls(check)) for check in given.get("checks", ())]
    given.setdefault("output", "reply" if is_kensas(path) else "stdout")
    scenario = Scenario(document=document, **given)
    try:
        _check_rules(scenario)
    except Misshapen as error:
        raise document.refusal(error.place, error) from None
    return scenario


def _check_rules(scenario: Scenario) -> None:
    if not scenario.id.isprintable() or len(scenario.id) > LONGEST_ID:
        raise Misshapen(("id",), f"must be one line of at most {LONGEST_ID} characters.")
    if not scenario.checks and not scenario.is_judged:
        raise Misshapen((), "the scenario asserts nothing. Add `checks`, `criteria` or `judge`.")
    if scenario.judge and scenario.criteria.strip():
        raise Misshapen(("judge",), "`criteria` is given too. Keep one of the two.")
    if scenario.dataset and not scenario.input_field:
        raise Misshapen(("dataset",), "add `input_field`, the field of each row that is the input.")
    for key in ("input_field", "id_field"):
        if getattr(scenario, key) and not scenario.dataset:
            raise Misshapen((key,), "add `dataset`, the file of rows, or remove this key.")
    trajectories = [index for index, check in enumerate(scenario.checks) if check.type == "trajectory"]
    if trajectories[1:]:
        raise Misshapen(
            ("checks", trajectories[1]), "a scenario has one trajectory check at most. Remove one."
        )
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
