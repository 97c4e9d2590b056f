"""Type checkers and editors see every public name, and every type that its signature mentions."""

import ast
import importlib
import inspect
import typing
from pathlib import Path

import pytest_kbench

MADE_BY_FIXTURES = "pytest_kbench.engine."
"""Users never call these classes, so their `__init__` is no part of the surface."""


def test_type_checkers_and_the_interpreter_see_the_same_objects():
    tree = ast.parse(Path(pytest_kbench.__file__).read_text())
    imports = [
        node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.module != "typing"
    ]
    seen = {
        alias.name: getattr(importlib.import_module(node.module), alias.name)
        for node in imports
        for alias in node.names
    }
    assert seen == {name: getattr(pytest_kbench, name) for name in pytest_kbench.__all__}


def signatures(public):
    if inspect.isclass(public) or inspect.isfunction(public):
        yield public
    for name, member in list(vars(public).items()) if inspect.isclass(public) else ():
        is_called = name == "__call__" or (
            name == "__init__" and not public.__module__.startswith(MADE_BY_FIXTURES)
        )
        function = getattr(member, "fget", getattr(member, "__func__", member))
        if (is_called or not name.startswith("_")) and inspect.isfunction(function):
            yield function


def classes_in(hint):
    if inspect.isclass(hint):
        yield hint
    for part in hint if isinstance(hint, list) else typing.get_args(hint):
        yield from classes_in(part)


def test_the_types_in_public_signatures_are_public():
    surface = [getattr(pytest_kbench, name) for name in pytest_kbench.__all__]
    hidden = {
        f"{found.__name__} in {signature.__qualname__}"
        for public in surface
        for signature in signatures(public)
        for hint in typing.get_type_hints(signature).values()
        for found in classes_in(hint)
        if found.__module__.startswith("pytest_kbench.") and found not in surface
    }
    assert not hidden
