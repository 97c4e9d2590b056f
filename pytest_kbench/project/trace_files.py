"""Production traces and chats, read in bounded memory from files of any size."""

import contextlib
import dataclasses
import gzip
import hashlib
import io
import itertools
import json
import os
import pickle
import re
import sqlite3
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from pytest_kbench.gateway.otlp.spans import (
    ATTACHMENT,
    Span,
    kind_of,
    messages_in,
    otlp_span,
    plain_span,
    reply_of,
    request_of,
    tool_of,
)
from pytest_kbench.providers.wires.shapes import MALFORMED, Message
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.outcome import ToolCall
from pytest_kbench.system.secrets import MASK, Redactor, secrets_in_prose

LARGEST_RECORD = 16 * 2**20
"""Characters of one span or chat."""
_MOST_CALLS = 50
_MOST_SECRETS = 200
_CHUNK = 2**20
_NESTS = ("resourceSpans", "scopeSpans", "spans")
_NO_REQUEST = "with no recorded request: no message has the role user, or content is not captured"
_FORMATS = 'Give OTLP JSON, or JSONL with a {"messages": [...]} chat on each line.'


@dataclass
class RecordedCase:
    """One request to an agent, and what the agent did with it."""

    source: str
    """The trace's id, or the file and line."""
    input: str = ""
    history: list[dict[str, str]] = field(default_factory=list)
    answer: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    model_calls: int = 0
    failed: bool = False

    @property
    def digest(self) -> str:
        """The same for requests that differ only in letter case and spacing."""
        texts = (*(message["content"] for message in self.history), self.input)
        said = [" ".join(unicodedata.normalize("NFKC", text).casefold().split()) for text in texts]
        return hashlib.sha256(json.dumps(said).encode()).hexdigest()[:12]


class _Unusable(Exception):
    """Its message follows "left out 3"."""


class _TooLarge(_Unusable):
    def __str__(self) -> str:
        return f"as larger than the limit of {LARGEST_RECORD >> 20} MiB"


class _Unzipped(io.RawIOBase):
    """Ends where the file is damaged, so that the records before that place are not lost with the buffer."""

    def __init__(self, file: io.BufferedReader, report: Callable[[Exception], None]) -> None:
        self._file, self._report = gzip.GzipFile(fileobj=file), report

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return 0 if self._file.closed else self._file.readinto1(buffer)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            self._file.close()
            self._report(error)
            return 0


class Omissions:
    """What was left out: how often for each reason, and the first few places."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        self._places = defaultdict[str, list[str]](list)

    def add(self, reason: str, place: str) -> None:
        self.counts[reason] += 1
        self._places[reason] += [place] * (self.counts[reason] <= 3)

    def lines(self) -> list[str]:
        return [
            f"{count} {reason} ({', '.join(self._places[reason])}{', …' * (count > 3)})"
            for reason, count in self.counts.most_common()
        ]


def recorded_cases(files: Sequence[Path], omissions: Omissions) -> Iterator[RecordedCase]:
    """Distinct and masked: the failed ones first, each group in a fixed random order."""
    redactor = Redactor()
    redactor.add_environment(os.environ)
    redactor = redactor.for_work()
    try:
        # A trace's spans may lie anywhere, so they wait in a database that is on disk and has no name.
        with contextlib.closing(sqlite3.connect("")) as spool:
            spool.execute("CREATE TABLE spans (trace, start, step)")
            spool.execute("CREATE TABLE cases (digest PRIMARY KEY, failed, worth, body)")
            chats = (case for file in files for case in _read(file, spool, omissions))
            for case in itertools.chain(chats, _traces(spool)):
                try:
                    _keep(_usable(case, redactor), spool, omissions)
                except _Unusable as problem:
                    omissions.add(str(problem), case.source)
                except RecursionError:
                    omissions.add("as nested too deeply", case.source)
            if not spool.execute("SELECT 1 FROM cases").fetchone():
                found = "".join(f"\nleft out {line}" for line in omissions.lines())
                raise UsageError(
                    f"no request to an agent is in {', '.join(map(str, files))}. {_FORMATS}{found}"
                )
            for (body,) in spool.execute("SELECT body FROM cases ORDER BY failed DESC, digest"):
                yield pickle.loads(body)
    except sqlite3.OperationalError as error:
        raise UsageError(
            f"cannot sort the traces: {error}. Set TMPDIR to a folder with more room."
        ) from error


def _usable(case: RecordedCase, known: Redactor) -> RecordedCase:
    """Masked: a secret that shows itself in one text is masked in all."""
    said = "\n".join([case.input, *(message["content"] for message in case.history)])
    if not case.input:
        raise _Unusable(_NO_REQUEST if case.model_calls else "with no model call")
    if ATTACHMENT in said:
        raise _Unusable("with an image or a file, which a scenario cannot hold")
    if re.search("[\ud800-\udfff]", said):
        raise _Unusable("with bytes that are not UTF-8")
    secrets = secrets_in_prose("\n".join([said, case.answer, *(json.dumps(c.arguments) for c in case.calls)]))
    if len(secrets) > _MOST_SECRETS:
        raise _Unusable(f"with more than {_MOST_SECRETS} secrets")
    redactor = known.copy()
    for secret in secrets:
        redactor.add(secret)
    return dataclasses.replace(
        case,
        **redactor.value({"source": case.source, "input": case.input, "history": case.history}),
        answer=redactor.text(case.answer.encode(errors="replace").decode()),
        calls=[ToolCall(*redactor.value([call.name, call.arguments])) for call in case.calls],
    )


def has_mask(case: RecordedCase) -> bool:
    return MASK in repr((case.input, case.history, case.answer))


def _keep(case: RecordedCase, spool: sqlite3.Connection, omissions: Omissions) -> None:
    """Of duplicates, the one that got furthest: a log of an agent's loop has one line for each step."""
    digest, worth = case.digest, (_MOST_CALLS + 1) * bool(case.answer and not case.failed) + len(case.calls)
    if earlier := spool.execute("SELECT worth FROM cases WHERE digest = ?", [digest]).fetchone():
        omissions.add("as a duplicate", case.source)
    if not earlier or earlier[0] < worth:
        spool.execute(
            "REPLACE INTO cases VALUES (?, ?, ?, ?)", [digest, case.failed, worth, pickle.dumps(case)]
        )


