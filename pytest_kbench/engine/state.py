"""What one pytest process knows about the evals that it was asked for."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_kbench.engine.catalog import Catalog
from pytest_kbench.engine.placement import Placement
from pytest_kbench.engine.plan import Plan, PlannedRun, RunKey
from pytest_kbench.gateway.models import Models
from pytest_kbench.plugin import STARTED
from pytest_kbench.providers.access import dotenv_variables
from pytest_kbench.records.base import timestamp
from pytest_kbench.records.benchmark import Dataset, Instance
from pytest_kbench.records.errors import KbenchError, TrialError, UsageError
from pytest_kbench.records.settings import Settings
from pytest_kbench.runs.selection import select
from pytest_kbench.runs.store import DEFAULT_RUNS, trial_path
from pytest_kbench.system.files import cache_dir, samples_dir
from pytest_kbench.system.secrets import Redactor, secrets_in

if TYPE_CHECKING:
    from pytest_kbench.engine.python_tests import PythonTrial
    from pytest_kbench.engine.recorder import Recorder


@dataclass(frozen=True, slots=True)
class Slot:
    """An item's place in a run."""

    run: PlannedRun
    instance: Instance
    attempt: int

    @property
    def folder(self) -> Path:
        return Path(self.run.folder, trial_path(self.instance.id, self.attempt, self.run.case_twins))


SLOT: pytest.StashKey[Slot] = pytest.StashKey()


@contextlib.contextmanager
def usage_errors() -> Iterator[None]:
    """Where our errors become pytest's: one message, exit code 4."""
    try:
        yield
    except KbenchError as error:
        raise pytest.UsageError(str(error)) from None


class Engine:
    def __init__(
        self, config: pytest.Config, settings: Settings, given: Mapping[str, Any], node_ids: Sequence[str]
    ) -> None:
        self.config = config
        self.settings = settings
        self.given = given
        self.node_ids = node_ids
        """Trials that were named as arguments."""
        self.is_worker = hasattr(config, "workerinput")
        self.catalog = Catalog(config, settings)
        self.placement = Placement(self.catalog, settings)
        self.models = Models(settings)
        self.started_at = timestamp(datetime.fromtimestamp(config.stash[STARTED], UTC))
        folder = settings.resume or settings.run_dir
        stamp = self.started_at.replace(":", "-").replace(".", "-")
        self.run_id = settings.run_id or (folder.name if folder else f"run-{stamp}")
        self.folder = folder or config.invocation_params.dir / DEFAULT_RUNS / self.run_id
        """Holds the run, or a subfolder for each of several."""
        self.remaining: dict[RunKey, tuple[str, set[tuple[str, int]]]] | None = None
        """On resume: each run's folder, and the trials left to do."""
        self.own_fixtures: dict[str, list[str]] = {}
        """For each test function that makes trials, by node id: our fixtures that the project overrides."""
        self.plan = Plan()
        self.checked_late: set[tuple[str, str | None, str]] = set()
        self.unready: TrialError | None = None
        """What preflight found missing for an ungraded run, which records it as its result."""
        self.recorder: Recorder | None = None
        self.python_trial: PythonTrial | None = None
        self.redactor = Redactor()
        sources = [os.environ, settings.env, {"URL": settings.base_url or ""}]
        with contextlib.suppress(UsageError):  # whatever needs the file refuses it
            sources.append(dotenv_variables(settings))
        for variables in sources:
            self.redactor.add_environment(variables)
            self.redactor.add(variables.get(settings.api_key_env or "", ""))
        for secret in secrets_in(settings.options, guess=False):
            self.redactor.add(secret)

    @functools.cached_property
    def datasets(self) -> dict[str, Dataset]:
        return {
            name: self.catalog.benchmark(name).load(self.settings.dataset)
            for name in self.settings.benchmarks
        }

    @functools.cached_property
    def selected(self) -> dict[str, Sequence[Instance]]:
        return select(self.datasets, self.settings)

    @functools.cached_property
    def private_paths(self) -> tuple[Path, ...]:
        """Where an agent could find answers."""
        paths = [path for dataset in self.datasets.values() for path in dataset.paths]
        paths += [self.folder, self.settings.root / ".kbench", samples_dir(), cache_dir() / "datasets"]
        paths += filter(None, (self.settings.record, self.settings.replay, self.settings.baseline))
        return tuple(dict.fromkeys(path.resolve() for path in paths))

    def slot(self, item: pytest.Item) -> Slot:
        if SLOT not in item.stash:
            raise UsageError(f"{item.nodeid} is not a trial: it does not take the kbench_harness fixture.")
        return item.stash[SLOT]
