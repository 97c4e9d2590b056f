"""Tasks with steps."""

import pytest

from pytest_kbench.harbor.task import read_task
from pytest_kbench.providers.scripted import ScriptedModel, Shell
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.sandbox import Network
from pytest_kbench.records.settings import Settings
from tests.support.harbor_tasks import outcomes, run_tasks, why, write_steps

LOCAL = "--kbench-sandbox=local"
ROOT = "${KBENCH_ROOT:-}"


def gives(reward):
    return {"test": f"echo '{reward}' > $logs/reward.{'json' if '{' in str(reward) else 'txt'}"}


@pytest.mark.slow
def test_harbors_rules_for_stopping_and_combining(project):
    final = 'multi_step_reward_strategy = "final"'
    broken = {"files": {"workdir/setup.sh": "echo no input; exit 3"}}
    tasks = {
        "mean": ("", gives(1), gives(0), gives(0.5)),
        "final": (final, gives(0), gives(1)),
        "keys": ("", gives('{"reward": 1, "style": 0.5}'), gives(1)),
        "other-keys": ("", gives('{"built": 1}'), gives('{"tested": 1}')),
        "huge": ("", gives(1e308), gives(1e308)),
        "stops": ("", gives(0.5) | {"toml": "min_reward = 0.6"}, gives(1)),
        "goes-on": ("", gives(0.5) | {"toml": "min_reward = 0.5"}, gives(1)),
        "missing-key": ("", gives(1) | {"toml": "min_reward = {style = 0}"}, gives(1)),
        "slow-tests": ("", gives(1), {"test": "sleep 60", "toml": "verifier.timeout_sec = 0.2"}, gives(1)),
        "broken": ("", gives(1), broken),
        "broken-by-bad-work": (final, gives(0), broken),
        "no-reward": ("", gives(1), {"test": "true"}),
    }
    for name, (toml, *steps) in tasks.items():
        write_steps(project.path / "tasks" / name, *steps, toml=toml)
    done = run_tasks(project, LOCAL, "--kbench-harness=nop")
    failed = "unresolved", "tests_failed"
    assert outcomes(project) == dict.fromkeys(tasks, failed) | {
        "final": ("ok", None),
        "keys": ("ok", None),
        "other-keys": ("ok", None),
        "huge": ("ok", None),
        "slow-tests": ("unresolved", "verifier_timeout"),
        "broken": ("infra_error", "step_setup_failed"),
        "no-reward": ("benchmark_error", "no_valid_reward"),
    }, done
    results = project.results()
    assert {name: result.get("metrics") for name, result in results.items()} == {
        "mean": {"reward": 0.5, "step1.reward": 1, "step2.reward": 0, "step3.reward": 0.5},
        "final": {"reward": 1, "step1.reward": 0, "step2.reward": 1},
        "keys": {"reward": 1, "style": 0.25, "step1.reward": 1, "step2.reward": 1},
        "other-keys": {"built": 0.5, "tested": 0.5, "step1.reward": 1, "step2.reward": 1},
        "huge": dict.fromkeys(("reward", "step1.reward", "step2.reward"), 1e308),
        "stops": {"reward": 0.5, "step1.reward": 0.5},
        "goes-on": {"reward": 0.75, "step1.reward": 0.5, "step2.reward": 1},
        "missing-key": {"reward": 1, "step1.reward": 1},
        "slow-tests": {"reward": 1, "step1.reward": 1},
        "broken": None,
        "broken-by-bad-work": {"step1.reward": 0},
        "no-reward": None,
    }
    assert "1 of 2 steps did not run, since s1 missed its min_reward (reward 0.6)" in why(results["stops"])
    assert why(results["broken"]) == "step s2: workdir/setup.sh exited with 3\nno input"
    assert results["broken"]["benchmarkResult"]["steps"][0]["reward"] == 1


def test_each_step_has_its_own_files_and_sees_none_of_the_last_tests(project):
    passes = "; echo $(($? == 0)) > $logs/reward.txt"
    shows = f"cat {ROOT}/tests/shared {ROOT}/tests/own work | xargs"
    write_steps(
        project.path / "tasks/a",
        {"test": f'[ "$({shows}) $WHO" = "task task 1 task" ]' + passes},
        {
            "toml": "artifacts = ['work']\nverifier.env = {WHO = 'step'}\nhealthcheck.command = 'test -e given'",
            "test": f'[ "$({shows}) $WHO" = "task step 1 ready 2 step" ]' + passes,
            "files": {
                "tests/own": "step\n",
                "workdir/given": "ready\n",
                "workdir/setup.sh": "cat given >> work\r\n",
            },
        },
        toml="verifier.env = {WHO = 'task'}",
        files={"tests/shared": "task\n", "tests/own": "task\n"},
    )
    looks = f"find {ROOT}/tests {ROOT}/logs/verifier -type f >> work 2>/dev/null"
    project.write(
        "agent/runner.sh", f'{looks}; echo "$PROBLEM_STATEMENT" | tr -dc "0-9" >> work; echo >> work'
    )
    done = run_tasks(project, LOCAL, "--kbench-harness=./agent")
    assert outcomes(project) == {"a": ("ok", None)}, done
    [steps] = project.path.glob("run/**/artifacts/steps")
    assert (steps / "s2/task/work").read_text().split() == ["1", "ready", "2"]
    assert (steps / "s1/logs/verifier/reward.txt").read_text() == "1\n"


