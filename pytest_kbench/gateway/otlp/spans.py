"""OpenTelemetry spans, and kensa's file of them."""

import contextlib
import json
import math
import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from pytest_kbench.providers.wires.shapes import Message
from pytest_kbench.records.outcome import ToolCall, TraceEvent, Usage

_LAST_SECOND = 1e11
"""The year 5138. A larger epoch time is in milli-, micro- or nanoseconds."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Span:
    name: str
    id: str
    parent_id: str
    start: float
    """Seconds since the epoch."""
    end: float
    failed: bool
    attributes: Mapping[str, Any]


def read_span_file(text: str) -> list[Span]:
    """One span on each line. A `ValueError` names the first line that is none."""
    spans = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                spans.append(plain_span(json.loads(line)))
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
            why = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"line {number} is not a span ({why})") from error
    return spans


def epoch_seconds(time: Any) -> float:
    """From ISO text, or from seconds, milliseconds, microseconds or nanoseconds."""
    try:
        seconds = float(time)
    except ValueError:
        moment = datetime.fromisoformat(time)
        seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    for _ in range(3):
        seconds = seconds / 1000 if seconds > _LAST_SECOND else seconds
    if not 0 <= seconds <= _LAST_SECOND:
        raise ValueError(f"{time!r} is not a time")
    return seconds


def interval_of(event: TraceEvent) -> tuple[float, float]:
    """The start and the end of an event, in seconds since the epoch."""
    try:
        start = epoch_seconds(event.ts)
        return start, start + float((event.extra or {}).get("latencyMs") or 0) / 1000
    except (TypeError, ValueError):  # an adapter's own trace may hold anything
        return 0.0, 0.0


def plain_span(fields: Mapping[str, Any]) -> Span:
    """As kensa writes one, or the OpenTelemetry SDK's console exporter."""
    status = fields.get("status") or ""
    start = epoch_seconds(fields["start_time"])
    is_stored = "attributes" not in fields and "kind" in fields
    return Span(
        name=str(fields.get("name") or ""),
        id=str(fields.get("span_id") or ""),
        parent_id=str(fields.get("parent_span_id") or ""),
        start=start,
        end=max(start, epoch_seconds(fields.get("end_time") or start)),
        failed=str(status.get("status_code") if isinstance(status, dict) else status).lower() == "error",
        attributes=_stored_attributes(fields) if is_stored else {**(fields.get("attributes") or {})},
    )


