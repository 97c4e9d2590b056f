"""The `tau2` benchmark, run from the user's own install by that install's interpreter."""

import contextlib
import importlib.util
import os
import shutil
import sys
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from pytest_kbench.benchmarks.tau.official import JsonChild, holds_talks, json_child, needs_simulator
from pytest_kbench.benchmarks.tau2.episode import Episode, needs_judge
from pytest_kbench.records.benchmark import Benchmark, Dataset, Instance, Trial
from pytest_kbench.records.errors import TrialError, UsageError, choices
from pytest_kbench.records.harness import Mode
from pytest_kbench.records.result import Verdict
from pytest_kbench.records.settings import Options, Settings
from pytest_kbench.system.files import digest_paths

_OFFICIAL_MODEL = "openai/gpt-4.1-2025-04-14"
_WITH_RETRIEVAL = "banking_knowledge"
_START_TIMEOUT_S = 300
_ENVIRONMENT_TIMEOUT_S = 60
_INSTALL = (
    "tau2-bench needs Python 3.12, or 3.13 with audioop-lts. PyPI's `tau2` is unrelated. Install it with\n"
    "  git clone https://github.com/sierra-research/tau2-bench && uv sync --project tau2-bench\n"
    "and pass --kbench-option tau2.python=tau2-bench/.venv/bin/python."
)


class Tau2Options(Options):
    python: Path | None = None
    split: str = "base"
    user_model: str = _OFFICIAL_MODEL
    judge_model: str = _OFFICIAL_MODEL
    max_steps: int = Field(default=200, gt=0)
    max_errors: int = Field(default=10, gt=0)
    retrieval: Literal["bm25", "bm25_grep", "grep_only", "full_kb", "golden_retrieval", "no_knowledge"] = (
        "bm25"
    )
    """tau2's other ways call a model around the gateway, or give the agent a shell on the host."""


class Tau2(Benchmark):
    mode: Mode = "session"

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._options = settings.options_for("tau2", Tau2Options)
        self._python = _interpreter(self._options.python)
        self._models = {"simulator": self._options.user_model, "judge": self._options.judge_model}
        self._children: dict[int, tuple[contextlib.ExitStack, JsonChild]] = {}
        """By process: a fork must neither use its parent's nor end it."""

    def load(self, dataset: str | None) -> Dataset:
        options = self._options
        domain = "mock" if dataset in (None, "sample") else str(dataset).lower()
        about = self._described(domain)
        data, tasks = Path(about["data"]), about["tasks"]
        used = [data / "tau2/domains" / domain.partition("-")[0], data / "tau2/user_simulator"]
        judged = sum(map(needs_judge, tasks))
        models = self._models if needs_simulator(self._settings) else {}
        models = {role: model for role, model in models.items() if judged or role != "judge"}
        limits = {"maxSteps": str(options.max_steps), "maxErrors": str(options.max_errors)}
        retrieval = {"retrieval": options.retrieval} if domain == _WITH_RETRIEVAL else {}
        unjudged = f"oracle and nop hold no real talk, so they are not judged: {judged} of {len(tasks)} tasks"
        return Dataset(
            name=f"{domain}/{options.split}",
            kind="sample" if domain == "mock" else "official",
            official="retail" if domain == "mock" else None,
            instances=[Instance(id=task["id"], labels={"domain": domain}, data=task) for task in tasks],
            paths=(data,),
            digest=f"{domain}/{options.split}@{digest_paths(used)}",
            grader={"tau2": about["version"], "simulator": "none", **models, **limits, **retrieval},
            config={"env": domain, "split": options.split},
            helper_models=tuple(dict.fromkeys(models.values())),
            warnings=(unjudged,) if judged and not models else (),
        )

    def run(self, trial: Trial) -> Verdict:
        limits = {"max_steps": self._options.max_steps, "max_errors": self._options.max_errors}
        setting = self._setting(trial.instance.labels["domain"]) | limits
        models = self._models if holds_talks(trial.harness.name) else {}
        return Episode(trial, self._child(), setting, models).play()

    def close(self) -> None:
        if started := self._children.pop(os.getpid(), None):
            with contextlib.suppress(ChildProcessError):
                started[0].close()

    def _setting(self, domain: str) -> dict[str, Any]:
        return {"domain": domain, "retrieval": self._options.retrieval if domain == _WITH_RETRIEVAL else None}

    def _described(self, domain: str) -> dict[str, Any]:
        split = self._options.split
        try:
            about = self._child().ask(self._setting(domain) | {"split": split}, timeout_s=_START_TIMEOUT_S)
        except TrialError as error:
            raise UsageError(f"{error}\n{_INSTALL}") from error
        except OSError as error:
            raise UsageError(f"{self._python} does not start: {error.strerror}.\n{_INSTALL}") from error
        if "error" in about:
            raise UsageError(
                f"tau2 cannot load {domain} with {self._python}: {about['error']}\nIt reads its data from its "
                f"clone, or from TAU2_DATA_DIR. {_WITH_RETRIEVAL} also needs its extra `knowledge`."
            )
        if "splits" not in about:
            raise UsageError(f"tau2 has no dataset {domain!r}. {choices(domain, about['domains'])}")
        if "tasks" not in about:
            raise UsageError(
                f"--kbench-option tau2.split: {domain} has no split {split!r}. {choices(split, about['splits'])}"
            )
        return about

    def _child(self) -> JsonChild:
        """It serves one trial after another, since the library takes seconds to import."""
        started = self._children.get(os.getpid())
        if started and started[1].is_ready:
            return started[1]
        self.close()
        argv = [self._python, str(Path(__file__).with_name("child.py"))]
        timeout_s = self._settings.scaled(_ENVIRONMENT_TIMEOUT_S)
        with contextlib.ExitStack() as stack:
            child = stack.enter_context(json_child(f"tau2, run by {self._python},", argv, timeout_s))
            child.receive(_START_TIMEOUT_S)
            self._children[os.getpid()] = stack.pop_all(), child
        return child


def _interpreter(named: Path | None) -> str:
    """Links are not resolved: a virtual environment is known by the link's own place."""
    if named:
        path = Path(os.path.expanduser(named))
        for each in (path.absolute(), path, path / "bin/python", path / ".venv/bin/python"):
            if found := shutil.which(each):
                return os.path.abspath(found)
        raise UsageError(f"--kbench-option tau2.python: {named} is no Python interpreter.\n{_INSTALL}")
    if (command := shutil.which("tau2")) and (python := Path(command).resolve().with_name("python")).exists():
        return str(python)
    if importlib.util.find_spec("tau2"):
        return sys.executable
    raise UsageError(f"tau2 is not installed. {_INSTALL}")
