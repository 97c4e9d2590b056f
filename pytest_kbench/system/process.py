"""Running host processes that cannot outlive their time, their owner or this process."""

import contextlib
import errno
import itertools
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.sandbox import Command, Completed
from pytest_kbench.system.capture import Pipes
from pytest_kbench.system.descendants import kill_descendants
from pytest_kbench.system.lifeline import LIFELINE, mark_variable

_NUMBERS = itertools.count()
_NO_FULL_CIRCLE_S = 0.5
"""Too short for the system to use up its process ids."""


class Family:
    """Host processes, with all that they start, which end together.

    `spare_daemons` leaves alone what has detached itself, such as the shared helpers of a container engine.
    """

    def __init__(self, *, spare_daemons: bool = False) -> None:
        self._spare_daemons = spare_daemons
        self._mark = f"{next(_NUMBERS)}."
        self._sessions: set[int] = set()
        self._began: float | None = None
        self._oldest_pid: int | None = None

    def __enter__(self) -> "Family":
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()

    def run(self, command: Command, *, base_env: Mapping[str, str]) -> Completed:
        """Run until the command itself exits. What it leaves in the background goes on until `kill`."""
        mark = f"{self._mark}{next(_NUMBERS)}."
        with Pipes(command) as pipes:
            stdin, stdout, stderr = pipes.theirs
            env = {**base_env, **command.env}
            try:
                process = self._start(
                    command.argv, env, mark, cwd=command.cwd, stdin=stdin, stdout=stdout, stderr=stderr
                )
            except (OSError, ValueError) as error:
                return not_started(command, error)
            in_time = False
            try:
                pipes.close_theirs()
                with exit_notice(process) as exited:
                    in_time = pipes.pump(exited)
            finally:
                if not in_time:
                    kill_descendants({process.pid}, f"{mark_variable()}={mark}")
                code = process.wait()
                self._leader_ended(process.pid)
            return pipes.finish(shell_exit_code(code) if in_time else None)

    def start(self, argv: Sequence[str], env: Mapping[str, str], **options: Any) -> "subprocess.Popen[bytes]":
        """Start a process in a session of its own. `options` are `Popen`'s."""
        return self._start(argv, env, self._mark, **options)

    def kill(self) -> None:
        if self._began is not None:
            oldest_pid = self._oldest_pid if time.monotonic() - self._began < _NO_FULL_CIRCLE_S else None
            kill_descendants(self._sessions, f"{mark_variable()}={self._mark}", oldest_pid=oldest_pid)
            if self._sessions:
                LIFELINE.forget(self._sessions)
            LIFELINE.needed_at_exit -= 1
            self._sessions, self._began, self._oldest_pid = set(), None, None

    def _start(
        self, argv: Sequence[str], env: Mapping[str, str], mark: str, **options: Any
    ) -> "subprocess.Popen[bytes]":
        LIFELINE.attach()
        env = env if self._spare_daemons else {**env, mark_variable(): mark}
        if self._began is None:
            self._began = time.monotonic()
            LIFELINE.needed_at_exit += 1
        process = subprocess.Popen(argv, env=env, start_new_session=True, **options)
        self._oldest_pid = self._oldest_pid or process.pid
        self._watch(process.pid)
        return process

    def _watch(self, session: int) -> None:
        self._sessions.add(session)
        LIFELINE.watch(session)

    def _leader_ended(self, session: int) -> None:
        with contextlib.suppress(OSError):
            os.killpg(session, 0)
            self._watch(-session)
        self._sessions.discard(session)
        LIFELINE.forget({session})


def run_process(command: Command, *, base_env: Mapping[str, str]) -> Completed:
    """Run `command` on the host with `base_env` plus its own variables. Nothing that it started is left."""
    with Family() as family:
        return family.run(command, base_env=base_env)


@contextlib.contextmanager
def child_process(
    argv: Sequence[str],
    *,
    env: Mapping[str, str],
    cwd: str | os.PathLike[str] | None = None,
    stderr: int | IO[bytes] = subprocess.DEVNULL,
) -> Iterator["subprocess.Popen[bytes]"]:
    """A long-lived host process with pipes for stdin and stdout, killed on exit with all that it started."""
    with Family() as family:
        process = family.start(
            argv, env, cwd=cwd, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr
        )
        with contextlib.suppress(BrokenPipeError), process:
            try:
                yield process
            except BrokenPipeError as error:
                raise ChildProcessError(f"{argv[0]} has stopped reading its input") from error
            finally:
                family.kill()


@contextlib.contextmanager
def exit_notice(process: "subprocess.Popen[bytes]") -> Iterator[int]:
    """A descriptor that becomes readable when `process` exits."""
    notice = None
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):  # an old kernel, or a Python built on one
            notice = os.pidfd_open(process.pid)
    if notice is None:
        notice, closed_at_exit = os.pipe()

        def close_at_exit() -> None:
            process.wait()
            os.close(closed_at_exit)

        threading.Thread(target=close_at_exit, daemon=True).start()
    try:
        yield notice
    finally:
        os.close(notice)


def wait_for_exit(process: "subprocess.Popen[bytes]", timeout_s: float) -> bool:
    """Unlike `Popen.wait` with a timeout, this does not sleep between looks."""
    if process.poll() is None:
        with exit_notice(process) as exited:
            poll = select.poll()
            poll.register(exited, select.POLLIN)
            if not poll.poll(timeout_s * 1000):
                return False
    process.wait()
    return True


def shell_exit_code(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode


def not_started(command: Command, error: OSError | ValueError) -> Completed:
    """As a shell reports it. A machine that has run out of something is no fault of the command."""
    if getattr(error, "errno", None) in (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE):
        raise TrialError(f"cannot start {command.argv[0]}: {error}", kind="sandbox_exec") from error
    message = f"cannot run {command.argv[0]}: {error}\n".encode(errors="backslashreplace")
    streams = (message, b"") if command.merge_stderr else (b"", message)
    return Completed(127 if isinstance(error, FileNotFoundError) else 126, *streams)


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set variables in this process, and put back what was there."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
