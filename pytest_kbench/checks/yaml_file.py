"""YAML as plain JSON values, with the line of each, and with limits on what a file may cost."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pytest_kbench.checks.shape import Misshapen, Place, Schema, Unquoted, check_shape, settle
from pytest_kbench.records.errors import UsageError

LARGEST_FILE = 2**20
MOST_VALUES = 100_000
"""With every alias written out."""
MOST_TEXT = 8 * 2**20
"""Characters, with every alias written out."""
DEEPEST = 40

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CORE = "tag:yaml.org,2002:"
_TYPED = frozenset(_CORE + name for name in ("null", "bool", "int", "float"))
"""All else is text. A date in a tool's arguments has to equal the text that the agent sent."""
_AS_IN_JSON = re.compile(r"(?i)true|false|0|-?[1-9]\d*|-?(?:0|[1-9]\d*)?\.\d+(?:e[-+]\d+)?")
_PADDED = re.compile(r"[-+]?0\d+")
_LINE_BREAK = re.compile("[\n\x85\u2028\u2029]")


@dataclass(frozen=True, slots=True)
class Document:
    path: Path
    text: str
    value: Any
    lines: dict[Place, int]
    warnings: list[str]

    def where(self, place: Place = ()) -> str:
        """`file:line: checks[0].params`, as near to `place` as the file goes."""
        known = next(place[:size] for size in range(len(place), -1, -1) if place[:size] in self.lines)
        keys = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)
        return f"{self.path}:{self.lines[known]}" + (f": {keys.removeprefix('.')}" if keys else "")

    def refusal(self, place: Place, problem: object) -> UsageError:
        return UsageError(f"{self.where(place)}: {problem}")

    def require(self, schema: Schema) -> None:
        try:
            check_shape(settle(self.value, schema), schema)
        except Misshapen as error:
            raise self.refusal(error.place, error) from None


def read_text(path: Path, largest: int) -> str:
    try:
        if path.stat().st_size > largest:
            raise UsageError(f"{path} is larger than the limit of {largest // 2**20} MiB. Split it.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from error
    return text


def read_yaml(path: Path) -> Document:
    text = read_text(path, LARGEST_FILE)
    try:
        reader = _Reader(path, text)
        return Document(path, text, reader.document(), reader.lines, reader.warnings)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        began = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        raise UsageError(
            f"{path}:{line}: not valid YAML: {error.problem}{began}. Indent with spaces, and put text that has "
            "`: `, braces or backslashes in single quotes."
        ) from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path}: it holds a control character. Save the file as UTF-8 text.") from error


class _Reader:
    """Works on the parser's events: PyYAML's own loader lets a repeated key win, and has no limits."""

    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        self._text = text
        self._loader: Any = _LOADER(text)
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._values = 0
        self._characters = 0
        self.lines: dict[Place, int] = {(): 1}
        self.warnings: list[str] = []

    def document(self) -> Any:
        found = None
        while not isinstance(event := self._loader.get_event(), yaml.StreamEndEvent):
            if isinstance(event, yaml.NodeEvent):
                value = self._value(event, ())
                if found is None:
                    found, self.lines[()] = value, _line(event)
                elif value is not None:
                    raise self._refusal(event, "a second document starts here. Give each its own file.")
        if found is None:
            raise UsageError(f"{self._path}:1: the file is empty. Fill it in or delete it.")
        return found

    def _value(self, event: Any, place: Place) -> Any:
        values, characters = self._values, self._characters
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        if (
            event.tag
            and event.tag.removeprefix(_CORE) not in ("str", "seq", "map", "!")
            and event.tag not in _TYPED
        ):
            raise self._refusal(event, f"the tag {event.tag} is not supported. Put the text in quotes.")
        if len(place) > DEEPEST:
            raise self._refusal(event, f"values are nested deeper than the limit of {DEEPEST} levels.")
        self._count(event, 1, len(getattr(event, "value", "")))
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event)
            if not event.style and (isinstance(value, str) or not event.value):
                self._warn_if_cut(event, place)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := self._loader.get_event(), yaml.SequenceEndEvent):
                self.lines[*place, len(value)] = _line(item)
                value.append(self._value(item, (*place, len(value))))
        else:
            value = self._mapping(place)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - values, self._characters - characters
        return value

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            problem = f"*{event.anchor} names no complete anchor above it. If it is text, put it in quotes."
            raise self._refusal(event, problem)
        value, values, characters = self._anchors[event.anchor]
        self._count(event, values, characters)
        if _deeper_than(value, DEEPEST):
            raise self._refusal(event, f"values are nested deeper than the limit of {DEEPEST} levels.")
        return value

    def _count(self, event: Any, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > MOST_VALUES or self._characters > MOST_TEXT:
            raise self._refusal(
                event,
                f"with its aliases written out, the file passes the limit of {MOST_VALUES:,} values or "
                f"{MOST_TEXT // 2**20} MiB. Move the data to a dataset.",
            )

    def _scalar(self, event: Any) -> Any:
        tag = event.tag or self._loader.resolve(yaml.ScalarNode, event.value, event.implicit)
        if tag not in _TYPED:
            return event.value
        try:
            meaning = self._loader.yaml_constructors[tag](self._loader, yaml.ScalarNode(tag, event.value))
        except (ValueError, LookupError) as error:
            raise self._refusal(event, f"cannot read {event.value[:40]!r}. Put it in quotes.") from error
        if event.tag or meaning is None or _AS_IN_JSON.fullmatch(event.value):
            return meaning
        text = Unquoted(event.value)
        text.meaning = int(text) if _PADDED.fullmatch(text) and len(text) < 100 else meaning  # not octal
        return text

    @functools.cached_property
    def _text_lines(self) -> list[str]:
        return _LINE_BREAK.split(self._text)

    def _warn_if_cut(self, event: Any, place: Place) -> None:
        """`order #12` and `press # twice` look like text. A remark after a setting or two spaces does not."""
        line, column = event.end_mark.line, event.end_mark.column
        is_prose = " " in event.value or not {"input", "value", "pattern", "criteria"}.isdisjoint(place)
        cut = re.compile(r"[ \t]+#[^\s#]" + "| #" * is_prose)
        if line < len(self._text_lines) and cut.match(self._text_lines[line], column):
            self.warnings.append(
                f"{self._path}:{line + 1}: ` #` starts a comment, so the value ends at {event.value[-30:]!r}. "
                "Put the text in quotes, or write a comment as `  # comment`."
            )

    def _mapping(self, place: Place) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while not isinstance(event := self._loader.get_event(), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise self._refusal(event, 'a key must be text. A placeholder needs quotes: "{{field}}".')
            key = event.value
            if key in own:
                first = self.lines[*place, key]
                raise self._refusal(event, f"`{key}` is already given on line {first}. Keep one of the two.")
            self.lines[*place, key] = _line(event)
            value = self._value(self._loader.get_event(), (*place, key))
            if key != "<<" or event.style:
                own[key] = value
                continue
            for part in value if isinstance(value, list) else [value]:
                if not isinstance(part, dict):
                    raise self._refusal(event, "`<<` takes a mapping, or a list of them.")
                merged = part | merged
        return merged | own

    def _refusal(self, event: Any, problem: str) -> UsageError:
        return UsageError(f"{self._path}:{_line(event)}: {problem}")


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _deeper_than(value: Any, levels: int) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return levels < 0 or any(_deeper_than(item, levels - 1) for item in items)
