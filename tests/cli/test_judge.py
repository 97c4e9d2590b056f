import json

import pytest

from pytest_kbench.providers.scripted import ScriptedModel
from tests.support.scenarios import RUN, asking, check, reporting, says, scenario, shell, span, verdict

POLITE = "criterion: It is polite.\npass: It thanks.\nfail: It does not.\nexamples: [{output: Thanks, label: pass}]\n"


def record_of(request):
    return json.loads(request.messages[1]["content"])


def as_the_output_says(request):
    """A judge whose verdict is the agent's first word."""
    word = record_of(request)["output"].split()[0]
    return "I think so: " + verdict("pass") if word == "prose" else verdict(word)


@pytest.fixture
def judged(project):
    for word in ("pass", "fail", "uncertain", "prose"):
        command = shell(f"echo {word} | tee -a ran.log {word}.txt")
        written = check("file_contains", path=f"{word}.txt", value=word)
        scenario(project, word, command, written, criteria="Be good.", input="Hello.")
    scenario(project, "unchecked", ["echo", "pass"], says("absent"), criteria="Be good.")
    scenario(project, "crash", ["false"], criteria="Be good.")
    return {
        "pass": "ok",
        "fail": "unresolved",
        "uncertain": "unresolved",
        "prose": "benchmark_error",
        "unchecked": "unresolved",
        "crash": "agent_error",
    }


def test_the_judge_decides_after_the_checks_and_replays_with_no_key(project, judged):
    with ScriptedModel(as_the_output_says) as model:
        done = project.pytest(*RUN, "--kbench-record=tape", env=model.env("anthropic"))
    assert project.statuses() == judged, done
    assert [(request.wire, request.model) for request in model.requests] == [
        ("messages", "claude-sonnet-4-6")
    ] * 5
    assert "usage" not in project.results()["pass"]  # the judge's tokens are not the agent's
    assert (
        (project.path / "run/instances/prose/artifacts/judge-reply.txt").read_text().startswith("I think so")
    )
    done = project.pytest(RUN[0], "--kbench-run-dir=again", "--kbench-replay=tape")
    assert project.statuses("again") == judged, done


def test_without_a_key_only_judged_scenarios_are_refused(project):
    scenario(project, "judged", ["touch", "ran"], criteria="Be good.")
    scenario(project, "plain", ["echo", "a"], says("a"))
    done = project.pytest(*RUN)
    assert (done.code, (project.path / "ran").exists()) == (4, False)
    assert "OPENAI_API_KEY" in done.err
    assert project.pytest(*RUN, "-k", "plain").code == 0


def test_a_stored_run_is_graded_again_without_the_agent(project, judged):
    with ScriptedModel(as_the_output_says) as model:
        project.pytest(*RUN, "--kbench-option=judge.model=openai/first", env=model.env())
    before = {file: file.read_bytes() for file in (project.path / "run").rglob("*") if file.is_file()}
    scenario(project, "unchecked", ["echo", "pass"], says("pass"), criteria="Be good.")
    scenario(project, "pass", ["true"], check("file_contains", path="new.txt", value="a"), input="Hello.")
    scenario(project, "uncertain", ["true"], says("uncertain"), input="Another question.")
    with ScriptedModel([verdict("pass")]) as model:
        done = project.kbench("judge", "run", "--run-dir=new", env=model.env())
    assert project.statuses("new") == {
        **dict.fromkeys(("fail", "prose", "unchecked"), "ok"),
        "pass": "benchmark_error",
        "crash": "agent_error",
    }, done
    assert done.code == 1
    assert "prose: benchmark_error -> ok" in done.out
    assert "left out uncertain: its input" in done.out
    assert {request.model for request in model.requests} == {"first"}
    assert project.json("new/run.json")["derivedFrom"] == str(project.path / "run")
    assert len((project.path / "ran.log").read_text().split()) == 4
    assert all(file.read_bytes() == content for file, content in before.items())


def test_grading_again_uses_the_trace_and_the_projects_own_checks(project):
    project.write(
        "conftest.py", "def pytest_kbench_checks(): return {'long': lambda work, _: len(work.output) > 2**21}"
    )
    agent = reporting(span("TOOL", 0, {"tool.name": "lookup"}), then="head -c 3000000 /dev/zero | tr '\\0' x")
    scenario(project, "a", agent, says("absent"))
    assert project.pytest(RUN[0]).code == 1
    scenario(project, "a", agent, check("long"), check("tools_called", tools=["lookup"]))
    project.write("pytest.ini", "[pytest]\nkbench_instance = a\n")
    done = project.kbench("judge", "--format=json")
    assert done.code == 0, done
    assert json.loads(done.out)["changed"] == [
        {"instanceId": "a", "attempt": 1, "before": "unresolved", "after": "ok"}
    ]


def test_validate_reports_both_rates(project):
    project.write("evals/judges/polite.yaml", POLITE)
    labels = [("pass", "pass")] * 3 + [("uncertain", "pass"), ("fail", "fail"), ("pass", "fail")]
    examples = [{"output": output, "label": label} for output, label in labels]
    project.write("evals/labels/polite.yaml", json.dumps({"examples": examples}))
    project.write("more.yaml", json.dumps([*examples, {"output": "prose", "label": "fail"}]))
    with ScriptedModel(as_the_output_says) as model:
        validate = ("judge", "validate", "polite", "--model=gemini/any")
        done = project.kbench(*validate, env=model.env())
        lenient = project.kbench(*validate, "--threshold=0.5", env=model.env())
        broken = project.kbench(
            *validate, "--threshold=0.5", "--labels=more.yaml", "--format=json", env=model.env()
        )
    assert (done.code, lenient.code, broken.code) == (1, 0, 1), done
    assert "true-positive rate: 3 of 4, 75" in done.out
    assert "true-negative rate: 1 of 2, 50" in done.out
    assert "example 6: labelled fail, judged pass" in done.out
    assert [one["number"] for one in json.loads(broken.out)["errors"]] == [7]
    assert "Pass: It thanks." in model.requests[0].text


def test_grading_again_replays_the_runs_recording_and_makes_its_own(project):
    ask = asking("agent")
    scenario(project, "a", ask, criteria="Be good.")
    with ScriptedModel(lambda request: "Hi." if request.model == "agent" else verdict("pass")) as model:
        assert project.pytest(*RUN, "--kbench-record=tape", env=model.env("openai")).code == 0
    agents_calls = (project.path / "tape/scenarios/command/a.json").read_bytes()
    assert project.kbench("judge", "run", "--replay=tape").code == 0

    scenario(project, "a", ask, criteria="Be brief.")
    project.kbench("judge", "run", "--replay=tape", "--run-dir=diverged")
    diverged = project.results("diverged")["a"]
    assert (diverged["status"], diverged["failureKind"]) == ("infra_error", "replay_divergence")
    with ScriptedModel([verdict("fail", "too long")]) as model:
        project.kbench("judge", "run", "--record=tape", env=model.env("openai"))
    project.kbench("judge", "run", "--replay=tape", "--run-dir=replayed")
    assert project.results("replayed")["a"]["judge"]["reasoning"] == "too long"
    assert (project.path / "tape/scenarios/command/a.json").read_bytes() == agents_calls
