"""Folders of a git repository at one commit, downloaded once."""

import contextlib
import hashlib
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.sandbox import Command
from pytest_kbench.system.files import folder_name, locked
from pytest_kbench.system.folders import cache_dir
from pytest_kbench.system.process import run_process
from pytest_kbench.system.secrets import without_password
from pytest_kbench.system.text import printable, tail

DOWNLOAD_TIMEOUT_S = 3600
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
# A git hook that runs pytest has these set, and they would point our commands at the user's repository.
_OTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")


def checkout(dataset: str, url: str, commit: str, folders: Sequence[str]) -> Path:
    """The root of a cached tree that holds at least `folders`. It exists only when whole."""
    folders = sorted({str(PurePosixPath(folder)) for folder in folders})
    key = hashlib.sha256(repr((url, commit, folders)).encode()).hexdigest()[:16]
    tree = cache_dir() / "datasets" / f"{folder_name(dataset.replace('@', '-'))}-{key}"
    if tree.is_dir():
        return tree
    aside = Path(f"{tree}.partial")
    try:
        with locked(Path(f"{tree}.lock")):
            if not tree.is_dir():
                shutil.rmtree(aside, ignore_errors=True)
                aside.mkdir()
                try:
                    _download(dataset, url, commit, folders, aside)
                    aside.rename(tree)
                finally:
                    shutil.rmtree(aside, ignore_errors=True)
    except OSError as error:
        raise UsageError(
            f"cannot store {dataset} in {tree.parent}: {error.strerror}. KBENCH_CACHE_DIR names another folder."
        ) from error
    return tree


def _download(dataset: str, url: str, commit: str, folders: Sequence[str], tree: Path) -> None:
    if not shutil.which("git"):
        raise UsageError(f"{dataset} is downloaded with git, which is not installed.")
    source = printable(f"{without_password(url)} at {commit[:12]}")
    environment = {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY}
    environment["GIT_TERMINAL_PROMPT"] = "0"
    with _terminal() as terminal:
        terminal.write(f"kbench: downloading {printable(dataset)} from {source}, once\n".encode())

        def show(progress: bytes) -> None:
            if terminal.isatty():
                terminal.write(progress)

        def git(*arguments: str, stdin: str = "") -> None:
            argv = ["git", "-c", "core.autocrlf=false", "-c", "advice.detachedHead=false", *arguments]
            command = Command(
                argv, DOWNLOAD_TIMEOUT_S, str(tree), stdin=stdin.encode(), merge_stderr=True, on_stdout=show
            )
            done = run_process(command, base_env=environment)
            if done.exit_code:
                said = (
                    f"no end after {DOWNLOAD_TIMEOUT_S} s" if done.timed_out else tail(done.stdout, lines=4)
                )
                raise UsageError(
                    f"cannot download {dataset} from {source}:\n{printable(without_password(said))}"
                )

        git("init", "--quiet")
        git("remote", "add", "origin", url)
        is_whole = "." in folders
        if not is_whole:
            git("sparse-checkout", "init", "--cone")  # `set` has --cone only from git 2.35
            git("sparse-checkout", "set", "--stdin", stdin="\n".join(folders))
        only_needed = () if is_whole else ("--filter=blob:none",)
        git("fetch", "--progress", "--depth=1", "--no-tags", *only_needed, "origin", commit)
        git("checkout", "--progress", "FETCH_HEAD")
        if pointer := _lfs_pointer(tree):
            if not shutil.which("git-lfs"):
                raise UsageError(f"{dataset} keeps {pointer} in Git LFS. Install git-lfs and run again.")
            git("lfs", "install", "--local")
            git("lfs", "pull")
    shutil.rmtree(tree / ".git")


def _lfs_pointer(tree: Path) -> Path | None:
    """A file that stands for content kept in Git LFS, if there is one."""
    for rules in tree.rglob(".gitattributes"):
        if rules.is_file() and b"filter=lfs" in rules.read_bytes():
            for file in rules.parent.rglob("*"):
                if (
                    file.is_file()
                    and file.stat().st_size < 1024
                    and file.read_bytes().startswith(_LFS_POINTER)
                ):
                    return file.relative_to(tree)
    return None


@contextlib.contextmanager
def _terminal() -> Iterator[BinaryIO]:
    """The user's terminal, past pytest's capture, or else standard error."""
    try:
        descriptor = os.open("/dev/tty", os.O_WRONLY | os.O_NOCTTY)
    except OSError:
        descriptor = os.dup((sys.__stderr__ or sys.stderr).fileno())
    with open(descriptor, "wb", buffering=0) as terminal:
        yield terminal
