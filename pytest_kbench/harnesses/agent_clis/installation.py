"""The user's install of one CLI: probing it, and getting it into a sandbox."""

import contextlib
import functools
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_kbench.harnesses.agent_clis.program import Package, Platform, Program
from pytest_kbench.harnesses.event_stream import ODD_SHAPE
from pytest_kbench.harnesses.probe_report import ProbeCheck, ProbeReport
from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.harness import Context, Needs, TrialFiles
from pytest_kbench.records.sandbox import Command, Completed, Isolation, Mount
from pytest_kbench.system.process import run_process
from pytest_kbench.system.scratch import scratch_folder
from pytest_kbench.system.text import tail

_INSTALLED = "/kbench-agent/installed"
_FETCHED = "/kbench-agent/fetched"
_PROBE_TIMEOUT_S = 120
_CLOUD = Platform("linux", "x64")


class Installation:
    def __init__(
        self,
        harness: str,
        package: Package,
        *,
        home_variable: str,
        env: Mapping[str, str],
        wanted: str | None,
    ) -> None:
        self._wanted = wanted
        self._harness = harness
        self._package = package
        self._home_variable = home_variable
        self._env = env

    def inspect(self, help_args: Sequence[str], help_strings: Mapping[str, Sequence[str]]) -> ProbeReport:
        name, install = self._package.command, f"npm install -g {self._package.name}"
        if self._command is None:
            error = f"{self._harness} needs the program `{name}`, which is not on PATH. Install it: {install}"
            error += (
                f"\nOr let kbench fetch it: --kbench-option {self._harness}.version={self._package.tested}"
            )
            return ProbeReport(ok=False, command=name, errors=[error])
        asked = self._ask(*help_args)
        text = (asked.stdout + asked.stderr).decode(errors="replace")
        checks = [
            ProbeCheck(
                id=id, ok=all(s in text for s in strings), detail=f"help mentions {', '.join(strings)}"
            )
            for id, strings in help_strings.items()
        ]
        lacking = [string for strings in help_strings.values() for string in strings if string not in text]
        errors = None
        if asked.exit_code:
            errors = [f"{self._command} does not start. Install it again: {install}\n{tail(text)}"]
        elif lacking:
            errors = [f"{self._command} has no {', '.join(lacking)}. Update it: {install}@latest"]
        return ProbeReport(
            ok=not errors, command=name, detected_version=self._version, checks=checks, errors=errors
        )

    def check_fits(self, isolation: Isolation) -> None:
        version = self._version
        fits = Platform.of_host().os == "linux"
        must_fetch = isolation != "none" and not (self._installed and fits)
        if must_fetch and not (version and shutil.which("npm")):
            raise UsageError(
                f"{self._command} cannot run inside a sandbox, and fetching a build that can takes "
                f"{'npm' if version else 'a version, which its --version does not print'}. Install Node.js "
                f"and `npm install -g {self._package.name}`, or use --kbench-sandbox=local."
            )

    def needs(self, isolation: Isolation) -> Needs:
        if isolation == "none":
            return Needs()
        if isolation == "container":
            # The image's platform is known only once it runs. A build fetched then shows through this mount.
            cache = self._package.cache(self._version or "")
            cache.mkdir(parents=True, exist_ok=True)
            mounts = [Mount(cache, _FETCHED)]
            program = self._installed
            if program and Platform.of_host().os == "linux":
                mounts.append(Mount(program.root, _INSTALLED))
        else:
            program = self._program_for(_CLOUD if isolation == "remote" else Platform.of_host())
            mounts = [Mount(program.root, _INSTALLED)]
        on_node = program.on_node if program else self._package.binary is None
        return Needs(mounts=tuple(mounts), runtimes=("node",) if on_node else ())

    def argv(self, context: Context) -> list[str]:
        sandbox = context.sandbox
        if context.isolation == "none":
            binary = self._installed and not self._installed.on_node and self._installed.entry
            return [str(binary or self._command)]
        if context.isolation == "container":
            program = self._program_for(Platform.of_image(sandbox))
            if program is not self._installed:
                cache = self._package.cache(self._version or "").resolve()
                return program.argv(sandbox, host=cache, mounted_at=_FETCHED)
        else:
            program = self._program_for(_CLOUD if context.isolation == "remote" else Platform.of_host())
        return program.argv(sandbox, host=program.root, mounted_at=_INSTALLED)

    @functools.cached_property
    def _command(self) -> Path | None:
        if self._installed_for_user:
            return self._installed_for_user.entry
        search = os.pathsep.join([*os.get_exec_path(), os.path.expanduser("~/.local/bin")])
        found = shutil.which(self._package.command, path=search)
        return Path(found).absolute() if found else None

    @functools.cached_property
    def _installed(self) -> Program | None:
        return self._installed_for_user or (self._package.installed(self._command) if self._command else None)

    @functools.cached_property
    def _installed_for_user(self) -> Program | None:
        try:
            return self._package.fetched(self._wanted, Platform.of_host()) if self._wanted else None
        except TrialError as error:
            raise UsageError(f"--kbench-option {self._harness}.version: {error}") from error

    @functools.cached_property
    def _version(self) -> str | None:
        if self._wanted:
            return self._wanted
        if self._installed and self._installed.on_node:  # asking would take seconds
            with contextlib.suppress(OSError, *ODD_SHAPE):
                return str(json.loads((self._installed.root / "package.json").read_bytes())["version"])
        found = re.search(rb"\d+\.\d+\.\d+[\w.+-]*", self._ask("--version").stdout)
        return found[0].decode() if found else None

    def _ask(self, *args: str) -> Completed:
        with scratch_folder() as folder:  # even --help may write to the configuration folder
            env = {self._home_variable: str(folder), **self._env}
            command = Command([str(self._command), *args], _PROBE_TIMEOUT_S, cwd=str(folder), env=env)
            return run_process(command, base_env=os.environ)

    def _program_for(self, target: Platform) -> Program:
        if self._installed and target == Platform.of_host():
            return self._installed
        return self._package.fetched(self._version or "latest", target)


_SHORTEST_TOKEN = 20
"""A login file's shorter values are words such as a plan's name."""


def keep_secret(login: bytes, files: TrialFiles) -> None:
    try:
        values = list(_strings(json.loads(login)))
    except ValueError:
        values = login.decode(errors="replace").split()
    for value in values:
        if len(value) >= _SHORTEST_TOKEN and not value.startswith("https://"):
            files.add_secret(value)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
