"""`kbench adapter`."""

from pathlib import Path
from typing import Any

import click

from pytest_kbench.cli.arguments import MILLISECONDS, PATH, flag
from pytest_kbench.cli.output import print_json

_KINDS = click.Choice(("cli", "python", "node"), case_sensitive=False)
_OUT = flag("--out", metavar="DIR", kind=PATH, help="A new or empty folder. Default: ./<name>.")


@click.group()
def adapter() -> None:
    """Make and check adapters, which connect your own agent."""


@adapter.command()
def profiles() -> None:
    """Print the profiles that `generate --hint` takes: name, tab, description."""
    from pytest_kbench.cli.adapter.repository import PROFILES

    for name, profile in PROFILES.items():
        click.echo(f"{name}\t{profile.description}")


@adapter.command()
@flag("--type", "kind", metavar="cli|python|node", kind=_KINDS, required=True, help="The runner's language.")
@flag("--name", metavar="NAME", required=True, help="Letters, digits, '_' and '-'.")
@_OUT
def init(kind: Any, name: str, out: Path | None) -> None:
    """Write a manifest, a runner to fill in and a README. Prints the files as JSON."""
    from pytest_kbench.cli.adapter.scaffold import init_adapter

    print_json(init_adapter(kind, name, out))


@adapter.command()
@flag("--adapter", "path", metavar="PATH", kind=PATH, required=True, help="Its folder or manifest.")
@flag("--timeout-ms", metavar="N", kind=MILLISECONDS, help="The limit for each mode. Default: 60000.")
def validate(path: Path, timeout_ms: int | None) -> int:
    """Check the manifest, then run the adapter once in each mode, as `kbench run` would.

    It works in an empty temporary folder. Prints a JSON report, and exits with 2 if that has an error.
    """
    from pytest_kbench.cli.adapter.validation import validate_adapter

    report = validate_adapter(path, timeout_ms)
    print_json(report)
    return 0 if report["ok"] else 2


@adapter.command()
@flag(
    "--repo",
    "--source",
    "source",
    metavar="PATH|URL",
    required=True,
    help="The agent's repository. Only a local one is read; nothing is fetched or run.",
)
@_OUT
@flag("--name", metavar="NAME", help="Default: from package.json, or the folder's name.")
@flag("--type", "kind", metavar="cli|python|node", kind=_KINDS, help="Default: inferred.")
@flag("--hint", metavar="PROFILE", help="From `kbench adapter profiles`. Default: inferred.")
@flag("--validate", metavar="true|false", help="`false` skips the validation.")
def generate(validate: str | None, **flags: Any) -> int:
    """Write an adapter for an agent's repository. Prints a JSON report; exits with 2 if it does not validate.

    The adapter runs the agent in the task's folder once KBENCH_CLI_COMMAND is set.

    \b
    KBENCH_CLI_COMMAND       `auto` for the recommended command, or any other
    KBENCH_CLI_PROMPT_FLAG   default: as found in the source, else --prompt
    KBENCH_CLI_MODEL_FLAG    default: as found, else --model
    KBENCH_CLI_OUTPUT_FLAG   default: as found, else --output-format
    KBENCH_CLI_OUTPUT_VALUE  default: text
    KBENCH_CLI_EXTRA_ARGS    placed last
    `none` turns a flag off; the prompt is then positional.
    """
    from pytest_kbench.cli.adapter.generation import generate_adapter

    generated = generate_adapter(**flags, validate=(validate or "").strip().lower() != "false")
    print_json(generated)
    return 0 if generated.get("validation", {"ok": True})["ok"] else 2
