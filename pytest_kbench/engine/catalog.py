"""Benchmarks, harnesses and sandboxes by name, each made once per process."""

import contextlib
import functools
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import pytest

from pytest_kbench.records.benchmark import Benchmark, Requirement
from pytest_kbench.records.errors import UsageError, choices
from pytest_kbench.records.harness import Harness, HarnessInfo, Mode, SessionHarness, TaskHarness
from pytest_kbench.records.sandbox import Sandbox, SandboxProvider, SandboxSpec
from pytest_kbench.records.settings import Settings

OTHER_OPTION_OWNERS = (
    "adapter",
    "container",
    "gateway",
    "judge",
    "kode",
    "price",
    "replay",
    "runner",
    "service",
    "setup",
    "simulator",
)
"""Prefixes of `--kbench-option` keys that are not the name of a benchmark, harness or sandbox."""

FOLDER_HARNESSES = {
    "adapter.manifest.json": "pytest_kbench.harnesses.adapter.harness:Adapter",
    "runner.sh": "pytest_kbench.harnesses.runner:Runner",
    "agent.toml": "pytest_kbench.harnesses.declared:from_folder",
}
"""By the file that marks the folder, first match first. These take the settings and the folder."""


def pytest_kbench_benchmarks() -> Mapping[str, str]:
    return {
        "swe": "pytest_kbench.benchmarks.swe.benchmark:Swe",
        "tb2": "pytest_kbench.benchmarks.tb2.benchmark:Tb2",
        "tau": "pytest_kbench.benchmarks.tau:Tau",
        "tau2": "pytest_kbench.benchmarks.tau2.benchmark:Tau2",
        "sae": "pytest_kbench.benchmarks.sae:Sae",
        "scenarios": "pytest_kbench.benchmarks.scenarios.benchmark:Scenarios",
    }


DECLARED_AGENTS = ("mini-swe-agent", "opencode", "qwen-code", "claude-agent-acp")
"""Each is a file in `harnesses/agents`."""


def _declared(name: str, settings: Settings) -> Harness:
    from pytest_kbench.harnesses.declared import from_name

    return from_name(name, settings)


def pytest_kbench_harnesses() -> Mapping[str, str | Callable[[Settings], Harness]]:
    return {
        "oracle": "pytest_kbench.harnesses.controls:Oracle",
        "nop": "pytest_kbench.harnesses.controls:Nop",
        "builtin": "pytest_kbench.harnesses.builtin:Builtin",
        "codex": "pytest_kbench.harnesses.agent_clis:Codex",
        "claude-code": "pytest_kbench.harnesses.agent_clis:ClaudeCode",
        "gemini-cli": "pytest_kbench.harnesses.agent_clis:GeminiCli",
        **{name: functools.partial(_declared, name) for name in DECLARED_AGENTS},
        "acp": "pytest_kbench.harnesses.declared:from_options",
        "kode-agent-sdk": "pytest_kbench.harnesses.kode:Kode",
        "command": "pytest_kbench.harnesses.command:RunCommand",
    }


def pytest_kbench_sandboxes() -> Mapping[str, str]:
    return {
        "local": "pytest_kbench.sandboxes.local:Local",
        "bwrap": "pytest_kbench.sandboxes.bwrap:Bwrap",
        "docker": "pytest_kbench.sandboxes.container:Docker",
        "podman": "pytest_kbench.sandboxes.container:Podman",
        "harbor": "pytest_kbench.sandboxes.harbor:Harbor",
    }


