"""`kbench run`: one harness, once, in the user's folder."""

import sys
from pathlib import Path
from typing import Any

import click

from pytest_kbench.cli.arguments import (
    ADAPTER,
    BASE_URL,
    BENCHMARKS,
    MILLISECONDS,
    MODEL_NAME,
    PATH,
    RUN_DIR,
    flag,
    own_flag_names,
    passed_to_pytest,
)
from pytest_kbench.system.text import printable


@click.command(short_help="Run one harness once on your own prompt, ungraded.")
@flag(
    "--benchmark",
    metavar="swe|tb2|tau|sae",
    kind=BENCHMARKS,
    required=True,
    help="tau is one step in session mode; the others are one task.",
)
@flag(
    "--harness",
    metavar="NAME|PATH",
    help="From `kbench harness list`, or an agent's folder. Required without --adapter.",
)
@ADAPTER
@MODEL_NAME
@flag("--instruction", metavar="TEXT", help="The prompt, in task mode.")
@flag("--messages-file", metavar="PATH", kind=PATH, help="For tau: a JSON list of OpenAI chat messages.")
@flag("--tools-file", metavar="PATH", kind=PATH, help="For tau: a JSON list of OpenAI tools.")
@flag("--run-id", metavar="ID", help="Default: run-<time>.")
@flag("--instance-id", metavar="ID", help="Default: <benchmark>-instance.")
@RUN_DIR
@flag(
    "--workdir",
    metavar="DIR",
    kind=click.Path(exists=True, file_okay=False, path_type=Path, resolve_path=True),
    help="Where the agent works. Default: the current folder.",
)
@flag(
    "--store-dir", metavar="DIR", kind=PATH, help="The kode SDK's store; adapters get it as config.storeDir."
)
@flag("--temperature", metavar="X", kind=click.FloatRange(0), help="For harnesses that take one.")
@flag(
    "--timeout-ms",
    metavar="N",
    kind=MILLISECONDS,
    help="Default: 300000 for tau, 1800000 for sae and the agent CLIs, else 1200000.",
)
@BASE_URL
@flag("--api-key-env", metavar="NAME", help="The variable that holds the provider's key.")
@flag(
    "--config-mode",
    metavar="inherit|isolated",
    kind=click.Choice(("inherit", "isolated"), case_sensitive=False),
    help="Whether an agent CLI uses your own login and settings.",
)
@flag("--proxy-url", metavar="URL", help="Stands for each of the next three that is not given.")
@flag("--http-proxy", metavar="URL", help="Sets HTTP_PROXY and http_proxy.")
@flag("--https-proxy", metavar="URL", help="Sets HTTPS_PROXY and https_proxy.")
@flag("--all-proxy", metavar="URL", help="Sets ALL_PROXY and all_proxy.")
@flag("--no-proxy", metavar="LIST", help="Sets NO_PROXY and no_proxy.")
@passed_to_pytest
def run(**flags: Any) -> int:
    """Run one harness once, on this machine, with no isolation, and print its final text.

    No dataset is loaded and nothing is graded: `ok` means that the harness finished. The result goes to a run
    directory. Exits with 0 if the status is ok, else 2.
    """
    from pytest_kbench.cli.original.single import Request, run_once

    with own_flag_names():
        result, folder = run_once(Request(**flags))
    if text := result.final_text:
        click.echo(printable(text) if sys.stdout.isatty() else text.encode(errors="replace"))
    notes = [f"{note.kind}: {note.detail}" for note in result.integrity if note.kind != "unverified_excuse"]
    if not result.ok:
        why = result.error.message if result.error else result.failure_kind or "the harness did not finish"
        notes += [f"{result.status}: {why}", f"results: {folder}"]
    for note in notes:
        click.echo(printable(note), err=True)
    return 0 if result.ok else 2
