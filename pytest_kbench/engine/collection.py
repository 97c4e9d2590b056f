"""Benchmark items without a test file, and the plan that collection ends in."""

import contextlib
import functools
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import pytest

from pytest_kbench.engine import private, suite
from pytest_kbench.engine.state import (
    PLANNED,
    PYTHON,
    Engine,
    Plan,
    PlannedRun,
    PlannedTrial,
    RunKey,
    usage_errors,
)
from pytest_kbench.records.benchmark import Dataset, Instance
from pytest_kbench.records.errors import KbenchError, UsageError, choices
from pytest_kbench.records.run import FIXTURE_HARNESS, by_instance
from pytest_kbench.runs.baseline import load_option
from pytest_kbench.runs.history import trial_order
from pytest_kbench.runs.selection import shard_of
from pytest_kbench.runs.store import RunDirectory
from pytest_kbench.system.files import case_twins, folder_name

_PYTEST_MARKERS = frozenset(
    {"skip", "skipif", "xfail", "parametrize", "usefixtures", "filterwarnings", "timeout", "flaky", "kbench"}
    | {"kbench_min_pass_rate"}
)


_NOT_TAGS = _PYTEST_MARKERS - {"skip", "xfail"}
_OF_THE_RUN = frozenset({"kbench_harness", "kbench_model", "kbench_attempt"})
"""Parameters that tell a test's trials apart. All others tell its instances apart."""


class BenchmarkModule(private.ModuleInMemory):
    @staticmethod
    def module_object() -> object:
        return suite


class _Identity(NamedTuple):
    """What a test's parameters say about its trial."""

    harness: str
    """The name of its run's harness."""
    choice: str | None
    """What the catalog takes for that harness, if it is known before the fixture runs."""
    variant: str
    """pytest's id for its other parameters."""
    own_fixtures: list[str]


class _EmptyDir(pytest.Directory):
    """Collecting it activates the rootdir's conftest.py."""

    def collect(self) -> list[pytest.Item]:
        return []


