"""The `local` sandbox: a temporary folder on the host. It isolates nothing."""

import contextlib
import dataclasses
import functools
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.sandbox import (
    TRANSFER_LIMIT,
    Command,
    Completed,
    Isolation,
    Runtime,
    Sandbox,
    SandboxSpec,
)
from pytest_kbench.records.settings import Settings
from pytest_kbench.sandboxes.host import host_settings
from pytest_kbench.sandboxes.install_prefix import Prefixes, package_view, prefix_variables
from pytest_kbench.sandboxes.transfer import closing, copy_faults, copy_in, copy_out
from pytest_kbench.system.process import Family
from pytest_kbench.system.scratch import scratch_folder


class Local:
    name = "local"
    isolation: Isolation = "none"

    def __init__(self, settings: Settings) -> None:
        self._prefixes = Prefixes()

    def check(self) -> None:
        pass

    @contextlib.contextmanager
    def start(self, spec: SandboxSpec) -> Iterator[Sandbox]:
        with contextlib.ExitStack() as folders, Family() as family:
            if spec.in_place:
                yield _InUsersFolder(spec, folders, family)
            else:
                prefix = folders.enter_context(self._prefixes.lend())
                path = os.environ.get("PATH", os.defpath)
                env = self._env | prefix_variables(prefix, str(package_view()), path)
                yield _InOwnFolder(spec, folders, family, env, python=f"{prefix}/bin/python3")

    @functools.cached_property
    def _env(self) -> dict[str, str]:
        # These find the programs behind a version manager's shims, which would otherwise look in the new home.
        managers = ("PYENV_ROOT", "ASDF_DATA_DIR", "VOLTA_HOME", "RUSTUP_HOME")
        return host_settings() | {name: os.environ[name] for name in managers if name in os.environ}


class _OnHost:
    workdir: str
    _python = sys.executable

    def __init__(self, spec: SandboxSpec, folders: contextlib.ExitStack, family: Family) -> None:
        self._spec = spec
        self._folders = folders
        self._family = family
        self._env: dict[str, str] = {}

    @functools.cached_property
    def _root(self) -> str:
        root = self._env["KBENCH_ROOT"] = str(self._folders.enter_context(scratch_folder()))
        return root

    def _lay_out(self) -> None:
        for folder in self._spec.folders:
            os.makedirs(self.path(folder), exist_ok=True)
        for mount in self._spec.mounts:
            # The user's own mounts are already where they belong, and a link inside a link would be the host's.
            link = self.path(mount.target)
            if str(mount.source) != mount.target and os.path.realpath(link) == link:
                os.makedirs(os.path.dirname(link), exist_ok=True)
                os.symlink(mount.source, link)

    def path(self, fixed: str) -> str:
        return f"{self._root}{fixed}"

    def exec(self, command: Command) -> Completed:
        cwd = os.path.join(self.workdir, command.cwd) if command.cwd else self.workdir
        return self._family.run(dataclasses.replace(command, cwd=cwd), base_env=self._env)

    def put(self, source: Path | bytes, target: str) -> None:
        parent, name = os.path.split(os.path.normpath(os.path.join(self.workdir, target)))
        with copy_faults(target):
            os.makedirs(parent, exist_ok=True)
            with closing(os.open(parent, os.O_RDONLY)) as folder:
                copy_in(source, folder, name)

    def get(self, source: str, target: Path, *, limit: int = TRANSFER_LIMIT) -> list[str] | None:
        source = os.path.normpath(os.path.join(self.workdir, source))
        ours = (self._env.get("KBENCH_ROOT"), self.workdir)
        top = next(
            (one for one in ours if one and f"{source}/".startswith(f"{one}/")), os.path.dirname(source)
        )
        if not os.path.isdir(top):
            return None
        with closing(os.open(top, os.O_RDONLY)) as folder:
            return copy_out(folder, top, source, target, limit)

    def kill_processes(self) -> None:
        self._family.kill()

    def program(self, runtime: Runtime) -> str:
        if program := self._python if runtime == "python3" else shutil.which(runtime):
            return program
        raise TrialError(f"{runtime} is not on PATH. Install it.", kind="missing_runtime")

    def reach(self, port: int) -> str:
        return f"http://127.0.0.1:{port}"


class _InUsersFolder(_OnHost):
    """In the user's folder, with the user's environment. It makes no folder until a fixed path is asked for."""

    def __init__(self, spec: SandboxSpec, folders: contextlib.ExitStack, family: Family) -> None:
        super().__init__(spec, folders, family)
        self.workdir = str(spec.in_place)
        self._env = {**os.environ, **spec.env}
        self._lay_out()


class _InOwnFolder(_OnHost):
    def __init__(
        self,
        spec: SandboxSpec,
        folders: contextlib.ExitStack,
        family: Family,
        env: dict[str, str],
        python: str,
    ) -> None:
        super().__init__(spec, folders, family)
        self._python = python
        self.workdir = self.path(spec.workdir or "/app").rstrip("/")
        for folder in (self.workdir, self.path("/root")):
            os.makedirs(folder, exist_ok=True)
        self._lay_out()
        self._env |= {**env, "HOME": self.path("/root"), **spec.env}
