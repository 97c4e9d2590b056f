import json

import pytest

from pytest_kbench import ScriptedModel, UsageError
from pytest_kbench.benchmarks.scenarios.suite import load_suite
from tests.support.adapters import write_adapter
from tests.support.chats import AGENT, OPTIONS, script
from tests.support.project import Project
from tests.support.scenarios import RUN, says, scenario

COMMAND = f"""{AGENT}
if __name__ == "__main__":
    import json, sys
    print(support(json.loads(sys.argv[1] if sys.argv[1:] else sys.stdin.read())))
"""
REFUND = """
id: refund
run_command: [python, agents.py]
history: [{role: system, content: Be brief.}]
turns:
  - I want my money back.
  - say: Order A100.
    checks:
      - {type: tools_called, params: {tools: [lookup_order]}}
      - {type: output_contains, params: {value: too late}}
simulate: {user: You accept a voucher., max_turns: 4}
checks:
  - {type: output_contains, params: {value: Which order}}
judge: faithful
context: "Refunds: 30 days."
rate: {clarity: How clear the agent was.}
"""
ROWS = """
id: rows
run_command: [python, agents.py]
stdin: true
dataset: rows.csv
input_field: opening
turns:
  - say: Order {{order}}.
    checks: [{type: output_contains, params: {value: too late}}]
rate: {clarity: How clear the agent was.}
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, kbench_cache):
    project = Project(tmp_path_factory.mktemp("chats"), kbench_cache)
    project.write("agents.py", COMMAND)
    project.write("evals/scenarios/refund.yaml", REFUND)
    project.write("evals/scenarios/rows.yaml", ROWS)
    project.write("evals/scenarios/rows.csv", "opening,order\nHi.,A100\nHi.,B7\n")
    command = ["python", "agents.py"]
    scenario(project, "crash", command, says("x"), turns=["crash", "Hello?"])
    scenario(project, "garble", command, says("order"), input="Hi.", simulate={"user": "garble"})
    with ScriptedModel(script) as model:
        project.model = model
        project.done = project.pytest(*RUN, *OPTIONS, "--kbench-record=recording", env=model.env("openai"))
        yield project


STATUSES = {"refund": "ok", "rows-1": "ok", "rows-2": "unresolved", "crash": "agent_error"}
STATUSES["garble"] = "benchmark_error"


@pytest.mark.slow
def test_a_command_gets_the_messages_and_each_turn_is_checked(recorded):
    assert recorded.statuses() == STATUSES, recorded.done
    results = recorded.results()
    endings = {id: result["benchmarkResult"]["chats"][0]["endedBy"] for id, result in results.items()}
    assert endings == {
        "refund": "user",
        "rows-1": "script",
        "rows-2": "script",
        "crash": "agent",
        "garble": "error",
    }
    assert [check["diagnostics"].get("turn") for check in results["refund"]["checks"]] == [2, 2, None]
    assert results["rows-2"]["reason"].startswith("turn 2: output_contains")
    assert results["rows-2"]["metrics"] == results["refund"]["metrics"] == {"clarity": 0.75}
    [asked] = (r for r in recorded.model.requests if r.model == "judge" and "Every claim" in r.text)
    record = json.loads(asked.messages[1]["content"])
    assert record["context"] == "Refunds: 30 days."
    assert [message["content"] for message in record["chat"]] == [
        *("Be brief.", "I want my money back.", "Which order?", "Order A100."),
        *("It is too late for a refund.", "A voucher, then.", "Here is a voucher."),
    ]


@pytest.mark.slow
def test_it_replays_with_no_key(recorded):
    done = recorded.pytest(RUN[0], *OPTIONS, "--kbench-replay=recording", "--kbench-run-dir=replayed")
    assert recorded.statuses("replayed") == STATUSES, done


@pytest.mark.slow
def test_a_stored_chat_is_graded_again_turn_by_turn(recorded):
    calls = len(recorded.model.requests)
    recorded.write("evals/scenarios/rows.yaml", ROWS.replace("too late", "Which order"))
    try:
        done = recorded.kbench("regrade", "run", "--run-dir=again", env=recorded.model.env("openai"))
    finally:
        recorded.write("evals/scenarios/rows.yaml", ROWS)
    assert recorded.statuses("again") == STATUSES | {"rows-1": "unresolved", "rows-2": "ok"}, done
    assert {request.model for request in recorded.model.requests[calls:]} == {"judge"}


SESSION_ADAPTER = """
messages = json.load(open(request["session"]["initialObservation"]["messagesFile"]))
report(finalText=f"{len(messages)} messages")
"""


@pytest.mark.slow
@pytest.mark.parametrize("harness", ["builtin", "./agent", "counter:count"])
def test_other_harnesses_chat_too(project, kbench_scripted_model, harness):
    write_adapter(project, SESSION_ADAPTER, modes=["session"])
    project.write("counter.py", "def count(messages): return f'{len(messages)} messages'")
    turns = [{"say": "Hi.", "checks": [says("1 messages")]}, {"say": "And?", "checks": [says("3 messages")]}]
    scenario(project, "chat", [], turns=turns)
    scenario(project, "single", [], says("messages" if harness != "builtin" else "2 messages"), input="Hi.")
    model = kbench_scripted_model(lambda request: f"{len(request.messages)} messages")
    flags = [f"--kbench-harness={harness}", "--kbench-model=openai/m", "--kbench-sandbox=local"]
    done = project.pytest(*RUN, *flags, env=model.env("openai"))
    assert project.statuses() == {"chat": "ok", "single": "ok"}, done


@pytest.mark.slow
def test_a_harness_that_cannot_chat_is_refused_before_any_trial(project):
    project.write("paid.py", "def agent(instruction): open('paid', 'w')")
    project.write("test_it.py", "def test_it(kbench_harness): kbench_harness.chat().say('Hi.')")
    scenario(project, "a", [], says("x"), input="Hi.")
    scenario(project, "b", [], says("x"), turns=["Hi."])
    done = project.pytest(*RUN, "--kbench-harness=paid:agent")
    assert done.code == 4 and "b: agent cannot chat" in done.text, done
    done = project.pytest("test_it.py", "--kbench-harness=paid:agent", "--kbench-run-dir=python")
    assert [result["failureKind"] for result in project.results("python").values()] == ["cannot_chat"], done
    assert done.code != 0 and not (project.path / "paid").exists()


CHECK = "checks: [{type: output_contains, params: {value: x}}]"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"turns: []\n{CHECK}", "turns: is empty"),
        (f"turns: Hi.\n{CHECK}", "must be a list"),
        (f"turns: [' ']\n{CHECK}", "is empty"),
        (f"turns: [{{user: Hi.}}]\n{CHECK}", "unknown key"),
        ("turns: [Hi.]", "asserts nothing"),
        ("turns:\n- Hi.\n- say: A.\n  checks: [{type: nope}]", "a.yaml:5"),
        ("turns:\n- say: A.\n  checks:\n  - {type: output_contains, params: {valu: x}}", "a.yaml:5"),
        (f"simulate: {{max_turns: 3}}\n{CHECK}", "`user` is missing"),
        (f"simulate: {{user: You., max_turns: 0}}\n{CHECK}", "at least 1"),
        (f"history: [{{role: human, content: Hi.}}]\ninput: A.\n{CHECK}", "'human' is unknown"),
        (f"history: [{{role: user, content: Hi.}}]\n{CHECK}", "nothing is said"),
        (f"context: A policy.\n{CHECK}", "only the judge"),
        (f"rate: {{a=b: Clear.}}\n{CHECK}", "cannot name a metric"),
        ("judge: faithfull", "ready rubrics are faithful"),
        ("judge: matches_expected", "no answer to match"),
        (f"dataset: rows.csv\ninput_field: q\nturns: ['{{{{qq}}}}']\n{CHECK}", "no row has a field 'qq'"),
        (
            f"dataset: rows.csv\ninput_field: q\nsimulate: {{user: '{{{{who}}}}'}}\n{CHECK}",
            "no value for 'who'",
        ),
    ],
)
def test_a_faulty_chat_is_refused_with_its_place(project, text, words):
    project.write("rows.csv", "q,who\nHi.,\nHo.,Ann\n")
    with pytest.raises(UsageError) as error:
        load_suite(project.write("a.yaml", f"id: a\n{text}"), {})
    assert words in str(error.value) and "a.yaml" in str(error.value)


def test_a_turn_is_text_as_typed(project):
    file = project.write("a.yaml", f"id: a\ninput: Hi.\nturns: [no, 02134, {{say: yes}}]\n{CHECK}")
    assert load_suite(file, {}).cases["a"].script == ["Hi.", "no", "02134", "yes"]
