"""How each instance of a run went: all that a gate, a baseline or a comparison needs."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from pytest_kbench.records.result import LARGEST_METRIC, Result
from pytest_kbench.records.run import RunInfo
from pytest_kbench.records.status import ERRORS
from pytest_kbench.runs.statistics import Tries

OwnScore = tuple[float, float]
"""The points, and the most there were."""


@dataclass(slots=True)
class Score:
    """The trials of one instance."""

    passed: int = 0
    scored: int = 0
    errors: int = 0
    missing: int = 0
    cost_usd: float | None = None
    """The mean of the scored trials, known only if each one's is."""
    agent_ms: float | None = None
    metrics: dict[str, list[float]] = field(default_factory=dict)
    """The values of the scored trials that have each. A baseline file keeps their mean alone."""
    cut_short: list[tuple[str, ...]] = field(default_factory=list)
    """For each trial that may have failed before it had measured all: the metrics that it does have."""

    @property
    def tries(self) -> Tries:
        return self.passed, self.scored


class Scorecard:
    def __init__(self, info: RunInfo, results: Iterable[Result] = ()) -> None:
        self.info = info
        self.instances = {name: Score(missing=len(planned)) for name, planned in (info.planned or {}).items()}
        self._awaited = set(info.planned_trials())
        self.graded = info.format_version > 0
        """False if a pass means only that the harness finished."""
        self.own_score: OwnScore | None = None
        """An exam's score, from the summary. Never from a result, where a harness could have claimed one."""
        for result in results:
            self.add(result)

    def add(self, result: Result) -> None:
        score = self.instances.setdefault(result.instance_id, Score())
        if result.key in self._awaited:
            self._awaited.remove(result.key)
            score.missing -= 1
        self.graded &= result.graded
        score.errors += result.status in ERRORS
        if result.scored:
            cost_usd = result.usage.cost_usd if result.usage else None
            score.cost_usd = _next_mean(score.cost_usd, score.scored, cost_usd)
            score.agent_ms = _next_mean(score.agent_ms, score.scored, agent_ms(result))
            score.passed += result.status == "ok"
            score.scored += 1
            for name, value in (result.metrics or {}).items():
                if abs(value) <= LARGEST_METRIC:
                    score.metrics.setdefault(name, []).append(value)
            # A benchmark grades finished work in full, where a Python test ends at its first failed assert.
            if not result.ok and (result.status != "unresolved" or result.benchmark == "python"):
                score.cut_short.append(tuple(result.metrics or ()))

    def scored(self) -> dict[str, Score]:
        """The instances that have a scored trial, by id."""
        return {name: score for name, score in sorted(self.instances.items()) if score.scored}

    def metrics(self) -> dict[str, dict[str, list[float]]]:
        """By name, then by instance."""
        found: dict[str, dict[str, list[float]]] = {}
        for id, score in sorted(self.instances.items()):
            for name, values in score.metrics.items():
                found.setdefault(name, {})[id] = values
        return dict(sorted(found.items()))

    def missing(self) -> list[tuple[str, int]]:
        """The planned trials that have no result."""
        return sorted(self._awaited)

    @property
    def ended_early(self) -> bool:
        """Whether it is the start of a sequential run, which is no fair part of the whole."""
        return self.info.order is not None and bool(self._awaited)

    def tries(self) -> Counter[Tries]:
        return Counter(score.tries for score in self.instances.values() if score.scored)


def own_score(benchmark_result: object) -> OwnScore | None:
    match benchmark_result:
        case {"score": int(points) | float(points), "maxScore": int(most) | float(most)} if most > 0:
            return points, most
    return None


def agent_ms(result: Result) -> float:
    """The agent's own time, without setting up and grading, where the result tells them apart."""
    return result.elapsed_ms if result.agent_ms is None else result.agent_ms


def _next_mean(mean: float | None, count: int, value: float | None) -> float | None:
    if not count:
        return value
    return None if mean is None or value is None else mean + (value - mean) / (count + 1)
