"""A running service as the harness."""

import contextlib
import json
import socket
import time
from types import SimpleNamespace

import httpx
import pytest

from pytest_kbench import Call, Settings, Task, TrialError, Turn, UsageError
from pytest_kbench.gateway.fixed_port import FixedPort, claimed
from pytest_kbench.harnesses.service import Service
from pytest_kbench.providers.loopback import LoopbackServer
from pytest_kbench.runs.trial_files import TrialFolder
from pytest_kbench.system.secrets import Redactor
from tests.support.gateway import endings, everything_in
from tests.support.starting import bare_machine

ASKING = '{"q": "{{input}}"}'
SSE, JSON = "text/event-stream", "application/json"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda answer: stack.enter_context(contextlib.closing(LoopbackServer(answer)))


@pytest.fixture
def service(tmp_path):
    def make(url="http://127.0.0.1:1", env=None, settings=None, **options):
        options = {f"service.{key}": value for key, value in options.items()}
        return Service(Settings(root=tmp_path, options=options, env=env or {}, **settings or {}), url)

    return make


@pytest.fixture
def context(tmp_path):
    return SimpleNamespace(
        files=TrialFolder(tmp_path, tmp_path / "trial", Redactor()), model=None, benchmark="tau"
    )


def task(text="Hi.", timeout_s=30, **more):
    return Task(instruction=text, timeout_s=timeout_s, **more)


@pytest.mark.parametrize("stream", ["false", "true"])
@pytest.mark.parametrize("path", ["", "/v1/", "/v1/chat/completions"])
def test_openai_compatible_by_default(service, context, kbench_scripted_model, path, stream):
    model = kbench_scripted_model(["Hello.", Call("refund", {"id": 7})])
    agent = service(model.url + path, {"T": model.key}, headers="Authorization: Bearer $T", stream=stream)
    assert agent.run(task(), context).final_text == "Hello."

    messages = [{"role": role, "content": "Hi."} for role in ("user", "assistant", "user")]
    tools = [{"type": "function", "function": {"name": "refund"}}]
    action = agent.step(Turn(messages=messages, tools=tools, timeout_s=30), context).action
    assert (action.name, action.arguments) == ("refund", {"id": 7})
    last = model.requests[-1]
    assert (last.body["messages"], [*last.tools], last.stream) == (messages, ["refund"], stream == "true")


def test_a_template_keeps_text_as_text_and_a_session_as_it_was(service, serve, context, tmp_path):
    server = serve(lambda e: e.reply_json(200, {"got": json.loads(e.body), "cookie": e.headers["cookie"]}))
    template = '\ufeff{"q": {{ input }},\r\n "both": "{{model}}: {{input}}", "id": "{{session}}"}'
    (tmp_path / "body.json").write_text(template)
    headers = "X-A: 1; Cookie: a=${T}; b=2;"
    agent = service(
        server.url, {"T": "a-secret-cookie"}, request="@body.json", answer="$.got", headers=headers
    )
    text = '", "x": "{{session}} $T \\1\n\ud83d'

    first = agent.run(task(text), context)
    assert json.loads(first.final_text) == {"q": text, "both": f"default: {text}", "id": first.session}
    assert json.loads(agent.run(task(session=first.session), context).final_text)["id"] == first.session
    assert agent.run(task(), context).session != first.session
    assert agent.info.chats == "session" and '"a=[redacted]; b=2"' in everything_in(tmp_path / "trial")
    assert service(request=ASKING, answer=".").info.modes == ("task",)


