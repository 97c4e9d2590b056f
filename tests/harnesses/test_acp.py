"""Agents that speak ACP, and `agent.toml`. The agents that we know by name are in named_agents.py."""

import json
import shlex
import sys

import pytest

from pytest_kbench.engine.catalog import DECLARED_AGENTS
from pytest_kbench.harnesses.declared import from_folder, from_name
from pytest_kbench.providers.scripted import ScriptedModel, Shell
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.settings import Settings
from tests.support.agent_clis import CLI_BIN, files_holding, use_real_clis
from tests.support.gateway import endings, trace_of
from tests.support.outside import REPOSITORY
from tests.support.sandboxing import nap, running
from tests.support.toy import toy_project

AGENT = REPOSITORY / "tests/support/acp_agent.py"
# They are added past the engine, which would first connect to them.
WITH_SERVERS = """
import dataclasses
from pytest_kbench.harnesses.declared import from_options
from pytest_kbench.records.harness import McpServer

def with_servers(settings):
    harness = from_options(settings)

    def run(task, context, run=harness.run):
        transport = "sse" if task.instruction == "sse" else "streamable-http"
        servers = [
            McpServer(name="files", transport="stdio", command="serve", args=("--all",)),
            McpServer(name="web", transport=transport, url="http://web/mcp", headers={"Team": "a"}),
        ]
        return run(dataclasses.replace(task, mcp_servers=servers), context)

    harness.run = run
    return harness

def pytest_kbench_harnesses():
    return {"acp": with_servers}
"""


def acp(command=None):
    command = command or shlex.join([sys.executable, str(AGENT)])
    return ["--kbench-harness=acp", f"--kbench-option=acp.command={command}", "--kbench-run-dir=run"]


@pytest.mark.slow
def test_a_task_with_its_trace_permission_usage_and_servers(project):
    done = project.pytest(*toy_project(project, ["task", "sse"], WITH_SERVERS), *acp())

    assert project.statuses() == {"task": "ok", "sse": "unsupported_capability"}, done
    result = project.results()["task"]
    assert json.loads(result["finalText"])["mcp"] == [
        {"name": "files", "command": "serve", "args": ["--all"], "env": []},
        {"name": "web", "type": "http", "url": "http://web/mcp", "headers": [{"name": "Team", "value": "a"}]},
    ]
    said, call, answer, _ = trace_of(project, result)
    assert (said["message"], call["toolName"], call["extra"]) == (
        "On it.",
        "write",
        {"parameters": {"to": "answer"}},
    )
    assert (answer["callId"], answer["extra"]) == ("c1", {"isError": False})
    assert result["usage"] == {"costUsd": 0.25, "source": "harness"}
    assert "session/new" in (project.path / "run/instances/task/trace/native/acp.jsonl").read_text()


@pytest.mark.slow
def test_each_way_that_a_turn_breaks(project):
    service = nap()
    rows = [
        "crash",
        "error",
        "bare_error",
        "invalid",
        "max_tokens",
        {"id": "slow", "timeout": 10},
        {"id": "mute", "timeout": 1},
    ]
    done = project.pytest(*toy_project(project, rows), *acp(), f"--kbench-env=SERVICE={service}")
    assert endings(project) == {
        "crash": ("agent_error", "exit_1"),
        "error": ("agent_error", "acp_error"),
        "bare_error": ("agent_error", "acp_error"),
        "invalid": ("agent_error", "acp_protocol"),
        "max_tokens": ("agent_error", "max_tokens"),
        "slow": ("timeout", "exit_124"),
        "mute": ("infra_error", "acp_no_answer"),
    }, done
    results = project.results()
    assert (
        "it broke" in results["crash"]["error"]["message"] and "oh no" in results["error"]["error"]["message"]
    )
    assert results["slow"]["finalText"] == "On it. Cancelled." and not running(service)


@pytest.mark.slow
def test_a_program_that_speaks_no_acp_is_an_error_and_is_ended(project):
    service = nap()
    script = f"""
        case $(ls "$ORDER" | wc -l) in
        0) touch "$ORDER/0"; echo Usage: agent TASK ;;
        1) touch "$ORDER/1"; {service} & yes '{{"not": "acp"}} and some more words, to make a flood sooner' ;;
        2) touch "$ORDER/2"; no-such-agent ;;
        *) {service} ;;
        esac
    """
    (order := project.path / "order").mkdir()
    rows = toy_project(project, ["1-usage", "2-flood", "3-missing", {"id": "4-silent", "timeout": 0.5}])
    done = project.pytest(*rows, *acp(script), f"--kbench-env=ORDER={order}")
    assert endings(project) == {
        "1-usage": ("infra_error", "exit_0"),
        "2-flood": ("infra_error", "acp_protocol"),
        "3-missing": ("infra_error", "exit_127"),
        "4-silent": ("infra_error", "acp_no_answer"),
    }, done
    assert "Usage: agent TASK" in project.results()["1-usage"]["error"]["message"]
    assert "Traceback" not in done.text and not running(service)


