"""The `bwrap` sandbox: whether bubblewrap works here, how it starts, and the talk with its process 1."""

import contextlib
import dataclasses
import errno
import functools
import marshal
import os
import posixpath
import re
import shutil
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.sandbox import (
    OFFLINE,
    TRANSFER_LIMIT,
    Command,
    Completed,
    Isolation,
    Runtime,
    Sandbox,
    SandboxSpec,
)
from pytest_kbench.records.settings import Options, Settings
from pytest_kbench.sandboxes.bwrap.host import PREFIX, USERS, Host
from pytest_kbench.sandboxes.bwrap.init import CROWDED
from pytest_kbench.sandboxes.host import BASE_PYTHON, HOST_PROXY_VARIABLES, empty_folder, masked, resolved
from pytest_kbench.sandboxes.own_network import OwnNetwork, is_restricted
from pytest_kbench.sandboxes.transfer import closing, copy_faults, copy_in, copy_out
from pytest_kbench.system.capture import Pipes
from pytest_kbench.system.process import run_process, wait_for_exit

_ANSWER_TIMEOUT_S = 60
_KILLED = 137


class BwrapSandbox:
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
            with self._channel(request, pipes.theirs) as channel:
                pipes.close_theirs()
                if not (in_time := pipes.pump(channel.fileno())):
                    channel.shutdown(socket.SHUT_WR)
                code, _ = self._answer(channel)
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
        with self._channel(("kill",)) as channel:
            self._answer(channel)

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
        with self._channel(request) as channel:
            number, descriptors = self._answer(channel)
        if number < 0:
            raise OSError(-number, os.strerror(-number))
        return descriptors[0]

    @contextlib.contextmanager
    def _channel(self, request: tuple[Any, ...], streams: Sequence[int] = ()) -> Iterator[socket.socket]:
        message = marshal.dumps(request)
        channel, theirs = socket.socketpair()
        with channel:
            channel.settimeout(_ANSWER_TIMEOUT_S)
            try:
                with theirs:
                    socket.send_fds(self._control, [b"%d" % len(message)], [theirs.fileno(), *streams])
                channel.sendall(message)
            except OSError as error:
                raise self._lost() from error
            yield channel

    def _answer(self, channel: socket.socket) -> tuple[int, list[int]]:
        try:
            number, descriptors, _, _ = socket.recv_fds(channel, 32, 1)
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


_LOAD_INIT = "import marshal, posix; exec(marshal.loads(posix.read(0, 65536)))"
INIT_COMMAND = (BASE_PYTHON, "-Xutf8", "-ISBc", _LOAD_INIT)
_CLOSE_TIMEOUT_S = 3


