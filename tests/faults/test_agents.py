"""An agent that misbehaves costs its own trial, with its logs kept and its processes gone."""

import pytest

from tests.support.faults import assert_nothing_left, assert_whole, private_temp
from tests.support.harbor_tasks import outcomes, run_tasks, write_task
from tests.support.sandboxing import nap
from tests.support.toy import started, toy_project

AGENT = r"""
echo "I am $INSTANCE_ID"
case $INSTANCE_ID in
  hangs) trap '' TERM INT; setsid {nap} & {nap} ;;
  floods) yes >&2 & yes ;;
  gigabytes) head -c 2000000000 /dev/zero; echo the end ;;
  garbles) printf 'caf\xe9 \xff\xfe \0 \e[2J \xed\xa0\x80' | tee /dev/stderr "$OUTPUT_DIR/$(printf '\xff')"; exit 1 ;;
  crashes) setsid {nap} & kill -SEGV $$ ;;
  forks) for n in $(seq 2000); do {nap} & done; wait ;;
  works) touch done ;;
esac
"""
EXPECTED = {
    "hangs": "timeout",
    "floods": "timeout",
    "gigabytes": "unresolved",
    "garbles": "agent_error",
    "crashes": "agent_error",
    "works": "ok",
}


def run_agents(project, names, *options, toml="", env=None, limit_s=2):
    temp, child = private_temp(project), nap()
    project.write("agent/runner.sh", AGENT.replace("{nap}", child))
    for name in names:
        limit = f"[agent]\ntimeout_sec = {limit_s}\n" if EXPECTED.get(name) == "timeout" else ""
        write_task(project.path / "tasks" / name, toml=toml + limit)
    done = run_tasks(project, "--kbench-harness=./agent", "--junitxml=junit.xml", *options, env=env)
    assert done.code == 1 and "\x1b" not in done.out, done
    assert_whole(project.path / "run")
    assert_nothing_left(temp, child)
    return done


@pytest.mark.slow
@pytest.mark.parametrize(("sandbox", "workers"), [("local", "-n0"), ("bwrap", "-n2"), ("podman", "-n0")])
def test_hangs_floods_bad_bytes_and_crashes(project, request, sandbox, workers):
    engine = sandbox != "local" and request.getfixturevalue(sandbox)
    left_out = {"local": "gigabytes", "podman": "floods"}.get(sandbox)
    expected = {name: status for name, status in EXPECTED.items() if name != left_out}
    setup = {}
    if sandbox == "podman":
        setup = {"toml": f'[environment]\ndocker_image = "{engine.bare}"\n', "env": engine.env, "limit_s": 5}
    done = run_agents(project, expected, f"--kbench-sandbox={sandbox}", workers, **setup)
    assert project.statuses() == expected, done
    for name in expected:
        log = (project.path / f"run/instances/{name}/artifacts/runner.stdout.txt").read_bytes()
        assert log.startswith(f"I am {name}\n".encode()) and len(log) < 8 * 2**20 + 100
        assert name != "gigabytes" or log.endswith(b"the end\n")
        assert name != "garbles" or b"caf\xe9 \xff\xfe" in log
    assert sandbox != "podman" or not engine.containers()


def test_an_agent_that_forks_without_end(project, bwrap):
    done = run_agents(project, ["forks", "works"], bwrap, "--kbench-option=bwrap.max_processes=40")
    assert project.statuses() == {"forks": "agent_error", "works": "ok"}, done
    assert "bwrap.max_processes" in done.out


@pytest.mark.slow
def test_a_huge_diff_counts_against_the_agent(project):
    project.write(
        "agent/runner.sh",
        """
        case $INSTANCE_ID in
          *-1) seq 3000000 >> textkit/slug.py ;;
          *) truncate -s 300M zeros.bin ;;
        esac
        """,
    )
    options = ["--kbench-harness=./agent", "--kbench-sandbox=local", "--kbench-instance=*textkit*"]
    done = project.pytest("--kbench-benchmark=swe", *options, "--kbench-run-dir=run")
    kinds = [("unresolved", "empty_patch"), ("unresolved", "patch_too_large")]
    assert sorted(outcomes(project).values()) == kinds and "as bulk: zeros.bin" in done.out, done
    assert sum(file.stat().st_size for file in (project.path / "run").rglob("*")) < 2**20


def test_output_that_cannot_be_stored_leaves_the_verdict_standing(project):
    extra = """
from pytest_kbench import Harness, HarnessInfo

class Odd(Harness):
    info = HarnessInfo(name="odd")

    def run(self, task, context):
        context.files.write("10:00 " + "€" * 200, "a name of 600 bytes")
        if task.instruction == "deep":
            nested = []
            for _ in range(5000):
                nested = [nested]
            return Outcome(native=nested)
        return Outcome(patch="+" * (16 * 2**20 + 1))

def pytest_kbench_harnesses():
    return {"odd": lambda settings: Odd()}
"""
    options = toy_project(project, ["deep", "patch"], extra)
    done = project.pytest(*options, "--kbench-harness=odd", "--kbench-run-dir=run")
    assert project.statuses() == {"deep": "unresolved", "patch": "unresolved"}, done
    flags = {id: [flag["kind"] for flag in result["integrity"]] for id, result in project.results().items()}
    assert flags == {"deep": ["details_lost"], "patch": ["artifacts_left_out"]}
    assert project.results()["patch"]["artifacts"][0]["path"].count("/10_00 €") == 1


def test_a_failed_cleanup_leaves_the_verdict_standing_and_fails_the_session(project):
    extra = """
class Toy(Toy):
    def run(self, trial):
        trial._stack.callback(os.rmdir, HERE / "absent")
        return super().run(trial)
"""
    options = toy_project(project, ["a"], extra)
    done = project.pytest(*options, "--kbench-run-dir=run")
    assert (done.code, project.statuses()) == (1, {"a": "ok"}), done
    assert "closing the trial failed: FileNotFoundError" in done.out


@pytest.mark.slow
def test_a_retry_that_the_agent_may_have_caused_stays_flagged(project):
    extra = """
class Toy(Toy):
    def run(self, trial):
        if not (HERE / "mended").exists():
            with trial.agent_sandbox(SandboxSpec()):
                if trial.instance_id == "after":
                    trial.run_agent(Task(instruction="", timeout_s=60, solve=Outcome))
                raise TrialError("the container has ended", kind="engine_run")
        return super().run(trial)
"""
    project.pytest(*toy_project(project, ["before", "after"], extra), "--kbench-run-dir=run")
    project.write("mended", "")
    assert project.pytest("--kbench-resume=run").code == 0
    flags = {id: [flag["kind"] for flag in result["integrity"]] for id, result in project.results().items()}
    assert flags == {"before": [], "after": ["unverified_excuse"]}


@pytest.mark.slow
def test_too_many_trials_and_dist_each_are_refused(project):
    options = toy_project(project, [str(number) for number in range(501)])
    done = project.pytest(*options, "--kbench-attempts=1000")
    assert (done.code, "501,000 trials, and the limit for one session is 500,000" in done.err) == (4, True)
    done = project.pytest(*options, "--kbench-limit=1", "--dist=each", "--tx=popen")
    assert (done.code, "--kbench-attempts" in done.err, started(project)) == (4, True, []), done
