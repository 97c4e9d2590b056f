"""How an agent's command line takes its prompt and its model, as far as its source shows."""

import re

from pytest_kbench.cli.adapter.commands import Candidate, is_agent_code
from pytest_kbench.cli.adapter.source import Source

_PROMPT_NAMES = ("prompt", "instruction", "task", "message", "query", "question", "goal", "input")
_MOST_FILES = 200
_PARSER = re.compile(
    r"argparse|\bclick\b|\btyper\b|commander|yargs|parseArgs|minimist|\b(?:sys|process)\.argv"
)
_OPTIONS = (
    r"""["'`](?:-\w[, |]+)?--([a-z][\w-]*)""",  # argparse, click, commander, and by hand
    r"""\.option\(\s*["']([a-z][\w-]*)["']""",  # yargs
    r"""["']?\b([a-z][\w-]*)["']?: *\{[^{}]{0,80}\btype: *["']string""",  # node:util
)
_TYPER_OPTION = r"\b([a-z]\w*): *[^\n=(]{0,60}(?:= *)?typer\.Option"
_POSITIONALS = (
    r"""(?:add_argument|\.argument|\.arguments|\.positional)\(\s*["'`][<\[]?([a-zA-Z]\w*)""",
    r"""\.command\(\s*["'`][\w$]+ [<\[](\w+)""",
    r"\b([a-z]\w*): *[^\n=(]{0,60}(?:= *)?typer\.Argument",
    r"(\bsys\.argv\[1|\bprocess\.argv\[2|\bprocess\.argv\.slice\(2\)|allowPositionals: *true|\btyper\.(?:run|Typer)\()",
)
_SUBCOMMAND = re.compile(r"""(?:add_parser|\.command)\(\s*["'`](run|exec|solve|ask)\b""")
_GROUP_COMMAND = re.compile(r"(?m)^(?:async )?def (run|exec|solve|ask)\(")


def find_flags(source: Source, command: Candidate) -> dict[str, str]:
    """The bridge's `flags`. Empty where the source shows no way to pass a prompt."""
    entry = source.read(command.file) if command.file else ""
    if _PARSER.search(entry) and (flags := _flags_in(entry)):
        return flags
    others = map(source.read, [name for name in source.files if is_agent_code(name)][:_MOST_FILES])
    return _flags_in("\n".join(filter(_PARSER.search, others)))


def _flags_in(code: str) -> dict[str, str]:
    options = {name for pattern in _OPTIONS for name in re.findall(pattern, code)}
    options |= {name.replace("_", "-") for name in re.findall(_TYPER_OPTION, code)}
    positionals = {name.lower() for pattern in _POSITIONALS for name in re.findall(pattern, code)}

    def first(*names: str) -> str:
        return next((f"--{name}" for name in names if name in options), "none")

    prompt = "none" if positionals & set(_PROMPT_NAMES[:3]) else first(*_PROMPT_NAMES)
    if prompt == "none" and not positionals:
        return {}
    flags = {
        "promptFlag": prompt,
        "modelFlag": first("model", "model-name", "model_name"),
        "outputFlag": first("output-format"),
    }
    is_group = "click.group" in code or ("typer.Typer(" in code and code.count(".command(") > 1)
    if subcommand := _SUBCOMMAND.search(code) or (_GROUP_COMMAND.search(code) if is_group else None):
        flags["subcommand"] = subcommand[1]
    return flags
