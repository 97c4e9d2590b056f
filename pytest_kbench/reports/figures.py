"""Figures as people read them."""

from collections.abc import Sequence

from pytest_kbench.records.summary import Summary
from pytest_kbench.runs.scorecard import own_score
from pytest_kbench.system.text import duration

UNKNOWN = "-"


def percent(share: float) -> str:
    """Never rounds to none or all."""
    return f"{100 * share:.0f}%" if share in (0, 1) else f"{min(max(100 * share, 0.1), 99.9):.1f}%"


def percent_range(interval: Sequence[float] | None) -> str:
    return f"{percent(interval[0])[:-1]}–{percent(interval[1])}" if interval else UNKNOWN


def points(difference: float) -> str:
    return f"{100 * difference:+z.1f}"


def dollars(amount: float | None) -> str:
    if amount is None:
        return UNKNOWN
    return "<$0.0001" if 0 < amount < 0.0001 else f"${amount:,.{4 if 0 < amount < 0.1 else 2}f}"


def milliseconds(amount: float) -> str:
    return f"{amount:.0f}ms" if amount < 999.5 else duration(amount / 1000)


def number(value: float, sign: str = "") -> str:
    """A metric, whose scale is unknown: three digits, or all of a large whole part."""
    return format(value, f"{sign}z,.0f" if 100 <= abs(value) < 1e12 else f"{sign}z.3g")


def number_range(interval: Sequence[float] | None, sign: str = "") -> str:
    return " to ".join(number(end, sign) for end in interval) if interval else UNKNOWN


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def score(summary: Summary) -> str:
    """The pass rate, unless that would pass for something that it is not."""
    if own := own_score(summary.get("benchmarkResult")):
        return f"score {own[0]:g}/{own[1]:g}"
    if not summary["graded"]:
        return "not graded"
    if summary["endedEarly"]:
        return "ended early"
    return "no score" if summary["passRate"] is None else percent(summary["passRate"])


def has_pass_rate(summary: Summary) -> bool:
    return summary["graded"] and not summary["endedEarly"] and not own_score(summary.get("benchmarkResult"))


def run_cost(summary: Summary) -> str:
    at_least = summary["costUsd"] is None and summary["knownCostUsd"] is not None
    return "≥" * at_least + dollars(summary["knownCostUsd"])


def moment(stamp: str) -> str:
    return f"{stamp[:16].replace('T', ' ')} UTC" if stamp.endswith("Z") else stamp


def short_commit(commit: str | None) -> str | None:
    name, dash, state = (commit or "").partition("-")
    return name[:10] + dash + state or None
