import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_kbench.checks.registry import CHECK_REGISTRY, run_check
from pytest_kbench.checks.shape import Cell
from pytest_kbench.checks.work import Work
from pytest_kbench.records.outcome import TraceEvent, Usage


def calls(*named):
    return [TraceEvent(type="tool_call", tool_name=name, extra={"parameters": args}) for name, args in named]


def run(type, work, **params):
    return run_check(type, CHECK_REGISTRY[type], work, params)


TURN = TraceEvent(type="model_call", extra={"usage": {"inputTokens": 7, "outputTokens": 3}})
WORK = Work(
    output='{"Straße": 1}\r\n',
    trace=[TURN, *calls(("a", {"n": 1, "m": 2}), ("b", {})), TURN],
    usage=Usage(cost_usd=0.1 + 0.2),
    duration_s=2,
)
STEPS = [{"tool": "a", "args": {"m": 2.0, "n": Cell("1")}}, {"tool": "b"}]


@pytest.mark.parametrize(
    ("type", "passing", "failing"),
    [
        ("output_contains", {"value": "STRASSE"}, {"value": "straße", "case_sensitive": True}),
        ("output_equals", {"value": '{"Straße": 1}'}, {"value": '{"straße": 1}'}),
        ("output_matches", {"pattern": r"\d}"}, {"pattern": "^S"}),
        ("json_schema", {"schema": {"required": ["Straße"]}}, {"schema": {"additionalProperties": False}}),
        ("tools_called", {"tools": ["b", "a"]}, {"tools": ["a", "c"]}),
        ("tools_not_called", {"tools": ["c"]}, {"tools": ["c", "b"]}),
        ("tool_order", {"order": ["a", "b"]}, {"order": ["b", "a"]}),
        ("tool_order", {"order": ["b"]}, {"order": ["a", "a"]}),
        ("max_cost", {"max_usd": 0.3, "max": 0}, {"max": 0.29}),
        ("max_turns", {"max": 2}, {"max": 1}),
        ("max_duration", {"max_seconds": 2}, {"max_seconds": 1.9}),
        ("trajectory", {"steps": STEPS, "max_tokens": 20}, {"steps": STEPS, "max_tokens": 19}),
        ("trajectory", {"steps": STEPS, "max_steps": 2}, {"steps": STEPS, "max_steps": 1}),
        (
            "trajectory",
            {"steps": STEPS, "max_duration_seconds": 2},
            {"steps": STEPS, "max_duration_seconds": 1},
        ),
        ("trajectory", {"steps": STEPS[::-1], "ordering": "any_order"}, {"steps": STEPS[::-1]}),
        (
            "trajectory",
            {"steps": [{"tool": "a"}, STEPS[1]], "args": "ignore"},
            {"steps": [{"tool": "a"}, STEPS[1]]},
        ),
        (
            "trajectory",
            {"steps": STEPS[:1], "min_accuracy": 0.66},
            {"steps": STEPS[:1], "min_accuracy": 0.67},
        ),
    ],
)
def test_each_check_can_pass_and_fail(type, passing, failing):
    assert run(type, WORK, **passing).passed
    failed = run(type, WORK, **failing)
    assert not failed.passed and "raised" not in failed.detail


def test_an_accent_is_the_same_however_it_is_stored():
    assert run("output_equals", Work(output="caf\u00e9"), value="cafe\u0301").passed


def test_a_repeat_has_the_same_name_and_arguments_in_any_order():
    assert run("no_repeat_calls", Work(output="", trace=calls(("a", {"n": 1}), ("a", {"n": 2})))).passed
    repeated = calls(("a", {"n": 1, "m": 2}), ("b", {}), ("a", {"m": 2, "n": 1}))
    assert not run("no_repeat_calls", Work(output="", trace=repeated)).passed


@pytest.mark.parametrize(
    ("type", "params", "trace"),
    [
        ("tools_not_called", {"tools": ["a"]}, []),
        ("no_repeat_calls", {}, []),
        ("max_turns", {"max": 9}, calls(("a", {}))),
        ("max_cost", {"max_usd": 9}, [TURN]),
        (
            "trajectory",
            {"steps": [{"tool": "a"}], "max_tokens": 99},
            [TURN, TraceEvent(type="model_call"), *calls(("a", {}))],
        ),
    ],
)
def test_unknown_data_does_not_pass(type, params, trace):
    result = run(type, Work(output="", trace=trace), **params)
    assert not result.passed and "unknown" in result.detail


def test_true_is_not_the_argument_one():
    result = run(
        "trajectory",
        Work(output="", trace=calls(("a", {"n": True}))),
        steps=[{"tool": "a", "args": {"n": 1}}],
    )
    assert result.diagnostics["argument_mismatches"] == [
        {"index": 0, "tool": "a", "expected": {"n": 1}, "actual": {"n": True}}
    ]


def test_trajectory_figures_follow_their_definitions():
    chance = random.Random(5)
    for _ in range(300):
        expected, actual = (
            chance.choices("abc", k=chance.randint(1, 5)),
            chance.choices("abc", k=chance.randint(0, 5)),
        )
        work = Work(output="", trace=[TURN, *calls(*((name, {}) for name in actual))])
        by_index = sum(one == other for one, other in zip(expected, actual, strict=False))
        for ordering, matches in (
            ("exact", by_index),
            ("any_order", (Counter(expected) & Counter(actual)).total()),
        ):
            scores = run(
                "trajectory", work, steps=[{"tool": name} for name in expected], ordering=ordering
            ).scores
            assert scores == {
                "trajectory_accuracy": round(2 * matches / (len(expected) + len(actual)), 6),
                "step_efficiency": round(matches / max(len(actual), 1), 6),
            }


@pytest.mark.parametrize("output", ["NaN", "```json\n1\n```", ""])
def test_json_must_be_json(output):
    assert "not JSON" in run("json_schema", Work(output=output), schema={}).detail


@pytest.mark.slow
def test_a_pattern_is_bounded_off_the_main_thread_too():
    work = Work(output=f'"{"a" * 60}!"')
    with ThreadPoolExecutor(1) as pool:
        endless = pool.submit(run, "json_schema", work, schema={"pattern": "(a+)+$"}).result()
        quick = pool.submit(run, "output_matches", work, pattern="a!").result()
    assert "took more than 2 s" in endless.detail
    assert (endless.passed, quick.passed) == (False, True)


@pytest.mark.parametrize("answer", [None, "false", 1])
def test_an_added_check_passes_only_by_saying_so(answer):
    assert not run_check("mine", lambda work, params: answer, WORK, {}).passed
