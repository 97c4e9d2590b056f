"""The mean of a metric, and its change between two runs. docs/statistics.md gives the methods."""

import bisect
import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Collection, Sequence

from pytest_kbench.runs import statistics

Interval = tuple[float, float]

_SMALL = 0.1
_LONGEST_REACH = 2
_STEPS = 240
_MOST_FOR_EXACT = 40
_MOST_DEGREES = 1000


def mean(values: Collection[float]) -> float:
    return math.fsum(values) / len(values)


def is_share(values: Collection[float]) -> bool:
    """Whether the scale seems to be 0 to 1. Values that are all tiny are more likely dollars or seconds."""
    return min(values) >= 0 and (_SMALL <= max(values) <= 1 or max(values) == 0)


def mean_interval(instances: Sequence[Sequence[float]]) -> Interval | None:
    """The 95% interval of the mean of all values, given by instance. None if no spread can be seen."""
    values = list(itertools.chain.from_iterable(instances))
    centre, size = mean(values), len(instances)
    # Attempts at one instance are not independent, so each instance makes one residual.
    residuals = [math.fsum(own) - centre * len(own) for own in instances]
    scatter = math.fsum(residual**2 for residual in residuals)
    if set(values) <= {0, 1}:
        return statistics.pass_interval(Counter((int(sum(own)), len(own)) for own in instances))
    if is_share(values) and 0 < centre < 1:
        weight = sum(len(own) ** 2 for own in instances)
        # Ratings can look alike by luck, so three instances as far apart as the scale allows are counted in.
        spread = (scatter / (centre * (1 - centre) * weight) * size + 3) / (size + 3)
        low, high = statistics.wilson_interval(centre, len(values) ** 2 / weight / spread)
        # As for a pass rate of 100%, a small part of all instances may lie unseen at either end.
        seen = statistics.wilson_interval(1, size)[0]
        return min(low, centre * seen), max(high, 1 - (1 - centre) * seen)
    if size < 2 or (deviation := math.sqrt(scatter / (size - 1))) <= 1e-12 * abs(centre):
        return None
    error, reach = deviation * math.sqrt(size) / len(values), t_95(size - 1)
    skew = math.fsum((residual / deviation) ** 3 for residual in residuals) / size / math.sqrt(size)
    low = centre - error * max(reach, _unskewed(reach, skew))
    high = centre + error * max(reach, -_unskewed(-reach, skew))
    if min(values) < 0:
        return low, high
    # What cannot be negative often has a long tail that a few values miss, so the log scale has a say.
    return max(low, 0.0), max(high, centre * math.exp(min(reach * error / centre, _LONGEST_REACH)))


def _unskewed(t: float, skew: float) -> float:
    """Hall's (1992) correction of a quantile of t, for a mean with this skew."""
    shifted = t - skew / 6
    root = math.cbrt(1 + skew * shifted)
    return 3 * shifted / (root**2 + root + 1)


def change_interval(changes: Sequence[float]) -> Interval | None:
    """Of the mean change. The largest is added once each way, as for pass rates, so no width is zero."""
    largest = max(map(abs, changes))
    if len(changes) < 2:
        return None
    padded = [*changes, largest, -largest]
    centre = mean(padded)
    half = t_95(len(changes) - 1) * math.sqrt(mean([(each - centre) ** 2 for each in padded]) / len(padded))
    return (centre - half, centre + half) if half else None


def change_p_value(changes: Sequence[float]) -> float:
    """Two-sided, from swapping the runs within each instance. It assumes no shape of the values."""
    largest = max(map(abs, changes)) or 1
    shares = [change / largest for change in changes if change]
    if len(shares) > _MOST_FOR_EXACT:
        beyond = max(0.0, abs(math.fsum(shares)) - min(map(abs, shares)))  # less half a step, for ties
        return math.erfc(beyond / math.sqrt(2 * math.fsum(share**2 for share in shares)))
    # Rounded up, so that a small change beside a huge one still counts.
    steps = [max(1, math.ceil(abs(share) * _STEPS - 1e-9)) for share in shares]
    risen = sum(step for step, share in zip(steps, shares, strict=True) if share > 0)
    ways = [1]  # by the sum of the steps that rise
    for step in steps:
        ways = list(map(operator.add, ways + [0] * step, [0] * step + ways))
    return min(1.0, 2 * min(sum(ways[: risen + 1]), sum(ways[risen:])) / sum(ways))


@functools.cache
def t_95(degrees: int) -> float:
    """What Student's t stays within 95% of the time."""
    degrees, parts = min(degrees, _MOST_DEGREES), 10**9

    def is_wide_enough(part: int) -> bool:
        angle = math.pi / 2 * part / parts
        term, total = math.cos(angle) ** (degrees % 2), 0.0
        for power in range(degrees % 2, degrees - 1, 2):
            total += term
            term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
        within = math.sin(angle) * total
        return ((angle + within) * 2 / math.pi if degrees % 2 else within) >= 1 - statistics.ALPHA

    return math.sqrt(degrees) * math.tan(
        math.pi / 2 * bisect.bisect(range(parts), False, key=is_wide_enough) / parts
    )
