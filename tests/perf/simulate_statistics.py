"""How often the baseline gate is wrong, and the intervals right: the tables in docs/figures.md.

python tests/perf/simulate_statistics.py [RUNS] [rates|metrics]
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.support.worlds import METRICS, WORLDS, simulate, simulate_metric

MOST_FALSE_ALARMS = 0.05
LEAST_COVERAGE = 0.93


def row(size, attempts, runs):
    """Prints the worst of the worlds, and says whether that is good enough."""
    same = [simulate(world, size, attempts, runs=runs) for world in WORLDS]
    drops = [simulate("mixed", size, attempts, runs=runs // 10, drop=drop) for drop in (0.05, 0.1)]
    alarms = max(world["alarm"] for world in same)
    rate = min(world["rate"] for world in same)
    difference = min(world["difference"] for world in same + drops)
    cells = [str(size), ", then ".join(map(str, dict.fromkeys(attempts)))]
    cells += [f"{share:.1%}" for share in (alarms, rate, difference)]
    cells += [f"{drop['alarm']:.0%}" for drop in drops]
    print(f"| {' | '.join(cells)} |", flush=True)
    return alarms <= MOST_FALSE_ALARMS and min(rate, difference) >= LEAST_COVERAGE


def rates(runs):
    print(
        "| Instances | Attempts | False alarms | Rate covered | Difference covered | −5 caught | −10 caught |"
    )
    print("| ---: | ---: | ---: | ---: | ---: | ---: | ---: |")
    sound = [row(size, attempts, runs) for size in (20, 100, 500) for attempts in ((1, 1), (4, 4), (4, 1))]
    return all(sound)


def metrics(runs):
    """Each cell: the mean covered, the difference covered, and false alarms. A fifth of the runs will do."""
    shapes, sound = ((5, 1), (5, 4), (20, 1), (20, 4), (100, 1)), True
    print(f"| Metric | {' | '.join(f'{size} × {attempts}' for size, attempts in shapes)} |")
    print("| --- |" + " ---: |" * len(shapes))
    for metric in METRICS:
        found = [simulate_metric(metric, *shape, runs=runs // 5) for shape in shapes]
        cells = [" / ".join(f"{100 * f[key]:.0f}" for key in ("mean", "difference", "alarm")) for f in found]
        print(f"| {metric} | {' | '.join(cells)} |", flush=True)
        sound &= min(found[-1]["mean"], found[-1]["difference"]) >= LEAST_COVERAGE
    return sound


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 10_000
    passed = [table(count) for table in (rates, metrics) if sys.argv[2:] in ([], [table.__name__])]
    sys.exit(not (passed and all(passed)))
