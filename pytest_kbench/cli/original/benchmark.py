"""`kbench benchmark`."""

import contextlib
import sys
from typing import Any

import click

from pytest_kbench.cli.arguments import (
    ADAPTER,
    BASE_URL,
    BENCHMARKS,
    MILLISECONDS,
    MODEL_NAME,
    PATH,
    RUN_DIR,
    flag,
    own_flag_names,
    passed_to_pytest,
)
from pytest_kbench.cli.output import print_json


@click.group()
def benchmark() -> None:
    """List the benchmarks, or run and grade a whole one."""


@benchmark.command("list")
def list_benchmarks() -> None:
    """Print the benchmarks' ids, one per line."""
    click.echo("\n".join(BENCHMARKS.choices))


@benchmark.command("run", short_help="Run and grade a benchmark.")
@flag("--benchmark", metavar="swe|tb2|tau|sae", kind=BENCHMARKS, required=True, help="The benchmark.")
@flag("--dataset", metavar="NAME|PATH", help="Default: the official one. `sample` needs no download.")
@flag(
    "--harness",
    metavar="NAME|PATH",
    help="From `kbench harness list`, or an agent's folder. Default: kode-agent-sdk.",
)
@ADAPTER
@MODEL_NAME
@BASE_URL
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

    Exits with 0 once every trial has a verdict, whatever the score, and with 2 if one is missing or ended in
    an error. With a gate after `--`, it exits as the gate says.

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
    from pytest_kbench.cli.original.benchmark_run import BenchmarkRun

    exam = {name.removeprefix("sae_"): flags.pop(name) for name in list(flags) if name.startswith("sae_")}
    planned = BenchmarkRun(**flags, exam={key: value for key, value in exam.items() if value is not None})
    for note in planned.notes():
        click.echo(note, err=True)
    with own_flag_names():
        if planned.benchmark != "sae":
            return planned.run()[0]
        with contextlib.redirect_stdout(sys.stderr):
            code, report = planned.sit_exam()
    if report:
        print_json(report)
    return code
