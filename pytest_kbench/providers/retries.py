"""When to try a provider again."""

import math
import random
import time
from collections.abc import Mapping
from dataclasses import dataclass

from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.settings import spelled

LONGEST_RETRY_AFTER_S = 600
"""A provider that asks for more patience than this is down for our purposes."""

_VARIABLES = {
    "attempts": ("KBENCH_RETRY_MAX_ATTEMPTS", 1),
    "first_delay_ms": ("KBENCH_RETRY_INITIAL_DELAY_MS", 0),
    "longest_delay_ms": ("KBENCH_RETRY_MAX_DELAY_MS", 0),
    "multiplier": ("KBENCH_RETRY_BACKOFF_MULTIPLIER", 1),
    "jitter": ("KBENCH_RETRY_JITTER_RATIO", 0),
}


@dataclass(frozen=True, slots=True)
class Retries:
    attempts: float = 8
    first_delay_ms: float = 4000
    longest_delay_ms: float = 60_000
    multiplier: float = 2
    jitter: float = 0.2

    @classmethod
    def from_variables(cls, variables: Mapping[str, str]) -> "Retries":
        given = {}
        for field, (name, least) in _VARIABLES.items():
            if (name := spelled(name, variables)) in variables:
                try:
                    given[field] = float(variables[name])
                except ValueError:
                    given[field] = math.nan
                if not least <= given[field] < math.inf:
                    raise UsageError(f"{name} takes a number from {least}, not {variables[name]!r}.")
        return cls(**given)

    def delay_s(self, failures: int, retry_after_s: float | None = None) -> float | None:
        """How long to wait after this many failures in a row. None means give up."""
        if failures >= self.attempts or (retry_after_s or 0) > LONGEST_RETRY_AFTER_S:
            return None
        spread = random.uniform(-1, 1) * min(self.jitter, 1)
        if retry_after_s:
            return retry_after_s * (1 + abs(spread))
        delay_ms = self.first_delay_ms
        for _ in range(failures - 1):
            delay_ms = min(delay_ms * self.multiplier, self.longest_delay_ms)
        return min(delay_ms * (1 + spread), self.longest_delay_ms) / 1000


def retry_after_s(header: str | None) -> float | None:
    """The wait that a `Retry-After` header asks for, in seconds or as a date."""
    from email.utils import parsedate_to_datetime

    try:
        seconds = float(header or "")
    except ValueError:
        try:
            seconds = parsedate_to_datetime(header or "").timestamp() - time.time()
        except (ValueError, OverflowError):
            return None
    return seconds if seconds > 0 else None
