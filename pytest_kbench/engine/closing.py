"""The end of a session: each run's last files, the closing table and the exit code."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from pytest_kbench.engine.plan import PYTHON
from pytest_kbench.engine.state import Engine
from pytest_kbench.records.base import timestamp
from pytest_kbench.runs.store import RunDirectory

if TYPE_CHECKING:
    from pytest_kbench.engine.gating import Gates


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
    from pytest_kbench.reports.closing import closing_lines

    lines = closing_lines(list(zip(runs, summaries, strict=True)))
    if any(map(_is_unfinished, summaries)) and not any(run.info.stopped_early for run in runs):
        lines.append(f"To run what is missing or ended in an error: {resume}")
    resumed = engine.settings.resume is not None
    if gates:
        decision = gates.decide(runs)
        lines += decision.lines
        exit_code = decision.exit_code
    else:
        is_clean = all(_is_clean(summary, resumed) for summary in summaries)
        exit_code = 0 if is_clean and ending.status != pytest.ExitCode.TESTS_FAILED else 1
    if not _results_decide(ending, gated=gates is not None, resumed=resumed):
        return Closed(ending.status, lines)
    return Closed(1 if ending.other_failure else exit_code, lines)


def _finish(engine: Engine, run: RunDirectory) -> dict[str, Any]:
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


def _is_unfinished(summary: dict[str, Any]) -> bool:
    return bool(summary["missing"] or summary["errors"])


def _is_clean(summary: dict[str, Any], resumed: bool) -> bool:
    """Whether a run may end in exit code 0. Failures of this session are pytest's to count (`xfail`)."""
    failed_before = resumed and summary["passed"] < summary["scored"]
    return bool(summary["scored"]) and not (_is_unfinished(summary) or failed_before)
