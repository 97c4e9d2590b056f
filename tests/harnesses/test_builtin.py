import json

import pytest

from pytest_kbench.providers.scripted import Call, Fault, ScriptedModel, Shell
from tests.support.agent_clis import by_instruction, one_step
from tests.support.gateway import endings, trace_of
from tests.support.toy import toy_project

MODELS = ["openai/gpt-5", "anthropic/claude-sonnet-4-6", "gemini/gemini-2.5-pro"]


def run(project, scripts, *options, rows=None, model="openai/gpt-5"):
    toy = toy_project(project, rows or list(scripts))
    with ScriptedModel(by_instruction(scripts)) as server:
        done = project.pytest(
            *toy,
            "--kbench-harness=builtin",
            f"--kbench-model={model}",
            "--kbench-run-dir=run",
            *options,
            env=server.env(),
        )
    assert project.results(), done
    return project.results(), server


def told(server, instruction):
    """What the tool answered in the last request of that task."""
    last = [request for request in server.requests if instruction in request.text][-1]
    return [message["content"] for message in last.messages if message["role"] == "tool"]


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_a_task_in_each_wire_format(project, model):
    script = [["Two things.", Shell("printf two- > answer"), Shell("printf calls >> answer")], "Finished."]
    results, server = run(project, {"two-calls": script}, model=model)
    result = results["two-calls"]
    assert (result["status"], result["finalText"]) == ("ok", "Finished.")
    assert (result["modelCalls"], result["toolCalls"]) == (2, {"bash": 2})
    assert result["usage"]["inputTokens"] == server.billed.input_tokens
    assert result["usage"]["outputTokens"] == server.billed.output_tokens


@pytest.mark.slow
def test_what_models_and_their_servers_do(project):
    def only_responses(status):
        refusal = Fault(
            status, "This model is only supported in v1/responses and not in v1/chat/completions."
        )
        write = Shell(f"printf responses-{status} > answer")
        return [lambda request: refusal if request.wire == "chat" else write, "Done."]

    unparsed = Fault(500, "error parsing tool call: raw='{'")
    first_tries = iter([unparsed, unparsed])
    scripts = {
        "responses-400": only_responses(400),
        "responses-404": only_responses(404),
        "thinks": [
            ["<think>Write it.</think>", Shell("printf thinks > answer")],
            "<think>So.</think>\nDone.",
        ],
        "stumbles": [lambda request: next(first_tries, Shell("printf stumbles > answer")), "Done."],
        "garbles": [unparsed],
    }
    results, server = run(project, scripts, "--kbench-record=recording")
    expected = dict.fromkeys(scripts, ("ok", None)) | {"garbles": ("agent_error", "malformed_tool_call")}
    assert endings(project) == expected
    assert [r.wire for r in server.requests if "responses-404" in r.text] == [
        "chat",
        "responses",
        "responses",
    ]
    assert results["thinks"]["finalText"] == "Done."
    calls = [event for event in trace_of(project, results["thinks"]) if event["type"] == "model_call"]
    assert [event["extra"]["reasoning"] for event in calls] == ["Write it.", "So."]
    assert any("<think>Write it.</think>" in request.text for request in server.requests)

    options = ["--kbench-harness=builtin", "--kbench-model=openai/gpt-5", "--kbench-replay=recording"]
    project.pytest(*toy_project(project, list(scripts)), *options, "--kbench-run-dir=again")
    assert endings(project, "again") == expected


@pytest.mark.slow
def test_the_shell_tool(project):
    scripts = {
        "fails": [Shell("echo out; echo err >&2; exit 3")],
        "floods": [Shell("seq 100000")],
        "hangs": [Shell("echo began; sleep 100"), Shell("printf hangs > answer")],
        "reads-input": [Shell("cat\necho after")],
        "huge-command": [Shell(f"cat > big <<'END'\n{'x' * 300_000}\nEND\nwc -c < big")],
        "not-text": [Shell(r"printf '\377ok'")],
        "wrong-tool": [Call("python", {"code": "1"}), Call("bash", {"command": ["ls"]})],
        "environment": [Shell("env | grep -e _KEY -e GIVEN")],
    }
    limits = ["--kbench-option=builtin.output_limit=200", "--kbench-option=builtin.command_timeout=3"]
    results, server = run(project, scripts, *limits, "--kbench-env=GIVEN=1")
    assert told(server, "fails") == ["out\nerr\n[exit code 3]"]
    [flood] = told(server, "floods")
    assert flood.startswith("1\n2\n") and flood.endswith("100000\n[exit code 0]") and len(flood) < 400
    assert told(server, "hangs")[0] == "began\n[stopped at its time limit of 3 s]"
    assert results["hangs"]["status"] == "ok"
    assert told(server, "reads-input") == ["after\n[exit code 0]"]
    assert told(server, "huge-command")[0].strip() == "300001\n[exit code 0]"
    assert told(server, "not-text") == ["\ufffdok\n[exit code 0]"]
    assert [text.startswith("Nothing was run") for text in told(server, "wrong-tool")] == [True, True]
    assert told(server, "environment") == ["GIVEN=1\n[exit code 0]"]


