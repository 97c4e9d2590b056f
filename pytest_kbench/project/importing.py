"""`kbench import`: production traces and chats as scenarios, with no model."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_kbench.checks.rubric import READY_RUBRICS, named_file
from pytest_kbench.project.evaluation import scenarios_in, validated
from pytest_kbench.project.generation import Proposal, refuse_as_argument, scenario_target
from pytest_kbench.project.trace_files import Omissions, RecordedCase, has_mask, recorded_cases
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.sandbox import LONGEST_ARGUMENT

ALREADY_THERE = "as already imported"


@dataclass
class Imported(Proposal):
    omissions: Omissions = field(default_factory=Omissions)
    masked: int = 0
    """How many of the files had a secret."""
    weak: int = 0
    """How many check only that the agent answers."""
    command: Sequence[str] = ()


def import_cases(
    files: Sequence[Path],
    *,
    target: Path | None,
    command: list[str] | None,
    stdin: bool,
    judge: str | None,
    limit: int,
) -> Imported:
    """At most `limit` new scenarios. Without `command` they take the project's, if it has just one."""
    target = scenario_target(target)
    existing = scenarios_in(target)
    if judge and judge not in READY_RUBRICS:
        try:
            named_file(target.absolute().parent / "judges", judge)
        except UsageError as error:
            raise UsageError(f"--judge: {error} The ready rubrics are {', '.join(READY_RUBRICS)}.") from None
    used = {(tuple(one.run_command), one.stdin) for one in existing.values() if one.run_command}
    if not command and len(used) == 1:
        ((words, used_stdin),) = used
        command, stdin = list(words), stdin or used_stdin
    taken = {name.rpartition("-")[2] for name in (*existing, *(file.stem for file in target.glob("*")))}
    imported = Imported(command=command or ())
    for case in recorded_cases(files, imported.omissions):
        if case.digest in taken:
            imported.omissions.add(ALREADY_THERE, case.source)
        elif len(imported.files) == limit:
            imported.omissions.add(f"past --limit={limit}", case.source)
        else:
            scenario = _scenario(case, judge) | _given(run_command=command, stdin=stdin)
            try:
                if not stdin:
                    _refuse_without_stdin(case, command or [""])
                text = validated(scenario, target)
            except UsageError as error:
                reason = re.sub(r"^.*?[.]yaml(:[0-9]+)?:? ", "", str(error))
                imported.omissions.add(f"because {reason}", case.source)
                continue
            imported.files[target / f"{scenario['id']}.yaml"] = text
            imported.masked += has_mask(case)
            imported.weak += len(scenario["checks"]) == 1 and "judge" not in scenario
    return imported


def _refuse_without_stdin(case: RecordedCase, command: Sequence[str]) -> None:
    request = "" if case.history else case.input
    try:
        refuse_as_argument(request, command)
    except UsageError as error:
        raise UsageError(f"{error} Pass --stdin.") from None
    if any(command) and ("\0" in request or len(request.encode()) > LONGEST_ARGUMENT):
        raise UsageError("its input is over 128 KiB or holds a NUL character. Pass --stdin.")


def _scenario(case: RecordedCase, judge: str | None) -> dict[str, Any]:
    """What a failed agent did is no standard to hold the next one to."""
    plain = unicodedata.normalize("NFKD", case.input[:200]).encode("ascii", "ignore").decode()
    words = "-".join(re.findall(r"[a-z0-9]+", plain.lower())[:6])[:40].rstrip("-")
    tools = [] if case.failed else list(dict.fromkeys(call.name for call in case.calls if call.name.strip()))
    answer = "" if case.failed else case.answer
    checks = [{"type": "output_matches", "params": {"pattern": r"\S"}, "description": "The agent answers."}]
    checks += [{"type": "tools_called", "params": {"tools": tools}}] * bool(tools)
    return _given(
        id=f"{words or 'case'}-{case.digest}",
        history=case.history,
        input=case.input,
        expected_outcome=answer,
        failure_pattern="The recorded run ended in an error." * case.failed,
        checks=checks,
        judge=judge if answer or judge != "matches_expected" else None,
        source="traces",
        trace_refs=[case.source],
    )


def _given(**keys: Any) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value}
