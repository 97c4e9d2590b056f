"""A live `bwrap` sandbox: the host's side of the talk with its process 1."""

import contextlib
import dataclasses
import errno
import marshal
import os
import posixpath
import re
import socket
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.sandbox import TRANSFER_LIMIT, Command, Completed, Runtime, SandboxSpec
from pytest_kbench.sandboxes.bwrap.host import PREFIX, USERS, Host
from pytest_kbench.sandboxes.bwrap.init import CROWDED
from pytest_kbench.sandboxes.host import HOST_PROXY_VARIABLES
from pytest_kbench.sandboxes.own_network import OwnNetwork
from pytest_kbench.sandboxes.transfer import closing, copy_faults, copy_in, copy_out
from pytest_kbench.system.capture import Pipes
from pytest_kbench.system.process import wait_for_exit

_ANSWER_TIMEOUT_S = 60
_KILLED = 137


class Namespace:
    def __init__(
        self,
        spec: SandboxSpec,
        host: Host,
        control: socket.socket,
        process: "subprocess.Popen[bytes]",
        *,
        can_switch_user: bool,
    ) -> None:
        self.workdir = spec.workdir or "/app"
        self._host = host
        self._keeps_services = spec.keeps_services
        self._control = control
        self._process = process
        self._can_switch_user = can_switch_user
        self._network = OwnNetwork(spec, self._listen)
        unreachable = HOST_PROXY_VARIABLES if self._network.restricted else ()
        self._env = {name: value for name, value in host.env.items() if name not in unreachable} | dict(
            spec.env
        )
        self._oom_kills = _oom_kills()
        self._agent_has_run = False
        self._root = self._open("folder", "/")

    def lay_out(self, folders: Sequence[str]) -> None:
        self._host.lay_out(f"/proc/self/fd/{self._root}")
        for path in (self.workdir, *folders):
            try:
                with closing(self._open("folder", path)) as folder:
                    os.fchmod(folder, os.fstat(folder).st_mode | 0o777)
            except OSError as error:
                message = f"bwrap cannot offer a writable {path} ({error.strerror}). Use docker or podman."
                raise _unsupported(message) from error

    def close(self) -> None:
        os.close(self._root)
        self._network.close()

    def path(self, fixed: str) -> str:
        return fixed

    def exec(self, command: Command) -> Completed:
        ids = self._ids(command.user)
        self._agent_has_run |= command.phase == "agent"
        with self._network.phase(command.phase) as proxy, Pipes(command) as pipes:
            env = {**self._env, **({"HOME": "/tmp"} if ids else {}), **proxy, **command.env}
            argv, cwd = list(map(os.fspath, command.argv)), self._absolute(command.cwd or ".")
            request = "run", self._keeps_services and command.phase == "agent", argv, env, cwd, ids
            with self._line(request, pipes.theirs) as line:
                pipes.close_theirs()
                if not (in_time := pipes.pump(line.fileno())):
                    line.shutdown(socket.SHUT_WR)
                code, _ = self._answer(line)
            if code < 0:
                raise TrialError(f"cannot start {command.argv[0]}: {os.strerror(-code)}", kind="sandbox_exec")
            completed = pipes.finish(code if in_time else None)
        if completed.exit_code == CROWDED:
            note = b"\nkbench: killed for starting more processes than bwrap.max_processes allows\n"
            return dataclasses.replace(completed, exit_code=_KILLED, stderr=completed.stderr + note)
        if completed.exit_code == _KILLED and (kills := _oom_kills()) != self._oom_kills:
            self._oom_kills = kills
            return dataclasses.replace(completed, out_of_memory=True)
        return completed

    def put(self, source: Path | bytes, target: str) -> None:
        parent, name = posixpath.split(self._absolute(target))
        with copy_faults(target):
            try:
                with closing(self._open("folder", parent)) as folder:
                    copy_in(source, folder, name or ".")
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                raise TrialError(
                    f"no room for {target}: the sandbox is full. --kbench-option bwrap.storage_mb=N gives it more.",
                    status="agent_error" if self._agent_has_run else "infra_error",
                    kind="sandbox_full",
                ) from error

    def get(self, source: str, target: Path, *, limit: int = TRANSFER_LIMIT) -> list[str] | None:
        return copy_out(self._root, "/", self._absolute(source), target, limit)

    def kill_processes(self) -> None:
        with self._line(("kill",)) as line:
            self._answer(line)

    def program(self, runtime: Runtime) -> str:
        if program := f"{PREFIX}/bin/python3" if runtime == "python3" else self._host.node:
            return program
        raise TrialError("node is not on PATH. Install Node.js.", kind="missing_runtime")

    def reach(self, port: int) -> str:
        return self._network.reach(port) if self._network.restricted else f"http://127.0.0.1:{port}"

    def _absolute(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.workdir, path))

    def _ids(self, user: str | None) -> list[int]:
        """The user and group ids, or nothing for root."""
        name, _, group = (user or "root").partition(":")
        uid = int(name) if name.isdecimal() else USERS.get(name)
        if uid == 0:
            return []
        if uid is None or not self._can_switch_user:
            raise _unsupported(f"bwrap cannot run commands as the user {user!r}. Use docker or podman.")
        return [uid, int(group) if group.isdecimal() else uid]

    def _listen(self, port: int) -> socket.socket:
        return socket.socket(fileno=self._open("listen", port))

    def _open(self, *request: object) -> int:
        with self._line(request) as line:
            number, descriptors = self._answer(line)
        if number < 0:
            raise OSError(-number, os.strerror(-number))
        return descriptors[0]

    @contextlib.contextmanager
    def _line(self, request: tuple[Any, ...], streams: Sequence[int] = ()) -> Iterator[socket.socket]:
        message = marshal.dumps(request)
        line, theirs = socket.socketpair()
        with line:
            line.settimeout(_ANSWER_TIMEOUT_S)
            try:
                with theirs:
                    socket.send_fds(self._control, [b"%d" % len(message)], [theirs.fileno(), *streams])
                line.sendall(message)
            except OSError as error:
                raise self._lost() from error
            yield line

    def _answer(self, line: socket.socket) -> tuple[int, list[int]]:
        try:
            number, descriptors, _, _ = socket.recv_fds(line, 32, 1)
            return int(number), descriptors
        except (OSError, ValueError) as error:
            raise self._lost() from error

    def _lost(self) -> TrialError:
        if not wait_for_exit(self._process, 1) or not self._process.stderr:
            return TrialError("the bwrap sandbox does not answer", kind="sandbox_lost")
        said = self._process.stderr.read(2000).decode(errors="replace").strip().rstrip(".")
        return TrialError(f"the bwrap sandbox ended: {said or 'it was killed'}", kind="sandbox_lost")


def _unsupported(message: str) -> TrialError:
    return TrialError(message, status="unsupported_capability", kind="unsupported_capability")


def _oom_kills() -> list[bytes]:
    """The kernel's count for the whole machine."""
    try:
        with open("/proc/vmstat", "rb", buffering=0) as file:
            return re.findall(rb"\noom_kill (\d+)", file.readall())
    except OSError:
        return []
