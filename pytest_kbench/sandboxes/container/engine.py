"""Calling `docker` or `podman`, always with a time limit."""

import contextlib
import functools
import os
import platform
import re
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from pytest_kbench.records.errors import NotStarted, TrialError, UsageError
from pytest_kbench.records.sandbox import Command, Completed
from pytest_kbench.records.settings import Options, Settings
from pytest_kbench.system.lifeline import LIFELINE
from pytest_kbench.system.process import Family, wait_for_exit
from pytest_kbench.system.scratch import leave_note

IMAGE_NAME = r"^[A-Za-z0-9][A-Za-z0-9._/:@-]*$"
ImageName = Annotated[str, Field(pattern=IMAGE_NAME)]
_REMOVE_WAIT_S = 2.5
_RATE_LIMITED = re.compile(
    rb"(?i)toomanyrequests|too many requests to registry|status[^\n]*429 Too Many Requests"
)
_BACKOFF = (1 / 15, 2 / 15, 4 / 15, 8 / 15)
"""Shares of `pull_wait`."""


class ContainerOptions(Options):
    image: ImageName = "docker.io/library/python:3.13-slim-bookworm"
    remove_images: bool = False
    platform: str | None = None
    max_processes: PositiveInt = 4096
    timeout: PositiveFloat = 300
    """Seconds for one call that is not a pull, a build or a task's command."""
    pull_wait: NonNegativeFloat = 300
    """Seconds, in all, that one pull waits for a registry's rate limit."""
    allow_host: bool = False
    """Run a Compose file that asks for the host: `privileged`, the engine's socket, mounts outside its task."""
    python_image: ImageName | None = None
    node_image: ImageName | None = None


class ContainerEngine:
    def __init__(self, name: str, options: ContainerOptions) -> None:
        self.name = name
        self.options = options
        self.platform = [f"--platform={options.platform}"] if options.platform else []

    @functools.cached_property
    def program(self) -> str:
        return os.path.abspath(found) if (found := shutil.which(self.name)) else self.name

    def attempt(self, *arguments: str, timeout_s: float | None = None) -> Completed:
        """A `TrialError` only if it hangs."""
        timeout_s = timeout_s or self.options.timeout
        # In its own format, podman would drop a Dockerfile's SHELL.
        command = Command([self.program, *arguments], timeout_s, env={"BUILDAH_FORMAT": "docker"})
        if (completed := self.run(command)).timed_out:
            raise self.hung(arguments[0], timeout_s)
        return completed

    def run(self, command: Command) -> Completed:
        """A program that calls the engine."""
        with Family(spare_daemons=True) as family:
            return family.run(command, base_env=os.environ)

    def call(self, *arguments: str, timeout_s: float | None = None) -> bytes:
        completed = self.attempt(*arguments, timeout_s=timeout_s)
        if completed.exit_code:
            raise self.failed(arguments[0], completed.stdout + completed.stderr)
        return completed.stdout

    def download(self, *arguments: str, timeout_s: float) -> None:
        """A call that may pull. A lasting rate limit stops the run, since every later pull would meet it too."""
        for share in (0, *_BACKOFF):
            time.sleep(share * self.options.pull_wait)
            completed = self.attempt(*arguments, timeout_s=timeout_s)
            if not completed.exit_code:
                return
            error = self.failed(arguments[0], completed.stdout + completed.stderr)
            # A build also prints what its own commands met. The engine's reason comes last.
            if not _RATE_LIMITED.search(b"".join(completed.stderr.strip().splitlines()[-2:])):
                raise error
        raise NotStarted(
            f"the registry still limits pulls after {self.options.pull_wait:g} s. Run `{self.name} login`, "
            f"or resume the run later. {error}"
        )

    @contextlib.contextmanager
    def client(
        self, arguments: Sequence[str], env: Mapping[str, str] | None = None, **streams: Any
    ) -> Iterator["subprocess.Popen[bytes]"]:
        """A running call, which is killed on exit."""
        with Family(spare_daemons=True) as family:
            process = family.start([self.program, *arguments], {**os.environ, **(env or {})}, **streams)
            try:
                yield process
            finally:
                family.kill()
                wait_for_exit(process, 1)

    @contextlib.contextmanager
    def new_container(self) -> Iterator["Reservation"]:
        """A name for a container that is removed on exit, or else after this process has ended."""
        reservation = Reservation(f"kbench-{LIFELINE.owner}-{os.urandom(3).hex()}")
        remove = "rm", "--force", "--volumes", reservation.name
        note = leave_note([self.program, *remove])

        def remove_container() -> None:
            with contextlib.suppress(TrialError):
                self.attempt(*remove)
                note.unlink(missing_ok=True)

        try:
            yield reservation
        finally:
            if reservation.gone:
                note.unlink(missing_ok=True)
            else:  # a slow removal goes on beside the next trial
                removal = threading.Thread(target=remove_container, daemon=True)
                removal.start()
                removal.join(_REMOVE_WAIT_S)

    def hung(self, verb: str, timeout_s: float) -> TrialError:
        return TrialError(
            f"`{self.name} {verb}` did not finish within {timeout_s:.3g} s", kind="engine_timeout"
        )

    def failed(self, verb: str, output: bytes) -> TrialError:
        said = "\n".join(output[-3000:].decode(errors="replace").strip().splitlines()[-20:])
        return TrialError(
            f"`{self.name} {verb}` failed: {said or 'it gave no reason'}", kind=f"engine_{verb}"
        )


class Reservation:
    def __init__(self, name: str) -> None:
        self.name = name
        self.flags = [f"--name={name}", f"--label=kbench.owner={LIFELINE.owner}", "--stop-timeout=0"]
        self.gone = False
        """Set this if the container is known to have removed itself."""


def check_emulation(settings: Settings, handlers: Path = Path("/proc/sys/fs/binfmt_misc")) -> str:
    """Whether an Arm host can run the official images. Off Linux, the engine's VM brings its own emulator."""
    fixes = []
    if not re.search("amd64|x86.64", settings.options_for("container", ContainerOptions).platform or ""):
        fixes.append("Pass --kbench-option container.platform=linux/amd64.")
    emulators = [file for name in ("*x86_64*", "rosetta*") for file in handlers.glob(name)]
    if platform.system() == "Linux" and not any(file.read_text().startswith("enabled") for file in emulators):
        fixes.append("Install an emulator, such as the package qemu-user-static.")
    if fixes:
        raise UsageError(" ".join(["this is an Arm host, and the official images are for amd64.", *fixes]))
    return (
        "emulated, which is slow: raise --kbench-timeout-multiplier. A program that needs AVX may not start"
    )
