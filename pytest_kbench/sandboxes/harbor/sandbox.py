"""Starting one of Harbor's environments, and working in it."""

import asyncio
import concurrent.futures
import contextlib
import importlib.util
import itertools
import json
import logging
import math
import os
import posixpath
import re
import shlex
import tarfile
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from pytest_kbench.records.errors import TrialError, UsageError, choices
from pytest_kbench.records.sandbox import (
    TRANSFER_LIMIT,
    Command,
    Completed,
    Image,
    Isolation,
    Network,
    Runtime,
    Sandbox,
    SandboxSpec,
)
from pytest_kbench.records.settings import Settings
from pytest_kbench.sandboxes.portable_runtimes import MOUNTED_AT, host_runtime
from pytest_kbench.sandboxes.transfer import pack, unpack
from pytest_kbench.system import process
from pytest_kbench.system.scratch import scratch_folder
from pytest_kbench.system.text import tail

CALL_TIMEOUT_S = 600


@contextlib.contextmanager
def event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """In a thread, so that a cloud client's keep-alives go on between our calls."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join(5)
        if not thread.is_alive():
            loop.close()


def network_policy(network: Network) -> Any:
    from harbor.models.task.config import NetworkPolicy

    mode = "no-network" if network.mode == "none" else network.mode
    return NetworkPolicy(network_mode=mode, allowed_hosts=list(network.allowed_hosts))


class BlockingEnvironment:
    def __init__(self, harbor_environment: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._harbor = harbor_environment
        self._loop = loop

    def start(self, timeout_s: float) -> None:
        self.finish("start", self._begin(self._harbor.start(force_build=False)), timeout_s)

    def stop(self) -> None:
        with contextlib.suppress(TrialError):  # it must not undo a verdict, or hide why the start failed
            self.finish("stop", self._begin(self._harbor.stop(delete=True)), 120)

    def use_network(self, network: Network) -> None:
        if self._harbor.capabilities.dynamic_network_policy:  # Harbor refuses the others if the phases differ
            self.finish(
                "network change", self._begin(self._harbor.set_network_policy(network_policy(network)))
            )

    def upload(self, source: Path, target: str) -> None:
        self.finish("upload", self._begin(self._harbor.upload_file(source, target)))

    def download(self, source: str, target: Path) -> None:
        self.finish("download", self._begin(self._harbor.download_file(source, target)))

    def begin_shell(self, line: str, user: str | None, timeout_s: float) -> "Future[Any]":
        # Some clouds have a short limit of their own unless given one.
        return self._begin(
            self._harbor.exec(line, user=user, timeout_sec=math.ceil(timeout_s + CALL_TIMEOUT_S))
        )

    def shell(self, line: str, user: str | None = "root") -> str:
        """The last line that it prints. Harbor may mix stderr and its own warnings into the rest."""
        done = self.finish("exec", self.begin_shell(line, user, 0))
        if done.return_code:
            said = tail(f"{done.stdout or ''}{done.stderr or ''}")
            raise TrialError(f"a command of ours failed in Harbor's environment: {said}", kind="sandbox_exec")
        return str(done.stdout or "").strip().rpartition("\n")[2]

    def finish(self, what: str, call: "Future[Any]", timeout_s: float = CALL_TIMEOUT_S) -> Any:
        try:
            return call.result(timeout_s)
        except Exception as error:
            why = (
                f"{type(error).__name__}: {tail(str(error))}"
                if call.done()
                else f"passed its limit of {timeout_s:g} s"
            )
            raise TrialError(f"the Harbor environment's {what}: {why}", kind="harbor_environment") from error
        finally:
            call.cancel()

    def _begin(self, call: Coroutine[Any, Any, Any]) -> "Future[Any]":
        return asyncio.run_coroutine_threadsafe(call, self._loop)


_RECENT_ENOUGH = {
    "python3": ("-c", "import sys; sys.exit(sys.version_info < (3, 9))"),
    "node": ("-e", "process.exit(parseInt(process.versions.node) < 20 ? 1 : 0)"),
}
_TAR_OVERHEAD = 2**26


class RemoteSandbox:
    def __init__(self, environment: BlockingEnvironment, spec: SandboxSpec, scratch: Path) -> None:
        self._environment = environment
        self._spec = spec
        self._scratch = scratch
        self._mark = os.urandom(6).hex()
        self._stem = f"/tmp/.kbench-{self._mark}"
        self._numbers = itertools.count()
        self._users: set[str | None] = set()
        self._programs: dict[Runtime, str] = {}
        own_workdir = environment.shell("pwd")
        self.workdir = spec.workdir or (own_workdir if own_workdir.strip("/") else "/app")
        self._call("prepare", self.workdir, *spec.folders)
        for mount in spec.mounts:
            self.put(mount.source, mount.target)
        for runtime in spec.runtimes:
            self.program(runtime)

    def path(self, fixed: str) -> str:
        return fixed

    def exec(self, command: Command) -> Completed:
        if command.live:
            message = "a Harbor environment cannot talk to a running command"
            raise TrialError(message, status="unsupported_capability", kind="unsupported_capability")
        spec, environment = self._spec, self._environment
        job, local = self._new_names()
        mark = f"{self._mark}.{local.name}."
        variables = [
            f"{name}={value}" for name, value in {**spec.env, **command.env, "KBENCH_JOB": mark}.items()
        ]
        # The variables go in a file, since Harbor logs command lines.
        line = (
            f"{'exec 2>&1; ' if command.merge_stderr else ''}cd -- {_quoted(self._absolute(command.cwd or '.'))} "
            f"|| exit 127; export {' '.join(map(_quoted, variables))}; exec {' '.join(map(_quoted, command.argv))}\n"
        )
        local.write_bytes(line.encode() + command.stdin)
        local.chmod(0o644)
        environment.upload(local, f"{job}.in")
        environment.use_network(spec.agent_network if command.phase == "agent" else spec.grader_network)
        self._users.add(command.user)
        running = environment.begin_shell(
            self._line("run", job, str(command.output_limit)), command.user, command.timeout_s
        )
        timed_out = not concurrent.futures.wait([running], command.timeout_s).done
        for _ in range(30 if timed_out else 0):  # a slow cloud may start the command only now
            self._call("end", mark, user=command.user)
            if concurrent.futures.wait([running], 1).done:
                break
        environment.finish("exec", running)
        environment.download(f"{job}.out", local)
        with open(local, "rb") as answer:
            code, kept, size, _, error_size = map(int, answer.readline(200).split())
            stdout, stderr = answer.read(kept), answer.read(command.output_limit + 100)
        local.unlink()
        if command.on_stdout and stdout:
            command.on_stdout(stdout)
        truncated = max(size, error_size) > command.output_limit
        return Completed(124 if timed_out else code, stdout, stderr, timed_out, truncated)

    def put(self, source: Path | bytes, target: str) -> None:
        target, (archive, local) = self._absolute(target), self._new_names()
        with open(local, "wb") as out:
            pack(source, target, out, keep_top=False, without=self._hidden_below(source))
        self._environment.upload(local, archive)
        local.unlink()
        self._call("put", archive, target)

    def get(self, source: str, target: Path, *, limit: int = TRANSFER_LIMIT) -> list[str] | None:
        source, (archive, local) = self._absolute(source), self._new_names()
        answer = self._call("get", source, archive, str(limit + _TAR_OVERHEAD))
        if answer != "packed":
            return None if answer == "missing" else [source]
        self._environment.download(archive, local)
        try:
            with open(local, "rb") as stream:
                return unpack(stream, source, target, limit)
        except tarfile.TarError:  # cut at the limit
            return [source]
        finally:
            local.unlink()

    def kill_processes(self) -> None:
        for user in tuple(self._users):  # a container's root may not read other users' processes
            self._call("end", self._mark, user=user)

    def program(self, runtime: Runtime) -> str:
        if runtime not in self._programs:
            program: str = runtime
            if not self._runs(runtime, runtime) and (folder := host_runtime(runtime)):
                self.put(folder, f"{MOUNTED_AT}/{folder.name}")
                program = f"{MOUNTED_AT}/{folder.name}/bin/{runtime}"
            if not self._runs(runtime, program):
                message = f"the image needs a recent {runtime}: this machine's does not run there"
                raise TrialError(message, status="unsupported_capability", kind="missing_runtime")
            self._programs[runtime] = program
        return self._programs[runtime]

    def reach(self, port: int) -> str:
        message = "a Harbor environment cannot reach this machine"
        raise TrialError(message, status="unsupported_capability", kind="unsupported_capability")

    def _runs(self, runtime: Runtime, program: str) -> bool:
        with contextlib.suppress(TrialError):
            self._environment.shell(shlex.join([program, *_RECENT_ENOUGH[runtime]]))
            return True
        return False

    def _hidden_below(self, source: Path | bytes) -> list[Path]:
        """Only a mount can hold the answers by accident: a benchmark puts its tests in on purpose."""
        is_mount = any(mount.source == source for mount in self._spec.mounts)
        return list(self._spec.hidden) if is_mount else []

    def _new_names(self) -> tuple[str, Path]:
        number = str(next(self._numbers))
        return f"{self._stem}-{number}", self._scratch / number

    def _absolute(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.workdir, path))

    def _line(self, *arguments: str) -> str:
        """The script comes along each time, so that an agent cannot edit it."""
        script = Path(__file__).with_name("remote.sh").read_text(encoding="utf-8")
        return shlex.join(["bash", "-p", "-c", script, "kbench", *arguments])

    def _call(self, *arguments: str, user: str | None = "root") -> str:
        return self._environment.shell(self._line(*arguments), user)


def _quoted(text: str) -> str:
    """A bash word of printable ASCII on one line."""
    return (
        "$'"
        + "".join(chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in os.fsencode(text))
        + "'"
    )


_DEFAULT_IMAGE = "python:3.13-bookworm"
_NO_TELEMETRY = {"HARBOR_TELEMETRY": "0"}
_OURS = ("image", "repo")
"""The `harbor.*` options that do not go to the environment's class."""


class Harbor:
    isolation: Isolation = "remote"

    def __init__(self, settings: Settings) -> None:
        self.name = settings.sandbox
        self._environment = settings.sandbox.partition(":")[2]
        given = {k.partition(".")[2]: v for k, v in settings.options.items() if k.startswith("harbor.")}
        self._image = given.get("image", _DEFAULT_IMAGE)
        self._arguments = {key: _typed(value) for key, value in given.items() if key not in _OURS}

    def check(self) -> None:
        try:
            with process.environment(_NO_TELEMETRY):
                self._class().preflight(kwargs=self._arguments)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:  # its checks exit with a message
            raise UsageError(f"--kbench-sandbox={self.name}: {error}") from error

    @contextlib.contextmanager
    def start(self, spec: SandboxSpec) -> Iterator[Sandbox]:
        image = spec.image or Image(name=self._image)
        with process.environment(_NO_TELEMETRY), scratch_folder() as scratch, event_loop() as loop:
            environment = BlockingEnvironment(self._made(spec, image, scratch), loop)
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
        from harbor.environments.factory import EnvironmentFactory
        from harbor.models.environment_type import EnvironmentType

        if ":" in self._environment:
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
