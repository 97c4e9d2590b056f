"""`kbench benchmark`."""

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from pytest_kbench.cli.arguments import (
    ADAPTER_PATH,
    BASE_URL,
    BENCHMARK,
    MILLISECONDS,
    MODEL_NAME,
    PATH,
    RUN_DIR,
    SECONDS,
    flag,
    own_flag_names,
    passed_to_pytest,
)
from pytest_kbench.cli.original.harness import ADAPTER, NO_ADAPTER, chosen_harness
from pytest_kbench.cli.original.variables import OFFICIAL, Variables, read_variables, unused_variables
from pytest_kbench.cli.output import print_json
from pytest_kbench.engine.state import Engine
from pytest_kbench.harnesses.kode import Kode
from pytest_kbench.project.launch import Launched, changed_variables, in_project, launch
from pytest_kbench.records.base import id_stamp
from pytest_kbench.records.errors import UsageError
from pytest_kbench.runs.listing import list_runs, with_benchmark_result

_KODE = "kode-agent-sdk"


@click.group()
def benchmark() -> None:
    """List the benchmarks, or run and grade a whole one."""


@benchmark.command("list")
def list_benchmarks() -> None:
    """Print the benchmarks' ids, your project's included, one per line. Scenarios are for `kbench eval`."""
    names = in_project(lambda engine: engine.catalog.names("benchmark"), optional=True)
    click.echo("\n".join(dict.fromkeys(name for name in (*OFFICIAL, *names) if name != "scenarios")))


@benchmark.command("run", short_help="Run and grade a benchmark.")
@BENCHMARK
@flag("--dataset", metavar="NAME|PATH", help="Default: the official one. `sample` needs no download.")
@flag(
    "--harness",
    metavar="NAME|PATH",
    help="From `kbench harness list`, or an agent's folder. Default: kode-agent-sdk if it is installed, else builtin.",
)
@ADAPTER_PATH
@MODEL_NAME
@BASE_URL
@flag("--timeout", metavar="SECONDS", kind=SECONDS, help="The agent's limit in a trial.")
@flag("--run-id", metavar="ID", help="Default: the run directory's name, else benchmark-<benchmark>-<time>.")
@RUN_DIR
@flag("--workdir", metavar="DIR", kind=PATH, help="sae only. Recorded in run.json.")
@flag("--store-dir", metavar="DIR", kind=PATH, help="sae only. Recorded in run.json.")
@flag("--sae-api-base", metavar="URL", help="Default: https://www.kaggle.com/api/v1.")
@flag("--sae-agent-id-file", metavar="PATH", help="Default: ~/.kaggle-agent-id.")
@flag("--sae-api-key-file", metavar="PATH", help="Default: ~/.kaggle-agent-api-key.")
@flag(
    "--sae-register-if-missing",
    metavar="true|false",
    help="With 1, true, yes or on: register a PUBLIC agent if those files are missing.",
)
@flag("--sae-agent-name", metavar="TEXT", help="When registering. It must be unique on Kaggle.")
@flag("--sae-agent-description", metavar="TEXT", help="When registering.")
@flag("--sae-agent-version", metavar="TEXT", help="When registering. Default: 1.0.")
@flag("--sae-agent-type", metavar="TEXT", help="When registering. Default: the harness's id.")
@flag("--sae-timeout-ms", metavar="N", kind=MILLISECONDS, help="The whole exam. Default: 1800000.")
@flag("--sae-poll-interval-ms", metavar="N", kind=MILLISECONDS, help="Default: 2000.")
@passed_to_pytest
def run_benchmark(**flags: Any) -> int:
    """Run and grade a benchmark through pytest. For sae, stdout is one JSON object.

    \b
    Variables for swe and tb2:
      TASK_NAMES (globs, commas), else N_TASKS; N_CONCURRENT, N_ATTEMPTS,
      TIMEOUT_MULTIPLIER, HARBOR_MAX_RETRIES, HARBOR_DIR
    For tau:
      TAU_ENV, TAU_TASK_SPLIT, TAU_DIR; TAU_TASK_IDS, else TAU_START_INDEX and
      TAU_END_INDEX; TAU_NUM_TRIALS, TAU_MAX_CONCURRENCY, TAU_TEMPERATURE,
      TAU_USER_MODEL, TAU_USER_MODEL_PROVIDER, TAU_USER_STRATEGY,
      TAU_RETRY_ATTEMPTS, TAU_RETRY_INITIAL_DELAY, TAU_RETRY_MAX_DELAY, TAU_RETRY_BACKOFF
    """

    exam = {name.removeprefix("sae_"): flags.pop(name) for name in list(flags) if name.startswith("sae_")}
    planned = BenchmarkRun(**flags, exam={key: value for key, value in exam.items() if value is not None})
    for note in unused_variables(planned.benchmark, os.environ):
        click.echo(note, err=True)
    with own_flag_names():
        if planned.benchmark != "sae":
            return planned.run()[0]
        with contextlib.redirect_stdout(sys.stderr):
            code, report = planned.sit_exam()
    if report:
        print_json(report)
    return code


