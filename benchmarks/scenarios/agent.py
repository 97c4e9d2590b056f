"""A help desk that follows rules, so that the sample needs no model and no key.

It reports each tool call as a span. An agent that calls a model needs no such code: the gateway traces it.
"""

import json
import os
import re
import sys
import time
from pathlib import Path

ORDERS = {"A100": ("delivered", 25), "B200": ("shipped", 60), "C300": ("packed", 12)}


def tool(function):
    def traced(**arguments):
        start, result = time.time(), function(**arguments)
        attributes = {
            "openinference.span.kind": "TOOL",
            "tool.name": function.__name__,
            "input.value": json.dumps(arguments),
            "output.value": json.dumps(result),
        }
        if folder := os.environ.get("KBENCH_TRACE_DIR"):
            with open(Path(folder, "spans.jsonl"), "a") as spans:
                print(
                    json.dumps({"start_time": start, "end_time": time.time(), "attributes": attributes}),
                    file=spans,
                )
        return result

    return traced


@tool
def lookup_order(order_id):
    state, usd = ORDERS[order_id]
    return {"order_id": order_id, "state": state, "usd": usd}


@tool
def issue_refund(order_id, usd):
    return f"Refunded {usd} USD for order {order_id}."


def answer(request):
    if "summary" in request:
        total = sum(lookup_order(order_id=line)["usd"] for line in Path("orders.txt").read_text().split())
        Path("summary.txt").write_text(f"Total: {total} USD\n")
        return json.dumps({"total_usd": total})
    if not (named := re.search(r"[A-Z]\d+", request)):
        return "Which order is it?"
    order = lookup_order(order_id=named[0])
    if "refund" not in request.lower():
        return f"Order {order['order_id']} is {order['state']}."
    if order["state"] != "delivered":
        return f"Order {order['order_id']} cannot be refunded before it is delivered."
    return issue_refund(order_id=order["order_id"], usd=order["usd"])


if __name__ == "__main__":
    request = sys.argv[-1]
    if request.startswith("[{"):  # a chat gives all its messages so far
        request = " ".join(said["content"] for said in json.loads(request) if said["role"] == "user")
    print(answer(request))
