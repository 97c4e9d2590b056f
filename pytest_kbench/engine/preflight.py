"""The checks before any trial, which end in each run's `run.json`."""

import os
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytest_kbench
from pytest_kbench.engine.catalog import UnfitSandbox
from pytest_kbench.engine.config import repeatable_options
from pytest_kbench.engine.state import PYTHON, Engine, PlannedRun
from pytest_kbench.harnesses.stored import Stored
from pytest_kbench.records.benchmark import Dataset, Instance, Requirement
from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.harness import Harness, HarnessInfo, Mode, SetsUp, SetupPlace
from pytest_kbench.records.run import FORMAT_VERSION, DatasetInfo, RunInfo, Shard, by_instance
from pytest_kbench.records.sandbox import SandboxProvider
from pytest_kbench.system.files import digest_paths
from pytest_kbench.system.secrets import without_password


class Preflight:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._datasets: dict[str, DatasetInfo] = {}
        self._versions: dict[tuple[str, str], str | None] = {}
        self._commit = _commit_of(engine.settings.root)
        self.sandboxes: dict[str, list[SandboxProvider]] = {}
        """By run folder."""

    def describe(self, run: PlannedRun) -> RunInfo:
        """Check all that the run needs. A problem is a `UsageError`."""
        engine, settings = self._engine, self._engine.settings
        dataset = engine.datasets.get(run.key.benchmark)
        harness = engine.catalog.harness(run.harness) if run.harness else None
        version = self._check(run, harness, dataset) if harness else None
        folder = Path(run.folder)
        model = run.key.model
        base_url = settings.base_url and without_password(settings.base_url)
        flags = {"baseUrl": base_url, "apiKeyEnv": settings.api_key_env, "configMode": settings.config_mode}
        helpers = {"judge": "judge.model", "judgeBudget": "judge.budget", "simulator": "simulator.model"}
        grader = {name: settings.options[key] for name, key in helpers.items() if settings.options.get(key)}
        info = RunInfo(
            format_version=FORMAT_VERSION,
            run_id=engine.run_id if folder == engine.folder else f"{engine.run_id}-{folder.name}",
            benchmark=run.key.benchmark,
            harness=(harness and harness.info.id) or run.key.harness,
            harness_name=run.key.harness,
            harness_version=version,
            oracle=(harness and harness.info.reads_answers) or None,
            model=model,
            provider=model.partition("/")[0].lower() if model and "/" in model else None,
            base_url=base_url,
            started_at=engine.started_at,
            concurrency=engine.in_flight,
            benchmark_config=dict(dataset.config) if dataset else {},
            harness_config={k: v for k, v in flags.items() if v}
            | dict(dataset.harness_config if dataset else {}),
            dataset=self._dataset_info(run, dataset),
            grader=dict(dataset.grader) if dataset else grader,
            attempts=settings.attempts if self._repeatable(run) else 1,
            timeout_s=settings.timeout_s,
            timeout_multiplier=settings.timeout_multiplier,
            planned=by_instance(run.trials.values()),
            min_pass_rates=run.min_pass_rates or None,
            case_twins=tuple(run.case_twins) or None,
            shard=settings.shard
            and Shard(index=settings.shard[0], count=settings.shard[1], whole=run.unsharded),
            sample=run.sample,
            order=run.order,
            commit=self._commit,
            kbench_version=pytest_kbench.__version__,
            options=self._options(run),
        )
        info = harness.described(info) if isinstance(harness, Stored) else info
        secret = {
            name: engine.redactor.for_work().value(getattr(info, name))
            for name in ("harness_config", "options")
        }
        return info.model_copy(update=secret)

    def set_up(self, run: PlannedRun, say: Callable[[str], None]) -> None:
        """Install the agent. It may take minutes, so it follows every check."""
        engine = self._engine
        harness = engine.catalog.harness(run.harness) if run.harness and not engine.unready else None
        if isinstance(harness, SetsUp):
            for provider in self.sandboxes.get(run.folder, ()):
                harness.set_up(SetupPlace(lambda: provider, engine.private_paths, say))  # noqa: B023

    def _repeatable(self, run: PlannedRun) -> bool:
        return run.key.benchmark == PYTHON or self._engine.catalog.benchmark(run.key.benchmark).repeatable

    def _check(self, run: PlannedRun, harness: Harness, dataset: Dataset | None) -> str | None:
        """Returns the harness's version."""
        engine, info, name = self._engine, harness.info, run.key.benchmark
        benchmark = engine.catalog.benchmark(name) if dataset else None
        mode = benchmark.mode_for(info) if benchmark else info.own_mode
        # An ungraded run records such a misfit as its result, as the original kbench does.
        if benchmark is None or benchmark.graded:
            if mode not in info.modes:
                raise UsageError(f"{name} needs a harness with {mode} mode, which {info.name} lacks.")
            if info.benchmarks is not None and name not in info.benchmarks:
                raise UsageError(f"{info.name} declares {', '.join(info.benchmarks)}, and not {name}.")
        ids = {id for id, _ in run.trials.values()}
        instances = [i for i in engine.selected.get(name, ()) if i.id in ids or not ids]
        for instance in () if isinstance(harness, Stored) else instances:
            if problem := instance.harness_problem and instance.harness_problem(info):
                raise UsageError(f"{name}: {instance.id}: {problem}")
        if "kbench_sandbox" in run.own_fixtures:
            return None
        providers = self.sandboxes[run.folder] = self._place(name, instances, info, mode)
        helpers = dataset.helper_models if dataset and any(i.uses_helpers for i in instances) else ()
        kind = "runtime_exception"
        try:
            for provider in providers:
                if "kbench_model" not in run.own_fixtures or run.key.model:
                    engine.models.check(info, run.key.model, provider.isolation, helpers)
            kind = "enoent"
            for provider in providers:
                if (info.name, provider.isolation) not in self._versions:
                    self._versions[info.name, provider.isolation] = harness.probe(provider.isolation)
        except UsageError as error:
            if benchmark is None or benchmark.graded:
                raise
            engine.unready = TrialError(str(error), kind=kind)
            return None
        return self._versions[info.name, providers[0].isolation]

    def _place(
        self, name: str, instances: Sequence[Instance], harness: HarnessInfo, mode: Mode
    ) -> list[SandboxProvider]:
        """The sandboxes that the run will use. Instances that fit none are skipped, unless all are."""
        wanted: set[Requirement] = {instance.requires for instance in instances} or {"nothing"}
        providers, misfits = {}, []
        for requires in sorted(wanted):
            try:
                provider = self._engine.placement.choose(
                    self._engine.settings.sandbox, requires, harness, mode
                )
                providers[provider.name] = provider
            except UnfitSandbox as misfit:
                misfits.append(misfit)
        if not providers:
            raise UsageError(f"{name}: {misfits[0]}")
        return list(providers.values())

    def _dataset_info(self, run: PlannedRun, dataset: Dataset | None) -> DatasetInfo:
        if dataset is None:
            return DatasetInfo(name="tests", kind="path", size=run.size)
        if run.key.benchmark not in self._datasets:
            self._datasets[run.key.benchmark] = DatasetInfo(
                name=dataset.name,
                kind=dataset.kind,
                size=len(dataset.instances),
                digest=dataset.digest or digest_paths(dataset.paths),
                official=dataset.official,
            )
        return self._datasets[run.key.benchmark]

    def _options(self, run: PlannedRun) -> dict[str, Any]:
        config = self._engine.config
        options = repeatable_options(self._engine.given)
        if any(other.key.benchmark == PYTHON for other in self._engine.plan.runs):
            options["tests"] = [os.path.join(config.invocation_params.dir, arg) for arg in config.args]
        if "kbench_model" in run.own_fixtures:
            options["run_model"] = run.key.model  # `model` is filled in once a trial has shown it
        return options


