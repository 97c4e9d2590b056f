"""Estimates from one run. docs/statistics.md gives the methods and how well they do."""

import bisect
import hashlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

Z_95 = 1.959963984540054

Tries = tuple[int, int]
"""Of one instance: the attempts that passed, and those that were scored."""


def wilson_interval(rate: float, size: float) -> tuple[float, float]:
    spread = Z_95**2 / size
    centre = (rate + spread / 2) / (1 + spread)
    half = math.sqrt(rate * (1 - rate) * spread + spread**2 / 4) / (1 + spread)
    return 0.0 if rate == 0 else centre - half, 1.0 if rate == 1 else centre + half


def pass_interval(instances: Counter[Tries]) -> tuple[float, float]:
    """The 95% interval of passed / scored: Wilson's, for as many trials as the attempts are worth.

    With one attempt, or attempts that always agree, they are worth one trial for each instance.
    """
    scored = sum(tried * count for (_, tried), count in instances.items())
    rate = sum(passed * count for (passed, _), count in instances.items()) / scored
    weight = sum(tried**2 * count for (_, tried), count in instances.items())
    agreement = 1.0
    if 0 < rate < 1:
        scatter = math.fsum((passed - rate * tried) ** 2 * n for (passed, tried), n in instances.items())
        seen, size = scatter / (rate * (1 - rate) * weight), instances.total()
        # A few instances can look alike by luck, so four whose attempts all agree are counted in.
        agreement = (seen * size + 4) / (size + 4)
    return wilson_interval(rate, min(scored, scored**2 / weight / agreement))


def lot(seed: int, name: str) -> bytes:
    """A place in a random order, the same on every machine and whatever other names there are."""
    return hashlib.sha256(f"{seed} {name}".encode(errors="replace")).digest()


def stratified_estimate(strata: Sequence[tuple[int, float]]) -> tuple[float, float, float]:
    """The whole's rate and 95% interval, from each stratum's size and the rate of the one drawn from it.

    One draw shows no variance, so that is taken from the differences between neighbours, which errs high.
    """
    whole = sum(size for size, _ in strata)
    rate = math.fsum(size * drawn for size, drawn in strata) / whole
    worth, share = whole**2 / sum(size**2 for size, _ in strata), 1.0
    if 0 < rate < 1:
        scatter = math.fsum((one - other) ** 2 / 2 for (_, one), (_, other) in itertools.pairwise(strata))
        # A few neighbours can look alike by luck, so four that stratifying did nothing for are counted in.
        share = min(1.0, (scatter / (rate * (1 - rate)) + 4) / (len(strata) + 3))
    return rate, *wilson_interval(rate, worth / share)


def pass_at_k(instances: Counter[Tries], k: int) -> float:
    """The chance that at least one of k attempts passes, over the instances with k or more."""
    return _mean(instances, k, lambda passed, tried: 1 - math.comb(tried - passed, k) / math.comb(tried, k))


def pass_hat_k(instances: Counter[Tries], k: int) -> float:
    """The chance that all of k attempts pass, over the instances with k or more."""
    return _mean(instances, k, lambda passed, tried: math.comb(passed, k) / math.comb(tried, k))


def estimated_pass_hat_k(instances: Counter[Tries], k: int) -> float:
    """Each instance's rate to the power k, as kensa has it. It needs no k attempts, and runs high."""
    return _mean(instances, 1, lambda passed, tried: (passed / tried) ** k)


def _mean(instances: Counter[Tries], least: int, value: Callable[[int, int], float]) -> float:
    enough = {tries: count for tries, count in instances.items() if tries[1] >= least}
    return math.fsum(value(*tries) * count for tries, count in enough.items()) / sum(enough.values())


def percentile(ordered: Sequence[float], share: float) -> float:
    """Linear between the two nearest values, as NumPy's default."""
    place = (len(ordered) - 1) * share
    below = ordered[math.floor(place)]
    return below + (ordered[math.ceil(place)] - below) * (place % 1)


Pairs = Counter[tuple[Tries, Tries]]
"""How many instances had these tries before and after."""

ALPHA = 0.05

_POWER = 0.8
_Z_80 = 0.8416212335729143
_SHARES = 10_000
_STEPS = 120
"""Differences in rate are counted in whole 120ths, which keeps the exact sums few."""
_NEGLIGIBLE = 1e-15
_DIGITS = 10
"""A p-value is rounded, so that one of exactly 5% does not fall either side of `ALPHA` by luck."""
_Chances = dict[int, float]


