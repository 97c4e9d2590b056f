"""Logs that only the `swebench` package can read. It is heavy and edits `os.environ`, so it gets a process."""

import functools
import importlib.util
import json
import os
import re
import sys
from pathlib import Path

from pytest_kbench.benchmarks.swe.logs import PARSERS, Report, listed_statuses
from pytest_kbench.benchmarks.swe.rows import Row
from pytest_kbench.records.errors import choices
from pytest_kbench.records.sandbox import Command
from pytest_kbench.system.process import run_process
from pytest_kbench.system.text import tail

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


def swebench_report(log: str, row: Row, scratch: Path) -> Report:
    (scratch / "tests.log").write_text(log, encoding="utf-8")
    fields = row.model_dump(include={"instance_id", "repo", "version", "image", "eval_script", "eval_type"})
    request = json.dumps(fields | row.lists | {"log_parser": row.parser}).encode()
    command = Command([sys.executable, "-X", "utf8", "-P", "-c", _CHILD], 600, str(scratch), stdin=request)
    done = run_process(command, base_env=os.environ)
    if done.exit_code:  # the log may be to blame, so this is no error until a control run fails too
        return Report({}, refusal=f"swebench could not read the log: {tail(done.stderr, lines=1)}")
    found, counts, tests = json.loads((scratch / "report.json").read_bytes())
    refusal = None if counts else "swebench found no test results that count"
    return Report({name: tests[name] for name in row.lists}, listed_statuses(found, row.lists), refusal)


@functools.cache
def _their_parsers() -> frozenset[str]:
    """Read from the source: importing the package takes seconds."""
    spec = importlib.util.find_spec("swebench")
    if spec is None or spec.origin is None:
        return frozenset()
    registry = Path(spec.origin).parent / "harness/log_parsers/__init__.py"
    return frozenset(re.findall(r"parse_log_\w+", registry.read_text(encoding="utf-8")))
