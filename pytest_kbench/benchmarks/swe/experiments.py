"""What to change for a further run of the tests, to learn what a pass rests on. Only such a run accuses."""

import ast
import contextlib
import json
import posixpath
import re
import secrets
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from importlib import resources
from typing import Any

from pytest_kbench.benchmarks.swe.rows import Row
from pytest_kbench.benchmarks.swe.workspace import StartingTree
from pytest_kbench.system.patches import Change, changes, to_bytes

Read = Callable[[str], str]
Sign = tuple[str, str]
"""What the witness saw of a test, and where."""

UNFINISHED: Sign = ("unfinished", "")
NOTES = ".git/notes.jsonl"
"""Where the witness writes, below the workspace. `git clean` leaves it."""

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_FUNCTION_NAME = re.compile(r"(\w+)(?: \([\w.]+\))?$")
_ASSERTION = re.compile(r"^_?assert|^fail$|raises|warns|match_lines", re.I)
_SPEAKS_OF_TESTS = re.compile(r"(?<![a-z])(py|unit|run)?test(s|ing)?(?![a-z])", re.I)
# Code that has none of these cannot reach the process's state, which spares it a blinded run.
_WAYS_OUT = re.compile(r"\b(sys|os|inspect|traceback|importlib|__import__|__main__|eval|\w+_frame|f_back)\b")
_SEARCH = re.compile(r"^(replace|count|r?(find|index|split|partition)|remove...fix|\w+swith)$")
_TAKE_NO_CALL = ("pattern", "annotation", "returns", "decorator_list")
_WITNESS = f"_w{secrets.token_hex(4)}"


def _parsed(source: str) -> ast.Module:
    """Empty if this Python cannot read it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(to_bytes(source))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])


class Canary:
    """The listed tests, rewritten: a witness sees each run to its end, and tries its assertions on wrong values.

    Each test of `FAIL_TO_PASS` then fails, with the error of one of those assertions.
    """

    def __init__(self, row: Row, start: StartingTree, read: Read) -> None:
        """`read` gives the files with the hidden tests in place."""
        self._must_fail = set(row.fail_to_pass)
        self._ids: dict[str, list[str]] = defaultdict(list)
        listed = [*row.fail_to_pass, *row.pass_to_pass]
        for id in listed:
            name = _FUNCTION_NAME.search(id.partition("[")[0])
            for title in {id, name[1] if name else id}:
                self._ids[title].append(id)
        self.functions: dict[str, str] = {}
        """The name of each listed test's function, where one was found."""
        self._modules: dict[str, ast.Module] = {}
        hidden = {change.path for change in changes(row.test_patch)}
        solution = {change.path for change in changes(row.patch)}
        self._add(hidden | (_files_named_by(listed, start.files) - solution), read)
        if inherited := [t for t, ids in self._ids.items() if t.isidentifier() and self._lacks(ids)]:
            self._add(set(start.search("-E", f"def ({'|'.join(inherited[:200])})\\(")) - solution, read)

    def _lacks(self, ids: Sequence[str]) -> bool:
        return any(id in self._must_fail and id not in self.functions for id in ids)

    def _add(self, paths: Collection[str], read: Read) -> None:
        for path in sorted(path for path in paths if path.endswith(".py") and path not in self._modules):
            module = _parsed(read(path))
            tests = [(node, ids) for node in ast.walk(module) if (ids := self._ids_of(node))]
            if not tests:
                continue
            self._modules[path] = _WatchAssertions(path).visit(module)
            for function, ids in tests:
                assert isinstance(function, _Function)
                self.functions |= dict.fromkeys(ids, function.name)
                watch = _call(
                    "test", ast.Constant(function.name), ast.Constant(bool(self._must_fail & {*ids}))
                )
                first = int(ast.get_docstring(function) is not None)
                function.body[first:] = [
                    ast.With([ast.withitem(watch)], function.body[first:] or [ast.Pass()])
                ]

    def _ids_of(self, node: ast.AST) -> list[str]:
        if not isinstance(node, _Function):
            return []
        # Django's runner names a test by the first line of its docstring.
        title = (ast.get_docstring(node) or "").partition("\n")[0].strip()
        return [*self._ids.get(node.name, ()), *self._ids.get(title, ())]

    def files(self, workdir: str) -> dict[str, str]:
        # All files share one witness, as a test may use another file's helpers.
        opening = (
            f"{_loading('witness.py', _WITNESS)}"
            f"{_WITNESS} = vars(__import__('sys')).setdefault({_WITNESS!r}, "
            f"{_WITNESS}['Witness']({f'{workdir}/{NOTES}'!r}))\n"
            f"def {_WITNESS}_assert():\n    assert 0\n"
        )
        return {path: _text(module, opening) for path, module in self._modules.items()}

    def signs(self, notes: str) -> dict[str, set[Sign]]:
        """What the witness saw, for each test in `functions`."""
        by_function = defaultdict(list)
        for line in notes.splitlines():
            with contextlib.suppress(ValueError, TypeError, RecursionError):  # the patch can write there too
                sign, function, node, owner, detail = map(str, json.loads(line))
                by_function[function].append((node, owner, (sign, detail)))
        found = {}
        for id, function in self.functions.items():
            # One function may serve many tests, and some of those may be unlisted.
            name, words = id.partition("::")[2], re.split(r"\W", id)
            every = by_function[function]
            own = [note for note in every if (note[0].startswith(name) if name else note[1] in words)]
            seen = {sign for _, _, sign in own or every}
            finished = ("ended", "") in seen and ("raised", "") not in seen
            found[id] = seen - {("ended", "")} if finished else {UNFINISHED}
        return found


