"""`live/` in a run directory: what each running trial has done so far, for `kbench view`.

The controller keeps the folder for as long as its session lives, so only a killed run leaves it behind.
"""

import contextlib
import fcntl
import json
import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pytest_kbench.records.outcome import TraceEvent
from pytest_kbench.system.files import folder_name, locked
from pytest_kbench.system.secrets import Redactor
from pytest_kbench.system.text import shortened_texts

LONGEST_TEXT = 8000
MOST_BYTES = 8 * 2**20
_LOCK = "live/session.lock"


def live_file(run_dir: Path, instance_id: str, attempt: int) -> Path:
    """Its first line names the trial, and each later one is a trace event."""
    return run_dir / f"live/{folder_name(instance_id, hashed=True)}+{attempt}.jsonl"


@contextlib.contextmanager
def watchable(run_dir: Path) -> Iterator[None]:
    """It has its own lock: a viewer that tried the run's could turn a resume away."""
    owner = os.getpid()

    def clear() -> None:
        if os.getpid() == owner:  # a fork lets go of its parent's locks, and must do no more
            shutil.rmtree(run_dir / "live", ignore_errors=True)

    with contextlib.ExitStack() as stack:
        clear()
        stack.callback(clear)
        with contextlib.suppress(OSError):
            stack.enter_context(locked(run_dir / _LOCK))
        yield


def running_since(run_dir: Path) -> float | None:
    """When the session that is writing the run began. None if there is none."""
    with contextlib.suppress(OSError), open(run_dir / _LOCK, "rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return os.fstat(lock.fileno()).st_mtime
    return None


class LiveTrace:
    """Any thread may add to it. A failure to write is no concern of the trial's."""

    def __init__(self, file: Path, redactor: Redactor) -> None:
        self._file, self._redactor = file, redactor
        self._lock = threading.Lock()
        self._answered: set[str | None] = set()
        self._bytes = 0
        self.count = 0

    def begin(self, instance_id: str, attempt: int, started_at: str) -> None:
        head = {"instanceId": instance_id, "attempt": attempt, "startedAt": started_at}
        self._write([head], os.O_CREAT | os.O_TRUNC)

    def add(self, events: Iterable[TraceEvent]) -> None:
        with self._lock, contextlib.suppress(ValueError, TypeError, RecursionError):
            redactor, lines = self._redactor.for_work(), []
            for event in events:
                self.count += 1
                # A session's tool result comes from the benchmark, and again in the agent's next request.
                is_repeat = event.type == "tool_result" and event.call_id in self._answered
                if self._bytes < MOST_BYTES and not is_repeat:
                    lines.append(shortened_texts(redactor.value(event.to_json()), LONGEST_TEXT, "…"))
                if event.type != "tool_result":
                    self._answered.clear()
                elif event.call_id:
                    self._answered.add(event.call_id)
            if lines:
                self._write(lines, os.O_APPEND)

    def _write(self, lines: Iterable[Any], flags: int) -> None:
        data = "".join(f"{json.dumps(line, default=lambda _: None)}\n" for line in lines).encode()
        self._bytes += len(data)
        with (
            contextlib.suppress(OSError),
            open(os.open(self._file, os.O_WRONLY | flags, 0o600), "wb") as file,
        ):
            file.write(data)
