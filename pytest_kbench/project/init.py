"""`kbench init`: the folders of a project's evals, and an example to start from."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import jinja2

from pytest_kbench.benchmarks.scenarios.schema import editor_schema
from pytest_kbench.checks.judge import DEFAULT_MODELS
from pytest_kbench.project.evaluation import default_folder, scenario_files
from pytest_kbench.providers.access import configured_providers
from pytest_kbench.records.settings import Settings
from pytest_kbench.runs.store import DEFAULT_RUNS
from pytest_kbench.system.files import samples_dir, write_atomically

_SCHEMA = "scenario.schema.json"
_FOR_EDITORS = f"# yaml-language-server: $schema=../{_SCHEMA}\n"
_TRIAGE = """\
id: triage
name: A model gives each ticket its priority
dataset: triage.csv
input_field: ticket
run_command: [python, %s]
checks:
  - {type: output_contains, params: {value: "{{expected}}"}}
  - {type: max_turns, params: {max: 1}}
"""
_TICKETS = "ticket,expected\nCheckout is down for every customer.,P1\nA dark theme would be nice.,P3\n"


@dataclass(frozen=True)
class Started:
    directories_created: list[str]
    files_written: list[str]
    provider: str | None
    """The one that the example calls, if it calls any."""
    example_already_existed: bool


def start_project(*, blank: bool, force: bool, vet: Callable[[Path], object] = Path) -> Started:
    """In the current folder. Without `force` no file is replaced. `vet` sees each path before any is made."""
    scenarios = default_folder()
    home = scenarios.parent
    existed = bool(scenario_files(scenarios))
    folders = [scenarios, home / "judges", home / "agents"]
    files = {home / _SCHEMA: json.dumps(editor_schema(), indent=1) + "\n"}
    files[DEFAULT_RUNS.parent / ".gitignore"] = "*\n"
    provider = None
    if not blank and (force or not existed):  # beside a project's own scenarios it would lift their score
        keyed = configured_providers(Settings())
        provider = next((name for name in DEFAULT_MODELS if name in keyed), None)
        files |= _keyless_example(home) | (_model_example(home, provider) if provider else {})
    for path in (*folders, *files):
        vet(path)
    folders = [folder for folder in folders if not folder.is_dir()]
    files = {file: text for file, text in files.items() if force or not file.exists()}
    for folder in (*folders, *(file.parent for file in files)):
        folder.mkdir(parents=True, exist_ok=True)
    for file, text in files.items():
        write_atomically(file, text.encode())
    return Started(list(map(str, folders)), list(map(str, files)), provider, existed)


def _keyless_example(home: Path) -> dict[Path, str]:
    """The sample dataset, with its agent in a folder of its own."""
    sample, agent = samples_dir() / "scenarios", home / "agents/help_desk.py"
    files = {agent: (sample / "agent.py").read_text(encoding="utf-8")}
    for file in sorted([*sample.glob("*.yaml"), *sample.glob("*.csv")]):
        text = file.read_text(encoding="utf-8").replace("agent.py", str(agent))
        files[home / "scenarios" / file.name] = _FOR_EDITORS + text if file.suffix == ".yaml" else text
    return files


def _model_example(home: Path, provider: str) -> dict[Path, str]:
    agent = home / "agents/triage.py"
    source = (Path(__file__).parent / "templates/triage.py.jinja").read_text(encoding="utf-8")
    template = jinja2.Template(source, keep_trailing_newline=True)
    return {
        agent: template.render(provider=provider, model=DEFAULT_MODELS[provider].partition("/")[2]),
        home / "scenarios/triage.yaml": _FOR_EDITORS + _TRIAGE % agent,
        home / "scenarios/triage.csv": _TICKETS,
    }
