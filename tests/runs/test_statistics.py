import csv
import random
from collections import Counter, defaultdict

import numpy
import pytest
from scipy import stats
from statsmodels.regression.linear_model import OLS
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.proportion import proportion_confint

from pytest_kbench.runs import statistics
from pytest_kbench.runs.statistics import pass_interval, percentile
from pytest_kbench.runs.summary import summarize
from tests.support.outside import shared_data
from tests.support.runs import each_trial, result, run_info
from tests.support.worlds import WORLDS, simulate


def tau_trials(domain):
    trials = defaultdict(str)
    with open(shared_data("tau") / f"rewards-gpt-4o-{domain}.csv") as table:
        for row in csv.DictReader(table):
            trials[row["task_id"]] += "P" if float(row["reward"]) == 1 else "F"
    return trials


def summary_of(trials):
    return summarize(run_info(trials), (result(*trial) for trial in each_trial(trials)))


def one_attempt(broken, fixed, same):
    return +Counter({((1, 1), (0, 1)): broken, ((0, 1), (1, 1)): fixed, ((1, 1), (1, 1)): same})


def random_pairs(chance, size, attempts):
    return Counter(tuple((chance.randint(0, n), n) for n in attempts) for _ in range(size))


@pytest.mark.parametrize(
    ("domain", "published"),
    [("airline", [0.420, 0.273, 0.220, 0.200]), ("retail", [0.604, 0.491, 0.430, 0.383])],
)
def test_tau_bench_rewards_give_the_published_figures(domain, published):
    trials = tau_trials(domain)
    summary = summary_of(trials)
    assert [round(rate, 3) for rate in summary["passHatK"].values()] == published
    for k in range(1, 5):
        none_passes = [stats.hypergeom.pmf(0, 4, letters.count("P"), k) for letters in trials.values()]
        assert summary["passAtK"][str(k)] == pytest.approx(1 - numpy.mean(none_passes))


@pytest.mark.parametrize("domain", ["airline", "retail"])
def test_several_attempts_are_worth_what_a_clustered_regression_says(domain):
    trials = tau_trials(domain)
    passes = [letter == "P" for letters in trials.values() for letter in letters]
    clusters = {"groups": numpy.repeat(range(len(trials)), 4), "use_correction": False}
    fit = OLS(numpy.array(passes, float), numpy.ones(len(passes))).fit(cov_type="cluster", cov_kwds=clusters)
    rate, size = fit.params[0], len(trials)
    agreement = fit.bse[0] ** 2 * size / (rate * (1 - rate))
    worth = size * (size + 4) / (agreement * size + 4)
    interval = summary_of(trials)["interval"]
    assert interval == pytest.approx(proportion_confint(rate * worth, worth, method="wilson"))
    assert interval == pytest.approx(fit.conf_int()[0], abs=0.015)


@pytest.mark.parametrize("size", [1, 2, 8, 50, 500])
@pytest.mark.parametrize("attempts", [1, 4])
def test_attempts_that_agree_give_wilsons_interval_on_instances(size, attempts):
    for passed in {0, 1, size // 2, size}:
        tries = +Counter({(attempts, attempts): passed, (0, attempts): size - passed})
        expected = stats.binomtest(passed, size).proportion_ci(method="wilson")
        assert pass_interval(tries) == pytest.approx(expected)


def test_percentiles_are_numpys():
    chance = random.Random(1)
    for size in range(1, 30):
        values = sorted(chance.random() for _ in range(size))
        assert [percentile(values, 0.5), percentile(values, 0.95)] == pytest.approx(
            numpy.percentile(values, [50, 95])
        )


@pytest.mark.parametrize(("broken", "fixed"), [(1, 0), (5, 0), (6, 0), (9, 2), (3, 3), (2, 14), (130, 101)])
def test_one_attempt_is_mcnemars_exact_test(broken, fixed):
    pairs = one_attempt(broken, fixed, 20)
    one_sided = stats.binomtest(fixed, broken + fixed, alternative="less").pvalue
    assert statistics.drop_p_value(pairs) == pytest.approx(one_sided)
    assert statistics.change_p_value(pairs) == pytest.approx(mcnemar([[20, broken], [fixed, 0]]).pvalue)


@pytest.mark.parametrize("attempts", [(4, 4), (3, 3), (4, 1), (2, 5)])
def test_several_attempts_agree_with_scipy(attempts):
    chance = random.Random(str(attempts))
    for _ in range(5):
        pairs = random_pairs(chance, 9, attempts)
        changes = [round(60 * (b[0] / b[1] - a[0] / a[1])) for a, b in pairs.elements()]
        swapped = stats.permutation_test([changes], numpy.sum, permutation_type="samples", alternative="less")
        assert statistics.swapped_runs_p_value(pairs) == pytest.approx(swapped.pvalue)

        dealt = [1.0]
        for a, b in pairs.elements():
            dealt = numpy.convolve(
                dealt, stats.hypergeom.pmf(range(b[1] + 1), sum(attempts), a[0] + b[0], b[1])
            )
        seen = sum(b[0] for _, b in pairs.elements())
        assert statistics.shuffled_attempts_p_value(pairs) == pytest.approx(dealt[: seen + 1].sum())

        padded = numpy.array([*changes, 60, -60]) / 60
        normal = stats.norm.interval(0.95, padded.mean(), stats.sem(padded, ddof=0))
        assert statistics.difference_interval(pairs) == pytest.approx(numpy.clip(normal, -1, 1))


def test_a_pass_in_place_of_a_failure_never_makes_a_drop_more_significant():
    chance = random.Random(2)
    for _ in range(300):
        pairs = random_pairs(chance, chance.randint(1, 12), (chance.randint(1, 7), chance.randint(1, 7)))
        before, (passed, tried) = pair = chance.choice(list(pairs))
        better = pairs - Counter([pair]) + Counter([(before, (min(passed + 1, tried), tried))])
        assert statistics.drop_p_value(better) >= statistics.drop_p_value(pairs)


@pytest.mark.parametrize(("size", "each_way"), [(8, 0), (20, 0), (20, 2), (100, 0), (100, 20), (500, 50)])
def test_the_smallest_detectable_difference_is_found_about_four_times_in_five(size, each_way):
    smallest = statistics.smallest_detectable(one_attempt(each_way, each_way, size - 2 * each_way))
    changed = max(smallest, 2 * each_way / size)
    chances = [(changed + smallest) / 2, (changed - smallest) / 2, 1 - changed]
    draws = numpy.random.default_rng(3).multinomial(size, chances, 300)
    found = [statistics.change_p_value(one_attempt(*counts)) <= 0.05 for counts in draws.tolist()]
    assert 0.72 < numpy.mean(found) < 0.88


def test_five_instances_can_show_no_difference():
    assert statistics.smallest_detectable(one_attempt(5, 0, 0)) is None


@pytest.mark.parametrize("attempts", [(1, 1), (4, 4), (4, 1)])
def test_few_instances_raise_few_false_alarms_and_intervals_cover(attempts):
    for world in WORLDS:
        seen = simulate(world, 20, attempts, runs=1000)
        assert seen["alarm"] <= 0.05 and min(seen["rate"], seen["difference"]) >= 0.93, world


def test_a_real_drop_is_caught():
    assert simulate("mixed", 100, (4, 4), runs=100, drop=0.1)["alarm"] > 0.85
