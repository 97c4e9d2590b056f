"""The set-up phase: an agent is installed once, before any trial, and every trial sees the install read-only."""

import contextlib
import dataclasses
import glob
import hashlib
import importlib.util
import os
import platform
import re
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, PositiveFloat

from pytest_kbench.harnesses.agent_folder import AgentFolder
from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.harness import Needs, SetupPlace
from pytest_kbench.records.sandbox import (
    Command,
    Image,
    Isolation,
    Mount,
    Runtime,
    Sandbox,
    SandboxProvider,
    SandboxSpec,
)
from pytest_kbench.records.settings import Options, Settings
from pytest_kbench.sandboxes.container.engine import ContainerOptions
from pytest_kbench.sandboxes.host import BASE_PYTHON, CA_VARIABLES, host_settings, real_program
from pytest_kbench.sandboxes.portable_runtimes import MOUNTED_AT, host_runtime
from pytest_kbench.system.files import cache_dir, folder_name, locked
from pytest_kbench.system.process import run_process
from pytest_kbench.system.scratch import scratch_folder
from pytest_kbench.system.secrets import Redactor
from pytest_kbench.system.text import printable, tail

_INSTALLED = "/kbench-agent/setup"
_TOOLS = "/kbench-agent/tools"
_COPY_TIMEOUT_S = 1800


def _exact(version: str) -> str:
    if not re.fullmatch(r"\d+(\.\d+)+[\w.+-]{0,60}", version, re.ASCII) or version.endswith((".x", ".X")):
        raise ValueError(
            "give an exact version, such as 1.2.3: an install is kept, so it cannot follow `latest`"
        )
    return version


ExactVersion = Annotated[str, AfterValidator(_exact)]


class SetupOptions(Options):
    timeout: PositiveFloat = 1200
    """Seconds."""
    image: str | None = None
    """Where it runs, if the sandbox is a container."""
    env: str = ""
    """Names of variables to pass on, with commas between them, such as a private index's login."""
    skip: bool = False
    """For a folder whose `setup.sh` has another purpose."""


