"""Where a command's document goes: the terminal, or a file."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import click

from pytest_kbench.records.errors import UsageError
from pytest_kbench.runs.listing import is_file_of_run

text_format = click.option(
    "--format",
    type=click.Choice(["terminal", "markdown", "json"], case_sensitive=False),
    default="terminal",
    show_default=True,
)


def write_output(parts: Iterable[bytes], file: Path | None = None) -> None:
    """A regular file is replaced only once the new one is whole."""
    if file is None:
        sys.stdout.buffer.writelines(parts)
        sys.stdout.buffer.flush()
        return

    if is_file_of_run(file):
        raise UsageError(f"{file} belongs to a run directory. Choose another name.")
    special = file.is_symlink() or (file.exists() and not file.is_file())  # such as /dev/stdout
    aside = file if special else Path(f"{file}.{os.getpid()}.tmp")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with open(aside, "wb") as output:
            output.writelines(parts)
        if not special:
            os.replace(aside, file)
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}.") from error
    finally:
        if not special:
            with contextlib.suppress(OSError):
                aside.unlink()


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, default=str))


text_or_json = click.option(
    "--format", type=click.Choice(["text", "json"], case_sensitive=False), default="text", show_default=True
)
