"""The folder of a user's agent, and the private copy of it that a sandbox gets."""

import codecs
import contextlib
import functools
import hashlib
import os
import shutil
import subprocess
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.harness import Context
from pytest_kbench.records.settings import Settings
from pytest_kbench.system.scratch import scratch_folder

MOST_FILES = 200_000
MOST_BYTES = 2 * 2**30
_NEVER_COPIED = frozenset({".git", ".kbench", ".pytest_cache", "__pycache__", ".DS_Store"})


class AgentFolder:
    """Listed and copied once per process, so that an edit in mid-run does not change the agent."""

    def __init__(self, path: Path, entry: Path, settings: Settings) -> None:
        self.path = path.resolve()
        self.entry = entry
        self._entry = os.path.relpath(entry, path)
        written = (
            settings.run_dir,
            settings.resume,
            settings.record,
            settings.replay,
            settings.cache,
            settings.baseline,
        )
        self._written = {str(place.resolve()) for place in written if place}
        self._copy: Path | None = None

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the names and contents of what is copied."""
        digest = hashlib.sha256()
        for name in self._names:
            file = self.path / name
            digest.update(os.fsencode(name) + b"\0")
            if file.is_symlink() and name != self._entry:
                digest.update(os.fsencode(os.readlink(file)))
            elif file.is_file():
                try:
                    with open(file, "rb") as content:
                        digest.update(hashlib.file_digest(content, "sha256").digest())
                except OSError as error:
                    raise UsageError(f"--kbench-harness: cannot read {file}: {error.strerror}.") from error
        return f"sha256:{digest.hexdigest()[:16]}"

    def install(self, context: Context, fixed: str) -> str:
        """Put a copy at the sandbox's path `fixed`, and return where that is."""
        target = context.sandbox.path(fixed)
        context.sandbox.put(self.copy(context.private_paths), target)
        return target

    def copy(self, private_paths: Sequence[Path]) -> Path:
        if self._copy is None:
            stack = contextlib.ExitStack()
            weakref.finalize(self, stack.close)
            copy = stack.enter_context(scratch_folder()) / "agent"
            self._fill(copy, private_paths)
            self._copy = copy
        return self._copy

    def identity(self, private_paths: Sequence[Path]) -> object:
        """Equal for equal copies."""
        return self.digest, self._shown(private_paths)

    def _shown(self, private_paths: Sequence[Path]) -> list[str]:
        inside = (path for path in private_paths if path.is_relative_to(self.path))
        private = tuple(f"{path.relative_to(self.path)}/" for path in inside)
        return [name for name in self._names if name == self._entry or not f"{name}/".startswith(private)]

    def _fill(self, copy: Path, private_paths: Sequence[Path]) -> None:
        if self.path in private_paths:
            raise TrialError(
                f"{self.path} is both the agent and eval data or a run directory. Give the agent its own folder."
            )
        for name in self._shown(private_paths):
            source, target = self.path / name, copy / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if name.endswith("/"):
                target.mkdir(exist_ok=True)
            elif source.is_symlink() and name != self._entry:
                target.symlink_to(os.readlink(source))
            else:
                shutil.copyfile(source, target)
                target.chmod(0o755 if source.stat().st_mode & 0o111 else 0o644)
                if name == self._entry or name.endswith(".sh"):
                    _mend_script(target)

    @functools.cached_property
    def _names(self) -> list[str]:
        """From the folder. Those of folders end in a slash."""
        names, size = {self._entry}, 0
        for entry in self._walk(str(self.path), _ignored_by_git(str(self.path))):
            name = entry.path[len(str(self.path)) :].lstrip("/")
            names.add(f"{name}/" if entry.is_dir(follow_symlinks=False) else name)
            size += entry.stat(follow_symlinks=False).st_size
            if len(names) > MOST_FILES or size > MOST_BYTES:
                raise UsageError(
                    f"--kbench-harness: {self.path} holds more than {MOST_FILES:,} files or {MOST_BYTES >> 30} GiB, "
                    "and every trial gets a copy. List the large parts in .gitignore and pass them with "
                    "--kbench-mount=PATH."
                )
        return sorted(names)

    def _walk(self, folder: str, ignored: set[str]) -> Iterator[os.DirEntry[str]]:
        try:
            entries = list(os.scandir(folder))
        except OSError as error:
            raise UsageError(f"--kbench-harness: cannot read {folder}: {error.strerror}.") from error
        for entry in entries:
            if entry.name in _NEVER_COPIED or entry.path in ignored or entry.path in self._written:
                continue
            if entry.is_symlink() or entry.is_file():
                yield entry
            elif entry.is_dir() and not _holds_runs(Path(entry.path)):
                yield entry
                is_repository = os.path.exists(f"{entry.path}/.git")
                yield from self._walk(entry.path, _ignored_by_git(entry.path) if is_repository else ignored)


def is_saved_for_windows(script: Path) -> bool:
    """Whether a BOM or a CRLF line end would break the script's first line."""
    with open(script, "rb") as content:
        first = content.readline(4096)
    return b"\0" not in first and (first.startswith(codecs.BOM_UTF8) or first.endswith(b"\r\n"))


def _mend_script(script: Path) -> None:
    if is_saved_for_windows(script):
        script.write_bytes(script.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n"))


def _holds_runs(folder: Path) -> bool:
    return (folder / "run.json").is_file() and any((folder / name).is_dir() for name in ("instances", "logs"))


def _ignored_by_git(folder: str) -> set[str]:
    """As git itself decides it, so that parent, global and negated rules and tracked files all count."""
    listing = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    if shutil.which("git") is None:
        if os.path.exists(f"{folder}/.gitignore"):
            raise UsageError(f"--kbench-harness: install git, which is needed to apply {folder}/.gitignore.")
        return set()
    names = _git(folder, *listing)
    if names is None or "./" in names:  # no repository, or one that ignores the whole folder
        with scratch_folder() as empty:
            _git(folder, "init", "--quiet", "--bare", "--template=", str(empty))
            names = _git(folder, f"--git-dir={empty}", "--work-tree=.", *listing)
    if names is None:
        raise UsageError(f"--kbench-harness: git cannot list the ignored files of {folder}.")
    return {os.path.join(folder, name.rstrip("/")) for name in names if name}


def _git(folder: str, *args: str) -> list[str] | None:
    # Inside a git hook, these would point at the hook's repository.
    env = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")}
    done = subprocess.run(["git", *args], cwd=folder, env=env, capture_output=True, timeout=120)
    return None if done.returncode else os.fsdecode(done.stdout).split("\0")
