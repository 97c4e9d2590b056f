"""How a tool or a resource says that it could not do its work."""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from pytest_kbench.benchmarks.scenarios.benchmark import InvalidScenario
from pytest_kbench.benchmarks.scenarios.scenario import read_scenario
from pytest_kbench.checks.rubric import yaml_files
from pytest_kbench.project.evaluation import (
    NoScenarios,
    UnknownScenario,
    default_folder,
    scenario_files,
    scenario_folder,
)
from pytest_kbench.records.errors import KbenchError, MissingKey, UsageError, choices
from pytest_kbench.runs.listing import find_runs
from pytest_kbench.runs.store import DEFAULT_RUNS, RunDirectory

Code = Literal[
    "scenarios_missing",
    "scenario_not_found",
    "scenario_invalid",
    "run_not_found",
    "invalid_run_id",
    "no_judge_key",
    "path_escape",
    "unknown_format",
    "traces_unreadable",
    "subprocess_failed",
    "internal",
]
Answer = dict[str, Any]
Tool = Callable[..., Awaitable[Answer]]

_HINTS: dict[Code, str] = {
    "scenarios_missing": "Call `init`, or write a scenario in evals/scenarios.",
    "scenario_not_found": "Read kbench://scenarios for the ids.",
    "scenario_invalid": "Correct the file at the line named, and call again.",
    "run_not_found": "Read kbench://runs for the ids, or call `eval` to make a run.",
    "invalid_run_id": "Pass an id from kbench://runs, not a path.",
    "no_judge_key": "Ask the user to put the key in the project's .env, or choose scenarios that have no judge.",
    "path_escape": "Use a path inside the project, with no link that leads out of it.",
    "unknown_format": "Use markdown, terminal, json or html.",
    "traces_unreadable": "Name files of OTLP JSON, or JSONL of OpenAI-style chats.",
    "subprocess_failed": "Correct what the error names. `doctor` checks the set-up.",
    "internal": "Call `doctor`. The server's log has the traceback.",
}
_OWN_CODES: dict[type[UsageError], Code] = {
    NoScenarios: "scenarios_missing",
    UnknownScenario: "scenario_not_found",
    InvalidScenario: "scenario_invalid",
    MissingKey: "no_judge_key",
}


class Refusal(KbenchError):
    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


@contextlib.contextmanager
def refusing_as(code: Code) -> Iterator[None]:
    """Give a code to the usage errors of a block."""
    try:
        yield
    except UsageError as error:
        raise Refusal(_OWN_CODES.get(type(error), code), str(error)) from error


def envelope(error: Exception) -> Answer:
    code = error.code if isinstance(error, Refusal) else "internal"
    if code == "internal":
        logging.getLogger(__name__).error("a request failed", exc_info=error)
    return {"error": encodable(str(error) or repr(error)), "code": code, "hint": _HINTS[code]}


def enveloped(tool: Tool) -> Tool:
    """A failure is an ordinary result, so that a client can act on its code."""

    @functools.wraps(tool)
    async def answer(**arguments: Any) -> Answer:
        try:
            result: Answer = encodable(await tool(**arguments))
        except Exception as error:
            return envelope(error)
        return result

    return answer


def encodable(value: Any) -> Any:
    """Results hold an agent's stray bytes as lone surrogates, which the SDK cannot send."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {encodable(key): encodable(inner) for key, inner in value.items()}
    return list(map(encodable, value)) if isinstance(value, list | tuple) else value


# The second part names one of the runs of a session.
_RUN_ID = re.compile(r"(?!\.)[\w.-]{1,200}(/(?!\.)[^/\0]{1,200})?")


def is_inside(path: str | Path) -> bool:
    return "\0" not in str(path) and Path(os.path.realpath(path)).is_relative_to(Path.cwd())


def inside(path: str | Path) -> Path:
    if not is_inside(path):
        raise Refusal("path_escape", f"{str(path)!r} leads outside the project, {Path.cwd()}.")
    return Path(path)


def wholly_inside(folder: str | Path) -> Path:
    """`folder`, if no link at any depth leads out of the project."""
    waiting, seen = [str(inside(folder))], set()
    while waiting:
        if (real := os.path.realpath(waiting.pop())) not in seen and os.path.isdir(real):
            seen.add(real)
            with os.scandir(real) as entries:
                for entry in entries:
                    if entry.is_symlink():
                        inside(entry.path)
                    waiting += [entry.path] if entry.is_dir() else []
    return Path(folder)


def scenarios_at(given: str | None) -> Path:
    """The scenarios' folder or file, once every file that they read is known to be inside."""
    path = inside(given or default_folder())
    with refusing_as("scenario_invalid"):
        path = scenario_folder(path if given else None)
        files = scenario_files(path)
    for file in map(inside, files):
        with contextlib.suppress(UsageError):  # the run reports the faults of all files at once
            scenario = read_scenario(file)
            inside(os.path.normpath(file.parent / (scenario.dataset or "")))
            if scenario.judge:
                judge_files(file.parent)
    return path


def judge_files(scenarios: Path) -> list[Path]:
    return list(map(inside, yaml_files(inside(scenarios.absolute().parent / "judges"))))


def runs_of(run_id: str | None) -> tuple[str, list[RunDirectory]]:
    """The id and the runs of a session in `.kbench/runs`, by default the latest."""
    home = inside(DEFAULT_RUNS).absolute()
    with refusing_as("run_not_found"):
        run_id = run_id or find_runs()[0].path.relative_to(home).parts[0]
        if not _RUN_ID.fullmatch(run_id):
            raise Refusal("invalid_run_id", f"{run_id[:200]!r} is not the id of a run.")
        if not inside(home / run_id).is_dir():
            known = sorted((path.name for path in home.glob("*")), reverse=True)
            raise UsageError(f"there is no run {run_id!r}. {choices(run_id, known, most=5)}")
        return run_id, find_runs(wholly_inside(home / run_id))
