"""One sitting of the exam. Each step is saved as it ends, so that a killed run can take it up again."""

import contextlib
import json
import time
from collections import deque
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from pytest_kbench.benchmarks.sae.api import ExamApi, ExamError
from pytest_kbench.benchmarks.sae.credentials import read_credentials, register
from pytest_kbench.benchmarks.sae.options import SaeOptions
from pytest_kbench.records.benchmark import Trial
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.harness import Mode, Task, Turn
from pytest_kbench.records.outcome import Outcome
from pytest_kbench.records.result import Verdict
from pytest_kbench.records.sandbox import SandboxSpec
from pytest_kbench.system.files import write_json

REHEARSAL = {"id": "0", "text": "This is a sound check before the exam. Reply with the word ready."}


class Candidate:
    """Each question gets a fresh agent: a chat with no tools, or an empty sandbox."""

    def __init__(self, trial: Trial, mode: Mode, key: Mapping[str, str]) -> None:
        self._trial = trial
        self._mode = mode
        self._key = key

    def ask(self, question: Mapping[str, Any], timeout_s: float) -> Outcome:
        prompt = _prompt(question)
        known = self._key.get(str(question["id"]))
        solve = None if known is None else lambda: Outcome(final_text=known)
        if self._mode == "session":
            messages = [{"role": "user", "content": prompt}]
            return self._trial.step_agent(Turn(messages=messages, timeout_s=timeout_s, solve=solve))
        with self._trial.agent_sandbox(SandboxSpec()):
            return self._trial.run_agent(Task(instruction=prompt, timeout_s=timeout_s, solve=solve))


def _prompt(question: Mapping[str, Any]) -> str:
    options = "".join(f"\n- {option}" for option in question.get("options") or ())
    return (
        f"Exam question {question['id']}:\n\n{question.get('text', '')}"
        + (f"\n\nOptions:{options}" if options else "")
        + "\n\nGive the final answer alone, in exactly the format that the question asks for: "
        "no explanation and no code fence."
    )


ATTEMPTS_ALLOWED = 3
_USUAL_LIMIT_MINUTES = 30
_TRIES_OF_A_QUESTION = 3
_LONGEST_MARGIN_S = 90
"""Kept free before the deadline for submitting, retries included."""
_LONGEST_ANSWER = 20_000
_LONGEST_WAIT_FOR_MARKS_S = 300
_FINAL = ("COMPLETED", "TIMED_OUT", "FAILED")


