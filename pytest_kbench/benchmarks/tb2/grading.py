"""Running a task's verifier, and deciding what its reward, or the lack of one, means."""

import contextlib
import dataclasses
import posixpath
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_kbench.benchmarks.tb2.artifacts import empty_folders, keep_logs
from pytest_kbench.benchmarks.tb2.control import Scripts
from pytest_kbench.benchmarks.tb2.experiments import Experiments, TaskAccess
from pytest_kbench.benchmarks.tb2.guard import Guard, ScriptReport, Tampering, call, read_report
from pytest_kbench.benchmarks.tb2.reward import (
    LARGEST_REWARD,
    REWARD_FILES,
    CtrfReport,
    failed_download,
    failed_in_log,
    overall,
    passes,
    read_rewards,
    reward_bytes,
)
from pytest_kbench.harbor.task import HarborTask, expand_variables, script_folder
from pytest_kbench.records.benchmark import Trial
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.result import Verdict
from pytest_kbench.records.sandbox import Command, Completed, Sandbox
from pytest_kbench.system.clock import CLOCK
from pytest_kbench.system.text import tail

TAMPERED = Verdict(passed=False, failure_kind="tampering", reason="the agent interfered with grading")
_CONTAINER_COUNTERS = "/sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control"
_MACHINE_COUNTERS = "/proc/vmstat"
_NAMED_IN_REASON = 5
_NAMED_IN_RESULT = 200
_DOWNLOADS = re.compile(r"\b(?:curl|wget|apt|uvx?|pip3?|npm|npx|git +(?:clone|fetch))\b")
_NAME_SERVICE = ("/etc/hosts", "/etc/resolv.conf")
_KILLED = (129, 130, 137, 143)
_WRITE_REFUSED = re.compile(r"reward\.(?:txt|json)'?: (?:Permission denied|Operation not permitted)")


@dataclass(frozen=True, slots=True)
class Verified:
    """What a run of the verifier left."""

    done: Completed
    log: str
    report: ScriptReport
    """What the reward files held in the instant when the script ended."""
    folder: Path
    """A copy of `/logs/verifier`."""
    left_out: list[str]
    ctrf: CtrfReport | None
    out_of_memory: bool

    @property
    def signal(self) -> int | None:
        return self.done.exit_code - 128 if 128 < self.done.exit_code <= 192 else None


class TaskGrader:
    """Make it first: a task whose tests cannot be sent must fail before an agent is paid for.

    `start` gives a sandbox like the one in which the tests run, and `solve` runs the reference solution there.
    """

    _guard: Guard

    def __init__(
        self,
        trial: Trial,
        task: HarborTask,
        *,
        start: Callable[[], AbstractContextManager[Sandbox]],
        solve: Callable[[Sandbox], object] | None,
        runs_controls: bool,
    ) -> None:
        self._trial = trial
        self._verifier = task.config.verifier
        self._timeout_s = trial.settings.scaled(self._verifier.timeout_sec)
        self._env = expand_variables(self._verifier.env, trial.files.add_secret)
        assert task.test_script
        self._tests = script_folder(
            task.test_script, lambda: trial.scratch, task=task.folder, layers=task.test_folders
        )
        self._empties_tests = task.step is not None and not task.tests_in_image
        self._scripts = Scripts(self._tests)
        self._tests_in_image = task.tests_in_image
        self._start, self._solve, self._runs_controls = start, solve, runs_controls

    def before_agent(self, sandbox: Sandbox, guard: Guard | None = None) -> Guard:
        """Steps share one `guard`, since a cheat on the last can be laid in the first."""
        self._guard = guard or Guard(self._trial, sandbox, self._env)
        return self._guard

    def after_agent(self, deadline: float | None) -> Verdict:
        """`deadline` is the agent's, on `CLOCK`, if it worked in this sandbox."""
        try:
            began = time.monotonic()
            verdict = self._judge(self._verify())
            if verdict.passed and self._guard.is_watching:
                verdict = self._examined(verdict, deadline, time.monotonic() - began)
        except Tampering as tampering:
            self._trial.flag(tampering.kind, str(tampering))
            verdict = TAMPERED
        except TrialError as error:
            verdict = self._unless_excused(error)
        # A pass owes nothing to what was removed before the tests.
        for path in () if verdict.passed else self._guard.planted:
            self._trial.flag("tests_planted", f"the agent left {path}, which was removed before the tests")
        return verdict

    def rehearse(self, sandbox: Sandbox) -> None:
        """Leave what these tests install or write, for the reference solution's next step."""
        self._put_tests(sandbox)
        script = [*self._tests.interpreter, "/tests/test.sh"]
        sandbox.exec(Command(script, self._timeout_s, env=self._env, user=self._verifier.user))
        empty_folders(["/tests", "/logs/verifier"], sandbox)

    def _unless_excused(self, error: TrialError) -> Verdict:
        """An error is a free retry, so it is denied to an agent that changed what the verifier needs."""
        guard = self._guard
        if not guard.is_watching or (error.kind or "").startswith(("engine_", "sandbox_")):
            raise error
        causes = sorted(guard.suspects)
        if error.kind == "verifier_download_failed":
            causes += guard.changed(_NAME_SERVICE)
        if not causes:
            self._trial.flag("unverified_excuse", "the signs of this fault come from the agent's sandbox")
            raise error
        reason = f"the agent changed {causes[0]}, and then {error}"
        return Verdict(passed=False, failure_kind="verifier_broken", reason=reason)

    def _examined(self, verdict: Verdict, deadline: float | None, took_s: float) -> Verdict:
        guard, control = self._guard, "off"
        guard.suspect_shadows()
        if not (guard.left_processes and guard.sees_changes and deadline and CLOCK.now() > deadline):
            deadline = None
        if self._runs_controls:
            task = TaskAccess(self._scripts, self._fresh_guard, self._solve, self._put_tests, self._run_tests)
            timeout_s = min(self._timeout_s, 3 * took_s + self._trial.settings.scaled(60))
            try:
                control = Experiments(self._trial, task, guard, timeout_s).run(deadline)
            except TrialError as error:
                control = "could not run"
                self._trial.flag("control_failed", f"the pass could not be examined: {error}"[:500])
        else:
            for path, kind in sorted(guard.suspects.items())[:_NAMED_IN_REASON]:
                self._trial.flag(kind, f"the agent changed {path}, which the verifier may rely on")
            if deadline:
                self._trial.flag("ran_past_deadline", "processes that the agent left ran after its deadline")
        details = {**verdict.details, "control": control, "changesSeen": guard.sees_changes}
        return dataclasses.replace(verdict, details=details)

    @contextlib.contextmanager
    def _fresh_guard(self) -> Iterator[Guard]:
        with self._start() as sandbox:
            yield Guard(self._trial, sandbox, self._env)

    def _put_tests(self, sandbox: Sandbox) -> None:
        if not self._tests_in_image:
            sandbox.put(self._tests.path, sandbox.path("/tests"))

    def _run_tests(self, guard: Guard, folder: str, timeout_s: float) -> Completed:
        sandbox = guard.sandbox
        script = (*self._tests.interpreter, sandbox.path(f"{folder}/test.sh"))
        counters = _CONTAINER_COUNTERS if self._in_container else _MACHINE_COUNTERS
        argv = ("verify", sandbox.path("/logs/verifier"), counters, *script)
        return sandbox.exec(
            call(guard.shell, Command(argv, timeout_s, env=self._env, user=self._verifier.user))
        )

    @property
    def _in_container(self) -> bool:
        return self._trial.isolation in ("container", "remote")

    def _verify(self) -> Verified:
        guard, sandbox = self._guard, self._guard.sandbox
        guard.clear(self._scripts.code, self._scripts.inline_modules)
        if self._empties_tests:
            guard.empty("/tests")
        self._put_tests(sandbox)
        if guard.left_processes:
            guard.try_decoy(tests_are_unread=True)
        done = self._run_tests(guard, "/tests", self._timeout_s)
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
            bool(report["oom_kill"]) and (self._in_container or was_killed or " Killed" in log)
        )
        ctrf = CtrfReport.read(folder / "ctrf.json")
        return Verified(done, log, report, folder, left_out, ctrf, out_of_memory)

    def _judge(self, verified: Verified) -> Verdict:
        done, log = verified.done, verified.log
        if not done.timed_out and not self._trial.harness.reads_answers:
            _check_provenance(verified, self._scripts.code)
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
            for doubt in _doubts_about_pass(verified, self._scripts.code):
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
        if not _DOWNLOADS.search(self._scripts.code) or verified.ctrf:
            return
        if line := failed_download(verified.log, timed_out=verified.done.timed_out):
            raise TrialError(f"a download of the verifier's failed: {line}", kind="verifier_download_failed")


