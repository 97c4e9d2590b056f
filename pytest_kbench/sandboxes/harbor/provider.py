"""Finding, starting and stopping a Harbor environment."""

import contextlib
import importlib.util
import json
import logging
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_kbench.records.errors import TrialError, UsageError, choices
from pytest_kbench.records.sandbox import Image, Isolation, Sandbox, SandboxSpec
from pytest_kbench.records.settings import Settings
from pytest_kbench.sandboxes.harbor.sandbox import Environment, RemoteSandbox, event_loop, network_policy
from pytest_kbench.system.scratch import scratch_folder

_DEFAULT_IMAGE = "python:3.13-bookworm"
_OURS = ("image", "repo")
"""The `harbor.*` options that do not go to the environment's class."""


class Harbor:
    isolation: Isolation = "remote"

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.name = settings.sandbox
        self._environment = settings.sandbox.partition(":")[2]
        given = {k.partition(".")[2]: v for k, v in settings.options.items() if k.startswith("harbor.")}
        self._image = given.get("image", _DEFAULT_IMAGE)
        self._arguments = {key: _typed(value) for key, value in given.items() if key not in _OURS}

    def check(self) -> None:
        try:
            self._class().preflight(kwargs=self._arguments)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:  # its checks exit with a message
            raise UsageError(f"--kbench-sandbox={self.name}: {error}") from error

    @contextlib.contextmanager
    def start(self, spec: SandboxSpec) -> Iterator[Sandbox]:
        image = spec.image or Image(name=self._image)
        with scratch_folder() as scratch, event_loop() as loop:
            environment = Environment(self._made(spec, image, scratch), loop)
            try:
                environment.start(image.timeout_s)
                yield RemoteSandbox(environment, spec, scratch)
            finally:
                environment.stop()

    def _class(self) -> Any:
        if not importlib.util.find_spec("harbor"):
            raise UsageError(
                f"--kbench-sandbox={self.name} needs Python 3.12 or later and the extra `harbor` of pytest-kbench."
            )
        os.environ["HARBOR_TELEMETRY"] = "0"
        from harbor.environments.factory import EnvironmentFactory
        from harbor.models.environment_type import EnvironmentType

        if ":" in self._environment:
            if str(self._settings.root) not in sys.path:
                sys.path.append(str(self._settings.root))
            return EnvironmentFactory.get_environment_class(import_path=self._environment)
        names, wanted = [kind.value for kind in EnvironmentType], self._environment.lower()
        if wanted not in names:
            known = choices(wanted, [*names, "MODULE:CLASS"], most=40)
            raise UsageError(f"--kbench-sandbox=harbor:ENV: Harbor has no environment {wanted!r}. {known}")
        return EnvironmentFactory.get_environment_class(EnvironmentType(wanted))

    def _made(self, spec: SandboxSpec, image: Image, scratch: Path) -> Any:
        kind = self._class()
        from harbor.models.task.config import EnvironmentConfig
        from harbor.models.trial.paths import TrialPaths

        folder = image.context or (spec.task_dir or scratch) / "environment"
        if not folder.is_dir():
            (folder := scratch / "environment").mkdir()
        paths = TrialPaths(trial_dir=scratch / "trial")
        paths.mkdir()
        # Harbor names images, and some clouds their templates, after this.
        name = re.sub(r"[^a-z0-9]+", "-", (spec.task_dir.name if spec.task_dir else image.name or "").lower())
        name = name.strip("-") or "task"
        limits = {"cpus": spec.cpus, "memory_mb": spec.memory_mb, "storage_mb": spec.storage_mb}
        try:
            config = EnvironmentConfig(
                docker_image=image.name,
                build_timeout_sec=math.ceil(image.timeout_s),
                **{key: value for key, value in limits.items() if value},
            )
            return kind(
                environment_dir=folder,
                environment_name=name,
                session_id=f"kbench-{name[:32]}-{os.urandom(4).hex()}",
                trial_paths=paths,
                task_env_config=config,
                logger=logging.getLogger("kbench.harbor"),
                persistent_env=dict(spec.env),
                network_policy=network_policy(spec.grader_network),
                phase_network_policies=[
                    network_policy(spec.agent_network),
                    network_policy(spec.grader_network),
                ],
                enable_environment_dir_upload=False,
                **self._arguments,
            )
        except (ValueError, RuntimeError, FileNotFoundError) as error:
            message = f"{self.name} cannot run this task: {error}"
            raise TrialError(
                message, status="unsupported_capability", kind="unsupported_capability"
            ) from error


def _typed(value: str) -> object:
    """As Harbor's own `--ek` reads it."""
    try:
        return json.loads(value)
    except ValueError:
        return value
