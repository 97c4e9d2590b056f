"""How well `--kbench-sample` and `--kbench-sequential` do on real agents' results for SWE-bench Verified.

    python -m tests.perf.fewer_trials [FOLDER_WITH_swe-verified.json]

History is the 30 latest runs before June 2025, and the later runs are those measured. It is seeded, and exits
with 1 if a target is missed.
"""

import itertools
import json
import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from pytest_kbench.records.benchmark import Instance
from pytest_kbench.runs.baseline import baseline_text
from pytest_kbench.runs.gate import Gate
from pytest_kbench.runs.history import pass_rates, trial_order
from pytest_kbench.runs.scorecard import Score, Scorecard
from pytest_kbench.runs.selection import draw_sample
from pytest_kbench.runs.sequential import stop_of
from pytest_kbench.runs.statistics import stratified_estimate
from tests.support.outside import REPOSITORY
from tests.support.project import Project
from tests.support.runs import result, run_info
from tests.support.verdicts import verdicts_project

SAMPLE_SEEDS, ORDER_SEEDS = 200, 20
missed = []


def read_runs(folder):
    """Each run is its verdicts by id. The ids are changed, so that the pass rates that we ship play no part."""
    board = json.loads((folder / "swe-verified.json").read_bytes())
    ids = [f"{id}." for id in board["instances"]]
    runs = sorted(board["runs"].values(), key=lambda run: run["date"])
    verdicts = [(run["date"], dict(zip(ids, map(int, run["resolved"]), strict=True))) for run in runs]
    early = [run for date, run in verdicts if date < "2025-06"]
    return early[-30:], [run for date, run in verdicts if date >= "2025-06"]


def card(run, name="baseline"):
    scores = Scorecard(run_info({}, run_id=name, dataset=None))
    scores.instances = {id: Score(passed=passed, scored=1) for id, passed in run.items()}
    return scores


def require(name, holds):
    missed.extend([name] * (not holds))


def measure_samples(history, runs):
    instances = [Instance(id=id, labels={"repo": id.rpartition("-")[0]}) for id in runs[0]]
    print("| Stratified by | Instances | Mean error | Bias | Covered | Width |\n| --- |" + " ---: |" * 5)
    for rates, size in itertools.product((pass_rates(history, runs[0]), {}), (25, 50, 100)):
        samples = [draw_sample(instances, size, seed, rates) for seed in range(SAMPLE_SEEDS)]
        found = [
            [
                100 * (figure - truth)
                for figure in stratified_estimate([(n, run[id]) for id, n in sample.strata])
            ]
            for run, truth in ((run, fmean(run.values())) for run in runs)
            for sample in samples
        ]
        error, bias = fmean(abs(off) for off, _, _ in found), fmean(off for off, _, _ in found)
        covered, width = (
            fmean(low <= 0 <= high for _, low, high in found),
            fmean(h - low for _, low, h in found),
        )
        print(
            f"| {samples[0].stratified_by} | {size} | {error:.2f} | {bias:+.2f} | {covered:.1%} | {width:.0f} |"
        )
        require(f"bias and coverage at {size}", abs(bias) < 0.5 and covered >= 0.93)
        require(f"error at {size}", not rates or error <= {50: 3.5, 100: 2.3}.get(size, 100))


def apart(runs, points):
    """The pairs whose second run is this much lower, give or take a point."""
    pairs = itertools.permutations(runs, 2)
    return [(a, b) for a, b in pairs if abs(sum(a.values()) - sum(b.values()) - 5 * points) <= 5]


def unchanged(runs, count):
    """Two real runs with each instance's results dealt out by chance: one agent, twice."""
    chance = random.Random(0)
    for _ in range(count):
        a, b = chance.sample(runs, 2)
        dealt = {id: chance.sample([a[id], b[id]], 2) for id in a}
        yield {id: both[0] for id, both in dealt.items()}, {id: both[1] for id, both in dealt.items()}


