"""How commands take their arguments: flags that may be left blank, and what follows `--`."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import click

from pytest_kbench.records.errors import UsageError

ARGUMENTS = "kbench.arguments"
"""The key of the whole command line in `Context.meta`."""

_Function = TypeVar("_Function", bound=Callable[..., Any])


def flag(
    *names: str, metavar: str, help: str, kind: Any = None, required: bool = False
) -> Callable[[_Function], _Function]:
    """An option whose blank value counts as unset, since workflows pass every input, filled in or not."""

    def convert(ctx: click.Context, param: click.Parameter, value: str | None) -> Any:
        if value is None or not value.strip():
            if required:
                raise click.MissingParameter(ctx=ctx, param=param)
            return None
        return value if kind is None else kind.convert(value.strip(), param, ctx)

    return click.option(*names, metavar=metavar, help=help, required=required, callback=convert)


def passed_to_pytest(function: _Function) -> _Function:
    """Give the command `pytest_args`: what follows `--`. A stray word before it is an error."""

    def check(ctx: click.Context, param: click.Parameter, words: tuple[str, ...]) -> tuple[str, ...]:
        if words and ctx.meta[ARGUMENTS][-len(words) - 1 :] != ("--", *words):
            ctx.fail(
                f"Unexpected word {words[0]!r}. Quote a value with spaces; put pytest's arguments after --."
            )
        return words

    return click.argument("pytest_args", nargs=-1, metavar="[-- PYTEST_ARGS]", callback=check)(function)


@contextlib.contextmanager
def own_flag_names() -> Iterator[None]:
    """Have a `UsageError` from pytest name this command's flag, where it has one for the option."""
    own = {name for param in click.get_current_context().command.params for name in param.opts}

    def renamed(option: re.Match[str]) -> str:
        name = "--model-name" if option[1] == "model" else f"--{option[1]}"
        return name if name in own else option[0]

    try:
        yield
    except UsageError as error:
        raise UsageError(re.sub(r"--kbench-([a-z-]+)", renamed, str(error))) from error


BENCHMARKS = click.Choice(("swe", "tb2", "tau", "sae"), case_sensitive=False)
PATH = click.Path(path_type=Path, resolve_path=True)
MILLISECONDS = click.IntRange(1, 10**12)

ADAPTER = flag("--adapter", metavar="PATH", kind=PATH, help="For custom-adapter: its folder or manifest.")
MODEL_NAME = flag(
    "--model-name", metavar="PROVIDER/MODEL", help="Required by the harnesses that call a model themselves."
)
BASE_URL = flag("--base-url", metavar="URL", help="The provider's address.")
RUN_DIR = flag(
    "--run-dir", metavar="DIR", kind=PATH, help="A new or empty folder. Default: .kbench/runs/<run-id>."
)
