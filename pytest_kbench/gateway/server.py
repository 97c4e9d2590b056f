"""The loopback endpoint: from a request's token and path to a trial's meter and a provider."""

import contextlib
import dataclasses
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from urllib.parse import unquote

from pytest_kbench.gateway import AGENT
from pytest_kbench.gateway.blame import AgentTime, Blame, Ruling, Traffic
from pytest_kbench.gateway.calls import ModelCall, Tracer
from pytest_kbench.gateway.forwarding import SILENCE_LIMIT_S, Forwarding, pass_on, without_usage_event
from pytest_kbench.gateway.rate_limit import RateLimit
from pytest_kbench.gateway.replay.player import Divergence, Replayer
from pytest_kbench.gateway.replay.recording import RecordingWriter
from pytest_kbench.providers.access import Upstream
from pytest_kbench.providers.failures import REFUSAL_HEADER, ProviderFailure
from pytest_kbench.providers.loopback import Exchange, LoopbackServer
from pytest_kbench.providers.prices import Prices, unknown_price
from pytest_kbench.providers.transport import Broken, Response
from pytest_kbench.providers.wires import WIRES, read_answer, usage_in, wire_of
from pytest_kbench.providers.wires.shapes import ModelReply
from pytest_kbench.records.outcome import TraceEvent, Usage
from pytest_kbench.system.clock import CLOCK

UNPRICED = "unpriced_model"
_LAST_BYTES_S = 2.0
"""An agent can be gone once it has a stream's last event, before the stream has ended here."""
_BETWEEN_CALLS_S = 0.05
_WAIT_STEP_S = 0.1
_KEEP_ALIVE = re.compile(rb'(?:\s|:[^\n]*\n|event: ?ping\r?\n|data: ?\{"type": ?"ping"\})*+')
"""What OpenRouter and Anthropic send while the model says nothing."""


class _Abandoned(Exception):
    """Nobody waits for the call's reply any longer."""


@dataclass(frozen=True, slots=True, kw_only=True)
class MeterSetup:
    """What a trial's meter is told, and whom it tells."""

    provider: str
    model: str | None
    fixed_opening: bool
    prices: Prices
    capped: bool
    """The run or the trial has a cap, so no call may go unpriced."""
    trial_cap_usd: float | None
    spend: Callable[[float | None], None]
    flag: Callable[[str, str], None]
    show_live: Callable[[Iterable[TraceEvent]], None]
    stop_agent: Callable[[], None]
    rate_limit: Callable[[ModelCall], RateLimit]
    agent_time: Callable[[], AgentTime | None]
    recorder: RecordingWriter | None = None
    replayer: Replayer | None = None


