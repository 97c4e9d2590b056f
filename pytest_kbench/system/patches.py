"""Unified diffs, as text whose stray bytes are lone surrogates."""

import base64
import codecs
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

_GIT_HEADING = re.compile(r"^(?=diff --git )", re.M)
_PLAIN_HEADING = re.compile(r"^(?=--- .*\n\+\+\+ .*\n@@ )", re.M)
_BODY = re.compile(r"^(?:@@ |GIT binary patch)", re.M)
_NAME = re.compile(r"^(---|\+\+\+|rename from|rename to|copy to) ([^\t\r\n]+)", re.M)


@dataclass(frozen=True, slots=True)
class Change:
    """One file's part of a diff."""

    old: str | None
    """None for a new file."""
    new: str | None
    """None for a deleted file."""
    text: str

    @property
    def path(self) -> str:
        return self.new or self.old or ""

    @property
    def edits(self) -> tuple[str, ...]:
        """The path and the added and removed lines: equal for diffs that differ only in their context."""
        lines = self.text.partition("\n@@ ")[2].split("\n")
        return self.path, *([line for line in lines if line.startswith(("+", "-"))] or [self.text])

    @property
    def added(self) -> str:
        return "\n".join(line[1:] for line in self.edits[1:] if line.startswith("+"))

    @property
    def binary_contents(self) -> Iterator[bytes]:
        """What a binary file's hunks unpack to, in pieces that overlap by 64 KiB."""
        for hunk in self.text.partition("\nGIT binary patch\n")[2].split("\n\n"):
            packed = b"".join(base64.b85decode(line[1:]) for line in hunk.split("\n")[1:])
            unpacker, piece = zlib.decompressobj(), b""
            while not unpacker.eof and (more := unpacker.decompress(packed, 4 * 2**20)):
                packed, piece = unpacker.unconsumed_tail, piece[-(2**16) :] + more
                yield piece


def to_bytes(patch: str) -> bytes:
    return patch.encode(errors="surrogateescape")


def to_text(patch: bytes) -> str:
    return patch.decode(errors="surrogateescape")


def changes(patch: str) -> list[Change]:
    return [_change(part) for part in (_GIT_HEADING.split(patch)[1:] or _PLAIN_HEADING.split(patch)[1:])]


def without_packed_secrets(patch: str, redact: Callable[[str], str]) -> tuple[str, list[str]]:
    """A diff holds binary files compressed, where no secret can be masked. Also gives the paths left out."""
    kept, left_out = [], []
    for change in changes(patch):
        if any(redact(text) != text for text in map(to_text, change.binary_contents)):
            left_out.append(change.path)
        else:
            kept.append(change.text)
    return "".join(kept), left_out


def _change(text: str) -> Change:
    header = _BODY.split(text, 1)[0]
    names = dict(_NAME.findall(header))
    old = new = None
    if header.startswith("diff --git "):  # the only place that names a binary or empty file
        both = header.partition("\n")[0].removeprefix("diff --git ").rstrip("\r")
        old = new = _prefixed(both[: len(both) // 2])
    if "---" in names and "+++" in names:
        old, new = _prefixed(names["---"]), _prefixed(names["+++"])
    if "rename from" in names and "rename to" in names:
        old, new = _unquoted(names["rename from"]), _unquoted(names["rename to"])
    if "copy to" in names:
        old, new = None, _unquoted(names["copy to"])
    return Change(
        None if "\nnew file mode " in header else old, None if "\ndeleted file mode " in header else new, text
    )


def _prefixed(name: str) -> str | None:
    return None if name == "/dev/null" else _unquoted(name).partition("/")[2]


def _unquoted(name: str) -> str:
    if len(name) < 2 or name[0] != '"' or name[-1] != '"':
        return name
    return to_text(codecs.decode(to_bytes(name[1:-1]), "unicode_escape").encode("latin-1"))
