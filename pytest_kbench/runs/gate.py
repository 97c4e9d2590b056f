"""A verdict that a pull request can be gated on.

A trial that is missing or ended in an error is tried both as a pass and as a failure. The gate answers
only if the two agree, so no result of such a trial can change an answer that it has given.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_kbench.records.errors import UsageError, choices
from pytest_kbench.records.result import metric_name_problem
from pytest_kbench.records.run import RunInfo
from pytest_kbench.runs import means, sequential, statistics
from pytest_kbench.runs.baseline import baseline_for
from pytest_kbench.runs.compare import differing_conditions, some_of
from pytest_kbench.runs.listing import read_scorecard
from pytest_kbench.runs.scorecard import Score, Scorecard
from pytest_kbench.runs.statistics import Tries
from pytest_kbench.runs.store import RunDirectory

Answer = Literal["passed", "failed", "undecided"]

EXIT_CODES: dict[Answer, int] = {"passed": 0, "failed": 1, "undecided": 10}

COST, TIME = "cost_usd", "time_s"
"""The agent's own, in one trial. A gate takes them as metrics, unless the run has its own of that name."""

_MOST_NAMED = 20


@dataclass(frozen=True, slots=True)
class GateFinding:
    answer: Answer
    reason: str


@dataclass(frozen=True, slots=True)
class GateAnswer:
    """Of one run."""

    findings: Sequence[GateFinding]
    warnings: Sequence[str]

    @property
    def answer(self) -> Answer:
        return overall(finding.answer for finding in self.findings)


def overall(answers: Iterable[Answer]) -> Answer:
    """One failure decides; a pass needs them all."""
    given = set(answers)
    return "failed" if "failed" in given else "passed" if given == {"passed"} else "undecided"


def parse_bounds(option: str, entries: Iterable[str]) -> dict[str, float]:
    """Each entry is `NAME=X`. Of two for one name, the later holds."""
    bounds = {}
    for entry in entries:
        name, _, text = (part.strip() for part in entry.partition("="))
        try:
            bounds[name] = float(text)
        except ValueError:
            bounds[name] = math.nan
        if metric_name_problem(name) or not math.isfinite(bounds[name]):
            raise UsageError(
                f"{option} takes NAME=X with a finite number, such as clarity=0.8, not {entry!r}."
            )
    return bounds


