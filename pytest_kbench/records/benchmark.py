"""The benchmark protocol: it lists instances, and prepares and grades one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from pytest_kbench.records.harness import Context, HarnessInfo, Mode, ModelAccess, Task, Turn
from pytest_kbench.records.outcome import Outcome, TraceEvent
from pytest_kbench.records.result import Result, Verdict
from pytest_kbench.records.run import RunInfo
from pytest_kbench.records.sandbox import Sandbox, SandboxSpec

Requirement = Literal["in_place", "nothing", "root", "image"]
"""What an instance asks of its sandbox.

`in_place`: the host itself. `nothing`: any sandbox. `root`: fixed paths such as `/app`; it declares an
image, which `auto` uses, but `bwrap` can stand in. `image`: a container.
"""


@dataclass(frozen=True, slots=True, kw_only=True)
class Instance:
    """One problem. Cheap to list: its heavy parts load when its trial runs."""

    id: str
    tags: tuple[str, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    """Such as `repo` and `difficulty`: arguments of the `kbench` marker, and groups in the summary."""
    requires: Requirement = "nothing"
    timeout_s: float | None = None
    """The agent's limit, if the instance has its own."""
    min_pass_rate: float | None = None
    """The share of its attempts that must pass, if it has its own."""
    uses_helpers: bool = True
    """False if it needs none of the dataset's `helper_models`."""
    harness_problem: Callable[[HarnessInfo], str | None] | None = field(
        default=None, repr=False, compare=False
    )
    """Says why a harness cannot take it, if so. The run is then refused before it starts."""
    data: Any = field(default=None, repr=False, compare=False)
    """The benchmark's own."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Dataset:
    name: str
    kind: Literal["sample", "official", "path"]
    instances: Sequence[Instance]
    paths: tuple[Path, ...] = ()
    """The files and folders that it is made of. Agents are kept from them."""
    digest: str | None = None
    """A pinned commit or the like. None has `paths` hashed."""
    official: str | None = None
    """For a sample: the dataset name that gives the real thing."""
    grader: Mapping[str, str] = field(default_factory=dict)
    """All else that decides a verdict: grader version, judge, simulator."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """Stored as `benchmarkConfig`."""
    harness_config: Mapping[str, Any] = field(default_factory=dict)
    """Added to `harnessConfig`."""
    helper_models: tuple[str, ...] = ()
    """The models of its judge or simulator, whose keys are checked before anything runs."""
    metrics: tuple[str, ...] | None = None
    """All that its trials can have, if that is known: a gate on another is refused before anything runs."""
    warnings: tuple[str, ...] = ()
    """What in its files is probably a mistake. Shown before the first trial."""


class Trial(Context, Protocol):
    """What a benchmark may use during one trial."""

    @property
    def instance(self) -> Instance: ...

    @property
    def attempt(self) -> int: ...

    @property
    def harness(self) -> HarnessInfo: ...

    @property
    def run_dir(self) -> Path: ...

    @property
    def agent_s(self) -> float:
        """The agent's own time so far."""

    def agent_timeout(self, default_s: float | None = None) -> float:
        """`--kbench-timeout`, else the instance's, else `default_s`, else the harness's; multiplied."""

    def agent_sandbox(self, spec: SandboxSpec) -> AbstractContextManager[Sandbox]:
        """Start the agent's sandbox, with what the harness needs and the user's options added."""

    def grader_sandbox(self, spec: SandboxSpec) -> AbstractContextManager[Sandbox]:
        """Start a fresh sandbox that the agent never sees."""

    def run_agent(self, task: Task) -> Outcome:
        """Run the harness in the open `agent_sandbox`.

        Returns if there is work to grade, also after a timeout or a crash; raises `TrialError` if not.
        """

    def step_agent(self, turn: Turn) -> Outcome:
        """Ask the harness for one action. Raises as `run_agent` does."""

    def add_trace(self, events: Iterable[TraceEvent]) -> None:
        """Add what the harness cannot know, such as a simulated user's words."""

    def keep_details(self, details: Mapping[str, Any]) -> None:
        """Add to the result's `benchmarkResult`, however the trial ends."""

    def helper_model(self, role: str, model: str) -> ModelAccess:
        """A judge's or simulator's model, from this process: recorded, but not billed to the agent."""


class Benchmark(Protocol):
    """Its factory takes the `Settings`, and raises a `UsageError` for bad input."""

    mode: Mode = "task"
    default_harness: str = "oracle"
    graded: bool = True
    repeatable: bool = True
    """False where a trial spends something scarce: it gets one attempt and is never run again."""

    def mode_for(self, harness: HarnessInfo) -> Mode:
        """For a benchmark that can use either mode."""
        return self.mode

    def load(self, dataset: str | None) -> Dataset:
        """List and validate the instances of a name or an absolute path; None is the default.

        Called on the controller first, which may download, then in every worker.
        """

    def run(self, trial: Trial) -> Verdict:
        """Prepare the instance, give it to the agent and grade the work."""

    def finish(self, run: RunInfo, results: Iterable[Result], folder: Path) -> Mapping[str, Any] | None:
        """Write the benchmark's own files for a run. What it returns is the summary's `benchmarkResult`."""
        return None

    def close(self) -> None:
        """End what it has kept running between trials. Called when pytest ends."""
        return None
