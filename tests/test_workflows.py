"""The workflows are linted, and their own plan, shard and merge steps run here as GitHub would run them."""

import json
import os
import re
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
import yaml

from pytest_kbench.providers.scripted import Fault
from tests.support.outside import REPOSITORY, TOOLS, unavailable
from tests.support.project import BIN

WORKFLOWS = REPOSITORY / ".github/workflows"
EXAMPLES = REPOSITORY / "examples/workflows"
SHARED = yaml.safe_load((WORKFLOWS / "eval.yml").read_text())


@pytest.mark.parametrize("linter", [["actionlint"], ["zizmor", "--offline"]], ids=lambda argv: argv[0])
def test_lint(linter):
    path = os.pathsep.join([str(TOOLS / "actionlint/bin"), str(BIN), os.environ["PATH"]])
    program = shutil.which(linter[0], path=path) or unavailable(f"{linter[0]} is not installed")
    argv = [program, *linter[1:], *WORKFLOWS.glob("*.yml"), *EXAMPLES.glob("*.yml")]
    done = subprocess.run(
        argv, cwd=REPOSITORY, env={**os.environ, "PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_no_expression_reaches_a_shell():
    scripts = [step["run"] for job in SHARED["jobs"].values() for step in job["steps"] if "run" in step]
    assert scripts
    assert not [script for script in scripts if "${{" in script]


class Runner:
    def __init__(self, project, benchmark, model, **inputs):
        triggers = yaml.safe_load((WORKFLOWS / f"eval-{benchmark}.yml").read_text())[
            True
        ]  # YAML reads `on` as True
        defaults = {name: field["default"] for name, field in triggers["workflow_dispatch"]["inputs"].items()}
        assert len(defaults) <= 25  # GitHub's limit
        assert inputs.keys() <= defaults.keys()
        self.project = project
        self.context = {
            "inputs.benchmark": benchmark,
            "inputs.settings": json.dumps(defaults | inputs),
            "vars.EVAL_MODEL": "scripted",
            "vars.OPENAI_BASE_URL": f"{model.url}/v1",
            "secrets.OPENAI_API_KEY": model.key,
        }

    def step(self, job, **matrix):
        (step,) = [step for step in SHARED["jobs"][job]["steps"] if step.get("id") == job]
        context = self.context | {f"matrix.{name}": value for name, value in matrix.items()}
        env = {
            name: re.sub(r"\$\{\{ (.*?) \}\}", lambda match: context.get(match[1], ""), value)
            for name, value in (SHARED["env"] | step.get("env", {})).items()
        }
        env |= {"GITHUB_OUTPUT": "outputs", "GITHUB_STEP_SUMMARY": "summary.md"}
        return self.project.run(shutil.which("bash"), "-e", "-c", step["run"], env=env)

    def shards(self):
        assert (planned := self.step("plan")).code == 0, planned
        outputs = dict(
            line.split("=", 1) for line in (self.project.path / "outputs").read_text().splitlines()
        )
        rows = json.loads(outputs["matrix"])["include"]
        for row in rows:
            assert (done := self.step("shard", **row)).code == 0, done
            shutil.move(self.project.path / ".kbench/runs/shard", self.downloads / row["shard_label"])
        return rows

    @property
    def downloads(self):
        (self.project.path / ".kbench/shards").mkdir(exist_ok=True)
        return self.project.path / ".kbench/shards"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("benchmark", "inputs", "shards"),
    [
        ("swe", {"dataset": "sample", "task_limit": "2", "shard_count": "1", "n_concurrent": "1"}, 1),
        ("tb2", {"dataset": "sample"}, 6),
        ("tau", {"tau_env": "sample", "start_index": "1", "end_index": "3"}, 1),
        ("sae", {"dataset": "sample"}, 1),
    ],
    ids=["swe", "tb2", "tau", "sae"],
)
def test_the_steps_run_the_sample(project, kbench_scripted_model, bwrap, benchmark, inputs, shards):
    """All inputs but these keep their defaults."""
    project.write("pytest.ini", "[pytest]\nkbench_sandbox = bwrap\n")
    model = kbench_scripted_model(lambda request: "I give up.")
    runner = Runner(project, benchmark, model, **inputs)
    rows = runner.shards()
    assert (done := runner.step("merge")).code == 0, done
    summary = project.json(".kbench/runs/merged/summary.json")
    tasks = project.json(".kbench/task-manifest.json")["task_count"]
    assert (summary["scored"], summary["passed"], summary["missing"]) == (tasks, 0, 0)
    assert len(rows) == shards
    assert len(model.requests) >= tasks
    assert "builtin" in (project.path / "summary.md").read_text()
    assert (project.path / ".kbench/runs/merged/report.html").stat().st_size > 1000


@pytest.mark.slow
def test_gates_and_a_lost_shard(project, kbench_scripted_model):
    inputs = {
        "dataset": "sample",
        "harness": "oracle",
        "shard_count": "2",
        "task_limit": "2",
        "n_concurrent": "1",
    }
    project.write("pytest.ini", "[pytest]\nkbench_sandbox = local\n")
    runner = Runner(project, "tb2", kbench_scripted_model([]), **inputs, min_pass_rate="0.9")
    runner.shards()
    assert runner.step("merge").code == 0
    shutil.rmtree(project.path / ".kbench/runs/merged")
    project.write("pytest.ini", "[pytest]\nkbench_min_metric = reward=1.5\n")
    assert runner.step("merge").code == 1
    assert "the mean of reward is 1 in 2 of 2 trials" in (project.path / "summary.md").read_text()
    shutil.rmtree(project.path / ".kbench/runs/merged")
    shutil.rmtree(runner.downloads / "02-of-02")
    done = runner.step("merge")
    assert (done.code, "missing shards: 2/2" in done.out) == (10, True), done


@pytest.mark.slow
def test_a_run_with_nothing_scored_fails_the_shard_and_the_merge(project, kbench_scripted_model):
    model = kbench_scripted_model(lambda request: Fault(401))
    runner = Runner(project, "tau", model, tau_env="sample", task_ids="renew")
    assert runner.step("shard", shard="1/1").code == 2
    shutil.move(project.path / ".kbench/runs/shard", runner.downloads)
    assert runner.step("merge").code == 2


def test_all_shards_get_one_version_of_the_agent(project, kbench_scripted_model):
    project.write(
        "bin/npm", '#!/bin/sh\n[ "$*" = "view @openai/codex version" ] && echo 1.2.3', executable=True
    )
    project.env["PATH"] = f"{project.path}/bin{os.pathsep}{project.env['PATH']}"
    done = Runner(project, "tb2", kbench_scripted_model([]), dataset="sample", harness="codex").step("plan")
    assert "npm_package=@openai/codex@1.2.3\n" in (project.path / "outputs").read_text(), done


def test_registering_needs_a_name_so_that_it_happens_once(project, kbench_scripted_model):
    inputs = {"dataset": "sample", "sae_register_if_missing": "true"}
    done = Runner(project, "sae", kbench_scripted_model([]), **inputs).step("plan")
    assert (done.code, "needs sae_agent_name" in done.err) == (1, True), done


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"provider": "anthropic"}, "ANTHROPIC_API_KEY"),
        ({"task_names": "$(touch hacked)"}, "no instance matches '$(touch hacked)'"),
        ({"shard_count": "many"}, "shard_count takes a whole number"),
    ],
)
def test_bad_inputs_fail_the_plan(project, kbench_scripted_model, inputs, message):
    done = Runner(project, "swe", kbench_scripted_model([]), dataset="sample", **inputs).step("plan")
    assert (done.code, message in done.err) == (1, True), done
    assert not (project.path / "hacked").exists()