class Gate:
    """`baselines` may hold several runs: each run is compared with its own."""

    def __init__(
        self,
        *,
        min_pass_rate: float | None = None,
        baselines: Sequence[Scorecard] = (),
        min_metrics: Mapping[str, float] | None = None,
        max_metrics: Mapping[str, float] | None = None,
    ) -> None:
        self._minimum = min_pass_rate
        self._baselines = baselines
        lows, highs = min_metrics or {}, max_metrics or {}
        self._bounds = {
            name: (lows.get(name, -math.inf), highs.get(name, math.inf)) for name in {**lows, **highs}
        }
        for name, (low, high) in self._bounds.items():
            if not low <= high:
                raise UsageError(f"no mean of {name} can be at least {low:g} and at most {high:g}.")

    @property
    def allows_failures(self) -> bool:
        """Whether it says how many trials may fail."""
        return self._minimum is not None or bool(self._baselines)

    def unknown_metric(self, known: Collection[str]) -> str | None:
        """What is wrong, if a bound names none of the `known` metrics."""
        name = next((name for name in self._bounds if name not in (*known, COST, TIME)), None)
        return name and _no_such_metric(name, known)

    def baseline_of(self, card: Scorecard) -> Scorecard | None:
        return self._baseline(card.info, card.instances) if self._baselines else None

    def check(self, run: RunInfo) -> None:
        """Before a run starts: refuse a baseline that cannot be compared with it."""
        if self._baselines:
            self._baseline(run, run.planned or ())

    def answer_so_far(self, card: Scorecard) -> Answer:
        """`undecided` for as long as any trial that has no verdict yet could change it."""
        return overall(finding.answer for finding in self._findings(card))

    def rule(self, run: RunDirectory) -> GateAnswer:
        card = read_scorecard(run)
        findings = self._findings(card)
        missing = sum(score.missing for score in card.instances.values())
        if overall(finding.answer for finding in findings) == "passed":
            if unread := [name for name in run.damaged if name != "summary.json"]:
                findings.append(GateFinding("undecided", f"cannot read {some_of(unread)}"))
            elif missing and not run.info.stopped_early:
                findings.append(
                    GateFinding("undecided", f"a run with missing trials ({missing}) cannot pass")
                )
        return GateAnswer(findings, self._warnings(card))

    def _findings(self, card: Scorecard) -> list[GateFinding]:
        return [
            *(self._by_pass_rate(card) if self.allows_failures else ()),
            *_by_own_minimums(card),
            *(_by_metric(card, name, *bounds) for name, bounds in self._bounds.items()),
        ]

    def _by_pass_rate(self, card: Scorecard) -> list[GateFinding]:
        baseline = self.baseline_of(card)
        if (own := card.own_score) and self._minimum is not None and not baseline:
            answer: Answer = "passed" if own[0] / own[1] >= self._minimum else "failed"
            return [GateFinding(answer, f"the score {own[0]:g}/{own[1]:g} {_against(answer, self._minimum)}")]
        if not card.graded:
            return [GateFinding("undecided", "the run is not graded, so it has no pass rate")]
        if not any(score.scored for score in card.instances.values()):
            return [GateFinding("undecided", "no trial was scored")]
        findings = [] if self._minimum is None else [_by_minimum(card.instances.values(), self._minimum)]
        return [*findings, _by_baseline(card, baseline), *_unpaired(card, baseline)] if baseline else findings

    def _baseline(self, run: RunInfo, instances: Iterable[str]) -> Scorecard:
        names = list(instances)
        baseline = baseline_for(run, names, self._baselines)
        known = baseline.scored()
        if known.keys().isdisjoint(names):
            raise UsageError(
                f"the baseline and the run have no instance in common: the baseline has {some_of(known)}, "
                f"the run {some_of(names)}."
            )
        return baseline

    def _warnings(self, card: Scorecard) -> list[str]:
        if (baseline := self.baseline_of(card)) is None:
            return []
        known = baseline.scored()
        warnings = differing_conditions(baseline.info, card.info)
        pairs = _pairs(card, baseline, unknown_pass=False)
        if absent := len(known) - len(pairs):
            warnings.append(f"{absent} of the baseline's {len(known)} instances were not run or were skipped")
        if new := len(card.instances.keys() - known.keys()):
            warnings.append(
                f"{new} of the run's {len(card.instances)} instances have no score in the baseline"
            )
        all_failing = Counter((before, (0, after[1])) for before, after in pairs)
        alpha, fewest = (statistics.ALPHA, 5) if card.info.order is None else (sequential.ALPHA, 6)
        if statistics.drop_p_value(all_failing) > alpha:
            warnings.append(
                f"this baseline cannot fail any run: that takes at least {fewest} instances that passed in it. "
                "Add instances, or gate on a minimum pass rate"
            )
        return warnings


def _by_minimum(scores: Iterable[Score], minimum: float) -> GateFinding:
    passed = scored = unknown = 0
    for score in scores:
        passed += score.passed
        scored += score.scored
        unknown += score.errors + score.missing
    worst, best = passed / (scored + unknown), (passed + unknown) / (scored + unknown)
    answer: Answer = "passed" if worst >= minimum else "failed" if best < minimum else "undecided"
    reason = f"{passed} of {scored} passed" + (f" ({100 * passed / scored:.4g}%)" if scored else "")
    if answer == "undecided":
        return GateFinding(
            answer, f"{reason}; {_unknown(unknown)} could put it either side of {100 * minimum:g}%"
        )
    if unknown:
        edge = f"at least {100 * worst:.4g}%" if answer == "passed" else f"at most {100 * best:.4g}%"
        reason += f", or {edge} with {_unknown(unknown)}"
    return GateFinding(answer, f"{reason}, which {_against(answer, minimum)}")


def allowed_failures(run: RunInfo, id: str) -> int:
    """How many attempts at an instance may fail by its own minimum, if none is skipped."""
    minimum = (run.min_pass_rates or {}).get(id, 1)
    attempts = len((run.shard.whole if run.shard else run.planned or {}).get(id, ()))
    return sum(passed / attempts >= minimum for passed in range(attempts))


