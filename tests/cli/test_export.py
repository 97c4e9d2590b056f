import csv
import io
import json
import random
import subprocess

import pytest

from pytest_kbench.providers.scripted import Call
from tests.support.outside import TOOLS, unavailable
from tests.support.runs import write_run

VALIDATE = """
import pathlib
from harbor.models.trajectories import Trajectory
print(len([Trajectory.model_validate_json(file.read_bytes()) for file in pathlib.Path("atif").glob("*/*.json")]))
"""


def table(project, *args):
    done = project.kbench("export", *args)
    assert done.code == 0, done
    return list(csv.DictReader(io.StringIO(done.out, newline="")))


def tau_run(project, scripted):
    model = scripted([("Wait.", Call("renew_loan", {"loan_id": "L1"})), "It is due on 2026-03-19."])
    options = ["--kbench-benchmark=tau", "--kbench-instance=renew", "--kbench-run-dir=run"]
    project.pytest(*options, "--kbench-harness=builtin", "--kbench-model=openai/gpt-4o", env=model.env())
    return model


def odd_events(name, attempt, letter):
    """As an adapter's own trace may be."""
    chance = random.Random(name)
    odd = [None, "", "x", "\ud800", 3, [1], {"inputTokens": "many"}, {"inputTokens": 2}]
    fields = {
        "type": ["message", "model_call", "tool_call", "tool_result", "error", "thought"],
        "ts": ["2026-01-02T03:04:05Z", "noon", ""],
        "role": [None, "user", "assistant", "system", "tool"],
        "callId": [None, "a", "b"],
        "toolName": [None, "bash"],
    }
    return {
        "events": [
            {key: chance.choice(values) for key, values in fields.items()}
            | {"message": f"said {number}."}
            | {"extra": {key: chance.choice(odd) for key in ("model", "reasoning", "usage", "parameters")}}
            for number in range(chance.randrange(12))
        ]
    }


def test_a_step_is_a_reply_with_its_calls_results_and_tokens(project, kbench_scripted_model):
    model = tau_run(project, kbench_scripted_model)
    done = project.kbench("export", "run", "-o", "atif")
    assert (done.code, done.err) == (0, "Wrote 1 trajectory file in atif\n")
    (file,) = project.path.glob("atif/*/renew+1.json")
    exported = json.loads(file.read_bytes())
    steps = exported["steps"]
    assert [step["source"] for step in steps] == ["user", "agent", "agent", "user", "agent", "user"]
    (call,), (result,) = steps[1]["tool_calls"], steps[1]["observation"]["results"]
    assert (steps[1]["message"], call["function_name"], call["arguments"]) == (
        "Wait.",
        "renew_loan",
        {"loan_id": "L1"},
    )
    assert result["source_call_id"] == call["tool_call_id"] and "2026-03-19" in result["content"]
    tokens = sum(step["metrics"]["prompt_tokens"] for step in steps if "metrics" in step)
    assert tokens == exported["final_metrics"]["total_prompt_tokens"] == model.billed.input_tokens
    assert exported["extra"]["kbench"]["status"] == "ok" and "sample dataset" in exported["notes"]


def test_no_event_is_lost(project):
    write_run(project.path / "odd", {f"i{n}": "P" for n in range(60)}, more=odd_events)
    assert project.kbench("export", "odd", "-o", "atif").code == 0
    for n in range(60):
        text = (project.path / f"atif/odd/i{n}+1.json").read_text()
        events = odd_events(f"i{n}", 1, "P")["events"]
        assert all(event["message"] in text for event in events if event["type"] != "tool_call")
        assert text.count('"function_name"') == sum(event["type"] == "tool_call" for event in events)


@pytest.mark.slow
def test_harbors_own_models_accept_every_file(project, kbench_scripted_model):
    if not (python := TOOLS / "harbor/bin/python").exists():
        unavailable("Harbor is not installed")
    tau_run(project, kbench_scripted_model)
    names = ["../up", "Case", "case", *(f"i{n}" for n in range(200))]
    write_run(project.path / "odd", dict.fromkeys(names, "PE?"), more=odd_events)
    assert project.kbench("export", "run", "odd", "-o", "atif").code == 0
    checked = subprocess.run([python, "-c", VALIDATE], cwd=project.path, capture_output=True, text=True)
    assert checked.stdout == f"{1 + 2 * len(names)}\n", checked.stderr


def test_csv_has_each_planned_trial_and_no_formula(project):
    answers = ["=1+1", "+1", "-2+3", "@SUM(A1)", " \t=cmd", "\rx", 'a,"b"\nc', "é\ud800\0", "x" * 40_000]

    def more(name, attempt, letter):
        return {"final_text": answers[attempt - 1], "metrics": {"gain": -0.5}} if name == "=a" else {}

    write_run(project.path / "run", {"=a": "P" * len(answers), "b": "FE?"}, more=more)
    rows = table(project, "run")
    first = [row for row in rows if row["instance"] == "'=a"]
    assert [row["answer"] for row in first[:8]] == [*(f"'{text}" for text in answers[:6]), answers[6], "é?"]
    assert len(first[8]["answer"]) < 32_767 and "8000 characters left out" in first[8]["answer"]
    assert (first[0]["metric:gain"], first[0]["cost_usd"]) == ("-0.5", "")
    others = [(row["status"], row["passed"]) for row in rows if row["instance"] == "b"]
    assert others == [("unresolved", "0"), ("infra_error", ""), ("missing", "")]
    assert project.kbench("export", "run", "-o", "Trials.CSV").code == 0
    assert (project.path / "Trials.CSV").read_bytes().startswith(b"\xef\xbb\xbfrun,benchmark,")


def test_a_damaged_result_is_named(project):
    write_run(project.path / "run", {"a": "P", "b": "P"})
    project.write("run/instances/b/result.json", "{")
    done = project.kbench("export", "run", "-o", "atif")
    assert "left out" in done.err and "instances/b/result.json" in done.err and "Wrote 1 " in done.err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--format=atif"], "Name a folder"),
        (["--format=atif", "-o", "run/output.jsonl"], "Name a folder"),
        (["-o", "trials.xlsx"], "no folder and no .csv file"),
        (["--format=csv", "-o", "run"], "cannot write run"),
        (["--format=csv", "-o", "run/run.json"], "belongs to a run directory"),
    ],
)
def test_bad_input(project, args, message):
    write_run(project.path / "run", {"a": "P"})
    done = project.kbench("export", "run", *args)
    assert (done.code, message in done.err) == (1, True), done