class Meter:
    """One trial's traffic: it passes the calls on, and keeps their trace, cost and faults."""

    def __init__(self, setup: MeterSetup) -> None:
        self._setup = setup
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._blame = Blame(setup.provider, setup.model, fixed_opening=setup.fixed_opening)
        self._tracer = Tracer()
        self._live_tracer = Tracer()
        """Taken from at each call, so its order may differ from the stored trace's."""
        self._usages: list[Usage] = []
        self._spent_usd = 0.0
        self._called = False
        self._incomplete = False
        """A provider has left a gap in the trial's traffic."""
        self._open: list[ModelCall] = []
        """Not booked yet."""
        self._booking = 0
        self.ruling: Ruling | None = None

    def serve(self, call: ModelCall, exchange: Exchange) -> None:
        if call.role == AGENT:
            self.note_attempt()
        if call.wire and call.fields is None:
            return exchange.reply_error(400, "the body must be a JSON object, and not compressed")
        if refusal := self._refusal(call):
            return _refuse(exchange, refusal)
        with self._changed:
            self._open.append(call)
            if call.role == AGENT and call.wire:
                self._setup.show_live(self._live_tracer.take_results(call))
        try:
            self._relay(call, exchange)
        except Divergence as divergence:
            _refuse(exchange, self.end(divergence.ruling))
        except _Abandoned:
            exchange.reply_error(503, "the trial has ended", {"x-should-retry": "false"})
        finally:
            with self._changed:
                self._open.remove(call)
                self._changed.notify_all()

    def note_attempt(self) -> None:
        """The agent has reached the gateway, if only to be turned away."""
        self._called = True

    def take(self, silence_s: float | None) -> Traffic:
        """What the agent's calls came to since the last time.

        With `silence_s`, an open call gets that long to show whether its provider or the agent was too slow.
        """
        with self._changed:
            for call in self._open:
                call.abandoned = call.role == AGENT
            if silence_s and not (self.ruling or self._blame.trouble):
                self._await_sign_of_life(min(max(silence_s, _LAST_BYTES_S), SILENCE_LIMIT_S))
            self._await_calls(0 if self._blame.trouble else _LAST_BYTES_S)
            if self._open and not self._blame.trouble:
                waited_s = time.monotonic() - min(call.began for call in self._open)
                detail = f"a model call was still open after {waited_s:.0f} s; its tokens are not counted"
                self._setup.flag("unfinished_call", detail)
            traffic = Traffic(
                events=self._tracer.take(),
                usage=Usage.total(self._usages),
                ruling=self.ruling or self._blame.trouble,
                healthy=self._called and not self._blame.doubt,
                overflow=self._blame.overflow,
            )
            self._usages, self._called = [], False
            if traffic.ruling and traffic.ruling.status == "provider_error":
                # It has been told. A benchmark that goes on gives the provider another chance.
                self.ruling = self._blame.trouble = None
                self._incomplete = True
            return traffic

    def close(self) -> None:
        self._closed.set()
        with self._changed:
            self._await_calls(0)

    @property
    def provider_failed(self) -> bool:
        return self._incomplete or self._blame.trouble is not None

    def _await_calls(self, patience_s: float) -> None:
        self._changed.wait_for(lambda: not self._open, patience_s)
        self._changed.wait_for(lambda: not self._booking)

    def _await_sign_of_life(self, silence_s: float) -> None:
        calls = (call for call in self._open if call.role == AGENT and call.wire and self._blame.counts(call))
        silences = {call.silent_since: call for call in calls if call.silent_since}
        if not silences:
            return
        since, call = min(silences.items())
        left_s = since + silence_s - time.monotonic()
        if not self._changed.wait_for(lambda: call not in self._open or call.silent_since != since, left_s):
            message = f"no answer for {time.monotonic() - since:.0f} s"
            self._blame.failed(call, ProviderFailure("no_answer", message, passing=True), for_good=False)

    def _refusal(self, call: ModelCall) -> Ruling | None:
        setup, provider = self._setup, call.upstream.provider.name
        if call.role != AGENT:
            return None
        if self.ruling is None and setup.capped:
            with self._changed:
                self._await_calls(_BETWEEN_CALLS_S if setup.trial_cap_usd else 0)
            if setup.trial_cap_usd and self._spent_usd >= setup.trial_cap_usd:
                cap = f"--kbench-max-trial-cost is ${setup.trial_cap_usd:g}"
                message = f"the agent has spent ${self._spent_usd:.4g}, and {cap}"
                self.end(Ruling("agent_error", "cost_cap", message))
        if (
            self.ruling is None
            and setup.capped
            and call.wire
            and not setup.prices.knows(provider, call.model)
        ):
            unpriced = Ruling("agent_error", UNPRICED, unknown_price(call.model))
            if setup.model is None:
                return self.end(unpriced)
            setup.flag(UNPRICED, unpriced.message)
            return unpriced
        return self.ruling

    def end(self, ruling: Ruling) -> Ruling:
        with self._changed:
            self.ruling = self.ruling or ruling
        self._setup.stop_agent()
        return ruling

    def _relay(self, call: ModelCall, exchange: Exchange) -> None:
        def retry_after(failure: ProviderFailure, delay_s: float) -> bool:
            if call.role == AGENT and call.wire:
                with self._changed:
                    self._blame.failed(call, failure, for_good=False)
            # A try that got a refusal was a wait too. One that got nothing must let the time run out.
            since = call.silent_since if failure.status else None
            return self._wait(call, exchange, delay_s, since)

        def hold(delay_s: float) -> None:
            if not self._wait(call, exchange, delay_s):
                raise _Abandoned

        setup = self._setup
        forwarding = Forwarding(call, setup.rate_limit(call), hold)
        response = setup.replayer.response(call) if setup.replayer else None
        call.cached = response is not None
        response = response or forwarding.response(retry_after)
        if response.chunks is not None:
            return self._stream(call, response, exchange, hide_usage=forwarding.asks_for_usage)
        latency_s = time.monotonic() - call.began
        with self._books():
            ruling = None
            if call.role == AGENT and call.wire and response.failure:
                with self._changed:
                    given_up = response.failure.passing and exchange.hung_up()
                    ruling = self._blame.failed(call, response.failure, for_good=not given_up)
            if ruling:
                _refuse(exchange, self.end(ruling))
            elif response.failure and not response.body:
                exchange.reply_error(response.status, response.failure.message)
            else:
                exchange.reply(response.status, response.headers, response.body)
            self._book(call, response, latency_s)

    def _wait(self, call: ModelCall, exchange: Exchange, delay_s: float, since: float | None = None) -> bool:
        """Sleep with the clock stopped. False if the caller has gone: a reply that nobody reads is billed too."""
        call.silent_since = None
        until = time.monotonic() + delay_s
        while not (call.abandoned or (call.role == AGENT and self.ruling) or exchange.hung_up()):
            now = time.monotonic()
            if (step_s := min(until - now, _WAIT_STEP_S)) <= 0:
                return not self._closed.is_set()
            with self._changed:
                if call.role != AGENT:
                    CLOCK.give_back(step_s)
                elif (agent := self._setup.agent_time()) and not any(c.silent_since for c in self._open):
                    agent.count_wait(since or now, now + step_s)
                    since = since or now
                else:  # another of its calls is being served
                    since = None
            if self._closed.wait(step_s):
                break
        return False

    def _stream(self, call: ModelCall, response: Response, exchange: Exchange, *, hide_usage: bool) -> None:
        received = bytearray()

        def kept() -> Iterator[bytes]:
            # If the agent hangs up, the rest is still read: it is billed, and the counts come last.
            for chunk in response.chunks or ():
                received.extend(chunk)
                if not _KEEP_ALIVE.fullmatch(chunk):
                    with self._changed:
                        call.silent_since = time.monotonic()
                        self._changed.notify_all()
                yield chunk
                if self._closed.is_set():
                    return

        exchange.begin_stream(response.status, response.headers)
        broken = None
        try:
            for chunk in without_usage_event(kept()) if hide_usage else kept():
                exchange.send_chunk(chunk)
        except Broken as error:
            broken = error.failure
        latency_s = time.monotonic() - call.began
        with self._books():
            if broken:
                exchange.close_connection = True
            else:
                exchange.end_stream()
            failure = self._book(call, dataclasses.replace(response, body=bytes(received)), latency_s)
            if failure and call.role == AGENT:
                with self._changed:
                    ruling = self._blame.was_cut(call, broken or failure)
                if ruling:
                    self.end(ruling)

    @contextlib.contextmanager
    def _books(self) -> Iterator[None]:
        """Held from before the agent has its whole reply, so that `take` never misses a finished call."""
        with self._changed:
            self._booking += 1
        try:
            yield
        finally:
            with self._changed:
                self._booking -= 1
                self._changed.notify_all()

    def _book(self, call: ModelCall, response: Response, latency_s: float) -> ProviderFailure | None:
        setup = self._setup
        if response.failure:
            answer = ModelReply(failure=response.failure)
        elif call.wire:
            answer = read_answer(WIRES[call.wire], response.body)
        else:
            answer = ModelReply(usage=usage_in(response.body) if call.method == "POST" else Usage())
        if call.wire and call.role == AGENT and not answer.failure:
            with self._changed:
                self._blame.succeeded(call)
        if answer.failure and answer.failure.providers_fault:
            self._incomplete |= call.role != AGENT
        elif setup.recorder:
            setup.recorder.add(call, response, answer)
        billed = not answer.failure and (call.wire or answer.usage.input_tokens is not None)
        if billed:
            answer = dataclasses.replace(answer, usage=self._priced(call, answer))
            if not call.cached:
                self._spend(call, answer.usage.cost_usd)
        if call.role == AGENT:
            with self._changed:
                if billed:
                    self._usages.append(answer.usage)
                    # A replay must meet the trial's cap where the recorded run did. A cache must not.
                    if not (call.cached and setup.recorder):
                        self._spent_usd += answer.usage.cost_usd or 0
                if call.wire:
                    self._tracer.add(call, answer, latency_s)
                    self._live_tracer.add(call, answer, latency_s)
                    setup.show_live(self._live_tracer.take())
        return answer.failure

    def _spend(self, call: ModelCall, cost_usd: float | None) -> None:
        if cost_usd is not None or call.wire:
            self._setup.spend(cost_usd)
        if cost_usd is None and self._setup.capped:
            if call.wire and call.role == AGENT:
                message = (
                    f"the replies of {call.model} hold no token counts, so the cost cap cannot be kept. Have "
                    "the server send its usage, or leave the cap out."
                )
                self.end(Ruling("agent_error", UNPRICED, message))
            else:
                self._setup.flag(
                    "unknown_cost", f"a call to {call.model} has no known cost, so the cap missed it"
                )

    def _priced(self, call: ModelCall, answer: ModelReply) -> Usage:
        prices, provider = self._setup.prices, call.upstream.provider.name
        # An alias or a deployment has no price, but the reply names the model behind it.
        costs = (
            prices.cost(provider, model, answer.usage, hour_cache_tokens=answer.hour_cache_tokens)
            for model in (call.model, answer.model)
            if model
        )
        cost_usd = next((cost for cost in costs if cost is not None), None)
        return answer.usage.model_copy(update={"cost_usd": cost_usd, "source": "gateway"})


