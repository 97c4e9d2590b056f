"""Images: pulled or built once, removed after their last use, and given the runtimes that they lack."""

import atexit
import contextlib
import fcntl
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.sandbox import Image, Runtime
from pytest_kbench.sandboxes.container.engine import IMAGE_NAME, ContainerEngine
from pytest_kbench.sandboxes.portable_runtimes import (
    COPY_TIMEOUT_S,
    MOUNTED_AT,
    cached_runtime,
    copy_script,
    host_runtime,
)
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
    entrypoint: tuple[str, ...] = ()


class Images:
    """Each process holds a shared lock on the images that it uses, so only the last one can remove them.

    It keeps that lock until it needs another image: a trial's second sandbox and next attempt want the same one.
    """

    def __init__(self, engine: ContainerEngine) -> None:
        self._engine = engine
        self._facts: dict[str, ImageFacts] = {}
        self._recipes: dict[Image, list[str]] = {}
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
                    name, None if image.name or not image.context else image, bases, image.timeout_s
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
        if image not in self._recipes:
            try:
                dockerfile = (image.context / image.dockerfile).read_text("utf-8-sig", "replace")
                how = [self._engine.options.platform or "", *image.build_flags]
                how += [dockerfile] if image.dockerfile != "Dockerfile" else []
                self._recipes[image] = [
                    f"localhost/kbench:{_digest(image.context, how)}",
                    *_bases(dockerfile),
                ]
            except OSError as error:
                raise TrialError(
                    f"cannot read the build context: {error}", status="benchmark_error"
                ) from error
        return self._recipes[image]

    def _obtain(self, name: str, recipe: Image | None, bases: list[str], timeout_s: float) -> ImageFacts:
        if facts := self._inspect(name):
            return facts
        with locked(self._file(name, "obtain")):
            if facts := self._inspect(name):
                return facts
            for base in bases:
                # Pulled here so that it too is pulled once, and can be removed. If that fails, the build says why.
                with contextlib.suppress(TrialError):
                    self._obtain(base, None, [], timeout_s)
            if recipe and recipe.context:
                context = recipe.context.absolute()
                call = [
                    "build",
                    *self._engine.platform,
                    "--force-rm",
                    f"--tag={name}",
                    f"--file={context / recipe.dockerfile}",
                    *recipe.build_flags,
                    str(context),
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
        return ImageFacts(
            found["Id"],
            user,
            workdir,
            found["Architecture"],
            sets_home,
            tuple(config.get("Entrypoint") or ()),
        )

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


def _bases(dockerfile: str) -> list[str]:
    stages = {"scratch"}
    bases = []
    for platform, name, stage in _FROM.findall(dockerfile):
        if not platform and name.lower() not in stages and re.fullmatch(IMAGE_NAME, name):
            bases.append(name)
        stages.add(stage.lower())
    return bases


def _digest(context: Path, how: list[str]) -> str:
    """Unlike a dataset's digest, this sees all that a build can: modes, links, empty folders and `.git`."""
    digest = hashlib.sha256("\0".join(how).encode())
    for path in sorted(context.rglob("*")):
        digest.update(b"%b\0%o\0" % (bytes(path.relative_to(context)), path.lstat().st_mode))
        if path.is_symlink():
            digest.update(bytes(path.readlink()))
        elif path.is_file():
            with open(path, "rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:24]


_DONORS = {"python3": "docker.io/library/python:3.13-slim-bookworm", "node": "docker.io/library/node:22-slim"}
_DOES_NOTHING = {"python3": ("-c", "import json, socket"), "node": ("-e", "0")}


class Runtimes:
    def __init__(self, engine: ContainerEngine) -> None:
        self._engine = engine
        self._proven: dict[tuple[Runtime, str], str] = {}

    def program(
        self, runtime: Runtime, image: ImageFacts, problem_of: Callable[[list[str]], str | None]
    ) -> str:
        """The first copy that runs in this image. `problem_of` tries a command there."""
        if (runtime, image.id) in self._proven:
            return self._proven[runtime, image.id]
        problems = []
        for origin, copy in self._origins(runtime, image.architecture):
            try:
                if not (folder := copy()):
                    continue
                program = f"{MOUNTED_AT}/{folder.name}/bin/{runtime}"
                problem = problem_of([program, *_DOES_NOTHING[runtime]])
            except TrialError as error:
                problem = str(error)
            if not problem:
                return self._proven.setdefault((runtime, image.id), program)
            problems.append(f"\n  from {origin}: {problem}")
        raise TrialError(
            f"no {runtime} could be prepared for this {image.architecture} image. Name an image to take it from "
            f"with --kbench-option container.{runtime.rstrip('3')}_image=NAME.{''.join(problems)}",
            kind="missing_runtime",
        )

    def _origins(
        self, runtime: Runtime, architecture: str
    ) -> Iterator[tuple[str, Callable[[], Path | None]]]:
        options = self._engine.options
        donor = options.python_image if runtime == "python3" else options.node_image
        # With its own loader, the host's binary runs even in an emulated image of another architecture.
        if not donor:
            yield "this machine", lambda: host_runtime(runtime)
        name = donor or _DONORS[runtime]

        def fill(out: Path) -> None:
            self._copy_from_image(runtime, name, architecture, out)

        yield name, lambda: cached_runtime(runtime, [name, architecture], fill)

    def _copy_from_image(self, runtime: Runtime, name: str, architecture: str, out: Path) -> None:
        with self._engine.new_container() as donor:
            flags = [
                *donor.flags,
                f"--platform=linux/{architecture}",
                "--network=none",
                "--user=0",
                "--entrypoint=sh",
            ]
            self._engine.download(
                "run", *flags, name, "-c", copy_script(), "sh", runtime, "/out", timeout_s=COPY_TIMEOUT_S
            )
            self._engine.call("cp", f"{donor.name}:/out", str(out))
