"""Hiding what differs from one run of the same eval to the next."""

import functools
import re
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

from pytest_kbench.records.errors import UsageError

_OPTION = "replay."
_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|Sep(?:t|tember)?"
    r"|Oct(?:ober)?|(?:Nov|Dec)(?:ember)?)"
)
_WEEKDAY = r"(?:(?:Mon|Tues?|Wed(?:nes)?|Thu(?:rs)?|Fri|Sat(?:ur)?|Sun)(?:day)?,? +)?"
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AP]M)?(?:Z| ?[+-]\d\d:?\d\d| UTC| GMT)?"
_TEMPORARY = "|".join(
    [
        re.escape(tempfile.gettempdir()),
        r"(?:/private)?(?:/var)?/tmp",
        r"(?:/private)?/var/folders/[^/]+/[^/]+/T",
    ]
)

# In order: each sees the text as the earlier ones left it.
_BUILT_IN = {
    "tmp": rf"(?<![\w.])(?:{_TEMPORARY})/(?:pytest-of-[^/\s]+/pytest-\d+(?:/popen-gw\d+)?|tmp[\w.-]+"
    r"|[\w.-]+(?=/)|[\w.-]+[-_]\w{6,}(?![\w.]))",
    "id": r"\b(?:[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
    r"|(?:call|toolu|msg|resp|req|fc|rs|chatcmpl|sk-kbench)[_-](?=[\w-]*[\dA-Z])[\w-]{8,}"
    r"|0x[0-9a-f]{6,}|(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{7,})\b",
    "date": rf"\b{_WEEKDAY}(?:\d{{4}}[-/]\d\d[-/]\d\d|\d\d?/\d\d?/\d{{4}}|\d\d? {_MONTH} \d{{4}}"
    rf"|{_MONTH} +(?:\d{{4}}|\d\d?(?:st|nd|rd|th)?(?:,? +\d{{4}})?))(?!\d)(?:(?:[T_]|,? +){_CLOCK}(?: \d{{4}})?)?"
    r"|\b1[6-9]\d{8}(?:\d{3}|\.\d+)?\b",
    "duration": r"\b(?:\d+m ?)?\d+(?:\.\d+ ?(?:seconds?|secs?|[mnµu]?s)| ?[mnµu]s|s)\b(?: \(\d+:\d\d:\d\d\))?",
    # Which rows pytest's --durations shows, and in what order, is a matter of timing too.
    "slowest": r"(?:(?:<duration> (?:setup|call|teardown) +\S.*|\(\d+ durations < .*)\s*)+",
    "time": r"\b\d\d?:\d\d:\d\d(?:[.,]\d+)?\b",
    "port": r"(?:(?<=127\.0\.0\.1:)|(?<=localhost:))\d{5}\b",
    "rule": r"={3,}",  # pytest pads its last line to the width that the duration leaves
    # What the agent CLIs and pytest tell the model about the machine, and about each command's process.
    "machine": r"(?:OS Version|Platform|Shell|operating system is): .*|<(?:timezone|shell)>[^<]*</\w+>"
    r"|x-anthropic-billing-header: .*|Recent commits:(?:\n.+)*|platform \w+ -- Python .*"
    r"|(?<=\n)plugins: .*",
    "process": r"\b(?:Chunk ID|Wall time|Original token count|PGID|PIDs?|pid|session ID)[:=]? ?[0-9a-f.]+",
}
_NAMES_THINGS = ("tmp", "id")


def own_patterns(options: Mapping[str, str]) -> dict[str, str]:
    """The user's: `--kbench-option replay.NAME=REGEX`."""
    patterns = {key.removeprefix(_OPTION): text for key, text in options.items() if key.startswith(_OPTION)}
    for name, pattern in patterns.items():
        try:
            if re.search(pattern, ""):
                raise re.error("it matches empty text")
        except re.error as error:
            raise UsageError(
                f"--kbench-option {_OPTION}{name}: {pattern!r} is no usable pattern: {error}."
            ) from None
    return patterns


class Mask:
    def __init__(self, patterns: Mapping[str, str]) -> None:
        self._own = [(name, re.compile(pattern, re.MULTILINE)) for name, pattern in patterns.items()]
        self._built_in = [(name, re.compile(pattern)) for name, pattern in _BUILT_IN.items()]
        self.text = functools.lru_cache(maxsize=2048)(self._text)  # each request repeats the last

    def renamed(self, recorded: str, now: str) -> dict[str, str]:
        """The ids and temporary paths of one text, each with its counterpart in another that masks alike."""
        patterns = [*self._own, *(pair for pair in self._built_in if pair[0] in _NAMES_THINGS)]
        pairs: dict[str, str] = {}
        for _, pattern in patterns if recorded != now else ():
            old, new = ([match[0] for match in pattern.finditer(text)] for text in (recorded, now))
            if len(old) == len(new):
                pairs |= {was: is_now for was, is_now in zip(old, new, strict=True) if len(was) > 5}
        return {was: is_now for was, is_now in pairs.items() if was != is_now}

    def _text(self, text: str) -> str:
        for name, pattern in (*self._own, *self._built_in):
            text = pattern.sub(f"<{name}>".replace("\\", ""), text)
        return text


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_strings(item, change) for key, item in value.items()}
    return [map_strings(item, change) for item in value] if isinstance(value, list | tuple) else value


def replaced(value: Any, replacements: Mapping[str, str]) -> Any:
    """A copy of a JSON value with these words replaced, also where a stream's events each hold a part of one."""
    if not replacements:
        return value
    words = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    pattern = re.compile(rf"(?:{words})(?![A-Za-z0-9_])")
    copy = map_strings(value, str)
    places: dict[tuple[str, ...], list[tuple[dict[str, Any], str]]] = {}
    _find_strings(copy, (), places)
    for pieces in places.values():
        _mend(pieces, pattern)
    return map_strings(copy, lambda text: pattern.sub(lambda match: replacements[match[0]], text))


def _find_strings(
    value: Any, keys: tuple[str, ...], places: dict[Any, list[tuple[dict[str, Any], str]]]
) -> None:
    if isinstance(value, list):
        for item in value:
            _find_strings(item, keys, places)
    elif isinstance(value, dict):
        for key, item in value.items():
            if isinstance(item, str) and key in ("delta", "partial_json", "arguments", "text", "content"):
                places.setdefault((*keys, key), []).append((value, key))
            _find_strings(item, (*keys, key), places)


def _mend(pieces: list[tuple[dict[str, Any], str]], pattern: re.Pattern[str]) -> None:
    """Move the cuts between pieces so that none falls inside a match."""
    whole = "".join(holder[key] for holder, key in pieces)
    spans = [match.span() for match in pattern.finditer(whole)]
    start = cut = 0
    for holder, key in pieces if spans else ():
        cut += len(holder[key])
        end = max(start, next((right for left, right in spans if left < cut < right), cut))
        holder[key], start = whole[start:end], end