class AgentSetup:
    """One script's install, for each platform that it is asked for."""

    def __init__(
        self, name: str, script: str, settings: Settings, *, folder: AgentFolder | None = None, hint: str = ""
    ) -> None:
        """The script starts in a copy of `folder`. `hint` ends the message of a failure."""
        self._name, self._script, self._folder, self._hint = name, script, folder, hint
        self._settings = settings
        self._options = settings.options_for("setup", SetupOptions)
        with_node = re.search(r"\b(node|npm|npx)\b", script)
        self._runtimes: tuple[Runtime, ...] = ("python3", "node") if with_node else ("python3",)
        self._installs: dict[Isolation, Path] = {}

    @classmethod
    def of_folder(
        cls, name: str, folder: AgentFolder, settings: Settings, prelude: str = ""
    ) -> "AgentSetup | None":
        """None without a `setup.sh`, or if the agent's entry runs that by itself."""
        file = folder.path / "setup.sh"
        if settings.options_for("setup", SetupOptions).skip or not file.is_file():
            return None
        try:
            script, entry = (one.read_text("utf-8-sig", "surrogateescape") for one in (file, folder.entry))
        except OSError as error:
            raise UsageError(f"--kbench-harness: cannot read {error.filename}: {error.strerror}.") from error
        runs_it = re.search(r"""(?m)^[^#\n]*(/|\bbash |\bsh |\bsource |\. )["']?setup\.sh\b""", entry)
        # An entry that waits for our variable may still name the file, as in a message.
        if runs_it and ("SETUP_DIR" not in entry or re.search(r"\bSETUP_DIR ?:?=", entry)):
            return None
        hint = f"\nIf {file} is not meant for kbench, add --kbench-option setup.skip=true."
        return cls(name, prelude + script, settings, folder=folder, hint=hint)

    def ensure(self, place: SetupPlace) -> None:
        provider = place.provider()
        if provider.isolation not in self._installs:
            self._installs[provider.isolation] = self._install_folder(provider.isolation, place.private_paths)
        install = self._installs[provider.isolation]
        ready, log = (install.with_name(f"{install.name}.{suffix}") for suffix in ("ready", "log"))
        if ready.exists() and install.exists():
            return
        place.say(f"setting up {self._name} for {provider.name}, once. Its log: {log}")
        try:
            with locked(install.with_name(f"{install.name}.lock")):
                if not (ready.exists() and install.exists()):
                    ready.unlink(missing_ok=True)
                    self._fill(install, log, provider, place.private_paths)
                    ready.touch()
        except (TrialError, OSError) as error:
            raise UsageError(printable(f"the set-up of {self._name} failed: {error}{self._hint}")) from error

    def added_to(self, needs: Needs, isolation: Isolation) -> Needs:
        if isolation == "none":
            return needs
        mounts = (
            *needs.mounts,
            Mount(self._installs[isolation], _INSTALLED),
            *self._carried_runtimes(isolation),
        )
        runtimes = self._runtimes if isolation == "container" else ()
        return dataclasses.replace(needs, mounts=mounts, runtimes=(*needs.runtimes, *runtimes))

    def env(self, isolation: Isolation) -> dict[str, str]:
        return {"SETUP_DIR": str(self._installs[isolation]) if isolation == "none" else _INSTALLED}

    def _install_folder(self, isolation: Isolation, private_paths: Sequence[Path]) -> Path:
        programs = [BASE_PYTHON, real_program("node") if "node" in self._runtimes else None]
        images = []
        if isolation in ("container", "remote"):
            given = self._settings.options_for("container", ContainerOptions)
            images = [
                self._options.image or given.image,
                given.platform,
                given.python_image,
                given.node_image,
            ]
        identity = (
            (self._script, self._folder and self._folder.identity(private_paths), _wrapper()),
            (isolation, sys.platform, platform.machine(), images),
            [(program, os.stat(program).st_mtime_ns) for program in programs if program],
        )
        digest = hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]
        return cache_dir().resolve() / "agents" / f"{folder_name(self._name)}-{digest}"

    def _carried_runtimes(self, isolation: Isolation) -> list[Mount]:
        """A remote sandbox prefers its image's own interpreters, which the next image may lack."""
        if isolation != "remote":
            return []
        copies = [copy for runtime in self._runtimes if (copy := host_runtime(runtime))]
        if len(copies) < len(self._runtimes):
            raise TrialError(f"a remote sandbox needs a Linux host with {' and '.join(self._runtimes)}.")
        return [Mount(copy, f"{MOUNTED_AT}/{copy.name}") for copy in copies]

    def _fill(
        self, install: Path, log: Path, provider: SandboxProvider, private_paths: Sequence[Path]
    ) -> None:
        isolation = provider.isolation
        shutil.rmtree(install, ignore_errors=True)
        env, lent = _index_access() if isolation == "container" else ({}, [])
        lent += [*_installers(isolation), *(carried := self._carried_runtimes(isolation))]
        spec = SandboxSpec(
            image=Image(name=self._options.image),
            env=env | self.env(isolation),
            mounts=tuple(lent),
            hidden=tuple(private_paths),
        )
        with contextlib.ExitStack() as on_failure, provider.start(spec) as sandbox:
            on_failure.callback(shutil.rmtree, install, ignore_errors=True)
            with scratch_folder() as empty:
                source = self._folder.copy(private_paths) if self._folder else empty
                sandbox.put(source, f"{spec.env['SETUP_DIR']}/src")
            programs = [
                f"{mount.target}/bin/{name}" for mount, name in zip(carried, self._runtimes, strict=False)
            ]
            self._run_script(sandbox, programs or list(map(sandbox.program, self._runtimes)), log)
            if isolation != "none":
                _copy_out(sandbox, install)
            on_failure.pop_all()

    def _run_script(self, sandbox: Sandbox, programs: list[str], log: Path) -> None:
        tools, limit_s = sandbox.path(_TOOLS), self._settings.scaled(self._options.timeout)
        passed, redactor = self._passed_variables(), Redactor()
        for value in passed.values():
            redactor.add(value)
        sandbox.put(self._script.encode(errors="surrogateescape"), f"{tools}/setup.sh")
        argv = ["sh", "-c", _wrapper(), "sh", tools, *programs, ""]
        with open(log, "wb", buffering=0) as file:

            def follow(chunk: bytes) -> None:
                if not passed and file.tell() < 2**23:  # a secret could be split between two chunks
                    file.write(chunk)

            done = sandbox.exec(
                Command(argv, limit_s, env=passed, user="0", merge_stderr=True, on_stdout=follow)
            )
        log.write_bytes(said := redactor.data(done.stdout))
        if done.exit_code == 0:
            return
        problem = f"it exited with code {done.exit_code}."
        if done.timed_out:
            problem = f"it took more than {limit_s:g} s. --kbench-option setup.timeout=SECONDS allows more."
        elif b"npm: command not found" in said:
            problem += " Install npm, or name an image that has it: --kbench-option setup.image=node:22-slim."
        raise TrialError("\n".join(filter(None, (problem, tail(said, lines=20), f"The whole log: {log}"))))

    def _passed_variables(self) -> dict[str, str]:
        names = self._options.env.replace(",", " ").split()
        if missing := [name.partition("=")[0] for name in names if name not in os.environ]:
            raise UsageError(
                f"--kbench-option setup.env takes names of variables that are set: not {missing[0]}."
            )
        return {name: os.environ[name] for name in names}


