"""Saving a trial's model traffic."""

import base64
import functools
import json
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_kbench.gateway.calls import Call
from pytest_kbench.gateway.replay.masking import Mask, replaced
from pytest_kbench.gateway.replay.recording import (
    StoredCall,
    StoredReply,
    describe,
    shortened,
    write_recording,
)
from pytest_kbench.providers.transport import Response
from pytest_kbench.providers.wires import payloads_of
from pytest_kbench.providers.wires.shapes import Answer
from pytest_kbench.system.secrets import Redactor


@dataclass(frozen=True)
class Tape:
    """A trial's recording file, and what of this machine must stay out of it."""

    path: Path
    patterns: Mapping[str, str]
    redactor: Redactor
    folders: dict[str, str] = field(default_factory=dict)
    """The word that stands for each folder whose path differs between runs."""

    def clean(self, value: Any) -> Any:
        return self.redactor.value(replaced(value, self.folders))


class Recorder:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._mask = Mask(tape.patterns)
        self._lock = threading.Lock()
        self._calls: list[tuple[float, StoredCall]] = []
        self._clean = functools.lru_cache(maxsize=2048)(tape.clean)  # requests then share their texts

    def add(self, call: Call, response: Response, answer: Answer) -> None:
        request = describe(call, self._clean, self._mask)
        request = request.model_copy(
            update={"messages": [shortened(m, self._mask) for m in request.messages]}
        )
        stored = StoredCall(role=call.role, request=request, reply=self._reply(response, answer))
        with self._lock:
            self._calls.append((call.began, stored))

    def save(self) -> None:
        with self._lock:
            calls = [call for _, call in sorted(self._calls, key=lambda pair: pair[0])]
        write_recording(self._tape.path, self._tape.patterns, calls)

    def _reply(self, response: Response, answer: Answer) -> StoredReply:
        content_type = response.headers.get("content-type", "application/json")
        calls = (f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in answer.calls)
        fields: dict[str, Any] = {"summary": list(filter(None, (answer.text, *calls))) or None}
        try:
            fields["body"] = _without_echo(json.loads(response.body))
        except (ValueError, RecursionError):
            if events := payloads_of(response.body):
                fields["events"] = [_without_echo(event) for event in events]
            else:
                fields["base64"] = base64.b64encode(self._tape.redactor.data(response.body)).decode()
        return StoredReply(status=response.status, content_type=content_type, **self._tape.clean(fields))


def _without_echo(payload: Any) -> Any:
    """OpenAI Responses repeats the request's instructions and tools in its replies."""
    response = payload.get("response", payload) if isinstance(payload, dict) else None
    if isinstance(response, dict) and response.get("object") == "response":
        response |= {key: empty for key, empty in (("instructions", None), ("tools", [])) if key in response}
    return payload
