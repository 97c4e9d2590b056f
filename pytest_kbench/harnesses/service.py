"""A running HTTP service as the harness: OpenAI-compatible, or by a request template and a path to the answer."""

import contextlib
import dataclasses
import json
import re
import socket
import threading
import urllib.request
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import httpx
from pydantic import Field

from pytest_kbench.gateway.fixed_port import claimed
from pytest_kbench.gateway.replay.masking import map_strings
from pytest_kbench.providers.access import provider_variables
from pytest_kbench.providers.transport import LARGEST_BODY, new_pool
from pytest_kbench.providers.wires import EVENT_END, WIRES, payloads_of, read_answer
from pytest_kbench.providers.wires.shapes import given, text_of
from pytest_kbench.records.errors import TrialError, UsageError, choices
from pytest_kbench.records.harness import Context, Harness, HarnessInfo, Task, Turn
from pytest_kbench.records.outcome import ErrorInfo, Outcome, TraceEvent
from pytest_kbench.records.sandbox import Isolation
from pytest_kbench.records.settings import Options, Settings
from pytest_kbench.system.clock import CLOCK
from pytest_kbench.system.secrets import without_password
from pytest_kbench.system.text import tail

_SLOT = re.compile(r"\{\{\s*(\w+)\s*\}\}")
_SLOTS = ("input", "messages", "session", "tools", "model")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_CONNECT_TIMEOUT_S = 15
_DOWN = (502, 503, 504)
_NOTHING = object()


class ServiceOptions(Options):
    request: str | None = None
    """The body as JSON with slots, or `@FILE`."""
    answer: str | None = None
    """Where the answer is in the reply or in each of its events, such as `data.reply`. `.` is the whole body."""
    event: str | None = Field(None, pattern=r"^[^=]+=.+$")
    """`PATH=VALUE`: only such events of a stream hold the answer. A server-sent event's name is at `event`."""
    headers: str = ""
    """`Name: value; Name: value`, with `$VARIABLE`s."""
    model: str | None = None
    stream: bool = False
    gateway_port: int | None = Field(None, gt=0, lt=2**16)


