"""`setup.sh`, with the real pip and npm on packages made here, so with no network."""

import json
import zipfile

import pytest

from tests.support.outside import need_program
from tests.support.sandboxing import nap, running
from tests.support.toy import started, toy_project

RUN = ["--kbench-harness=./agent", "--kbench-run-dir=run"]
ANSWER = 'printf %s "$PROBLEM_STATEMENT" > answer\n'


@pytest.fixture(autouse=True)
def installs(project, tmp_path):
    """The folders that set-ups have filled."""
    project.env["KBENCH_CACHE_DIR"] = str(tmp_path / "cache")
    return lambda: [path for path in (tmp_path / "cache/agents").glob("*") if path.is_dir()]


def write_packages(project):
    child = (
        "import subprocess, sys; subprocess.run([sys.executable, '-c', 'import pytool; print(\"python\")'])"
    )
    wheel = {
        "pytool.py": f"def main():\n    {child}\n",
        "pytool-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: pytool\nVersion: 1\n",
        "pytool-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "pytool-1.dist-info/entry_points.txt": "[console_scripts]\npytool = pytool:main\n",
        "pytool-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(project.write("agent/pytool-1-py3-none-any.whl", b""), "w") as archive:
        for name, text in wheel.items():
            archive.writestr(name, text)
    package = {"name": "jstool", "version": "1.0.0", "bin": {"jstool": "main.js"}}
    project.write("agent/js/package.json", json.dumps(package))
    project.write("agent/js/main.js", "#!/usr/bin/env node\nconsole.log('node')\n", executable=True)


@pytest.mark.slow
@pytest.mark.parametrize("sandbox", ["local", "bwrap", "podman"])
def test_one_install_serves_every_trial_and_the_next_run(project, installs, sandbox, request):
    need_program("npm")
    options = [*toy_project(project, ["a"]), f"--kbench-sandbox={sandbox}", "--kbench-harness=./agent"]
    if sandbox != "local":
        engine = request.getfixturevalue(sandbox)
        options.append("--kbench-network=model")
    if sandbox == "podman":
        project.env |= engine.env
        options.append(f"--kbench-option=container.image={engine.bare}")
    write_packages(project)
    project.write(
        "agent/setup.sh",
        """
        pip install --no-index ./*.whl
        npm install --global --offline --no-audit ./js
        cat /proc/sys/kernel/random/uuid > "$SETUP_DIR/stamp"
        env > "$SETUP_DIR/variables"
        """,
    )
    script = """
        "$SETUP_DIR/bin/pytool"; "$SETUP_DIR/bin/jstool"; cat "$SETUP_DIR/stamp"
        command -v pytool jstool; python3 -c 'import pytool' && echo "the task sees the agent's packages"
        [ "$KBENCH_ROOT" ] || ! touch "$SETUP_DIR/new" || echo writable
    """
    project.write("agent/runner.sh", script + ANSWER)
    env = {"OPENAI_API_KEY": "sk-not-for-set-up", "OPENAI_BASE_URL": "http://127.0.0.1:9/v1"}
    attempts = 20 if sandbox == "bwrap" else 2
    many = ["-n2", f"--kbench-attempts={attempts}", "--kbench-env=MINE=only-for-trials"]

    first = project.pytest(*options, *many, "--kbench-run-dir=run", env=env)
    second = project.pytest(*options, "--kbench-run-dir=again", env=env)

    assert (first.text.count("setting up agent"), second.text.count("setting up")) == (1, 0)
    [install] = installs()
    said = [result.get("finalText") for run in ("run", "again") for result in project.results(run).values()]
    assert said == [f"python\nnode\n{(install / 'stamp').read_text().strip()}"] * (attempts + 1)
    variables = (install / "variables").read_text()
    assert "SETUP_DIR=" in variables and "OPENAI" not in variables and "only-for-trials" not in variables


@pytest.mark.slow
def test_a_changed_agent_is_set_up_again_and_eval_data_stays_out(project, installs):
    options = toy_project(project, ["a"])
    project.write(".gitignore", "started.log")
    project.write("setup.sh", b"\xef\xbb\xbfls > listing\r\n")
    for run in ("one", "two"):
        project.write("runner.sh", f'cat "$SETUP_DIR/src/listing" # setup.sh made it, for {run}\n{ANSWER}')
        if run == "one":  # it knows of no dataset, so its copy must not serve
            assert project.kbench("harness", "setup", "--harness=.", "--sandbox=local").code == 0
        done = project.pytest(*options, "--kbench-harness=.", f"--kbench-run-dir={run}")
        listing = project.results(run)["a"]["finalText"].split()
        assert "runner.sh" in listing and "toy.json" not in listing, done
    assert len(installs()) == 3


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["fails", "hangs"])
def test_a_bad_set_up_is_one_error_before_any_trial(project, installs, fault):
    service = nap()
    options = [*toy_project(project, ["a", "b"]), *RUN, "--kbench-option=setup.env=LOGIN"]
    ending = "false | cat; echo not reached" if fault == "fails" else "wait"
    project.write("agent/setup.sh", f'echo "no index for $LOGIN"; setsid {service} & {ending}')
    project.write("agent/runner.sh", ANSWER)
    limit = ["--kbench-option=setup.timeout=1"] * (fault == "hangs")

    done = project.pytest(*options, *limit, env={"LOGIN": "a-private-login"})

    assert (
        done.code == 4 and done.text.count("the set-up of agent failed") == 1 and "Traceback" not in done.text
    )
    assert (started(project), installs(), running(service)) == ([], [], 0)
    assert not (project.path / "run").exists()
    if fault == "hangs":
        assert "more than 1 s" in done.text and "setup.timeout" in done.text
        return
    [log] = (project.path.parent / "cache/agents").glob("*.log")
    assert "no index for" in done.text and str(log) in done.text
    assert "a-private-login" not in done.text + log.read_text() and "not reached" not in log.read_text()

    project.pytest(*options, "--kbench-option=setup.skip=true")
    assert project.statuses() == {"a": "ok", "b": "ok"}


