"""The `scenarios` benchmark: a project's own evals, as YAML files."""

import dataclasses
import functools
import os
from pathlib import Path

from pytest_kbench.benchmarks.scenarios.grading import (
    CHECKS_VERSION,
    EVIDENCE,
    REPLY,
    facts_of,
    refuse_unknowable,
    run_checks,
    stored_file,
    stored_findings,
    verdict_of,
    work_of,
)
from pytest_kbench.benchmarks.scenarios.suite import SCENARIO_FOLDERS, Case, find_scenarios, load_suite
from pytest_kbench.checks.registry import FILE_CHECKS
from pytest_kbench.records.benchmark import Benchmark, Dataset, Instance, Trial
from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.harness import Task
from pytest_kbench.records.result import Result, Verdict
from pytest_kbench.records.sandbox import SandboxSpec
from pytest_kbench.records.settings import Settings
from pytest_kbench.runs.store import RunDirectory
from pytest_kbench.system.clock import CLOCK
from pytest_kbench.system.files import samples_dir
from pytest_kbench.system.secrets import secrets_in


class InvalidScenario(UsageError):
    """A scenario, or a file that it names, has a fault."""


class Scenarios(Benchmark):
    default_harness = "command"
    grader_marks = (os.path.basename(EVIDENCE), os.path.basename(REPLY))

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._judge = ""

    def load(self, dataset: str | None) -> Dataset:
        root, sample = self._settings.root, samples_dir() / "scenarios"
        path = (
            sample if dataset == "sample" else Path(dataset).absolute() if dataset else find_scenarios(root)
        )
        path = path or sample
        try:
            self._suite = suite = load_suite(path, self._settings.checks)
        except UsageError as error:
            raise InvalidScenario(str(error)) from None
        self._project = sample if path == sample else _project_of(path, root)
        grader = {"checks": CHECKS_VERSION}
        if any(scenario.is_judged for scenario in suite.scenarios.values()):
            grader |= self._choose_judge()
        return Dataset(
            name="sample" if path == sample else str(path).removeprefix(f"{root}{os.sep}"),
            kind="sample" if path == sample else "path",
            instances=[_instance(case) for case in suite.cases.values()],
            paths=(path, *suite.paths),
            digest=suite.digest(),
            warnings=tuple(suite.warnings),
            grader=grader,
            helper_models=(self._judge,) if self._judge else (),
        )

    def _choose_judge(self) -> dict[str, str]:
        from pytest_kbench.checks.judge import DEFAULT_MODELS, PROMPT_VERSION, judge_model, judge_timeout

        judge_timeout(self._settings)  # refuses a bad option
        try:
            self._judge = judge_model(self._settings)
        except UsageError:
            # Listing and replaying need no key. A run that does is refused when its models are checked.
            self._judge = DEFAULT_MODELS["openai"]
        return {"judge": self._judge, "judgePrompt": PROMPT_VERSION}

    def run(self, trial: Trial) -> Verdict:
        case: Case = trial.instance.data
        scenario = case.scenario
        for secret in secrets_in(scenario.env_overrides):
            trial.files.add_secret(secret)
        is_command = trial.harness.name == self.default_harness
        folder = self._command_folder(trial, case) if is_command else None
        metadata = self._command(case) if is_command else {}
        with trial.agent_sandbox(SandboxSpec(env=scenario.env_overrides, in_place=folder)) as sandbox:
            for name, text in (scenario.files or {}).items():
                sandbox.put(text.encode(), f"{sandbox.workdir}/{name}")
            there_before = self._checked_files(case) if folder == self._project else {}
            began = CLOCK.now()
            task = Task(instruction=case.input_text or "", timeout_s=trial.agent_timeout(), metadata=metadata)
            outcome = trial.run_agent(task)
            if outcome.status != "ok":
                return Verdict(passed=False, details=facts_of(case))
            command = (outcome.details or {}) if is_command else {}
            work = work_of(case, outcome, command.get("commandMs", (CLOCK.now() - began) * 1000) / 1000)
            work.sandbox, work.timeout_multiplier = sandbox, self._settings.timeout_multiplier
            for path, written in there_before.items():
                if self._checked_files(case).get(path) == written:
                    trial.flag("file_not_written", f"{path} was in the project before the agent ran")
            checks = run_checks(case, self._suite.check_types, work)
        access = functools.partial(trial.helper_model, "judge", self._judge)
        verdict = verdict_of(
            case, work, checks, judge_access=access, settings=self._settings, files=trial.files
        )
        if "notes" in command and any(check.diagnostics.get("unknown") for check in checks):
            return dataclasses.replace(verdict, reason="\n".join([verdict.reason, *command["notes"]]))
        return verdict

    def outdated(self, instance: Instance, source: RunDirectory, before: Result) -> str | None:
        facts, _ = stored_findings(source, before)
        if "scenario" in facts and facts.get("question") != instance.data.question_digest():
            return "its input, files or variables have changed since the agent ran"
        return None

    def regrade(self, trial: Trial, source: RunDirectory, before: Result) -> Verdict | None:
        case: Case = trial.instance.data
        facts, earlier = stored_findings(source, before)
        if before.agent_status != "ok" or "scenario" not in facts:
            return None
        outcome = trial.run_agent(Task(instruction=case.input_text or "", timeout_s=trial.agent_timeout()))
        stdout = stored_file(source, before, "artifacts/stdout.txt")
        text = stdout.read_bytes().decode(errors="replace") if stdout else outcome.final_text
        command = facts if before.harness == self.default_harness else {}
        agent_s = command.get("commandMs", before.agent_ms or 0) / 1000
        work = work_of(case, dataclasses.replace(outcome, final_text=text, usage=before.usage), agent_s)
        checks = run_checks(case, self._suite.check_types, work, earlier)
        access = functools.partial(trial.helper_model, "judge", self._judge)
        try:
            refuse_unknowable(case, checks, trial.files)
            verdict = verdict_of(
                case, work, checks, judge_access=access, settings=self._settings, files=trial.files
            )
        except TrialError as error:
            error.details = facts
            raise
        return dataclasses.replace(verdict, details={**facts, **verdict.details})

    def _command(self, case: Case) -> dict[str, object]:
        """What the `command` harness takes as `Task.metadata`."""
        return {
            "argv": case.scenario.run_command,
            "input": case.input_text,
            "stdin": case.scenario.stdin,
            "env": case.scenario.env_overrides,
            "project": self._project,
        }

    def _command_folder(self, trial: Trial, case: Case) -> Path:
        """Starting files never go into the project: they would overwrite the user's, and each other's."""
        if case.scenario.files is None:
            return self._project
        (folder := trial.scratch / "workspace").mkdir()
        return folder

    def _checked_files(self, case: Case) -> dict[str, int]:
        """When each checked file in the project was last written: an earlier trial's would pass as well."""
        types = self._suite.check_types
        checks = (check for check in case.scenario.checks if check.type in FILE_CHECKS)
        paths = (str(case.params(check, types[check.type]).get("path")) for check in checks)
        files = {path: self._project / path for path in paths}
        return {path: file.stat().st_mtime_ns for path, file in files.items() if os.path.isfile(file)}


def _project_of(path: Path, root: Path) -> Path:
    """Where `run_command` runs: the folder that holds `evals/scenarios`, if it is in the project."""
    for folder in (path, *path.parents):
        if "/".join(folder.parts[-2:]) in SCENARIO_FOLDERS:
            project = folder.parents[1]
            if project.is_relative_to(root) or project == Path.cwd():
                return project
    return root


def _instance(case: Case) -> Instance:
    scenario = case.scenario
    return Instance(
        id=case.id,
        tags=tuple(scenario.tags),
        labels={"scenario": scenario.id} if case.row else {},
        timeout_s=scenario.timeout,
        uses_helpers=scenario.is_judged,
        data=case,
    )
