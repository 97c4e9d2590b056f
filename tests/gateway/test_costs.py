"""Whose tokens are counted, and the caps."""

import contextlib
import gzip
import json

import pytest

from pytest_kbench.providers.loopback import LoopbackServer
from tests.support.gateway import endings, flags, script_project, trace_of

A_DOLLAR_A_CALL = ["--kbench-option", "price.mine=1000,0"]


def test_the_wire_is_believed_before_the_harness(project, kbench_scripted_model):
    agents = """
        own = lambda: Outcome(
            usage=Usage(input_tokens=2000, output_tokens=1, cost_usd=99),  # the user's own price wins
            trace=(TraceEvent(type="tool_call", tool_name="own"), TraceEvent(type="message", message="kept")),
        )
        both = lambda: chat("hi", model="mine") and own()
        unpriced = lambda: [chat("hi", model="mine"), chat("hi", model="nobodys")]

        def judged():
            complete(context.helper_model("judge", "anthropic/mine"), [{"role": "user", "content": "?"}], timeout_s=60)
            return chat("hi", model="mine")
    """
    options = script_project(project, agents, ["own", "both", "unpriced", "judged"])
    options += ["--kbench-run-dir=run", "--kbench-model=openai/mine", *A_DOLLAR_A_CALL]

    done = project.pytest(*options, env=kbench_scripted_model(["fine"]).env())

    results = project.results()
    usages = {
        id: (r["usage"]["source"], r["usage"]["inputTokens"], r["usage"].get("costUsd"))
        for id, r in results.items()
    }
    assert usages == {
        "own": ("harness", 2000, 2),
        "both": ("gateway", 1000, 1),
        "unpriced": ("gateway", 2000, None),
        "judged": ("gateway", 1000, 1),
    }, done
    assert [event["type"] for event in trace_of(project, results["both"])] == ["model_call", "message"]
    assert results["judged"]["modelCalls"] == 1
    assert sum(map(float, (project.path / "run/logs/spend.txt").read_text().split())) == 6  # the judge's too


def test_a_trial_is_stopped_at_its_cap(project, kbench_scripted_model):
    agents = """
        def greedy():
            while chat("more", model="mine", stream=True)[0] == 200:
                pass
            return excuse()

        modest = lambda: [chat("hi", model="mine") for _ in range(3)]
        sly = lambda: chat("hi", model="nobodys")[0]
    """
    model = kbench_scripted_model(["fine"])
    options = [*script_project(project, agents, ["greedy", "modest", "sly"]), "--kbench-model=openai/mine"]

    project.pytest(
        *options, "--kbench-run-dir=run", "--kbench-max-trial-cost=2.5", *A_DOLLAR_A_CALL, env=model.env()
    )

    assert endings(project) == {
        "greedy": ("agent_error", "cost_cap"),
        "modest": ("ok", None),
        "sly": ("ok", None),
    }
    assert (project.results()["sly"]["finalText"], flags(project.results()["sly"])) == (
        "400",
        ["unpriced_model"],
    )
    assert len(model.requests) == 6


@pytest.mark.slow
@pytest.mark.parametrize(("how", "in_flight"), [("-n0", 1), ("-n2", 2), ("--kbench-concurrency=2", 2)])
def test_the_runs_cap_holds_across_workers_runs_and_resume(project, kbench_scripted_model, how, in_flight):
    model = kbench_scripted_model(["fine"])
    options = script_project(
        project, "agent = lambda: chat('hi', model='mine')", [f"agent-{n}" for n in range(4)]
    )
    options += [
        "--kbench-model=openai/mine",
        "--kbench-model=anthropic/mine",
        *A_DOLLAR_A_CALL,
        how,
    ]

    first = project.pytest(*options, "--kbench-run-dir=run", "--kbench-max-cost=4.5", env=model.env())

    spent = len(model.requests)
    assert first.code != 0 and "--kbench-max-cost is $4.5" in first.text, first
    assert 5 <= spent <= 4 + in_flight
    assert len(list(project.path.glob("run/*/instances/*/result.json"))) == spent
    project.pytest("--kbench-resume=run", "--kbench-max-cost=4.5", env=model.env())
    assert len(model.requests) == spent
    assert project.pytest("--kbench-resume=run", "--kbench-max-cost=20", env=model.env()).code == 0
    assert len(model.requests) == 8


@pytest.mark.slow
def test_a_cap_stops_the_run_when_an_agent_picks_a_model_with_no_price(project, kbench_scripted_model):
    model = kbench_scripted_model(["fine"])
    options = script_project(project, "agent = lambda: chat('hi', model='mine')", ["agent-1", "agent-2"])

    done = project.pytest(*options, "--kbench-run-dir=run", "--kbench-max-cost=1", env=model.env())

    assert done.code != 0 and "--kbench-option price.mine=" in done.text, done
    assert (project.results(), model.requests) == ({}, [])


