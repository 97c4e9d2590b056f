"""Gemini's generateContent."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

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

HEADERS: Mapping[str, str] = {}
_NO_SIGNATURE = "skip_thought_signature_validator"
"""Google's word for a call whose signature is not at hand. Gemini 3 refuses a call with none."""


def write_request(request: CompletionRequest) -> tuple[str, Json]:
    contents: list[Json] = []
    names: dict[str | None, str] = {}
    own_ids: set[str | None] = set()
    for message in request.talk:
        role, text = "model" if message["role"] == "assistant" else "user", text_of(message.get("content"))
        calls = chat_calls(message)
        names |= {call.id: call.name for call in calls}
        if message["role"] == "tool":
            id = message["tool_call_id"]
            result = {"name": names.get(id) or message.get("name"), "response": {"output": text}}
            parts: list[Json] = [{"functionResponse": result | ({"id": id} if id in own_ids else {})}]
        elif parts := list(native_of(message, "gemini") or ()):
            own_ids |= {part["functionCall"].get("id") for part in parts if "functionCall" in part}
        else:
            parts = [{"text": text}] if text else []
            parts += [{**_call_part(call), "thoughtSignature": _NO_SIGNATURE} for call in calls]
        if contents and contents[-1]["role"] == role:
            contents[-1]["parts"] += parts
        elif parts:
            contents.append({"role": role, "parts": parts})
    declarations = [
        given(name=f["name"], description=f.get("description"), parametersJsonSchema=f["parameters"])
        for f in request.functions
    ]
    model = quote(request.model.removeprefix("models/"))
    return f"/{request.upstream.gemini_version}/models/{model}:generateContent", given(
        systemInstruction=request.system and {"parts": [{"text": request.system}]},
        contents=contents,
        tools=declarations and [{"functionDeclarations": declarations}],
        generationConfig=given(
            temperature=request.temperature,
            maxOutputTokens=request.max_tokens,
            responseMimeType=request.schema and "application/json",
            responseJsonSchema=request.schema,
        ),
    )


def read_request(body: Json) -> Prompt:
    system = _either(body, "systemInstruction", "system_instruction")
    messages = [Message("system", text_of(system["parts"]))] if system else []
    for content in _listed(body["contents"]):
        role = "assistant" if content.get("role") == "model" else "user"
        for part in _listed(content.get("parts")):
            if call := _either(part, "functionCall", "function_call"):
                messages.append(Message("assistant", calls=(_call_of(call),)))
            elif result := _either(part, "functionResponse", "function_response"):
                messages.append(_result_of(result))
            elif not part.get("thought"):
                messages.append(Message(role, text_of(part)))
    tools: Json = {}
    for tool in _listed(body.get("tools")):
        declared = _either(tool, "functionDeclarations", "function_declarations")
        tools |= {function["name"]: function for function in declared} if declared else tool
    return Prompt(messages, tools)


def write_reply(answer: ModelReply, id: str) -> tuple[Json, list[Json]]:
    tokens, thoughts = answer.usage, answer.usage.reasoning_tokens or 0
    usage = {
        "promptTokenCount": tokens.input_tokens,
        "cachedContentTokenCount": tokens.cache_tokens or 0,
        "candidatesTokenCount": (tokens.output_tokens or 0) - thoughts,
        "thoughtsTokenCount": thoughts,
        "totalTokenCount": (tokens.input_tokens or 0) + (tokens.output_tokens or 0),
    }
    calls = [{**_call_part(call), "thoughtSignature": "c2NyaXB0ZWQ="} for call in answer.calls]

    def chunk(parts: list[Json], *, last: bool) -> Json:
        candidate = {
            "index": 0,
            "content": {"role": "model", "parts": parts},
            **given(finishReason="STOP" * last),
        }
        head = {"candidates": [candidate], "modelVersion": answer.model, "responseId": id}
        return head | ({"usageMetadata": usage} if last else {})

    events = [chunk([part], last=False) for part in (*({"text": t} for t in halves(answer.text)), *calls)]
    whole = chunk([{"text": answer.text}, *calls] if answer.text else calls, last=True)
    return whole, [*events, chunk([{"text": ""}], last=True)]


def read_reply(payloads: list[Json]) -> ModelReply:
    candidates = [c for payload in payloads for c in payload.get("candidates") or () if not c.get("index")]
    parts = [part for candidate in candidates for part in (candidate.get("content") or {}).get("parts") or ()]
    reasons = [str(candidate["finishReason"]) for candidate in candidates if candidate.get("finishReason")]
    reasons += filter(
        None, ((payload.get("promptFeedback") or {}).get("blockReason") for payload in payloads)
    )
    usage: Json = next((p["usageMetadata"] for p in reversed(payloads) if p.get("usageMetadata")), {})

    def total(*keys: str) -> int | None:
        return sum(usage.get(key) or 0 for key in keys) if "promptTokenCount" in usage else None

    return ModelReply(
        text="".join(part.get("text") or "" for part in parts if not part.get("thought")),
        reasoning="".join(part.get("text") or "" for part in parts if part.get("thought")),
        calls=[_call_of(part["functionCall"]) for part in parts if "functionCall" in part],
        usage=Usage(
            input_tokens=total("promptTokenCount", "toolUsePromptTokenCount"),
            output_tokens=total("candidatesTokenCount", "thoughtsTokenCount"),
            cache_tokens=usage.get("cachedContentTokenCount"),
            reasoning_tokens=usage.get("thoughtsTokenCount"),
        ),
        model=payloads[-1].get("modelVersion"),
        finish_reasons=reasons,
        native=parts,
        failure=None if reasons else CUT,
    )


def _either(fields: Json, camel: str, snake: str) -> Any:
    return fields.get(camel) or fields.get(snake)


def _listed(value: Any) -> list[Json]:
    """This API takes a lone object for a list of one."""
    return [value] if isinstance(value, dict) else value or []


def _call_part(call: ToolCall) -> Json:
    return {"functionCall": {"name": call.name, "args": dict(call.arguments)}}


def _call_of(call: Json) -> ToolCall:
    return tool_call(call["name"], call.get("args"), call.get("id"))


def _result_of(result: Json) -> Message:
    response = result.get("response") or {}
    value = next(iter(response.values())) if len(response) == 1 else None
    plain = isinstance(value, str) and response.keys() <= {"output", "result", "error", "content"}
    text = str(value) if plain else json.dumps(response, ensure_ascii=False)
    return Message(
        "tool", text, call_id=result.get("id"), tool_name=result["name"], is_error="error" in response
    )
