"""Listing the instances of a name or a path. A listing keeps each row's place, not the row."""

import dataclasses
import functools
import importlib.util
import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pytest_kbench.benchmarks.swe.logs import PARSERS, LogReport, listed_statuses
from pytest_kbench.benchmarks.swe.rows import Row, RowPlace, read_rows
from pytest_kbench.benchmarks.swe.scripts import (
    PARSER_OF_REPO,
    WORKDIR,
    EvalScript,
    classic_script,
    harbor_script,
    marked_script,
    official_image,
    recipe,
)
from pytest_kbench.harbor.task import COMPOSE, SEPARATE, HarborTask, expand_variables, script_folder
from pytest_kbench.harbor.task_toml import read_text
from pytest_kbench.records.benchmark import Instance, Trial
from pytest_kbench.records.errors import TrialError, UsageError, choices
from pytest_kbench.records.sandbox import Command, Image, SandboxSpec
from pytest_kbench.system.process import run_process
from pytest_kbench.system.text import tail

_TEST_TIMEOUT_S = _PULL_TIMEOUT_S = 1800.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Problem:
    row: Row
    instruction: str
    spec: SandboxSpec
    script: EvalScript
    tree: Path | None = None
    """The row's `repo_path`. None where the image holds the repository."""
    agent_user: str | None = None
    test_user: str | None = None
    test_timeout_s: float = _TEST_TIMEOUT_S
    test_env: Mapping[str, str] = field(default_factory=dict)
    test_files: Mapping[str, Path | bytes] = field(default_factory=dict)
    """What the script needs in its sandbox, by fixed path."""

    @property
    def prompt(self) -> str:
        """In an official image, the `python` on `PATH` is not the one that has the project's packages."""
        if self.tree or not re.search(r"\bactivate testbed\b", self.script.setup):
            return self.instruction
        repo = self.row.repo.lower()
        command = recipe(repo, self.row.version).test if repo in PARSER_OF_REPO else ""
        return (
            f"{self.instruction.rstrip()}\n\nThe repository is in {WORKDIR}. To run its code or its tests, first run "
            "`source /opt/miniconda3/bin/activate testbed` in the same shell."
            + (f" Its tests run with `{command} TESTS`." if command else "")
        )


def tree_of(place: RowPlace, row: Row) -> Path:
    return (place.file.parent / Path(os.path.expanduser(row.repo_path))).resolve()


def problem_of_row(place: RowPlace, trial: Trial) -> Problem:
    row = place.read()
    if row.repo_path:
        tree = tree_of(place, row)
        script = EvalScript("", f"(\n{row.test_command}\n)")
        spec = SandboxSpec(workdir=WORKDIR, hidden=(tree / ".git",))
        return Problem(row=row, instruction=row.problem_statement, spec=spec, script=script, tree=tree)
    image = Image(
        name=row.image or official_image(row.instance_id),
        timeout_s=trial.settings.scaled(_PULL_TIMEOUT_S),
    )
    return Problem(
        row=row,
        instruction=row.problem_statement,
        spec=SandboxSpec(image=image, workdir=WORKDIR),
        script=marked_script(row.eval_script)
        or classic_script(row.repo.lower(), row.version, row.test_patch),
    )


_CHILD = """
import json, sys
from swebench.harness import grading, utils
row = json.load(sys.stdin)
spec = utils.make_test_spec(row)
statuses, counts = grading.get_logs_eval(spec, "tests.log")
tests = grading.get_eval_tests_report(statuses, row, eval_type=grading.EvalType(spec.eval_type))
with open("report.json", "w") as file:
    json.dump([statuses, counts, tests], file)
"""


def needs_swebench(row: Row) -> bool:
    return row.parser not in PARSERS or row.eval_type != "pass_and_fail"


def why_unreadable(row: Row) -> str | None:
    """Why nothing here can read this row's log."""
    if not needs_swebench(row) or row.parser in (theirs := _their_parsers()):
        return None
    extra = "" if theirs else " Other parsers, and fail_only, need: pip install 'pytest-kbench[swe]'"
    known = sorted(theirs.union(PARSERS) - {row.parser})
    return f"log_parser: {row.parser!r} cannot grade this row. {choices(row.parser, known)}{extra}"


def swebench_report(log: str, row: Row, scratch: Path) -> LogReport:
    (scratch / "tests.log").write_text(log, encoding="utf-8")
    fields = row.model_dump(include={"instance_id", "repo", "version", "image", "eval_script", "eval_type"})
    request = json.dumps(fields | row.lists | {"log_parser": row.parser}).encode()
    command = Command([sys.executable, "-X", "utf8", "-P", "-c", _CHILD], 600, str(scratch), stdin=request)
    done = run_process(command, base_env=os.environ)
    if done.exit_code:  # the log may be to blame, so this is no error until a control run fails too
        return LogReport({}, refusal=f"swebench could not read the log: {tail(done.stderr, lines=1)}")
    found, counts, tests = json.loads((scratch / "report.json").read_bytes())
    refusal = None if counts else "swebench found no test results that count"
    return LogReport({name: tests[name] for name in row.lists}, listed_statuses(found, row.lists), refusal)


