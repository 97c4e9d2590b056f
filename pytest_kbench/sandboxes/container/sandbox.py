"""A container: starting it, working in it and ending it."""

import contextlib
import dataclasses
import functools
import os
import posixpath
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.sandbox import (
    MAIN,
    TRANSFER_LIMIT,
    Command,
    Completed,
    Image,
    Isolation,
    Mount,
    Neighbour,
    Runtime,
    Sandbox,
    SandboxSpec,
)
from pytest_kbench.records.settings import Settings
from pytest_kbench.sandboxes.container.commands import SHARED_AT, Commands, Keeper, keeper_arguments
from pytest_kbench.sandboxes.container.compose import ComposeProject, compose_tool, refuse_host_access
from pytest_kbench.sandboxes.container.engine import ContainerEngine, ContainerOptions
from pytest_kbench.sandboxes.container.images import ImageFacts, Images, Runtimes
from pytest_kbench.sandboxes.host import masked, resolved
from pytest_kbench.sandboxes.own_network import OwnNetwork, is_restricted, needs_proxy
from pytest_kbench.sandboxes.portable_runtimes import MOUNTED_AT, runtimes_folder
from pytest_kbench.sandboxes.transfer import closing, copy_faults, new_archive, pack, unpack
from pytest_kbench.system.process import wait_for_exit
from pytest_kbench.system.scratch import scratch_folder

_HAND_OVER_LISTENER = """
import socket, sys
try:
    listener = socket.create_server(("127.0.0.1", int(sys.argv[2])))
except OSError:
    listener = socket.create_server(("127.0.0.1", 0))
with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as host:
    host.connect(sys.argv[1])
    socket.send_fds(host, [b"."], [listener.fileno()])
"""
_HOST_NAMES = {"docker": "host.docker.internal", "podman": "host.containers.internal"}