def test_with_no_key_nothing_of_the_gateway_is_loaded(project):
    agents = (
        "agent = lambda: [env, sorted({'httpx', 'http.server', 'genai_prices', 'dotenv'} & set(sys.modules))]"
    )

    project.pytest(*script_project(project, agents, ["agent"]), "--kbench-run-dir=run")

    assert project.results()["agent"]["finalText"] == "[{}, []]"


@pytest.mark.slow
def test_compaction_and_hour_long_cache_writes_are_billed_from_a_compressed_reply(project):
    usage = {
        "input_tokens": 1000,
        "output_tokens": 100,
        "cache_creation_input_tokens": 3000,
        "cache_creation": {"ephemeral_1h_input_tokens": 2000, "ephemeral_5m_input_tokens": 1000},
        "iterations": [
            {"type": "compaction", "input_tokens": 500, "output_tokens": 50},
            {"type": "message", "input_tokens": 1000, "output_tokens": 100},
        ],
    }
    reply = json.dumps({"content": [{"type": "text", "text": "fine"}], "usage": usage})
    agents = """
        body = {"model": "claude-haiku-4-5", "messages": [{"role": "user", "content": "hi"}]}
        agent = lambda: request("/v1/messages", body, prefix="ANTHROPIC")
    """
    zipped = gzip.compress(reply.encode())
    server = LoopbackServer(lambda exchange: exchange.reply(200, {"content-encoding": "gzip"}, zipped))
    try:
        env = {"ANTHROPIC_API_KEY": "sk-some-key", "ANTHROPIC_BASE_URL": server.url}
        project.pytest(*script_project(project, agents, ["agent"]), "--kbench-run-dir=run", env=env)
    finally:
        server.close()

    result = project.results()["agent"]
    assert json.loads(result["finalText"]) == [200, reply]
    assert (result["usage"]["inputTokens"], result["usage"]["outputTokens"]) == (4500, 150)
    # For a million: $1 in, $5 out, $1.25 written for five minutes and $2 for an hour
    assert result["usage"]["costUsd"] == pytest.approx((1500 + 150 * 5 + 1000 * 1.25 + 2000 * 2) / 1e6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "cap"),
    [
        ("[chat('hi') for _ in range(5)]", "--kbench-max-cost=9"),
        ("[chat('hi') for _ in range(5)]", "--kbench-max-trial-cost=9"),
        (
            "complete(context.helper_model('judge', 'openai/gpt-4o'), [], timeout_s=60).text",
            "--kbench-max-cost=9",
        ),
    ],
)
def test_replies_without_usage_stop_a_capped_run(project, agent, cap):
    paths = []

    def answer(exchange):
        paths.append(exchange.path)
        exchange.reply_json(200, {"choices": [{"message": {"content": "fine"}, "finish_reason": "stop"}]})

    options = script_project(project, f"agent = lambda: {agent}", ["agent-1", "agent-2", "agent-3"])
    with contextlib.closing(LoopbackServer(answer)) as server:
        done = project.pytest(
            *options, cap, env={"OPENAI_API_KEY": "sk-some-key", "OPENAI_BASE_URL": server.url}
        )

    assert done.code != 0 and "cannot be kept" in done.text and len(paths) == 1, done


@pytest.mark.slow
def test_every_model_is_named_and_another_than_the_chosen_one_pointed_out(project, kbench_scripted_model):
    agents = """
        loyal = lambda: [chat("hi"), chat("hi", model="gpt-4o-2024-08-06")]
        strays = lambda: [chat("hi"), chat("hi", model="gpt-4o-mini")]
    """
    options = [*script_project(project, agents, ["loyal", "strays"]), "--kbench-model=openai/gpt-4o"]

    done = project.pytest(*options, "--kbench-run-dir=run", env=kbench_scripted_model(["fine"]).env())

    summary = project.json("run/summary.json")
    assert project.results()["strays"]["models"] == {"gpt-4o": 1, "gpt-4o-mini": 1}
    assert summary["models"] == {"gpt-4o": 2, "gpt-4o-2024-08-06": 1, "gpt-4o-mini": 1}
    assert summary["otherModels"] == ["gpt-4o-mini"]
    assert "another model than openai/gpt-4o" in done.text and "gpt-4o-mini (1 call)" in done.text


@pytest.mark.slow
def test_after_preload_a_call_loads_nothing(project, kbench_scripted_model):
    agents = """
        import threading
        from pytest_kbench import gateway

        def ahead():
            before = threading.active_count(), len(os.listdir("/dev/fd"))
            gateway.preload()
            assert (threading.active_count(), len(os.listdir("/dev/fd"))) == before

        def agent():
            before = set(sys.modules)
            chat("hi"), chat("hi", stream=True), chat("hi")
            return sorted(set(sys.modules) - before)
    """
    options = [*script_project(project, agents, ["ahead", "agent"]), "--kbench-record=tape"]

    done = project.pytest(*options, "--kbench-run-dir=run", env=kbench_scripted_model(["fine"]).env())

    assert done.code == 0 and project.results()["agent"]["finalText"] == "[]", done
