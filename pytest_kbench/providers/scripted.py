"""A model server on loopback that follows a script, for testing an agent's wiring with no key."""

import itertools
import json
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias
from urllib.parse import urlsplit

from pytest_kbench.providers.access import PROVIDERS, WireName, split_model
from pytest_kbench.providers.loopback import Exchange, LoopbackServer
from pytest_kbench.providers.wires import WIRES, model_and_stream, server_events, wire_of
from pytest_kbench.providers.wires.shapes import MALFORMED, Json, ModelReply
from pytest_kbench.records.harness import ModelAccess
from pytest_kbench.records.outcome import ToolCall, Usage

__all__ = ["Call", "Fault", "Request", "ScriptedModel", "Shell"]

_SHELL_TOOLS = ("exec_command", "bash", "run_shell_command", "bash_run", "shell", "shell_command")


@dataclass(frozen=True, slots=True)
class Call:
    """Call this tool."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Shell:
    """Run this command with whichever shell tool the request offers."""

    command: str


@dataclass(frozen=True, slots=True)
class Fault:
    """Fail with an HTTP status, or after the start of a reply: `cut` hangs up and `stall` falls silent."""

    how: int | Literal["cut", "stall"]
    message: str = "a scripted fault"
    retry_after_s: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """A model call that the server has seen."""

    wire: WireName
    path: str
    headers: Mapping[str, str]
    """With names in lower case."""
    body: Json
    model: str
    stream: bool
    messages: Sequence[Mapping[str, str]]
    """Each with `role` and `content`, whatever the wire."""
    tools: Mapping[str, Json]
    """Each definition, by the tool's name."""
    turn: int
    """How often the model has spoken in this conversation."""

    @property
    def text(self) -> str:
        return "\n".join(message["content"] for message in self.messages)


Part: TypeAlias = str | Call | Shell
Step: TypeAlias = "Part | Sequence[Part] | Fault | Callable[[Request], Step]"