class Container:
    def __init__(
        self,
        spec: SandboxSpec,
        image: ImageFacts,
        *,
        name: str,
        engine: ContainerEngine,
        keeper: Keeper,
        runtimes: Runtimes,
        shared: Path,
        project: ComposeProject | None = None,
    ) -> None:
        self._project = project
        self.workdir = spec.workdir or (image.workdir if image.workdir.strip("/") else "/app")
        self._spec = spec
        self._image = image
        self._name = name
        self._engine = engine
        self._keeper = keeper
        self._runtimes = runtimes
        self._shared = shared
        self._homes: dict[str, str] = {}
        self._network = OwnNetwork(spec, self._listen, project.host_names if project else ())
        (shared / "here").touch()
        kernel = keeper.ask(
            "kernel", f"{SHARED_AT}/here", timeout_s=spec.image.timeout_s if spec.image else None
        )
        self._same_kernel = kernel == _boot_id()
        self._commands = Commands(
            engine, name, keeper, shared if self._same_kernel else None, keeps_services=spec.keeps_services
        )
        if needs_proxy(spec):
            self._need_same_kernel()
        if keeper.ask("prepare", self.workdir, *spec.folders):
            self._make_folders_from_outside()
        for runtime in spec.runtimes:
            self.program(runtime)

    def close(self) -> None:
        self._network.close()

    def path(self, fixed: str) -> str:
        return fixed

    def exec(self, command: Command) -> Completed:
        user = command.user or self._image.user or "0"
        with self._network.phase(command.phase) as proxy:
            env = {**self._home(user), **self._spec.env, **proxy, **command.env}
            cwd = self._absolute(command.cwd or ".")
            return self._commands.run(dataclasses.replace(command, cwd=cwd, env=env, user=user))

    def put(self, source: Path | bytes, target: str) -> None:
        target = self._absolute(target)
        with copy_faults(target), tempfile.TemporaryFile() as archive:
            members = pack(source, target, archive, keep_top=self._kind(target)[0] == "folder")
            entries = [("way", str(parent)) for parent in PurePosixPath(target).parents]
            self._clear_the_way(
                entries + [("folder" if one.isdir() else "file", f"/{one.name}") for one in members]
            )
            if members:  # podman refuses an empty archive
                self._extract(archive)

    def get(self, source: str, target: Path, *, limit: int = TRANSFER_LIMIT) -> list[str] | None:
        source = self._absolute(source)
        kind = self._kind(source)
        if kind == ["missing"]:
            return None
        if kind not in (["file"], ["folder"]):
            return [source]
        return self._copy_out(self._name, source, target, limit)

    def service(self, name: str) -> Neighbour:
        assert self._project
        container = self._project.name_of(name)
        return _Service(self._engine, container, functools.partial(self._copy_out, container))

    def service_log(self, name: str) -> bytes:
        assert self._project
        return self._project.log(name)

    def ended_services(self) -> dict[str, int]:
        assert self._project
        return self._project.ended()

    def _copy_out(self, container: str, source: str, target: Path, limit: int = TRANSFER_LIMIT) -> list[str]:
        with copy_faults(source), self._copying(f"{container}:{source}", "-", subprocess.DEVNULL) as stream:
            return unpack(stream, source, target, limit)

    def kill_processes(self) -> None:
        self._keeper.ask("kill_all_but")

    def program(self, runtime: Runtime) -> str:
        return self._runtimes.program(runtime, self._image, self._problem_of)

    def reach(self, port: int) -> str:
        if not self._same_kernel and not self._network.restricted:
            return f"http://{_HOST_NAMES[self._engine.name]}:{port}"
        self._need_same_kernel()
        return self._network.reach(port)

    def _absolute(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.workdir, path))

    def _kind(self, path: str) -> list[str]:
        return self._keeper.ask("kind", path, *map(str, PurePosixPath(path).parents)).split()

    def _clear_the_way(self, entries: list[tuple[str, str]]) -> None:
        """`cp` will not put a folder in place of a file or link, or a file in place of a folder."""

        def blocked() -> list[str]:
            positions = self._keeper.ask("in_the_way", *map(":".join, entries)).split()
            return [entries[int(position)][1] for position in positions]

        if paths := blocked():
            self._problem_of(["rm", "-rf", "--", *sorted(paths)])
            if paths := blocked():
                # No free retry for an agent that blocks the way and breaks `rm`.
                message = f"{paths[0]} is in the way, and `rm` in the container does not remove it"
                raise TrialError(message, status="agent_error", kind="sandbox_copy")

    def _home(self, user: str) -> dict[str, str]:
        """podman would give every user the home of process 1."""
        if self._image.sets_home:
            return {}
        if user not in self._homes:
            self._homes[user] = self._keeper.ask("home", user.partition(":")[0]) or "/"
        return {"HOME": self._homes[user]}

    def _problem_of(self, argv: list[str]) -> str | None:
        done = self._commands.run(Command(argv, self._engine.options.timeout, user="0", merge_stderr=True))
        said = done.stdout[-1000:].decode(errors="replace").strip()
        return (said or f"it ended with {done.exit_code}") if done.exit_code else None

    def _need_same_kernel(self) -> None:
        if not self._same_kernel:
            raise TrialError(
                f"{self._engine.name} runs its containers on another machine or in a VM, where a restricted "
                "network can have no way out. Use --kbench-network=all, or a Linux host.",
                status="unsupported_capability",
                kind="unsupported_capability",
            )

    def _listen(self, port: int) -> socket.socket:
        name = f"{os.urandom(8).hex()}.sock"
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as inbox:
            with closing(os.open(self._shared, os.O_RDONLY)) as folder:
                inbox.bind(f"/proc/self/fd/{folder}/{name}")  # the real path may be too long for a socket
            (self._shared / name).chmod(0o666)
            hand_over = [
                self.program("python3"),
                "-ISc",
                _HAND_OVER_LISTENER,
                f"{SHARED_AT}/{name}",
                str(port),
            ]
            if problem := self._problem_of(hand_over):
                raise TrialError(f"cannot open a port in the container: {problem}", kind="sandbox_network")
            inbox.settimeout(1)
            return socket.socket(fileno=socket.recv_fds(inbox, 1, 1)[1][0])

    def _make_folders_from_outside(self) -> None:
        """For an image without `mkdir`."""
        with tempfile.TemporaryFile() as file:
            with new_archive(file) as archive:
                for folder in (self.workdir, *self._spec.folders):
                    member = tarfile.TarInfo(folder.strip("/"))
                    member.type, member.mode = tarfile.DIRTYPE, 0o777
                    archive.addfile(member)
            self._extract(file)

    def _extract(self, archive: IO[bytes]) -> None:
        archive.seek(0)
        with self._copying("-", f"{self._name}:/", archive.fileno()) as stream:
            stream.read()

    @contextlib.contextmanager
    def _copying(self, source: str, target: str, stdin: int) -> Iterator[IO[bytes]]:
        """The output of `cp`, which ends when the time is up."""
        timeout_s = self._engine.options.timeout
        # podman 4.3 leaves a copy of its input in TMPDIR. Without a runtime folder, it keeps its state there too.
        movable = sys.platform == "linux" and (os.getuid() == 0 or "XDG_RUNTIME_DIR" in os.environ)
        env = {"TMPDIR": str(self._shared.parent)} if movable else {}
        call = ["cp", source, target]
        with (
            tempfile.TemporaryFile() as log,
            self._engine.client(call, env, stdin=stdin, stdout=subprocess.PIPE, stderr=log) as client,
        ):
            assert client.stdout
            late = threading.Event()

            def give_up() -> None:
                late.set()
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(client.pid, signal.SIGKILL)

            timer = threading.Timer(timeout_s, give_up)
            timer.daemon = True
            timer.start()
            try:
                with client.stdout:
                    yield client.stdout
                    # A stream that was given up on, being too large, would end only with its writer.
                    whole = len(client.stdout.read(2**20)) < 2**20
                failed = whole and (not wait_for_exit(client, timeout_s) or client.returncode != 0)
            except tarfile.TarError:
                failed = True
                wait_for_exit(client, 1)
            finally:
                timer.cancel()
            if late.is_set():
                raise self._engine.hung("cp", timeout_s)
            if failed:
                log.seek(0)
                raise self._engine.failed("cp", log.read())


