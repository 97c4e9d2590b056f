"""`kbench init`, `doctor`, `eval`, `generate`, `import` and `mcp`: the commands for a project's own scenarios."""

import importlib.metadata
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from pytest_kbench.cli.arguments import JUDGE_MODEL, SECONDS, passed_to_pytest
from pytest_kbench.cli.output import print_json, text_format, text_or_json, write_output
from pytest_kbench.project.doctor import Diagnosis, examine, verdict
from pytest_kbench.project.evaluation import scenario_folder, trial_options, write_page
from pytest_kbench.project.generation import Proposal, chosen_trials, propose
from pytest_kbench.project.importing import ALREADY_THERE, import_cases
from pytest_kbench.project.init import start_project
from pytest_kbench.project.launch import launch
from pytest_kbench.project.trace_files import Omissions
from pytest_kbench.records.errors import UsageError
from pytest_kbench.reports.figures import counted
from pytest_kbench.reports.functions import render_report
from pytest_kbench.runs.listing import find_runs
from pytest_kbench.system.text import printable

_THEN = """\
Then: kbench view                                     read the trials, and label them
      kbench import FILE                              make scenarios of production traces
      kbench eval -- --kbench-harness=URL             test a running service
      kbench eval -- --kbench-concurrency=8           run many trials at once
      kbench eval -- --kbench-cache=evals/recording   pay only for what changed
      kbench baseline -o evals/baseline.json          keep a run to gate on"""


@click.command()
@click.option("--blank", is_flag=True, help="Make the folders, and no example.")
@click.option(
    "--force", is_flag=True, help="Write the example even beside your scenarios, replacing its files."
)
def init(blank: bool, force: bool) -> None:
    """Make evals/ in this folder, with an example that `kbench eval` passes with no key."""

    started = start_project(blank=blank, force=force)
    for name in (*(f"{folder}/" for folder in started.directories_created), *started.files_written):
        click.echo(f"wrote {name}")
    if started.example_already_existed and not force:
        click.echo("There are scenarios already, so no example was written. --force writes it.")
    if started.provider:
        click.echo(
            f"Your {started.provider} key is set, so the scenario `triage` makes two short paid calls."
        )
    click.echo()
    _show(examine(offline=True, programs=False))
    click.echo("\nNext: " + ("write a scenario, then run `kbench eval`." if blank else "kbench eval"))
    click.echo(_THEN)


@click.command()
@click.option(
    "--model", "models", multiple=True, metavar="PROVIDER/NAME", help="Call this model. Repeatable."
)
@click.option("--offline", is_flag=True, help="Call no provider, even one that has a key.")
@text_or_json
def doctor(models: tuple[str, ...], offline: bool, format: str) -> int:
    """Check the scenarios, keys, tracing, sandboxes and harnesses, and say how to fix each.

    A small agent calls a scripted model through the gateway, and then each provider that has a key, for a
    few tokens. What is merely not set up is no fault.
    """

    if models and offline:
        raise click.UsageError("--model makes a call, which --offline forbids. Give one of the two.")
    findings = examine(models=models, offline=offline)
    result = verdict(findings)
    if format == "json":
        print_json(result)
    else:
        _show(findings)
        click.echo("\nReady." if result["ready"] else f"\nTo fix: {', '.join(result['hard_failures'])}.")
    return 0 if result["ready"] else 1


def _show(findings: Sequence[Diagnosis]) -> None:
    width = max(len(finding.name) for finding in findings)
    for finding in findings:
        mark = "ok" if finding.ok else "FAIL" if finding.hard else "--"
        detail = finding.detail.replace("\n", "\n" + " " * (width + 8))
        click.echo(printable(f"{mark:4}  {finding.name:{width}}  {detail}"))


@click.command("eval")
@click.option("--scenario-dir", type=Path, help="Default: evals/scenarios, else .kensa/scenarios.")
@click.option("-s", "--scenario-id", "ids", multiple=True, metavar="ID", help="Only this one. Repeatable.")
@click.option(
    "--timeout",
    type=SECONDS,
    metavar="SECONDS",
    help="The agent's limit in a trial.",
)
@JUDGE_MODEL
@click.option("--dry-run", is_flag=True, help="Validate and list the trials, and run none.")
@text_format
@passed_to_pytest
def evaluate(
    scenario_dir: Path | None,
    ids: tuple[str, ...],
    timeout: float | None,
    judge: str | None,
    dry_run: bool,
    format: str,
    pytest_args: tuple[str, ...],
) -> int:
    """Run and grade this project's scenarios, and write a page about the run."""

    if dry_run and format != "terminal":
        raise click.UsageError(f"--dry-run gives no results to write as {format}. Leave --format out.")
    options = trial_options(scenario_folder(scenario_dir), ids, timeout_s=timeout, judge=judge)
    listing = ("--collect-only", "-q") if dry_run else ()
    done = launch(options, (*listing, *pytest_args), quiet=format != "terminal")
    # Where stdout is for a program, pytest's account and a gate's verdict still reach the log.
    click.echo(done.output, err=True, nl=False)
    if done.folder:
        if format == "json":
            print_json([result.to_json() for run in find_runs(done.folder) for result in run.results()])
        elif format == "markdown":
            write_output(render_report([done.folder], format="markdown"))
        page = click.format_filename(os.path.relpath(write_page(done.folder)))
        click.echo(f"Report: {page}", err=format != "terminal")
    return done.exit_code


