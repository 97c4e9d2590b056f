"""Which instances of a dataset run, and which trials belong to a shard."""

import fnmatch
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from pytest_kbench.records.benchmark import Dataset, Instance
from pytest_kbench.records.errors import UsageError, choices
from pytest_kbench.records.run import Sample
from pytest_kbench.records.settings import Settings
from pytest_kbench.runs.statistics import lot


def select(datasets: Mapping[str, Dataset], settings: Settings) -> dict[str, Sequence[Instance]]:
    """The instances of each benchmark that `--kbench-instance`, `-exclude` and `-limit` leave."""
    for benchmark, dataset in datasets.items():
        _validate(benchmark, dataset)
    wanted = _matching(settings.instances, datasets.values()) if settings.instances and datasets else None
    excluded: frozenset[str] = frozenset()
    if settings.exclude:
        from pytest_kbench.runs.audit import excluded_instances

        excluded = excluded_instances(settings.exclude)
    return {
        benchmark: [
            instance
            for instance in dataset.instances
            if (wanted is None or instance.id in wanted) and instance.id not in excluded
        ][: settings.limit]
        for benchmark, dataset in datasets.items()
    }


def draw_sample(instances: Sequence[Instance], size: int, seed: int, rates: Mapping[str, float]) -> Sample:
    """Lines the instances up by past pass rate and labels, cuts the line in `size` parts, and draws one of each."""
    if size > len(instances):
        raise UsageError(
            f"--kbench-sample={size} is more than the {len(instances)} instances to draw from. Ask for fewer, or "
            "leave it out to run them all."
        )
    usual = sum(rates.values()) / len(rates) if rates else 0.0
    values = Counter(
        name for name, _ in {label for instance in instances for label in instance.labels.items()}
    )
    names = sorted(
        values, key=lambda name: (values[name], name)
    )  # the coarsest first, so that it is kept whole

    def place(instance: Instance) -> tuple[object, ...]:
        labels = [instance.labels.get(name, "") for name in names]
        return rates.get(instance.id, usual), labels, sorted(instance.tags), lot(seed, f"place {instance.id}")

    line = [instance.id for instance in sorted(instances, key=place)]
    cuts = itertools.pairwise(len(line) * part // size for part in range(size + 1))
    strata = [
        (min(line[start:end], key=lambda id: lot(seed, f"draw {id}")), end - start) for start, end in cuts
    ]
    is_labelled = names or any(instance.tags for instance in instances)
    basis = "past pass rate" if rates else "labels" if is_labelled else "nothing"
    return Sample(seed=seed, stratified_by=basis, strata=tuple(strata))


def shard_of(trials: Iterable[tuple[str, int]], index: int, count: int) -> set[tuple[str, int]]:
    """Part `index` (from 1) of `count`. Sizes differ by at most one.

    Instances are dealt in turn, since neighbours tend to be equally slow. The attempts of one instance
    stay together where the sizes allow, so that few machines pull its image.
    """
    trials = list(trials)
    turn = {id: position % count for position, id in enumerate(sorted({id for id, _ in trials}))}
    trials.sort(key=lambda trial: (turn[trial[0]], trial))
    size, larger = divmod(len(trials), count)
    start = (index - 1) * size + min(index - 1, larger)
    return set(trials[start : start + size + (index <= larger)])


def _validate(benchmark: str, dataset: Dataset) -> None:
    if not dataset.instances:
        raise UsageError(f"the {benchmark} dataset {dataset.name} has no instances.")
    counts = Counter(instance.id for instance in dataset.instances)
    if len(counts) < len(dataset.instances):
        id, times = counts.most_common(1)[0]
        raise UsageError(f"{dataset.name}: the id {id!r} is used {times} times. Give each instance its own.")


def _matching(patterns: Sequence[str], datasets: Iterable[Dataset]) -> set[str]:
    ids = dict.fromkeys(instance.id for dataset in datasets for instance in dataset.instances)
    wanted: set[str] = set()
    for pattern in patterns:
        found = [pattern] if pattern in ids else [id for id in ids if fnmatch.fnmatchcase(id, pattern)]
        if not found:
            raise UsageError(f"--kbench-instance: no instance matches {pattern!r}. {choices(pattern, ids)}")
        wanted.update(found)
    return wanted
