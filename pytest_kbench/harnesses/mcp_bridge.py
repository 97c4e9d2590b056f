"""An MCP client that runs inside the sandbox, where the servers are and the SDK is not. It needs only Python.

With no argument it goes to the background, to hold the sessions, and prints the path of its socket.
With that path it passes one request from standard input, and prints the answer.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from typing import Any

_PROTOCOL = "2025-06-18"


class _McpRefusal(Exception):
    """An error that a working server answers with."""


class McpSession:
    def __init__(self, server: dict[str, Any]) -> None:
        self._server, self._url, self._ids = server, server["url"], itertools.count(1)
        self._waiting: dict[object, queue.Queue[dict[str, Any]]] = {}
        self._ended: str | None = None
        self._headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
        self._headers.update(server["headers"])
        if server["transport"] == "stdio":
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            argv, pipe = [server["command"], *server["args"]], subprocess.PIPE
            self._process = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=self._log)
            threading.Thread(target=self._listen, args=[self._process.stdout], daemon=True).start()
        elif server["transport"] == "sse":
            events = _events(self._open(None))
            self._url = urllib.parse.urljoin(self._url, next(events))
            threading.Thread(target=self._listen, args=[events], daemon=True).start()
        client = {"name": "kbench", "version": "1"}
        hello = self.request(
            "initialize", {"protocolVersion": _PROTOCOL, "capabilities": {}, "clientInfo": client}
        )
        self._headers["MCP-Protocol-Version"] = hello["protocolVersion"]
        self._has_tools = "tools" in hello["capabilities"]
        self._send({"method": "notifications/initialized"})

    def tools(self) -> list[Any]:
        pages = [self.request("tools/list", {})] if self._has_tools else []
        while pages and pages[-1].get("nextCursor"):
            pages.append(self.request("tools/list", {"cursor": pages[-1]["nextCursor"]}))
        return [{**tool, "name": str(tool["name"])} for page in pages for tool in page["tools"]]

    def call(self, params: dict[str, Any]) -> tuple[str, bool]:
        """Its text, and whether it is a failure."""
        try:
            result = self.request("tools/call", params)
        except _McpRefusal as refusal:
            return str(refusal), True
        parts = [
            part.get("text") or part.get("resource", {}).get("text") or f"[{part.get('type')}]"
            for part in result.get("content") or ()
        ]
        return "\n".join(parts) or json.dumps(result.get("structuredContent")), bool(result.get("isError"))

    def request(self, method: str, params: dict[str, Any]) -> Any:
        answers = self._waiting[number := next(self._ids)] = queue.Queue()
        if self._ended:
            raise OSError(self._ended)
        with contextlib.suppress(BrokenPipeError):  # the listener says why
            self._send({"id": number, "method": method, "params": params})
        if self._server["transport"] == "streamable-http" and answers.empty():
            raise OSError("its reply holds no MCP answer")
        answer = answers.get()
        del self._waiting[number]
        if "error" in answer:
            raise (OSError if self._ended else _McpRefusal)(answer["error"]["message"])
        return answer["result"]

    def _send(self, message: dict[str, Any]) -> None:
        data = json.dumps({"jsonrpc": "2.0", **message}).encode()
        if self._server["transport"] == "stdio":
            assert self._process.stdin
            self._process.stdin.write(data + b"\n")
            self._process.stdin.flush()
            return
        with self._open(data) as reply:
            if session := reply.headers["Mcp-Session-Id"]:
                self._headers["Mcp-Session-Id"] = session
            is_stream = reply.headers.get_content_type() == "text/event-stream"
            for text in _events(reply) if is_stream else [reply.read()]:
                if self._receive(text) == message.get("id", 0):
                    break

    def _open(self, data: bytes | None) -> Any:
        try:
            return urllib.request.urlopen(urllib.request.Request(self._url, data, self._headers))
        except urllib.error.HTTPError as error:
            # Many servers send `/mcp` on to `/mcp/`, and urllib does not repeat a POST.
            if error.code not in (307, 308) or self._url.endswith("/"):
                raise
            self._url += "/"
            return self._open(data)

    def _listen(self, texts: Iterator[str | bytes]) -> None:
        with contextlib.suppress(Exception):
            for text in texts:
                self._receive(text)
        said = b""
        if self._server["transport"] == "stdio":
            self._log.seek(max(self._log.seek(0, os.SEEK_END) - 500, 0))
            said = self._log.read()
        self._ended = f"the server has ended. {said.decode(errors='replace')}".strip()
        for answers in list(self._waiting.values()):
            answers.put({"error": {"message": self._ended}})

    def _receive(self, text: str | bytes) -> object:
        """Returns the id of the request that it answers. Servers print other things too."""
        with contextlib.suppress(ValueError, LookupError, TypeError):
            message = json.loads(text)
            if "method" not in message:
                self._waiting[message["id"]].put(message)
                return message["id"]
            refusal = {"error": {"code": -32601, "message": "Method not found"}}
            self._send({"id": message["id"], **({"result": {}} if message["method"] == "ping" else refusal)})
        return None


def _events(stream: Iterator[bytes]) -> Iterator[str]:
    """The data of each server-sent event."""
    data: list[str] = []
    for line in stream:
        if line.startswith(b"data:"):
            data.append(line[5:].decode().strip())
        elif data and not line.strip():
            yield "\n".join(data)
            data = []


def _answer(client: socket.socket, sessions: dict[str, McpSession], path: str) -> None:
    with client, client.makefile("rb") as stream:
        request = json.load(stream)
        answer: dict[str, Any]
        try:
            if "connect" in request:
                session = sessions[request["connect"]["name"]] = McpSession(request["connect"])
                answer = {"result": session.tools()}
            elif "call" in request:
                answer = {"result": sessions[request["server"]].call(request["call"])}
            else:
                os.unlink(path)
                os.rmdir(os.path.dirname(path))
                os.killpg(0, signal.SIGKILL)
        except (LookupError, TypeError, AttributeError) as error:
            answer = {"error": f"its answer does not have MCP's shape ({error!r})"}
        except Exception as error:
            answer = {"error": str(error) or repr(error)}
        client.sendall(json.dumps(answer).encode())


def _serve() -> None:
    listener, path = socket.socket(socket.AF_UNIX), os.path.join(tempfile.mkdtemp(dir="/tmp"), "mcp")
    listener.bind(path)
    listener.listen()
    if os.fork():
        print(path)
        return
    os.setsid()
    for stream in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    sessions: dict[str, McpSession] = {}
    while True:
        threading.Thread(target=_answer, args=[listener.accept()[0], sessions, path], daemon=True).start()


def _ask(path: str) -> None:
    with socket.socket(socket.AF_UNIX) as bridge:
        bridge.connect(path)
        bridge.sendall(sys.stdin.buffer.read())
        bridge.shutdown(socket.SHUT_WR)
        sys.stdout.buffer.write(bridge.makefile("rb").read())


if __name__ == "__main__":
    _ask(sys.argv[1]) if sys.argv[1:] else _serve()
