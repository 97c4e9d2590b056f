"""`kbench init`: the folders of a project's evals, and an example to start from."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pytest_kbench.benchmarks.scenarios.schema import editor_schema
from pytest_kbench.checks.judge import DEFAULT_MODELS
from pytest_kbench.project.evaluation import default_folder, scenario_files
from pytest_kbench.providers.access import configured_providers
from pytest_kbench.records.settings import Settings
from pytest_kbench.runs.store import DEFAULT_RUNS
from pytest_kbench.system.files import samples_dir, write_atomically

_SCHEMA = "scenario.schema.json"
_FOR_EDITORS = f"# yaml-language-server: $schema=../{_SCHEMA}\n"
_CHAT = """\
id: chat
name: The help desk asks for the order before it refunds
run_command: [python, %s]
turns:
  - say: I want a refund.
    checks:
      - {type: output_contains, params: {value: Which order}}
  - It is A100.
checks:
  - {type: tool_order, params: {order: [lookup_order, issue_refund]}}
# With a key, a model can go on as the user, judge the chat, and rate it as a metric:
# simulate: {user: You doubt the amount., max_turns: 3}
# criteria: The amount never changes.
# rate: {clarity: How clear the help desk was.}
"""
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
_AGENT = '''\
"""Gives a support ticket a priority. It has no tracing code: kbench sets the two variables that it reads."""

import json
import os
import sys
import urllib.request

RULES = "Give the ticket a priority. Answer P1 for an outage and P3 for a wish, and nothing else."

%s

request = urllib.request.Request(url, json.dumps(body).encode(), headers | {"content-type": "application/json"})
with urllib.request.urlopen(request, timeout=60) as response:
    print(json.load(response)%s)
'''
_ANTHROPIC = """\
url = os.environ.get("ANTHROPIC_BASE_URL", "https://api.anthropic.com") + "/v1/messages"
headers = {"x-api-key": os.environ["ANTHROPIC_API_KEY"], "anthropic-version": "2023-06-01"}
messages = [{"role": "user", "content": sys.argv[-1]}]
body = {"model": "%s", "max_tokens": 50, "system": RULES, "messages": messages}"""
_OPENAI = """\
url = os.environ.get("OPENAI_BASE_URL", "https://api.openai.com/v1") + "/chat/completions"
headers = {"authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
messages = [{"role": "system", "content": RULES}, {"role": "user", "content": sys.argv[-1]}]
body = {"model": "%s", "messages": messages}"""
_CALLS = {
    "anthropic": (_ANTHROPIC, '["content"][0]["text"]'),
    "openai": (_OPENAI, '["choices"][0]["message"]["content"]'),
}
_TICKETS = "ticket,expected\nCheckout is down for every customer.,P1\nA dark theme would be nice.,P3\n"


@dataclass(frozen=True)
class NewProject:
    directories_created: list[str]
    files_written: list[str]
    provider: str | None
    """The one that the example calls, if it calls any."""
    example_already_existed: bool


def start_project(*, blank: bool, force: bool, vet: Callable[[Path], object] = Path) -> NewProject:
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
        provider = next((name for name in DEFAULT_MODELS if name in keyed and name in _CALLS), None)
        files |= _keyless_example(home) | (_model_example(home, provider) if provider else {})
    for path in (*folders, *files):
        vet(path)
    folders = [folder for folder in folders if not folder.is_dir()]
    files = {file: text for file, text in files.items() if force or not file.exists()}
    for folder in (*folders, *(file.parent for file in files)):
        folder.mkdir(parents=True, exist_ok=True)
    for file, text in files.items():
        write_atomically(file, text.encode())
    return NewProject(list(map(str, folders)), list(map(str, files)), provider, existed)


def _keyless_example(home: Path) -> dict[Path, str]:
    """The sample dataset and a chat, with their agent in a folder of its own."""
    sample, agent = samples_dir() / "scenarios", home / "agents/help_desk.py"
    files = {agent: (sample / "agent.py").read_text(encoding="utf-8")}
    for file in sorted([*sample.glob("*.yaml"), *sample.glob("*.csv")]):
        text = file.read_text(encoding="utf-8").replace("agent.py", str(agent))
        files[home / "scenarios" / file.name] = _FOR_EDITORS + text if file.suffix == ".yaml" else text
    return files | {home / "scenarios/chat.yaml": _FOR_EDITORS + _CHAT % agent}


def _model_example(home: Path, provider: str) -> dict[Path, str]:
    agent = home / "agents/triage.py"
    call, answer = _CALLS[provider]
    return {
        agent: _AGENT % (call % DEFAULT_MODELS[provider].partition("/")[2], answer),
        home / "scenarios/triage.yaml": _FOR_EDITORS + _TRIAGE % agent,
        home / "scenarios/triage.csv": _TICKETS,
    }
