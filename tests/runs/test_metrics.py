import json
import random
import xml.etree.ElementTree as ElementTree

import numpy
import pytest
from scipy import stats

from pytest_kbench.checks.registry import run_check
from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.result import CheckResult
from pytest_kbench.records.run import DatasetInfo
from pytest_kbench.reports.functions import compare_runs, gate_run, make_baseline, render_report, report
from pytest_kbench.runs import means
from pytest_kbench.runs.gate import parse_bounds
from tests.support.runs import numbered, write_run
from tests.support.worlds import METRICS, simulate_metric


def measured(path, trials, cost=None, **fields):
    """`trials` is such as `{"a": [("P", 0.5), ("F", None)]}`: each attempt's letter, and its metric `m`."""

    def more(name, attempt, letter):
        value = trials[name][attempt - 1][1]
        usage = cost and {"costUsd": cost, "source": "harness"}
        return {"metrics": None if value is None else {"m": value}, "usage": usage, "benchmark": "python"} | (
            {"reason": f"{name} is wrong"} if letter == "F" else {}
        )

    letters = {name: "".join(letter for letter, _ in own) for name, own in trials.items()}
    return write_run(path, letters, more=more, **fields).path


def passing(*values):
    return {f"i{number}": [("P", value)] for number, value in enumerate(values)}


def text(runs, format="terminal", **gate):
    return b"".join(render_report(runs, format=format, **gate)).decode()


@pytest.mark.parametrize("degrees", [1, 2, 3, 4, 9, 30, 999])
def test_t_is_scipys(degrees):
    assert means.t_95(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=1e-6)


def test_symmetric_values_get_students_interval():
    values = [-3, -1, 0, 2, 3, 5]
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert means.mean_interval([[value] for value in values]) == pytest.approx(tuple(expected))
    assert means.mean_interval([[value] * 5 for value in values]) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("size", [8, 60])
def test_the_p_value_is_that_of_swapping_the_runs(size):
    chance = random.Random(size)
    changes = [chance.choice([-0.5, -0.25, 0, 0.25, 0.5, 0.25, 1]) for _ in range(size)]
    expected = stats.permutation_test((changes,), numpy.sum, permutation_type="samples", random_state=0)
    assert means.change_p_value(changes) == pytest.approx(expected.pvalue, abs=0.005)


def test_an_interval_holds_its_mean_at_any_scale():
    chance = random.Random(0)
    for _ in range(500):
        scale, shift = chance.choice([1, 1, 1e-200, 1e-3, 1e99]), chance.choice([0, 0, -0.5])
        instances = [
            [(chance.choice([0, 1, chance.random()]) + shift) * scale for _ in range(chance.randint(1, 3))]
            for _ in range(chance.randint(1, 6))
        ]
        values = [value for own in instances for value in own]
        for interval in (means.mean_interval(instances), means.change_interval(values)):
            assert interval is None or interval[0] <= means.mean(values) <= interval[1], instances
        assert 0 < means.change_p_value(values) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("metric", METRICS)
def test_intervals_cover_and_noise_is_rarely_a_change(metric):
    found = simulate_metric(metric, 20, 2, runs=400)
    assert min(found["mean"], found["difference"]) >= 0.9 and found["alarm"] <= 0.08


def test_a_trial_that_lacks_a_metric_is_counted_and_is_no_zero(tmp_path):
    trials = {"a": [("P", 2), ("F", 4)], "b": [("P", 6), ("F", None)], "c": [("E", 100), ("P", float("nan"))]}
    run = measured(tmp_path / "run", trials)
    found = json.loads((run / "summary.json").read_text())["metrics"]["m"]
    assert found.pop("interval")[0] == 0
    assert found == {"mean": 4, "min": 2, "max": 6, "trials": 3, "instances": 2, "lacking": 2}
    assert "| m | 4 | 0 to 29.6 | 3 | 2 |" in text([run], "markdown")


