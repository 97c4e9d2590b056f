"""Did the change help? Two runs, instance by instance."""

import contextlib
import math
import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.run import DatasetInfo, RunInfo
from pytest_kbench.runs import means, statistics
from pytest_kbench.runs.scorecard import Scorecard


def compare(before: Scorecard, after: Scorecard, names: Sequence[str]) -> dict[str, Any]:
    """How `after` differs from `before` on the instances that both scored. `names` are for messages."""
    if before.own_score and after.own_score:
        (old_points, old_most), (new_points, new_most) = before.own_score, after.own_score
        return {
            "before": names[0],
            "after": names[1],
            "scores": [list(before.own_score), list(after.own_score)],
            "difference": new_points / new_most - old_points / old_most,
            "verdict": "untested",
            "warnings": differing_conditions(before.info, after.info),
        }
    for card, name in zip((before, after), names, strict=True):
        if not card.graded:
            raise UsageError(f"{name} has no verdict for each instance, so it cannot be compared.")
    if why := why_unpaired(before.info, after.info, before.instances.keys() & after.instances.keys()):
        raise UsageError(f"{names[0]} and {names[1]} cannot be compared: {why}.")
    old, new = before.scored(), after.scored()
    common = {name: (old[name], new[name]) for name in old if name in new}
    if not common:
        raise UsageError(
            f"{names[0]} and {names[1]} have no scored instance in common: the first has {some_of(old)}, "
            f"the second {some_of(new)}."
        )
    pairs = Counter((a.tries, b.tries) for a, b in common.values())
    difference, p_value = statistics.mean_difference(pairs), statistics.change_p_value(pairs)
    changes: dict[str, list[dict[str, Any]]] = {"fixed": [], "broken": []}
    for name, (a, b) in common.items():
        if gain := b.passed * a.scored - a.passed * b.scored:
            change = {"instanceId": name, "before": list(a.tries), "after": list(b.tries)}
            changes["fixed" if gain > 0 else "broken"].append(change)
    warnings = differing_conditions(before.info, after.info)
    for card, name in zip((before, after), names, strict=True):
        if card.ended_early:
            warnings.append(f"{name} ended early on what it saw, so the difference and its p-value overstate")
    if left_out := len(before.instances.keys() | after.instances.keys()) - len(common):
        warnings.append(f"{left_out} of {left_out + len(common)} instances left out: not scored in both runs")
    return {
        "before": names[0],
        "after": names[1],
        "instances": len(common),
        "passRate": _means((a.passed / a.scored, b.passed / b.scored) for a, b in common.values()),
        "difference": difference,
        "interval": list(statistics.difference_interval(pairs)),
        "pValue": p_value,
        "verdict": "unclear" if p_value > statistics.ALPHA else "better" if difference > 0 else "worse",
        "smallestDetectable": statistics.smallest_detectable(pairs),
        **changes,
        "costUsd": _means((a.cost_usd, b.cost_usd) for a, b in common.values()),
        "agentMs": _means((a.agent_ms, b.agent_ms) for a, b in common.values()),
        "metrics": _metric_changes(before, after, len(common)),
        "warnings": warnings,
    }


def _metric_changes(before: Scorecard, after: Scorecard, instances: int) -> dict[str, dict[str, Any]]:
    """Over the instances that have the metric in both runs. Only the user knows whether more is better."""
    found, old = {}, before.metrics()
    for name, new in after.metrics().items():
        pairs = [(means.mean(old[name][id]), means.mean(new[id])) for id in new if id in old.get(name, ())]
        if not pairs:
            continue
        changes = [0.0 if math.isclose(a, b, rel_tol=1e-12) else b - a for a, b in pairs]
        difference, p_value = means.mean(changes), means.change_p_value(changes)
        interval = means.change_interval(changes)
        if interval and means.is_share([value for pair in pairs for value in pair]):
            interval = max(interval[0], -1.0), min(interval[1], 1.0)
        found[name] = {
            **(_means(pairs) or {}),
            "difference": difference,
            "interval": list(interval) if interval else None,
            "pValue": p_value,
            "verdict": "unclear" if p_value > statistics.ALPHA else "higher" if difference > 0 else "lower",
            "instances": len(pairs),
            "lacking": instances - len(pairs),
        }
    return found


def why_unpaired(before: RunInfo, after: RunInfo, ids: Collection[str]) -> str | None:
    """If the `ids` that two runs share are only places in two datasets, as 7 is in retail and in airline."""
    old, new = before.dataset, after.dataset
    if not old or not new or _name(old) == _name(new) or (old.digest and old.digest == new.digest):
        return None
    if not ids or not all(id.isdecimal() for id in ids):
        return None
    return f"their datasets, {_name(old)} and {_name(new)}, each number their own instances"


def _name(dataset: DatasetInfo) -> str:
    """A baseline file keeps only the end of a name, such as `test`. The digest of `retail/test` has it all."""
    return (dataset.digest or "").rpartition("@")[0] or os.path.basename(dataset.name.rstrip("/"))


def differing_conditions(before: RunInfo, after: RunInfo) -> list[str]:
    """What, besides the agent, could move the score."""
    old, new = _conditions(before), _conditions(after)
    return [
        f"the {name} differs: {old.get(name) or 'none'}, then {new.get(name) or 'none'}"
        for name in old | new
        if old.get(name) != new.get(name)
    ]


def _conditions(run: RunInfo) -> dict[str, str | None]:
    dataset = run.dataset
    timeout = "each task's own" if run.timeout_s is None else f"{run.timeout_s:g}s"
    return {
        "benchmark": run.benchmark,
        # The digest alone decides: one dataset has another path on each machine.
        "dataset": (dataset.digest or "")[:19] or dataset.name if dataset else None,
        **{f"grader's {key}": value for key, value in run.grader.items()},
        "timeout": timeout + (f" × {run.timeout_multiplier:g}" if run.timeout_multiplier != 1 else ""),
    }


def _means(values: Iterable[tuple[float | None, float | None]]) -> dict[str, float] | None:
    """Over the instances where both runs know the figure."""
    known = [(a, b) for a, b in values if a is not None and b is not None and math.isfinite(a + b)]
    if not known:
        return None
    before, after = (math.fsum(side) / len(known) for side in zip(*known, strict=True))
    return {"before": before, "after": after}


def some_of(names: Iterable[str], most: int = 3) -> str:
    listed = list(names)
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return (", ".join(listed[:most]) or "none") + more


def compare_with_first(cards: Sequence[Scorecard], names: Sequence[str]) -> list[dict[str, Any]]:
    """Each run against the first with a score and the same kind of instances, where they can be compared."""
    firsts: list[tuple[Scorecard, str]] = []
    comparisons = []
    for card, name in zip(cards, names, strict=True):
        if (card.graded or card.own_score) and card.scored():
            if first := next((first for first in firsts if are_alike(first[0], card)), None):
                with contextlib.suppress(UsageError):
                    comparisons.append(compare(first[0], card, (first[1], name)))
            else:
                firsts.append((card, name))
    return comparisons


def are_alike(one: Scorecard, other: Scorecard) -> bool:
    """Whether an id means the same instance in both."""
    ids = one.instances.keys() | other.instances.keys()
    shared = one.instances.keys() & other.instances.keys()
    return one.info.benchmark == other.info.benchmark and not why_unpaired(
        one.info, other.info, shared or ids
    )
