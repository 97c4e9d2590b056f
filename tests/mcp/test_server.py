"""`kbench mcp`, through the official client."""

import contextlib
import json
import os
import select
import signal
import subprocess
from pathlib import Path
from unittest import mock

import anyio
import httpx
import pytest
from mcp import Client, MCPError, StdioServerParameters

from pytest_kbench.mcp.children import Children
from pytest_kbench.mcp.server import build_server
from pytest_kbench.providers.scripted import ScriptedModel
from tests.support.project import BIN
from tests.support.scenarios import says, scenario, shell, verdict
from tests.support.starting import bare_machine

POLITE = "criterion: It is polite.\npass: Courteous.\nfail: Curt.\n"


@pytest.fixture(autouse=True)
def _bare(project):
    bare_machine(project)


@contextlib.contextmanager
def http_server(project):
    with project.start("kbench", "mcp", "--http", "--port=0", stdout=subprocess.DEVNULL) as process:
        try:
            yield process, process.stderr.readline().decode().split()[-1]
        finally:
            process.terminate()


def converse(project, transport, conversation, **options):
    async def connected(server):
        async with Client(server, cache=None, **options) as client:
            await conversation(Session(client))

    if transport == "in process":
        with contextlib.chdir(project.path), mock.patch.dict(os.environ, project.env, clear=True):
            anyio.run(connected, build_server(Children()))
    elif transport == "stdio":
        arguments = ["mcp", f"--project={project.path}"]
        anyio.run(
            connected, StdioServerParameters(command=str(BIN / "kbench"), args=arguments, env=project.env)
        )
    else:
        with http_server(project) as (_, url):
            anyio.run(connected, url)


class Session:
    def __init__(self, client):
        self.client, self.progress = client, []

    async def call(self, tool, **arguments):
        async def note(done, total, message):
            self.progress.append((done, total))

        self.progress = []
        result = await self.client.call_tool(tool, arguments, progress_callback=note)
        assert not result.is_error, result
        assert json.loads(result.content[0].text) == result.structured_content
        return result.structured_content

    async def code(self, tool, **arguments):
        answer = await self.call(tool, **arguments)
        assert answer.keys() == {"error", "code", "hint"}, answer
        assert "OUTSIDE" not in answer["error"]
        return answer["code"]

    async def read(self, uri):
        (content,) = (await self.client.read_resource(uri)).contents
        assert content.mime_type == "application/json"
        return json.loads(content.text)

    async def refused(self, uri):
        with pytest.raises(MCPError) as caught:
            await self.client.read_resource(uri)
        return caught.value.error.data["code"]


# Clients speak either the protocol with a handshake or the later one without.
@pytest.mark.slow
@pytest.mark.parametrize(("transport", "mode"), [("stdio", "legacy"), ("http", "auto")])
def test_a_client_calls_every_tool_and_reads_every_resource(project, transport, mode):
    async def conversation(session):
        client = session.client
        tools = {tool.name for tool in (await client.list_tools()).tools}
        assert tools == {
            "init",
            "doctor",
            "run",
            "judge",
            "eval",
            "report",
            "compare",
            "analyze",
            "import_traces",
            "export",
        }
        listed = (await client.list_resources()).resources
        assert len(listed) + len((await client.list_resource_templates()).resource_templates) == 8
        assert [await session.read(str(resource.uri)) for resource in listed] == [[], [], []]

        assert "evals/scenarios/refund.yaml" in (await session.call("init"))["files_written"]
        assert (await session.call("doctor"))["ready"]
        ran = await session.call("run", scenario_ids=["status"], timeout=200)
        assert (ran["total"], ran["completed"], ran["passed"], ran["exit_code"]) == (2, 2, 2, 0)
        assert session.progress[-1] == (2, 2)

        project.write(".env", "\n".join(f"{name}={value}" for name, value in model.env("openai").items()))
        project.write("evals/judges/polite.yaml", POLITE)
        secret = {"SHOP_TOKEN": "a-long-secret"}
        scenario(project, "kind", shell("echo please"), judge="polite", env_overrides=secret)
        scenario(project, "grüß dich", shell(r"printf 'no\377'"), says("yes"))
        evaluated = await session.call("eval", model="openai/strict")
        assert [evaluated[key] for key in ("total", "passed", "failed", "errored")] == [8, 7, 1, 0]
        assert session.progress == sorted(set(session.progress)) and session.progress[-1] == (8, 8)
        assert evaluated["failed_scenarios"] == ["grüß dich"] and model.requests[-1].model == "strict"
        assert Path(evaluated["html_report"]).read_text().lower().startswith("<!doctype html")
        assert len(json.dumps(evaluated)) < 2000
        failure = await session.read(evaluated["failures"][0]["trace_uri"])
        assert failure["result"]["finalText"].startswith("no")
        flagged = (await session.call("analyze"))["flagged_traces"]
        assert (flagged[0]["trace_id"], flagged[0]["flag"]) == ("grüß dich", "failed")

        scenario(project, "grüß dich", shell(r"printf 'no\377'"), says("no"))
        judged = await session.call("judge", run_id=evaluated["run_id"])
        assert (judged["passed"], judged["derived_from"]) == (8, evaluated["run_id"])
        assert [change["after"] for change in judged["changed"]] == ["ok"] and session.progress[-1] == (8, 8)
        report = await session.call("report")
        assert (report["run_id"], report["passed"]) == (judged["run_id"], 8) and "100%" in report["content"]
        assert (await session.call("analyze", trace_dir=".kbench/runs"))["trace_count"] == 2 + 8

        ids = [run["id"] for run in await session.read("kbench://runs")]
        assert ids == [judged["run_id"], evaluated["run_id"], ran["run_id"]]
        assert (await session.read(ran["manifest_uri"]))["runs"][0]["timeoutS"] == 200
        assert [one["instanceId"] for one in await session.read(ran["results_uri"])] == [
            "status-1",
            "status-2",
        ]
        second = await session.read(f"{ran['manifest_uri']}/trace/status/1")
        assert second["result"]["instanceId"] == "status-2"
        assert [event["toolName"] for event in second["events"] if event["type"] == "tool_call"] == [
            "lookup_order"
        ]
        assert len(await session.read("kbench://scenarios")) == 7
        assert (await session.read("kbench://scenarios/kind"))["env_overrides"] == {
            "SHOP_TOKEN": "[redacted]"
        }
        assert await session.read("kbench://judges") == ["polite"]
        assert (await session.read("kbench://judges/polite"))["fail_definition"] == "Curt."
        assert await session.refused(f"{ran['manifest_uri']}/trace/status/2") == "scenario_not_found"

    with ScriptedModel([verdict("pass")]) as model:
        converse(project, transport, conversation, mode=mode)


