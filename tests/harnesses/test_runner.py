import json
import subprocess
import sys
import zipfile

import pytest

from tests.support.adapters import flags_of
from tests.support.toy import toy_project

RUN = ["--kbench-harness=./agent", "--kbench-run-dir=run"]
LIST_ITSELF = 'cd "$(dirname "$0")" && find . ! -type d | sort\n'
TRAJECTORY = {
    "schema_version": "1.0",
    "instance_id": "traced",
    "prompt_tokens": 100,
    "completion_tokens": 7,
    "cache_read_tokens": 60,
    "steps": [
        {"step": 1, "type": "model_call", "output_tokens": 7, "latency_ms": 12},
        {"step": 2, "type": "tool_call", "tool": "Bash", "input": "ls"},
        {"step": 3, "type": "observation", "input": "a.txt"},
    ],
}


def git(project, *args):
    subprocess.run(["git", *args], cwd=project.path, check=True, capture_output=True)


@pytest.mark.slow
def test_each_way_that_a_script_ends(project):
    rows = [
        "plain",
        "traced",
        "garbled",
        "crash",
        "binary",
        "link",
        "fixed-path",
        {"id": "hang", "timeout": 1},
    ]
    options = toy_project(project, rows)
    project.write("agent/trajectory.json", "\ufeff" + json.dumps(TRAJECTORY))
    project.write("host-file", "private")
    script = f"""
        echo started
        case $INSTANCE_ID in
          traced) cp "$(dirname "$0")/trajectory.json" "$OUTPUT_DIR"
            mkdir "$OUTPUT_DIR/a"; echo x > "$OUTPUT_DIR/a/log" ;;
          garbled) echo '{{"steps": 3}}' > "$OUTPUT_DIR/trajectory.json" ;;
          crash) echo "no such model" >&2; exit 3 ;;
          binary) printf '\\xff\\xfe' ;;
          link) ln -s {project.path}/host-file "$OUTPUT_DIR/trajectory.json" ;;
          fixed-path) exec bash /runner/no-such-part.sh ;;
          hang) sleep 60 ;;
        esac
        printf %s "$PROBLEM_STATEMENT" > "$WORKING_DIR/answer"
        echo "$MINE"
    """
    saved = project.write("agent/runner.sh", script)
    saved.write_bytes(b"\xef\xbb\xbf" + saved.read_bytes().replace(b"\n", b"\r\n"))

    project.pytest(*options, *RUN, "--kbench-env=MINE=yes")

    results = project.results()
    failed = {"crash": "agent_error", "fixed-path": "agent_error", "hang": "timeout"}
    assert project.statuses() == dict.fromkeys(results, "ok") | failed and len(results) == len(rows)
    assert results["plain"]["finalText"] == "started\nyes"
    assert results["hang"]["finalText"] == "started"
    assert results["binary"]["finalText"] == "started\n\ufffd\ufffdyes"
    assert results["crash"]["failureKind"] == "exit_3" and "no such model" in results["crash"]["reason"]
    assert "local sandbox has no /runner" in results["fixed-path"]["reason"]
    assert flags_of(results["garbled"]) == ["unreadable_trajectory"]
    assert flags_of(results["link"]) == ["artifacts_left_out"]
    assert not (project.path / "run/instances/link/artifacts/output/trajectory.json").exists()
    traced = results["traced"]
    assert traced["usage"] == {"inputTokens": 100, "outputTokens": 7, "cacheTokens": 60, "source": "harness"}
    assert (traced["toolCalls"], traced["modelCalls"]) == ({"Bash": 1}, 1)
    asked, *events = project.json("run/instances/traced/trace/normalized/trajectory.json")["events"]
    assert (asked["role"], asked["source"]) == ("user", "benchmark")
    assert (events[2]["message"], events[2]["callId"]) == ("a.txt", events[1]["callId"])
    assert (project.path / "run/instances/traced/artifacts/output/a/log").read_text() == "x\n"