def test_equal_values_have_no_interval_unless_the_scale_is_known():
    assert means.mean_interval([[3]] * 10) is None
    assert means.mean_interval([[1]] * 10) == pytest.approx((0.7225, 1), abs=1e-4)


def test_a_baseline_file_gives_the_same_paired_difference_as_its_run(tmp_path):
    before = measured(tmp_path / "before", passing(10, 20, 30, 40, 50, 60, 70), cost=0.01)
    after = measured(tmp_path / "after", passing(11, 21, 31, 42, 52, 62, None), cost=0.02)
    (tmp_path / "base.json").write_text(make_baseline(before)[0])
    for first in (before, tmp_path / "base.json"):
        (comparison,) = compare_runs([first, after])["comparisons"]
        change = comparison["metrics"]["m"]
        assert change.pop("interval") == pytest.approx([-0.028, 2.278], abs=0.001)
        assert change == {
            "before": 35,
            "after": 36.5,
            "difference": 1.5,
            "pValue": 2 / 64,
            "verdict": "higher",
            "instances": 6,
            "lacking": 1,
        }
        assert comparison["costUsd"] == pytest.approx({"before": 0.01, "after": 0.02})
    assert "35 → 36.5 on 6 instances (1 more lack it in a run): higher" in text([before, after])
    assert "no clear difference (pass rate); m higher" in text([before, after])
    assert "m: unchanged at 40 on 7 instances" in text([before, before])


@pytest.mark.parametrize(
    ("trials", "bounds", "code", "said"),
    [
        (passing(0.7, 0.7, 0.7), {"min_metrics": {"m": 0.7}}, 0, "meets the minimum of 0.7"),
        (passing(0.79999), {"min_metrics": {"m": 0.8}}, 1, "is 0.79999 in 1 of 1 trials, which is below"),
        (passing(3, 5, None), {"max_metrics": {"m": 4}}, 0, "(1 lacking it)"),
        (passing(3, 6), {"max_metrics": {"m": 4}}, 1, "above the maximum of 4"),
        (passing(1), {"min_metrics": {"M": 1}}, 1, "no trial has a metric 'M'. Did you mean 'm'?"),
        (passing(1) | {"b": [("E", None)]}, {"min_metrics": {"m": 0}}, 10, "errored or missing"),
        (passing(1) | {"b": [("?", None)]}, {"min_metrics": {"m": 0}}, 10, "errored or missing"),
        (passing(1) | {"b": [("F", None)]}, {"min_metrics": {"m": 0.8}}, 10, "1 failed without it"),
        (passing(1) | {"b": [("F", None)]}, {"min_metrics": {"m": 0.5}}, 0, "(1 lacking it)"),
        (passing(1) | {"b": [("F", None), ("P", None)]}, {"min_metrics": {"m": 1}}, 0, "(2 lacking it)"),
        (passing(3) | {"b": [("T", None)] * 2}, {"max_metrics": {"m": 4}}, 10, "2 failed without it"),
        (passing(1), {"max_metrics": {"time_s": 1}}, 0, "time_s is 1 "),
        (passing(1), {"max_metrics": {"time_s": 0.9}}, 1, "time_s is 1 "),
        (passing(1), {"max_metrics": {"cost_usd": 1}}, 10, "the cost is unknown for i0"),
    ],
)
def test_gates(tmp_path, trials, bounds, code, said):
    decision = gate_run(measured(tmp_path / "run", trials), **bounds)
    assert (decision.exit_code, said in "\n".join(decision.lines)) == (code, True), decision.lines


def test_a_gate_on_cost_takes_the_mean_of_a_trial(tmp_path):
    run = measured(tmp_path / "run", passing(1, 1, 1), cost=0.02)
    assert [gate_run(run, max_metrics={"cost_usd": most}).exit_code for most in (0.02, 0.019)] == [0, 1]


