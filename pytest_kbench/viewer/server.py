"""What the page may ask, and who may ask it."""

import contextlib
import hashlib
import json
import os
import re
import secrets
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from pytest_kbench.project.evaluation import default_folder
from pytest_kbench.providers.loopback import Exchange, LoopbackServer
from pytest_kbench.records.errors import UsageError, field_problems
from pytest_kbench.records.result import Result
from pytest_kbench.reports.html import ShownTrial, for_page, page_start
from pytest_kbench.reports.report import report_of
from pytest_kbench.runs.live import live_file
from pytest_kbench.runs.statistics import wilson_interval
from pytest_kbench.runs.store import RunDirectory
from pytest_kbench.system.files import parse_json
from pytest_kbench.viewer.labels import Labels, example_of
from pytest_kbench.viewer.new_test import Demands, write_scenario
from pytest_kbench.viewer.watching import WatchedFolder, WatchedRun, live_events

_LOOPBACK = re.compile(r"(?:127\.0\.0\.1|localhost|\[::1\])(?::\d+)?")
"""Any port, since ssh may forward another."""
_HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": "frame-ancestors 'none'",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


class _TrialName(BaseModel):
    run: str
    instance: str
    attempt: int = Field(ge=1, le=10**9)


class _Question(BaseModel):
    """The body of any request."""

    runs: list[str] = []
    stamp: str | None = None
    """Of the report that the page has."""
    trials: list[_TrialName] = Field(default=[], max_length=200)
    label: Literal["pass", "fail"] | None = None
    note: str = Field(default="", max_length=10_000)
    test: Demands | None = None

    @property
    def trial(self) -> _TrialName:
        if len(self.trials) != 1:
            raise UsageError("name one trial.")
        return self.trials[0]


