"""Keeping secrets out of everything that is stored or shown."""

import base64
import functools
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO
from urllib.parse import quote, unquote

MASK = "[redacted]"
SHORTEST_SECRET = 8
"""Masking anything shorter would garble ordinary text."""

_SECRET_WORD = r"KEY|TOKEN|SECRET|PASS(?:WORD|WD|PHRASE)|CREDENTIALS?|AUTHORIZATION|COOKIE"
_SECRET_NAME = re.compile(rf"(?i)(?:{_SECRET_WORD}|[_-](?:AUTH|PAT|PASS|PWD|PW))(?:_?\d+)?$")
_TELLING_NAME = re.compile(rf"(?i)(?:{_SECRET_WORD}|AUTH)S?(?![a-z])|^(?:pass|pwd?|sig|signature)$")
"""Such as `SECRET_KEY_BASE`, but also `AUTH_DOMAIN`: it takes a value like a token as well."""
_TOKEN = re.compile(r"(?=.*\d)(?=.*[A-Za-z])\w[\w+/=%~-]{11,}")
_KNOWN_FORM = re.compile(
    r"""(?x) (?<![\w-]) (?:
        (?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|AIza|KGAT_|hf_|xox[a-z]-)[\w-]{8,}
        | (?:gsk_|xai-|npm_|pypi-)(?=[\w-]*\d)[\w-]{30,} | A[KS]IA[A-Z0-9]{16} | eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+
        | (?:(?<=Bearer\ )|(?<=Basic\ ))[\w+/=.~-]{16,}
    )"""
)
_RANDOM = re.compile(r"(?<![^\W_])(?=[^\W_]*\d)(?=[^\W_]*[a-z])(?=[^\W_]*[A-Z])[^\W_]{20}")
"""Letters of both cases and digits, which a commit's hash, a UUID and a model's name are not."""
_PAIR = re.compile(
    r"""(?<![\w-])([\w-]+)["']? ?[=:] ?(?="([^"]{1,999})"|'([^']{1,999})'|([^\s"'&;,]{1,999}))"""
)
"""In a query, a connection string, a header or a command line."""
_URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)([^/\s]+)@")
_PRIVATE_KEY = re.compile(r"(?s)(?:-----BEGIN [A-Z ]{0,20})?PRIVATE KEY-----(?:.*?PRIVATE KEY-----|.*)")
_URL_USER = re.compile(r"://([^/\s:@]+)[:@]")
_EVERYDAY = re.compile(r"(?=.{,14}$)(?:[A-Z]?[a-z]+(?:[-_ ][a-z]+)*|[A-Z]+)")
"""Such as `postgres` or `not-needed`."""
_CUT = r"…|\.\.\.|\n\[\d+ bytes left out\]\n"
"""Where we or pytest shorten a text."""
_SHORTEST_PIECE = 16
"""Longer than the start that all keys of one provider share."""
_LONGEST_PIECE = 240
_SHORTEST_LINE = 32
_CHUNK = 2**20


def without_password(url: str) -> str:
    """Nor with a key as its user or in its query."""
    url = _URL_PASSWORD.sub(rf"\1{MASK}@", url)
    for secret in secrets_in({"url": url}, guess=False):
        url = url.replace(secret, MASK)
    return url


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def secrets_in(variables: Mapping[str, str], *, guess: bool = True) -> Iterator[str]:
    """By name or by form: whole values, and parts of URLs, JSON and lists of pairs.

    With `guess`, also what only looks random.
    """
    waiting: list[tuple[str, Any, bool]] = [(name, value, False) for name, value in variables.items()]
    while waiting:
        name, value, suspect = waiting.pop()
        suspect = suspect or is_secret_name(name) or bool(_TELLING_NAME.search(name))
        if isinstance(value, dict):
            waiting += [(key, item, suspect) for key, item in value.items()]
        elif isinstance(value, list):
            waiting += [(name, item, suspect) for item in value]
        elif isinstance(value, str) and len(value := value.strip()) >= SHORTEST_SECRET:
            if is_secret_name(name) or (suspect and _TOKEN.fullmatch(value)):
                yield value
            try:
                waiting.append((name, json.loads(value), suspect))
            except (ValueError, RecursionError):
                if not value.startswith("/"):  # a folder may well be called hf_transfer
                    yield from _secrets_in_text(value, guess)


def secrets_in_prose(text: str) -> set[str]:
    """By their form, or by the name in front of them."""
    return {*_PRIVATE_KEY.findall(text), *_secrets_in_text(_PRIVATE_KEY.sub("", text), guess=False)}


