import json
import os
import signal
import subprocess
import time

import pytest

from pytest_kbench.runs.store import RunDirectory
from tests.support.adapters import only_result, write_adapter
from tests.support.outside import shared_data

TASK = ["run", "--benchmark", "swe", "--run-dir", "run", "--instruction", "Fix it"]
STEP = [
    "run",
    "--benchmark",
    "tau",
    "--run-dir",
    "run",
    "--messages-file",
    "m.json",
    "--tools-file",
    "t.json",
]
TOOLS = [{"type": "function", "function": {"name": "get_order", "parameters": {"type": "object"}}}]


def write_talk(project):
    project.write("m.json", '\ufeff[\r\n{"role": "user", "content": "Where is W1?"}]')
    project.write("t.json", json.dumps(TOOLS))


def fields(value, at=""):
    """Every key at every depth, with the type of its value."""
    if isinstance(value, dict):
        return {field for key, item in value.items() for field in fields(item, f"{at}.{key}")} | {at}
    if isinstance(value, list):
        return {field for item in value for field in fields(item, f"{at}[]")}
    return {f"{at}: {'number' if type(value) in (int, float) else type(value).__name__}"}


@pytest.mark.parametrize("name", ["task-ok", "session-ok", "task-runner-crash"])
def test_our_files_hold_every_field_of_the_original_and_its_runs_open(project, name):
    original = shared_data("kbench-runs") / name
    theirs = RunDirectory.open(original)
    (result,) = theirs.results()
    artifacts = original / "instances" / result.instance_id / "artifacts"
    assert all(theirs.locate(file) for file in result.artifacts or ()) and not theirs.damaged
    code = f"""
        os.makedirs("out")
        for name in ("out/events.jsonl", "messages.json", "tools.json"):
            pathlib.Path(name).write_text("[]")
        pathlib.Path("out/input.json").write_text(json.dumps(request))
        print(pathlib.Path("{artifacts}/adapter.stdout.txt").read_text().replace("/project/", os.getcwd() + "/"))
        sys.exit({0 if result.ok else 3})
    """
    write_talk(project)
    given = ["--benchmark", result.benchmark, "--instance-id", result.instance_id, "--run-id", name]
    given += ["--harness", "custom-adapter", "--adapter", write_adapter(project, code), "--temperature", "0"]
    given += ["--model-name", "openai/demo-model", "--workdir", "."]

    done = project.kbench(*(STEP if result.benchmark == "tau" else TASK), *given)

    assert (done.code, done.out) == (0 if result.ok else 2, "Fixed add().\n" if name == "task-ok" else ""), (
        done
    )
    for file in filter(os.path.isfile, original.rglob("*")):
        ours = project.path / "run" / file.relative_to(original)
        assert ours.exists()
        if (
            file.suffix == ".json" and file.name not in ("messages.json", "tools.json")
        ) or "output" in file.name:
            assert fields(json.loads(file.read_bytes())) - fields(project.json(ours)) == set(), file
    same = ("benchmark", "harness", "instanceId", "ok", "status", "finalText", "action", "patch")
    assert [only_result(project).get(key) for key in same] == [result.to_json().get(key) for key in same]
    assert only_result(project)["graded"] is False


def test_an_adapter_runs_in_its_own_folder_with_the_flags_and_the_users_environment(project):
    names = ["HTTP_PROXY", "https_proxy", "ALL_PROXY", "MINE", "PYTEST_ADDOPTS"]
    code = f"""
        stdin = sys.stdin.read()
        env = {{name: os.environ[name][::-1] for name in {names}}}
        report(finalText="done", nativeResult=dict(cwd=os.getcwd(), stdin=stdin, request=request, env=env))
    """
    project.write("repo/a", "")
    project.write("conftest.py", "raise SystemExit('not for kbench run')")
    project.write("pytest.ini", "[pytest]\naddopts = --no-such-option\nkbench_attempts = 3\n")
    proxy, secure = "http://me:hunter2hunter2@127.0.0.1:1", "http://127.0.0.1:2"
    given = ["--instruction", "--- é", "--instance-id", "../x", "--workdir=repo", "--store-dir", "store"]
    given += ["--proxy-url", proxy, "--https-proxy", secure, "--timeout-ms", "90000", "--model-name", ""]
    env = {"MINE": "yes", "PYTEST_ADDOPTS": "--lf"}

    done = project.kbench(
        "run", "--benchmark", "TB2", "--harness", write_adapter(project, code), *given, env=env
    )

    assert (done.code, done.out, done.err) == (0, "done\n", "")
    (run,) = project.path.glob(".kbench/runs/run-2*Z")
    (native,) = map(project.json, run.glob("instances/*/native_result.json"))
    assert native["cwd"] == str(project.path / "agent")
    assert native["stdin"].startswith('{"mode":"task",')
    assert [native["env"][name][::-1] for name in names] == [proxy, secure, proxy, "yes", "--lf"]
    request = native["request"]
    assert (request["task"]["instruction"], request["task"]["instanceId"]) == ("--- é", "../x")
    assert request["env"]["workdir"] == request["config"]["workDir"] == str(project.path / "repo")
    assert (request["config"]["timeoutMs"], request["config"]["storeDir"]) == (
        90000,
        str(project.path / "store"),
    )
    assert not any(b"hunter2" in file.read_bytes() for file in run.rglob("*") if file.is_file())


