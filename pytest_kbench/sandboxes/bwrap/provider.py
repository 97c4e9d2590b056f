"""The `bwrap` provider: whether bubblewrap works here, and its arguments for a sandbox."""

import contextlib
import functools
import marshal
import os
import shutil
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path

from pydantic import PositiveInt

from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.sandbox import OFFLINE, Command, Isolation, Sandbox, SandboxSpec
from pytest_kbench.records.settings import Options, Settings
from pytest_kbench.sandboxes.bwrap.host import Host
from pytest_kbench.sandboxes.bwrap.sandbox import Namespace
from pytest_kbench.sandboxes.host import BASE_PYTHON, empty_folder, masked, resolved
from pytest_kbench.sandboxes.own_network import is_restricted
from pytest_kbench.system.process import run_process, wait_for_exit

_LOAD_INIT = "import marshal, posix; exec(marshal.loads(posix.read(0, 65536)))"
INIT_COMMAND = (BASE_PYTHON, "-Xutf8", "-ISBc", _LOAD_INIT)
_CLOSE_TIMEOUT_S = 3


class Init:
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
        self._spares: dict[object, Init] = {}
        """At most one, in which nothing has run."""

    def take(self, arguments: Sequence[str], mounted: Iterable[Path]) -> Init:
        # A spare would go on showing a mounted folder that has since been replaced, and a fork's is its parent's.
        kind = os.getpid(), tuple(arguments), tuple(os.stat(path).st_ino for path in mounted)
        spare = self._spares.pop(kind, None)
        init = spare if spare and spare.process.poll() is None else Init(arguments)
        if spare or kind == self._last:
            self._spares = {kind: Init(arguments)}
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
                sandbox = Namespace(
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
