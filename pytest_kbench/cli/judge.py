"""`kbench judge` and `kbench judge validate`"""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from pytest_kbench.cli.output import text_or_json
from pytest_kbench.reports.blocks import one_line
from pytest_kbench.reports.figures import percent, percent_range

_MOST_LINES = 20
_model = click.option("--model", metavar="PROVIDER/NAME", help="The judge's model.")


class _RunOrCommand(click.Group):
    """A first word that is no subcommand is a run."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] in self.commands:
            return super().parse_args(ctx, args)
        ctx.allow_interspersed_args = True
        return click.Command.parse_args(self, ctx, args)


@click.group(cls=_RunOrCommand, invoke_without_command=True, subcommand_metavar="[RUN | validate ...]")
@_model
@click.option("--scenarios", type=click.Path(path_type=Path), help="Grade by these. Default: the run's own.")
@click.option("--run-dir", type=click.Path(path_type=Path), help="Where the new run goes.")
@click.option("--record", type=click.Path(path_type=Path), help="Save the judge's calls in this folder.")
@click.option(
    "--replay", type=click.Path(path_type=Path), help="Answer them from this recording, with no key."
)
@text_or_json
@click.pass_context
def judge(
    ctx: click.Context,
    model: str | None,
    scenarios: Path | None,
    run_dir: Path | None,
    record: Path | None,
    replay: Path | None,
    format: str,
) -> int | None:
    """Grade a stored run of scenarios again, without running the agent.

    Today's checks and judge decide, and the results are a new run. RUN is a run directory or its name in
    .kbench/runs, by default the latest. The exit code is 0 if every trial passes, else 1.
    """
    if ctx.invoked_subcommand:
        return None
    if ctx.args[1:]:
        raise click.UsageError(
            f"judge takes one run, not {' '.join(ctx.args)}. Put options after `validate`."
        )
    from pytest_kbench.project.judge import judge_run
    from pytest_kbench.reports.overview import closing_lines

    judged = judge_run(
        next(iter(ctx.args), None),
        model=model,
        scenarios=scenarios,
        run_dir=run_dir,
        record=record,
        replay=replay,
    )
    summary = judged.summary
    if format == "json":
        changed = [
            {"instanceId": new.instance_id, "attempt": new.attempt, "before": old.status, "after": new.status}
            for old, new in judged.changed
        ]
        answer = {"runDir": str(judged.run.path), "changed": changed, "leftOut": judged.skipped}
        click.echo(json.dumps(answer | {"summary": summary}, indent=2))
    else:
        lines = [f"left out {id}: {why}" for id, why in judged.skipped.items()]
        for old, new in judged.changed:
            why = new.reason or (new.error and new.error.message)
            lines.append(
                f"{new.instance_id}: {old.status} -> {new.status}" + (f" ({why[:200]})" if why else "")
            )
        more = [f"and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
        for line in [*lines[:_MOST_LINES], *more] or ["No trial changed its status."]:
            click.echo(one_line(line))
        click.echo("\n".join(closing_lines([(judged.run, summary)])))
        click.echo(one_line(f"New run: {os.path.relpath(judged.run.path)}"))
    return int(bool(judged.skipped) or summary["passed"] < summary["planned"])


@judge.command()
@click.argument("name")
@click.option("--labels", type=click.Path(path_type=Path), help="Default: labels/NAME.yaml beside judges/.")
@click.option(
    "--threshold",
    type=click.FloatRange(0, 1),
    default=0.9,
    show_default=True,
    help="The least for each rate.",
)
@_model
@text_or_json
def validate(name: str, labels: Path | None, threshold: float, model: str | None, format: str) -> int:
    """Measure a judge's true-positive and true-negative rates on labelled examples.

    NAME is a judge's name or its file. The exit code is 0 if both rates reach the threshold, else 1.
    """
    from pytest_kbench.cli.judge_validation import validate_judge

    report = validate_judge(name, labels=labels, model=model, threshold=threshold)
    click.echo(json.dumps(report, indent=2) if format == "json" else "\n".join(map(one_line, _lines(report))))
    return 0 if report["trusted"] else 1


def _lines(report: Mapping[str, Any]) -> Iterator[str]:
    yield f"judge {report['judge']} on {report['model']}"
    for title, key in (("true-positive", "truePositive"), ("true-negative", "trueNegative")):
        rate = report[key]
        figure = (
            f"{percent(rate['rate'])} (95% interval {percent_range(rate['interval'])})"
            if rate["of"]
            else "unknown"
        )
        yield f"{title} rate: {rate['agreed']} of {rate['of']}, {figure}"
    for one in (*report["disagreements"], *report["errors"]):
        yield f"example {one['number']}: labelled {one['label']}, judged {one['verdict']}: {one['reasoning'][:200]}"
    for number in report["alsoInJudgeFile"]:
        yield f"example {number} is also in the judge file, so the judge was shown its label"
    if report["errors"]:
        yield "Not trusted: some examples got no verdict."
    elif report["trusted"]:
        yield f"Both rates reach {percent(report['threshold'])}."
    else:
        yield f"Not trusted: a rate is below {percent(report['threshold'])}."
