"""One rate limit for all the processes of a session, kept in files that each of them locks in turn.

Calls queue by ticket. The first 429 sets the queue's pace to what the provider has just admitted, and each later one
lowers it. In between it grows with the calls that are admitted: hardly at first, and then steeply.
"""

import bisect
import contextlib
import fcntl
import hashlib
import json
import math
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from pytest_kbench.providers.retries import LONGEST_RETRY_AFTER_S
from pytest_kbench.system.text import duration

_FOLDER = ".rate-limits"
_REMEMBERED = 256
_WINDOWS = 10
_MARGIN = 0.97
"""Of the provider's rate, since calls never arrive as evenly as they leave."""
_TOO_SOON = 20
"""A pace that is refused again within this many calls is well above the limit."""
_STREAK = 3
_FEWEST = 5
"""Fewer calls than this say nothing about a rate."""
_SLOWEST_PER_S = 0.1
_FREE_AFTER_DOUBLINGS = 6
_LOOK_EVERY_S = 1.0

_REMAINING = re.compile(r"(?:x|anthropic)-ratelimit-.*remaining.*")
_UNITS_S = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


@dataclass
class _Queue:
    issued: int = 0
    serving: float = 0
    """Tickets up to this one may go."""
    updated: float = 0
    paused_until: float = 0
    slowed_at: float = 0
    limit_per_s: float = 0
    """0 is none."""
    window_s: float = 1
    doubling_calls: float = 0
    """After how many calls the pace is twice the limit. 0 keeps it fixed."""
    admitted: int = 0
    """Since `slowed_at`."""
    streak: int = 0
    """Refusals with no call admitted between them."""
    sent: list[list[int]] = field(default_factory=list)
    """The microsecond and the process of the latest calls that were not refused."""

    @property
    def per_s(self) -> float:
        if not self.doubling_calls:
            return self.limit_per_s or math.inf
        doublings = (self.admitted / self.doubling_calls) ** 3
        return self.limit_per_s * _MARGIN * 2**doublings if doublings < _FREE_AFTER_DOUBLINGS else math.inf

    def advance(self, now: float) -> None:
        passed_s = max(now - max(self.updated, self.paused_until), 0)
        gained = math.inf if self.per_s == math.inf else passed_s * self.per_s
        self.serving, self.updated = min(self.serving + gained, self.issued), now

    def delay_s(self, ticket: int, now: float) -> float:
        delay_s = max(self.paused_until - now, 0) + max(ticket - self.serving, 0) / self.per_s
        # Processes that wake late would send in a bunch, and overfill the provider's window.
        in_window = max(round(self.limit_per_s * self.window_s), 1)
        if self.per_s < math.inf and len(self.sent) >= in_window:
            per_s = max(self.per_s, self.limit_per_s * (1 + _MARGIN) / 2)
            delay_s = max(delay_s, self.sent[-in_window][0] / 1e6 + in_window / per_s - now)
        return delay_s

    def slow_down(self, pause_s: float) -> None:
        per_s, self.window_s = self.per_s, max(pause_s, 1)
        best_per_s = self.best_per_s()
        self.streak = 1 if self.admitted else self.streak + 1
        if per_s == math.inf:
            self.limit_per_s, is_guess = best_per_s, best_per_s * self.window_s <= _FEWEST
            pause_s = pause_s or float(not is_guess)
        else:
            is_guess = self.streak >= _STREAK
            # With nothing admitted the provider is down, and a slow queue would only put off that news.
            slowest = min(self.limit_per_s, 1) if is_guess else _SLOWEST_PER_S
            cut = 0.93 if self.admitted < _TOO_SOON else 1
            self.limit_per_s = max(cut * min(per_s, max(best_per_s, self.limit_per_s)), slowest)
            # Retry-After counts in whole seconds. For a stray refusal, only that call need wait one.
            pause_s = pause_s if pause_s > 1 or is_guess else 0
        # The longer everyone waits after a refusal, the less often the limit is worth trying.
        doubling_calls = max(self.limit_per_s * (60 if pause_s > 1 else 8), 3 * _TOO_SOON)
        self.doubling_calls = max(2 * self.limit_per_s, _FEWEST) if is_guess else doubling_calls
        self.paused_until = max(self.paused_until, self.updated + pause_s)
        self.slowed_at, self.admitted = self.updated, 0

    def best_per_s(self) -> float:
        """The most that the provider has lately admitted in one window. The last alone may hold a lull."""
        since = (self.updated - _WINDOWS * self.window_s) * 1e6
        times = [at for at, _ in self.sent if at > since]
        counts = (bisect.bisect(times, at + self.window_s * 1e6) - index for index, at in enumerate(times))
        if (most := max(counts, default=0)) == _REMEMBERED:
            return most * 1e6 / max(times[-1] - times[0], 1)
        return max(most, _FEWEST) / self.window_s