@pytest.mark.slow
@pytest.mark.parametrize("repository", ["none", "around", "ignores-the-agent"])
def test_the_copy_has_no_ignored_file_and_no_earlier_run(project, repository):
    options = toy_project(project, ["a"])
    project.write("agent/runner.sh", LIST_ITSELF)
    project.write("agent/.gitignore", "*.log\r\n!keep.log\r\nbuild/\r\n")
    for name in (
        "a.log",
        "keep.log",
        "build/out",
        "src/é x.py",
        "old/run.json",
        "old/instances/a/result.json",
    ):
        project.write(f"agent/{name}", "")
    expected = {".gitignore", "keep.log", "runner.sh", "src/é x.py"}
    if repository != "none":
        git(project, "init")
        project.write(".gitignore", ".env\n" if repository == "around" else "agent/\n")
    if repository == "around":
        project.write("agent/.env", "KEY=1")
        git(project, "add", "--force", "agent/a.log")
        expected.add("a.log")

    project.pytest(*options, *RUN)

    assert set(project.results()["a"]["finalText"].replace("./", "").splitlines()) == expected


@pytest.mark.slow
def test_a_project_as_the_agent_has_no_eval_data_and_its_version_follows_its_files(project):
    options = [*toy_project(project, ["a"]), "--kbench-harness=."]
    project.write(".gitignore", "started.log\n")
    project.write("runner.sh", LIST_ITSELF)
    project.pytest(*options, "--kbench-run-dir=run")
    project.pytest(*options, "--kbench-run-dir=again")
    project.write("prompt.txt", "new")
    project.pytest(*options, "--kbench-run-dir=changed")

    assert project.results("again")["a"]["finalText"].split() == [
        "./.gitignore",
        "./conftest.py",
        "./runner.sh",
    ]
    first, again, changed = (
        project.json(f"{run}/run.json")["harnessVersion"] for run in ("run", "again", "changed")
    )
    assert first == again != changed


def test_a_task_too_long_for_a_variable_comes_whole_as_a_file(project):
    project.write(
        "agent/runner.sh", 'echo "$PROBLEM_STATEMENT"; wc -c < "${PROBLEM_STATEMENT_FILE:-/dev/null}"'
    )
    project.write(
        "test_long.py",
        """
        def test_long(kbench_harness):
            text = kbench_harness.run("é" * 100_000).text
            assert "Read all of" in text and text.split()[-1] == "200000"

        def test_just_short_enough(kbench_harness):
            assert kbench_harness.run("x" * 127 * 1024).text.split() == ["x" * 127 * 1024, "0"]
        """,
    )
    done = project.pytest("test_long.py", *RUN, "--kbench-sandbox=local")
    assert done.code == 0, done


@pytest.mark.slow
def test_an_agent_that_pip_installs_itself_in_bwrap_leaves_the_host_unchanged(project, bwrap):
    options = toy_project(project, ["a", "b"])
    project.write(
        "agent/runner.sh",
        """
        set -e
        if command -v tiny-agent; then exit 9; fi
        pip install --quiet --no-index /runner/*.whl >&2
        touch /runner/changed /output/log
        tiny-agent "$PROBLEM_STATEMENT"
        """,
    )
    info = "tiny_agent-1.0.dist-info"
    files = {
        "tiny_agent.py": "import sys\ndef main():\n    open('answer', 'w').write(sys.argv[1]); print(__file__)\n",
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: tiny-agent\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": "[console_scripts]\ntiny-agent = tiny_agent:main\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(project.path / "agent/tiny_agent-1.0-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)

    done = project.pytest(*options, bwrap, *RUN)

    assert project.statuses() == {"a": "ok", "b": "ok"}, done
    installed_at = project.results()["a"]["finalText"]
    assert installed_at.endswith("/tiny_agent.py") and not (project.path / installed_at).exists()
    assert subprocess.run([sys.executable, "-c", "import tiny_agent"], capture_output=True).returncode == 1
    assert not (project.path / "agent/changed").exists()
