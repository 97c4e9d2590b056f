"""Benchmark items without a test file, and the plan that collection ends in."""

import functools
import os
import re
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, Literal

import pytest

from pytest_kbench.engine.plan import PYTHON, Plan, PlannedRun, RunKey
from pytest_kbench.engine.state import SLOT, Engine, Slot, usage_errors
from pytest_kbench.records.benchmark import Dataset, Instance
from pytest_kbench.records.errors import KbenchError, choices
from pytest_kbench.records.run import FIXTURE_HARNESS, by_instance
from pytest_kbench.runs.selection import select, shard_of
from pytest_kbench.system.files import case_twins, folder_name

_PYTEST_MARKERS = frozenset(
    {"skip", "skipif", "xfail", "parametrize", "usefixtures", "filterwarnings", "timeout", "flaky", "kbench"}
)


class BenchmarkModule(pytest.Module):
    def _getobj(self) -> Any:  # the one non-public override
        from pytest_kbench.engine import suite

        return suite


class _EmptyDir(pytest.Directory):
    """Collecting it activates the rootdir's conftest.py."""

    def collect(self) -> list[pytest.Item]:
        return []


class Collection:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._runs: dict[RunKey, PlannedRun] = {}
        self._marks: dict[str, pytest.MarkDecorator | None] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session) and report.passed and self._engine.settings.benchmarks:
            path = collector.config.rootpath
            # pytest 9.1 hides conftest fixtures behind a second node for the same folder.
            nodes = (parent for node in report.result for parent in node.listchain())
            root = next((n for n in nodes if isinstance(n, pytest.Directory) and n.path == path), None)
            if root is None:
                root = _EmptyDir.from_parent(collector, path=path)
                report.result.append(root)
            with usage_errors():
                names = [name for name, instances in self._engine.selected.items() if instances]
            for name in names:
                module = BenchmarkModule.from_parent(root, path=path, name=name, nodeid=f"kbench/{name}")
                report.result.append(module)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        plan = self._engine.plan
        try:
            self._label(items)
            if not self._engine.settings.benchmarks:
                self._select_python_tests(items)
        except KbenchError as error:
            plan.problem = str(error)
        self._keep_named(items, plan)
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Here `-k`, `-m` and `--lf` have had their say."""
        engine = self._engine
        self._fill_plan(session.items, engine.plan)
        session.testscollected = len(session.items)
        if workerinput := getattr(engine.config, "workerinput", None):  # each, since any one may be killed
            workerinput["kbench_channel"].send(engine.plan.to_json())

    def _label(self, items: Sequence[pytest.Item]) -> None:
        """Give each trial its slot and its markers."""
        sizes: dict[RunKey, set[str]] = {}
        untimed = pytest.mark.timeout(0) if self._engine.config.pluginmanager.hasplugin("timeout") else None
        for item in items:
            function = item.nodeid.removesuffix(item.name) + getattr(item, "originalname", item.name)
            own_fixtures = self._engine.own_fixtures.get(function)
            if own_fixtures is None:
                continue
            params = item.callspec.params if hasattr(item, "callspec") else {}
            benchmark = item.parent.name if isinstance(item.parent, BenchmarkModule) else PYTHON
            run = self._run_for(benchmark, params, own_fixtures)
            if benchmark == PYTHON:
                from pytest_kbench.engine.python_tests import instance_of

                instance: Instance = instance_of(item, run)
            else:
                instance = params["kbench_instance"]
                if untimed:  # we own the limit; a project's short default would kill every trial
                    item.add_marker(untimed)
            item.stash[SLOT] = Slot(run, instance, params.get("kbench_attempt", 1))
            sizes.setdefault(run.key, set()).add(instance.id)
            labels = {
                **instance.labels,
                "benchmark": benchmark,
                "harness": run.key.harness,
                "id": instance.id,
            }
            item.add_marker(pytest.mark.kbench(**labels))
            for word in (benchmark, run.key.harness, instance.labels.get("difficulty"), *instance.tags):
                if word and (mark := self._mark(word)):
                    item.add_marker(mark)
        for key, ids in sizes.items():
            self._runs[key].size = len(ids)

    def _run_for(self, benchmark: str, params: dict[str, Any], own_fixtures: list[str]) -> PlannedRun:
        choice = params.get("kbench_harness")
        name = FIXTURE_HARNESS if choice is None else self._engine.catalog.harness(choice).info.name
        key = RunKey(benchmark, name, params.get("kbench_model"))
        if key not in self._runs:
            text = os.fspath(choice) if isinstance(choice, str | os.PathLike) else None
            dataset = self._engine.datasets.get(benchmark)
            twins = case_twins(instance.id for instance in dataset.instances) if dataset else ()
            self._runs[key] = PlannedRun(key, text, own_fixtures, case_twins=twins)
        return self._runs[key]

    def _mark(self, word: str) -> pytest.MarkDecorator | None:
        """A registered marker for a dataset's word. A tag such as `skip` must not act as pytest's own."""
        if word not in self._marks:
            name = re.sub(r"\W+", "_", word.lower()).strip("_")
            self._marks[word] = None
            if name and name not in _PYTEST_MARKERS:
                self._engine.config.addinivalue_line("markers", f"{name}: kbench trials with this label")
                self._marks[word] = getattr(pytest.mark, name)
        return self._marks[word]

    def _select_python_tests(self, items: list[pytest.Item]) -> None:
        tests = {slot.instance.id: slot.instance for item in items if (slot := item.stash.get(SLOT, None))}
        if tests:
            dataset = Dataset(name="tests", kind="path", instances=list(tests.values()))
            ids = {instance.id for instance in select({PYTHON: dataset}, self._engine.settings)[PYTHON]}
            self._keep(items, lambda item: SLOT not in item.stash or item.stash[SLOT].instance.id in ids)

    def _keep_named(self, items: list[pytest.Item], plan: Plan) -> None:
        named = set(self._engine.node_ids)
        if not named:
            return
        ours = {item.nodeid: item for item in items if isinstance(item.parent, BenchmarkModule)}
        for unknown in sorted(named - ours.keys() - {id.partition("[")[0] for id in ours}):
            plan.problem = (
                f"no trial is called {unknown}. Pass the same dataset, harness, model and attempts as the run "
                f"that showed it. {choices(unknown, ours, most=3)}"
            )
        self._keep(
            items, lambda i: i.nodeid not in ours or bool({i.nodeid, i.nodeid.partition("[")[0]} & named)
        )

    def _fill_plan(self, items: list[pytest.Item], plan: Plan) -> None:
        engine = self._engine
        wanted: dict[RunKey, set[tuple[str, int]]] = {}
        for item in items:
            if slot := item.stash.get(SLOT, None):
                wanted.setdefault(slot.run.key, set()).add((slot.instance.id, slot.attempt))
        for key in sorted(wanted, key=list(self._runs).index):
            run = self._runs[key]
            if engine.remaining is not None:
                run.folder, remaining = engine.remaining.get(key, ("", set()))
                wanted[key] &= remaining
            else:
                run.folder = str(
                    engine.folder / _subfolder(key, wanted) if len(wanted) > 1 else engine.folder
                )
                if engine.settings.shard:
                    run.unsharded = by_instance(wanted[key])
                    wanted[key] = shard_of(wanted[key], *engine.settings.shard)
            plan.runs.append(run)
        self._keep(items, functools.partial(_claim, wanted))
        plan.ordinary_tests = len(items) - sum(len(run.trials) for run in plan.runs)

    def _keep(self, items: list[pytest.Item], wanted: Callable[[pytest.Item], bool]) -> None:
        kept: list[pytest.Item] = []
        dropped: list[pytest.Item] = []
        for item in items:
            (kept if wanted(item) else dropped).append(item)
        if dropped:
            self._engine.config.hook.pytest_deselected(items=dropped)
            items[:] = kept


def _subfolder(key: RunKey, among: Iterable[RunKey]) -> str:
    def plain(run: RunKey) -> str:
        return re.sub(r"[/:@ ]", "-", "-".join(filter(None, run)))

    clash = any(other != key and plain(other).casefold() == plain(key).casefold() for other in among)
    return folder_name(" ".join(filter(None, key)), hashed=True) if clash else folder_name(plain(key))


def _claim(wanted: dict[RunKey, set[tuple[str, int]]], item: pytest.Item) -> bool:
    """Each trial goes to its first item alone, so that a repeat plugin cannot add tries."""
    slot = item.stash.get(SLOT, None)
    if slot is None:
        return True
    trial = slot.instance.id, slot.attempt
    if trial not in wanted[slot.run.key]:
        return False
    wanted[slot.run.key].remove(trial)
    slot.run.trials[item.nodeid] = trial
    return True


def parametrize(metafunc: pytest.Metafunc, engine: Engine) -> None:
    settings, module = engine.settings, metafunc.definition.parent
    harnesses: Sequence[str] = settings.harnesses
    repeatable = True
    sources = {
        name: _source(metafunc, f"kbench_{name}") for name in ("harness", "model", "attempt", "sandbox")
    }
    if isinstance(module, BenchmarkModule):
        benchmark = engine.catalog.benchmark(module.name)
        instances = engine.selected[module.name]
        metafunc.parametrize("kbench_instance", instances, indirect=True, ids=[i.id for i in instances])
        harnesses = harnesses or [benchmark.default_harness]
        repeatable = benchmark.repeatable
    if sources["harness"] == "options":
        if not harnesses:
            return  # no trial: the fixture says how to set a harness
        with usage_errors():
            names = [engine.catalog.harness(choice).info.name for choice in harnesses]
        metafunc.parametrize("kbench_harness", harnesses, indirect=True, ids=names)
    for name in ("model", "attempt"):  # an override of kbench_harness need not ask for them
        if f"kbench_{name}" not in metafunc.fixturenames:
            metafunc.fixturenames.append(f"kbench_{name}")
    if settings.models and sources["model"] == "options":
        metafunc.parametrize("kbench_model", settings.models, indirect=True, ids=list(settings.models))
    if settings.attempts > 1 and repeatable and sources["attempt"] == "options":
        attempts = range(1, settings.attempts + 1)
        metafunc.parametrize("kbench_attempt", attempts, indirect=True, ids=[f"attempt{n}" for n in attempts])
    own = [f"kbench_{name}" for name, source in sources.items() if source == "project"]
    engine.own_fixtures[metafunc.definition.nodeid] = own


def _source(metafunc: pytest.Metafunc, fixture: str) -> Literal["options", "project"]:
    """Whether the fixture's values come from our options, or from the project's override or mark."""
    for mark in metafunc.definition.iter_markers("parametrize"):
        names: Any = mark.args[0] if mark.args else mark.kwargs["argnames"]
        if fixture in (names.replace(",", " ").split() if isinstance(names, str) else names):
            return "project"
    # pytest has no public way to see which definition of a fixture a test will get.
    definitions = metafunc._arg2fixturedefs.get(fixture) or ()
    for override in reversed(definitions[1:]):
        if override.params is not None or fixture not in override.argnames:
            return "project"
    return "options"
