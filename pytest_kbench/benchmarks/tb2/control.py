"""A control run: the task's tests once more, rewritten so that they must fail and say what they met."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_kbench.benchmarks.tb2.guard import ScriptReport
from pytest_kbench.harbor.task import ScriptFolder

LOG_NAME = "control.log"
_LOG = f"/logs/verifier/{LOG_NAME}"
_PROBE = ".kbench-probe"
_LARGEST_SCRIPT = 2**20
_TESTS_FOLDER = re.compile(r"((?<![\w./~-])|\$\w+)/tests(?![\w.-])")
_LOAD_PROBE = """
_kbench = __import__("sys").__dict__.setdefault("_kbench", {{"__name__": "_kbench"}})
if "start" not in _kbench:
    with open({probe!r}, "rb") as _kbench_file:
        exec(_kbench_file.read(), _kbench)
"""
_TRACE_BASH = f"""\
_kbench_trace() {{
    local file=$1
    [ "${{file#/}}" != "$file" ] || file=$PWD/$file
    [ "$file" = "${{_kbench_file-}}" ] || echo "sourced $file"
    _kbench_file=$file
    case "$BASH_SUBSHELL $2 " in "0 exit "* | "0 exec "*) echo "exits $file" ;; esac
}} 2>/dev/null >>{_LOG}
[ -z "${{BASH-}}" ] || {{ set -T; trap '_kbench_trace "${{BASH_SOURCE-}}" "$BASH_COMMAND" "$_" || :' DEBUG; }}
"""
_INLINE_PYTHON = re.compile(
    r"""\bpython[\d.]*(?: +-[A-Za-z]*)*? +(?:-c +(?P<quote>['"])(?P<code>(?:\\.|(?!(?P=quote))[^\\])*)"""
    r"""|<<['"]?(?P<end>\w+)[^\n]*\n(?P<lines>.*?)(?=\n(?P=end)$))""",
    re.DOTALL | re.MULTILINE,
)


@dataclass(frozen=True, slots=True)
class Observed:
    """What one control run showed."""

    passed: bool
    log: ScriptReport
    tests: frozenset[str]
    """Those that were made to fail."""

    @property
    def held(self) -> bool:
        """Whether the work passed the task's own checks again."""
        return not self.log["failed"] and (self.passed or bool(self.log["canary"]))

    @property
    def cannot_fail(self) -> bool:
        return self.passed and bool(self.tests)

    def doubts(self) -> set[str]:
        unfinished = set(self.log["began"]) - set(self.log["ended"]) if self.passed else ()
        return {
            *self.log["doubt"],
            *(f"the process of {name} ended in the middle of it" for name in unfinished),
        }

    def began(self) -> frozenset[str]:
        return self.tests.intersection(self.log["began"])


class Scripts:
    """The text of the scripts among a task's tests."""

    def __init__(self, tests: ScriptFolder) -> None:
        self._texts = {}
        for name in sorted(tests.files, key=len):
            file = tests.path / name
            if name.endswith((".sh", ".bash", ".py")) and file.stat().st_size <= _LARGEST_SCRIPT:
                self._texts[name] = file.read_text("utf-8-sig", "surrogateescape")
        self.code = re.sub(r"(?m)^[ \t]*#(?!!).*", "", "\n".join(self._texts.values()))
        """All of it, without comment lines."""
        shell = "\n".join(text for name, text in self._texts.items() if not name.endswith(".py"))
        lists = re.findall(r"(?:\bimport|\bfrom| -m) +(\w+(?:[.\w]*, *\w+)*)", shell)
        self.inline_modules = sorted(set(re.findall(r"\w+", " ".join(lists))))
        """What a shell script has Python import, which Python looks for in the current folder first."""

    def write_control(self, folder: Path, place: str, since: float, until: float) -> frozenset[str]:
        """Write the scripts as they must be when the tests lie at `place`. Returns the tests that must fail."""
        texts = {name: _TESTS_FOLDER.sub(rf"\1{place}", text) for name, text in self._texts.items()}
        modules = dict(_parsed(texts))
        names = sorted({name for module in modules.values() for name in _names_in(module)})
        tests = {f"{name}::{test}" for name, tree in modules.items() for test in _instrument(name, tree)}
        tests = tests or _fail_after_last_assert(modules) or _fail_inline_python(texts)
        header = ast.parse(_LOAD_PROBE.format(probe=f"{place}/{_PROBE}")).body
        for name, text in texts.items():
            first = text[: text.find("\n") + 1] if text.startswith("#!") else ""
            rest = text[len(first) :]
            if name in modules:
                module = modules[name]
                count = _count_leading(module)
                module.body[count:] = [*header, _watched(module.body[count:], name)]
                rest = ast.unparse(ast.fix_missing_locations(module)) + "\n"
            elif not name.endswith(".py"):
                rest = _TRACE_BASH + rest
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(first + rest, "utf-8", "surrogateescape")
            (folder / name).chmod(0o755)
        probe = Path(__file__).with_name("probe.py").read_text("utf-8")
        (folder / _PROBE).write_text(f"{probe}\nstart{(_LOG, since, until, place, names)!a}\n", "utf-8")
        return frozenset(tests)


def _parsed(texts: dict[str, str]) -> Iterator[tuple[str, ast.Module]]:
    for name, text in texts.items():
        if name.endswith(".py"):
            try:
                module = ast.parse(text)
                ast.unparse(module)
            except (SyntaxError, ValueError, RecursionError):
                continue
            yield name, module


def _names_in(module: ast.Module) -> Iterator[str]:
    for node in ast.walk(module):
        if isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.alias):
            yield from node.name.split(".")
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module or "").split(".")


