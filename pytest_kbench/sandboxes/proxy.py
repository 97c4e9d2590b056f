"""An HTTP(S) proxy that lets a sandbox without a network reach the hosts that its phase allows."""

import base64
import fnmatch
import ipaddress
import socket
import urllib.request
from urllib.parse import unquote, urlsplit

from pytest_kbench.records.sandbox import Network
from pytest_kbench.sandboxes.tunnel import CONNECT_TIMEOUT_S, join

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
