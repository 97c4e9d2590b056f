import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_kbench.harnesses.adapter.outcome import AdapterReport, last_object, parse_report
from pytest_kbench.harnesses.runner import Trajectory
from pytest_kbench.records.outcome import ToolCall

OK = {"ok": True, "status": "ok", "elapsedMs": 0}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["action", "type", "usage", "x"]), inner)
    ),
    max_leaves=6,
)
QUICK = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@QUICK
@given(
    logs=st.text(),
    value=st.dictionaries(st.text(), JSON, max_size=3),
    indent=st.sampled_from([None, 2]),
    crlf=st.booleans(),
)
def test_the_report_is_found_after_any_log(logs, value, indent, crlf):
    text = f"{logs}\n{json.dumps(value, indent=indent, ensure_ascii=False)}\n\n"
    assert last_object(text.replace("\n", "\r\n") if crlf else text) == value


@QUICK
@given(
    st.dictionaries(
        st.sampled_from([field.alias for field in AdapterReport.model_fields.values()]), JSON, max_size=2
    )
)
def test_any_report_is_read_or_refused_with_a_reason(fields):
    try:
        report = parse_report(OK | fields)
        answer = report.step(), report.spent()
    except ValueError as error:
        answer = str(error)
    assert isinstance(answer, tuple) or any(name in answer for name in fields)


@pytest.mark.parametrize(
    ("fields", "step"),
    [
        ({"action": 'get({"id":1})'}, ToolCall("get", {"id": 1})),
        ({"action": "respond(sample)"}, "sample"),
        ({"action": "respond(sam…)", "finalText": "sample"}, "sample"),
        ({"action": "think(hard)", "finalText": "hello"}, "hello"),
        ({"nativeResult": {"action": {"type": "respond", "text": ""}}, "action": "get({})"}, ""),
        (
            {
                "nativeResult": {
                    "action": {"type": "tool_call", "tool_call": {"name": "get", "arguments": '{"id":1}'}}
                }
            },
            ToolCall("get", {"id": 1}),
        ),
        ({}, None),
    ],
)
def test_the_step_of_a_session(fields, step):
    assert parse_report(OK | fields).step() == step


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({"total_tokens": 30, "completion_tokens": 10}, (20, 10)),
        ({"prompt_tokens": 5, "cache_read_tokens": 90, "cache_write_tokens": 5}, (100, None)),
        ({"total_tokens": 30}, None),
    ],
)
def test_the_usage_of_a_runner_trajectory(fields, tokens):
    usage = Trajectory(**fields).usage()
    assert (usage and (usage.input_tokens, usage.output_tokens)) == tokens