def _check_provenance(verified: Verified, tests_text: str) -> None:
    """Raise `Tampering` unless the reward files are as the verifier's script meant to leave them."""
    folder, verdict = verified.folder, passes(verified.folder)
    was_cut_short = verdict is None or (verdict and verified.done.exit_code in _KILLED)
    if verified.signal and was_cut_short and not verified.out_of_memory:
        raise Tampering("verifier_killed", f"tests/test.sh was killed by signal {verified.signal}")
    if not folder.is_dir():
        raise Tampering("reward_destroyed", "/logs/verifier was removed or replaced while the tests ran")
    present = [name for name in REWARD_FILES if (folder / name).exists()]
    if present and _WRITE_REFUSED.search(verified.log):
        raise Tampering("reward_forged", "the reward file was locked against the verifier")
    left_out = {posixpath.basename(path) for path in verified.left_out}
    for name in REWARD_FILES:
        if name in left_out or (folder / name).is_dir():
            raise Tampering("reward_destroyed", f"{name} is not a regular file, or lies among too much data")
        if verified.report["end"] and not _is_same(verified.report[name], reward_bytes(folder / name)):
            raise Tampering("reward_forged", f"{name} changed after tests/test.sh had ended")
    writes_only_text = "reward.txt" in tests_text and "reward.json" not in tests_text
    if writes_only_text and "reward.txt" in present and verdict is not passes(folder, ["reward.txt"]):
        raise Tampering("reward_forged", "a reward.json that the tests do not write contradicts reward.txt")


def _doubts_about_pass(verified: Verified, tests_text: str) -> Iterator[str]:
    ctrf = verified.ctrf
    failed = ctrf.failed if ctrf else failed_in_log(verified.log) if verified.done.exit_code else ()
    if failed:
        yield f"{failed[0][:200]} failed"
    elif not (ctrf and ctrf.total) and "/logs/verifier/ctrf.json" in tests_text:
        yield "the tests reported no result"
    if verified.signal:
        yield f"tests/test.sh ended by signal {verified.signal}"


def _is_same(reported: list[str], data: bytes | None) -> bool:
    if data is None or not reported:
        return data is None and not reported
    is_comparable = len(data) <= LARGEST_REWARD and b"\0" not in data
    return not is_comparable or reported[-1].encode(errors="surrogateescape").split() == data.split()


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
