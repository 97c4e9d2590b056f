"""Keeping an agent that runs in this process from the real provider during a replay.

A client made before the providers' variables were changed still holds the real address and key.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from pytest_kbench.gateway.settling import Ending


class _Watch:
    """An audit hook. Python cannot remove one, so there is one for the process, idle between trials."""

    def __init__(self) -> None:
        self.addresses: Collection[tuple[str, int]] = ()
        self.report: Callable[[Ending], object] | None = None

    def __call__(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in ("socket.getaddrinfo", "socket.connect") or not self.report:
            return
        address = args if event == "socket.getaddrinfo" else args[1]
        if not (isinstance(address, tuple) and isinstance(address[0], str | bytes)):
            return
        host, port = os.fsdecode(address[0]).lower(), address[1]
        if (host, port) in self.addresses:
            message = (
                f"the agent went around the gateway to {host}:{port}, which a replay does not allow. Make its "
                "client inside the function, or in a module that only --kbench-harness=MODULE:FUNCTION imports. "
                "Then record again."
            )
            self.report(Ending("infra_error", "replay_divergence", message))
            raise PermissionError(message)


@functools.cache
def _watch() -> _Watch:
    watch = _Watch()
    sys.addaudithook(watch)
    return watch


@contextlib.contextmanager
def forbidden(addresses: Collection[tuple[str, int]], report: Callable[[Ending], object]) -> Iterator[None]:
    """Connections from this process to these hosts and ports fail, and are reported."""
    watch = _watch()
    watch.addresses, watch.report = addresses, report
    try:
        yield
    finally:
        watch.report = None
