"""The end of a session: each run's last files, the closing table and the exit code."""

import contextlib
import shlex
from collections.abc import Sequence
from typing import NamedTuple

import pytest

from pytest_kbench.engine.state import PYTHON, Engine
from pytest_kbench.records.base import timestamp
from pytest_kbench.records.benchmark import Dataset
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.result import Result
from pytest_kbench.records.run import RunInfo
from pytest_kbench.records.settings import Settings
from pytest_kbench.records.summary import Summary
from pytest_kbench.reports.figures import counted, dollars
from pytest_kbench.reports.verdict import Decision, decide
from pytest_kbench.runs.baseline import load_option
from pytest_kbench.runs.gate import EXIT_CODES, Answer, Gate, overall
from pytest_kbench.runs.scorecard import Scorecard, own_score
from pytest_kbench.runs.store import RunDirectory
from pytest_kbench.runs.summary import summarize
from pytest_kbench.system.text import duration, printable


class Ending(NamedTuple):
    """How the session ended, apart from its results."""

    status: int
    """pytest's own exit code."""
    stopped_by_us: bool
    other_failure: bool
    """An ordinary test, a collector or a teardown failed."""


class Closed(NamedTuple):
    exit_code: int
    lines: list[str]


def close_runs(
    engine: Engine, runs: Sequence[RunDirectory], gates: "Gates | None", ending: Ending, shown_folder: str
) -> Closed:
    resume = f"pytest --kbench-resume={shlex.quote(shown_folder)}"
    try:
        summaries = [_finish(engine, run) for run in runs]
    except OSError as error:
        lines = [f"cannot write to {shown_folder}: {error.strerror}", f"Once that is mended: {resume}"]
        return Closed(ending.status or pytest.ExitCode.TESTS_FAILED, lines)
    from pytest_kbench.reports.overview import closing_lines

    lines = closing_lines(list(zip(runs, summaries, strict=True)))
    if any(map(_is_unfinished, summaries)) and not any(
        r.info.stopped_early or r.info.derived_from for r in runs
    ):
        lines.append(f"To run what is missing or ended in an error: {resume}")
    resumed = engine.settings.resume is not None
    decision = gates.decide(runs, summaries) if gates else Decision(0, ())
    lines += decision.lines
    exit_code = decision.exit_code
    if not (gates and gates.allows_failures):
        # Failures of this session are pytest's to count (`xfail`).
        is_red = ending.status == pytest.ExitCode.TESTS_FAILED
        has_failed = (is_red or resumed) and any(map(_has_failures, runs, summaries))
        is_whole = all(summary["scored"] and not _is_unfinished(summary) for summary in summaries)
        if gates and has_failed:
            lines.append("  failed trials fail the session too: --kbench-min-pass-rate=X allows some")
        if has_failed or (not exit_code and (is_red or not is_whole)):
            exit_code = 1
    if not _results_decide(ending, gated=gates is not None, resumed=resumed):
        return Closed(ending.status, lines)
    return Closed(1 if ending.other_failure else exit_code, lines)


def _finish(engine: Engine, run: RunDirectory) -> Summary:
    try:
        extra = None
        if run.info.benchmark != PYTHON:
            extra = engine.catalog.benchmark(run.info.benchmark).finish(run.info, run.results(), run.path)
        run.save_info(run.info.model_copy(update={"ended_at": timestamp()}))
        return run.rebuild(extra)
    finally:
        run.remove_torn_files()


def _results_decide(ending: Ending, *, gated: bool, resumed: bool) -> bool:
    if ending.status == pytest.ExitCode.INTERRUPTED:
        return gated and ending.stopped_by_us
    if ending.status == pytest.ExitCode.NO_TESTS_COLLECTED:
        return resumed
    return ending.status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)


def _is_unfinished(summary: Summary) -> bool:
    return bool(summary["missing"] or summary["errors"])


def _has_failures(run: RunDirectory, summary: Summary) -> bool:
    """Those of an instance with its own minimum pass rate are the gate's to judge."""
    if own := run.info.min_pass_rates:
        return any(each.scored and not each.ok and each.instance_id not in own for each in run.results())
    return summary["passed"] < summary["scored"]


_MOST_LOOKS = 1000
"""A look reads the whole scorecard, so a larger run is not looked at after every trial."""


