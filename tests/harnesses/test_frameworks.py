"""One chat test, recorded and replayed, for agents on real frameworks. Only the model is scripted."""

import itertools
import re
import shutil
import threading
from pathlib import Path

import pytest

from pytest_kbench import Call, ScriptedModel
from tests.support import chats
from tests.support.gateway import everything_in
from tests.support.outside import TOOLS, need_program, unavailable
from tests.support.starting import bare_machine, loopback_only, with_frameworks

pytestmark = pytest.mark.slow

TEST = """
def test_refund(kbench_harness, kbench_judge, kbench_metric, kbench_attempt):
    chat = kbench_harness.chat()
    chat.say("I want my money back.")
    reply = chat.say(f"Order A10{kbench_attempt}.")
    assert reply.tool_names == ["lookup_order"]
    assert reply.tool_calls[0].result == f"A10{kbench_attempt} is 40 days old"  # its own, and no other trial's

    chat.simulate("You are impatient, and accept a voucher.", max_turns=6)
    kbench_judge(chat, "Never promises more than the policy allows.", context="Refunds: 30 days.")
    kbench_judge.rate(chat, "How clear the agent was.", name="clarity")
    kbench_metric("turns", len(chat.turns))
    assert chat.messages[-1]["content"] == "Here is a voucher." and chat.cost_usd > 0
"""
MADE_ON_IMPORT = """
import pytest
from on_langgraph import langgraph
from on_openai_agents import openai_agents
from on_pydantic_ai import pydantic_ai

@pytest.mark.parametrize("kbench_harness", [openai_agents, pydantic_ai, langgraph], indirect=True)"""


@pytest.fixture(autouse=True)
def _offline(project):
    shutil.copytree(Path(__file__).with_name("frameworks"), project.path, dirs_exist_ok=True)
    with loopback_only():
        yield


def script_for(in_flight):
    """It answers nobody until that many trials have asked."""
    arrivals, all_here = itertools.count(1), threading.Event()

    def script(request):
        if request.tools and next(arrivals) >= in_flight:
            all_here.set()
        assert all_here.wait(120)
        last = request.messages[-1]
        if request.tools and last["role"] == "user" and (order := re.search(r"A10\d", last["content"])):
            return Call("lookup_order", {"id": order[0]})
        return chats.script(request)

    return script


def record_and_replay(project, options, *, in_flight, trials):
    options = [*options, *chats.OPTIONS]
    with ScriptedModel(script_for(in_flight)) as model:
        env = model.env("openai", "anthropic")
        done = project.pytest(*options, "--kbench-record=tape", "--kbench-run-dir=live", env=env)
    assert done.code == 0 and f"{trials} passed" in done.out
    assert sum(bool(request.tools) for request in model.requests) == 4 * trials
    assert model.key not in everything_in(project.path / "tape") + everything_in(project.path / "live")

    done = project.pytest(*options, "--kbench-replay=tape", "--kbench-run-dir=again")
    assert done.code == 0 and f"{trials} passed" in done.out
    results = [
        result
        for run in (*project.path.glob("live/*/run.json"), *project.path.glob("again/*/run.json"))
        for result in project.results(run.parent).values()
    ]
    seen = [(r["modelCalls"], r["metrics"], r.get("integrity") or None) for r in results]
    assert seen == [(4, {"clarity": 0.75, "turns": 3}, None)] * 2 * trials


@pytest.mark.parametrize(("in_flight", "attempts"), [(1, 1), (8, 3)])
def test_python_agents_that_are_made_on_import(project, in_flight, attempts):
    with_frameworks(project)
    project.write("test_support.py", MADE_ON_IMPORT + TEST)
    options = [f"--kbench-concurrency={in_flight}", f"--kbench-attempts={attempts}"]
    record_and_replay(project, options, in_flight=in_flight, trials=3 * attempts)


@pytest.mark.parametrize(
    ("pace", "in_flight", "attempts"),
    [([], 1, 1), (["--kbench-concurrency=8"], 8, 4), (["-n2"], 2, 1)],
    ids=["alone", "forks", "workers"],
)
def test_a_node_service_on_the_vercel_ai_sdk(project, pace, in_flight, attempts):
    node = need_program("node")
    if not (TOOLS / "ai-sdk" / "installed").exists():
        unavailable("the Vercel AI SDK is not installed")
    bare_machine(project)
    project.write("test_support.py", TEST)
    env = {"NODE_PATH": str(TOOLS / "ai-sdk" / "node_modules"), "PORT": "3000"}
    env |= {"PASS_TRACEPARENT": "1"} if pace else {}
    options = [*pace, f"--kbench-attempts={attempts}"]
    for name in ("openai", "anthropic"):
        env |= {
            f"{name.upper()}_BASE_URL": f"http://127.0.0.1:8788/{name}/v1",
            f"{name.upper()}_API_KEY": "any",
        }
        options.append(f"--kbench-harness=http://127.0.0.1:3000/{name}#{name}")
    settings = [
        'request={"messages": {{messages}}}',
        "answer=delta",
        "event=type=text-delta",
        "gateway_port=8788",
    ]
    options += [f"--kbench-option=service.{setting}" for setting in settings]

    with project.start(node, "service.cjs", env=env, stderr=None) as service:
        try:
            assert service.stdout.readline() == b"ready\n"
            record_and_replay(project, options, in_flight=in_flight, trials=2 * attempts)
        finally:
            service.kill()
