"""What requests and replies come to, whichever wire format carries them."""

import contextlib
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_kbench.providers.access import Upstream
from pytest_kbench.providers.failures import ProviderFailure
from pytest_kbench.providers.forms import Meaning, forms_at
from pytest_kbench.records.outcome import ToolCall, Usage

Json = dict[str, Any]

NATIVE = "native"
"""The key of an assistant message that holds, by wire, what the provider wants back."""

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
"""What reading JSON of the wrong shape raises."""


@dataclass(frozen=True, slots=True)
class CompletionRequest:
    """What our client asks, in OpenAI's chat format."""

    upstream: Upstream
    model: str
    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]]
    temperature: float | None
    max_tokens: int | None
    schema: Json | None = None
    """Of the JSON that the reply must be."""
    refused: frozenset[str] = frozenset()
    """The fields that the server has said it does not take."""

    @property
    def system(self) -> str:
        return "\n\n".join(text_of(m.get("content")) for m in self.messages if m["role"] in SYSTEM_ROLES)

    @property
    def talk(self) -> list[Mapping[str, Any]]:
        """Anthropic and Gemini refuse a blank user's turn, and also a talk that ends with the model's."""
        return [
            {**m, "content": "(empty)"}
            if m["role"] == "user" and not text_of(m.get("content")).strip()
            else m
            for m in self.messages
            if m["role"] not in SYSTEM_ROLES
        ]

    @property
    def functions(self) -> list[Json]:
        return [{"parameters": {"type": "object", "properties": {}}, **t["function"]} for t in self.tools]


SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    """`system`, `user`, `assistant` or `tool`."""
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None
    tool_name: str | None = None
    is_error: bool = False


@dataclass(frozen=True, slots=True)
class Prompt:
    """A request, as read from the wire."""

    messages: Sequence[Message]
    tools: Mapping[str, Json]
    """Each definition, by the tool's name."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelReply:
    """A reply, streamed or not."""

    text: str = ""
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()
    usage: Usage = field(default_factory=Usage)
    hour_cache_tokens: int = 0
    """The part of the cache writes that is kept for an hour, at a higher price."""
    model: str | None = None
    finish_reasons: Sequence[str] = ()
    """In the server's words, after those of the server behind it."""
    stopped_by: Meaning | None = None
    """What they mean, if the model did not come to its own end."""
    native: Any = None
    failure: ProviderFailure | None = None


CUT = ProviderFailure("cut_stream", "the reply stopped before its end", passing=True)


def text_of(content: Any) -> str:
    """The text of a string or of a list of parts. An image or a file stands there as its digest."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(text_of, content)))
    if not isinstance(content, dict):
        return "" if content is None else str(content)
    if isinstance(text := content.get("text", content.get("refusal")), str):
        return text
    data = json.dumps(
        {key: value for key, value in content.items() if key != "cache_control"}, sort_keys=True
    )
    return f"[{content.get('type', 'data')} {hashlib.sha256(data.encode()).hexdigest()[:6]}]"


def split_reasoning(text: str, *, may_be_open: bool) -> tuple[str, str]:
    """The reasoning that `text` starts with, and the rest. A chat template may have opened the tag itself."""
    start = text.lstrip()
    for form in forms_at("tag"):
        opening, closing = form.pattern.split()
        thought, closed, rest = start.removeprefix(opening).partition(closing)
        if start.startswith(opening) or (closed and may_be_open and not _speaks_of_tags(thought, opening)):
            return thought.strip(), rest.lstrip()
    return "", text


def _speaks_of_tags(before: str, opening: str) -> bool:
    """Whether the closing tag that follows is part of an answer: in JSON, code, quotes or a sentence."""
    in_code = before.count("`") % 2 == 1
    return (
        in_code
        or opening in before
        or bool(re.match(r"[{\[]\s*[\"{]", before))
        or before.endswith((" ", '"', "'"))
    )


def tool_call(name: Any, arguments: Any, id: Any) -> ToolCall:
    parsed = arguments or {}
    if isinstance(parsed, str):
        with contextlib.suppress(ValueError, RecursionError):
            parsed = json.loads(parsed)
    return ToolCall(
        str(name or ""), parsed if isinstance(parsed, dict) else {"raw": arguments}, id and str(id)
    )


def chat_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}


def chat_calls(message: Mapping[str, Any]) -> tuple[ToolCall, ...]:
    """The tool calls of a message in chat format."""
    calls = []
    for call in message.get("tool_calls") or ():
        function = call.get("function") or call["custom"]
        calls.append(
            tool_call(function.get("name"), function.get("arguments", function.get("input")), call.get("id"))
        )
    if legacy := message.get("function_call"):
        calls.append(tool_call(legacy.get("name"), legacy.get("arguments"), None))
    return tuple(calls)


def native_of(message: Mapping[str, Any], wire: str) -> Any:
    return (message.get(NATIVE) or {}).get(wire)


def up_to_first_call(native: Any) -> Any:
    """What a provider wants back of a reply whose later tool calls are dropped."""
    if isinstance(native, dict):
        return native | given(tool_calls=native.get("tool_calls", [])[:1])
    calls = ("functionCall" in part or part.get("type") in ("tool_use", "function_call") for part in native)
    return native[: next((index + 1 for index, is_call in enumerate(calls) if is_call), None)]


def given(**fields: Any) -> Json:
    """The fields that have a value."""
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}


def halves(text: str) -> list[str]:
    """`text` in pieces, as a stream would bring it."""
    return list(filter(None, (text[: len(text) // 2], text[len(text) // 2 :])))


def openai_usage(usage: Json | None, taken: str, made: str) -> Usage:
    """Both OpenAI APIs count alike, under different names."""
    usage = usage or {}
    input_tokens, output_tokens = usage.get(f"{taken}_tokens"), usage.get(f"{made}_tokens")
    if input_tokens and output_tokens is not None:
        # Some compatible servers have reasoning in the total alone.
        output_tokens = max(output_tokens, (usage.get("total_tokens") or 0) - input_tokens)
    counts: Json = {}
    for form in forms_at("usage"):
        group, _, key = form.pattern.format(input=taken, output=made).rpartition(".")
        count = ((usage.get(group) or {}) if group else usage).get(key)
        if count is not None and not counts.get(form.meaning):
            counts[form.meaning] = count
    return Usage(input_tokens=input_tokens, output_tokens=output_tokens, **counts)


def as_openai_usage(usage: Usage, taken: str, made: str) -> Json:
    return {
        f"{taken}_tokens": usage.input_tokens,
        f"{made}_tokens": usage.output_tokens,
        "total_tokens": (usage.input_tokens or 0) + (usage.output_tokens or 0),
        f"{taken}_tokens_details": {"cached_tokens": usage.cache_tokens or 0},
        f"{made}_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
    }
