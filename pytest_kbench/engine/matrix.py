"""Parametrizing a test by instance, harness, model and attempt."""

from collections.abc import Sequence
from typing import Any, Literal

import pytest

from pytest_kbench.engine.collection import BenchmarkModule
from pytest_kbench.engine.state import Engine, usage_errors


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
