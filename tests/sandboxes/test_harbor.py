"""Real Harbor, in an environment of its own, with a local environment class."""

import json
import shutil
import subprocess

import pytest

from pytest_kbench import Shell
from tests.support.outside import REPOSITORY, TOOLS, unavailable

BIN = TOOLS / "harbor/bin"
CLASS = "harbor_environment:Bubblewrap"
SAMPLES = REPOSITORY / "benchmarks/tb2"

pytestmark = pytest.mark.slow


@pytest.fixture
def harbor(project, bwrap):
    if not (BIN / "harbor").exists():
        unavailable("Harbor is not installed")
    shutil.copy(REPOSITORY / "tests/support/harbor_environment.py", project.path)
    project.env |= {
        "HARBOR_TELEMETRY": "0",
        "HOME": str(project.path),
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    project.env["PYTHONPATH"] = str(REPOSITORY)  # in place of the copy that was installed there
    return lambda *args: project.run(
        BIN / "pytest", f"--kbench-sandbox=harbor:{CLASS}", "--kbench-run-dir=run", *args
    )


def task(project, name, test, config=""):
    project.write(f"tasks/{name}/task.toml", config)
    project.write(f"tasks/{name}/instruction.md", f"{name}\n'quoted' $HOME é")
    project.write(f"tasks/{name}/environment/Dockerfile", "FROM debian\nWORKDIR /work\n")
    project.write(f"tasks/{name}/solution/solve.sh", "#!/bin/bash\ntouch done")
    script = f"#!/bin/bash\nif {test}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt"
    project.write(f"tasks/{name}/tests/test.sh", script)


@pytest.mark.parametrize(("agent", "status"), [("oracle", "ok"), ("nop", "unresolved")])
def test_harbors_runner_and_ours_agree_on_the_samples(project, harbor, agent, status):
    arguments = [
        "run",
        "-p",
        SAMPLES,
        "-a",
        agent,
        "-e",
        CLASS,
        "-o",
        "jobs",
        "--job-name",
        "job",
        "-q",
        "-y",
    ]
    theirs = project.run(BIN / "harbor", *arguments, env={"PYTHONPATH": str(project.path)})
    assert project.kbench("merge", "jobs", "-o", "imported").code == 0, theirs
    ours = harbor("--kbench-benchmark=tb2", f"--kbench-harness={agent}")
    expected = {folder.name: status for folder in SAMPLES.iterdir() if folder.is_dir()}
    assert project.statuses("imported") == expected, theirs
    assert project.statuses() == expected, ours
    assert {result["isolation"] for result in project.results().values()} == {"remote"}


def test_a_runner_with_a_timeout_a_flood_and_a_compose_task(project, harbor):
    task(project, "late", "sleep 3; test -e late", "[agent]\ntimeout_sec = 1.5")
    task(project, "flood", "grep -qF \"'quoted' \\$HOME é\" said")
    task(project, "compose", "test -e said")
    project.write("tasks/compose/environment/docker-compose.yaml", "services: {main: {}}")
    task(project, "greedy", "true")
    project.write("tasks/greedy/environment/docker-compose.yaml", "services: {main: {privileged: true}}")
    project.write(
        "agent/runner.sh",
        """
        echo "$PROBLEM_STATEMENT" > "$WORKING_DIR/said"
        ln -s /etc/passwd "$OUTPUT_DIR/link"
        case $INSTANCE_ID in
        late) setsid bash -c 'while [ ! -e /tests/test.sh ]; do sleep 0.1; done; touch late' & sleep 100 ;;
        flood) head -c 30000000 /dev/zero; printf '\\xff end' ;;
        esac
        """,
    )
    done = harbor("--kbench-benchmark=tb2", "--kbench-dataset=tasks", "--kbench-harness=./agent")
    expected = {"late": "timeout", "flood": "ok", "compose": "ok", "greedy": "benchmark_error"}
    assert project.statuses() == expected, done
    assert project.results()["greedy"]["failureKind"] == "compose_refused"
    log = (project.path / "run/instances/flood/artifacts/runner.stdout.txt").read_bytes()
    assert len(log) < 10**7
    assert log.endswith(b"\xff end")
    assert not list(project.path.glob("run/**/link"))


def test_swe_with_the_oracle_and_with_builtin_calling_from_the_host(project, harbor, kbench_scripted_model):
    model = kbench_scripted_model([Shell("env > seen.txt"), "Done."])
    options = ["--kbench-benchmark=swe", "--kbench-limit=1", "--kbench-model=openai/m"]
    project.env |= model.env()
    done = harbor(*options, "--kbench-harness=oracle", "--kbench-harness=builtin")
    assert list(project.statuses("run/swe-oracle-openai-m").values()) == ["ok"], done
    (result,) = project.results("run/swe-builtin-openai-m").values()
    assert "+++ b/seen.txt" in result["patch"]
    assert "API_KEY" not in result["patch"]


def test_a_dataset_that_harbor_resolves(project, harbor):
    task(project, "one", "test -e done")
    tasks = [{"name": "one", "path": "tasks/one"}]
    project.write(
        "registry.json", json.dumps([{"name": "mine", "version": "1", "description": "", "tasks": tasks}])
    )
    git = "git init -q && git add tasks registry.json && git -c user.name=t -c user.email=t@example.org commit -qm t"
    subprocess.run(git, shell=True, cwd=project.path, check=True)
    # Harbor takes only https and ssh addresses, so git is told where this one really is.
    project.write(".gitconfig", f'[url "{project.path.as_uri()}"]\ninsteadOf = https://127.0.0.1/a/b.git\n')
    options = ["--kbench-benchmark=tb2", "--kbench-option=harbor.repo=https://127.0.0.1/a/b.git"]
    done = harbor(*options, "--kbench-dataset=nothing@1")
    assert (done.code, "Harbor cannot get it" in done.err) == (4, True), done
    done = harbor(*options, "--kbench-dataset=mine@1")
    assert project.statuses() == {"one": "ok"}, done


@pytest.mark.parametrize(
    ("name", "message"), [("daytonna", "Did you mean 'daytona'?"), ("no.such:Class", "no.such")]
)
def test_an_unknown_environment(harbor, name, message):
    done = harbor("--kbench-benchmark=tb2", f"--kbench-sandbox=harbor:{name}")
    assert (done.code, message in done.err) == (4, True), done


def test_without_the_extra(project):
    done = project.pytest("--kbench-benchmark=tb2", "--kbench-sandbox=harbor:docker")
    assert (done.code, "the extra `harbor`" in done.err) == (4, True), done