def _by_own_minimums(card: Scorecard) -> list[GateFinding]:
    """In a shard, an instance with attempts elsewhere fails only if those cannot save it."""
    info, unmet, met = card.info, [], []
    for id, minimum in sorted((info.min_pass_rates or {}).items()):
        score = card.instances.get(id, Score())
        is_split = info.shard and info.shard.whole.get(id) != (info.planned or {}).get(id)
        if not score.scored + score.errors + score.missing:
            met.append(f"{id} (skipped)")
        elif is_split and score.scored - score.passed <= allowed_failures(info, id):
            met.append(f"{id} ({score.passed}/{score.scored} in this shard)")
        elif (found := _by_minimum([score], minimum)).answer == "passed":
            met.append(f"{id} ({score.passed}/{score.scored}, needs {100 * minimum:g}%)")
        else:
            unmet.append(GateFinding(found.answer, f"{id}: {found.reason}"))
    if rest := unmet[_MOST_NAMED:]:
        more = GateFinding(overall(f.answer for f in rest), f"{len(rest)} more with a minimum of their own")
        return [*unmet[:_MOST_NAMED], more]
    return unmet or [GateFinding("passed", f"none is below its own minimum: {some_of(met)}")] * bool(met)


def _by_metric(card: Scorecard, name: str, low: float, high: float) -> GateFinding:
    """A metric has no worst value to try for a trial in error, so the gate waits for it."""
    scores = [score for score in card.instances.values() if score.scored]
    scored = sum(score.scored for score in scores)
    if unknown := sum(score.errors + score.missing for score in card.instances.values()):
        return GateFinding("undecided", f"the mean of {name} is unknown without {_unknown(unknown)}")
    if not scores:
        return GateFinding("undecided", f"no trial was scored, so {name} has no mean")
    values = [value for score in scores for value in score.metrics.get(name, ())]
    # An instance that passes without the metric does not measure it.
    measuring = [score for score in scores if values and (name in score.metrics or not score.passed)]
    cut_short = sum(name not in had for score in measuring for had in score.cut_short)
    if not values and name == TIME:
        values = [(score.agent_ms or 0) / 1000 for score in scores for _ in range(score.scored)]
    elif not values and name == COST:
        if unpriced := [id for id, score in card.scored().items() if score.cost_usd is None]:
            return GateFinding(
                "undecided", f"the cost is unknown for {some_of(unpriced)}: no usage or no price"
            )
        values = [score.cost_usd or 0 for score in scores for _ in range(score.scored)]
    elif not values:
        return GateFinding("failed", _no_such_metric(name, card.metrics()))

    def is_within(mean: float) -> bool:
        return low <= mean <= high or any(math.isclose(mean, end, rel_tol=1e-12) for end in (low, high))

    mean = means.mean(values)
    shown = next(
        text for digits in range(4, 18) if is_within(float(text := f"{mean:.{digits}g}")) == is_within(mean)
    )
    reason = f"the mean of {name} is {shown} in {len(values)} of {scored} trials"
    reason += f" ({scored - len(values)} lacking it)" * (len(values) < scored)
    if not is_within(mean):
        beyond = f"below the minimum of {low:g}" if mean < low else f"above the maximum of {high:g}"
        return GateFinding("failed", f"{reason}, which is {beyond}")
    is_share = means.is_share(values)
    ends = (0.0, 1.0) if is_share else (min(values), max(values))
    if (cut_short > len(values) and not is_share) or not all(
        is_within(means.mean(values + [end] * cut_short)) for end in ends
    ):
        return GateFinding(
            "undecided",
            f"{reason}, but {cut_short} failed without it and could change the answer. Measure before you assert",
        )
    limits = (
        f"{word} of {end:g}" for word, end in (("minimum", low), ("maximum", high)) if math.isfinite(end)
    )
    return GateFinding("passed", f"{reason}, which meets the {' and the '.join(limits)}")


def _no_such_metric(name: str, known: Iterable[str]) -> str:
    return f"no trial has a metric {name!r}. {choices(name, dict.fromkeys([*known, COST, TIME]))}"


