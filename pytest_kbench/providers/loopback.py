"""A small threaded HTTP server on loopback, for the gateway, the span receiver and the scripted model."""

import contextlib
import json
import socket
import threading
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qs

from pytest_kbench.providers.failures import error_body

LARGEST_REQUEST = 64 * 2**20
KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "api-key")


class Exchange(BaseHTTPRequestHandler):
    """One connection, and the request on it that is being answered."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Any
    body: bytes

    def keys(self) -> list[str]:
        """Whatever the client offers as its key."""
        offered = [self.headers.get(name, "").split(" ")[-1] for name in KEY_HEADERS]
        return [key for key in (*offered, *parse_qs(self.path.partition("?")[2]).get("key", ())) if key]

    def hung_up(self) -> bool:
        """Whether the client has stopped waiting for its reply."""
        try:
            return not self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def reply(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        head = self._head(status, {**headers, "content-length": str(len(body))})
        self._write(head if self.command == "HEAD" else head + body)

    def reply_json(self, status: int, value: object, headers: Mapping[str, str] | None = None) -> None:
        self.reply(
            status, {"content-type": "application/json", **(headers or {})}, json.dumps(value).encode()
        )

    def reply_error(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        self.reply_json(status, error_body(status, message), headers)

    def begin_stream(self, status: int, headers: Mapping[str, str]) -> None:
        self._write(self._head(status, {**headers, "transfer-encoding": "chunked"}))

    def send_chunk(self, chunk: bytes) -> None:
        if chunk:
            self._write(b"%x\r\n%b\r\n" % (len(chunk), chunk))

    def end_stream(self) -> None:
        self._write(b"0\r\n\r\n")

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _serve(self) -> None:
        try:
            self.body = self._read_body()
        except ValueError:
            self.close_connection = True
            self.server.too_large(self)
            self.reply_error(413, f"a request needs a valid length, of at most {LARGEST_REQUEST >> 20} MiB")
            return
        if self.headers.get("upgrade", "").lower() == "websocket":
            self.reply_error(426, "websockets are not served here: use HTTP")  # codex then falls back
        else:
            self.server.answer(self)
        self.body = b""

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def _read_body(self) -> bytes:
        if "chunked" not in self.headers.get("transfer-encoding", "").lower():
            return self._read(int(self.headers.get("content-length", 0)), LARGEST_REQUEST)
        body = bytearray()
        while size := int(self.rfile.readline(200).partition(b";")[0], 16):
            body += self._read(size, LARGEST_REQUEST - len(body))
            self.rfile.readline(200)
        while self.rfile.readline(2**16).strip():  # trailers
            pass
        return bytes(body)

    def _read(self, size: int, most: int) -> bytes:
        if not 0 <= size <= most or len(data := self.rfile.read(size)) < size:
            raise ValueError(size)
        return data

    def _head(self, status: int, headers: Mapping[str, str]) -> bytes:
        reason = self.responses.get(status, ("Status",))[0]
        lines = [f"HTTP/1.1 {status} {reason}", *(f"{name}: {value}" for name, value in headers.items())]
        return "\r\n".join([*lines, "", ""]).encode("latin-1", errors="replace")

    def _write(self, data: bytes) -> None:
        try:
            self.connection.sendall(data)
        except OSError:
            self.close_connection = True


class LoopbackServer:
    """Listens from when it is made until `close`. Unlike socketserver's, it does not poll."""

    def __init__(
        self,
        answer: Callable[[Exchange], None],
        too_large: Callable[[Exchange], None] = lambda _: None,
        *,
        port: int = 0,
    ) -> None:
        """`too_large` hears of a request whose body cannot be read, before it is refused."""
        self.answer, self.too_large = answer, too_large
        self._listener = socket.create_server(("127.0.0.1", port), backlog=256)
        self.port: int = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._connections: set[socket.socket] = set()
        self._closed = False
        self._acceptor = threading.Thread(target=self._accept, name="kbench-listener", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", self.port), timeout=5).close()  # wakes `accept`
        self._acceptor.join(5)
        self._listener.close()
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        while not self._closed:
            try:
                connection, address = self._listener.accept()
            except OSError:
                threading.Event().wait(0.05)  # out of descriptors, until some connection ends
                continue
            if self._closed:
                return connection.close()
            self._connections.add(connection)
            threading.Thread(target=self._converse, args=(connection, address), daemon=True).start()

    def _converse(self, connection: socket.socket, address: Any) -> None:
        with connection, contextlib.suppress(OSError):
            try:
                Exchange(connection, address, self)  # type: ignore[arg-type]
            finally:
                self._connections.discard(connection)
