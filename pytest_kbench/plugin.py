"""The pytest entry point: options, markers and fixture names.

Every pytest run in the environment imports this module, so the engine loads only when it is asked for.
"""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING, Any

import pytest

from pytest_kbench import hookspecs

if TYPE_CHECKING:
    from collections.abc import Callable, Generator
    from typing import SupportsFloat

    from pytest_kbench.engine.python_tests import Agent, Judge
    from pytest_kbench.engine.state import Engine
    from pytest_kbench.records.benchmark import Instance

# name: (value, help). A value that ends in "…" makes the option repeatable; none makes it a switch.
OPTIONS = {
    "benchmark": (
        "NAME…",
        "swe, tb2, tau, tau2, sae or scenarios. With no path argument, only its trials run",
    ),
    "dataset": ("NAME|PATH", "sample (default), an official name such as swebench-verified, or a path"),
    "harness": ("NAME|PATH…", "the agent: a name, its folder, MODULE:FUNCTION, or a service's URL"),
    "model": ("PROVIDER/NAME…", "the agent's model"),
    "provider": ("NAME=URL[,KEY_VARIABLE[,API]]…", "a further provider, such as a server of your own"),
    "base_url": ("URL", "the provider's address"),
    "api_key_env": ("NAME", "the variable that holds the provider's key"),
    "config_mode": ("MODE", "inherit (use the agent CLI's own login) or isolated"),
    "temperature": ("X", "for harnesses that take one"),
    "sandbox": ("NAME", "auto (default), local, bwrap, docker, podman or harbor:ENV"),
    "network": ("MODE", "what the agent can reach: all, model or none (default: as the task says)"),
    "mount": ("PATH…", "a host path that the sandbox can read"),
    "env": ("NAME[=VALUE]…", "a variable for the agent"),
    "instance": ("GLOB…", "only the instances whose id matches"),
    "exclude": ("FILE", "leave out the instances that `kbench audit` listed"),
    "limit": ("N", "only the first N instances"),
    "sample": ("N", "N instances drawn at random, with an estimate for the whole dataset"),
    "seed": ("N", "for --kbench-sample and --kbench-sequential (default 0)"),
    "history": ("RUN…", "earlier runs or baseline files, whose pass rates guide those two"),
    "attempts": ("N", "trials of each instance (default 1)"),
    "concurrency": ("N", "trials in flight at once, in each process (default 1)"),
    "shard": ("I/N", "only part I of N, counted from 1"),
    "timeout": ("SECONDS", "the agent's limit (default: the task's own)"),
    "timeout_multiplier": ("X", "scales the limit of every phase"),
    "run_id": ("ID", "the run's name (default: run-<time>, or the run directory's name)"),
    "run_dir": ("DIR", "where results go (default .kbench/runs/<run-id>)"),
    "resume": ("DIR", "run what is missing from this run or ended in an error"),
    "record": ("DIR", "save the model traffic"),
    "replay": ("DIR", "answer model calls from a recording, with no key"),
    "cache": ("DIR", "answer model calls from a recording while they match, go live from there, and save"),
    "rate_limit": ("N/min", "the most model calls that the whole session sends, such as 600/min or 10/s"),
    "max_cost": ("USD", "start no trial once the run has cost this much"),
    "max_trial_cost": ("USD", "stop an agent that has cost this much in one trial"),
    "min_pass_rate": ("X", "gate: fail below this pass rate, from 0 to 1"),
    "min_metric": ("NAME=X…", "gate: fail if this metric's mean is below X"),
    "max_metric": ("NAME=X…", "gate: fail if its mean is above X. Every trial also has cost_usd and time_s"),
    "baseline": ("RUN", "gate: fail on a regression from this run or baseline file"),
    "stop_early": ("", "stop once the remaining trials cannot change the gate's verdict"),
    "sequential": ("", "with --kbench-baseline: order the trials, and stop once a drop is shown or unlikely"),
    "option": ("KEY=VALUE…", "a setting of one benchmark, harness or sandbox, such as tau.split=dev"),
}

SESSION: pytest.StashKey[pytest.Session] = pytest.StashKey()
STARTED: pytest.StashKey[float] = pytest.StashKey()


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kbench", "agent evals (write paths as --option=PATH)")
    for name, (value, text) in OPTIONS.items():
        flag, repeatable = f"--kbench-{name.replace('_', '-')}", value.endswith("…")
        if value:
            action = "append" if repeatable else "store"
            group.addoption(flag, action=action, metavar=value.rstrip("…"), help=text)
        else:
            group.addoption(flag, action="store_const", const="true", help=text)
        kind: Any = "linelist" if repeatable else None
        parser.addini(f"kbench_{name}", f"default for {flag}", kind, default=None)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    """A replay needs no key, and `conftest.py` may import the agent before the engine has started."""
    given = early_config.known_args_namespace
    if not (getattr(given, "kbench_replay", None) or _in_ini(early_config, "kbench_replay")):
        return (yield)
    from pytest_kbench.engine.stand_in_keys import StandInKeys

    early_config.pluginmanager.register(keys := StandInKeys(early_config), "kbench-stand-in-keys")
    with keys.importing():
        return (yield)


