"""Saving a trial's model traffic."""

import base64
import functools
import hashlib
import json
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError

from pytest_kbench.gateway import AGENT
from pytest_kbench.gateway.calls import ModelCall
from pytest_kbench.gateway.replay.masking import Mask, map_strings, replaced
from pytest_kbench.providers.transport import Response
from pytest_kbench.providers.wires import payloads_of, without_schema
from pytest_kbench.providers.wires.shapes import ModelReply
from pytest_kbench.records.base import Record
from pytest_kbench.records.errors import UsageError, field_problems
from pytest_kbench.system.files import write_atomically
from pytest_kbench.system.secrets import Redactor

FORMAT = "kbench.recording/v1"
LONGEST_PROMPT = 2000
"""Characters. Longer instructions are mostly an agent vendor's, which are not ours to publish."""
LONGEST_TAGGED_PROMPT = 300
"""The CLIs add more of theirs to the conversation, in tags such as `<system-reminder>`."""
LONGEST_RESULT = 50_000
LINE_MARK = 3
"""Hex digits kept for each line of a text that is left out: enough to point at the one that changed."""

_INLINE_FROM_DEPTH = 5


class StoredMessage(Record):
    role: str
    text: str | None = None
    digest: str | None = None
    """In place of a long text."""
    lines: str | None = None


class StoredRequest(Record):
    route: str
    model: str
    stream: bool = False
    settings: dict[str, str] = Field(default_factory=dict)
    tools: dict[str, str] | Literal["as before"] = Field(default_factory=dict)
    """A digest of each definition."""
    repeats: int = 0
    """How many messages of the call before, by the same role, come first."""
    messages: list[StoredMessage]


class StoredReply(Record):
    status: int = Field(ge=200, le=599)
    content_type: str
    summary: list[str] | None = None
    """For the reader alone."""
    events: list[dict[str, Any]] | None = None
    body: Any = None
    base64: str | None = None


class StoredCall(Record):
    role: str
    request: StoredRequest
    reply: StoredReply


class Recording(Record):
    format: str
    revision: int = 1
    """In 1, the judge was shown less of each tool call."""
    patterns: dict[str, str] = Field(default_factory=dict)
    """The user's own, with which the digests were made."""
    calls: list[StoredCall]


_SETTINGS = (
    *("temperature", "top_p", "tool_choice", "response_format", "text", "reasoning", "reasoning_effort"),
    *("thinking", "output_config", "generationConfig", "toolConfig", "stop", "stop_sequences"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "top_k", "seed", "n", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "parallel_tool_calls", "function_call", "verbosity", "prompt"),
    *("output_format", "web_search_options", "safetySettings", "generation_config", "tool_config"),
)


def describe(call: ModelCall, clean: Callable[[str], str], mask: Mask) -> StoredRequest:
    """The request with all its texts. `clean` takes out secrets and this machine's folders."""
    messages = []
    for message in call.prompt.messages:
        calls = (
            f"{c.name}({json.dumps(c.arguments, sort_keys=True, ensure_ascii=False)})" for c in message.calls
        )
        messages.append(
            StoredMessage(role=message.role, text=clean("\n".join(filter(None, (message.text, *calls)))))
        )
    tools = map_strings(call.prompt.tools, lambda text: mask.text(clean(text)))
    fields = (call.fields or {}) if call.wire else {}
    if call.role != AGENT:  # the judge's prompt says the same, and earlier recordings have only that
        fields = without_schema(fields)
    # Azure's deployment is the model, and whether the path names it depends on a variable that a replay may lack.
    path = re.sub(r"^/deployments/[^/]+(?=/chat/)", "", call.path)
    return StoredRequest(
        route=f"{call.method} {call.upstream.provider.name}{path}",
        model=call.model,
        stream=call.stream,
        settings={key: clean(json.dumps(fields[key], sort_keys=True)) for key in _SETTINGS if key in fields},
        tools={
            name: digest(json.dumps(_uncached(tool), sort_keys=True)) for name, tool in sorted(tools.items())
        },
        messages=messages,
    )


def shortened(message: StoredMessage, mask: Mask) -> StoredMessage:
    text = message.text or ""
    longest = LONGEST_TAGGED_PROMPT if text.startswith("<") else LONGEST_PROMPT
    if len(text) <= (longest if message.role in ("system", "user") else LONGEST_RESULT):
        return message
    return StoredMessage(role=message.role, digest=digest(mask.text(text)), lines=line_marks(mask.text(text)))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def line_marks(text: str) -> str:
    return "".join(digest(line)[:LINE_MARK] for line in text.split("\n"))


def write_recording(path: Path, patterns: Mapping[str, str], calls: list[StoredCall]) -> None:
    stored = []
    before: dict[str, StoredRequest] = {}
    for call in calls:
        request, last = call.request, before.get(call.role)
        before[call.role] = request
        if last:
            pairs = zip(last.messages, request.messages, strict=False)
            same = next(
                (i for i, (a, b) in enumerate(pairs) if a != b),
                min(len(last.messages), len(request.messages)),
            )
            tools = "as before" if request.tools and request.tools == last.tools else request.tools
            request = request.model_copy(
                update={"repeats": same, "messages": request.messages[same:], "tools": tools}
            )
        stored.append(call.model_copy(update={"request": request}))
    path.parent.mkdir(parents=True, exist_ok=True)
    recording = Recording(format=FORMAT, revision=2, patterns=dict(patterns), calls=stored)
    write_atomically(path, f"{_laid_out(recording.to_json())}\n".encode(errors="backslashreplace"))