def _refuse(exchange: Exchange, ruling: Ruling) -> None:
    """400 is the one status that no agent CLI retries for long."""
    headers = {REFUSAL_HEADER: f"{ruling.status} {ruling.kind}", "x-should-retry": "false"}
    exchange.reply_error(400, ruling.message, headers)


_TARGET = re.compile(
    r"/(?P<provider>[\w-]+)(?:\.(?P<token>[\w-]+))?(?P<path>/[\w./:%@+~-]*)(?:\?(?P<query>[!-\"$-~]*))?",
    re.ASCII,
)
_BESIDE_GENERATING = re.compile(
    r"GET (?:/v1\w*)?/models(?:/[^/:]+)?"
    r"|POST (?:/v1\w*)?/(?:embeddings|moderations|responses/(?:compact|input_tokens)|messages/count_tokens"
    r"|models/[^/:]+:(?:countTokens|embedContent|batchEmbedContents))"
    r"|POST /deployments/[^/]+/embeddings|GET /api/(?:tags|version)|POST /api/(?:show|embed|embeddings)"
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Permission:
    """What one token is good for."""

    meter: Meter | None
    """None outside any trial."""
    role: str
    upstreams: Mapping[str, Upstream]
    whole_api: bool = False
    """Also files, batches and the rest of the account: for an agent that is not isolated anyway."""


class Gateway:
    """One for each worker, listening from when it is made until `close`."""

    def __init__(self) -> None:
        self._permissions: dict[str, Permission] = {}
        self.standing_token = _new_token()
        """For an agent in this process, which may keep its client. It stands for the trial now running."""
        self._server = LoopbackServer(self._answer)
        self.port, self.url = self._server.port, self._server.url

    def admit(self, permission: Permission, *, in_process: bool) -> str:
        """A token that is good until `dismiss`."""
        token = self.standing_token if in_process else _new_token()
        self._permissions[token] = permission
        return token

    def dismiss(self, meter: Meter | None) -> None:
        self._permissions = {
            token: permission
            for token, permission in self._permissions.items()
            if permission.meter is not meter
        }

    def close(self) -> None:
        self._server.close()

    def _answer(self, exchange: Exchange) -> None:
        permissions = self._permissions
        target = _TARGET.fullmatch(exchange.path)
        keys = (*exchange.keys(), target["token"] if target else None)
        permission = next((permissions[key] for key in keys if key in permissions), None)
        upstream = permission.upstreams.get(target["provider"]) if permission and target else None
        if permission and target and upstream:
            path = upstream.path_below_base(target["path"])
            if _allowed(exchange.command, path, whole_api=permission.whole_api):
                call = ModelCall(
                    role=permission.role,
                    upstream=upstream,
                    method=exchange.command,
                    path=path,
                    query=target["query"] or "",
                    headers={
                        name.lower(): " ".join(value.split()) for name, value in exchange.headers.items()
                    },
                    body=exchange.body,
                )
                return (permission.meter.serve if permission.meter else pass_on)(call, exchange)
        # A worker runs one trial at a time, so this was its agent's doing. CLIs send HEAD to warm up.
        for other in list(permissions.values()):
            if other.meter and other.role == AGENT and exchange.command == "POST":
                other.meter.note_attempt()
        if permission is None:
            return exchange.reply_error(
                401, "the kbench gateway takes only the key in this trial's variables"
            )
        return exchange.reply_error(
            404, "the kbench gateway does not serve this path", {"x-should-retry": "false"}
        )


def _new_token() -> str:
    return f"sk-kbench-{secrets.token_hex(16)}"


def _allowed(method: str, path: str, *, whole_api: bool) -> bool:
    plain = unquote(path)
    if ".." in plain or re.search(r"[%\\?#]|//", plain):  # the path must stay below the base URL
        return False
    return whole_api or bool(
        (method == "POST" and wire_of(path)) or _BESIDE_GENERATING.fullmatch(f"{method} {plain}")
    )
