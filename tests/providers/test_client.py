"""Our own client, on every wire, against the scripted model."""

import contextlib
import json
import time

import pytest

from pytest_kbench.providers.access import direct_access
from pytest_kbench.providers.client import complete
from pytest_kbench.providers.loopback import LoopbackServer
from pytest_kbench.providers.scripted import Call, Fault
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.settings import Settings

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
TALK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Look."}]


@pytest.fixture
def reach(tmp_path):
    def access(server, model="openai/gpt-4o", **variables):
        quick = {"KODE_BENCH_RETRY_INITIAL_DELAY_MS": "1", "KODE_BENCH_RETRY_MAX_ATTEMPTS": "3"}
        env = server.env(model.partition("/")[0]) | quick | variables
        return direct_access(model, Settings(root=tmp_path, env=env))

    return access


@pytest.mark.parametrize(
    ("model", "variables", "wire", "path"),
    [
        ("openai/gpt-4o", {}, "chat", "/v1/chat/completions"),
        ("openai/gpt-4o", {"OPENAI_API": "Responses"}, "responses", "/v1/responses"),
        ("anthropic/claude-sonnet-4-6", {}, "messages", "/v1/messages"),
        ("gemini/gemini-2.5-pro", {}, "gemini", "/v1beta/models/gemini-2.5-pro:generateContent"),
        ("glm/org/m", {}, "chat", "/v1/chat/completions"),
        ("minimax/m", {}, "chat", "/v1/chat/completions"),
    ],
)
def test_a_tool_loop(kbench_scripted_model, reach, model, variables, wire, path):
    server = kbench_scripted_model([["Both.", Call("look", {"at": "é"}), Call("look")], "Seen."])
    access = reach(server, model, **variables)

    first = complete(access, TALK, TOOLS, timeout_s=60)
    results = [
        {"role": "tool", "tool_call_id": c.id, "content": f"r{i}"} for i, c in enumerate(first.tool_calls)
    ]
    last = complete(access, [*TALK, json.loads(json.dumps(first.message)), *results], TOOLS, timeout_s=60)

    assert (first.text, [(c.name, c.arguments) for c in first.tool_calls]) == (
        "Both.",
        [("look", {"at": "é"}), ("look", {})],
    )
    assert len({call.id for call in first.tool_calls}) == 2
    assert (last.text, last.tool_calls) == ("Seen.", ())
    usage = last.usage
    assert (usage.input_tokens, usage.cache_tokens, usage.output_tokens, usage.reasoning_tokens) == (
        2000,
        400,
        100,
        20,
    )
    request = server.requests[-1]
    assert (request.wire, request.path, request.model) == (wire, path, model.partition("/")[2])
    assert [m["content"] for m in request.messages if m["content"]] == [
        "Be brief.",
        "Look.",
        "Both.",
        "r0",
        "r1",
    ]
    assert list(request.tools) == ["look"] and '"native"' not in json.dumps(request.body)
    assert ("c2NyaXB0ZWQ=" in json.dumps(request.body)) == (wire == "gemini")  # the thought signature
    assert request.body.get("reasoning_split", False) == model.startswith("minimax")


@pytest.mark.parametrize(
    ("fault", "status", "kind", "requests"),
    [
        (Fault(401), "provider_error", "http_401", 1),
        (Fault(402), "provider_error", "http_402", 1),
        (Fault(429), "provider_error", "http_429", 3),
        (Fault(429, retry_after_s=100), "provider_error", "http_429", 1),  # past the deadline
        (Fault(529), "provider_error", "http_529", 3),
        (Fault("cut"), "provider_error", "cut_stream", 3),
        (Fault(400, "prompt is too long: 9 tokens > 8 maximum"), "agent_error", "context_overflow", 1),
    ],
)
def test_a_lasting_fault(kbench_scripted_model, reach, fault, status, kind, requests):
    server = kbench_scripted_model([fault])
    with pytest.raises(TrialError) as raised:
        complete(reach(server), TALK, timeout_s=60)
    assert (raised.value.status, raised.value.kind, len(server.requests)) == (status, kind, requests)


def test_it_waits_as_long_as_it_is_told_and_recovers(kbench_scripted_model, reach):
    server = kbench_scripted_model(["Hi."], faults=[Fault(429, retry_after_s=0.3), 500])
    began = time.monotonic()
    assert complete(reach(server), TALK, timeout_s=60).text == "Hi."
    assert time.monotonic() - began >= 0.3


def test_silence_ends_at_the_deadline(kbench_scripted_model, reach):
    with pytest.raises(TrialError, match=r"0\.3 s") as raised:
        complete(reach(kbench_scripted_model([Fault("stall")])), TALK, timeout_s=0.3)
    assert raised.value.status == "timeout"


def test_a_quoted_key_is_not_repeated(kbench_scripted_model, reach):
    server = kbench_scripted_model(
        lambda request: Fault(401, f"Incorrect: {request.headers['authorization']}")
    )
    with pytest.raises(TrialError, match=r"Incorrect: Bearer \[redacted\]"):
        complete(reach(server), TALK, timeout_s=60)


