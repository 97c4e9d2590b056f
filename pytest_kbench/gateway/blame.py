"""Whose fault a failed call is. An error is a free retry, so the agent must not be able to earn one."""

import json
import re

from pytest_kbench.gateway.calls import Call
from pytest_kbench.gateway.settling import Ending
from pytest_kbench.providers.failures import ProviderFailure

CUTS_TO_GIVE_UP = 3
"""In a row. A stream that has begun cannot be tried again here, so the agent gets the chance."""

_USUAL_PATHS = {
    "chat": r"/chat/completions|/responses",
    "messages": r"/v1/messages",
    "gemini": r"/v1(?:beta|alpha)?/models/[^/]+",
}
_REFERENCE = re.compile(
    r'"(?:previous_response_id|conversation|prompt|container|cached_?[cC]ontent|file_id|file_?[uU]ri'
    r'|vector_store_ids)": (?:"|\["|\{"id")|"item_reference"'
)


class Blame:
    """Follows the agent's calls to generate during one trial. Not safe for threads by itself."""

    def __init__(self, provider: str, model: str | None, *, fixed_opening: bool) -> None:
        """With `fixed_opening`, the first request is a known program's, and no doing of the model's."""
        self._provider, self._model, self._fixed_opening = provider, model, fixed_opening
        self._served = False
        self._cuts = 0
        self.trouble: Ending | None = None
        """A fault of the provider's that no good reply has followed."""
        self.doubt = False
        """The agent has met a fault that does not end the trial: a cut stream, or another provider's."""
        self.overflow: str | None = None

    def succeeded(self, call: Call) -> None:
        self._served, self.overflow = True, None
        if self._counts(call):
            self._cuts, self.trouble = 0, None

    def failed(self, call: Call, failure: ProviderFailure, *, for_good: bool) -> Ending | None:
        """The end of the trial, if this is one. `for_good` says that the gateway has done its retries."""
        self.overflow = failure.message if failure.kind == "context_overflow" else None
        if self._opening_is_refused(call, failure):
            for_good = False  # the program may ask again in another form
        elif not (failure.providers_fault or self._model_is_refused(call, failure)):
            return None
        if not (failure.passing or _on_usual_path(call)):
            return None
        if not self._counts(call):
            self.doubt = True
            return None
        self.trouble = Ending(
            "provider_error", failure.kind, f"{call.upstream.provider.name}: {failure.message}"
        )
        return self.trouble if for_good else None

    def was_cut(self, call: Call, failure: ProviderFailure) -> Ending | None:
        self.doubt |= failure.providers_fault
        self._cuts += failure.providers_fault and self._counts(call)
        return self.failed(call, failure, for_good=failure.account or self._cuts >= CUTS_TO_GIVE_UP)

    def _counts(self, call: Call) -> bool:
        return self._model is None or call.upstream.provider.name == self._provider

    def _opening_is_refused(self, call: Call, failure: ProviderFailure) -> bool:
        """The model does not take this harness's tools or settings, so it was never tried."""
        invalid = failure.kind in ("http_400", "http_422") and not failure.account
        return invalid and self._fixed_opening and not self._served and call.model == self._model

    def _model_is_refused(self, call: Call, failure: ProviderFailure) -> bool:
        """The user's own choice of model or address is wrong. It shows before the agent has done anything."""
        if self._served or failure.status is None or call.model != (self._model or call.model):
            return False
        redirected = 300 <= failure.status < 400
        if self._model is None:
            return redirected or failure.status == 403
        return redirected or failure.status == 403 or (failure.status == 404 and not _refers_back(call))


def _on_usual_path(call: Call) -> bool:
    return bool(re.fullmatch(_USUAL_PATHS[call.upstream.provider.wire], call.path))


def _refers_back(call: Call) -> bool:
    """Whether the request names something kept at the provider, which may be what was not found."""
    return bool(_REFERENCE.search(json.dumps(call.fields)))
