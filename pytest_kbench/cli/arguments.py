"""How commands take their arguments: flags that may be left blank, and what follows `--`."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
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


def split_at_dashes(words: Sequence[str], *, most: int) -> tuple[Sequence[str], Sequence[str]]:
    """The command's own words, of which there may be `most`, and those after `--`, which are pytest's."""
    ctx = click.get_current_context()
    line = ctx.meta[ARGUMENTS]
    own = next((at for at in range(len(words)) if line[at - len(words) - 1] == "--"), len(words))
    if own > most:
        ctx.fail(
            f"Unexpected word {words[most]!r}. Quote a value with spaces; put pytest's arguments after --."
        )
    return words[:own], words[own:]


passed_to_pytest = click.argument(
    "pytest_args",
    nargs=-1,
    metavar="[-- PYTEST_ARGS]",
    callback=lambda ctx, param, words: split_at_dashes(words, most=0)[1],
)


@contextlib.contextmanager
def own_flag_names() -> Iterator[None]:
    """Have a `UsageError` from pytest name this command's flag, where it has one for the option."""
    own = {param.opts[0] for param in click.get_current_context().command.params}

    def renamed(option: re.Match[str]) -> str:
        return name if (name := f"--{option[1]}") in own else option[0]

    try:
        yield
    except UsageError as error:
        raise UsageError(re.sub(r"--kbench-([a-z-]+)", renamed, str(error))) from error


PATH = click.Path(path_type=Path, resolve_path=True)
SECONDS = click.FloatRange(0, 10**9, min_open=True)
MILLISECONDS = click.IntRange(1, 10**12)

BENCHMARK = flag(
    "--benchmark",
    metavar="NAME",
    kind=click.types.convert_type(str.lower),
    required=True,
    help="From `kbench benchmark list`.",
)
ADAPTER_PATH = flag(
    "--adapter", metavar="PATH", kind=PATH, help="For custom-adapter: its folder or manifest."
)
MODEL_NAME = flag("--model", "--model-name", "model_name", metavar="PROVIDER/NAME", help="The agent's model.")
BASE_URL = flag("--base-url", metavar="URL", help="The provider's address.")
RUN_DIR = flag(
    "--run-dir", metavar="DIR", kind=PATH, help="A new or empty folder. Default: .kbench/runs/<run-id>."
)
JUDGE_MODEL = click.option(
    "--judge-model", "--model", "judge", metavar="PROVIDER/NAME", help="The judge's model."
)


def timeout(help: str) -> Callable[[_Function], _Function]:
    """`--timeout` and `--timeout-ms`. The command passes both to `seconds`."""
    in_s = flag("--timeout", "timeout_s", metavar="SECONDS", kind=SECONDS, help=help)
    in_ms = flag("--timeout-ms", metavar="N", kind=MILLISECONDS, help="The same, in milliseconds.")
    return lambda function: in_s(in_ms(function))


def seconds(timeout_s: float | None, timeout_ms: int | None) -> float | None:
    if timeout_s and timeout_ms:
        raise UsageError("--timeout and --timeout-ms are the same limit. Give one of the two.")
    return timeout_ms / 1000 if timeout_ms else timeout_s
