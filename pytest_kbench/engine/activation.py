"""Starting the engine in a pytest process."""

import re
import threading

import pytest

from pytest_kbench.engine import catalog
from pytest_kbench.engine.catalog import merged
from pytest_kbench.engine.collection import Collection
from pytest_kbench.engine.config import given_options, parse_settings, refuse_rootdir_trap
from pytest_kbench.engine.execution import Execution
from pytest_kbench.engine.interrupts import INTERRUPTS, Controller, Interrupts, Worker
from pytest_kbench.engine.plan import Plan
from pytest_kbench.engine.state import Engine, usage_errors
from pytest_kbench.plugin import ENGINE
from pytest_kbench.runs.store import RunDirectory

_NODE_ID = re.compile(r"(?:\.\.?/)*(kbench/([^/:]+)::test_instance(?:\[.*\])?)", re.DOTALL)


def activate(config: pytest.Config) -> None:
    config.pluginmanager.register(_Builtins(), "kbench-builtins")
    with usage_errors():
        refuse_rootdir_trap(config)
        engine = _engine_for(config)
    config.stash[ENGINE] = engine
    config.pluginmanager.register(Collection(engine), "kbench-collection")
    config.pluginmanager.register(Execution(engine), "kbench-execution")
    config.add_cleanup(engine.models.close)
    if engine.settings.benchmarks and (engine.is_worker or config.getoption("dist", "no") == "load"):
        from pytest_kbench.engine.scheduling import Scheduling

        config.pluginmanager.register(Scheduling(engine), "kbench-scheduling")
    if not engine.is_worker:
        from pytest_kbench.engine.recorder import Recorder

        engine.recorder = Recorder(engine)
        config.pluginmanager.register(engine.recorder, "kbench-recorder")
        config.pluginmanager.register(Controller(config), "kbench-controller")
    interrupts = config.stash[INTERRUPTS] = Interrupts(is_worker=engine.is_worker)
    config.pluginmanager.register(interrupts, "kbench-interrupts")
    if threading.current_thread() is threading.main_thread():
        interrupts.install(config)
    if engine.is_worker:
        config.pluginmanager.register(Worker(config), "kbench-worker")


def receive_plan(engine: Engine, text: str) -> None:
    """Every worker sends the plan, and the first to arrive counts."""
    assert engine.recorder
    if not engine.recorder.has_plan:
        engine.plan = Plan.from_json(text)
        engine.recorder.begin()


class _Builtins:
    # Last in line, so that a project can replace a built-in name.
    pytest_kbench_benchmarks = staticmethod(pytest.hookimpl(trylast=True)(catalog.pytest_kbench_benchmarks))
    pytest_kbench_harnesses = staticmethod(pytest.hookimpl(trylast=True)(catalog.pytest_kbench_harnesses))
    pytest_kbench_sandboxes = staticmethod(pytest.hookimpl(trylast=True)(catalog.pytest_kbench_sandboxes))


def _engine_for(config: pytest.Config) -> Engine:
    given = given_options(config)
    has_paths = config.args_source is pytest.Config.ArgsSource.ARGS
    if "resume" in given:
        stored = RunDirectory.open_all(given["resume"])[0].info.options
        given = given_options(config, resumed=stored)
        if not has_paths and stored.get("tests"):
            config.args, has_paths = list(stored["tests"]), True
    named = [match for arg in config.args if (match := _NODE_ID.fullmatch(arg))]
    if named:
        config.args = [arg for arg in config.args if not _NODE_ID.fullmatch(arg)]
        given["benchmark"] = [*given.get("benchmark", ()), *(match[2] for match in named)]
    given["benchmark"] = [name for name in given.get("benchmark", ()) if name != "python"]
    if given["benchmark"] and not has_paths:
        config.args = []
    settings = parse_settings(given, config.rootpath, merged(config.hook.pytest_kbench_checks()))
    engine = Engine(config, settings, given, [match[1] for match in named])
    engine.catalog.check_option_owners()
    if settings.sandbox != "auto":
        engine.catalog.sandbox(settings.sandbox)
    if remaining := getattr(config, "workerinput", {}).get("kbench_remaining"):
        from pytest_kbench.engine.resume import decode_remaining

        engine.remaining = decode_remaining(remaining)
    return engine
