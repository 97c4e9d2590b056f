"""A gate's verdict on the runs of one session, as pytest and `kbench gate` both give it."""

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_kbench.reports.blocks import one_line
from pytest_kbench.reports.overview import run_names
from pytest_kbench.runs.gate import EXIT_CODES, Gate, overall
from pytest_kbench.runs.store import RunDirectory


@dataclass(frozen=True)
class Decision:
    exit_code: int
    """0 passed, 1 failed, 10 undecided."""
    lines: Sequence[str]


def decide(gate: Gate, runs: Sequence[RunDirectory]) -> Decision:
    rulings = [gate.rule(run) for run in runs]
    answer = overall(ruling.answer for ruling in rulings if ruling.findings)
    lines = [f"gate {answer.upper()}"]
    for name, ruling in zip(run_names([run.info for run in runs]), rulings, strict=True):
        whose = f" ({name})" if len(runs) > 1 else ""
        lines += [f"  {one_line(f'{found.answer}{whose}: {found.reason}')}" for found in ruling.findings]
        lines += [f"  {one_line(f'warning{whose}: {warning}')}" for warning in ruling.warnings]
    return Decision(EXIT_CODES[answer], lines)