def in_order(before, after, order):
    """Whether the gate fails, and after how many trials."""
    stop = stop_of([((before[id], 1), (after[id], 1)) for id in order], 1, pass_early=True)
    return stop.why == "drop", stop.instances


def failures_first(before, after, order, in_flight=64):
    """The same from the whole gate, with many trials in flight, of which a failing one always ends first."""
    gate, waiting = Gate(baselines=[card(before)]), list(order)
    scores, running = Scorecard(run_info(dict.fromkeys(order, "?"), order=order)), []
    while running or waiting:
        running, waiting = running + waiting[: in_flight - len(running)], waiting[in_flight - len(running) :]
        running.remove(id := min(running, key=after.get))
        scores.add(result(id, 1, "FP"[after[id]]))
        if (len(running) + len(waiting)) % 16 == 0 and (answer := gate.answer_so_far(scores)) != "undecided":
            return answer == "failed", len(order) - len(waiting)
    raise AssertionError("the gate never answered")


def measure_gate(history, runs):
    pairs = {f"{points} points lower": apart(runs, points) * ORDER_SEEDS for points in (10, 5)}
    pairs["Another agent, same score"] = apart(runs, 0) * ORDER_SEEDS
    pairs["Unchanged"] = list(unchanged(runs, 2000))
    print(f"\n| Order | {' | '.join(pairs)} |\n| --- |" + " ---: |" * len(pairs))
    for title, past, gate, most in (
        ("By history", history, in_order, None),
        ("No history", [], in_order, None),
        ("By history, 64 in flight, failures first", history, failures_first, 300),
    ):
        orders = [trial_order(runs[0], [card(runs[0])], past, seed) for seed in range(ORDER_SEEDS)]
        cells = []
        for each in pairs.values():
            tried = [(*pair, orders[at * ORDER_SEEDS // len(each)]) for at, pair in enumerate(each)]
            tried = random.Random(0).sample(tried, min(most or len(tried), len(tried)))
            cells.append(list(map(fmean, zip(*itertools.starmap(gate, tried), strict=True))))
        print(
            f"| {title} | " + " | ".join(f"{failed:.1%} in {trials:.0f}" for failed, trials in cells) + " |"
        )
        require(f"false alarms: {title}", cells[3][0] <= 0.05)
        if title == "By history":
            require("10-point drops", cells[0][0] >= 0.9 and cells[0][1] <= 75)
            require("5-point drops", cells[1][0] >= 0.85 and cells[1][1] <= 210)


def through_pytest(history, runs):
    pairs = [*apart(runs, 10)[::5], *apart(runs, 5)[::14], *unchanged(runs, 3)]
    print("\n| Drop | Run with | Simulated | pytest |\n| ---: | --- | --- | --- |")
    for (before, after), workers in zip(
        pairs, itertools.cycle(("-n0", "-n2", "--kbench-concurrency=8")), strict=False
    ):
        with tempfile.TemporaryDirectory() as folder:
            project = Project(Path(folder), Path(folder, "cache"))
            project.write("history.json", baseline_text(history))
            project.write("baseline.json", baseline_text([card(before)]))
            options = [
                "--kbench-history=history.json",
                "--kbench-baseline=baseline.json",
                "--kbench-sequential",
            ]
            done = project.pytest(*verdicts_project(project, after), *options, workers)
            ran = project.json("run/summary.json")["total"]
        failed, trials = in_order(before, after, trial_order(before, [card(before)], history, 0))
        drop = 100 * (fmean(before.values()) - fmean(after.values()))
        print(f"| {drop:.1f} | {workers} | exit {failed:d} after {trials} | exit {done.code} after {ran} |")
        require("pytest agrees", done.code == failed and (workers != "-n0" or ran <= trials))


if __name__ == "__main__":
    early, later = read_runs(
        Path(sys.argv[1]) if sys.argv[1:] else REPOSITORY.parent / "shared/data/leaderboards"
    )
    cards = [card(run, f"earlier-{number}") for number, run in enumerate(early)]
    for part in (measure_samples, measure_gate, through_pytest):
        part(cards, later)
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)
