"""Cached copies of Python and Node that run in any image, each at `MOUNTED_AT/<its folder's name>/bin`."""

import hashlib
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.sandbox import Command, Runtime
from pytest_kbench.sandboxes.host import BASE_PYTHON, real_program
from pytest_kbench.system.files import cache_dir, locked
from pytest_kbench.system.process import run_process

MOUNTED_AT = "/.kbench/runtimes"
COPY_TIMEOUT_S = 900
_REVISION = 2
"""Raise it when a copy's contents change."""


def runtimes_folder() -> Path:
    (folder := cache_dir() / "runtimes").mkdir(parents=True, exist_ok=True)
    folder.chmod(0o755)
    return folder.resolve()


def host_runtime(runtime: Runtime) -> Path | None:
    """The copy of the host's own program. None off Linux, or if the host has none."""
    own = BASE_PYTHON if runtime == "python3" else real_program(runtime)
    if not own or sys.platform != "linux":
        return None
    stdlib = sysconfig.get_path("stdlib") if runtime == "python3" else ""
    origin = [own, str(os.stat(own).st_mtime_ns)]
    return cached_runtime(runtime, origin, lambda out: _copy_from_host(own, stdlib, out))


def copy_script() -> str:
    return Path(__file__).with_name("runtime.sh").read_text()


def _copy_from_host(program: str, stdlib: str, out: Path) -> None:
    command = Command(["sh", "-c", copy_script(), "sh", program, str(out), stdlib], COPY_TIMEOUT_S)
    if (copied := run_process(command, base_env=os.environ)).exit_code:
        raise TrialError(copied.stderr[-1000:].decode(errors="replace"))


def cached_runtime(runtime: Runtime, origin: list[str], fill: Callable[[Path], None]) -> Path:
    name = f"{runtime}-{hashlib.sha256(repr((_REVISION, origin)).encode()).hexdigest()[:12]}"
    folder = runtimes_folder() / name
    with locked(folder.with_suffix(".lock")):
        if not folder.is_dir():
            aside = folder.with_suffix(".partial")
            shutil.rmtree(aside, ignore_errors=True)
            fill(aside)
            _add_launcher(runtime, aside, f"{MOUNTED_AT}/{name}")
            aside.rename(folder)
    return folder


def _add_launcher(runtime: Runtime, folder: Path, inside: str) -> None:
    """The launcher also takes the interpreter's place as its own path, for programs that start another one."""
    launcher = f"{inside}/bin/{runtime}"
    start = f"{inside}/libexec/program"
    if (folder / "libexec/loader").exists():
        start = f"{inside}/libexec/loader --library-path {inside}/libs {start}"
    files = {}
    if runtime == "node":
        files[folder / "own-path.cjs"] = f"process.argv[0] = process.execPath = '{launcher}';\n"
        start += f" --require {inside}/own-path.cjs"
    for stdlib in folder.glob("lib*/python3*"):
        files[stdlib / "sitecustomize.py"] = (
            f"import sys\nif sys.prefix == sys.base_prefix:\n    sys.executable = '{launcher}'\n"
        )
    (folder / "bin").mkdir()
    (folder / "bin").chmod(0o755)
    for file, text in (files | {folder / "bin" / runtime: f'#!/bin/sh\nexec {start} "$@"\n'}).items():
        file.write_text(text)
        file.chmod(0o755)
