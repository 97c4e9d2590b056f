"""The few host variables that a sandbox on the host's programs gets: locale, package indexes, CAs and proxies."""

import bisect
import configparser
import contextlib
import os
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from pytest_kbench.records.sandbox import Command, Mount
from pytest_kbench.sandboxes.own_network import PROXY_VARIABLES
from pytest_kbench.system.files import cache_dir
from pytest_kbench.system.process import run_process

CA_VARIABLES = (
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "npm_config_cafile",
)
HOST_PROXY_VARIABLES = (*PROXY_VARIABLES, "no_proxy", "NO_PROXY")
_PIP_KEYS = ("index-url", "extra-index-url", "trusted-host", "cert")
_NPM_KEYS = ("registry", "cafile")
_INDEX_VARIABLES = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST", "UV_DEFAULT_INDEX")


def host_settings() -> dict[str, str]:
    """A login inside a URL is taken out: it is a secret, and `--kbench-env` passes it on purpose."""
    found = {**_pip_files(), **_npm_files()}
    for name in (*CA_VARIABLES, *HOST_PROXY_VARIABLES, *_INDEX_VARIABLES, "npm_config_registry", "TZ"):
        if value := os.environ.get(name) or (name.startswith("npm_") and os.environ.get(name.upper())):
            found[name] = value
    return {
        "LANG": "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        **{name: re.sub(r"(?<![^\s/])[^/\s]*@", "", value) for name, value in found.items()},
    }


def _pip_files() -> dict[str, str]:
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    files = [
        "/etc/xdg/pip/pip.conf",
        "/etc/pip.conf",
        f"{Path.home()}/.pip/pip.conf",
        f"{config}/pip/pip.conf",
    ]
    parser = configparser.RawConfigParser()
    with contextlib.suppress(configparser.Error, UnicodeError):
        parser.read([*files, f"{sys.prefix}/pip.conf", os.environ.get("PIP_CONFIG_FILE", "")], "utf-8-sig")
    return {
        f"PIP_{key.upper().replace('-', '_')}": " ".join(value.split())
        for section in ("global", "install")
        if parser.has_section(section)
        for key, value in parser.items(section)
        if key.replace("_", "-") in _PIP_KEYS
    }


def _npm_files() -> dict[str, str]:
    found = {}
    for file in (Path("/etc/npmrc"), Path("/usr/etc/npmrc"), Path.home() / ".npmrc"):
        with contextlib.suppress(OSError, UnicodeError):
            for line in file.read_text("utf-8-sig").splitlines():
                key, _, value = map(str.strip, line.partition("="))
                if key in _NPM_KEYS:
                    found[f"npm_config_{key}"] = value.strip("\"'")
    return found


BASE_PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def real_program(name: str) -> str | None:
    """Past links and, for Node, past the shims of version managers."""
    if not (found := shutil.which(name)):
        return None
    real = os.path.realpath(found)
    if name == "node" and (os.path.basename(real) != name or "shims" in Path(found).parts):
        asked = run_process(Command([found, "-p", "process.execPath"], 30), base_env=os.environ)
        return os.fsdecode(asked.stdout.strip()) or None
    return real


def is_within(path: str | Path, folder: str | Path) -> bool:
    return f"{path}/".startswith(f"{str(folder).rstrip('/')}/")


def masked(mounts: Iterable[Mount], hidden: Iterable[Path]) -> list[Mount]:
    """`mounts` plus an empty file or folder over each hidden path that they show, outermost first.

    `hidden` holds resolved paths.
    """
    names = sorted(map(str, hidden))
    shown = {mount.target: mount for mount in mounts}
    for mount in tuple(shown.values()):
        source = str(mount.source)
        covered: list[str] = []
        for name in names[bisect.bisect_left(names, source) :]:
            if not name.startswith(source):
                break
            if is_within(name, source) and not any(is_within(name, outer) for outer in covered):
                target = mount.target.rstrip("/") + name[len(source.rstrip("/")) :]
                if os.path.exists(name):
                    covered.append(name)
                    shown[target] = Mount(empty_folder() if os.path.isdir(name) else _empty_file(), target)
    return sorted(shown.values(), key=lambda mount: mount.target.split("/"))


def empty_folder() -> Path:
    (folder := cache_dir() / "empty" / "folder").mkdir(parents=True, exist_ok=True)
    return folder


def _empty_file() -> Path:
    (file := empty_folder().with_name("file")).touch()
    return file


def resolved(mounts: Iterable[Mount]) -> list[Mount]:
    return [Mount(mount.source.resolve(), mount.target) for mount in mounts]
