"""How often a judge agrees with labelled examples."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pytest_kbench.benchmarks.scenarios.suite import SCENARIO_FOLDERS
from pytest_kbench.checks.judge import judge, judge_timeout
from pytest_kbench.checks.rubric import named_file, read_labels, read_rubric, yaml_files
from pytest_kbench.project.judge_settings import CONCURRENT_VERDICTS, judge_access, project_settings
from pytest_kbench.providers.access import provider_variables
from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.outcome import Outcome
from pytest_kbench.runs.statistics import wilson_interval
from pytest_kbench.system.secrets import Redactor


def validate_judge(
    name: str, *, labels: Path | None = None, model: str | None = None, threshold: float = 0.9
) -> dict[str, Any]:
    """The rates of the judge called `name`, or in the file `name`, as JSON. It starts pytest in this process.

    `uncertain` counts as a fail, as in a trial. An error counts in neither rate, and the judge is not `trusted`.
    """
    settings = project_settings(model)
    file = Path(name).absolute() if Path(name).is_file() else _judge_file(name, settings.root)
    rubric = read_rubric(file)
    labels = labels or named_file(file.parent.parent / "labels", file.stem)
    examples = read_labels(labels)
    for label in {"pass", "fail"} - {example["label"] for example in examples}:
        raise UsageError(f"{labels} has no example labelled {label}. Both rates need some: add a few.")
    access, timeout_s = judge_access(settings), judge_timeout(settings)

    def graded(number: int, example: dict[str, Any]) -> dict[str, Any]:
        task = {key: example.get(key) for key in ("input", "expected")}
        known = {"number": number, "output": example["output"], "label": example["label"]}
        try:
            answer = judge(
                access, rubric, Outcome(final_text=example["output"]), task=task, timeout_s=timeout_s
            )
        except TrialError as error:
            return known | {"verdict": "error", "reasoning": str(error)}
        return known | {"verdict": answer.verdict, "reasoning": answer.reasoning}

    with ThreadPoolExecutor(CONCURRENT_VERDICTS) as pool:
        verdicts = list(pool.map(graded, range(1, len(examples) + 1), examples))
    rates = {"truePositive": _rate(verdicts, "pass"), "trueNegative": _rate(verdicts, "fail")}
    errors = [one for one in verdicts if one["verdict"] == "error"]
    taught = {example["output"].strip() for example in rubric.examples}
    redactor = Redactor()
    redactor.add_environment({**provider_variables(settings), "KEY": access.api_key})
    return {
        "judge": file.stem,
        "model": f"{access.provider}/{access.name}",
        "threshold": threshold,
        "trusted": not errors and all(rate["rate"] >= threshold for rate in rates.values()),
        **rates,
        "uncertain": sum(one["verdict"] == "uncertain" for one in verdicts),
        "alsoInJudgeFile": [one["number"] for one in verdicts if one["output"].strip() in taught],
        "disagreements": redactor.value([one for one in verdicts if one not in errors and not _agrees(one)]),
        "errors": redactor.value(errors),
    }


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
