"""Our exceptions. An agent that fails its task is a result, never one of these."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from pytest_kbench.records.status import Status

if TYPE_CHECKING:
    from pydantic import ValidationError


class KbenchError(Exception):
    """Its message is complete: users see it without a traceback."""


class UsageError(KbenchError):
    """Bad input. The message names the value, where it came from and what would be accepted."""


class MissingKey(UsageError):
    """A model cannot be called for want of a key."""


class TrialError(KbenchError):
    """Ends one trial, ungraded, with `status`. `kind` becomes `failureKind`, `details` `benchmarkResult`."""

    def __init__(
        self,
        message: str,
        *,
        status: Status = "infra_error",
        kind: str | None = None,
        details: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.details = details or {}
        self.status: Status = status
        self.kind = kind


class NotStarted(KbenchError):
    """The run must stop, for instance at its cost cap. The trial stays missing, for resume."""


def choices(value: str, known: Iterable[str], *, most: int = 12) -> str:
    """The end of a message about an unknown `value`: the nearest match, then what is accepted."""
    import difflib

    names = list(known)
    by_folded = {name.casefold(): name for name in names}
    near = difflib.get_close_matches(value.casefold(), by_folded, n=1)
    hint = f"Did you mean {by_folded[near[0]]!r}? " if near else ""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return f"{hint}Choose from: {', '.join(names[:most]) or '(nothing)'}{more}."


def field_problems(error: "ValidationError") -> str:
    return "; ".join(each_field_problem(error))


def each_field_problem(error: "ValidationError") -> list[str]:
    """A validation error as `field: what is wrong`, without the values, which may be secret."""
    problems = []
    for problem in error.errors(include_url=False, include_input=False):
        field = ".".join(str(part) for part in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ")
        problems.append(f"{field}: {message}" if field else message)
    return problems