@pytest.mark.parametrize("entry", ["m", "m=", "=1", "m=nan", "m=inf", "m=0,8", "m=1=2", "a\nb=1"])
def test_a_bad_bound_is_refused(entry):
    with pytest.raises(UsageError, match="--min-metric takes NAME=X with a finite number"):
        parse_bounds("--min-metric", [entry])


def test_a_report_with_a_baseline_shows_the_verdict_what_broke_and_the_cost(tmp_path):
    before = measured(tmp_path / "before", passing(*[1] * 8), cost=0.01)
    after = measured(
        tmp_path / "after", passing(*[1] * 8) | {f"i{n}": [("F", 0.5)] for n in range(5)}, cost=0.03
    )
    (base := tmp_path / "base.json").write_text(make_baseline(before)[0])
    shown = text([after], "markdown", baseline=base).partition("<details>")[0]
    assert shown.startswith("## kbench: toy: gate FAILED\n\n- failed: -62.5 points from the baseline")
    assert "| i4 | 1/1 | 0/1 | i4 is wrong |" in shown
    assert r"cost \$0.0100 → \$0.0300 (+200%)" in shown and "1 → 0.688 on 8 instances" in shown
    assert "a regression that noise does not explain" in text([after], "html", baseline=base)
    assert [report([run], baseline=base)["gate"]["answer"] for run in (before, after)] == ["passed", "failed"]
    errors = measured(tmp_path / "errors", {"i0": [("E", None)]})
    assert "gate UNDECIDED" in text([errors], baseline=base)


def test_datasets_that_each_number_their_instances_are_not_paired(tmp_path):
    def tau(folder, name, letter, digest="1"):
        dataset = DatasetInfo(name=name, kind="official", size=8, digest=f"{name}@sha256:{digest}")
        return write_run(tmp_path / folder, {str(n): letter for n in range(8)}, dataset=dataset).path

    retail, airline = tau("s/retail", "retail/test", "P"), tau("s/airline", "airline/test", "F")
    later = tau("later", "airline/test", "P", digest="2")
    assert report([retail, airline])["comparisons"] == []
    (comparison,) = report([retail, airline, later])["comparisons"]
    assert (comparison["before"], comparison["verdict"]) == ("agent (airline)", "better")
    (file := tmp_path / "base.json").write_text(make_baseline(retail)[0])
    for first in (retail, file):
        with pytest.raises(UsageError, match="retail/test and airline/test, each number their own"):
            compare_runs([first, airline])
        with pytest.raises(UsageError, match="retail/test and airline/test, each number their own"):
            gate_run(airline, baseline=first)
    assert gate_run(airline, baseline=tmp_path / "s").exit_code == 0


def test_datasets_that_share_named_instances_are_paired(tmp_path):
    lite = DatasetInfo(name="lite", kind="official", size=8, digest="git:2")
    runs = [
        write_run(tmp_path / "a", numbered((8, "P"))),
        write_run(tmp_path / "b", numbered((8, "F")), dataset=lite),
    ]
    assert report([run.path for run in runs])["comparisons"][0]["verdict"] == "worse"


SUITE = """
import os, pytest

@pytest.fixture
def kbench_harness():
    return lambda instruction: "done"

@pytest.mark.kbench_min_pass_rate(0.5)
def test_flaky(kbench_harness, kbench_attempt, kbench_metric):
    kbench_metric("attempt", kbench_attempt)
    assert str(kbench_attempt) not in os.environ.get("FAIL", "")

def test_steady(kbench_harness, kbench_attempt):
    assert "steady" not in os.environ.get("FAIL", "")
"""
FOUR = ["--kbench-attempts=4", "--kbench-sandbox=local"]


