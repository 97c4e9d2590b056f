"""Anthropic Messages."""

import json
from collections.abc import Mapping
from typing import Any

from pytest_kbench.providers.wires.shapes import (
    CUT,
    CompletionRequest,
    Json,
    Message,
    ModelReply,
    Prompt,
    chat_calls,
    given,
    halves,
    native_of,
    text_of,
    tool_call,
)
from pytest_kbench.records.outcome import ToolCall, Usage

HEADERS: Mapping[str, str] = {"anthropic-version": "2023-06-01"}
_MAX_TOKENS = 16_384
"""This API has no default, and a model's thinking counts toward the limit."""
_COUNTS = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_THOUGHTS = ("thinking", "redacted_thinking")


def write_request(request: CompletionRequest) -> tuple[str, Json]:
    turns: list[Json] = []
    for message in request.talk:
        role, text = (
            "assistant" if message["role"] == "assistant" else "user",
            text_of(message.get("content")),
        )
        if message["role"] == "tool":
            blocks = [{"type": "tool_result", "tool_use_id": message["tool_call_id"], **given(content=text)}]
        else:
            blocks = list(native_of(message, "messages") or _blocks(text, chat_calls(message)))
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    if turns and request.tools:  # a loop will send all this again, and this API caches only when asked
        turns[-1]["content"][-1] = {**turns[-1]["content"][-1], "cache_control": {"type": "ephemeral"}}
    return "/v1/messages", given(
        model=request.model,
        system=request.system,
        messages=turns,
        tools=[
            given(
                name=function["name"],
                description=function.get("description"),
                input_schema=function["parameters"],
            )
            for function in request.functions
        ],
        temperature=request.temperature,
        max_tokens=request.max_tokens or _MAX_TOKENS,
        output_config=request.schema
        and {"format": {"type": "json_schema", "schema": _unbounded(request.schema)}},
    )


def _unbounded(schema: Any) -> Any:
    """This API refuses a schema that limits a length."""
    if not isinstance(schema, dict):
        return schema
    return {key: _unbounded(value) for key, value in schema.items() if key not in ("maxLength", "maxItems")}


def read_request(body: Json) -> Prompt:
    system = body.get("system") or []
    messages = [
        Message("system", text_of(part)) for part in (system if isinstance(system, list) else [system])
    ]
    for turn in body["messages"]:
        content = turn["content"]
        for block in content if isinstance(content, list) else [{"type": "text", "text": content}]:
            if block["type"] == "tool_result":
                text, failed = text_of(block.get("content")), bool(block.get("is_error"))
                messages.append(Message("tool", text, call_id=block["tool_use_id"], is_error=failed))
            elif block["type"].endswith("tool_use"):
                messages.append(Message("assistant", calls=(_call_of(block),)))
            elif block["type"] not in _THOUGHTS:
                messages.append(Message(turn["role"], text_of(block)))
    tools = {tool.get("name") or tool["type"]: tool for tool in body.get("tools") or ()}
    return Prompt(messages, tools)


def write_reply(answer: ModelReply, id: str) -> tuple[Json, list[Json]]:
    blocks, tokens = _blocks(answer.text, answer.calls), answer.usage
    read, written = tokens.cache_tokens or 0, tokens.cache_write_tokens or 0
    usage = {
        "input_tokens": (tokens.input_tokens or 0) - read - written,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
    }
    output = {
        "output_tokens": tokens.output_tokens,
        "output_tokens_details": {"thinking_tokens": tokens.reasoning_tokens or 0},
    }
    head = {"id": f"msg_{id}", "type": "message", "role": "assistant", "model": answer.model}
    stop = {"stop_reason": "tool_use" if answer.calls else "end_turn", "stop_sequence": None}
    opening: Json = {**head, "content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 1}}
    events: list[Json] = [{"type": "message_start", "message": opening}]
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            empty: Json = {"text": ""}
            deltas = [{"type": "text_delta", "text": piece} for piece in halves(block["text"])]
        else:
            empty = {"input": {}}
            deltas = [
                {"type": "input_json_delta", "partial_json": t} for t in halves(json.dumps(block["input"]))
            ]
        events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": stop, "usage": output}, {"type": "message_stop"}]
    return {**head, **stop, "content": blocks, "usage": usage | output}, events


def read_reply(payloads: list[Json]) -> ModelReply:
    message = payloads[0] if "content" in payloads[0] else _assembled(payloads)
    blocks, usage = message["content"], dict(message.get("usage") or {})
    for step in usage.get("iterations") or ():
        if step.get("type") == "compaction":  # billed, but not in the totals
            usage |= {key: (usage.get(key) or 0) + step[key] for key in _COUNTS if step.get(key)}
    # Thinking must go back unchanged, and in its place among the other blocks.
    said = [block for block in blocks if block["type"] != "text" or block["text"].strip()]
    read, written = usage.get("cache_read_input_tokens"), usage.get("cache_creation_input_tokens")
    fresh = usage.get("input_tokens")
    return ModelReply(
        text="".join(block["text"] for block in blocks if block["type"] == "text"),
        reasoning="\n".join(filter(None, (block.get("thinking") for block in blocks))),
        calls=[_call_of(block) for block in blocks if block["type"].endswith("tool_use")],
        usage=Usage(
            input_tokens=None if fresh is None else fresh + (read or 0) + (written or 0),
            output_tokens=usage.get("output_tokens"),
            cache_tokens=read,
            cache_write_tokens=written,
            reasoning_tokens=(usage.get("output_tokens_details") or {}).get("thinking_tokens"),
        ),
        hour_cache_tokens=int((usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0),
        model=message.get("model"),
        finish_reasons=[str(message["stop_reason"])] if message.get("stop_reason") else [],
        native=said if any(block["type"] in _THOUGHTS for block in blocks) else None,
        failure=None if message is payloads[0] or message.get("stop_reason") else CUT,
    )


def _assembled(events: list[Json]) -> Json:
    message: Json = {}
    usage: Json = {}
    blocks: dict[int, Json] = {}
    for event in events:
        kind = event.get("type")
        if kind == "message_start":
            message, usage = dict(event["message"]), dict(event["message"].get("usage") or {})
        elif kind == "content_block_start":
            blocks[event["index"]] = dict(event["content_block"])
        elif kind == "content_block_delta":
            block = blocks[event["index"]]
            for key in event["delta"].keys() & {"text", "thinking", "partial_json"}:
                block[key] = block.get(key, "") + event["delta"][key]
        elif kind == "message_delta":
            message |= event["delta"]
            usage |= given(**(event.get("usage") or {}))  # running totals, not increments
    return {**message, "content": list(blocks.values()), "usage": usage}


def _blocks(text: str, calls: Any) -> list[Json]:
    blocks: list[Json] = [{"type": "text", "text": text}] if text.strip() else []
    return blocks + [
        {"type": "tool_use", "id": c.id, "name": c.name, "input": dict(c.arguments)} for c in calls
    ]


def _call_of(block: Json) -> ToolCall:
    return tool_call(block["name"], block.get("partial_json") or block.get("input"), block.get("id"))
