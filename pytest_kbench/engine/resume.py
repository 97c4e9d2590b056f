"""What is left to do in a stored run, and whether this session may add to it."""

import json
from collections.abc import Iterable

from pytest_kbench.engine.state import RunKey
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.result import Flag, Result
from pytest_kbench.records.run import RunInfo
from pytest_kbench.records.status import ERRORS
from pytest_kbench.runs.store import RunDirectory

Remaining = dict[RunKey, tuple[str, set[tuple[str, int]]]]


def key_of(info: RunInfo) -> RunKey:
    return RunKey(
        info.benchmark, info.harness_name or info.harness, info.options.get("run_model", info.model)
    )


def remaining_trials(runs: Iterable[RunDirectory]) -> Remaining:
    remaining = {}
    for run in runs:
        if run.info.planned is None or run.info.derived_from:
            raise UsageError(
                f"--kbench-resume: {run.path} was not planned by pytest-kbench. Start a new run."
            )
        finished = {result.key for result in run.results() if result.status not in ERRORS}
        remaining[key_of(run.info)] = str(run.path), set(run.info.planned_trials()) - finished
    return remaining


def refuse_other_identity(run: RunDirectory, now: RunInfo) -> None:
    before, after = run.info.identity(), now.identity()
    if not any(result.scored for result in run.results()):
        del before["harness version"]  # a broken agent may be mended before it has scored
    if "run_model" in run.info.options:
        del before["model"]  # a fixture supplies it, so only a trial can tell
    for name, value in before.items():
        if value != after[name]:
            raise UsageError(
                f"--kbench-resume: the {name} of {run.path} was {value!r} and is now {after[name]!r}, so the "
                "trials would not make one score. Restore it, or start a new run."
            )


def after_errors(result: Result, errors: int, their_flags: Iterable[Flag]) -> Result:
    """The result of a trial that was run again. A retry that the agent may have caused stays in view."""
    doubts = (flag for flag in their_flags if flag.kind == "unverified_excuse")
    flags = {(flag.kind, flag.detail): flag for flag in (*doubts, *result.integrity)}
    return result.model_copy(
        update={"retries": errors + (result.retries or 0), "integrity": (*flags.values(),)}
    )


def encode_remaining(remaining: Remaining) -> str:
    return json.dumps([[key, folder, sorted(trials)] for key, (folder, trials) in remaining.items()])


def decode_remaining(text: str) -> Remaining:
    return {RunKey(*key): (folder, set(map(tuple, trials))) for key, folder, trials in json.loads(text)}
