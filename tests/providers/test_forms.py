"""What compatible servers send. The samples follow each server's source, SDK or reference."""

# ruff: noqa: E501

import json
import random

import pytest

from pytest_kbench.providers import forms
from pytest_kbench.providers.failures import http_failure
from pytest_kbench.providers.wires import WIRES, read_answer, server_events


def error(status, message="No.", **fields):
    return flat(status, error={"message": message, **fields})


def flat(status, **body):
    data = json.dumps(body).encode()
    if status == 200:
        return lambda: meaning(read_answer(WIRES["chat"], data).failure)
    return lambda: meaning(http_failure(status, data))


def meaning(failure):
    if failure.account or failure.passing:
        return "account" if failure.account else "passing"
    return "refused" if failure.kind.startswith(("http_", "bad_reply")) else failure.kind


def read(body, wire="chat"):
    data = b"".join(server_events(body)) if isinstance(body, list) else json.dumps(body).encode()
    return read_answer(WIRES[wire], data)


def ending(body, wire="chat"):
    def result():
        answer = read(body, wire)
        return meaning(answer.failure) if answer.failure else answer.stopped_by

    return result


def finish(reason, **more):
    return ending({"choices": [{"message": {"content": "Let me"}, "finish_reason": reason, **more}]})


def gemini_finish(reason):
    return ending({"candidates": [{"finishReason": reason}]}, "gemini")


def tokens(**fields):
    def counts():
        usage = read({"choices": [{"message": {"content": "a"}}], "usage": fields}).usage
        return usage.cache_tokens, usage.cache_write_tokens, usage.reasoning_tokens

    return counts


def said(**message):
    """The same whole and streamed."""

    def parts():
        deltas = [{key: piece} for key, value in message.items() for piece in (value[:3], value[3:]) if piece]
        events = [{"choices": [{"delta": delta}]} for delta in deltas]
        whole = read({"choices": [{"message": message}]})
        streamed = read([*events, {"choices": [{"delta": {}, "finish_reason": "stop"}]}])
        assert (whole.reasoning, whole.text) == (streamed.reasoning, streamed.text)
        return whole.reasoning, whole.text

    return parts


BROKE = json.dumps(
    {"type": "error", "error": {"message": "Your credit balance is too low to access the API."}}
)
TOO_LONG = "request (6031 tokens) exceeds the available context size (2048 tokens), try increasing it"