class RateLimit:
    """Of one model at one address, under the session's fixed limit if there is one."""

    def __init__(self, session: Path, name: str, fixed_per_s: float | None) -> None:
        self._file = session / _FOLDER / hashlib.sha256(name.encode(errors="replace")).hexdigest()[:16]
        self._fixed_per_s = fixed_per_s
        self._sent = [0, 0]

    def take_turn(self, wait: Callable[[float], object]) -> None:
        """Returns when one call may be sent. `wait` sleeps, or raises to leave the queue."""
        self._sent = _pass_through(self._file, wait)
        if self._fixed_per_s:
            _pass_through(self._file.with_name("fixed"), wait, self._fixed_per_s)

    def admitted(self, headers: Mapping[str, str]) -> None:
        """A good reply may say that nothing is left. A queue with a pace expects that, and goes on."""
        if pause_s := _until_reset_s(headers):
            with _locked(self._file) as queue:
                if queue.per_s == math.inf:
                    queue.slow_down(pause_s)

    def refused(self, headers: Mapping[str, str], retry_after_s: float | None) -> bool:
        """Tell the session of a 429. True if the provider is serving its other processes meanwhile."""
        pause_s = retry_after_s or _until_reset_s(headers)
        if pause_s > LONGEST_RETRY_AFTER_S:
            return False
        with _locked(self._file) as queue:
            now = queue.updated
            with contextlib.suppress(ValueError):
                queue.sent.remove(self._sent)
            if self._sent[0] / 1e6 > queue.slowed_at:
                queue.admitted = max(queue.admitted - 1, 0)
                queue.slow_down(pause_s)
            else:  # it was on its way when the queue slowed down, and was counted as admitted then
                queue.limit_per_s = min(queue.limit_per_s, queue.best_per_s())
                queue.paused_until = max(queue.paused_until, now + pause_s * (pause_s > 1))
            since = (now - 3 * queue.window_s) * 1e6
            return any(at > since and process != os.getpid() for at, process in queue.sent)


def slowdown(session: Path) -> str | None:
    """How the session is held back now, for its progress lines."""
    paces, pauses_s = [math.inf], [0.0]
    for file in session.glob(f"{_FOLDER}/*"):
        with _locked(file) as queue:
            paces.append(queue.per_s)
            pauses_s.append(queue.paused_until - queue.updated)
    if max(pauses_s) >= 1:
        return f"rate limit: paused for {duration(max(pauses_s))}"
    return f"rate limit: {min(paces) * 60:,.0f} calls/min" if min(paces) < math.inf else None


def forget_rate_limits(session: Path) -> None:
    shutil.rmtree(session / _FOLDER, ignore_errors=True)


def _pass_through(file: Path, wait: Callable[[float], object], fixed_per_s: float = 0) -> list[int]:
    ticket = None
    while True:
        with _locked(file) as queue:
            queue.limit_per_s = fixed_per_s or queue.limit_per_s
            if ticket is None or ticket >= queue.issued:  # the file was lost meanwhile
                ticket, queue.issued = queue.issued, queue.issued + 1
            if (delay_s := queue.delay_s(ticket, queue.updated)) <= 0:
                sent = [int(queue.updated * 1e6), os.getpid()]
                queue.sent = [*queue.sent[1 - _REMEMBERED :], sent]
                queue.admitted += 1
                return sent
        wait(min(delay_s, _LOOK_EVERY_S))


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[_Queue]:
    """The queue as it is now, saved on exit. A file that cannot be had holds nobody back."""
    with contextlib.ExitStack() as stack:
        queue, file = _Queue(), None
        with contextlib.suppress(OSError, ValueError, TypeError):
            path.parent.mkdir(exist_ok=True)
            file = stack.enter_context(open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0))
            fcntl.flock(file, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a child that is being started shares the file
            queue = _Queue(**json.loads(file.read()))
        queue.advance(time.time())
        yield queue
        with contextlib.suppress(OSError):
            if file:
                file.truncate(os.pwrite(file.fileno(), json.dumps(vars(queue)).encode(), 0))


def _until_reset_s(headers: Mapping[str, str]) -> float:
    """Until every allowance that the headers call spent is back; 0 if none is, or not for a long time."""
    spent = (name for name, value in headers.items() if value == "0" and _REMAINING.fullmatch(name))
    waits_s = (_seconds(headers.get(name.replace("remaining", "reset"), "")) for name in spent)
    return max((wait_s for wait_s in waits_s if 0 < wait_s <= LONGEST_RETRY_AFTER_S), default=0)


def _seconds(reset: str) -> float:
    """OpenAI sends `1m30s`, Anthropic a date, OpenRouter epoch milliseconds, and others plain seconds."""
    if re.fullmatch(r"(?:\d+(?:\.\d+)?(?:ms|s|m|h))+", reset):
        return sum(float(count) * _UNITS_S[unit] for count, unit in re.findall(r"([\d.]+)([a-z]+)", reset))
    with contextlib.suppress(ValueError):
        number = float(reset)
        return number if number < 1e9 else (number / 1000 if number > 1e12 else number) - time.time()
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(reset).timestamp() - time.time()
    return 0
