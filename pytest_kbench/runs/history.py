"""How often earlier runs passed each instance: what a sample is stratified by, and a sequential gate ordered by."""

import functools
import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from pytest_kbench.records.errors import UsageError
from pytest_kbench.runs.baseline import load_option
from pytest_kbench.runs.compare import some_of
from pytest_kbench.runs.scorecard import Scorecard
from pytest_kbench.runs.statistics import lot

PUBLISHED = Path(__file__).with_name("pass_rates.json")

_LEAST_KNOWN = 0.9
"""The share of a dataset's ids that a published table must have, to be of that dataset."""


def read_history(paths: Iterable[Path], ids: Collection[str]) -> list[Scorecard]:
    """The graded runs at these paths, each of which must know some of `ids`."""
    history = []
    for path in paths:
        cards = [card for card in load_option("history", path) if card.graded]
        known = dict.fromkeys(id for card in cards for id in card.scored())
        if known.keys().isdisjoint(ids):
            raise UsageError(
                f"--kbench-history: {path} and the dataset have no instance in common: it has scores for "
                f"{some_of(known)}, and the dataset has {some_of(ids)}. Name a graded run of this dataset."
            )
        history += cards
    return history


def pass_rates(history: Sequence[Scorecard], ids: Collection[str]) -> dict[str, float]:
    """Each run counts once. With no run of these instances, the leaderboard's rates if there are any."""
    rates = defaultdict(list)
    for card in history:
        for id in ids:
            if (score := card.instances.get(id)) and score.scored:
                rates[id].append(score.passed / score.scored)
    if rates:
        return {id: math.fsum(each) / len(each) for id, each in rates.items()}
    for table in _published():
        if len(known := {id: table[id] for id in ids if id in table}) >= _LEAST_KNOWN * len(ids):
            return known
    return {}


def trial_order(
    ids: Collection[str], baselines: Sequence[Scorecard], history: Sequence[Scorecard], seed: int
) -> list[str]:
    """For a sequential gate: first what no baseline can speak for, then what earlier runs disagree on most."""
    paired = {id for baseline in baselines for id in baseline.scored()}
    # Ordered by its own results, a baseline's lucky passes could come first and read as a drop.
    own = {_stamp(baseline) for baseline in baselines}
    rates = pass_rates([card for card in history if _stamp(card) not in own], ids)
    return sorted(ids, key=lambda id: (id in paired, round(abs(rates.get(id, 0.5) - 0.5), 6), lot(seed, id)))


def _stamp(card: Scorecard) -> tuple[str, str]:
    """The same for a run and for the baseline file made from it."""
    return card.info.run_id, card.info.started_at


@functools.cache
def _published() -> list[dict[str, float]]:
    return [dataset["passRates"] for dataset in json.loads(PUBLISHED.read_bytes())["datasets"].values()]
