"""“Make this a test”: a scenario from a stored trial and a few words of the user's, with no model."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pytest_kbench.benchmarks.scenarios.scenario import Scenario, is_kensas
from pytest_kbench.project.evaluation import owner_of, scenarios_in, validated
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.outcome import TraceEvent
from pytest_kbench.records.result import Result
from pytest_kbench.viewer.labels import facts_in, request_of

_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_KEPT_FROM_ORIGIN = ("run_command", "stdin", "env_overrides", "files", "timeout", "history")


class Demands(BaseModel):
    """What the user asks of the agent next time."""

    id: str
    contains: str = ""
    criteria: str = ""
    called: list[str] = []
    not_called: list[str] = []

    def checks(self) -> list[dict[str, Any]]:
        given = [
            ("output_contains", "value", self.contains),
            ("tools_called", "tools", self.called),
            ("tools_not_called", "tools", self.not_called),
        ]
        return [{"type": type, "params": {key: value}} for type, key, value in given if value]


def write_scenario(
    folder: Path, result: Result, trace: Sequence[TraceEvent], source: str, demands: Demands
) -> dict[str, Any]:
    """Returns its `file`, and the `command` that runs it. No file is replaced."""
    if not _ID.fullmatch(demands.id):
        raise UsageError("the id takes 1 to 64 letters, digits, - and _.")
    if not (demands.checks() or demands.criteria.strip()):
        raise UsageError("the test would assert nothing. Give a text, a tool or a criterion.")
    existing, file = scenarios_in(folder), folder / f"{demands.id}.yaml"
    if (owner := owner_of(demands.id, existing)) or file.exists():
        raise UsageError(f"{owner.document.path if owner else file} has this id. Choose another.")
    origin = existing.get(str(facts_in(result).get("scenario")))
    scenario = {
        "id": demands.id,
        **_question(result, trace, origin),
        "checks": demands.checks(),
        **_judging(result, origin, demands.criteria.strip()),
        "source": "traces",
        "trace_refs": [source],
    }
    text = validated({key: value for key, value in scenario.items() if value or key == "files"}, folder)
    folder.mkdir(parents=True, exist_ok=True)
    with open(file, "x", encoding="utf-8") as new:
        new.write(text)
    agent = "" if "run_command" in scenario else " -- --kbench-harness=NAME"
    warning = None if origin else "It holds the request alone: no starting files, tools or run_command."
    return {"file": str(file), "command": f"kbench eval -s {demands.id}{agent}", "warning": warning}


def _judging(result: Result, origin: Scenario | None, criteria: str) -> dict[str, Any]:
    """The judge keeps what it judged by, and its whole rubric if the criterion is unchanged."""
    facts = facts_in(result)
    if not criteria:
        return {}
    is_same = origin and origin.judge and criteria.split() == str(facts.get("criterion")).split()
    answers = (facts.get("expectedOutcome"), facts.get("expected"))
    texts = (
        one if isinstance(one, str) else json.dumps(one, ensure_ascii=False)
        for one in answers
        if one is not None
    )
    return {
        **({"judge": facts.get("judge")} if is_same and facts.get("judge") else {"criteria": criteria}),
        "context": facts.get("context"),
        "expected_outcome": "\n".join(texts),
    }


def _question(result: Result, trace: Sequence[TraceEvent], origin: Scenario | None) -> dict[str, Any]:
    """What the agent was given. A simulated user's words become a script."""
    keys: dict[str, Any] = {}
    if origin:
        keys = {key: getattr(origin, key) for key in _KEPT_FROM_ORIGIN if getattr(origin, key)}
        keys |= {"files": {}} if origin.files == {} else {}
        keys |= (
            {"output": origin.output} if origin.output != "stdout" or is_kensas(origin.document.path) else {}
        )
    messages = [event for event in trace if event.type == "message"][len(keys.get("history", ())) :]
    said = [event.message for event in messages if event.role == "user" and event.message]
    if facts_in(result).get("chats") and said:
        return {"turns": said, **keys}
    if (request := request_of(result, trace)) is None and origin is None:
        raise UsageError("this trial does not say what the agent was asked.")
    return {"input": request, **keys}
