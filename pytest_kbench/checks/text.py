"""Checks of a text, which is the agent's output or one of its files."""

import functools
import json
import pickle
import re
import signal
import subprocess
import sys
import threading
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

from pytest_kbench.checks.shape import Misshapen, Place
from pytest_kbench.checks.work import Finding, Params, Unknown, Work
from pytest_kbench.records.errors import choices

LIMIT_S = 2
T = TypeVar("T")

_CHILD = f"import {__name__} as module; module.serve()"


class _Expired(BaseException):
    """No `except Exception` inside the call may swallow it."""


def bounded(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, or `Unknown` at the limit. Both must be picklable."""
    if threading.current_thread() is not threading.main_thread():  # which alone gets signals
        return _in_child(function, args)
    # Processor time does not depend on the machine's load, and leaves SIGALRM to pytest-timeout.
    earlier = signal.signal(signal.SIGVTALRM, _expire)
    try:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, LIMIT_S)
            return function(*args)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except _Expired:
        raise Unknown(f"matching took more than {LIMIT_S} s. Avoid nested repeats such as (a+)+") from None
    finally:
        signal.signal(signal.SIGVTALRM, earlier)


def serve() -> None:
    """The child's side of `_in_child`."""
    function, args = pickle.load(sys.stdin.buffer)
    try:
        answer = bounded(function, *args)
    except Exception as error:
        answer = error
    pickle.dump(answer, sys.stdout.buffer)


def _in_child(function: Callable[..., T], args: tuple[Any, ...]) -> T:
    call = pickle.dumps((function, args))
    child = subprocess.run([sys.executable, "-P", "-c", _CHILD], input=call, capture_output=True, check=True)
    answer: T = pickle.loads(child.stdout)
    if isinstance(answer, Exception):
        raise answer
    return answer


def _expire(*_: object) -> None:
    raise _Expired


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


_OF_SCHEMAS = (
    "additionalItems additionalProperties allOf anyOf contains else if items not oneOf propertyNames then"
)
_OF_NAMED_SCHEMAS = "$defs definitions dependencies patternProperties properties"
_OF_VALUES = (
    "$comment $id $ref $schema const contentEncoding contentMediaType default deprecated description "
    "discriminator enum examples exclusiveMaximum exclusiveMinimum format id maxItems maxLength maxProperties "
    "maximum minItems minLength minProperties minimum multipleOf pattern readOnly required title type "
    "uniqueItems writeOnly"
)
_KEYWORDS = {word: group for group in (_OF_SCHEMAS, _OF_NAMED_SCHEMAS, _OF_VALUES) for word in group.split()}
"""Draft 7. A validator ignores all others, so that a misspelt or newer keyword would let anything pass."""


class _NoFetching(dict[str, Callable[[str], Any]]):
    """fastjsonschema downloads a `$ref` unless it has a handler for the URL's scheme. This has them all."""

    def __contains__(self, scheme: object) -> bool:
        return True

    def __missing__(self, scheme: str) -> NoReturn:
        raise ValueError("a $ref must point into the schema itself, such as #/$defs/name")


def json_schema(work: Work, params: Params) -> Finding:
    problem = bounded(_first_problem, json.dumps(params["schema"]), work.output)
    return problem is None, problem or "the output fits the schema"


def validate_schema(params: Params) -> None:
    for place, keyword in _keywords(params["schema"], ("schema",)):
        if keyword not in _KEYWORDS and not keyword.startswith("x-"):
            raise Misshapen(
                place, f"not a keyword of JSON Schema draft 7. {choices(keyword, _KEYWORDS, most=60)}"
            )
    try:
        _validator(json.dumps(params["schema"]))
    except Exception as error:  # a malformed schema fails anywhere in the code generator
        raise Misshapen(("schema",), f"not a usable JSON Schema: {error}.") from error


def _keywords(schema: Any, place: Place) -> Iterator[tuple[Place, str]]:
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            yield from _keywords(item, (*place, index))
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        yield (*place, keyword), keyword
        if _KEYWORDS.get(keyword) == _OF_SCHEMAS:
            yield from _keywords(value, (*place, keyword))
        elif _KEYWORDS.get(keyword) == _OF_NAMED_SCHEMAS and isinstance(value, dict):
            for name, item in value.items():
                yield from _keywords(item, (*place, keyword, name))


@functools.lru_cache(maxsize=256)
def _validator(schema: str) -> Any:
    import fastjsonschema

    return fastjsonschema.compile(json.loads(schema), handlers=_NoFetching(), use_default=False)


def _first_problem(schema: str, output: str) -> str | None:
    validate = _validator(schema)
    try:
        value = json.loads(output, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return f"the output is not JSON: {excerpt(output)}"
    try:
        validate(value)
    except ValueError as error:
        return str(error).replace("data", "output", 1)
    return None