def merged(answers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Hook answers come newest plugin first, and the newest wins."""
    return {name: value for answer in reversed(list(answers)) for name, value in answer.items()}


_PROTOCOLS = {
    base
    for protocol in (Benchmark, TaskHarness, SessionHarness, SandboxProvider, Sandbox)
    for base in protocol.__mro__
}
_REQUIRED = {
    "benchmark": ("load", "run"),
    "harness": ("info",),
    "sandbox": ("name", "isolation", "start"),
    "started sandbox": ("workdir", "exec", "put", "get", "kill_processes"),
}


def _made_by(factory: Any, settings: Settings) -> Any:
    """A factory that needs no settings need not take them."""
    if isinstance(factory, type) and not any(  # a protocol's own `__init__` claims to take anything
        "__init__" in vars(own) for own in factory.__mro__ if own not in _PROTOCOLS
    ):
        return factory()
    return factory(settings) if inspect.signature(factory).parameters else factory()


def _complete(kind: str, name: str, made: Any) -> Any:
    """Refuse a plugin's object that lacks part of its protocol, before an agent gets the blame for it."""

    def lacks(member: str) -> bool:
        found = inspect.getattr_static(made, member, None)
        inherited = any(found is vars(protocol).get(member) for protocol in _PROTOCOLS)
        return not hasattr(made, member) if found is None else inherited

    missing = [member for member in _REQUIRED[kind] if lacks(member)]
    if kind == "harness" and not missing:
        if not isinstance(made.info, HarnessInfo):
            raise UsageError(f"the harness {name!r}: `info` must be a HarnessInfo.")
        methods = ("run" if mode == "task" else "step" for mode in made.info.modes)
        missing = [method for method in methods if lacks(method)]
    if missing:
        listed = ", ".join(f"`{member}`" for member in missing)
        raise UsageError(
            f"the {kind} {name!r} ({type(made).__name__}) lacks {listed}. Add what is missing: the "
            "protocol's docstrings are the contract."
        )
    return made


class Catalog:
    def __init__(
        self, config: pytest.Config, settings: Settings, import_env: Callable[[], Mapping[str, str]]
    ) -> None:
        self._settings = settings
        self._config = config
        self._import_env = import_env
        self._here = config.invocation_params.dir
        self._factories = {
            "benchmark": merged(config.hook.pytest_kbench_benchmarks()),
            "harness": merged(config.hook.pytest_kbench_harnesses()),
            "sandbox": merged(config.hook.pytest_kbench_sandboxes()),
        }
        self._made: dict[tuple[str, str], Any] = {}
        for kind, factories in self._factories.items():
            for name, factory in factories.items():
                if not (isinstance(factory, str) or callable(factory)):
                    raise UsageError(
                        f"a plugin gives a {type(factory).__name__} for the {kind} {name!r}. Give its class, "
                        'a function that makes it, or "module:attribute".'
                    )

    def names(self, kind: str) -> list[str]:
        return list(self._factories[kind])

    def check_option_owners(self) -> None:
        owners = [
            *(name for names in self._factories.values() for name in names),
            *OTHER_OPTION_OWNERS,
        ]
        for key in self._settings.options:
            if (owner := key.partition(".")[0]) not in owners:
                raise UsageError(
                    f"--kbench-option {key}: nothing is called {owner!r}. {choices(owner, owners, most=40)}"
                )

    def benchmark(self, name: str) -> Benchmark:
        benchmark: Benchmark = self._named("benchmark", name)
        return benchmark

    def sandbox(self, name: str) -> SandboxProvider:
        if name.count(":") > 1:  # NAME:MODULE:CLASS
            self._make_project_importable()
        sandbox: SandboxProvider = self._named("sandbox", name.partition(":")[0], also=["auto"])
        return sandbox

    def harness(self, choice: object) -> Harness:
        """From a name, a folder, `module:function`, a function or a harness."""
        if isinstance(choice, os.PathLike):
            choice = os.path.abspath(self._settings.root / os.fspath(choice))
        if not isinstance(choice, str):
            return self._from_object(choice)
        if choice in (*DECLARED_AGENTS, "acp") and any(
            (self._here / choice / marker).is_file() for marker in FOLDER_HARNESSES
        ):
            choice = f"./{choice}"  # a project may have had this folder before we had the name
        if choice.lower() in self._factories["harness"]:
            choice = choice.lower()
        elif choice not in self._factories["harness"] and ("harness", choice) not in self._made:
            path = Path(os.path.abspath(self._here / choice))
            if re.match(r"(?i)https?://", choice):
                from pytest_kbench.harnesses.service import Service

                self._made["harness", choice] = Service(self._settings, choice)
            elif path.exists() or "/" in choice or choice.startswith("."):
                self._made["harness", choice] = self._from_folder(path)
            elif ":" in choice:
                self._made["harness", choice] = self._from_object(self._imported(choice))
        harness: Harness = self._named("harness", choice, also=["./FOLDER", "MODULE:FUNCTION", "http://HOST"])
        return harness

    def _named(self, kind: str, name: str, also: Iterable[str] = ()) -> Any:
        if (kind, name) not in self._made:
            factory = self._factories[kind].get(name)
            if factory is None:
                known = [*self._factories[kind], *also]
                raise UsageError(f"--kbench-{kind}: unknown {kind} {name!r}. {choices(name, known, most=30)}")
            try:
                factory = pkgutil.resolve_name(factory) if isinstance(factory, str) else factory
            except (ImportError, AttributeError, ValueError) as error:
                raise UsageError(
                    f"the {kind} {name!r} cannot be imported from {factory}: {error}."
                ) from error
            self._made[kind, name] = _complete(kind, name, _made_by(factory, self._settings))
            if kind == "benchmark" and hasattr(self._made[kind, name], "close"):
                self._config.add_cleanup(self._made[kind, name].close)
        return self._made[kind, name]

    def _from_folder(self, path: Path) -> Any:
        folder = path.parent if path.name in FOLDER_HARNESSES else path
        for marker, factory in FOLDER_HARNESSES.items():
            if (folder / marker).is_file() and (folder == path or path.name == marker):
                return pkgutil.resolve_name(factory)(self._settings, folder)
        problem = "is not a folder with" if path.exists() else "does not exist. Give a folder with"
        raise UsageError(f"--kbench-harness: {path} {problem} {' or '.join(FOLDER_HARNESSES)}.")

    def _make_project_importable(self) -> None:
        if (root := str(self._settings.root)) not in sys.path:
            sys.path.append(root)
            self._config.add_cleanup(lambda: sys.path.remove(root) if root in sys.path else None)

    def _imported(self, name: str) -> object:
        from pytest_kbench.system.process import environment

        self._make_project_importable()
        try:
            with environment(self._import_env()):
                return pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(f"--kbench-harness: cannot import {name}: {error}.") from error
        except UsageError:
            raise
        except Exception as error:  # such as an SDK's client that finds no key
            raise UsageError(f"--kbench-harness: importing {name} raised {error!r}.") from error

    def _from_object(self, value: Any) -> Harness:
        if isinstance(getattr(value, "info", None), HarnessInfo):
            made = _made_by(value, self._settings) if isinstance(value, type) else value
            harness: Harness = _complete("harness", value.info.name, made)
            return harness
        if not callable(value):
            raise UsageError(
                f"kbench_harness must be a name, a folder, a Harness or a function, not {type(value).__name__}."
            )
        from pytest_kbench.harnesses.function import FunctionHarness

        return FunctionHarness(value)


_ENGINES = ("docker", "podman")


class UnfitSandbox(UsageError):
    """The chosen sandbox works, but not for this instance."""


class Placement:
    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self._catalog = catalog
        self._settings = settings
        self._problems: dict[str, str | None] = {}

    def choose(
        self, asked: str | SandboxProvider, requires: Requirement, harness: HarnessInfo, mode: Mode
    ) -> SandboxProvider:
        """A `UsageError` if there is none."""
        if requires == "in_place" or harness.on_host:
            provider = self._catalog.sandbox("local")
        elif asked == "auto":
            provider = self._automatic(requires, harness, mode)
        else:
            provider = (
                self._catalog.sandbox(asked)
                if isinstance(asked, str)
                else _complete("sandbox", "custom", asked)
            )
            if problem := self._problem(provider):
                raise UsageError(problem)
        if provider.isolation == "none" and self._settings.network in ("model", "none"):
            raise UsageError(
                f"--kbench-network={self._settings.network} cannot be enforced on the host, where "
                f"{harness.name} would run. Use bwrap, docker or podman, or leave the option out."
            )
        fits = {"root": provider.isolation != "none", "image": provider.isolation in ("container", "remote")}
        if not fits.get(requires, True):
            why = (
                f"{harness.name} runs on the host" if harness.on_host else f"{provider.name} is no container"
            )
            able = "docker or podman" if requires == "image" else "docker, podman or bwrap"
            raise UnfitSandbox(
                f"the task needs its own file system, and {why}. Use --kbench-sandbox with {able}."
            )
        return provider

    def _automatic(self, requires: Requirement, harness: HarnessInfo, mode: Mode) -> SandboxProvider:
        names = ("bwrap", *_ENGINES) if requires == "nothing" else _ENGINES
        for name in names:
            if not self._problem(provider := self._catalog.sandbox(name)):
                return provider
        tried = "".join(f"\n  {name}: {self._problem(self._catalog.sandbox(name))}" for name in names)
        if requires != "nothing":
            other = (
                " --kbench-sandbox=bwrap runs it on this machine's programs." if requires == "root" else ""
            )
            raise UsageError(f"the task declares an image, and no container engine works.{other}{tried}")
        if harness.uses_model == "always" and mode == "task":
            raise UsageError(
                f"{harness.name} lets a model run commands, and no sandbox works here. Install one, or "
                f"accept the risk with --kbench-sandbox=local.{tried}"
            )
        return self._catalog.sandbox("local")

    def _problem(self, provider: SandboxProvider) -> str | None:
        if provider.name not in self._problems:
            try:
                provider.check()
                if not type(provider).__module__.startswith("pytest_kbench."):
                    _try_out(provider)
                self._problems[provider.name] = None
            except UsageError as error:
                self._problems[provider.name] = str(error)
        return self._problems[provider.name]


def _try_out(provider: SandboxProvider) -> None:
    """Only a started sandbox shows what it lacks. One that cannot start without a task is left to the trials."""
    with contextlib.ExitStack() as stack:
        try:
            sandbox = stack.enter_context(provider.start(SandboxSpec()))
        except Exception:
            return
        _complete("started sandbox", provider.name, sandbox)
