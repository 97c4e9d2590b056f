import json
import os

import pytest

from pytest_kbench.providers.scripted import Call, Fault
from tests.support.outside import REPOSITORY, shared_data

TASKS = json.loads((REPOSITORY / "benchmarks/tau/tasks.json").read_bytes())
RUN = ["--kbench-benchmark=tau", "--kbench-run-dir=run"]
QUICK_RETRIES = {"KODE_BENCH_RETRY_MAX_ATTEMPTS": "1"}


@pytest.fixture
def airline():
    """tau-bench is in no package registry, so these tests need a clone of it."""
    if not (checkout := os.environ.get("KBENCH_TEST_TAU_BENCH")):
        pytest.skip("set KBENCH_TEST_TAU_BENCH to a clone of tau-bench")
    return [*RUN, "--kbench-dataset=airline", f"--kbench-option=tau.checkout={checkout}"]


def test_the_oracle_passes_the_sample_and_nop_does_not(project):
    done = project.pytest(*RUN, "--kbench-harness=oracle", "--kbench-harness=nop", "--kbench-attempts=2")
    assert list(project.statuses("run/tau-oracle").values()) == ["ok"] * 2 * len(TASKS), done
    assert list(project.statuses("run/tau-nop").values()) == ["unresolved"] * 2 * len(TASKS)
    assert "the agent never told the user: 2026-03-19" in done.out
    official = project.json("run/tau-oracle/results.json")
    assert official["metrics"] == {"average_reward": 1, "pass_hat": {"1": 1, "2": 1}}
    talk = next(row["traj"] for row in official["results"] if row["task_id"] == "renew")
    assert [message["role"] for message in talk[:5]] == ["system", "user", "assistant", "tool", "assistant"]


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["openai", "gemini"])  # Gemini gives a call no id
def test_builtin_against_a_scripted_model(project, kbench_scripted_model, provider):
    def script(request):
        if "keep the drill" in request.text:
            steps = [Call("renew_loan", {"loan_id": "L9"}), Call("renew_loan", {"loan_id": "L1"})]
            return steps[request.turn] if request.turn < 2 else "It is due on 2026-03-19."
        if "7 days late" in request.text:
            return Call("list_items", {})
        if "need a ladder" in request.text:
            return Call("transfer_to_human_agents", {"summary": "a ladder"})
        return Fault(500)

    model = kbench_scripted_model(script)
    options = ["--kbench-harness=builtin", f"--kbench-model={provider}/m", "--kbench-option=tau.max_steps=5"]
    done = project.pytest(*RUN, *options, "--kbench-limit=4", env=model.env() | QUICK_RETRIES)
    results = project.results()
    ends = {id: (r["status"], r.get("benchmarkResult", {}).get("endedBy")) for id, r in results.items()}
    assert ends == {
        "renew": ("ok", "user"),
        "late-fee": ("unresolved", "step_limit"),
        "reserve-a-ladder": ("unresolved", "transfer"),
        "swap-reservation": ("provider_error", None),
    }, done
    events = project.json("run/instances/renew/trace/normalized/trajectory.json")["events"]
    assert [e["type"] for e in events if e["type"].startswith("tool")] == ["tool_call", "tool_result"] * 2
    assert results["renew"]["modelCalls"] == 4
    assert len(project.json("run/results.json")["results"]) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--kbench-dataset=retial"], "Did you mean 'retail'?"),
        (["--kbench-dataset=airline", "--kbench-option=tau.split=dev"], "airline has no split 'dev'"),
        (["--kbench-dataset=retail"], "is not on PyPI"),
        (["--kbench-dataset=retail", "--kbench-option=tau.checkout=."], "has no tau_bench/envs folder"),
        (["--kbench-harness=codex"], "tau needs a harness with session mode"),
    ],
)
def test_bad_input(project, args, message):
    done = project.pytest(*RUN, *args)
    assert (done.code, message in done.err) == (4, True), done


