import json
import re

import pytest

from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.run import DatasetInfo
from pytest_kbench.reports.functions import (
    compare_runs,
    make_baseline,
    render_comparison,
    render_report,
    report,
    stored_runs,
)
from pytest_kbench.reports.overview import closing_lines
from tests.support.outside import shared_data
from tests.support.runs import numbered, write_run
from tests.support.toy import toy_project

FORMATS = ["terminal", "markdown", "json", "html"]
HOSTILE = "a|b </script><img src=x> \x1b]0;t\x07\x1b[31m\n::error::x ##[error] [l](http://x) @team \udcff"


def rendered(*runs, format="terminal", **options):
    return b"".join(render_report(runs, format=format, **options)).decode()


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_shows_caveats_flags_and_the_floor(tmp_path, format):
    sample = DatasetInfo(name="sample", kind="sample", size=9, digest="d", official="real")
    flagged = {"integrity": [{"kind": "planted_file", "detail": "conftest.py"}], "retries": 1}
    run = write_run(
        tmp_path / "run", {"a": "P", "b": "F"}, more=lambda *_: flagged, dataset=sample, oracle=True
    )
    found = {"a": {"finding": "free", "nop": ["ok"]}, "b": {"finding": "sound", "nop": ["unresolved"]}}
    audit = {"format": "kbench.audit/v1", "benchmark": "toy", "dataset": sample.to_json(), "instances": found}
    (tmp_path / "audit.json").write_text(json.dumps(audit))
    text = rendered(run.path, format=format, audit=tmp_path / "audit.json")
    shown = (
        "sample dataset",
        "the oracle is given",
        "2 of 9 instances",
        "planted_file",
        "retries",
        "missing",
    )
    assert [words for words in (*shown, "doing nothing passes 50.0%") if words not in text] == []


@pytest.mark.parametrize("format", FORMATS)
def test_agent_text_stays_text(tmp_path, format):
    def more(*trial):
        said = {"reason": HOSTILE, "failure_kind": HOSTILE, "tool_calls": {HOSTILE: 1}, "tags": [HOSTILE]}
        return said | {"integrity": [{"kind": "odd", "detail": HOSTILE}]}

    run = write_run(tmp_path / "run", {"::error::id": "F", "x|y": "F"}, more=more, model=HOSTILE[:-1])
    text = rendered(run.path, format=format)
    assert "\x1b" not in text and "\x07" not in text and not re.search(r"(?m)^\s*::", text)
    assert format == "html" or "##[" not in text
    if format in ("markdown", "html"):
        assert "<img" not in text
    if format == "json":
        assert json.loads(text)["runs"][0]["trials"][0]["reason"] == HOSTILE
    if format == "markdown":
        assert "[l](" not in text and "@team" not in text
        for table in re.findall(r"(?m)(?:^\|.*\n)+", text):
            assert len({len(re.findall(r"(?<!\\)\|", row)) for row in table.splitlines()}) == 1


def test_markdown_fits_a_comment(tmp_path):
    more = {"reason": "<&>" * 200}
    runs = [write_run(tmp_path / f"r{n}", numbered((25, "F")), more=lambda *_: more).path for n in range(8)]
    text = rendered(*runs, format="markdown")
    assert 50_000 < len(text.encode()) <= 60_000 and text.endswith("have the rest.\n")


@pytest.mark.parametrize("format", FORMATS)
def test_a_moved_unfinished_and_damaged_run_says_what_is_missing(tmp_path, format):
    def more(*trial):
        return {"events": [{"type": "message", "message": "in the trace"}]}

    write_run(tmp_path / "was", {"a": "P", "b": "P", "c": "?"}, more=more, ended_at=None)
    run = (tmp_path / "was").rename(tmp_path / "is")
    (run / "instances/b/result.json").write_text('{"ok": tr')
    (run / "summary.json").write_text("")
    text = rendered(run, format=format)
    assert "has not ended" in text and "instances/b/result.json" in text
    assert ("in the trace" in text) == (format == "html")
    assert [gap["instanceId"] for gap in report([run])["runs"][0]["missing"]] == ["b", "c"]


@pytest.mark.parametrize("format", FORMATS)
def test_an_empty_run_and_one_without_its_run_file_still_report(tmp_path, format):
    assert "the run has no results" in rendered(write_run(tmp_path / "empty", {"a": "?"}).path, format=format)
    run = write_run(tmp_path / "run", {"a": "P"})
    (run.path / "run.json").unlink()
    assert "the planned trials are unknown" in rendered(run.path, format=format)


@pytest.mark.parametrize("name", ["task-ok", "session-ok", "task-runner-crash"])
def test_runs_of_the_original_kbench_are_not_shown_as_solved(name):
    for format in FORMATS:
        assert "not graded" in rendered(shared_data("kbench-runs") / name, format=format)
    assert "100%" not in rendered(shared_data("kbench-runs") / name)


def test_a_benchmarks_own_score_is_the_headline(tmp_path):
    run = write_run(tmp_path / "run", {"a": "P"}, more=lambda *_: {"graded": False})
    run.rebuild({"score": 3, "maxScore": 16})
    assert "score 3/16" in rendered(run.path) and "100%" not in rendered(run.path)


@pytest.mark.slow
def test_exams_are_compared_and_gated_by_their_scores(project):
    harnesses = ["--kbench-harness=nop", "--kbench-harness=oracle"]
    ran = project.pytest("--kbench-benchmark=sae", *harnesses, "--kbench-min-pass-rate=0.5")
    assert ran.code == 1, ran
    assert "oracle against nop: not tested" in ran.out and "+100.0 points: score 0/" in ran.out
    assert "passed (oracle): the score" in ran.out and "95% interval" not in ran.out


