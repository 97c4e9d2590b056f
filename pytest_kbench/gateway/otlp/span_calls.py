"""Reading model and tool calls from a span's attributes, by OpenInference's names or OpenTelemetry's GenAI ones."""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pytest_kbench.gateway.otlp.spans import Span
from pytest_kbench.records.outcome import ToolCall, Usage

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
    if isinstance(whole := _parsed(attributes.get(key)), list):
        return [_flat(item) for item in whole]
    items: dict[int, dict[str, Any]] = {}
    for name, value in attributes.items():
        index, _, rest = name.removeprefix(f"{key}.").partition(".")
        if name.startswith(f"{key}.") and re.fullmatch(r"[0-9]{1,9}", index):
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