class Viewer:
    """Listens from when it is made until `close`. Labels and scenarios are those of the current folder."""

    def __init__(self, folder: Path, *, port: int = 0) -> None:
        self._folder = WatchedFolder(folder)
        self._scenarios = default_folder()
        self._labels = Labels(self._scenarios.parent / "labels")
        self._lock = threading.Lock()
        self._page = page_start(None)
        # In the path, since a cookie would go to every other server on this host too.
        self._token = secrets.token_urlsafe(24)
        self._ticket, self._ticket_used = secrets.token_urlsafe(24), threading.Lock()
        self._answers: dict[str, Callable[[_Question], object]] = {
            "report": self._report,
            "history": self._history,
            "trials": self._trials,
            "record": self._record,
            "label": self._label,
            "test": self._test,
        }
        self._server = LoopbackServer(self._serve, port=port)
        self.url = f"{self._server.url}/{self._token}/"
        self.single_use_url = f"{self._server.url}/{self._ticket}/"
        """For a browser's command line, which other users can read."""

    def read_ahead(self) -> None:
        """The latest session, while the browser starts. The page will be told of any fault."""
        with self._lock, contextlib.suppress(Exception):
            self._folder.scan()
            for run in self._folder.chosen([]):
                run.read()

    def close(self) -> None:
        self._server.close()

    def _serve(self, exchange: Exchange) -> None:
        def reply(status: int, kind: str, body: bytes, **more: str) -> None:
            exchange.reply(status, {**_HEADERS, "content-type": f"{kind}; charset=utf-8", **more}, body)

        def refuse(status: int, why: str) -> None:
            reply(status, "text/plain", why.encode(errors="replace"))

        host, origin = exchange.headers.get("host", ""), exchange.headers.get("origin")
        token, slash, name = exchange.path.partition("?")[0].removeprefix("/").partition("/")
        if not _LOOPBACK.fullmatch(host):
            return refuse(403, "The viewer answers only at 127.0.0.1 and localhost.")
        if origin != f"http://{host}" and (origin or exchange.command != "GET"):
            return refuse(403, "The viewer answers only its own page.")
        is_ticket = secrets.compare_digest(token.encode(), self._ticket.encode())
        is_ticket = is_ticket and self._ticket_used.acquire(blocking=False)
        if not (is_ticket or secrets.compare_digest(token.encode(), self._token.encode())):
            return refuse(403, "Open the address that `kbench view` printed. It is new each time.")
        if is_ticket or not slash:
            return reply(303, "text/plain", b"", location=f"/{self._token}/")
        if (exchange.command, name) == ("GET", ""):
            return reply(200, "text/html", self._page)
        if exchange.command != "POST" or name not in self._answers:
            return refuse(404, "The viewer serves nothing here.")
        try:
            question = _Question.model_validate(parse_json(exchange.body))
            with self._lock:
                self._folder.scan()
                self._labels.refresh()
                answer = json.dumps(self._answers[name](question), separators=(",", ":"))
        except ValidationError as error:
            return refuse(400, field_problems(error))
        except (UsageError, ValueError) as error:
            return refuse(400, str(error))
        except OSError as error:
            return refuse(500, f"{error.filename}: {error.strerror}.")
        except Exception as error:  # such as a stored figure of another type: the page must not just stall
            return refuse(500, f"cannot show this: {type(error).__name__}: {error}")
        return reply(200, "application/json", answer.encode())

    def _report(self, question: _Question) -> object:
        """The report itself is left out while the page's own is up to date."""
        runs = self._folder.chosen(question.runs)
        progress = {run.id: run.progress() for run in runs}
        for run in runs:
            run.catch_up()
        state = repr([[(run.id, run.version) for run in runs], self._labels.state])
        stamp = hashlib.sha256(state.encode()).hexdigest()
        report = self._whole_report(runs) if runs and stamp != question.stamp else None
        return {"stamp": stamp, "progress": progress, "report": report}

    def _whole_report(self, runs: Sequence[WatchedRun]) -> dict[str, Any]:
        report = for_page(report_of([run.read() for run in runs]), [run.directory for run in runs])
        for entry in report["runs"]:
            trials = entry["trials"] = [dict(trial) for trial in entry["trials"]]
            files = set()
            for trial in trials:
                if found := self._labels.by_key.get(trial.pop("labelKey")):
                    trial |= {"label": found[1]["label"], "note": found[1].get("critique")}
                    files.add(found[0])
            entry["agreement"] = {label: _agreement(trials, label) for label in ("pass", "fail")}
            entry["labelFiles"] = [{"name": file.stem, "path": str(file)} for file in sorted(files)]
            entry["notes"] += [f"labels are left out: {problem}" for problem in self._labels.problems]
        return report

    def _history(self, question: _Question) -> object:
        rows = [run.row() for run in self._folder.runs.values()]
        folder, problems = os.path.relpath(self._folder.path), list(self._folder.problems.values())
        return {"folder": folder, "runs": rows, "problems": problems}

    def _trials(self, question: _Question) -> object:
        """A trace is passed on as text, which the page parses."""
        found = []
        for name in question.trials:
            run = self._folder.run(name.run).directory
            if result := run.result_in(run.trial_dir(name.instance, name.attempt)):
                shown = ShownTrial.of(run, result)
                trace = None if (data := shown.trace()) is None else data.decode(errors="replace")
                found.append({"result": shown.with_logs(), "trace": trace})
            else:
                events = live_events(live_file(run.path, name.instance, name.attempt))
                found.append({"result": None, "trace": json.dumps({"events": events})})
        return found

    def _record(self, question: _Question) -> object:
        return list(self._folder.record_of(self._folder.run(question.trial.run), question.trial.instance))

    def _label(self, question: _Question) -> object:
        run, result = self._stored(question.trial)
        example = question.label and example_of(result, run.trace(result), question.label, question.note)
        self._labels.put(result, example)
        return None

    def _test(self, question: _Question) -> object:
        if question.test is None:
            raise UsageError("describe the test.")
        run, result = self._stored(question.trial)
        source = f"{run.info.run_id}/{result.instance_id}#{result.attempt}"
        return write_scenario(self._scenarios, result, run.trace(result), source, question.test)

    def _stored(self, name: _TrialName) -> tuple[RunDirectory, Result]:
        run = self._folder.run(name.run).directory
        if (result := run.result_in(run.trial_dir(name.instance, name.attempt))) is None:
            raise UsageError(f"{name.instance} has no result in {name.run}.")
        return run, result


def _agreement(trials: Sequence[dict[str, Any]], label: str) -> dict[str, Any] | None:
    """As in `kbench judge validate`, `uncertain` counts as a fail."""
    verdicts = [trial["judged"] for trial in trials if trial.get("label") == label and "judged" in trial]
    if not verdicts:
        return None
    agreed = sum((verdict == "pass") == (label == "pass") for verdict in verdicts)
    return {
        "agreed": agreed,
        "of": len(verdicts),
        "interval": wilson_interval(agreed / len(verdicts), len(verdicts)),
    }
