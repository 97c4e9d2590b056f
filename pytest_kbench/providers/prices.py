"""What tokens cost: the user's own prices, else those that ship with genai-prices."""

import contextlib
import functools
import json
import math
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.outcome import Usage
from pytest_kbench.system.files import cache_dir, folder_name, write_json

_PREFIX = "price."
_PRICED_AS = {"gemini": "google", "glm": "zhipuai"}
_ONE_LOOKUP = threading.Lock()
_FRESH_FOR_S = 1800
"""Some prices change with the date, or on the half hour."""


class Rates(NamedTuple):
    """The first five are in dollars per million tokens."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    hour_cache_write: float
    per_call_usd: float = 0
    from_tokens: float = 0
    """The input at which this tier begins."""


class Prices:
    def __init__(self, options: Mapping[str, str]) -> None:
        """`options` are those of `--kbench-option`. A malformed price is a `UsageError`."""
        self._own = {
            key.removeprefix(_PREFIX).casefold(): _rates(key, text)
            for key, text in options.items()
            if key.startswith(_PREFIX)
        }

    def own(self, provider: str, model: str) -> Rates | None:
        return self._own.get(f"{provider}/{model}".casefold()) or self._own.get(model.casefold())

    def cost(
        self, provider: str, model: str, usage: Usage, *, one_call: bool = True, hour_cache_tokens: int = 0
    ) -> float | None:
        """In dollars; None if the price or the tokens are unknown. Only `one_call` can reach a dearer tier."""
        if usage.input_tokens is None or usage.output_tokens is None:
            return None
        own = self.own(provider, model)
        with _ONE_LOOKUP:
            tiers = [own] if own else _listed(provider, model, int(time.time() // _FRESH_FOR_S))
        if not tiers:
            return None
        rates = [tier for tier in tiers if tier.from_tokens <= max(usage.input_tokens * one_call, 0)][-1]
        read, written = usage.cache_tokens or 0, usage.cache_write_tokens or 0
        fresh, for_an_hour = max(usage.input_tokens - read - written, 0), min(hour_cache_tokens, written)
        counts = (fresh, usage.output_tokens, read, written - for_an_hour, for_an_hour)
        per_million = sum(count * rate for count, rate in zip(counts, rates, strict=False))
        return round(per_million / 1e6 + rates.per_call_usd, 12)

    def priced(self, provider: str, model: str, usage: Usage) -> Usage:
        return usage.model_copy(update={"cost_usd": self.cost(provider, model, usage)})

    def knows(self, provider: str, model: str) -> bool:
        return self.cost(provider, model, Usage(input_tokens=1, output_tokens=1)) is not None


def unknown_price(model: str) -> str:
    return (
        f"a cost cap needs the price of {model}, which is unknown. Add --kbench-option price.{model}=INPUT,OUTPUT "
        "in dollars per million tokens."
    )


@functools.lru_cache(maxsize=256)
def _listed(provider: str, model: str, period: int) -> list[Rates]:
    """What genai-prices says. The answer is kept on disk, for the other workers and the next run."""
    from importlib.metadata import version

    stamp = [version("genai-prices"), period, *Rates._fields]
    file = cache_dir() / "prices" / f"{folder_name(f'{provider}-{model}')}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        kept_stamp, tiers = json.loads(file.read_bytes())
        if kept_stamp == stamp:
            return [Rates(*tier) for tier in tiers]
    lookup = [sys.executable, "-P", "-m", "pytest_kbench.providers.price_lookup"]
    question = json.dumps([_PRICED_AS.get(provider, provider), model.removeprefix("models/")]).encode()
    try:
        tiers = json.loads(subprocess.run(lookup, input=question, capture_output=True, timeout=120).stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return []
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_json(file, [stamp, tiers])
    return [Rates(*tier) for tier in tiers]


def _rates(key: str, text: str) -> Rates:
    with contextlib.suppress(ValueError):
        rates = [float(part) for part in text.split(",")]
        if 2 <= len(rates) <= 4 and all(0 <= rate < math.inf for rate in rates):
            rates += rates[:1] * 2
            return Rates(rates[0], rates[1], rates[2], rates[3], rates[3])
    raise UsageError(
        f"--kbench-option {key} takes INPUT,OUTPUT[,CACHE_READ[,CACHE_WRITE]] in dollars per million tokens, "
        f"such as 1.25,10, not {text!r}."
    )
