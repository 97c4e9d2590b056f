"""Prints the public surface of the `pytest_kbench` that it imports, as JSON.

    python surface.py MANUAL.md

MANUAL.md is a release's manual, which says what is public besides `__all__`. The output maps each thing to
what it `offers`, which may only grow, and to what it `demands` of its user, which may only shrink.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
import sys
from pathlib import Path

import click
import pydantic
import pytest

import pytest_kbench
from pytest_kbench.cli.main import kbench

MANUAL = Path(sys.argv[1]).read_text()
SURFACE = {}


def note(name, offers=(), demands=()):
    SURFACE[name] = {"offers": sorted(offers), "demands": sorted(demands)}


def note_function(name, function, *, positions=True):
    offers, demands = [], []
    for position, one in enumerate(inspect.signature(function).parameters.values()):
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            offers.append(one.kind.description)
            continue
        offers += [one.name] * (one.kind is not one.POSITIONAL_ONLY)
        offers += [f"{one.name} at {position}"] * (positions and one.kind is not one.KEYWORD_ONLY)
        demands += [one.name] * (one.default is one.empty)
    note(f"{name}()", offers, demands)


def note_class(name, cls):
    """All of a record or a protocol is public, and of any other class what the manual names."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("pytest_kbench")]
    is_model = issubclass(cls, pydantic.BaseModel)
    is_record = is_model or dataclasses.is_dataclass(cls) or issubclass(cls, Exception)
    members = {key for base in ours for key in (*vars(base), *inspect.get_annotations(base))}
    members = {key for key in members if not key.startswith(("_", "model_config")) or key == "__call__"}
    if not (is_record or getattr(cls, "_is_protocol", False)):
        members = {key for key in members if re.search(rf"[`.]{key}\b", MANUAL) or key == "__call__"}
    note(
        name,
        [*members, *(f"is a {base.__name__}" for base in ours if base.__name__ in pytest_kbench.__all__)],
    )
    for key in members:
        if inspect.isroutine(method := getattr(cls, key, None)):
            note_function(f"{name}.{key}", method)
    if is_model:
        note(
            f"{name}()", cls.model_fields, [key for key, one in cls.model_fields.items() if one.is_required()]
        )
    elif (is_record or f"{name}(" in MANUAL) and inspect.isfunction(cls.__init__):
        note_function(name, cls)


def note_python_names():
    names = [("pytest_kbench", name) for name in pytest_kbench.__all__]
    for module, listed in re.findall(r"from (pytest_kbench\.[\w.]+) import (.+)", MANUAL):
        names += [(module, name) for name in listed.split(", ")]
    for module, listed in re.findall(r"(?s)`(pytest_kbench\.[\w.]+)` has (.+?)\.\n", MANUAL):
        names += [(module, name) for name in re.findall(r"`(\w+)`", listed)]
    for module, name in names:
        with contextlib.suppress(ImportError, AttributeError):  # the comparison reports it
            value = getattr(importlib.import_module(module), name)
            note(f"{module}.{name}", value if isinstance(value, dict) else ())
            if inspect.isclass(value):
                note_class(name, value)
            elif callable(value):
                note_function(name, value)


def note_command(name, command):
    for one in command.params:
        offers = [*getattr(one.type, "choices", ()), *["several"] * (one.multiple or one.nargs < 0)]
        offers.append("switch" if getattr(one, "is_flag", False) else "value")
        for spelling in one.opts if isinstance(one, click.Option) else ["ARGUMENT"]:
            note(f"{name} {spelling}", [*offers, *SURFACE.get(f"{name} {spelling}", {}).get("offers", ())])
    required = [one for one in command.params if one.required]
    note(name, demands=[one.opts[0] if isinstance(one, click.Option) else "ARGUMENT" for one in required])
    if isinstance(command, click.Group):
        context = click.Context(command)
        for below in command.list_commands(context):
            note_command(f"{name} {below}", command.get_command(context, below))


class Hooks:
    def pytest_configure(self, config):
        for name, hook in vars(config.hook).items():
            if name.startswith("pytest_kbench_"):
                note(f"hook {name}", hook.spec.argnames)


def note_plugin():
    def printed(option):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            assert pytest.main([option], plugins=[Hooks()]) == 0
        return output.getvalue()

    for flag, takes in re.findall(r"(?m)^  (--kbench-[a-z-]+)(=?)", usage := printed("--help")):
        note(f"option {flag}", ["value" if takes else "switch"])
    for key, kind in re.findall(r"(?m)^  (kbench_\w+) \((\w+)\)", usage):
        note(f"ini {key}", [kind])
    for fixture in re.findall(r"(?m)^(kbench_\w+) ", printed("--fixtures")):
        note(f"fixture {fixture}")


note_python_names()
note_command("kbench", kbench)
note_plugin()
print(json.dumps(SURFACE))