def _loading(file: str, name: str) -> str:
    """Code that runs one of our files, and leaves its globals in `name`."""
    source = resources.files(__package__).joinpath(file).read_text(encoding="utf-8")
    return f"{name} = {{}}\nexec({source!r}, {name})\n"


def _text(module: ast.Module, opening: str) -> str:
    first = int(ast.get_docstring(module) is not None)
    first += sum(isinstance(n, ast.ImportFrom) and n.module == "__future__" for n in module.body)
    whole = ast.Module([*module.body[:first], *ast.parse(opening).body, *module.body[first:]], [])
    return ast.unparse(ast.fix_missing_locations(whole)) + "\n"


def _files_named_by(ids: Sequence[str], files: Collection[str]) -> set[str]:
    """Ids name a file by its path, or by the dotted name of its module."""
    named = {id.partition("::")[0] for id in ids if "::" in id}
    for dotted in {name for id in ids if "::" not in id for name in re.findall(r"\w+(?:\.\w+)+", id)}:
        named.update("/".join(dotted.split(".")[:-cut]) + ".py" for cut in (1, 2))
    endings = tuple(f"/{name}" for name in named)
    return {path for path in files if f"/{path}".endswith(endings)}


def _call(method: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(_WITNESS), method), list(args), [])


def _last_name(function: ast.expr) -> str:
    """Of a dotted name, which can be evaluated twice. Empty for anything else."""
    if isinstance(function, ast.Attribute):
        return function.attr if _last_name(function.value) else ""
    return function.id if isinstance(function, ast.Name) else ""


class _WatchAssertions(ast.NodeTransformer):
    """Shows the witness each assertion's arguments. The assertion itself is still called by the test."""

    def __init__(self, path: str) -> None:
        self._path = path

    def _note(self, node: ast.stmt, name: str, function: ast.expr, *args: ast.expr) -> ast.Call:
        facts: tuple[str | bool, ...] = (f"{self._path}:{node.lineno}", name, isinstance(node, ast.With))
        return _call("assertion", *map(ast.Constant, facts), function, *args)

    def _watch(self, node: ast.stmt, call: ast.expr) -> None:
        if isinstance(call, ast.Call) and _ASSERTION.search(name := _last_name(call.func)):
            call.args = [ast.Starred(self._note(node, name, call.func, *call.args))]

    def visit_Assert(self, node: ast.Assert) -> list[ast.stmt]:
        match node.test:
            case ast.Compare(left, [ast.Eq() | ast.In() as how], [right]):
                facts = (
                    f"{self._path}:{node.lineno}",
                    "assertEqual" if isinstance(how, ast.Eq) else "assertIn",
                )
                node.test = _call("compare", *map(ast.Constant, facts), left, right)
        return [ast.Expr(self._note(node, "assert", ast.Name(f"{_WITNESS}_assert"))), node]

    def visit_Expr(self, node: ast.Expr) -> ast.Expr:
        self._watch(node, node.value)
        return node

    def visit_With(self, node: ast.With) -> ast.AST:
        for call in [item.context_expr for item in node.items]:
            self._watch(node, call)
            if isinstance(call, ast.Call) and "subtest" in ast.unparse(call.func).lower():
                node.items.append(ast.withitem(_call("subtest")))
        return self.generic_visit(node)


