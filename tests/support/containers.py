"""The `bwrap` and `podman` fixtures. `python -m tests.support.containers COMMAND…` runs a command with that podman."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.outside import TOOLS, need_program, unavailable

IMAGES = TOOLS / "images-1"

# These let podman run without cgroups, and without touching the machine's network or firewall.
_CONTAINERS_CONF = """
[containers]
cgroups = "disabled"
netns = "host"
default_sysctls = []
default_ulimits = ["nofile=1024:4096", "nproc=4096:4096"]
default_capabilities = [
    "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE", "SETFCAP", "SETGID", "SETPCAP",
    "SETUID", "SYS_CHROOT",
]

[network]
network_config_dir = "{home}/networks"

[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
runtime = "crun"
tmp_dir = "{home}/tmp"
"""
_STORAGE_CONF = """
[storage]
driver = "overlay"
graphroot = "{home}/store"
runroot = "{home}/run"

[storage.options]
additionalimagestores = ["{images}/store"]
"""
# No test reaches a real registry.
_REGISTRIES_CONF = "".join(
    f'[[registry]]\nlocation = "{name}"\nblocked = true\n' for name in ("docker.io", "quay.io", "localhost")
)
_REGISTRIES_CONF += '[[registry]]\nlocation = "127.0.0.1"\ninsecure = true\n'
# crun 1.8 refuses a hybrid cgroup layout, so podman lives in a mount namespace that shows only one half of it.
_HOLD_NAMESPACE = "umount /sys/fs/cgroup/unified 2>/dev/null; echo ready; exec cat"
# Its bridges, firewall rules and records of addresses stay in its own namespaces.
_OWN_NETWORK = (
    "ip link set lo up; for f in /run/netns /var/lib/cni; do mkdir -p $f; mount -t tmpfs none $f; done"
)


class Podman:
    """A real podman with a store of its own, which starts with the two base images."""

    bare = "localhost/kbench-test-bare:latest"
    """git and bash, but neither Node nor Python."""
    python = "localhost/kbench-test-python:latest"
    """Also python3, pip, venv and pytest. It stands in for docker.io/library/python:3.13-slim-bookworm too."""
    default_image_option = f"--kbench-option=container.image={python}"

    def __init__(self, home, namespace_pid):
        files = {"CONTAINERS": _CONTAINERS_CONF, "CONTAINERS_STORAGE": _STORAGE_CONF}
        settings = ["BUILDAH_ISOLATION=chroot"]
        for name, text in (files | {"CONTAINERS_REGISTRIES": _REGISTRIES_CONF}).items():
            (home / name).write_text(text.format(home=home, images=IMAGES))
            settings.append(f"{name}_CONF={home / name}")
        self.program = home / "bin" / "podman"
        self.program.parent.mkdir()
        self.program.write_text(
            f"#!/bin/sh\nexport {shlex.join(settings)}\n"
            f'exec {shutil.which("nsenter")} -t {namespace_pid} -m -n --wd="$PWD" {shutil.which("podman")} "$@"\n'
        )
        self.program.chmod(0o755)
        self.env = {
            "PATH": os.pathsep.join(
                [str(self.program.parent), os.path.dirname(sys.executable), os.environ["PATH"]]
            ),
            "DOCKER_HOST": f"unix://{home}/no-docker.sock",
        }

    def run(self, *args, input=None):
        done = subprocess.run([self.program, *map(str, args)], input=input, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def build(self, tag, dockerfile, context=None):
        with tempfile.TemporaryDirectory() as empty:
            self.run("build", "--tag", tag, "--file", "-", context or empty, input=dockerfile)
        return tag

    def containers(self):
        return self.run("ps", "--all", "--quiet").split()


@contextlib.contextmanager
def private_podman(*, own_network=False):
    hold = ["unshare", "--mount", "sh", "-c", _HOLD_NAMESPACE]
    if own_network:
        hold = ["unshare", "--mount", "--net", "sh", "-ec", f"{_OWN_NETWORK}; set +e; {_HOLD_NAMESPACE}"]
    with (
        tempfile.TemporaryDirectory(prefix="podman-", dir="/tmp") as home,  # podman limits this path's length
        subprocess.Popen(
            hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        ) as holder,
    ):
        if not holder.stdout.readline():
            unavailable("podman's test set-up needs root, for a mount namespace")
        engine = Podman(Path(home), holder.pid)
        try:
            yield engine
        finally:
            engine.run("rm", "--all", "--force", "--time=0")


@pytest.fixture(scope="session")
def podman():
    need_program("podman")
    if not (IMAGES / "ready").exists():
        unavailable("the base images are not built")
    with private_podman() as engine:
        yield engine


@pytest.fixture(scope="session")
def compose(podman):
    """A podman that may make networks, with podman-compose beside it."""
    if not (tool := TOOLS / "podman-compose/bin/podman-compose").exists():
        unavailable("podman-compose is not installed")
    with private_podman(own_network=True) as engine:
        engine.program.with_name(tool.name).symlink_to(tool)
        yield engine


@pytest.fixture(scope="session")
def bwrap():
    """The option that chooses it."""
    probe = [need_program("bwrap"), "--ro-bind", "/", "/", "--unshare-pid", "--proc", "/proc", "true"]
    if subprocess.run(probe, capture_output=True).returncode:
        unavailable("bubblewrap cannot make namespaces here")
    return "--kbench-sandbox=bwrap"


if __name__ == "__main__":
    with private_podman() as private:
        sys.exit(subprocess.call(sys.argv[1:], env=os.environ | private.env))
