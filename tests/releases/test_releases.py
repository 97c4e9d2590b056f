"""Each release is installed from git history. What it offered, and what it stored, must work today."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_kbench import RunDirectory, ScriptedModel, Shell
from tests.support.outside import REPOSITORY, TOOLS, unavailable
from tests.support.project import Project
from tests.support.scenarios import says, scenario, verdict

RELEASES = ["ee8badc"]
"""Add each released commit. A dependency that only a release needs goes in the `test` group."""

pytestmark = pytest.mark.slow


@dataclass
class Release:
    packages: Path
    manual: Path

    def run(self, project, *args, env=None):
        return project.run("python", *args, env={"PYTHONPATH": str(self.packages), **(env or {})})


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    commit, home = request.param, TOOLS / f"release-{request.param}"
    if not home.is_dir():
        git = ["git", "-C", REPOSITORY, "archive", commit]
        archive = shutil.which("git") and subprocess.run(git, capture_output=True).stdout
        if not archive:
            unavailable(f"the release {commit} is not in this checkout's git history")
        source = tmp_path_factory.mktemp("release")
        subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
        aside = home.with_name(f"{home.name}-{source.parent.name}")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
        subprocess.run([*pip, "--target", aside / "packages", source], check=True)
        pages = [source / "README.md", *sorted(source.glob("docs/*.md"))]
        (aside / "manual.md").write_text("\n".join(page.read_text() for page in pages))
        try:
            aside.rename(home)
        except OSError:  # another worker was first
            shutil.rmtree(aside)
    return Release(home / "packages", home / "manual.md")


def test_the_public_surface_is_kept(release, project):
    probe = (Path(__file__).with_name("surface.py"), release.manual)
    where = release.run(project, "-c", "import pytest_kbench; print(pytest_kbench.__file__)")
    assert where.out.startswith(str(release.packages))
    then, now = release.run(project, *probe), project.run("python", *probe)
    assert (then.code, now.code) == (0, 0)
    then, now = json.loads(then.out), json.loads(now.out)
    examples = {
        "option --kbench-model",
        "ini kbench_model",
        "fixture kbench_judge",
        "hook pytest_kbench_result",
    }
    examples |= {"kbench judge validate --labels", "Agent.run()", "Result()", "compare_runs()"}
    assert examples <= then.keys()

    broken = [f"{name} is gone" for name in then.keys() - now.keys()]
    for name in then.keys() & now.keys():
        broken += [f"{name} lost {one}" for one in then[name]["offers"] if one not in now[name]["offers"]]
        broken += [
            f"{name} now needs {one}" for one in now[name]["demands"] if one not in then[name]["demands"]
        ]
    assert sorted(broken) == []


ASKER = """
import json, os, sys, urllib.request

def ask(instruction):
    body = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": instruction}]}
    headers = {"content-type": "application/json", "authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(
        os.environ["OPENAI_BASE_URL"] + "/chat/completions", json.dumps(body).encode(), headers
    )
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]

if __name__ == "__main__":
    print(ask(sys.argv[-1]))
"""
PYTHON_TESTS = """
import pytest

@pytest.mark.parametrize("word", ["hello", "good bye"])
def test_greets(kbench_harness, kbench_judge, word):
    outcome = kbench_harness.run("Greet me.")
    assert word in outcome.text
    kbench_judge(outcome, "It is polite.")
