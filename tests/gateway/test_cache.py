"""Paying only for the calls that have changed."""

import shlex

import pytest

from pytest_kbench import Fault
from tests.support import chats
from tests.support.gateway import endings, script_project

AGENTS = """
    def agent():
        for said in os.environ["SAYS"].split():
            assert said != "crash"
            chat(f"{said} for {context.instance_id}", model="mine")
"""
A_DOLLAR_A_CALL = "--kbench-option=price.mine=1000,0"


def files(project):
    return {
        file.name: (file.stat().st_mtime_ns, file.read_bytes()) for file in project.path.glob("cache/**/*.*")
    }


def rewritten(before, after):
    return sorted(name for name in before | after if before.get(name) != after.get(name))


@pytest.mark.slow
def test_a_new_test_makes_only_its_own_calls_and_writes_one_file(project, kbench_scripted_model):
    model = kbench_scripted_model(["fine"])
    options, env = ["--kbench-cache=cache", A_DOLLAR_A_CALL], model.env() | {"SAYS": "one two"}
    ids = [f"agent-{number}" for number in range(61)]
    project.pytest(*script_project(project, AGENTS, ids[:60]), *options, env=env)
    before = files(project)
    assert len(model.requests) == 120

    options += [*script_project(project, AGENTS, ids), "--kbench-run-dir=run", "--kbench-max-cost=3"]
    done = project.pytest(*options, env=env)

    assert done.code == 0, done
    assert [request.text for request in model.requests[120:]] == ["one for agent-60", "two for agent-60"]
    assert rewritten(before, files(project)) == ["agent-60.json"]
    summary, results = project.json("run/summary.json"), project.results()
    assert [summary[key] for key in ("cachedCalls", "liveCalls", "cachedCostUsd")] == [120, 2, 120]
    assert (results["agent-0"]["cachedCalls"], results["agent-60"].get("cachedCalls")) == (2, None)
    assert "120 model calls came from a recording and 2 live" in done.text


@pytest.mark.slow
def test_a_trial_goes_live_at_its_first_difference_and_loses_nothing(project, kbench_scripted_model):
    model = kbench_scripted_model(["fine"])
    options = [*script_project(project, AGENTS, ["agent"]), A_DOLLAR_A_CALL, "--kbench-attempts=2"]

    def run(says, *more, **env):
        before, seen = files(project), len(model.requests)
        done = project.pytest(*options, "--kbench-cache=cache", *more, env=model.env() | {"SAYS": says} | env)
        live = " ".join(request.text.split()[0] for request in model.requests[seen:])
        return done.code, live, len(rewritten(before, files(project)))

    assert run("a b c") == (0, "a b c a b c", 3)
    assert run("a x c", "--kbench-max-trial-cost=1.5") == (0, "x c x c", 2)
    assert run("a crash") == (1, "", 0)
    assert run("a y", OPENAI_API_KEY="sk-a-wrong-key") == (1, "", 0)
    assert run("a x") == (0, "", 2)
    assert project.pytest(*options, "--kbench-replay=cache", env={"SAYS": "a x"}).code == 0


JUDGED_MIDWAY = """
import os

def test_it(kbench_harness, kbench_judge):
    chat = kbench_harness.chat()
    kbench_judge(chat.say("Hello."), "It is short.")
    kbench_judge(chat, os.environ["CRITERIA"])
    chat.say("A voucher, then.")
"""


@pytest.mark.slow
@pytest.mark.parametrize("useless", ["Fine by me.", Fault(400)])
def test_a_judges_error_is_not_cached_and_costs_no_other_call(project, kbench_scripted_model, useless):
    project.write("shop.py", chats.AGENT)
    project.write("test_it.py", JUDGED_MIDWAY)

    def run(criteria, script):
        model = kbench_scripted_model(script)
        options = ["--kbench-harness=shop:support", "--kbench-cache=cache", *chats.OPTIONS]
        done = project.pytest(*options, env=model.env() | {"CRITERIA": criteria})
        return done.code, [request.model for request in model.requests]

    assert run("It is polite.", chats.script) == (0, ["m", "judge", "judge", "m"])
    assert run("It is kind.", lambda request: useless)[0] == 1
    assert run("It is kind.", chats.script) == (0, ["judge"])


@pytest.mark.slow
def test_a_damaged_file_stops_the_run_before_any_call(project, kbench_scripted_model):
    model = kbench_scripted_model(["fine"])
    options = [*script_project(project, AGENTS, ["agent-1", "agent-2"]), "--kbench-cache=cache"]
    project.pytest(*options, env=model.env() | {"SAYS": "a"})
    [file] = project.path.glob("cache/**/agent-2.json")
    file.write_bytes(file.read_bytes()[:200])
    before = files(project)

    done = project.pytest(*options, env=model.env() | {"SAYS": "b"})

    assert done.code == 4 and f"--kbench-cache: cannot read the recording {file}" in done.text, done
    assert (len(model.requests), files(project)) == (2, before)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_shared_difference_is_shown_once_with_a_command_that_mends_it(
    project, kbench_scripted_model, workers
):
    env = kbench_scripted_model(["fine"]).env()
    options = [*script_project(project, AGENTS, [f"agent-{n}" for n in range(9, 12)]), f"-n{workers}"]
    project.pytest(*options, "--kbench-record=cache", env=env | {"SAYS": "briefly"})
    env["SAYS"] = "wordily"

    done = project.pytest(
        *options, "--kbench-replay", "cache", "--kbench-run-dir=run", "--junitxml=j.xml", env=env
    )

    assert set(endings(project).values()) == {("infra_error", "replay_divergence")}
    assert done.text.count("recorded: briefly") == 1 and "difference 1, in 3 trials" in done.text, done
    assert (project.path / "j.xml").read_text().count("recorded: briefly") >= 3
    command = done.text.partition("with a key: ")[2].splitlines()[0]
    assert project.run(*shlex.split(command), env=env).code == 0
    assert project.pytest(*options, "--kbench-replay=cache", env=env).code == 0
