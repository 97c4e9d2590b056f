"""One connection from an OpenTelemetry exporter."""

import contextlib
import socket
import zlib
from collections.abc import Mapping
from http.server import BaseHTTPRequestHandler
from typing import Any

from pytest_kbench.gateway.otlp.export import read_export
from pytest_kbench.gateway.otlp.receiver import MOST_BYTES, Inbox

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


def serve(connection: socket.socket, inboxes: Mapping[str, Inbox]) -> None:
    with connection, contextlib.suppress(OSError):
        _Handler(connection, ("127.0.0.1", 0), inboxes)  # type: ignore[arg-type]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Any
    """The inboxes, by token."""

    def do_POST(self) -> None:
        token, _, signal = self.path.lstrip("/").partition("/")
        inbox: Inbox | None = self.server.get(token)
        if inbox is None:
            self.send_error(404)
            return
        is_json = self.headers.get_content_type() == "application/json"
        try:
            body = self._body(inbox.room)
            if not signal.endswith(("metrics", "logs")):  # the same variable sends these here too
                inbox.room -= len(body)
                inbox.spans += read_export(body, is_json=is_json)
        except (ValueError, zlib.error) as error:
            inbox.problem = f"an OTLP export: {error}"
            self.send_error(400)
            return
        reply = b"{}" if is_json else b""
        self.send_response(200)
        self.send_header("Content-Type", "application/json" if is_json else "application/x-protobuf")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def _body(self, room: int) -> bytes:
        if "chunked" in self.headers.get("Transfer-Encoding", "").lower():
            body = bytearray()
            while size := int(self.rfile.readline(100).partition(b";")[0], 16):
                body += self.rfile.read(_within(size, room - len(body)))
                self.rfile.readline(2)
            self.rfile.readline(2)
        else:
            body = bytearray(self.rfile.read(_within(int(self.headers.get("Content-Length", 0)), room)))
        if self.headers.get("Content-Encoding", "").lower() not in ("gzip", "deflate"):
            return bytes(body)
        plain = zlib.decompressobj(_GZIP_OR_ZLIB).decompress(body, room + 1)
        _within(len(plain), room)
        return plain

    def log_message(self, format: str, *args: Any) -> None:
        """The default writes each request to stderr."""


def _within(size: int, room: int) -> int:
    if not 0 <= size <= room:
        raise ValueError(f"the spans of one trial are limited to {MOST_BYTES // 2**20} MiB")
    return size
