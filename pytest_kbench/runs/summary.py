"""`summary.json`: the figures of a run. They do not depend on the order of the results."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from pytest_kbench.records.outcome import Usage
from pytest_kbench.records.result import Result
from pytest_kbench.records.run import FORMAT_VERSION, RunInfo
from pytest_kbench.records.status import ERRORS, SCORED, Status
from pytest_kbench.records.summary import Estimate, GroupRate, MetricMean, Rates, Spending, Spread, Summary
from pytest_kbench.runs import means, statistics
from pytest_kbench.runs.scorecard import Scorecard, agent_ms
from pytest_kbench.runs.statistics import Tries

_EXAMPLES = 5
_LONGEST_DETAIL = 300


def summarize(run: RunInfo, results: Iterable[Result]) -> Summary:
    """Reads `results` once, to the end, and keeps only figures."""
    tally = Tally(run)
    for result in results:
        tally.add(result)
    return tally.summary()


class Tally:
    def __init__(self, run: RunInfo) -> None:
        self.card = Scorecard(run)
        self._statuses: Counter[Status] = Counter()
        self._causes: defaultdict[tuple[Status, str], Counter[str]] = defaultdict(Counter)
        self._groups: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        self._flags: list[tuple[str, int, str, str]] = []
        self._usage = _UsageTally()
        self._retries = 0

    def add(self, result: Result) -> None:
        self.card.add(result)
        self._usage.add(result)
        self._statuses[result.status] += 1
        self._retries += result.retries or 0
        if result.status != "ok":
            self._causes[result.status, result.failure_kind or ""][result.instance_id] += 1
        for group in (*(result.labels or {}).items(), *(("tag", tag) for tag in result.tags or ())):
            self._groups[group].add(result.instance_id)
        self._flags += [(*result.key, flag.kind, flag.detail[:_LONGEST_DETAIL]) for flag in result.integrity]

    def summary(self) -> Summary:
        statuses, card = self._statuses, self.card
        total = statuses.total()
        missing = sum(score.missing for score in card.instances.values())
        resolved = statuses["ok"] if card.graded else 0
        is_rated = card.graded and not card.ended_early
        return {
            "formatVersion": FORMAT_VERSION,
            "runId": card.info.run_id,
            "total": total,
            "passed": statuses["ok"],
            "unresolved": statuses["unresolved"],
            "errored": total - statuses["ok"] - statuses["unresolved"],  # as the original kbench counts
            "accuracy": statuses["ok"] / total if total else 0,
            "byStatus": dict(sorted(statuses.items())),
            "planned": total + missing,
            "scored": sum(statuses[status] for status in SCORED),
            "errors": sum(statuses[status] for status in ERRORS),
            "skipped": statuses["unsupported_capability"],
            "missing": missing,
            "retries": self._retries,
            "instances": len(card.instances),
            "graded": card.graded,
            "endedEarly": card.ended_early,
            "estimate": _estimate(card) if is_rated else None,
            **_rates(card.tries() if is_rated else Counter()),
            "metrics": {} if card.ended_early else _metric_means(card),
            "costInterval": _cost_interval(card),
            "flaky": [
                {"instanceId": name, "passed": score.passed, "scored": score.scored}
                for name, score in card.scored().items()
                if card.graded and 0 < score.passed < score.scored
            ],
            **self._usage.summary(resolved),  # type: ignore[typeddict-item]  # mypy wants NotRequired keys here
            "groups": self._group_rates() if is_rated else {},
            "failures": [
                {
                    "status": status,
                    "kind": kind or None,
                    "count": n.total(),
                    "examples": sorted(n)[:_EXAMPLES],
                }
                for (status, kind), n in sorted(self._causes.items(), key=lambda c: (-c[1].total(), c[0]))
            ],
            "integrity": [
                {"instanceId": name, "attempt": attempt, "kind": kind, "detail": detail}
                for name, attempt, kind, detail in sorted(self._flags)
            ],
        }

    def _group_rates(self) -> dict[str, dict[str, GroupRate]]:
        groups: dict[str, dict[str, GroupRate]] = {}
        for (label, value), names in sorted(self._groups.items()):
            tries = Counter(score.tries for name in names if (score := self.card.instances[name]).scored)
            if tries:
                groups.setdefault(label, {})[value] = _pass_rate(tries)
        return groups


def _pass_rate(tries: Counter[Tries]) -> GroupRate:
    passed, scored = map(sum, zip(*tries.elements(), strict=True))
    interval = list(statistics.pass_interval(tries))
    return {"passed": passed, "scored": scored, "passRate": passed / scored, "interval": interval}


def _metric_means(card: Scorecard) -> dict[str, MetricMean]:
    scored = sum(score.scored for score in card.instances.values())
    found: dict[str, MetricMean] = {}
    for name, instances in card.metrics().items():
        values = [value for own in instances.values() for value in own]
        interval = means.mean_interval(list(instances.values()))
        found[name] = {
            "mean": means.mean(values),
            "interval": list(interval) if interval else None,
            "min": min(values),
            "max": max(values),
            "trials": len(values),
            "instances": len(instances),
            "lacking": scored - len(values),
        }
    return found


def _cost_interval(card: Scorecard) -> list[float] | None:
    scale = 1e9  # or an amount below a dollar would be taken for a share
    costs = [(score.cost_usd, score.scored) for score in card.scored().values()]
    known = [[cost * scale] * count for cost, count in costs if cost is not None and 0 <= cost < scale]
    if len(known) < len(costs) or not any(map(any, known)) or not (interval := means.mean_interval(known)):
        return None
    return [end / scale for end in interval]


def _estimate(card: Scorecard) -> Estimate | None:
    """A stratum with no score widens the interval to take in both its passing and its failing."""
    sample, scored = card.info.sample, card.scored()
    if sample is None or card.info.shard:
        return None
    strata = [(size, scored[id].passed / scored[id].scored) for id, size in sample.strata if id in scored]
    if (known := sum(size for size, _ in strata) / sample.whole) <= 0.5:
        return None
    rate, low, high = statistics.stratified_estimate(strata)
    return {"instances": sample.whole, "passRate": rate, "interval": [known * low, 1 - known * (1 - high)]}


def _rates(tries: Counter[Tries]) -> Rates:
    rate = _pass_rate(tries) if tries else None
    attempts = range(1, max((tried for _, tried in tries), default=0) + 1)
    return {
        "passRate": rate["passRate"] if rate else None,
        "interval": rate["interval"] if rate else None,
        "passAtK": {str(k): statistics.pass_at_k(tries, k) for k in attempts},
        "passHatK": {str(k): statistics.pass_hat_k(tries, k) for k in attempts},
        "instancesAtK": {str(k): sum(n for (_, tried), n in tries.items() if tried >= k) for k in attempts},
        "estimatedPassHatK": {
            str(k): statistics.estimated_pass_hat_k(tries, k) for k in (3, 5) if len(attempts) > 1
        },
    }


class _UsageTally:
    """Means and percentiles are of scored trials. What errors cost was still spent, and is in the total."""

    def __init__(self) -> None:
        names = ("inputTokens", "outputTokens", "costUsd", "agentMs", "elapsedMs", "modelCalls")
        self._values: dict[str, list[float]] = {name: [] for name in names}
        self._spent: list[float] = []
        self._unpriced = self._cached = self._cacheable = 0
        self._tools: Counter[str] = Counter()
        self._models: Counter[str] = Counter()
        self._other_models: set[str] = set()
        self._calls = self._cached_calls = self._wait_ms = 0
        self._saved: list[float] = []

    def add(self, result: Result) -> None:
        self._models.update(result.models or {})
        self._other_models.update(name for name in result.models or () if _is_other(name, result.model))
        self._calls += result.model_calls or 0
        self._cached_calls += result.cached_calls or 0
        self._saved.append(result.cached_cost_usd or 0)
        self._wait_ms += result.wait_ms or 0
        usage = result.usage or _NO_USAGE
        if usage.cost_usd is not None and math.isfinite(usage.cost_usd):
            self._spent.append(usage.cost_usd)
        elif result.scored or result.usage:
            self._unpriced += 1
        if not result.scored:
            return
        figures = (usage.input_tokens, usage.output_tokens, usage.cost_usd)
        figures_of_trial = (*figures, agent_ms(result), result.elapsed_ms, result.model_calls)
        for values, figure in zip(self._values.values(), figures_of_trial, strict=True):
            if figure is not None and math.isfinite(figure):
                values.append(figure)
        if usage.cache_tokens is not None and usage.input_tokens:
            self._cached += usage.cache_tokens
            self._cacheable += usage.input_tokens
        self._tools.update(result.tool_calls or {})

    def summary(self, resolved: int) -> Spending:
        spent = math.fsum(self._spent) if self._spent else None
        whole = None if self._unpriced else spent
        return {
            "perTrial": {name: _spread(values) for name, values in self._values.items()},
            "knownCostUsd": spent,
            "unpricedTrials": self._unpriced,
            "costUsd": whole,
            "costPerResolvedUsd": whole / resolved if whole is not None and resolved else None,
            "cacheHitRate": self._cached / self._cacheable if self._cacheable else None,
            "toolCalls": dict(sorted(self._tools.items(), key=lambda tool: (-tool[1], tool[0]))),
            "models": dict(sorted(self._models.items())),
            "otherModels": sorted(self._other_models),
            "liveCalls": self._calls - self._cached_calls,
            "cachedCalls": self._cached_calls,
            "cachedCostUsd": math.fsum(self._saved),
            "waitMs": self._wait_ms,
        }


def _is_other(called: str, chosen: str | None) -> bool:
    """A model is the same with its provider's name in front, or with the date of a snapshot behind."""
    if chosen is None:
        return False
    name = re.escape(chosen.rpartition("/")[2])
    return not re.fullmatch(rf"(?i)(?:.*/)?{name}(?:-\d{{4}}-?\d\d-?\d\d)?", called)


_NO_USAGE = Usage.model_construct()


def _spread(values: list[float]) -> Spread | None:
    if not values:
        return None
    ordered, total = sorted(values), math.fsum(values)
    return {
        "trials": len(values),
        "total": total,
        "mean": total / len(values),
        "p50": statistics.percentile(ordered, 0.5),
        "p95": statistics.percentile(ordered, 0.95),
    }
