"""Showing text that came from users, datasets and agents."""

import re
from typing import Any

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# GitHub Actions obeys log lines such as `::error::`, and `##[` anywhere in a line.
_WORKFLOW_COMMAND = re.compile(r"(?m)(?<=#)#(?=\[)|^(\s*:):")


def printable(text: str) -> str:
    """`text` with nothing left that a terminal or a CI log would act on."""
    text = _COLOUR.sub("", text.replace("\r\n", "\n"))
    text = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
    return _WORKFLOW_COMMAND.sub(lambda match: f"{match[1]} :" if match[1] else "# ", text)


def tail(text: str | bytes, *, lines: int = 8, width: int = 240) -> str:
    """The last few lines of a log, for a message."""
    end = text[-lines * width * 4 :]
    kept = (end.decode(errors="replace") if isinstance(end, bytes) else end).strip().splitlines()[-lines:]
    return "\n".join(line if len(line) <= width else f"{line[:width]}…" for line in kept)


def shortened(text: str, most: int) -> str:
    """Its start and its end."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-most // 2 :]}"


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.1f}s" if seconds < 9.95 else f"{seconds:.0f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def shortened_texts(value: Any, longest: int, ending: str) -> Any:
    """A JSON-like value whose longer texts are cut, and end in `ending`."""
    if isinstance(value, str) and len(value) > longest:
        return value[:longest] + ending
    if isinstance(value, dict):
        return {key: shortened_texts(inner, longest, ending) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [shortened_texts(inner, longest, ending) for inner in value]
    return value
