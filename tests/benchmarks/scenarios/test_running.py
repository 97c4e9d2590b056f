import os
import sys
from pathlib import Path

import pytest

from pytest_kbench.providers.scripted import ScriptedModel, Shell
from tests.support.project import Project
from tests.support.scenarios import RUN, check, reporting, says, scenario, shell, span

CONFTEST = """
from pytest_kbench import CHECK_REGISTRY, CheckResult

CHECK_REGISTRY["short"] = lambda work, params: len(work.output) <= params["most"]

def pytest_kbench_checks():
    return {
        "scored": lambda work, params: CheckResult(check="", passed=True, scores={"words": len(work.output.split())}),
        "broken": lambda work, params: 1 / 0,
    }
"""
REPLY = span("LLM", 0, {"llm.output_messages.0.message.content": "P1", "llm.model_name": "nameless"})


@pytest.fixture(scope="module")
def ran(tmp_path_factory, kbench_cache):
    """One run of many scenarios: the project, what pytest printed, and the results."""
    project = Project(tmp_path_factory.mktemp("project"), kbench_cache)
    project.write("conftest.py", CONFTEST)
    project.write(
        ".env", b"\xef\xbb\xbfFROM_FILE=file\r\nEXPORTED=file\r\nSHOP_TOKEN=a-secret-of-the-shop\r\n"
    )
    project.write("notes.txt", "the user's own")
    project.write(
        "agent.py", "import pathlib, tools; pathlib.Path('out.txt').write_text(open('notes.txt').read())"
    )
    project.write("tools.py", "")
    equals = lambda value: check("output_equals", value=value)  # noqa: E731
    scenario(project, "echo", ["echo"], equals("$HOME; *"), input="$HOME; *", tags=["smoke"])
    scenario(project, "mapping", ["echo"], equals('{"a": "é"}'), input={"a": "é"})
    scenario(project, "no-input", shell("echo $#"), equals("0"))
    scenario(project, "stdin", ["wc", "-c"], equals("140000"), input="x" * 140_000, stdin=True)
    scenario(project, "in-project", ["cat", "notes.txt"], says("user's own"))
    scenario(project, "stale", ["true"], check("file_contains", path="notes.txt", value="own"))
    scenario(project, "bytes", ["printf", r"ok\377"], says("ok"))
    scenario(
        project,
        "env",
        shell("echo $FROM_FILE $EXPORTED $PYTHONPATH $SHOP_TOKEN"),
        says("file exported mine a-secret"),
        env_overrides={"PYTHONPATH": "mine"},
    )
    scenario(
        project,
        "files",
        ["python", "agent.py"],
        check("file_equals", path="out.txt", value="given"),
        check("file_matches", path="deep/er.txt", pattern="^x$"),
        check("command_exits", command="grep -q absent out.txt", code=1),
        files={"notes.txt": "given", "deep/er.txt": "x"},
    )
    scenario(project, "custom", ["echo", "a b"], check("short", most=4), check("scored"))
    scenario(project, "reply", reporting(REPLY, then="echo WRONG"), equals("P1"), output="reply")
    scenario(project, "no-reply", reporting(span("LLM", 0, {}), then="echo P1"), equals("P1"), output="reply")
    scenario(project, "printed", reporting(REPLY, then="echo WRONG"), equals("P1"))
    scenario(project, "unpriced", reporting(REPLY), check("max_cost", max_usd=9))
    scenario(project, "untraced", ["true"], check("tools_not_called", tools=["rm"]), check("no_repeat_calls"))
    scenario(project, "raising", ["echo", "a"], check("broken"), says("a"))
    scenario(project, "no-file", ["true"], check("file_contains", path="no.txt", value="a"))
    scenario(project, "bad-exit", ["true"], check("command_exits", command=["sh", "-c", "echo why; exit 2"]))
    scenario(
        project, "backtrack", ["echo", "a" * 60 + "!"], check("output_matches", pattern="(a+)+$"), says("!")
    )
    scenario(project, "crlf", ["printf", r"a\r\n"], check("output_matches", pattern="^a$"))
    scenario(project, "crash", shell("echo right; echo oops >&2; exit 3"), says("right"))
    scenario(project, "bad-spans", shell('echo nonsense >"$KENSA_TRACE_DIR/spans.jsonl"; echo a'), says("a"))
    scenario(project, "slow", shell("sleep 300 & echo $! >child.pid; wait"), says("a"), timeout=3)
    scenario(project, "no-program", ["python agent.py"], says("a"))
    scenario(project, "no-command", [], says("a"))
    project.write("evals/scenarios/rows.csv", "say,n\nx,1\nyy,1\n")
    scenario(
        project,
        "rows",
        ["echo"],
        check("output_matches", pattern="^.{{{n}}}$"),
        dataset="rows.csv",
        input_field="say",
    )
    done = project.pytest(*RUN, env={"EXPORTED": "exported"})
    return project, done, project.results()


@pytest.mark.slow
def test_every_scenario_gets_its_status(ran):
    project, done, _ = ran
    passing = "echo mapping no-input stdin in-project stale bytes crlf env files custom reply no-reply rows-1"
    failing = "printed unpriced untraced raising no-file bad-exit backtrack rows-2"
    assert project.statuses() == {
        **dict.fromkeys(passing.split(), "ok"),
        **dict.fromkeys(failing.split(), "unresolved"),
        **dict.fromkeys(("crash", "bad-spans"), "agent_error"),
        **dict.fromkeys(("no-program", "no-command"), "benchmark_error"),
        "slow": "timeout",
    }, done
    assert done.code == 1
    assert "Traceback" not in done.text