def test_comparison(tmp_path):
    def costing(dollars):
        return lambda *_: {"usage": {"costUsd": dollars}, "agent_ms": dollars * 1000}

    before = write_run(tmp_path / "a", numbered((10, "F"), (11, "P")), more=costing(1), grader={"user": "x"})
    after = numbered((9, "P"), (2, "F"), (9, "P"), (1, "E"))
    write_run(tmp_path / "b", after, more=costing(2), grader={"user": "y"}, timeout_s=60)
    compared = compare_runs([tmp_path / "a", tmp_path / "b"])
    (change,) = compared["comparisons"]
    assert (change["verdict"], change["difference"], change["instances"]) == ("better", 0.4, 20)
    text = render_comparison(compared, "terminal")
    for words in (
        "agent (b) against agent (a): better",
        "fixed 9: i000, ",
        "broken 1: i010",
        "cost $1.00 → $2.00 (+100%), agent time 1.0s → 2.0s (+100%)",
        "20 instances can reliably show a difference of about 38 points",
        "the grader's user differs: x, then y",
        "the timeout differs: each task's own, then 60s",
        "1 of 21 instances left out",
    ):
        assert words in text
    (tmp_path / "base.json").write_text(make_baseline(before.path)[0])
    assert "fixed 9" in render_comparison(compare_runs(["base.json", "b"], root=tmp_path), "markdown")


def test_five_instances_are_too_few_to_tell(tmp_path):
    runs = [write_run(tmp_path / letter, numbered((5, letter))).path for letter in "PF"]
    assert "(P): too few instances to tell" in render_comparison(compare_runs(runs), "terminal")


def test_the_closing_lines_say_when_pass_at_k_is_of_part_of_the_run(tmp_path):
    run = write_run(tmp_path / "run", {"a": "PP", "b": "FE", "c": "F?"})
    assert "pass^2 100% (on the 1 of 3 instances with 2" in closing_lines([(run, run.rebuild())])[-1]


@pytest.mark.parametrize("runs", [2, 30])
def test_markdown_folds_each_of_several_runs_and_leaves_none_open(tmp_path, runs):
    run = write_run(tmp_path / "run", numbered((20, "F")), more=lambda *trial: {"reason": "<details>" * 20})
    text = b"".join(render_report([run.path] * runs, format="markdown")).decode()
    assert ("Cut here" in text) == (runs == 30)
    assert 2 <= text.count("<details>") == text.count("</details>") <= runs
    assert "no clear difference" in text.partition("<details>")[0]


@pytest.mark.slow
def test_runs_are_listed_newest_first_and_the_latest_is_the_default(project):
    home = project.path / ".kbench/runs"
    write_run(home / "z-old", {"a": "F"}, commit="0123456789abcdef-dirty")
    write_run(home / "new", {"a": "P", "b": "?"}, started_at="2026-03-01T00:00:00.000Z", ended_at=None)
    listed = project.kbench("runs").out.splitlines()
    assert re.match(r"new .* 100% +1/2 +1 missing", listed[1])
    assert re.match(r"z-old .* 0123456789-dirty .* 0% +0/1", listed[2])
    assert project.kbench("report", "-o", "out/report.json").code == 0
    assert project.json("out/report.json")["runs"][0]["run"]["runId"] == "new"
    assert project.kbench("compare", "z-old", "new").code == 0


@pytest.mark.slow
def test_bad_input_is_refused_by_name(project):
    with pytest.raises(UsageError, match="there is no run in"):
        report(root=project.path)
    home = project.path / ".kbench/runs"
    write_run(home / "one", {"a": "P"})
    write_run(home / "two", {"b": "P"})
    write_run(home / "newer", {"a": "P"}, format_version=99)
    assert "formatVersion 99" in stored_runs(home)["problems"][0]
    project.write("kept.html", "an earlier report")
    for args, message in {
        ("report", "newer", "-o", "kept.html"): "formatVersion 99",
        ("report", "onne"): "Did you mean 'one'?",
        ("report", "one", "-o", "kept.html/x"): "cannot write kept.html/x",
        ("compare", "one", "two"): "no scored instance in common",
        ("gate", "one", "--min-pass-rate=80"): "from 0 to 1",
    }.items():
        refused = project.kbench(*args)
        assert refused.code == 1 and message in refused.err and "Traceback" not in refused.err, refused
    assert (project.path / "kept.html").read_text() == "an earlier report"


@pytest.mark.slow
def test_a_session_closes_with_its_table_and_comparison_with_or_without_workers(project):
    toy = toy_project(project, [*"abcdefg", {"id": "h", "does": "infra_error"}])
    harnesses = ["--kbench-harness=oracle", "--kbench-harness=nop", "--kbench-attempts=2"]
    summaries = []
    for workers in ("0", "2"):
        ran = project.pytest(*toy, *harnesses, "-n", workers, f"--kbench-run-dir=n{workers}")
        assert re.search(r"oracle +100% +64.6–100% +14/16 +14 +2 +0\n", ran.out), ran
        assert "nop against oracle: worse" in ran.out and "pass^2 100%" in ran.out
        summaries.append(project.json(f"n{workers}/toy-oracle/summary.json") | {"runId": 0, "perTrial": 0})
    assert summaries[0] == summaries[1]
    assert "nop against oracle: worse" in rendered(project.path / "n2")


def test_the_lines_of_a_reason_stay_apart_in_a_cell(project):
    project.write(
        "test_it.py",
        "import pytest\ndef test_it(kbench_harness): pytest.fail('changed nothing\\n2 tests failed:\\n a')",
    )
    project.pytest("--kbench-harness=nop", "--kbench-run-dir=run")
    assert "changed nothing; 2 tests failed: a" in project.kbench("report", "run", "--format=markdown").out