def read_recording(path: Path) -> Recording:
    """With each request whole again."""
    try:
        data = json.loads(path.read_text(encoding="utf-8-sig"))
        if isinstance(data, dict) and data.get("format") != FORMAT:
            raise ValueError(f"its format is {data.get('format')!r}, and this pytest-kbench reads {FORMAT}")
        recording = Recording.model_validate(data)
        Mask(recording.patterns)
        for call in recording.calls:
            base64.b64decode(call.reply.base64 or "")
    except (OSError, ValueError, RecursionError, re.error) as error:
        why = (
            field_problems(error) if isinstance(error, ValidationError) else getattr(error, "strerror", error)
        )
        advice = "Restore the file, or delete it and record" if path.exists() else "Record"
        raise UsageError(f"cannot read the recording {path}: {why}. {advice} its trial.") from None
    calls = []
    before: dict[str, StoredRequest] = {}
    for call in recording.calls:
        request = call.request
        if last := before.get(call.role):
            messages = [*last.messages[: request.repeats], *request.messages]
            tools = last.tools if request.tools == "as before" else request.tools
            request = request.model_copy(update={"repeats": 0, "messages": messages, "tools": tools})
        before[call.role] = request
        calls.append(call.model_copy(update={"request": request}))
    return recording.model_copy(update={"calls": calls})


def _uncached(tool: Any) -> Any:
    return (
        {key: value for key, value in tool.items() if key != "cache_control"}
        if isinstance(tool, dict)
        else tool
    )


def _laid_out(value: Any, depth: int = 0) -> str:
    """JSON with one message or event to a line."""
    if depth >= _INLINE_FROM_DEPTH or not value or not isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        ends, items = (
            "{}",
            [f"{json.dumps(key)}: {_laid_out(item, depth + 1)}" for key, item in value.items()],
        )
    else:
        ends, items = "[]", [_laid_out(item, depth + 1) for item in value]
    inner = ",\n".join(f"{'  ' * (depth + 1)}{item}" for item in items)
    return f"{ends[0]}\n{inner}\n{'  ' * depth}{ends[1]}"


@dataclass(frozen=True)
class RecordingFile:
    """A trial's recording file, and what of this machine must stay out of it."""

    path: Path
    patterns: Mapping[str, str]
    redactor: Redactor
    folders: dict[str, str] = field(default_factory=dict)
    """The word that stands for each folder whose path differs between runs."""

    def clean(self, value: Any) -> Any:
        return self.redactor.for_work().value(replaced(value, self.folders))


class RecordingWriter:
    def __init__(self, file: RecordingFile) -> None:
        self._file = file
        self._mask = Mask(file.patterns)
        self._lock = threading.Lock()
        self._calls: list[tuple[float, StoredCall]] = []
        self._clean = functools.lru_cache(maxsize=2048)(file.clean)  # requests then share their texts

    def add(self, call: ModelCall, response: Response, answer: ModelReply) -> None:
        request = describe(call, self._clean, self._mask)
        request = request.model_copy(
            update={"messages": [shortened(m, self._mask) for m in request.messages]}
        )
        stored = StoredCall(role=call.role, request=request, reply=self._reply(response, answer))
        with self._lock:
            self._calls.append((call.began, stored))

    def forget(self, role: str, since: float) -> None:
        with self._lock:
            self._calls = [(began, call) for began, call in self._calls if call.role != role or began < since]

    def save(self, later: Iterable[StoredCall] = ()) -> None:
        with self._lock:
            calls = [call for _, call in sorted(self._calls, key=lambda pair: pair[0])]
        write_recording(self._file.path, self._file.patterns, [*calls, *later])

    def _reply(self, response: Response, answer: ModelReply) -> StoredReply:
        content_type = response.headers.get("content-type", "application/json")
        calls = (f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in answer.calls)
        fields: dict[str, Any] = {"summary": list(filter(None, (answer.text, *calls))) or None}
        try:
            fields["body"] = _without_echo(json.loads(response.body))
        except (ValueError, RecursionError):
            if events := payloads_of(response.body):
                fields["events"] = [_without_echo(event) for event in events]
            else:
                fields["base64"] = base64.b64encode(
                    self._file.redactor.for_work().data(response.body)
                ).decode()
        return StoredReply(status=response.status, content_type=content_type, **self._file.clean(fields))


def _without_echo(payload: Any) -> Any:
    """OpenAI Responses repeats the request's instructions and tools in its replies."""
    response = payload.get("response", payload) if isinstance(payload, dict) else None
    if isinstance(response, dict) and response.get("object") == "response":
        response |= {key: empty for key, empty in (("instructions", None), ("tools", [])) if key in response}
    return payload
