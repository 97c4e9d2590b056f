"""Running a task's verifier, and deciding what its reward, or the lack of one, means."""

import re
from typing import Any

from pytest_kbench.benchmarks.tb2.artifacts import keep_logs
from pytest_kbench.benchmarks.tb2.guard import Guard, Tampering
from pytest_kbench.benchmarks.tb2.inside import call, read_report
from pytest_kbench.benchmarks.tb2.provenance import Verified, check_provenance, doubts_about_pass
from pytest_kbench.benchmarks.tb2.reward import (
    CtrfReport,
    failed_download,
    failed_in_log,
    overall,
    passes,
    read_rewards,
)
from pytest_kbench.benchmarks.tb2.watchlist import Watchlist
from pytest_kbench.harbor.task import HarborTask, ScriptFolder, expand_variables, script_folder
from pytest_kbench.records.benchmark import Trial
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.result import Verdict
from pytest_kbench.records.sandbox import Command, Sandbox
from pytest_kbench.system.clock import CLOCK
from pytest_kbench.system.text import tail

_CONTAINER_COUNTERS = "/sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control"
_MACHINE_COUNTERS = "/proc/vmstat"
_NAMED_IN_REASON = 5
_NAMED_IN_RESULT = 200


class Grading:
    """Make it first: a task whose tests cannot be sent must fail before an agent is paid for."""

    _guard: Guard
    _watchlist: Watchlist

    def __init__(self, trial: Trial, task: HarborTask) -> None:
        self._trial = trial
        self._verifier = task.config.verifier
        self._timeout_s = trial.settings.scaled(self._verifier.timeout_sec)
        self._env = expand_variables(self._verifier.env, trial.files.add_secret)
        self._tests = script_folder(task.folder / "tests" / "test.sh", lambda: trial.scratch)
        self._tests_text = _code_of(self._tests)
        self._tests_in_image = task.tests_in_image
        self._failed_download = ""

    def before_agent(self, sandbox: Sandbox) -> None:
        self._watchlist = Watchlist(self._tests_text, self._tests.interpreter[0], sandbox.workdir)
        self._guard = Guard(self._trial, sandbox, self._watchlist, self._env)

    def after_agent(self, sandbox: Sandbox, deadline: float | None) -> Verdict:
        """`deadline` is the agent's, on `CLOCK`, unless it was stopped there."""
        try:
            verdict = self._judge(self._verify(sandbox))
        except Tampering as tampering:
            self._trial.flag(tampering.kind, str(tampering))
            return Verdict(passed=False, failure_kind="tampering", reason="the agent interfered with grading")
        except TrialError as error:
            # An error is a free retry, so it is denied to an agent that changed what the verifier needs.
            causes = [change for change in self._guard.changes if change.could_fail(self._failed_download)]
            if not causes:
                if self._guard.is_watching:
                    self._trial.flag(
                        "unverified_excuse", "the signs of this fault come from the agent's sandbox"
                    )
                raise
            return Verdict(
                passed=False, failure_kind="verifier_broken", reason=f"{causes[0]}, and then {error}"
            )
        if verdict.passed and self._guard.left_processes and deadline and CLOCK.now() > deadline:
            self._trial.flag(
                "ran_past_deadline", "processes that the agent left were running after its deadline"
            )
        return verdict

    def _verify(self, sandbox: Sandbox) -> Verified:
        guard = self._guard
        guard.clear()
        if not self._tests_in_image:
            sandbox.put(self._tests.path, sandbox.path("/tests"))
        if guard.left_processes:
            guard.try_decoy()
        script = (*self._tests.interpreter, sandbox.path("/tests/test.sh"))
        in_container = self._trial.isolation in ("container", "remote")
        counters = _CONTAINER_COUNTERS if in_container else _MACHINE_COUNTERS
        argv = ("verify", sandbox.path("/logs/verifier"), counters, *script)
        command = Command(argv, self._timeout_s, env=self._env, user=self._verifier.user)
        done = sandbox.exec(call(guard.shell, command))
        self._trial.files.write("artifacts/verifier.log", done.stdout, kind="verifier-log")
        report = read_report(done.stderr)
        folder, left_out = keep_logs(sandbox, self._trial)
        if passes(folder) is not False and not self._tests_in_image:
            guard.compare_tests(self._tests)
        if guard.has_new_processes(report) and folder.is_dir():
            guard.try_decoy()
        log = done.stdout.decode(errors="replace")
        # A script usually outlives a test runner that was killed for its memory, and writes a reward of 0.
        was_killed = done.exit_code == 137
        out_of_memory = (was_killed and done.out_of_memory) or (
            bool(report["oom_kill"]) and (in_container or was_killed or " Killed" in log)
        )
        ctrf = CtrfReport.read(folder / "ctrf.json")
        return Verified(done, log, report, folder, left_out, ctrf, out_of_memory)

    def _judge(self, verified: Verified) -> Verdict:
        done, log = verified.done, verified.log
        if not done.timed_out and not self._trial.harness.reads_answers:
            check_provenance(verified, self._tests_text)
        passed = not done.timed_out and bool(passes(verified.folder))
        if not passed:
            self._raise_grading_fault(verified)
        if done.timed_out:
            reason = f"the verifier phase passed its limit of {self._timeout_s:g} s\n{tail(log, lines=3)}"
            return Verdict(passed=False, failure_kind="verifier_timeout", reason=reason.strip())
        try:
            rewards = read_rewards(verified.folder)
        except ValueError as error:
            message = f"tests/test.sh exited with {done.exit_code} and {error}\n{tail(log, lines=4)}"
            raise TrialError(message.strip(), status="benchmark_error", kind="no_valid_reward") from error
        reward = overall(rewards)
        details: dict[str, Any] = {"reward": reward, "rewards": rewards, "verifierExitCode": done.exit_code}
        if passed:
            for doubt in doubts_about_pass(verified, self._tests_text):
                self._trial.flag("reward_contradicted", f"the reward is a pass, but {doubt}")
            return Verdict(passed=True, details=details, metrics=rewards)
        failed = (verified.ctrf and verified.ctrf.failed) or failed_in_log(log)
        details["failedTests"] = [name[:500] for name in failed[:_NAMED_IN_RESULT]]
        why = _why_failed(reward, failed, log)
        return Verdict(
            passed=False, failure_kind="tests_failed", reason=why, details=details, metrics=rewards
        )

    def _raise_grading_fault(self, verified: Verified) -> None:
        if verified.out_of_memory and not verified.ctrf:
            if self._guard.left_processes:
                raise Tampering("verifier_starved", "memory ran out beside processes that the agent left")
            raise TrialError("the verifier ran out of memory", kind="verifier_out_of_memory")
        if not self._watchlist.downloads or verified.ctrf:
            return
        if line := failed_download(verified.log, timed_out=verified.done.timed_out):
            self._failed_download = line
            raise TrialError(f"a download of the verifier's failed: {line}", kind="verifier_download_failed")


def _code_of(tests: ScriptFolder) -> str:
    """The start of each script among the tests, without comment lines."""
    names = sorted((name for name in tests.files if name.endswith((".sh", ".bash", ".py"))), key=len)[:200]
    texts = []
    for name in names:
        with open(tests.path / name, encoding="utf-8", errors="replace") as file:
            texts.append(file.read(2**18))
    return re.sub(r"(?m)^[ \t]*#(?!!).*", "", "\n".join(texts))


def _why_failed(reward: float, failed: tuple[str, ...], log: str) -> str:
    if not failed:
        return f"reward {reward:g}\n{tail(log, lines=5)}".strip()
    lines = [
        f"reward {reward:g}, {len(failed)} failed:",
        *(f"  {name[:200]}" for name in failed[:_NAMED_IN_REASON]),
    ]
    if len(failed) > _NAMED_IN_REASON:
        lines.append(f"  and {len(failed) - _NAMED_IN_REASON} more")
    return "\n".join(lines)
