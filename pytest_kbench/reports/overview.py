"""What every report starts with: a row for each run, what to beware of, and how the runs differ."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pytest_kbench.records.run import RunInfo
from pytest_kbench.records.summary import Summary
from pytest_kbench.reports import figures
from pytest_kbench.reports.blocks import Block, Heading, Lines, Table, terminal_lines
from pytest_kbench.reports.figures import counted, percent, points
from pytest_kbench.runs.compare import compare_with_first, some_of
from pytest_kbench.runs.listing import read_scorecard
from pytest_kbench.runs.scorecard import own_score
from pytest_kbench.runs.statistics import p_text
from pytest_kbench.runs.store import RunDirectory

Json = Mapping[str, Any]

MOST_METRICS = 20


def run_names(runs: Sequence[RunInfo]) -> list[str]:
    """The shortest names that tell these runs apart."""
    several = len({run.benchmark for run in runs}) > 1
    names = [f"{run.label} on {run.benchmark}" if several else run.label for run in runs]
    for suffixes in ([run.run_id for run in runs], range(1, len(runs) + 1)):
        names = [f"{n} ({s})" if names.count(n) > 1 else n for n, s in zip(names, suffixes, strict=True)]
    return names


def run_notes(run: RunInfo, summary: Summary) -> list[str]:
    """Why the score may not mean what it seems to."""
    notes = run.caveats()
    if run.shard:
        notes.append(f"shard {run.shard.index} of {run.shard.count} alone")
    if own_score(summary.get("benchmarkResult")):
        notes.append("the score is the benchmark's own")
    elif not summary["graded"]:
        notes.append("not graded: ok means only that the harness finished")
    if estimate := summary["estimate"]:
        notes.append(
            f"estimate for all {estimate['instances']} instances: {percent(estimate['passRate'])} "
            f"(95% interval {figures.percent_range(estimate['interval'])})"
        )
    if summary["endedEarly"]:
        notes.append("a sequential run that ended early has no pass rate: --kbench-resume runs the rest")
    elif run.stopped_early and summary["missing"]:
        notes.append("stopped once the gate was decided, so the pass rate is of part of the run")
    return notes + _call_notes(run, summary)


def _call_notes(run: RunInfo, summary: Summary) -> list[str]:
    notes = []
    called = ", ".join(f"{name} ({counted(count, 'call')})" for name, count in summary["models"].items())
    if summary["otherModels"]:
        notes.append(f"the agent called another model than {run.model}: it called {called}")
    elif called and not run.model:
        notes.append(f"the agent called {called}")
    if cached := summary["cachedCalls"]:
        saved = (
            f", so {figures.dollars(usd)} of the cost was not spent"
            if (usd := summary["cachedCostUsd"])
            else ""
        )
        notes.append(
            f"for the agent, {counted(cached, 'model call')} came from a recording and "
            f"{summary['liveCalls']} live{saved}"
        )
    if summary["waitMs"] >= 1000:
        waited = figures.milliseconds(summary["waitMs"])
        notes.append(
            f"trials waited {waited} in all for rate limits and retries, which is not the agent's time"
        )
    return notes


def remarks(run: RunInfo, summary: Summary) -> list[str]:
    """The same in a word or two each, for a list of runs."""
    dataset, planned = run.dataset, len(run.planned or ())
    said = {
        "sample": dataset and dataset.kind == "sample",
        "oracle": run.oracle,
        f"{planned} of {dataset and dataset.size} instances": dataset and 0 < planned < dataset.size,
        "drawn at random": run.sample,
        f"{summary['errors']} errored": summary["errors"],
        f"{summary['missing']} missing": summary["missing"],
        f"{summary['retries']} retried": summary["retries"],
        "cached": summary["cachedCalls"],
        "other model": summary["otherModels"],
        "flagged": summary["integrity"],
    }
    return [remark for remark, holds in said.items() if holds]


def score_blocks(
    names: Sequence[str], summaries: Sequence[Summary | None], notes: Sequence[Sequence[str]]
) -> list[Block]:
    """A run that is known only from a baseline file has no summary, and so no row."""
    flags = shared_notes(names, [flag_notes(summary) if summary else [] for summary in summaries], "flagged")
    rows = {name: summary for name, summary in zip(names, summaries, strict=True) if summary}
    lines = Lines(shared_notes(names, notes) + flags)
    if not rows:
        return [lines]
    return [score_table(list(rows), list(rows.values())), lines, *_metric_blocks(rows)]


def _metric_blocks(summaries: Mapping[str, Summary]) -> list[Block]:
    """A run that lacks a metric altogether has its row too, if another run has it."""
    names = sorted({name for summary in summaries.values() for name in summary["metrics"]})
    rows = []
    for name, (run, summary) in itertools.product(names[:MOST_METRICS], summaries.items()):
        cells = [figures.UNKNOWN, figures.UNKNOWN, "0", str(summary["scored"])]
        if found := summary["metrics"].get(name):
            cells = [figures.number(found["mean"]), figures.number_range(found["interval"])]
            cells += [str(found["trials"]), str(found["lacking"])]
        if found or not summary["endedEarly"]:
            rows.append([name, *[run] * (len(summaries) > 1), *cells])
    labels = ["metric", *["run"] * (len(summaries) > 1)]
    table = Table([*labels, "mean", "95% interval", "trials", "lacking"], rows, "<" * len(labels) + ">>>>")
    return [Heading("Metrics"), table, Lines(_more_metrics(len(names)))] if rows else []


def _more_metrics(count: int) -> list[str]:
    more = count - MOST_METRICS
    return [f"and {counted(more, 'more metric')}: the html and json formats have them all"] * (more > 0)


def score_table(names: Sequence[str], summaries: Sequence[Summary]) -> Table:
    rated = [figures.has_pass_rate(summary) for summary in summaries]

    def column(cell: Callable[[Summary], object]) -> list[str]:
        return [str(cell(summary)) for summary in summaries]

    columns = {"run": list(names), "pass rate" if all(rated) else "score": column(figures.score)}
    if any(rated):
        columns["95% interval"] = column(
            lambda s: figures.percent_range(s["interval"] if figures.has_pass_rate(s) else None)
        )
    columns["passed/planned" if all(rated) else "ok/planned"] = column(
        lambda s: f"{s['passed']}/{s['planned']}"
    )
    columns["scored"] = column(lambda s: s["scored"])
    columns["errored"] = column(lambda s: s["errors"])
    columns["missing"] = column(lambda s: s["missing"])
    for key in ("skipped", "retries"):
        if any(summary[key] for summary in summaries):
            columns[key] = [str(summary[key]) for summary in summaries]
    if any(summary["knownCostUsd"] is not None for summary in summaries):
        columns["cost"] = column(figures.run_cost)
    return Table(list(columns), list(zip(*columns.values(), strict=True)), "<" + ">" * (len(columns) - 1))


def shared_notes(names: Sequence[str], notes: Sequence[Sequence[str]], word: str = "note") -> list[str]:
    """A note that holds for all runs is said once; another names its runs."""
    owners: dict[str, list[str]] = {}
    for name, own in zip(names, notes, strict=True):
        for note in own:
            owners.setdefault(note, []).append(name)
    return [
        f"{word}: {note}" if len(runs) == len(names) else f"{word} ({', '.join(runs)}): {note}"
        for note, runs in owners.items()
    ]


def flag_notes(summary: Summary) -> list[str]:
    """One line for each kind of integrity flag."""
    kinds: dict[str, Counter[str]] = {}
    for flag in summary["integrity"]:
        kinds.setdefault(flag["kind"], Counter())[flag["instanceId"]] += 1
    return [f"{kind} in {some_of(instances)}" for kind, instances in sorted(kinds.items())]


def comparison_blocks(comparison: Json, most: int) -> list[Block]:
    """`most` is how many fixed and broken instances are named."""
    lines = comparison_lines(comparison)
    for kind in () if "scores" in comparison else ("fixed", "broken"):
        changes = comparison[kind]
        lines.append(f"{kind} {len(changes)}" + f": {some_of(map(_change, changes), most)}" * bool(changes))
    lines += [f"warning: {warning}" for warning in comparison["warnings"]]
    title = f"{comparison['after']} against {comparison['before']}: {verdict_words(comparison)}"
    changes = comparison.get("metrics", {}).items()
    if moved := [f"{name} {change['verdict']}" for name, change in changes if change["verdict"] != "unclear"]:
        title += f" (pass rate); {some_of(moved)}"
    return [Heading(title), Lines(lines)]


def verdict_words(comparison: Json) -> str:
    verdict: str = comparison["verdict"]
    if verdict == "unclear":
        return "no clear difference" if comparison["smallestDetectable"] else "too few instances to tell"
    return "not tested" if verdict == "untested" else verdict


def comparison_lines(comparison: Json) -> list[str]:
    if "scores" in comparison:
        scores = " → ".join(f"{got:g}/{most:g}" for got, most in comparison["scores"])
        return [
            f"{points(comparison['difference'])} points: score {scores}; one score each cannot show the noise"
        ]
    low, high = comparison["interval"]
    rate, p_value, smallest = comparison["passRate"], comparison["pValue"], comparison["smallestDetectable"]
    instances = counted(comparison["instances"], "instance")
    lines = [
        f"{points(comparison['difference'])} points (95% interval {points(low)} to {points(high)}, "
        f"{p_text(p_value)}): "
        f"{percent(rate['before'])} → {percent(rate['after'])} on {instances}",
        f"{instances} cannot show any difference: that takes at least 6"
        if smallest is None
        else f"{instances} can reliably show a difference of about {100 * smallest:.{smallest < 0.1:d}f} "
        f"points{' or more' * (smallest < 1)}",
    ]
    costs = (("cost", "costUsd", figures.dollars), ("agent time", "agentMs", figures.milliseconds))
    spent = [
        f"{title} {shown(pair['before'])} → {shown(pair['after'])}"
        + (f" ({pair['after'] / pair['before'] - 1:+z.0%})" if pair["before"] else "")
        for title, key, shown in costs
        if (pair := comparison[key])
    ]
    metrics = list(comparison["metrics"].items())
    lines += [_metric_change(*metric) for metric in metrics[:MOST_METRICS]] + _more_metrics(len(metrics))
    return lines + [f"per trial: {', '.join(spent)}"] * bool(spent)


def _metric_change(name: str, change: Json) -> str:
    before, after = figures.number(change["before"]), figures.number(change["after"])
    where = f"on {counted(change['instances'], 'instance')}"
    where += f" ({change['lacking']} more lack it in a run)" if change["lacking"] else ""
    if not change["difference"] and not change["interval"]:
        return f"{name}: unchanged at {after} {where}"
    verdict = change["verdict"]
    if verdict == "unclear":
        verdict = "no clear difference" if change["instances"] >= 6 else "too few instances to tell"
    interval = f"95% interval {figures.number_range(change['interval'], '+')}, " * bool(change["interval"])
    return (
        f"{name}: {figures.number(change['difference'], '+')} ({interval}{p_text(change['pValue'])}): "
        f"{before} → {after} {where}: {verdict}"
    )


def _change(change: Json) -> str:
    before, after = change["before"], change["after"]
    tries = f" ({before[0]}/{before[1]} → {after[0]}/{after[1]})" if max(before[1], after[1]) > 1 else ""
    return f"{change['instanceId']}{tries}"


def closing_lines(runs: Sequence[tuple[RunDirectory, Summary]]) -> list[str]:
    """`runs` pairs each run with its summary."""
    names = run_names([run.info for run, _ in runs])
    summaries = [summary for _, summary in runs]
    blocks = score_blocks(names, summaries, [run_notes(run.info, s) for run, s in runs])
    blocks.insert(2, Lines(shared_notes(names, list(map(_repeatability, summaries)), "attempts")))
    if len(runs) > 1:
        cards = [read_scorecard(run) for run, _ in runs]
        for comparison in compare_with_first(cards, names):
            blocks += comparison_blocks(comparison, most=5)
    return terminal_lines(blocks)


def _repeatability(summary: Summary) -> list[str]:
    k = len(summary["passAtK"])
    if k < 2:
        return []
    any_of, all_of = percent(summary["passAtK"][str(k)]), percent(summary["passHatK"][str(k)])
    whole, scored = summary["instancesAtK"][str(k)], summary["instancesAtK"]["1"]
    part = f" (on the {whole} of {scored} instances with {k} scored attempts)" if whole < scored else ""
    return [f"pass@{k} {any_of}, pass^{k} {all_of}{part}, {len(summary['flaky'])} flaky"]