def _read(file: Path, spool: sqlite3.Connection, omissions: Omissions) -> Iterator[RecordedCase]:
    """Yields the file's chats, and stores its spans."""

    def damaged(error: Exception) -> None:
        omissions.add(f"damaged end of a file: {error}", file.name)

    try:
        with open(file, "rb") as plain:
            is_zipped = plain.peek(2)[:2] == b"\x1f\x8b"
            data = io.BufferedReader(_Unzipped(plain, damaged)) if is_zipped else plain
            text = io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4]), "surrogateescape")
            for line, value in _JsonStream(text).records():
                place = f"{file.name}:{line}"
                if isinstance(value, _Unusable):
                    omissions.add(str(value), place)
                    continue
                for record in _leaves(value):
                    try:
                        yield from _take(record, place, spool)
                    except (*MALFORMED, ArithmeticError):
                        omissions.add("as neither a span nor a chat", place)
    except UnicodeError as error:
        damaged(error)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}.") from error


def _leaves(value: Any) -> Iterator[Any]:
    """The spans and chats in a value."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if _is_chat(value):
            yield value
        elif isinstance(value, dict) and (nest := next((key for key in _NESTS if key in value), None)):
            waiting.append(value[nest] or [])
        elif isinstance(value, list) and not (value and isinstance(value[0], dict) and "role" in value[0]):
            waiting += reversed(value)
        else:
            yield value


def _is_chat(value: Any) -> bool:
    """Whatever else its log adds, such as a `start_time`."""
    holders = (value, value.get("request"), value.get("body")) if isinstance(value, dict) else ()
    return any(isinstance(holder, dict) and "messages" in holder for holder in holders)


def _take(record: Any, place: str, spool: sqlite3.Connection) -> Iterator[RecordedCase]:
    if isinstance(record, dict) and ("spanId" in record or "start_time" in record) and not _is_chat(record):
        span = otlp_span(record) if "spanId" in record else plain_span(record)
        trace = record.get("traceId") or (record.get("context") or record).get("trace_id")
        name = str(trace or place.rpartition(":")[0]).encode(errors="replace").decode()
        spool.execute("INSERT INTO spans VALUES (?, ?, ?)", [name, span.start, pickle.dumps(_step(span))])
        return
    record = {"messages": record} if isinstance(record, list) else record
    request = record if "messages" in record else record.get("request") or record["body"]
    reply = record.get("response") or record
    if isinstance(reply, str):
        reply = {"choices": [{"message": {"role": "assistant", "content": reply}}]}
    if not isinstance(request["messages"], list):
        raise TypeError
    choices = (reply.get("body") or reply).get("choices") or ()
    case = _case(place, messages_in([*request["messages"], *(choice["message"] for choice in choices[:1])]))
    case.model_calls, case.failed = case.model_calls or 1, bool(record.get("error") or reply.get("error"))
    yield case


def _case(source: str, messages: Sequence[Message]) -> RecordedCase:
    """The last request that got a reply. The system prompt is left to the agent."""
    asks = [
        index for index, message in enumerate(messages) if message.role == "user" and message.text.strip()
    ]
    replied = max((index for index, message in enumerate(messages) if message.role == "assistant"), default=0)
    if not asks:
        return RecordedCase(source)
    last = max((index for index in asks if index < replied), default=asks[-1])
    replies = [message for message in messages[last:] if message.role == "assistant"]
    return RecordedCase(
        source,
        input=messages[last].text,
        history=[
            {"role": message.role, "content": message.text}
            for message in messages[:last]
            if message.role in ("user", "assistant") and message.text.strip()
        ],
        answer="" if not replies or replies[-1].calls else replies[-1].text,
        calls=[call for reply in replies for call in reply.calls][:_MOST_CALLS],
        model_calls=len(replies),
    )


@dataclass
class _Step:
    """What one span adds to its trace."""

    end: float
    case: RecordedCase


def _step(span: Span) -> _Step:
    kind = kind_of(span)
    if kind == "tool":
        case = RecordedCase("", calls=[dataclasses.replace(tool_of(span), result=None)])
    elif (request := request_of(span)) or kind == "model":
        text, calls = reply_of(span)
        is_text = kind == "model" or not text.startswith(("{", "["))  # and not a framework's state
        case = _case("", [*request, Message("assistant", text * is_text, tuple(calls))])
        case.model_calls = int(kind == "model")
    else:
        case = RecordedCase("")
    case.failed = span.failed
    return _Step(span.end, case)


def _traces(spool: sqlite3.Connection) -> Iterator[RecordedCase]:
    spool.execute("CREATE INDEX by_trace ON spans (trace, start)")
    rows = spool.execute("SELECT trace, step FROM spans ORDER BY trace, start")
    for trace, group in itertools.groupby(rows, key=lambda row: row[0]):
        yield _joined(trace, (pickle.loads(step) for _, step in group))


def _joined(trace: str, steps: Iterable[_Step]) -> RecordedCase:
    """The request is that of the first span with one, since later prompts are the agent's own work."""
    whole, answered_at, ended_at = RecordedCase(trace), -1.0, -1.0
    for step in steps:
        part = step.case
        if part.input and not whole.input:
            whole.input, whole.history = part.input, part.history
        elif part.input == whole.input and not whole.history:
            whole.history = part.history
        if part.answer and step.end >= answered_at:
            whole.answer, answered_at = part.answer, step.end
        if step.end >= ended_at:  # an error that the agent got over is no failure
            whole.failed, ended_at = part.failed, step.end
        for call in part.calls:
            call = dataclasses.replace(call, id=None)
            is_known = any(
                one.name == call.name and call.arguments in ({}, one.arguments) for one in whole.calls
            )
            whole.calls += [call] * (not is_known and len(whole.calls) < _MOST_CALLS)
        whole.model_calls += part.model_calls
    return whole


