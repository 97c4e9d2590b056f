"""Simulated agents whose true pass rate, or mean of a metric, is known."""

import functools
import itertools
import math
import random
import zlib
from collections import Counter
from dataclasses import dataclass
from statistics import NormalDist

import numpy
from scipy import stats

from pytest_kbench.runs import means, statistics
from pytest_kbench.runs.statistics import pass_interval


@dataclass(frozen=True)
class World:
    """Each instance has its own chance of passing, from a beta distribution with the mean `rate`."""

    rate: float
    likeness: float
    """The sum of that distribution's parameters: low makes most instances always pass or always fail."""
    luck: float = 0.0
    """The chance that all attempts of one instance in one run repeat the first."""


WORLDS = {
    "mixed": World(0.5, 1.2),
    "alike": World(0.5, 1000),
    "easy": World(0.9, 2),
    "hard": World(0.2, 2),
    "sticky": World(0.6, 2, luck=0.5),
}


def chances(world, attempts, drop):
    """Of each pair of pass counts for one instance. `attempts` has a number for the baseline and the run."""
    quantiles = (numpy.arange(2000) + 0.5) / 2000
    skills = stats.beta.ppf(quantiles, world.rate * world.likeness, (1 - world.rate) * world.likeness)
    sides = []
    for skill, tried in zip((skills, skills * (1 - drop / world.rate)), attempts, strict=True):
        passes = (1 - world.luck) * stats.binom.pmf(numpy.arange(tried + 1)[:, None], tried, skill)
        passes[0] += world.luck * (1 - skill)
        passes[-1] += world.luck * skill
        sides.append(passes)
    joint = sides[0] @ sides[1].T
    return (joint / joint.sum()).ravel()


def simulate(name, size, attempts, *, runs, drop=0.0):
    """The shares of runs in which the gate fails, and in which each interval holds the truth."""
    world = WORLDS[name]
    kinds = list(itertools.product(*([(passed, tried) for passed in range(tried + 1)] for tried in attempts)))

    @functools.cache
    def judge(counts):
        pairs = Counter({kind: count for kind, count in zip(kinds, counts, strict=True) if count})
        later = Counter()
        for (_, after), count in pairs.items():
            later[after] += count
        rate_low, rate_high = pass_interval(later)
        low, high = statistics.difference_interval(pairs)
        alarm = _may_be_significant(pairs) and statistics.drop_p_value(pairs) <= statistics.ALPHA
        return alarm, rate_low <= world.rate - drop <= rate_high, low <= -drop <= high

    chance = numpy.random.default_rng(zlib.crc32(f"{name} {size} {attempts} {drop}".encode()))
    drawn = chance.multinomial(size, chances(world, attempts, drop), runs).tolist()
    shares = numpy.mean([judge(tuple(counts)) for counts in drawn], axis=0)
    return dict(zip(("alarm", "rate", "difference"), shares.tolist(), strict=True))


def _may_be_significant(pairs):
    """Saves time only: a drop of under one standard deviation never has a p-value as low as 5%."""
    changes = [(after[0] / after[1] - before[0] / before[1], n) for (before, after), n in pairs.items()]
    large = sum(change * n for change, n in changes) < -(sum(change**2 * n for change, n in changes) ** 0.5)
    return large and statistics.swapped_runs_p_value(pairs) < 1.01 * statistics.ALPHA


def _rating(chance, level):
    return min(4, max(0, round(chance.gauss(3.2 + 0.7 * level, 0.7)))) / 4


METRICS = {
    "normal": lambda chance, level: 10 + level + chance.gauss(0, 1),
    "turns": lambda chance, level: 1 + int(chance.expovariate(1) * 2 * math.exp(0.3 * level)),
    "skewed": lambda chance, level: 100 * math.exp((level + chance.gauss(0, 1)) / math.sqrt(2)),
    "rating": _rating,
    "rare zeros": lambda chance, level: 0.0 if level + chance.gauss(0, 1) < -1.8 else chance.uniform(0.8, 1),
    "yes or no": lambda chance, level: float(level + chance.gauss(0, 1) > -1),
}
"""One trial's value, at an instance of this level. Levels are standard normal."""


@functools.cache
def _true_mean(metric, shift):
    chance, levels = random.Random(0), NormalDist(shift)
    return means.mean([METRICS[metric](chance, levels.inv_cdf((n + 0.5) / 10**5)) for n in range(10**5)])


def simulate_metric(metric, size, attempts, *, runs):
    """The share of runs whose intervals cover the truth, and in which an unchanged agent seems changed.

    A run with no interval claims nothing, and is left out of that share.
    """
    chance, value = random.Random(f"{metric} {size} {attempts}"), METRICS[metric]
    truth, gain = _true_mean(metric, 0), _true_mean(metric, 0.5) - _true_mean(metric, 0)
    seen = {"mean": [], "difference": [], "alarm": []}
    for _ in range(runs):
        levels = [chance.gauss(0, 1) for _ in range(size)]
        first, again, better = (
            [[value(chance, level + shift) for _ in range(attempts)] for level in levels]
            for shift in (0, 0, 0.5)
        )
        noise, rise = (
            [means.mean(new) - means.mean(old) for old, new in zip(first, run, strict=True)]
            for run in (again, better)
        )
        intervals = {"mean": means.mean_interval(first), "difference": means.change_interval(rise)}
        for (name, interval), true in zip(intervals.items(), (truth, gain), strict=True):
            seen[name] += [interval[0] <= true <= interval[1]] if interval else []
        seen["alarm"].append(means.change_p_value(noise) <= 0.05)
    return {name: means.mean(each) for name, each in seen.items()}
