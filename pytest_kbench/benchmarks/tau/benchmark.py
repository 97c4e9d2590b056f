"""The `tau` benchmark."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from pytest_kbench.benchmarks.tau.episode import CONVERSATION, play
from pytest_kbench.benchmarks.tau.official import (
    HelperModel,
    find_package,
    holds_talks,
    needs_simulator,
    official_environment,
)
from pytest_kbench.benchmarks.tau.sample import SampleEnvironment
from pytest_kbench.records.benchmark import Benchmark, Dataset, Instance, Trial
from pytest_kbench.records.errors import UsageError, choices
from pytest_kbench.records.harness import Mode
from pytest_kbench.records.result import Result, Verdict
from pytest_kbench.records.run import RunInfo
from pytest_kbench.records.settings import Options, Settings
from pytest_kbench.runs.store import RunDirectory
from pytest_kbench.system.files import digest_paths, samples_dir, write_json


def write_results(run: RunInfo, results: Iterable[Result], folder: Path) -> None:
    """Only scored trials are in it: upstream's reward of 0 for an error would bend the score."""
    directory = RunDirectory(folder, run)
    rows: list[dict[str, Any]] = []
    rewards = defaultdict(list)
    for result in results:
        if not result.scored:
            continue
        files = (directory.locate(file) for file in result.artifacts or () if file.kind == "benchmark-native")
        file = next((file for file in files if file and file.name == CONVERSATION), None)
        talk = json.loads(file.read_bytes()) if file else {"info": {}, "traj": []}
        id = int(result.instance_id) if result.instance_id.isdecimal() else result.instance_id
        rows.append({"task_id": id, "reward": float(result.ok), **talk, "trial": result.attempt - 1})
        rewards[id].append(result.ok)
    rows.sort(key=lambda row: (row["task_id"], row["trial"]))
    pass_hat = {
        str(k): sum(math.comb(sum(each), k) / math.comb(len(each), k) for each in rewards.values())
        / len(rewards)
        for k in range(1, min(map(len, rewards.values()), default=0) + 1)
    }
    simulator = run.grader.get("simulator", "")
    provider, _, user_model = simulator.partition("/") if "/" in simulator else ("", "", simulator)
    config = {
        "run_id": run.run_id,
        "model_name": run.model,
        "env": run.benchmark_config.get("env"),
        "user_model": user_model,
        "user_model_provider": provider or None,
        "user_strategy": run.grader.get("userStrategy"),
        "task_split": run.benchmark_config.get("split"),
        "num_trials": run.attempts,
    }
    average = sum(row["reward"] for row in rows) / len(rows) if rows else None
    metrics = {"average_reward": average, "pass_hat": pass_hat}
    write_json(folder / "results.json", {"config": config, "metrics": metrics, "results": rows})


_SPLITS = {"retail": ("test", "dev", "train"), "airline": ("test",)}
_ENVIRONMENT_TIMEOUT_S = 60
_NO_SIMULATOR = "none"


class TauOptions(Options):
    split: str = "test"
    user_model: str = "openai/gpt-4o"
    user_strategy: Literal["llm", "react", "verify", "reflection"] = "llm"
    max_steps: int = Field(default=30, gt=0)
    checkout: Path | None = None


class Tau(Benchmark):
    mode: Mode = "session"

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._options = settings.options_for("tau", TauOptions)

    def load(self, dataset: str | None) -> Dataset:
        if dataset in (None, "sample"):
            return self._sample()
        domain, options = str(dataset).lower(), self._options
        if domain not in _SPLITS:
            raise UsageError(f"tau has no dataset {dataset!r}. {choices(domain, ['sample', *_SPLITS])}")
        if options.split not in _SPLITS[domain]:
            raise UsageError(
                f"--kbench-option tau.split: {domain} has no split {options.split!r}. "
                f"{choices(options.split, _SPLITS[domain])}"
            )
        package = find_package(options.checkout)
        with official_environment(package, domain, options.split, _ENVIRONMENT_TIMEOUT_S) as environment:
            count = environment.tasks
        talks = needs_simulator(self._settings)
        simulator = {"simulator": options.user_model, "userStrategy": options.user_strategy}
        return Dataset(
            name=f"{domain}/{options.split}",
            kind="official",
            instances=[
                Instance(id=str(n), labels={"domain": domain}, data=(package, domain)) for n in range(count)
            ],
            paths=(package,),
            digest=f"{domain}/{options.split}@{digest_paths([package / 'envs' / domain])}",
            grader={
                **(simulator if talks else {"simulator": _NO_SIMULATOR}),
                "maxSteps": str(options.max_steps),
            },
            metrics=(),
            config={"env": domain, "split": options.split},
            helper_models=(options.user_model,) if talks else (),
        )

    def _sample(self) -> Dataset:
        folder = samples_dir() / "tau"
        tasks = json.loads((folder / "tasks.json").read_bytes())
        return Dataset(
            name="sample",
            kind="sample",
            instances=[
                Instance(id=task["id"], labels={"difficulty": task["difficulty"]}, data=task)
                for task in tasks
            ],
            paths=(folder,),
            official="retail",
            grader={"simulator": "scripted", "maxSteps": str(self._options.max_steps)},
            metrics=(),
            config={"env": "sample"},
        )

    def run(self, trial: Trial) -> Verdict:
        options, data = self._options, trial.instance.data
        if isinstance(data, dict):
            sample = SampleEnvironment(samples_dir() / "tau", data)
            return play(trial, sample, max_steps=options.max_steps, simulator="scripted")
        package, domain = data
        talks = holds_talks(trial.harness.name)
        timeout_s = self._settings.scaled(_ENVIRONMENT_TIMEOUT_S)
        with official_environment(package, domain, options.split, timeout_s) as environment:
            simulator = HelperModel(trial, "simulator", options.user_model) if talks else None
            environment.choose(int(trial.instance_id), options.user_strategy, simulator)
            name = options.user_model if talks else _NO_SIMULATOR
            return play(trial, environment, max_steps=options.max_steps, simulator=name)

    def finish(self, run: RunInfo, results: Iterable[Result], folder: Path) -> None:
        write_results(run, results, folder)
