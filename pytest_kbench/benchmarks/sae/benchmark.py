"""The `sae` benchmark. One exam is one instance, and listing it calls nobody."""

import contextlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pytest_kbench.benchmarks.sae.options import SaeOptions
from pytest_kbench.records.benchmark import Benchmark, Dataset, Instance, Trial
from pytest_kbench.records.errors import UsageError, choices
from pytest_kbench.records.harness import HarnessInfo, Mode
from pytest_kbench.records.result import Result, Verdict
from pytest_kbench.records.run import RunInfo
from pytest_kbench.records.settings import Settings
from pytest_kbench.system.files import samples_dir


class Sae(Benchmark):
    repeatable = False

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._options = settings.options_for("sae", SaeOptions)

    def mode_for(self, harness: HarnessInfo) -> Mode:
        """A chat with no tools where the harness is a model's loop; adapters get tasks, as they expect."""
        is_chat = harness.uses_model == "always" or "task" not in harness.modes
        return "session" if is_chat and "session" in harness.modes else "task"

    def load(self, dataset: str | None) -> Dataset:
        settings, options = self._settings, self._options
        if dataset in (None, "sample"):
            exam = samples_dir() / "sae" / "exam.json"
            instance = Instance(id="exam", data=exam)
            return Dataset(
                name="sample",
                kind="sample",
                instances=[instance],
                paths=(exam,),
                official="kaggle",
                metrics=(),
            )
        if dataset != "kaggle":
            raise UsageError(f"sae has no dataset {dataset!r}. {choices(str(dataset), ['sample', 'kaggle'])}")
        if max(settings.attempts, len(settings.harnesses), len(settings.models)) > 1:
            raise UsageError(
                "Kaggle gives an agent three attempts in all, so sae takes one harness, one model and one "
                "attempt at a time."
            )
        if settings.replay:
            raise UsageError("--kbench-replay would spend a real attempt on Kaggle's exam. Use the sample.")
        from pytest_kbench.benchmarks.sae.credentials import credential_files

        config = {
            "apiBase": options.api_base,
            "registerIfMissing": options.register_if_missing,
            "agentIdFile": str(Path(os.path.expanduser(options.agent_id_file))),
            "apiKeyFile": str(Path(os.path.expanduser(options.api_key_file))),
            "timeoutMs": options.timeout_ms,
            "pollIntervalMs": options.poll_interval_ms,
        }
        return Dataset(
            name="kaggle",
            kind="official",
            instances=[Instance(id="exam")],
            paths=credential_files(options),  # which keeps them out of every sandbox
            digest="kaggle",
            metrics=(),
            config=config,
        )

    def run(self, trial: Trial) -> Verdict:
        import httpx

        from pytest_kbench.benchmarks.sae.api import ExamApi
        from pytest_kbench.benchmarks.sae.server import ExamOffice, serving
        from pytest_kbench.benchmarks.sae.sitting import Candidate, Sitting

        options, key, is_sample = self._options, {}, trial.instance.data is not None
        with contextlib.ExitStack() as stack:
            if is_sample:  # it never touches the user's credentials
                exam = json.loads(trial.instance.data.read_bytes())
                key = {each["id"]: each["answer"] for each in exam["questions"]}
                own = {
                    "api_base": stack.enter_context(serving(ExamOffice(exam))),
                    "agent_id_file": trial.scratch / "agent-id",
                    "api_key_file": trial.scratch / "api-key",
                    "register_if_missing": True,
                }
                options = options.model_copy(update=own)
            client = stack.enter_context(httpx.Client(trust_env=options.api_base.startswith("https:")))
            api = ExamApi(client, options.api_base, options.poll_interval_ms / 1000)
            candidate = Candidate(trial, self.mode_for(trial.harness), key)
            return Sitting(trial, options, api, candidate, is_sample=is_sample).sit()

    def finish(self, run: RunInfo, results: Iterable[Result], folder: Path) -> Mapping[str, Any] | None:
        return next((result.benchmark_result for result in results), None)
