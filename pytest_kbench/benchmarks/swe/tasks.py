"""Harbor task folders that carry a SWE-bench row in `tests/config.json`."""

import dataclasses
import functools
import json
import re
from pathlib import Path

from pytest_kbench.benchmarks.swe.datasets import instance_of
from pytest_kbench.benchmarks.swe.other_parsers import why_unreadable
from pytest_kbench.benchmarks.swe.problem import Problem
from pytest_kbench.benchmarks.swe.rows import Row, read_rows
from pytest_kbench.benchmarks.swe.scripts import harbor_script
from pytest_kbench.harbor.task import SEPARATE, HarborTask
from pytest_kbench.harbor.task_files import expand_variables, script_folder
from pytest_kbench.harbor.task_toml import read_text
from pytest_kbench.records.benchmark import Instance, Trial
from pytest_kbench.records.errors import TrialError, UsageError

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
    only_in_tb2 = {"a health check": config.environment.healthcheck, SEPARATE: config.verifier.is_separate}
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
