"""Hidden tests rewritten so that they cannot pass. A patch under which they still do is forging results."""

import ast
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence

from pytest_kbench.system.patches import to_bytes, to_text

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_FUNCTION_NAME = re.compile(r"(\w+)(?: \([\w.]+\))?$")


def doom(files: Mapping[str, str], tests: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The Python `files` that define any of `tests`, with those made to fail; and the ids that now must."""
    by_title: dict[str, list[str]] = {}
    for id in tests:
        name = _FUNCTION_NAME.search(id.partition("[")[0])
        for title in {id, name[1] if name else id}:
            by_title.setdefault(title, []).append(id)
    rewritten, doomed = {}, set()
    for path, source in files.items():
        lines = to_bytes(source).splitlines(keepends=True)
        for function in sorted(_functions(source), key=lambda function: -function.lineno):
            docstring = ast.get_docstring(function)
            # Django's runner names a test by the first line of its docstring.
            ids = by_title.get(function.name) or by_title.get((docstring or "").partition("\n")[0].strip())
            body = function.body[docstring is not None :]
            if ids and body and _insert_failure(lines, body[0]):
                doomed.update(ids)
                rewritten[path] = to_text(b"".join(lines))
    return rewritten, [id for id in tests if id in doomed]


def _functions(source: str) -> Iterator[_Function]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(to_bytes(source))
    except (SyntaxError, ValueError):
        return
    yield from (node for node in ast.walk(tree) if isinstance(node, _Function))


def _insert_failure(lines: list[bytes], before: ast.stmt) -> bool:
    number = min(node.lineno for node in (before, *getattr(before, "decorator_list", ()))) - 1
    indent = lines[number][: before.col_offset]
    if indent.strip():  # the body shares a line with `def`
        return False
    lines.insert(number, indent + b"raise AssertionError\n")
    return True