def _wrapper() -> str:
    return Path(__file__).with_suffix(".sh").read_text()


def _installers(isolation: Isolation) -> list[Mount]:
    """This machine's pip and npm, which run on any interpreter. Outside an image, npm is on PATH as it is."""
    mounts = []
    wheels = glob.glob(f"{sysconfig.get_path('stdlib')}/ensurepip/_bundled/pip-*.whl")
    if (pip := importlib.util.find_spec("pip")) and pip.origin:
        mounts.append(Mount(Path(pip.origin).parent, f"{_TOOLS}/pip/pip"))
    elif wheels := wheels or glob.glob("/usr/share/python-wheels/pip-*"):
        mounts.append(Mount(Path(wheels[0]), f"{_TOOLS}/pip"))
    if isolation in ("container", "remote") and (node := real_program("node")):
        # Debian's own npm has its parts all over /usr/share, so it cannot be lent.
        beside_node = Path(node).parent.parent / "lib/node_modules/npm"
        on_path = Path(real_program("npm") or "/").parent.parent
        roots = (root for root in (on_path, beside_node) if root.match("node_modules/npm") and root.exists())
        mounts += [Mount(root, f"{_TOOLS}/npm") for root in roots][:1]
    return mounts


def _index_access() -> tuple[dict[str, str], list[Mount]]:
    """This machine's package indexes, proxies and CAs, as the sandboxes that run its programs get them."""
    env = host_settings()
    mounts: list[Mount] = []
    for name, value in env.items():
        paths = [value] if name in CA_VARIABLES else re.findall(r"(?<=file://)/\S+", value)
        for path in filter(os.path.exists, paths):
            mounts.append(Mount(Path(path), f"{_TOOLS}/host/{len(mounts)}"))
            env[name] = re.sub(rf"{re.escape(path)}(?!\S)", mounts[-1].target, env[name])
    return env, mounts


def _copy_out(sandbox: Sandbox, install: Path) -> None:
    """With `tar`, since an install needs the links and modes that `Sandbox.get` leaves out."""
    sandbox.kill_processes()
    install.mkdir()
    with tempfile.NamedTemporaryFile(dir=install.parent) as archive:

        def keep(chunk: bytes) -> None:
            archive.write(chunk)

        pack = ["tar", "-C", _INSTALLED, "-cf", "-", "."]
        done = sandbox.exec(Command(pack, _COPY_TIMEOUT_S, user="0", on_stdout=keep, output_limit=2**12))
        archive.flush()
        if done.exit_code == 0:
            unpack = 'tar --no-same-owner --no-same-permissions -xf "$1" && chmod -R a+rX,u+w .'
            command = Command(["sh", "-c", unpack, "sh", archive.name], _COPY_TIMEOUT_S, cwd=str(install))
            done = run_process(command, base_env={"PATH": os.environ.get("PATH", os.defpath)})
    if done.exit_code:
        raise TrialError(f"what it installed cannot be copied to {install}:\n{tail(done.stderr)}")
