import json

import pytest

from tests.support.adapters import flags_of, write_adapter
from tests.support.outside import need_program
from tests.support.toy import toy_project

SHELL = """#!/usr/bin/env bash
input=$(cat)
[[ $input == *'"mode":"task"'* && $input =~ \\"workdir\\":\\"([^\\"]*) ]] && printf a > "${BASH_REMATCH[1]}/answer"
echo made > note.txt
echo '{"ok":true,"status":"ok","elapsedMs":0,"artifacts":[{"kind":"other","path":"note.txt"}]}'
"""
PYTHON = """
pathlib.Path(request["env"]["workdir"], "answer").write_text(request["task"]["instruction"])
pathlib.Path("note.txt").write_text("made\\n")
report(artifacts=[{"kind": "other", "path": "note.txt"}])
"""
NODE = """
import fs from "node:fs";
const request = JSON.parse(fs.readFileSync(0));
fs.writeFileSync(`${request.env.workdir}/answer`, request.task.instruction);
fs.writeFileSync("note.txt", "made\\n");
console.log(JSON.stringify({ ok: true, status: "ok", elapsedMs: 0, artifacts: [{ kind: "other", path: "note.txt" }] }));
"""


@pytest.mark.slow
@pytest.mark.parametrize("sandbox", ["local", "bwrap", "podman"])
def test_every_kind_runs_from_a_private_copy(project, request, sandbox):
    need_program("node")
    options, env = [*toy_project(project, ["a"]), f"--kbench-sandbox={sandbox}"], {}
    if sandbox != "local":
        engine = request.getfixturevalue(sandbox)
    if sandbox == "podman":  # this image has neither Python nor Node
        options, env = [*options, f"--kbench-option=container.image={engine.bare}"], engine.env
    kinds = {"cli": SHELL.replace("\n", "\r\n").encode(), "python": PYTHON, "node": NODE}
    options += [
        f"--kbench-harness={write_adapter(project, code, kind=k, name=k)}" for k, code in kinds.items()
    ]

    done = project.pytest(*options, "--kbench-run-dir=run", env=env)

    assert done.code == 0, done
    for kind in kinds:
        assert project.results(f"run/toy-{kind}")["a"]["harness"] == "custom-adapter"
        assert (
            project.path / f"run/toy-{kind}/instances/a/artifacts/adapter-files/note.txt"
        ).read_text() == "made\n"
        assert not (project.path / kind / "note.txt").exists()


@pytest.mark.slow
def test_what_an_adapter_says_never_decides_a_graded_trial(project):
    project.write("host-file", "private")
    code = f"""
        case = request["task"]["instruction"]
        if case not in ("claims-ok", "hang"):
            pathlib.Path(request["env"]["workdir"], "answer").write_text(case)
        if case == "claims-failure":
            report(ok=False, status="unresolved")
        elif case in ("infra_error", "unsupported_capability", "provider_error"):
            report(ok=False, status=case)
        elif case == "crash":
            sys.exit("no such model")
        elif case == "empty-object":
            print("{{}}")
        elif case == "not-json":
            print("done")
        elif case == "pretty":
            print("a log line")
            print(json.dumps(dict(ok=True, status="ok", elapsedMs=0, finalText=None, usage=dict(costUsd=1)), indent=2))
        elif case == "hang":
            import time; time.sleep(60)
        elif case == "files":
            os.symlink("{project.path}/host-file", "link")
            os.symlink("{project.path}", "linked-folder")
            os.mkdir("sub")
            for name in ("same", "sub/same"):
                pathlib.Path(name).write_text(name)
            paths = ["link", "linked-folder/host-file", "gone", os.path.abspath("same"), os.path.abspath("sub/same")]
            report(artifacts=[dict(kind="log", path=path) for path in paths])
        elif case != "silent":
            report(finalText="task stub response")
            sys.exit(case == "report-then-exit-1")
    """
    expected = {
        "claims-ok": "unresolved",
        "claims-failure": "ok",
        "pretty": "ok",
        "report-then-exit-1": "ok",
        "files": "ok",
        "hang": "timeout",
        "infra_error": "infra_error",
        "unsupported_capability": "unsupported_capability",
        **dict.fromkeys(("crash", "empty-object", "not-json", "silent"), "invalid_adapter"),
    }
    rows = [{"id": id, "timeout": 1 if id == "hang" else None} for id in [*expected, "provider_error"]]
    project.pytest(
        *toy_project(project, rows),
        f"--kbench-harness={write_adapter(project, code)}",
        "--kbench-run-dir=run",
    )

    results = project.results()
    assert {id: results[id]["status"] for id in expected} == expected
    excused = {id for id, result in results.items() if "unverified_excuse" in flags_of(result)}
    assert excused == {
        "infra_error",
        "provider_error",
        "unsupported_capability",
        "crash",
        "empty-object",
        "not-json",
        "silent",
    }
    messages = {id: result.get("error", {}).get("message") for id, result in results.items()}
    assert messages["crash"] == "Runner exited with code 1.\nno such model"
    assert "status: Field required" in messages["empty-object"]
    assert "not a JSON object: 'done'" in messages["not-json"] and "printed nothing" in messages["silent"]
    assert flags_of(results["report-then-exit-1"]) == ["unwired_adapter"]
    assert results["pretty"]["usage"]["costUsd"] == 1
    kept = (project.path / "run/instances/files/artifacts/adapter-files").rglob("*")
    assert sorted(file.read_text() for file in kept) == ["same", "sub/same"]
    assert flags_of(results["files"]) == ["artifacts_left_out"] * 3


