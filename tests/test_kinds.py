"""`records/kinds.py` names every flag and failure kind that the source gives, and no other."""

import ast
from pathlib import Path

import pytest_kbench
from pytest_kbench.records.kinds import FAILURE_KINDS, FLAG_KINDS

SOURCES = [
    ast.parse(path.read_text())
    for path in Path(pytest_kbench.__file__).parent.rglob("*.py")
    if path.name != "kinds.py"
]
NODES = [node for source in SOURCES for node in ast.walk(source)]
FAILURES = {"TrialError", "Failure", "Ruling"}


def words(node):
    if isinstance(node, ast.IfExp):
        return words(node.body) | words(node.orelse)
    named = isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isidentifier()
    return {node.value} if named else set()


def given():
    flags, failures = set(), set()
    for call in (node for node in NODES if isinstance(node, ast.Call)):
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
        if name in ("flag", "_flag") and len(call.args) == 2:
            flags |= words(call.args[0])
        for keyword in call.keywords:
            if (name, keyword.arg) == ("Flag", "kind"):
                flags |= words(keyword.value)
            elif keyword.arg == "failure_kind" or (keyword.arg == "kind" and name in FAILURES):
                failures |= words(keyword.value)
    return flags, failures


def test_each_kind_that_is_given_is_listed():
    flags, failures = given()
    assert "tampering" in flags and "sandbox_lost" in failures
    assert flags - FLAG_KINDS.keys() == set()
    assert failures - {kind for kinds in FAILURE_KINDS.values() for kind in kinds} == set()


def test_each_listed_kind_is_in_the_source():
    listed = {*FLAG_KINDS, *(kind for kinds in FAILURE_KINDS.values() for kind in kinds)}
    assert listed - {word for node in NODES for word in words(node)} == set()