class Service(Harness):
    def __init__(self, settings: Settings, address: str) -> None:
        self._settings = settings
        self._options = options = settings.options_for("service", ServiceOptions)
        self._template = _template(options, settings)
        self._url, name = _url_and_name(address, settings, is_openai=self._template is None)
        self._headers, self._secrets = _headers(options.headers, provider_variables(settings))
        self._session = ""
        """Of the benchmark's session that is under way."""
        slots = set(_SLOTS if self._template is None else _SLOT.findall(json.dumps(self._template)))
        self._takes_tools = "tools" in slots
        self._info = HarnessInfo(name=name, on_host=True)
        if slots & {"messages", "session"}:
            chats: Any = "messages" if "messages" in slots else "session"
            self._info = dataclasses.replace(self._info, modes=("task", "session"), chats=chats)

    @property
    def info(self) -> HarnessInfo:
        return self._info

    def probe(self, isolation: Isolation) -> None:
        """Whether the service is up is left to the trials, since a fixture may start it."""
        settings, port = self._settings, self._options.gateway_port
        if port is None:
            if settings.record or settings.replay or settings.cache or settings.max_trial_cost_usd:
                raise UsageError(
                    "a service is recorded, replayed and capped only if it calls its model through the gateway. "
                    "Add --kbench-option service.gateway_port=PORT, and give the service the base URL "
                    "http://127.0.0.1:PORT/PROVIDER/v1."
                )
            return
        for name, value in {**provider_variables(settings), "--kbench-base-url": settings.base_url}.items():
            is_ours = re.search(r"BASE|ENDPOINT|base-url", name)
            if is_ours and re.match(rf"http://(?:127\.0\.0\.1|localhost):{port}/", value or ""):
                raise UsageError(
                    f"{name} points at service.gateway_port, so the gateway would call itself. Set it that way "
                    "for the service alone: for pytest, it is the provider's real address."
                )

    def run(self, task: Task, context: Context) -> Outcome:
        session = task.session or str(uuid.uuid4())
        messages = task.messages or [{"role": "user", "content": task.instruction}]
        outcome = self._ask(self._body(messages, (), session, context), task.timeout_s, context)
        return dataclasses.replace(outcome, session=session, action=None, further_actions=())

    def step(self, turn: Turn, context: Context) -> Outcome:
        if turn.tools and not self._takes_tools:
            raise TrialError(
                f"{context.benchmark} offers tools, and service.request has no {{{{tools}}}}",
                status="unsupported_capability",
            )
        if turn.index == 0:
            self._session = str(uuid.uuid4())
        body = self._body(turn.messages, turn.tools, self._session, context)
        return self._ask(body, turn.timeout_s, context)

    def _ask(self, body: object, timeout_s: float, context: Context) -> Outcome:
        for secret in self._secrets:
            context.files.add_secret(secret)
        port = self._options.gateway_port
        with claimed(port, context.agent_env() if port else {}) as claim:
            outcome = self._exchange(body, claim.traceparent, timeout_s, context)
        if claim.problem:
            raise TrialError(claim.problem, kind="unrouted_call")
        # After a model call, the gateway may know better: the service may have met a cap or a provider's fault.
        if outcome.status == "infra_error" and outcome.error and not claim.calls:
            raise TrialError(outcome.error.message, kind=outcome.failure_kind)
        return outcome

    def _body(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[object], session: str, context: Context
    ) -> object:
        model = self._options.model or (context.model or "default").split("/", 1)[-1]
        if self._template is None:
            wishes = given(tools=list(tools), temperature=self._settings.temperature)
            return {"model": model, "messages": list(messages), "stream": self._options.stream, **wishes}
        values = {
            "input": text_of(messages[-1].get("content")) if messages else "",
            "messages": list(messages),
            "session": session,
            "tools": list(tools),
            "model": model,
        }

        def as_text(slot: re.Match[str]) -> str:
            value = values[slot[1]]
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

        def filled(text: str) -> Any:
            return values[slot[1]] if (slot := _SLOT.fullmatch(text)) else _SLOT.sub(as_text, text)

        return map_strings(self._template, filled)

    def _exchange(self, body: object, traceparent: str, timeout_s: float, context: Context) -> Outcome:
        headers = {"content-type": "application/json", **self._headers, "traceparent": traceparent}
        received, deadline = bytearray(), CLOCK.now() + timeout_s
        try:
            with (
                httpx.Client(transport=new_pool(_proxy_for(self._url), self._url.scheme)) as client,
                _cut_off_at(deadline) as watch,
                client.stream(
                    "POST",
                    self._url,
                    headers=headers,
                    content=json.dumps(body),
                    timeout=httpx.Timeout(None, connect=_CONNECT_TIMEOUT_S),
                    extensions={"trace": watch},
                ) as response,
            ):
                for chunk in response.iter_bytes():
                    received += chunk
                    if len(received) > LARGEST_BODY:
                        return _failed("bad_reply", f"the reply is larger than {LARGEST_BODY >> 20} MiB")
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise self._down(error) from error
        except httpx.RequestError as error:
            if CLOCK.now() < deadline:
                if not _is_up(self._url):  # it may have died of another trial
                    raise self._down(error) from error
                return _failed("cut_reply", f"the service's reply was cut off: {error}")
        if CLOCK.now() >= deadline:
            return Outcome(status="timeout", failure_kind="timeout")
        context.files.write("trace/native/service-reply.txt", bytes(received), kind="stdout")
        if response.is_success:
            return self._read(response, bytes(received))
        said = received.decode(errors="replace")
        said = f"use {response.headers['location']}" if response.has_redirect_location else said
        said = tail(context.files.redact(said))
        code, message = response.status_code, f"{self._url} answered {response.status_code}: {said}"
        outcome = _failed("service_down" if code in _DOWN else f"http_{code}", message.rstrip(": "))
        # 500 is the agent's crash. With any other status, the request did not get as far as the agent.
        return outcome if code == 500 else dataclasses.replace(outcome, status="infra_error")

    def _down(self, error: Exception) -> TrialError:
        return TrialError(f"the service at {self._url} is down: {error}", kind="service_down")

    def _read(self, response: httpx.Response, body: bytes) -> Outcome:
        text = body.decode(response.encoding or "utf-8", errors="replace").removeprefix("\ufeff")
        kind, path = response.headers.get("content-type", "").lower(), self._options.answer
        named = list(_server_events(text)) if "event-stream" in kind else [("", text)]
        if errors := [data for name, data in named if name == "error"]:
            return _reported(errors[0])
        if path is None:
            return _completion(text.encode())
        key, _, wanted = map(str.strip, (self._options.event or "").partition("="))
        if path == ".":
            texts = [data for name, data in named if not key or name == wanted]
            if key and not texts:
                raise _unreadable(f"has no event called {wanted}", body)
            is_encoded = "json" in kind or "event-stream" in kind
            return Outcome(final_text="".join(_unquoted(texts) if is_encoded else texts))
        has_lines = "ndjson" in kind or "jsonl" in kind
        named = [("", line) for line in text.split("\n")] if has_lines else named
        events: list[Any] = [
            {"event": name, **event} if name else event
            for name, data in named or [("", text)]
            for event in payloads_of(data.encode())
        ]
        for event in events:
            if error := event.get("error") or (event.get("type") == "error" and event):
                return _reported(error)
        if not has_lines and text.lstrip().startswith("["):
            with contextlib.suppress(ValueError, RecursionError):
                events = [json.loads(text)]
        events = [event for event in events if not key or _as_text(_at(event, key)) == wanted]
        pieces = [piece for event in events if (piece := _at(event, path)) is not _NOTHING]
        if not pieces:
            raise _unreadable(f"has nothing at service.answer={path}", body)
        return Outcome(final_text="".join(map(_as_text, pieces)))


