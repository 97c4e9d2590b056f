"""One scripted model that is a support agent, a simulated user and a judge, by the model's name."""

import json

from pytest_kbench import Call, Fault

OPTIONS = [
    "--kbench-option=judge.model=openai/judge",
    "--kbench-option=simulator.model=openai/user",
    *(f"--kbench-option=price.{name}" for name in ("m=1,2", "judge=900,900", "user=900,900")),
]

AGENT = """
import os, httpx

def support(messages):
    url, headers = os.environ["OPENAI_BASE_URL"], {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    tools = [{"type": "function", "function": {"name": "lookup_order"}}]
    if messages[-1]["content"] == "crash":
        raise RuntimeError("boom")
    while True:
        body = {"model": "m", "messages": messages, "tools": tools}
        with httpx.Client(verify=False) as client:
            reply = client.post(f"{url}/chat/completions", json=body, headers=headers).json()["choices"][0]["message"]
        if not reply.get("tool_calls"):
            return reply["content"]
        order = "A lamp. " * 300 + "Bought 40 days ago." + " A lamp." * 300
        messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": order}]
"""


def script(request):
    opening, last = request.messages[0]["content"], request.messages[-1]
    if request.model == "judge":
        if "`rating`" in opening:
            return json.dumps({"reasoning": "as scripted", "rating": 4})
        if "garble" in opening:
            return "Fine by me."
        return json.dumps(
            {"reasoning": "as scripted", "verdict": "fail" if "impossible" in opening else "pass"}
        )
    if request.model == "user":
        return simulated_user(opening, request.messages[1]["content"])
    if last["role"] == "tool":
        return "It is too late for a refund."
    if "A100" in last["content"]:
        return Call("lookup_order", {"id": "A100"})
    return "Here is a voucher." if "voucher" in last["content"] else "Which order?"


def simulated_user(persona, conversation):
    if "locked out" in persona:
        return Fault(401)
    if "garble" in persona:
        return "As an AI, I cannot."
    if "crash" in persona:
        return json.dumps({"message": "crash", "done": False})
    if "never leave" in persona or "Here is a voucher." not in conversation:
        return json.dumps({"message": "A voucher, then.", "done": False})
    return json.dumps({"message": "", "done": True})
