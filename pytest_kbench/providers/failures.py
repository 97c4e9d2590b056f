"""What a provider's error reply means."""

import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any

from pytest_kbench.providers.forms import Meaning, meaning_of
from pytest_kbench.providers.retries import retry_after_s
from pytest_kbench.system.text import tail

REFUSAL_HEADER = "x-kbench-refusal"
"""On the gateway's own error replies: the status and kind that the trial ends with."""

MODELS_FAULTS = ("context_overflow", "malformed_tool_call")
"""The kinds that count against the agent."""

_LITELLM_PREFIX = re.compile(r"litellm\.[\w.: ]{1,200}(?:Exception|Error) - (?:b'(?=\{))?")
_LONGEST_MESSAGE = 4000


@dataclass(frozen=True, slots=True)
class ProviderFailure:
    kind: str
    message: str
    status: int | None = None
    passing: bool = False
    """It may go away by itself."""
    account: bool = False
    """The key is bad or has no credit."""
    retry_after_s: float | None = None

    @property
    def providers_fault(self) -> bool:
        return self.passing or self.account


def http_failure(status: int, body: bytes, retry_after: str | None = None) -> ProviderFailure:
    errors = _errors_in(body[: 2**20].decode(errors="replace"))
    details = (detail for error in errors for detail in _details(error))
    delays = (str(detail["retryDelay"]).removesuffix("s") for detail in details if "retryDelay" in detail)
    message = f"HTTP {status}: {tail(_said(errors), lines=3, width=600)}"
    wait_s = retry_after_s(retry_after or next(delays, None))
    return _failure(_meaning(errors, status, status), f"http_{status}", message, status, wait_s)


def error_in_reply(error: Any) -> ProviderFailure:
    """An error that came with status 200, as it does in the middle of a stream."""
    errors = _errors_in(error)
    code = str(errors[0].get("code"))  # many servers give there the status that it was too late to send
    meaning = _meaning(errors, 200, code) or ("refused" if re.fullmatch(r"4\d\d", code) else "passing")
    return _failure(meaning, "bad_reply", f"the reply ended in an error: {_said(errors)}")


def failed_finish(reason: str, meaning: Meaning | None) -> ProviderFailure | None:
    if meaning in ("account", "passing"):
        return _failure(meaning, "bad_reply", f"the reply ended with the finish reason {reason}")
    return None


def _failure(
    meaning: Meaning | None, kind: str, message: str, status: int | None = None, wait_s: float | None = None
) -> ProviderFailure:
    if meaning and meaning in (*MODELS_FAULTS, "needs_responses"):
        kind = meaning
    passing = meaning == "passing"
    return ProviderFailure(kind, message, status, passing, meaning == "account", wait_s if passing else None)


def _errors_in(error: Any, depth: int = 2) -> list[dict[str, Any]]:
    """An error's fields, then those of the errors that a proxy has wrapped in it."""
    if isinstance(error, str) and error.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            error = json.JSONDecoder().raw_decode(error.lstrip())[0]
    if isinstance(error, list) and error:
        error = error[0]
    if isinstance(error, dict) and error.get("error"):  # SGLang and Mistral have the fields at the top
        error = error["error"]
    fields = error if isinstance(error, dict) else {"message": error}
    message = str(fields.get("message") or json.dumps(fields))[:_LONGEST_MESSAGE]
    prefix = _LITELLM_PREFIX.match(message)
    inner = message[prefix.end() :] if prefix else _details(fields)[0].get("raw")
    return [fields | {"message": message}, *(_errors_in(inner, depth - 1) if inner and depth else ())]


def _details(error: dict[str, Any]) -> list[dict[str, Any]]:
    """OpenRouter's `metadata`, then Google's `details`."""
    details = error["details"] if isinstance(error.get("details"), list) else []
    return [part if isinstance(part, dict) else {} for part in (error.get("metadata"), *details)]


def _meaning(errors: list[dict[str, Any]], status: int, stated_status: object) -> Meaning | None:
    parts = (part for error in errors for part in (error, *_details(error)))
    keys = ("type", "code", "status", "reason", "error_type", "limit_source")
    labels = [part[key] for part in parts for key in keys if isinstance(part.get(key), str)]
    messages = [error["message"] for error in errors]
    return meaning_of({"status": [stated_status], "label": labels, "message": messages}, status)


def _said(errors: list[dict[str, Any]]) -> str:
    outer, inner = errors[0]["message"], errors[-1]["message"]
    return str(outer if inner in outer else f"{outer}: {inner}")[:600]


def error_body(status: int, message: str) -> dict[str, Any]:
    """An error that the SDKs of every provider can read."""
    kind, word = {
        401: ("authentication_error", "UNAUTHENTICATED"),
        404: ("not_found_error", "NOT_FOUND"),
        429: ("rate_limit_error", "RESOURCE_EXHAUSTED"),
    }.get(
        status, ("api_error", "INTERNAL") if status >= 500 else ("invalid_request_error", "INVALID_ARGUMENT")
    )
    return {"type": "error", "error": {"type": kind, "message": message, "code": status, "status": word}}
