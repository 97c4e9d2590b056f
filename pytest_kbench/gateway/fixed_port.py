"""The gateway on a port that the user fixes, for a service that was started before the run.

The controller listens there, and passes each call on to the gateway of the process whose trial is waiting for
the service. That process holds a connection open for as long as it waits, so a killed one leaves no claim behind.
"""

import contextlib
import http.client
import json
import re
import secrets
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pytest_kbench.providers.loopback import KEY_HEADERS, Exchange, LoopbackServer
from pytest_kbench.records.errors import TrialError, UsageError

_CLAIMS = "/.kbench/claims/"
_PER_HOP = ("host", "connection", "keep-alive", "transfer-encoding", "content-length", "expect")
_GATEWAY_URL = re.compile(r"http://127\.0\.0\.1:(\d+)/([\w-]+)")
_TOKEN = re.compile(r"sk-kbench-[0-9a-f]{32}")
_NO_RETRY = {"x-should-retry": "false"}


@dataclass
class Claim:
    """One request to the service, and what became of the model calls that it led to."""

    trace_id: str
    calls: int = 0
    problem: str | None = None
    """Why a call that may have been this request's was refused."""

    @property
    def traceparent(self) -> str:
        return f"00-{self.trace_id}-{secrets.token_hex(8)}-01"


@contextlib.contextmanager
def claimed(port: int | None, agent_env: Mapping[str, str]) -> Iterator[Claim]:
    """Calls to `port` reach the gateway that `agent_env` points at. The claim is filled in on exit."""
    claim = Claim(secrets.token_hex(16))
    if port is None:
        yield claim
        return
    token = next(filter(_TOKEN.fullmatch, agent_env.values()), "")
    urls = [url for url in map(_GATEWAY_URL.match, agent_env.values()) if url]
    gateway = {"token": token, "ports": {url[2]: int(url[1]) for url in urls}}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:

        def ask(method: str, body: object) -> dict[str, object]:
            try:
                connection.request(method, _CLAIMS + claim.trace_id, json.dumps(body).encode())
                return dict(json.load(connection.getresponse()))
            except (OSError, ValueError, http.client.HTTPException) as error:
                raise TrialError(f"the gateway on port {port} does not answer: {error}") from error

        ask("PUT", gateway)
        yield claim
        vars(claim).update(ask("DELETE", None))


@dataclass
class _Waiting:
    claim: Claim
    connection: Exchange
    token: str
    ports: Mapping[str, int]
    """Its gateway's, by each provider that it serves."""


class FixedPort:
    def __init__(self, port: int) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[str, _Waiting] = {}
        self._ours: set[str] = set()
        """Every trace id so far: a late call must not go to another trial."""
        try:
            self._server = LoopbackServer(self._answer, port=port)
        except OSError as error:
            raise UsageError(
                f"--kbench-option service.gateway_port: cannot listen on port {port}: {error.strerror}. "
                "Choose a free port, other than the service's own."
            ) from None

    def close(self) -> None:
        self._server.close()

    def _answer(self, exchange: Exchange) -> None:
        if "origin" in exchange.headers:  # the port takes any key, so no web page may use it
            return exchange.reply_error(403, "the kbench gateway does not serve browsers", _NO_RETRY)
        if exchange.path.startswith(_CLAIMS):
            return self._note_claim(exchange, exchange.path.removeprefix(_CLAIMS))
        provider = re.split(r"[/?]", exchange.path.lstrip("/"))[0]
        with self._lock:
            candidates = self._candidates(exchange.headers.get("traceparent", ""))
            if not candidates:
                problem = "no trial is waiting for this call"
            elif len(candidates) > 1:
                problem = (
                    "the service called a model without the trial's traceparent header while several trials "
                    "were in flight. Pass that header on, or run one trial at a time."
                )
            elif provider not in candidates[0].ports:
                urls = ", ".join(f"{self._server.url}/{name}/v1" for name in candidates[0].ports)
                problem = (
                    f"the service called /{provider}, which is no provider with a key in pytest's environment "
                    f"or in the recording. Its base URL can be: {urls or '(nothing)'}."
                )
            else:
                problem = None
                candidates[0].claim.calls += 1
            for waiting in candidates:
                waiting.claim.problem = waiting.claim.problem or problem
        if problem:
            return exchange.reply_error(400, problem, _NO_RETRY)
        return _relay(exchange, candidates[0].ports[provider], candidates[0].token)

    def _candidates(self, traceparent: str) -> list[_Waiting]:
        trace_id = "".join(traceparent.lower().split("-")[1:2])
        ids = [trace_id] if trace_id in self._ours else list(self._waiting)
        return [one for one in map(self._waiting.get, ids) if one and not one.connection.hung_up()]

    def _note_claim(self, exchange: Exchange, trace_id: str) -> None:
        with self._lock:
            waiting = self._waiting.pop(trace_id, None)
            if exchange.command == "PUT":
                self._ours.add(trace_id)
                self._waiting[trace_id] = _Waiting(Claim(trace_id), exchange, **json.loads(exchange.body))
        exchange.reply_json(200, vars(waiting.claim) if waiting else {})


def _relay(exchange: Exchange, port: int, token: str) -> None:
    headers = {n: v for n, v in exchange.headers.items() if n.lower() not in (*_PER_HOP, *KEY_HEADERS)}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        try:
            headers["authorization"] = f"Bearer {token}"
            connection.request(exchange.command, exchange.path, exchange.body, headers)
            response = connection.getresponse()
            headers = {name: value for name, value in response.getheaders() if name.lower() not in _PER_HOP}
            if not response.chunked:
                return exchange.reply(response.status, headers, response.read())
            exchange.begin_stream(response.status, headers)
            while chunk := response.read1():
                exchange.send_chunk(chunk)
            exchange.end_stream()
        except (OSError, ValueError, http.client.HTTPException):
            exchange.close_connection = True  # the service sees the cut that we saw
