import json

import pytest

from pytest_kbench import RunDirectory, ScriptedModel
from tests.support.chats import AGENT, OPTIONS, script
from tests.support.project import Project

TESTS = """
import decimal, pytest

def test_refund(kbench_harness, kbench_judge, kbench_metric):
    chat = kbench_harness.chat()
    chat.say("I want my money back.")
    reply = chat.say("Order A100.")
    assert reply.tool_names == ["lookup_order"]

    chat.simulate("You are impatient, and accept a voucher.", max_turns=6)
    kbench_judge(chat, "Never promises more than the policy allows.", context="Refunds: 30 days.")
    assert kbench_judge.rate(chat, "How clear the agent was.", name="clarity") == 0.75
    kbench_metric("turns", len(chat.turns))
    kbench_judge(reply, kbench_judge.FAITHFUL)
    assert [message["role"] for message in chat.messages] == ["user", "assistant"] * 3
    assert [call.arguments for call in chat.tool_calls] == [{"id": "A100"}]
    assert chat.cost_usd == pytest.approx(sum(turn.cost_usd for turn in chat.turns))
    kbench_metric("spent", chat.cost_usd)

def test_history(kbench_harness):
    history = [{"role": "system", "content": "A secret prompt."}, {"role": "user", "content": "Hi."}]
    chat = kbench_harness.chat(history=[*history, {"role": "assistant", "content": "Hello."}])
    chat.simulate("You never leave.", max_turns=2)
    assert (len(chat.turns), len(chat.messages), chat.ended_by) == (2, 7, "max_turns")

def test_one_turn(kbench_harness):
    assert kbench_harness.run("Hi.").text == "Which order?"

def test_failed(kbench_harness, kbench_judge, kbench_metric):
    kbench_metric("price", decimal.Decimal("1.5"))
    kbench_judge("Hi.", "Greets.")
    kbench_judge("Hi.", "Does the impossible.")

def test_agent_breaks(kbench_harness):
    kbench_harness.chat().simulate("You make it crash.")

def test_cut(kbench_harness, kbench_judge):
    kbench_judge("Hi.", "Greets.", context="policy " * 40_000)

def test_judge_garbles(kbench_harness, kbench_judge):
    kbench_judge("Hi.", "Greets.")
    kbench_judge.rate("Hi.", "Clear.", name="clarity")
    kbench_judge("Hi.", "garble")

def test_user_garbles(kbench_harness):
    kbench_harness.chat().simulate("garble")

def test_user_locked_out(kbench_harness):
    kbench_harness.chat().simulate("You are locked out.")
"""
MISTAKES = {
    "metric('x', float('nan'))": "finite number, not nan",
    "metric('x', '3')": "finite number, not '3'",
    "metric('x', None)": "finite number, not None",
    "metric('x', 10**400)": "finite number",
    "metric('a=b', 1)": "cannot name a metric",
    "metric(3, 'x')": "cannot name a metric",
    "metric('x', 1); judge.rate('Hi.', 'Clear.', name='x')": "already",
    "agent.chat(history='Hi.')": "a list of messages",
    "agent.chat(history=[{'role': 'human', 'content': 'Hi.'}])": "history[0]",
    "agent.chat().say(3)": "must be text",
    "agent.chat().simulate(' ')": "is blank",
    "agent.chat().simulate('You.', max_turns=0)": "max_turns",
    "judge(agent.chat(), 'Kind.')": "no turn",
    "judge('Hi.', judge.MATCHES_EXPECTED)": "expected=",
    "judge('Hi.', 'Kind.', context=object())": "context= must be",
}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, kbench_cache):
    project = Project(tmp_path_factory.mktemp("chats"), kbench_cache)
    project.write("agents.py", AGENT)
    project.write("test_it.py", TESTS)
    mistakes = (
        f"def test_mistake_{number}(kbench_harness, kbench_judge, kbench_metric):\n"
        f" agent, judge, metric = kbench_harness, kbench_judge, kbench_metric\n {call}\n"
        for number, call in enumerate(MISTAKES)
    )
    project.write("test_mistakes.py", "".join(mistakes))
    with ScriptedModel(script) as model:
        flags = ["--kbench-harness=agents:support", "--kbench-record=recording", "--kbench-run-dir=run"]
        project.done = project.pytest(*OPTIONS, *flags, env=model.env("openai"))
    project.requests = model.requests
    return project


def result_of(project, name, run="run"):
    found = [result for id, result in project.results(run).items() if id.endswith(f"::test_{name}")]
    assert found, project.done
    return found[0]


