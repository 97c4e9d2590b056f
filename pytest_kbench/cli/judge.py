"""`kbench regrade`, its other name `kbench judge`, and `kbench judge validate`."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click

from pytest_kbench.benchmarks.scenarios.suite import SCENARIO_FOLDERS
from pytest_kbench.checks.judge import Evidence, judge_timeout
from pytest_kbench.checks.judge import judge as ask_judge
from pytest_kbench.checks.rubric import named_file, read_labels, read_rubric, yaml_files
from pytest_kbench.cli.arguments import JUDGE_MODEL, PATH, split_at_dashes
from pytest_kbench.cli.output import print_json, text_or_json
from pytest_kbench.project import regrade as regrading
from pytest_kbench.project.launch import judge_access, project_settings
from pytest_kbench.providers.access import provider_variables
from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.outcome import Outcome, TraceEvent
from pytest_kbench.records.summary import Summary
from pytest_kbench.reports.blocks import one_line
from pytest_kbench.reports.figures import counted, percent, percent_range
from pytest_kbench.runs.listing import with_benchmark_result
from pytest_kbench.runs.statistics import wilson_interval
from pytest_kbench.runs.summary import summarize
from pytest_kbench.system.secrets import Redactor

_MOST_LINES = 20


def _regrading(function: Callable[..., int]) -> Callable[..., int]:
    for parameter in (
        text_or_json,
        click.option("--replay", type=Path, help="Answer the judge from this recording, with no key."),
        click.option("--record", type=Path, help="Save the judge's calls in this folder."),
        click.option("--run-dir", type=Path, help="The new run. Default: below .kbench/runs."),
        click.option("--scenarios", "--dataset", "dataset", type=PATH, help="Default: the run's own."),
        JUDGE_MODEL,
    ):
        function = parameter(function)
    return function


def _graded_again(
    name: str, words: Sequence[str], *, format: str, judge: str | None, **paths: Path | None
) -> int:
    run, pytest_args = split_at_dashes(words, most=1)
    source = regrading.source_run(next(iter(run), None), preferred="scenarios" if name == "judge" else None)
    options = {**paths, "option": judge and f"judge.model={judge}"}
    done = regrading.regrade(source, options, pytest_args, name=name, quiet=format == "json")
    new = done.run
    summary = with_benchmark_result(summarize(new.info, new.results()), new)
    if format == "json":
        print_json(done.to_json() | {"summary": summary})
    else:
        click.echo("\n".join(map(one_line, _changes(done, summary))))
    if done.launched.gated:
        return done.launched.exit_code
    if name == "judge":
        return int(bool(done.left_out) or summary["passed"] < summary["planned"])
    return int(bool(done.left_out or summary["missing"] or summary["errors"]))


def _changes(done: regrading.Regraded, summary: Summary) -> Iterator[str]:
    lines = [f"left out {id}: {why}" for id, why in done.left_out.items()]
    for old, new in done.changed:
        trial = new.instance_id + f" (attempt {new.attempt})" * (new.attempt > 1)
        why = new.reason or (new.error and new.error.message)
        lines.append(f"{trial}: {old.status} -> {new.status}" + (f" ({why[:200]})" if why else ""))
    yield from lines[:_MOST_LINES]
    if len(lines) > _MOST_LINES:
        yield f"and {len(lines) - _MOST_LINES} more"
    yield f"{len(done.changed)} changed since {done.run.info.derived_from}"
    yield f"{summary['passed']}/{summary['planned']} passed in the new run, {os.path.relpath(done.run.path)}"


@click.command()
@_regrading
@click.argument("words", nargs=-1, metavar="[RUN] [-- PYTEST_ARGS]")
def regrade(words: Sequence[str], **flags: Any) -> int:
    """Grade a stored run again by today's dataset, checks and judge, without the agent.

    RUN is a run directory or its name in .kbench/runs, by default the latest. It stays as it is: the
    verdicts go to a new run. Cost caps and hooks apply as in any run.
    """
    return _graded_again("regrade", words, **flags)


class _RunOrCommand(click.Group):
    """A first word that is no subcommand is a run."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] in self.commands:
            return super().parse_args(ctx, args)
        ctx.allow_interspersed_args = True
        return click.Command.parse_args(self, ctx, args)


@click.group(
    cls=_RunOrCommand, invoke_without_command=True, subcommand_metavar="[RUN] [-- PYTEST_ARGS] | validate ..."
)
@_regrading
@click.pass_context
def judge(ctx: click.Context, /, **flags: Any) -> int:
    """Another name for `regrade`, which also exits with 1 if a trial does not pass."""
    if ctx.invoked_subcommand:
        return 0
    return _graded_again("judge", ctx.args, **flags)


@judge.command()
@click.argument("name")
@click.option("--labels", type=click.Path(path_type=Path), help="Default: labels/NAME.yaml beside judges/.")
@click.option(
    "--threshold", type=click.FloatRange(0, 1), default=0.9, help="The least for each rate. Default: 0.9."
)
@JUDGE_MODEL
@text_or_json
def validate(name: str, labels: Path | None, threshold: float, judge: str | None, format: str) -> int:
    """Measure a judge's true-positive and true-negative rates on labelled examples.

    NAME is a judge's name or its file. For labels that hold their own `criterion`, as those of `kbench view`
    do, the name of their file is enough.
    """
    report = validate_judge(name, labels=labels, model=judge, threshold=threshold)
    print_json(report) if format == "json" else click.echo("\n".join(map(one_line, _lines(report))))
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
    if report["withoutCriterion"]:
        yield f"left out for lack of a criterion: {counted(report['withoutCriterion'], 'example')}"
    if report["errors"]:
        yield "Not trusted: some examples got no verdict."
    elif report["trusted"]:
        yield f"Both rates reach {percent(report['threshold'])}."
    else:
        yield f"Not trusted: a rate is below {percent(report['threshold'])}."


