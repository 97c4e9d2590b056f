"""Where an agent sends its spans: a loopback OTLP/HTTP endpoint, and kensa's span file."""

import contextlib
import os
import socket
import threading
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from typing import Any

from pytest_kbench.gateway.otlp.spans import Span, read_export, read_span_file
from pytest_kbench.system.scratch import scratch_folder

MOST_BYTES = 64 * 2**20
"""Of spans in one trial."""


@dataclass
class Inbox:
    """The spans of one trial."""

    url: str
    """As `OTEL_EXPORTER_OTLP_ENDPOINT` takes it."""
    folder: str
    """Where the agent may append to `spans.jsonl`."""
    spans: list[Span] = field(default_factory=list)
    problem: str | None = None
    """Why some spans were lost."""
    room: int = MOST_BYTES


class SpanReceiver:
    """One port and one folder for all the trials of a process, which run one at a time."""

    def __init__(self) -> None:
        self._held = contextlib.ExitStack()  # until the process ends, which removes its scratch folders
        self._folder = str(self._held.enter_context(scratch_folder()))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._origin = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._inboxes: dict[str, Inbox] = {}
        threading.Thread(target=self._accept, name="kbench-otlp", daemon=True).start()

    @contextlib.contextmanager
    def inbox(self) -> Iterator[Inbox]:
        """Complete on exit, when the agent must have stopped."""
        token = os.urandom(12).hex()
        inbox = self._inboxes[token] = Inbox(f"{self._origin}/{token}", self._folder)
        try:
            yield inbox
        finally:
            del self._inboxes[token]
            self._take_file(inbox)

    def _take_file(self, inbox: Inbox) -> None:
        file = f"{self._folder}/spans.jsonl"
        try:
            if os.stat(file).st_size > inbox.room or not os.path.isfile(file):
                raise ValueError(f"it is not a file of at most {MOST_BYTES // 2**20} MiB")
            with open(file, encoding="utf-8-sig", errors="replace") as lines:
                inbox.spans += read_span_file(lines.read())
        except FileNotFoundError:
            if os.path.isdir(self._folder):
                return
        except (OSError, ValueError) as error:
            inbox.problem = f"$KENSA_TRACE_DIR/spans.jsonl: {error}"
        self._held.close()
        self._folder = str(self._held.enter_context(scratch_folder()))

    def _accept(self) -> None:
        while True:
            connection, _ = self._listener.accept()

            threading.Thread(target=serve, args=(connection, self._inboxes), daemon=True).start()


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