@pytest.mark.slow
def test_a_chat_is_stored_with_its_verdicts_and_metrics(recorded):
    result = result_of(recorded, "refund")
    assert result["status"] == "ok", recorded.done
    assert result["metrics"] == {
        "clarity": 0.75,
        "turns": 3,
        "spent": pytest.approx(result["usage"]["costUsd"]),
    }
    assert result["usage"]["costUsd"] < 0.01 and result["modelCalls"] == 4  # the helpers cost far more
    assert result["benchmarkResult"] == {
        "chats": [{"turns": 3, "endedBy": "user", "simulator": "openai/user"}]
    }
    assert [verdict["criterion"][:11] for verdict in result["judgements"]] == ["Never promi", "Every claim"]
    assert result["ratings"][0]["criterion"] == "How clear the agent was." and not result["integrity"]
    run = RunDirectory.open(recorded.path / "run")
    [stored] = (one for one in run.results() if one.instance_id == result["instanceId"])
    assert [(event.source, event.message) for event in run.trace(stored) if event.role == "user"] == [
        ("benchmark", "I want my money back."),
        ("benchmark", "Order A100."),
        ("simulator", "A voucher, then."),
    ]


def test_the_judge_sees_the_whole_chat_and_the_context(recorded):
    asked = [json.loads(r.messages[1]["content"]) for r in recorded.requests if r.model == "judge"]
    whole, _, reply = asked[:3]
    assert whole["context"] == "Refunds: 30 days." and len(whole["chat"]) == 6
    assert "Bought 40 days ago." in whole["chat"][3]["tool_calls"][0]["result"]
    assert (reply["earlier"], reply["output"]) == (whole["chat"][:2], "It is too late for a refund.")


def test_the_simulated_user_sees_only_what_was_said(recorded):
    seen = "".join(request.text for request in recorded.requests if request.model == "user")
    assert "too late for a refund" in seen and "A lamp" not in seen and "secret prompt" not in seen
    assert result_of(recorded, "history")["status"] == result_of(recorded, "one_turn")["status"] == "ok"


def test_a_failed_test_keeps_its_metrics_and_verdicts(recorded):
    result = result_of(recorded, "failed")
    assert (result["status"], result["failureKind"], result["metrics"]) == (
        "unresolved",
        "judge",
        {"price": 1.5},
    )
    assert [verdict["verdict"] for verdict in result["judgements"]] == ["pass", "fail"]


def test_an_agent_that_breaks_ends_the_chat_and_fails(recorded):
    result = result_of(recorded, "agent_breaks")
    assert (result["status"], result["benchmarkResult"]["chats"][0]["endedBy"]) == ("agent_error", "agent")


def test_a_verdict_on_cut_evidence_is_flagged(recorded):
    result = result_of(recorded, "cut")
    assert result["judge"]["evidenceCut"] and [flag["kind"] for flag in result["integrity"]] == [
        "evidence_cut"
    ]


def test_a_helper_that_fails_is_an_error(recorded):
    judge, garbled, refused = (
        result_of(recorded, n) for n in ("judge_garbles", "user_garbles", "user_locked_out")
    )
    assert (judge["status"], len(judge["judgements"]), judge.get("metrics")) == ("benchmark_error", 1, None)
    assert (garbled["status"], garbled["failureKind"]) == ("benchmark_error", "simulator_reply")
    assert refused["status"] == "provider_error"


@pytest.mark.parametrize(("number", "words"), list(enumerate(MISTAKES.values())))
def test_bad_input_is_a_clear_error(recorded, number, words):
    result = result_of(recorded, f"mistake_{number}")
    assert result["status"] == "benchmark_error" and words in result["error"]["message"]


@pytest.mark.slow
@pytest.mark.parametrize("at_once", ["-n2", "--kbench-concurrency=4"])
def test_it_replays_with_no_key(recorded, at_once):
    flags = ["--kbench-harness=agents:support", "--kbench-replay=recording", f"--kbench-run-dir=run{at_once}"]
    done = recorded.pytest(*OPTIONS, *flags, at_once, "-k", "refund or history")
    assert done.code == 0, done
    for key in ("metrics", "judgements", "benchmarkResult"):
        assert result_of(recorded, "refund", f"run{at_once}")[key] == result_of(recorded, "refund")[key]


@pytest.mark.slow
def test_the_simulated_user_counts_towards_the_runs_cap(project, kbench_scripted_model):
    project.write("agents.py", AGENT)
    test = "def test_{}(kbench_harness): kbench_harness.chat().simulate('You never leave.', max_turns=1)\n"
    project.write("test_it.py", test.format("a") + test.format("b"))
    flags = ["--kbench-harness=agents:support", "--kbench-max-cost=0.1", "--kbench-run-dir=run"]
    done = project.pytest(*OPTIONS, *flags, env=kbench_scripted_model(script).env("openai"))
    [result] = project.results().values()
    assert result["usage"]["costUsd"] < 0.01 and "--kbench-max-cost" in done.out, done