@pytest.mark.slow
def test_a_runner_that_only_names_the_file_is_set_up(project, installs, bwrap):
    options = toy_project(project, ["a"])
    project.write("agent/setup.sh", "touch made")
    project.write("agent/runner.sh", 'test -e "$SETUP_DIR/src/made" || { echo "see ./setup.sh"; exit 1; }')
    done = project.pytest(*options, *RUN, bwrap)
    assert project.results()["a"]["agentStatus"] == "ok", done


@pytest.mark.slow
def test_a_runner_that_installs_by_itself_is_left_to_it_and_gets_a_hint(project, installs, bwrap):
    options = toy_project(project, ["a"])
    project.write("agent/setup.sh", "pip install --retries 0 --index-url http://127.0.0.1:9/simple my-agent")
    project.write("agent/runner.sh", "bash /runner/setup.sh")
    project.pytest(*options, *RUN, bwrap, "--kbench-network=model")
    result = project.results()["a"]
    assert (result["status"], installs()) == ("agent_error", [])
    assert "move that to a setup.sh" in result["error"]["message"]


@pytest.mark.slow
def test_an_adapter_is_set_up_ahead_by_the_command(project, installs):
    project.kbench("adapter", "init", "--type=cli", "--name=mine", "--out=agent")
    project.write("agent/setup.sh", 'echo ready > "$SETUP_DIR/word"')
    report = '{"ok": true, "status": "ok", "elapsedMs": 1, "finalText": "%s"}'
    entry = project.json("agent/adapter.manifest.json")["entry"]
    project.write(f"agent/{entry}", f"""#!/bin/sh\nprintf '{report}' "$(cat "$SETUP_DIR/word")" """)

    ahead = project.kbench("harness", "setup", "--harness=./agent", "--sandbox=local")
    assert "is ready for local" in ahead.out and len(installs()) == 1

    done = project.pytest(*toy_project(project, ["a"]), *RUN)
    assert project.results()["a"]["finalText"] == "ready" and "setting up" not in done.text
