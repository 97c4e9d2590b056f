"""Makes recording/ again, with no key. The script below plays the agent's model, the customer and the judge."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from pytest_kbench import Call, ScriptedModel

SEARCH = Call("search_help", {"query": "refund"})
# By what the customer said: the calls, the brief answer, and what the other prompt adds to it.
AGENT = {
    "I want my money back.": ([], "Which order?", "I need its id, because the delivery date decides."),
    "Order B200.": (
        [Call("lookup_order", {"order_id": "B200"}), SEARCH, Call("refund", {"order_id": "B200"})],
        "Refunded.",
        "You get all 30 USD, because the kettle came 6 days ago.",
    ),
    "Refund A100, now.": (
        [Call("lookup_order", {"order_id": "A100"}), SEARCH],
        "No refund.",
        "That is because 30 days have passed. I can send a voucher for 22.50 USD.",
    ),
    "What else can you do?": ([], "A voucher.", ""),
    "Fine, send it.": (
        [Call("send_voucher", {"order_id": "A100", "usd": 22.5})],
        "Sent.",
        "It comes by mail.",
    ),
}


def as_agent(request):
    roles = [message["role"] for message in request.messages]
    asked = len(roles) - 1 - roles[::-1].index("user")
    calls, answer, why = AGENT[request.messages[asked]["content"]]
    if (made := roles[asked:].count("tool")) < len(calls):
        return calls[made]
    return f"{answer} {why}" if "Say why" in request.text else answer


def as_customer(conversation):
    heard = conversation[-1]["agent"] if conversation else None
    if heard is None:
        return {"message": "Refund A100, now.", "done": False}
    if "voucher" in heard:
        return {"message": "Fine, send it.", "done": True}
    return {"message": "What else can you do?", "done": False}


def step(request):
    if request.tools:
        return as_agent(request)
    instructions, record = (message["content"] for message in request.messages)
    if "conversation" in json.loads(record):
        return json.dumps(as_customer(json.loads(record)["conversation"]))
    grade = {"rating": 5 if "because" in record else 2} if "`rating`" in instructions else {"verdict": "pass"}
    return json.dumps({"reasoning": "A scripted grade: no model read the chat.", **grade})


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    shutil.rmtree("recording", ignore_errors=True)
    with ScriptedModel(step) as model:
        command = [sys.executable, "-m", "pytest", "--kbench-record=recording"]
        sys.exit(subprocess.call(command, env=os.environ | model.env("openai")))
