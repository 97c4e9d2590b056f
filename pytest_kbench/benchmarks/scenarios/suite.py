"""Finding a project's scenarios, and validating all of them before anything runs."""

import difflib
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_kbench.benchmarks.scenarios.rows import (
    Cells,
    as_text,
    filled,
    lacks,
    placeholders,
    read_rows,
    row_ids,
)
from pytest_kbench.benchmarks.scenarios.scenario import Check, Scenario, is_kensas, read_scenario
from pytest_kbench.checks.registry import CHECK_REGISTRY, BuiltIn, CheckFunction
from pytest_kbench.checks.rubric import READY_RUBRICS, Rubric, named_file, read_rubric, yaml_files
from pytest_kbench.checks.shape import Misshapen, Place, Schema, settle, settle_json_schema, with_switches
from pytest_kbench.records.errors import UsageError, choices
from pytest_kbench.records.sandbox import LONGEST_ARGUMENT

SCENARIO_FOLDERS = ("evals/scenarios", ".kensa/scenarios")
_FILLED = ("checks", "turns", "simulate", "context")
"""The keys in which a row's fields are filled in."""


@dataclass(frozen=True, slots=True)
class Case:
    """A scenario, or one row of its dataset: what one instance asks."""

    id: str
    scenario: Scenario
    rubric: Rubric | None
    row: Cells | None = None

    @property
    def input(self) -> Any:
        return self.scenario.input if self.row is None else self.row[self.scenario.input_field or ""]

    @property
    def input_text(self) -> str | None:
        return None if self.input is None else as_text(self.input)

    @property
    def expected(self) -> str | None:
        expected = (self.row or {}).get("expected")
        return None if expected in (None, "") else as_text(expected)

    def question_digest(self) -> str:
        """Of all that the agent is given. A stored answer holds for as long as this does."""
        scenario = self.scenario
        chat = [scenario.history, self.script, self.filled(scenario.simulate)] if scenario.is_chat else []
        return short_digest([self.input, scenario.files, scenario.env_overrides, *chat])

    @property
    def script(self) -> list[str]:
        """What the user says before any simulator takes over."""
        opening = [] if self.input_text is None and not self.row else [self.input_text or ""]
        return [*opening, *map(as_text, self.filled(self.scenario.turns))]

    def filled(self, value: Any) -> Any:
        return filled(value, self.row, {}) if self.row else value

    def params(self, check: Check, function: CheckFunction) -> Mapping[str, Any]:
        schema: Schema = function.schema if isinstance(function, BuiltIn) else {}
        params: Mapping[str, Any] = filled(check.params, self.row, schema) if self.row else check.params
        return params if isinstance(function, BuiltIn) else with_switches(params)


@dataclass
class Suite:
    check_types: Mapping[str, CheckFunction]
    scenarios: dict[str, Scenario] = field(default_factory=dict)
    cases: dict[str, Case] = field(default_factory=dict)
    paths: dict[Path, None] = field(default_factory=dict)
    """The datasets and judge files that the scenarios use."""
    warnings: dict[str, None] = field(default_factory=dict)

    def digest(self) -> str:
        """A hash of what the files mean, whatever their comments, line ends and names."""
        content = [
            [
                (id, scenario.document.value, scenario.output)
                for id, scenario in sorted(self.scenarios.items())
            ],
            [(id, case.row) for id, case in sorted(self.cases.items()) if case.row],
            sorted(map(repr, {id(case.rubric): case.rubric for case in self.cases.values()}.values())),
        ]
        return f"sha256:{hashlib.sha256(json.dumps(content).encode()).hexdigest()}"


def short_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def find_scenarios(root: Path) -> Path | None:
    """The project's own folder of scenarios: in the current folder, else in `root`."""
    folders = (project / folder for project in (Path.cwd(), root) for folder in SCENARIO_FOLDERS)
    return next((folder for folder in folders if folder.is_dir()), None)


def load_suite(path: Path, added_checks: Mapping[str, CheckFunction]) -> Suite:
    """The scenarios in a YAML file or a folder of them, or a `UsageError` with the faults of every file."""
    if not path.exists():
        raise UsageError(
            f"{path} does not exist. Give a scenario's YAML file, a folder of them, or `sample`."
        )
    if not (files := yaml_files(path) if path.is_dir() else [path]):
        raise UsageError(f"{path} holds no scenario. Add a .yaml file to it; subfolders are not searched.")
    suite = Suite({**CHECK_REGISTRY, **added_checks})
    faults = []
    for file in files:
        try:
            _add(suite, read_scenario(file))
        except UsageError as error:
            faults.append(str(error))
    if faults:
        more = [f"and faults in {len(faults) - 10} more files"] if len(faults) > 10 else []
        raise UsageError("\n".join([*faults[:10], *more]))
    return suite


def _add(suite: Suite, scenario: Scenario) -> None:
    document = scenario.document
    for check in scenario.checks:
        if check.type not in suite.check_types:
            hint = choices(check.type, suite.check_types, most=40)
            raise document.refusal((*check.place, "type"), f"{check.type!r} is unknown. {hint}")
        if isinstance(function := suite.check_types[check.type], BuiltIn):
            settle(check.params, function.schema)
        if check.type == "json_schema":
            settle_json_schema(check.params)
    rubric = _rubric(suite, scenario)
    suite.warnings |= dict.fromkeys([*document.warnings, *(rubric.warnings if rubric else ())])
    twin = suite.scenarios.setdefault(scenario.id, scenario)
    for case in _cases(suite, scenario, rubric):
        if twin is scenario:
            twin = suite.cases.setdefault(case.id, case).scenario
        if twin is not scenario:
            taken = scenario.id if twin.id == scenario.id else case.id
            where = f"{twin.document.path}:{twin.document.lines['id',]}"
            raise document.refusal(
                ("id",), f"{taken!r} is also an id of {where}. Give each scenario its own."
            )