def test_tau2_is_told_how_to_run_without_a_workflow(project):
    done = project.kbench("workflow", "--benchmark=tau2", "plan")
    assert done.code == 1 and "pytest --kbench-benchmark=tau2" in done.err


def example_step(file, id):
    (job,) = yaml.safe_load((EXAMPLES / file).read_text())["jobs"].values()
    (step,) = [step for step in job["steps"] if step.get("id") == id]
    assert "${{" not in step["run"]
    return step["run"], job.get("env", {})


class GitHub(BaseHTTPRequestHandler):
    """The four calls that the comment takes. Pull request 7 is from a fork, and 8 has its commit too."""

    def answer(self):
        url, comments = urlsplit(self.path), self.server.comments
        query = dict(parse_qsl(url.query))
        sent = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        assert self.headers["Authorization"] == "Bearer dummy" and len(sent.get("body", "")) <= 65_536
        match self.command, url.path.removeprefix("/repos/shop/agent/").split("/"):
            case "GET", ["pulls"] if query["head"] == "fork:a&b#c":
                found = [{"number": 5 + n, "head": {"sha": "new", "repo": {"id": n}}} for n in (2, 3)]
            case "GET", ["issues", "7", "comments"]:
                size = int(query["per_page"])
                found = comments[size * (int(query["page"]) - 1) :][:size]
            case "POST", ["issues", "7", "comments"]:
                comments.append(
                    found := {"id": len(comments), "user": {"login": "github-actions[bot]"}, **sent}
                )
            case "PATCH", ["issues", "comments", id]:
                found = comments[int(id)] = comments[int(id)] | sent
            case _:
                return self.send_error(404)
        self.send_response(200)
        self.end_headers()
        return self.wfile.write(json.dumps(found).encode())

    do_GET = do_POST = do_PATCH = answer


