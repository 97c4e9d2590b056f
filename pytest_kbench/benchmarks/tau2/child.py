"""Runs the official tau2, one conversation after another, speaking JSON lines with `episode.py`.

Started as a script by tau2's own interpreter. tau2 calls every model through litellm: the agent, the user
simulator and the judge. A stand-in hands those calls to the parent, and all the rest is tau2's own.
"""

import importlib.util
import json
import os
import sys
import traceback
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn


class _ConversationLeft(BaseException):
    """The parent has left this conversation. The argument is its next request."""


class _Parent:
    def __init__(self) -> None:
        self._pipe = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # the library prints
        self.orchestrator: Any = None
        self.told = 0

    def exchange(self, message: dict[str, Any]) -> Any:
        print(json.dumps(message), file=self._pipe, flush=True)
        return json.loads(sys.stdin.readline() or sys.exit(0))

    def news(self) -> list[dict[str, Any]]:
        """The messages that the parent has not seen yet."""
        new, self.told = self.orchestrator.trajectory[self.told :], len(self.orchestrator.trajectory)
        return [message.model_dump(mode="json") for message in new]

    def completion(self, *, model: str, messages: Any, tools: Any = None, **more: Any) -> SimpleNamespace:
        role = model if model in ("agent", "simulator") else "judge"
        call = {"messages": messages, "tools": tools or [], "temperature": more.get("temperature")}
        reply = self.exchange({"role": role, **call, "news": self.news()})
        if "content" not in reply:
            raise _ConversationLeft(reply)
        calls = [
            SimpleNamespace(id=call["id"], function=SimpleNamespace(**call["function"]))
            for call in reply.get("tool_calls", ())
        ]
        message = SimpleNamespace(role="assistant", content=reply["content"], tool_calls=calls)
        choice = SimpleNamespace(message=message, finish_reason="stop")
        return SimpleNamespace(model=model, choices=[choice], get=lambda key: None, to_dict=dict)


def _replace_litellm(parent: _Parent) -> None:
    litellm = ModuleType("litellm")
    vars(litellm).update(
        completion=parent.completion,
        completion_cost=lambda **_: None,
        disable_cache=lambda: None,
        **dict.fromkeys(("Cache", "ModelResponse", "Usage"), object),
    )
    for name in ("", ".main", ".caching", ".caching.caching"):
        sys.modules[f"litellm{name}"] = litellm


def _describe(domain: str, split: str, retrieval: str | None) -> dict[str, Any]:
    from tau2 import runner
    from tau2.utils import utils

    info = runner.get_options()
    domains = [name for name in info.domains if name in info.task_sets]
    about = {"version": utils.get_tau2_version(), "data": str(utils.DATA_DIR), "domains": domains}
    if domain not in domains:
        return about
    about["splits"] = splits = list(runner.load_task_splits(domain) or ["base"])
    if split not in splits:
        return about
    tasks = runner.get_tasks(domain, split)
    if tasks:  # so that a missing database or extra shows before the first trial
        _build(domain, tasks[0], retrieval)
    return about | {"tasks": [task.model_dump(mode="json") for task in tasks]}


def _build(domain: str, task: Any, retrieval: str | None, **limits: int) -> tuple[Any, Any]:
    from tau2.data_model.simulation import TextRunConfig
    from tau2.runner import build

    config = TextRunConfig(
        domain=domain, llm_agent="agent", llm_user="simulator", retrieval_config=retrieval, **limits
    )
    return build.build_orchestrator(config, task), build._build_env_kwargs(config, task) or None


def _converse(parent: _Parent, task: dict[str, Any], **setting: Any) -> dict[str, Any]:
    from tau2.data_model.tasks import Task
    from tau2.runner import run_simulation

    parent.told = 0
    parent.orchestrator, env_kwargs = _build(task=Task.model_validate(task), **setting)
    simulation = run_simulation(parent.orchestrator, env_kwargs=env_kwargs)
    return {"simulation": simulation.model_dump(mode="json"), "news": parent.news()}


def _serve() -> NoReturn:
    parent = _Parent()
    if not importlib.util.find_spec("tau2"):  # else one of its dependencies would be named
        raise ModuleNotFoundError("No module named 'tau2'")
    _replace_litellm(parent)
    from loguru import logger

    logger.remove()
    import tau2.runner  # noqa: F401

    request = parent.exchange({"ready": True})
    while True:
        try:
            reply = _converse(parent, **request) if "task" in request else _describe(**request)
        except _ConversationLeft as abandoned:
            (request,) = abandoned.args
            continue
        except Exception as error:
            reply = {"error": traceback.format_exception_only(error)[-1].strip()}
        request = parent.exchange(reply)


if __name__ == "__main__":
    _serve()