def _rubric(suite: Suite, scenario: Scenario) -> Rubric | None:
    if not scenario.judge:
        return Rubric(scenario.criteria) if scenario.is_judged else None
    try:
        file = named_file(scenario.document.path.parent.parent / "judges", scenario.judge)
    except UsageError as error:
        if scenario.judge in READY_RUBRICS:
            return Rubric(READY_RUBRICS[scenario.judge])
        problem = f"{error} The ready rubrics are {', '.join(READY_RUBRICS)}."
        raise scenario.document.refusal(("judge",), problem) from None
    suite.paths[file] = None
    return read_rubric(file)


def _cases(suite: Suite, scenario: Scenario, rubric: Rubric | None) -> Iterator[Case]:
    every = range(len(scenario.checks))
    if not scenario.dataset or not scenario.input_field:
        case = Case(scenario.id, scenario, rubric)
        _validate(suite, case, list(every))
        yield case
        return
    path = _dataset_path(scenario, scenario.dataset)
    suite.paths[path] = None
    users: dict[Place, Any] = {(*check.place, "params"): check.params for check in scenario.checks}
    users |= {(key,): getattr(scenario, key) for key in ("turns", "simulate", "context")}
    named = {place: placeholders(value) for place, value in users.items()}
    others = [
        "expected",
        *filter(None, [scenario.id_field]),
        *(name for names in named.values() for name in names),
    ]
    rows = read_rows(path, scenario.input_field, others)
    known = {name: None for _, row in rows for name in row}
    fields = _fields_in_use(scenario, named, known)
    if not is_kensas(scenario.document.path):
        _refuse_unfilled(scenario, known)
    validated: set[tuple[int, str]] = set()
    for id, (line, row) in zip(row_ids(path, rows, scenario.id_field), rows, strict=True):
        case, new = Case(f"{scenario.id}-{id}", scenario, rubric, row), []
        for index, (place, names) in enumerate(fields.items()):
            if absent := [name for name in names if lacks(row, name)]:
                user = scenario.document.where(place[:-1] or place)
                raise UsageError(
                    f"{path}:{line}: the row has no value for {absent[0]!r}, which {user} uses. Add it."
                )
            if index in every and (key := (index, repr([row[name] for name in names]))) not in validated:
                validated.add(key)
                new.append(index)
        try:
            _validate(suite, case, new)
        except UsageError as error:
            raise UsageError(f"{error} (With the row at {path}:{line}.)") from None
        yield case


def _dataset_path(scenario: Scenario, name: str) -> Path:
    folder = scenario.document.path.parent
    path = Path(os.path.normpath(folder / name))
    if not path.is_relative_to(folder):
        raise scenario.document.refusal(("dataset",), f"{name} must be inside {folder}. Move it there.")
    if not os.path.isfile(path):
        beside = sorted(file.name for file in folder.iterdir() if file.suffix in (".jsonl", ".csv", ".tsv"))
        raise scenario.document.refusal(("dataset",), f"there is no {path}. {choices(name, beside)}")
    return path


def _fields_in_use(
    scenario: Scenario, named: Mapping[Place, list[str]], known: Mapping[str, None]
) -> dict[Place, list[str]]:
    """For each place in the file, the fields that every row needs. kensa leaves a name that no row has as it is."""
    for place, names in named.items():
        for name in set(names) - known.keys():
            if not is_kensas(scenario.document.path) or difflib.get_close_matches(name, known, cutoff=0.8):
                problem = f"no row has a field {name!r}. {choices(name, known)}"
                raise scenario.document.refusal(place, problem)
    return {place: [name for name in names if name in known] for place, names in named.items()}


def _refuse_unfilled(scenario: Scenario, fields: Mapping[str, None]) -> None:
    """What looks as if a row went into it, but would reach the agent, a check or the judge as it stands."""
    document = scenario.document
    if scenario.input is not None:
        raise document.refusal(("input",), "each row's `input_field` takes its place. Remove it.")
    for key in (
        "run_command",
        "env_overrides",
        "files",
        "criteria",
        "expected_outcome",
        "history",
        "rate",
        *_FILLED,
    ):
        for inside in re.findall(r"\{\{([^{}]*)\}\}", as_text(document.value.get(key))):
            if (name := inside.strip()) in fields and (key not in _FILLED or name != inside):
                problem = (
                    f"a row's {name!r} is filled in only in a check's `params`, `turns`, `simulate` and `context`, "
                    f"as {{{{{name}}}}} with no spaces. "
                    "The agent gets the `input_field`, and the judge also the row's `expected`."
                )
                raise document.refusal((key,), problem)


def _validate(suite: Suite, case: Case, checks: list[int]) -> None:
    scenario = case.scenario
    for index in checks:
        check = scenario.checks[index]
        if isinstance(function := suite.check_types[check.type], BuiltIn):
            try:
                function.validate(case.params(check, function))
            except Misshapen as error:
                raise scenario.document.refusal((*check.place, "params", *error.place), error) from None
    expects = case.rubric and case.rubric.criterion == READY_RUBRICS["matches_expected"]
    if expects and not (case.expected or scenario.expected_outcome):
        problem = "there is no answer to match. Add `expected_outcome`, or `expected` to each row."
        raise scenario.document.refusal(("judge",), problem)
    text = (case.input_text or "") if scenario.run_command and not scenario.stdin else ""
    if "\0" in text or len(text.encode(errors="replace")) > LONGEST_ARGUMENT:
        problem = "an argument cannot be over 128 KiB or hold a NUL character. Add `stdin: true`."
        raise scenario.document.refusal(("input_field" if case.row else "input",), problem)