def _commit_of(folder: Path) -> str | None:
    if not any((parent / ".git").exists() for parent in (folder, *folder.parents)):
        return None
    describe = ["git", "-C", str(folder), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(describe, capture_output=True, text=True, timeout=10).stdout.strip() or None
    except (OSError, subprocess.TimeoutExpired):
        return None


MOST_TRIALS = 500_000
"""Each process holds an item of about 3 KB for every trial, also for those of other shards."""


def refuse_bad_selection(engine: Engine) -> None:
    """Before collection."""
    settings = engine.settings
    names = [engine.catalog.harness(choice).info.name for choice in settings.harnesses]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"--kbench-harness: two harnesses are called {twice!r}. Rename one.")
    if engine.selected and not any(engine.selected.values()):
        raise UsageError("--kbench-exclude leaves no instance to run.")
    instances = sum(map(len, engine.selected.values()))
    trials = instances * settings.attempts * (len(names) or 1) * (len(settings.models) or 1)
    if trials > MOST_TRIALS:
        raise UsageError(
            f"these options make {trials:,} trials, and the limit for one session is {MOST_TRIALS:,}. Select "
            "fewer with --kbench-limit or --kbench-instance, or use fewer attempts, harnesses or models."
        )


def refuse_bad_plan(engine: Engine) -> None:
    """After collection."""
    if engine.plan.problem:
        raise UsageError(engine.plan.problem)
    if engine.plan.runs and engine.config.getoption("dist", "no") == "each":
        raise UsageError("--dist=each would run every trial on every worker. Use --kbench-attempts=N.")
    for name, dataset in engine.datasets.items():
        trials = sum(len(run.trials) for run in engine.plan.runs if run.key.benchmark == name)
        if trials > 1 and dataset.kind == "official" and not engine.catalog.benchmark(name).repeatable:
            raise UsageError(
                f"each {name} trial spends a real attempt, and this session has {trials}. Select one."
            )
    if engine.remaining is not None:
        collected = {run.key for run in engine.plan.runs}
        for key, (folder, left) in engine.remaining.items():
            if left and not collected & engine.remaining.keys():
                was = " ".join(filter(None, key))
                raise UsageError(
                    f"--kbench-resume: {folder} is a run of {was}, and these options select none of its "
                    "trials. --kbench-resume needs no other option."
                )
    elif engine.settings.benchmarks and not engine.plan.runs:
        raise UsageError("no trial is selected. Loosen -k, -m or --deselect; --collect-only lists them.")
    elif not engine.plan.runs and any(
        str(arg).startswith("--kbench-") for arg in engine.config.invocation_params.args
    ):
        known = ", ".join(engine.catalog.names("benchmark"))
        raise UsageError(
            f"no trial is selected. Add --kbench-benchmark ({known}), or name tests that take the "
            "kbench_harness fixture and give them --kbench-harness."
        )
