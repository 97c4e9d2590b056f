"""One request to the gateway."""

import functools
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from pytest_kbench.providers.access import Upstream, WireName
from pytest_kbench.providers.wires import WIRES, model_and_stream, wire_of
from pytest_kbench.providers.wires.shapes import MALFORMED, Json, Message, Prompt
from pytest_kbench.records.base import timestamp

AGENT = "agent"
"""The role of the one under test. A judge or a simulator has another."""


@dataclass(kw_only=True)
class Call:
    role: str
    upstream: Upstream
    method: str
    path: str
    """From the provider's base URL."""
    query: str
    headers: Mapping[str, str]
    body: bytes
    started_at: str = field(default_factory=timestamp)
    began: float = field(default_factory=time.monotonic)

    @functools.cached_property
    def wire(self) -> WireName | None:
        """None unless it makes a model generate."""
        return wire_of(self.path) if self.method == "POST" else None

    @functools.cached_property
    def fields(self) -> Json | None:
        """None unless the body is a JSON object."""
        try:
            value = json.loads(self.body)
        except (ValueError, RecursionError):
            return None
        return value if isinstance(value, dict) else None

    @property
    def model(self) -> str:
        return model_and_stream(self.path, self.fields or {})[0]

    @property
    def stream(self) -> bool:
        return model_and_stream(self.path, self.fields or {})[1]

    @functools.cached_property
    def prompt(self) -> Prompt:
        """What is in no format that we know counts as one message."""
        try:
            if self.wire and self.fields:
                prompt = WIRES[self.wire].read_request(self.fields)
                names = [
                    *prompt.tools,
                    *(name for m in prompt.messages for name in (m.role, m.call_id or "")),
                ]
                if all(isinstance(name, str) for name in names):
                    return prompt
        except MALFORMED:
            pass
        return Prompt([Message("user", self.body.decode(errors="replace"))], {})
