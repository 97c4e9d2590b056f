"""The `scenarios` benchmark: a project's own evals, as YAML files."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_kbench.benchmarks.scenarios.grading import (
    CHECKS_VERSION,
    EVIDENCE,
    JUDGE_FACTS,
    REPLY,
    facts_of,
    keep_chat,
    metric_names,
    output_of,
    refuse_unknowable,
    run_checks,
    stored_chat,
    stored_file,
    stored_findings,
    verdict_of,
    work_of,
)
from pytest_kbench.benchmarks.scenarios.rows import as_text
from pytest_kbench.benchmarks.scenarios.suite import SCENARIO_FOLDERS, Case, find_scenarios, load_suite
from pytest_kbench.chats import (
    MAX_TURNS,
    SIMULATOR_VERSION,
    ChatTurn,
    Conversation,
    chat_problem,
    simulator_model,
    single_turn,
)
from pytest_kbench.checks.judge import BUDGET, DEFAULT_MODELS, PROMPT_VERSION, JudgeOptions, judge_model
from pytest_kbench.checks.registry import FILE_CHECKS
from pytest_kbench.records.benchmark import Benchmark, Dataset, Instance, Trial
from pytest_kbench.records.errors import MissingKey, TrialError, UsageError
from pytest_kbench.records.harness import HarnessInfo, Mode, Task
from pytest_kbench.records.result import CheckResult, Result, Verdict
from pytest_kbench.records.sandbox import Sandbox, SandboxSpec
from pytest_kbench.records.settings import Settings
from pytest_kbench.runs.store import RunDirectory
from pytest_kbench.system.files import samples_dir
from pytest_kbench.system.secrets import secrets_in


class InvalidScenario(UsageError):
    """A scenario, or a file that it names, has a fault."""


class Scenarios(Benchmark):
    default_harness = "command"
    grader_marks = (os.path.basename(EVIDENCE), os.path.basename(REPLY))

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._judge = self._simulator = ""

    def mode_for(self, harness: HarnessInfo) -> Mode:
        return harness.own_mode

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
        if any(scenario.uses_judge for scenario in suite.scenarios.values()):
            budget = self._settings.options_for("judge", JudgeOptions).budget
            self._judge = self._helper(judge_model)
            grader |= {"judge": self._judge, "judgePrompt": PROMPT_VERSION}
            grader |= {"judgeBudget": str(budget)} if budget != BUDGET else {}
        if any(scenario.simulate for scenario in suite.scenarios.values()):
            self._simulator = self._helper(simulator_model)
            grader |= {"simulator": self._simulator, "simulatorPrompt": SIMULATOR_VERSION}
        return Dataset(
            name="sample" if path == sample else str(path).removeprefix(f"{root}{os.sep}"),
            kind="sample" if path == sample else "path",
            instances=[_instance(case) for case in suite.cases.values()],
            paths=(path, *suite.paths),
            digest=suite.digest(),
            warnings=tuple(suite.warnings),
            grader=grader,
            metrics=metric_names(suite.scenarios.values(), suite.check_types),
            helper_models=tuple(filter(None, (self._judge, self._simulator))),
        )

    def _helper(self, choose: Callable[[Settings], str]) -> str:
        try:
            return choose(self._settings)
        except MissingKey:
            # Listing and replaying need no key. A run that does is refused when its models are checked.
            return DEFAULT_MODELS["openai"]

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
            checks: list[CheckResult] = []
            if scenario.is_chat:
                chat = Conversation(trial, scenario.history, metadata, functools.partial(output_of, case))
                turns = chat.turns
                try:
                    checks += self._talk(case, chat, sandbox)
                finally:
                    keep_chat(turns, trial.files)
                    trial.keep_details({"chats": [chat.facts()]})
            else:
                turns = [single_turn(trial, case.input_text or "", metadata=metadata)]
            if turns[-1].outcome.status != "ok":
                return Verdict(passed=False, details=facts_of(case))
            for path, written in there_before.items():
                if self._checked_files(case).get(path) == written:
                    trial.flag("file_not_written", f"{path} was in the project before the agent ran")
            checks += self._checks(case, turns, None, sandbox)
        verdict = self._verdict(trial, turns, checks)
        notes = (turns[-1].outcome.details or {}).get("notes") if is_command else None
        if notes and any(check.diagnostics.get("unknown") for check in checks):
            return dataclasses.replace(verdict, reason="\n".join([verdict.reason, *notes]))
        return verdict

    def _talk(self, case: Case, chat: Conversation, sandbox: Sandbox) -> list[CheckResult]:
        """Returns the turns' checks. Each is made before the next turn can change the workspace."""
        checks: list[CheckResult] = []
        for number, text in enumerate(case.script, 1):
            if chat.say(text).outcome.status != "ok":
                return checks
            checks += self._checks(case, chat.turns, number, sandbox)
        if simulate := case.filled(case.scenario.simulate):
            chat.simulate(
                as_text(simulate["user"]), self._simulator, int(simulate.get("max_turns") or MAX_TURNS)
            )
        return checks

    def _checks(
        self,
        case: Case,
        turns: Sequence[ChatTurn],
        turn: int | None,
        sandbox: Sandbox | None,
        earlier: Sequence[CheckResult] = (),
    ) -> tuple[CheckResult, ...]:
        work = work_of(case, turns, turn)
        work.sandbox, work.timeout_multiplier = sandbox, self._settings.timeout_multiplier
        return run_checks(case, self._suite.check_types, work, turn, earlier)

    def _verdict(self, trial: Trial, turns: Sequence[ChatTurn], checks: Sequence[CheckResult]) -> Verdict:
        access = functools.partial(trial.helper_model, "judge", self._judge)
        case: Case = trial.instance.data
        return verdict_of(
            case, turns, tuple(checks), judge_access=access, settings=self._settings, files=trial.files
        )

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
        if case.scenario.is_chat:
            turns = stored_chat(source, before)
        else:
            stdout = stored_file(source, before, "artifacts/stdout.txt")
            text = stdout.read_bytes().decode(errors="replace") if stdout else outcome.final_text
            command = facts if before.harness == self.default_harness else {}
            agent_s = command.get("commandMs", before.agent_ms or 0) / 1000
            turns = [ChatTurn("", dataclasses.replace(outcome, final_text=text, usage=before.usage), agent_s)]
        numbers = dict.fromkeys(check.turn for check in case.scenario.checks)
        checks = [check for turn in numbers for check in self._checks(case, turns, turn, None, earlier)]
        try:
            refuse_unknowable(case, checks, trial.files)
            verdict = self._verdict(trial, turns, checks)
        except TrialError as error:
            error.details = facts
            raise
        kept = {key: fact for key, fact in facts.items() if key not in JUDGE_FACTS}
        return dataclasses.replace(verdict, details={**kept, **verdict.details})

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
        min_pass_rate=scenario.min_pass_rate,
        uses_helpers=scenario.uses_judge or bool(scenario.simulate),
        harness_problem=functools.partial(chat_problem, has_history=bool(scenario.history))
        if scenario.is_chat
        else None,
        data=case,
    )
