"""Grading a stored run of scenarios again, by today's checks and judge, without the agent."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest_kbench
from pytest_kbench.benchmarks.scenarios.benchmark import Scenarios
from pytest_kbench.benchmarks.scenarios.grading import EVIDENCE, REPLY, run_checks, verdict_of, work_of
from pytest_kbench.benchmarks.scenarios.suite import Case, find_scenarios
from pytest_kbench.checks.registry import CHECK_REGISTRY
from pytest_kbench.checks.work import WORKSPACE_GONE
from pytest_kbench.project.judge_settings import CONCURRENT_VERDICTS, judge_access, project_settings
from pytest_kbench.project.judge_tape import JudgeTape
from pytest_kbench.providers.access import provider_variables
from pytest_kbench.records.base import timestamp
from pytest_kbench.records.benchmark import Dataset
from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.outcome import ErrorInfo, Outcome, TraceEvent
from pytest_kbench.records.result import CheckResult, Result, Verdict
from pytest_kbench.records.run import DatasetInfo, RunInfo
from pytest_kbench.records.settings import Settings
from pytest_kbench.records.summary import Summary
from pytest_kbench.runs.listing import Reference, find_runs
from pytest_kbench.runs.store import DEFAULT_RUNS, RunDirectory
from pytest_kbench.runs.trial_files import TrialFolder
from pytest_kbench.system.secrets import Redactor


@dataclass
class Judged:
    run: RunDirectory
    summary: Summary = field(init=False)
    changed: list[tuple[Result, Result]] = field(default_factory=list)
    """Before and after, for each trial whose status is another."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The instances that the new run leaves out, with the reason."""


def judge_run(
    reference: Reference | None = None,
    *,
    model: str | None = None,
    scenarios: Path | None = None,
    run_dir: Path | None = None,
    record: Path | None = None,
    replay: Path | None = None,
) -> Judged:
    """Write a new run, derived from the named one or the latest. It starts pytest in this process."""
    old = _one_run(reference)
    settings = _with_stored_judge(project_settings(model, record=record, replay=replay), old.info)
    dataset = Scenarios(settings).load(str(scenarios or _scenarios_of(old.info, settings)))
    cases: dict[str, Case] = {instance.id: instance.data for instance in dataset.instances}
    results = list(old.results())
    skipped = {r.instance_id: why for r in results if (why := _unfit(old, r, cases.get(r.instance_id)))}
    results = [result for result in results if result.instance_id not in skipped]
    if not results:
        reasons = "".join(f"\n  {id}: {why}" for id, why in list(skipped.items())[:5])
        raise UsageError(f"{old.path} holds no trial to grade. Run the scenarios again.{reasons}")
    grader = _Grader(old, settings, needs_judge=any(cases[r.instance_id].rubric for r in results))
    name = "judge-" + timestamp().replace(":", "-").replace(".", "-")
    folder = run_dir or DEFAULT_RUNS / name
    planned = {
        id: tries for id, tries in (old.info.planned or {}).items() if id in cases and id not in skipped
    }
    new = RunDirectory.create(folder, _derived(old, folder.name, dataset, planned))
    judged = Judged(new, skipped=skipped)
    pool = ThreadPoolExecutor(CONCURRENT_VERDICTS)
    with new.lock():
        try:
            # The checks run here, one at a time as in a trial. Only the judge's calls overlap.
            pending = [pool.submit(grader.prepare(new, one, cases[one.instance_id])) for one in results]
            for before, graded in zip(results, pending, strict=True):
                new.add(after := graded.result())
                judged.changed += [(before, after)] if after.status != before.status else []
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            grader.close()
            new.save_info(new.info.model_copy(update={"ended_at": timestamp()}))
            judged.summary = new.rebuild()
    return judged


def _one_run(reference: Reference | None) -> RunDirectory:
    every = find_runs(reference)
    runs = [run for run in every if run.info.benchmark == "scenarios"]
    if not runs:
        raise UsageError(f"{every[0].path} is a {every[0].info.benchmark} run. Name a run of scenarios.")
    if runs[1:]:
        raise UsageError(f"{runs[0].path.parent} holds {len(runs)} runs. Name one, such as {runs[0].path}.")
    return runs[0]


def _with_stored_judge(settings: Settings, info: RunInfo) -> Settings:
    """The run's own judge, unless another is named now."""
    if "judge" not in info.grader or "KENSA_JUDGE_MODEL" in provider_variables(settings):
        return settings
    return dataclasses.replace(settings, options={"judge.model": info.grader["judge"], **settings.options})


def _scenarios_of(info: RunInfo, settings: Settings) -> Path | str:
    if info.dataset and info.dataset.kind == "sample":
        return "sample"
    # The name is relative to the project, so a run from another checkout is graded by this one's files.
    stored = [settings.root / info.dataset.name] if info.dataset else []
    found = next((path for path in stored if path.exists()), None) or find_scenarios(settings.root)
    if found is None:
        raise UsageError("the run's scenarios are not in this project. Name them with --scenarios=PATH.")
    return found


def _stored(run: RunDirectory, result: Result, name: str) -> Path | None:
    return next((run.locate(file) for file in result.artifacts or () if file.path.endswith(f"/{name}")), None)