def _in_ini(config: pytest.Config, name: str) -> bool:
    try:
        return bool(config.getini(name))
    except TypeError:  # the engine says what is wrong with it
        return False


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "kbench(benchmark, harness, id, ...): a trial, with its instance's labels"
    )
    config.addinivalue_line(
        "markers", "kbench_min_pass_rate(share): this share of the test's attempts must pass, from 0 to 1"
    )
    config.stash[STARTED] = getattr(config, "workerinput", {}).get("kbench_started") or time.time()
    has_paths = config.args_source is pytest.Config.ArgsSource.ARGS
    if not config.option.help and (
        any(getattr(config.option, f"kbench_{name}") is not None for name in OPTIONS)
        or (not has_paths and config.getini("kbench_benchmark"))
        or any(arg.lstrip("./").startswith("kbench/") and "::test_instance" in arg for arg in config.args)
    ):
        engine(config)


def engine(config: pytest.Config) -> Engine:
    """The engine of this process, started on first use."""
    if sys.platform == "win32":
        raise pytest.UsageError("kbench trials need Linux or macOS. On Windows, run them inside WSL.")
    from pytest_kbench.engine.activation import engine_of

    return engine_of(config, OPTIONS, config.stash[STARTED], is_configuring=SESSION not in config.stash)


def _part(config: pytest.Config, name: str) -> Any:
    engine(config)
    return config.pluginmanager.getplugin(f"kbench-{name}")


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    session.config.stash[SESSION] = session


@pytest.hookimpl(wrapper=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> Generator[None, None, None]:
    if "kbench_harness" not in metafunc.fixturenames:
        return (yield)
    with _part(metafunc.config, "collection").parametrizing(metafunc):
        return (yield)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    from pytest_kbench.engine.private import open_channel

    node.workerinput["kbench_started"] = node.config.stash[STARTED]
    open_channel(node)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(node: Any) -> None:
    from pytest_kbench.engine.private import receive_from_worker

    # The controller collects nothing, so only a worker can tell whether there are trials.
    if plan := receive_from_worker(node):
        _part(node.config, "recorder").receive_plan(node.config.stash[SESSION], plan)


@pytest.fixture
def kbench_instance(request: pytest.FixtureRequest) -> Instance:
    """The instance of this trial."""
    return engine(request.config).planned(request.node).instance


@pytest.fixture
def kbench_harness(
    request: pytest.FixtureRequest, kbench_model: str | None, kbench_attempt: int, kbench_sandbox: str
) -> Agent:
    """The agent under test: `kbench_harness.run(instruction)` gives its outcome.

    An override may return a harness's name or folder, a `Harness`, or a plain function, sync or async.
    """
    from pytest_kbench.engine.python_tests import chosen_agent

    return chosen_agent(engine(request.config), getattr(request, "param", None))


@pytest.fixture
def kbench_model(request: pytest.FixtureRequest) -> str | None:
    """The agent's model, as `provider/name`."""
    return getattr(request, "param", None)


@pytest.fixture
def kbench_attempt(request: pytest.FixtureRequest) -> int:
    """Which attempt at the instance this is, from 1."""
    return getattr(request, "param", 1)


@pytest.fixture
def kbench_sandbox(request: pytest.FixtureRequest) -> str:
    """The name of the trial's sandbox. An override may also return a `SandboxProvider`."""
    return engine(request.config).settings.sandbox


@pytest.fixture
def kbench_judge(request: pytest.FixtureRequest) -> Judge:
    """`kbench_judge(outcome, criteria)` fails the test unless a model finds the criteria met."""
    from pytest_kbench.engine.python_tests import Judge

    return Judge(engine(request.config))


@pytest.fixture
def kbench_metric(request: pytest.FixtureRequest) -> Callable[[str, SupportsFloat], None]:
    """`kbench_metric(name, value)` keeps a number in the trial's result, beside its pass or fail."""
    import functools

    from pytest_kbench.engine.python_tests import keep_metric

    return functools.partial(keep_metric, engine(request.config))


@pytest.fixture
def kbench_scripted_model(request: pytest.FixtureRequest) -> Any:
    """`kbench_scripted_model(steps)` starts a loopback model server for this test, and returns it."""
    import contextlib

    from pytest_kbench.providers.scripted import ScriptedModel

    stack = contextlib.ExitStack()
    request.addfinalizer(stack.close)
    return lambda *args, **options: stack.enter_context(ScriptedModel(*args, **options))