def test_extra_headers_body_and_a_proxy(kbench_scripted_model, reach):
    server, proxy = kbench_scripted_model(["Direct."]), kbench_scripted_model(["Proxied."])
    extras = {"OPENAI_EXTRA_HEADERS": '{"X-Team": "a"}', "OPENAI_EXTRA_BODY": '{"seed": 7}'}

    def said(**variables):
        return complete(reach(server, **extras, **variables), TALK, timeout_s=60).text

    assert said(http_proxy=proxy.url, no_proxy="other") == "Proxied."
    assert said(http_proxy=proxy.url, no_proxy="other, 127.0.0.1") == "Direct."
    assert said(OPENAI_PROXY_URL=proxy.url, no_proxy="127.0.0.1") == "Proxied."
    assert proxy.requests[0].path == f"{server.url}/v1/chat/completions"
    assert (server.requests[0].headers["x-team"], server.requests[0].body["seed"]) == ("a", 7)


@pytest.mark.parametrize(
    ("model", "variables", "field", "message"),
    [
        ("anthropic/m", {}, "temperature", "`temperature` is deprecated for this model."),
        (
            "openai/m",
            {},
            "temperature",
            "Unsupported value: 'temperature' does not support 0 with this model.",
        ),
        ("openai/m", {}, "max_completion_tokens", "Extra inputs are not permitted: max_completion_tokens"),
        (
            "openai/m",
            {"OPENAI_API": "responses"},
            "include",
            "Encrypted content is not supported with this model.",
        ),
    ],
)
def test_a_field_that_the_model_refuses_is_left_out(
    kbench_scripted_model, reach, model, variables, field, message
):
    server = kbench_scripted_model(lambda request: Fault(400, message) if field in request.body else "Hi.")

    reply = complete(reach(server, model, **variables), TALK, timeout_s=60, temperature=0, max_tokens=9)

    assert (reply.text, reply.temperature_refused, len(server.requests)) == ("Hi.", field == "temperature", 2)
    assert 9 in server.requests[-1].body.values()


@pytest.mark.parametrize("model", ["anthropic/m", "gemini/m"])
def test_a_blank_message_still_takes_its_turn(kbench_scripted_model, reach, model):
    server = kbench_scripted_model(["Hi."])
    talk = [*TALK, {"role": "assistant", "content": "Yes?"}, {"role": "user", "content": ""}]
    complete(reach(server, model), talk, timeout_s=60)
    assert server.requests[0].messages[-1] == {"role": "user", "content": "(empty)"}


@pytest.mark.parametrize(
    ("model", "given", "sent", "path"),
    [
        ("openai/m", "", "/v1/chat/completions", "/v1/chat/completions"),
        ("openai/m", "", "/v1/v1/chat/completions", "/v1/chat/completions"),
        ("openai/m", "/v1/", "/chat/completions", "/v1/chat/completions"),
        ("openai/m", "/api/paas/v4", "/v1/chat/completions", "/api/paas/v4/chat/completions"),
        ("anthropic/m", "/v1", "/messages", "/v1/messages"),
        ("anthropic/m", "/v1", "/v1/messages", "/v1/messages"),
        ("anthropic/m", "/anthropic", "/messages", "/anthropic/v1/messages"),
        ("gemini/m", "/v1beta", "/models/m:generateContent", "/v1beta/models/m:generateContent"),
        ("gemini/m", "/v1", "/models/m:generateContent", "/v1/models/m:generateContent"),
        ("gemini/m", "", "/v1alpha/models/m:generateContent", "/v1alpha/models/m:generateContent"),
    ],
)
def test_an_agent_may_add_the_version_or_not(tmp_path, model, given, sent, path):
    prefix = model.partition("/")[0].upper()
    env = {f"{prefix}_API_KEY": "k", f"{prefix}_BASE_URL": f"http://host{given}"}
    upstream = direct_access(model, Settings(root=tmp_path, env=env)).upstream
    assert upstream.urls(upstream.path_below_base(sent))[0] == f"http://host{path}"


@pytest.mark.parametrize(
    ("given", "bare_reply", "result"),
    [("", "json", "Hi."), ("", "html", "no such model"), ("/v1", "json", "no such model")],
)
def test_a_server_with_no_version_in_its_paths(tmp_path, given, bare_reply, result):
    def answer(exchange):
        if exchange.path != "/chat/completions":
            return exchange.reply_error(404, "no such model")
        body = json.dumps({"choices": [{"message": {"content": "Hi."}}]}).encode()
        return exchange.reply(200, {"content-type": f"text/{bare_reply}"}, body)

    with contextlib.closing(LoopbackServer(answer)) as server:
        env = {"OPENAI_API_KEY": "k", "OPENAI_BASE_URL": server.url + given}
        try:
            said = complete(
                direct_access("openai/m", Settings(root=tmp_path, env=env)), TALK, timeout_s=60
            ).text
        except TrialError as error:
            said = str(error)
    assert said.endswith(result)
