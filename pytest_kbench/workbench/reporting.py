"""The report functions under the path that the first release published. Import them from `pytest_kbench`."""

from pytest_kbench.reports.functions import (
    compare_runs,
    gate_run,
    make_baseline,
    render_report,
    report,
    stored_runs,
)

__all__ = ["compare_runs", "gate_run", "make_baseline", "render_report", "report", "stored_runs"]
