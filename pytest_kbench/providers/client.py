"""One call to a model of any provider, in OpenAI's chat format."""

import dataclasses
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from pytest_kbench.providers.access import PROVIDERS, Upstream, UpstreamAccess, WireName
from pytest_kbench.providers.failures import MODELS_FAULTS, REFUSAL_HEADER, ProviderFailure
from pytest_kbench.providers.forms import Meaning
from pytest_kbench.providers.prices import Prices
from pytest_kbench.providers.retries import Retries
from pytest_kbench.providers.wires import WIRES, read_answer
from pytest_kbench.providers.wires.shapes import NATIVE, CompletionRequest, Json, chat_call
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.harness import ModelAccess
from pytest_kbench.records.outcome import ToolCall, Usage
from pytest_kbench.records.status import Status
from pytest_kbench.system.clock import CLOCK


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    usage: Usage
    message: dict[str, Any]
    """The assistant's message, to append as it is: it holds what the provider needs back."""
    latency_ms: int
    stopped_by: Meaning | None
    """`max_tokens`, `content_filter` or `malformed_tool_call`, if the model did not come to its own end."""
    wire: WireName
    """The one in which the model answered. The next call saves a refusal by naming it."""
    temperature_refused: bool = False
    """The model takes no temperature, and answered at its own."""


def complete(
    access: ModelAccess,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]] = (),
    *,
    timeout_s: float,
    temperature: float | None = None,
    max_tokens: int | None = None,
    schema: Json | None = None,
    wire: WireName | None = None,
) -> Completion:
    """Ask the model, with retries, within `timeout_s`. `schema` binds the reply only where the server can.

    Raises `TrialError`: `provider_error`; `timeout` at the deadline; `agent_error` of kind `context_overflow`,
    `malformed_tool_call` or `cost_cap`.
    """
    from pytest_kbench.providers.transport import Response, retrying, send, send_to_gateway

    upstream = _upstream_of(access)
    upstream = dataclasses.replace(upstream, wire=wire or upstream.wire)
    request = CompletionRequest(upstream, access.name, messages, tools, temperature, max_tokens, schema)
    began = CLOCK.now()
    deadline = began + timeout_s

    def attempt() -> Response:
        nonlocal request
        codec = WIRES[request.upstream.wire]
        target, body = codec.write_request(request)
        headers = {"content-type": "application/json", "user-agent": "pytest-kbench", **codec.HEADERS}
        left_s = max(deadline - CLOCK.now(), 0.001)
        data = json.dumps({**body, **upstream.extra_body}).encode()
        sender = send_to_gateway if access.via_gateway else send
        response = sender(upstream, "POST", target, headers, data, timeout_s=left_s)
        if response.failure is None:
            return dataclasses.replace(response, failure=read_answer(codec, response.body).failure)
        if REFUSAL_HEADER not in response.headers and (
            amended := _amended(request, body, response.failure, response.body)
        ):
            request = amended
            return attempt()
        return response

    def wait(failure: ProviderFailure, delay_s: float) -> bool:
        if in_time := CLOCK.now() + delay_s < deadline:
            time.sleep(delay_s)
        return in_time

    response = retrying(upstream, attempt, wait)
    if refusal := response.headers.get(REFUSAL_HEADER) if access.via_gateway else None:
        status, kind = refusal.split()
        raise TrialError(
            json.loads(response.body)["error"]["message"], status=cast(Status, status), kind=kind
        )
    if failure := response.failure:
        model = f"{access.provider}/{access.name}"
        if failure.status is None and CLOCK.now() >= deadline:
            message = f"{model} gave no reply within the limit of {timeout_s:.3g} s"
            raise TrialError(message, status="timeout", kind="timeout")
        blamed: Status = "agent_error" if failure.kind in MODELS_FAULTS else "provider_error"
        raise TrialError(f"{model}: {failure.message}", status=blamed, kind=failure.kind)
    wire = request.upstream.wire
    answer = read_answer(WIRES[wire], response.body)
    turn = sum(message.get("role") == "assistant" for message in messages)
    calls = tuple(
        call if call.id else dataclasses.replace(call, id=f"call_{turn}_{index}")
        for index, call in enumerate(answer.calls)
    )
    said: dict[str, Any] = {"role": "assistant", "content": answer.text or (None if calls else "")}
    if calls:
        said["tool_calls"] = [chat_call(call) for call in calls]
    if answer.native:
        said[NATIVE] = {wire: answer.native}
    usage = answer.usage.model_copy(update={"source": "harness"})
    return Completion(
        text=answer.text,
        reasoning=answer.reasoning,
        tool_calls=calls,
        usage=Prices({}).priced(access.provider, access.name, usage),
        message=said,
        latency_ms=round((CLOCK.now() - began) * 1000),
        stopped_by=answer.stopped_by,
        wire=wire,
        temperature_refused=temperature != request.temperature,
    )


def _amended(
    request: CompletionRequest, body: Json, failure: ProviderFailure, error: bytes
) -> CompletionRequest | None:
    """What a model takes changes with each release, so its own refusal is the only list."""
    if failure.kind == "needs_responses" and request.upstream.wire == "chat":
        return dataclasses.replace(request, upstream=dataclasses.replace(request.upstream, wire="responses"))
    if failure.providers_fault or failure.kind not in ("http_400", "http_422", "http_500", "http_501"):
        return None
    if b"temperature" in error and request.temperature is not None:
        return dataclasses.replace(request, temperature=None)
    # Older compatible servers know only max_tokens, and a model that does not reason has nothing to encrypt.
    for field, sign in (("max_completion_tokens", b"max_completion_tokens"), ("include", b"encrypted")):
        if field in body and field not in request.refused and sign in error.lower():
            return dataclasses.replace(request, refused=request.refused | {field})
    # Servers refuse a schema in too many ways to tell.
    return dataclasses.replace(request, schema=None) if request.schema else None


def _upstream_of(access: ModelAccess) -> Upstream:
    address = access.base_url.rstrip("/")
    if isinstance(access, UpstreamAccess):
        if not access.via_gateway:
            return access.upstream
        upstream = dataclasses.replace(access.upstream, base_url=address, api_key=access.api_key)
    else:
        provider = PROVIDERS[access.provider]
        upstream = Upstream(provider=provider, base_url=address, api_key=access.api_key, wire=provider.wire)
    if access.via_gateway:  # which sees to all of these
        once = Retries(attempts=1)
        return dataclasses.replace(upstream, proxy=None, extra_headers={}, extra_body={}, retries=once)
    return upstream