class Collection:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._runs: dict[RunKey, PlannedRun] = {}
        self._marks: dict[str, pytest.MarkDecorator | None] = {}
        self._identities: dict[tuple[str, str | None], _Identity] = {}
        """By the test function's node id, and the id of its parameters."""

    @contextlib.contextmanager
    def parametrizing(self, metafunc: pytest.Metafunc) -> Iterator[None]:
        """Around the other plugins' and the project's parametrization, to which it adds the matrix."""
        parametrized = private.watch_ids(metafunc)
        yield
        if (own_fixtures := _parametrize(metafunc, self._engine)) is None:
            return
        function, calls = metafunc.definition.nodeid, parametrized()
        is_overridden = bool(private.fixture_overrides(metafunc, "kbench_harness"))
        choices = {
            _harness_id(call.params, parts): call.params["kbench_harness"]
            for call, parts in calls
            if "kbench_harness" in call.params
        }
        with usage_errors():
            harnesses = self._name_harnesses(choices, is_overridden)
        if not calls:
            self._identities[function, None] = _Identity(FIXTURE_HARNESS, None, "", own_fixtures)
        for call, parts in calls:
            name, choice = harnesses[_harness_id(call.params, parts)] if choices else (FIXTURE_HARNESS, None)
            self._identities[function, call.id] = _Identity(
                name, choice, _variant(call.params, parts), own_fixtures
            )

    def _name_harnesses(
        self, choices: dict[str, Any], is_overridden: bool
    ) -> dict[str, tuple[str, str | None]]:
        """By each parameter's id. The id is the name, unless it merely spells a harness that has its own."""
        named: dict[str, tuple[str, str | None]] = {}
        for id, choice in choices.items():
            text = os.fspath(choice) if isinstance(choice, str | os.PathLike) else None
            try:
                own_name = self._engine.catalog.harness(choice).info.name
            except UsageError:
                if text and not is_overridden:
                    raise
                named[id] = id, None  # the override makes something else of it, such as a prompt
            else:
                is_default = id == _plain_id(choice) or re.fullmatch(r"kbench_harness\d+", id)
                is_escaped = id == _plain_id(own_name)
                named[id] = own_name if is_default or is_escaped else id, text
        times = Counter(name for name, _ in named.values())
        return {id: (id if times[name] > 1 else name, text) for id, (name, text) in named.items()}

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
            _refuse_collisions(items)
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
        if engine.settings.sequential:
            try:
                self._put_in_order(session.items)
            except KbenchError as error:
                engine.plan.problem = engine.plan.problem or str(error)
        session.testscollected = len(session.items)
        if engine.is_worker:  # each, since any one may be killed
            private.send_to_controller(engine.config, engine.plan.to_json())
            if any(run.min_pass_rates for run in engine.plan.runs):
                engine.config.option.maxfail = 0  # only the controller can tell which failures count

    def _label(self, items: Sequence[pytest.Item]) -> None:
        """Give each trial its place in a run, and its markers."""
        sizes: dict[RunKey, set[str]] = {}
        untimed = pytest.mark.timeout(0) if self._engine.config.pluginmanager.hasplugin("timeout") else None
        for item in items:
            if not isinstance(item, pytest.Function) or item.parent is None:
                continue
            callspec = getattr(item, "callspec", None)
            function = f"{item.parent.nodeid}::{item.originalname}"
            identity = self._identities.get((function, callspec and callspec.id))
            if identity is None:
                continue
            params = callspec.params if callspec else {}
            benchmark = item.parent.name if isinstance(item.parent, BenchmarkModule) else PYTHON
            run = self._run_for(RunKey(benchmark, identity.harness, params.get("kbench_model")), identity)
            if benchmark == PYTHON:
                tags = tuple(sorted({mark.name for mark in item.iter_markers()} - _NOT_TAGS))
                instance = Instance(
                    id=f"{function}[{identity.variant}]" if identity.variant else function,
                    tags=tags,
                    min_pass_rate=_min_pass_rate(item),
                )
            else:
                instance = params["kbench_instance"]
                if untimed:  # we own the limit; a project's short default would kill every trial
                    item.add_marker(untimed)
            item.stash[PLANNED] = PlannedTrial(run, instance, params.get("kbench_attempt", 1))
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

    def _run_for(self, key: RunKey, identity: _Identity) -> PlannedRun:
        if key not in self._runs:
            dataset = self._engine.datasets.get(key.benchmark)
            twins = case_twins(instance.id for instance in dataset.instances) if dataset else ()
            self._runs[key] = PlannedRun(key, identity.choice, identity.own_fixtures, case_twins=twins)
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
        tests = {
            planned.instance.id: planned.instance
            for item in items
            if (planned := item.stash.get(PLANNED, None))
        }
        if tests:
            dataset = Dataset(name="tests", kind="path", instances=list(tests.values()))
            ids = {instance.id for instance in self._engine.select({PYTHON: dataset})[PYTHON]}
            self._keep(
                items, lambda item: PLANNED not in item.stash or item.stash[PLANNED].instance.id in ids
            )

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
            if planned := item.stash.get(PLANNED, None):
                wanted.setdefault(planned.run.key, set()).add((planned.instance.id, planned.attempt))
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
            if sample := engine.samples.get(key.benchmark):
                run.sample = sample.to_json()
            plan.runs.append(run)
        self._keep(items, functools.partial(_claim, wanted))
        plan.ordinary_tests = len(items) - sum(len(run.trials) for run in plan.runs)

    def _put_in_order(self, items: list[pytest.Item]) -> None:
        """For a sequential gate. Ordinary tests come last."""
        engine, settings = self._engine, self._engine.settings
        baselines = load_option("baseline", settings.baseline)
        places: dict[str, int] = {}
        for run in (run for run in engine.plan.runs if run.trials):
            if not settings.resume:
                ids = {id for id, _ in run.trials.values()}
                run.order = trial_order(ids, baselines, engine.history, settings.seed)
            elif order := RunDirectory.open(run.folder).info.order:
                run.order = order
            else:
                raise UsageError(
                    f"{run.folder} was not begun with --kbench-sequential. Resume it without that."
                )
            places |= run.places()
        items.sort(key=lambda item: places.get(item.nodeid, math.inf))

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
    """Each trial goes to its first item alone, so that a test that is collected twice gets no more tries."""
    planned = item.stash.get(PLANNED, None)
    if planned is None:
        return True
    trial = planned.instance.id, planned.attempt
    if trial not in wanted[planned.run.key]:
        return False
    wanted[planned.run.key].remove(trial)
    planned.run.trials[item.nodeid] = trial
    if planned.instance.min_pass_rate is not None:
        planned.run.min_pass_rates[planned.instance.id] = planned.instance.min_pass_rate
    return True