def _secrets_in_text(text: str, guess: bool) -> Iterator[str]:
    if "PRIVATE KEY-----" in text:
        yield text
    found = [*_KNOWN_FORM.findall(text), *(password for _, password in _URL_PASSWORD.findall(text))]
    found += filter(_TOKEN.fullmatch, _URL_USER.findall(text) if "@" in text else ())
    for name, *quoted in _PAIR.findall(text):
        value = "".join(quoted)
        if is_secret_name(name) or name.lower() == "pwd":
            found += [value] * (value[0] != "$")  # not in an exported shell function
        elif _TELLING_NAME.search(name) and _TOKEN.fullmatch(value):
            found.append(value)
    if guess and "://" in text:
        found += filter(_RANDOM.search, re.findall(r"[\w-]+", text))  # as in a webhook's path
    elif guess and _RANDOM.search(text) and re.fullmatch(r"\w[\w+/=.:-]+", text):
        found.append(text)
    yield from (form for part in found for form in {part, unquote(part)} if len(form) >= SHORTEST_SECRET)


@functools.cache
def _pieces_of(secret: str) -> re.Pattern[str]:
    """Matches the secret's start in front of a cut, and its end behind one. Group 1 is such a cut."""
    sizes = range(min(len(secret) - 1, _LONGEST_PIECE), _SHORTEST_PIECE - 1, -1)
    starts = "|".join(re.escape(secret[:size]) for size in sizes) or "(?!)"
    ends = "|".join(re.escape(secret[-size:]) for size in sizes) or "(?!)"
    return re.compile(rf"(?:{starts})(?={_CUT})|({_CUT})(?:{ends})")


class Redactor:
    """Replaces known secrets: as they are, escaped for JSON or a URL, in base64 on their own, or cut short."""

    def __init__(self) -> None:
        self._forms: list[str] = []
        self._secrets: list[str] = []

    def copy(self) -> "Redactor":
        twin = Redactor()
        twin._forms, twin._secrets = list(self._forms), list(self._secrets)
        return twin

    def add(self, secret: str) -> None:
        secret = secret.strip()
        if len(secret) < SHORTEST_SECRET or secret in self._secrets:
            return
        raw = os.fsencode(secret)
        # The last base64 group depends on what follows the secret.
        encoded = base64.b64encode(raw[: len(raw) // 3 * 3]).decode()
        # In a patch, each line of a private key has a sign in front.
        lines = (line for line in secret.split() if len(line) >= _SHORTEST_LINE)
        forms = {secret, json.dumps(secret)[1:-1], quote(raw, safe=""), encoded, *lines, *self._forms}
        self._secrets.append(secret)
        self._forms = sorted(forms, key=len, reverse=True)

    def add_environment(self, variables: Mapping[str, str]) -> None:
        for secret in secrets_in(variables):
            self.add(secret)

    def for_work(self) -> "Redactor":
        """For what an agent wrote, where a password that is an everyday word is more likely just the word."""
        if not any(map(_EVERYDAY.fullmatch, self._secrets)):
            return self
        strict = Redactor()
        for secret in itertools.filterfalse(_EVERYDAY.fullmatch, self._secrets):
            strict.add(secret)
        return strict

    def text(self, text: str) -> str:
        for form in self._forms:
            text = text.replace(form, MASK)
        for secret in self._secrets:
            if secret[:_SHORTEST_PIECE] in text or secret[-_SHORTEST_PIECE:] in text:
                text = _pieces_of(secret).sub(rf"\1{MASK}", text)
        return text

    def data(self, data: bytes) -> bytes:
        for form in self._forms:
            data = data.replace(os.fsencode(form), MASK.encode())
        for secret in self._secrets:
            if (
                os.fsencode(secret[:_SHORTEST_PIECE]) in data
                or os.fsencode(secret[-_SHORTEST_PIECE:]) in data
            ):
                data = os.fsencode(_pieces_of(secret).sub(rf"\1{MASK}", os.fsdecode(data)))
        return data

    def value(self, value: Any) -> Any:
        """A JSON-like value with every string in it redacted."""
        if not self._forms:
            return value
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, Mapping):
            return {self.value(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        return self.text(str(value))

    def copy_stream(self, source: BinaryIO, target: BinaryIO) -> None:
        held = len(os.fsencode(self._forms[0])) if self._forms else 0
        pending = b""
        while chunk := source.read(_CHUNK):
            pending = self.data(pending + chunk)
            cut = max(len(pending) - held, 0)  # the rest may be the start of a secret
            target.write(pending[:cut])
            pending = pending[cut:]
        target.write(pending)
