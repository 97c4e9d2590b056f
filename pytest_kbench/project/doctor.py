"""`kbench doctor`: what works in this project and on this machine, and how to fix the rest."""

import dataclasses
import functools
import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import pytest_kbench
from pytest_kbench.benchmarks.scenarios.suite import Suite, load_suite
from pytest_kbench.checks.judge import DEFAULT_MODELS, judge_model
from pytest_kbench.engine.catalog import DECLARED_AGENTS, Catalog
from pytest_kbench.engine.state import Engine
from pytest_kbench.project.evaluation import NoScenarios, scenario_folder
from pytest_kbench.project.launch import in_project, judge_access
from pytest_kbench.project.traced_call import traced_call
from pytest_kbench.providers.access import (
    PROVIDERS,
    direct_access,
    known_providers,
    provider_variables,
    split_model,
)
from pytest_kbench.providers.scripted import ScriptedModel
from pytest_kbench.records.errors import KbenchError, UsageError
from pytest_kbench.records.settings import Settings
from pytest_kbench.reports.figures import counted, dollars
from pytest_kbench.runs.store import DEFAULT_RUNS
from pytest_kbench.sandboxes.container.engine import check_emulation
from pytest_kbench.system.secrets import Redactor

_UNCHECKED = ("local", "harbor", "oracle", "nop", "builtin", "command", "acp")
"""They need no program, or one that only their option names."""


@dataclass(frozen=True, slots=True)
class Diagnosis:
    name: str
    ok: bool
    detail: str
    """What was found and, if it is not ok, what to do."""
    hard: bool = False
    """Broken, and not merely absent."""


def examine(*, models: Sequence[str] = (), offline: bool = False, programs: bool = True) -> list[Diagnosis]:
    """Of the current folder. `programs` adds sandboxes and harnesses. It starts pytest in this process."""
    versions = f"pytest-kbench {pytest_kbench.__version__}, Python {platform.python_version()}"
    try:
        findings = in_project(lambda engine: _examined(engine, models, offline, programs))
    except UsageError as error:
        findings = [Diagnosis("settings", False, str(error), hard=True)]
    return [Diagnosis("versions", True, versions), *findings]


def _examined(engine: Engine, models: Sequence[str], offline: bool, programs: bool) -> list[Diagnosis]:
    settings, variables = engine.settings, provider_variables(engine.settings)
    findings = [*_of_scenarios(settings), _tried("run folder", _run_folder), _keys(settings)]
    calls: dict[str, Callable[[], str]] = {"traced call": _scripted_call}
    for model in () if offline else models or _models_to_call(settings):
        calls[f"call to {model}"] = functools.partial(_call, model, settings)
    with ThreadPoolExecutor(len(calls)) as pool:
        findings += pool.map(_tried, calls, calls.values())
    for name in () if offline or models else _keyed(settings):
        if not any(call.lower().startswith(f"call to {name}/") for call in calls):
            findings.append(
                Diagnosis(f"call to {name}", False, f"not tried. Name a model: --model={name}/NAME")
            )
    findings += _of_programs(engine.catalog, settings) if programs else ()
    if programs and platform.machine().lower() in ("arm64", "aarch64"):
        findings.append(_tried("amd64 images", functools.partial(check_emulation, settings), hard=False))
    redactor = Redactor()
    redactor.add_environment(variables)
    return [dataclasses.replace(one, detail=redactor.text(one.detail)) for one in findings]


def verdict(findings: Sequence[Diagnosis]) -> dict[str, Any]:
    broken = [finding.name for finding in findings if finding.hard]
    return {
        "ready": not broken,
        "passed": sum(finding.ok for finding in findings),
        "total": len(findings),
        "checks": list(map(dataclasses.asdict, findings)),
        "failures": [finding.name for finding in findings if not finding.ok],
        "hard_failures": broken,
    }


def _tried(name: str, check: Callable[[], str], *, hard: bool = True) -> Diagnosis:
    try:
        return Diagnosis(name, True, check())
    except (KbenchError, OSError) as error:
        return Diagnosis(name, False, str(error), hard)


def _of_scenarios(settings: Settings) -> Iterator[Diagnosis]:
    try:
        suite = load_suite(folder := scenario_folder(None), settings.checks)
    except UsageError as error:
        yield Diagnosis("scenarios", False, str(error), hard=not isinstance(error, NoScenarios))
        return
    size = f"{counted(len(suite.scenarios), 'scenario')} and {counted(len(suite.cases), 'instance')}"
    yield Diagnosis("scenarios", True, f"{size} in {os.path.relpath(folder)}")
    if not settings.harnesses:
        yield _tried("run_command", functools.partial(_commands, suite), hard=False)
    elif "command" not in settings.harnesses and any(one.run_command for one in suite.scenarios.values()):
        fix = "To use them, run: kbench eval -- --kbench-harness=command"
        yield Diagnosis("run_command", False, f"not used, since kbench_harness names the agent. {fix}")
    if any(scenario.uses_judge for scenario in suite.scenarios.values()):
        yield _tried("judge", functools.partial(_judge, settings))


def _commands(suite: Suite) -> str:
    """A guess, since only a trial knows the agent's PATH."""
    path = os.pathsep.join([".venv/bin", os.environ.get("PATH", os.defpath)])
    for scenario in suite.scenarios.values():
        program, *words = scenario.run_command or [""]
        if not program:
            problem = "there is no run_command. Add one, or name an agent with --kbench-harness."
        elif program != "python" and not shutil.which(program, path=path):
            problem = f"{program!r} is not on PATH. Install it, or correct run_command."
        elif (
            words
            and words[0].endswith((".py", ".js", ".ts", ".sh"))
            and not _is_file(words[0], scenario.files)
        ):
            problem = f"{words[0]} does not exist. Give its path from the project's folder."
        else:
            continue
        raise scenario.document.refusal(("run_command",), problem)
    return "each program is there"


