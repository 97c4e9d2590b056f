"""The real programs, against a scripted model on loopback."""

import json
import os
import re
import runpy
import subprocess
from pathlib import Path

import pytest

from pytest_kbench.providers.scripted import Fault, ScriptedModel, Shell
from tests.support.agent_clis import (
    MODELS,
    by_instruction,
    files_holding,
    kbench_run,
    rows_for_a_bare_image,
    use_real_clis,
)
from tests.support.outside import shared_data
from tests.support.toy import toy_project

pytestmark = pytest.mark.slow

INSTANCE = "sample__textkit-1"
FIX = Shell("sed -i s/lstrip/strip/ textkit/slug.py")
ALL_MODELS = MODELS | {"builtin": "gemini/gemini-2.5-pro"}
FILES = {
    "codex": ("codex-exec.jsonl", "codex-sessions", "codex-home"),
    "claude-code": ("claude-stream.jsonl", "claude-sessions", "claude-home"),
    "gemini-cli": ("gemini-stream.jsonl", "gemini-session", "gemini-home"),
}
IN_BWRAP = ["--kbench-sandbox=bwrap", "--kbench-network=model"]


@pytest.fixture(autouse=True)
def home(project, bwrap):
    return use_real_clis(project)


def agent(harness, run="run"):
    return [f"--kbench-harness={harness}", f"--kbench-model={ALL_MODELS[harness]}", f"--kbench-run-dir={run}"]


def solve(project, harness, *options, run="run", env=None):
    sample = ["--kbench-benchmark=swe", f"--kbench-instance={INSTANCE}"]
    done = project.pytest(*sample, *agent(harness, run), *options, env=env)
    assert project.statuses(run) == {INSTANCE: "ok"}, done
    return project.results(run)[INSTANCE], done


def changed_files(result):
    return re.findall(r"(?m)^diff --git a/(\S+)", result["patch"])


def offers_web_search(request):
    """claude only lists its rarer tools, by name."""
    return bool({"web_search", "google_web_search"} & request.tools.keys()) or "\nWebSearch" in request.text


def tokens(usage):
    return usage["inputTokens"], usage["cacheTokens"], usage["outputTokens"]


def check_stored_files(folder, harness, server):
    stream, sessions, home = FILES[harness]
    assert (folder / "trace/native" / stream).read_bytes() == (
        folder / f"artifacts/{harness}.stdout.txt"
    ).read_bytes()
    assert any((folder / "artifacts" / home).iterdir())
    native = json.loads((folder / "native_result.json").read_text())
    assert (native["ok"], native["exitCode"], native["finalText"]) == (True, 0, "Fixed.")
    # The CLI's own count, which the result's count from the wire does not depend on.
    assert tuple(native["usage"].values()) == tokens(server.billed.to_json())
    assert [Path(file).parent.name for file in native["sessionFiles"]] == [sessions]
    named = [
        native["stdoutPath"],
        native["stderrPath"],
        native["artifactManifestPath"],
        *native["traceFiles"],
    ]
    assert all(Path(file).is_file() for file in named)


@pytest.mark.parametrize("harness", ALL_MODELS)
def test_solves_a_sample_in_bwrap_with_only_the_model_in_reach(project, harness, home):
    show_all = Shell("env; cat /proc/[0-9]*/environ | tr '\\0' '\\n' | sort -u")
    with ScriptedModel([show_all, ["I will fix it.", FIX], "Fixed."]) as server:
        result, done = solve(project, harness, *IN_BWRAP, "--junitxml=run/junit.xml", env=server.env())
    assert (result["finalText"], changed_files(result)) == ("Fixed.", ["textkit/slug.py"])
    assert tokens(result["usage"]) == tokens(server.billed.to_json())
    assert (result["modelCalls"], sum(result["toolCalls"].values())) == (3, 2)
    assert re.fullmatch(r"\d+\.\d+\.\d+", project.json("run/run.json")["harnessVersion"])

    assert not offers_web_search(server.requests[0])
    assert "PATH=" in server.requests[1].text, "the agent did print its environment"
    assert server.key not in server.requests[1].text + done.text
    assert not files_holding(server.key, project.path / "run")
    assert not [
        path.name for path in home.iterdir() if path.name.startswith((".codex", ".claude", ".gemini"))
    ]
    if harness in FILES:
        check_stored_files(project.path / "run/instances" / INSTANCE, harness, server)