@functools.cache
def _their_parsers() -> frozenset[str]:
    """Read from the source: importing the package takes seconds."""
    spec = importlib.util.find_spec("swebench")
    if spec is None or spec.origin is None:
        return frozenset()
    registry = Path(spec.origin).parent / "harness/log_parsers/__init__.py"
    return frozenset(re.findall(r"parse_log_\w+", registry.read_text(encoding="utf-8")))


_VERIFIED_DIFFICULTY = {
    "<15 min fix": "easy",
    "15 min - 1 hour": "medium",
    "1-4 hours": "hard",
    ">4 hours": "hard",
}


def list_rows(file: Path, root: Path) -> tuple[list[Instance], list[Path]]:
    """The instances, and the paths that they are made of."""
    instances = []
    trees: dict[str, Path] = {}
    numbers: dict[str, int] = {}
    for place, row in read_rows(file):
        if problem := row.why_it_cannot_run() or why_unreadable(row):
            raise UsageError(f"{place}: {problem.rstrip('.')}.")
        if (first := numbers.setdefault(row.instance_id, place.number)) != place.number:
            raise UsageError(
                f"{place}: instance_id {row.instance_id!r} is also used at {first}. Give each row its own."
            )
        if row.repo_path and row.repo_path not in trees:
            tree = trees[row.repo_path] = tree_of(place, row)
            if not os.path.isdir(tree):
                raise UsageError(
                    f"{place}: repo_path: {tree} is not a folder. Give it relative to this file."
                )
        instances.append(
            instance_of(row, functools.partial(problem_of_row, place), in_image=not row.repo_path)
        )
    # A checkout, or a folder that holds the project, changes as people work: it cannot identify a dataset.
    fixed = [
        tree
        for tree in dict.fromkeys(trees.values())
        if not ((tree / ".git").exists() or root.is_relative_to(tree) or file.is_relative_to(tree))
    ]
    return instances, [file, *fixed]


def instance_of(
    row: Row, load: Callable[[Trial], Problem], *, in_image: bool, timeout_s: float | None = None
) -> Instance:
    difficulty = _VERIFIED_DIFFICULTY.get(row.difficulty, row.difficulty.lower())
    return Instance(
        id=row.instance_id,
        tags=tuple(map(sys.intern, row.tags)),
        labels=_labels(row.repo, difficulty),
        requires="image" if in_image else "nothing",
        timeout_s=timeout_s,
        data=load,
    )


@functools.cache
def _labels(repo: str, difficulty: str) -> dict[str, str]:
    return {name: value for name, value in (("repo", repo), ("difficulty", difficulty)) if value}


_ROW = "tests/config.json"
_TESTS_FOLDER = re.compile(r"(?<![\w.])/tests\b")
"""Not the repository's own `./tests` or `a/tests`."""


def task_instance(task: HarborTask) -> Instance:
    row = _row_of(task)
    if problem := why_unreadable(row):
        raise UsageError(f"{task.folder / _ROW}: {problem}")
    load = functools.partial(_problem, task)
    return instance_of(row, load, in_image=True, timeout_s=task.config.agent.timeout_sec)


def _row_of(task: HarborTask) -> Row:
    if not (task.folder / _ROW).is_file():
        raise UsageError(
            f"{task.folder} has no {_ROW} with a SWE-bench row. Run other Harbor tasks with "
            "--kbench-benchmark=tb2."
        )
    rows = [row for _, row in read_rows(task.folder / _ROW)]
    if len(rows) != 1:
        raise UsageError(f"{task.folder / _ROW} must hold one row, not {len(rows)}.")
    return rows[0]


def _problem(task: HarborTask, trial: Trial) -> Problem:
    config = task.config
    only_in_tb2 = {
        "a health check": config.environment.healthcheck,
        SEPARATE: config.verifier.is_separate,
        COMPOSE: task.compose_file,
        "steps": config.steps,
        "MCP servers": config.environment.mcp_servers,
        "skills": config.environment.skills_dir,
        "collect commands": config.verifier.collect,
    }
    if unsupported := [*task.unsupported, *(feature for feature, asked in only_in_tb2.items() if asked)]:
        message = f"the task needs {', '.join(unsupported)}, which swe does not run"
        raise TrialError(message, status="unsupported_capability", kind="unsupported_capability")
    script = harbor_script(read_text(task.folder / "tests/test.sh"))
    files: dict[str, Path | bytes] = {}
    if _TESTS_FOLDER.search(script.text()):
        files["/tests"] = script_folder(task.folder / "tests/test.sh", lambda: trial.scratch).path
        # The code under test can read this file.
        carried = json.loads(read_text(task.folder / _ROW))
        files[f"/{_ROW}"] = json.dumps(carried | {"patch": "", "hints_text": ""}).encode()
    return Problem(
        row=_row_of(task),
        instruction=task.instruction,
        spec=dataclasses.replace(
            task.sandbox_spec(trial.settings),
            folders=("/logs/agent", "/logs/verifier", "/logs/artifacts"),
            env=expand_variables(config.environment.env, trial.files.add_secret),
        ),
        script=script,
        agent_user=config.agent.user,
        test_user=config.verifier.user,
        test_timeout_s=config.verifier.timeout_sec,
        test_env=expand_variables(config.verifier.env, trial.files.add_secret),
        test_files=files,
    )
