"""A paired test that may be looked at after every instance. docs/statistics.md explains it.

Every figure here moves one way as a failure becomes a pass. So a gate can try a trial that is in flight as
both, and its answer does not depend on which trials end first.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_kbench.runs import statistics
from pytest_kbench.runs.statistics import Tries

ALPHA = statistics.ALPHA / 2
"""For all looks along the way, and again for the exact test at the end."""
BREAKS = 0.65
"""The share of changes that are breaks, in the drop that an early pass makes unlikely."""
MISSED = 0.2
"""How often such a drop may pass early."""
STEADY_DROP = 0.03
"""Where little changes, the drop that an early pass makes unlikely."""

_BETS = (0.35, 0.5, 0.65)
"""Each is the best one where (1 + bet) / 2 of the changes are breaks."""
_STEADY_BET = 0.9
_STEADY_MISSED = 0.05


@dataclass(frozen=True, slots=True)
class Stop:
    """Where the test ends, and why."""

    why: Literal["drop", "balanced", "steady", "no drop"]
    instances: int
    p_value: float | None = None
    """Of the exact test, if it came to that."""


def stop_of(pairs: Sequence[tuple[Tries, Tries]], attempts: int, *, pass_early: bool) -> Stop:
    """`pairs` are each instance's tries before and after, in the planned order."""
    evidence, balance, steadiness = [0.0] * len(_BETS), 0.0, 0.0
    for count, (before, after) in enumerate(pairs, 1):
        change = statistics.difference(before, after)
        steadiness += math.log1p(_STEADY_BET * (change + STEADY_DROP))
        if change:
            worth = 2 / (1 / before[1] + 1 / attempts)  # more attempts mean less noise, and so bolder bets
            for index, bet in enumerate(_BETS):
                evidence[index] += math.log1p(-min(math.tanh(worth * math.atanh(bet)), 0.95) * change)
            balance += abs(change) * math.log(2 * (BREAKS if change < 0 else 1 - BREAKS))
            if math.fsum(map(math.exp, evidence)) / len(_BETS) >= 1 / ALPHA:
                return Stop("drop", count)
        if pass_early and balance <= math.log(MISSED):
            return Stop("balanced", count)
        if pass_early and steadiness >= -math.log(_STEADY_MISSED):
            return Stop("steady", count)
    p_value = statistics.drop_p_value(Counter(pairs))
    return Stop("drop" if p_value <= ALPHA else "no drop", len(pairs), p_value)
