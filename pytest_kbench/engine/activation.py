"""Starting the engine in a pytest process."""

import dataclasses
import re
import threading
from collections.abc import Iterable

import pytest

from pytest_kbench.engine import catalog, private
from pytest_kbench.engine.catalog import merged
from pytest_kbench.engine.collection import Collection
from pytest_kbench.engine.config import given_options, parse_settings, refuse_rootdir_trap
from pytest_kbench.engine.execution import Execution
from pytest_kbench.engine.interrupts import INTERRUPTS, WORKER, Interrupts, Worker
from pytest_kbench.engine.python_tests import PythonTests
from pytest_kbench.engine.recorder import Recorder
from pytest_kbench.engine.resume import decode_remaining
from pytest_kbench.engine.scheduling import Scheduling
from pytest_kbench.engine.state import ENGINE, Engine, usage_errors
from pytest_kbench.runs.store import RunDirectory

_NODE_ID = re.compile(r"(?:\.\.?/)*(kbench/([^/:]+)::test_instance(?:\[.*\])?)", re.DOTALL)


def engine_of(
    config: pytest.Config, option_names: Iterable[str], started: float, *, is_configuring: bool
) -> Engine:
    """The engine of this process, started on first use."""
    if ENGINE not in config.stash:
        _activate(config, list(option_names), started, is_configuring)
    return config.stash[ENGINE]


def _activate(config: pytest.Config, option_names: list[str], started: float, is_configuring: bool) -> None:
    private.check_versions()
    config.pluginmanager.register(_Builtins(), "kbench-builtins")
    with usage_errors():
        refuse_rootdir_trap(config)
        engine = _engine_for(config, option_names, started)
    config.stash[ENGINE] = engine
    config.pluginmanager.register(Collection(engine), "kbench-collection")
    config.pluginmanager.register(PythonTests(engine), "kbench-python-tests")
    config.pluginmanager.register(Execution(engine), "kbench-execution")
    config.add_cleanup(engine.models.close)
    if engine.settings.concurrency > 1:
        _run_many_at_once(engine, can_add_workers=is_configuring)
    wants_scheduler = engine.settings.benchmarks or engine.settings.concurrency > 1
    if wants_scheduler and (engine.is_worker or config.getoption("dist", "no") == "load"):
        config.pluginmanager.register(Scheduling(engine), "kbench-scheduling")
    if not engine.is_worker:
        config.pluginmanager.register(Recorder(engine), "kbench-recorder")
        if "service.gateway_port" in engine.settings.options and not config.option.collectonly:
            _listen_for_services(engine)
    interrupts = config.stash[INTERRUPTS] = Interrupts(config, is_worker=engine.is_worker)
    config.pluginmanager.register(interrupts, "kbench-interrupts")
    if threading.current_thread() is threading.main_thread():
        interrupts.install()
    worker = config.stash[WORKER] = Worker(engine)
    config.pluginmanager.register(worker, "kbench-worker")
    if engine.is_worker:
        private.terminate_with_controller(config, lambda: worker.is_working)


def _run_many_at_once(engine: Engine, *, can_add_workers: bool) -> None:
    from pytest_kbench.engine import forks

    config, count = engine.config, engine.settings.concurrency
    if (why := forks.why_no_forks(config)) is None:
        config.pluginmanager.register(forks.Forks(engine), "kbench-forks")
        return
    engine.settings = dataclasses.replace(engine.settings, concurrency=1)
    engine.pace_note = f"--kbench-concurrency has no effect, since {why}"
    if (
        can_add_workers
        and not (engine.is_worker or forks.is_debugged(config))
        and config.pluginmanager.hasplugin("xdist")
    ):
        forks.use_workers_instead(config, count)
        engine.pace_note = f"--kbench-concurrency starts {engine.in_flight} xdist workers, since {why}"


def _listen_for_services(engine: Engine) -> None:
    from pytest_kbench.gateway.fixed_port import FixedPort
    from pytest_kbench.harnesses.service import ServiceOptions

    with usage_errors():
        if port := engine.settings.options_for("service", ServiceOptions).gateway_port:
            engine.config.add_cleanup(FixedPort(port).close)


class _Builtins:
    # Last in line, so that a project can replace a built-in name.
    pytest_kbench_benchmarks = staticmethod(pytest.hookimpl(trylast=True)(catalog.pytest_kbench_benchmarks))
    pytest_kbench_harnesses = staticmethod(pytest.hookimpl(trylast=True)(catalog.pytest_kbench_harnesses))
    pytest_kbench_sandboxes = staticmethod(pytest.hookimpl(trylast=True)(catalog.pytest_kbench_sandboxes))


def _engine_for(config: pytest.Config, option_names: list[str], started: float) -> Engine:
    given = given_options(config, option_names)
    has_paths = config.args_source is pytest.Config.ArgsSource.ARGS
    if "resume" in given:
        stored = RunDirectory.open_all(given["resume"])[0].info.options
        given = given_options(config, option_names, resumed=stored)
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
    engine = Engine(config, settings, given, [match[1] for match in named], started)
    engine.catalog.check_option_owners()
    if settings.sandbox != "auto":
        engine.catalog.sandbox(settings.sandbox)
    if remaining := private.worker_input(config).get("kbench_remaining"):
        engine.remaining = decode_remaining(remaining)
    return engine
