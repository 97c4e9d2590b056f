"""A report as blocks, for the terminal and for Markdown."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from pytest_kbench.records.status import SCORED
from pytest_kbench.records.summary import Summary
from pytest_kbench.reports import figures, overview
from pytest_kbench.reports.blocks import Block, Folded, Heading, Lines, Table
from pytest_kbench.reports.figures import counted, dollars, milliseconds, percent, percent_range
from pytest_kbench.reports.overview import Json
from pytest_kbench.runs.compare import some_of

_MOST_ROWS = 20
_LONGEST_CELL = 100

_PER_TRIAL: dict[str, tuple[str, Callable[[float], str]]] = {
    "inputTokens": ("input tokens", "{:,.0f}".format),
    "outputTokens": ("output tokens", "{:,.0f}".format),
    "modelCalls": ("model calls", lambda calls: f"{calls:,.1f}".removesuffix(".0")),
    "costUsd": ("cost", dollars),
    "agentMs": ("agent time", milliseconds),
    "elapsedMs": ("whole trial", milliseconds),
}


def title(report: Json) -> str:
    return ", ".join(dict.fromkeys(subject(entry["run"]) for entry in report["runs"]))


def report_blocks(report: Json) -> Iterator[Block]:
    gate = report["gate"]
    yield Heading(f"kbench: {title(report)}" + (f": gate {gate['answer'].upper()}" if gate else ""), level=1)
    if gate:
        yield Lines(gate["findings"])
    yield from headline_blocks(report)
    for comparison in gate["comparisons"] if gate else ():
        yield from _against_baseline(comparison, report)
    for entry in report["runs"]:
        summary = entry["summary"]
        yield Heading(entry["name"])
        yield Lines([facts(entry["run"])])
        own = [*_attempts(summary), *_usage(summary), *_groups(summary), *_failures(entry), *_gaps(entry)]
        yield from [Folded(own)] if own and (gate or len(report["runs"]) > 1) else own


def _against_baseline(comparison: Json, report: Json) -> Iterator[Block]:
    """With no verdict of its own: the gate's test is one-sided, so the two could disagree."""
    entry = next(entry for entry in report["runs"] if entry["name"] == comparison["after"])
    yield Heading(f"{comparison['after']} against the baseline")
    fixed = [change["instanceId"] for change in comparison["fixed"]]
    yield Lines(
        [*overview.comparison_lines(comparison), *[f"fixed {len(fixed)}: {some_of(fixed, 10)}"] * bool(fixed)]
    )
    failed = [t for t in entry["trials"] if t["status"] != "ok" and t["status"] in SCORED]
    reasons = {trial["instanceId"]: _reason(trial) or trial["status"] for trial in failed}
    rows = [
        (
            c["instanceId"],
            "{}/{}".format(*c["before"]),
            "{}/{}".format(*c["after"]),
            reasons.get(c["instanceId"], ""),
        )
        for c in comparison["broken"]
    ]
    if rows:
        yield Heading("What broke", level=3)
        yield from _table(("instance", "passed before", "now", "why"), rows, "<>><")


def headline_blocks(report: Json) -> Iterator[Block]:
    entries = report["runs"]
    names, summaries = [entry["name"] for entry in entries], [entry["summary"] for entry in entries]
    yield from overview.score_blocks(names, summaries, [entry["notes"] for entry in entries])
    for comparison in report["comparisons"]:
        yield from overview.comparison_blocks(comparison, most=_MOST_ROWS)


def facts(run: Json) -> str:
    known = {
        "started": figures.moment(run["startedAt"]),
        "commit": figures.short_commit(run.get("commit")),
        "harness version": run.get("harnessVersion"),
        "run": run["runId"],
        "graded again from": run.get("derivedFrom"),
    }
    return ", ".join(f"{name} {value}" for name, value in known.items() if value)


def subject(run: Json) -> str:
    """The benchmark and its dataset. Of a path only the end tells anything."""
    dataset = run.get("dataset", {}).get("name", "").rstrip("/")
    if run.get("dataset", {}).get("kind") != "official":
        dataset = dataset.rpartition("/")[2]
    return (
        f"{run['benchmark']} ({dataset})" if dataset not in ("", run["benchmark"]) else str(run["benchmark"])
    )


