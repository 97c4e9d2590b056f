"""Pulling or building an image once, however many processes ask, and removing it after its last use."""

import atexit
import contextlib
import fcntl
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.sandbox import Image
from pytest_kbench.sandboxes.container.engine import IMAGE_NAME, Engine
from pytest_kbench.system.files import cache_dir, folder_name, locked
from pytest_kbench.system.lifeline import LIFELINE

_FROM = re.compile(
    r"^[ \t]*FROM[ \t]+(--\S+[ \t]+)?(\S+)(?:[ \t]+AS[ \t]+(\S+))?", re.IGNORECASE | re.MULTILINE
)
_EXIT_TIMEOUT_S = 4
_ARCHITECTURES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64", "i386": "386"}


@dataclass(frozen=True, slots=True)
class ImageFacts:
    id: str
    user: str
    workdir: str
    architecture: str
    sets_home: bool


class Images:
    """Each process holds a shared lock on the images that it uses, so only the last one can remove them.

    It keeps that lock until it needs another image: a trial's second sandbox and next attempt want the same one.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._facts: dict[str, ImageFacts] = {}
        self._recipes: dict[Path, list[str]] = {}
        self._held: dict[str, int] = {}
        self._in_use: Counter[str] = Counter()

    @contextlib.contextmanager
    def use(self, image: Image) -> Iterator[ImageFacts]:
        name, *bases = names = self._names(image)
        if self._engine.options.remove_images and not self._in_use:
            LIFELINE.attach()  # first, so that it is dismissed last
            atexit.register(self._release_idle, _EXIT_TIMEOUT_S)
        self._in_use.update(names)
        try:
            for one in names:
                self._hold(one)
            self._release_idle(self._engine.options.timeout)
            if name not in self._facts:
                self._facts[name] = self._obtain(
                    name, None if image.name else image.context, bases, image.timeout_s
                )
            yield self._facts[name]
        finally:
            self._in_use.subtract(names)

    def _names(self, image: Image) -> list[str]:
        """The image's name, then those of the images that it is built from."""
        if image.name or not image.context:
            name = image.name or self._engine.options.image
            if not re.fullmatch(IMAGE_NAME, name):
                raise TrialError(f"{name!r} is not the name of an image", status="benchmark_error")
            return [name]
        if image.context not in self._recipes:
            try:
                digest = _digest(image.context, self._engine.options.platform or "")
                self._recipes[image.context] = [f"localhost/kbench:{digest}", *_bases(image.context)]
            except OSError as error:
                raise TrialError(
                    f"cannot read the build context: {error}", status="benchmark_error"
                ) from error
        return self._recipes[image.context]

    def _obtain(self, name: str, context: Path | None, bases: list[str], timeout_s: float) -> ImageFacts:
        if facts := self._inspect(name):
            return facts
        with locked(self._file(name, "obtain")):
            if facts := self._inspect(name):
                return facts
            for base in bases:
                # Pulled here so that it too is pulled once, and can be removed. If that fails, the build says why.
                with contextlib.suppress(TrialError):
                    self._obtain(base, None, [], timeout_s)
            if context:
                call = [
                    "build",
                    *self._engine.platform,
                    "--force-rm",
                    f"--tag={name}",
                    str(context.absolute()),
                ]
            else:
                call = ["pull", *self._engine.platform, "--quiet", _with_registry(name)]
            self._engine.download(*call, timeout_s=timeout_s)
            if self._engine.options.remove_images:
                self._file(name, "remove").touch()
        if facts := self._inspect(name):
            return facts
        raise self._engine.failed(
            call[0],
            f"it left no image {name} for {self._engine.options.platform or 'this platform'}".encode(),
        )

    def _inspect(self, name: str) -> ImageFacts | None:
        """None also if the image is here only for another platform."""
        platform = self._engine.platform
        completed = self._engine.attempt("image", "inspect", *platform, name)
        if (
            completed.exit_code and platform
        ):  # podman, and Docker before 28.1, keep one platform and take no flag
            completed = self._engine.attempt("image", "inspect", name)
        if completed.exit_code:
            return None
        found = json.loads(completed.stdout)[0]
        wanted = (self._engine.options.platform or "").lower().removeprefix("linux/").partition("/")[0]
        if wanted not in ("", "linux") and _ARCHITECTURES.get(wanted, wanted) != found.get("Architecture"):
            return None
        config = found.get("Config") or {}
        sets_home = any(entry.startswith("HOME=") for entry in config.get("Env") or ())
        user, workdir = config.get("User") or "", config.get("WorkingDir") or ""
        return ImageFacts(found["Id"], user, workdir, found["Architecture"], sets_home)

    def _hold(self, name: str) -> None:
        if name not in self._held:
            self._held[name] = os.open(self._file(name, "use"), os.O_RDONLY | os.O_CREAT, 0o644)
            fcntl.flock(self._held[name], fcntl.LOCK_SH)

    def _release_idle(self, timeout_s: float) -> None:
        for name in [name for name in self._held if not self._in_use[name]]:
            self._facts.pop(name, None)
            os.close(self._held.pop(name))
            if self._engine.options.remove_images and (ours := self._file(name, "remove")).exists():
                with (
                    contextlib.suppress(BlockingIOError, TrialError),
                    locked(self._file(name, "use"), wait=False),
                ):
                    self._engine.call("rmi", name, timeout_s=timeout_s)
                    ours.unlink(missing_ok=True)

    def _file(self, name: str, purpose: str) -> Path:
        folder = cache_dir() / "image-locks" / self._engine.name
        folder.mkdir(parents=True, exist_ok=True)
        return folder / f"{folder_name(_with_registry(name))}.{purpose}"


def _with_registry(name: str) -> str:
    """Docker takes a short name from Docker Hub. podman would ask, or refuse."""
    first, slash, _ = name.partition("/")
    if not slash:
        return f"docker.io/library/{name}"
    return name if first == "localhost" or "." in first or ":" in first else f"docker.io/{name}"


def _bases(context: Path) -> list[str]:
    stages = {"scratch"}
    bases = []
    for platform, name, stage in _FROM.findall((context / "Dockerfile").read_text("utf-8-sig", "replace")):
        if not platform and name.lower() not in stages and re.fullmatch(IMAGE_NAME, name):
            bases.append(name)
        stages.add(stage.lower())
    return bases


def _digest(context: Path, platform: str) -> str:
    """Unlike a dataset's digest, this sees all that a build can: modes, links, empty folders and `.git`."""
    digest = hashlib.sha256(platform.encode())
    for path in sorted(context.rglob("*")):
        digest.update(b"%b\0%o\0" % (bytes(path.relative_to(context)), path.lstat().st_mode))
        if path.is_symlink():
            digest.update(bytes(path.readlink()))
        elif path.is_file():
            with open(path, "rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:24]
