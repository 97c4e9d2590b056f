"""The ways out of a sandbox that has nothing but its own loopback.

A program inside opens a listening socket and hands it over a Unix socket to this process, which then serves
it. So nothing runs inside that an agent could kill, and a byte takes one hop.
"""

import base64
import contextlib
import fnmatch
import functools
import ipaddress
import select
import socket
import threading
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from urllib.parse import unquote, urlsplit

from pytest_kbench.records.sandbox import Network, SandboxSpec

CONNECT_TIMEOUT_S = 30
_MOST_CONNECTIONS = 256


class Listener:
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


_LONGEST_HEAD = 2**16
_HOP_HEADERS = (b"proxy-", b"connection:", b"keep-alive:")


def allows(network: Network, host: str) -> bool:
    """Entries of an allowlist are names, patterns such as `*.example.com`, addresses or address ranges."""
    host = host.lower().rstrip(".")
    return network.mode == "public" or any(_matches(entry.lower(), host) for entry in network.allowed_hosts)


def _matches(entry: str, host: str) -> bool:
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    except ValueError:
        return fnmatch.fnmatchcase(host, entry.rstrip("."))


def serve_proxy(client: socket.socket, network: Network) -> None:
    """Serve one tunnel, or one plain request."""
    head, early = _read_head(client)
    request, *headers = head.split(b"\r\n")
    try:
        method, target, version = request.decode("ascii").split(" ")
        tunnel = method == "CONNECT"
        url = urlsplit(f"https://{target}" if tunnel else target)
        host, port = url.hostname or "", url.port or (443 if tunnel else 80)
        if not host.encode("idna") or not (tunnel or url.scheme == "http"):
            raise ValueError(target)
    except ValueError:
        return _refuse(client, "400 Bad Request", "this is a proxy, and that was no proxy request")
    if not allows(network, host):
        return _refuse(client, "403 Forbidden", f"{host} is not among this task's allowed hosts")

    headers = [line for line in headers if not line.lower().startswith(_HOP_HEADERS)]
    if not tunnel:
        # The next request on this connection could be meant for another host.
        headers.append(b"Connection: close")
    address = host, port
    onward = None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(url.scheme)
    if onward:
        proxy = urlsplit(onward if "://" in onward else f"http://{onward}")
        address = proxy.hostname or "", proxy.port or 80
        if proxy.username:
            login = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
            headers.append(b"Proxy-Authorization: Basic " + base64.b64encode(login))
    elif not tunnel:
        request = f"{method} {url.path or '/'}{'?' if url.query else ''}{url.query} {version}".encode()
    try:
        upstream = socket.create_connection(address, CONNECT_TIMEOUT_S)
    except OSError as error:
        return _refuse(client, "502 Bad Gateway", f"cannot reach {host}:{port}: {error}")
    with upstream:
        if tunnel and not onward:
            client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
            upstream.sendall(early)
        else:
            upstream.sendall(b"\r\n".join((request, *headers, b"", early)))
        return join(client, upstream)


def _read_head(client: socket.socket) -> tuple[bytes, bytes]:
    """The request's head, and what came after it. The head is empty if it never ends."""
    client.settimeout(CONNECT_TIMEOUT_S)
    received = b""
    while len(received) < _LONGEST_HEAD and (chunk := client.recv(_LONGEST_HEAD)):
        received += chunk
        head, ended, early = received.partition(b"\r\n\r\n")
        if ended:
            return head, early
    return b"", b""


def _refuse(client: socket.socket, status: str, why: str) -> None:
    body = f"kbench: {why}\n".encode()
    head = f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    client.sendall(head.encode() + body)


PROXY_VARIABLES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
_LOOPBACK = "localhost,127.0.0.1,::1"


def is_restricted(spec: SandboxSpec) -> bool:
    return not spec.agent_network.mode == spec.grader_network.mode == "public"


def needs_proxy(spec: SandboxSpec) -> bool:
    return is_restricted(spec) and not spec.agent_network.mode == spec.grader_network.mode == "none"


class OwnNetwork:
    """`listen` gives a socket on the sandbox's loopback, at the port that it is given if that is free.

    `neighbours` are the names of its Compose services, which it reaches without the proxy.
    """

    def __init__(
        self, spec: SandboxSpec, listen: Callable[[int], socket.socket], neighbours: Sequence[str] = ()
    ) -> None:
        self._direct = ",".join([_LOOPBACK, *neighbours])
        self.restricted = is_restricted(spec)
        self._networks = {"agent": spec.agent_network, "grader": spec.grader_network}
        self._listen = listen
        self._lock = threading.Lock()
        self._forwards: dict[int, Listener] = {}
        self._proxies: dict[Network, Listener] = {}
        self._grader_commands = 0

    def close(self) -> None:
        for listener in (*self._forwards.values(), *self._proxies.values()):
            listener.close()

    def reach(self, port: int) -> str:
        with self._lock:
            if port not in self._forwards:
                self._forwards[port] = Listener(self._listen(port), functools.partial(forward, port=port))
        return f"http://127.0.0.1:{self._forwards[port].port}"

    @contextlib.contextmanager
    def phase(self, phase: str) -> Iterator[dict[str, str]]:
        """The variables for one command. The grader's proxy serves only while a grader's command runs."""
        network = self._networks[phase]
        if network.mode == "none" or not self.restricted:
            yield {}
            return
        listener = self._proxy(network)
        guarded = network != self._networks["agent"]
        if guarded:
            self._count_grader(listener, +1)
        try:
            through = dict.fromkeys(PROXY_VARIABLES, f"http://127.0.0.1:{listener.port}")
            yield {**through, "no_proxy": self._direct, "NO_PROXY": self._direct, "NODE_USE_ENV_PROXY": "1"}
        finally:
            if guarded:
                self._count_grader(listener, -1)

    def _proxy(self, network: Network) -> Listener:
        def serve(client: socket.socket) -> None:

            serve_proxy(client, network)

        with self._lock:
            if network not in self._proxies:
                self._proxies[network] = Listener(self._listen(0), serve)
            return self._proxies[network]

    def _count_grader(self, listener: Listener, change: int) -> None:
        with self._lock:
            self._grader_commands += change
            listener.set_open(self._grader_commands > 0)