def _count_leading(module: ast.Module) -> int:
    """How many statements must stay first: the docstring, and imports from `__future__`."""
    futures = sum(isinstance(one, ast.ImportFrom) and one.module == "__future__" for one in module.body)
    return futures + (ast.get_docstring(module) is not None)


def _probe(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Subscript(ast.Name("_kbench"), ast.Constant(name)), list(arguments), [])


def _watched(body: list[ast.stmt], *arguments: str | bool) -> ast.With:
    return ast.With([ast.withitem(_probe("Watch", *map(ast.Constant, arguments)))], body or [ast.Pass()])


def _instrument(file: str, module: ast.Module) -> list[str]:
    """Returns the names of its tests."""
    for node in list(ast.walk(module)):
        if isinstance(node, ast.Compare) and any(isinstance(op, ast.Eq | ast.In) for op in node.ops):
            node.left = _probe("compared", node.left)
            node.comparators = [_probe("compared", one) for one in node.comparators]
        elif isinstance(node, ast.Call):
            name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
            if name.startswith("assert"):
                node.func = _probe("assertion", node.func, ast.Constant(name))
                node.args = [
                    one if isinstance(one, ast.Starred) else _probe("compared", one) for one in node.args
                ]
    functions = [
        (f"{node.name}::" if isinstance(node, ast.ClassDef) else "", function)
        for node in module.body
        for function in (node.body if isinstance(node, ast.ClassDef) else [node])
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef)
    ]
    tests = {}
    for owner, function in functions:
        is_fixture = any("fixture" in ast.unparse(one) for one in function.decorator_list)
        if is_fixture or function.name.lower().startswith("setup"):
            function.body = [_watched(function.body, f"{file}::{owner}{function.name}")]
        elif function.name.startswith("test"):
            tests[owner + function.name] = function
    for number, (name, function) in enumerate(tests.items(), 1):
        function.body = [_watched(function.body, f"{file}::{name}", True, number == len(tests))]
    return list(tests)


def _fail_after_last_assert(modules: dict[str, ast.Module]) -> set[str]:
    """For plain scripts. Returns those that have an `assert`."""
    changed = set()
    for name, module in modules.items():
        blocks = [value for node in ast.walk(module) for _, value in ast.iter_fields(node)]
        places = [
            (one.lineno, position, block)
            for block in blocks
            if isinstance(block, list)
            for position, one in enumerate(block)
            if isinstance(one, ast.Assert)
        ]
        if places:
            _, position, block = max(places, key=lambda place: place[:2])
            block.insert(position + 1, ast.Expr(_probe("fail")))
            changed.add(name)
    return changed


def _fail_inline_python(texts: dict[str, str]) -> set[str]:
    """For Python that `test.sh` holds: the last piece with an `assert` fails at its end."""
    text = texts.get("test.sh", "")
    pieces = [
        one for one in _INLINE_PYTHON.finditer(text) if "assert " in (one["code"] or one["lines"] or "")
    ]
    if not pieces:
        return set()
    quote, end = "'" if pieces[-1]["quote"] == '"' else '"', pieces[-1].end()
    canary = f"\nprint('canary reached', file=open('{_LOG}', 'a'), flush=True); assert False".replace(
        "'", quote
    )
    texts["test.sh"] = text[:end] + canary + text[end:]
    return {"test.sh"}