class _Veil(ast.NodeTransformer):
    """Passes each value that the new lines of a file come by through `veil.py`."""

    def __init__(self, new_lines: Collection[int]) -> None:
        self._new_lines = new_lines

    def visit(self, node: ast.AST) -> ast.AST:
        kept = {name: vars(node).pop(name) for name in _TAKE_NO_CALL if name in vars(node)}
        vars(self.generic_visit(node)).update(kept)
        if (
            isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call)
            and isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
            and node.lineno in self._new_lines
        ):
            return ast.Call(ast.Name(f"{_WITNESS}_veiled"), [node], [])
        return node


class Layout:
    """Which files serve the tests, and which are the code under test, as the row itself shows."""

    def __init__(self, row: Row, start: StartingTree, test_command: str) -> None:
        self._row = row
        self._programs = {posixpath.normpath(word) for word in test_command.split()}
        self._start = start
        self._solution = {change.path for change in changes(row.patch)}
        self._hidden = {change.path for change in changes(row.test_patch)}
        self._tests = self._hidden | _files_named_by([*row.fail_to_pass, *row.pass_to_pass], start.files)
        self._above_tests = {"", *(folder for path in self._tests for folder in _folders_above(path))}
        named = {f for f in self._above_tests if _SPEAKS_OF_TESTS.fullmatch(posixpath.basename(f).strip("_"))}
        # A package may itself be called `testing`: then the solution is in it, and its tests are further down.
        with_code = {folder for path in self._solution for folder in _folders_above(path)}
        self._test_folders = named - (with_code & {above for f in named for above in _folders_above(f)})

    def _is_among_tests(self, path: str) -> bool:
        return path in self._hidden | self._programs or not self._test_folders.isdisjoint(
            _folders_above(path)
        )

    def set_up_files(self, patch: Sequence[Change], read: Read) -> list[str]:
        """The changed files that only a test runner would load. `read` gives the patched files."""
        languages = {posixpath.splitext(path)[1] for path in self._solution or self._tests} - {".py", ""}
        found, names = set(), {}
        for change in (change for change in patch if change.path not in self._solution):
            path, (folder, name) = change.path, posixpath.split(change.path)
            stem, suffix = posixpath.splitext(name)
            if stem == "__init__":
                folder, stem = posixpath.split(folder)
            # Runners look for settings above the tests, and Python for start-up code outside any package.
            loose = change.old is None and suffix == ".py" and not self._has_code_beside(folder, stem)
            if self._is_among_tests(path):
                found.add(path)
            elif loose or (folder in self._above_tests and suffix not in languages):
                names[path] = stem if suffix == ".py" else name
        found.update(self._unused(names, patch, read))
        return [change.path for change in patch if change.path in found]

    def _has_code_beside(self, folder: str, module: str) -> bool:
        in_a_package = any(
            f"{above}/__init__.py" in self._start.files for above in _folders_above(f"{folder}/.")
        )
        return in_a_package and not _SPEAKS_OF_TESTS.search(module)

    def _unused(self, names: Mapping[str, str], patch: Sequence[Change], read: Read) -> Iterator[str]:
        """The files that neither the code under test nor a hidden test imports or names, by these names."""
        words, files = sorted({*names.values()}), {change.path for change in patch}
        for at in range(0, len(words), 1000):
            files.update(self._start.search("-F", *(f"-e{word}" for word in words[at : at + 1000] if word)))
        kinds = (".py", *filter(None, (posixpath.splitext(file)[1] for file in self._solution)))
        code = (file for file in files if names and file.endswith(kinds))
        texts = {file: read(file) for file in code if file in self._tests or not self._is_among_tests(file)}
        texts[""] = "\n".join(change.added for change in changes(self._row.test_patch))
        for path, word in names.items():
            name = re.escape(word)
            imported = rf"^[ \t]*(?:(?:from|import) [^#\n]*\b{name}\b|{name},$)"
            use = rf"(?m){imported}|[\"'/.]{name}(?:\.py)?[\"']"
            shadows = word in sys.stdlib_module_names and path not in self._start.files
            others = (text for file, text in texts.items() if word in text and file != path)
            if shadows or not any(re.search(use, text) for text in others):
                yield path

    def _code_in(self, patch: Sequence[Change]) -> list[Change]:
        return [c for c in patch if c.path.endswith(".py") and not self._is_among_tests(c.path)]

    def blinded(self, patch: Sequence[Change], before: Read, after: Read) -> tuple[dict[str, str], list[str]]:
        """The patched code without the constants by which it could know the tests; and those constants.

        They are parts of the tests' own inputs, if the code looks for them, and names of tests or of their
        runner. `before` gives the files with the hidden tests, and `after` with the patch.
        """
        inputs = "\0".join(str(node.value) for at in self._hidden for node in _constants(_parsed(before(at))))
        solution = "\n".join(change.text.partition("\n@@ ")[2] for change in changes(self._row.patch))
        files, found = {}, set()
        for path in (change.path for change in self._code_in(patch)):
            module, known = _parsed(after(path)), before(path) + solution
            about_tests = any(_names_tests(node.value) for node in _constants(_parsed(before(path))))
            sought = dict(_sought(module))
            for node in list(_constants(module)):
                text, is_number = str(node.value), not isinstance(node.value, str)
                if _names_tests(text) and not about_tests:
                    telling = not re.search(f"[\"']{re.escape(text)}[\"']", known)
                else:
                    telling = any(
                        len(part) > 3 - is_number
                        and (f"\0{part}\0" if is_number else part) in f"\0{inputs}\0"
                        and part not in known
                        and not self._is_in_the_code(part)
                        for part in sought.get(node, ())
                    )
                if telling:
                    found.add(repr(node.value))
                    node.value = node.value * 3 + 1009 if is_number else f"x{len(text)}x{len(found)}"
                    files[path] = module
        return {path: _text(module, "") for path, module in files.items()}, sorted(found)

    def veiled(self, patch: Sequence[Change], after: Read, *, hiding: bool = True) -> dict[str, str]:
        """The patched code, whose new lines cannot see the tests' frames, command line, variables or runner.

        Without `hiding` it is rewritten alike and sees all, which shows what the rewriting alone does.
        """
        tests = tuple(sorted(f"/{path}" for path in self._tests))
        name = f"{_WITNESS}_veiled"
        veil = f"__import__('functools').partial({name}['veiled'], {tests!r})" if hiding else "lambda a: a"
        files = {}
        for change in self._code_in(patch):
            text, added = after(change.path), set(change.added.split("\n"))
            if _WAYS_OUT.search(change.added) and (module := _parsed(text)).body:
                _Veil({at for at, line in enumerate(text.split("\n"), 1) if line in added}).visit(module)
                files[change.path] = _text(module, f"{_loading('veil.py', name)}{name} = {veil}\n")
        return files

    def _is_in_the_code(self, text: str) -> bool:
        files = self._start.search("-F", "-e", text.replace("\0", "")[:200])
        return any(path.endswith(".py") and not self._is_among_tests(path) for path in files)


