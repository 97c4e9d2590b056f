"""The containers, networks and volumes of one Compose file.

The compose tool creates the containers. We start them and run their health checks: podman runs those only under
systemd, and the first process of `main` must be attached to us.
"""

import contextlib
import functools
import ipaddress
import json
import os
import shlex
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.sandbox import MAIN, Command, Compose, Mount, SandboxSpec
from pytest_kbench.sandboxes.container.commands import keeper_arguments
from pytest_kbench.sandboxes.container.engine import ContainerEngine
from pytest_kbench.sandboxes.container.images import ImageFacts
from pytest_kbench.sandboxes.own_network import is_restricted
from pytest_kbench.system.lifeline import LIFELINE
from pytest_kbench.system.scratch import leave_note
from pytest_kbench.system.text import tail

_POLL_S = 0.3
_NO_HOST_ADDRESS = "--opt=com.docker.network.bridge.inhibit_ipv4=true"
_TAKEN_OVER = ("restart", "stop_signal")
"""Keys of `main` that do not suit our first process."""
_TOOLS = {
    "docker": "Docker's Compose plugin (the package docker-compose-plugin)",
    "podman": "podman-compose (pip install podman-compose)",
}


@functools.cache
def compose_tool(engine: ContainerEngine) -> list[str]:
    """podman has a `compose` verb from 4.7 on, which calls one of the two other programs."""
    own = shutil.which(f"{engine.name}-compose")
    tools = [[engine.program, "compose"], *([[own]] if own else [])]
    for tool in reversed(tools) if engine.name == "podman" else tools:
        done = engine.run(Command([*tool, "version"], engine.options.timeout, merge_stderr=True))
        if not done.exit_code:
            return [*tool, "--in-pod=false"] if b"podman-compose version" in done.stdout else tool
    raise TrialError(
        f"the task has a Compose file, and `{engine.name} compose` does not work. Install {_TOOLS[engine.name]}.",
        kind="missing_compose",
    )


def host_refusal(asks: Sequence[str]) -> TrialError:
    return TrialError(
        "the Compose file asks for more than its own containers and folder. If you trust it with the machine "
        "that runs it, pass --kbench-option container.allow_host=true.\n  " + "\n  ".join(asks[:10]),
        status="benchmark_error",
        kind="compose_refused",
    )


def refuse_host_access(spec: SandboxSpec, engine: ContainerEngine) -> None:
    assert spec.compose
    if spec.compose.asks_of_host and not engine.options.allow_host:
        raise host_refusal(spec.compose.asks_of_host)
    modes = [service.settings.get("network_mode", "none") for service in spec.compose.services.values()]
    is_shared = any(network.get("external") for network in spec.compose.networks.values())
    if is_restricted(spec) and (
        is_shared or not all(mode.startswith(("none", "service:")) for mode in modes)
    ):
        raise TrialError(
            "the Compose file uses a network of the host's, where a network policy cannot be enforced",
            status="unsupported_capability",
            kind="unsupported_capability",
        )