@pytest.mark.parametrize(
    ("kind", "body", "options"),
    [
        (JSON, '\ufeff{"a": [0, {"b": "Hé llo"}]}', {"answer": "a[-1].b"}),
        (JSON, '[{"text": "Hé llo"}, {"text": "no"}]', {"answer": "0.text"}),
        (JSON, '[1, "Hé llo"]', {"answer": "1"}),
        (JSON, '"H\\u00e9 llo"', {"answer": "."}),
        (JSON, '\ufeff{"choices": [{"message": {"content": "Hé llo"}}]}', {"request": None}),
        ("text/plain", "Hé llo", {"answer": "."}),
        (SSE, '{"t": "Hé llo"}', {"answer": "t"}),
        (SSE, 'data: "Hé"\n\ndata: " llo"\n\nevent: end\n\n', {"answer": "."}),
        (SSE, "event: say\ndata: Hé llo\n\nevent: end\ndata: bye", {"answer": ".", "event": "event=say"}),
        (SSE, 'event: say\ndata: {"t": "Hé llo"}\n\ndata: {"t": 1}', {"answer": "t", "event": "event=say"}),
        (SSE, ": ping\r\n\r\ndata: Hé\r\n\r\ndata:  llo\r\n\r\ndata: [DONE]\r\n\r\n", {"answer": "."}),
        ("application/x-ndjson", '{"t": "Hé"}\r\n\n{"t": " llo"}\n{"done": true}', {"answer": "t"}),
        (
            SSE,
            'data: {"k": "thought", "t": "Hm."}\n\ndata: {"k": "text", "t": "Hé"}\n\ndata: {"k": "text", "t": " llo"}',
            {"answer": "t", "event": "k=text"},
        ),
    ],
)
def test_where_the_answer_is(service, serve, context, kind, body, options):
    server = serve(lambda e: e.reply(200, {"content-type": kind}, body.encode()))
    agent = service(server.url, **{"request": ASKING} | options)
    assert agent.run(task(), context).final_text == "Hé llo"


def ending(agent, context, **more):
    try:
        outcome = agent.run(task(**more), context)
    except TrialError as error:
        return error.status, error.kind
    return outcome.status, outcome.failure_kind


@pytest.mark.parametrize(
    ("status", "body", "ends_as"),
    [
        (500, "boom", ("agent_error", "http_500")),
        (200, {"error": "boom"}, ("agent_error", "service_error")),
        (503, "", ("infra_error", "service_down")),
        (401, "", ("infra_error", "http_401")),
        (429, "", ("infra_error", "http_429")),
        (200, {"other": "shape"}, ("invalid_adapter", "no_answer")),
    ],
)
@pytest.mark.parametrize("options", [{}, {"request": ASKING, "answer": "reply"}])
def test_whose_fault_a_reply_is(service, serve, context, status, body, ends_as, options):
    assert ending(service(serve(lambda e: e.reply_json(status, body)).url, **options), context) == ends_as


@pytest.mark.parametrize("data", ["", "data: boom\n", 'data: {"status_code": 500}\n'])
@pytest.mark.parametrize("answer", [".", "t"])
def test_an_error_event_is_no_end_of_an_answer(service, serve, context, answer, data):
    body = f'data: {{"t": "Your refund is"}}\n\nevent: error\n{data}\n'
    server = serve(lambda e: e.reply(200, {"content-type": SSE}, body.encode()))
    agent = service(server.url, request=ASKING, answer=answer)
    assert ending(agent, context) == ("agent_error", "service_error")


def test_a_redirect_names_the_right_address(service, serve, context):
    with pytest.raises(TrialError, match="307: use /chat/"):
        service(serve(lambda e: e.reply(307, {"location": "/chat/"}, b"")).url).run(task(), context)


def test_a_service_that_is_down_dies_hangs_up_or_drips(service, serve, context):
    def drip(exchange):
        exchange.begin_stream(200, {})
        while not exchange.close_connection:
            exchange.send_chunk(b" ")
            time.sleep(0.02)

    assert ending(service(f"http://127.0.0.1:{free_port()}"), context) == ("infra_error", "service_down")
    dying = LoopbackServer(lambda _: dying.close())
    assert ending(service(dying.url), context) == ("infra_error", "service_down")
    rude = serve(lambda exchange: setattr(exchange, "close_connection", True))
    assert ending(service(rude.url), context) == ("agent_error", "cut_reply")
    assert ending(service(serve(drip).url), context, timeout_s=0.2) == ("timeout", "timeout")


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ({"request": ASKING}, "names no answer"),
        ({"request": ASKING, "answer": ""}, "takes a path"),
        ({"request": "{q: 1}", "answer": "."}, "must be JSON"),
        ({"request": '{"q": 1}', "answer": "."}, "is asked nothing"),
        ({"request": '{"q": "{{inptu}}"}', "answer": "."}, "Did you mean 'input'"),
        ({"request": "@none.json", "answer": "."}, "cannot read"),
        ({"event": "a=b"}, "needs a path"),
        ({"headers": "A: $NOT_SET_ANYWHERE"}, "NOT_SET_ANYWHERE is not set"),
        ({"headers": "A: $T", "env": {"T": "a\nB: c"}}, "one line"),
        ({"headers": "Bearer x"}, "Name: value"),
        ({"gateway_port": "70000"}, "gateway_port"),
        ({"url": "http://"}, "must be http://HOST"),
        ({"url": "http://127.0.0.1:x"}, "must be http://HOST"),
        ({"url": "http://me:password@127.0.0.1"}, "cannot hold a password"),
        ({"settings": {"max_trial_cost_usd": 1}}, "service.gateway_port=PORT"),
        ({"gateway_port": "9", "env": {"OPENAI_BASE_URL": "http://localhost:9/openai/v1"}}, "call itself"),
    ],
)
def test_bad_input(service, given, says):
    with pytest.raises(UsageError, match=says):
        service(**given).probe("none")


