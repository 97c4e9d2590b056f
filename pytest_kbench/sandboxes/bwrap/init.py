"""Process 1 of a `bwrap` sandbox: it starts commands for the host, and ends the sandbox when the host hangs up.

Being process 1, it cannot be signalled from inside, and its children have no more rights than it has. It runs
alone, as the main program, and imports only what loads at once: its start is most of a sandbox's cost.

Each request brings a socket of its own, `channel`, which carries its arguments in and a number back.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import select
import sys

CROWDED = 1000
"""In place of an exit code."""
_FDS = _socket.SOL_SOCKET, _socket.SCM_RIGHTS
_IGNORED_BY_PYTHON = _signal.SIGPIPE, _signal.SIGXFSZ
_COUNT_EVERY_MS = 100
_PR_SET_DUMPABLE = 4
_HANG_UP_AND_INTERRUPT = 0b11


def _processes() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()} - {1}


def _status(pid: int) -> list[bytes]:
    """The fields after its name. There are none once it is dead."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b") ")[2].split()
    except OSError:
        return []
    return fields if fields and fields[0] not in b"ZX" else []


def _parent(pid: int) -> int | None:
    return int(fields[1]) if (fields := _status(pid)) else None


def _streams(pid: int) -> list[str]:
    try:
        return [os.readlink(f"/proc/{pid}/fd/{number}") for number in (0, 1)]
    except OSError:
        return ["", ""]


def _is_service(pid: int) -> bool:
    """Whether it has lost its parent, or shows what `setsid`, `nohup` or a shell's `&` does to a process."""
    own = _status(pid)
    if not own or int(own[1]) == 1 or not (parents := _status(int(own[1]))):
        return True
    ignores_more = int(own[30]) & ~int(parents[30]) & _HANG_UP_AND_INTERRUPT
    (stdin, stdout), (their_stdin, their_stdout) = _streams(pid), _streams(int(own[1]))
    is_redirected = stdin == "/dev/null" != their_stdin and stdout != their_stdout and stdout[:1] == "/"
    return own[3] != parents[3] or bool(ignores_more) or is_redirected


def _signal_process(pid: int, number: int) -> None:
    try:  # noqa: SIM105 (contextlib is slow to import)
        os.kill(pid, number)
    except OSError:
        pass


def _kill_all_but(spared: set[int]) -> None:
    """Kill every process that is not in `spared` or descended from one that is, and see it dead."""
    _signal_process(-1, _signal.SIGSTOP if spared else _signal.SIGKILL)
    parents = {pid: _parent(pid) for pid in _processes()}
    while children := {pid for pid, parent in parents.items() if parent in spared} - spared:
        spared = spared | children
    doomed = parents.keys() - spared
    for pid in doomed:
        _signal_process(pid, _signal.SIGKILL)
    _signal_process(-1, _signal.SIGCONT)
    for _ in range(2000):
        if not (doomed := {pid for pid in doomed if _parent(pid) is not None}):
            break
        select.select([], [], [], 0.001)


def _spawn(streams: list[int], argv: list[str], env: dict[str, str], cwd: str, ids: list[int]) -> int:
    os.chdir(cwd)
    folders = [] if "/" in argv[0] else env.get("PATH", "").split(":")
    found = (f"{folder or '.'}/{argv[0]}" for folder in folders)
    program = next((path for path in found if os.path.isfile(path)), None if folders else argv[0])
    if program is None:
        raise FileNotFoundError("no such program")
    if not ids:
        actions = [(os.POSIX_SPAWN_DUP2, stream, number) for number, stream in enumerate(streams)]
        # A group and not a session, which conda's and uv's Pythons cannot ask for here.
        return os.posix_spawn(
            program, argv, env, file_actions=actions, setpgroup=0, setsigdef=_IGNORED_BY_PYTHON
        )
    if pid := os.fork():
        return pid
    try:
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.fchown(stream, *ids)  # or it could not open /dev/stdout
        for number in _IGNORED_BY_PYTHON:
            _signal.signal(number, _signal.SIG_DFL)
        os.setsid()
        os.setgroups([])
        os.setgid(ids[1])
        os.setuid(ids[0])
        os.execve(program, argv, env)
    except (OSError, ValueError) as error:
        os._exit(_cannot_run(argv[0], error, 2))
    finally:
        os._exit(126)


def _cannot_run(name: str, error: Exception, stderr: int) -> int:
    os.write(stderr, os.fsencode(f"cannot run {name}: {error}"[:2000] + "\n"))
    return 127 if isinstance(error, FileNotFoundError) else 126


