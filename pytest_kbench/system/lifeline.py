"""One watcher for each process, which cleans up if that process dies without doing so itself.

The watcher is a shell that waits on a pipe. Python starts only if the pipe ends without a goodbye.
"""

import atexit
import contextlib
import os
import subprocess
import sys
import threading

_WATCH = """
while read -r line; do sessions=$line; done
[ "$sessions" = goodbye ] || exec "$@" $sessions
"""
_CLEAN_UP = """
import sys
sys.path.insert(0, sys.argv[1])
from pytest_kbench.system.scratch import clean_up_after
clean_up_after(sys.argv[2], set(map(int, sys.argv[3:])))
"""


def mark_variable(owner: str | None = None) -> str:
    """Inherited by all that `owner` starts. Being part of the name, it survives a kbench run inside another."""
    return f"KBENCH_OWNER_{(owner or LIFELINE.owner).replace('-', '_')}"


class _Lifeline:
    def __init__(self) -> None:
        self._begin()

    def start_afresh(self) -> None:
        """In a fork, which needs a watcher and a name of its own."""
        if self._watcher:
            os.close(self._pipe)
            self._watcher.returncode = 0  # not our child
        self._begin()

    def _begin(self) -> None:
        self.owner = f"{os.getpid()}-{os.urandom(4).hex()}"
        """Names what this process starts and makes."""
        self._lock = threading.Lock()
        self._sessions: set[int] = set()
        self._watcher: subprocess.Popen[bytes] | None = None
        self._pipe = -1
        self.needed_at_exit = 0
        """How many things are open that the watcher would have to clean up."""

    def attach(self) -> None:
        with self._lock:
            if self._watcher:
                return
            theirs, self._pipe = os.pipe()
            package_parent = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
            clean_up = [sys.executable, "-I", "-S", "-c", _CLEAN_UP, package_parent, self.owner]
            self._watcher = subprocess.Popen(
                ["/bin/sh", "-c", _WATCH, "kbench-lifeline", *clean_up],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
            os.close(theirs)
            atexit.register(self._leave, os.getpid())

    def watch(self, session: int) -> None:
        with self._lock:
            self._sessions.add(session)
            self._say(" ".join(map(str, self._sessions)))

    def forget(self, sessions: set[int]) -> None:
        with self._lock:
            self._sessions -= sessions
            self._say(" ".join(map(str, self._sessions)))

    def _say(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._pipe, f"{line}\n".encode())

    def _leave(self, pid: int) -> None:
        if pid == os.getpid() and self._watcher and not self._sessions and not self.needed_at_exit:
            self._say("goodbye")
            os.close(self._pipe)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._watcher.wait(1)
            self._watcher = None


LIFELINE = _Lifeline()
