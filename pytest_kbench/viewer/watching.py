"""A folder of runs as it changes. What has been read once is not read again."""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pytest_kbench.records.base import timestamp
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.result import Result
from pytest_kbench.records.summary import Summary
from pytest_kbench.reports import document, figures, overview
from pytest_kbench.reports.report import NO_RESULTS, NOT_ENDED, run_entry, trial_entry
from pytest_kbench.runs.listing import find_runs, read_summary
from pytest_kbench.runs.live import running_since
from pytest_kbench.runs.scorecard import Scorecard
from pytest_kbench.runs.store import RunDirectory
from pytest_kbench.runs.summary import Tally
from pytest_kbench.system.files import parse_json
from pytest_kbench.viewer.labels import label_key

_OUTPUTS = ("output.jsonl", "output_errors.jsonl")
_MOST_READ_RUNS = 12
_LONGEST_GIST = 200
_VERSIONS = itertools.count()


def file_state(path: str | Path) -> tuple[int, int, int] | None:
    """The inode, the size and the time of the last change."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


def _lines_from(path: Path, offset: int) -> tuple[list[Any], int]:
    """The whole lines of JSON after `offset`, and where they end."""
    values = []
    with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
        file.seek(offset)
        for line in file:
            if line.endswith(b"\n"):
                offset += len(line)
                with contextlib.suppress(ValueError):
                    values.append(parse_json(line))
    return values, offset


def live_events(file: Path) -> list[Any]:
    return _lines_from(file, 0)[0][1:]


class _LiveTrial:
    def __init__(self) -> None:
        self.offset = 0
        self.facts: dict[str, Any] = {"steps": 0, "costUsd": None, "last": None}

    def read(self, file: Path) -> None:
        lines, self.offset = _lines_from(file, self.offset)
        for line in lines:
            with contextlib.suppress(TypeError, AttributeError, KeyError):
                self._add(line)

    def _add(self, line: dict[str, Any]) -> None:
        if "type" not in line:
            self.facts |= {key: line[key] for key in ("instanceId", "attempt", "startedAt")}
            return
        self.facts["steps"] += 1
        extra = line.get("extra", {})
        if line["type"] == "tool_call":
            given = extra.get("parameters")
            first = next(iter(given.values()), "") if isinstance(given, dict) else given
            words = first if isinstance(first, str) else json.dumps(first)
            self.facts["last"] = f"{line.get('toolName', '')} {words}"[:_LONGEST_GIST]
        elif line["type"] != "tool_result" and line.get("message"):
            self.facts["last"] = line["message"][:_LONGEST_GIST]
        if (cost_usd := extra.get("usage", {}).get("costUsd")) is not None:
            self.facts["costUsd"] = (self.facts["costUsd"] or 0) + cost_usd


class WatchedRun:
    """Made anew whenever `run.json` changes. Until then, results are only added."""

    def __init__(self, id: str, directory: RunDirectory) -> None:
        self.id, self.directory = id, directory
        self.subject = document.subject(directory.info.model_dump(exclude_none=True, exclude={"planned"}))
        self.version = next(_VERSIONS)
        self._tally: Tally | None = None
        self._trials: dict[tuple[str, int], dict[str, Any]] = {}
        self._ends: list[tuple[str, str]] = []
        self._read: dict[str, tuple[int, int]] = {}
        """Of each output file: its inode, and how far it has been read."""
        self._entry: dict[str, Any] | None = None
        self._stored: Summary | None = None
        self._live: dict[str, _LiveTrial] = {}
        self.used = 0.0

    @property
    def since(self) -> float | None:
        return None if self.directory.info.ended_at else running_since(self.directory.path)

    def catch_up(self) -> Tally:
        """The `result.json` files are read once. Later results come from the ends of the output files."""
        self.used = time.monotonic()
        if self._tally is None:
            return self._read_all()
        for name in _OUTPUTS:
            inode, size, _ = file_state(file := self.directory.path / name) or (0, 0, 0)
            known, offset = self._read[name]
            if offset and (inode != known or size < offset):
                return self._read_all()
            lines, offset = _lines_from(file, offset) if size > offset else ([], offset)
            self._read[name] = inode, offset
            for line in lines:
                with contextlib.suppress(ValueError):
                    result = Result.model_validate(line)
                    if (earlier := self._trials.get(result.key)) is None:
                        self._add(self._tally, result)
                    elif earlier["status"] != result.status:
                        return self._read_all()
        return self._tally

    def _read_all(self) -> Tally:
        self.forget()
        self._read = {name: (file_state(self.directory.path / name) or (0, 0))[:2] for name in _OUTPUTS}
        self._tally = tally = Tally(self.directory.info)
        for result in self.directory.results():
            self._add(tally, result)
        return tally

    def _add(self, tally: Tally, result: Result) -> None:
        tally.add(result)
        judged = {"judged": result.judge.verdict} if result.judge else {}
        self._trials[result.key] = {**trial_entry(result), **judged, "labelKey": label_key(result)}
        self._ends.append((result.started_at, result.ended_at))
        self._entry, self.version = None, next(_VERSIONS)

    def forget(self) -> None:
        self._tally, self._trials, self._ends, self._entry = None, {}, [], None
        self.version = next(_VERSIONS)

    def read(self) -> tuple[Scorecard, dict[str, Any]]:
        """As `read_run`. Whether the run is still going is said by `progress`."""
        tally = self.catch_up()
        entry = self._entry = self._entry or run_entry(self.directory, tally)
        unsaid = () if self.directory.info.ended_at else (NOT_ENDED, NO_RESULTS)
        notes = [note for note in entry["notes"] if note not in unsaid]
        return tally.card, {**entry, "id": self.id, "notes": notes, "trials": list(self._trials.values())}

    def progress(self) -> dict[str, Any] | None:
        """None once the run has ended. A run that is not `going` was killed, and `trials` were in flight."""
        if self.directory.info.ended_at or self.directory.info.planned is None:
            return None
        folder, since = self.directory.path / "live", self.since
        names = []
        with contextlib.suppress(OSError):
            names = [name for name in os.listdir(folder) if name.endswith(".jsonl")]
        self._live = {name: self._live.get(name) or _LiveTrial() for name in names}
        for name, trial in self._live.items():
            trial.read(folder / name)
        left = sum(score.missing for score in self.catch_up().card.instances.values())
        trials = [
            trial.facts
            for trial in self._live.values()
            if "attempt" in trial.facts
            and (trial.facts["instanceId"], trial.facts["attempt"]) not in self._trials
        ]
        return {
            "going": since is not None,
            "path": os.path.relpath(self.directory.path.parent if "/" in self.id else self.directory.path),
            "trials": sorted(trials, key=lambda trial: (trial["startedAt"], trial["instanceId"])),
            "endsAt": since and self._expected_end(since, left),
        }

    def _expected_end(self, since: float, left: int) -> float | None:
        """In seconds since 1970, at the pace of this session's results."""
        began = timestamp(datetime.fromtimestamp(since, UTC))
        if not (done := [times for times in self._ends if times[0] >= began]):
            return None
        first, last = min(start for start, _ in done), max(end for _, end in done)
        start, end = (datetime.fromisoformat(moment).timestamp() for moment in (first, last))
        return end + (end - start) / len(done) * left

    def row(self) -> dict[str, Any]:
        """For the history."""
        info, going = self.directory.info, self.since is not None
        if going:
            summary, self._stored = self.read()[1]["summary"], None
        else:
            summary = self._stored = self._stored or read_summary(self.directory)
        cost, rated = summary["perTrial"]["costUsd"], figures.has_pass_rate(summary) and summary["interval"]
        remarks = overview.remarks(info, summary)
        return {
            **self.heading(),
            "subject": self.subject,
            "label": info.label,
            "score": figures.score(summary),
            "passed": f"{summary['passed']}/{summary['planned']}",
            "spent": figures.run_cost(summary),
            "going": going,
            "remarks": [remark for remark in remarks if not (going and remark.endswith(" missing"))],
            "rate": rated and {"mean": summary["passRate"], "interval": summary["interval"]},
            "cost": cost and {"mean": cost["mean"], "interval": summary["costInterval"]},
            "metrics": summary["metrics"],
        }

    def heading(self) -> dict[str, Any]:
        info = self.directory.info
        return {
            "id": self.id,
            "started": figures.moment(info.started_at),
            "commit": figures.short_commit(info.commit),
        }


