"""Checking a value against the part of JSON Schema that scenario files use, with messages for people.

The schemas that this reads are the ones published for editors, so the two cannot disagree.
"""

import contextlib
import json
import math
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from pytest_kbench.records.errors import choices

Schema = Mapping[str, Any]
Place = tuple[str | int, ...]
"""The keys and list positions that lead to a value."""

TEXT: Schema = {"type": "string"}
WORDS: Schema = {"type": "string", "minLength": 1}
FLAG: Schema = {"type": "boolean"}
AMOUNT: Schema = {"type": "number", "minimum": 0}
COUNT: Schema = {"type": "integer", "minimum": 0}
SECONDS: Schema = {"type": "number", "exclusiveMinimum": 0}

_NAMES = {
    "string": "text",
    "number": "a number",
    "integer": "a whole number",
    "boolean": "true or false",
    "array": "a list",
    "object": "a mapping",
    "null": "nothing",
}


class Misshapen(Exception):
    """The value at `place` is wrong. Whoever read the file adds its name and the line."""

    def __init__(self, place: Place, problem: str) -> None:
        super().__init__(problem)
        self.place = place


def mapping(properties: Mapping[str, Schema], *required: str) -> dict[str, Any]:
    """A mapping with these keys and no others. A key that is not required may be null."""
    return {
        "type": "object",
        "properties": dict(properties),
        "required": list(required),
        "additionalProperties": False,
    }


def list_of(items: Schema, *, least: int = 0) -> dict[str, Any]:
    return {"type": "array", "items": items, **({"minItems": least} if least else {})}


def one_of(*words: str) -> dict[str, Any]:
    return {"type": "string", "enum": list(words)}


def types_of(schema: Schema) -> list[str]:
    """Empty where any type will do."""
    types = schema.get("type", [])
    return [types] if isinstance(types, str) else types


def without_nulls(value: Mapping[str, Any]) -> dict[str, Any]:
    return {key: item for key, item in value.items() if item is not None}


def check_shape(value: Any, schema: Schema, place: Place = ()) -> None:
    """Raise `Misshapen` at the first fault."""
    kind, types = _type_of(value), types_of(schema)
    if types and kind not in types and not (kind == "integer" and "number" in types):
        raise Misshapen(place, _wrong_type(value, kind, types))
    if kind == "string":
        if "enum" in schema and value not in schema["enum"]:
            raise Misshapen(place, f"{value!r} is unknown. {choices(value, schema['enum'])}")
        if "minLength" in schema and not value.strip():
            raise Misshapen(place, "is empty. Give it some text.")
    elif kind == "object":
        _check_mapping(value, schema, place)
    elif kind == "array":
        if len(value) < schema.get("minItems", 0):
            raise Misshapen(place, "is empty. List at least one.")
        for index, item in enumerate(value if "items" in schema else ()):
            check_shape(item, schema["items"], (*place, index))
    elif kind in ("integer", "number"):
        _check_range(value, schema, place)


def _check_mapping(value: Mapping[str, Any], schema: Schema, place: Place) -> None:
    known, others = schema.get("properties", {}), schema.get("additionalProperties", True)
    required = schema.get("required", ())
    for key, item in value.items():
        if key in known:
            if item is not None or key in required:
                check_shape(item, known[key], (*place, key))
        elif others is False:
            hint = choices(key, known, most=30) if known else "None is accepted here."
            raise Misshapen((*place, key), f"unknown key. {hint}")
        elif others is not True:
            check_shape(item, others, (*place, key))
    for key in required:
        if key not in value:
            raise Misshapen(place, f"`{key}` is missing. Add it.")


def _check_range(value: float, schema: Schema, place: Place) -> None:
    if "type" in schema and isinstance(value, float) and not math.isfinite(value):
        raise Misshapen(place, f"must be a finite number, not {value}.")
    if value < schema.get("minimum", value):
        raise Misshapen(place, f"must be at least {schema['minimum']}, not {value}.")
    if value > schema.get("maximum", value):
        raise Misshapen(place, f"must be at most {schema['maximum']}, not {value}.")
    if "exclusiveMinimum" in schema and value <= schema["exclusiveMinimum"]:
        raise Misshapen(place, f"must be more than {schema['exclusiveMinimum']}, not {value}.")


