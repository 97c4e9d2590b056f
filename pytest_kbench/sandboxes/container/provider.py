"""Starting and ending a container."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.sandbox import Image, Isolation, Mount, Sandbox, SandboxSpec
from pytest_kbench.records.settings import Settings
from pytest_kbench.sandboxes.container.commands import SHARED_AT, Keeper, keeper_arguments
from pytest_kbench.sandboxes.container.engine import ContainerOptions, Engine
from pytest_kbench.sandboxes.container.images import Images
from pytest_kbench.sandboxes.container.runtimes import Runtimes
from pytest_kbench.sandboxes.container.sandbox import Container
from pytest_kbench.sandboxes.host import masked, resolved
from pytest_kbench.sandboxes.own_network import is_restricted
from pytest_kbench.sandboxes.portable_runtimes import MOUNTED_AT, runtimes_folder
from pytest_kbench.system.scratch import scratch_folder

_CHECK_TIMEOUT_S = 30
_DISMISS_TIMEOUT_S = 2


class _Containers:
    name: str
    isolation: Isolation = "container"

    def __init__(self, settings: Settings) -> None:
        self._engine = Engine(self.name, settings.options_for("container", ContainerOptions))
        self._images = Images(self._engine)
        self._runtimes = Runtimes(self._engine)

    def check(self) -> None:
        if not shutil.which(self.name):
            raise UsageError(f"{self.name} is not on PATH. Install it.")
        try:
            asked = self._engine.attempt(
                "version", timeout_s=min(_CHECK_TIMEOUT_S, self._engine.options.timeout)
            )
            if asked.exit_code:
                raise self._engine.failed("version", asked.stderr)
        except TrialError as error:
            raise UsageError(
                f"{str(error).rstrip('.')}. Start {self.name}, and check that you may use it."
            ) from error

    @contextlib.contextmanager
    def start(self, spec: SandboxSpec) -> Iterator[Sandbox]:
        with contextlib.ExitStack() as stack:
            image = stack.enter_context(self._images.use(spec.image or Image()))
            scratch = stack.enter_context(scratch_folder())
            (shared := scratch / "shared").mkdir()
            shared.chmod(0o711)
            log = stack.enter_context(open(scratch / "engine.log", "wb"))
            reserved = stack.enter_context(self._engine.new_container())
            run = ["run", *reserved.flags, *self._flags(spec, shared), image.id, *keeper_arguments()]
            pipe = subprocess.PIPE
            client = stack.enter_context(
                self._engine.client(run, stdin=pipe, stdout=pipe, stderr=log, bufsize=0)
            )
            keeper = Keeper(self._engine, client, Path(log.name))
            try:
                container = Container(
                    spec,
                    image,
                    name=reserved.name,
                    engine=self._engine,
                    keeper=keeper,
                    runtimes=self._runtimes,
                    shared=shared,
                )
                with contextlib.closing(container):
                    yield container
            finally:
                reserved.gone = keeper.dismiss(_DISMISS_TIMEOUT_S)

    def _flags(self, spec: SandboxSpec, shared: Path) -> list[str]:
        # Attached to our pipe, the container ends and removes itself even if this process is killed.
        flags = ["--interactive", "--rm", "--init=false", "--entrypoint=/bin/sh", "--user=0", "--workdir=/"]
        flags += [
            "--no-healthcheck",
            "--log-driver=none",
            "--security-opt=label=disable",
            *self._engine.platform,
        ]
        flags.append(f"--pids-limit={self._engine.options.max_processes}")
        if is_restricted(spec):
            flags.append("--network=none")
        if spec.cpus:
            flags.append(
                f"--cpus={min(spec.cpus, os.cpu_count() or 1):g}"
            )  # Docker refuses more than there are
        if spec.memory_mb:
            flags.append(f"--memory={spec.memory_mb}m")
        ours = [Mount(shared, SHARED_AT), Mount(runtimes_folder(), MOUNTED_AT)]
        for mount in (*ours, *masked(resolved(spec.mounts), spec.hidden)):
            fields = ("type=bind", f"source={mount.source}", f"target={mount.target}", "readonly")
            flags.append("--mount=" + ",".join(map(_csv_field, fields)))
        return flags


def _csv_field(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if set(text) & set(',"\n') else text


class Docker(_Containers):
    name = "docker"


class Podman(_Containers):
    name = "podman"
