"""Three rows of SWE-bench Verified, on releases of their projects."""

import json

import pytest

from tests.support.swe import (
    FLASK,
    MOUNT_VENVS,
    REAL_IDS,
    applying,
    artifact,
    classic_row,
    flags,
    flask_image,
    git,
    official_report,
    real_row,
    write_agent,
    write_rows,
)

HARNESSES = {"oracle": "ok", "agent": "ok", "nop": "unresolved"}


def assert_agrees_with_swebench(result, row, status, flagged=()):
    assert (result["status"], flags(result)) == (status, list(flagged)), result
    parser = f"parse_log_{row['repo'].partition('/')[2]}"
    theirs = official_report(row, parser, artifact(result, "verifier.log"))
    ours = result["benchmarkResult"]
    assert ours["resolved"] == ours["official"]["resolved"] == theirs["resolved"] == (status == "ok")
    for name in ("FAIL_TO_PASS", "PASS_TO_PASS"):
        assert ours["testsStatus"][name] == theirs["tests_status"][name]
    assert ours["testsStatus"]["PASS_TO_PASS"]["success"] == json.loads(row["PASS_TO_PASS"])


def run_three_harnesses(project, row, *options, env=None):
    agent = write_agent(project, {row["instance_id"]: applying(row["patch"])})
    harnesses = ("--kbench-harness=oracle", agent, "--kbench-harness=nop")
    done = project.pytest(*write_rows(project, [row]), *harnesses, "--kbench-run-dir=run", *options, env=env)
    assert done.code == 1, done
    for harness, status in HARNESSES.items():
        assert_agrees_with_swebench(project.results(f"run/swe-{harness}")[row["instance_id"]], row, status)
    assert json.loads(row["FAIL_TO_PASS"])[0] in done.out


@pytest.mark.parametrize("id", REAL_IDS)
@pytest.mark.slow
def test_a_real_row_without_a_container(project, bwrap, id):
    run_three_harnesses(project, real_row(id), bwrap, *MOUNT_VENVS)


@pytest.mark.slow
def test_a_classic_row_in_its_official_image(project, podman):
    flask_image(podman)
    run_three_harnesses(project, classic_row(FLASK), "--kbench-sandbox=podman", env=podman.env)


def setup_lines(row):
    return f"""cd /testbed
source /opt/miniconda3/bin/activate
conda activate testbed
export PYTHONPATH=/testbed/src
git checkout HEAD tests/test_blueprints.py
git apply -v - <<'EOF_1'
{row["test_patch"]}
EOF_1"""


@pytest.mark.slow
def test_a_5x_row_brings_its_own_image_and_script(project, podman):
    row = classic_row(FLASK)
    script = f"""#!/bin/bash
set -uxo pipefail
{setup_lines(row)}
: '>>>>> Start Test Output'
pytest -rA tests/test_blueprints.py
: '>>>>> End Test Output'
git checkout HEAD tests/test_blueprints.py
"""
    columns = {"image": flask_image(podman), "eval_script": script, "log_parser": "parse_log_flask"}
    row |= columns | {"instance_id": "renamed", "eval_type": "pass_and_fail", "version": ""}
    done = project.pytest(
        *write_rows(project, [row]), "--kbench-sandbox=podman", "--kbench-run-dir=run", env=podman.env
    )
    assert done.code == 0, done
    assert_agrees_with_swebench(project.results()["renamed"], row, "ok")


def write_task(project, folder, row, image, test_script):
    project.write(f"{folder}/task.toml", "[agent]\ntimeout_sec = 3000\n[verifier]\ntimeout_sec = 3000\n")
    project.write(f"{folder}/instruction.md", b"From the task folder.\n")
    project.write(f"{folder}/environment/Dockerfile", f"FROM {image}\nWORKDIR /testbed\n")
    project.write(f"{folder}/tests/config.json", json.dumps(row, indent=2).encode())
    project.write(f"{folder}/tests/test.sh", test_script.encode())


@pytest.mark.slow
def test_the_official_name_resolves_to_harbor_tasks(project, podman):
    row = classic_row(FLASK)
    # The shape of Harbor's scripts: no markers, and a last part that needs the network.
    published = f"""set -uo pipefail -x
git -C /testbed clean -fd
{setup_lines(row)}
LOG_FILE=$(mktemp)
exec 3>&1 4>&2
exec > >(tee "$LOG_FILE") 2>&1
set +x
pytest -rA tests/test_blueprints.py || true
exec 1>&3 2>&4 # stop record
uv run parser.py /tests/config.json
"""
    other = f"{setup_lines(row)}\ngrep '\"patch\"' /tests/config.json\npytest -rA tests/test_blueprints.py\nexit 1\n"
    rows = {FLASK: published, "another-shape": other}
    for id, script in rows.items():
        write_task(project, f"upstream/datasets/{id}", row | {"instance_id": id}, flask_image(podman), script)
    upstream = project.path / "upstream"
    for command in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "tasks"]):
        git(upstream, *command)
    where = {"git_url": upstream.as_uri(), "git_commit_id": git(upstream, "rev-parse", "HEAD").strip()}
    tasks = [{"name": id, "path": f"datasets/{id}", **where} for id in rows]
    project.write(
        "registry.json", json.dumps([{"name": "swebench-verified", "version": "1.0", "tasks": tasks}])
    )
    fix = f"""{applying(row["patch"])}; touch src/flask/added.py; echo 'from . import added' >>src/flask/__init__.py"""
    agent = write_agent(
        project,
        {
            FLASK: f'echo "$PROBLEM_STATEMENT"; {fix}',
            "another-shape": f'echo "$PROBLEM_STATEMENT"; {applying(row["patch"])}',
        },
    )
    dataset = ("--kbench-dataset=swebench-verified", "--kbench-option=swe.registry=registry.json")

    done = project.pytest(
        "--kbench-benchmark=swe",
        *dataset,
        agent,
        "--kbench-sandbox=podman",
        "--kbench-run-dir=run",
        env=podman.env,
    )

    assert done.code == 0, done
    results = project.results()
    for id in rows:  # a script that we cannot cut puts the hidden tests over the canary
        assert_agrees_with_swebench(results[id], row, "ok", ["canary_incomplete"] * (id != FLASK))
        assert results[id]["finalText"].startswith("From the task folder.")
    assert "`source /opt/miniconda3/bin/activate testbed`" in results[FLASK]["finalText"]
    assert "parser.py" not in artifact(results[FLASK], "verifier.log").read_text()
    assert '"patch": "",' in artifact(results["another-shape"], "verifier.log").read_text()


@pytest.mark.slow
def test_a_harbor_task_without_a_row_is_pointed_to_tb2(project):
    write_task(project, "tasks/one", {}, "debian", "true")
    options = ("--kbench-benchmark=swe", "--kbench-dataset=tasks")
    assert "config.json, row 1: instance_id: Field required" in project.pytest(*options).err
    (project.path / "tasks/one/tests/config.json").unlink()
    done = project.pytest(*options)
    assert done.code == 4 and "--kbench-benchmark=tb2" in done.err, done
