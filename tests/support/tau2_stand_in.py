"""The part of tau2's interface that we use, around one toy domain. `install` makes it importable as tau2.

The tests of the official library check the same protocol, where it is installed.
"""

import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

DATA_DIR = Path(__file__).parent / "data"
logger = SimpleNamespace(remove=lambda: None)
TextRunConfig = SimpleNamespace
_MODULES = "runner runner.build utils utils.utils data_model data_model.simulation data_model.tasks"


def install(folder):
    """Into a folder for PYTHONPATH."""
    folder.mkdir()
    (folder / "loguru.py").write_text("from tau2 import logger")
    (folder / "tau2.py").write_text(Path(__file__).read_text())


class Dumped(dict):
    def model_dump(self, mode):
        return dict(self)


Task = SimpleNamespace(model_validate=Dumped)


def get_tau2_version():
    return "0.0"


def get_options():
    return SimpleNamespace(domains=["mock", "retail"], task_sets=["mock", "retail"])


def load_task_splits(domain):
    return None


def get_tasks(domain, split):
    if domain == "retail":
        raise FileNotFoundError("retail/tasks.json")
    power = {"requestor": "assistant", "name": "power_on", "arguments": {}}
    press = {"requestor": "user", "name": "press_switch", "arguments": {}}
    plain = {"actions": [power, press], "reward_basis": ["DB"], "nl_assertions": None}
    judged = {"actions": [power], "reward_basis": ["DB", "NL_ASSERTION"], "nl_assertions": ["It was polite"]}
    return [Dumped(id="lamp", evaluation_criteria=plain), Dumped(id="polite", evaluation_criteria=judged)]


def _build_env_kwargs(config, task):
    return {}


def build_orchestrator(config, task):
    greeting = Dumped(role="assistant", content="Hi!", tool_calls=None)
    return SimpleNamespace(config=config, task=task, trajectory=[greeting], done=set())


def _speak(talk, role):
    from litellm import completion

    seen = [{"role": "system", "content": f"{role} of {talk.task['id']}"}]
    for one in talk.trajectory:
        if one["role"] == "tool":
            seen += [{"role": "tool", "content": one["content"], "tool_call_id": one["id"]}] * (
                one["requestor"] == role
            )
        elif one["role"] == role:
            calls = [
                {**call, "type": "function", "function": {"name": call["name"], "arguments": "{}"}}
                for call in one["tool_calls"] or ()
            ]
            seen.append({"role": "assistant", "content": one["content"], "tool_calls": calls or None})
        elif not one["tool_calls"]:
            seen.append({"role": "user", "content": one["content"]})
    model, tool = (talk.config.llm_user, "press_switch") if role == "user" else ("agent", "power_on")
    tools = [{"type": "function", "function": {"name": tool}}]
    reply = completion(model=model, messages=seen, tools=tools, temperature=0.0).choices[0].message
    calls = [
        {"id": call.id, "name": call.function.name, "arguments": json.loads(call.function.arguments)}
        for call in reply.tool_calls
    ]
    assert calls or reply.content.strip().encode(), "a message must have content or tool calls"
    talk.trajectory.append(Dumped(role=role, content=reply.content, tool_calls=calls or None))
    for call in calls:
        time.sleep(600 * (call["name"] == "hang"))
        talk.done |= {call["name"]} & {tool}
        result = {"id": call["id"], "content": str(os.getpid()), "error": call["name"] != tool}
        talk.trajectory.append(Dumped(role="tool", requestor=role, **result))
    return calls, reply.content


def run_simulation(talk, env_kwargs):
    from litellm import completion

    print("the library prints")
    role, criteria = "user", talk.task["evaluation_criteria"]
    for _ in range(talk.config.max_steps):
        calls, text = _speak(talk, role)
        if role == "user" and not calls and "###STOP###" in text:
            break
        role = role if calls else {"user": "assistant", "assistant": "user"}[role]
    else:
        return Dumped(termination_reason="max_steps", reward_info={"reward": 0.0})
    info = dict.fromkeys(("env_assertions", "action_checks", "communicate_checks", "nl_assertions"))
    info["db_check"] = {"db_match": talk.done == {action["name"] for action in criteria["actions"]}}
    if criteria["nl_assertions"]:
        reply = completion(model="gpt-4.1", messages=[{"role": "user", "content": "judge"}])
        info["nl_assertions"] = [
            {"nl_assertion": one["expectedOutcome"], "met": one["metExpectation"], "justification": "so"}
            for one in json.loads(reply.choices[0].message.content)["results"]
        ]
    met = {
        "DB": info["db_check"]["db_match"],
        "NL_ASSERTION": all(n["met"] for n in info["nl_assertions"] or ()),
    }
    parts = {part: float(met[part]) for part in criteria["reward_basis"]}
    info |= {"reward": min(parts.values()), "reward_breakdown": parts}
    return Dumped(termination_reason="user_stop", reward_info=info)


if __name__ == "tau2":
    __path__ = []
    for name in _MODULES.split():
        sys.modules[f"tau2.{name}"] = globals()[name.rpartition(".")[2]] = sys.modules[__name__]
