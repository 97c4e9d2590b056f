"""The ways out of a sandbox that has nothing but its own loopback.

A program inside opens a listening socket and hands it over a Unix socket to this process, which then serves
it. So nothing runs inside that an agent could kill, and a byte takes one hop.
"""

import contextlib
import functools
import socket
import threading
from collections.abc import Callable, Iterator

from pytest_kbench.records.sandbox import Network, SandboxSpec
from pytest_kbench.sandboxes.tunnel import Door, forward

PROXY_VARIABLES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
_LOOPBACK = "localhost,127.0.0.1,::1"


def is_restricted(spec: SandboxSpec) -> bool:
    return not spec.agent_network.mode == spec.grader_network.mode == "public"


def needs_proxy(spec: SandboxSpec) -> bool:
    return is_restricted(spec) and not spec.agent_network.mode == spec.grader_network.mode == "none"


class OwnNetwork:
    """`listen` gives a socket on the sandbox's loopback, at the port that it is given if that is free."""

    def __init__(self, spec: SandboxSpec, listen: Callable[[int], socket.socket]) -> None:
        self.restricted = is_restricted(spec)
        self._networks = {"agent": spec.agent_network, "grader": spec.grader_network}
        self._listen = listen
        self._lock = threading.Lock()
        self._forwards: dict[int, Door] = {}
        self._proxies: dict[Network, Door] = {}
        self._grader_commands = 0

    def close(self) -> None:
        for door in (*self._forwards.values(), *self._proxies.values()):
            door.close()

    def reach(self, port: int) -> str:
        with self._lock:
            if port not in self._forwards:
                self._forwards[port] = Door(self._listen(port), functools.partial(forward, port=port))
        return f"http://127.0.0.1:{self._forwards[port].port}"

    @contextlib.contextmanager
    def phase(self, phase: str) -> Iterator[dict[str, str]]:
        """The variables for one command. The grader's proxy serves only while a grader's command runs."""
        network = self._networks[phase]
        if network.mode == "none" or not self.restricted:
            yield {}
            return
        door = self._proxy(network)
        guarded = network != self._networks["agent"]
        if guarded:
            self._count_grader(door, +1)
        try:
            through = dict.fromkeys(PROXY_VARIABLES, f"http://127.0.0.1:{door.port}")
            yield {**through, "no_proxy": _LOOPBACK, "NO_PROXY": _LOOPBACK, "NODE_USE_ENV_PROXY": "1"}
        finally:
            if guarded:
                self._count_grader(door, -1)

    def _proxy(self, network: Network) -> Door:
        def serve(client: socket.socket) -> None:
            from pytest_kbench.sandboxes.proxy import serve_proxy

            serve_proxy(client, network)

        with self._lock:
            if network not in self._proxies:
                self._proxies[network] = Door(self._listen(0), serve)
            return self._proxies[network]

    def _count_grader(self, door: Door, change: int) -> None:
        with self._lock:
            self._grader_commands += change
            door.set_open(self._grader_commands > 0)
