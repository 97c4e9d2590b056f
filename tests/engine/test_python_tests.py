import json

import pytest

from pytest_kbench import Call

AGENTS = """
import asyncio, os, pathlib, time

def shout(instruction):
    if instruction == "crash":
        raise RuntimeError("boom")
    while instruction == "hang":
        try:
            time.sleep(60)
        except Exception:
            pass
    if instruction == "env":
        print(os.environ["MY_API_KEY"])
        return os.environ["MY_API_KEY"]
    if instruction == "where":
        return os.getcwd()
    if instruction == "copy":
        pathlib.Path("out.txt").write_text(pathlib.Path("data/in.txt").read_text().upper())
    return instruction.upper()

async def whisper(instruction):
    await asyncio.sleep(60 if instruction == "hang" else 0)
    return instruction.lower()
"""


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "2"])
def test_each_test_is_a_trial(project, workers):
    project.write("agents.py", AGENTS)
    project.write(
        "test_agent.py",
        """
        import os, pytest

        @pytest.mark.parametrize("word", ["a", "b-shout"])
        def test_text(kbench_harness, word):
            assert kbench_harness.run(word).text == word.upper()

        def test_files(kbench_harness):
            outcome = kbench_harness.run("copy", files={"data/in.txt": "hi"})
            assert outcome.files == {"data/in.txt": "hi", "out.txt": "HI"}
            assert outcome.shell("cat out.txt").stdout == "HI"

        def test_in_place(kbench_harness):
            assert kbench_harness.run("where").text == os.getcwd()

        def test_wrong(kbench_harness):
            assert kbench_harness.run("env").text == "something else"

        def test_crash(kbench_harness):
            kbench_harness.run("crash")

        def test_hang(kbench_harness):
            kbench_harness.run("hang", timeout_s=0.1)

        def test_unknown_cost(kbench_harness):
            assert kbench_harness.run("a").cost_usd < 1

        def test_unknown_tools(kbench_harness):
            assert "delete" not in kbench_harness.run("a").tool_names

        def test_ordinary():
            pass
        """,
    )
    options = ["--kbench-harness=agents:shout", "--kbench-run-dir=run", "--junitxml=junit.xml", "-n", workers]
    done = project.pytest(*options, env={"MY_API_KEY": "canary-0123456789"})
    assert {id.partition("::")[2]: status for id, status in project.statuses().items()} == {
        "test_text[a]": "ok",
        "test_text[b-shout]": "ok",
        "test_files": "ok",
        "test_in_place": "ok",
        "test_wrong": "unresolved",
        "test_crash": "agent_error",
        "test_hang": "timeout",
        "test_unknown_cost": "unresolved",
        "test_unknown_tools": "unresolved",
    }, done
    assert "5 failed, 5 passed in" in done.out and "the tool calls are unknown" in done.out
    assert "agent_error: RuntimeError: boom (at agents.py:5)" in done.out
    assert project.results()["test_agent.py::test_crash"]["reason"] == "RuntimeError: boom (at agents.py:5)"
    assert "canary-0123456789" not in done.text + (project.path / "junit.xml").read_text()
    assert not (project.path / "out.txt").exists()
    assert project.json("run/run.json")["benchmark"] == "python"
    assert project.results()["test_agent.py::test_files"]["isolation"] == "none"


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_fixture_is_all_the_set_up_needed(project, workers):
    project.write("agents.py", AGENTS)
    project.write(
        "test_agent.py",
        """
        import agents, pytest

        @pytest.fixture
        def kbench_harness():
            return agents.whisper

        def test_text(kbench_harness):
            assert kbench_harness.run("HI").text == "hi"
            assert kbench_harness.run("hang", timeout_s=0.05, check=False).status == "timeout"
        """,
    )
    done = project.pytest("-n", workers)
    assert done.code == 0, done
    (run,) = (project.path / ".kbench/runs").iterdir()
    assert project.statuses(run) == {"test_agent.py::test_text": "ok"}
    assert project.json(run / "run.json")["harness"] == "whisper"


@pytest.mark.slow
def test_matrix_attempts_resume_and_reruns(project):
    project.write("agents.py", AGENTS)
    project.write(
        "test_agent.py",
        """
        import os, pytest

        @pytest.fixture
        def service():
            assert os.path.exists("mended")

        def test_text(kbench_harness):
            outcome = kbench_harness.run("Hi")
            with open("calls", "a") as calls:
                calls.write(".")
            assert outcome.text == "HI"

        def test_needs_service(kbench_harness, service):
            assert kbench_harness.run("1").text == "1"
        """,
    )
    matrix = ["--kbench-harness=agents:shout", "--kbench-harness=agents:whisper", "--kbench-attempts=2"]
    project.pytest(*matrix, "--kbench-run-dir=run", "-p", "rerunfailures", "--reruns=2")
    assert project.statuses("run/python-shout")["test_agent.py::test_needs_service#2"] == "infra_error"
    project.write("mended", "")
    done = project.pytest("--kbench-resume=run")
    assert list(project.statuses("run/python-shout").values()) == ["ok"] * 4, done
    assert sorted(project.statuses("run/python-whisper").values()) == ["ok"] * 2 + ["unresolved"] * 2
    assert project.statuses("run/python-shout").keys() == project.statuses("run/python-whisper").keys()
    assert (project.path / "calls").read_text() == "...."


