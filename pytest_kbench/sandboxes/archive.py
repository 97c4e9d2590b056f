"""The tar streams that go into and out of a sandbox. What comes out is never trusted."""

import contextlib
import io
import posixpath
import tarfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from pytest_kbench.sandboxes.transfer import MOST_ENTRIES, Allowance, copied_mode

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
