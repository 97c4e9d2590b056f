"""Checks of a text, which is the agent's output or one of its files."""

import re
import unicodedata

from pytest_kbench.checks.bounded import bounded
from pytest_kbench.checks.shape import Misshapen
from pytest_kbench.checks.work import Finding, Params


def contains(text: str, params: Params) -> Finding:
    value = params["value"]
    exact = params.get("case_sensitive", False)
    if _comparable(value, exact) in _comparable(text, exact):
        return True, f"found {excerpt(value)}"
    return False, f"{excerpt(value)} is not in {excerpt(text)}"


def equals(text: str, params: Params) -> Finding:
    """White space around either side does not count: programs end their output with a newline."""
    value = params["value"].strip()
    exact = params.get("case_sensitive", True)
    if _comparable(value, exact) == _comparable(text.strip(), exact):
        return True, f"is {excerpt(value)}"
    return False, f"expected {excerpt(value)}, got {excerpt(text.strip())}"


def matches(text: str, params: Params) -> Finding:
    pattern = params["pattern"]
    if bounded(_search, pattern, text.replace("\r\n", "\n")):
        return True, f"matched /{pattern}/"
    return False, f"/{pattern}/ does not match {excerpt(text)}"


def validate_pattern(params: Params) -> None:
    try:
        re.compile(params["pattern"])
    except (re.error, OverflowError, RecursionError) as error:
        problem = (
            f"not a regular expression: {error}. Put a backslash before a character that is meant as it is."
        )
        raise Misshapen(("pattern",), problem) from error


def excerpt(text: str, most: int = 200) -> str:
    return repr(text if len(text) <= most else f"{text[: most // 2]}…{text[-most // 2 :]}")


def _search(pattern: str, text: str) -> bool:
    return re.search(pattern, text) is not None


def _comparable(text: str, case_sensitive: bool) -> str:
    text = unicodedata.normalize("NFC", text.replace("\r\n", "\n"))
    return text if case_sensitive else text.casefold()
