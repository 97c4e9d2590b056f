"""What the terminal shows of a session: a header, progress and the closing table."""

import os
import time
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path

import pytest

from pytest_kbench.engine.config import mending_command
from pytest_kbench.engine.state import Engine
from pytest_kbench.gateway.rate_limit import slowdown
from pytest_kbench.records.result import Result
from pytest_kbench.records.sandbox import SandboxProvider
from pytest_kbench.records.status import ERRORS
from pytest_kbench.reports.figures import counted
from pytest_kbench.runs.compare import some_of
from pytest_kbench.runs.store import RunDirectory
from pytest_kbench.system.text import duration, printable

_WORTH_A_HINT_S = 2
_EVERY_TRIAL_UP_TO = 100
"""In larger sessions, trials that pass within a second of the last line get none of their own."""
_WIDEST_NAME = 72
"""A longer one overflows its column, so that it does not widen every line."""


class Terminal:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._config = engine, engine.config
        self._diverged: dict[str, tuple[str, list[str]]] = {}
        """For each way in which a replay has diverged: the first message, and the instances."""
        self._trial_ids: frozenset[str] = frozenset()
        self._own_lines = False
        self._logging = False
        self._runs = self._done = self._passed = self._errors = 0
        self._began = self._last_line = 0.0
        self._id_width = self._label_width = 0
        self.closing: list[str] = []

    @property
    def _reporter(self) -> pytest.TerminalReporter | None:
        reporter: pytest.TerminalReporter | None = self._config.pluginmanager.getplugin("terminalreporter")
        return reporter

    def short(self, path: Path) -> str:
        return str(path).removeprefix(f"{self._config.invocation_params.dir}{os.sep}")

    def header(self, run: RunDirectory, sandboxes: Sequence[SandboxProvider]) -> None:
        self._runs += 1
        info, reporter = run.info, self._reporter
        attempt = f" #{info.attempts}" if info.attempts > 1 else ""
        widths = (len(printable(id) + attempt) for id in info.planned or ())
        self._id_width = max([self._id_width, *(width for width in widths if width <= _WIDEST_NAME)])
        self._label_width = max(self._label_width, len(f" ({info.label})"))
        if reporter is None or info.dataset is None:
            return
        attempts = f", {info.attempts} attempts each" if info.attempts > 1 else ""
        shard = f", shard {info.shard.index}/{info.shard.count}" if info.shard else ""
        places = " and ".join(
            s.name + (" (no isolation)" if s.isolation == "none" else "") for s in sandboxes
        )
        lines = [
            f"kbench: {info.label} on {info.benchmark} ({self.short(Path(info.dataset.name))}): "
            f"{len(info.planned or ())} of {info.dataset.size} instances{attempts}{shard}"
            + (f", in {places}" if places else ""),
            *(f"  note: {note}" for note in info.caveats() if not note.endswith("selected")),
            f"  results: {self.short(run.path)}",
        ]
        for line in lines:
            reporter.write_line(printable(line), bold=line is lines[0])

    def warn(self, warnings: Iterable[str]) -> None:
        if reporter := self._reporter:
            for warning in warnings:
                reporter.write_line(printable(f"kbench warning: {warning}"), yellow=True)

    def say(self, line: str) -> None:
        if reporter := self._reporter:
            reporter.write_line(printable(f"kbench: {line}"))
            reporter.flush()

    def pace(self, in_flight: int, note: str | None) -> None:
        if self._reporter and self._runs and (note or in_flight > 1):
            self._reporter.write_line(f"  note: {note}" if note else f"  up to {in_flight} trials in flight")

    def hint_at_concurrency(self, model_s: float) -> None:
        share = model_s / (time.monotonic() - self._began)
        if self._done > 1 and model_s >= _WORTH_A_HINT_S and share > 0.5:
            self.closing.append(
                f"{min(share, 1):.0%} of this run was spent waiting for the model. "
                f"--kbench-concurrency={min(self._done, 16)} runs that many trials at once."
            )

    def expect(self, trial_ids: frozenset[str], *, alone: bool) -> None:
        self._trial_ids = trial_ids
        self._began = self._last_line = time.monotonic()
        self._own_lines = bool(trial_ids) and alone and self._config.get_verbosity() == 0
        if self._own_lines and self._reporter:
            self._reporter.showfspath = False
            self._reporter.write_line("")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self) -> Generator[None, None, None]:
        self._logging = True
        try:
            yield
        finally:
            self._logging = False

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(
        self, report: pytest.TestReport
    ) -> Generator[None, tuple[str, str, object], tuple[str, str, object]]:
        """Our line for each trial stands in for pytest's dot."""
        status = yield
        if getattr(report, "kbench_error", False):
            status = "error", "E", "ERROR"
        return (status[0], "", "") if self._own_lines and self._logging else status

    def show_as_error(self, report: pytest.TestReport) -> None:
        """For a report that was logged as one of the setup, so that JUnit counts an error and no failure."""
        report.when, report.kbench_error = "call", True  # type: ignore[attr-defined]

    def fold_divergence(self, report: pytest.TestReport, result: Result) -> None:
        """Once JUnit has the whole report. A difference that many trials share is shown once, at the end."""
        if result.divergence and result.error and not result.scored and report.failed:
            _, names = self._diverged.setdefault(result.divergence, (result.error.message, []))
            names.append(result.instance_id)
            number = list(self._diverged).index(result.divergence) + 1
            report.longrepr = f"{result.status}: the replay has diverged; see difference {number} below"

    def _divergence_lines(self) -> list[str]:
        lines = []
        for number, (message, names) in enumerate(self._diverged.values(), 1):
            trials = f"{counted(len(names), 'trial')} ({some_of(dict.fromkeys(names))})"
            lines += [f"difference {number}, in {trials}: {message}", ""]
        if lines:
            command = mending_command(self._config, self._engine.given)
            lines += [
                f"To record what has changed, with a key: {self._engine.redactor.text(command)}",
                "To mask what may vary, add: --kbench-option replay.NAME=REGEX",
                "",
            ]
        return list(map(printable, lines))

    def progress(self, run: RunDirectory, result: Result) -> None:
        self._done += 1
        self._passed += result.ok
        self._errors += result.status in ERRORS
        total, now = len(self._trial_ids), time.monotonic()
        if self._own_lines:
            quiet = total > _EVERY_TRIAL_UP_TO and result.ok and not result.integrity and self._done < total
            due = not quiet or now - self._last_line >= 1
        else:
            due = now - self._last_line >= 30
        if not due or (reporter := self._reporter) is None:
            return
        self._last_line = now
        tally = f"{self._passed} passed" + (f", {self._errors} in error" if self._errors else "")
        if self._done < total:
            tally += f", about {duration((now - self._began) / self._done * (total - self._done))} left"
            tally += f" ({held})" if (held := slowdown(self._engine.folder)) else ""
        name = result.instance_id + (f" #{result.attempt}" if run.info.attempts > 1 else "")
        name += f" ({run.info.label})" if self._runs > 1 else ""
        status: str = "unsupported" if result.status == "unsupported_capability" else result.status
        status += " (flagged)" if result.integrity else ""
        colour = "green" if result.ok else "red" if result.scored else "yellow"
        reporter.ensure_newline()
        reporter.write(f"[{self._done:>{len(str(total))}}/{total}] ")
        reporter.write(f"{status:<11}", **{colour: True})
        name = printable(name).replace("\n", " ")
        width = max(36, self._id_width + self._label_width * (self._runs > 1))
        reporter.write(f" {name:<{width}} {duration(result.elapsed_ms / 1000):>6}  {tally}\n", flush=True)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(
        self, terminalreporter: pytest.TerminalReporter
    ) -> Generator[None, None, None]:
        yield  # after pytest's own list of failures, so that the table is what stays on the screen
        if self.closing:
            terminalreporter.write_sep("=", "kbench")
            for line in (*self._divergence_lines(), *self.closing):
                terminalreporter.write_line(line)
