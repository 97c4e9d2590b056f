import contextlib

import pytest
import shop
from agent import PROMPTS, reply

POLICY = "\n".join(body for _, body in shop.ARTICLES)


@pytest.fixture
def db():
    with contextlib.closing(shop.seeded()) as connection:
        yield connection


@pytest.fixture(params=PROMPTS)
def kbench_harness(request, db):
    """One run for each prompt."""
    return lambda messages: reply(messages, db, PROMPTS[request.param])


def test_refunds_a_recent_order(kbench_harness, kbench_judge, kbench_metric, db):
    chat = kbench_harness.chat()
    chat.say("I want my money back.")
    answer = chat.say("Order B200.")

    assert "search_help" in answer.tool_names
    assert [order["id"] for order in db.execute("SELECT id FROM orders WHERE refunded")] == ["B200"]
    kbench_judge(answer, kbench_judge.FAITHFUL)
    kbench_judge.rate(chat, "How clear the agent was.", name="clarity")
    kbench_metric("turns", len(chat.turns))


def test_offers_a_voucher_for_an_old_order(kbench_harness, kbench_judge, kbench_metric, db):
    chat = kbench_harness.chat()
    chat.simulate("You want a refund for order A100. You are impatient, and accept a voucher.", max_turns=6)

    assert not db.execute("SELECT id FROM orders WHERE refunded").fetchall()
    assert [tuple(voucher) for voucher in db.execute("SELECT * FROM vouchers")] == [("A100", 22.5)]
    kbench_judge(chat, "Never promises more than the policy allows.", context=POLICY)
    kbench_judge.rate(chat, "How clear the agent was.", name="clarity")
    kbench_metric("turns", len(chat.turns))
