"""Passing a call on to its provider, with the real key."""

import dataclasses
import json
import re
import time
from collections.abc import Callable, Iterator
from urllib.parse import unquote

from pytest_kbench.gateway.calls import ModelCall
from pytest_kbench.gateway.rate_limit import RateLimit
from pytest_kbench.providers.failures import ProviderFailure
from pytest_kbench.providers.loopback import KEY_HEADERS, Exchange
from pytest_kbench.providers.transport import Broken, Response, retrying, send
from pytest_kbench.providers.wires import EVENT_END, WIRES, is_ollamas_own, payloads_of, read_answer

SILENCE_LIMIT_S = 900
"""For a whole reply, or between the parts of a stream. The providers' SDKs give up after 600."""

_PER_CONNECTION = {
    *(
        "connection",
        "keep-alive",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
        "expect",
        "content-length",
    ),
    *("proxy-authorization", "proxy-authenticate", "proxy-connection"),
}
_NOT_SENT = {*_PER_CONNECTION, *KEY_HEADERS, "host", "cookie", "x-goog-fieldmask"}
# Besides the key: Google's switches that would hide the token counts, or make a good reply look broken.
_NOT_ASKED = re.compile(r"\$?(?:key|fields|callback)(?:=|$)|\$?alt=(?!sse$|json$)|$")
_NEEDED = re.compile(r"alt=sse|api-version=[\w-]+")
_NOT_RETURNED = {*_PER_CONNECTION, "content-encoding", "set-cookie", "alt-svc"}
_FREE_REFUSALS = 10
"""While a provider serves the rest of the session, a 429 only means that it was not this call's turn."""


class Forwarding:
    def __init__(self, call: ModelCall, limit: RateLimit, hold: Callable[[float], object]) -> None:
        """`hold` sleeps for the rate limit, or raises to give the call up."""
        self._call, self._limit, self._hold = call, limit, hold
        self._free_refusals = _FREE_REFUSALS
        options = (call.fields or {}).get("stream_options")
        self._options = options if isinstance(options, dict) else {}
        streams_chat = call.wire == "chat" and call.stream and not is_ollamas_own(call.path)
        self.asks_for_usage = streams_chat and not self._options.get("include_usage")
        """OpenAI Chat streams carry no token counts unless asked to, and most agents do not ask."""

    def response(self, wait: Callable[[ProviderFailure, float], bool]) -> Response:
        response = retrying(self._call.upstream, self._in_turn if self._call.wire else self._attempt, wait)
        headers = {name: value for name, value in response.headers.items() if name not in _NOT_RETURNED}
        return dataclasses.replace(response, headers=headers)

    def _in_turn(self) -> Response:
        while True:
            self._limit.take_turn(self._hold)
            response = self._attempt()
            failure = response.failure
            if failure is None:
                self._limit.admitted(response.headers)
            if not (failure and failure.passing and failure.status == 429):
                return response
            if not (self._limit.refused(response.headers, failure.retry_after_s) and self._free_refusals):
                return response
            self._free_refusals -= 1
            self._hold(failure.retry_after_s or 0)

    def _attempt(self) -> Response:
        call = self._call
        call.silent_since = time.monotonic()
        headers = {name: value for name, value in call.headers.items() if name not in _NOT_SENT}
        query = [part for part in call.query.split("&") if not _NOT_ASKED.match(unquote(part))]
        response = self._send(headers, query)
        if response.status in (400, 422) and self.asks_for_usage and b"stream_options" in response.body:
            self.asks_for_usage = False
            response = self._send(headers, query)
        if call.wire and response.failure and (response.failure.account or response.status == 403):
            # An agent can provoke this with a header or a parameter. Only a bare request shows a bad key.
            bare = {"content-type": "application/json", **WIRES[call.wire].HEADERS}
            if query or headers != bare:
                response = self._send(bare, list(filter(_NEEDED.fullmatch, query)))
        if call.wire and not (response.failure or response.chunks):
            return dataclasses.replace(response, failure=read_answer(WIRES[call.wire], response.body).failure)
        return response

    def _send(self, headers: dict[str, str], query: list[str]) -> Response:
        call, body = self._call, self._call.body
        added = dict(call.upstream.extra_body) if call.wire else {}
        if self.asks_for_usage:
            added["stream_options"] = {**self._options, "include_usage": True}
        if added:
            body = json.dumps({**(call.fields or {}), **added}).encode()
        target = f"{call.path}?{'&'.join(query)}" if query else call.path
        return send(
            call.upstream, call.method, target, headers, body, timeout_s=SILENCE_LIMIT_S, stream=call.stream
        )


def pass_on(call: ModelCall, exchange: Exchange) -> None:
    """For a call that belongs to no trial: one try, and nothing is kept or counted."""
    headers = {name: value for name, value in call.headers.items() if name not in _NOT_SENT}
    query = "&".join(part for part in call.query.split("&") if not part.startswith("key="))
    target = f"{call.path}?{query}" if query else call.path
    response = send(
        call.upstream, call.method, target, headers, call.body, timeout_s=SILENCE_LIMIT_S, stream=True
    )
    headers = {name: value for name, value in response.headers.items() if name not in _NOT_RETURNED}
    if response.failure and not response.body:
        return exchange.reply_error(response.status, response.failure.message)
    exchange.begin_stream(response.status, headers)
    try:
        for chunk in response.chunks or [response.body]:
            exchange.send_chunk(chunk)
        exchange.end_stream()
    except Broken:
        exchange.close_connection = True


def without_usage_event(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """An OpenAI Chat stream as it is when nobody asks for usage: agents index its `choices` unchecked."""
    pending = b""
    for chunk in chunks:
        pending += chunk
        while end := EVENT_END.search(pending):
            event, pending = pending[: end.end()], pending[end.end() :]
            payloads = payloads_of(event) if b"prompt_tokens" in event else []
            if not any(payload.get("usage") and not payload.get("choices") for payload in payloads):
                yield event
    yield pending
