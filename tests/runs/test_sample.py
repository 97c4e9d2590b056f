import json
import random
import subprocess
import sys
from collections import Counter
from statistics import fmean

import pytest

from pytest_kbench.records.benchmark import Instance
from pytest_kbench.records.run import Sample
from pytest_kbench.runs.history import PUBLISHED, pass_rates
from pytest_kbench.runs.listing import read_scorecard
from pytest_kbench.runs.selection import draw_sample
from pytest_kbench.runs.statistics import stratified_estimate
from tests.support.outside import REPOSITORY, shared_data
from tests.support.runs import numbered, write_run
from tests.support.toy import started
from tests.support.verdicts import verdicts_project


def test_without_history_each_label_gets_its_share():
    instances = [Instance(id=f"i{n}", labels={"repo": "abbbc"[n % 5]}) for n in range(100)]
    sample = draw_sample(instances, 10, 0, {})
    repos = Counter("abbbc"[int(id[1:]) % 5] for id, _ in sample.strata)
    assert (repos, sample.stratified_by) == ({"a": 2, "b": 6, "c": 2}, "labels")
    assert sample == draw_sample(instances[::-1], 10, 0, {}) != draw_sample(instances, 10, 1, {})


@pytest.mark.parametrize("size", [1, 7, 25, 40])
def test_the_estimate_has_no_bias_and_its_interval_holds(size):
    chance = random.Random(size)
    rates = {f"i{n}": chance.betavariate(0.5, 0.5) for n in range(40)}
    passed = {id: chance.random() < rate for id, rate in rates.items()}
    truth, instances = fmean(passed.values()), [Instance(id=id) for id in rates]
    samples = [draw_sample(instances, size, seed, rates) for seed in range(600)]
    found = [stratified_estimate([(n, passed[id]) for id, n in sample.strata]) for sample in samples]
    assert fmean(rate for rate, _, _ in found) == pytest.approx(truth, abs=0.05 / size**0.5)
    assert fmean(low <= truth <= high for _, low, high in found) >= 0.93


def test_strata_count_by_their_size_and_an_error_widens_the_interval(tmp_path):
    sample = Sample(seed=0, stratified_by="labels", strata=(("a", 3), ("b", 3), ("c", 2), ("d", 2)))

    def estimate(letters):
        run = write_run(tmp_path / letters, dict(zip("abcd", letters, strict=True)), sample=sample)
        return run.rebuild()["estimate"]

    passing, failing, erring = map(estimate, ("PFFP", "PFFF", "PFFE"))
    assert (passing["passRate"], failing["passRate"], passing["instances"]) == (0.5, 0.3, 10)
    assert erring["interval"][0] < failing["interval"][0] and erring["interval"][1] > failing["interval"][1]
    assert estimate("EEPP") is None


def test_the_shipped_pass_rates_serve_their_datasets_until_there_is_history(tmp_path):
    tables = {
        name: each["passRates"] for name, each in json.loads(PUBLISHED.read_bytes())["datasets"].items()
    }
    verified, terminal = tables["swebench-verified"], tables["terminal-bench@2.0"]
    assert pass_rates([], verified) == verified and len(verified) == 500
    assert pass_rates([], [*terminal, "one-more"]) == terminal
    assert pass_rates([], ["fix-git", "our-own"]) == {}
    own = read_scorecard(write_run(tmp_path / "run", {"fix-git": "PFFE"}))
    assert pass_rates([own], terminal) == {"fix-git": 1 / 3}


def test_the_shipped_pass_rates_are_those_of_the_leaderboards():
    command = [sys.executable, REPOSITORY / "scripts/derive-pass-rates", shared_data("leaderboards")]
    assert subprocess.run(command, capture_output=True, check=True).stdout == PUBLISHED.read_bytes()


@pytest.mark.slow
def test_harnesses_shards_and_a_resume_share_one_sample(project):
    past = numbered((10, "P"), (30, "F"))
    write_run(project.path / "past", past)
    options = verdicts_project(project, {id: "error" if was == "P" else 0 for id, was in past.items()})
    options += ["--kbench-sample=8", "--kbench-seed=3", "--kbench-history=past"]
    done = project.pytest(*options, "--kbench-harness=oracle", "--kbench-harness=nop", "-n2")
    assert "a random sample of 8 from 40, stratified by past pass rate, with seed 3" in done.out, done
    drawn = project.statuses("run/toy-nop")
    assert drawn == project.statuses("run/toy-oracle") and len(drawn) == 8

    project.write("mended", "")
    for index in (1, 2):
        project.pytest(*options, f"--kbench-shard={index}/2", f"--kbench-run-dir=shards/{index}")
    assert project.json("shards/1/summary.json")["estimate"] is None
    assert project.kbench("merge", "shards", "-o", "merged").code == 0
    assert project.statuses("merged").keys() == drawn.keys()

    (project.path / "past").rename(project.path / "gone")
    done = project.pytest("--kbench-resume=run")
    assert "estimate for all 40 instances: 25.0% (95% interval" in done.out, done
    assert (
        project.json("merged/summary.json")["estimate"]
        == project.json("run/toy-nop/summary.json")["estimate"]
    )


@pytest.mark.slow
def test_python_tests_can_be_sampled(project):
    test = "@pytest.mark.parametrize('n', range(9))\ndef test_it(kbench_harness, n): pass"
    project.write("test_it.py", f"import pytest\n{test}")
    done = project.pytest("--kbench-harness=nop", "--kbench-sample=3", "-n1")
    assert "3 passed" in done.out and "estimate for all 9 instances: 100%" in done.out, done


def test_a_limit_says_that_it_is_no_sample(project):
    done = project.pytest(*verdicts_project(project, {"a": 1, "b": 1}), "--kbench-limit=1")
    assert "--kbench-limit takes the first ids: --kbench-sample" in done.out, done


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--kbench-sample=3", "more than the 2 instances"),
        ("--kbench-sample=1 --kbench-limit=1", "cannot be used together"),
        ("--kbench-sample=1 --kbench-history=other", "other and the dataset have no instance in common"),
        ("--kbench-sequential", "needs a baseline"),
        ("--kbench-sequential --kbench-baseline=other --kbench-shard=1/2", "with --kbench-shard"),
        ("--kbench-sequential --kbench-baseline=nothing", "nothing does not exist"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(project, options, message):
    write_run(project.path / "other", {"z": "P"})
    done = project.pytest(*verdicts_project(project, {"a": 1, "b": 1}), *options.split())
    assert (done.code, started(project)) == (4, []) and message in done.err, done
