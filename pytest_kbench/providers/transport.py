"""Sending a request to a provider, again and again if that may help."""

import base64
import contextlib
import functools
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

import httpx

from pytest_kbench.providers.access import Upstream
from pytest_kbench.providers.failures import ProviderFailure, http_failure
from pytest_kbench.system.clock import CLOCK
from pytest_kbench.system.secrets import MASK, SHORTEST_SECRET

LARGEST_BODY = 64 * 2**20
_CONNECT_TIMEOUT_S = 15
_A_WEEK_S = 7 * 86_400
_TRIES_TO_CONNECT = 3
"""A wrong address should not take minutes to show."""


class Broken(Exception):
    """The connection failed, or the reply stopped before its end."""

    def __init__(self, failure: ProviderFailure) -> None:
        super().__init__(failure.message)
        self.failure = failure


@dataclass(frozen=True, slots=True)
class Response:
    status: int
    headers: Mapping[str, str]
    """With names in lower case."""
    body: bytes = b""
    chunks: Iterator[bytes] | None = None
    """In place of `body` while the reply still arrives. It raises `Broken`."""
    failure: ProviderFailure | None = None


def send(
    upstream: Upstream,
    method: str,
    target: str,
    headers: Mapping[str, str],
    body: bytes,
    *,
    timeout_s: float,
    stream: bool = False,
) -> Response:
    """One try. `timeout_s` limits a whole reply, or each silence of one that is streamed."""
    missing: list[Response] = []
    for url in upstream.urls(target):
        response = _send(upstream, method, httpx.URL(url), headers, body, timeout_s, stream)
        if response.status != 404:
            # Whatever else lives at the second address must not hide that a model was not found.
            is_api = "html" not in response.headers.get("content-type", "") and response.status != 405
            return response if is_api or not missing else missing[0]
        missing.append(response)
    return missing[0]


def _send(
    upstream: Upstream,
    method: str,
    url: httpx.URL,
    headers: Mapping[str, str],
    body: bytes,
    timeout_s: float,
    stream: bool,
) -> Response:
    sent = {**headers, "accept-encoding": "identity", **upstream.headers()}
    if url.userinfo:
        login = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
        sent["authorization"] = f"Basic {login}"
    timeout = httpx.Timeout(timeout_s, connect=min(timeout_s, _CONNECT_TIMEOUT_S)).as_dict()
    encoded = [(name.encode(), value.encode("latin-1")) for name, value in sent.items()]
    request = httpx.Request(method, url, headers=encoded, content=body, extensions={"timeout": timeout})
    deadline = time.monotonic() + timeout_s
    try:
        response = _pool(upstream.proxy, url.scheme).handle_request(request)
    except httpx.LocalProtocolError:  # its message would quote the header, which may be the key
        return Response(
            400, {}, failure=ProviderFailure("bad_request", "the request has a malformed header", 400)
        )
    except httpx.TransportError as error:
        reached = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError)
        message = f"no answer from {url.netloc.decode()}: {error or type(error).__name__}"
        return Response(
            502, {}, failure=ProviderFailure("no_answer" if reached else "connection", message, passing=True)
        )
    status, received = response.status_code, dict(response.headers)
    if stream and response.is_success:
        return Response(status, received, chunks=_chunks(response, None))
    try:
        data = b"".join(_chunks(response, deadline))
    except Broken as broken:
        return Response(502, {}, failure=broken.failure)
    if response.is_success:
        return Response(status, received, data)
    if len(upstream.api_key) >= SHORTEST_SECRET:  # some providers quote a bad key
        data = data.replace(upstream.api_key.encode(), MASK.encode())
    return Response(status, received, data, failure=http_failure(status, data, received.get("retry-after")))


def send_to_gateway(
    upstream: Upstream, method: str, target: str, headers: Mapping[str, str], body: bytes, *, timeout_s: float
) -> Response:
    """As `send`, but the gateway's own waits put the limit off, which no socket's timeout can follow."""
    deadline = CLOCK.now() + timeout_s
    response: Future[Response] = Future()

    def ask() -> None:
        try:
            response.set_result(send(upstream, method, target, headers, body, timeout_s=_A_WEEK_S))
        except Exception as error:
            response.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()  # the gateway ends the call when the trial ends
    while (left_s := deadline - CLOCK.now()) > 0:
        with contextlib.suppress(TimeoutError):
            return response.result(left_s)
    return Response(504, {}, failure=ProviderFailure("no_answer", "no answer in time"))


def retrying(
    upstream: Upstream, attempt: Callable[[], Response], wait: Callable[[ProviderFailure, float], bool]
) -> Response:
    """The first response that another try would not better. `wait` sleeps, or says False to give up."""
    failures = 0
    while True:
        response = attempt()
        failure, failures = response.failure, failures + 1
        if not (failure and failure.passing) or (
            failure.kind == "connection" and failures >= _TRIES_TO_CONNECT
        ):
            return response
        delay_s = upstream.retries.delay_s(failures, failure.retry_after_s)
        if delay_s is None or not wait(failure, delay_s):
            return response


def _chunks(response: httpx.Response, deadline: float | None) -> Iterator[bytes]:
    size = 0
    try:
        for chunk in response.iter_bytes():
            size += len(chunk)
            if size > LARGEST_BODY:
                raise Broken(
                    ProviderFailure("bad_reply", f"the reply is larger than {LARGEST_BODY >> 20} MiB")
                )
            if deadline and time.monotonic() > deadline:
                raise httpx.ReadTimeout("timed out")
            yield chunk
    except httpx.RequestError as error:
        raise Broken(
            ProviderFailure("cut_stream", f"the reply was cut off: {error}", passing=True)
        ) from error
    finally:
        response.close()


@functools.cache
def _certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()


class _Pool(httpx.HTTPTransport):
    handle_request = httpx.HTTPTransport.handle_request  # as it is before an agent's calls are rerouted


def new_pool(proxy: str | None, scheme: str) -> httpx.HTTPTransport:
    """A bare transport follows no redirect and keeps no cookie, so a key goes to one host only."""
    verify = _certificates() if scheme == "https" else False  # plain HTTP need not load them
    limits = httpx.Limits(max_connections=None, keepalive_expiry=30)
    # A model can think for minutes, and routers forget a connection that is silent for that long.
    idle = getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", None)
    probes = [
        (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
        *([(socket.IPPROTO_TCP, idle, 60)] if idle else []),
    ]
    return _Pool(proxy=proxy, verify=verify, limits=limits, socket_options=probes)


_pool = functools.cache(new_pool)