@pytest.fixture
def comment(project):
    """Runs the commenting step for a commit, and gives the bodies of the comments that it has made."""
    quoting = [{"id": n, "user": {"login": "fork"}, "body": "<!-- kbench-report -->"} for n in range(100)]
    with HTTPServer(("127.0.0.1", 0), GitHub) as server:
        server.comments = list(quoting)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def step(sha="new"):
            run = {"head_sha": sha, "head_branch": "a&b#c", "conclusion": "failure", "html_url": "/runs/1"}
            run["head_repository"] = {"id": 2, "owner": {"login": "fork"}}
            env = {
                "GITHUB_EVENT_PATH": str(project.write("event.json", json.dumps({"workflow_run": run}))),
                "GITHUB_API_URL": f"http://127.0.0.1:{server.server_port}",
                "GITHUB_REPOSITORY": "shop/agent",
                "GITHUB_TOKEN": "dummy",
                "RUNNER_TEMP": str(project.path),
            }
            done = project.run("python", "-c", example_step("evals-comment.yml", "comment")[0], env=env)
            assert done.code == 0 and server.comments[:100] == quoting, done
            return [each["body"] for each in server.comments[100:]]

        yield step
        server.shutdown()


@pytest.mark.slow
def test_a_pull_request_that_breaks_the_agent_is_told_what_broke(project, comment, kbench_scripted_model):
    project.write("pytest.ini", "[pytest]\nkbench_sandbox = local\n")
    project.write("agent.sh", "echo refunded")
    project.write("evals/scenarios/rows.csv", "order\n" + "\n".join("abcde"))
    scenario = {
        "id": "refund",
        "run_command": ["sh", "agent.sh"],
        "dataset": "rows.csv",
        "input_field": "order",
    }
    scenario["checks"] = [{"type": "output_contains", "params": {"value": "refunded"}}]
    project.write("evals/scenarios/refund.yaml", json.dumps(scenario))
    model = kbench_scripted_model([]).env("openai")
    assert (
        project.pytest("--kbench-benchmark=scenarios", "--kbench-record=evals/recording", env=model).code == 0
    )
    assert project.kbench("baseline", "-o", "evals/baseline.json").code == 0
    project.write("agent.sh", "echo no")
    places = {"RUNNER_TEMP": "kbench-report", "GITHUB_STEP_SUMMARY": "summary.md"}
    (project.path / "kbench-report").mkdir()
    for id, code in (("gate", 1), ("report", 0)):
        script, env = example_step("evals.yml", id)
        done = project.run(shutil.which("bash"), "-e", "-c", script, env=env | places)
        assert done.code == code, done
    (body,) = comment()
    assert "gate FAILED" in body and "| refund-5 | 1/1 | 0/1 | output_contains" in body
    assert body.endswith((project.path / "summary.md").read_text())


def test_one_comment_is_kept_up_to_date(project, comment):
    report = project.write("kbench-report/report.md", "first")
    assert comment("old") == []
    assert [body.endswith("first") for body in comment()] == [True]
    report.write_bytes(b"\xff" + b"@team " * 20_000)
    (body,) = comment()
    assert "first" not in body and "team" in body and "@team" not in body
    report.unlink()
    assert ["There is no report" in body for body in comment()] == [True]
