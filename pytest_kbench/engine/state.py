"""What one pytest process knows about the evals that it was asked for."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_kbench.engine import private
from pytest_kbench.engine.catalog import Catalog, Placement
from pytest_kbench.gateway.models import Models
from pytest_kbench.providers.access import dotenv_variables
from pytest_kbench.records.base import timestamp
from pytest_kbench.records.benchmark import Dataset, Instance
from pytest_kbench.records.errors import KbenchError, TrialError, UsageError
from pytest_kbench.records.run import Sample
from pytest_kbench.records.settings import Settings
from pytest_kbench.runs.history import pass_rates, read_history
from pytest_kbench.runs.scorecard import Scorecard
from pytest_kbench.runs.selection import draw_sample, select
from pytest_kbench.runs.store import DEFAULT_RUNS, trial_path
from pytest_kbench.system.files import cache_dir, samples_dir
from pytest_kbench.system.secrets import Redactor, secrets_in

PYTHON = "python"
"""The benchmark of ordinary tests that take `kbench_harness`."""


class RunKey(NamedTuple):
    benchmark: str
    harness: str
    model: str | None


@dataclass
class PlannedRun:
    key: RunKey
    harness: str | None
    """What the catalog takes for it. None if a fixture supplies it, so that only a worker can know."""
    own_fixtures: list[str]
    """Our fixtures that the project overrides."""
    size: int = 0
    """Instances before `-k` and the like."""
    folder: str = ""
    case_twins: Sequence[str] = ()
    unsharded: Mapping[str, Sequence[int]] = field(default_factory=dict)
    trials: dict[str, tuple[str, int]] = field(default_factory=dict)
    """Instance id and attempt, by node id."""
    min_pass_rates: dict[str, float] = field(default_factory=dict)
    sample: dict[str, Any] | None = None
    order: Sequence[str] | None = None
    """Of the instances, for a sequential gate."""

    def places(self) -> dict[str, int]:
        """By node id: where each trial comes in `order`."""
        places = {id: place for place, id in enumerate(self.order or ())}
        return {node: places[id] for node, (id, _) in self.trials.items()}


@dataclass
class Plan:
    runs: list[PlannedRun] = field(default_factory=list)
    problem: str | None = None
    """A usage error found while collecting."""
    ordinary_tests: int = 0

    def to_json(self) -> str:
        runs = [{f.name: getattr(run, f.name) for f in dataclasses.fields(run)} for run in self.runs]
        return json.dumps([runs, self.problem, self.ordinary_tests])

    @classmethod
    def from_json(cls, text: str) -> "Plan":
        runs, problem, ordinary_tests = json.loads(text)
        for run in runs:
            run["key"] = RunKey(*run["key"])
            run["trials"] = {node: tuple(trial) for node, trial in run["trials"].items()}
        return cls([PlannedRun(**run) for run in runs], problem, ordinary_tests)


@dataclass(frozen=True, slots=True)
class PlannedTrial:
    """An item's place in a run."""

    run: PlannedRun
    instance: Instance
    attempt: int

    @property
    def folder(self) -> Path:
        return Path(self.run.folder, trial_path(self.instance.id, self.attempt, self.run.case_twins))


PLANNED: pytest.StashKey[PlannedTrial] = pytest.StashKey()


@contextlib.contextmanager
def usage_errors() -> Iterator[None]:
    """Where our errors become pytest's: one message, exit code 4."""
    try:
        yield
    except KbenchError as error:
        raise pytest.UsageError(str(error)) from None


class Engine:
    def __init__(
        self,
        config: pytest.Config,
        settings: Settings,
        given: Mapping[str, Any],
        node_ids: Sequence[str],
        started: float,
    ) -> None:
        self.config = config
        self.settings = settings
        self.given = given
        self.node_ids = node_ids
        """Trials that were named as arguments."""
        self.is_worker = bool(private.worker_input(config))
        self.models = Models(settings)
        self.catalog = Catalog(config, settings, self.models.standing_env)
        self.placement = Placement(self.catalog, settings)
        self.started_at = timestamp(datetime.fromtimestamp(started, UTC))
        folder = settings.resume or settings.run_dir
        stamp = self.started_at.replace(":", "-").replace(".", "-")
        self.run_id = settings.run_id or (folder.name if folder else f"run-{stamp}")
        self.folder = folder or config.invocation_params.dir / DEFAULT_RUNS / self.run_id
        """Holds the run, or a subfolder for each of several."""
        self.remaining: dict[RunKey, tuple[str, set[tuple[str, int]]]] | None = None
        """On resume: each run's folder, and the trials left to do."""
        self.plan = Plan()
        self.pace_note: str | None = None
        """Why `--kbench-concurrency` does not work by forking here."""
        self.run_locks = contextlib.ExitStack()
        config.add_cleanup(self.run_locks.close)
        self.history: list[Scorecard] = []
        self.samples: dict[str, Sample] = {}
        """By benchmark."""
        self.checked_late: set[tuple[str, str | None, str]] = set()
        self.unready: TrialError | None = None
        """What preflight found missing for an ungraded run, which records it as its result."""
        self.redactor = Redactor()
        sources = [os.environ, settings.env, {"URL": settings.base_url or ""}]
        with contextlib.suppress(UsageError):  # whatever needs the file refuses it
            sources.append(dotenv_variables(settings))
        for variables in sources:
            self.redactor.add_environment(variables)
            self.redactor.add(variables.get(settings.api_key_env or "", ""))
        for secret in secrets_in(settings.options, guess=False):
            self.redactor.add(secret)

    @property
    def in_flight(self) -> int:
        """How many trials the whole session runs at once."""
        return (len(self.config.getoption("tx", None) or ()) or 1) * self.settings.concurrency

    @functools.cached_property
    def datasets(self) -> dict[str, Dataset]:
        return {
            name: self.catalog.benchmark(name).load(self.settings.dataset)
            for name in self.settings.benchmarks
        }

    @functools.cached_property
    def selected(self) -> dict[str, Sequence[Instance]]:
        return self.select(self.datasets) if self.datasets else {}

    def select(self, datasets: Mapping[str, Dataset]) -> dict[str, Sequence[Instance]]:
        settings, selected = self.settings, select(datasets, self.settings)
        if settings.resume:  # what is left of the run was drawn when it began
            return selected
        ids = dict.fromkeys(instance.id for dataset in datasets.values() for instance in dataset.instances)
        self.history = read_history(settings.history, ids)
        for name, instances in selected.items():
            if settings.sample:
                rates = pass_rates(self.history, [instance.id for instance in instances])
                self.samples[name] = draw_sample(instances, settings.sample, settings.seed, rates)
                drawn = dict(self.samples[name].strata)
                selected[name] = [instance for instance in instances if instance.id in drawn]
        return selected

    @functools.cached_property
    def private_paths(self) -> tuple[Path, ...]:
        """Where an agent could find answers."""
        paths = [path for dataset in self.datasets.values() for path in dataset.paths]
        paths += [self.folder, self.settings.root / ".kbench", samples_dir(), cache_dir() / "datasets"]
        paths += self.settings.history
        paths += filter(
            None, (self.settings.record, self.settings.replay, self.settings.cache, self.settings.baseline)
        )
        return tuple(dict.fromkeys(path.resolve() for path in paths))

    def planned(self, item: pytest.Item) -> PlannedTrial:
        if PLANNED not in item.stash:
            raise UsageError(f"{item.nodeid} is not a trial: it does not take the kbench_harness fixture.")
        return item.stash[PLANNED]


ENGINE: pytest.StashKey[Engine] = pytest.StashKey()
