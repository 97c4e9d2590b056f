"""What a gate compares with: an earlier run, or the small file made from one."""

import json
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, ValidationError

from pytest_kbench.records.base import Record
from pytest_kbench.records.errors import UsageError, field_problems
from pytest_kbench.records.result import LARGEST_METRIC
from pytest_kbench.records.run import RunInfo
from pytest_kbench.runs.compare import some_of, why_unpaired
from pytest_kbench.runs.listing import Reference, find_runs, is_file_of_run, read_scorecard
from pytest_kbench.runs.means import mean
from pytest_kbench.runs.scorecard import Score, Scorecard
from pytest_kbench.system.files import parse_json

BASELINE_VERSION = 1

_KEPT = {
    *("format_version", "run_id", "benchmark", "harness", "harness_name", "harness_version", "model"),
    *("started_at", "oracle", "dataset", "grader", "attempts", "timeout_s", "timeout_multiplier", "commit"),
}


def _check_tries(text: str) -> str:
    match = re.fullmatch(r"(\d{1,4})/(\d{1,4})", text)
    if not match or int(match[1]) > int(match[2]):
        raise ValueError('must be passed/scored, such as "3/4"')
    return text


_ByInstance = dict[str, Annotated[float, Field(ge=-LARGEST_METRIC, le=LARGEST_METRIC)]]


class _StoredRun(Record):
    run: RunInfo
    instances: dict[str, Annotated[str, AfterValidator(_check_tries)]]
    metrics: dict[str, _ByInstance] = Field(default_factory=dict)
    cost_usd: _ByInstance = Field(default_factory=dict)


class _BaselineFile(Record):
    baseline_version: int
    runs: list[_StoredRun] = Field(min_length=1)


def baseline_text(cards: Sequence[Scorecard]) -> str:
    """One line for each instance, so that a change reads well in a diff. It holds nothing an agent said."""
    runs = []
    for card in cards:
        _refuse_unusable(card, f"the run {card.info.run_id}")
        info = card.info.model_dump(include=_KEPT, exclude_none=True)
        if card.info.dataset:
            info["dataset"]["name"] = os.path.basename(card.info.dataset.name)
        tries = {name: f"{score.passed}/{score.scored}" for name, score in sorted(card.instances.items())}
        metrics = {
            name: {id: mean(values) for id, values in instances.items()}
            for name, instances in card.metrics().items()
        }
        costs = {id: round(s.cost_usd, 9) for id, s in card.scored().items() if s.cost_usd is not None}
        figures = {key: value for key, value in {"metrics": metrics, "costUsd": costs}.items() if value}
        runs.append({"run": info, "instances": tries, **figures})
    return json.dumps({"baselineVersion": BASELINE_VERSION, "runs": runs}, indent=2) + "\n"


def is_baseline_file(path: Path) -> bool:
    return path.is_file() and not is_file_of_run(path)


def load_scorecards(reference: Reference, *, root: Path = Path()) -> list[Scorecard]:
    """Of a baseline file, or of whatever `find_runs` takes."""
    path = root / os.path.expanduser(reference)
    if is_baseline_file(path):
        return [_scorecard(stored) for stored in _read(path).runs]
    return [read_scorecard(run) for run in find_runs(reference, root=root)]


def load_option(name: str, path: Path | None) -> list[Scorecard]:
    """Of `--kbench-NAME`, which is made absolute also where it was typed as a run's id."""
    try:
        return load_scorecards(path.name, root=path.parent) if path else []
    except UsageError as error:
        raise UsageError(f"--kbench-{name}: {error}") from error


def baseline_for(run: RunInfo, ids: Collection[str], cards: Sequence[Scorecard]) -> Scorecard:
    """The only one of its benchmark and dataset, or else the one with its harness and model."""
    found = [card for card in cards if card.info.benchmark == run.benchmark]
    reasons = [why_unpaired(card.info, run, card.instances.keys() & ids) for card in found]
    if found and all(reasons):
        raise UsageError(
            f"the baseline and the run cannot be compared: {reasons[0]}. Name a run of the same dataset."
        )
    found = [card for card, why in zip(found, reasons, strict=True) if not why]
    if len(found) > 1:
        found = [card for card in found if card.info.label == run.label]
    if len(found) != 1:
        held = some_of((f"{card.info.label} on {card.info.benchmark}" for card in cards), most=8)
        raise UsageError(
            f"the baseline has no single run to compare with {run.label} on {run.benchmark}. It holds: "
            f"{held}. Name one run of that benchmark."
        )
    _refuse_unusable(found[0], "the baseline")
    return found[0]


def _refuse_unusable(card: Scorecard, name: str) -> None:
    if card.own_score:
        raise UsageError(
            f"{name} has one score, which no test can tell from noise. Gate on a minimum instead."
        )
    if not card.graded:
        raise UsageError(f"{name} has no verdict for each instance. A baseline needs a graded run.")
    if card.ended_early:
        raise UsageError(
            f"{name} ended early, so it is no whole score. Finish it with --kbench-resume, or name another run."
        )
    if not card.scored():
        raise UsageError(f"{name} has no scored trial. Finish it with --kbench-resume, or name another run.")


def _read(path: Path) -> _BaselineFile:
    try:
        stored = parse_json(path.read_text(encoding="utf-8-sig"))
        version = stored.get("baselineVersion") if isinstance(stored, dict) else None
        if isinstance(version, int) and version > BASELINE_VERSION:
            raise UsageError(
                f"{path} has baselineVersion {version}, and this pytest-kbench reads up to "
                f"{BASELINE_VERSION}. Upgrade pytest-kbench."
            )
        return _BaselineFile.model_validate(stored)
    except (OSError, ValueError) as error:
        why = field_problems(error) if isinstance(error, ValidationError) else error
        raise UsageError(
            f"{path} is not a baseline file ({why}). Make one with: kbench baseline RUN -o FILE"
        ) from error


def _scorecard(stored: _StoredRun) -> Scorecard:
    card = Scorecard(stored.run)
    card.graded = True
    for name, tries in stored.instances.items():
        passed, scored = map(int, tries.split("/"))
        card.instances[name] = Score(passed=passed, scored=scored, cost_usd=stored.cost_usd.get(name))
    for name, values in stored.metrics.items():
        for id in values.keys() & card.scored().keys():
            card.instances[id].metrics[name] = [values[id]]
    return card
