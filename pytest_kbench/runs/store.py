"""The run directory. `result.json` files are the truth; the rest can be rebuilt from them."""

import contextlib
import json
import os
import re
import time
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pytest_kbench.records.errors import UsageError, field_problems
from pytest_kbench.records.outcome import TraceEvent
from pytest_kbench.records.result import FileRef, Flag, Result
from pytest_kbench.records.run import FORMAT_VERSION, RunInfo
from pytest_kbench.records.summary import Summary
from pytest_kbench.runs.summary import summarize
from pytest_kbench.system.files import append_whole, folder_name, locked, parse_json, write_json

DEFAULT_RUNS = Path(".kbench/runs")
TRIAL_ENTRIES = ("result.json", "native_result.json", "trace", "artifacts")
_TORN = re.compile(r"(?:(?:run|summary)\.json\.\d+|(?:output|predictions)[\w.]*\.jsonl)\.tmp")
_LAST_WORKER_S = 20
"""execnet ends a worker 15 s after it has lost its controller."""


def trial_path(instance_id: str, attempt: int, case_twins: Container[str]) -> str:
    """A trial's folder, from the run directory."""
    instance = f"instances/{folder_name(instance_id, hashed=instance_id in case_twins)}"
    return instance if attempt == 1 else f"{instance}/attempts/{attempt}"


class RunDirectory:
    """One run on disk, ours or the original kbench's."""

    def __init__(self, path: Path, info: RunInfo) -> None:
        self.path = path
        self.info = info
        self.damaged: dict[str, str] = {}
        """The files that could not be read so far, with the reason."""

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "RunDirectory":
        folder = Path(path).absolute()
        file = folder / "run.json"
        try:
            stored = parse_json(file.read_bytes())
            version = stored.get("formatVersion", 0) if isinstance(stored, dict) else 0
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise UsageError(
                    f"{file} has formatVersion {version}, and this pytest-kbench reads up to "
                    f"{FORMAT_VERSION}. Upgrade pytest-kbench."
                )
            return cls(folder, RunInfo.model_validate(stored))
        except (FileNotFoundError, NotADirectoryError):
            raise UsageError(f"{folder} is not a run directory: it has no run.json.") from None
        except (OSError, ValueError) as error:
            raise UsageError(f"{file} is damaged: {_why(error)}") from error

    @classmethod
    def open_all(cls, path: str | os.PathLike[str]) -> list["RunDirectory"]:
        """The run at `path`, or the runs of one session in its subfolders."""
        folder = Path(path)
        inner = [] if (folder / "run.json").exists() else sorted(folder.glob("*/run.json"))
        return [cls.open(file.parent) for file in inner] or [cls.open(folder)]

    @classmethod
    def create(cls, path: Path, info: RunInfo) -> "RunDirectory":
        """Start a run in a new or empty folder."""
        with contextlib.ExitStack() as stack:
            return cls.create_locked(path, info, stack)

    @classmethod
    def create_locked(cls, path: Path, info: RunInfo, stack: contextlib.ExitStack) -> "RunDirectory":
        """As `create`, keeping the lock for as long as `stack` lives."""
        run = cls(path.absolute(), info)
        try:
            run.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(run.lock())
            refuse_used(run.path)
            (run.path / "logs").mkdir(exist_ok=True)
            run.save_info(info)
        except OSError as error:
            raise UsageError(f"cannot write the run directory {path}: {error.strerror}.") from error
        return run

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Be this run's only writer."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(locked(self.path, wait=False))
            except BlockingIOError:
                raise UsageError(f"another process is writing {self.path}. Wait for it to end.") from None
            yield

    def wait_for_workers(self) -> None:
        """Those of a killed controller may still be writing to their trials' folders."""
        deadline = time.monotonic() + _LAST_WORKER_S
        while (self.path / "logs").exists():
            with contextlib.suppress(BlockingIOError), locked(self.path / "logs", wait=False):
                return
            if time.monotonic() > deadline:
                raise UsageError(
                    f"a worker of an earlier session is still writing {self.path}. End it first."
                )
            time.sleep(0.05)

    def save_info(self, info: RunInfo) -> None:
        write_json(self.path / "run.json", info.to_json())
        self.info = info

    def trial_dir(self, instance_id: str, attempt: int = 1) -> Path:
        if self.info.format_version == 0:  # the original used the id as it is
            plain = self.path / "instances" / instance_id
            if plain.parent == self.path / "instances" and plain.is_dir():
                return plain
        return self.path / trial_path(instance_id, attempt, self.info.case_twins or ())

    def add(self, result: Result) -> None:
        """Store a result whose files are already in its folder."""
        folder = self.trial_dir(*result.key)
        folder.mkdir(parents=True, exist_ok=True)
        stored = result.to_json()
        write_json(folder / "result.json", stored)
        append_whole(self.path / _output_name(result), _line(stored).encode())

    def set_aside(self, instance_id: str, attempt: int) -> int:
        """Make room to run a trial again. Returns how many earlier errors are now kept in `retries/`."""
        folder = self.trial_dir(instance_id, attempt)
        retries = len(list(folder.glob("retries/*/result.json")))
        if (folder / "result.json").exists():
            retries += 1
            kept = folder / "retries" / str(retries)
            kept.mkdir(parents=True, exist_ok=True)
            for entry in reversed(TRIAL_ENTRIES):  # the result last: until then it still reads as an error
                with contextlib.suppress(FileNotFoundError):
                    os.replace(folder / entry, kept / entry)
        for torn in folder.glob("*.tmp"):
            torn.unlink()
        return retries

    def flags_set_aside(self, instance_id: str, attempt: int) -> Iterator[Flag]:
        for file in sorted(self.trial_dir(instance_id, attempt).glob("retries/*/result.json")):
            with contextlib.suppress(OSError, ValueError):
                yield from Result.model_validate(parse_json(file.read_bytes())).integrity

    def results(self) -> Iterator[Result]:
        """Every readable result, by folder and attempt. The others go into `damaged`."""
        instances = self.path / "instances"
        for name in _listing(instances):
            folder = os.path.join(instances, name)
            later = sorted(_listing(f"{folder}/attempts"), key=lambda attempt: (len(attempt), attempt))
            for trial in (folder, *(f"{folder}/attempts/{attempt}" for attempt in later)):
                if result := self.result_in(trial):
                    yield result

    def result_in(self, folder: str | Path) -> Result | None:
        try:
            with open(f"{folder}/result.json", "rb") as file:
                return Result.model_validate(parse_json(file.read()))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            self.damaged[os.path.relpath(f"{folder}/result.json", self.path)] = _why(error)
            return None

    def locate(self, file: FileRef) -> Path | None:
        """A trial's file where the run is now. None if it is gone or lies outside the run."""
        _, marker, inside = file.path.rpartition("/instances/")
        path = (self.path / (file.relative_path or (marker + inside).lstrip("/"))).resolve()
        return path if path.is_relative_to(self.path.resolve()) and path.is_file() else None

    def trace(self, result: Result) -> list[TraceEvent]:
        """A trial's normalized trace; empty if it has none or it is damaged."""
        for file in result.trace or ():
            if file.kind == "normalized" and (path := self.locate(file)):
                try:
                    return [TraceEvent.model_validate(e) for e in parse_json(path.read_bytes())["events"]]
                except (OSError, ValueError, KeyError, TypeError) as error:
                    self.damaged[os.path.relpath(path, self.path)] = _why(error)
        return []

    def rebuild(self, benchmark_result: Mapping[str, Any] | None = None) -> Summary:
        """Write `summary.json` and the two `.jsonl` files from the results. Returns the summary."""
        summary = summarize(self.info, self._rewriting_outputs())
        if benchmark_result is not None:
            summary["benchmarkResult"] = dict(benchmark_result)
        write_json(self.path / "summary.json", summary)
        return summary

    def rebuild_outputs(self) -> None:
        """Before adding to a run: a kill may have cut a line short, or come before it."""
        for _ in self._rewriting_outputs():
            pass

    def remove_torn_files(self) -> None:
        """What a kill or a full disk left half-written. The folder may hold the user's own files too."""
        for name in filter(_TORN.fullmatch, _listing(self.path)):
            (self.path / name).unlink()

    def _rewriting_outputs(self) -> Iterator[Result]:
        names = ("output.jsonl", "output_errors.jsonl")
        with contextlib.ExitStack() as stack:
            files = {
                n: stack.enter_context(open(self.path / f"{n}.tmp", "w", encoding="ascii")) for n in names
            }
            for result in self.results():
                files[_output_name(result)].write(_line(result.to_json()))
                yield result
        for name in names:
            os.replace(self.path / f"{name}.tmp", self.path / name)
            if not (self.path / name).stat().st_size:  # readers of the original expect no empty file
                (self.path / name).unlink()