def _completion(body: bytes) -> Outcome:
    payloads = payloads_of(body)
    if not any(payload.get("choices") or payload.get("error") for payload in payloads):
        raise _unreadable("is no chat completion. Set service.answer to the path of its answer", body)
    reply = read_answer(WIRES["chat"], body)
    if reply.failure:
        return _reported(reply.failure.message)
    trace = [
        TraceEvent(
            type="tool_call", tool_name=call.name, call_id=call.id, extra={"parameters": dict(call.arguments)}
        )
        for call in reply.calls
    ]
    usage = reply.usage if reply.usage.input_tokens else None
    return Outcome(
        final_text=reply.text,
        action=next(iter(reply.calls), None),
        further_actions=tuple(reply.calls[1:]),
        trace=tuple(trace),
        usage=usage,
    )


def _failed(kind: str, message: str) -> Outcome:
    return Outcome(status="agent_error", failure_kind=kind, error=ErrorInfo(message=message))


def _reported(error: object) -> Outcome:
    return _failed("service_error", f"the service reported an error: {tail(_as_text(error))}")


def _unreadable(problem: str, body: bytes) -> TrialError:
    message = f"the service's reply {problem}. It starts with {body[:300].decode(errors='replace')!r}"
    return TrialError(message, status="invalid_adapter", kind="no_answer")


def _server_events(stream: str) -> Iterator[tuple[str, str]]:
    """The name and the data of each, in which a space counts."""
    for event in EVENT_END.split(stream.encode()):
        fields = [line.decode().partition(":") for line in event.splitlines()]
        name = next((value.strip() for field, _, value in fields if field == "event"), "message")
        lines = [value.removeprefix(" ") for field, _, value in fields if field == "data"]
        if (lines or name == "error") and lines != ["[DONE]"]:
            yield name, "\n".join(lines)


def _unquoted(texts: list[str]) -> list[str]:
    """Web frameworks send a text as a JSON string."""
    with contextlib.suppress(ValueError):
        if all(text.startswith('"') for text in texts):
            return [json.loads(text) for text in texts]
    return texts


def _at(value: Any, path: str) -> Any:
    """What lies at `choices.0.text` or `$.choices[-1].text`."""
    for key in re.findall(r"[^.\[\]]+", path.removeprefix("$")):
        try:
            value = value[int(key) if isinstance(value, list) else key]
        except (LookupError, TypeError, ValueError):
            return _NOTHING
    return value


def _as_text(value: object) -> str:
    if value is None or value is _NOTHING:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@contextlib.contextmanager
def _cut_off_at(deadline: float) -> Iterator[Callable[[str, Mapping[str, Any]], None]]:
    """A `trace` for httpx. A socket's timeout would follow neither a reply that drips nor the trial's clock."""
    sockets: list[socket.socket] = []
    ended = threading.Event()

    def note(event: str, info: Mapping[str, Any]) -> None:
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            sockets.append(info["return_value"].get_extra_info("socket"))

    def watch() -> None:
        while not ended.wait(max(deadline - CLOCK.now(), 0.05)):
            for connection in sockets if CLOCK.now() >= deadline else ():
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield note
    finally:
        ended.set()


def _proxy_for(url: httpx.URL) -> str | None:
    if url.host in _LOOPBACK or urllib.request.proxy_bypass(url.host):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return proxy and (proxy if "://" in proxy else f"http://{proxy}")


