"""Sessions that the controller refuses before any trial, as a `UsageError`."""

from pytest_kbench.engine.state import Engine
from pytest_kbench.records.errors import UsageError

MOST_TRIALS = 500_000
"""Each process holds an item of about 3 KB for every trial, also for those of other shards."""


def refuse_bad_selection(engine: Engine) -> None:
    """Before collection."""
    settings = engine.settings
    names = [engine.catalog.harness(choice).info.name for choice in settings.harnesses]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"--kbench-harness: two harnesses are called {twice!r}. Rename one.")
    if engine.selected and not any(engine.selected.values()):
        raise UsageError("--kbench-exclude leaves no instance to run.")
    instances = sum(map(len, engine.selected.values()))
    trials = instances * settings.attempts * (len(names) or 1) * (len(settings.models) or 1)
    if trials > MOST_TRIALS:
        raise UsageError(
            f"these options make {trials:,} trials, and the limit for one session is {MOST_TRIALS:,}. Select "
            "fewer with --kbench-limit or --kbench-instance, or use fewer attempts, harnesses or models."
        )


def refuse_bad_plan(engine: Engine) -> None:
    """After collection."""
    if engine.plan.problem:
        raise UsageError(engine.plan.problem)
    if engine.plan.runs and engine.config.getoption("dist", "no") == "each":
        raise UsageError("--dist=each would run every trial on every worker. Use --kbench-attempts=N.")
    for name, dataset in engine.datasets.items():
        trials = sum(len(run.trials) for run in engine.plan.runs if run.key.benchmark == name)
        if trials > 1 and dataset.kind == "official" and not engine.catalog.benchmark(name).repeatable:
            raise UsageError(
                f"each {name} trial spends a real attempt, and this session has {trials}. Select one."
            )
    if engine.remaining is not None:
        collected = {run.key for run in engine.plan.runs}
        for key, (folder, left) in engine.remaining.items():
            if left and not collected & engine.remaining.keys():
                was = " ".join(filter(None, key))
                raise UsageError(
                    f"--kbench-resume: {folder} is a run of {was}, and these options select none of its "
                    "trials. --kbench-resume needs no other option."
                )
    elif engine.settings.benchmarks and not engine.plan.runs:
        raise UsageError("no trial is selected. Loosen -k, -m or --deselect; --collect-only lists them.")
    elif not engine.plan.runs and any(
        str(arg).startswith("--kbench-") for arg in engine.config.invocation_params.args
    ):
        known = ", ".join(engine.catalog.names("benchmark"))
        raise UsageError(
            f"no trial is selected. Add --kbench-benchmark ({known}), or name tests that take the "
            "kbench_harness fixture and give them --kbench-harness."
        )
