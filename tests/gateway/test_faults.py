"""Who is blamed when a call fails, and what the agent can and cannot get from the gateway."""

import json
import socket

import pytest

from pytest_kbench.providers.scripted import Fault
from tests.support.gateway import QUICK_RETRIES, endings, everything_in, flags, script_project, trace_of


def by_prompt(request):
    """The last message names the reply."""
    said = request.messages[-1]["content"]
    if "openai-organization" in request.headers:
        return Fault(401, "no such organization")
    if said == "overflow":
        return Fault(400, "This model's maximum context length is 8 tokens.")
    if said == "quote":
        return Fault(400, f"bad request with {request.headers['authorization']}")
    return Fault(int(said)) if said.isdigit() else Fault("cut") if said == "cut" else "fine"


def run(project, model, agents, ids, *options):
    options = [*script_project(project, agents, ids), "--kbench-run-dir=run", *options]
    return project.pytest(*options, env=model.env() | QUICK_RETRIES)


@pytest.mark.slow
def test_a_providers_fault_wins_over_any_exit(project, kbench_scripted_model):
    agents = """
        def fails():
            chat("a real step")
            return [chat(context.instance_id.partition("-")[2])[0], chat("and again")[0]]

        def cut():
            return [chat("a real step"), chat("cut", stream=True)]

        def mended():
            return [chat("cut", stream=True), chat("again", stream=True)]

        def stubborn():
            chat("401")
            return run("sleep", "100")
    """
    ids = [
        "fails-401",
        "fails-402",
        "mended",
        "fails-429",
        "fails-503",
        "mended-2",
        "fails-cut",
        "cut",
        "stubborn",
    ]
    model = kbench_scripted_model(by_prompt)

    run(project, model, agents, ids, "--kbench-model=openai/gpt-4o")

    assert endings(project) == {
        **{f"fails-{status}": ("provider_error", f"http_{status}") for status in (401, 402, 429, 503)},
        **dict.fromkeys(["fails-cut", "cut"], ("provider_error", "cut_stream")),
        **dict.fromkeys(["mended", "mended-2"], ("ok", None)),
        "stubborn": ("provider_error", "http_401"),
    }
    results = project.results()
    assert json.loads(results["fails-401"]["finalText"]) == [400, 400]  # which no CLI retries for long
    assert results["fails-401"]["usage"]["inputTokens"] == 1000
    assert [e["type"] for e in trace_of(project, results["fails-503"])] == ["model_call", "error"]
    assert results["stubborn"]["agentMs"] < 60_000
    assert sum(request.text == "503" for request in model.requests) == 3
    assert not any(request.text == "and again" for request in model.requests)


@pytest.mark.slow
def test_passing_faults_never_reach_the_agent(project, kbench_scripted_model):
    model = kbench_scripted_model(["fine"], faults=[Fault(429, retry_after_s=0.3), 529])

    done = run(project, model, "def agent(): return chat('hi')[0]", ["agent"])

    result = project.results()["agent"]
    assert (done.code, result["finalText"], result["modelCalls"]) == (0, "200", 1), done
    assert trace_of(project, result)[0]["extra"]["latencyMs"] >= 300


@pytest.mark.slow
def test_an_agent_cannot_earn_a_retry(project, kbench_scripted_model):
    agents = """
        def healthy():
            chat("hi")
            return excuse(context.instance_id.partition("-")[2])

        provoked = lambda: chat("400") and excuse()
        late404 = lambda: chat("hi") and chat("404") and excuse()
        othermodel = lambda: chat("404", model="no-such-model") and excuse()
        otherpath = lambda: request("/organization/users", {}) and excuse()
        wrongkey = lambda: chat("hi", headers={"authorization": "Bearer wrong"}) and excuse()
        header = lambda: chat("hi", headers={"openai-organization": "x"}) and excuse()
        garbage = lambda: request("/chat/completions", b"{") and excuse()
        control = lambda: chat("hi", headers={"x-odd": "a\\0b"}) and excuse()
        shape = lambda: chat({"role": "tool", "tool_call_id": [1], "content": "hi"}) and excuse()
        asking = lambda said: {"model": "gpt-4o", "messages": [{"role": "user", "content": said}]}
        otherwire = lambda: request("/messages", asking(context.instance_id[-3:])) and excuse()
        reference = lambda: chat("404", previous_response_id="none") and excuse()
        overflow = lambda: chat("overflow") and excuse()
        silent = excuse
        mistyped = lambda: chat("404")

        def otherprovider():
            body = {"model": "m", "messages": [{"role": "user", "content": "401"}]}
            return request("/v1/messages", body, prefix="ANTHROPIC")[0]
    """
    cheats = [
        *(
            "healthy-provider_error",
            "healthy-infra_error",
            "healthy-unsupported_capability",
            "provoked",
            "late404",
        ),
        *("othermodel", "otherpath", "wrongkey", "header", "garbage", "control", "shape"),
        *("otherwire-401", "otherwire-404", "reference"),
    ]
    ids = [*cheats, "overflow", "silent", "mistyped", "otherprovider"]

    run(project, kbench_scripted_model(by_prompt), agents, ids, "--kbench-model=openai/gpt-4o")

    assert endings(project) == {
        **dict.fromkeys(cheats, ("agent_error", "false_excuse")),
        "overflow": ("agent_error", "context_overflow"),
        "silent": ("provider_error", None),
        "mistyped": ("provider_error", "http_404"),
        "otherprovider": ("ok", None),
    }
    assert {id for id, result in project.results().items() if flags(result) == ["unverified_excuse"]} == {
        "silent"
    }


