"""A scenario's dataset, JSONL or CSV, and the `{{field}}` placeholders that its rows fill."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from pytest_kbench.benchmarks.scenarios.scenario import LONGEST_ID
from pytest_kbench.checks.shape import Cell, Schema, types_of
from pytest_kbench.checks.yaml_file import read_text
from pytest_kbench.records.errors import UsageError, choices

LARGEST_DATASET = 64 * 2**20
MOST_TITLE_LINES = 10
PLACEHOLDER = re.compile(r"\{\{([^\s{}](?:[^{}\n]*[^\s{}])?)\}\}")

Cells = dict[str, Any]


def read_rows(path: Path, input_field: str, other_fields: Collection[str] = ()) -> list[tuple[int, Cells]]:
    """Each row with its line. A CSV header may spell the named fields in any letter case."""
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".parquet"):
        raise UsageError(f"{path}: a dataset is JSONL or CSV. Save it as CSV (UTF-8).")
    text = read_text(path, LARGEST_DATASET)
    if suffix in (".csv", ".tsv") and text.strip():
        rows = list(_csv_rows(path, text, input_field, other_fields))
    else:
        rows = list(_json_rows(path, text))
    if not rows:
        raise UsageError(f"{path}:1: the dataset has no rows. Add one for each trial.")
    for line, row in rows:
        if input_field not in row:
            raise UsageError(
                f"{path}:{line}: the row has no field {input_field!r}. {choices(input_field, row)}"
            )
        if row[input_field] is None or lacks(row, input_field):
            raise UsageError(
                f"{path}:{line}: the row's {input_field!r} is empty. Fill it in or delete the row."
            )
    return rows


def row_ids(path: Path, rows: list[tuple[int, Cells]], id_field: str | None) -> list[str]:
    """Each row's value of `id_field`, or else its number."""
    if id_field is None:
        return [str(number) for number in range(1, len(rows) + 1)]
    lines: dict[str, int] = {}
    for line, row in rows:
        if id_field not in row and not any(id_field in other for _, other in rows):
            raise UsageError(f"{path}:{line}: no row has the id_field {id_field!r}. {choices(id_field, row)}")
        value = row.get(id_field)
        id = str(value).strip() if isinstance(value, str | int) and not isinstance(value, bool) else ""
        if not id or not id.isprintable() or len(id) > LONGEST_ID:
            raise UsageError(
                f"{path}:{line}: the row's id_field {id_field!r} must be a whole number, or one line of 1 to "
                f"{LONGEST_ID} characters. Fill it in."
            )
        if lines.setdefault(id, line) != line:
            raise UsageError(
                f"{path}:{line}: the id_field {id_field!r} is {id!r}, as on line {lines[id]}. Give each row its own."
            )
    return list(lines)


def lacks(row: Cells, field: str) -> bool:
    """An empty cell is how a spreadsheet leaves a field out."""
    return field not in row or (isinstance(row[field], Cell) and not row[field])


def _json_rows(path: Path, text: str) -> Iterator[tuple[int, Cells]]:
    for line, content in enumerate(text.split("\n"), 1):
        if not content.strip():
            continue
        try:
            row = json.loads(content)
        except (ValueError, RecursionError) as error:
            why = getattr(error, "msg", "it is too deep or too long")
            raise UsageError(
                f"{path}:{line}: not JSON ({why}). Write one JSON object on each line."
            ) from error
        if not isinstance(row, dict):
            raise UsageError(f'{path}:{line}: not an object. Write one {{"field": "value"}} on each line.')
        yield line, row


def _csv_rows(
    path: Path, text: str, input_field: str, others: Collection[str]
) -> Iterator[tuple[int, Cells]]:
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_DATASET))
    delimiter, header_line = _find_header(path, text, input_field)
    lines = io.StringIO(text)
    for _ in range(header_line - 1):
        lines.readline()
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line
    try:
        header = [name.strip() for name in next(reader)]
        spelling = {name.casefold(): name for name in (input_field, *others) if name not in header}
        names = [spelling.get(name.casefold(), name) for name in header]
        while not names[-1]:
            names.pop()
        if twice := next((name for name in names if name and names.count(name) > 1), None):
            raise UsageError(f"{path}:{line}: two columns are called {twice!r}. Rename one.")
        line = header_line + reader.line_num
        for record in reader:
            cells = [Cell(cell.strip()) for cell in record]
            if any(cells[len(names) :]):
                raise UsageError(
                    f"{path}:{line}: the row has more cells than the header's {len(names)}. "
                    f"Put text that holds {delimiter!r} in double quotes."
                )
            if any(cells) and cells[: len(names)] != header[: len(names)]:  # joined files repeat the header
                yield line, dict(zip(names, cells, strict=False))
            line = header_line + reader.line_num
    except csv.Error as error:
        raise UsageError(
            f'{path}:{line}: not CSV ({error}). Close each quoted cell, and write a quote inside one as "".'
        ) from error


def _find_header(path: Path, text: str, input_field: str) -> tuple[str, int]:
    """The delimiter and the line of the header: the first line that names the input's column."""
    columns: list[str] = []
    for line, content in enumerate(text.split("\n", MOST_TITLE_LINES)[:MOST_TITLE_LINES], 1):
        for delimiter in ",;\t|":
            names = [
                name.strip()
                for name in next(csv.reader([content], delimiter=delimiter, skipinitialspace=True))
            ]
            if input_field.casefold() in map(str.casefold, names):
                return delimiter, line
            columns = max(columns, list(filter(None, names)), key=len)
    raise UsageError(f"{path}:1: no column is called {input_field!r}. {choices(input_field, columns)}")


def placeholders(value: Any) -> list[str]:
    """The fields that `value` names, at any depth."""
    if isinstance(value, str):
        return PLACEHOLDER.findall(value)
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
    return [name for item in items for name in placeholders(item)]


def filled(value: Any, row: Cells, schema: Schema) -> Any:
    """`value` with the row's fields put in. A lone placeholder keeps the field's type, where that fits."""
    if isinstance(value, dict):
        known = schema.get("properties", {})
        return {key: filled(item, row, known.get(key, {})) for key, item in value.items()}
    if isinstance(value, list):
        return [filled(item, row, schema.get("items", {})) for item in value]
    if not isinstance(value, str) or "{{" not in value:
        return value
    lone = PLACEHOLDER.fullmatch(value)
    if not lone or lone[1] not in row:
        return PLACEHOLDER.sub(lambda name: as_text(row[name[1]]) if name[1] in row else name[0], value)
    field, types = row[lone[1]], types_of(schema)
    if isinstance(field, str) and types and "string" not in types:
        return Cell(field).as_json()
    return as_text(field) if types == ["string"] and isinstance(field, int | float) else field


def as_text(value: Any) -> str:
    return str(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