"""
JUDGE = "--kbench-option=judge.model=openai/judge"
SWE = ["--kbench-benchmark=swe", "--kbench-limit=2", "--kbench-sandbox=local"]
KINDS = {
    "scenarios": (["--kbench-benchmark=scenarios", JUDGE], ["ok", "unresolved"]),
    "python": (["test_own.py", "--kbench-harness=asker:ask", JUDGE], ["ok", "unresolved"]),
    "swe": (SWE, ["ok", "ok"]),
    "builtin": ([*SWE, "--kbench-harness=builtin", "--kbench-model=openai/gpt-4o-mini"], ["unresolved"] * 2),
}


def reply(request):
    if request.model == "judge":
        return verdict("pass")
    return Shell("echo note >note.txt") if request.tools and not request.turn else "hello"


@dataclass
class Stored:
    """A project in which the release made `run`, its `tape` and `baseline.json`, and the shards `1` and `2`."""

    project: Project
    kind: str
    options: list[str]
    statuses: dict[str, str]
    env: dict[str, str]


@pytest.fixture(scope="module", params=KINDS)
def stored(request, release, tmp_path_factory, kbench_cache):
    options, expected = KINDS[request.param]
    project = Project(tmp_path_factory.mktemp("project"), kbench_cache)
    project.write("pytest.ini", "[pytest]\n")
    project.write("asker.py", ASKER)
    project.write("test_own.py", PYTHON_TESTS)
    for word in ("hello", "bye"):
        scenario(
            project, word, ["python", "asker.py"], says(word), input="Greet me.", criteria="It is polite."
        )
    with ScriptedModel(reply) as model:
        env = model.env("openai")
        for more in (
            ["run", "--kbench-record=tape"],
            ["1", "--kbench-shard=1/2"],
            ["2", "--kbench-shard=2/2"],
        ):
            done = release.run(
                project, "-m", "pytest", *options, f"--kbench-run-dir={more[0]}", more[1], env=env
            )
            assert done.code in (0, 1), done
        assert sorted(project.statuses().values()) == expected
        done = release.run(project, release.packages / "bin/kbench", "baseline", "run", "-o", "baseline.json")
        assert done.code == 0, done
        yield Stored(project, request.param, options, project.statuses(), env)


def test_its_runs_open(stored):
    run = RunDirectory.open(stored.project.path / "run")
    assert {result.instance_id: result.status for result in run.results()} == stored.statuses
    for result in run.results():
        assert all(run.locate(file).is_file() for file in result.artifacts or ())
        assert stored.kind == "swe" or "model_call" in [event.type for event in run.trace(result)]
    done = stored.project.kbench("report", "run", "--format=html")
    assert done.code == 0 and all(id in done.out for id in stored.statuses)


def test_its_runs_resume(stored):
    project = stored.project
    shutil.copytree(project.path / "run", project.path / "resumed")
    lost, kept = sorted(project.path.glob("resumed/instances/*"))
    shutil.rmtree(lost)
    before = (kept / "result.json").read_bytes()
    done = project.pytest("--kbench-resume=resumed", env=stored.env)
    assert project.statuses("resumed") == stored.statuses, done
    assert (kept / "result.json").read_bytes() == before


def test_its_recordings_replay_and_its_runs_and_baselines_compare(stored):
    project = stored.project
    gate = "--kbench-baseline=baseline.json"
    done = project.pytest(*stored.options, "--kbench-replay=tape", "--kbench-run-dir=today", gate)
    assert (done.code, project.statuses("today")) == (0, stored.statuses), done
    for earlier in ("run", "baseline.json"):
        done = project.kbench("compare", earlier, "today", "--format=json")
        (comparison,) = json.loads(done.out)["comparisons"]
        assert comparison["difference"] == 0, done


def test_its_shards_merge(stored):
    done = stored.project.kbench("merge", "1", "2", "-o", "merged")
    assert (done.code, stored.project.statuses("merged")) == (0, stored.statuses), done


def test_its_runs_are_graded_again(stored):
    if stored.kind == "python":
        pytest.skip("a Python test's work is not stored")
    command = ["judge", "--replay=tape"] if stored.kind == "scenarios" else ["regrade"]
    done = stored.project.kbench(*command, "run", "--run-dir=again")
    assert stored.project.statuses("again") == stored.statuses, done


SEARCHER = """
from pytest_kbench import Outcome, TraceEvent

def search(instruction):
    calls = [TraceEvent(type="tool_call", tool_name="search", call_id=f"c{n}") for n in range(70)]
    found = TraceEvent(type="tool_result", call_id="c0", message="s" * 3000)
    return Outcome(final_text="x" * 50_000, trace=(*calls, found))

def test_it(kbench_harness, kbench_judge):
    kbench_judge(kbench_harness.run("Search."), "It is polite.")
"""


def test_a_verdict_on_a_record_that_it_cut_replays_and_is_flagged(release, project, kbench_scripted_model):
    project.write("test_it.py", SEARCHER)
    options = ["--kbench-harness=test_it:search", JUDGE]
    env = kbench_scripted_model(reply).env("openai")
    assert release.run(project, "-m", "pytest", *options, "--kbench-record=tape", env=env).code == 0
    done = project.pytest(*options, "--kbench-replay=tape", "--kbench-run-dir=run")
    [result] = project.results().values()
    assert result["status"] == "ok" and "evidence_cut" in [flag["kind"] for flag in result["integrity"]], done