def _by_baseline(card: Scorecard, baseline: Scorecard) -> GateFinding:
    known = baseline.scored()
    common = {name: score for name, score in card.instances.items() if name in known}
    seen = Counter((known[name].tries, score.tries) for name, score in common.items() if score.scored)
    if not seen:
        return GateFinding("undecided", "no instance of the baseline was scored")
    unknown = sum(score.errors + score.missing for score in common.values())
    broken = [
        name
        for name, score in sorted(common.items())
        if score.passed * known[name].scored < known[name].passed * score.scored
    ]
    change = (
        f"{100 * statistics.mean_difference(seen):+z.1f} points from the baseline, with {len(broken)} of "
        f"{seen.total()} instances worse" + f" ({some_of(broken)})" * bool(broken)
    )
    if card.info.order is not None:
        return _in_sequence(card, baseline, change)
    worst = statistics.drop_p_value(Counter(_pairs(card, baseline, unknown_pass=False)))
    best = statistics.drop_p_value(Counter(_pairs(card, baseline, unknown_pass=True))) if unknown else worst
    whatever = f", whatever {_unknown(unknown)} would give" if unknown else ""
    if worst > statistics.ALPHA:
        p_value = statistics.p_text(worst, "≥" if unknown else "=")
        return GateFinding("passed", f"{change}: no regression beyond noise ({p_value}{whatever})")
    if best <= statistics.ALPHA:
        p_value = statistics.p_text(best, "≤" if unknown else "=")
        return GateFinding(
            "failed", f"{change}: a regression that noise does not explain ({p_value}{whatever})"
        )
    return GateFinding("undecided", f"{change}; {_unknown(unknown)} could decide whether it is a regression")


def _in_sequence(card: Scorecard, baseline: Scorecard, change: str) -> GateFinding:
    def stop(unknown_pass: bool) -> sequential.Stop:
        pairs = _pairs(card, baseline, unknown_pass=unknown_pass)
        return sequential.stop_of(pairs, card.info.attempts, pass_early=card.ended_early)

    if (worst := stop(unknown_pass=False)).why != "drop":
        if worst.p_value is not None:
            return GateFinding(
                "passed", f"{change}: no regression beyond noise ({statistics.p_text(worst.p_value, '≥')})"
            )
        missed = (
            f"up to {sequential.MISSED:.0%} of drops in which {sequential.BREAKS:.0%} of the changes are breaks, "
            "more of the smaller ones"
            if worst.why == "balanced"
            else f"a drop of under {100 * sequential.STEADY_DROP:g} points"
        )
        left = sum(bool(score.missing) for score in card.instances.values())
        return GateFinding(
            "passed",
            f"{change}: no drop seen in the first {worst.instances}. This could miss {missed}, and any drop "
            f"that lies only in the {left} instances not run",
        )
    if stop(unknown_pass=True).why == "drop":
        return GateFinding("failed", f"{change}: a regression that noise does not explain")
    return GateFinding(
        "undecided", f"{change}; errored or missing trials could decide whether it is a regression"
    )


def _unpaired(card: Scorecard, baseline: Scorecard) -> list[GateFinding]:
    """The paired test cannot count these as failures, so a pass would say nothing of them."""
    known = baseline.scored()
    names = [
        name for name, score in card.instances.items() if score.errors + score.missing and name not in known
    ]
    reason = f"errored, unrecorded or missing, and not in the baseline: {some_of(names)}"
    return [GateFinding("undecided", reason)] if names else []


def _pairs(card: Scorecard, baseline: Scorecard, *, unknown_pass: bool) -> list[tuple[Tries, Tries]]:
    pairs = []
    for name in card.info.order or card.instances:
        before, after = baseline.instances.get(name), card.instances.get(name)
        if before and before.scored and after and (tried := after.scored + after.errors + after.missing):
            pairs.append((before.tries, (after.passed + (tried - after.scored) * unknown_pass, tried)))
    return pairs


def _unknown(trials: int) -> str:
    return f"the {trials} errored or missing trials" if trials > 1 else "the errored or missing trial"


def _against(answer: Answer, minimum: float) -> str:
    return f"{'meets' if answer == 'passed' else 'is below'} the minimum of {100 * minimum:g}%"