def _open_folder(path: str) -> int:
    """Made if need be, in place of whatever is in the way."""
    if not os.path.isdir(path):
        os.close(_open_folder(os.path.dirname(path)))
        if os.path.lexists(path):
            os.unlink(path)
        os.mkdir(path)
    if (mode := os.stat(path).st_mode) & 0o700 != 0o700:
        os.chmod(path, mode | 0o700)
    return os.open(path, os.O_RDONLY)


def _listen(port: int) -> int:
    listener = _socket.socket()
    try:
        listener.bind(("127.0.0.1", port))
    except OSError:
        listener.bind(("127.0.0.1", 0))
    listener.listen(128)
    return listener.detach()


class _Init:
    def __init__(self, control: _socket.socket, most_processes: int) -> None:
        self._control = control
        self._most_processes = most_processes
        self._poll = select.poll()
        self._crowded: set[int] = set()
        """The commands that were killed because there were too many processes."""
        self._keep_services: set[int] = set()
        """The commands whose timeout spares their services."""
        self._running: dict[int, tuple[_socket.socket, set[int]]] = {}
        """By pid: the command's channel, and the processes that were there before it."""

    def serve(self) -> None:
        wakeups, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        for descriptor in (wakeups, self._control.fileno()):
            self._poll.register(descriptor, select.POLLIN)
        while True:
            for descriptor, _ in self._poll.poll(_COUNT_EVERY_MS):
                if descriptor == wakeups:
                    os.read(wakeups, 4096)
                elif descriptor == self._control.fileno():
                    self._take_request()
                else:
                    self._give_up(descriptor)
            self._reap()
            if len(_processes()) > self._most_processes:
                self._crowded = set(self._running)
                _kill_all_but(set())

    def _take_request(self) -> None:
        size, attached, _, _ = self._control.recvmsg(32, 256, _socket.MSG_CMSG_CLOEXEC)
        if not size:
            os._exit(0)
        first, *streams = memoryview(attached[0][2]).cast("i")
        channel = _socket.socket(fileno=first)
        try:
            request = b""
            while len(request) < int(size) and (chunk := channel.recv(int(size) - len(request))):
                request += chunk
            verb, *arguments = marshal.loads(request)
            if verb == "run":
                self._run(channel, streams, arguments)
            elif verb == "kill":
                _kill_all_but(set())
                _answer(channel, 0)
            else:
                _answer(channel, 0, (_listen if verb == "listen" else _open_folder)(*arguments))
        except (OSError, EOFError) as error:
            _answer(channel, -(getattr(error, "errno", None) or 1))
        for stream in streams:
            os.close(stream)

    def _run(self, channel: _socket.socket, streams: list[int], arguments: list) -> None:  # type: ignore[type-arg]
        before = _processes()
        try:
            pid = _spawn(streams, *arguments[1:])
        except BlockingIOError:
            raise
        except (OSError, ValueError) as error:
            _answer(channel, _cannot_run(arguments[1][0], error, streams[2]))
        else:
            self._running[pid] = channel, before
            if arguments[0]:
                self._keep_services.add(pid)
            self._poll.register(channel.fileno(), select.POLLIN)

    def _give_up(self, descriptor: int) -> None:
        """The host has stopped waiting for the command on this channel."""
        for pid, (channel, before) in self._running.items():
            if channel.fileno() == descriptor:
                services = set(filter(_is_service, _processes())) if pid in self._keep_services else set()
                _kill_all_but((before | services | self._running.keys()) - {pid})

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            if pid in self._running:
                channel, _ = self._running.pop(pid)
                self._poll.unregister(channel.fileno())
                code = os.waitstatus_to_exitcode(status)
                _answer(channel, CROWDED if pid in self._crowded else 128 - code if code < 0 else code)
                self._crowded.discard(pid)
                self._keep_services.discard(pid)


def _answer(channel: _socket.socket, number: int, descriptor: int | None = None) -> None:
    attached = [] if descriptor is None else [(*_FDS, descriptor.to_bytes(4, sys.byteorder))]
    try:
        channel.sendmsg([b"%d" % number], attached)
    except OSError:
        pass
    finally:
        channel.close()
        if descriptor is not None:
            os.close(descriptor)


def _shield() -> None:
    """Keep debuggers out of this process, and offer the sandbox first when memory runs out."""
    try:
        with open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
            file.write(b"500")
        import _ctypes  # `ctypes` itself would add a fifth to the start

        prctl = _ctypes.dlsym(_ctypes.dlopen(None), "prctl")  # type: ignore[arg-type]
        _ctypes.call_function(prctl, (_PR_SET_DUMPABLE, 0, 0, 0, 0))
    except (ImportError, OSError):
        pass


if __name__ == "__main__":
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    os.umask(0o022)
    _shield()
    _Init(_socket.socket(fileno=0), int(sys.argv[1])).serve()