class ScriptedModel:
    """Speaks OpenAI Chat and Responses, Anthropic Messages and Gemini while its `with` block lasts.

    A request gets the step whose index is the number of model turns in it, so one server can serve many
    agents at once. `faults` are used up first, one for each request; `None` lets a request through.
    """

    key = "sk-scripted-model-key"

    def __init__(
        self,
        steps: "Sequence[Step] | Callable[[Request], Step]",
        *,
        faults: Iterable[int | Fault | None] = (),
    ) -> None:
        self._steps = [steps] if isinstance(steps, str) else steps
        self._faults = iter(faults)
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._ids = itertools.count(1)
        self._turns_by_reply: dict[str, int] = {}
        self.requests: list[Request] = []
        self.billed = Usage(input_tokens=0, output_tokens=0, cache_tokens=0, reasoning_tokens=0)
        """The tokens of every reply that was sent in full."""

    def __enter__(self) -> Self:
        self._server = LoopbackServer(self._answer)
        self.url = self._server.url
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self._server.close()

    def env(self, *providers: str) -> dict[str, str]:
        """The key and base-URL variables that lead here; for openai, anthropic and gemini by default."""
        variables: dict[str, str] = {}
        for name in providers or ("openai", "anthropic", "gemini"):
            variables |= PROVIDERS[name].variables(self.url, self.key)
        return variables

    def access(self, model: str) -> ModelAccess:
        provider, name = split_model(model, PROVIDERS)
        base_url = provider.base_url(self.url)
        return ModelAccess(
            provider=provider.name, name=name, base_url=base_url, api_key=self.key, via_gateway=False
        )

    def _answer(self, exchange: Exchange) -> None:
        path = urlsplit(exchange.path).path
        wire = wire_of(path) if exchange.command == "POST" else None
        if self.key not in exchange.keys():  # noqa: SIM118
            return exchange.reply_error(401, "the scripted model takes only its own key")
        if path.endswith(("/count_tokens", ":countTokens")):
            return exchange.reply_json(200, {"input_tokens": 1000, "totalTokens": 1000})
        if wire is None:
            return exchange.reply_error(404, f"the scripted model does not serve {exchange.command} {path}")
        try:
            request = self._read(wire, exchange)
        except MALFORMED as error:
            return exchange.reply_error(400, f"not a valid {wire} request: {error!r}")
        with self._lock:
            self.requests.append(request)
            fault, id = next(self._faults, None), f"{next(self._ids):06}"
            self._turns_by_reply[f"resp_{id}"] = request.turn + 1
        try:
            step = Fault(fault) if isinstance(fault, int | str) else fault or self._step(request)
            answer = _answer_of("A reply that never ends." if isinstance(step, Fault) else step, request, id)
        except Exception as error:  # a user's function: its agent should show why
            return exchange.reply_error(400, f"the script failed: {error!r}")
        if isinstance(step, Fault) and isinstance(step.how, int):
            wait = {} if step.retry_after_s is None else {"retry-after": f"{step.retry_after_s:g}"}
            return exchange.reply_error(step.how, step.message, wait)
        self._send(exchange, request, answer, id, step if isinstance(step, Fault) else None)

    def _read(self, wire: WireName, exchange: Exchange) -> Request:
        body = json.loads(exchange.body)
        prompt = WIRES[wire].read_request(body)
        model, stream = model_and_stream(exchange.path, body)
        speakers = [role for role, _ in itertools.groupby(message.role for message in prompt.messages)]
        return Request(
            wire=wire,
            path=exchange.path,
            headers={name.lower(): value for name, value in exchange.headers.items()},
            body=body,
            model=model,
            stream=stream,
            messages=[{"role": message.role, "content": message.text} for message in prompt.messages],
            tools=prompt.tools,
            turn=speakers.count("assistant") + self._turns_by_reply.get(body.get("previous_response_id"), 0),
        )

    def _step(self, request: Request) -> "Part | Sequence[Part] | Fault":
        steps = self._steps
        step: Step
        if callable(steps):
            step = steps
        elif request.turn < len(steps):
            step = steps[request.turn]
        else:
            step = steps[-1] if steps and isinstance(steps[-1], str) else "Done."
        while callable(step):
            step = step(request)
        return step

    def _send(
        self, exchange: Exchange, request: Request, answer: ModelReply, id: str, fault: Fault | None
    ) -> None:
        whole, events = WIRES[request.wire].write_reply(answer, id)
        if request.wire == "chat" and not (request.body.get("stream_options") or {}).get("include_usage"):
            events.pop()  # as at OpenAI
        as_events = request.stream and (request.wire != "gemini" or "alt=sse" in request.path)
        if as_events:
            chunks = server_events(events) + [b"data: [DONE]\n\n"] * (request.wire == "chat")
        else:
            data = json.dumps(events if request.stream else whole).encode()
            chunks = [data[:20], data[20:]]
        if fault is None:
            with self._lock:
                self.billed = Usage.total([self.billed, answer.usage]) or self.billed
        exchange.begin_stream(200, {"content-type": "text/event-stream" if as_events else "application/json"})
        for chunk in chunks[:1] if fault else chunks:
            exchange.send_chunk(chunk)
        if fault is None:
            return exchange.end_stream()
        if fault.how == "stall":
            self._stopped.wait()
        exchange.close_connection = True


def _answer_of(step: Part | Sequence[Part], request: Request, id: str) -> ModelReply:
    parts = [step] if isinstance(step, Part) else list(step)
    if strange := [part for part in parts if not isinstance(part, Part)]:
        raise TypeError(f"a step is text, a Call, a Shell or a Fault, not {strange[0]!r}")
    calls = [
        _shell_call(p, request.tools) if isinstance(p, Shell) else p for p in parts if not isinstance(p, str)
    ]
    scale = request.turn + 1
    return ModelReply(
        text="".join(part for part in parts if isinstance(part, str)),
        calls=[ToolCall(call.name, call.arguments, f"call_{id}_{index}") for index, call in enumerate(calls)],
        usage=Usage(
            input_tokens=1000 * scale,
            cache_tokens=200 * scale,
            output_tokens=50 * scale,
            reasoning_tokens=10 * scale,
        ),
        model=request.model,
    )


def _shell_call(shell: Shell, tools: Mapping[str, Json]) -> Call:
    name = next((name for wanted in _SHELL_TOOLS for name in tools if name.lower() == wanted), None)
    if name is None:
        raise LookupError(
            f"Shell needs one of the tools {', '.join(_SHELL_TOOLS)}; offered: {', '.join(tools)}"
        )
    schemas = (tools[name].get(key) for key in ("parameters", "input_schema", "parametersJsonSchema"))
    schema: Json = next(filter(None, schemas), {})
    properties = schema.get("properties", {})
    argument = "cmd" if "cmd" in properties else "command"
    as_list = properties.get(argument, {}).get("type") == "array"
    arguments: Json = {argument: ["bash", "-lc", shell.command] if as_list else shell.command}
    if "yield_time_ms" in properties:  # or codex hands a command back unfinished after 10 s
        arguments["yield_time_ms"] = 30_000
    return Call(name, arguments)