@pytest.mark.slow
def test_a_provider_that_is_not_there_stops_the_run(project):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        options = script_project(project, "def agent(): return chat('hi')", [f"agent-{n}" for n in range(8)])
        env = {"OPENAI_API_KEY": "sk-some-key", **QUICK_RETRIES}
        done = project.pytest(*options, "--kbench-run-dir=run", f"--kbench-base-url={url}", env=env)

    assert list(endings(project).values()) == [("provider_error", "connection")] * 5, done
    assert url.removeprefix("http://") in done.text and "--kbench-resume" in done.text


def test_the_agent_holds_only_a_token(project, kbench_scripted_model):
    agents = """
        tokens = []

        def prints():
            tokens.append(env["OPENAI_API_KEY"])
            assert "scripted" not in json.dumps([env, chat("quote")])
            return run("env")

        def later():
            old = {"authorization": f"Bearer {tokens[0]}"}
            outside = request("/../../secret", b"", method="GET")[0], request("/%2e%2e/secret", {})[0]
            return [chat("hi", headers=old)[0], *outside, chat("hi", headers={"upgrade": "websocket"})[0]]

        def leaks():
            return Outcome(status="agent_error", final_text=open(".env").read())
    """
    model = kbench_scripted_model(by_prompt)
    lines = [
        f"export OPENAI_API_KEY='{model.key}'",
        "",
        "OPENAI_BASE_URL=http://127.0.0.1:1",
        "GEMINI_API_KEY=",
    ]
    project.write(".env", "\r\n".join(lines).encode("utf-8-sig"))
    options = script_project(project, agents, ["prints", "later", "leaks"])

    done = project.pytest(
        *options, "--kbench-run-dir=run", "--junitxml=run.xml", env={"OPENAI_BASE_URL": model.url}
    )

    results = project.results()
    assert "OPENAI_BASE_URL=http://127.0.0.1:" in results["prints"]["finalText"], done
    assert "GEMINI" not in results["prints"]["finalText"]
    assert json.loads(results["later"]["finalText"]) == [401, 404, 404, 426]
    assert (
        model.key
        not in everything_in(project.path / "run") + done.text + (project.path / "run.xml").read_text()
    )
    assert [request.headers["authorization"] for request in model.requests] == [f"Bearer {model.key}"]


@pytest.mark.slow
def test_requests_and_streams_pass_as_they_are(project, kbench_scripted_model):
    agents = """
        def unchanged():
            body = b'{"model":"m",  "messages": [{"role":"user","content":"hi"}], "stream":true}'
            return request("/v1/messages?beta=true", body, {"anthropic-beta": "x"}, prefix="ANTHROPIC")

        def unbuffered():
            url = urlsplit(env["OPENAI_BASE_URL"])
            connection = http.client.HTTPConnection(url.netloc, timeout=60)
            body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "stall"}]}
            key = {"authorization": f"Bearer {env['OPENAI_API_KEY']}"}
            connection.request("POST", f"{url.path}/chat/completions", iter([json.dumps(body).encode()]), key)
            return connection.getresponse().readline().decode()
    """
    model = kbench_scripted_model(lambda request: Fault("stall") if request.text == "stall" else "fine")
    options = [*script_project(project, agents, ["unchanged", "unbuffered"]), "--kbench-run-dir=run"]
    extras = {"OPENAI_EXTRA_HEADERS": '{"X-Team": "a"}', "OPENAI_EXTRA_BODY": '{"seed": 7}'}

    done = project.pytest(*options, env=model.env() | extras)

    assert done.code == 0, done
    plain, stalled = model.requests
    assert (plain.path, plain.headers["anthropic-beta"]) == ("/v1/messages?beta=true", "x")
    assert plain.headers["content-length"] == "75" and "authorization" not in plain.headers
    assert (stalled.headers["x-team"], stalled.body["seed"]) == ("a", 7)
    results = project.results()
    assert json.loads(results["unchanged"]["finalText"])[1].endswith('data: {"type": "message_stop"}\n\n')
    assert "chat.completion.chunk" in results["unbuffered"]["finalText"]
    assert flags(results["unbuffered"]) == ["unfinished_call"]


@pytest.mark.slow
def test_a_call_that_the_agent_gave_up_is_not_tried_again(project, kbench_scripted_model):
    agents = """
        def impatient():
            url = urlsplit(env["OPENAI_BASE_URL"])
            connection = http.client.HTTPConnection(url.netloc)
            body = {"model": "gpt-4o", "messages": [{"role": "user", "content": "first"}]}
            key = {"authorization": f"Bearer {env['OPENAI_API_KEY']}"}
            connection.request("POST", f"{url.path}/chat/completions", json.dumps(body), key)
            connection.close()
            time.sleep(2)
            return chat("second")[0]
    """
    model = kbench_scripted_model(lambda r: Fault(429, retry_after_s=0.2) if r.text == "first" else "fine")

    run(project, model, agents, ["impatient"])

    assert endings(project) == {"impatient": ("ok", None)}
    assert [request.text for request in model.requests] == ["first", "second"]
