"""The clock that time limits are measured on."""

import time


class TrialClock:
    """The monotonic clock, less the time that the gateway has kept trials waiting for a provider.

    A process runs one trial at a time, so one clock serves every harness and sandbox, a plugin's too.
    """

    def __init__(self) -> None:
        self._given_back_s = 0.0

    def now(self) -> float:
        return time.monotonic() - self._given_back_s

    def give_back(self, seconds: float) -> None:
        """Move every running deadline this much later."""
        self._given_back_s += seconds


CLOCK = TrialClock()
