"""Finding a CLI and its login, with small scripts in place of the programs."""

import json
import os

import pytest

from pytest_kbench.providers.scripted import ScriptedModel
from tests.support.agent_clis import MODELS, files_holding
from tests.support.outside import need_program
from tests.support.project import BIN
from tests.support.toy import toy_project

COMMANDS = {"codex": "codex", "claude-code": "claude", "gemini-cli": "gemini"}
HELP = (
    "exec --json --skip-git-repo-check --dangerously-bypass-approvals-and-sandbox --print --output-format "
    "stream-json --permission-mode bypassPermissions --prompt --yolo"
)
LOGINS = {
    "codex": (".codex/auth.json", "$CODEX_HOME/auth.json"),
    "claude-code": (".claude/.credentials.json", "$CLAUDE_CONFIG_DIR/.credentials.json"),
    "gemini-cli": (".gemini/oauth_creds.json", "$GEMINI_CLI_HOME/.gemini/oauth_creds.json"),
}


@pytest.fixture(autouse=True)
def bare_machine(project):
    """No CLI, no npm and no login."""
    for name in ("sh", "cat", "ls", "dirname"):
        project.write(
            f"bin/{name}", f'#!/bin/sh\nexec /usr/bin/env PATH=/usr/bin:/bin {name} "$@"', executable=True
        )
    project.env = {
        name: value for name, value in project.env.items() if name.startswith(("PYTEST_", "KBENCH_"))
    }
    project.env |= {"PATH": f"{project.path / 'bin'}{os.pathsep}{BIN}", "HOME": str(project.path / "home")}


def install(project, harness, script="", help=HELP):
    text = f"""#!/bin/sh
echo "$*" >> {project.path}/calls.log
case "$*" in
--version) echo "tool 1.2.3" ;;
*--help) echo "{help}" ;;
*) {script} ;;
esac
"""
    project.write(f"bin/{COMMANDS[harness]}", text, executable=True)


def run(project, harness, *options, key=True):
    toy = toy_project(project, ["a", "b"])
    agent = [f"--kbench-harness={harness}", f"--kbench-model={MODELS[harness]}", "--kbench-run-dir=run"]
    with ScriptedModel(["Done."]) as server:
        return project.pytest(*toy, *agent, *options, env=server.env() if key else None)


@pytest.mark.slow
@pytest.mark.parametrize("harness", COMMANDS)
def test_a_missing_program_is_one_usage_error(project, harness):
    done = run(project, harness)
    assert done.code == 4 and done.text.count("npm install -g @") == 1, done
    assert not project.results()


def test_a_program_without_the_flags_is_refused(project):
    install(project, "codex", help="exec --skip-git-repo-check --dangerously-bypass-approvals-and-sandbox")
    done = run(project, "codex")
    assert done.code == 4 and "has no --json. Update it" in done.text, done


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "2"])
def test_it_is_probed_once_and_gets_the_extra_arguments(project, workers):
    install(project, "claude-code")
    run(project, "claude-code", "-n", workers, "--kbench-option=claude-code.args=--max-turns '4 0'")
    calls = (project.path / "calls.log").read_text().splitlines()
    assert sorted(calls[:2]) == ["--help", "--version"]
    assert [call.endswith("--max-turns 4 0") for call in calls[2:]] == [True, True]
    assert project.json("run/run.json")["harnessVersion"] == "1.2.3"


def test_unbalanced_quotes_in_the_arguments(project):
    done = run(project, "codex", "--kbench-option=codex.args='x")
    assert done.code == 4 and "codex.args: No closing quotation" in done.text, done


@pytest.mark.slow
@pytest.mark.parametrize("harness", COMMANDS)
def test_inherit_brings_the_login_alone_and_stores_none_of_it(project, harness):
    source, target = LOGINS[harness]
    project.write(f"home/{source}", json.dumps({"tokens": {"access": "first-token-0123456789abcdef"}}))
    project.write(f"home/{os.path.dirname(source)}/private-notes", "mine")
    renew = f"""echo '{{"access": "renewed-token-0123456789abcdef"}}' > {target}"""
    install(project, harness, f"cat {target}; {renew}; cat {target}; ls -a $(dirname {target})")
    done = run(project, harness, "--kbench-config-mode=inherit", key=False)
    assert project.results(), done
    printed = (project.path / f"run/instances/a/artifacts/{harness}.stdout.txt").read_text()
    assert printed.count('"access": "[redacted]"') == 2
    assert "private-notes" not in printed
    assert not files_holding("token-0123456789", project.path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["inherit", "isolated"])
