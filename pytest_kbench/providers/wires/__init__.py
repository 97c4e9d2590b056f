"""The four wire formats. Each module reads and writes both the requests and the replies of one."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, Protocol
from urllib.parse import unquote

from pytest_kbench.providers.access import WireName
from pytest_kbench.providers.failures import ProviderFailure, error_in_reply, failed_finish
from pytest_kbench.providers.forms import meaning_of
from pytest_kbench.providers.wires import chat, gemini, messages, responses
from pytest_kbench.providers.wires.shapes import (
    CUT,
    MALFORMED,
    CompletionRequest,
    Json,
    ModelReply,
    Prompt,
    openai_usage,
    split_reasoning,
)
from pytest_kbench.records.outcome import Usage

EVENT_END = re.compile(rb"\r\n\r\n|\n\n|\r\r")
_ROUTE = re.compile(
    r"(?:/v1\w*)?(?:/openai(?:/v1)?)?/(?:(?P<chat>(?:deployments/[^/]+/)?chat/completions|api/(?:chat|generate))"
    r"|(?P<responses>responses)|(?P<messages>messages)"
    r"|(?P<gemini>(?:models|tunedModels)/[^:]+:(?:streamG|g)enerateContent))"
)


class Wire(Protocol):
    HEADERS: Mapping[str, str]

    def write_request(self, request: CompletionRequest) -> tuple[str, Json]:
        """The path from the base URL, and the body."""

    def read_request(self, body: Json) -> Prompt: ...

    def write_reply(self, answer: ModelReply, id: str) -> tuple[Json, list[Json]]:
        """As one body, and as the events of a stream."""

    def read_reply(self, payloads: list[Json]) -> ModelReply:
        """From one body, or from the events of a stream."""


WIRES: Mapping[WireName, Wire] = {
    "chat": chat,
    "responses": responses,
    "messages": messages,
    "gemini": gemini,
}


def wire_of(path: str) -> WireName | None:
    """The wire format of a path that makes a model generate."""
    match = _ROUTE.fullmatch(unquote(path))
    return next((name for name in WIRES if match and match[name]), None)


def model_and_stream(path: str, body: Json) -> tuple[str, bool]:
    """The model that a request names, and whether it asks for a stream."""
    if match := re.search(r"odels/([^:]+):(stream)?", unquote(path)):
        return match[1], bool(match[2])
    deployment = re.search(r"/deployments/([^/]+)/", unquote(path))
    model = deployment[1] if deployment else str(body.get("model") or "")
    return model, body.get("stream", is_ollamas_own(path)) is True


def is_ollamas_own(path: str) -> bool:
    """That API streams unless told not to, in lines of JSON, and always counts the tokens."""
    return path in ("/api/chat", "/api/generate")


def event_data(event: bytes) -> bytes:
    return b"\n".join(line[5:].strip() for line in event.splitlines() if line.startswith(b"data:"))


def payloads_of(body: bytes) -> list[Json]:
    """The JSON objects of a reply: one, those of an array, one on each line, or those of server-sent events."""
    pieces = [body] if body.lstrip()[:1] in (b"{", b"[") else map(event_data, EVENT_END.split(body))
    if re.match(rb"\{.*\}\r?\n\{", body):
        pieces = body.splitlines()
    found: list[Any] = []
    for piece in pieces:
        with contextlib.suppress(ValueError, RecursionError):  # `[DONE]`, a comment, or half an event
            value = json.loads(piece)
            found += value if isinstance(value, list) else [value]
    return [value for value in found if isinstance(value, dict)]


def server_events(events: Iterable[Json]) -> list[bytes]:
    return [
        (f"event: {event['type']}\n" if "type" in event else "").encode()
        + b"data: %b\n\n" % json.dumps(event).encode()
        for event in events
    ]


def read_answer(wire: Wire, body: bytes) -> ModelReply:
    """Never raises: what cannot be read has a `failure`."""
    payloads = payloads_of(body)
    for payload in payloads:
        if error := payload.get("error") or (payload.get("type") == "error" and payload):
            return ModelReply(failure=error_in_reply(error))
    with contextlib.suppress(*MALFORMED):
        if payloads:
            answer = _interpreted(wire.read_reply(payloads))
            ended = answer.failure is CUT and body.rstrip().endswith(b"[DONE]")  # with no finish reason
            return dataclasses.replace(answer, failure=None) if ended else answer
        if not body or body.startswith((b"data:", b"event:", b":", b"[", b"{")):
            return ModelReply(failure=CUT)
    start = body[:120].decode(errors="replace")
    return ModelReply(
        failure=ProviderFailure("bad_reply", f"the reply is not in the API's format: {start!r}", passing=True)
    )


def _interpreted(answer: ModelReply) -> ModelReply:
    stopped_by = meaning_of({"finish": answer.finish_reasons})
    thought, text = split_reasoning(answer.text, may_be_open=not answer.reasoning)
    reasons = ", ".join(dict.fromkeys(answer.finish_reasons))
    return dataclasses.replace(
        answer,
        text=text,
        reasoning="\n".join(filter(None, (answer.reasoning, thought))),
        stopped_by=stopped_by,
        failure=answer.failure or failed_finish(reasons, stopped_by),
    )


def without_schema(body: Json) -> Json:
    """A request of our client's as it would be if it did not ask for structured output."""
    kept = {
        key: value for key, value in body.items() if key not in ("response_format", "text", "output_config")
    }
    if isinstance(config := kept.get("generationConfig"), dict):
        kept["generationConfig"] = {key: config[key] for key in config if not key.startswith("response")}
    return kept


def usage_in(body: bytes) -> Usage:
    """The tokens of one of OpenAI's other replies, such as embeddings."""
    with contextlib.suppress(*MALFORMED):
        usage = json.loads(body)["usage"]
        counted = openai_usage(
            usage, *(("prompt", "completion") if "prompt_tokens" in usage else ("input", "output"))
        )
        return counted.model_copy(update={"output_tokens": counted.output_tokens or 0})
    return Usage()
