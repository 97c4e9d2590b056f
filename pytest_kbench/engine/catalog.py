"""Benchmarks, harnesses and sandboxes by name, each made once per process."""

import os
import pkgutil
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pytest

from pytest_kbench.plugin import ENGINE
from pytest_kbench.records.benchmark import Benchmark
from pytest_kbench.records.errors import UsageError, choices
from pytest_kbench.records.harness import Harness, HarnessInfo
from pytest_kbench.records.sandbox import SandboxProvider
from pytest_kbench.records.settings import Settings

OTHER_OPTION_OWNERS = ("adapter", "container", "gateway", "judge", "kode", "price", "replay", "runner")
"""Prefixes of `--kbench-option` keys that are not the name of a benchmark, harness or sandbox."""

FOLDER_HARNESSES = {
    "adapter.manifest.json": "pytest_kbench.harnesses.adapter.harness:Adapter",
    "runner.sh": "pytest_kbench.harnesses.runner:Runner",
}
"""By the file that marks the folder, first match first. These take the settings and the folder."""


def pytest_kbench_benchmarks() -> Mapping[str, str]:
    return {
        "swe": "pytest_kbench.benchmarks.swe.benchmark:Swe",
        "tb2": "pytest_kbench.benchmarks.tb2.benchmark:Tb2",
        "tau": "pytest_kbench.benchmarks.tau:Tau",
        "sae": "pytest_kbench.benchmarks.sae:Sae",
        "scenarios": "pytest_kbench.benchmarks.scenarios.benchmark:Scenarios",
    }


def pytest_kbench_harnesses() -> Mapping[str, str]:
    return {
        "oracle": "pytest_kbench.harnesses.controls:Oracle",
        "nop": "pytest_kbench.harnesses.controls:Nop",
        "builtin": "pytest_kbench.harnesses.builtin:Builtin",
        "codex": "pytest_kbench.harnesses.agent_clis:Codex",
        "claude-code": "pytest_kbench.harnesses.agent_clis:ClaudeCode",
        "gemini-cli": "pytest_kbench.harnesses.agent_clis:GeminiCli",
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


class Catalog:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._settings = settings
        self._config = config
        self._here = config.invocation_params.dir
        self._factories = {
            "benchmark": merged(config.hook.pytest_kbench_benchmarks()),
            "harness": merged(config.hook.pytest_kbench_harnesses()),
            "sandbox": merged(config.hook.pytest_kbench_sandboxes()),
        }
        self._made: dict[tuple[str, str], Any] = {}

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
        sandbox: SandboxProvider = self._named("sandbox", name.partition(":")[0], also=["auto"])
        return sandbox

    def harness(self, choice: object) -> Harness:
        """From a name, a folder, `module:function`, a function or a harness."""
        if isinstance(choice, os.PathLike):
            choice = os.path.abspath(self._settings.root / os.fspath(choice))
        if not isinstance(choice, str):
            return self._from_object(choice)
        if choice.lower() in self._factories["harness"]:
            choice = choice.lower()
        elif choice not in self._factories["harness"] and ("harness", choice) not in self._made:
            path = Path(os.path.abspath(self._here / choice))
            if path.exists() or "/" in choice or choice.startswith("."):
                self._made["harness", choice] = self._from_folder(path)
            elif ":" in choice:
                self._made["harness", choice] = self._from_object(self._imported(choice))
        harness: Harness = self._named("harness", choice, also=["./FOLDER", "MODULE:FUNCTION"])
        return harness

    def _named(self, kind: str, name: str, also: Iterable[str] = ()) -> Any:
        if (kind, name) not in self._made:
            factory = self._factories[kind].get(name)
            if factory is None:
                known = [*self._factories[kind], *also]
                raise UsageError(f"--kbench-{kind}: unknown {kind} {name!r}. {choices(name, known, most=30)}")
            factory = pkgutil.resolve_name(factory) if isinstance(factory, str) else factory
            self._made[kind, name] = factory(self._settings)
        return self._made[kind, name]

    def _from_folder(self, path: Path) -> Any:
        folder = path.parent if path.name in FOLDER_HARNESSES else path
        for marker, factory in FOLDER_HARNESSES.items():
            if (folder / marker).is_file() and (folder == path or path.name == marker):
                return pkgutil.resolve_name(factory)(self._settings, folder)
        problem = "is not a folder with" if path.exists() else "does not exist. Give a folder with"
        raise UsageError(f"--kbench-harness: {path} {problem} {' or '.join(FOLDER_HARNESSES)}.")

    def _imported(self, name: str) -> object:
        from pytest_kbench.harnesses.function import environment

        if str(self._settings.root) not in sys.path:
            sys.path.append(str(self._settings.root))
        try:
            with environment(self._config.stash[ENGINE].models.standing_env()):
                return pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(f"--kbench-harness: cannot import {name}: {error}.") from error
        except UsageError:
            raise
        except Exception as error:  # such as an SDK's client that finds no key
            raise UsageError(f"--kbench-harness: importing {name} raised {error!r}.") from error

    def _from_object(self, value: Any) -> Harness:
        harness: Harness = value
        if isinstance(getattr(value, "info", None), HarnessInfo):
            return value(self._settings) if isinstance(value, type) else harness
        if not callable(value):
            raise UsageError(
                f"kbench_harness must be a name, a folder, a Harness or a function, not {type(value).__name__}."
            )
        from pytest_kbench.harnesses.function import FunctionHarness

        return FunctionHarness(value)
