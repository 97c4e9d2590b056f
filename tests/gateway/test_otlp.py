import contextlib
import gzip
import json
import random

import httpx
import pytest
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from pytest_kbench.gateway.otlp.merge import traced_by, with_spans
from pytest_kbench.gateway.otlp.receiver import MOST_BYTES, span_inbox
from pytest_kbench.gateway.otlp.spans import read_export, read_span_file
from pytest_kbench.providers.prices import Prices
from pytest_kbench.records.outcome import Outcome
from tests.support.scenarios import span

VALUES = {
    "text": {"stringValue": "é"},
    "flag": {"boolValue": False},
    "count": {"intValue": "-3"},
    "share": {"doubleValue": 0.5},
    "list": {"arrayValue": {"values": [{"intValue": "300"}, {}]}},
    "map": {"kvlistValue": {"values": [{"key": "a", "value": {"stringValue": ""}}]}},
}
SPAN = {
    "name": "work",
    "startTimeUnixNano": "1800000000000000000",
    "endTimeUnixNano": "1800000002000000000",
    "status": {"code": 2},
    "attributes": [{"key": key, "value": value} for key, value in VALUES.items()],
}
EXPORT = {"resourceSpans": [{"scopeSpans": [{"spans": [SPAN]}]}]}
PROTOBUF = ParseDict(EXPORT, ExportTraceServiceRequest()).SerializeToString()


def traced(*spans):
    return traced_by(Outcome(), read_span_file("\n".join(map(json.dumps, spans))), Prices({}))


def model(start, tokens, tool=None, **fields):
    attributes = {"llm.token_count.prompt": 100, "llm.token_count.completion": tokens, "llm.cost.total": 1}
    asked = {
        "llm.tool_calls.0.tool_call.function.name": tool,
        "llm.tool_calls.0.tool_call.function.arguments": '{"n": 1}',
    }
    return span("LLM", start, attributes | (asked if tool else {}), **fields)


def tool(start, name, **attributes):
    return span("TOOL", start, {"tool.name": name, "output.value": "done", **attributes})


def test_protobuf_and_json_read_the_same():
    (one,) = read_export(PROTOBUF, is_json=False)
    assert [one] == read_export(json.dumps(EXPORT).encode(), is_json=True)
    assert (one.name, one.end - one.start, one.failed) == ("work", 2, True)
    assert one.attributes == {
        "text": "é",
        "flag": False,
        "count": -3,
        "share": 0.5,
        "list": [300, None],
        "map": {"a": ""},
    }


def test_a_damaged_export_is_a_value_error_at_worst():
    chance, refused = random.Random(7), 0
    for body, is_json in [(PROTOBUF, False), (json.dumps(EXPORT).encode(), True)] * 1000:
        damaged = bytearray(body)
        damaged[chance.randrange(len(body))] = chance.randrange(256)
        try:
            traced_by(Outcome(), read_export(bytes(damaged), is_json=is_json), Prices({}))
        except ValueError:
            refused += 1
    assert 0 < refused < 2000


def test_attributes_of_any_type_make_a_trace():
    chance = random.Random(3)
    keys = "llm.output_messages gen_ai.output.messages output.value tool.parameters llm.tool_calls llm.cost.total "
    keys += "llm.token_count.prompt input.value llm.output_messages.0.message.content tool.name"
    values = [
        None,
        1,
        -1e999,
        "x",
        "[1]",
        [],
        [None],
        {"choices": [1]},
        [{"parts": [{"type": "tool_call"}]}],
        {"content": 1},
    ]
    for _ in range(500):
        attributes = {key: chance.choice(values) for key in chance.sample(keys.split(), 4)}
        types = [
            event.type for event in traced(span("LLM", 0, attributes), span("TOOL", 1, attributes)).trace
        ]
        assert "model_call" in types and "tool_call" in types


