"""The `kbench` command. Each subcommand is imported only when it runs."""

import os
import pkgutil
import sys
from collections.abc import Iterator, Sequence

import click

import pytest_kbench
from pytest_kbench.cli.arguments import ARGUMENTS
from pytest_kbench.records.errors import KbenchError, choices
from pytest_kbench.system.text import printable

JOBS = {
    "Evaluate your agent": {
        "init": "project:init",
        "doctor": "project:doctor",
        "eval": "project:evaluate",
        "generate": "project:generate",
        "import": "project:import_traces",
    },
    "Run a benchmark": {
        "benchmark": "original.benchmark:benchmark",
        "audit": "audit:audit",
        "merge": "merge:merge",
        "workflow": "original.workflow:workflow",
    },
    "Connect an agent": {
        "harness": "original.harness:harness",
        "adapter": "adapter.command:adapter",
        "run": "original.run:run",
    },
    "Read the results": {
        "view": "view:view",
        **{name: f"reports:{name}" for name in ("runs", "report", "compare", "analyze", "export")},
    },
    "Grade a run again": {"regrade": "judge:regrade", "judge": "judge:judge"},
    "Gate a change": {"baseline": "reports:baseline", "gate": "reports:gate"},
    "Serve a coding agent": {"mcp": "project:mcp"},
}
COMMANDS = {name: place for commands in JOBS.values() for name, place in commands.items()}

_FIRST_SCREEN = """\
Usage: kbench COMMAND [OPTIONS]

  Agent evals as ordinary pytest tests.

{jobs}

Examples:
  kbench init && kbench eval
  kbench benchmark run --benchmark swe --dataset sample --harness oracle
  kbench report -o report.html

`kbench COMMAND --help` shows one command, and `pytest --help` the --kbench-*
options that may follow `--`. `kbench --version` gives the version. The whole
reference follows."""

_TIMEOUTS = (
    ("swe, tb2 and scenarios", "the instance's own limit, if it has one; else the harness's"),
    ("codex, claude-code, gemini-cli", "1800"),
    ("a scenario's run_command", "300"),
    ("any other harness", "1200"),
    ("tau and tau2", "300 for each step"),
    ("sae", "1800 for the exam"),
)

EXIT_CODES = (
    ("any command", "0", "success"),
    ("any command", "1", "bad input: a message on stderr, and nothing ran"),
    ("any command", "130", "interrupted"),
    ("run", "2", "the status is not ok"),
    ("benchmark run, workflow", "2", "a trial is missing or ended in an error; a low score gives 0"),
    ("merge", "2", "a shard or a trial is missing"),
    ("harness validate", "2", "the harness does not fit"),
    ("adapter validate, adapter generate", "2", "the adapter does not validate"),
    ("eval", "1", "a trial does not pass"),
    ("eval", "2", "stopped by a cost cap or by provider errors"),
    ("regrade", "1", "a trial is left out, is missing or ended in an error"),
    ("judge", "1", "the same, or a trial does not pass"),
    ("judge validate", "1", "a rate is below the threshold, or an example got no verdict"),
    ("doctor", "1", "something is broken"),
    ("generate, import", "1", "no scenario was usable"),
    ("audit", "1", "an instance is broken, flaky or free"),
    ("audit", "10", "errors leave that open"),
    ("gate, and a run with a gate", "1", "the gate failed"),
    ("gate, and a run with a gate", "10", "errors or missing trials leave it undecided"),
)


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _reference() -> Iterator[str]:
    from pytest_kbench.cli.original.harness import DESCRIPTORS
    from pytest_kbench.providers.access import PROVIDERS

    # A descriptor names only the original's four benchmarks. What can run tau can run tau2.
    harnesses = [
        (one.id, ",".join(one.benchmarks).replace("tau", "tau,tau2"), one.description)
        for one in DESCRIPTORS.values()
    ]
    yield f"Harnesses, for --harness:\n{_table(harnesses)}"
    providers = [
        (one.name, ", ".join(one.key_variables), ", ".join(one.url_variables)) for one in PROVIDERS.values()
    ]
    yield (
        "Providers, for --model PROVIDER/NAME, with the variables of their key and address:\n"
        f"{_table(providers)}\n"
        "  A .env file may hold them. --api-key-env and --base-url win. KBENCH_JUDGE_MODEL names the judge, and\n"
        "  KBENCH_RETRY_MAX_ATTEMPTS how often a call is tried."
    )
    yield f"Timeouts of the agent in seconds, unless --timeout is given:\n{_table(_TIMEOUTS)}"
    yield f"Exit codes:\n{_table(EXIT_CODES)}"


class _LazyGroup(click.Group):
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
        jobs = _table([(job, ", ".join(commands)) for job, commands in JOBS.items()])
        return "\n\n\n".join([_FIRST_SCREEN.format(jobs=jobs), *_reference(), *_help_below(ctx)])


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
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(pytest_kbench.__version__)
def kbench() -> None:
    """Agent evals as ordinary pytest tests."""
    if sys.platform == "win32":
        raise click.ClickException("kbench needs Linux or macOS. On Windows, run it inside WSL.")


def main() -> int:
    """A command returns its exit code, or None for 0. A usage error is 1."""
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
        _drop_unread_output()
    click.echo(printable(message), err=True)
    return 1


def _drop_unread_output() -> None:
    """After `| head`, Python's own last flush would print an error."""
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
