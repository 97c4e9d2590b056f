"""The JSON Schema of a scenario file, for editors. Run this module to write it out."""

import json
from typing import Any

from pytest_kbench.benchmarks.scenarios.scenario import CHECK_SCHEMA, SCENARIO_SCHEMA
from pytest_kbench.checks.registry import BUILT_IN
from pytest_kbench.checks.shape import Schema, list_of, types_of


def editor_schema() -> dict[str, Any]:
    by_type = [
        {
            "if": {"properties": {"type": {"const": name}}},
            "then": {
                "properties": {"params": _with_placeholders(check.schema)},
                **({"required": ["params"]} if check.schema["properties"] else {}),
            },
        }
        for name, check in BUILT_IN.items()
    ]
    # Any name is accepted, since projects add types; editors offer the examples.
    keys = {**CHECK_SCHEMA["properties"], "type": {"type": "string", "examples": list(BUILT_IN)}}
    checks = SCENARIO_SCHEMA["properties"]["checks"] | list_of(
        {**CHECK_SCHEMA, "properties": keys, "allOf": by_type}
    )
    turn = SCENARIO_SCHEMA["properties"]["turns"]["items"]
    turns = SCENARIO_SCHEMA["properties"]["turns"] | {
        "items": turn | {"properties": turn["properties"] | {"checks": {"$ref": "#/properties/checks"}}}
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "pytest-kbench scenario",
        **SCENARIO_SCHEMA,
        "properties": {
            key: shape if key == "id" else _or_null(shape)
            for key, shape in (SCENARIO_SCHEMA["properties"] | {"checks": checks, "turns": turns}).items()
        },
        "definitions": {"placeholder": {"type": "string", "pattern": r"^\{\{.+\}\}$"}},
    }


def _or_null(schema: Schema) -> Schema:
    return {**schema, "type": [*types_of(schema), "null"]}


def _with_placeholders(schema: Schema) -> Schema:
    """`schema`, with `{{field}}` allowed in place of each value inside it."""

    def either(inner: Schema) -> Schema:
        if "string" in types_of(inner) and "enum" not in inner:
            return inner
        return {"anyOf": [_with_placeholders(inner), {"$ref": "#/definitions/placeholder"}]}

    if "properties" in schema:
        return {**schema, "properties": {key: either(inner) for key, inner in schema["properties"].items()}}
    return {**schema, "items": either(schema["items"])} if "items" in schema else schema


if __name__ == "__main__":
    print(json.dumps(editor_schema(), indent=1))