@pytest.mark.slow
def test_a_client_samples_caches_gates_and_compares(project):
    async def conversation(session):
        await session.call("init")
        first = await session.call("run", options={"concurrency": 2, "min_metric": ["step_efficiency=1"]})
        assert (first["passed"], first["exit_code"], first["metrics"]["step_efficiency"]["mean"]) == (8, 0, 1)

        paid = len(model.requests)
        for _ in range(2):
            await session.call("run", scenario_ids=["triage"], options={"cache": "tape", "attempts": 2})
        assert len(model.requests) == paid + 4
        assert (await session.call("run", options={"sample": 2}))["total"] == 2

        project.write("evals/agents/help_desk.py", "print('No.')")
        worse = await session.call("eval", options={"baseline": first["run_id"], "sequential": True})
        assert worse["exit_code"] == 1 and "gate FAILED" in worse["gate"]
        (comparison,) = (await session.call("compare", before=first["run_id"]))["comparisons"]
        assert len(comparison["broken"]) == 6
        assert "FAILED" in (await session.call("report", baseline=first["run_id"]))["content"].upper()

    with ScriptedModel(lambda request: "P1" if "down" in request.text else "P3") as model:
        project.env |= model.env("openai")
        converse(project, "in process", conversation)


def test_a_client_imports_chats_and_exports_their_trials(project):
    chat = [{"role": "user", "content": "Hello?"}, {"role": "assistant", "content": "Hi."}]
    project.write("chats.jsonl", json.dumps({"messages": chat}) + "\n{broken\n")

    async def conversation(session):
        assert await session.code("import_traces", files=["absent.jsonl"]) == "traces_unreadable"
        imported = await session.call("import_traces", files=["chats.jsonl"], run_command=shell("echo $1"))
        assert (len(imported["files_written"]), len(imported["left_out"])) == (1, 1)
        assert (await session.call("run"))["passed"] == 1
        assert "Hello?" in Path((await session.call("export"))["path"]).read_text()
        assert len(list(Path((await session.call("export", format="atif"))["path"]).rglob("*.json"))) == 1

    converse(project, "in process", conversation)


