"""For the commands that look around the machine: a machine with nothing on it."""

import contextlib
import ctypes
import fcntl
import os
import shutil
import socket
import struct

from tests.support.outside import TOOLS, unavailable
from tests.support.project import BIN, ONLY_OUR_PLUGINS

_CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x40000000, 0x8914, 1


@contextlib.contextmanager
def loopback_only():
    """This thread, and the threads and programs that it starts, get a network of their own."""
    libc = ctypes.CDLL(None)
    if not os.path.exists("/proc/thread-self"):
        unavailable("network namespaces need Linux")
    with open("/proc/thread-self/ns/net") as before:
        if libc.unshare(_CLONE_NEWNET):
            unavailable("a network namespace needs root")
        try:
            with socket.socket() as any_socket:
                fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
            yield
        finally:
            assert libc.setns(before.fileno(), _CLONE_NEWNET) == 0


def with_frameworks(project):
    """A bare machine with the agent frameworks, their own trace export turned off."""
    if not (TOOLS / "frameworks" / "installed").exists():
        unavailable("the agent frameworks are not installed")
    bare_machine(project)
    project.env |= {
        "PYTHONPATH": str(TOOLS / "frameworks"),
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
    }


def bare_machine(project):
    """Give `project` an environment built from nothing. Returns the one folder of programs besides ours."""
    programs, home = project.path.parent / "programs", project.path.parent / "home"
    programs.mkdir()
    home.mkdir()
    for name in ("sh", "bash", "cat", "sleep"):
        (programs / name).symlink_to(shutil.which(name))
    project.env = ONLY_OUR_PLUGINS | {
        "HOME": str(home),
        "PATH": os.pathsep.join(map(str, (BIN, programs))),
        "KBENCH_CACHE_DIR": project.env["KBENCH_CACHE_DIR"],
        "COLUMNS": "160",
    }
    return programs
