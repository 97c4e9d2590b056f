"""Reading an agent program's JSON lines as they arrive."""

import abc
import contextlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pytest_kbench.records.base import timestamp
from pytest_kbench.records.outcome import ErrorInfo, Outcome, TraceEvent, Usage
from pytest_kbench.records.sandbox import Completed
from pytest_kbench.records.status import Status
from pytest_kbench.system.text import tail

Event = dict[str, Any]

LONGEST_LINE = 32 * 2**20

ODD_SHAPE = (AttributeError, LookupError, OverflowError, TypeError, ValueError)
"""What reading an event raises when a known field has changed its form. Such an event is skipped."""


@dataclass(frozen=True, slots=True)
class Failure:
    message: str
    status: Status = "agent_error"
    kind: str | None = None


def api_failure(message: str, http_status: int | None) -> Failure:
    """A model call that failed for good. Without a status, no whole reply came."""
    if http_status in (400, 413, 422):  # the agent's own request is at fault, as in a context overflow
        return Failure(message, kind=f"http_{http_status}")
    if http_status in (401, 403):
        return Failure(message, "provider_error", "missing_or_invalid_auth")
    return Failure(message, "provider_error", f"http_{http_status}" if http_status else "connection")


def json_objects(lines: Iterable[bytes]) -> Iterator[Event]:
    for line in lines:
        try:
            value = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(value, dict):
            yield value


class EventStream(abc.ABC):
    """Feed it stdout, then ask for the outcome. Lines and events that it does not know are ignored."""

    def __init__(self) -> None:
        self.trace: list[TraceEvent] = []
        self.session_id: str | None = None
        self.final_text: str | None = None
        self.usage: Usage | None = None
        self.succeeded = False
        self.failure: Failure | None = None
        self.retry_notice: str | None = None
        self._pending = bytearray()

    @abc.abstractmethod
    def read(self, event: Event) -> None: ...

    def blame(self, completed: Completed) -> Failure | None:
        """Why the run failed, if the program said."""
        return self.failure

    def feed(self, chunk: bytes) -> None:
        whole, newline, rest = chunk.rpartition(b"\n")
        if newline:
            lines, self._pending = (bytes(self._pending) + whole).split(b"\n"), bytearray()
            for event in json_objects(lines):
                with contextlib.suppress(*ODD_SHAPE):
                    self.read(event)
        if len(self._pending) < LONGEST_LINE:
            self._pending += rest

    def outcome(self, completed: Completed) -> Outcome:
        """Success takes both exit code 0 and a last event that says so."""
        self.feed(b"\n")
        seen: dict[str, Any] = {
            "final_text": self.final_text,
            "trace": tuple(self.trace),
            "usage": self.usage,
        }
        code = completed.exit_code
        answered = any(event.role == "assistant" or event.tool_name for event in self.trace)
        if completed.timed_out:
            if not self.retry_notice or answered:
                return Outcome(status="timeout", failure_kind="exit_124", **seen)
            failure = api_failure(f"the model never answered: {self.retry_notice}", None)
        elif code == 0 and self.succeeded:
            return Outcome(**seen)
        else:
            failure = self.blame(completed) or _crash(completed, answered=answered)
        kind = failure.kind or f"exit_{code}"
        return Outcome(
            status=failure.status, failure_kind=kind, error=ErrorInfo(message=failure.message), **seen
        )

    def add(self, type: str, *, at: str | None = None, **fields: Any) -> None:
        self.trace.append(TraceEvent(type=type, ts=at or timestamp(), **fields))

    def add_call(self, id: str, name: str, arguments: Any, *, at: str | None = None) -> None:
        self.add("tool_call", at=at, call_id=id, tool_name=name, extra={"parameters": arguments})

    def add_result(self, id: str, text: str | None, is_error: bool, *, at: str | None = None) -> None:
        self.add("tool_result", at=at, call_id=id, message=text, extra={"isError": is_error})


def _crash(completed: Completed, *, answered: bool) -> Failure:
    said = f":\n{tail(completed.stderr)}" if completed.stderr.strip() else ""
    if not answered:  # no model has had a say. If the gateway saw a call all the same, it overrules this
        how = "ran out of memory" if completed.out_of_memory else f"exited with code {completed.exit_code}"
        return Failure(f"the agent's program {how} before its first model call{said}", "infra_error")
    if completed.out_of_memory:
        return Failure("the agent ran out of memory", kind="out_of_memory")
    if completed.exit_code == 0:
        return Failure(f"the agent ended without a result{said}", kind="no_result")
    return Failure(f"the agent exited with code {completed.exit_code}{said}")