def _findings(run: RunDirectory, result: Result) -> Result:
    """`result` with its input and its checks, which are in a file if its judge failed."""
    if file := _stored(run, result, EVIDENCE):
        try:
            return Result.model_validate(result.to_json() | json.loads(file.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UsageError(f"{file} is damaged. Run the scenarios again.") from error
    return result


def _unfit(run: RunDirectory, result: Result, case: Case | None) -> str | None:
    if case is None:
        return "no scenario has this id any more"
    facts = _findings(run, result).benchmark_result or {}
    if "scenario" in facts and facts.get("question") != case.question_digest():
        return "its input, files or variables have changed since the agent ran"
    return None


def _derived(
    old: RunDirectory, run_id: str, dataset: Dataset, planned: dict[str, tuple[int, ...]]
) -> RunInfo:
    options = [
        option for option in old.info.options.get("option", ()) if not option.startswith("judge.model=")
    ]
    options += [f"judge.model={model}" for model in dataset.helper_models]
    now = {
        "run_id": run_id,
        "started_at": timestamp(),
        "ended_at": None,
        "derived_from": str(old.path),
        "dataset": DatasetInfo(
            name=dataset.name, kind=dataset.kind, size=len(dataset.instances), digest=dataset.digest
        ),
        "grader": dict(dataset.grader),
        "planned": planned,
        "options": old.info.options | ({"option": options} if options else {}),
        "kbench_version": pytest_kbench.__version__,
    }
    return old.info.model_copy(update=now)


class _Grader:
    def __init__(self, old: RunDirectory, settings: Settings, *, needs_judge: bool) -> None:
        self._old = old
        self._settings = settings
        self._types = {**CHECK_REGISTRY, **settings.checks}
        self._access = functools.cache(lambda: judge_access(settings))
        self._redactor = Redactor()
        self._redactor.add_environment(provider_variables(settings))
        self._tape = None
        # A missing key or recording is refused before the new run is made.
        if needs_judge and (settings.record or settings.replay):
            self._tape = JudgeTape(settings, old.info)
        elif needs_judge:
            self._redactor.add(self._access().api_key)

    def close(self) -> None:
        if self._tape:
            self._tape.close()

    def prepare(self, new: RunDirectory, before: Result, case: Case) -> Callable[[], Result]:
        """Run the checks. What it returns asks the judge, and gives the new result."""
        files = TrialFolder(new.path, new.trial_dir(*before.key), self._redactor)
        trace, found = self._old.trace(before), _findings(self._old, before)
        self._copy_files(before, files)
        if found.agent_status != "ok" or "scenario" not in (found.benchmark_result or {}):
            return lambda: self._stored_in(files, before, trace, {})  # there is no work to grade
        stdout = _stored(self._old, before, "artifacts/stdout.txt")
        text = stdout.read_bytes().decode(errors="replace") if stdout else before.final_text
        outcome = Outcome(final_text=text, trace=tuple(trace), usage=before.usage)
        command = (before.benchmark_result or {}) if before.harness == Scenarios.default_harness else {}
        work = work_of(case, outcome, command.get("commandMs", before.agent_ms or 0) / 1000)
        checks = run_checks(case, self._types, work, found.checks or ())

        def finish() -> Result:
            tape, settings = self._tape, self._settings
            try:
                _refuse_unknowable(checks)
                with (
                    tape.access(before, files, new.path)
                    if tape
                    else contextlib.nullcontext(self._access) as access
                ):
                    verdict = verdict_of(
                        case, work, checks, judge_access=access, settings=settings, files=files
                    )
                grade = _by_verdict(verdict, found)
            except TrialError as error:
                grade = {"ok": False, "status": error.status, "failure_kind": error.kind}
                grade |= {"error": ErrorInfo(message=str(error)), "benchmark_result": found.benchmark_result}
                grade |= {"checks": checks}
            blank = dict.fromkeys(("reason", "error", "judge", "metrics"))
            return self._stored_in(files, before, trace, blank | grade)

        return finish

    def _copy_files(self, result: Result, files: TrialFolder) -> None:
        folder = self._old.trial_dir(*result.key).resolve()
        for file in (*(result.artifacts or ()), *(result.trace or ())):
            path = self._old.locate(file)
            made_anew = file.kind in ("manifest", "normalized") or file.path.endswith((EVIDENCE, REPLY))
            if path and path.is_relative_to(folder) and not made_anew:
                files.adopt(path, os.path.relpath(path, folder), kind=file.kind)

    def _stored_in(
        self, files: TrialFolder, before: Result, trace: list[TraceEvent], grade: dict[str, Any]
    ) -> Result:
        traces, artifacts = files.finish(trace, None)
        stored = before.model_copy(update=grade).to_json()
        stored |= {
            key: self._redactor.value(stored[key]) for key in ("reason", "error", "judge") if key in stored
        }
        return Result.model_validate(stored | {"trace": traces or None, "artifacts": artifacts or None})


def _refuse_unknowable(checks: tuple[CheckResult, ...]) -> None:
    """A new check of the workspace cannot be run now, which is no fault of the agent's."""
    failed = [check for check in checks if not check.passed]
    if failed and all(check.detail.endswith(WORKSPACE_GONE) for check in failed):
        raise TrialError(
            f"{failed[0].check} is {failed[0].detail}.", status="benchmark_error", kind="workspace_gone"
        )


def _by_verdict(verdict: Verdict, before: Result) -> dict[str, Any]:
    return {
        "ok": verdict.passed,
        "status": "ok" if verdict.passed else "unresolved",
        "failure_kind": verdict.failure_kind,
        "reason": verdict.reason or None,
        "checks": verdict.checks or None,
        "judge": verdict.judge,
        "metrics": dict(verdict.metrics) or None,
        "benchmark_result": {**before.benchmark_result, **verdict.details},
    }
