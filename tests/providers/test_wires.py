"""Reading replies: whole, streamed, cut, and as real servers word them."""

import json
import random

import pytest

from pytest_kbench.providers.wires import WIRES, read_answer, server_events
from pytest_kbench.providers.wires.shapes import ModelReply
from pytest_kbench.records.outcome import ToolCall, Usage


def random_answer(rng):
    def text():
        return "x" + "".join(rng.choices('ab "\\\n\r\u2028é😀{}:', k=rng.randrange(12)))

    calls = [ToolCall(f"t{n}", {text(): text()}, f"id{n}") for n in range(rng.randrange(3))]
    usage = Usage(
        input_tokens=rng.randrange(50, 99),
        cache_tokens=rng.randrange(50),
        output_tokens=9,
        reasoning_tokens=4,
    )
    return ModelReply(text=text(), calls=calls, usage=usage, model="m")


def essence(answer):
    usage = answer.usage
    tokens = usage.input_tokens, usage.cache_tokens, usage.output_tokens, usage.reasoning_tokens
    return answer.text, [(call.name, call.arguments) for call in answer.calls], tokens, answer.failure


@pytest.mark.parametrize("name", WIRES)
def test_a_reply_reads_the_same_in_every_form_and_never_whole_when_cut(name):
    rng, wire = random.Random(name), WIRES[name]
    for _ in range(40):
        answer = random_answer(rng)
        whole, events = wire.write_reply(answer, "1")
        stream = b"".join(server_events(events))
        for body in (json.dumps(whole).encode(), stream, b": ping\r\n\r\n" + stream.replace(b"\n", b"\r\n")):
            assert essence(read_answer(wire, body)) == essence(answer)
        before_the_end = len(b"".join(server_events(events[: -2 if name in ("chat", "messages") else -1])))
        assert read_answer(wire, stream[: rng.randrange(before_the_end)]).failure.passing


@pytest.mark.parametrize("name", WIRES)
@pytest.mark.parametrize(
    "body", [b"", b"<html>", b"{}", b"[1]", b'{"choices": 3, "content": 3, "output": 3}', b"[" * 9999]
)
def test_nonsense_is_a_failure(name, body):
    assert read_answer(WIRES[name], body).failure


def test_what_a_provider_wants_back_is_kept():
    thought = {"type": "thinking", "thinking": "hm", "signature": "s"}
    said = {"type": "text", "text": "a"}
    reasoning = {"type": "reasoning", "encrypted_content": "e", "summary": []}
    bodies = {
        "messages": ({"content": [said, thought, {"type": "text", "text": " "}]}, [said, thought]),
        "responses": ({"output": [reasoning]}, [reasoning]),
        "chat": (
            {"choices": [{"message": {"content": "a", "reasoning_details": [1]}}]},
            {"reasoning_details": [1]},
        ),
    }
    for name, (body, native) in bodies.items():
        assert read_answer(WIRES[name], json.dumps(body).encode()).native == native


def test_arguments_that_are_not_an_object_are_kept_raw():
    calls = [{"id": "1", "function": {"name": "f", "arguments": text}} for text in ('{"a":', "[1]", "")]
    body = json.dumps({"choices": [{"message": {"tool_calls": calls}}]}).encode()
    assert [c.arguments for c in read_answer(WIRES["chat"], body).calls] == [
        {"raw": '{"a":'},
        {"raw": "[1]"},
        {},
    ]


def test_an_error_in_the_middle_of_a_stream():
    start = WIRES["messages"].write_reply(ModelReply(text="a"), "1")[1][:2]
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    failure = read_answer(WIRES["messages"], b"".join(server_events([*start, error]))).failure
    assert failure.providers_fault and "Overloaded" in failure.message


@pytest.mark.parametrize(
    ("code", "providers_fault"),
    [("server_error", True), ("insufficient_quota", True), ("bio_policy", False), ("image_too_large", False)],
)
def test_a_failed_response_is_the_providers_fault_unless_it_refuses_the_content(code, providers_fault):
    event = {"type": "response.failed", "response": {"id": "r", "error": {"code": code, "message": "No."}}}
    failure = read_answer(WIRES["responses"], b"".join(server_events([event]))).failure
    assert failure.providers_fault == providers_fault


def test_the_chat_streams_of_compatible_servers():
    def call(id):
        part = {"index": 0, "id": id, "function": {"name": "f", "arguments": json.dumps({"n": id})}}
        return {"choices": [{"index": 0, "delta": {"tool_calls": [part]}}]}

    events = [
        call("a"),
        call("b"),
        {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]},
        {"choices": [{"index": 0, "content_filter_results": {}}]},
        {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 115}},
    ]
    answer = read_answer(WIRES["chat"], b"".join(server_events(events)))
    assert essence(answer) == ("", [("f", {"n": "a"}), ("f", {"n": "b"})], (10, None, 105, None), None)
