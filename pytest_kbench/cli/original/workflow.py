"""`kbench workflow`."""

import contextlib
import json
import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import click
import pytest

from pytest_kbench.cli.merge import merge_runs
from pytest_kbench.cli.original.benchmark import is_whole
from pytest_kbench.cli.original.variables import OFFICIAL, read_variables
from pytest_kbench.cli.output import write_output
from pytest_kbench.engine.state import ENGINE
from pytest_kbench.project.launch import changed_variables, in_project, launch, without_defaults
from pytest_kbench.providers.access import PROVIDERS, direct_access
from pytest_kbench.records.errors import UsageError, choices
from pytest_kbench.records.settings import Settings
from pytest_kbench.reports.functions import gate_run, render_report
from pytest_kbench.runs.listing import list_runs
from pytest_kbench.runs.selection import shard_of
from pytest_kbench.system.files import write_json
from pytest_kbench.system.scratch import scratch_folder
from pytest_kbench.system.text import printable, tail

_PATH = click.Path(path_type=Path)


@click.group()
@click.option("--benchmark", envvar="KBENCH_BENCHMARK", show_envvar=True, default="", help="Which to run.")
@click.option("--inputs", envvar="KBENCH_INPUTS", show_envvar=True, default="{}", help="Its inputs, as JSON.")
def workflow(benchmark: str, inputs: str) -> None:
    """The steps of the eval-*.yml GitHub workflows."""


def _chosen() -> "Workflow":
    group = click.get_current_context().parent
    assert group
    return Workflow(group.params["benchmark"], group.params["inputs"])


@workflow.command()
@click.option("--manifest", type=_PATH, help="Write the instances of each shard to this JSON file.")
def plan(manifest: Path | None) -> None:
    """Check the inputs, and print the shard matrix as job outputs."""

    outputs, shards = _chosen().plan()
    if manifest:
        manifest.parent.mkdir(parents=True, exist_ok=True)
        write_json(manifest, shards)
    for name, value in outputs.items():
        click.echo(f"{name}={value}")


@workflow.command()
@click.argument("part", metavar="I/N")
@click.option("--run-dir", type=_PATH, required=True, help="A new folder for the shard.")
def shard(part: str, run_dir: Path) -> int:
    """Run one shard."""
    return 0 if _chosen().run_shard(part, run_dir) else 2


@workflow.command()
@click.argument("shards", type=_PATH, metavar="DIR")
@click.option("--output", type=_PATH, required=True, help="A new folder for the run and its report.html.")
@click.option("--summary", type=click.File("ab"), help="Append the Markdown report to this file.")
def merge(shards: Path, output: Path, summary: BinaryIO | None) -> int:
    """Merge the shards, and write the reports."""

    chosen = _chosen()
    gaps = [gap for merged in merge_runs([shards], output) for gap in merged.gaps]
    write_output(render_report([output], format="html"), output / "report.html")
    # A workflow can have no more inputs, so these two come from the project's ini file.
    settings = in_project(lambda engine: engine.settings, optional=True)
    gate: dict[str, Any] = {"min_pass_rate": chosen.min_pass_rate, "baseline": chosen.baseline}
    gate |= {"min_metrics": settings.min_metrics or None, "max_metrics": settings.max_metrics or None}
    if summary:
        summary.writelines(render_report([output], format="markdown", **gate))
    code, lines = 2 if gaps else 0, gaps
    if all(value is None for value in gate.values()):
        write_output(render_report([output], format="terminal"))
        code = code if is_whole(output) else 2
    else:
        decision = gate_run(output, **gate)
        code, lines = decision.exit_code or code, [*gaps, *decision.lines]
    for line in lines:
        click.echo(printable(line))
    return code


_NPM_PACKAGES = {
    "codex": "@openai/codex",
    "claude-code": "@anthropic-ai/claude-code",
    "gemini-cli": "@google/gemini-cli",
    "kode-agent-sdk": "@shareai-lab/kode-sdk",
}
_KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY")
_EXAM_SECRETS = {"KAGGLE_AGENT_ID": "agent_id_file", "KAGGLE_AGENT_API_KEY": "api_key_file"}
_MOST_SHARDS = 256
"""GitHub's limit for a matrix."""


