"""Answering a trial's calls from its recording."""

import base64
import contextlib
import functools
import itertools
import json
import os
import socket
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from pytest_kbench.gateway import AGENT
from pytest_kbench.gateway.blame import Ruling
from pytest_kbench.gateway.calls import ModelCall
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
from pytest_kbench.providers.wires import is_ollamas_own, server_events
from pytest_kbench.records.errors import UsageError

_SHOWN = 160


class Divergence(Exception):
    """The recording does not hold this run, so the trial cannot be scored."""

    def __init__(self, message: str, change: str) -> None:
        """`change` is the same for all trials that have diverged in the same way."""
        super().__init__(message)
        self.change = digest(change)
        self.ruling = Ruling("infra_error", "replay_divergence", message)


class _Difference(NamedTuple):
    shown: str
    change: str
    """Without what the two requests have in common, such as the task's own words."""


class Replayer:
    def __init__(self, file: RecordingFile, *, goes_live: bool) -> None:
        """With `goes_live`, a difference is no fault: from there on, the provider must answer."""
        self._goes_live = goes_live
        self.live_roles: set[str] = set()
        self.divergence: Divergence | None = None
        """The first."""
        self._file = file
        self._lock = threading.Lock()
        self._clean = functools.lru_cache(maxsize=2048)(file.clean)
        self._renamed: dict[str, str] = {}
        self._unreadable: str | None = None
        self._unused: dict[int, StoredCall] = {}
        self.revision: int | None = None
        patterns: dict[str, str] = {}
        try:
            recording = read_recording(file.path)
            self._unused, patterns = dict(enumerate(recording.calls, 1)), recording.patterns
            self._digest_mask, self.revision = Mask(patterns), recording.revision
        except UsageError as error:
            if goes_live and file.path.exists():
                raise
            self._unreadable = str(error)
        self.patterns = {**patterns, **file.patterns}
        self._mask = Mask(self.patterns)

    def response(self, call: ModelCall) -> Response | None:
        """None if the call must go live."""
        try:
            return None if call.role in self.live_roles else self._recorded(call)
        except Divergence as divergence:
            if self._goes_live:
                self.live_roles.add(call.role)
                return None
            self.divergence = self.divergence or divergence
            raise

    def unreached(self) -> list[StoredCall]:
        """The calls that the trial could still have matched."""
        return [stored for stored in self._unused.values() if stored.role not in self.live_roles]

    def leftover(self) -> Divergence | None:
        """An agent that stops early has diverged too."""
        numbers = [number for number, stored in self._unused.items() if stored.role == AGENT]
        if not numbers:
            return None
        return Divergence(f"the agent never made call {numbers[0]} of {self._file.path}", "fewer calls")

    def _recorded(self, call: ModelCall) -> Response:
        """That of the first unused call with the same request, so calls made at once may swap places."""
        if self._unreadable:
            raise Divergence(self._unreadable, self._unreadable if self._file.path.exists() else "no file")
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
                    differences.append((number, difference))
        subject, path = f"the {call.role}'s request", self._file.path
        if not differences:
            raise Divergence(f"{subject} is one more than {path} holds", f"{call.role}: more calls")
        number, (shown, change) = differences[0]
        raise Divergence(f"{subject} differs from call {number} of {path}\n{shown}", f"{call.role}: {change}")

    def _played(self, reply: StoredReply, call: ModelCall) -> Response:
        """The recorded model spoke of the recorded run's folders and ids, so this run's take their place."""
        folders = {word: path for path, word in self._file.folders.items()}
        events, body = replaced(replaced([reply.events, reply.body], self._renamed), folders)
        if events is not None and is_ollamas_own(call.path):
            data = "".join(f"{json.dumps(event)}\n" for event in events).encode()
        elif events is not None:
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

    def _difference(self, old: StoredRequest, new: StoredRequest) -> _Difference | None:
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
                return _Difference(f"in the tools: {name} {change}", f"{name} {change}")
        for name in sorted(old.settings.keys() | new.settings.keys()):
            before, after = (self._mask.text(request.settings.get(name, "(unset)")) for request in (old, new))
            if before != after:
                return _contrast(f"in the setting {name}", before, after)
        return None

    def _text_difference(self, where: str, was: StoredMessage, text: str) -> _Difference | None:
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


def _contrast(where: str, recorded: str, now: str) -> _Difference:
    head = _shared_length(recorded, now)
    start = max(head - _SHOWN // 2, 0)
    before, after = (("…" if start else "") + text[start : start + _SHOWN] for text in (recorded, now))
    tail = _shared_length(recorded[head:][::-1], now[head:][::-1])
    change = [text[head : len(text) - tail] for text in (recorded, now)]
    return _Difference(f"{where}\n  recorded: {before}\n  now:      {after}", repr(change))


@contextlib.contextmanager
def forbidden(addresses: Collection[tuple[str, int]], report: Callable[[Ruling], object]) -> Iterator[None]:
    """Connections from this process to these hosts and ports fail, and are reported.

    A client made before the providers' variables were changed still holds the real address and key.
    """
    from unittest.mock import patch

    def check(address: object) -> None:
        if not (isinstance(address, tuple) and isinstance(address[0], str | bytes)):
            return
        host, port = os.fsdecode(address[0]).lower(), address[1]
        if (host, port) in addresses:
            message = (
                f"the agent went around the gateway to {host}:{port}, which a replay does not allow. Make its "
                "client inside the function, from the provider's usual variables. Then record again."
            )
            report(Ruling("infra_error", "replay_divergence", message))
            raise PermissionError(message)

    real_lookup, real_connect = socket.getaddrinfo, socket.socket.connect

    def lookup(host: Any, port: Any, *args: Any, **options: Any) -> Any:
        check((host, port))
        return real_lookup(host, port, *args, **options)

    def connect(self: socket.socket, address: Any) -> None:
        check(address)
        real_connect(self, address)

    with patch.object(socket, "getaddrinfo", lookup), patch.object(socket.socket, "connect", connect):
        yield