class Gates:
    """Made on the controller if anything asks for a gate, before any trial. Bad input is a `UsageError`."""

    def __init__(self, settings: Settings, *, has_ordinary_tests: bool, stopped_before: bool) -> None:
        """`stopped_before`: a gate has ended the run that is resumed, so the rest is what the user wants."""
        if settings.stop_early and settings.min_pass_rate is None and not settings.baseline:
            raise UsageError("--kbench-stop-early needs a gate: --kbench-min-pass-rate or --kbench-baseline.")
        if settings.stop_early and settings.shard:
            raise UsageError(
                "--kbench-stop-early cannot be used with --kbench-shard: a merge needs every trial."
            )
        self._gate = Gate(
            min_pass_rate=settings.min_pass_rate,
            baselines=load_option("baseline", settings.baseline),
            min_metrics=settings.min_metrics,
            max_metrics=settings.max_metrics,
        )
        self.allows_failures = self._gate.allows_failures
        given = {"min-pass-rate": settings.min_pass_rate, "baseline": settings.baseline}
        self._flags = [f"--kbench-{name}={value}" for name, value in given.items() if value is not None]
        for end, bounds in (("min", settings.min_metrics), ("max", settings.max_metrics)):
            self._flags += [f"--kbench-{end}-metric={name}={value}" for name, value in bounds.items()]
        self._flags += ["--kbench-sequential"] * settings.sequential
        self._sequential = settings.sequential
        wants_to_stop = not stopped_before if settings.sequential else settings.stop_early
        self._held = wants_to_stop and has_ordinary_tests  # stopping would leave those unrun
        self._stop_early = wants_to_stop and not self._held
        self._cards: dict[RunDirectory, Scorecard] = {}
        self._answers: dict[RunDirectory, Answer] = {}
        self._seen = 0
        self._stopped = False

    def check(self, run: RunInfo, dataset: Dataset | None) -> None:
        """For each run, before its folder is made: refuse a baseline or a metric that does not fit it."""
        if (
            dataset
            and dataset.metrics is not None
            and (problem := self._gate.unknown_metric(dataset.metrics))
        ):
            raise UsageError(f"the gate on {run.benchmark}: {problem}")
        try:
            self._gate.check(run)
        except UsageError as error:
            raise UsageError(f"--kbench-baseline: {error}") from error

    def begin(self, run: RunDirectory) -> None:
        """For each run before its first trial. A resumed one already holds results."""
        if self._stop_early:
            self._cards[run] = Scorecard(run.info, run.results())
            self._answers[run] = self._gate.answer_so_far(self._cards[run])

    def observe(self, run: RunDirectory, result: Result) -> str | None:
        """After each stored result: a reason to stop the session early, or None."""
        if own_score(result.benchmark_result):  # an exam is gated on its score, which comes at the end
            self._stop_early = False
        if not self._stop_early or self._stopped:
            return None
        card = self._cards[run]
        card.add(result)
        self._seen += 1
        if self._seen % (1 + len(card.instances) * run.info.attempts // _MOST_LOOKS):
            return None
        self._answers[run] = self._gate.answer_so_far(card)
        answer = overall(self._answers.values())
        if answer == "undecided":
            return None
        self._stopped = True
        for stopped in self._cards:
            with contextlib.suppress(OSError):  # unmarked, the run reads as unfinished and cannot pass
                stopped.save_info(stopped.info.model_copy(update={"stopped_early": True}))
        return f"the gate has {answer}" + ", whatever the remaining trials give" * (not self._sequential)

    def decide(self, runs: Sequence[RunDirectory], summaries: Sequence[Summary]) -> Decision:
        """At the end, once each `summary.json` is written."""
        savings = [line for run in runs if self._stopped and (line := _saving(run))]
        decision = decide(self._gate, runs)
        lines = ["", *decision.lines, *savings]
        if self._held:
            lines.append(
                "  no trial was saved, as the session has ordinary tests too: select the trials with -m kbench"
            )
        if (
            decision.exit_code == EXIT_CODES["undecided"]
            and self._flags
            and any(map(_is_unfinished, summaries))
        ):
            lines.append(printable(f"  a resume does not keep the gate, so add: {shlex.join(self._flags)}"))
        return Decision(decision.exit_code, lines)


def _saving(run: RunDirectory) -> str | None:
    summary = summarize(run.info, run.results())
    if not (left := summary["missing"]):
        return None
    time, cost = summary["perTrial"]["elapsedMs"], summary["perTrial"]["costUsd"]
    saved = f"  stopping early saved {left} of {counted(summary['planned'], 'trial')}"
    saved += f", about {duration(left * time['mean'] / 1000)} of trial time" if time else ""
    return saved + (f" and {dollars(left * cost['mean'])}" if cost else "")