def test_failures_say_why(ran):
    _, done, _ = ran
    for why in (
        r"expected 'P1', got 'WRONG'",
        "--kbench-option price.nameless=",
        "no model or tool call was traced",
        "the agent exited with code 3\noops",
        "exited with 2, not 0\nwhy",
        "no.txt does not exist",
        "spans.jsonl: line 1 is not a span",
        "cannot start 'python agent.py'",
    ):
        assert why in done.out


def test_a_check_that_hangs_or_raises_costs_only_itself(ran):
    for id in ("backtrack", "raising"):
        assert [one["passed"] for one in ran[2][id]["checks"]] == [False, True]


def test_the_scores_of_added_checks_are_metrics(ran):
    assert ran[2]["custom"]["metrics"] == {"words": 2}


def test_starting_files_stay_out_of_the_project(ran):
    assert (ran[0].path / "notes.txt").read_text() == "the user's own"
    assert not (ran[0].path / "out.txt").exists()


def test_a_checked_file_that_the_agent_did_not_write_is_flagged(ran):
    flags = {id: [flag["kind"] for flag in result["integrity"]] for id, result in ran[2].items()}
    assert [id for id, kinds in flags.items() if "file_not_written" in kinds] == ["stale"]


def test_a_timeout_ends_the_agents_children(ran):
    stat = Path("/proc", (ran[0].path / "child.pid").read_text().strip(), "stat")
    assert not stat.exists() or stat.read_text().split()[2] == "Z"


def test_secrets_of_the_env_file_are_not_stored(ran):
    assert ran[2]["env"]["finalText"] == "file exported mine [redacted]\n"


def test_tags_and_scenarios_select(ran):
    done = ran[0].pytest(RUN[0], "--collect-only", "-q", "-m", "smoke or kbench(scenario='rows')")
    assert [line.partition("[")[2] for line in done.out.splitlines() if "[" in line] == [
        "echo-command]",
        "rows-1-command]",
        "rows-2-command]",
    ]


@pytest.mark.slow
def test_the_sample_passes_anywhere_with_no_key_and_no_active_environment(project):
    project.env.pop("VIRTUAL_ENV", None)
    done = project.pytest(*RUN, "-n2", env={"PATH": os.defpath})
    assert done.code == 0, done
    assert len(project.results()) == 5
    assert project.json("run/run.json")["dataset"]["kind"] == "sample"


def test_nop_fails_all_of_the_sample(project):
    project.pytest(*RUN, "--kbench-harness=nop", "--kbench-sandbox=local")
    assert list(project.statuses().values()) == ["unresolved"] * 5


@pytest.mark.skipif(sys.prefix == sys.base_prefix, reason="pytest is not in a virtual environment")
def test_python_is_the_one_that_pytest_runs_in(project):
    scenario(project, "which", ["python", "-c", "import sys; print(sys.prefix)"], says(sys.prefix))
    project.write("elsewhere/python", "#!/bin/sh\necho another", executable=True)
    project.env.pop("VIRTUAL_ENV", None)
    done = project.pytest(*RUN, env={"PATH": f"{project.path}/elsewhere:{os.defpath}"})
    assert done.code == 0, done


def test_kensas_folder_keeps_kensas_output_and_duration(project):
    folder, quick = ".kensa/scenarios", check("max_duration", max_seconds=0.01)
    brief = REPLY | {"end_time": REPLY["start_time"] + 0.005}
    agent = reporting(brief, then="sleep 0.05; echo WRONG")
    scenario(project, "kept", agent, says("P1"), quick, folder=folder)
    scenario(project, "overridden", agent, says("WRONG"), output="stdout", folder=folder)
    scenario(project, "untraced", ["echo", "P1"], says("P1"), folder=folder)
    done = project.pytest(*RUN)
    assert done.code == 0, done


def test_another_harness_gets_the_input_and_the_files(project):
    scenario(
        project,
        "copy",
        ["false"],
        check("file_contains", path="b.txt", value="given"),
        check("command_exits", command="cmp a.txt b.txt"),
        check("max_turns", max=2),
        says("Copied"),
        input="Copy a.txt to b.txt.",
        files={"a.txt": "given"},
    )
    with ScriptedModel([Shell("cp a.txt b.txt"), "Copied."]) as model:
        harness = ("--kbench-harness=builtin", "--kbench-model=openai/scripted", "--kbench-sandbox=local")
        done = project.pytest(*RUN, *harness, env=model.env())
    assert done.code == 0, done
    assert "Copy a.txt to b.txt." in model.requests[0].text
    assert not (project.path / "b.txt").exists()


def test_a_scenario_with_its_own_base_url_gets_the_real_key_and_a_flag(project):
    has_key = shell('test "$OPENAI_API_KEY" = sk-the-users-key && echo real || echo token')
    scenario(
        project, "direct", has_key, says("real"), env_overrides={"OPENAI_BASE_URL": "http://own.invalid"}
    )
    scenario(project, "traced", has_key, says("token"))
    with ScriptedModel([]) as model:
        done = project.pytest(*RUN, env=model.env("openai") | {"OPENAI_API_KEY": "sk-the-users-key"})
    assert done.code == 0, done
    assert [flag["kind"] for flag in project.results()["direct"]["integrity"]] == ["gateway_bypassed"]


def test_one_bad_file_stops_all_before_any_agent_runs(project):
    scenario(project, "a", ["touch", "ran"], says("a"))
    project.write("evals/scenarios/z.yaml", "id: z\ncheck: []\n")
    done = project.pytest(*RUN)
    assert done.code == 4
    assert "z.yaml:2: check: unknown key. Did you mean 'checks'?" in done.err
    assert not (project.path / "ran").exists()
    assert not (project.path / "run").exists()