def _min_pass_rate(item: pytest.Item) -> float | None:
    if (mark := item.get_closest_marker("kbench_min_pass_rate")) is None:
        return None
    match given := [*mark.args, *mark.kwargs.values()]:
        case [int(share) | float(share)] if 0 <= share <= 1:
            return float(share)
    raise UsageError(
        f"{item.nodeid}: kbench_min_pass_rate takes one share from 0 to 1, such as 0.8, not "
        f"{', '.join(map(repr, given)) or 'nothing'}."
    )


def _refuse_collisions(items: Iterable[pytest.Item]) -> None:
    first: dict[object, str] = {}
    for item in items:
        planned = item.stash.get(PLANNED, None)
        if planned is None or "__pytest_repeat_step_number" in getattr(item, "fixturenames", ()):
            continue  # pytest-repeat's copies are deselected: they would turn one try into several
        other = first.setdefault((planned.run.key, planned.instance.id, planned.attempt), item.nodeid)
        if other != item.nodeid:
            raise UsageError(
                f"{other} and {item.nodeid} would both be attempt {planned.attempt} of {planned.instance.id} "
                "in one run. Give their parameters distinct values or ids."
            )


def _plain_id(value: object) -> str | None:
    """pytest's id for a value, unless that is made of the argument's name and a number."""
    if isinstance(value, str):
        return value.encode("unicode_escape").decode()
    return str(value) if value is None or isinstance(value, int | float) else getattr(value, "__name__", None)


def _harness_id(params: dict[str, Any], parts: private.IdParts) -> str:
    """Where one `parametrize` call gives the harness and more, its id is not the harness's."""
    choice = params["kbench_harness"]
    info = getattr(choice, "info", None)
    return parts.get(("kbench_harness",)) or _plain_id(choice) or str(getattr(info, "name", choice))


def _variant(params: dict[str, Any], parts: private.IdParts) -> str:
    """The test's id without harness, model and attempt, so that it is the same in every run."""
    kept = []
    for names, part in parts.items():
        others = [name for name in names if name not in _OF_THE_RUN]
        if others and part is not None:
            plain = {name: _plain_id(params[name]) or name for name in names}
            is_shared = len(others) < len(names) and part == "-".join(plain.values())
            kept.append("-".join(plain[name] for name in others) if is_shared else part)
    return "-".join(kept)


def _parametrize(metafunc: pytest.Metafunc, engine: Engine) -> list[str] | None:
    """Returns our fixtures that the project overrides, or None if the test makes no trial."""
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
            return None  # no trial: the fixture says how to set a harness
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
    return [f"kbench_{name}" for name, source in sources.items() if source == "project"]


def _source(metafunc: pytest.Metafunc, fixture: str) -> Literal["options", "project"]:
    """Whether the fixture's values come from our options, or from the project's override or mark."""
    for mark in metafunc.definition.iter_markers("parametrize"):
        names: Any = mark.args[0] if mark.args else mark.kwargs["argnames"]
        if fixture in (names.replace(",", " ").split() if isinstance(names, str) else names):
            return "project"
    for override in private.fixture_overrides(metafunc, fixture):
        if override.params is not None or fixture not in override.argnames:
            return "project"
    return "options"