def test_the_fixed_port_tells_trials_apart(serve):
    port = free_port()

    def trial(name):
        gateway = serve(lambda e: e.reply_json(200, [name, *e.keys()]))
        return claimed(port, {"URL": f"{gateway.url}/openai/v1", "KEY": f"sk-kbench-{name * 32}"})

    def call(path="/openai/v1/responses", **headers):
        with httpx.Client(verify=False, trust_env=False, headers={"x-api-key": "any", **headers}) as client:
            reply = client.post(f"http://127.0.0.1:{port}{path}")
        return reply.json() if reply.is_success else reply.status_code

    with contextlib.closing(FixedPort(port)):
        with pytest.raises(UsageError, match="cannot listen"):
            FixedPort(port)
        assert call() == 400
        with trial("a") as a, trial("b") as b:
            assert call(traceparent=a.traceparent) == ["a", "sk-kbench-" + "a" * 32]
            assert call(traceparent=b.traceparent)[0] == "b"
        with trial("c") as c:
            assert call()[0] == call(traceparent=f"00-{'1' * 32}-{'2' * 16}-01")[0] == "c"
            assert (call(traceparent=a.traceparent), call(origin="null")) == (400, 403)
        assert [(claim.calls, claim.problem) for claim in (a, b, c)] == [(1, None), (1, None), (2, None)]
        with trial("d") as d, trial("e") as e:
            assert call() == 400
        assert "traceparent" in d.problem and d.problem == e.problem
        with trial("f") as f:
            assert call("/v1/responses") == 400
        assert f"{port}/openai/v1" in f.problem


@pytest.mark.slow
def test_a_run_caps_a_service_and_counts_one_that_is_down_as_an_error(project, serve, kbench_scripted_model):
    bare_machine(project)
    port, model = free_port(), kbench_scripted_model(["Hi."])

    def spendthrift(exchange):
        url, body = f"http://127.0.0.1:{port}/openai/v1/chat/completions", json.loads(exchange.body)
        with httpx.Client(verify=False, trust_env=False) as client:
            while client.post(url, json=body).is_success:
                pass
        exchange.reply_error(503, "no model")

    project.write("test_it.py", "def test_it(kbench_harness): kbench_harness.run('Hi.')")
    done = project.pytest(
        f"--kbench-harness={serve(spendthrift).url}#up",
        f"--kbench-harness=http://127.0.0.1:{free_port()}#down",
        f"--kbench-option=service.gateway_port={port}",
        "--kbench-option=service.model=gpt-4o",
        "--kbench-option=service.headers=Authorization: Bearer $SHOP",
        "--kbench-max-trial-cost=0.004",
        "--kbench-run-dir=run",
        env=model.env("openai") | {"SHOP": "the-shops-login"},
    )

    found = [
        end for run in project.path.glob("run/*/run.json") for end in endings(project, run.parent).values()
    ]
    assert sorted(found) == [("agent_error", "cost_cap"), ("infra_error", "service_down")], done
    stored = everything_in(project.path / "run")
    assert len(model.requests) == 2 and "Bearer $SHOP" in stored and "the-shops-login" not in stored
