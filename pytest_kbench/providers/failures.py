"""What a provider's error reply means."""

import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any

from pytest_kbench.providers.retries import retry_after_s
from pytest_kbench.system.text import tail

REFUSAL_HEADER = "x-kbench-refusal"
"""On the gateway's own error replies: the status and kind that the trial ends with."""

_OVERFLOW = re.compile(
    r"(?i)context[_ ](?:length|window|limit)|prompt is too long|request.too.large|input token count"
    r"|maximum number of tokens|too many (?:input )?tokens,? (?:in|for)|prompt exceeds max"
)
_ACCOUNT_CODES = ("insufficient_quota", "billing_hard_limit_reached", "billing_not_active")
_ACCOUNT_REASONS = ("API_KEY_", "CONSUMER_SUSPENDED", "BILLING_DISABLED", "SERVICE_DISABLED")
"""Google's. It sends even a bad key as a 400."""
_ACCOUNT_MESSAGES = (
    "Your credit balance is too low",
    "You have reached your specified",
    "This organization has been disabled",
    "Your API key was reported as leaked",
    "User location is not supported",
    "Key limit exceeded",
)
_REFUSED_CONTENT = re.compile(r"(?i)invalid|policy|content_filter|image")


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
    error: dict[str, Any] = {}
    with contextlib.suppress(ValueError, TypeError, LookupError, RecursionError):
        parsed = json.loads(body)
        error = dict((parsed[0] if isinstance(parsed, list) else parsed)["error"])
    said = str(error.get("message") or body[:2000].decode(errors="replace"))
    message = f"HTTP {status}: {tail(said[:600], lines=3, width=600)}"
    details = (
        [d for d in error["details"] if isinstance(d, dict)] if isinstance(error.get("details"), list) else []
    )
    # By field and not by searching the text, which may quote the request.
    if (
        status in (401, 402, 407)
        or error.get("code") in _ACCOUNT_CODES
        or any(str(detail.get("reason")).startswith(_ACCOUNT_REASONS) for detail in details)
        or said.startswith(_ACCOUNT_MESSAGES)
    ):
        return ProviderFailure(f"http_{status}", message, status, account=True)
    too_large = status == 413 or (status == 429 and said.startswith("Request too large"))
    if too_large or (status in (400, 422) and _OVERFLOW.search(f"{error.get('code')} {said}")):
        return ProviderFailure("context_overflow", message, status)
    delays = (str(detail["retryDelay"]).removesuffix("s") for detail in details if "retryDelay" in detail)
    wait_s = retry_after_s(retry_after or next(delays, None))
    passing = status in (408, 409, 425, 429) or status >= 500
    return ProviderFailure(f"http_{status}", message, status, passing=passing, retry_after_s=wait_s)


def error_in_reply(error: Any) -> ProviderFailure:
    """An error that came with status 200, as it does in the middle of a stream."""
    fields = error if isinstance(error, dict) else {"message": error}
    message = f"the reply ended in an error: {str(fields.get('message'))[:600]}"
    label = f"{fields.get('type')} {fields.get('code')} {fields.get('status')}"
    if fields.get("code") in _ACCOUNT_CODES:
        return ProviderFailure("bad_reply", message, account=True)
    if _OVERFLOW.search(f"{label} {message}"):
        return ProviderFailure("context_overflow", message)
    return ProviderFailure("bad_reply", message, passing=not _REFUSED_CONTENT.search(label))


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
