"""A writable prefix for `pip install` and `npm install -g`, in a sandbox that runs the host's programs.

It is a virtual environment of the Python that runs kbench, which also sees that Python's packages.
"""

import contextlib
import functools
import glob
import hashlib
import os
import shutil
import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pytest_kbench.sandboxes.host import BASE_PYTHON
from pytest_kbench.system.files import cache_dir
from pytest_kbench.system.scratch import scratch_folder

_VERSION = f"python{sys.version_info.major}.{sys.version_info.minor}"
_FOLDERS = ("", "bin", "lib", f"lib/{_VERSION}", f"lib/{_VERSION}/site-packages")
_MODULE_COMMANDS = {"pip": "pip", "pip3": "pip", "pytest": "pytest"}


def make_prefix(folder: str, view: str) -> None:
    """Make it at the host path `folder`. `view` is where the sandbox finds the `package_view`."""
    for name in _FOLDERS:
        os.mkdir(f"{folder}/{name}")
    for name in ("python", "python3"):
        os.symlink(BASE_PYTHON, f"{folder}/bin/{name}")
    write_small(
        f"{folder}/pyvenv.cfg",
        f"home = {os.path.dirname(BASE_PYTHON)}\ninclude-system-site-packages = false\n".encode(),
    )
    write_small(
        f"{folder}/{_FOLDERS[-1]}/host.pth", f"import site; site.addsitedir({view + '/site'!a})\n".encode()
    )


class Prefixes:
    """Prefixes in host folders. One that its sandbox left as it was serves the next, which saves most of a start."""

    def __init__(self) -> None:
        self._spare: list[tuple[str, object, contextlib.ExitStack]] = []

    @contextlib.contextmanager
    def lend(self) -> Iterator[str]:
        try:
            prefix, pristine, removal = self._spare.pop()
        except IndexError:
            removal = contextlib.ExitStack()
            prefix = f"{removal.enter_context(scratch_folder())}/prefix"
            make_prefix(prefix, str(package_view()))
            pristine = _contents(prefix)
        try:
            yield prefix
        finally:
            if _contents(prefix) == pristine:
                self._spare.append((prefix, pristine, removal))
            else:
                removal.close()


def _contents(prefix: str) -> object:
    try:
        entries = [entry for name in _FOLDERS for entry in os.scandir(f"{prefix}/{name}")]
        return {entry.path: entry.stat(follow_symlinks=False).st_ctime_ns for entry in entries}
    except OSError:
        return None


def prefix_variables(prefix: str, view: str, path: str) -> dict[str, str]:
    return {"PATH": f"{prefix}/bin:{view}/bin:{path}", "npm_config_prefix": prefix}


def write_small(path: str, content: bytes, mode: int = 0o644) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, mode)
    try:
        os.write(descriptor, content)
    finally:
        os.close(descriptor)


@functools.cache
def package_folders() -> list[str]:
    folders = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [os.path.realpath(one) for one in (*folders, *site.getsitepackages()) if os.path.isdir(one)]


@functools.cache
def package_view() -> Path:
    """A cached folder: `site` has links to this Python's packages, and `bin` runs pip and pytest."""
    state = [BASE_PYTHON, *((folder, os.stat(folder).st_mtime_ns) for folder in package_folders())]
    view = cache_dir() / "python-packages" / hashlib.sha256(repr(state).encode()).hexdigest()[:16]
    if not view.is_dir():
        view.parent.mkdir(parents=True, exist_ok=True)
        aside = Path(tempfile.mkdtemp(dir=view.parent))
        _fill(aside)
        try:
            aside.rename(view)
        except OSError:  # another worker was first
            shutil.rmtree(aside)
    return view.resolve()


def _fill(view: Path) -> None:
    view.chmod(0o755)
    entries = {one.name: one for folder in reversed(package_folders()) for one in Path(folder).iterdir()}
    (view / "site").mkdir()
    for name, entry in entries.items():
        if not _points_at_a_project(entry):
            (view / "site" / name).symlink_to(entry)
    if "pip" not in entries:  # as in an environment made by uv
        wheels = glob.glob(f"{sysconfig.get_path('stdlib')}/ensurepip/_bundled/pip-*.whl")
        (view / "site" / "pip.pth").write_text(
            "\n".join(wheels or glob.glob("/usr/share/python-wheels/pip-*"))
        )
    (view / "bin").mkdir()
    for command, module in _MODULE_COMMANDS.items():
        write_small(f"{view}/bin/{command}", f'#!/bin/sh\nexec python3 -P -m {module} "$@"\n'.encode(), 0o755)


def _points_at_a_project(entry: Path) -> bool:
    """kbench and editable installs stay out: their code is not there, so their pytest plugins would not load."""
    if entry.name.lstrip("_").startswith(("pytest_kbench", "editable")):
        return True
    if entry.suffix == ".pth":
        return any(line.startswith(b"/") for line in entry.read_bytes().splitlines())
    origin = entry / "direct_url.json"
    return (
        entry.suffix == ".dist-info"
        and origin.is_file()
        and b'"editable":true' in b"".join(origin.read_bytes().split())
    )
