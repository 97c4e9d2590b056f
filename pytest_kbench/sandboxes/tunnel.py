"""Serving a listening socket from threads, and joining two connections."""

import contextlib
import select
import socket
import threading
from collections.abc import Callable

CONNECT_TIMEOUT_S = 30
_MOST_CONNECTIONS = 256


class Door:
    """Hands each connection of `listener` to `serve`, in a thread, while it is open. It must be closed."""

    def __init__(self, listener: socket.socket, serve: Callable[[socket.socket], None]) -> None:
        self.port: int = listener.getsockname()[1]
        self._listener = listener
        self._serve = serve
        self._lock = threading.Lock()
        self._connections: set[socket.socket] = set()
        self._open = True
        threading.Thread(target=self._accept, daemon=True).start()

    def set_open(self, is_open: bool) -> None:
        """Shutting it also cuts the connections made so far."""
        with self._lock:
            self._open = is_open
            for connection in () if is_open else self._connections:
                _shut(connection, socket.SHUT_RDWR)

    def close(self) -> None:
        self.set_open(False)
        _shut(self._listener, socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener, contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                with self._lock:
                    if self._open and len(self._connections) < _MOST_CONNECTIONS:
                        self._connections.add(connection)
                        threading.Thread(target=self._handle, args=(connection,), daemon=True).start()
                    else:
                        connection.close()

    def _handle(self, connection: socket.socket) -> None:
        with connection:
            try:
                with contextlib.suppress(OSError):
                    self._serve(connection)
            finally:
                with self._lock:
                    self._connections.remove(connection)


def forward(connection: socket.socket, port: int) -> None:
    """Join `connection` to a port of this machine's loopback."""
    with socket.socket() as upstream:
        upstream.connect(("127.0.0.1", port))
        join(connection, upstream)


def join(client: socket.socket, upstream: socket.socket) -> None:
    """Pass bytes both ways as they arrive, until both sides have finished or the client is cut off."""
    other = {client: upstream, upstream: client}
    unsent = dict.fromkeys(other, b"")
    talking = set(other)
    for end in other:
        end.setblocking(False)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while talking:
        poll = select.poll()
        for end in other:
            may_read = end in talking and not unsent[other[end]]
            events = may_read * select.POLLIN | bool(unsent[end]) * select.POLLOUT
            if events or (end is client and upstream in talking):  # to notice that it is cut off
                poll.register(end, events)
        for descriptor, events in poll.poll():
            end = client if descriptor == client.fileno() else upstream
            if not unsent[end] and (end not in talking or unsent[other[end]]):
                return
            if end in talking and not unsent[other[end]] and events != select.POLLOUT:
                unsent[other[end]] = end.recv(2**16)
                if not unsent[other[end]]:
                    talking.remove(end)
                    _shut(other[end], socket.SHUT_WR)
        for end in filter(unsent.get, other):
            with contextlib.suppress(BlockingIOError):
                unsent[end] = unsent[end][end.send(unsent[end]) :]


def _shut(end: socket.socket, how: int) -> None:
    with contextlib.suppress(OSError):
        end.shutdown(how)
