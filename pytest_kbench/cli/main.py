"""The `kbench` command. Each subcommand is imported only when it runs."""

import gc
import pkgutil
import sys
from collections.abc import Iterator

import click

import pytest_kbench
from pytest_kbench.cli.arguments import ARGUMENTS
from pytest_kbench.records.errors import KbenchError, choices
from pytest_kbench.system.text import printable

COMMANDS = {
    "run": "original.run:run",
    "benchmark": "original.benchmark:benchmark",
    "harness": "original.harness:harness",
    "adapter": "adapter.command:adapter",
    "init": "project:init",
    "doctor": "project:doctor",
    "eval": "project:evaluate",
    "generate": "project:generate",
    "analyze": "reports:analyze",
    "judge": "judge:judge",
    "runs": "reports:runs",
    "report": "reports:report",
    "compare": "reports:compare",
    "baseline": "reports:baseline",
    "gate": "reports:gate",
    "audit": "audit:audit",
    "regrade": "judge:regrade",
    "workflow": "original.workflow:workflow",
    "merge": "merge:merge",
    "mcp": "mcp:mcp",
}

_EXIT_CODES = """\
Exit codes, unless a command says otherwise: 0 success; 1 bad input, nothing ran; 2 it ran and the result
is not ok; 130 interrupted. `kbench COMMAND --help` shows one command, and `pytest --help` the --kbench-*
options that may follow `--`."""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            ctx.fail(f"No such command {cmd_name!r}. {choices(cmd_name, COMMANDS, most=len(COMMANDS))}")
        command: click.Command = pkgutil.resolve_name(f"pytest_kbench.cli.{COMMANDS[cmd_name]}")
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args or args[0] == "help":
            args = [*args[1:], "--help"]
        ctx.meta[ARGUMENTS] = tuple(args)
        return super().parse_args(ctx, args)

    def get_help(self, ctx: click.Context) -> str:
        return "\n\n\n".join([super().get_help(ctx), *_help_below(ctx)])


def _help_below(ctx: click.Context) -> Iterator[str]:
    """The help of every command below this one that does work itself."""
    if isinstance(group := ctx.command, click.Group):
        for name in group.list_commands(ctx):
            if command := group.get_command(ctx, name):
                inner = click.Context(command, parent=ctx, info_name=name)
                if not isinstance(command, click.Group) or command.invoke_without_command:
                    yield command.get_help(inner)
                yield from _help_below(inner)


@click.group(
    cls=_Commands,
    epilog=_EXIT_CODES,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(pytest_kbench.__version__)
def kbench() -> None:
    """Agent evals as ordinary pytest tests."""
    if sys.platform == "win32":
        raise click.ClickException("kbench needs Linux or macOS. On Windows, run it inside WSL.")


def main() -> int:
    """A command returns its exit code, or None for 0. A usage error is 1."""
    gc.set_threshold(100_000)  # start-up makes many objects and little garbage
    try:
        return kbench.main(prog_name="kbench", standalone_mode=False) or 0
    except click.ClickException as error:
        message = error.format_message()
    except KbenchError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
    except click.Abort:
        return 130
    finally:
        gc.freeze()  # saves the collection at exit
    click.echo(printable(message), err=True)
    return 1