@pytest.mark.slow
@pytest.mark.parametrize("pace", ["-n0", "-n2", "--kbench-concurrency=4"])
def test_a_test_asks_for_its_own_pass_rate(project, pace):
    project.write("test_it.py", SUITE)
    done = project.pytest(*FOUR, pace, "--junitxml=out.xml", "--strict-markers", "-x", env={"FAIL": "13"})
    assert done.code == 0 and "6 passed, 2 xfailed" in done.out, done
    assert ElementTree.parse(project.path / "out.xml").find("testsuite").get("failures") == "0"
    done = project.pytest(*FOUR, pace, env={"FAIL": "134"})
    assert done.code == 1 and "1 failed, 5 passed, 2 xfailed" in done.out, done
    assert "test_it.py::test_flaky: 1 of 4 passed (25%), which is below the minimum of 50%" in done.out


@pytest.mark.slow
def test_a_rerun_plugin_leaves_an_allowed_failure_allowed(project):
    project.write("test_it.py", SUITE)
    done = project.pytest(*FOUR, "-p", "rerunfailures", "--reruns=1", env={"FAIL": "1"})
    assert done.code == 0 and "7 passed, 1 xfailed, 1 rerun" in done.out, done


@pytest.mark.parametrize("scores", [{"m": float("nan")}, {"m": 1e200}, {"a=b": 1}])
def test_a_checks_score_must_make_a_metric(scores):
    answer = CheckResult(check="own", passed=True, scores=scores)
    with pytest.raises(TrialError, match=r"the check own: .*(finite number|cannot name a metric)"):
        run_check("own", lambda work, params: answer, None, {})


@pytest.mark.slow
def test_other_failures_count_until_a_gate_allows_them(project):
    project.write("test_it.py", SUITE)
    for extra, code in (([], 1), (["--kbench-min-pass-rate=0.5"], 0)):
        done = project.pytest(*FOUR, "--kbench-max-metric=attempt=4", *extra, env={"FAIL": "steady"})
        assert done.code == code and "meets the maximum of 4" in done.out, done


@pytest.mark.slow
def test_shards_a_merge_and_a_resume_keep_the_pass_rate_and_the_metrics(project):
    project.write("test_it.py", SUITE)
    assert project.pytest(*FOUR, "--kbench-shard=1/2", "--kbench-run-dir=shard", env={"FAIL": "12"}).code == 0
    assert project.kbench("merge", "shard", "-o", "run").code == 2
    assert gate_run(project.path / "run").exit_code == 10
    done = project.pytest("--kbench-resume=run", "--kbench-min-metric=attempt=2.5", env={"FAIL": "12"})
    assert done.code == 0 and "(2/4, needs 50%)" in done.out and "meets the minimum of 2.5" in done.out, done
    done = project.kbench("gate", "run", "--max-metric", "attempt=2")
    assert done.code == 1 and "above the maximum of 2" in done.out, done


@pytest.mark.slow
def test_a_scenario_has_its_own_pass_rate_and_its_metrics_are_known_beforehand(project):
    scenario = {
        "id": "once",
        "run_command": ["sh", "-c", "test -e ran && echo yes; touch ran"],
        "min_pass_rate": 0.6,
        "checks": [{"type": "output_contains", "params": {"value": "yes"}}],
    }
    project.write("evals/scenarios/once.yaml", json.dumps(scenario))
    options = ["--kbench-benchmark=scenarios", "--kbench-attempts=3", "--kbench-sandbox=local"]
    done = project.pytest(*options, "--kbench-max-metric=cost=1")
    assert done.code == 4 and "no trial has a metric 'cost'. Did you mean 'cost_usd'?" in done.err, done
    done = project.pytest(*options)
    assert done.code == 0 and "once (2/3, needs 60%)" in done.out, done


@pytest.mark.slow
@pytest.mark.parametrize("given", ["(80)", "('0.8')", ""])
def test_a_bad_marker_is_refused(project, given):
    project.write("test_it.py", SUITE.replace("(0.5)", given))
    done = project.pytest()
    assert done.code == 4 and "test_flaky: kbench_min_pass_rate takes one share from 0 to 1" in done.err, done