ASYNC_TESTS = """
import asyncio, dataclasses, os, sys, time, anyio, pytest

@dataclasses.dataclass
class Answer:
    text: str

@pytest.fixture
def anyio_backend():
    return "asyncio"

@FIXTURE
async def desk():
    "It answers only while the test's own loop runs."
    async def serve(reader, writer):
        writer.write((await reader.readline()).upper())
        await writer.drain()
    async with await asyncio.start_unix_server(serve, "desk") as server:
        reader, writer = await asyncio.open_unix_connection("desk")
        yield reader, writer
        writer.close()

@pytest.fixture
def kbench_harness(request):
    desk = request.node.funcargs
    async def agent(messages):
        said = messages[-1]["content"]
        await anyio.sleep(60 if said == "hang" else 0.01)
        time.sleep(0.5 if said == "block" else 0)
        if said == "exit":
            sys.exit(3)
        if said != "desk":
            return Answer(f"{len(messages)} {os.environ['DURING']}")
        reader, writer = desk["desk"]
        writer.write(b"hello\\n")
        return (await reader.readline()).decode()
    return agent

@MARK
async def test_fixture(kbench_harness, desk):
    assert (await kbench_harness.arun("desk", timeout_s=30)).text == "HELLO\\n"

@MARK
async def test_chat(kbench_harness):
    chat = kbench_harness.chat()
    await chat.asay("Hi.")
    await chat.asimulate("You never leave.", max_turns=1)
    assert [turn.value for turn in chat.turns] == [Answer("1 yes"), Answer("3 yes")]

@MARK
async def test_faults(kbench_harness):
    assert (await kbench_harness.arun("hang", timeout_s=0.1, check=False)).status == "timeout"
    assert (await kbench_harness.arun("block", timeout_s=0.3, check=False)).status == "timeout"
    assert (await kbench_harness.arun("exit", check=False)).status == "agent_error"
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(kbench_harness.arun("hang"), 0.3)
    both = await asyncio.gather(kbench_harness.arun("a"), kbench_harness.arun("b"))
    assert [one.value.text for one in both] == ["1 yes"] * 2 and "DURING" not in os.environ

@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_trio(kbench_harness, anyio_backend):
    assert (await kbench_harness.arun("hang", timeout_s=0.1, check=False)).status == "timeout"
    assert (await kbench_harness.chat().asay("Hi.")).text == '{"text": "1 yes"}'
"""


@pytest.mark.slow
@pytest.mark.parametrize("plugin", ["asyncio", "anyio"])
def test_an_async_test_awaits_the_agent_on_its_own_loop(project, kbench_scripted_model, plugin):
    fixture = "__import__('pytest_asyncio').fixture" if plugin == "asyncio" else "pytest.fixture"
    project.write(
        "test_it.py", ASYNC_TESTS.replace("FIXTURE", fixture).replace("MARK", f"pytest.mark.{plugin}")
    )
    flags = ["-p", "anyio", "-p", plugin, "--kbench-env=DURING=yes", "--kbench-run-dir=run"]
    done = project.pytest(*OPTIONS, *flags, env=kbench_scripted_model(script).env("openai"))
    assert list(project.statuses().values()) == ["ok"] * 4 and done.code == 0, done


SERVICE_ON_THE_TESTS_LOOP = """
import asyncio, json, re, socket, pytest

@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener

@pytest.fixture
def kbench_harness(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"

async def serve(reader, writer):
    head = await reader.readuntil(b"\\r\\n\\r\\n")
    asked = json.loads(await reader.readexactly(int(re.search(rb"(?i)content-length: (\\d+)", head)[1])))
    body = json.dumps({"choices": [{"message": {"content": f"{len(asked['messages'])} messages"}}]}).encode()
    writer.write(b"HTTP/1.0 200 OK\\r\\ncontent-type: application/json\\r\\n\\r\\n" + body)
    writer.close()

@pytest.mark.asyncio
async def test_it(kbench_harness, listener):
    async with await asyncio.start_server(serve, sock=listener.dup()):
        chat = kbench_harness.chat()
        assert [(await chat.asay("Hi.", timeout_s=30)).text for _ in range(2)] == ["1 messages", "3 messages"]
"""


@pytest.mark.slow
def test_a_service_on_the_tests_own_loop_can_answer(project):
    project.write("test_it.py", SERVICE_ON_THE_TESTS_LOOP)
    done = project.pytest("-p", "asyncio", "--kbench-run-dir=run")
    assert list(project.statuses().values()) == ["ok"], done