class _JsonStream:
    """JSON values that follow one another, on one line each or on many."""

    _DECODER = json.JSONDecoder()
    _NOT_BLANK = re.compile(r"[^\s,\ufeff]")
    _NEXT_RECORD = re.compile(r"(?<=\n)[^\s\]}]")

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._text = ""
        self._at = 0
        self._line = 1

    def records(self) -> Iterator[tuple[int, Any]]:
        """Each with its line. One that cannot be read comes as an `_Unusable`, and the next ones still do."""
        while self._seek(self._NOT_BLANK):
            try:
                yield from self._parts()
            except _Unusable as problem:
                yield self._line, problem
                self._move(min(self._at + 1, len(self._text)))
                self._seek(self._NEXT_RECORD)

    def _parts(self, depth: int = 0) -> Iterator[tuple[int, Any]]:
        """The next value, or the items of one that is too large, as a whole export can be."""
        try:
            yield self._line, self._value()
            return
        except _TooLarge:
            opening = self._text[self._at]
            if opening not in "[{" or depth > 2 * len(_NESTS):
                raise
        self._move(self._at + 1)
        is_nest = opening == "["
        while (sign := self._seek(self._NOT_BLANK)) not in ("]", "}"):
            if not sign:
                raise _Unusable("as cut short")
            if opening == "[":
                yield from self._parts(depth + 1)
                continue
            key = self._value()
            if self._seek(self._NOT_BLANK) != ":":
                raise _Unusable("as not JSON")
            self._move(self._at + 1)
            self._seek(self._NOT_BLANK)
            if key in _NESTS:
                is_nest = True
                yield from self._parts(depth + 1)
            else:
                self._value()
        self._move(self._at + 1)
        if not is_nest:
            yield self._line, _TooLarge()

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._DECODER.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                near_end = len(self._text) - getattr(error, "pos", 0) < 16
                if not (near_end or str(error).startswith("Unterminated string")):
                    raise _Unusable("as not JSON") from None
                if len(self._text) - self._at > LARGEST_RECORD:
                    raise _TooLarge from None
                if not self._read_on():
                    raise _Unusable("as not JSON") from None
            else:
                if end < len(self._text) or not self._read_on():  # a number may go on
                    self._move(end)
                    return value

    def _seek(self, pattern: re.Pattern[str]) -> str:
        """Move to the next match, and give its character. Empty at the end of the file."""
        while not (found := pattern.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_on():
                return ""
        self._move(found.start())
        return found[0]

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_on(self) -> bool:
        """Doubles what is unread, and keeps one character before it."""
        unread = len(self._text) - self._at
        if not (more := self._file.read(max(_CHUNK, min(unread, LARGEST_RECORD + 1 - unread)))):
            return False
        start = max(self._at - 1, 0)
        self._text, self._at = self._text[start:] + more, self._at - start
        return True
