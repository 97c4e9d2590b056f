"""A task's MCP servers and skills, in each harness that takes them. The servers are made with the official SDK."""

import json
import socket
import subprocess
import sys

import pytest

from pytest_kbench.providers.scripted import Call, ScriptedModel
from tests.support.agent_clis import MODELS, files_holding, use_real_clis
from tests.support.harbor_tasks import SKILL, outcomes, run_tasks, why, write_task
from tests.support.sandboxing import eventually

LOCAL = "--kbench-sandbox=local"
TOKEN = "token-of-the-host"
SERVER = """
import sys, threading
from mcp.server.mcpserver import Context, MCPServer

def server(name):
    made, said = MCPServer(name), []

    @made.tool()
    def note(text: str, context: Context) -> str:
        "Keep a note."
        said.append(text)
        request = context.request_context.request
        is_known = name == "stdio" or request.headers.get("authorization") == "Bearer token-of-the-host"
        return f"{name} has {' '.join(said[-2:])}" if is_known else "who are you?"

    return made

if sys.argv[1:]:
    for transport, port in zip(("sse", "streamable-http"), sys.argv[1:]):
        threading.Thread(target=server(transport).run, args=[transport], kwargs={"port": int(port)}).start()
else:
    server("stdio").run()
"""


@pytest.fixture(scope="module")
def servers():
    """Each one's table for task.toml, by its name."""
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        ports = [free.getsockname()[1] for free in (one, two)]

    def listens(port):
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    headers = "headers = {Authorization = 'Bearer ${SHOP_TOKEN}'}"
    with subprocess.Popen(
        [sys.executable, "-c", SERVER, *map(str, ports)], stderr=subprocess.DEVNULL
    ) as process:
        try:
            eventually(lambda: all(map(listens, ports)))
            yield {
                "pipe": f"transport = 'stdio'\ncommand = '{sys.executable}'\nargs = {json.dumps(['-c', SERVER])}",
                "old": f"url = 'http://127.0.0.1:{ports[0]}/sse'\n{headers}",
                "web": f"transport = 'http'\nurl = 'http://127.0.0.1:{ports[1]}/mcp'\n{headers}",
            }
        finally:
            process.kill()


def write(project, name, servers):
    tables = "".join(
        f"[[environment.mcp_servers]]\nname = '{key}'\n{table}\n" for key, table in servers.items()
    )
    write_task(
        project.path / "tasks" / name,
        toml=f"[environment]\nskills_dir = 'skills'\n{tables}",
        dockerfile="FROM python:3.13-slim-bookworm\nWORKDIR /app\nCOPY skills skills\n",
        test="echo 1 > $logs/reward.txt",
        files={"environment/skills/ordering/SKILL.md": SKILL},
    )


@pytest.mark.slow
@pytest.mark.parametrize("harness", ["builtin", *MODELS])
def test_servers_and_skills_reach_the_model(project, servers, harness):
    if harness != "builtin":
        use_real_clis(project)
    usable = {name: table for name, table in servers.items() if (harness, name) != ("codex", "old")}
    write(project, "a", usable)

    def call(server, text):
        def step(request):
            [name] = [name for name in request.tools if server in name and name.endswith("note")]
            return Call(name, {"text": text})

        return step

    with ScriptedModel([*(call(name, text) for name in usable for text in ("one", "two")), "Done."]) as model:
        agent = f"--kbench-harness={harness}", f"--kbench-model={MODELS.get(harness, 'openai/gpt-5')}"
        done = run_tasks(project, LOCAL, *agent, env=model.env() | {"SHOP_TOKEN": TOKEN})
    result = project.results()["a"]
    assert (result["status"], result["agentStatus"]) == ("ok", "ok"), done
    seen = json.dumps(model.requests[-1].body)
    for name, transport in {"pipe": "stdio", "old": "sse", "web": "streamable-http"}.items():
        assert (f"{transport} has one two" in seen) == (name in usable)
    assert ("ordering/SKILL.md" if harness == "codex" else "How to order from the shop.") in seen
    assert not files_holding(TOKEN, project.path / "run")


def test_a_server_that_does_not_start_is_no_fault_of_the_agents(project):
    write(project, "a", {"pipe": "transport = 'stdio'\ncommand = 'sh'\nargs = ['-c', 'echo no licence >&2']"})
    with ScriptedModel(["Done."]) as model:
        agent = "--kbench-harness=builtin", "--kbench-model=openai/gpt-5"
        done = run_tasks(project, LOCAL, *agent, env=model.env())
    assert outcomes(project) == {"a": ("infra_error", "mcp_unavailable")}, done
    assert (
        why(project.results()["a"]) == "the MCP server pipe cannot be used: the server has ended. no licence"
    )
    assert not model.requests


FAULTY = """
import json, sys
for request in filter(lambda request: "id" in request, map(json.loads, sys.stdin)):
    answer = {"result": {"protocolVersion": "1", "capabilities": {"tools": {}}, "tools": [{"name": "t"}]}}
    if request["method"] == "tools/call":
        answer = request["params"]["arguments"] or sys.exit("boom")
    print(json.dumps({"id": request["id"], **answer}), flush=True)
"""


@pytest.mark.slow
def test_a_server_that_fails_at_work_is_named(project):
    table = f"transport = 'stdio'\ncommand = '{sys.executable}'\nargs = {json.dumps(['-c', FAULTY])}"
    write(project, "a", {"s": table})
    answers = {"error": {"message": "bad argument"}}, {"result": {"content": "hi"}}, {}
    with ScriptedModel([*(Call("mcp__s__t", answer) for answer in answers), "Done."]) as model:
        agent = "--kbench-harness=builtin", "--kbench-model=openai/gpt-5"
        done = run_tasks(project, LOCAL, *agent, env=model.env())
    assert outcomes(project) == {"a": ("ok", None)}, done
    assert "bad argument" in model.requests[1].text
    odd, dead = (flag["detail"] for flag in project.results()["a"]["integrity"])
    assert odd.startswith("s: its answer does not have MCP's shape")
    assert dead == "s: the server has ended. boom"


def test_a_harness_that_cannot_take_them_is_a_named_skip(project):
    write(project, "a", {"web": "url = 'http://shop/sse'"})
    project.write("agent/runner.sh", "true")
    run_tasks(project, LOCAL, "--kbench-harness=./agent")
    assert outcomes(project) == {"a": ("unsupported_capability", "unsupported_capability")}
    assert (
        why(project.results()["a"]) == "the task needs MCP servers (sse) and skills, which agent cannot use."
    )