@dataclass(frozen=True, kw_only=True)
class BenchmarkRun:
    benchmark: str
    dataset: str | None = None
    harness: str | None = None
    adapter: Path | None = None
    model_name: str | None = None
    base_url: str | None = None
    timeout: float | None = None
    run_id: str | None = None
    run_dir: Path | None = None
    workdir: Path | None = None
    store_dir: Path | None = None
    exam: Mapping[str, Any] = field(default_factory=dict)
    """The `--sae-*` flags that were given, by the name of their `sae.` option."""
    pytest_args: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.benchmark == "sae":
            return
        only_sae = {"workdir": self.workdir, "store_dir": self.store_dir}
        for name in [*(n for n, value in only_sae.items() if value), *(f"sae_{key}" for key in self.exam)]:
            raise UsageError(f"--{name.replace('_', '-')} goes with --benchmark sae only.")
        if self.run_dir and self.run_id not in (None, self.run_dir.name):
            raise UsageError(f"--run-id {self.run_id} must be the name of --run-dir, {self.run_dir.name}.")

    def run(self) -> tuple[int, Path | None]:
        """The exit code, and the run's folder if it began."""
        flags = {f"SAE_{key.upper()}": str(value) for key, value in self.exam.items()}
        variables = read_variables(self.benchmark, flags if self.benchmark == "sae" else os.environ)
        options, extra = self._options(variables), [*variables.pytest_args, *self.pytest_args]
        unset = {name: value for name, value in variables.environment.items() if not os.environ.get(name)}
        with changed_variables(unset):
            launched = launch(options, extra)
            for _ in range(variables.retries):
                if launched.folder is None or launched.exit_code == 2 or is_whole(launched.folder):
                    break
                launched = launch({**options, "run_dir": None, "resume": launched.folder}, extra)
        return _exit_code(launched), launched.folder

    def sit_exam(self) -> tuple[int, dict[str, Any] | None]:
        """The exit code, and what sae prints."""
        code, folder = self.run()
        if folder is None:
            return code, None
        run, summary = list_runs(folder)[0][0]
        folders = {"workDir": self.workdir, "storeDir": self.store_dir}
        config = run.info.harness_config | {key: str(path) for key, path in folders.items() if path}
        run.save_info(run.info.model_copy(update={"harness_config": config}))
        found = with_benchmark_result(summary, run).get("benchmarkResult") or {}
        result = next(run.results(), None)
        completed = "score" in found
        report = {"completed": completed, "runId": run.info.run_id, "runDir": str(run.path)}
        if "profileUrl" in found:
            report["profileUrl"] = found["profileUrl"]
        if not completed:
            why = result and (result.error.message if result.error else result.reason)
            kind = found.get("failureKind") or (result and result.failure_kind) or "benchmark_runtime_error"
            message = found.get("error") or why or "the exam did not end"
            report["benchmarkError"] = {"failureKind": kind, "message": message}
        return code if completed else code or 2, {**report, "benchmarkResult": found}

    def _options(self, variables: Variables) -> dict[str, object]:
        named_by_folder = self.run_dir and self.benchmark != "sae"
        return {
            **variables.options,
            "benchmark": self.benchmark,
            "dataset": self.dataset or variables.options.get("dataset") or OFFICIAL.get(self.benchmark),
            "harness": self._harness(),
            "model": self.model_name,
            "base_url": self.base_url,
            "timeout": self.timeout,
            "run_id": None if named_by_folder else self.run_id or f"benchmark-{self.benchmark}-{id_stamp()}",
            "run_dir": self.run_dir,
            "option": variables.owner_options,
        }

    def _harness(self) -> str | Path | None:
        if not (self.harness or self.adapter):
            passed_on = any(arg.startswith("--kbench-harness") for arg in self.pytest_args)
            if passed_on or self.benchmark not in OFFICIAL:
                return None
            if in_project(_has_kode, extra=self.pytest_args):
                return _KODE
            click.echo(
                "note: the KODE SDK is not installed, so the harness is builtin. --harness names another.",
                err=True,
            )
            return "builtin"
        if (
            chosen_harness(self.harness, self.adapter) == (self.harness or "").lower() == ADAPTER
            and not self.adapter
        ):
            raise UsageError(NO_ADAPTER)
        return self.adapter or self.harness


def _has_kode(engine: Engine) -> bool:
    """An SDK that was named or is broken counts, so that the run says what is wrong with it."""
    kode = engine.catalog.harness(_KODE)
    return not isinstance(kode, Kode) or kode.is_installed or "kode.sdk" in engine.settings.options


def _exit_code(launched: Launched) -> int:
    if launched.folder is None:  # such as --collect-only
        return 1 if launched.exit_code else 0
    if launched.gated:
        return launched.exit_code
    return 0 if launched.exit_code in (0, 1) and is_whole(launched.folder) else 2


def is_whole(folder: Path) -> bool:
    """Something is scored, and no trial is missing or ended in an error."""
    summaries = [summary for _, summary in list_runs(folder)[0]]
    return bool(summaries) and all(
        one["scored"] and not one["missing"] and not one["errors"] for one in summaries
    )
