"""A support agent on pydantic-ai. It knows nothing of its evals."""

import os
from sqlite3 import Connection

import shop
from pydantic_ai import Agent, ModelRequest, ModelResponse, RunContext, TextPart

PROMPTS = {
    "brief": "You are a shop's support agent. Follow the help articles. Answer in a few words.",
    "explaining": "You are a shop's support agent. Follow the help articles. Say why, and what happens next.",
}

agent = Agent(os.environ.get("SUPPORT_MODEL", "openai:gpt-5.4-mini"), deps_type=Connection)


@agent.tool
def search_help(context: RunContext[Connection], query: str) -> list[str]:
    """Find the help articles on a subject."""
    return shop.search(context.deps, query)


@agent.tool
def lookup_order(context: RunContext[Connection], order_id: str) -> dict | str:
    """Find an order by its id."""
    row = context.deps.execute("SELECT * FROM orders WHERE id = ?", [order_id]).fetchone()
    return dict(row) if row else "There is no such order."


@agent.tool
def refund(context: RunContext[Connection], order_id: str) -> str:
    """Pay an order's price back."""
    changed = context.deps.execute("UPDATE orders SET refunded = 1 WHERE id = ?", [order_id]).rowcount
    return "Refunded." if changed else "There is no such order."


@agent.tool
def send_voucher(context: RunContext[Connection], order_id: str, usd: float) -> str:
    """Mail the customer a voucher."""
    context.deps.execute("REPLACE INTO vouchers VALUES (?, ?)", [order_id, usd])
    return "Sent."


async def reply(messages: list[dict[str, str]], db: Connection, prompt: str) -> str:
    history = [
        ModelRequest.user_text_prompt(message["content"])
        if message["role"] == "user"
        else ModelResponse([TextPart(message["content"])])
        for message in messages[:-1]
    ]
    result = await agent.run(messages[-1]["content"], message_history=history, deps=db, instructions=prompt)
    return result.output