@pytest.mark.slow
@pytest.mark.parametrize("sandbox", ["bwrap", "podman"])
def test_a_folder_with_agent_toml_chats_in_one_process(project, sandbox, request):
    engine, options = (
        request.getfixturevalue(sandbox),
        [f"--kbench-sandbox={sandbox}", "--kbench-run-dir=run"],
    )
    if sandbox == "podman":
        project.env |= engine.env
        options.append(f"--kbench-option=container.image={engine.bare}")
    project.write("mine/main.py", AGENT.read_bytes())
    project.write(
        "mine/agent.toml", b"""\xef\xbb\xbfacp = '"$SETUP_DIR/bin/python3" "$SETUP_DIR/src/main.py"'\r\n"""
    )
    test = """
        import json

        def test_chat(kbench_harness):
            chat = kbench_harness.chat()
            chat.say("one")
            assert json.loads(chat.say("long" * 100_000).text)["heard"] == [3, 400_000]
            assert json.loads(kbench_harness.chat().say("anew").text)["heard"] == [4]
    """
    project.write("test_chat.py", test)
    done = project.pytest("--kbench-harness=./mine", *options)
    [result] = project.results().values()
    assert (result["status"], result["usage"]["costUsd"]) == ("ok", 0.75), done
    assert sandbox != "podman" or not engine.containers()


@pytest.mark.slow
def test_a_real_agent_solves_a_sample_with_only_the_model_in_reach(project, bwrap):
    use_real_clis(project)
    declared = f"""
        acp = 'node {(CLI_BIN / "gemini").resolve()} --acp --model="$KBENCH_MODEL_NAME"'
        apis.gemini = {{}}
        env = {{ GEMINI_CLI_HOME = "$KBENCH_AGENT_HOME", GEMINI_CLI_TRUST_WORKSPACE = true, GEMINI_CLI_NO_RELAUNCH = true }}
        [files.".gemini/settings.json"]
        security.auth.selectedType = "gemini-api-key"
        privacy.usageStatisticsEnabled = false
    """  # noqa: E501
    project.write("mine/agent.toml", declared)
    options = ["--kbench-benchmark=swe", "--kbench-instance=sample__textkit-1", "--kbench-run-dir=run", bwrap]
    options += ["--kbench-harness=./mine", "--kbench-model=gemini/gemini-2.5-pro", "--kbench-network=model"]
    with ScriptedModel([Shell("sed -i s/lstrip/strip/ textkit/slug.py"), "Fixed."]) as server:
        done = project.pytest(*options, f"--kbench-mount={CLI_BIN.parent}", env=server.env())
    [result] = project.results().values()
    assert (result["status"], result.get("finalText")) == ("ok", "Fixed."), done
    assert result["usage"]["inputTokens"] == server.billed.input_tokens
    assert not files_holding(server.key, project.path / "run")


def test_a_declared_agent_that_dies_before_any_model_call_had_no_fair_try(project):
    project.write("mine/agent.toml", "run = 'echo ImportError >&2; exit 1'\napis.chat = {}")
    options = [*toy_project(project, ["a"]), "--kbench-harness=./mine", "--kbench-run-dir=run"]
    with ScriptedModel([]) as server:
        done = project.pytest(*options, "--kbench-model=openai/gpt-4.1", env=server.env())
    assert endings(project) == {"a": ("infra_error", "exit_1")}, done


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "either `acp` or `run`"),
        ("acp = 'a'\nrun = 'b'", "either `acp` or `run`"),
        ("acp = 'a'\ncomand = 'b'", "comand: .* Its keys are"),
        ("acp = 'a'\nversion = '1.0; rm x'", "version: give an exact version"),
        ("acp = 'a'\napis.openai = {}", "apis.openai.*'chat'"),
        ("acp = 'a'\nfiles.'../x' = ''", "relative path"),
        ("acp = 'a'\nenv.'A=B' = ''", "not the name of a variable"),
        ("acp = ", "cannot read"),
    ],
)
def test_a_bad_agent_toml(tmp_path, text, problem):
    (tmp_path / "agent.toml").write_text(text)
    with pytest.raises(UsageError, match=problem) as raised:
        from_folder(Settings(), tmp_path)
    assert "agent.toml" in str(raised.value)


@pytest.mark.parametrize("name", DECLARED_AGENTS)
def test_a_named_agent_has_a_pinned_version_that_the_user_can_change(name):
    assert from_name(name, Settings()).probe("namespace")[0].isdigit()
    assert from_name(name, Settings(options={f"{name}.version": "9.8.7"})).probe("namespace") == "9.8.7"
    with pytest.raises(UsageError, match="exact version"):
        from_name(name, Settings(options={f"{name}.version": "latest"}))


def test_a_setup_file_gets_the_declared_version(project):
    project.write("mine/agent.toml", "version = '1.2'\nrun = 'cat $SETUP_DIR/src/got'")
    project.write("mine/setup.sh", "echo $VERSION > got")
    done = project.pytest(*toy_project(project, ["a"]), "--kbench-harness=./mine", "--kbench-run-dir=run")
    assert project.results()["a"]["finalText"] == "1.2", done


def test_a_projects_folder_keeps_its_name(project):
    project.write("opencode/runner.sh", "echo mine")
    project.pytest(*toy_project(project, ["a"]), "--kbench-harness=opencode", "--kbench-run-dir=run")
    assert project.results()["a"]["finalText"] == "mine"


def test_a_model_whose_api_the_agent_lacks_is_refused():
    with pytest.raises(UsageError, match="speaks the API messages"):
        from_name("claude-agent-acp", Settings(models=("openai/gpt-5",))).probe("namespace")