@pytest.mark.slow
def test_failures_have_a_code_and_nothing_leads_outside_the_project(project, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "a.yaml").write_text("OUTSIDE: 1")
    (outside / "rows.csv").write_text("q\nOUTSIDE\n")

    @contextlib.contextmanager
    def link(name, target):
        (path := project.path / name).parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(target)
        yield
        path.unlink()

    async def conversation(session):
        code = session.code
        assert await code("eval") == "scenarios_missing"
        assert [await code(tool) for tool in ("judge", "report", "analyze")] == ["run_not_found"] * 3
        assert await code("report", format="pdf") == "unknown_format"
        for id in ("..", "../..", str(outside), "a/../../b", "a\0"):
            assert await code("report", run_id=id) == "invalid_run_id"
        with link("evals", outside):
            assert await code("init") == "path_escape"
        assert sorted(file.name for file in outside.iterdir()) == ["a.yaml", "rows.csv"]

        scenario(project, "a", shell("echo hi"), says("hi"))
        assert await code("run", scenario_ids=["b"]) == "scenario_not_found"
        assert await session.refused("kbench://scenarios/b") == "scenario_not_found"
        with link("linked", outside):
            for path in ("../outside", str(outside), "linked", "evals/../linked", "a\0"):
                assert await code("eval", scenario_dir=path) == "path_escape"
                assert await code("analyze", trace_dir=path) == "path_escape"
                assert await code("compare", before=path) == "path_escape"
                assert await code("import_traces", files=[path]) == "path_escape"
                for name in ("cache", "replay", "baseline"):
                    assert await code("run", options={name: path}) == "path_escape"
        with link("evals/scenarios/b.yaml", outside / "a.yaml"):
            assert await code("run") == "path_escape"
            assert "outside the project" in (await session.read("kbench://scenarios"))[1]["error"]
        scenario(project, "b", shell("echo hi"), says("hi"), dataset="rows.csv", input_field="q")
        with link("evals/scenarios/rows.csv", outside / "rows.csv"):
            assert await code("run") == "path_escape"
        scenario(project, "b", shell("echo hi"), judge="polite")
        with link("evals/judges/polite.yaml", outside / "a.yaml"):
            assert await code("run") == await session.refused("kbench://judges/polite") == "path_escape"
        with link(".kbench/runs/far", outside):
            assert await code("report", run_id="far") == "path_escape"
        with link(".kbench/runs/near/instances/a/result.json", outside / "a.yaml"):
            assert await session.refused("kbench://runs/near/results") == "path_escape"

        project.write("evals/judges/polite.yaml", POLITE)
        assert await code("eval") == "no_judge_key"
        passed = await session.call("run", scenario_ids=["a"])
        assert [result["status"] for result in await session.read(passed["results_uri"])] == ["ok"]
        scenario(project, "b", shell("echo hi"), {"type": "output_contain"})
        invalid = await session.call("eval")
        assert invalid["code"] == "scenario_invalid" and "Did you mean 'output_contains'" in invalid["error"]
        project.write("conftest.py", "import absent_module")
        assert await code("run") == "subprocess_failed"

    converse(project, "in process", conversation)


@pytest.mark.slow
@pytest.mark.parametrize(
    "road", ["cancelled over stdio", "cancelled over http", "server ended", "client gone"]
)
def test_the_agent_ends_with_the_call(project, road):
    os.mkfifo(project.path / "alive")
    scenario(project, "slow", shell("exec 3>alive; echo >&3; sleep 600"), says("never"))
    alive = os.open(project.path / "alive", os.O_RDONLY | os.O_NONBLOCK)

    async def heard():
        assert (await anyio.to_thread.run_sync(select.select, [alive], [], [], 120))[0]
        return os.read(alive, 1)

    async def cancelling(session):
        async with anyio.create_task_group() as group:
            group.start_soon(session.call, "run")
            assert await heard() == b"\n"
            group.cancel_scope.cancel()
        assert await heard() == b""
        assert len(await session.read("kbench://runs")) == 1

    async def ending(server):
        call = {"name": "run", "arguments": {}}
        hello = {
            "protocolVersion": "2025-06-18",
            "capabilities": {},
            "clientInfo": {"name": "t", "version": "1"},
        }
        for message in (
            {"id": 1, "method": "initialize", "params": hello},
            {"method": "notifications/initialized"},
            {"id": 2, "method": "tools/call", "params": call},
        ):
            server.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
            server.stdin.flush()
        assert await heard() == b"\n"
        server.terminate() if road == "server ended" else server.stdin.close()
        assert await heard() == b"" and server.wait() == (-signal.SIGTERM if road == "server ended" else 0)

    with open(alive, "rb"):
        if road.startswith("cancelled"):
            converse(project, road.split()[-1], cancelling)
            return
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
        with subprocess.Popen([BIN / "kbench", "mcp"], cwd=project.path, env=project.env, **pipes) as server:
            anyio.run(ending, server)


@pytest.mark.slow
def test_http_is_for_this_machine_and_no_web_page(project):
    ping = {"jsonrpc": "2.0", "id": 1, "method": "initialize"}
    ping["params"] = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "t", "version": "1"},
    }
    with http_server(project) as (_, url), httpx.Client(trust_env=False, timeout=120) as client:
        port = httpx.URL(url).port

        def status(**headers):
            accept = {"accept": "application/json, text/event-stream"}
            return client.post(url, json=ping, headers=accept | headers).status_code

        assert status() == status(origin=f"http://localhost:{port}") == 200
        assert [status(origin=one) for one in ("https://shop.example", "http://localhost:1", "null")] == [
            403
        ] * 3
        assert status(host=f"shop.example:{port}") == 421
        taken = project.kbench("mcp", "--http", f"--port={port}")
        assert taken.code == 1 and "Choose another --port" in taken.err
    public = project.kbench("mcp", "--http", "--host=127.0.0.2")
    assert public.code == 1 and "no login" in public.err
