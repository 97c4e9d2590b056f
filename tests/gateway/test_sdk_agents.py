"""Unchanged agents on the providers' own SDKs are traced in full."""

import shutil
from pathlib import Path

import pytest

from pytest_kbench.providers.scripted import Call
from tests.support.gateway import script_project, trace_of
from tests.support.outside import TOOLS, need_program, unavailable

pytestmark = pytest.mark.slow

AGENTS = """
    from unittest import mock

    def _on(module):
        name, _, how = context.instance_id.partition("-")
        with mock.patch.dict(os.environ, env):
            return Outcome(final_text=getattr(__import__(module), name)(how == "stream"))

    chat = responses = lambda: _on("on_openai")
    messages = lambda: _on("on_anthropic")
    gemini = lambda: _on("on_gemini")

    def node():
        env["NODE_PATH"] = os.environ["NODE_PATH"]
        return run("node", os.path.abspath("on_node.cjs"), context.instance_id.partition("-")[2])
"""
STEPS = [
    ["Looking.", Call("weather", {"city": "Oslo"}), Call("weather", {"city": "Łódź"})],
    Call("weather", {"city": "Rome"}),
    "Sunny all over.",
]


@pytest.mark.parametrize(
    "kinds", [("chat", "responses", "messages", "gemini"), ("node",)], ids=["python", "node"]
)
def test_calls_tools_tokens_and_cost(project, kbench_scripted_model, kinds):
    modules = TOOLS / "node-sdk" / "node_modules"
    if kinds == ("node",) and need_program("node") and not modules.is_dir():
        unavailable("OpenAI's Node SDK is not installed")
    shutil.copytree(Path(__file__).with_name("sdk_agents"), project.path, dirs_exist_ok=True)
    ids = [f"{kind}-{how}" for kind in kinds for how in ("whole", "stream")]
    options = script_project(project, AGENTS, ids)
    model = kbench_scripted_model(STEPS)

    done = project.pytest(*options, "--kbench-run-dir=run", env=model.env() | {"NODE_PATH": str(modules)})

    assert done.code == 0, done
    results = project.results()
    assert sorted(results) == sorted(ids)
    for id, result in results.items():
        assert result["finalText"].strip().endswith("Sunny all over."), id
        events = trace_of(project, result)
        assert [event["type"] for event in events] == [
            *("model_call", "tool_call", "tool_call", "tool_result", "tool_result"),
            *("model_call", "tool_call", "tool_result"),
            "model_call",
        ], id
        answers = {e["callId"]: e["message"] for e in events if e["type"] == "tool_result"}
        calls = [(e["extra"]["parameters"], answers[e["callId"]]) for e in events if e["type"] == "tool_call"]
        assert calls == [({"city": city}, f"sunny in {city}") for city in ("Oslo", "Łódź", "Rome")], id
        assert (events[0]["message"], events[-1]["message"]) == ("Looking.", "Sunny all over."), id
        assert events[0]["extra"]["latencyMs"] >= 0 and events[0]["extra"]["usage"]["inputTokens"] == 1000
        usage = result["usage"]
        tokens = [usage[f"{kind}Tokens"] for kind in ("input", "cache", "output", "reasoning")]
        assert (tokens, usage["source"]) == ([6000, 1200, 300, 60], "gateway"), id
        if id.startswith(("chat", "node")):  # gpt-4o: $2.50, $1.25 cached and $10 for a million
            assert usage["costUsd"] == pytest.approx((4800 * 2.5 + 1200 * 1.25 + 300 * 10) / 1e6)
        assert usage["costUsd"] > 0
    assert model.billed.input_tokens == 6000 * len(ids)
