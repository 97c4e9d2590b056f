"""Answering a trial's calls from its recording."""

import base64
import contextlib
import functools
import itertools
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

from pytest_kbench.gateway.blame import Ruling
from pytest_kbench.gateway.calls import AGENT, ModelCall
from pytest_kbench.gateway.replay.masking import Mask, replaced
from pytest_kbench.gateway.replay.recording import (
    LINE_MARK,
    RecordingFile,
    StoredCall,
    StoredMessage,
    StoredReply,
    StoredRequest,
    describe,
    digest,
    line_marks,
    read_recording,
)
from pytest_kbench.providers.failures import http_failure
from pytest_kbench.providers.transport import Response
from pytest_kbench.providers.wires import server_events
from pytest_kbench.records.errors import UsageError

_ADVICE = "Record again, or mask what may vary with --kbench-option replay.NAME=REGEX."
_SHOWN = 160


class Divergence(Exception):
    """The recording does not hold this run, so the trial cannot be scored."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.ruling = Ruling("infra_error", "replay_divergence", message)


class Replayer:
    def __init__(self, file: RecordingFile) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._clean = functools.lru_cache(maxsize=2048)(file.clean)
        self._renamed: dict[str, str] = {}
        self._unreadable: str | None = None
        self._unused: dict[int, StoredCall] = {}
        patterns: dict[str, str] = {}
        try:
            recording = read_recording(file.path)
            self._unused, patterns = dict(enumerate(recording.calls, 1)), recording.patterns
            self._digest_mask = Mask(patterns)
        except UsageError as error:
            self._unreadable = str(error)
        except re.error as error:
            self._unreadable, patterns = f"{file.path} has a damaged pattern: {error}", {}
        self._mask = Mask({**patterns, **file.patterns})

    def response(self, call: ModelCall) -> Response:
        """That of the first unused call with the same request, so calls made at once may swap places."""
        if self._unreadable:
            raise Divergence(self._unreadable)
        request = describe(call, self._clean, self._digest_mask)
        with self._lock:
            differences = []
            for number, stored in self._unused.items():
                if stored.role == call.role:
                    difference = self._difference(stored.request, request)
                    if difference is None:
                        del self._unused[number]
                        for old, new in zip(stored.request.messages, request.messages, strict=True):
                            self._renamed |= self._mask.renamed(old.text or "", new.text or "")
                        return self._played(stored.reply, call)
                    differences.append(f"differs from call {number} of {self._file.path}\n{difference}")
        found = differences[0] if differences else f"is one more than {self._file.path} holds"
        raise Divergence(f"the {call.role}'s request {found}\n{_ADVICE}")

    def leftover(self) -> Divergence | None:
        """An agent that stops early has diverged too."""
        numbers = [number for number, stored in self._unused.items() if stored.role == AGENT]
        if not numbers:
            return None
        return Divergence(f"the agent never made call {numbers[0]} of {self._file.path}\nRecord again.")

    def _played(self, reply: StoredReply, call: ModelCall) -> Response:
        """The recorded model spoke of the recorded run's folders and ids, so this run's take their place."""
        folders = {word: path for path, word in self._file.folders.items()}
        events, body = replaced(replaced([reply.events, reply.body], self._renamed), folders)
        if events is not None:
            data = b"".join(server_events(events)) + b"data: [DONE]\n\n" * (call.wire == "chat")
        else:
            data = json.dumps(body).encode() if reply.base64 is None else base64.b64decode(reply.base64)
        headers = {"content-type": " ".join(reply.content_type.split())}
        if reply.status >= 300:
            return Response(reply.status, headers, data, failure=http_failure(reply.status, data))
        return (
            Response(reply.status, headers, chunks=iter([data]))
            if call.stream
            else Response(200, headers, data)
        )

    def _difference(self, old: StoredRequest, new: StoredRequest) -> str | None:
        for name in ("model", "route", "stream"):
            if getattr(old, name) != getattr(new, name):
                return _contrast(f"in the {name}", str(getattr(old, name)), str(getattr(new, name)))
        for number, (was, now) in enumerate(itertools.zip_longest(old.messages, new.messages), 1):
            if was is None or now is None or was.role != now.role:
                return _contrast(f"in message {number}", _brief(was), _brief(now))
            if difference := self._text_difference(f"in message {number} ({now.role})", was, now.text or ""):
                return difference
        old_tools, new_tools = (tools if isinstance(tools, dict) else {} for tools in (old.tools, new.tools))
        for name in sorted(old_tools.keys() | new_tools.keys()):
            if old_tools.get(name) != new_tools.get(name):
                change = (
                    "is new" if name not in old_tools else "has changed" if name in new_tools else "is gone"
                )
                return f"in the tools: {name} {change}"
        for name in sorted(old.settings.keys() | new.settings.keys()):
            before, after = (self._mask.text(request.settings.get(name, "(unset)")) for request in (old, new))
            if before != after:
                return _contrast(f"in the setting {name}", before, after)
        return None

    def _text_difference(self, where: str, was: StoredMessage, text: str) -> str | None:
        if was.digest is None:
            before, after = self._mask.text(was.text or ""), self._mask.text(text)
            if before == after:
                return None
            pairs = itertools.zip_longest(before.split("\n"), after.split("\n"), fillvalue="(the end)")
            index, lines = next(
                ((i, pair) for i, pair in enumerate(pairs) if pair[0] != pair[1]), (0, (before, after))
            )
            return _contrast(f"{where}, line {index + 1}", *lines)
        after = self._digest_mask.text(text)
        if digest(after) == was.digest:
            return None
        index = _shared_length(was.lines or "", line_marks(after)) // LINE_MARK
        line = [*after.split("\n"), "(the end)"][index]
        return _contrast(f"{where}, line {index + 1}", "(a long text, of which only a digest is kept)", line)


def _shared_length(one: str, other: str) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))


def _brief(message: StoredMessage | None) -> str:
    return f"{message.role}: {message.text or '(a long text)'}" if message else "(no such message)"


def _contrast(where: str, recorded: str, now: str) -> str:
    start = max(_shared_length(recorded, now) - _SHOWN // 2, 0)
    before, after = (("…" if start else "") + text[start : start + _SHOWN] for text in (recorded, now))
    return f"{where}\n  recorded: {before}\n  now:      {after}"


# A client made before the providers' variables were changed still holds the real address and key.


class _Watch:
    """An audit hook. Python cannot remove one, so there is one for the process, idle between trials."""

    def __init__(self) -> None:
        self.addresses: Collection[tuple[str, int]] = ()
        self.report: Callable[[Ruling], object] | None = None

    def __call__(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in ("socket.getaddrinfo", "socket.connect") or not self.report:
            return
        address = args if event == "socket.getaddrinfo" else args[1]
        if not (isinstance(address, tuple) and isinstance(address[0], str | bytes)):
            return
        host, port = os.fsdecode(address[0]).lower(), address[1]
        if (host, port) in self.addresses:
            message = (
                f"the agent went around the gateway to {host}:{port}, which a replay does not allow. Make its "
                "client inside the function, or in a module that only --kbench-harness=MODULE:FUNCTION imports. "
                "Then record again."
            )
            self.report(Ruling("infra_error", "replay_divergence", message))
            raise PermissionError(message)


@functools.cache
def _watch() -> _Watch:
    watch = _Watch()
    sys.addaudithook(watch)
    return watch


@contextlib.contextmanager
def forbidden(addresses: Collection[tuple[str, int]], report: Callable[[Ruling], object]) -> Iterator[None]:
    """Connections from this process to these hosts and ports fail, and are reported."""
    watch = _watch()
    watch.addresses, watch.report = addresses, report
    try:
        yield
    finally:
        watch.report = None
