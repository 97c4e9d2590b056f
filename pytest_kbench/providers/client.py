"""One call to a model of any provider, in OpenAI's chat format."""

import dataclasses
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from pytest_kbench.providers.access import PROVIDERS, Upstream, UpstreamAccess
from pytest_kbench.providers.failures import REFUSAL_HEADER, ProviderFailure
from pytest_kbench.providers.prices import Prices
from pytest_kbench.providers.retries import Retries
from pytest_kbench.providers.wires import WIRES, read_answer
from pytest_kbench.providers.wires.shapes import NATIVE, CompletionRequest, chat_call
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.harness import ModelAccess
from pytest_kbench.records.outcome import ToolCall, Usage
from pytest_kbench.records.status import Status
from pytest_kbench.system.clock import CLOCK


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    text: str
    tool_calls: tuple[ToolCall, ...]
    usage: Usage
    message: dict[str, Any]
    """The assistant's message, to append as it is: it holds what the provider needs back."""
    latency_ms: int
    truncated: bool
    """The model was stopped at its limit of output tokens."""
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
) -> Completion:
    """Ask the model, with retries, within `timeout_s`.

    Raises `TrialError`: `provider_error`; `timeout` at the deadline; `agent_error` of kind `context_overflow`
    or `cost_cap`.
    """
    from pytest_kbench.providers.transport import Response, retrying, send, send_to_gateway

    upstream = _upstream_of(access)
    wire = WIRES[upstream.wire]
    target, body = wire.write_request(
        CompletionRequest(upstream, access.name, messages, tools, temperature, max_tokens)
    )
    headers = {"content-type": "application/json", "user-agent": "pytest-kbench", **wire.HEADERS}
    began = CLOCK.now()
    deadline = began + timeout_s

    def attempt() -> Response:
        left_s = max(deadline - CLOCK.now(), 0.001)
        data = json.dumps({**body, **upstream.extra_body}).encode()
        sender = send_to_gateway if access.via_gateway else send
        response = sender(upstream, "POST", target, headers, data, timeout_s=left_s)
        if response.failure:
            refused = response.status in (400, 422) and response.failure.kind.startswith("http_")
            return attempt() if refused and _drop_refused_field(body, response.body) else response
        return dataclasses.replace(response, failure=read_answer(wire, response.body).failure)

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
        blamed: Status = "agent_error" if failure.kind == "context_overflow" else "provider_error"
        raise TrialError(f"{model}: {failure.message}", status=blamed, kind=failure.kind)
    answer = read_answer(wire, response.body)
    turn = sum(message.get("role") == "assistant" for message in messages)
    calls = tuple(
        call if call.id else dataclasses.replace(call, id=f"call_{turn}_{index}")
        for index, call in enumerate(answer.calls)
    )
    said: dict[str, Any] = {"role": "assistant", "content": answer.text or (None if calls else "")}
    if calls:
        said["tool_calls"] = [chat_call(call) for call in calls]
    if answer.native:
        said[NATIVE] = {upstream.wire: answer.native}
    usage = answer.usage.model_copy(update={"source": "harness"})
    return Completion(
        text=answer.text,
        tool_calls=calls,
        usage=Prices({}).priced(access.provider, access.name, usage),
        message=said,
        latency_ms=round((CLOCK.now() - began) * 1000),
        truncated=answer.truncated,
        temperature_refused=temperature is not None
        and "temperature" not in body.get("generationConfig", body),
    )


def _drop_refused_field(body: dict[str, Any], error: bytes) -> bool:
    """Which fields a model takes changes with each release, so its own refusal is the only list."""
    if b"temperature" in error and "temperature" in body:
        del body["temperature"]
    elif b"max_completion_tokens" in error and "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")  # all that older compatible servers know
    elif b"encrypted" in error.lower() and "include" in body:
        del body["include"]  # a model that does not reason
    else:
        return False
    return True


def _upstream_of(access: ModelAccess) -> Upstream:
    provider, address = PROVIDERS[access.provider], access.base_url.rstrip("/")
    if isinstance(access, UpstreamAccess):
        upstream = dataclasses.replace(access.upstream, base_url=address, api_key=access.api_key)
    else:
        upstream = Upstream(provider=provider, base_url=address, api_key=access.api_key, wire=provider.wire)
    if access.via_gateway:  # which sees to all of these
        once = Retries(attempts=1)
        return dataclasses.replace(upstream, proxy=None, extra_headers={}, extra_body={}, retries=once)
    return upstream
