"""The examples, run as their README says."""

import re
import shutil

import pytest

from tests.support.outside import REPOSITORY
from tests.support.starting import bare_machine, loopback_only, with_frameworks


@pytest.fixture
def example(project):
    bare_machine(project)
    shutil.copytree(
        REPOSITORY / "examples", project.path / "examples", ignore=shutil.ignore_patterns(".*", "__*")
    )
    return project.path / "examples/on_call"


def run_as_told(project, name="on_call"):
    command = re.search(
        rf"```sh\n(cd examples/{name} .*)\n", (REPOSITORY / "examples/README.md").read_text()
    )[1]
    return project.run("/bin/sh", "-c", command)


@pytest.mark.slow
def test_it_passes_with_no_key_and_notices_a_changed_agent(project, example):
    done = run_as_told(project)
    assert done.code == 0 and "5 passed" in done.out
    agent = example / "agent.py"
    agent.write_text(agent.read_text().replace('"minutes_ago": 14', '"minutes_ago": 140'))
    changed = run_as_told(project)
    assert changed.code == 1 and "4 passed" in changed.out and '"minutes_ago": 140' in changed.out


@pytest.mark.slow
def test_it_can_be_recorded_again(project, example):
    recorded = project.run("python", example / "record.py")
    assert recorded.code == 0 and "5 passed" in recorded.out
    done = run_as_told(project)
    assert done.code == 0 and "5 passed" in done.out


@pytest.mark.slow
@pytest.mark.parametrize("recorded_again", [False, True])
def test_the_support_agent_replays_with_no_key_and_its_prompts_are_compared(project, recorded_again):
    with_frameworks(project)
    folder = project.path / "examples/support"
    shutil.copytree(REPOSITORY / "examples/support", folder, ignore=shutil.ignore_patterns(".*", "__*"))
    with loopback_only():
        if recorded_again:
            recorded = project.run("python", folder / "record.py")
            assert recorded.code == 0
        done = run_as_told(project, "support")
    assert done.code == 0 and "4 passed" in done.out
    shown = re.search(r"(?s)```text\n(clarity.*?)```", (REPOSITORY / "examples/README.md").read_text())[1]
    assert shown in done.out
    for prompt, clarity, turns in [("brief", 0.25, [2, 3]), ("explaining", 1, [2, 2])]:
        (run,) = folder.glob(f"prompts/*{prompt}*")
        metrics = [result["metrics"] for result in project.results(run).values()]
        assert sorted((m["clarity"], m["turns"]) for m in metrics) == [(clarity, n) for n in turns]