def test_no_key_and_no_login_is_one_usage_error(project, mode):
    install(project, "codex")
    need_program("bwrap")
    project.env["PATH"] += f"{os.pathsep}{os.defpath}"
    done = run(project, "codex", "--kbench-sandbox=bwrap", f"--kbench-config-mode={mode}", key=False)
    assert done.code == 4 and "OPENAI_API_KEY" in done.text, done


NPM = """#!/bin/sh
export PATH=/usr/bin:/bin
echo "$*" >> {log}
mkdir -p node_modules/@openai/codex-linux/vendor/target/bin
cp {program} node_modules/@openai/codex-linux/vendor/target/bin/codex
"""
FETCHED_CODEX = """#!/bin/sh
echo '{"type": "item.completed", "item": {"type": "agent_message", "text": "the fetched one"}}'
echo '{"type": "turn.completed"}'
"""


@pytest.mark.slow
@pytest.mark.parametrize("sandbox", ["bwrap", "podman"])
def test_a_wrapper_script_gives_way_to_one_fetched_build(project, sandbox, request, tmp_path):
    engine = request.getfixturevalue(sandbox)
    rest, options = os.defpath, []
    if sandbox == "podman":
        rest, options = engine.env["PATH"], [f"--kbench-option=container.image={engine.bare}"]
    project.env |= {
        "PATH": f"{project.env['PATH']}{os.pathsep}{rest}",
        "KBENCH_CACHE_DIR": str(tmp_path / "cache"),
    }
    install(project, "codex")
    program = project.write("fetched", FETCHED_CODEX, executable=True)
    project.write("bin/npm", NPM.format(log=project.path / "npm.log", program=program), executable=True)
    done = run(project, "codex", f"--kbench-sandbox={sandbox}", "-n2", *options)
    assert [result.get("finalText") for result in project.results().values()] == ["the fetched one"] * 2, done
    [call] = (project.path / "npm.log").read_text().splitlines()
    assert (
        "--ignore-scripts" in call
        and "--os=linux" in call
        and call.endswith("--libc=glibc @openai/codex@1.2.3")
    )


@pytest.mark.slow
def test_a_version_is_fetched_on_request(project, tmp_path):
    project.env["KBENCH_CACHE_DIR"] = str(tmp_path / "cache")
    assert "--kbench-option codex.version=0." in run(project, "codex").text
    project.write("bin/npm", "#!/bin/sh\necho no such version >&2; exit 1", executable=True)
    refused = run(project, "codex", "--kbench-option=codex.version=4.5.6")
    assert refused.code == 4 and "no such version" in refused.text

    program = project.write("fetched", f'{FETCHED_CODEX}echo "{HELP}"', executable=True)
    project.write("bin/npm", NPM.format(log=project.path / "npm.log", program=program), executable=True)
    done = run(project, "codex", "--kbench-option=codex.version=4.5.6")
    assert [result.get("finalText") for result in project.results().values()] == ["the fetched one"] * 2, done
    assert project.json("run/run.json")["harnessVersion"] == "4.5.6"
    assert (project.path / "npm.log").read_text().count("@openai/codex@4.5.6") == 1


def test_with_its_own_login_it_streams_its_steps_without_a_token(project):
    first, renewed = "first-token-0123456789abcdef", "Renewed0" * 8
    project.write("home/.codex/auth.json", json.dumps({"tokens": {"access": first}}))
    item = {
        "id": "1",
        "type": "command_execution",
        "command": "make",
        "aggregated_output": f"{first} {renewed}",
    }
    event = json.dumps({"type": "item.completed", "item": item})
    wait = "until grep -q tool_result $0; do sleep 0.1; done; cat $0"
    copy = f"PATH=/usr/bin:/bin /bin/sh -c '{wait}' {project.path}/run/live/*.jsonl > {project.path}/seen"
    install(project, "codex", f"echo '{event}'; {copy}")
    options = ["--kbench-config-mode=inherit", "--kbench-instance=a", "--kbench-timeout=100"]
    done = run(project, "codex", *options, key=False)
    *_, call, result = map(json.loads, (project.path / "seen").read_text().splitlines())
    assert (call["extra"]["parameters"], result["message"]) == (
        {"command": "make"},
        "[redacted] [redacted]",
    ), done


@pytest.mark.slow
def test_a_timeout_names_its_phase_and_keeps_the_stream_so_far(project):
    event = {"type": "item.started", "item": {"id": "1", "type": "command_execution", "command": "make"}}
    install(project, "codex", f"echo '{json.dumps(event)}'; PATH=/usr/bin:/bin sleep 100")
    run(project, "codex", "--kbench-instance=a", "--kbench-timeout=3")
    result = project.results()["a"]
    assert (result["status"], result["failureKind"]) == ("timeout", "exit_124")
    assert "the agent phase passed its limit of 3 s" in result["reason"]
    assert result["toolCalls"] == {"command_execution": 1}