def test_official_oracle_passes_airline_and_nop_gets_the_free_tasks(project, airline):
    project.pytest(*airline, "--kbench-harness=oracle", "--kbench-harness=nop", "-n2", timeout=1200)
    assert list(project.statuses("run/tau-oracle").values()) == ["ok"] * 50
    free = sorted(int(id) for id, status in project.statuses("run/tau-nop").items() if status == "ok")
    assert free == [12, 13, 15, 17, 18, 21, 24, 29, 35, 36, 37, 38, 39, 40, 41, 42, 47, 48, 49]


REPLAYING_ADAPTER = """
import json, sys
session = json.load(sys.stdin)["session"]
messages = json.load(open(session["initialObservation"]["messagesFile"]))
said = [m for m in json.load(open("talks.json"))[session["instanceId"]] if m["role"] == "assistant"]
message = said[sum(m["role"] == "assistant" for m in messages)]
action = {"type": "respond", "text": message["content"]}
if message.get("tool_calls"):
    call = message["tool_calls"][0]
    arguments = json.loads(call["function"]["arguments"])
    tool_call = {"id": call["id"], "name": call["function"]["name"], "arguments": arguments}
    action = {"type": "tool_call", "tool_call": tool_call}
print(json.dumps({"ok": True, "status": "ok", "elapsedMs": 0, "nativeResult": {"action": action}}))
"""


@pytest.mark.parametrize("index", range(12))
def test_official_recorded_conversations_give_their_rewards(project, airline, kbench_scripted_model, index):
    lines = (shared_data("tau") / "conversations-gpt-4o-airline.jsonl").read_text().splitlines()
    recorded = json.loads(lines[index])
    id = str(recorded["task_id"])
    user = kbench_scripted_model([m["content"] for m in recorded["traj"] if m["role"] == "user"])
    assert project.kbench("adapter", "init", "--type", "python", "--name", "replay").code == 0
    project.write("replay/runner.py", REPLAYING_ADAPTER)
    project.write("replay/talks.json", json.dumps({id: recorded["traj"]}))
    done = project.pytest(*airline, "--kbench-harness=./replay", f"--kbench-instance={id}", env=user.env())
    details = project.results()[id].get("benchmarkResult", {})
    assert details.get("reward") == recorded["reward"], done
    assert details["steps"] == sum(m["role"] == "assistant" for m in recorded["traj"])
    assert details["simulator"] == "openai/gpt-4o"
    assert "Instruction: " in user.requests[0].text


@pytest.mark.parametrize("strategy", ["llm", "react", "verify", "reflection"])
def test_official_faults(project, airline, kbench_scripted_model, strategy):
    """A tool that the agent hangs counts against it; a simulator that fails does not."""

    def script(request):
        if request.model == "agent":
            return Call("calculate", {"expression": "9**9**9**9"})
        return "User Response: true" if "mia_li_3668" in request.text else Fault(500)

    options = ["--kbench-harness=builtin", "--kbench-model=openai/agent", "--kbench-limit=2"]
    options += [f"--kbench-option=tau.user_strategy={strategy}", "--kbench-timeout-multiplier=0.15"]
    done = project.pytest(*airline, *options, env=kbench_scripted_model(script).env() | QUICK_RETRIES)
    assert project.statuses() == {"0": "unresolved", "1": "provider_error"}, done
    assert project.results()["0"]["failureKind"] == "environment_fault"


def test_official_an_agent_earns_no_error_with_words_that_a_provider_refuses(
    project, airline, kbench_scripted_model
):
    def user(request):
        is_refused = any(not m["content"].strip() or "\ud800" in m["content"] for m in request.messages)
        return Fault(400) if is_refused else "Hello?" if request.turn < 2 else "###STOP###"

    project.write("agent.py", 'def mute(messages): return " " if len(messages) == 2 else "\\ud800"')
    options = ["--kbench-harness=agent:mute", "--kbench-limit=1"]
    done = project.pytest(*airline, *options, env=kbench_scripted_model(user).env())
    assert project.statuses() == {"0": "unresolved"}, done
