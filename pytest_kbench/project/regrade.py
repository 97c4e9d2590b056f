"""Grading a stored run again, without the agent. This is also the pytest plugin that sets that session up."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from pytest_kbench.benchmarks.scenarios.suite import find_scenarios
from pytest_kbench.checks.judge import judge_from_variables
from pytest_kbench.engine.state import ENGINE, PLANNED, usage_errors
from pytest_kbench.harnesses.stored import Stored
from pytest_kbench.project.launch import Launched, TrialOptions, launch, without_defaults
from pytest_kbench.records.base import id_stamp
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.result import Result
from pytest_kbench.records.run import RunInfo
from pytest_kbench.records.settings import Settings
from pytest_kbench.records.status import SCORED
from pytest_kbench.runs.listing import Reference, find_runs
from pytest_kbench.runs.store import DEFAULT_RUNS, RunDirectory

CONCURRENT_VERDICTS = 10
_HARNESS = "stored"
_REPEATED = ("sandbox", "mount", "timeout_multiplier")
# The project's defaults for these are about running its agent.
_CLEARED = (
    *("model", "instance", "exclude", "limit", "shard", "network", "run_id", "resume"),
    *("min_metric", "max_metric"),
    *("min_pass_rate", "baseline", "stop_early", "sequential", "sample", "history"),
)


@dataclass(frozen=True)
class Regraded:
    run: RunDirectory
    launched: Launched
    changed: list[tuple[Result, Result]]
    """Before and after, for each trial whose status is another."""
    left_out: dict[str, str]
    """Instances, with the reason."""

    def to_json(self) -> dict[str, Any]:
        changed = [
            {"instanceId": new.instance_id, "attempt": new.attempt, "before": old.status, "after": new.status}
            for old, new in self.changed
        ]
        return {"runDir": str(self.run.path), "changed": changed, "leftOut": self.left_out}


def source_run(reference: Reference | None, *, preferred: str | None = None) -> RunDirectory:
    """The named run or the latest. Among the runs of one session, that of the `preferred` benchmark."""
    every = find_runs(reference)
    run, *others = [run for run in every if run.info.benchmark == preferred] or every
    if others:
        raise UsageError(f"{run.path.parent} holds {len(others) + 1} runs. Name one, such as {run.path}.")
    if run.info.benchmark == "python":
        raise UsageError(f"{run.path} is a run of Python tests, which run their agent. Use --kbench-replay.")
    if not any(result.graded and result.agent_status in SCORED for result in run.results()):
        raise UsageError(f"{run.path} holds no work to grade. Run the agent again.")
    return run


def regrade(
    source: RunDirectory, options: TrialOptions, pytest_args: Sequence[str], *, name: str, quiet: bool
) -> Regraded:
    """Write a new run, by default `name-<time>`. `options` go before the source's own."""
    info = source.info
    repeated = {key: info.options.get(key) for key in _REPEATED} | {
        "benchmark": info.benchmark,
        "harness": _HARNESS,
        "model": info.model,
        "attempts": max(attempt for _, attempt in info.planned_trials()),
        "run_dir": DEFAULT_RUNS / f"{name}-{id_stamp()}",
    }
    if info.benchmark == "scenarios":  # nothing is run
        repeated |= {"sandbox": "local", "mount": None}
    extra = ["-p", __name__, f"--regrade={source.path}", "-q", "--tb=no", "-rN", *without_defaults(*_CLEARED)]
    given = {key: value for key, value in options.items() if value}
    watch = _LeftOut()
    launched = launch(repeated | given, [*extra, *pytest_args], plugins=[watch], quiet=quiet)
    if launched.folder is None:
        raise UsageError(f"pytest graded nothing.\n{launched.output}".strip())
    new, old = RunDirectory.open(launched.folder), {result.key: result for result in source.results()}
    changed = [(old[after.key], after) for after in new.results() if after.status != old[after.key].status]
    return Regraded(new, launched, changed, watch.reasons)


class _LeftOut:
    reasons: dict[str, str]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self.reasons = _stored(session.config).left_out


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--regrade", metavar="RUN", help="the run whose work is graded again")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    """The source's dataset and settings apply, where the project and the command line give no other."""
    source, option = RunDirectory.open(config.option.regrade), config.option
    config.pluginmanager.register(_SourceRun(source))
    with usage_errors():
        option.kbench_dataset = option.kbench_dataset or _dataset_of(source.info, config.rootpath)
        stored = _settings_of(source.info, config.rootpath)
    option.kbench_option = [*stored, *(config.getini("kbench_option") or ()), *(option.kbench_option or ())]
    # A judge mostly waits. Under a cap, each call in flight could pass it.
    chosen = (getattr(option, key) or config.getini(key) for key in ("kbench_concurrency", "kbench_max_cost"))
    if "judge" in source.info.grader and not any(chosen):
        option.kbench_concurrency = str(CONCURRENT_VERDICTS)


def _dataset_of(info: RunInfo, root: Path) -> str:
    if info.dataset and info.dataset.kind == "sample":
        return "sample"
    if info.benchmark != "scenarios":
        return str(info.options.get("dataset", ""))
    # The name is relative to the project, so a run from another checkout is graded by this one's files.
    named = info.dataset and root / info.dataset.name
    if found := named if named and named.exists() else find_scenarios(root):
        return str(found)
    raise UsageError("the run's scenarios are not in this project. Name them with --scenarios=PATH.")


def _settings_of(info: RunInfo, root: Path) -> list[str]:
    """The run's `--kbench-option`s, with its own judge unless a variable names another."""
    settings = [one for one in info.options.get("option", ()) if not one.startswith("judge.model=")]
    if "judge" in info.grader and not judge_from_variables(Settings(root=root)):
        settings.append(f"judge.model={info.grader['judge']}")
    return settings


class _SourceRun:
    def __init__(self, source: RunDirectory) -> None:
        self._source = source

    def pytest_kbench_harnesses(self) -> Mapping[str, Any]:
        return {_HARNESS: functools.partial(Stored, source=self._source)}

    @pytest.hookimpl(tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """A mark wins over a project's override of the fixture, which would run its agent."""
        for fixture, value in (("kbench_harness", _HARNESS), ("kbench_model", self._source.info.model)):
            if value and fixture in metafunc.fixturenames:
                metafunc.definition.add_marker(pytest.mark.parametrize(fixture, [value]))

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        engine, name = session.config.stash[ENGINE], self._source.info.benchmark
        with usage_errors():
            _stored(session.config).match(engine.catalog.benchmark(name), engine.datasets[name])

    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        stored = _stored(config)
        wanted = {key for key in stored.results if key[0] not in stored.left_out}
        slots = ((item, item.stash.get(PLANNED, None)) for item in items)
        items[:] = [item for item, slot in slots if slot and (slot.instance.id, slot.attempt) in wanted]


def _stored(config: pytest.Config) -> Stored:
    harness = config.stash[ENGINE].catalog.harness(_HARNESS)
    assert isinstance(harness, Stored)
    return harness