class _Service:
    def __init__(
        self, engine: ContainerEngine, name: str, copy_out: Callable[[str, Path], list[str]]
    ) -> None:
        self._engine, self._name, self._copy_out = engine, name, copy_out

    def exec(self, command: Command) -> Completed:
        user = [f"--user={command.user}"] if command.user else []
        argv = [self._engine.program, "exec", *user, self._name, *command.argv]
        return self._engine.run(dataclasses.replace(command, argv=argv))

    def get(self, source: str, target: Path) -> list[str]:
        return self._copy_out(source, target)


@functools.cache
def _boot_id() -> str | None:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None


_CHECK_TIMEOUT_S = 30
_DISMISS_TIMEOUT_S = 2


class _Containers:
    name: str
    isolation: Isolation = "container"

    def __init__(self, settings: Settings) -> None:
        self._engine = ContainerEngine(self.name, settings.options_for("container", ContainerOptions))
        self._images = Images(self._engine)
        self._runtimes = Runtimes(self._engine)

    def check(self) -> None:
        if not shutil.which(self.name):
            raise UsageError(f"{self.name} is not on PATH. Install it.")
        try:
            asked = self._engine.attempt(
                "version", timeout_s=min(_CHECK_TIMEOUT_S, self._engine.options.timeout)
            )
            if asked.exit_code:
                raise self._engine.failed("version", asked.stderr)
        except TrialError as error:
            raise UsageError(
                f"{str(error).rstrip('.')}. Start {self.name}, and check that you may use it."
            ) from error

    @contextlib.contextmanager
    def start(self, spec: SandboxSpec) -> Iterator[Sandbox]:
        with contextlib.ExitStack() as stack:
            wanted = {MAIN: spec.image or Image()}
            if spec.compose:
                refuse_host_access(spec, self._engine)
                compose_tool(self._engine)
                wanted = {name: service.image for name, service in spec.compose.services.items()}
            images = {name: stack.enter_context(self._images.use(image)) for name, image in wanted.items()}
            image, project, reserved = images[MAIN], None, None
            scratch = stack.enter_context(scratch_folder())
            (shared := scratch / "shared").mkdir()
            shared.chmod(0o711)
            log = stack.enter_context(open(scratch / "engine.log", "wb"))
            if spec.compose:
                project = stack.enter_context(
                    contextlib.closing(ComposeProject(self._engine, spec, images, scratch))
                )
                project.create(_mounts(spec, shared))
                project.start_up_to_main()
                name, keys = project.name_of(MAIN), spec.compose.services[MAIN].settings
                run = ["start", "--attach", "--interactive", name]
                image = dataclasses.replace(
                    image,
                    user=str(keys.get("user", image.user)),
                    workdir=keys.get("working_dir", image.workdir),
                    sets_home=image.sets_home or "HOME" in keys["environment"],
                )
            else:
                reserved = stack.enter_context(self._engine.new_container())
                name = reserved.name
                run = ["run", *reserved.flags, *self._flags(spec, shared), image.id, *keeper_arguments()]
            pipe = subprocess.PIPE
            client = stack.enter_context(
                self._engine.client(run, stdin=pipe, stdout=pipe, stderr=log, bufsize=0)
            )
            keeper = Keeper(self._engine, client, Path(log.name))
            try:
                container = Container(
                    spec,
                    image,
                    name=name,
                    engine=self._engine,
                    keeper=keeper,
                    runtimes=self._runtimes,
                    shared=shared,
                    project=project,
                )
                with contextlib.closing(container):
                    if project:
                        project.start_the_rest(container.exec)
                    yield container
            finally:
                gone = keeper.dismiss(_DISMISS_TIMEOUT_S if reserved else 0)
                if reserved:
                    reserved.gone = gone

    def _flags(self, spec: SandboxSpec, shared: Path) -> list[str]:
        # Attached to our pipe, the container ends and removes itself even if this process is killed.
        flags = ["--interactive", "--rm", "--init=false", "--entrypoint=/bin/sh", "--user=0", "--workdir=/"]
        flags += [
            "--no-healthcheck",
            "--log-driver=none",
            "--security-opt=label=disable",
            *self._engine.platform,
        ]
        flags.append(f"--pids-limit={self._engine.options.max_processes}")
        if is_restricted(spec):
            flags.append("--network=none")
        if spec.cpus:
            flags.append(
                f"--cpus={min(spec.cpus, os.cpu_count() or 1):g}"
            )  # Docker refuses more than there are
        if spec.memory_mb:
            flags.append(f"--memory={spec.memory_mb}m")
        for mount in _mounts(spec, shared):
            fields = ("type=bind", f"source={mount.source}", f"target={mount.target}", "readonly")
            flags.append("--mount=" + ",".join(map(_csv_field, fields)))
        return flags


def _mounts(spec: SandboxSpec, shared: Path) -> list[Mount]:
    ours = [Mount(shared, SHARED_AT), Mount(runtimes_folder(), MOUNTED_AT)]
    return [*ours, *masked(resolved(spec.mounts), spec.hidden)]


def _csv_field(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if set(text) & set(',"\n') else text


class Docker(_Containers):
    name = "docker"


class Podman(_Containers):
    name = "podman"