def _is_up(url: httpx.URL) -> bool:
    """A process that is dying can close its connections before its listener, so that one gets a moment."""
    if _proxy_for(url):
        return True
    threading.Event().wait(0.2)
    with contextlib.suppress(OSError):
        port = url.port or (443 if url.scheme == "https" else 80)
        socket.create_connection((url.host, port), _CONNECT_TIMEOUT_S).close()
        return True
    return False


def _url_and_name(address: str, settings: Settings, *, is_openai: bool) -> tuple[httpx.URL, str]:
    """The name is in a recording's paths, so it holds no address where it need not."""
    text, _, name = address.partition("#")
    if without_password(text) != text:
        raise UsageError(
            "--kbench-harness: runs store a service's address, so it cannot hold a password or key. Use "
            "--kbench-option 'service.headers=Authorization: Bearer $VARIABLE'."
        )
    try:
        url, parts = httpx.URL(text), urlsplit(text)
        is_valid = url.host and parts.port != 0 and not re.search(r"\s", text)
    except (httpx.InvalidURL, ValueError):
        is_valid = False
    if not (is_valid and re.fullmatch(r"(?:\w[\w.-]*)?", name)):
        raise UsageError(f"--kbench-harness: {address!r} must be http://HOST[:PORT][/PATH][#NAME].")
    if not name and sum("://" in other for other in settings.harnesses) > 1:
        name = re.sub(r"[^\w.]+", "-", text.partition("://")[2]).strip("-")
    if is_openai and ((path := url.path.rstrip("/")) == "" or path.endswith("/v1")):
        url = url.copy_with(path=f"{path or '/v1'}/chat/completions")
    return url, name or "service"


def _template(options: ServiceOptions, settings: Settings) -> Any:
    text, source = options.request, "--kbench-option service.request"
    by_name = re.match(r"event\s*=", options.event or "")
    if options.event and (options.answer is None or (options.answer == "." and not by_name)):
        raise UsageError("--kbench-option service.event needs a path in service.answer, such as delta.")
    if options.answer is not None and not re.fullmatch(r"\.|.*[^.$\[\]].*", options.answer):
        raise UsageError(
            "--kbench-option service.answer takes a path such as data.reply, or . for all of it."
        )
    if text is None:
        return None
    if options.answer is None:
        raise UsageError(
            f"{source} names no answer. Add --kbench-option service.answer=PATH, such as data.reply, or "
            "service.answer=. for the whole reply."
        )
    if text.startswith("@"):
        file = settings.root / text[1:]
        try:
            text, source = file.read_text(encoding="utf-8-sig"), str(file)
        except (OSError, UnicodeDecodeError) as error:
            why = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise UsageError(f"{source}: cannot read {file}: {why}.") from None
    try:  # a slot may stand without its quotes
        template = json.loads(
            re.sub(rf'"(?:[^"\\]|\\.)*"|{_SLOT.pattern}', lambda m: f'"{m[0]}"' if m[1] else m[0], text)
        )
    except (ValueError, RecursionError) as error:
        example = '{"question": "{{input}}"}'
        raise UsageError(f"{source} must be JSON, such as {example}, or @FILE: {error}.") from None
    slots = set(_SLOT.findall(json.dumps(template)))
    for slot in sorted(slots - set(_SLOTS)):
        raise UsageError(f"{source}: unknown slot {slot!r}. {choices(slot, _SLOTS)}")
    if not slots & {"input", "messages"}:
        raise UsageError(
            f"{source} needs {{{{input}}}} or {{{{messages}}}}, or the service is asked nothing."
        )
    return template


def _headers(text: str, variables: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """With the values of their variables, which are secret."""
    source, headers, secrets = "--kbench-option service.headers", {}, []

    def value_of(match: re.Match[str]) -> str:
        if (name := match[1] or match[2]) not in variables:
            raise UsageError(f"{source}: {name} is not set, in the environment or the project's .env.")
        secrets.append(variables[name])
        return variables[name]

    for entry in filter(None, re.split(r";\s*(?=[\w-]+\s*:|$)", text)):
        header = re.fullmatch(r"([\w-]+)\s*:(.*)", entry, re.ASCII | re.DOTALL)
        if header is None:
            raise UsageError(
                f"{source} takes 'Name: value; Name: value', as in 'Authorization: Bearer $TOKEN'."
            )
        value = headers[header[1].lower()] = _VARIABLE.sub(value_of, header[2]).strip()
        if not (value.isascii() and value.isprintable()):
            raise UsageError(f"{source}: the value of {header[1]} must be one line of ASCII.")
    return headers, secrets