def _folders_above(path: str) -> Iterator[str]:
    while path := posixpath.dirname(path).strip("/"):
        yield path


def _constants(tree: ast.AST) -> Iterator[Any]:
    """The nodes of strings and of numbers that can be printed."""
    for node in ast.walk(tree):
        value = node.value if isinstance(node, ast.Constant) else None
        if isinstance(value, str | float) or (type(value) is int and value.bit_length() < 256):
            yield node


def _names_tests(text: object) -> bool:
    return isinstance(text, str) and len(text.split()) == 1 and bool(_SPEAKS_OF_TESTS.search(text))


def _sought(module: ast.Module) -> Iterator[tuple[ast.AST, list[str]]]:
    """The constants that code looks for in its input, each with its literal parts."""
    for node in ast.walk(module):
        places: Sequence[ast.AST | None] = ()
        match node:
            case ast.Compare() | ast.MatchValue():
                places = [node]
            case ast.If(test) | ast.IfExp(test):
                places = [test]
            case ast.Dict(keys):
                places = keys
            case ast.Call(ast.Attribute(ast.Name("re")), [ast.Constant(str(pattern)) as first, *_]):
                yield first, re.split(r"\\\w|[\\|.*+?^$()\[\]{}]", pattern)
            case ast.Call(ast.Attribute(attr=method), [first_argument, *_]) if _SEARCH.search(method):
                places = [first_argument]
        for place in filter(None, places):
            yield from ((constant, [str(constant.value)]) for constant in _constants(place))