def _is_file(name: str, starting_files: Mapping[str, str] | None) -> bool:
    return os.path.isfile(name) or name in (starting_files or ())


def _judge(settings: Settings) -> str:
    if settings.replay:
        return f"answered from {os.path.relpath(settings.replay)}"
    access = judge_access(settings)
    return f"{access.provider}/{access.name}"


def _run_folder() -> str:
    nearest = next(path for path in (DEFAULT_RUNS, *DEFAULT_RUNS.parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        fix = "Make it a writable folder, or pass --kbench-run-dir=DIR."
        raise UsageError(f"cannot write in {nearest.absolute()}: {error.strerror}. {fix}") from error
    return f"{DEFAULT_RUNS} can be written"


def _keys(settings: Settings) -> Diagnosis:
    variables = provider_variables(settings)
    names = dict.fromkeys(
        name for provider in known_providers(settings).values() for name in provider.key_variables
    )
    found = [
        f"{name} ({'exported' if os.environ.get(name, '').strip() else 'from .env or the ini file'})"
        for name in (*names, *filter(None, [settings.api_key_env]))
        if name in variables
    ]
    fix = "Export OPENAI_API_KEY, ANTHROPIC_API_KEY or GEMINI_API_KEY, or put it in .env."
    return Diagnosis("keys", bool(found), ", ".join(found) or f"none, which only real models need. {fix}")


def _keyed(settings: Settings) -> list[str]:
    variables, known = provider_variables(settings), known_providers(settings).values()
    return [one.name for one in known if variables.keys() & one.key_variables or not one.needs_key]


def _models_to_call(settings: Settings) -> list[str]:
    """The project's own models and its judge, and a default one for each other provider that has a key."""
    keyed = _keyed(settings)
    models = list(settings.models)
    if DEFAULT_MODELS.keys() & keyed or "judge.model" in settings.options:
        models.append(judge_model(dataclasses.replace(settings, replay=None)))
    providers = {model: model.partition("/")[0].lower() for model in models}
    providers |= {model: name for name, model in DEFAULT_MODELS.items() if name not in providers.values()}
    own_key = settings.api_key_env in provider_variables(settings)
    return [
        model for model, name in providers.items() if name in keyed or (own_key and model in settings.models)
    ]


def _scripted_call() -> str:
    theirs = tuple(f"{provider.prefix}_" for provider in PROVIDERS.values())
    variables = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    with ScriptedModel(["OK"]) as model:
        try:
            traced_call("openai/scripted", variables | model.env("openai") | {"no_proxy": "127.0.0.1"}, {})
        except UsageError as error:
            raise UsageError(
                f"{error}\nAllow connections to 127.0.0.1, or install pytest-kbench anew."
            ) from None
    return "an agent's call to a scripted model was traced by the gateway"


def _call(model: str, settings: Settings) -> str:
    is_agents = model in settings.models
    provider, name = split_model(model, known_providers(settings))
    direct_access(model, settings, flags=is_agents)  # refuses a bad name or a missing key
    flags = {"model": model, "base_url": settings.base_url, "api_key_env": settings.api_key_env}
    prices = [f"{key}={value}" for key, value in settings.options.items() if key.startswith("price.")]
    # An agent gets such a provider only if its model names it.
    named = {"model": model} if provider.address_in_code or not provider.needs_key else {}
    options = {"option": prices, "provider": list(settings.providers), **(flags if is_agents else named)}
    try:
        result = traced_call(model, provider_variables(settings), options)
    except UsageError as error:
        suspects = f"{provider.key_variables[0]} and {provider.url_variables[0]}"
        raise UsageError(
            f"{error}\nCheck {suspects}, or name a model that you can use with --model."
        ) from None
    if result.usage and (cost_usd := result.usage.cost_usd) is not None:
        return f"answered and traced, for {dollars(cost_usd)}"
    return f"answered and traced. max_cost needs its price: --kbench-option price.{name}=IN,OUT"


def _of_programs(catalog: Catalog, settings: Settings) -> Iterator[Diagnosis]:
    """The benchmarks, sandboxes and harnesses that need something of this machine, a project's own included."""

    def sandbox(name: str) -> str:
        catalog.sandbox(name).check()
        return "works"

    def harness(name: str) -> str:
        version = catalog.harness(name).probe("none")
        return (
            f"{version} is installed on first use"
            if name in DECLARED_AGENTS
            else " ".join(filter(None, ("works", version)))
        )

    def tau2() -> str:
        dataset = catalog.benchmark("tau2").load(settings.dataset if is_chosen else None)
        return f"version {dataset.grader['tau2']}, with {counted(len(dataset.instances), 'task')} in {dataset.name}"

    is_chosen = "tau2" in settings.benchmarks
    yield _tried("benchmark tau2", tau2, hard=is_chosen or "tau2.python" in settings.options)
    for kind, check, chosen in (
        ("sandbox", sandbox, [settings.sandbox]),
        ("harness", harness, settings.harnesses),
    ):
        for name in catalog.names(kind):
            if name not in _UNCHECKED:
                yield _tried(f"{kind} {name}", functools.partial(check, name), hard=name in chosen)
