"""OpenAI Chat Completions, which most other servers speak too, and Ollama's own variant of it."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

from pytest_kbench.providers.failures import error_in_reply
from pytest_kbench.providers.forms import forms_at, meaning_of
from pytest_kbench.providers.wires.shapes import (
    CUT,
    MALFORMED,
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
    split_reasoning,
    text_of,
)

HEADERS: Mapping[str, str] = {}


def write_request(request: CompletionRequest) -> tuple[str, Json]:
    provider = request.upstream.provider.name
    has_new_name = provider in ("openai", "azure") and "max_completion_tokens" not in request.refused
    schema = {"name": "reply", "strict": True, "schema": request.schema}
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
        response_format=request.schema and {"type": "json_schema", "json_schema": schema},
        **{"max_completion_tokens" if has_new_name else "max_tokens": request.max_tokens},
    )
    if version := request.upstream.azure_version:
        return (
            f"/deployments/{quote(request.model, safe='')}/chat/completions?api-version={quote(version)}",
            body,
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
            message.get("name") or message.get("tool_name"),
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
    payloads = [_from_ollama(payload) if "done" in payload else payload for payload in payloads]
    choices = [c for payload in payloads for c in payload.get("choices") or () if not c.get("index")]
    # A content filter's notes come with neither a message nor a delta.
    whole = next((c["message"] for c in choices if c.get("message") and not c.get("delta")), None)
    pieces = [whole] if whole else [choice.get("delta") or {} for choice in choices]
    message = whole or {"tool_calls": _joined_calls(pieces)}
    contents = [_without_thinking(piece.get("content") or piece.get("refusal")) for piece in pieces]
    text = "".join(said for said, _ in contents)
    fields = [form.pattern for form in forms_at("field")]
    thoughts = ("".join(_thought(piece.get(field)) for piece in pieces) for field in fields)
    native = {key: message[key] for key in fields if message.get(key)}
    if whole and (
        any(thought for _, thought in contents) or split_reasoning(text, may_be_open=True)[1] != text
    ):
        native["content"] = whole.get("content")  # some models work worse without their earlier thinking
    if any("extra_content" in call for call in message.get("tool_calls") or ()):
        native["tool_calls"] = message["tool_calls"]  # with Gemini's thought signatures
    reasons = [str(reason) for choice in choices for reason in _finish_reasons(choice) if reason]
    error = next((choice["error"] for choice in choices if choice.get("error")), None)
    if error and meaning_of({"finish": reasons}) != "malformed_tool_call":
        return ModelReply(failure=error_in_reply(error))
    usage = next((payload["usage"] for payload in reversed(payloads) if payload.get("usage")), None)
    return ModelReply(
        text=text,
        reasoning=next(filter(None, thoughts), "".join(thought for _, thought in contents)),
        calls=chat_calls(message),
        usage=openai_usage(usage, "prompt", "completion"),
        model=payloads[-1].get("model"),
        finish_reasons=reasons,
        native=native,
        failure=None if whole or reasons else CUT,
    )


def _from_ollama(line: Json) -> Json:
    """One of `/api/chat` or `/api/generate`, as a chunk."""
    said = line.get("message") or {"content": line.get("response"), "thinking": line.get("thinking")}
    delta = {**said, "reasoning": said.get("thinking")}
    finish = (line.get("done_reason") or "stop") if line["done"] else None
    usage = given(prompt_tokens=line.get("prompt_eval_count"), completion_tokens=line.get("eval_count"))
    return {
        "model": line.get("model"),
        "choices": [{"delta": delta, "finish_reason": finish}],
        "usage": usage,
    }


def _finish_reasons(choice: Json) -> list[Any]:
    """LiteLLM says `stop` even of an error, and keeps the real reason beside it."""
    holders = (choice, choice.get("provider_specific_fields") or {})
    return [*(holder.get("native_finish_reason") for holder in holders), choice.get("finish_reason")]


def _without_thinking(content: Any) -> tuple[str, str]:
    """The text of a message's content, and that of its thinking parts."""
    parts = content if isinstance(content, list) else [content]
    thinking = [part for part in parts if isinstance(part, dict) and part.get("type") == "thinking"]
    said = text_of([part for part in parts if part not in thinking])
    return said, "".join(_thought(part.get("thinking")) for part in thinking)


def _thought(value: Any) -> str:
    """Encrypted reasoning has no text."""
    if isinstance(value, list):
        return "".join(map(_thought, value))
    if isinstance(value, dict):
        return _thought(value.get("text") or value.get("summary"))
    return value if isinstance(value, str) else ""


def _joined_calls(deltas: Iterable[Json]) -> list[Json]:
    """Only a name reliably starts a call: an index may be absent, repeat or drift, and so may an id."""
    calls: list[Json] = []
    for delta in deltas:
        legacy = [{"function": delta["function_call"]}] if delta.get("function_call") else ()
        for part in delta.get("tool_calls") or legacy:
            function = part.get("function") or part.get("custom") or {}
            name, arguments = function.get("name"), function.get("arguments") or function.get("input") or ""
            index, id = (
                part.get("index"),
                None if part.get("id") == "null" else part.get("id"),
            )  # Mistral's none
            same_id = [call for call in calls if id and call["id"] == id]
            same_index = [call for call in same_id or calls if call["index"] == index]
            call = (same_index or same_id or calls or [{}])[-1]
            if not name and call and _is_whole(call):
                call = calls[-1]
            if not call or _is_another(call, name, id, index):
                calls.append(call := {"id": None, "index": index, "function": {"name": "", "arguments": ""}})
            call["id"] = call["id"] or id
            call["function"]["name"] = name or call["function"]["name"]
            call["function"]["arguments"] += (
                arguments if isinstance(arguments, str) else json.dumps(arguments)
            )
    # A last part that only repeats the name and the id is no call.
    return [
        call
        for at, call in enumerate(calls)
        if call["function"]["arguments"] or not any(_label(call) == _label(other) for other in calls[:at])
    ]


def _label(call: Json) -> tuple[Any, ...]:
    return call["id"], call["index"], call["function"]["name"]


def _is_another(call: Json, name: str | None, id: str | None, index: Any) -> bool:
    """Some servers repeat the name in every part of one call."""
    other_id = id and call["id"] not in (None, id)
    if not name:
        return bool(other_id and index != call["index"])
    moved = index != call["index"] and not (id and id == call["id"])
    return bool(other_id or moved or call["function"]["name"] not in ("", name) or _is_whole(call))


def _is_whole(call: Json) -> bool:
    arguments = call["function"]["arguments"]
    with contextlib.suppress(*MALFORMED):
        return arguments.rstrip().endswith("}") and isinstance(json.loads(arguments), dict)
    return False
