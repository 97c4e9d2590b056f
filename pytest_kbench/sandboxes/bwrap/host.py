"""What a `bwrap` sandbox sees of this machine: its programs, and the settings that they need."""

import contextlib
import glob
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from pytest_kbench.records.sandbox import Mount
from pytest_kbench.sandboxes.host import BASE_PYTHON, CA_VARIABLES, host_settings, is_within, real_program
from pytest_kbench.sandboxes.install_prefix import (
    make_prefix,
    package_folders,
    package_view,
    prefix_variables,
    write_small,
)

PREFIX = "/opt/local"
USERS = {"root": 0, "nobody": 65534}
_VIEW = "/.kbench/python"
_SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
_TOP_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
_PACKAGE_STORES = ("/nix/store", "/home/linuxbrew/.linuxbrew")
_PREFIX_PARTS = ("bin", "lib", "lib64", "libexec", "include", "pyvenv.cfg")
# Of /etc, only what is listed is shown: the rest may hold keys and passwords.
_ETC_MOUNTS = (
    "ld.so.cache",
    "alternatives",
    "ssl/certs",
    "pki/tls/certs",
    "pki/ca-trust",
    "ca-certificates/extracted",
    "crypto-policies",
    "java*",
)
_ETC_FILES = (
    "resolv.conf",
    "hosts",
    "os-release",
    "services",
    "protocols",
    "mime.types",
    "ssl/cert.pem",
    "ssl/openssl.cnf",
)
_OWN_ETC = {
    "passwd": b"root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534:nobody:/tmp:/bin/sh\n",
    "nsswitch.conf": b"hosts: files dns\n",
    "group": b"root:x:0:\nnogroup:x:65534:\n",
}


class Host:
    """Looked at once, and laid out for each sandbox."""

    def __init__(self, project: Path) -> None:
        self._private = (project.resolve(), Path.home().resolve())
        self.node = real_program("node")
        programs = [BASE_PYTHON, *filter(None, (self.node, real_program("git")))]
        self.links = {top: os.readlink(top) for top in _TOP_FOLDERS if os.path.islink(top)}
        shown = [top for top in _TOP_FOLDERS if top not in self.links]
        shown += [folder for name in _ETC_MOUNTS for folder in glob.glob(f"/etc/{name}")]
        shown += [store for store in _PACKAGE_STORES if any(is_within(one, store) for one in programs)]
        for prefix in (sys.base_prefix, sys.prefix, *(str(Path(one).parent.parent) for one in programs)):
            shown += self._safe_parts(os.path.realpath(prefix))
        settings = host_settings()
        shown += [*package_folders(), *(settings[name] for name in CA_VARIABLES if name in settings)]
        shown += [
            url.removeprefix("file://")
            for url in " ".join(settings.values()).split()
            if url.startswith("file:///")
        ]
        npm_files = [Path(prefix, "etc/npmrc") for prefix in (*shown, "/usr/local")]
        self.hidden = (
            *self._private,
            Path(sys.prefix, "pip.conf").resolve(),
            *filter(os.path.isfile, npm_files),
        )
        self.mounts = [*self._outermost(shown), Mount(package_view(), _VIEW)]

        folders = [os.path.realpath(f"{sys.prefix}/bin"), *map(os.path.dirname, programs[1:])]
        path = ["/root/.local/bin", *(one for one in folders if one not in _SYSTEM_PATH), *_SYSTEM_PATH]
        self.env = settings | prefix_variables(PREFIX, _VIEW, ":".join(dict.fromkeys(path)))
        self.env |= {"HOME": "/root", "PIP_BREAK_SYSTEM_PACKAGES": "1", "PIP_ROOT_USER_ACTION": "ignore"}
        self._etc = dict(_OWN_ETC)
        for name in _ETC_FILES:
            with contextlib.suppress(OSError):
                self._etc[name] = Path("/etc", name).read_bytes()

    def lay_out(self, root: str) -> None:
        """Fill the sandbox's `/`, which this process sees at `root`, before any command has run."""
        for name in ("etc/ssl", "opt", "root"):
            os.makedirs(f"{root}/{name}", exist_ok=True)
        for name in ("tmp", "var/tmp"):
            os.makedirs(f"{root}/{name}", exist_ok=True)
            with contextlib.suppress(OSError):  # the user has mounted it
                os.chmod(f"{root}/{name}", 0o1777)
        for name, content in self._etc.items():
            if not os.path.lexists(file := f"{root}/etc/{name}"):
                write_small(file, content)
        make_prefix(root + PREFIX, _VIEW)

    def _safe_parts(self, prefix: str) -> list[str]:
        """A prefix such as `~/.local`, or a project that is its own environment, holds more than programs."""
        if any(is_within(one, prefix) for one in (*self._private, self._private[1] / ".local" / "share")):
            return [os.path.join(prefix, part) for part in _PREFIX_PARTS]
        return [prefix]

    def _outermost(self, paths: list[str]) -> Iterator[Mount]:
        kept: list[str] = list(self.links)
        for path in sorted(filter(os.path.isabs, set(paths))):
            # A folder that is masked, such as a project in /usr/src, shows nothing below it.
            masks = [one for one in self._private if is_within(path, one)]
            shows = (one for one in kept if not any(is_within(mask, one) for mask in masks))
            if os.path.exists(path) and not any(is_within(path, outer) for outer in shows):
                kept.append(path)
                yield Mount(Path(path).resolve(), path)