def validate_judge(name: str, *, labels: Path | None, model: str | None, threshold: float) -> dict[str, Any]:
    """The rates of the judge called `name`, or in the file `name`, as JSON.

    `uncertain` counts as a fail, as in a trial. An error counts in neither rate, and the judge is not `trusted`.
    """
    settings = project_settings(model)
    file, labels = _judge_and_labels(name, labels, settings.root)
    rubric = read_rubric(file) if file else None
    listed = list(enumerate(read_labels(labels), 1))
    numbered = {number: example for number, example in listed if rubric or "criterion" in example}
    if not (examples := list(numbered.values())):
        raise UsageError(
            f"there is no judge {name}, and no example in {labels} has a `criterion` to judge by."
        )
    for label in {"pass", "fail"} - {example["label"] for example in examples}:
        raise UsageError(f"{labels} has no example labelled {label}. Both rates need some: add a few.")
    access = judge_access(settings)
    judge_timeout(settings)  # refuses a bad option

    def graded(number: int, example: dict[str, Any]) -> dict[str, Any]:
        known = {"number": number, "output": example["output"], "label": example["label"]}
        try:
            answer = ask_judge(access, rubric or example["criterion"], _evidence(example), settings)
        except TrialError as error:
            return known | {"verdict": "error", "reasoning": str(error)}
        return known | {"verdict": answer.verdict, "reasoning": answer.reasoning}

    with ThreadPoolExecutor(regrading.CONCURRENT_VERDICTS) as pool:
        verdicts = list(pool.map(graded, numbered, examples))
    rates = {"truePositive": _rate(verdicts, "pass"), "trueNegative": _rate(verdicts, "fail")}
    errors = [one for one in verdicts if one["verdict"] == "error"]
    taught = {example["output"].strip() for example in (rubric.examples if rubric else ())}
    redactor = Redactor()
    redactor.add_environment({**provider_variables(settings), "KEY": access.api_key})
    return {
        "judge": file.stem if file else name,
        "model": f"{access.provider}/{access.name}",
        "threshold": threshold,
        "trusted": not errors and all(rate["rate"] >= threshold for rate in rates.values()),
        **rates,
        "withoutCriterion": len(listed) - len(numbered),
        "uncertain": sum(one["verdict"] == "uncertain" for one in verdicts),
        "alsoInJudgeFile": [one["number"] for one in verdicts if one["output"].strip() in taught],
        "disagreements": redactor.value([one for one in verdicts if one not in errors and not _agrees(one)]),
        "errors": redactor.value(errors),
    }


def _judge_and_labels(name: str, labels: Path | None, root: Path) -> tuple[Path | None, Path]:
    try:
        file = Path(name).absolute() if Path(name).is_file() else _judge_file(name, root)
    except UsageError:
        folders = [
            (project / one).parent / "labels" for project in (Path.cwd(), root) for one in SCENARIO_FOLDERS
        ]
        if own := [file for folder in folders for file in yaml_files(folder) if file.stem == name]:
            return None, labels or own[0]
        raise
    return file, labels or named_file(file.parent.parent / "labels", file.stem)


def _evidence(example: Mapping[str, Any]) -> Evidence:
    def work(text: str, calls: Sequence[Mapping[str, Any]] | None) -> Outcome:
        trace = []
        for id, call in enumerate(calls or ()):
            extra = {"parameters": call.get("arguments") or {}}
            trace.append(TraceEvent(type="tool_call", tool_name=call["tool"], call_id=str(id), extra=extra))
            trace.append(TraceEvent(type="tool_result", call_id=str(id), message=call.get("result")))
        return Outcome(final_text=text, trace=tuple(trace))

    task = {key: example.get(key) for key in ("input", "expected_outcome", "expected")}
    chat = [
        work(said["content"], said.get("tool_calls")) if said["role"] == "assistant" else said
        for said in example.get("chat", ())
    ]
    outcome = None if chat else work(example["output"], example.get("tool_calls"))
    return Evidence(outcome, task, chat, example.get("context"))


def _judge_file(name: str, root: Path) -> Path:
    folders = [
        (project / one).parent / "judges" for project in (Path.cwd(), root) for one in SCENARIO_FOLDERS
    ]
    holding = [folder for folder in folders if name in (file.stem for file in yaml_files(folder))]
    return named_file([*holding, *filter(Path.is_dir, folders), *folders][0], name)


def _agrees(graded: dict[str, Any]) -> bool:
    return bool((graded["verdict"] == "pass") == (graded["label"] == "pass"))


def _rate(verdicts: list[dict[str, Any]], label: str) -> dict[str, Any]:
    agreed = [_agrees(one) for one in verdicts if one["label"] == label and one["verdict"] != "error"]
    rate = sum(agreed) / len(agreed) if agreed else None
    interval = None if rate is None else list(wilson_interval(rate, len(agreed)))
    return {"rate": rate, "agreed": sum(agreed), "of": len(agreed), "interval": interval}
