"""Work that runs the project's code goes to a child process, so each call sees the files as they are now.

Run as a program, this is that child. It reads its request from a file, and writes its answer there.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import cast

import anyio
from anyio.abc import Process

from pytest_kbench.mcp.refusals import Answer, Refusal, refusing_as
from pytest_kbench.project.doctor import examine, verdict
from pytest_kbench.project.launch import TrialOptions, launch
from pytest_kbench.project.regrade import regrade, source_run
from pytest_kbench.records.errors import UsageError
from pytest_kbench.runs.store import RunDirectory
from pytest_kbench.system.text import printable, tail

_PROGRESS_EVERY_S = 0.5
_TO_CLEAN_UP_S = 20

ProgressReport = Callable[[float, float | None], Awaitable[None]]
"""Takes the trials done, and all of them."""


class Children:
    def __init__(self) -> None:
        self._running: set[Process] = set()

    async def run(
        self, work: Callable[..., Answer], *arguments: object, progress: "Progress | None" = None
    ) -> Answer:
        """`work` is a function of this module. If the call is cancelled, the child is asked to stop, then killed."""
        # Files, not pipes: nothing has to drain them, and no straggler can hold them open.
        with tempfile.TemporaryFile() as log, tempfile.NamedTemporaryFile() as exchange:
            (file := Path(exchange.name)).write_text(
                json.dumps({"call": [work.__name__, *arguments]}, default=str)
            )
            argv = [sys.executable, "-P", "-m", __name__, exchange.name]
            child = await anyio.open_process(
                argv, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=log
            )
            self._running.add(child)
            try:
                while child.returncode is None:
                    with anyio.move_on_after(_PROGRESS_EVERY_S if progress else None):
                        await child.wait()
                    if progress:
                        await progress.look()
            finally:
                await _end(child)
                self._running.discard(child)
            log.seek(0)
            said, reply = tail(log.read(), lines=20, width=600), json.loads(file.read_bytes())
        if "answer" in reply:
            return cast(Answer, reply["answer"])
        code, why = reply.get(
            "refusal", ("subprocess_failed", f"the child ended with code {child.returncode}.")
        )
        raise Refusal(code, printable(f"{said}\n{why}".strip() if code == "subprocess_failed" else why))

    def ending_with_server(self) -> "Children":
        """Pass on a signal that ends this process: left alone, a run would go on spending."""

        def pass_on(number: int, frame: object) -> None:
            for child in self._running:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(child.pid, signal.SIGTERM)
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, pass_on)
        return self


async def _end(child: Process) -> None:
    for stop in (child.terminate, child.kill):
        if child.returncode is None:
            with anyio.move_on_after(_TO_CLEAN_UP_S, shield=True), contextlib.suppress(ProcessLookupError):
                stop()
                await child.wait()


class Progress:
    """Follows the results in a run's folder, and reports each change."""

    def __init__(self, folder: Path, report: ProgressReport) -> None:
        self._folder = folder
        self._report = report
        self._awaited: list[Path] = []
        self._runs: set[Path] = set()
        self._total = 0
        self._reported = -1

    async def look(self) -> None:
        await anyio.to_thread.run_sync(self._count)
        if self._total and (done := self._total - len(self._awaited)) > self._reported:
            self._reported = done
            await self._report(done, self._total)

    def _count(self) -> None:
        with contextlib.suppress(UsageError):  # it has not begun
            for run in RunDirectory.open_all(self._folder):
                if run.path not in self._runs:
                    self._runs.add(run.path)
                    files = [run.trial_dir(*trial) / "result.json" for trial in run.info.planned_trials()]
                    self._awaited += files
                    self._total += len(files)
        self._awaited = [file for file in self._awaited if not file.exists()]


def run_doctor(offline: bool) -> Answer:
    return verdict(examine(offline=offline))


def run_trials(options: TrialOptions) -> Answer:
    launched = launch(options, quiet=True)
    if launched.folder is None:
        raise UsageError(f"no trial ran. pytest said:\n{launched.output.strip()}")
    gate = {"gate": printable(tail(launched.output, lines=30, width=400))} if launched.gated else {}
    return {"exit_code": launched.exit_code} | gate


def run_judge(run: str, options: TrialOptions) -> Answer:
    return regrade(source_run(run, preferred="scenarios"), options, (), name="judge", quiet=True).to_json()


def _serve(exchange: Path) -> None:
    name, *arguments = json.loads(exchange.read_bytes())["call"]
    try:
        with refusing_as("subprocess_failed"):
            reply = {"answer": globals()[name](*arguments)}
    except Refusal as refusal:
        reply = {"refusal": (refusal.code, str(refusal))}
    exchange.write_text(json.dumps(reply))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