def test_a_mistake_in_the_test_is_named_and_is_not_the_agents(project):
    mistakes = {
        "run('a', files={'../x': ''})": "'../x' must be a path inside the workspace",
        "run('a', files={'x': {}})": "must be text, bytes or a Path, not dict",
        "run('a', files={'x': Path('gone')})": "gone, which does not exist",
        "run({})": "the instruction must be text, not dict",
        "run('a', timeout_s=0)": "timeout_s must be more than 0",
        "run('a'), run('a', files={'x': ''})": "files= would go into your own folder",
        "kbench_judge(run('a'), ' ')": "then the criteria as text",
        "kbench_judge('polite', run('a'))": "then the criteria as text",
    }
    tests = (
        f"def test_{number}(kbench_harness, kbench_judge):\n run = kbench_harness.run\n {call}\n"
        for number, call in enumerate(mistakes)
    )
    project.write("agents.py", AGENTS)
    project.write("test_it.py", "from pathlib import Path\n" + "".join(tests))
    done = project.pytest("--kbench-harness=agents:shout", "--kbench-run-dir=run")
    for (_, result), words in zip(sorted(project.results().items()), mistakes.values(), strict=True):
        assert result["status"] == "benchmark_error" and words in result["error"]["message"], done


@pytest.mark.slow
@pytest.mark.parametrize("named", [[], ["--kbench-option=judge.model=anthropic/judge"]])
def test_a_judge_without_a_key_stops_the_session_at_its_first_use(project, named):
    project.write(
        "test_it.py",
        """
        import pytest

        def agent(instruction):
            with open("paid", "a") as paid:
                return str(paid.write("."))

        @pytest.mark.parametrize("word", "abc")
        def test_it(kbench_harness, kbench_judge, word):
            kbench_judge(kbench_harness.run(word), "polite")
        """,
    )
    project.env = {name: value for name, value in project.env.items() if not name.endswith("_API_KEY")}
    done = project.pytest("--kbench-harness=test_it:agent", *named)
    assert done.code != 0 and "ANTHROPIC_API_KEY" in done.out, done
    assert (project.path / "paid").read_text() == "."


def test_without_a_harness_the_test_says_how_to_set_one(project):
    project.write("test_agent.py", "def test_it(kbench_harness): kbench_harness.run('hi')")
    done = project.pytest()
    assert done.code == 1
    assert "no harness is set. Pass --kbench-harness=NAME" in done.out
    assert not (project.path / ".kbench").exists()


@pytest.mark.slow
def test_a_functions_model_calls_are_traced_priced_judged_and_replayed(project, kbench_scripted_model):
    def script(request):
        if request.model == "judge":
            verdict = "pass" if "polite" in request.messages[0]["content"] else "uncertain"
            return json.dumps({"verdict": verdict, "reasoning": "as scripted"})
        return [Call("lookup", {"id": 7}), "Thank you!"]

    project.write(
        "test_agent.py",
        """
        import os, httpx, pytest

        def agent(instruction):
            headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
            body = {"model": "m", "messages": [{"role": "user", "content": instruction}]}
            body["tools"] = [{"type": "function", "function": {"name": "lookup"}}]
            reply = httpx.post(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", json=body, headers=headers)
            return reply.json()["choices"][0]["message"]["content"]

        @pytest.fixture
        def kbench_harness():
            return agent

        @pytest.mark.parametrize("criteria", ["polite", "true"])
        def test_reply(kbench_harness, kbench_judge, criteria):
            outcome = kbench_harness.run("Hello")
            assert outcome.tool_calls[0].arguments == {"id": 7}
            assert 0 < outcome.cost_usd < 0.01
            kbench_judge(outcome, criteria)
        """,
    )
    options = ["--kbench-option=judge.model=openai/judge", "--kbench-option=price.m=1,2"]
    model = kbench_scripted_model(script)
    for name, env in [("record", model.env("openai")), ("replay", {})]:
        done = project.pytest(*options, f"--kbench-{name}=recording", f"--kbench-run-dir={name}", env=env)
        verdicts = {
            id[-7:]: (r["status"], r.get("judge", {}).get("verdict"))
            for id, r in project.results(name).items()
        }
        assert verdicts == {"polite]": ("ok", "pass"), "y[true]": ("unresolved", "uncertain")}, done
    assert len(model.requests) == 4