def _stored_attributes(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of a span as kensa keeps it under `.kensa/traces`."""
    attributes = {
        "openinference.span.kind": fields["kind"],
        "llm.model_name": fields.get("model"),
        "llm.provider": fields.get("provider"),
        "llm.input_messages": (fields.get("input") or {}).get("messages"),
        "input.value": (fields.get("input") or {}).get("value"),
        "llm.output_messages": (fields.get("output") or {}).get("messages"),
        "output.value": (fields.get("output") or {}).get("value"),
        **{f"llm.token_count.{name}": count for name, count in (fields.get("tokens") or {}).items()},
        **{f"llm.cost.{name}": usd for name, usd in (fields.get("cost") or {}).items()},
    }
    for index, tool in enumerate(fields.get("tools") or ()):
        call = f"llm.tool_calls.{index}.tool_call.function"
        attributes |= {f"{call}.name": tool["name"], f"{call}.arguments": tool.get("args")}
        attributes |= {"tool.name": tool["name"], "tool.parameters": tool.get("args")}
    return attributes


_STATUS_ERROR = 2
_FIXED_SIZES = {1: 8, 5: 4}


def read_export(body: bytes, *, is_json: bool) -> list[Span]:
    """A `ValueError` if it is not an `ExportTraceServiceRequest`."""
    try:
        return list(_json_spans(json.loads(body)) if is_json else _protobuf_spans(body))
    except (TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, struct.error) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from error


def _json_spans(export: Mapping[str, Any]) -> Iterator[Span]:
    for resource in export.get("resourceSpans") or ():
        for scope in resource.get("scopeSpans") or ():
            yield from map(otlp_span, scope.get("spans") or ())


def otlp_span(span: Mapping[str, Any]) -> Span:
    """In OTLP's JSON. Some instrumentors put a call's messages in an event of its span."""
    events = (event for event in span.get("events") or () if str(event.get("name")).startswith("gen_ai."))
    pairs = [pair for owner in (*events, span) for pair in owner.get("attributes") or ()]
    return Span(
        name=str(span.get("name") or ""),
        id=str(span.get("spanId") or "").lower(),
        parent_id=str(span.get("parentSpanId") or "").lower(),
        start=epoch_seconds(span.get("startTimeUnixNano") or 0),
        end=epoch_seconds(span.get("endTimeUnixNano") or 0),
        failed=(span.get("status") or {}).get("code") in (_STATUS_ERROR, "STATUS_CODE_ERROR"),
        attributes=_json_pairs(pairs),
    )


def _json_pairs(pairs: Any) -> dict[str, Any]:
    return {str(pair["key"]): _json_value(pair.get("value")) for pair in pairs or ()}


def _json_value(value: Mapping[str, Any] | None) -> Any:
    kind, content = next(iter((value or {"": None}).items()))
    if kind == "arrayValue":
        return [_json_value(item) for item in content.get("values") or ()]
    if kind == "kvlistValue":
        return _json_pairs(content.get("values"))
    return int(content) if kind == "intValue" else content


def _protobuf_spans(export: bytes) -> Iterator[Span]:
    for resource in _fields(export)[1]:
        for scope in _fields(resource)[2]:
            for span in map(_fields, _fields(scope)[2]):
                yield Span(
                    name=_last(span[5]).decode(errors="replace"),
                    id=_last(span[2]).hex(),
                    parent_id=_last(span[4]).hex(),
                    start=int.from_bytes(_last(span[7])[:8], "little") / 1e9,
                    end=int.from_bytes(_last(span[8])[:8], "little") / 1e9,
                    failed=_STATUS_ERROR in _fields(_last(span[15]))[3],
                    attributes=_protobuf_pairs(span[9]),
                )


def _protobuf_pairs(pairs: list[bytes]) -> dict[str, Any]:
    return {_last(p[1]).decode(errors="replace"): _protobuf_value(_last(p[2])) for p in map(_fields, pairs)}


def _protobuf_value(value: bytes) -> Any:
    match next(iter(_fields(value).items()), None):
        case 1 | 7, [*_, text]:
            return text.decode(errors="replace")
        case 2, [*_, flag]:
            return bool(flag)
        case 3, [*_, number]:
            return number - 2**64 if number >= 2**63 else number
        case 4, [*_, double]:
            return struct.unpack("<d", double)[0]
        case 5, [*_, array]:
            return [_protobuf_value(item) for item in _fields(array)[1]]
        case 6, [*_, pairs]:
            return _protobuf_pairs(_fields(pairs)[1])
    return None


def _last(values: list[bytes]) -> bytes:
    return values[-1] if values else b""


def _fields(message: bytes) -> defaultdict[int, list[Any]]:
    """The values of each field number: an int for a varint, else bytes."""
    fields: defaultdict[int, list[Any]] = defaultdict(list)
    position = 0
    while position < len(message):
        key, position = _varint(message, position)
        number, wire_type = divmod(key, 8)
        if wire_type == 0:
            value, position = _varint(message, position)
            fields[number].append(value)
            continue
        size, position = _varint(message, position) if wire_type == 2 else (_FIXED_SIZES[wire_type], position)
        if position + size > len(message):
            raise ValueError("the message is cut short")
        fields[number].append(message[position : position + size])
        position += size
    return fields


def _varint(message: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("a number does not end")


Attributes = Mapping[str, Any]

_MODEL_OPERATIONS = ("chat", "text_completion", "generate_content", "completion")
_TOKENS = {
    "input_tokens": "llm.token_count.prompt gen_ai.usage.input_tokens gen_ai.usage.prompt_tokens",
    "output_tokens": "llm.token_count.completion gen_ai.usage.output_tokens gen_ai.usage.completion_tokens",
    "cache_tokens": "llm.token_count.prompt_details.cache_read llm.token_count.cache_read "
    "gen_ai.usage.cache_read.input_tokens gen_ai.usage.cache_read_input_tokens",
    "cache_write_tokens": "llm.token_count.prompt_details.cache_write gen_ai.usage.cache_creation.input_tokens "
    "gen_ai.usage.cache_creation_input_tokens",
    "reasoning_tokens": "llm.token_count.completion_details.reasoning gen_ai.usage.reasoning.output_tokens",
}


def kind_of(span: Span) -> Literal["model", "tool", "other"]:
    declared = str(span.attributes.get("openinference.span.kind") or "").upper()
    operation = _first(span.attributes, "gen_ai.operation.name llm.request.type")
    if declared == "LLM" or (not declared and operation in _MODEL_OPERATIONS):
        return "model"
    return "tool" if declared == "TOOL" or (not declared and operation == "execute_tool") else "other"


def model_of(span: Span) -> tuple[str, str]:
    """The provider and the model's name, each perhaps empty."""
    provider = _first(span.attributes, "llm.provider gen_ai.provider.name gen_ai.system llm.system")
    name = _first(span.attributes, "llm.model_name gen_ai.response.model gen_ai.request.model")
    return str(provider or "").lower(), str(name or "")


def usage_of(span: Span) -> Usage:
    """With the cost only if the span declares one."""
    attributes = span.attributes
    amounts = {name: _amount(_first(attributes, keys)) for name, keys in _TOKENS.items()}
    tokens: dict[str, Any] = {name: int(amount) for name, amount in amounts.items() if amount is not None}
    cost = _amount(attributes.get("llm.cost.total"))
    prompt, completion = (_amount(attributes.get(f"llm.cost.{part}")) for part in ("prompt", "completion"))
    if cost is None and prompt is not None and completion is not None:
        cost = prompt + completion
    return Usage(**tokens, cost_usd=cost, source="spans")


def reply_of(span: Span) -> tuple[str, list[ToolCall]]:
    """A model's text, and the tool calls that it asked for."""
    attributes = span.attributes
    messages = [
        *_listed(attributes, "llm.output_messages"),
        *_listed(attributes, "gen_ai.output.messages"),
        *_listed(attributes, "gen_ai.completion"),
    ]
    if not messages and (raw := attributes.get("output.value")) is not None:
        body = _flat(_parsed(raw))
        messages = _listed(body, "choices")[:1] or ([body] if _listed(body, "content") else [])
        messages = messages or [{"content": _text(raw)}]
    messages = [{key.removeprefix("message."): value for key, value in one.items()} for one in messages]
    calls = [call for message in messages for call in _asked(message)]
    texts = [text for message in messages if (text := _said(message))]
    return "\n".join(texts), calls or list(map(_call, _listed(attributes, "llm.tool_calls")))


ATTACHMENT = "\ufffc"
"""Stands in a message's text for an image or a file."""
_MEDIA = (
    "image",
    "image_url",
    "input_image",
    "audio",
    "input_audio",
    "file",
    "input_file",
    "document",
    "blob",
    "uri",
)
_ROLES = {"human": "user", "ai": "assistant", "model": "assistant"}
_INPUT_KEYS = "messages input question query prompt message"


def request_of(span: Span) -> list[Message]:
    """What a model or an agent was given. Empty for any other span, and where content was not recorded."""
    attributes = span.attributes
    kind = str(_first(attributes, "openinference.span.kind gen_ai.operation.name")).upper()
    if kind_of(span) != "model" and kind not in ("AGENT", "CHAIN", "INVOKE_AGENT", "INVOKE_WORKFLOW"):
        return []
    for key in ("llm.input_messages", "gen_ai.input.messages", "gen_ai.prompt"):
        if listed := _listed(attributes, key):
            return messages_in(listed)
    raw = _first(attributes, "input.value gen_ai.prompt")
    given = parsed if isinstance(parsed := _parsed(raw), dict | list) else raw
    given = _first(given, _INPUT_KEYS) if isinstance(given, dict) else given
    if isinstance(given, str):
        return [Message("user", given)]
    messages = messages_in(given if isinstance(given, list) else ())
    return messages if all(message.role for message in messages) else []


def messages_in(listed: Iterable[Any]) -> list[Message]:
    """In OpenAI's or Anthropic's chat format, or in that of either convention for spans."""
    messages = []
    for item in listed:
        fields = {key.removeprefix("message."): value for key, value in _flat(item).items()}
        role = str(_first(fields, "role type") or "").strip().lower()
        has_media = any(_first(part, "type message_content.type") in _MEDIA for part in _parts(fields))
        text = _said(fields) + ATTACHMENT * (has_media and role == "user")
        messages.append(Message(_ROLES.get(role, role), text, tuple(_asked(fields))))
    return messages


def tool_of(span: Span) -> ToolCall:
    attributes = span.attributes
    # Most instrumentors put the tool's schema in `tool.parameters`; kensa's span file has the arguments there.
    given = _parsed(attributes.get("tool.parameters"))
    if given is None or _is_schema(given):
        given = _first(attributes, "gen_ai.tool.call.arguments input.value")
    result = _first(attributes, "gen_ai.tool.call.result output.value")
    call_id = _first(attributes, "gen_ai.tool.call.id tool_call.id tool.id")
    return ToolCall(
        str(_first(attributes, "tool.name gen_ai.tool.name") or span.name.removeprefix("execute_tool ")),
        _arguments(given),
        str(call_id) if call_id else None,
        None if result is None else _text(result),
    )


def _said(message: Attributes) -> str:
    if isinstance(content := message.get("content"), str):
        return content
    texts = (
        _first(part, "text content message_content.text")
        for part in _parts(message)
        if _first(part, "type message_content.type") in ("text", None)
    )
    return "".join(text for text in texts if isinstance(text, str))


def _asked(message: Attributes) -> Iterator[ToolCall]:
    parts = [part for part in _parts(message) if part.get("type") in ("tool_call", "tool_use")]
    return map(_call, _listed(message, "tool_calls") or parts)


def _parts(message: Attributes) -> list[Attributes]:
    return [part for key in ("content", "contents", "parts") for part in _listed(message, key)]


def _call(fields: Attributes) -> ToolCall:
    plain = {re.sub(r"^(tool_call\.)?(function\.)?", "", key): value for key, value in fields.items()}
    call_id = plain.get("id")
    arguments = _arguments(_first(plain, "arguments input args"))
    return ToolCall(str(plain.get("name") or ""), arguments, str(call_id) if call_id else None)


def _listed(attributes: Attributes, key: str) -> list[Attributes]:
    """The list at `key`, whether it is given whole, as JSON, or spread over `key.0.name` attributes."""
    whole, prefix = attributes.get(key), f"{key}."
    if isinstance(whole, str) and whole.lstrip().startswith("["):
        whole = _parsed(whole)
    if isinstance(whole, list):
        return [_flat(item) for item in whole]
    items: dict[int, dict[str, Any]] = {}
    for name, value in attributes.items():
        if name.startswith(prefix):
            index, _, rest = name.removeprefix(prefix).partition(".")
            if re.fullmatch(r"[0-9]{1,9}", index):
                items.setdefault(int(index), {})[rest] = value
    return [item for _, item in sorted(items.items())]


def _flat(value: Any) -> dict[str, Any]:
    """A mapping with its usual wrappers written as dotted keys, as attributes have them."""
    flat: dict[str, Any] = {}
    for key, item in value.items() if isinstance(value, dict) else ():
        if key in ("message", "tool_call", "function", "message_content") and isinstance(item, dict):
            flat |= {f"{key}.{inner}": content for inner, content in _flat(item).items()}
        else:
            flat[key] = item
    return flat


def _first(attributes: Attributes, keys: str) -> Any:
    return next((value for key in keys.split() if (value := attributes.get(key)) is not None), None)


def _parsed(value: Any) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _amount(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return amount if 0 <= (amount := float(value)) < math.inf else None
    return None


def _arguments(value: Any) -> dict[str, Any]:
    if isinstance(parsed := _parsed(value), dict):
        return parsed
    return {} if value in (None, "") else {"raw": value}


def _is_schema(value: Any) -> bool:
    if not isinstance(value, dict) or not value:
        return False
    by_name = all(
        isinstance(item, dict) and {"type", "description"} <= item.keys() for item in value.values()
    )
    return by_name or (value.get("type") == "object" and isinstance(value.get("properties"), dict))
