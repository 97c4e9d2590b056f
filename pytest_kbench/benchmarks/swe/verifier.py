"""Running the hidden tests on one patch, in a fresh sandbox each time."""

import hashlib
import pickle
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_kbench.benchmarks.swe.datasets import Problem, needs_swebench, swebench_report
from pytest_kbench.benchmarks.swe.experiments import NOTES, Canary
from pytest_kbench.benchmarks.swe.logs import APPLY_FAILED, LogReport, exit_code, read_report
from pytest_kbench.benchmarks.swe.workspace import PatchedTree, StartingTree, apply_patch
from pytest_kbench.records.benchmark import Trial
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.sandbox import Command, Completed, Sandbox
from pytest_kbench.system.files import write_atomically
from pytest_kbench.system.patches import to_bytes
from pytest_kbench.system.scratch import scratch_folder

LOG_LIMIT = 32 * 2**20
_DOWNLOAD_FAILED = re.compile(
    "Temporary failure in name resolution|Could not resolve host|Name or service not known|"
    "Failed to establish a new connection|Network is unreachable|No matching distribution found|"
    "Could not fetch URL|Failed to download|ReadTimeoutError"
)

FAULTS = {
    "patch_failed": "the patch does not apply",
    "sandbox_lost": "the sandbox was lost while the tests ran",
    "out_of_memory": "the tests ran out of memory",
    "tests_timed_out": "the tests did not end in time",
    "download_failed": "a download failed while the tests ran",
    "no_test_program": "the test command was not found",
    "no_test_results": "none of the listed tests ran",
}
"""What can keep tests from a verdict. The patch may be the cause of each."""

TRANSIENT_FAULTS = ("sandbox_lost", "out_of_memory", "download_failed")
"""These come and go, so the same patch is tried once more."""


@dataclass(frozen=True, slots=True)
class TestRun:
    log: str
    official: LogReport
    report: LogReport
    """Ours, which differs where the official parser misreads the log."""
    failing: Mapping[str, list[str]]
    """By list, every test that is not a success."""
    fault: str | None
    """A key of `FAULTS`."""
    notes: str
    """What a canary's witness wrote."""

    @property
    def passed(self) -> bool:
        return self.report.resolved and not any(self.failing.values())

    def counting_as_failed(self, ids: Sequence[str]) -> "TestRun":
        lists = self.report.tests.items()
        return replace(
            self, failing={name: [id for id in ids if id in tests["success"]] for name, tests in lists}
        )


@dataclass(frozen=True, slots=True)
class Verifier:
    trial: Trial
    problem: Problem
    start: StartingTree
    timeout_s: float
    controls: Path
    """Keeps the runs in which no agent has a say, for the instance's other trials."""

    def run(
        self, patch: str, name: str, replaced: Mapping[str, str] = {}, canary: Canary | None = None
    ) -> TestRun:
        """Store the log as `artifacts/<name>.log`. `replaced` files are written at the last moment."""
        return self._stored(name, self._run(patch, replaced, canary, of_row=False))

    def control(self, patch: str, name: str, canary: Canary | None = None) -> TestRun:
        """`run` for the row's own patch or none, done once."""
        key = repr((self.problem.row, self.problem.script, patch, bool(canary))).encode()
        file = self.controls / hashlib.sha256(key).hexdigest()
        if file.exists():
            return self._stored(name, pickle.loads(file.read_bytes()))
        done = self._run(patch, {}, canary, of_row=True)
        if done.fault not in (*TRANSIENT_FAULTS, "tests_timed_out"):
            write_atomically(file, pickle.dumps(done))
        return self._stored(name, done)

    def _stored(self, name: str, done: TestRun) -> TestRun:
        self.trial.files.write(f"artifacts/{name}.log", done.log, kind="verifier-log")
        return done

    def _run(
        self, patch: str, replaced: Mapping[str, str], canary: Canary | None, *, of_row: bool
    ) -> TestRun:
        row = self.problem.row
        mishap, notes = None, ""
        with self.trial.grader_sandbox(self.problem.spec) as sandbox, scratch_folder() as scratch:
            try:
                if complaint := self._lay_out(sandbox, PatchedTree(self.start, scratch), patch, of_row):
                    mishap, done = "patch_failed", Completed(1, to_bytes(f"{APPLY_FAILED}\n{complaint}"))
                else:
                    files = canary.files(sandbox.workdir) if canary else replaced
                    done = sandbox.exec(self._test_command(sandbox, files))
                if canary:
                    sandbox.get(f"{sandbox.workdir}/{NOTES}", copy := scratch / "notes", limit=LOG_LIMIT)
                    notes = copy.read_text("utf-8", "replace") if copy.is_file() else ""
            except (TrialError, RecursionError) as error:  # the patch can cause these too
                if getattr(error, "status", None) == "unsupported_capability":
                    raise
                mishap, done = "sandbox_lost", Completed(1, to_bytes(str(error)))
        log = done.stdout.decode(errors="replace")
        if done.timed_out:
            log += f"\n>>>>> Tests Timed Out after {self.timeout_s:g} s\n"
        if needs_swebench(row):
            official = report = swebench_report(log, row, self.trial.scratch)
        else:
            official = read_report(log, row.parser, row.lists)
            report = read_report(log, row.parser, row.lists, official=False)
        failing = {}
        for listed, ids in row.lists.items():
            successes = set(report.tests.get(listed, {}).get("success", ()))
            failing[listed] = [id for id in ids if id not in successes]
        return TestRun(log, official, report, failing, mishap or _fault(done, log, report), notes)

    def _lay_out(self, sandbox: Sandbox, patched: PatchedTree, patch: str, of_row: bool) -> str | None:
        """Returns the complaint if `patch` does not apply."""
        for path, content in self.problem.test_files.items():
            sandbox.put(content, sandbox.path(path))
        if self.problem.tree is None:  # the image's script brings the hidden tests itself
            return apply_patch(sandbox, patch)
        if complaint := patched.apply(patch, of_row=of_row):
            return complaint
        patched.apply(
            self.problem.row.test_patch, of_row=True
        )  # as in the official script, a failure stops nothing
        sandbox.put(self.start.tree, sandbox.workdir)
        patched.put(sandbox)
        return None

    def _test_command(self, sandbox: Sandbox, replaced: Mapping[str, str]) -> Command:
        last_step = "".join(
            f"printf %s {shlex.quote(text)} >{shlex.quote(f'{sandbox.workdir}/{path}')}\n"
            for path, text in replaced.items()
        )
        script = self.problem.script.text(last_step and f"{{ set +x; }} 2>/dev/null\n{last_step}")
        return Command(
            [
                "bash",
                "-c",
                'eval "$(cat)"',
            ],  # so no file holds the script, and the tests' stdin is at its end
            self.timeout_s,
            env=self.problem.test_env,
            user=self.problem.test_user,
            stdin=to_bytes(script),
            merge_stderr=True,
            output_limit=LOG_LIMIT,
        )


def _fault(done: Completed, log: str, report: LogReport) -> str | None:
    if report.resolved:
        return None
    if done.timed_out:
        return "tests_timed_out"
    if done.out_of_memory or "137" in (exit_code(log), str(done.exit_code)):
        return "out_of_memory"
    if _DOWNLOAD_FAILED.search(log):
        return "download_failed"
    if report.statuses:
        return None
    return "no_test_program" if {exit_code(log), str(done.exit_code)} & {"126", "127"} else "no_test_results"
