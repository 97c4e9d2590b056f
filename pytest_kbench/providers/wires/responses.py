"""OpenAI Responses."""

import json
from collections.abc import Iterator, Mapping

from pytest_kbench.providers.failures import error_in_reply
from pytest_kbench.providers.wires.shapes import (
    CUT,
    SYSTEM_ROLES,
    CompletionRequest,
    Json,
    Message,
    ModelReply,
    Prompt,
    as_openai_usage,
    chat_calls,
    given,
    halves,
    native_of,
    openai_usage,
    text_of,
    tool_call,
)
from pytest_kbench.records.outcome import ToolCall

HEADERS: Mapping[str, str] = {}
_MCP = "mcp__"
"""codex puts each MCP server's tools in a namespace, and two servers may use the same name."""
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def write_request(request: CompletionRequest) -> tuple[str, Json]:
    items: list[Json] = []
    for message in request.talk:
        text = text_of(message.get("content"))
        if message["role"] == "tool":
            items.append({"type": "function_call_output", "call_id": message["tool_call_id"], "output": text})
        elif native := native_of(message, "responses"):
            items += native
        else:
            items += [{"role": message["role"], "content": text}] if text else []
            items += map(_call_item, chat_calls(message))
    return "/responses", given(
        model=request.model,
        instructions=request.system,
        input=items,
        tools=[{"type": "function", "strict": False, **function} for function in request.functions],
        temperature=request.temperature,
        max_output_tokens=request.max_tokens,
        store=False,
        include=None if "include" in request.refused else ["reasoning.encrypted_content"],
        text=request.schema
        and {"format": {"type": "json_schema", "name": "reply", "strict": True, "schema": request.schema}},
    )


def read_request(body: Json) -> Prompt:
    messages = [Message("system", text_of(body["instructions"]))] if body.get("instructions") else []
    tools = list(body.get("tools") or ())
    items = body.get("input") or []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        kind = item.get("type") or "message"
        if kind == "additional_tools":  # where codex puts them for some models
            tools += item["tools"]
        elif kind == "message":
            role = "system" if item["role"] in SYSTEM_ROLES else item["role"]
            messages.append(Message(role, text_of(item.get("content"))))
        elif kind.endswith("_call_output"):
            output = item.get("output")
            as_text = isinstance(output, str) or kind in ("function_call_output", "custom_tool_call_output")
            text = text_of(output) if as_text else json.dumps(output)
            messages.append(Message("tool", text, call_id=item.get("call_id")))
        elif kind.endswith("_call"):
            messages.append(Message("assistant", calls=(_call_of(item),)))
    return Prompt(messages, dict(_named(tools)))


def write_reply(answer: ModelReply, id: str) -> tuple[Json, list[Json]]:
    part = {"type": "output_text", "text": answer.text, "annotations": []}
    items: list[Json] = [{"type": "message", "role": "assistant", "content": [part]}] if answer.text else []
    items += map(_call_item, answer.calls)
    items = [{**item, "id": f"item_{id}_{index}", "status": "completed"} for index, item in enumerate(items)]
    head = {"id": f"resp_{id}", "object": "response", "created_at": 0, "model": answer.model}
    usage = as_openai_usage(answer.usage, "input", "output")
    whole = {**head, "status": "completed", "output": items, "usage": usage}
    events: list[Json] = [
        {"type": "response.created", "response": {**head, "status": "in_progress", "output": []}}
    ]
    for index, item in enumerate(items):
        at = {"item_id": item["id"], "output_index": index}
        if item["type"] == "message":
            at["content_index"] = 0
            empty: Json = {"content": []}
            inner = [{"type": "response.content_part.added", **at, "part": {**part, "text": ""}}]
            inner += [{"type": "response.output_text.delta", **at, "delta": t} for t in halves(answer.text)]
        else:
            empty = {"arguments": ""}
            kind = "response.function_call_arguments.delta"
            inner = [{"type": kind, **at, "delta": piece} for piece in halves(item["arguments"])]
        events.append({"type": "response.output_item.added", "output_index": index, "item": item | empty})
        events += [*inner, {"type": "response.output_item.done", "output_index": index, "item": item}]
    events.append({"type": "response.completed", "response": whole})
    return whole, [{**event, "sequence_number": number} for number, event in enumerate(events)]


def read_reply(payloads: list[Json]) -> ModelReply:
    ends = (p["response"] if "type" in p else p for p in payloads if p.get("type") in (None, *_LAST_EVENTS))
    response = next(ends, {})
    # Some servers leave the output out of the last event.
    items = response.get("output") or [
        p["item"] for p in payloads if p.get("type") == "response.output_item.done"
    ]
    ended = "output" in response or "usage" in response or "id" in response
    thoughts = [item.get("content") or item.get("summary") for item in items if item["type"] == "reasoning"]
    reason = (response.get("incomplete_details") or {}).get("reason") or "max_output_tokens"
    return ModelReply(
        text="".join(text_of(item["content"]) for item in items if item["type"] == "message"),
        reasoning=text_of(thoughts),
        calls=[_call_of(item) for item in items if item["type"].endswith("_call")],
        usage=openai_usage(response.get("usage"), "input", "output"),
        model=response.get("model"),
        finish_reasons=[str(reason)] * (response.get("status") == "incomplete"),
        native=items if thoughts else None,
        failure=error_in_reply(response["error"]) if response.get("error") else None if ended else CUT,
    )


def _call_item(call: ToolCall) -> Json:
    namespace, _, name = call.name.rpartition(".") if call.name.startswith(_MCP) else ("", "", call.name)
    return {
        "type": "function_call",
        "call_id": call.id,
        "name": name,
        **({"namespace": namespace} if namespace else {}),
        "arguments": json.dumps(call.arguments),
    }


def _call_of(item: Json) -> ToolCall:
    arguments = next(
        (item[key] for key in ("arguments", "input", "action", "operation") if key in item), None
    )
    name = item.get("name") or item["type"].removesuffix("_call")
    if (item.get("namespace") or "").startswith(_MCP):
        name = f"{item['namespace']}.{name}"
    return tool_call(name, arguments, item.get("call_id") or item.get("id"))


def _named(tools: list[Json]) -> Iterator[tuple[str, Json]]:
    for tool in tools:
        if tool.get("type") == "namespace":
            prefix = f"{tool['name']}." if tool.get("name", "").startswith(_MCP) else ""
            yield from ((prefix + name, inner) for name, inner in _named(tool["tools"]))
        else:
            yield tool.get("name") or tool["type"], tool
