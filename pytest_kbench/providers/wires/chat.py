"""OpenAI Chat Completions, which most other servers speak too."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from pytest_kbench.providers.wires.shapes import (
    CUT,
    NATIVE,
    SYSTEM_ROLES,
    CompletionRequest,
    Json,
    Message,
    ModelReply,
    Prompt,
    as_openai_usage,
    chat_call,
    chat_calls,
    given,
    halves,
    native_of,
    openai_usage,
    text_of,
)

HEADERS: Mapping[str, str] = {}
_WANTED_BACK = ("reasoning_content", "reasoning_details")


def write_request(request: CompletionRequest) -> tuple[str, Json]:
    provider = request.upstream.provider.name
    body = given(
        model=request.model,
        messages=[
            {key: value for key, value in message.items() if key != NATIVE}
            | (native_of(message, "chat") or {})
            for message in request.messages
        ],
        tools=list(request.tools),
        temperature=request.temperature,
        reasoning_split=provider == "minimax" or None,
        **{"max_completion_tokens" if provider == "openai" else "max_tokens": request.max_tokens},
    )
    return "/chat/completions", body


def read_request(body: Json) -> Prompt:
    roles = {"function": "tool"} | dict.fromkeys(SYSTEM_ROLES, "system")
    messages = [
        Message(
            roles.get(message["role"], message["role"]),
            text_of(message.get("content")),
            chat_calls(message),
            message.get("tool_call_id"),
            message.get("name"),
        )
        for message in body["messages"]
    ]
    tools = [tool.get(tool.get("type", "function"), tool) for tool in body.get("tools") or ()]
    return Prompt(messages, {t.get("name") or t["type"]: t for t in (*tools, *(body.get("functions") or ()))})


def write_reply(answer: ModelReply, id: str) -> tuple[Json, list[Json]]:
    calls = [chat_call(call) for call in answer.calls]
    finish = "tool_calls" if calls else "stop"
    usage = as_openai_usage(answer.usage, "prompt", "completion")
    head = {"id": f"chatcmpl-{id}", "created": 0, "model": answer.model}
    message = {"role": "assistant", "content": answer.text or None, **given(tool_calls=calls)}
    choice = {"index": 0, "message": message, "finish_reason": finish}
    deltas: list[Json] = [
        {"role": "assistant", "content": ""},
        *({"content": t} for t in halves(answer.text)),
    ]
    for index, call in enumerate(calls):
        opening = {**call, "index": index, "function": {**call["function"], "arguments": ""}}
        rest = [{"index": index, "function": {"arguments": t}} for t in halves(call["function"]["arguments"])]
        deltas += [{"tool_calls": [part]} for part in (opening, *rest)]
    choices: list[Json] = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": finish})
    chunk = {**head, "object": "chat.completion.chunk"}
    events = [*({**chunk, "choices": [one]} for one in choices), {**chunk, "choices": [], "usage": usage}]
    return {**head, "object": "chat.completion", "choices": [choice], "usage": usage}, events


def read_reply(payloads: list[Json]) -> ModelReply:
    text, finish, whole = "", None, None
    calls: defaultdict[Any, Json] = defaultdict(lambda: {"function": {"name": "", "arguments": ""}})
    latest = None
    for choice in (c for payload in payloads for c in payload.get("choices") or () if not c.get("index")):
        finish = choice.get("finish_reason") or finish
        if "delta" not in choice:
            whole = choice.get("message")  # a content filter's notes come with neither
        delta = choice.get("delta") or {}
        text += text_of(delta.get("content") or delta.get("refusal"))
        legacy = [{"index": 0, "function": delta["function_call"]}] if delta.get("function_call") else ()
        for part in delta.get("tool_calls") or legacy:
            function = part.get("function") or part.get("custom") or {}
            latest = part.get("index", part.get("id") or latest)  # some servers number nothing
            if function.get("name") and part.get("id") and part["id"] != calls[latest].get("id", part["id"]):
                calls[object()] = calls.pop(latest)  # and some give every call the same number
            call = calls[latest]
            call |= given(id=part.get("id"))
            call["function"]["name"] = function.get("name") or call["function"]["name"]
            call["function"]["arguments"] += function.get("arguments") or function.get("input") or ""
    message = whole or {"content": text, "tool_calls": list(calls.values())}
    native = {key: message[key] for key in _WANTED_BACK if message.get(key)}
    if any(
        "extra_content" in call for call in message.get("tool_calls") or ()
    ):  # Gemini's thought signatures
        native["tool_calls"] = message["tool_calls"]
    usage = next((payload["usage"] for payload in reversed(payloads) if payload.get("usage")), None)
    return ModelReply(
        text=text_of(message.get("content") or message.get("refusal")),
        calls=chat_calls(message),
        usage=openai_usage(usage, "prompt", "completion"),
        model=payloads[-1].get("model"),
        truncated=finish == "length",
        native=native,
        failure=None if whole or finish else CUT,
    )