# fmt: off
SAMPLES = {
    "account": [
        error(401), error(402), error(200, code=402),
        error(429, "You exceeded your quota.", code="insufficient_quota"),
        error(400, code="billing_hard_limit_reached"),
        error(429, "Request too large for gpt-4o in organization o on tokens per min (TPM): Limit 30000"),
        error(413, "Request too large for model `m` in organization `o` on tokens per minute (TPM): Limit 6000"),
        error(400, "Your credit balance is too low to access the API."),
        error(400, "This organization has been disabled."),
        error(400, "API key not valid.", details=[{"reason": "API_KEY_INVALID"}]),
        error(403, details=[{"reason": "CONSUMER_SUSPENDED"}]),
        error(400, "User location is not supported for the API use."),
        *(error(status, type="budget_exceeded") for status in (400, 422, 429)),  # it changes with the release
        error(400, "No connected db.", type="no_db_connection"),  # any key but the master key
        error(400, "ExceededBudget: User=u over budget. Spend=2, Budget=1", type="auth_error"),
        error(429, "No deployments available - crossed budget: Exceeded budget for deployment"),
        error(400, f"litellm.BadRequestError: AnthropicException - {BROKE}. Received Model Group=m"),
        error(400, f"litellm.BadRequestError: AnthropicException - b'{BROKE}'"),
        error(400, "Provider returned error", metadata={"raw": BROKE}),
        error(200, metadata={"error_type": "payment_required"}),
        error(403, "Key limit exceeded (total limit)."),
        gemini_finish("PUP_LIMITED_DISABLED"),
    ],
    "passing": [
        error(429, "Rate limit reached on tokens per min. Too many tokens in a minute."),
        error(529), error(503, "Loading model", type="unavailable_error"),
        error(500, "Context size has been exceeded."),  # llama.cpp's cache, which all its users share
        error(402, metadata={"limit_source": "openrouter_in_flight_budget"}),
        error(200, code=502), flat(200, error="an error was encountered while running the model"),
        finish("error"), finish("network_error"), finish("abort"),
        finish("stop", provider_specific_fields={"native_finish_reason": "error"}),
        finish("error", error={"code": 504, "message": "upstream timed out"}),
    ],
    "refused": [
        error(400, "Unknown field 'API_KEY_INVALID: Your credit balance is too low'"),
        error(400, "litellm.BadRequestError: OpenAIException - Unknown field 'Budget has been exceeded'"),
        flat(400, error="no object"), flat(422, detail=[{"type": "missing"}]),
        error(200, code=400), error(200, code="bio_policy"),
        error(500, "response_format is not implemented"),
    ],
    "needs_responses": [
        error(400, "Function tools with reasoning_effort are not supported for m in /v1/chat/completions. "
              "To use function tools, use /v1/responses or set reasoning_effort to 'none'."),
        error(404, "This model is only supported in v1/responses and not in v1/chat/completions."),
        error(404, "This is not a chat model and thus not supported in the v1/chat/completions endpoint."),
        error(400, "The chatCompletion operation does not work with the specified model, m."),
    ],
    "context_overflow": [
        error(400, "Input tokens exceed the configured limit.", code="context_length_exceeded"),
        error(200, metadata={"error_type": "context_length_exceeded"}),
        error(400, type="exceed_context_size_error"), error(400, TOO_LONG),
        error(400, "litellm.ContextWindowExceededError: litellm.BadRequestError: OpenAIException - No."),
        error(413),
        error(400, "This model's maximum context length is 4096 tokens. However, your prompt contains"),
        error(400, "The decoder prompt (length 9) is longer than the maximum model length of 8."),
        error(500, "input length (9 tokens) exceeds the model's maximum context length (8 tokens)"),
        error(400, "the input length exceeds the context length"),
        flat(400, object="error", message="Input length (9 tokens) exceeds the maximum allowed length (8 tokens)."),
        flat(400, object="error", message="Prompt contains 9 tokens, too large for model with 8 maximum context length"),
        error(400, "prompt is too long: 9 tokens > 8 maximum"),
        error(400, "The input token count (9) exceeds the maximum number of tokens allowed (8)."),
        finish("error", error={"code": 400, "message": "This endpoint's maximum context length is 8 tokens."}),
    ],
    "malformed_tool_call": [
        error(500, "Failed to parse input at pos 12: <tool_call>"),
        error(500, "error parsing tool call: raw='{', err=unexpected end of JSON input"),
        gemini_finish("MALFORMED_FUNCTION_CALL"),
        finish("function_call_filter: MALFORMED_FUNCTION_CALL"),
        finish("error", native_finish_reason="MALFORMED_FUNCTION_CALL"),
        finish("stop", provider_specific_fields={"native_finish_reason": "MALFORMED_FUNCTION_CALL"}),
    ],
    "max_tokens": [
        finish("length"), finish("model_length"), gemini_finish("MAX_TOKENS"),
        ending({"content": [], "stop_reason": "max_tokens"}, "messages"),
        ending({"output": [], "status": "incomplete"}, "responses"),
    ],
    "content_filter": [
        finish("content_filter"), gemini_finish("RECITATION"),
        ending({"promptFeedback": {"blockReason": "SAFETY"}}, "gemini"),
        ending({"output": [], "status": "incomplete", "incomplete_details": {"reason": "content_filter"}}, "responses"),
    ],
    None: [finish("stop"), finish("tool_calls"), finish(None), gemini_finish("STOP")],
    (7, None, None): [
        tokens(prompt_tokens_details={"cached_tokens": 7}), tokens(num_cached_tokens=7),
        tokens(prompt_cache_hit_tokens=7), tokens(cache_read_input_tokens=7, prompt_tokens_details={"cached_tokens": 0}),
    ],
    (None, 7, None): [
        tokens(prompt_tokens_details={"cache_write_tokens": 7}), tokens(cache_creation_input_tokens=7),
        tokens(prompt_tokens_details={"created_cache_tokens": 7}),
    ],
    (None, None, 7): [tokens(completion_tokens_details={"reasoning_tokens": 7}), tokens(reasoning_tokens=7)],
    ("Let me see.", "Paris."): [
        said(reasoning_content="Let me see.", content="Paris."),
        said(reasoning="Let me see.", content="Paris."),
        said(reasoning="Let me see.", reasoning_content="Let me see.", content="Paris."),
        said(reasoning_details=[{"text": "Let me "}, {"data": "secret"}, {"summary": "see."}], content="Paris."),
        said(content="\n<think>\nLet me see.\n</think>\n\nParis."),
        said(content="Let me see.\n</think>\nParis."), said(content="Let me see.</think>Paris."),
        said(content="[THINK]Let me see.[/THINK]Paris."),
        said(content=[{"type": "thinking", "thinking": [{"type": "text", "text": "Let me see."}]},
                      {"type": "text", "text": "Paris."}]),
    ],
    ("Let me", ""): [said(content="<think>Let me")],
}
# fmt: on
CASES = [(sample, expected) for expected, samples in SAMPLES.items() for sample in samples]


