"""`summary.json`, key for key. An unknown figure is `None`, never 0."""

from typing import Any, NotRequired, TypedDict

from pytest_kbench.records.status import Status


class Spread(TypedDict):
    """Of one figure, over the scored trials that know it."""

    trials: int
    total: float
    mean: float
    p50: float
    p95: float


class MetricMean(TypedDict):
    """Of one metric, over the scored trials that have it."""

    mean: float
    interval: list[float] | None
    """95%: low, high. None if the values show no spread between instances, and have no known scale."""
    min: float
    max: float
    trials: int
    instances: int
    lacking: int
    """Scored trials that do not have it."""


class GroupRate(TypedDict):
    passed: int
    scored: int
    passRate: float
    interval: list[float]


class FlakyInstance(TypedDict):
    instanceId: str
    passed: int
    scored: int


class FailureCause(TypedDict):
    status: Status
    kind: str | None
    count: int
    examples: list[str]


class TrialFlag(TypedDict):
    instanceId: str
    attempt: int
    kind: str
    detail: str


class Rates(TypedDict):
    passRate: float | None
    interval: list[float] | None
    """95%: low, high."""
    passAtK: dict[str, float]
    passHatK: dict[str, float]
    instancesAtK: dict[str, int]
    estimatedPassHatK: dict[str, float]


class Spending(TypedDict):
    perTrial: dict[str, Spread | None]
    knownCostUsd: float | None
    unpricedTrials: int
    costUsd: float | None
    """Known only if each trial's is."""
    costPerResolvedUsd: float | None
    cacheHitRate: float | None
    toolCalls: dict[str, int]
    models: dict[str, int]
    """The agent's calls, by the model that it asked for."""
    otherModels: list[str]
    """Those of them that are not the run's own."""
    liveCalls: int
    cachedCalls: int
    cachedCostUsd: float
    """The part of the cost that was not spent, since a recording answered."""
    waitMs: int
    """How long the gateway kept agents waiting, for rate limits and retries."""


class Estimate(TypedDict):
    """The pass rate of all that a sample was drawn from."""

    instances: int
    passRate: float
    interval: list[float]


class Summary(Rates, Spending):
    """The figures of a run."""

    formatVersion: int
    runId: str
    total: int
    """Trials with a result."""
    passed: int
    unresolved: int
    errored: int
    """As the original kbench counts: neither `ok` nor `unresolved`. `errors` is our count."""
    accuracy: float
    """As the original kbench counts: `passed` of `total`. `passRate` is our figure."""
    byStatus: dict[Status, int]
    planned: int
    scored: int
    errors: int
    skipped: int
    missing: int
    retries: int
    instances: int
    graded: bool
    endedEarly: bool
    """A sequential run that lacks trials. It ran the doubtful instances first, so it has no rates."""
    estimate: Estimate | None
    metrics: dict[str, MetricMean]
    costInterval: list[float] | None
    """95%, of a scored trial's mean cost. None unless each one's is known, and they differ."""
    flaky: list[FlakyInstance]
    groups: dict[str, dict[str, GroupRate]]
    """By label, then by its value."""
    failures: list[FailureCause]
    integrity: list[TrialFlag]
    benchmarkResult: NotRequired[dict[str, Any]]
    """The benchmark's own figures: the one part that the results cannot give again."""
