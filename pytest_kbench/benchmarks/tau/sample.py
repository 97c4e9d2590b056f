"""The `sample` domain: a tool library's lending desk, with scripted users. It needs no model."""

import inspect
import json
from collections.abc import Mapping
from datetime import date, timedelta
from pathlib import Path
from typing import Any

from pytest_kbench.benchmarks.tau.episode import RESPOND, STOP, Opening, Reaction

_TRANSFER = "transfer_to_human_agents"


class Desk:
    """Each public method is a tool, and its docstring is the description. Tools do not enforce the policy."""

    def __init__(self, folder: Path) -> None:
        self.data = json.loads((folder / "database.json").read_bytes())

    def find_member(self, email: str) -> object:
        """Get a member, with loans and fees, by email address."""
        for id, member in self.data["members"].items():
            if member["email"] == email.lower():
                loans = {key: loan for key, loan in self.data["loans"].items() if loan["member_id"] == id}
                return {"member_id": id, **member, "loans": loans}
        raise KeyError(email)

    def list_items(self) -> object:
        """List all items with their status and daily late fee."""
        return self.data["items"]

    def renew_loan(self, loan_id: str) -> object:
        """Move a loan's due date by seven days."""
        loan = self.data["loans"][loan_id]
        loan["due"] = str(date.fromisoformat(loan["due"]) + timedelta(days=7))
        loan["renewals"] += 1
        return loan

    def reserve_item(self, member_id: str, item_id: str) -> object:
        """Reserve an item for a member."""
        item = self.data["items"][item_id]
        item["reserved_by"] = self.data["members"][member_id] and member_id
        return item

    def cancel_reservation(self, item_id: str) -> object:
        """Remove the reservation from an item."""
        item = self.data["items"][item_id]
        item["reserved_by"] = None
        return item

    def pay_fees(self, member_id: str) -> object:
        """Charge all of a member's open fees to the card on file."""
        member = self.data["members"][member_id]
        charged, member["fees"] = member["fees"], 0
        return {"charged": charged}

    def transfer_to_human_agents(self, summary: str) -> object:
        """Hand the member over to a volunteer. This ends the conversation."""
        return "Transferred."


_TOOLS = {name: tool for name, tool in vars(Desk).items() if not name.startswith("_")}


class SampleEnvironment:
    def __init__(self, folder: Path, task: Mapping[str, Any]) -> None:
        self._folder = folder
        self._task = task
        self._desk = Desk(folder)
        self._lines = iter(task["user"])
        self._said: list[str] = []

    def reset(self) -> Opening:
        policy = (self._folder / "policy.md").read_text(encoding="utf-8")
        tools = [_described(name) for name in _TOOLS]
        return Opening(policy, tools, next(self._lines), self._task["actions"], self._task["outputs"])

    def step(self, name: str, arguments: Mapping[str, Any]) -> Reaction:
        if name == RESPOND:
            self._said.append(arguments["content"].lower().replace(",", ""))
            observation = next(self._lines, STOP)
        else:
            observation = _call(self._desk, name, arguments)
        return (
            self._graded(observation) if observation == STOP or name == _TRANSFER else Reaction(observation)
        )

    def _graded(self, observation: str) -> Reaction:
        """The official rule: the database equals the answer's, and each required output was said."""
        expected = Desk(self._folder)
        for action in self._task["actions"]:
            _call(expected, action["name"], action["kwargs"])
        outputs = {
            output: any(output.lower() in text for text in self._said) for output in self._task["outputs"]
        }
        right_data = self._desk.data == expected.data
        reward = float(right_data and all(outputs.values()))
        reward_info = {"reward": reward, "info": {"r_actions": right_data, "outputs": outputs}}
        return Reaction(observation, True, reward, {"task": self._task, "reward_info": reward_info})


def _call(desk: Desk, name: str, arguments: Mapping[str, Any]) -> str:
    if name not in _TOOLS:
        return f"Unknown action {name}"
    try:
        return json.dumps(_TOOLS[name](desk, **arguments))
    except KeyError as error:
        return f"Error: {error} not found"
    except (TypeError, AttributeError) as error:
        return f"Error: {error}"


def _described(name: str) -> dict[str, Any]:
    names = list(inspect.signature(_TOOLS[name]).parameters)[1:]
    schema = {"type": "object", "properties": {each: {"type": "string"} for each in names}, "required": names}
    return {
        "type": "function",
        "function": {"name": name, "description": _TOOLS[name].__doc__, "parameters": schema},
    }
