"""Copying into and out of a folder that someone else can change at any moment, never through a link."""

import contextlib
import io
import os
import posixpath
import shutil
import stat
import tarfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

from pytest_kbench.records.errors import TrialError

MOST_ENTRIES = 200_000
MOST_DEPTH = 100
_NO_LINK = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class Allowance:
    """What one `Sandbox.get` may still take, and the paths that it has left out."""

    def __init__(self, limit: int) -> None:
        self.left_out: list[str] = []
        self._bytes = limit
        self._entries = MOST_ENTRIES

    def take_file(self, path: str, target: Path, size: int, mode: int, read: Callable[[int], bytes]) -> None:
        if self._admits(path, target, size):
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            with open(
                os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o755 | 0o600), "wb"
            ) as copy:
                while size and (chunk := read(min(size, 2**20))):
                    size -= copy.write(chunk)

    def take_folder(self, path: str, target: Path) -> bool:
        if admitted := self._admits(path, target, 0):
            target.mkdir(parents=True, exist_ok=True)
        return admitted

    def _admits(self, path: str, target: Path, size: int) -> bool:
        too_long = path.count("/") > MOST_DEPTH or len(os.fsencode(target)) > 1000
        if size > self._bytes or not self._entries or too_long:
            self.left_out.append(path)
            return False
        self._bytes -= size
        self._entries -= 1
        return True


@contextlib.contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def copy_faults(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrialError(f"cannot copy {path}: {error}", kind="sandbox_copy") from error


def copy_out(root: int, root_path: str, source: str, target: Path, limit: int) -> list[str] | None:
    """`Sandbox.get`, for a `source` below the open folder `root`, which the sandbox calls `root_path`."""
    *parents, name = posixpath.relpath(source, root_path).split("/")
    with contextlib.ExitStack() as stack:
        try:
            for parent in parents:
                if stat.S_ISLNK(os.lstat(parent, dir_fd=root).st_mode):
                    return [source]
                root = stack.enter_context(closing(os.open(parent, _NO_LINK | os.O_DIRECTORY, dir_fd=root)))
            os.lstat(name, dir_fd=root)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError:
            return [source]
        allowance = Allowance(limit)
        with copy_faults(source):
            _take(root, name, source, target, allowance)
        return allowance.left_out


def _take(folder: int, name: str, path: str, target: Path, allowance: Allowance) -> None:
    try:
        plain = stat.S_IFMT(os.lstat(name, dir_fd=folder).st_mode) in (stat.S_IFREG, stat.S_IFDIR)
        descriptor = os.open(name, _NO_LINK, dir_fd=folder) if plain else None
    except OSError:
        descriptor = None
    if descriptor is None:
        allowance.left_out.append(path)
        return
    with closing(descriptor):
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            allowance.take_file(
                path, target, status.st_size, status.st_mode, lambda n: os.read(descriptor, n)
            )
        elif not stat.S_ISDIR(status.st_mode):
            allowance.left_out.append(path)
        elif allowance.take_folder(path, target):
            for child in sorted(os.listdir(descriptor)):
                _take(descriptor, child, posixpath.join(path, child), target / child, allowance)


def copy_in(source: Path | bytes, folder: int, name: str) -> None:
    """`Sandbox.put`, for the entry `name` of the open `folder`."""
    if isinstance(source, bytes):
        with open(_new_file(folder, name, 0o644), "wb") as copy:
            copy.write(source)
    elif source.is_dir():
        with closing(_own_folder(folder, name)) as inner:
            for entry in list(os.scandir(source)):
                if entry.is_symlink():
                    _clear(inner, entry.name)
                    os.symlink(os.readlink(entry), entry.name, dir_fd=inner)
                elif entry.is_dir() or entry.is_file():
                    copy_in(Path(entry), inner, entry.name)
    else:
        status = source.stat()
        with open(source, "rb") as original, open(_new_file(folder, name, status.st_mode), "wb") as copy:
            shutil.copyfileobj(original, copy)
            copy.flush()
            os.utime(copy.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))