@pytest.mark.slow
def test_how_a_task_can_end(project):
    scripts = {
        "never-stops": [Shell("true")] * 9,
        "solved-in-time": [Shell("printf solved-in-time > answer"), *[Shell("true")] * 9],
        "slow": [Shell("sleep 100")],
        "key-revoked": [Shell("printf key-revoked > answer"), Fault(401)],
        "never-tried": [Fault(400, "This model does not support tools.")],
        "refused-later": [Shell("true"), Fault(400)],
    }
    rows = [{"id": id, "timeout": 4 if id == "slow" else None} for id in scripts]
    results, _ = run(project, scripts, "--kbench-option=builtin.max_steps=3", rows=rows)
    assert {id: (result["status"], result["agentStatus"]) for id, result in results.items()} == {
        "never-stops": ("agent_error", "agent_error"),
        "solved-in-time": ("ok", "agent_error"),
        "slow": ("timeout", "timeout"),
        "key-revoked": ("provider_error", "provider_error"),
        "never-tried": ("provider_error", "provider_error"),
        "refused-later": ("agent_error", "agent_error"),
    }
    assert (results["never-stops"]["failureKind"], results["never-stops"]["modelCalls"]) == ("max_steps", 3)
    assert "agent phase passed its limit of 4 s" in results["slow"]["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_a_session_step_takes_the_first_tool_call(project, model):
    calls = [Call("find_order", {"id": 7}), Call("find_order", {"id": 8})]
    with ScriptedModel([calls]) as server:
        result = one_step(project, "builtin", model, server.env())
    assert result["action"] == 'find_order({"id":7})'
    assert list(server.requests[0].tools) == ["find_order"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("max_steps=0", "builtin.max_steps: Input should be greater than 0"),
        ("maxsteps=3", "'builtin.max_steps'?"),
    ],
)
def test_a_bad_option(project, option, message):
    toy = toy_project(project, ["a"])
    done = project.pytest(*toy, "--kbench-harness=builtin", f"--kbench-option=builtin.{option}")
    assert done.code == 4 and message in done.text, done
    assert "Traceback" not in done.text


SESSION = """
from pytest_kbench.records.harness import Turn

class Talk(Toy):
    mode = "session"

    def run(self, trial):
        messages = [{"role": "user", "content": "Find it."}]
        tools = [{"type": "function", "function": {"name": "find"}}]
        call = trial.step_agent(Turn(messages=tuple(messages), tools=tools, timeout_s=60)).action
        function = {"name": call.name, "arguments": json.dumps(call.arguments)}
        messages.append({"role": "assistant", "tool_calls": [{"id": call.id, "function": function}]})
        messages.append({"role": "tool", "tool_call_id": call.id, "content": "here"})
        outcome = trial.step_agent(Turn(messages=messages, tools=tools, timeout_s=60, index=1))
        return Verdict(passed=outcome.final_text == "Found.")

def pytest_kbench_benchmarks():
    return {"toy": Talk}
"""


def session(project, model, steps, *options):
    toy = toy_project(project, ["a"], SESSION)
    with ScriptedModel(steps) as server:
        agent = ["--kbench-harness=builtin", f"--kbench-model={model}", "--kbench-run-dir=run"]
        done = project.pytest(*toy, *agent, *options, env=server.env())
    assert project.statuses() == {"a": "ok"}, done
    return server.requests


def test_a_session_gives_the_provider_its_signatures_back(project):
    requests = session(project, "gemini/m", [[Call("find", {"n": 1}), Call("find", {"n": 2})], "Found."])
    assert requests[1].body["contents"][1]["parts"] == [
        {"functionCall": {"name": "find", "args": {"n": 1}}, "thoughtSignature": "c2NyaXB0ZWQ="}
    ]


@pytest.mark.slow
def test_a_model_that_takes_no_temperature_is_run_without_and_flagged(project):
    def script(request):
        if "temperature" in request.body:
            return Fault(400, "`temperature` is deprecated for this model.")
        return "Found." if request.turn else Call("find")

    requests = session(project, "anthropic/m", script, "--kbench-temperature=0")

    assert [request.body.get("temperature") for request in requests] == [0, None, None]
    assert "temperature_refused" in json.dumps(project.results()["a"]["integrity"])
