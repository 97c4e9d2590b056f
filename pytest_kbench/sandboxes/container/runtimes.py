"""Python and Node for images that have neither: copied once into the cache, which every container mounts."""

from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.sandbox import Runtime
from pytest_kbench.sandboxes.container.engine import Engine
from pytest_kbench.sandboxes.container.images import ImageFacts
from pytest_kbench.sandboxes.portable_runtimes import (
    COPY_TIMEOUT_S,
    MOUNTED_AT,
    cached_runtime,
    copy_script,
    host_runtime,
)

_DONORS = {"python3": "docker.io/library/python:3.13-slim-bookworm", "node": "docker.io/library/node:22-slim"}
_DOES_NOTHING = {"python3": ("-c", "import json, socket"), "node": ("-e", "0")}


class Runtimes:
    def __init__(self, engine: Engine) -> None:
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