def _attempts(summary: Summary) -> Iterator[Block]:
    if len(summary["passAtK"]) < 2:
        return
    yield Heading("Attempts", level=3)
    rows = [
        (k, percent(any_of), percent(summary["passHatK"][k]), str(summary["instancesAtK"][k]))
        for k, any_of in summary["passAtK"].items()
    ]
    yield from _table(("k", "pass@k (any passes)", "pass^k (all pass)", "instances"), rows, ">>>>")
    estimates = (f"all of {k} runs {percent(rate)}" for k, rate in summary["estimatedPassHatK"].items())
    flaky = [f"{each['instanceId']} ({each['passed']}/{each['scored']})" for each in summary["flaky"]]
    yield Lines(
        [
            f"estimated, not measured: {', '.join(estimates)}",
            f"flaky {len(flaky)}" + f": {some_of(flaky, 10)}" * bool(flaky),
        ]
    )


def _usage(summary: Summary) -> Iterator[Block]:
    rows = [
        (name, *(shown(spread[key]) for key in ("mean", "p50", "p95", "total")), str(spread["trials"]))
        for figure, (name, shown) in _PER_TRIAL.items()
        if (spread := summary["perTrial"][figure])
    ]
    if not rows:
        return
    yield Heading("Tokens, cost and time", level=3)
    yield Table(("per scored trial", "mean", "p50", "p95", "total", "trials"), rows, "<>>>>>")
    lines = []
    if summary["costPerResolvedUsd"] is not None:
        lines.append(f"cost per resolved instance: {dollars(summary['costPerResolvedUsd'])}")
    if summary["unpricedTrials"] and summary["knownCostUsd"] is not None:
        lines.append(f"cost unknown for {counted(summary['unpricedTrials'], 'trial')}")
    if summary["cacheHitRate"] is not None:
        lines.append(f"cache hit rate: {percent(summary['cacheHitRate'])} of input tokens")
    if tools := summary["toolCalls"]:
        calls = (f"{_cut(name)} {count:,}" for name, count in tools.items())
        lines.append(f"tool calls: {some_of(calls, _MOST_ROWS)}")
    yield Lines(lines)


def _groups(summary: Summary) -> Iterator[Block]:
    for label, groups in summary["groups"].items():
        if figures.has_pass_rate(summary) and any(g["scored"] < summary["scored"] for g in groups.values()):
            rows = [
                (name, percent(g["passRate"]), percent_range(g["interval"]), f"{g['passed']}/{g['scored']}")
                for name, g in sorted(groups.items(), key=lambda group: -group[1]["scored"])
            ]
            yield Heading(f"By {label}", level=3)
            yield from _table((label, "pass rate", "95% interval", "passed/scored"), rows, "<>>>")


def _failures(entry: Json) -> Iterator[Block]:
    summary = entry["summary"]
    if causes := summary["failures"]:
        yield Heading("Failure causes", level=3)
        rows = [(c["status"], c["kind"] or "", str(c["count"]), ", ".join(c["examples"][:3])) for c in causes]
        yield from _table(("status", "cause", "trials", "for example"), rows, "<<><")
        failed = [trial for trial in entry["trials"] if trial["status"] != "ok"]
        yield Heading("Trials that did not pass", level=3)
        why = [(_name(entry, trial), trial["status"], _reason(trial)) for trial in failed]
        yield from _table(("trial", "status", "reason"), why, "<<<")
    if flags := summary["integrity"]:
        yield Heading("Integrity flags", level=3)
        flagged = [(_name(entry, flag), flag["kind"], flag["detail"]) for flag in flags]
        yield from _table(("trial", "flag", "detail"), flagged, "<<<")


def _gaps(entry: Json) -> Iterator[Block]:
    if entry["missing"] or entry["damaged"]:
        yield Heading("What is missing", level=3)
        missing = [_name(entry, trial) for trial in entry["missing"]]
        lines = [f"no result: {some_of(missing, _MOST_ROWS)}"] if missing else []
        damaged = itertools.islice(entry["damaged"].items(), _MOST_ROWS)
        yield Lines([*lines, *(f"cannot read {file}: {_cut(why)}" for file, why in damaged)])


def _reason(trial: Json) -> str:
    """For a cell, where its lines would run into each other."""
    lines = [line.strip() for line in trial.get("reason", "").splitlines() if line.strip()]
    return " ".join([f"{line};" if line[-1].isalnum() else line for line in lines[:-1]] + lines[-1:])


def _name(entry: Json, trial: Json) -> str:
    attempt = f" #{trial['attempt']}" if entry["run"]["attempts"] > 1 else ""
    return f"{trial['instanceId']}{attempt}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], align: str) -> Iterator[Block]:
    yield Table(header, [list(map(_cut, row)) for row in rows[:_MOST_ROWS]], align)
    if len(rows) > _MOST_ROWS:
        yield Lines([f"and {len(rows) - _MOST_ROWS} more: the html and json formats have them all"])


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_CELL else text[: _LONGEST_CELL - 1] + "…"
