"""An agent CLI's files: the user's own install, or the same version fetched for another platform."""

import dataclasses
import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.sandbox import Command, Sandbox
from pytest_kbench.system.files import cache_dir, folder_name, locked
from pytest_kbench.system.text import tail

_NPM_TIMEOUT_S = 900
_NPM_CPUS = {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64", "arm64": "arm64"}
_MUSL_LOADER = "/lib/ld-musl-*"
_BINARY_STARTS = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")


@dataclass(frozen=True, slots=True)
class Platform:
    """In npm's words."""

    os: str
    cpu: str
    libc: str = "glibc"

    @classmethod
    def of_host(cls) -> "Platform":
        musl = sys.platform == "linux" and platform.libc_ver()[0] != "glibc"
        return cls(sys.platform, _NPM_CPUS.get(platform.machine(), "other"), "musl" if musl else "glibc")

    @classmethod
    def of_image(cls, sandbox: Sandbox) -> "Platform":
        # An image with glibc may hold musl's loader too, as a build tool.
        script = f"uname -m; getconf GNU_LIBC_VERSION || ls {_MUSL_LOADER}"
        answer = sandbox.exec(Command(["sh", "-c", script], 60)).stdout.decode(errors="replace")
        machine = answer.partition("\n")[0]
        if machine not in _NPM_CPUS:
            raise TrialError(
                f"the agent CLIs run on x86-64 and ARM64, and this image's `uname -m` says {machine!r}",
                status="unsupported_capability",
                kind="unsupported_platform",
            )
        return cls("linux", _NPM_CPUS[machine], "musl" if "ld-musl" in answer else "glibc")

    def __str__(self) -> str:
        return f"{self.os}-{self.cpu}-{self.libc}"


@dataclass(frozen=True, slots=True)
class Program:
    root: Path
    """The file or folder that holds all that it needs."""
    entry: Path
    on_node: bool = False

    def argv(self, sandbox: Sandbox, *, host: Path, mounted_at: str) -> list[str]:
        """Its command where the folder or file `host` is seen as `mounted_at`."""
        entry = str(Path(mounted_at, self.entry.relative_to(host)))
        return [sandbox.program("node"), entry] if self.on_node else [entry]


@dataclass(frozen=True, slots=True, kw_only=True)
class Package:
    """How a CLI is published on npm."""

    name: str
    command: str
    tested: str
    """The version that its harness was written against."""
    binary: str | None = None
    """Where its binary is, as a glob below `node_modules`. Starting it directly spares Node."""

    def installed(self, command: Path) -> Program | None:
        """The files behind a command on `PATH`. None for a wrapper script, whose needs we cannot know."""
        file = command.resolve()
        with open(file, "rb") as content:
            start = content.readline(200)
        if start.startswith(_BINARY_STARTS):
            return self._around(file)
        root = next((folder for folder in file.parents if folder.match(f"node_modules/{self.name}")), None)
        if root is None or not re.match(rb"#!.*\bnode\b", start):
            return None
        return self._binary_in(root / "node_modules", root.parents[1]) or Program(root, file, on_node=True)

    def cache(self, version: str) -> Path:
        return cache_dir() / "agent-clis" / folder_name(f"{self.command}-{version}")

    def fetched(self, version: str, target: Platform) -> Program:
        """An npm install for `target`, made once however many workers ask."""
        folder = self.cache(version) / str(target)
        if not folder.exists():
            with locked(folder.with_suffix(".lock")):
                if not folder.exists():
                    self._install(version, target, folder)
        modules = folder / "node_modules"
        program = self._binary_in(modules) or self.installed(modules / ".bin" / self.command)
        if program is None:
            raise TrialError(
                f"{self.name}@{version} has no build for {target}",
                status="unsupported_capability",
                kind="unsupported_platform",
            )
        # Here npm puts a script's dependencies beside its package.
        return dataclasses.replace(program, root=folder.resolve()) if program.on_node else program

    def _install(self, version: str, target: Platform, folder: Path) -> None:
        wanted = f"{self.name}@{version}"
        problem = f"{wanted} is needed for {target}"
        if not shutil.which("npm"):
            raise TrialError(f"{problem}, and npm, which would fetch it, is not installed", kind="enoent")
        aside = folder.with_suffix(".partial")
        shutil.rmtree(aside, ignore_errors=True)
        aside.mkdir()
        argv = ["npm", "install", f"--prefix={aside}", "--ignore-scripts", "--no-audit", "--no-fund"]
        argv += [f"--os={target.os}", f"--cpu={target.cpu}", f"--libc={target.libc}", wanted]
        try:
            subprocess.run(
                argv,
                cwd=aside,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_NPM_TIMEOUT_S,
                check=True,
            )
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            said = tail(error.stderr or str(error))
            raise TrialError(f"{problem}, and npm could not fetch it:\n{said}", kind="npm_install") from error
        os.replace(aside, folder)

    def _binary_in(self, *folders: Path) -> Program | None:
        found = (file for folder in folders if self.binary for file in sorted(folder.glob(self.binary)))
        return next((self._around(file.resolve()) for file in found), None)

    def _around(self, binary: Path) -> Program:
        bundle = binary.parent.parent  # codex keeps its helper programs beside `bin`, under this marker
        return Program(bundle if (bundle / f"{self.command}-package.json").exists() else binary, binary)
