"""`run.json`: what was planned, and what it would take to repeat it."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from pydantic import Field

from pytest_kbench.records.base import Record

FORMAT_VERSION = 1
FIXTURE_HARNESS = "custom"
"""The name of a harness that an unparametrized fixture supplies: it is unknown until a trial runs."""


def by_instance(trials: Iterable[tuple[str, int]]) -> dict[str, tuple[int, ...]]:
    """Trials in the form of `RunInfo.planned`."""
    planned: dict[str, tuple[int, ...]] = {}
    for instance_id, attempt in sorted(trials):
        planned[instance_id] = (*planned.get(instance_id, ()), attempt)
    return planned


class DatasetInfo(Record):
    name: str
    kind: Literal["sample", "official", "path"]
    size: int
    """Instances in the whole dataset, selected or not."""
    digest: str | None = None
    official: str | None = None
    """For a sample: the `--kbench-dataset` value that gives the real thing."""


class Shard(Record):
    index: int
    """From 1."""
    count: int
    whole: dict[str, tuple[int, ...]]
    """The trials of all shards, in the form of `planned`, so that a merge knows what is missing."""


class Sample(Record):
    """`--kbench-sample`: one instance drawn from each of so many strata."""

    seed: int
    stratified_by: str
    strata: tuple[tuple[str, int], ...]
    """Each instance drawn, and how many it stands for. Neighbours are alike."""

    @property
    def whole(self) -> int:
        return sum(size for _, size in self.strata)


class RunInfo(Record):
    format_version: int = 0
    """0 is the original kbench, which wrote none of the keys from `harness_name` on."""
    run_id: str
    benchmark: str
    harness: str
    harness_version: str | None = None
    model: str | None = None
    provider: str | None = None
    base_url: str | None = None
    started_at: str
    ended_at: str | None = None
    concurrency: int = 1
    benchmark_config: dict[str, Any] = Field(default_factory=dict)
    harness_config: dict[str, Any] = Field(default_factory=dict)
    harness_name: str | None = None
    """As in node ids: an adapter's own id, where `harness` says `custom-adapter`."""
    oracle: bool | None = None
    """True if the harness was given the answers."""
    dataset: DatasetInfo | None = None
    grader: dict[str, str] = Field(default_factory=dict)
    """All besides the dataset that decides a verdict: grader version, judge, simulator."""
    attempts: int = 1
    timeout_s: float | None = None
    timeout_multiplier: float = 1.0
    planned: dict[str, tuple[int, ...]] | None = None
    """The attempts of each selected instance."""
    min_pass_rates: dict[str, float] | None = None
    """Of the instances that ask for their own, over their attempts."""
    case_twins: tuple[str, ...] | None = None
    """Ids that differ from another only by letter case: their folder names end in a hash."""
    shard: Shard | None = None
    sample: Sample | None = None
    order: tuple[str, ...] | None = None
    """`--kbench-sequential`: the order in which a gate reads the instances."""
    commit: str | None = None
    """Of the user's project, with `-dirty` if tracked files were changed."""
    kbench_version: str | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    """The `--kbench-*` options that resume repeats, without secrets."""
    stopped_early: bool | None = None
    """True if `--kbench-stop-early` or `--kbench-sequential` left out the missing trials."""
    derived_from: str | None = None

    @property
    def label(self) -> str:
        """The harness and model, for people."""
        name = self.harness if self.harness_name in (None, FIXTURE_HARNESS) else self.harness_name
        return " ".join(filter(None, (name, self.model)))

    def planned_trials(self) -> Iterator[tuple[str, int]]:
        for instance_id, attempts in (self.planned or {}).items():
            for attempt in attempts:
                yield instance_id, attempt

    def identity(self) -> dict[str, object]:
        """What must be equal before the trials of two runs can make one score."""
        return {
            "benchmark": self.benchmark,
            "dataset digest": self.dataset and self.dataset.digest,
            "harness": self.harness_name or self.harness,
            "harness version": self.harness_version,
            "model": self.model,
            "grader": self.grader,
            "attempts": self.attempts,
            "timeout": self.timeout_s,
            "timeout multiplier": self.timeout_multiplier,
        }

    def caveats(self) -> list[str]:
        """Why this is no official score. Every report shows these."""
        notes = []
        if self.dataset and self.dataset.kind == "sample":
            real = self.dataset.official
            notes.append("sample dataset" + (f": --kbench-dataset={real} gives the real one" if real else ""))
        if self.oracle:
            notes.append("the oracle is given the answers: --kbench-harness=NAME runs a real agent")
        if self.options.get("replay"):
            notes.append(
                "a replay: model calls that go around the gateway are stopped only by an isolated sandbox"
            )
        if self.options.get("cache"):
            notes.append("model calls that have not changed are answered from a recording")
        if self.dataset and self.planned is not None and len(self.planned) < self.dataset.size:
            notes.append(f"{len(self.planned)} of {self.dataset.size} instances selected")
            if "limit" in self.options:
                notes.append("--kbench-limit takes the first ids: --kbench-sample=N stands for the whole")
        if sample := self.sample:
            notes.append(
                f"a random sample of {len(sample.strata)} from {sample.whole}, stratified by "
                f"{sample.stratified_by}, with seed {sample.seed}"
            )
        return notes
