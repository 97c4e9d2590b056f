"""Running one command in a live container."""

import contextlib
import dataclasses
import os
import re
import select
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.sandbox import Command, Completed
from pytest_kbench.sandboxes.container.engine import ContainerEngine
from pytest_kbench.system.capture import Pipes
from pytest_kbench.system.process import exit_notice, not_started, shell_exit_code, wait_for_exit


def keeper_arguments() -> list[str]:
    """For `sh`. bash is better where there is one: it reaps orphans while it waits."""
    script = Path(__file__).with_name("keeper.sh").read_text()
    return [
        "-c",
        'command -v bash >/dev/null && exec bash --posix -pc "$1" kbench; eval "$1"',
        "kbench",
        script,
    ]


class Keeper:
    def __init__(self, engine: ContainerEngine, client: "subprocess.Popen[bytes]", log: Path) -> None:
        assert client.stdin and client.stdout
        self._engine = engine
        self._client = client
        self._requests = client.stdin
        self._replies = client.stdout
        self._log = log
        self._lock = threading.Lock()
        self._fault: TrialError | None = None

    def ask(self, *words: str, timeout_s: float | None = None) -> str:
        request = shlex.join(words).replace("\n", "'\"$nl\"'")
        with self._lock:
            if self._fault:
                raise self._fault
            # If the wait is interrupted, its late answer must not pass for the next one.
            self._fault = TrialError("the container was interrupted", kind="sandbox_lost")
            try:
                self._requests.write(os.fsencode(request) + b"\n")
                reply = self._read_line(timeout_s or self._engine.options.timeout)
            except (BrokenPipeError, EOFError):
                wait_for_exit(self._client, 2)
                self._fault = self._engine.failed("run", self._log.read_bytes() or b"the container has ended")
                raise self._fault from None
            self._fault = None
        return reply

    def dismiss(self, timeout_s: float) -> bool:
        """Whether the container has then ended as it should."""
        self._requests.close()
        ended = wait_for_exit(self._client, timeout_s) and self._client.returncode == 0
        self._replies.close()
        return ended

    def _read_line(self, timeout_s: float) -> str:
        deadline = time.monotonic() + timeout_s
        poll = select.poll()
        poll.register(self._replies, select.POLLIN)
        line = b""
        while not line.endswith(b"\n") and len(line) < 2**20:
            if not poll.poll(max(deadline - time.monotonic(), 0) * 1000):
                raise self._engine.hung("run", timeout_s)
            if not (chunk := self._replies.read(2**16)):
                raise EOFError
            line += chunk
        return os.fsdecode(line).strip()


SHARED_AT = "/.kbench/shared"
_STARTED = "kbench-started"
_GREETING = f"{_STARTED}\n".encode()
_STOP_TIMEOUT_S = 15
_AGENTS_DOING = re.compile(rb"unable to find user|[Rr]esource temporarily unavailable")
"""A command that cannot start because the agent broke the shell or user, or took every process id, has failed."""