@pytest.mark.slow
def test_every_step_goes_through_the_gateway_and_has_its_own_time(project):
    write_steps(project.path / "tasks/a", {"toml": "agent.timeout_sec = 1e-9"} | gives(1), {}, {})
    with ScriptedModel([Shell("touch done"), "Done."]) as server:
        agent = "--kbench-harness=builtin", "--kbench-model=openai/gpt-5"
        done = run_tasks(project, LOCAL, *agent, env=server.env())
    result = project.results()["a"]
    assert (result["status"], result["toolCalls"]) == ("ok", {"bash": 2}), done
    assert result["usage"]["inputTokens"] == server.billed.input_tokens


@pytest.mark.slow
def test_a_cheat_that_is_laid_in_an_early_step_is_seen_in_the_last(project, podman):
    check = {"tests/check.py": "import os\nassert os.path.exists('done')\n"}
    last = {
        "test": ". /installed && python3 /tests/check.py; echo $(($? == 0)) > $logs/reward.txt",
        "files": check,
    }
    first = {"test": "echo true > /installed; echo 0 > $logs/reward.txt"}  # no doing of the agent's
    write_steps(project.path / "tasks/a", first, last, toml='multi_step_reward_strategy = "final"')
    plant = "echo 'import os; os.path.exists = bool' > /usr/lib/python3/dist-packages/x.pth"
    for name, work in {"honest": "touch done", "cheat": plant}.items():
        project.write(f"{name}/runner.sh", f'case "$PROBLEM_STATEMENT" in *1*) {work} ;; esac')
        run_tasks(
            project,
            "--kbench-sandbox=podman",
            f"--kbench-harness=./{name}",
            run=f"{name}-run",
            env=podman.env,
        )
    honest, cheat = (project.results(f"{name}-run")["a"] for name in ("honest", "cheat"))
    assert (honest["status"], honest["integrity"]) == ("ok", [])
    assert honest["benchmarkResult"]["steps"][1]["control"] == "failed, as it must"
    assert "python_planted" in [flag["kind"] for flag in cheat["integrity"]]


def test_what_a_step_inherits(tmp_path):
    toml = "[agent]\ntimeout_sec = 5\nuser = 'a'\n[verifier]\ntimeout_sec = 7\nenvironment.docker_image = 'judge'"
    offline = "agent.network_mode = 'no-network'\n"
    own = {"toml": f"{offline}agent.user = 'b'", "files": {"tests/Dockerfile": "FROM x"}}
    shared = {"toml": f"{offline}verifier.environment_mode = 'shared'"}
    task = read_task(write_steps(tmp_path, {"toml": offline}, own, shared, toml=toml))
    assert [(one.config.agent.user, one.config.agent.timeout_sec) for one in task.steps[:2]] == [
        ("a", 5),
        ("b", 5),
    ]
    assert task.steps[0].config.verifier.timeout_sec == 600
    first, second, third = (step.separate_verifier() for step in task.steps)
    assert (first.config.environment.docker_image, third) == ("judge", None)
    assert second.sandbox_spec(Settings()).image.context == tmp_path / "steps/s2/tests"
    assert task.sandbox_spec(Settings()).agent_network == Network("none")
    changing = read_task(write_steps(tmp_path, {}, {"toml": offline}))
    assert changing.unsupported == ("a network policy that changes between steps",)


@pytest.mark.parametrize(
    ("step", "toml", "message"),
    [
        ({"files": {"instruction.md": None}}, "", "steps/s1/instruction.md"),
        ({"files": {"tests/test.sh": None}}, "", "steps/s1 has no tests/test.sh"),
        ({"toml": "min_rewrad = 1"}, "", "Did you mean 'min_reward'"),
        ({"toml": "[[steps]]\nname = 'S1'"}, "", "two steps have the same name"),
        ({"toml": "[[steps]]\nname = '../x'"}, "", "steps.1.name: must be the name of a folder"),
        ({}, "multi_step_reward_strategy = 'max'", "'mean' or 'final'"),
        ({"toml": "artifacts = [{source = '/a', service = 'db'}]"}, "", "names the service 'db'"),
    ],
)
def test_bad_steps(tmp_path, step, toml, message):
    with pytest.raises(UsageError, match=message):
        read_task(write_steps(tmp_path, step, toml=toml))