def test_the_patch_is_the_agents_own_work_and_git_is_untouched(project):
    def git(*args):
        return subprocess.run(
            ["git", *args], cwd=project.path / "repo", check=True, capture_output=True
        ).stdout

    project.write("repo/old.txt", "1\n")
    git("init")
    git("add", ".")
    project.write("repo/mine.txt", "earlier\n")
    project.write("agent/runner.sh", "echo 2 > old.txt; echo new > new.txt")
    before = git("ls-files", "--stage"), git("count-objects")

    done = project.kbench(*TASK, "--harness", "./agent", "--workdir", "repo")

    patch = only_result(project)["patch"]
    assert done.code == 0 and "+2\n" in patch and "+new\n" in patch and "earlier" not in patch
    assert (git("ls-files", "--stage"), git("count-objects")) == before


def test_a_binary_file_with_a_secret_is_left_out_of_the_patch(project):
    project.env["MY_KEY"] = "canary-0123456789"
    project.write("repo/old.txt", "1\n")
    subprocess.run(["git", "init", "-q"], cwd=project.path / "repo", check=True)
    project.write("agent/runner.sh", r"""printf '\0%s' "$MY_KEY" >key.bin; printf '\0plain' >plain.bin""")

    project.kbench(*TASK, "--harness", "./agent", "--workdir", "repo", "--", "--kbench-env=MY_KEY")

    result = only_result(project)
    assert "plain.bin" in result["patch"] and "key.bin" not in result["patch"]
    assert [flag["kind"] for flag in result["integrity"]] == ["patch_file_left_out"]


def test_a_built_in_harness_takes_one_step_at_the_given_url_with_the_given_key(
    project, kbench_scripted_model
):
    from pytest_kbench.providers.scripted import Call

    model = kbench_scripted_model([Call("get_order", {"id": "W1"})])
    write_talk(project)
    access = ["--model-name", "openai/m", "--base-url", f"{model.url}/v1", "--api-key-env", "MINE"]
    done = project.kbench(*STEP, "--harness", "builtin", *access, env={"MINE": model.key})

    assert done.code == 0, done
    assert only_result(project)["action"] == 'get_order({"id":"W1"})'
    assert "Where is W1?" in model.requests[0].text


@pytest.mark.parametrize(
    ("arguments", "status", "kind", "cause"),
    [
        (
            [*TASK, "--harness", "custom-adapter"],
            "invalid_adapter",
            "adapter_runtime_error",
            "--adapter PATH",
        ),
        ([*TASK, "--adapter", "t.json"], "invalid_adapter", "adapter_runtime_error", "t.json"),
        ([*TASK, "--adapter", "crlf"], "invalid_adapter", None, "CRLF"),
        (
            [*TASK, "--adapter", "crlf", "--benchmark", "sae"],
            "unsupported_capability",
            "unsupported_capability",
            "sae",
        ),
        ([*TASK[:-2], "--adapter", "agent"], "infra_error", "runtime_exception", "--instruction"),
        (
            [*STEP, "--adapter", "agent", "--tools-file", "m.json"],
            "infra_error",
            "runtime_exception",
            "m.json: tool 1",
        ),
        (
            [*STEP, "--adapter", "agent", "--messages-file", "agent/runner.py"],
            "infra_error",
            "runtime_exception",
            "not JSON",
        ),
        (
            [*TASK, "--harness", "builtin", "--model-name", "openai/m"],
            "infra_error",
            "runtime_exception",
            "OPENAI_API_KEY",
        ),
        ([*TASK, "--adapter", "agent", "--timeout-ms", "300"], "timeout", "exit_124", "0.3 s"),
    ],
)
def test_a_recorded_failure(project, arguments, status, kind, cause):
    write_talk(project)
    write_adapter(project, "os.system('sleep 600')")
    write_adapter(project, b"#!/bin/sh\r\necho\r\n", kind="cli", name="crlf", supportedBenchmarks=["swe"])

    done = project.kbench(*arguments)

    result = only_result(project)
    assert (done.code, result["status"], result.get("failureKind")) == (2, status, kind), done
    assert cause in done.err and "Traceback" not in done.text
    assert (project.path / "run/output_errors.jsonl").exists() and project.json("run/summary.json")[
        "passed"
    ] == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([*STEP, "--harness", "codex", "--model-name", "openai/m"], "and not tau"),
        ([*TASK, "--harness", "codex"], "--model PROVIDER"),
        ([*TASK, "--harness", "codx"], "Did you mean 'codex'"),
        ([*TASK, "--harness", "nop", "--timeout-ms", "0"], "--timeout-ms"),
        ([*TASK, "--harness", "nop", "--workdir", "gone"], "gone"),
        ([*TASK, "now", "--harness", "nop"], "Unexpected word 'now'"),
        ([*TASK, "--harness", "nop", "--", "--kbench-limt=1"], "--kbench-limt"),
        ([*TASK, "--harness", "nop", "--run-dir", "used"], "already holds a run"),
    ],
)
def test_a_usage_error_is_one_line_and_leaves_nothing(project, arguments, cause):
    project.write("used/run.json", "mine")
    done = project.kbench(*arguments)
    assert (done.code, done.out, done.err.count("\n")) == (1, "", 1) and cause in done.err, done
    assert [path.name for path in project.path.rglob("*")] == ["used", "run.json"]


def test_ctrl_c_ends_the_agent_without_a_traceback(project):
    adapter = write_adapter(project, "os.symlink(str(os.getpid()), 'pid'); import time; time.sleep(600)")
    with project.start("kbench", *TASK, "--adapter", adapter) as process:
        while not (project.path / "agent/pid").is_symlink() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, out, err.strip()) == (130, b"", b"")
    with pytest.raises(ProcessLookupError):
        os.kill(int(os.readlink(project.path / "agent/pid")), 0)