class WatchedFolder:
    """Only a run that is found here can be asked for, so no request names a path."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.runs: dict[str, WatchedRun] = {}
        """By id, newest first."""
        self.problems: dict[str, str] = {}
        self._states: dict[str, object] = {}

    def scan(self) -> None:
        states = dict(self._found())
        if states == self._states:
            return
        runs = [run for id, run in self.runs.items() if states.get(id) == self._states[id]]
        self.problems = {id: why for id, why in self.problems.items() if states.get(id) == self._states[id]}
        for id in (id for id in states if states[id] != self._states.get(id)):
            try:
                runs.append(WatchedRun(id, RunDirectory.open(self.path / id)))
            except UsageError as error:
                self.problems[id] = str(error)
        runs.sort(key=lambda run: (run.directory.info.started_at, run.id), reverse=True)
        self.runs, self._states = {run.id: run for run in runs}, states

    def _found(self, inside: str = "") -> Iterator[tuple[str, object]]:
        folder = f"{self.path}/{inside}"
        if state := file_state(f"{folder}run.json"):
            yield inside.rstrip("/") or ".", (state, file_state(f"{folder}summary.json"))
        elif inside.count("/") < 2:
            with contextlib.suppress(OSError):
                for name in os.listdir(folder):
                    yield from self._found(f"{inside}{name}/")

    def chosen(self, ids: list[str]) -> list[WatchedRun]:
        """With no id, the runs of the latest session."""
        if not ids and self.runs:
            ids = [newest := next(iter(self.runs))]
            if session := os.path.dirname(newest):
                ids = [os.path.relpath(run.path, self.path) for run in find_runs(self.path / session)]
        runs = list(map(self.run, dict.fromkeys(ids)))
        for stale in sorted(self.runs.values(), key=lambda run: -run.used)[_MOST_READ_RUNS:]:
            if stale.used and stale not in runs:
                stale.used = 0
                stale.forget()
        return runs

    def run(self, id: str) -> WatchedRun:
        if id not in self.runs:
            raise UsageError(self.problems.get(id) or f"{os.path.relpath(self.path)} has no run {id}.")
        return self.runs[id]

    def record_of(self, run: WatchedRun, instance_id: str) -> Iterator[dict[str, Any]]:
        """How an instance did in each run of the same dataset, harness and model, newest first."""
        for other in self.runs.values():
            directory, info = other.directory, other.directory.info
            if (other.subject, info.label) == (run.subject, run.directory.info.label):
                attempts = (info.planned or {}).get(instance_id, ())
                results = (directory.result_in(directory.trial_dir(instance_id, n)) for n in attempts)
                if scored := [one for one in results if one and one.scored and one.graded]:
                    counts = {"passed": sum(one.ok for one in scored), "scored": len(scored)}
                    yield {
                        **other.heading(),
                        **counts,
                        "attempt": max(scored, key=lambda one: one.ok).attempt,
                    }
