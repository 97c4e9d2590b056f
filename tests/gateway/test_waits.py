"""The gateway's waits are not the agent's time, and a provider's silence is not its fault."""

import time

import pytest

from pytest_kbench.gateway.blame import AgentTime
from pytest_kbench.providers.scripted import Fault
from pytest_kbench.system.clock import CLOCK
from tests.support.gateway import endings, flags

ASK = """
import asyncio, json, os, sys, time, urllib.request

def ask(said, stream=False):
    body = {"model": "gpt-4o", "stream": stream, "messages": [{"role": "user", "content": said}]}
    headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    return urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)).read()

def agent(script):
    for word in script.split():
        time.sleep(float(word)) if word[0].isdigit() else ask(word, stream=word == "stall")
    return "done"

async def async_agent(script):
    return await asyncio.to_thread(agent, script)

if __name__ == "__main__":
    print(agent(sys.argv[1]))
"""


def python_tests(project, scripts, limit_s):
    project.write("ask.py", ASK)
    tests = (
        f"def test_{name}(kbench_harness):\n    kbench_harness.run({script!r}, timeout_s={limit_s})\n"
        for name, script in scripts.items()
    )
    project.write("test_it.py", "".join(tests))
    return ["--kbench-run-dir=run", "--kbench-model=openai/gpt-4o"]


@pytest.mark.slow
@pytest.mark.parametrize("harness", ["ask:agent", "ask:async_agent", "builtin", "command", "./in_bwrap"])
def test_a_wait_longer_than_the_limit_is_no_timeout(project, kbench_scripted_model, harness, request):
    model = kbench_scripted_model(["done"], faults=[Fault(429, retry_after_s=2), Fault(503, retry_after_s=2)])
    options = [*python_tests(project, {"it": "hello 0.1"}, 3), f"--kbench-harness={harness}"]
    if harness == "command":
        project.write(
            "evals/scenarios/a.yaml",
            "{id: a, input: hello, timeout: 3, run_command: [python, ask.py], output: reply, "
            "checks: [{type: max_duration, params: {max_seconds: 3}}]}",
        )
        options.append("--kbench-benchmark=scenarios")
    elif harness == "./in_bwrap":
        request.getfixturevalue("bwrap")
        project.write("in_bwrap/ask.py", ASK)
        project.write("in_bwrap/runner.sh", 'python3 "$(dirname "$0")/ask.py" hello\n')
    options.append(f"--kbench-sandbox={'bwrap' if harness == './in_bwrap' else 'local'}")

    done = project.pytest(*options, env=model.env())

    [result] = project.results().values()
    assert (result["status"], flags(result)) == ("ok", []), done
    assert result["waitMs"] >= 4000 and result["agentMs"] < 3000
    assert project.json("run/summary.json")["waitMs"] == result["waitMs"]
    assert "for rate limits and retries" in done.text


@pytest.mark.slow
@pytest.mark.parametrize("harness", ["ask:agent", "builtin"])
def test_silence_is_the_providers_fault_and_slowness_the_agents(project, kbench_scripted_model, harness):
    def answer(request):
        said = request.messages[-1]["content"]
        time.sleep({"silent": 30, "slow": 1}.get(said, 0))
        return Fault("stall") if said == "stall" else "fine"

    silent = {"first": "silent", "stream": "stall"}
    slow = {}
    if harness != "builtin":
        silent["later"] = "hello 1 silent"
        slow = {"sleeps": "hello 9", "mid_call": "1.5 slow 9"}
    options = python_tests(project, silent | slow, 2)

    project.pytest(
        *options,
        f"--kbench-harness={harness}",
        "--kbench-sandbox=local",
        env=kbench_scripted_model(answer).env(),
    )

    assert {id.partition("::test_")[2]: ending for id, ending in endings(project).items()} == {
        **dict.fromkeys(silent, ("provider_error", "no_answer")),
        **dict.fromkeys(slow, ("timeout", "timeout")),
    }


@pytest.mark.slow
def test_waits_past_their_bound_earn_no_time_and_no_blame(project, kbench_scripted_model):
    model = kbench_scripted_model(["done"], faults=[Fault(503, retry_after_s=1.5)])
    options = python_tests(project, {"it": "hello 60"}, 6)

    project.pytest(
        *options, "--kbench-harness=ask:agent", "--kbench-option=gateway.max_wait=0.3", env=model.env()
    )

    [result] = project.results().values()
    assert (result["status"], result["failureKind"]) == ("provider_error", "long_waits")
    assert flags(result) == ["unverified_excuse"]


@pytest.mark.parametrize(("limit_s", "most_s"), [(5, 60), (100, 300)])
def test_overlapping_waits_count_once_and_the_clock_stops_only_so_long(limit_s, most_s):
    def given_back_s():
        return time.monotonic() - CLOCK.now() - before_s

    before_s = time.monotonic() - CLOCK.now()
    agent, now = AgentTime(limit_s, None), time.monotonic()
    agent.count_wait(now, now + 10)
    agent.count_wait(now + 4, now + 12)
    assert given_back_s() == pytest.approx(12, abs=0.5)
    agent.count_wait(now, now + 10_000)
    assert given_back_s() == pytest.approx(most_s, abs=0.5)