@pytest.mark.parametrize("harness", MODELS)
def test_a_replay_needs_no_server_and_no_key(project, harness):
    run_tests = Shell("python3 -m pytest --durations=3 --durations-min=0 -p no:cacheprovider tests")
    options = [*IN_BWRAP, "--kbench-env=PYTEST_DISABLE_PLUGIN_AUTOLOAD=1"]
    with ScriptedModel([run_tests, FIX, "Fixed."]) as server:
        first, _ = solve(project, harness, *options, "--kbench-record=tape", env=server.env())
    assert re.search(r"\d+ passed in \d+\.\d+s", server.requests[-1].text)
    assert not files_holding(server.key, project.path / "tape")

    again, _ = solve(project, harness, *options, "--kbench-replay=tape", run="again")
    assert (again["agentStatus"], again["finalText"], again["patch"]) == ("ok", "Fixed.", first["patch"])


@pytest.mark.parametrize("harness", MODELS)
def test_a_changed_tool_result_reuses_the_cached_calls_before_it(project, harness):
    def run(word):
        project.write("mounted/word", word)
        server.requests.clear()
        options = [*IN_BWRAP, "--kbench-mount=mounted", "--kbench-cache=cache"]
        result, _ = solve(project, harness, *options, run=word, env=server.env())
        return [request.turn for request in server.requests], result.get("cachedCalls")

    with ScriptedModel([Shell("ls"), Shell(f"cat {project.path}/mounted/word"), FIX, "Fixed."]) as server:
        assert run("before") == ([0, 1, 2, 3], None)
        assert run("after") == ([2, 3], 2)


@pytest.mark.parametrize("harness", MODELS)
def test_a_bad_key_is_a_provider_error_without_the_clis_retries(project, harness):
    toy = toy_project(project, [{"id": "a", "timeout": 100}])  # its own retries would outlast this
    with ScriptedModel([Fault(401)]) as server:
        done = project.pytest(*toy, *agent(harness), *IN_BWRAP, env=server.env())
    assert project.statuses() == {"a": "provider_error"}, done
    assert "401" in project.results()["a"]["error"]["message"]
    assert len(server.requests) <= 2
    assert project.json("run/instances/a/native_result.json")["exitCode"] != 124


@pytest.mark.parametrize("harness", MODELS)
def test_a_cli_killed_in_mid_run_leaves_its_usage_in_the_transcript(project, harness):
    """The instruction starts as one of the CLI's own commands would."""
    toy = toy_project(project, ["/init and /help"])
    kill_the_cli = Shell("sleep 1; kill -9 $PPID")
    with ScriptedModel(by_instruction({"/init and /help": [Shell("true"), kill_the_cli]})) as server:
        done = project.pytest(*toy, *agent(harness), *IN_BWRAP, env=server.env())
    assert project.statuses() == {"/init and /help": "agent_error"}, done
    [native] = (
        json.loads(file.read_text()) for file in project.path.glob("run/instances/*/native_result.json")
    )
    # codex notes a reply's tokens only once its tools have run.
    assert tuple(native["usage"].values()) in [(1000, 200, 50), (3000, 600, 150)]


OWN_SETTINGS = {
    "codex": (
        ".codex/config.toml",
        'model_provider = "none-such"\ndeveloper_instructions = "MY-HABIT"\n'
        "check_for_update_on_startup = false\nanalytics.enabled = false\nfeatures = {plugins = false, apps = false}",
    ),
    "claude-code": (
        ".claude/settings.json",
        '{"env": {"ANTHROPIC_API_KEY": "another-key"}, "language": "MY-HABIT"}',
    ),
    "gemini-cli": (
        ".gemini/settings.json",
        '// mine\n{"security": {"auth": {"selectedType": "none-such"}}, '
        '"privacy": {"usageStatisticsEnabled": false}, "context": {"fileName": "habits.md"}}',
    ),
}


@pytest.mark.parametrize("harness", MODELS)
def test_in_place_it_inherits_settings_but_the_key_wins(project, harness, home):
    name, content = OWN_SETTINGS[harness]
    (home / name).parent.mkdir()
    (home / name).write_text(content)
    project.write("habits.md", "MY-HABIT")
    subprocess.run(["git", "init", "-q"], cwd=project.path, check=True)
    with ScriptedModel([Shell("echo new > new.txt; env"), "Done."]) as server:
        options = ["--config-mode=inherit", "--instruction=Write a file."]
        result = kbench_run(project, harness, MODELS[harness], server.env(), *options)
    assert result["status"] == "ok", result
    assert offers_web_search(server.requests[0])
    assert "MY-HABIT" in json.dumps(server.requests[0].body)
    assert changed_files(result) == ["new.txt"]
    assert [file["kind"] for file in result["artifacts"]].count("session") == 1
    assert (home / name).read_text() == content
    assert not files_holding(server.key, project.path / "run")