class Workflow:
    def __init__(self, benchmark: str, inputs_json: str) -> None:
        if benchmark in ("tau2", "scenarios"):
            raise UsageError(
                f"no workflow runs {benchmark}. In a job of your own, run: pytest --kbench-benchmark={benchmark}. "
                "To spread it over machines, add --kbench-shard=I/N, and join the runs with `kbench merge`."
            )
        if benchmark not in OFFICIAL:
            raise UsageError(f"no workflow runs {benchmark!r}. {choices(benchmark, OFFICIAL)}")
        try:
            inputs = {name: str(value).strip() for name, value in json.loads(inputs_json).items()}
        except (ValueError, AttributeError) as error:
            raise UsageError("KBENCH_INPUTS must be a JSON object of the workflow's inputs.") from error
        self._benchmark = benchmark
        self._inputs = {name: value for name, value in inputs.items() if value}
        self._harness = self._inputs.get("harness", "builtin")
        self._provider = self._inputs.get("provider", "openai").lower()
        if self._provider not in PROVIDERS:
            raise UsageError(f"unknown provider {self._provider!r}. {choices(self._provider, PROVIDERS)}")
        self._variables = read_variables(benchmark, self._as_variables())
        self.baseline = self._inputs.get("baseline")
        try:
            self.min_pass_rate = (
                float(self._inputs["min_pass_rate"]) if "min_pass_rate" in self._inputs else None
            )
        except ValueError:
            raise UsageError("the input min_pass_rate takes a share from 0 to 1, such as 0.8.") from None

    def plan(self) -> tuple[dict[str, str], dict[str, Any]]:
        """The job's outputs, and the list of what each shard will run."""
        options = self._options()
        if options["model"]:  # one clear failure here, and not one on each machine
            direct_access(str(options["model"]), Settings(base_url=self._inputs.get("base_url")))
        elif self._harness in ("builtin", *_NPM_PACKAGES):
            raise UsageError(
                f"{self._harness} needs a model: set the input `model`, or the variable EVAL_MODEL."
            )
        if self.baseline and not os.path.exists(self.baseline):
            raise UsageError(f"the input baseline: {self.baseline} is not in the repository.")
        registers = "sae.register_if_missing=true" in self._variables.owner_options
        if registers and "sae_agent_name" not in self._inputs:
            raise UsageError(
                "sae_register_if_missing needs sae_agent_name. Kaggle takes a name only once, which keeps "
                "each run from making another public agent."
            )
        collected = _Collected()
        extra = [*self._variables.pytest_args, "--numprocesses=0", "--collect-only"]
        launched = launch(
            options | {"min_pass_rate": self.min_pass_rate}, extra, plugins=[collected], quiet=True
        )
        if launched.exit_code:
            raise UsageError(f"pytest could not list the trials:\n{launched.output}")
        asked = self._count("shard_count")
        count = min(asked, len(collected.trials), _MOST_SHARDS)
        rows = [
            {"shard": f"{n}/{count}", "shard_label": f"{n:02}-of-{count:02}"} for n in range(1, count + 1)
        ]
        names = sorted({id for id, _ in collected.trials})
        manifest = {
            "dataset_name": options["dataset"],
            "task_count": len(names),
            "requested_shard_count": asked,
            "shard_count": count,
            "task_names": names,
            "shards": [
                row | {"task_names": sorted({id for id, _ in shard_of(collected.trials, index, count)})}
                for index, row in enumerate(rows, 1)
            ],
        }
        outputs = {
            "matrix": json.dumps({"include": rows}),
            "max_parallel": str(self._count("max_parallel_shards")),
            "npm_package": _newest(_NPM_PACKAGES[self._harness]) if self._harness in _NPM_PACKAGES else "",
        }
        return outputs, manifest

    def run_shard(self, shard: str, run_dir: Path) -> bool:
        """False if the shard is worth running again. A low score is not."""
        options = self._options() | {"shard": shard, "run_dir": run_dir}
        if (
            self._benchmark == "sae"
            and options["dataset"] != "sample"
            and os.environ.get("GITHUB_RUN_ATTEMPT", "1") != "1"
        ):
            raise UsageError(
                "running this job again would spend another attempt. Dispatch a new run if you mean to."
            )
        providers = {self._provider, self._inputs.get("user_model_provider", self._provider).lower()}
        needed = {f"{PROVIDERS[name].prefix}_API_KEY" for name in providers & PROVIDERS.keys()}
        prefix = "provider_retry_"
        retry = {
            name.removeprefix(prefix): value
            for name, value in self._inputs.items()
            if name.startswith(prefix)
        }
        changes: dict[str, str | None] = {f"KBENCH_RETRY_{key.upper()}": one for key, one in retry.items()}
        changes |= self._variables.environment | dict.fromkeys([*(set(_KEYS) - needed), *_EXAM_SECRETS])
        # The official images outgrow a runner's disk. The default one would only be pulled again and again.
        own_images = self._benchmark in ("swe", "tb2") and options["dataset"] != "sample"
        with self._exam_credentials() as files, changed_variables(changes):
            removal = ["container.remove_images=true"] if own_images else []
            options["option"] = [*self._variables.owner_options, *files, *removal]
            launched = launch(
                options, [*self._variables.pytest_args, *without_defaults("min_metric", "max_metric")]
            )
        if launched.folder is None or launched.exit_code not in (0, 1):
            return False
        return not any(summary["missing"] or summary["errors"] for _, summary in list_runs(run_dir)[0])

    def _as_variables(self) -> Mapping[str, str]:
        """The inputs under the names that `kbench benchmark run` reads."""
        prefix = "TAU_" if self._benchmark == "tau" else ""
        variables = {
            prefix + name.upper().removeprefix(prefix): value for name, value in self._inputs.items()
        }
        simulator = os.environ.get("OPENAI_MODEL_ID") or os.environ.get("EVAL_MODEL") or ""
        variables.setdefault("TAU_USER_MODEL", simulator)
        variables["TAU_DIR"] = ".kbench/tau-bench" if os.path.isdir(".kbench/tau-bench") else ""
        variables["HARBOR_DIR"] = ".kbench/harbor" if "harbor_ref" in self._inputs else ""
        return variables

    def _options(self) -> dict[str, object]:
        options = self._variables.options
        model = self._inputs.get("model") or os.environ.get("EVAL_MODEL", "").strip()
        if self._harness in ("oracle", "nop"):
            model = ""
        return options | {
            "benchmark": self._benchmark,
            "dataset": self._inputs.get("dataset") or options.get("dataset") or OFFICIAL[self._benchmark],
            "harness": self._harness,
            "model": f"{self._provider}/{model.removeprefix(f'{self._provider}/')}" if model else None,
            "base_url": self._inputs.get("base_url"),
            "limit": self._count("task_limit") if self._inputs.get("task_limit", "0") != "0" else None,
            "option": self._variables.owner_options,
        }

    def _count(self, name: str) -> int:
        text = self._inputs.get(name, "1")
        if not (text.isdecimal() and len(text) < 9 and int(text) > 0):
            raise UsageError(f"the input {name} takes a whole number above 0, not {text!r}.")
        return int(text)

    @contextlib.contextmanager
    def _exam_credentials(self) -> Iterator[list[str]]:
        """Options that name files holding the two secrets, outside all that is uploaded."""
        with scratch_folder() as folder:
            for variable, option in _EXAM_SECRETS.items():
                (folder / option).write_text(os.environ.get(variable, ""), encoding="utf-8")
            yield [
                f"sae.{name}={folder / name}" for name in _EXAM_SECRETS.values() if self._benchmark == "sae"
            ]


def _newest(package: str) -> str:
    """With its version: a release between two shards would keep them from merging."""
    done = subprocess.run(["npm", "view", package, "version"], capture_output=True, text=True)
    if done.returncode or not re.fullmatch(r"[\w.+-]+", version := done.stdout.strip()):
        raise UsageError(f"npm does not give the version of {package}: {tail(done.stderr, lines=3)}")
    return f"{package}@{version}"


class _Collected:
    trials: list[tuple[str, int]]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        runs = session.config.stash[ENGINE].plan.runs
        self.trials = [trial for run in runs for trial in run.trials.values()]
