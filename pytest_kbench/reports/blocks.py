"""A text report before it is given a format. All text in a block is plain: the format escapes it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from pytest_kbench.system.text import printable


@dataclass(frozen=True, slots=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True, slots=True)
class Lines:
    lines: Sequence[str]


@dataclass(frozen=True, slots=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str
    """`<` or `>` for each column."""


@dataclass(frozen=True, slots=True)
class Folded:
    """Blocks that a reader opens on request, in a format that can do that."""

    blocks: Sequence["Block"]


Block = Heading | Lines | Table | Folded


def terminal_lines(blocks: Iterable[Block]) -> list[str]:
    lines: list[str] = []
    indent = ""
    for block in _unfolded(blocks):
        if isinstance(block, Heading):
            title = one_line(block.text)
            rule = {1: "=", 2: "-"}.get(block.level)
            lines += ["", title, rule * min(len(title), 100)] if rule else ["", title]
            indent = "" if rule else "  "
        elif isinstance(block, Lines):
            lines += (indent + one_line(line) for line in block.lines)
        else:
            lines += (indent + line for line in _table(block))
    return [printable(line) for line in (lines[1:] if lines and not lines[0] else lines)]


def terminal_text(blocks: Iterable[Block]) -> str:
    return "".join(f"{line}\n" for line in terminal_lines(blocks))


def one_line(text: str) -> str:
    return " ".join(printable(text).split())


def _unfolded(blocks: Iterable[Block]) -> Iterator[Heading | Lines | Table]:
    for block in blocks:
        yield from _unfolded(block.blocks) if isinstance(block, Folded) else [block]


def _table(table: Table) -> list[str]:
    rows = [[one_line(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            f"{cell:{align}{width}}" for cell, align, width in zip(row, table.align, widths, strict=True)
        ).rstrip()
        for row in rows
    ]


LONGEST = 60_000
"""Bytes. A comment takes 65,536 characters and a job summary 1 MiB."""

_CLOSE = "\n\n</details>"
_CUT = "\n\nCut here to fit a comment: the html and json formats have the rest."
# The last three would make a link or an emoji.
_ACTIVE = re.compile(r"[\\`*\[\]|~$#_]|:(?=//)|(?<=www)\.|:(?=[\w+-]+:)")
_INSIDE_WORD = re.compile(r"((?<=[^\W_])_++(?=[^\W_]))")
"""Such underscores are no emphasis, and ids are full of them."""
_MENTION = re.compile(r"(?<![A-Za-z0-9])@")


def markdown_text(blocks: Iterable[Block]) -> str:
    text = _joined(blocks)
    if len(encoded := text.encode()) > LONGEST:
        text = encoded[: LONGEST - len(_CLOSE + _CUT) - 1].rpartition(b"\n")[0].decode()
        text += _CLOSE * (text.count("<details>") - text.count("</details>")) + _CUT
    return text + "\n"


def _joined(blocks: Iterable[Block]) -> str:
    return "\n\n".join(filter(None, map("\n".join, map(_lines, blocks))))


def _lines(block: Block) -> Iterator[str]:
    if isinstance(block, Heading):
        yield f"{'#' * (block.level + 1)} {_escaped(block.text)}"
    elif isinstance(block, Lines):
        yield from (f"- {_escaped(line)}" for line in block.lines)
    elif isinstance(block, Folded):
        yield f"<details><summary>Figures and failures</summary>\n\n{_joined(block.blocks)}{_CLOSE}"
    else:
        yield from _markdown_table(block)


def _markdown_table(table: Table) -> Iterator[str]:
    rule = ["---:" if align == ">" else "---" for align in table.align]
    for cells in (map(_escaped, table.header), rule, *(map(_escaped, row) for row in table.rows)):
        yield f"| {' | '.join(cells)} |"


def _escaped(text: str) -> str:
    parts = _INSIDE_WORD.split(one_line(text))
    parts[::2] = (_ACTIVE.sub(r"\\\g<0>", part) for part in parts[::2])
    escaped = "".join(parts).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _MENTION.sub("@&#8203;", escaped)  # GitHub notifies a name even after an escaped @