class Sitting:
    def __init__(
        self, trial: Trial, options: SaeOptions, api: ExamApi, candidate: Candidate, *, is_sample: bool
    ) -> None:
        self._is_sample = is_sample
        self._trial = trial
        self._options = options
        self._api = api
        self._candidate = candidate
        self._folder = trial.run_dir / "artifacts" / "sae"
        self._agent_id = ""
        self._facts: dict[str, Any] = {}

    def sit(self) -> Verdict:
        # The sample's server did not outlive an earlier try, so that one cannot be taken up.
        for file in self._folder.glob("*.json" if self._is_sample else "benchmark_error.json"):
            file.unlink()
        try:
            return self._sit()
        except TrialError as error:
            self._save("benchmark_error", {"failureKind": error.kind, "message": str(error)})
            error.details = {"error": str(error), "failureKind": error.kind, **self._facts}
            raise

    def _sit(self) -> Verdict:
        credentials = read_credentials(self._options)
        if credentials:
            self._sign_in(credentials.agent_id, credentials.token)
        start = self._load("start_submission") or self._start()
        if not self._agent_id:
            raise ExamError("this run's exam has begun, and its two credential files are gone. Restore them.")
        submission_id = self._facts["submissionId"] = str(start["submissionId"])
        if not (final := self._load("submit_answers")):
            minutes = float(start.get("timeLimitMinutes") or _USUAL_LIMIT_MINUTES)
            limit_s = min(minutes * 60, self._options.timeout_ms / 1000)
            end = self._load("clock")["startedAtEpochS"] + limit_s
            answers = self._answers(start["questions"], end - min(_LONGEST_MARGIN_S, limit_s / 4))
            final = self._submit(submission_id, answers, end)
            self._save("submit_answers", final)
        give_up = time.monotonic() + min(_LONGEST_WAIT_FOR_MARKS_S, self._options.timeout_ms / 1000)
        while not _status(final).endswith(_FINAL):
            if time.monotonic() > give_up:
                raise ExamError(
                    "the answers are submitted, and Kaggle has not marked them yet. Resume later."
                )
            time.sleep(self._options.poll_interval_ms / 1000)
            final = {**final, **self._api.result(submission_id)}  # only the submit reply has certificateId
        self._save("final_submission", final)
        with contextlib.suppress(ExamError):  # the exam is graded whatever the profile says
            self._save("agent_profile", self._api.history(self._agent_id))
        return self._verdict(final)

    def _sign_in(self, agent_id: str, token: str) -> None:
        self._agent_id, self._api.token = agent_id, token
        self._trial.files.add_secret(token)
        self._facts["agentId"] = agent_id
        if not self._is_sample:
            self._facts["profileUrl"] = f"https://www.kaggle.com/experimental/sae/{agent_id}"

    def _rehearse(self) -> None:
        rehearsal = self._candidate.ask(REHEARSAL, self._trial.agent_timeout(300))
        if rehearsal.status != "ok" or not (rehearsal.final_text or "").strip():
            why = rehearsal.error.message if rehearsal.error else "its answer was blank"
            raise TrialError(
                f"the exam was not started, because {self._trial.harness.name} failed a sound check: {why}",
                kind="harness_not_ready",
            )

    def _start(self) -> dict[str, Any]:
        """All that can fail comes before the one call that spends an attempt."""
        if not self._is_sample:
            self._rehearse()
        if not self._agent_id:
            name = self._trial.harness.id or self._trial.harness.name
            credentials, reply = register(self._api, self._options, name, self._trial.model or name)
            self._sign_in(credentials.agent_id, credentials.token)
            self._save("registration", reply)
        submissions = self._api.history(self._agent_id).get("submissions") or ()
        used = len(submissions)
        if used > (self._load("clock") or {}).get("attemptsUsed", used):
            raise ExamError(
                "this run started an exam and never received its questions, which Kaggle sends only once. "
                "A new run would spend another attempt."
            )
        if running := next(filter(_is_running, submissions), None):
            raise ExamError(
                f"this agent's exam of {running['startedAt']} is still open, and a new one would spend another "
                "attempt. Finish it with --kbench-resume=DIR, or wait until its time is up."
            )
        if used >= ATTEMPTS_ALLOWED:
            raise ExamError(f"{used} of {ATTEMPTS_ALLOWED} submissions made", 412)
        self._save("clock", {"attemptsUsed": used, "startedAtEpochS": time.time()})
        start = self._api.start()
        self._save("start_submission", start)
        self._save("questions", start["questions"])
        return start

    def _answers(self, questions: list[dict[str, Any]], deadline: float) -> dict[str, str]:
        answers: dict[str, str] = (self._load("answers") or {}).get("answers", {})
        waiting = deque((question, 1) for question in questions if str(question["id"]) not in answers)
        failures = {}
        while waiting and (left_s := deadline - time.time()) > 0:
            # Twice its share, so that one hung question leaves time for the others.
            timeout_s = min(2 * left_s / (len(waiting) + 1), self._trial.agent_timeout(1800))
            question, tries = waiting.popleft()
            id = str(question["id"])
            try:
                outcome = self._candidate.ask(question, timeout_s)
            except Exception as error:  # what has been answered must still be submitted
                failures[id] = f"question {id}: {error}"
                if tries < _TRIES_OF_A_QUESTION:
                    waiting.append((question, tries + 1))
                continue
            failures.pop(id, None)
            if outcome.status == "ok":
                answer = self._trial.files.redact((outcome.final_text or "").strip())[:_LONGEST_ANSWER]
                answers[id] = answer.encode(errors="replace").decode()
                self._save("answers", {"answers": answers})
        if failures:
            first = next(iter(failures.values()))
            detail = f"{len(failures)} questions went unanswered through no fault of the agent; {first}"
            self._trial.flag("unanswered_by_error", detail)
        self._facts["answered"] = sum(map(bool, answers.values()))
        answers = {str(question["id"]): answers.get(str(question["id"]), "") for question in questions}
        self._save("answers", {"answers": answers})
        return answers

    def _submit(self, submission_id: str, answers: dict[str, str], end: float) -> dict[str, Any]:
        while True:
            try:
                return self._api.submit(submission_id, answers)
            except ExamError as error:
                if error.http_status == 404:
                    raise
                # A refusal may mean that the answers were late, or that an earlier try got through.
                with contextlib.suppress(ExamError):
                    if _status(known := self._api.result(submission_id)).endswith(_FINAL):
                        return known
                if not error.may_pass or time.time() > end:
                    raise

    def _verdict(self, final: dict[str, Any]) -> Verdict:
        self._facts["status"] = _status(final)
        if _status(final).endswith("TIMED_OUT"):
            raise TrialError(
                "the exam timed out before the answers arrived", status="timeout", kind="timed_out"
            )
        if not _status(final).endswith("COMPLETED"):
            raise ExamError(f"Kaggle ended the exam as {_status(final)}")
        # The replies are protobuf as JSON, which leaves out 0 and false.
        marks = {"score": 0, "maxScore": 0, "percentage": 0, "passed": False, "certificateId": None}
        marks = {key: value for key, absent in marks.items() if (value := final.get(key, absent)) is not None}
        return Verdict(
            passed=marks["passed"] is True,
            reason=""
            if marks["passed"]
            else f"scored {marks['score']} of {marks['maxScore']}, below the pass mark",
            failure_kind=None if marks["passed"] else "below_pass_mark",
            details={**self._facts, **marks},
        )

    def _file(self, name: str) -> Path:
        return self._folder / f"{name}.json"

    def _load(self, name: str) -> Any:
        return json.loads(self._file(name).read_bytes()) if self._file(name).exists() else None

    def _save(self, name: str, value: object) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        write_json(self._file(name), json.loads(self._trial.files.redact(json.dumps(value))))


def _status(submission: dict[str, Any]) -> str:
    return str(submission.get("status", ""))


def _is_running(submission: dict[str, Any]) -> bool:
    """By its age too: one that nobody came back to may stay `STARTED`."""
    try:
        age_s = time.time() - datetime.fromisoformat(submission["startedAt"]).timestamp()
    except (KeyError, TypeError, ValueError):
        return False
    return _status(submission).endswith("STARTED") and age_s < _USUAL_LIMIT_MINUTES * 60