@pytest.mark.parametrize("harness", MODELS)
def test_solves_a_sample_in_an_image_without_node_or_python(project, harness, podman):
    options = [rows_for_a_bare_image(project, INSTANCE), "--kbench-sandbox=podman", "--kbench-network=model"]
    options.append(f"--kbench-option=container.image={podman.bare}")
    look = Shell("command -v node python python3 || echo NEITHER$?; touch /kbench-agent/fetched/x")
    with ScriptedModel([look, FIX, "Fixed."]) as server:
        path = {"PATH": f"{podman.program.parent}{os.pathsep}{project.env['PATH']}"}
        result, _ = solve(project, harness, *options, env=server.env() | path)
    assert "NEITHER1" in server.requests[1].text and "Read-only file system" in server.requests[1].text
    assert changed_files(result) == ["textkit/slug.py"]
    assert tokens(result["usage"]) == tokens(server.billed.to_json())
    check_stored_files(project.path / "run/instances" / INSTANCE, harness, server)


@pytest.mark.parametrize("harness", ["codex", "claude-code", "builtin"])
def test_an_independent_scripted_model_gives_the_same_run(project, harness):
    """Our scripted model shares its wire code with the gateway, so a mistake in that code could hide itself."""
    other = shared_data("cli-streams").parents[1] / "tools/scripted_model.py"
    if not other.exists():
        pytest.skip("the other scripted model is not beside this repository")
    with ScriptedModel([FIX, "Fixed."]) as server:
        ours, _ = solve(project, harness, *IN_BWRAP, env=server.env())
    fix = (
        {"tool": "bash", "args": {"command": FIX.command}} if harness == "builtin" else {"shell": FIX.command}
    )
    with runpy.run_path(str(other))["serve"]([fix, {"text": "Fixed."}]) as theirs:
        env = {name: value.replace(server.url, theirs.url) for name, value in server.env().items()}
        result, _ = solve(project, harness, *IN_BWRAP, run="other", env=env)
    for key in ("finalText", "patch", "modelCalls", "toolCalls"):
        assert result[key] == ours[key]
    assert tokens(result["usage"]) == tokens(ours["usage"]) == (3000, 600, 150)


def test_with_its_own_login_the_usage_comes_from_the_cli(project, home):
    with ScriptedModel([Shell("cat $CODEX_HOME/auth.json"), FIX, "Fixed."]) as server:
        (home / ".codex").mkdir()
        (home / ".codex/auth.json").write_text(json.dumps({"OPENAI_API_KEY": server.key}))
        options = [
            "--kbench-sandbox=local",
            "--kbench-config-mode=inherit",
            f"--kbench-env=HTTPS_PROXY={server.url}",
        ]
        options.append(f"--kbench-option=codex.args=--config=openai_base_url={server.url}/v1")
        result, _ = solve(project, "codex", *options)
    assert result["usage"]["source"] == "harness"
    assert tokens(result["usage"]) == tokens(server.billed.to_json())
    assert server.key in server.requests[1].text, "the agent did print its login"
    assert not files_holding(server.key, project.path / "run")


CHAT = """
def test_chat(kbench_harness):
    chat = kbench_harness.chat(files={"note.txt": "lamp"})
    first, second = chat.say("Remember the word heron."), chat.say("Read the note.")
    assert (first.text, second.text) == ("Noted.", "A lamp, and a heron.")
    assert "lamp" in chat.tool_calls[0].result and len(chat.tool_calls) == 1
    assert kbench_harness.chat().say("Who are you?").text == "Noted."

def test_history(kbench_harness):
    kbench_harness.chat(history=[{"role": "user", "content": "Hi."}])
"""


@pytest.mark.parametrize("harness", MODELS)
def test_a_chat_continues_the_programs_own_session(project, harness):
    project.write("test_it.py", CHAT)

    def step(request):
        return ["Noted.", Shell("cat note.txt"), "A lamp, and a heron."][request.turn]

    with ScriptedModel(step) as server:
        done = project.pytest(*agent(harness), *IN_BWRAP, "--kbench-record=tape", env=server.env())
    chat, history = (result for _, result in sorted(project.results().items()))
    assert (chat["status"], history["failureKind"]) == ("ok", "cannot_chat"), done
    assert ["heron" in request.text for request in server.requests] == [True, True, True, False]
    done = project.pytest(*agent(harness, "replayed"), *IN_BWRAP, "--kbench-replay=tape", "-k", "test_chat")
    assert list(project.statuses("replayed").values()) == ["ok"], done
    # With no gateway the program's own figures count, and some are totals for the session.
    with ScriptedModel(step) as server:
        direct = ["--kbench-sandbox=local", "--kbench-option=gateway.enabled=false", "-k", "test_chat"]
        done = project.pytest(*agent(harness, "direct"), *direct, env=server.env())
    [result] = project.results("direct").values()
    assert (result["status"], tokens(result["usage"])) == ("ok", tokens(server.billed.to_json())), done
