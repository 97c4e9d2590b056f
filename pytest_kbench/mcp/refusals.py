"""How a tool or a resource says that it could not do its work."""

import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Literal

from pytest_kbench.project.evaluation import NoScenarios, UnknownScenario
from pytest_kbench.records.errors import KbenchError, UsageError

Code = Literal[
    "scenarios_missing",
    "scenario_not_found",
    "scenario_invalid",
    "run_not_found",
    "invalid_run_id",
    "no_judge_key",
    "path_escape",
    "unknown_format",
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
    "subprocess_failed": "Correct what the error names. `doctor` checks the set-up.",
    "internal": "Call `doctor`. The server's log has the traceback.",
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
    except NoScenarios as error:
        raise Refusal("scenarios_missing", str(error)) from error
    except UnknownScenario as error:
        raise Refusal("scenario_not_found", str(error)) from error
    except UsageError as error:
        raise Refusal(code, str(error)) from error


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
