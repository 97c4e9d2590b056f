"""What tokens cost: the user's own prices, else those that ship with genai-prices."""

import contextlib
import functools
import math
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.outcome import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelPrice

_PREFIX = "price."
_PRICED_AS = {"gemini": "google", "glm": "zhipuai"}
_FRESH_FOR_S = 1800
"""Some prices change with the date, or on the half hour."""


class OwnPrices(NamedTuple):
    """The user's own, in dollars per million tokens."""

    input: float
    output: float
    cache_read: float
    cache_write: float


class Prices:
    def __init__(self, options: Mapping[str, str]) -> None:
        """`options` are those of `--kbench-option`. A malformed price is a `UsageError`."""
        self._own = {
            key.removeprefix(_PREFIX).casefold(): _rates(key, text)
            for key, text in options.items()
            if key.startswith(_PREFIX)
        }

    def own(self, provider: str, model: str) -> OwnPrices | None:
        return self._own.get(f"{provider}/{model}".casefold()) or self._own.get(model.casefold())

    def cost(
        self, provider: str, model: str, usage: Usage, *, one_call: bool = True, hour_cache_tokens: int = 0
    ) -> float | None:
        """In dollars; None if the price or the tokens are unknown. Only `one_call` can reach a dearer tier."""
        if usage.input_tokens is None or usage.output_tokens is None:
            return None
        read, written = max(usage.cache_tokens or 0, 0), max(usage.cache_write_tokens or 0, 0)
        fresh, output = max(usage.input_tokens - read - written, 0), max(usage.output_tokens, 0)
        if rates := self.own(provider, model):
            counts = (fresh, output, read, written)
            return round(sum(count * rate for count, rate in zip(counts, rates, strict=True)) / 1e6, 12)
        price = _listed(provider, model, one_call, int(time.time() // _FRESH_FOR_S))
        if price is None:
            return None
        import genai_prices

        tokens = genai_prices.Usage(
            input_tokens=fresh + read + written,
            output_tokens=output,
            cache_read_tokens=read,
            cache_write_tokens=written,
            cache_write_1h_tokens=min(max(hour_cache_tokens, 0), written),
        )
        return round(float(price.calc_price(tokens)["total_price"]), 12)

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
def _listed(provider: str, model: str, tiered: bool, period: int) -> "ModelPrice | None":
    import genai_prices
    from genai_prices.types import ModelPrice, TieredPrices

    # A compatible server may offer any maker's model, which then has its maker's price.
    for provider_id in (_PRICED_AS.get(provider, provider), None):
        with contextlib.suppress(LookupError, ValueError):
            one_token, name = genai_prices.Usage(input_tokens=1), model.removeprefix("models/")
            price = genai_prices.calc_price(one_token, name, provider_id=provider_id).model_price
            lowest = {unit: p.base if isinstance(p, TieredPrices) else p for unit, p in vars(price).items()}
            return price if tiered else ModelPrice(**lowest)
    return None


def _rates(key: str, text: str) -> OwnPrices:
    with contextlib.suppress(ValueError):
        rates = [float(part) for part in text.split(",")]
        if 2 <= len(rates) <= 4 and all(0 <= rate < math.inf for rate in rates):
            rates += rates[:1] * 2
            return OwnPrices(*rates[:4])
    raise UsageError(
        f"--kbench-option {key} takes INPUT,OUTPUT[,CACHE_READ[,CACHE_WRITE]] in dollars per million tokens, "
        f"such as 1.25,10, not {text!r}."
    )
