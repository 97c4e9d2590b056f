"""The bridge's protocol, on a stand-in for the SDK."""

import json
from pathlib import Path

import pytest

from pytest_kbench.providers.scripted import Call, Fault, ScriptedModel, Shell
from tests.support.agent_clis import by_instruction, files_holding, one_step
from tests.support.outside import need_program
from tests.support.toy import toy_project

SDK = "node_modules/@shareai-lab/kode-sdk"


@pytest.fixture
def installed(project):
    need_program("node")
    project.write(f"{SDK}/package.json", '{"version": "2.7.5"}')
    project.write(f"{SDK}/index.js", 'module.exports = require("a-dependency");')
    project.write(
        "node_modules/a-dependency/index.js", Path(__file__).with_name("stand_in_sdk.cjs").read_bytes()
    )
    return project


def run(project, server, ids, *options, model="openai/gpt-5", env=None):
    return project.pytest(
        *toy_project(project, ids),
        "--kbench-harness=kode-agent-sdk",
        f"--kbench-model={model}",
        "--kbench-run-dir=run",
        *options,
        env=server.env() | (env or {}),
    )


@pytest.mark.slow
def test_tasks_in_a_sandbox(installed):
    need_program("bwrap")
    scripts = {
        "direct": [Shell("printf direct > answer"), "Written."],
        "plans-first": ["Let me look at it.", Shell("printf plans-first > answer"), "Written."],
        "only-plans": ["I'll investigate."] * 9,
        "refused": [Shell("true"), Fault(401)],
    }
    with ScriptedModel(by_instruction(scripts)) as server:
        options = ["--kbench-sandbox=bwrap", "--kbench-network=model"]
        done = run(installed, server, list(scripts), *options, env={"KODE_BENCH_MAX_ROUNDS": "3"})
    expected = {"direct": "ok", "plans-first": "ok", "only-plans": "unresolved", "refused": "provider_error"}
    assert installed.statuses() == expected, done
    natives = {id: installed.json(f"run/instances/{id}/native_result.json") for id in scripts}
    assert [native["rounds"] for native in natives.values()] == [1, 2, 3, 1]
    assert "401" in natives["refused"]["monitorErrors"][0]["message"]
    direct = installed.results()["direct"]
    assert (direct["finalText"], direct["toolCalls"]) == ("Written.", {"bash_run": 1})
    assert installed.json("run/run.json")["harnessVersion"] == "2.7.5"
    assert installed.json("run/instances/direct/artifacts/kode-store/agt-1/meta.json") == {"model": "gpt-5"}
    assert not files_holding(server.key, installed.path / "run")
    assert list(server.requests[0].tools) == ["fs_read", "bash_run", "todo_read"]
    assert server.requests[0].body["user"] == "streamed"


@pytest.mark.slow
def test_glm_gets_whole_replies_and_its_history_as_text_if_it_insists(installed):
    refusal = Fault(400, message='{"code":"1214"}')

    def step(request):
        if any(message["role"] == "tool" for message in request.messages):
            return refusal
        return "Written." if request.turn else Shell("printf glm-task > answer")

    with ScriptedModel(step) as server:
        done = run(installed, server, ["glm-task"], model="glm/glm-5")
    assert installed.results()["glm-task"]["agentStatus"] == "ok", done
    assert [request.body["user"] for request in server.requests] == ["whole"] * 3
    assert "Called bash_run" in server.requests[-1].text


def test_a_session_step(installed):
    call = {"id": "c1", "type": "function", "function": {"name": "find_order", "arguments": '{"id": 7}'}}
    history = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "replaced by order 8"},
    ]
    with ScriptedModel(["", [Call("find_order", {"id": 8}), Call("find_order", {"id": 9})]]) as server:
        result = one_step(installed, "kode-agent-sdk", "openai/gpt-5", server.env(), history)
    assert result["action"] == 'find_order({"id":8})'
    sent = server.requests[0].body["messages"]
    assert [message["role"] for message in sent] == ["system", "user", "assistant", "tool"]
    assert json.loads(sent[2]["tool_calls"][0]["function"]["arguments"]) == {"id": 7}
    assert sent[3] == history[1]
    native = installed.json(f"run/instances/{result['instanceId']}/native_result.json")
    assert native["action"]["tool_call"]["arguments"] == {"id": 8}
    assert native["usage"]["input_tokens"] == server.billed.input_tokens


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "env", "words"),
    [
        (
            ["--kbench-option=kode.sdk=nowhere"],
            {},
            ["npm install @shareai-lab/kode-sdk", "--kbench-harness=builtin"],
        ),
        (["--kbench-option=kode.sdk=unbuilt"], {}, ["Node cannot load", "Cannot find module"]),
        ([], {"KODE_BENCH_MAX_ROUNDS": "many"}, ["KODE_BENCH_MAX_ROUNDS", "'many'"]),
        ([], {"KODE_BENCH_STREAMING_MODE": "nonstream"}, ["Did you mean 'non-stream'?"]),
    ],
)
def test_a_bad_setup_is_one_usage_error(installed, options, env, words):
    installed.write("unbuilt/package.json", '{"main": "dist/index.js"}')
    with ScriptedModel(["Done."]) as server:
        done = run(installed, server, ["a", "b"], *options, env=env)
    assert done.code == 4 and all(word in done.text for word in words), done
    assert not installed.results()