def drop_p_value(pairs: Pairs) -> float:
    """The chance of a drop this large from noise alone. With one attempt it is McNemar's exact test.

    Each of the two tests is exact where the other is not, so both must agree. Neither value can fall
    when a failure of the later run becomes a pass: gates rely on that to bound what is not yet known.
    """
    return round(max(swapped_runs_p_value(pairs), shuffled_attempts_p_value(pairs)), _DIGITS)


def change_p_value(pairs: Pairs) -> float:
    """Two-sided: a drop or a rise."""
    reverse = Counter({(after, before): count for (before, after), count in pairs.items()})
    return min(1.0, 2 * drop_p_value(pairs), 2 * drop_p_value(reverse))


def swapped_runs_p_value(pairs: Pairs) -> float:
    """Swaps the runs within each instance. Attempts may depend on each other, but must be as many."""
    sizes: Counter[int] = Counter()
    risen = 0
    for (before, after), count in pairs.items():
        step = round(_STEPS * difference(before, after))
        sizes[abs(step)] += count
        risen += max(step, 0) * count
    return _chance_of_at_most(risen, (({0: 0.5, size: 0.5}, n) for size, n in sorted(sizes.items()) if size))


def shuffled_attempts_p_value(pairs: Pairs) -> float:
    """Deals each instance's attempts out again. They may differ in number, but must be independent."""
    hands: Counter[tuple[int, int, int]] = Counter()
    seen = 0
    for ((passed_before, before), (passed_after, after)), count in pairs.items():
        hands[passed_before + passed_after, before, after] += count
        seen += passed_after * count
    return _chance_of_at_most(seen, ((_deal(*hand), count) for hand, count in sorted(hands.items())))


def p_text(p_value: float, relation: str = "=") -> str:
    return "p < 0.001" if p_value < 0.001 else f"p {relation} {p_value:.3f}"


def mean_difference(pairs: Pairs) -> float:
    return math.fsum(difference(*pair) * count for pair, count in pairs.items()) / pairs.total()


def difference_interval(pairs: Pairs) -> tuple[float, float]:
    centre, error = _centre_and_error(pairs)
    return max(-1.0, centre - Z_95 * error), min(1.0, centre + Z_95 * error)


def smallest_detectable(pairs: Pairs) -> float | None:
    """The true difference that would be found four times in five. None if no difference could be."""
    fewest = math.ceil(math.log2(2 / ALPHA))  # instances that must change, all the same way
    size = pairs.total()
    if size < fewest:
        return None

    def changes_enough(share: float) -> bool:
        too_few = sum(math.comb(size, k) * share**k * (1 - share) ** (size - k) for k in range(fewest))
        return too_few <= 1 - _POWER

    least = bisect.bisect(range(_SHARES), False, key=lambda step: changes_enough(step / _SHARES)) / _SHARES
    return min(1.0, max(least, (Z_95 + _Z_80) * _centre_and_error(pairs)[1]))


def _centre_and_error(pairs: Pairs) -> tuple[float, float]:
    """With one fixed and one broken instance added (Bonett and Price), so that no width is zero."""
    size = pairs.total() + 2
    centre = mean_difference(pairs) * pairs.total() / size
    square = (math.fsum(difference(*pair) ** 2 * count for pair, count in pairs.items()) + 2) / size
    return centre, math.sqrt((square - centre**2) / size)


def difference(before: Tries, after: Tries) -> float:
    return (after[0] * before[1] - before[0] * after[1]) / (before[1] * after[1])


def _deal(passes: int, before: int, after: int) -> _Chances:
    """How many of the passes fall to the later run."""
    ways = math.comb(before + after, after)
    return {
        got: math.comb(passes, got) * math.comb(before + after - passes, after - got) / ways
        for got in range(max(0, passes - before), min(passes, after) + 1)
    }


def _chance_of_at_most(most: int, draws: Iterable[tuple[_Chances, int]]) -> float:
    """For a sum that draws from each of these distributions so many times."""
    total = {0: 1.0}
    for chances, times in draws:
        repeated = {0: 1.0}
        for bit in f"{times:b}":
            repeated = _add(repeated, repeated)
            if bit == "1":
                repeated = _add(repeated, chances)
        total = _add(total, repeated)
    return min(1.0, math.fsum(chance for value, chance in total.items() if value <= most))


def _add(first: _Chances, second: _Chances) -> _Chances:
    sums: _Chances = defaultdict(float)
    for one, chance in first.items():
        for other, other_chance in second.items():
            sums[one + other] += chance * other_chance
    return {total: chance for total, chance in sums.items() if chance > _NEGLIGIBLE}