def _words(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError:
        words = []
    if not words:
        raise click.UsageError(f"--run-command takes a line such as 'python agent.py', not {command!r}.")
    return words


@click.command()
@click.option("--run-id", metavar="RUN", help="The run to learn from. Default: the latest.")
@click.option(
    "--trace",
    "traces",
    multiple=True,
    metavar="ID|FILE",
    help="Only this instance of the run, or this file of spans or chats. Repeatable.",
)
@click.option("-n", "--count", type=click.IntRange(1, 20), default=3, show_default=True, help="How many.")
@click.option("--model", metavar="PROVIDER/NAME", help="The writer. Default: the judge's model.")
@click.option("--dry-run", is_flag=True, help="Print the scenarios, and write none.")
@click.option("--force", is_flag=True, help="Replace a file of the same name.")
@click.option("--scenario-dir", "target", type=Path, help="Where they go. Default: the project's scenarios.")
@click.option("--source-scenario-dir", "source", type=Path, help="The scenarios that the trials came from.")
@click.option(
    "--run-command",
    "commands",
    type=_words,
    multiple=True,
    metavar="'PROGRAM ARGS'",
    help="The agent. Default: the one that each trial used. Repeatable.",
)
def generate(run_id: str | None, traces: tuple[str, ...], dry_run: bool, count: int, **flags: Any) -> int:
    """Have a model write new scenarios from stored trials.

    Each is validated before it is written. The model writes inputs and checks, never a command.
    """

    omissions = Omissions()
    proposal = propose(chosen_trials(run_id, traces, omissions), count=count, **flags)
    _deliver(proposal, omissions, dry_run)
    if len(proposal.files) < count:
        click.echo(f"warning: {len(proposal.files)} of {count} scenarios are usable.", err=True)
    if proposal.files and not dry_run:
        click.echo("A model wrote these. Read them before `kbench eval` gives their input to your agent.")
    return 0 if proposal.files else 1


def _deliver(proposal: Proposal, omissions: Omissions, dry_run: bool) -> None:
    if dry_run:
        click.echo(printable("".join(f"---\n{text}" for text in proposal.files.values())), nl=False)
    else:
        proposal.write()
        for file in proposal.files:
            click.echo(printable(f"wrote {file}"))
    for problem in (*omissions.lines(), *proposal.problems):
        click.echo(printable(f"left out {problem}"), err=True)


@click.command("import")
@click.argument("files", nargs=-1, required=True, metavar="FILE...", type=Path)
@click.option(
    "--run-command",
    "command",
    type=_words,
    metavar="'PROGRAM ARGS'",
    help="The agent. Default: the one that the project's scenarios use.",
)
@click.option("--stdin", is_flag=True, help="Give the agent its input on stdin, and not as an argument.")
@click.option("--judge", metavar="NAME", help="Also grade by this rubric, such as matches_expected.")
@click.option(
    "--limit", type=click.IntRange(1), default=100, show_default=True, help="The most scenarios to write."
)
@click.option("--dry-run", is_flag=True, help="Print the scenarios, and write none.")
@click.option("--scenario-dir", "target", type=Path, help="Where they go. Default: the project's scenarios.")
def import_traces(files: tuple[Path, ...], dry_run: bool, **flags: Any) -> int:
    """Make scenarios of production traces or chats, with no model.

    FILE is OTLP JSON with gen_ai or OpenInference spans, or JSONL of OpenAI-style chats. It may be gzipped.
    """
    imported = import_cases(files, **flags)
    _deliver(imported, imported.omissions, dry_run)
    notes = {
        f"Secrets are masked in {imported.masked} of them.": imported.masked,
        f"In {imported.weak}, any answer passes. Add checks, or import with --judge.": imported.weak,
        "They name no agent: run them with --kbench-harness, or add a run_command.": not imported.command,
        "Read them before you commit or run them: names and addresses are not masked.": True,
    }
    click.echo(f"{counted(len(imported.files), 'new scenario')}.", err=True)
    for note in filter(notes.get, notes) if imported.files else ():
        click.echo(note, err=True)
    return 0 if imported.files or imported.omissions.counts[ALREADY_THERE] else 1


_INSTALL = "Install pytest-kbench with its extra `mcp`, or run: pip install 'mcp>=2.4,<3'"


@click.command()
@click.option("--http", is_flag=True, help="Serve streamable HTTP at /mcp, in place of stdio.")
@click.option("--host", metavar="HOST", help="With --http: 127.0.0.1 (default), localhost or ::1.")
@click.option("--port", type=click.IntRange(0, 65535), help="With --http. Default: 8765; 0 picks a free one.")
@click.option(
    "--project",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The project's folder. Default: the current one.",
)
def mcp(http: bool, host: str | None, port: int | None, project: Path | None) -> None:
    """Serve this project's scenarios and runs to a coding agent, over the Model Context Protocol."""
    if not http and (host is not None or port is not None):
        raise click.UsageError("--host and --port go with --http.")
    try:
        version = importlib.metadata.version("mcp")
    except importlib.metadata.PackageNotFoundError:
        raise UsageError(f"kbench mcp needs the MCP SDK. {_INSTALL}") from None
    if version.startswith(("0.", "1.")):
        raise UsageError(f"kbench mcp needs version 2 of the MCP SDK, not {version}. {_INSTALL}")
    from pytest_kbench.mcp.server import serve_http, serve_stdio

    os.chdir(project or os.curdir)
    if http:
        serve_http(host or "127.0.0.1", 8765 if port is None else port)
    else:
        serve_stdio()