def copied_mode(mode: int) -> int:
    """Any user of the sandbox can read a copy, and run it if its owner could."""
    return 0o755 if mode & 0o100 else 0o644


def _new_file(folder: int, name: str, mode: int) -> int:
    _clear(folder, name)
    descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=folder)
    os.fchmod(descriptor, copied_mode(mode))
    return descriptor


def _own_folder(folder: int, name: str) -> int:
    try:
        mode = os.lstat(name, dir_fd=folder).st_mode
    except FileNotFoundError:
        mode = 0
    if not stat.S_ISDIR(mode):
        _clear(folder, name)
        os.mkdir(name, dir_fd=folder)
    elif mode & 0o700 != 0o700:
        os.chmod(name, mode | 0o700, dir_fd=folder, follow_symlinks=False)
    inner = os.open(name, _NO_LINK | os.O_DIRECTORY, dir_fd=folder)
    if not stat.S_ISDIR(mode):
        os.fchmod(inner, 0o755)
    return inner


def _clear(folder: int, name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
            shutil.rmtree(name, dir_fd=folder)
        else:
            os.unlink(name, dir_fd=folder)


_MOST_SKIPPED_BYTES = 2**30


@contextlib.contextmanager
def new_archive(out: IO[bytes]) -> Iterator[tarfile.TarFile]:
    """Without padding: podman 4.3 stops reading at the end marker, and fails if there is more to read."""
    with tarfile.open(fileobj=out, mode="w") as archive:
        yield archive
        end = out.tell() + 2 * tarfile.BLOCKSIZE
    out.truncate(end)


def pack(
    source: Path | bytes, target: str, out: IO[bytes], *, keep_top: bool, without: Sequence[Path] = ()
) -> list[tarfile.TarInfo]:
    """For extraction at `/`. With `keep_top`, the folder `target` keeps the owner and mode that it has.

    `without` names resolved host paths to leave out.
    """
    name = target.strip("/") or "."
    top = source.resolve() if isinstance(source, Path) else None
    left_out = {
        posixpath.normpath(f"{name}/{path.relative_to(top)}")
        for path in without
        if top and path.is_relative_to(top)
    }

    def as_root(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        member.mode = copied_mode(member.mode)
        return None if member.isdev() or posixpath.normpath(member.name) in left_out else member

    with new_archive(out) as archive:
        if isinstance(source, bytes):
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(source), int(time.time())
            archive.addfile(member, io.BytesIO(source))
        elif keep_top and source.is_dir():
            for child in sorted(source.iterdir()):
                archive.add(child, f"{name}/{child.name}", filter=as_root)
        else:
            archive.add(source.resolve(), name, filter=as_root)
        return archive.getmembers()


def unpack(stream: IO[bytes], source: str, target: Path, limit: int) -> list[str]:
    """`Sandbox.get`, from a stream whose first path part stands for `source`."""
    allowance = Allowance(limit)
    copies: dict[str, Path] = {}
    with tarfile.open(fileobj=stream, mode="r|", bufsize=2**16) as archive:
        for count, member in enumerate(archive):
            parts = member.name.strip("/").split("/")[1:]
            path, copy = posixpath.join(source, *parts), target.joinpath(*parts)
            if member.offset_data + member.size > limit + _MOST_SKIPPED_BYTES or count > 2 * MOST_ENTRIES:
                return [*allowance.left_out, *dict.fromkeys((path, source))]
            if ".." in parts:
                allowance.left_out.append(path)
            elif member.isdir():
                allowance.take_folder(path, copy)
            elif member.isreg() and (content := archive.extractfile(member)):
                allowance.take_file(path, copy, member.size, member.mode, content.read)
                copies[member.name] = copy
            elif member.islnk() and (first := copies.get(member.linkname)) and first.is_file():
                with open(first, "rb") as again:
                    allowance.take_file(path, copy, first.stat().st_size, member.mode, again.read)
            else:
                allowance.left_out.append(path)
    return allowance.left_out
