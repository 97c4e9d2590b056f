"""What `kbench eval` adds to pytest: the project's own scenarios or none, selection by id, and a page."""

import fnmatch
import glob
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from pytest_kbench.benchmarks.scenarios.rows import read_rows, row_ids
from pytest_kbench.benchmarks.scenarios.scenario import Scenario, read_scenario
from pytest_kbench.benchmarks.scenarios.suite import SCENARIO_FOLDERS, find_scenarios, load_suite
from pytest_kbench.checks.rubric import yaml_files
from pytest_kbench.records.errors import UsageError, choices
from pytest_kbench.reports.functions import render_report
from pytest_kbench.runs.store import DEFAULT_RUNS
from pytest_kbench.system.files import folder_name, write_atomically

PAGES = DEFAULT_RUNS.parent / "reports"


class NoScenarios(UsageError):
    """The project has none, or the named folder has none."""


class UnknownScenario(UsageError):
    """No scenario has the id."""


def default_folder() -> Path:
    """Where the scenarios of the current folder are, or would go."""
    return Path(os.path.relpath(find_scenarios(Path.cwd()) or SCENARIO_FOLDERS[0]))


def scenario_files(path: Path) -> list[Path]:
    return [path] if path.is_file() else yaml_files(path)


def scenario_folder(given: Path | None) -> Path:
    """Never the sample, whose passing would say nothing about the project."""
    path = given or default_folder()
    if not scenario_files(path):
        fix = "Name a folder of .yaml files." if given else "`kbench init` writes an example."
        raise NoScenarios(f"there is no scenario in {path.absolute()}. {fix}")
    return path.absolute()


def scenarios_in(path: Path) -> dict[str, Scenario]:
    """By id. Their checks are not validated, since `conftest.py` may add types."""
    return {scenario.id: scenario for scenario in map(read_scenario, scenario_files(path))}


def owner_of(instance_id: str, scenarios: Mapping[str, Scenario]) -> Scenario | None:
    """The scenario with this id, or the one whose dataset rows are named like it."""
    for scenario in (
        () if instance_id in scenarios else sorted(scenarios.values(), key=lambda one: -len(one.id))
    ):
        row = ".+" if scenario.id_field else "[1-9][0-9]*"
        if scenario.dataset and re.fullmatch(f"{re.escape(scenario.id)}-{row}", instance_id):
            return scenario
    return scenarios.get(instance_id)


def validated(scenario: dict[str, Any], target: Path) -> str:
    """The text of a new scenario's file, once it has been read as a run would read it in `target`."""
    text = yaml.safe_dump(scenario, sort_keys=False, allow_unicode=True, default_flow_style=None, width=110)
    judges = target.absolute().parent / "judges"
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "scenarios")).mkdir()
        Path(scratch, "judges").symlink_to(judges)
        (file := folder / f"{scenario['id']}.yaml").write_text(text, encoding="utf-8")
        try:
            load_suite(file, {})
        except UsageError as error:
            message = str(error).replace(f"{folder}/", "").replace(f"{scratch}/judges", str(judges))
            raise UsageError(message) from None
    return text


def trial_options(
    folder: Path, ids: Sequence[str], *, timeout_s: float | None, judge: str | None
) -> dict[str, object]:
    """For `launch`. An id is a scenario's, or one row's."""
    scenarios = scenarios_in(folder) if ids else {}
    return {
        "benchmark": "scenarios",
        "dataset": folder,
        "instance": [pattern for id in ids for pattern in _patterns(id, scenarios)],
        "timeout": timeout_s,
        "option": judge and f"judge.model={judge}",
    }


def _patterns(id: str, scenarios: Mapping[str, Scenario]) -> list[str]:
    if (scenario := owner_of(id, scenarios)) is None:
        raise UnknownScenario(f"no scenario has the id {id!r}. {choices(id, scenarios)}")
    if not scenario.dataset:
        return [id]
    pattern = f"{glob.escape(id)}-[0-9]*"
    if scenario.id == id and not scenario.id_field and not fnmatch.filter(scenarios, pattern):
        return [pattern]
    path = scenario.document.path.parent / scenario.dataset
    rows = read_rows(path, scenario.input_field or "", [scenario.id_field or ""])
    ids = [f"{scenario.id}-{row}" for row in row_ids(path, rows, scenario.id_field)]
    if id not in (scenario.id, *ids):
        raise UnknownScenario(f"{scenario.id} has no row {id!r}. {choices(id, ids)}")
    return ids if id == scenario.id else [id]


def write_page(run: Path) -> Path:
    """The HTML report of a run, or of a session's runs."""
    page = PAGES / f"{folder_name(run.name)}.html"
    PAGES.mkdir(parents=True, exist_ok=True)
    write_atomically(page, b"".join(render_report([run], format="html")))
    return page.absolute()