class BwrapProcess:
    """A bubblewrap process, and the socket to process 1 inside it."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            try:
                self.control.send(_init_code())
                self.process = subprocess.Popen(
                    arguments,
                    env={},
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    start_new_session=True,
                )
            except BaseException:
                self.control.close()
                raise
        # For a spare that is never taken, this also runs at exit.
        self.end = weakref.finalize(self, _end, self.process, self.control)


class Launcher:
    """Starting is half of a short trial, so once a sandbox repeats, the next like it starts ahead of need."""

    def __init__(self) -> None:
        self._last: object = None
        self._spares: dict[object, BwrapProcess] = {}
        """At most one, in which nothing has run."""

    def take(self, arguments: Sequence[str], mounted: Iterable[Path]) -> BwrapProcess:
        # A spare would go on showing a mounted folder that has since been replaced, and a fork's is its parent's.
        kind = os.getpid(), tuple(arguments), tuple(os.stat(path).st_ino for path in mounted)
        spare = self._spares.pop(kind, None)
        init = spare if spare and spare.process.poll() is None else BwrapProcess(arguments)
        if spare or kind == self._last:
            self._spares = {kind: BwrapProcess(arguments)}
        self._last = kind
        return init


@functools.cache
def _init_code() -> bytes:
    loader = SourceFileLoader("init", str(Path(__file__).with_name("init.py")))
    return marshal.dumps(loader.get_code("init"))


def _end(process: "subprocess.Popen[bytes]", control: socket.socket) -> None:
    """Process 1 exits when its socket closes, as it does if we are killed, and takes all the others along."""
    control.close()
    if not wait_for_exit(process, _CLOSE_TIMEOUT_S):
        os.killpg(process.pid, signal.SIGKILL)
        wait_for_exit(process, 1)
    assert process.stderr
    process.stderr.close()


# What root needs to act as root on its own files and processes. Without --cap-drop it would keep everything.
_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "NET_BIND_SERVICE")


class BwrapOptions(Options):
    max_processes: PositiveInt = 4096
    storage_mb: PositiveInt | None = None


class Bwrap:
    name = "bwrap"
    isolation: Isolation = "namespace"

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._options = settings.options_for("bwrap", BwrapOptions)
        self._real_root = os.getuid() == 0
        self._launcher = Launcher()

    def check(self) -> None:
        if sys.platform != "linux":
            raise UsageError("bubblewrap runs on Linux only. Use docker or podman.")
        if not self._program:
            raise UsageError(
                "bwrap is not on PATH. Install the package bubblewrap (apt, dnf or conda-forge)."
            )
        problem = self._try()
        if problem and self._real_root:
            # Root in a container may lack the right to make namespaces, but for a user namespace.
            self._real_root = False
            problem = self._try()
        if problem:
            raise UsageError(
                f"{problem}. It needs user namespaces, which Docker's default profile forbids, and which "
                "Ubuntu 24.04 allows after `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`."
            )

    def _try(self) -> str | None:
        spec = (
            SandboxSpec(grader_network=OFFLINE)
            if self._settings.network in ("model", "none")
            else SandboxSpec()
        )
        try:
            with self.start(spec) as sandbox:
                return sandbox.exec(Command(["true"], 30)).stderr.decode(errors="replace").strip() or None
        except TrialError as error:
            return str(error)

    @contextlib.contextmanager
    def start(self, spec: SandboxSpec) -> Iterator[Sandbox]:
        with contextlib.ExitStack() as stack:
            try:
                init = self._launcher.take(self._arguments(spec), [mount.source for mount in spec.mounts])
                stack.callback(init.end)
                sandbox = BwrapSandbox(
                    spec, self._host, init.control, init.process, can_switch_user=self._real_root
                )
                stack.callback(sandbox.close)
                sandbox.lay_out(spec.folders)
            except OSError as error:
                raise TrialError(f"bwrap did not start: {error}", kind="sandbox_start") from error
            yield sandbox

    def _arguments(self, spec: SandboxSpec) -> list[str]:
        arguments = [self._program or "bwrap"]
        if self._takes_size:
            quarter_mb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**22
            size_mb = self._options.storage_mb or min(spec.storage_mb or quarter_mb, quarter_mb)
            arguments += ["--size", str(size_mb * 2**20), "--tmpfs", "/"]
        arguments += ["--dev", "/dev", "--proc", "/proc"]
        for link, target in self._host.links.items():
            arguments += ["--symlink", target, link]
        mounts = [
            *masked(self._host.mounts, (*spec.hidden, *self._host.hidden)),
            *masked(resolved(spec.mounts), spec.hidden),
        ]
        sealed, empty = [], empty_folder()
        for mount in sorted(mounts, key=lambda mount: mount.target.split("/")):
            arguments += [
                "--dir",
                os.path.dirname(mount.target),
            ]  # left to the mount, only root could enter it
            if mount.source == empty:  # a later mount may need a place in it
                arguments += ["--tmpfs", mount.target]
                sealed += ["--remount-ro", mount.target]
            else:
                arguments += ["--ro-bind", str(mount.source), mount.target]
        arguments += [*sealed, "--unshare-pid", "--unshare-ipc", "--as-pid-1", "--chdir", "/"]
        if is_restricted(spec):
            arguments.append("--unshare-net")
        if not self._real_root:
            arguments += ["--unshare-user", "--uid", "0", "--gid", "0"]
        arguments += ["--cap-drop", "ALL"]
        for capability in _CAPABILITIES:
            arguments += ["--cap-add", f"CAP_{capability}"]
        return [*arguments, *INIT_COMMAND, str(self._options.max_processes)]

    @functools.cached_property
    def _program(self) -> str | None:
        return shutil.which("bwrap")

    @functools.cached_property
    def _takes_size(self) -> bool:
        """Since bubblewrap 0.7. Before it, the kernel's own limit of half the memory holds."""
        return b"--size" in run_process(Command([self._program or "bwrap", "--help"], 30), base_env={}).stdout

    @functools.cached_property
    def _host(self) -> Host:
        return Host(self._settings.root)
