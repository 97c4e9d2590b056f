"""A benchmark's verdict, and the stored result of a trial."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field

from pytest_kbench.records.base import Record
from pytest_kbench.records.outcome import ErrorInfo, Usage
from pytest_kbench.records.status import SCORED, Status


class Flag(Record):
    """Something that a person should look at before trusting a result."""

    kind: str
    detail: str


class CheckResult(Record):
    check: str
    passed: bool
    detail: str = ""
    description: str | None = None
    """What the scenario says of it."""
    scores: dict[str, float] = Field(default_factory=dict)
    diagnostics: dict[str, Any] = Field(default_factory=dict)


class Opinion(Record):
    """What the judge's verdicts and ratings share."""

    criterion: str | None = None
    reasoning: str = ""
    evidence: tuple[str, ...] = ()
    evidence_cut: bool | None = None
    """True if the judge did not see the whole record."""
    model: str | None = None
    usage: Usage | None = None


class Judgement(Opinion):
    verdict: Literal["pass", "fail", "uncertain"]


class Rating(Opinion):
    name: str
    score: float
    """From 0 to 1. It is also the metric `name`."""


def metric_name_problem(name: object) -> str | None:
    """A gate is written `NAME=X`, so a name holds no `=`."""
    if isinstance(name, str) and name == name.strip() and name.isprintable() and name and "=" not in name:
        return None
    return f"{name!r} cannot name a metric. Give one line of text with no `=`, such as 'clarity'."


LARGEST_METRIC = 1e100
"""Beyond it, a variance could overflow."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Verdict:
    """What a benchmark found. Grading that could not be done is a `TrialError` instead."""

    passed: bool
    reason: str = ""
    """Why it failed, in a few lines for the terminal."""
    failure_kind: str | None = None
    """A short word that groups failures, such as `target_failure` or `regression`."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Stored as `benchmarkResult`."""
    patch: str | None = None
    checks: tuple[CheckResult, ...] = ()
    judge: Judgement | None = None
    judgements: tuple[Judgement, ...] = ()
    ratings: tuple[Rating, ...] = ()
    metrics: Mapping[str, float] = field(default_factory=dict)


class FileRef(Record):
    """A file of a trial. `path` is absolute; `relative_path`, from the run directory, survives a move."""

    kind: str
    path: str
    relative_path: str | None = None
    id: str | None = None
    content_type: str | None = None
    description: str | None = None


class Result(Record):
    """`result.json`: the truth about one trial."""

    benchmark: str
    harness: str
    instance_id: str
    attempt: int = 1
    ok: bool
    status: Status
    graded: bool = False
    """False where `ok` means only that the harness finished, as in all runs of the original kbench."""
    agent_status: Status | None = None
    """How the agent itself ended; its work may pass even after a timeout or a crash."""
    failure_kind: str | None = None
    reason: str | None = None
    model: str | None = None
    sandbox: str | None = None
    isolation: str | None = None
    started_at: str
    ended_at: str
    elapsed_ms: int | float
    """The whole trial."""
    agent_ms: int | None = None
    """Without `wait_ms`."""
    wait_ms: int | None = None
    """How long the gateway kept the agent waiting, for rate limits and retries."""
    retries: int | None = None
    """How often an error made this trial run again."""
    task: str | None = None
    """The agent's instruction, where no trace holds it."""
    final_text: str | None = None
    action: str | None = None
    patch: str | None = None
    usage: Usage | None = None
    model_calls: int | None = None
    cached_calls: int | None = None
    """How many of them a recording answered."""
    cached_cost_usd: float | None = None
    """The part of the usage's cost that was not spent, since a recording answered."""
    models: dict[str, int] | None = None
    """Calls by the name of the model that the agent asked for."""
    divergence: str | None = None
    """A digest that is the same for all trials that left their recordings in the same way."""
    tool_calls: dict[str, int] | None = None
    """Calls by tool name."""
    tags: tuple[str, ...] | None = None
    labels: dict[str, str] | None = None
    """The instance's `repo`, `difficulty` and the like."""
    checks: tuple[CheckResult, ...] | None = None
    judge: Judgement | None = None
    """The last verdict."""
    judgements: tuple[Judgement, ...] | None = None
    """Every verdict of a Python test, in order."""
    ratings: tuple[Rating, ...] | None = None
    metrics: dict[str, float] | None = None
    integrity: tuple[Flag, ...] = ()
    benchmark_result: Any = None
    trace: tuple[FileRef, ...] | None = None
    artifacts: tuple[FileRef, ...] | None = None
    error: ErrorInfo | None = None

    @property
    def scored(self) -> bool:
        return self.status in SCORED

    @property
    def key(self) -> tuple[str, int]:
        return self.instance_id, self.attempt
