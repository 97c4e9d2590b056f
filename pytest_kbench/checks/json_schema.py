"""The check that the output is JSON of a given shape."""

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from pytest_kbench.checks.bounded import bounded
from pytest_kbench.checks.shape import Misshapen, Place
from pytest_kbench.checks.text import excerpt
from pytest_kbench.checks.work import Finding, Params, Work
from pytest_kbench.records.errors import choices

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
