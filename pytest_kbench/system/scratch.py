"""Temporary folders outside the user's project, and sweeping up after processes that were killed.

Each process keeps its folders in one of its own, which it holds locked for as long as it lives.
"""

import atexit
import contextlib
import fcntl
import functools
import itertools
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_kbench.system.descendants import kill_descendants
from pytest_kbench.system.lifeline import LIFELINE, mark_variable

_HOME_NAME = re.compile(r"kbench-(\d+-[0-9a-f]{8})")
_LOCK = "owner.lock"
_NOTE_SUFFIX = ".undo"
_UNDO_TIMEOUT_S = 4
_NUMBERS = itertools.count()


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private folder that is gone on exit."""
    folder = f"{_home()}/{next(_NUMBERS)}"
    os.mkdir(folder, 0o700)
    try:
        yield Path(folder)
    finally:
        remove_tree(folder)


def start_afresh() -> None:
    """In a fork: what it starts and makes must be cleaned up when it dies, whatever its parent does."""
    LIFELINE.start_afresh()
    _home.cache_clear()


def leave_note(argv: Sequence[str]) -> Path:
    """Have `argv` run if this process ends before it deletes the note: for what no signal reaches."""
    note = Path(f"{_home()}/{next(_NUMBERS)}{_NOTE_SUFFIX}")
    note.write_text(json.dumps(list(argv)))
    return note


def remove_tree(folder: str | Path) -> None:
    """Remove a folder, however deep it is and whatever its permissions."""
    try:
        shutil.rmtree(folder)
    except (OSError, RecursionError):
        script = '[ -L "$0" ] || chmod -R u+rwx "$0"; rm -rf "$0"'
        subprocess.run(["/bin/sh", "-c", script, folder], env={"PATH": os.defpath}, capture_output=True)


def sweep() -> None:
    """Remove what killed kbench processes of this user left behind."""
    deadline = time.monotonic() + _UNDO_TIMEOUT_S
    with contextlib.suppress(OSError):
        for name in os.listdir(tempfile.gettempdir()):
            if match := _HOME_NAME.fullmatch(name):
                _clear_if_dead(match[1], deadline)


def clean_up_after(owner: str, sessions: set[int]) -> None:
    """The lifeline's work once `owner` has died."""
    kill_descendants(sessions, f"{mark_variable(owner)}=")
    _clear_if_dead(owner, time.monotonic() + 60, wait=True)
    if not os.path.exists(f"{_home_of(owner)}/{_LOCK}"):  # it died while making or removing its folder
        shutil.rmtree(_home_of(owner), ignore_errors=True)


def _home_of(owner: str) -> str:
    return f"{os.path.realpath(tempfile.gettempdir())}/kbench-{owner}"


@functools.cache
def _home() -> str:
    LIFELINE.attach()
    home = _home_of(LIFELINE.owner)
    os.makedirs(home, 0o700, exist_ok=True)
    # Locked before it has its name, so that no sweep can take this process for dead.
    lock, aside = tempfile.mkstemp(dir=home)
    fcntl.flock(lock, fcntl.LOCK_EX)
    with contextlib.suppress(FileExistsError):
        os.link(aside, f"{home}/{_LOCK}")
    atexit.register(_leave, home, os.getpid())
    return home


def _leave(home: str, pid: int) -> None:
    if pid != os.getpid():
        return
    if any(Path(home).glob(f"*{_NOTE_SUFFIX}")):
        LIFELINE.needed_at_exit += 1
    else:
        remove_tree(home)


def _clear_if_dead(owner: str, deadline: float, *, wait: bool = False) -> None:
    home = _home_of(owner)
    with contextlib.suppress(OSError):
        status = os.lstat(home)
        if status.st_uid != os.getuid() or status.st_mode & 0o077:
            return
        with open(f"{home}/{_LOCK}", "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            kill_descendants((), f"{mark_variable(owner)}=")
            undone = [_undo(note, deadline) for note in Path(home).glob(f"*{_NOTE_SUFFIX}")]
            if all(undone):
                remove_tree(home)


def _undo(note: Path, deadline: float) -> bool:
    """False if the command hangs: its note then stays for the next sweep."""
    quiet = subprocess.DEVNULL
    try:
        argv = json.loads(note.read_text())
        subprocess.run(argv, stdin=quiet, stdout=quiet, stderr=quiet, timeout=deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        return False
    except (OSError, ValueError):
        pass
    note.unlink()
    return True
