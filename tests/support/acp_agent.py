"""An ACP agent with no SDK, as the protocol's schema words it. Its instruction says how it behaves."""

import json
import os
import subprocess
import sys
from pathlib import Path

heard, session = [], {}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def update(kind, **fields):
    send(method="session/update", params={"sessionId": "s", "update": {"sessionUpdate": kind, **fields}})


def say(text):
    for chunk in (text[:2], text[2:]):
        update("agent_message_chunk", content={"type": "text", "text": chunk})


def prompt(id, text):
    heard.append(text)
    if text != "mute":
        say("On it.")
    if text in ("mute", "slow"):
        subprocess.Popen(os.environ["SERVICE"].split())
        if json.loads(input())["method"] == "session/cancel":
            say(" Cancelled.") if text == "slow" else None
            send(id=id, result={"stopReason": "cancelled"})
        return
    if text == "crash":
        sys.exit("it broke")
    if text in ("error", "invalid", "max_tokens"):
        ending = {"error": {"code": -32603, "message": "oh no"}} if text == "error" else {}
        return send(id=id, **ending or {"result": {"stopReason": text}})
    if text == "bare_error":
        return send(id=id, error="oh no")
    update("a_kind_from_the_future")
    update("usage_update", used=1, size=9, cost={"amount": 10**400, "currency": "USD"})
    update("tool_call", toolCallId="c1", title="write", status="pending", rawInput={})
    options = [{"optionId": kind, "name": kind, "kind": kind} for kind in ("reject_once", "allow_once")]
    asked = {"sessionId": "s", "toolCall": {"toolCallId": "c1"}, "options": options}
    send(id="p", method="session/request_permission", params=asked)
    if json.loads(input())["result"]["outcome"]["optionId"] == "allow_once":
        Path(session["cwd"], "answer").write_text(text)
    output = [{"type": "content", "content": {"type": "text", "text": "x" * 200_000}}]
    update("tool_call_update", toolCallId="c1", status="completed", rawInput={"to": "answer"}, content=output)
    say(json.dumps({"heard": [len(text) for text in heard], "mcp": session["mcpServers"]}))
    update("usage_update", used=1, size=9, cost={"amount": 0.25 * len(heard), "currency": "USD"})
    send(id=id, result={"stopReason": "end_turn"})


print("A banner, which has no place on stdout", flush=True)
for line in sys.stdin:
    request = json.loads(line)
    if request.get("method") == "initialize":
        able = {"mcpCapabilities": {"http": True}}
        send(id=request["id"], result={"protocolVersion": 1, "agentCapabilities": able})
    elif request.get("method") == "session/new":
        session = request["params"]
        send(id=request["id"], result={"sessionId": "s"})
    elif request.get("method") == "session/prompt":
        prompt(request["id"], request["params"]["prompt"][0]["text"])