def _type_of(value: Any) -> str:
    if isinstance(value, str):
        return "string"
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, int | float):
        return "integer" if isinstance(value, int) or value.is_integer() else "number"
    return "null" if value is None else "array" if isinstance(value, list) else "object"


def _wrong_type(value: Any, kind: str, types: list[str]) -> str:
    found = (
        _NAMES[kind] if kind in ("array", "object", "null") else json.dumps(value, ensure_ascii=False)[:60]
    )
    fix = ""
    if "string" in types and kind != "null":
        fix = " If it is meant as text, put it in quotes."
    elif kind == "string" and {"number", "integer"} & set(types):
        fix = " Write it as 1200 or 0.05, with no quotes, units or commas."
    elif "array" in types and kind == "string":
        fix = " Write it as [one, two]."
    return f"must be {' or '.join(_NAMES[name] for name in types)}, not {found}.{fix}"


class Cell(str):
    """Text from a CSV file, which cannot say whether it means a number or the text of one."""

    __slots__ = ()

    def as_json(self) -> Any:
        """What it means where text is not wanted; itself if it reads as nothing else."""
        word = self.lower()
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(word if word in ("true", "false") else self)
        return self


class Unquoted(Cell):
    """Such as `NO`, `02134` or `12:30`: text, unless it stands where a boolean or a number is wanted."""

    meaning: bool | float

    def as_json(self) -> Any:
        return self.meaning


class _Switch(str):
    """An unquoted `no` or `off` where nothing says what is wanted: it reads as typed, and tests as false."""

    def __bool__(self) -> bool:
        return False


_SCHEMA_TEXTS = ("const", "enum", "default", "examples", "title", "description", "pattern", "required")


def settle(value: Any, schema: Schema) -> Any:
    """Makes each `Unquoted` what `schema` wants in its place. Lists and mappings are changed in place."""
    types = types_of(schema)
    if isinstance(value, Unquoted) and types:
        return str(value) if "string" in types else value.meaning
    if isinstance(value, list):
        value[:] = [settle(item, schema.get("items", {})) for item in value]
    elif isinstance(value, dict):
        known, others = schema.get("properties", {}), schema.get("additionalProperties") or {}
        value.update({key: settle(item, known.get(key, others)) for key, item in value.items()})
    return value


def settle_json_schema(value: Any, *, is_text: bool = False) -> Any:
    """As `settle`, for a user's own JSON Schema: most of its keywords take a boolean or a number."""
    if isinstance(value, Unquoted):
        return str(value) if is_text else value.meaning
    if isinstance(value, list):
        value[:] = [settle_json_schema(item, is_text=is_text) for item in value]
    elif isinstance(value, dict):
        has_texts = value.get("type") not in ("boolean", "number", "integer")
        for key, item in value.items():
            holds_schemas = key in ("properties", "patternProperties", "definitions") and isinstance(
                item, dict
            )
            if holds_schemas:
                item.update({name: settle_json_schema(inner) for name, inner in item.items()})
            else:
                value[key] = settle_json_schema(item, is_text=is_text or (has_texts and key in _SCHEMA_TEXTS))
    return value


def with_switches(value: Any) -> Any:
    """The params of a project's own check, which has no schema."""
    if isinstance(value, dict):
        return {key: with_switches(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_switches, value))
    return _Switch(value) if isinstance(value, Unquoted) and value.meaning is False else value


def check_workspace_path(path: str, place: Place) -> None:
    parts = PurePosixPath(path).parts
    if not parts or path.startswith("/") or path.endswith("/") or ".." in parts or "\0" in path:
        raise Misshapen(place, f"{path!r} must be a file inside the working folder, such as data/notes.txt.")
