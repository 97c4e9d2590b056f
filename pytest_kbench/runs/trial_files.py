"""A trial's folder while the trial runs."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from pytest_kbench.records.outcome import TraceEvent
from pytest_kbench.records.result import FileRef
from pytest_kbench.system.files import write_json
from pytest_kbench.system.secrets import Redactor

MOST_FILES = 10_000
MOST_BYTES = 2**30
_LONGEST_NAME = 200
_UNPORTABLE = re.compile(r'[\0":<>|*?\r\n\\]')
"""One of these in one name makes GitHub refuse the upload of a whole run."""
_MANIFEST = "artifacts/manifest.json"
_TRAJECTORY = "trace/normalized/trajectory.json"
_CONTENT_TYPES = {
    ".diff": "text/x-diff",
    ".json": "application/json",
    ".jsonl": "application/x-ndjson",
    ".log": "text/plain",
    ".txt": "text/plain",
}


class TrialFolder:
    """Implements `TrialFiles`."""

    def __init__(self, run_dir: Path, trial_dir: Path, redactor: Redactor) -> None:
        self._relative = str(trial_dir)[len(str(run_dir)) + 1 :]
        self.path = trial_dir
        self.redactor = redactor
        self._files: list[FileRef] = []
        self._taken = {_MANIFEST, _TRAJECTORY}
        self._made: set[str] = set()
        self._bytes = 0
        self.left_out = 0
        """Files refused because the trial would pass `MOST_FILES` or `MOST_BYTES`."""
        self.patch_masked = False
        if self.path.exists():  # a killed try left these, and no result speaks of them
            shutil.rmtree(self.path / "artifacts", ignore_errors=True)
            shutil.rmtree(self.path / "trace", ignore_errors=True)
            for file in self.path.glob("native_result.json*"):
                file.unlink()

    def redact(self, text: str) -> str:
        return self.redactor.for_work().text(text)

    def add_secret(self, value: str) -> None:
        self.redactor.add(value)

    def write(
        self,
        name: str,
        data: bytes | str,
        *,
        kind: str = "other",
        id: str | None = None,
        content_type: str | None = None,
        description: str | None = None,
    ) -> Path:
        if isinstance(data, str):
            data = _encode(data)
        with self._create(name, kind, id, content_type, description) as file:
            file.write(masked := self._redactor_of(name, kind).data(data))
        self.patch_masked |= kind == "patch" and masked != data
        return Path(self._files[-1].path)

    def adopt(
        self,
        source: Path,
        name: str,
        *,
        kind: str = "other",
        id: str | None = None,
        content_type: str | None = None,
        description: str | None = None,
    ) -> None:
        if source.is_symlink():
            return
        if source.is_dir():
            for entry in sorted(source.iterdir()):
                self.adopt(entry, f"{name}/{entry.name}", kind=kind, description=description)
        elif source.is_file():
            if len(self._files) >= MOST_FILES or self._bytes + source.stat().st_size > MOST_BYTES:
                self.left_out += 1
                return
            with (
                open(source, "rb") as content,
                self._create(name, kind, id, content_type, description) as file,
            ):
                self._redactor_of(name, kind).copy_stream(content, file)

    def finish(self, trace: Sequence[TraceEvent], native: Any) -> tuple[list[FileRef], list[FileRef]]:
        """Write the trace, the native result and the manifest. Returns the result's `trace` and `artifacts`."""
        if native is not None:
            write_json(self._room_for("native_result.json"), self.redactor.value(native))
        native_prefix = f"{self._relative}/trace/"
        traces: list[FileRef] = []
        artifacts: list[FileRef] = []
        for file in self._files:
            if (file.relative_path or "").startswith(native_prefix):
                traces.append(_brief(file, "native"))
            else:
                artifacts.append(_brief(file, file.kind))
        if trace:
            events = self.redactor.for_work().value([event.to_json() for event in trace])
            write_json(self._room_for(_TRAJECTORY), {"format": "kbench.trace/v1", "events": events})
            self._files.append(self._ref(_TRAJECTORY, "trajectory", "trace-normalized"))
            traces.insert(0, _brief(self._files[-1], "normalized"))
        if self._files:
            listed = self.redactor.for_work().value([file.to_json() for file in self._files])
            write_json(self._room_for(_MANIFEST), {"files": listed})
            artifacts.append(self._ref(_MANIFEST, "manifest", None))
        return traces, artifacts

    def _redactor_of(self, name: str, kind: str) -> Redactor:
        is_work = kind in ("patch", "task-artifact") or name.startswith("artifacts/output/")
        return self.redactor.for_work() if is_work else self.redactor

    @contextlib.contextmanager
    def _create(
        self, name: str, kind: str, id: str | None, content_type: str | None, description: str | None
    ) -> Iterator[BinaryIO]:
        name = self._unused(self.redact(name))
        path = self._room_for(name)
        try:
            with open(path, "wb") as file:
                yield file
                self._bytes += file.tell()
        except OSError:
            path.unlink(missing_ok=True)  # half a file misleads, and its room may be what the result needs
            raise
        id = id or (kind if all(other.id != kind for other in self._files) else f"{kind}-{len(self._files)}")
        self._files.append(self._ref(name, kind, id, content_type, description))

    def _unused(self, name: str) -> str:
        """`name`, kept inside the trial's folder and clear of every file and folder already there."""
        parts = [_cut(part) for part in _UNPORTABLE.sub("_", name).split("/") if part not in ("", ".", "..")]
        if len(parts) < 2 or parts[0] not in ("artifacts", "trace"):
            parts = ["artifacts", *(parts or ["file"])]
        for depth in range(1, len(parts)):
            original = PurePosixPath(parts[depth])
            is_file, number = depth == len(parts) - 1, 1
            while (path := "/".join(parts[: depth + 1]).casefold()) in self._taken or (
                is_file and f"{path}/" in self._taken
            ):
                number += 1
                parts[depth] = f"{original.stem}-{number}{original.suffix}"
            self._taken.add(path if is_file else f"{path}/")
        return "/".join(parts)

    def _room_for(self, name: str) -> Path:
        path = self.path / name
        if (folder := os.path.dirname(path)) not in self._made:
            os.makedirs(folder, exist_ok=True)
            self._made.add(folder)
        return path

    def _ref(
        self,
        name: str,
        kind: str,
        id: str | None,
        content_type: str | None = None,
        description: str | None = None,
    ) -> FileRef:
        return FileRef(
            id=id,
            kind=kind,
            path=f"{self.path}/{name}",
            relative_path=f"{self._relative}/{name}",
            content_type=content_type or _CONTENT_TYPES.get(os.path.splitext(name)[1]),
            description=description,
        )


def _brief(file: FileRef, kind: str) -> FileRef:
    return FileRef(kind=kind, path=file.path, relative_path=file.relative_path)


def _cut(name: str) -> str:
    """File systems count a name's bytes."""
    return os.fsdecode(_encode(name)[:_LONGEST_NAME])


def _encode(text: str) -> bytes:
    with contextlib.suppress(UnicodeEncodeError):
        return text.encode(errors="surrogateescape")  # gives a patch its own bytes back
    return text.encode(errors="replace")
