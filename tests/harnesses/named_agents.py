"""The real agents that we know by name. Installing them takes minutes, so only scripts/named-agents runs this."""

import re

import pytest

from pytest_kbench.providers.scripted import Call, Fault, ScriptedModel, Shell
from tests.support.agent_clis import files_holding, rows_for_a_bare_image
from tests.support.outside import TOOLS
from tests.support.toy import toy_project

pytestmark = pytest.mark.slow
INSTANCE = "sample__textkit-1"
DEFAULT_IMAGE = "docker.io/library/python:3.13-slim-bookworm"
FIX = Shell("sed s/lstrip/strip/ textkit/slug.py > /tmp/fixed && cp /tmp/fixed textkit/slug.py")
CHAT, MESSAGES, GEMINI = "openrouter/some/model", "anthropic/claude-sonnet-4-6", "gemini/gemini-2.5-pro"
MODELS = {
    "mini-swe-agent": ("openai/gpt-4.1", CHAT, MESSAGES, GEMINI),
    "opencode": ("openai/gpt-4.1", CHAT, MESSAGES, GEMINI),
    "qwen-code": ("openai/gpt-4.1", CHAT, MESSAGES),
    "claude-agent-acp": (MESSAGES,),
}
ON_ACP = [name for name in MODELS if name != "mini-swe-agent"]
CASES = [(name, "podman", models[0]) for name, models in MODELS.items()]
CASES += [(name, "bwrap", model) for name, models in MODELS.items() for model in models]


@pytest.fixture(autouse=True)
def installed(project):
    project.env["KBENCH_CACHE_DIR"] = str(TOOLS / "named-agents")


def run(project, name, server, *options, model=None):
    agent = [f"--kbench-harness={name}", f"--kbench-model={model or MODELS[name][0]}", "--kbench-run-dir=run"]
    env = server.env("openai", "anthropic", "gemini", "openrouter")
    done = project.pytest(*agent, "--kbench-network=model", *options, env=env, timeout=1800)
    assert "setting up" not in done.text and project.results(), done
    assert not files_holding(server.key, project.path / "run")
    return list(project.results().values())


def script(name, *steps):
    last = Shell("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT") if name == "mini-swe-agent" else "Fixed."
    steps = (*steps, last)
    return lambda request: steps[min(request.turn, len(steps) - 1)] if request.tools else "A side call."


@pytest.mark.parametrize(("name", "sandbox", "model"), CASES)
def test_solves_a_sample(project, name, sandbox, model, request):
    engine = request.getfixturevalue(sandbox)
    options = ["--kbench-benchmark=swe", f"--kbench-instance={INSTANCE}", f"--kbench-sandbox={sandbox}"]
    if sandbox == "podman":
        project.env |= engine.env
        options += [
            rows_for_a_bare_image(project, INSTANCE),
            f"--kbench-option=container.image={engine.bare}",
            f"--kbench-option=setup.image={DEFAULT_IMAGE}",
        ]
    look = Shell("echo found: $(command -v python3 node mini opencode qwen claude-agent-acp).")
    with ScriptedModel(script(name, look, FIX)) as server:
        [result] = run(project, name, server, *options, model=model)
    assert (result["status"], result["agentStatus"]) == ("ok", "ok"), result.get("error")
    assert re.findall(r"(?m)^diff --git a/(\S+)", result["patch"]) == ["textkit/slug.py"]
    billed = server.billed.to_json()
    assert {
        key: result["usage"][key] for key in ("inputTokens", "cacheTokens", "outputTokens")
    }.items() <= billed.items()
    seen = "\n".join(request.text for request in server.requests)
    assert "found: ." in seen if sandbox == "podman" else "/kbench-agent/setup/bin" not in seen


@pytest.mark.parametrize("name", MODELS)
def test_a_replay_needs_no_server_and_no_key(project, name, bwrap):
    options = ["--kbench-benchmark=swe", f"--kbench-instance={INSTANCE}", bwrap]
    with ScriptedModel(script(name, FIX)) as server:
        run(project, name, server, *options, "--kbench-record=tape")
    options += [f"--kbench-harness={name}", f"--kbench-model={MODELS[name][0]}", "--kbench-network=model"]
    done = project.pytest(*options, "--kbench-replay=tape", "--kbench-run-dir=again")
    assert project.statuses("again") == {INSTANCE: "ok"}, done


def test_opencode_can_search_with_no_network(project, bwrap):
    options = ["--kbench-benchmark=swe", f"--kbench-instance={INSTANCE}", bwrap]
    with ScriptedModel(script("opencode", Call("grep", {"pattern": "lstrip"}))) as server:
        run(project, "opencode", server, *options)
    assert "textkit/slug.py" in server.requests[-1].text


@pytest.mark.parametrize("name", MODELS)
def test_a_bad_key_is_a_provider_error(project, name, bwrap):
    with ScriptedModel([Fault(401)]) as server:
        [result] = run(project, name, server, *toy_project(project, ["a"]), bwrap)
    assert result["status"] == "provider_error"


@pytest.mark.parametrize("name", ON_ACP)
def test_chats(project, name, bwrap):
    test = """
        def test_chat(kbench_harness):
            chat = kbench_harness.chat()
            assert chat.say("My order is A100.").text == "Noted."
            assert chat.say("Which order is mine?").text == "A100"
    """
    project.write("test_chat.py", test)

    def reply(request):
        return re.search(r"order is (A\d+)", request.text)[1] if "Which order" in request.text else "Noted."

    with ScriptedModel(reply) as server:
        [result] = run(project, name, server, bwrap)
    assert (result["status"], result["usage"]["inputTokens"]) == ("ok", server.billed.input_tokens)


SERVER = """
import json, sys
tool = {"name": "secret_word", "description": "Gives the word.", "inputSchema": {"type": "object", "properties": {}}}
for request in map(json.loads, sys.stdin):
    answers = {
        "initialize": {"protocolVersion": "2025-03-26", "capabilities": {"tools": {}},
                       "serverInfo": {"name": "words", "version": "1"}},
        "tools/list": {"tools": [tool]},
        "tools/call": {"content": [{"type": "text", "text": "the word is zugzwang"}]},
    }
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": answers.get(request["method"], {})}), flush=True)
"""  # noqa: E501
EQUIPPED = """
import functools
from pytest_kbench.records.harness import McpServer
server = McpServer(name="words", transport="stdio", command="python3", args=(f"{HERE}/task/server.py",))
Task = functools.partial(Task, mcp_servers=[server], skills_dir=f"{HERE}/task/skills")
"""


@pytest.mark.parametrize("name", ON_ACP)
def test_gets_the_tasks_servers_and_skills(project, name, bwrap):
    project.write("task/server.py", SERVER)
    project.write(
        "task/skills/knit/SKILL.md", "---\nname: knit\ndescription: How to knit a teapot.\n---\nPurl."
    )

    def step(request):
        if request.turn or not request.tools:
            return "Done."
        return Call(
            next((tool for tool in request.tools if tool.endswith("secret_word")), "mcp__words__secret_word")
        )

    with ScriptedModel(step) as server:
        run(project, name, server, *toy_project(project, ["a"], EQUIPPED), bwrap, "--kbench-mount=task")
    seen = str([request.body for request in server.requests])
    assert ["the word is zugzwang" in seen, "How to knit a teapot." in seen] == [True, True]