def test_the_steps_of_a_session_share_one_copy_and_see_the_talk(project, bwrap):
    code = """
        seen = request["session"]["initialObservation"]
        messages, tools = (json.load(open(seen[key])) for key in ("messagesFile", "toolsFile"))
        if os.path.exists("called"):
            report(finalText="last from " + messages[-1]["role"])
        else:
            open("called", "w")
            call = {"id": "c1", "name": tools[0]["function"]["name"], "arguments": {}}
            report(nativeResult={"action": {"type": "tool_call", "tool_call": call}})
    """
    harness = f"--kbench-harness={write_adapter(project, code)}"
    done = project.pytest(
        "--kbench-benchmark=tau", "--kbench-limit=2", harness, bwrap, "--kbench-run-dir=run"
    )

    assert list(project.statuses().values()) == ["unresolved"] * 2, done
    for result in project.results().values():
        assert sum(result["toolCalls"].values()) == 1
        assert "last from tool" in json.dumps(project.json(result["trace"][0]["path"]))


def test_an_adapter_reaches_its_model_through_its_own_config(project, kbench_scripted_model):
    model = kbench_scripted_model(["a"])
    code = """
        import urllib.request
        config = request["config"]
        key = os.environ[config["apiKeyEnv"]]
        body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "hi"}]}).encode()
        headers = {"Authorization": "Bearer " + key, "Content-Type": "application/json"}
        call = urllib.request.Request(config["baseUrl"] + "/chat/completions", body, headers)
        reply = json.load(urllib.request.urlopen(call))
        pathlib.Path(request["env"]["workdir"], "answer").write_text(reply["choices"][0]["message"]["content"])
        report(finalText=key[::-1], benchmarkResult=config["extra"])
    """
    options = [
        *toy_project(project, ["a"]),
        f"--kbench-harness={write_adapter(project, code)}",
        "--kbench-run-dir=run",
    ]
    access = [f"--kbench-base-url={model.url}/v1", "--kbench-api-key-env=MINE", "--kbench-model=openai/m"]
    done = project.pytest(*options, *access, "--kbench-option=adapter.effort=high", env={"MINE": model.key})

    result = project.results()["a"]
    assert (result["status"], result["usage"]["source"]) == ("ok", "gateway"), done
    assert result["finalText"][::-1] != model.key
    assert result["benchmarkResult"] == {"effort": "high"}


def test_a_broken_manifest_is_refused_before_any_trial(project):
    harness = write_adapter(project, "", modes=["task"], supportedBenchmarks=["tau"])
    done = project.pytest(*toy_project(project, ["a"]), f"--kbench-harness={harness}")
    assert done.code == 4 and "adapter.manifest.json: capabilities.runModes: add 'session'" in done.err
    assert not (project.path / ".kbench").exists()