def test_each_trial_has_its_own_inbox():
    with httpx.Client(trust_env=False) as client:
        with span_inbox() as first:
            client.post(
                f"{first.url}/v1/traces", content=iter([PROTOBUF[:9], PROTOBUF[9:]])
            ).raise_for_status()
            client.post(f"{first.url}/v1/traces", json=EXPORT).raise_for_status()
            client.post(f"{first.url}/v1/metrics", content=b"other").raise_for_status()
            with open(f"{first.folder}/spans.jsonl", "w", encoding="utf-8-sig", newline="\r\n") as file:
                print(json.dumps(tool(0, "a")), end="\n\n", file=file)
        with span_inbox() as second:
            stale = httpx.URL(second.url).copy_with(path=f"{httpx.URL(first.url).path}/v1/traces")
            assert client.post(stale, json=EXPORT).status_code == 404
        with span_inbox() as third, contextlib.suppress(httpx.TransportError):
            huge = gzip.compress(bytes(MOST_BYTES + 1), 1)
            client.post(f"{third.url}/v1/traces", content=huge, headers={"Content-Encoding": "gzip"})
        with span_inbox() as fourth, contextlib.suppress(httpx.TransportError):
            client.post(f"{fourth.url}/v1/traces", content=bytes(MOST_BYTES + 1))
    assert (len(first.spans), first.problem, second.spans) == (3, None, [])
    assert "limited to 64 MiB" in third.problem and "limited to 64 MiB" in fourth.problem


@pytest.mark.parametrize(
    "time", [1.8e9, 1.8e12, 18 * 10**14, str(18 * 10**17), "2027-01-15T08:00:00", "2027-01-15T09:00:00+01:00"]
)
def test_times_in_every_unit(time):
    assert read_span_file(json.dumps({"start_time": time}))[0].start == 1.8e9


@pytest.mark.parametrize(
    "attributes",
    [
        {"llm.output_messages.0.message.contents.0.message_content.text": "Hi"},
        {"llm.output_messages": [{"role": "assistant", "content": "Hi"}]},
        {"output.value": '{"choices": [{"message": {"content": "Hi"}}]}'},
        {"output.value": '{"content": [{"type": "thinking", "text": "no"}, {"type": "text", "text": "Hi"}]}'},
        {"output.value": "Hi"},
        {"gen_ai.output.messages": '[{"parts": [{"type": "text", "content": "Hi"}]}]'},
        {"gen_ai.completion.0.content": "Hi"},
    ],
)
def test_a_reply_in_every_spelling(attributes):
    assert traced(span("LLM", 0, attributes)).trace[0].message == "Hi"


def test_a_call_that_was_asked_for_and_run_counts_once():
    schema = {"tool.parameters": '{"type": "object", "properties": {}}', "input.value": '{"n": 1}'}
    outcome = traced(
        model(0, 5, "a"), tool(1, "a", **schema), tool(2, "a", **schema), model(3, 5, "b"), tool(4, "b")
    )
    assert [(call.name, call.arguments, call.result) for call in outcome.tool_calls] == [
        ("a", {"n": 1}, "done"),
        ("a", {"n": 1}, "done"),
        ("b", {"n": 1}, "done"),
    ]


def test_a_retried_export_and_a_wrapping_span_count_once():
    inner = model(0.1, 5, span_id="inner", parent_span_id="outer")
    assert traced(model(0, 5, span_id="outer"), inner, inner).usage.output_tokens == 5


def test_two_instrumentors_of_one_call_count_once_and_parallel_calls_twice():
    outer = model(0, 5, "a", name="ChatOpenAI")
    for name, calls in (("ChatCompletion", 1), ("ChatOpenAI", 2)):
        outcome = traced(outer, model(0.1, 5, "a", name=name, seconds=0.2))
        assert (len(outcome.tool_calls), outcome.usage.output_tokens) == (calls, 5 * calls)


def test_spans_add_only_what_bypassed_the_gateway():
    seen = traced(model(10, 5, "a"), model(20, 6))
    wire = Outcome(
        trace=tuple(e.model_copy(update={"source": "gateway"}) for e in seen.trace), usage=seen.usage
    )
    spans = traced(tool(1, "first"), model(10, 5, "a"), tool(11, "a"), model(20, 70, "b"), model(40, 6))
    joined = with_spans(wire, spans.trace)
    assert [call.name for call in joined.tool_calls] == ["first", "a", "b"]
    assert (joined.usage.output_tokens, joined.usage.cost_usd) == (81, 3)
