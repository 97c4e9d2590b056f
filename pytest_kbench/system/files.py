"""Writing, locking, naming and hashing files."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pydantic_core

from pytest_kbench.records.errors import UsageError

LEAST_ROOM = 8 * 2**20
"""With less free space than this, a disk counts as full."""

_PLAIN_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,99}")
_HUGE_TOML_KEY = r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){64}"""
"""tomllib's time and memory grow with the square of a key's parts."""
_NEVER_HASHED = frozenset({".git", "__pycache__", ".pytest_cache", ".DS_Store"})


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old file or the whole new one, also after a kill or on a full disk."""
    aside = f"{path}.{os.getpid()}.tmp"
    try:
        with open(aside, "wb", buffering=len(data) + 2) as file:
            file.write(data)
        os.replace(aside, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(aside)
        raise


def write_json(path: Path, value: object) -> None:
    try:
        data = pydantic_core.to_json(value, indent=2, fallback=str)  # json's own indenting is pure Python
    except pydantic_core.PydanticSerializationError:
        # A lone surrogate, which is how a stray byte of a patch is held, becomes its JSON escape.
        data = json.dumps(value, indent=2, ensure_ascii=False, default=str).encode(errors="backslashreplace")
    write_atomically(path, data + b"\n")


def append_whole(path: Path, data: bytes) -> None:
    """Add all of `data` or, on a full disk, none of it."""
    with open(path, "ab", buffering=0) as file:
        unwritten = memoryview(data)
        try:
            while unwritten:
                unwritten = unwritten[file.write(unwritten) :]
        except OSError:
            file.truncate(file.tell() - len(data) + len(unwritten))
            raise


def is_full(folder: str | Path) -> bool:
    try:
        disk = os.statvfs(folder)
    except OSError:
        return False
    blocks = disk.f_bavail if os.getuid() else disk.f_bfree
    # Some network file systems give 0 for every figure.
    return bool(
        (disk.f_blocks and blocks * disk.f_frsize < LEAST_ROOM) or (disk.f_files and not disk.f_ffree)
    )


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True, shared: bool = False) -> Iterator[None]:
    """Hold a lock on a file or folder, which dies with this process. `BlockingIOError` if not `wait`."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


def folder_name(text: str, *, hashed: bool = False) -> str:
    """One path part for any text, distinct for distinct texts. `hashed` also keeps `A` apart from `a`."""
    if not hashed and _PLAIN_NAME.fullmatch(text):
        return text
    readable = re.sub(r"[^A-Za-z0-9._-]+", "_", text).strip("._-")[:80]
    return f"{readable or 'id'}~{hashlib.sha256(text.encode(errors='backslashreplace')).hexdigest()[:10]}"


def case_twins(names: Iterable[str]) -> tuple[str, ...]:
    """The names that need `hashed`, since macOS would take them for another of `names`."""
    distinct = set(names)
    counts = Counter(name.casefold() for name in distinct)
    return tuple(sorted(name for name in distinct if counts[name.casefold()] > 1 and name != name.casefold()))


def digest_paths(paths: Iterable[Path]) -> str:
    """A hash of the names and contents below `paths`, the same wherever they are."""
    digest = hashlib.sha256()
    for path in paths:
        for name, file in _files_below(path):
            with open(file, "rb") as content:
                digest.update(os.fsencode(name) + b"\0" + hashlib.file_digest(content, "sha256").digest())
    return f"sha256:{digest.hexdigest()}"


def _files_below(path: Path) -> Iterator[tuple[str, str]]:
    if path.is_file():
        yield "", str(path)
    for folder, folders, files in os.walk(path):
        folders[:] = sorted(set(folders) - _NEVER_HASHED)
        for name in sorted(set(files) - _NEVER_HASHED):
            if os.path.isfile(file := os.path.join(folder, name)):
                yield file[len(str(path)) :], file


_PACKAGE = Path(__file__).resolve().parent.parent


def samples_dir() -> Path:
    """The sample datasets: inside an installed wheel, or beside the package in a checkout."""
    checkout = _PACKAGE.parent / "benchmarks"
    shipped = _PACKAGE / "sample_data"
    return shipped if shipped.is_dir() else checkout


def cache_dir() -> Path:
    """Downloaded datasets and prepared programs. Safe to delete."""
    if chosen := os.environ.get("KBENCH_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kbench"


def parse_json(data: str | bytes) -> Any:
    """`json.loads`, whose every complaint is a `ValueError`."""
    try:
        return json.loads(data)
    except RecursionError:
        raise ValueError("its values are nested too deeply") from None


def parse_toml(text: str) -> dict[str, Any]:
    """`tomllib.loads`, whose every complaint is a `ValueError`."""
    import tomllib

    if key := re.search(_HUGE_TOML_KEY, text):
        line = text.count("\n", 0, key.start()) + 1
        raise ValueError(f"the key on line {line} has more than 64 dotted parts")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError("its values are nested too deeply") from None


def read_json_file(file: Path, *, most_mib: int) -> Any:
    """Every problem is a `UsageError` that names the file."""
    try:
        with open(file, "rb") as content:
            data = content.read((most_mib << 20) + 1)
        if len(data) > most_mib << 20:
            raise UsageError(f"{file} is larger than the limit of {most_mib} MiB.")
        return parse_json(data)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}.") from error
    except ValueError as error:
        raise UsageError(f"{file} is not JSON: {error}.") from error