def worker_lock(path: Path) -> contextlib.AbstractContextManager[None]:
    """What each worker holds while it may write to the run at `path`."""
    (path / "logs").mkdir(parents=True, exist_ok=True)
    return locked(path / "logs", shared=True)


def reserve(paths: Iterable[Path]) -> None:
    """Make the folders of a session's runs before any is a run, so that a kill cannot hide the later ones."""
    for path in paths:
        with contextlib.suppress(OSError):  # `create_locked` will name the problem
            (path / "logs").mkdir(parents=True, exist_ok=True)


def refuse_half_begun(session: Path) -> None:
    if not (session / "run.json").exists():
        for logs in session.glob("*/logs"):
            if all(name == "logs" or _TORN.fullmatch(name) for name in _listing(logs.parent)):
                raise UsageError(
                    f"{logs.parent} has no run.json: its session died before any trial. Start again, in a "
                    "new folder."
                )


def refuse_used(path: Path) -> None:
    """A run directory is never overwritten."""
    if path.exists() and not path.is_dir():
        raise UsageError(f"the run directory {path} is a file. Choose a new or empty folder.")
    if (path / "run.json").exists() or any(path.glob("*/run.json")):
        raise UsageError(
            f"{path} already holds a run. Finish it with --kbench-resume={path}, or choose another folder."
        )
    if any((path / name).exists() for name in ("instances", "summary.json", "output.jsonl")):
        raise UsageError(f"{path} holds the files of an earlier run. Choose a new or empty folder.")


def _line(stored: dict[str, Any]) -> str:
    return json.dumps(stored, separators=(",", ":")) + "\n"


def _output_name(result: Result) -> str:
    return "output.jsonl" if result.status in ("ok", "unresolved") else "output_errors.jsonl"


def _listing(folder: str | Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _why(error: Exception) -> str:
    return field_problems(error) if isinstance(error, ValidationError) else str(error)
