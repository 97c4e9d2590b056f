import random

import pytest

from pytest_kbench.runs.selection import shard_of
from tests.support.toy import started, toy_project


def test_shards_partition_the_trials_evenly_in_any_order():
    rng = random.Random(1)
    for _ in range(300):
        trials = [(f"i{n}", a + 1) for n in range(rng.randint(1, 30)) for a in range(rng.randint(1, 4))]
        count = rng.randint(1, 40)
        shards = [shard_of(trials, index + 1, count) for index in range(count)]
        assert sorted(trial for shard in shards for trial in shard) == sorted(trials)
        assert max(map(len, shards)) - min(map(len, shards)) <= 1
        rng.shuffle(trials)
        assert shard_of(trials, 1, count) == shards[0]


@pytest.mark.slow
def test_longest_first_by_declared_limits_then_by_earlier_runs(project):
    rows = [{"id": "a", "timeout": 10, "sleep": 1.5}, {"id": "b", "timeout": 30, "sleep": 0.06}]
    options = [*toy_project(project, rows), "-n1"]
    project.pytest(*options)
    project.pytest(*options)
    assert [id for id, _, _ in started(project)] == ["b", "a", "a", "b"]


@pytest.mark.slow
def test_no_trial_waits_behind_a_long_one(project):
    """`slow` ends only once all the others have: xdist's own scheduler would hold one back behind it."""
    extra = """
import pytest

@pytest.fixture(autouse=True)
def slow_waits(kbench_instance):
    deadline = time.monotonic() + 60
    while kbench_instance.id == "slow" and len(list(HERE.glob("run/instances/*/result.json"))) < 5:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    yield
"""
    options = toy_project(project, [*"abcde", {"id": "slow", "timeout": 99}], extra)
    done = project.pytest(*options, "--kbench-run-dir=run", "-n2")
    assert done.code == 0, done


@pytest.mark.slow
def test_ordinary_tests_beside_trials_all_run_once(project):
    options = toy_project(project, list("abc"))
    project.write(
        "test_own.py", "import pytest\n@pytest.mark.parametrize('n', range(40))\ndef test_n(n): assert n<40"
    )
    assert "43 passed" in project.pytest(*options, "test_own.py", "-n2").out
