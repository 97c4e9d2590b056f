"""Running the hidden tests on one patch, in a fresh sandbox each time."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from pytest_kbench.benchmarks.swe.datasets import Problem, needs_swebench, swebench_report
from pytest_kbench.benchmarks.swe.logs import APPLY_FAILED, Report, exit_code, read_report
from pytest_kbench.benchmarks.swe.workspace import Snapshot, apply_patch
from pytest_kbench.records.benchmark import Trial
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.sandbox import Command, Completed, Sandbox
from pytest_kbench.system.patches import to_bytes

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


@dataclass(frozen=True, slots=True)
class Check:
    """One run of the tests."""

    log: str
    report: Report
    failing: Mapping[str, list[str]]
    """By list, every test that is not a success."""
    fault: str | None
    """A key of `FAULTS`."""

    @property
    def passed(self) -> bool:
        return self.report.resolved and not any(self.failing.values())


class Verifier:
    def __init__(self, trial: Trial, problem: Problem, start: Snapshot, timeout_s: float) -> None:
        self._trial = trial
        self._problem = problem
        self._start = start
        self._timeout_s = timeout_s

    def check(self, patch: str, name: str, replaced: Mapping[str, str] = {}) -> Check:
        """Store the log as `artifacts/<name>.log`. `replaced` files go over the hidden tests at the last moment."""
        problem, row = self._problem, self._problem.row
        mishap = None
        with self._trial.grader_sandbox(problem.spec) as sandbox:
            try:
                if complaint := self._lay_out(sandbox, patch):
                    mishap, done = "patch_failed", Completed(1, to_bytes(f"{APPLY_FAILED}\n{complaint}"))
                else:
                    done = sandbox.exec(self._test_command(sandbox, replaced))
            except (TrialError, RecursionError) as error:  # the patch can cause these too
                if getattr(error, "status", None) == "unsupported_capability":
                    raise
                mishap, done = "sandbox_lost", Completed(1, to_bytes(str(error)))
        log = done.stdout.decode(errors="replace")
        if done.timed_out:
            log += f"\n>>>>> Tests Timed Out after {self._timeout_s:g} s\n"
        self._trial.files.write(f"artifacts/{name}.log", log, kind="verifier-log")
        if needs_swebench(row):
            report = swebench_report(log, row, self._trial.scratch)
        else:
            report = read_report(log, row.parser, row.lists)
        failing = {}
        for listed, ids in row.lists.items():
            successes = set(report.tests.get(listed, {}).get("success", ()))
            failing[listed] = [id for id in ids if id not in successes]
        return Check(log, report, failing, mishap or _fault(done, log, report))

    def _lay_out(self, sandbox: Sandbox, patch: str) -> str | None:
        """Returns the complaint if `patch` does not apply."""
        for path, content in self._problem.test_files.items():
            sandbox.put(content, sandbox.path(path))
        if self._problem.tree is None:  # the image's script brings the hidden tests itself
            return apply_patch(sandbox, patch)
        self._start.reset()
        if complaint := self._start.apply(patch):
            return complaint
        self._start.apply(self._problem.row.test_patch)  # as in the official script, a failure stops nothing
        sandbox.put(self._start.tree, sandbox.workdir)
        return None

    def _test_command(self, sandbox: Sandbox, replaced: Mapping[str, str]) -> Command:
        last_step = "".join(
            f"printf %s {shlex.quote(text)} >{shlex.quote(f'{sandbox.workdir}/{path}')}\n"
            for path, text in replaced.items()
        )
        script = self._problem.script.text(last_step and f"{{ set +x; }} 2>/dev/null\n{last_step}")
        return Command(
            [
                "bash",
                "-c",
                'eval "$(cat)"',
            ],  # so no file holds the script, and the tests' stdin is at its end
            self._timeout_s,
            env=self._problem.test_env,
            user=self._problem.test_user,
            stdin=to_bytes(script),
            merge_stderr=True,
            output_limit=LOG_LIMIT,
        )


def _fault(done: Completed, log: str, report: Report) -> str | None:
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