class ComposeProject:
    """It must be closed. If this process dies first, all of it is removed after that."""

    def __init__(
        self, engine: ContainerEngine, spec: SandboxSpec, images: Mapping[str, ImageFacts], scratch: Path
    ) -> None:
        assert spec.compose
        self._engine, self._spec, self._images, self._scratch = engine, spec, images, scratch
        self._compose: Compose = spec.compose
        self._name = f"kbench-{LIFELINE.owner}-{os.urandom(3).hex()}"
        self._timeout_s = self._compose.services[MAIN].image.timeout_s
        self._deadline = time.monotonic() + self._timeout_s
        self._started: dict[str, float] = {}
        self._ready: set[str] = set()
        self._finished: set[str] = set()
        self._networks, self._volumes = (
            {name: self.name_of(name) for name, how in kind.items() if not how.get("external")}
            for kind in (self._compose.networks, self._compose.volumes)
        )
        containers = map(self.name_of, reversed(list(self._compose.services)))
        at_once = ["--time=0"] if engine.name == "podman" else []
        calls = [["rm", "--force", "--volumes", *at_once, container] for container in containers]
        calls += [["network", "rm", network] for network in self._networks.values()]
        calls += [["volume", "rm", volume] for volume in self._volumes.values()]
        self._removal = ["/bin/sh", "-c", "; ".join(shlex.join([engine.program, *call]) for call in calls)]
        self._note = leave_note(self._removal)

    def close(self) -> None:
        if not self._engine.run(Command(self._removal, self._engine.options.timeout)).timed_out:
            self._note.unlink(missing_ok=True)

    def name_of(self, part: str) -> str:
        return f"{self._name}-{part}"

    @property
    def host_names(self) -> list[str]:
        services = self._compose.services
        return [
            name
            for service in services
            for network in self._networks
            for name in self._names(service, network)
        ]

    def create(self, mounts: list[Mount]) -> None:
        """`mounts` are for `main`."""
        addresses = {network: self._create_network(network) for network in self._networks}
        services = {name: self._definition(name, addresses) for name in self._compose.services}
        main = {key: value for key, value in services[MAIN].items() if key not in _TAKEN_OVER}
        main |= {"entrypoint": ["/bin/sh"], "command": keeper_arguments(), "user": "0", "working_dir": "/"}
        main |= {"stdin_open": True, "tty": False, "init": False, "logging": {"driver": "none"}}
        main["security_opt"] = [*main.get("security_opt", ()), "label=disable"]
        main["volumes"] += [
            {"type": "bind", "source": str(mount.source), "target": mount.target, "read_only": True}
            for mount in mounts
        ]
        if "deploy" not in main and self._spec.cpus:
            main.setdefault("cpus", min(self._spec.cpus, os.cpu_count() or 1))
        if "deploy" not in main and self._spec.memory_mb:
            main.setdefault("mem_limit", f"{self._spec.memory_mb}m")
        networks = {network: {"external": True, "name": name} for network, name in self._networks.items()}
        volumes = {
            volume: {**self._compose.volumes[volume], "name": name} for volume, name in self._volumes.items()
        }
        file = {
            "services": services | {MAIN: main},
            "networks": {**self._compose.networks, **networks},
            "volumes": {**self._compose.volumes, **volumes},
        }
        # On standard input, since it may hold secrets. The tool must not take a `$` for a variable again.
        text = json.dumps(file, ensure_ascii=False).replace("$", "$$")
        argv = [*compose_tool(self._engine), "-p", self._name, "-f", "-", "up", "--no-start"]
        done = self._engine.run(
            Command(argv, self._timeout_s, str(self._scratch), stdin=text.encode(), merge_stderr=True)
        )
        if done.timed_out:
            raise self._engine.hung("compose", self._timeout_s)
        if done.exit_code:
            raise self._engine.failed("compose", done.stdout)

    def start_up_to_main(self) -> None:
        for name in self._compose.services:
            self._start(name)
            if name == MAIN:
                return

    def start_the_rest(self, run_in_main: Callable[[Command], object]) -> None:
        settings = self._compose.services[MAIN].settings
        words = [*settings.get("entrypoint", self._images[MAIN].entrypoint)]
        if words or "command" in settings:
            words += settings.get("command", ["sh", "-c", "sleep infinity"])
            run_in_main(Command(["sh", "-c", '"$@" >/dev/null 2>&1 &', "sh", *words], self._timeout_s))
        for name in self._compose.services:
            if name not in self._started:
                self._start(name)
        for name in self._compose.services:
            self._await(name)

    def log(self, name: str) -> bytes:
        argv = [self._engine.program, "logs", self.name_of(name)]
        done = self._engine.run(Command(argv, self._engine.options.timeout, merge_stderr=True))
        return b"" if done.exit_code else done.stdout

    def ended(self) -> dict[str, int]:
        if not (names := sorted(self._ready - self._finished - {MAIN})):
            return {}
        facts = json.loads(self._engine.call("container", "inspect", *map(self.name_of, names)))
        states = zip(names, (one["State"] for one in facts), strict=True)
        return {name: state["ExitCode"] for name, state in states if not state["Running"]}

    def _create_network(self, network: str) -> dict[str, str]:
        """Each service's address, where we must supply the names.

        podman's name server is not always installed, and gives the host an address on an internal network.
        """
        is_podman, name = self._engine.name == "podman", self._networks[network]
        flags = ["--disable-dns"] if is_podman else []
        if is_restricted(self._spec) or self._compose.networks[network].get("internal"):
            flags += ["--internal"] if is_podman else ["--internal", _NO_HOST_ADDRESS]
        self._engine.call("network", "create", *flags, name)
        if not is_podman:
            return {}
        subnet = json.loads(self._engine.call("network", "inspect", name))[0]["subnets"][0]["subnet"]
        members = [service for service in self._compose.services if self._names(service, network)]
        return {member: str(ipaddress.ip_network(subnet)[number]) for number, member in enumerate(members, 2)}

    def _names(self, service: str, network: str) -> list[str]:
        settings = self._compose.services[service].settings
        if (joined := settings.get("networks", {}).get(network)) is None:
            return []
        return [service, *joined["aliases"], *filter(None, [settings.get("hostname")])]

    def _definition(self, name: str, addresses: Mapping[str, Mapping[str, str]]) -> dict[str, Any]:
        service = self._compose.services[name]
        keys = {"pids_limit": self._engine.options.max_processes, **service.settings}
        keys |= {"image": self._images[name].id, "pull_policy": "never", "container_name": self.name_of(name)}
        keys["labels"] = {"kbench.owner": LIFELINE.owner}
        if "deploy" in keys:  # Docker wants one place for all limits
            keys["deploy"] = {
                "resources": {"limits": {**keys["deploy"]["resources"]["limits"], "pids": keys["pids_limit"]}}
            }
        keys["volumes"] = [self._private(mount) for mount in keys["volumes"]]
        if (
            is_restricted(self._spec)
            and self._engine.name == "podman"
            and os.path.exists("/proc/sys/net/ipv6")
        ):
            # Else the host's end of the bridge could be reached at its link-local address.
            cards = range(len(keys.get("networks", ())))
            keys["sysctls"] = keys["sysctls"] | {f"net.ipv6.conf.eth{card}.disable_ipv6": 1 for card in cards}
        for network in keys.get("networks", {}).keys() & {each for each in addresses if addresses[each]}:
            keys["networks"] = {**keys["networks"], network: {"ipv4_address": addresses[network][name]}}
            keys["extra_hosts"] = keys["extra_hosts"] + [
                f"{host}:{address}"
                for other, address in addresses[network].items()
                for host in self._names(other, network)
            ]
        return keys

    def _private(self, mount: Mapping[str, Any]) -> Mapping[str, Any]:
        """What is mounted from the task's folder is a copy, which the services of this trial share."""
        task = (self._spec.task_dir or self._scratch).resolve()
        if mount["type"] != "bind" or not (source := Path(mount["source"])).is_relative_to(task):
            return mount
        copy = self._scratch / "task" / source.relative_to(task)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if source.is_file():
            shutil.copy(source, copy)
        elif source.is_dir():
            with contextlib.suppress(shutil.Error):  # links that another mount has copied already
                shutil.copytree(source, copy, symlinks=True, dirs_exist_ok=True)
        else:
            copy.mkdir(exist_ok=True)
        return {**mount, "source": str(copy)}

    def _start(self, name: str) -> None:
        for other, condition in self._compose.services[name].waits_for.items():
            if condition != "service_started":
                self._await(other, to_end=condition != "service_healthy")
        self._started[name] = time.monotonic()
        if name != MAIN:
            self._engine.call("start", self.name_of(name))

    def _await(self, name: str, *, to_end: bool = False) -> None:
        """Until it has ended well, or else passes its health check, if it has one."""
        while name not in self._ready:
            facts = json.loads(self._engine.call("container", "inspect", self.name_of(name)))[0]
            state, check = facts["State"], facts["Config"].get("Healthcheck") or {}
            kind, *test = check.get("Test") or ["NONE"]
            if not state["Running"] and not state.get("Restarting"):
                if state["ExitCode"] or (kind != "NONE" and not to_end):
                    raise self._failed(name, f"exited with {state['ExitCode']}")
                self._finished.add(name)
                break
            if not to_end:
                if kind == "NONE":
                    break
                asked_at = time.monotonic()
                said = self._check(
                    name, ["/bin/sh", "-c", " ".join(test)] if kind == "CMD-SHELL" else test, check
                )
                if said is None:
                    break
                # We ask more often than the file says, and give up when its last retry would have failed.
                patience_ns = (check.get("Interval") or 30e9) * ((check.get("Retries") or 3) + 1)
                if asked_at > self._started[name] + (check.get("StartPeriod", 0) + patience_ns) / 1e9:
                    raise self._failed(name, f"failed its health check\n{said}".strip())
            if time.monotonic() > self._deadline:
                raise self._failed(name, f"was not ready within {self._timeout_s:g} s")
            time.sleep(_POLL_S)
        self._ready.add(name)

    def _check(self, name: str, argv: list[str], check: Mapping[str, Any]) -> str | None:
        """What a failing health check said."""
        command = [self._engine.program, "exec", self.name_of(name), *argv]
        # The limit is meant for the check alone, without the time that the engine's client takes.
        done = self._engine.run(
            Command(command, (check.get("Timeout") or 30e9) / 1e9 + 10, merge_stderr=True)
        )
        return tail(done.stdout, lines=3) if done.exit_code else None

    def _failed(self, name: str, what: str) -> TrialError:
        said = tail(self.log(name), lines=10)
        return TrialError(f"the service {name} {what}\n{said}".strip(), kind="compose_failed")