@pytest.mark.parametrize(("sample", "expected"), CASES)
def test_what_a_server_means(sample, expected):
    assert sample() == expected


@pytest.mark.parametrize("row", forms.FORMS, ids=lambda row: f"{row.servers}-{row.place}-{row.meaning}")
def test_each_row_has_a_sample_that_is_misread_without_it(monkeypatch, row):
    monkeypatch.setattr(forms, "FORMS", [other for other in forms.FORMS if other is not row])
    assert any(sample() != expected for sample, expected in CASES)


def test_googles_delay_is_kept():
    body = json.dumps([{"error": {"message": "Slow down.", "details": [{"retryDelay": "7s"}]}}])
    assert http_failure(429, body.encode()).retry_after_s == 7


@pytest.mark.parametrize(
    "text",
    [
        "Qwen ends its reasoning with </think> and then answers.",
        "Use `</think>`.",
        "It writes <think>this</think> first.",
        "Like so:\n```\n</think>\n```",
        '{"evidence": ["hm.</think>{}"], "verdict": "fail"}',
    ],
)
def test_an_answer_that_speaks_of_the_tags_stays_whole(text):
    assert said(content=text)() == ("", text)


def test_reasoning_parts_of_the_other_wires():
    thinking = [
        {"type": "message_start", "message": {}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"thinking": "Hm."}},
        {"type": "content_block_start", "index": 1, "content_block": {"type": "text", "text": "Yes."}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
    ]
    items = [
        {"type": "reasoning", "summary": [{"text": "Hm."}]},
        {"type": "message", "content": [{"text": "Yes."}]},
    ]
    parts = [{"text": "Hm.", "thought": True}, {"text": "Yes."}]
    answers = [
        read(thinking, "messages"),
        read({"output": items}, "responses"),
        read({"candidates": [{"content": {"parts": parts}, "finishReason": "STOP"}]}, "gemini"),
    ]
    assert {(answer.reasoning, answer.text) for answer in answers} == {("Hm.", "Yes.")}


NUMBERING = {
    "right": lambda call, part, sent: call,
    "always 0": lambda call, part, sent: 0,
    "none": lambda call, part, sent: None,
    "drifts": lambda call, part, sent: sent,
    "opens at 0": lambda call, part, sent: call if part else 0,
}
IDS = {
    "first part": lambda call, part: None if part else f"id{call}",
    "every part": lambda call, part: f"id{call}",
    "none": lambda call, part: None,
    "Mistral's none": lambda call, part: "null",
    "all the same": lambda call, part: None if part else "call_0",
}


def streamed_calls(parts):
    events = [{"choices": [{"delta": {"tool_calls": [part]}}]} for part in parts]
    answer = read([*events, {"choices": [{"delta": {}, "finish_reason": "tool_calls"}]}])
    return [(call.name, call.arguments) for call in answer.calls]


@pytest.mark.parametrize("numbering", NUMBERING)
@pytest.mark.parametrize("ids", IDS)
def test_streamed_calls_are_told_apart_however_they_are_numbered(numbering, ids):
    rng = random.Random(numbering + ids)
    for _ in range(30):
        calls = [(rng.choice("fg"), {"x": {"y": rng.randrange(2)}}) for _ in range(rng.randint(1, 4))]
        parts = []
        for number, (name, arguments) in enumerate(calls):
            text = json.dumps(arguments)
            cuts = [0, *sorted(rng.sample(range(len(text)), rng.randrange(3))), len(text)]
            for at in range(len(cuts) - 1):
                function = {"arguments": text[cuts[at] : cuts[at + 1]], "name": None if at else name}
                index = NUMBERING[numbering](number, at, len(parts))
                parts.append({"index": index, "id": IDS[ids](number, at), "function": function})
        assert streamed_calls(parts) == calls, parts


def test_streamed_calls_that_interleave_and_repeat_their_names():
    def part(index, arguments):
        return {"index": index, "id": f"id{index}", "function": {"name": "f", "arguments": arguments}}

    parts = [part(0, '{"x"'), part(1, '{"x"'), part(0, ":1}"), part(1, ":2}"), part(1, "")]
    assert streamed_calls(parts) == [("f", {"x": 1}), ("f", {"x": 2})]