class Commands:
    """`shared` is the host folder at `SHARED_AT`, if its pipes and sockets work from inside.

    Output then goes through named pipes there. The engine closes its own streams when a command exits, and a
    service that still wrote to them would die of SIGPIPE.
    """

    def __init__(
        self, engine: ContainerEngine, name: str, keeper: Keeper, shared: Path | None, *, keeps_services: bool
    ) -> None:
        self._keeps_services = keeps_services
        self._engine = engine
        self._name = name
        self._keeper = keeper
        self._shared = shared
        self._agent_has_run = False
        self._oom_kills = keeper.ask("oom_kills")

    def run(self, command: Command) -> Completed:
        """`command` is complete: it names its folder, user and variables."""
        try:
            return self._run(command)
        finally:
            self._agent_has_run |= command.phase == "agent"

    def _run(self, command: Command) -> Completed:
        spared = self._keeper.ask("processes").split()
        with contextlib.ExitStack() as stack:
            log = None
            if self._shared:
                files = stack.enter_context(_files_for(command, self._shared))
                ends = iter(files[1:3])
                pipes = stack.enter_context(
                    Pipes(dataclasses.replace(command, stdin=b""), lambda: _fifo(next(ends)))
                )
                stdin, stdout, stderr = (f"{SHARED_AT}/{file.name}" for file in files[:3])
                redirect = f"echo {_STARTED}; exec >{stdout} 2>{'&1' if command.merge_stderr else stderr}"
                redirect += "" if command.live else f" <{stdin}"
                log = stack.enter_context(open(files[3], "w+b"))
                fed = command.live.stdin if command.live else subprocess.DEVNULL
                streams = {"stdin": fed, "stdout": log.fileno(), "stderr": log.fileno()}
            else:
                pipes = stack.enter_context(Pipes(_after_greeting(command)))
                redirect = f"echo {_STARTED}" + ("; exec 2>&1" if command.merge_stderr else "")
                streams = dict(zip(("stdin", "stdout", "stderr"), pipes.theirs, strict=True))
            arguments, carried = self._call(command, redirect)
            try:
                client = stack.enter_context(self._engine.client(arguments, carried, **streams))
            except (OSError, ValueError) as error:
                return not_started(command, error)
            if not self._shared:
                pipes.close_theirs()
            with exit_notice(client) as exited, self._must_start(client, log):
                in_time = pipes.pump(exited)
            if not in_time:
                if self._keeps_services and command.phase == "agent":
                    spared += self._keeper.ask("services").split()
                self._stop(client, spared)
            code = shell_exit_code(client.wait())
            completed = pipes.finish(code if in_time else None)
            if log:
                started = _STARTED.encode() in (said := Path(log.name).read_bytes())
            else:
                started, said = completed.stdout.startswith(_GREETING), completed.stdout + completed.stderr
                completed = dataclasses.replace(completed, stdout=completed.stdout.removeprefix(_GREETING))
            # The engine's client exits with 1 for its own faults too, which only the lack of a greeting shows.
            if in_time and not started:
                if not (self._agent_has_run and (code in (126, 127) or _AGENTS_DOING.search(said))):
                    raise self._engine.failed("exec", said)
                return not_started(command, OSError(said.decode(errors="replace").strip()))
        return self._explained(completed) if completed.exit_code else completed

    def _call(self, command: Command, redirect: str) -> tuple[list[str], dict[str, str]]:
        """The engine's arguments and variables. Values stay off its command line, which every user can read.

        They travel under other names, since PATH, HOME or a proxy would also act on the engine's own program.
        """
        steps, flags, carried = [redirect, f"cd -- {shlex.quote(command.cwd or '/')} || exit 127"], [], {}
        for number, (name, value) in enumerate(command.env.items()):
            alias = f"KBENCH_VALUE_{number}" if name.isascii() and name.isidentifier() else name
            carried[alias] = value
            flags.append(f"--env={alias}")
            if alias != name:
                steps.append(f'export {name}="${alias}"; unset {alias}')
        if command.live or (command.stdin and not self._shared):
            flags.append("--interactive")
        script = "; ".join([*steps, 'unset OLDPWD; exec "$@"'])
        shell = ["/bin/sh", "-c", script, "sh", *command.argv]
        return ["exec", f"--user={command.user}", *flags, self._name, *shell], carried

    @contextlib.contextmanager
    def _must_start(self, client: "subprocess.Popen[bytes]", log: IO[bytes] | None) -> Iterator[None]:
        """Do not sit out a long command that the engine never starts. Later, the agent may be the cause."""
        if log is None or self._agent_has_run:
            yield
            return
        late = threading.Event()

        def give_up() -> None:
            with contextlib.suppress(OSError):
                if _STARTED.encode() not in Path(log.name).read_bytes():
                    late.set()
                    os.killpg(client.pid, signal.SIGKILL)

        timer = threading.Timer(self._engine.options.timeout, give_up)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
        if late.is_set():
            raise self._engine.hung("exec", self._engine.options.timeout)

    def _stop(self, client: "subprocess.Popen[bytes]", spared: list[str]) -> None:
        """Again and again, since a slow engine may start the command only after its time is up."""
        limit_s = min(_STOP_TIMEOUT_S, self._engine.options.timeout)
        deadline = time.monotonic() + limit_s
        while time.monotonic() < deadline:
            self._keeper.ask("kill_all_but", *spared, timeout_s=limit_s)
            if wait_for_exit(client, 0.1):
                return
        raise self._engine.hung("exec", limit_s)

    def _explained(self, completed: Completed) -> Completed:
        """Asking also shows whether the container has died, which is no failure of the command."""
        before, self._oom_kills = self._oom_kills, self._keeper.ask("oom_kills")
        return dataclasses.replace(completed, out_of_memory=before != self._oom_kills)


def _after_greeting(command: Command) -> Command:
    """The command, with room for the greeting that comes first on its output, which its listener must not see."""
    unseen = len(_GREETING)

    def listen(chunk: bytes) -> None:
        nonlocal unseen
        chunk, unseen = chunk[unseen:], max(unseen - len(chunk), 0)
        if chunk and command.on_stdout:
            command.on_stdout(chunk)

    return dataclasses.replace(
        command, on_stdout=listen, output_limit=command.output_limit + 2 * len(_GREETING)
    )


@contextlib.contextmanager
def _files_for(command: Command, shared: Path) -> Iterator[list[Path]]:
    """Paths for stdin, stdout, stderr and the engine's own words."""
    stem = os.urandom(8).hex()
    files = [shared / f"{stem}.{part}" for part in ("in", "out", "err", "log")]
    try:
        files[0].write_bytes(command.stdin)
        files[0].chmod(0o644)
        yield files
    finally:
        for file in files:
            file.unlink(missing_ok=True)


def _fifo(path: Path) -> tuple[int, int]:
    """Our own writing end keeps it from reading as ended before the command has opened it."""
    os.mkfifo(path)
    path.chmod(0o666)
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(reader, True)
    return reader, os.open(path, os.O_WRONLY)
