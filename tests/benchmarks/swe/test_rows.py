import json
import random
import re
import tracemalloc

import pytest

from pytest_kbench.benchmarks.swe.datasets import list_rows
from pytest_kbench.benchmarks.swe.rows import read_rows
from pytest_kbench.benchmarks.swe.scripts import classic_script, official_image
from pytest_kbench.records.errors import UsageError
from pytest_kbench.system.patches import changes
from tests.support.swe import classic_row, git, sample_row


def random_rows(seed):
    rng = random.Random(seed)
    pieces = ["{", "}", "[", "]", '"', "\\", "\n", "\r\n", "é", "\u2028", "😀", ",", " "]
    return [sample_row(f"id{n}", problem_statement="".join(rng.choices(pieces, k=30))) for n in range(5)]


def lines(rows, ending="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + ending for row in rows)


SAVED = {
    "rows.jsonl": lines,
    "windows.JSONL": lambda rows: "\ufeff\r\n" + lines(rows, "\r\n \r\n"),
    "unended.jsonl": lambda rows: lines(rows).rstrip("\n"),
    "list.json": lambda rows: "\ufeff" + json.dumps(rows, indent=2, ensure_ascii=False),
    "by-id.json": lambda rows: json.dumps({row["instance_id"]: row for row in rows}),
    "lines.json": lines,
}


@pytest.mark.parametrize("name", SAVED)
def test_rows_are_found_again_however_they_were_saved(name, tmp_path):
    for seed in range(10):
        rows = random_rows(seed)
        (tmp_path / name).write_bytes(SAVED[name](rows).encode())
        listed = list(read_rows(tmp_path / name))
        assert [row.problem_statement for _, row in listed] == [row["problem_statement"] for row in rows]
        assert all(place.read() == row for place, row in listed)


def test_parquet_rows_in_several_groups(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [row | {"image": None} for row in random_rows(0)]
    parquet.write_table(arrow.Table.from_pylist(rows), tmp_path / "rows.parquet", row_group_size=2)
    found = [place.read() for place, _ in read_rows(tmp_path / "rows.parquet")]
    assert [row.problem_statement for row in found] == [row["problem_statement"] for row in rows]


def test_loose_values_keep_their_meaning(tmp_path):
    row = sample_row(FAIL_TO_PASS='["a"]', PASS_TO_PASS=None, log_parser="Pytest", patch="x", version="V")
    (tmp_path / "r.jsonl").write_text(json.dumps(row).replace('"V"', "1.10").replace("FAIL_TO", "Fail_to"))
    [(_, row)] = read_rows(tmp_path / "r.jsonl")
    assert (row.version, row.parser, row.patch) == ("1.10", "parse_log_pytest", "x\n")
    assert row.lists == {"FAIL_TO_PASS": ["a"], "PASS_TO_PASS": []}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("r.jsonl", lines([sample_row()]) + '{"instance_id": ', "r.jsonl, line 2 is not one JSON object"),
        ("r.jsonl", "[]", "line 1: a row must be a JSON object"),
        ("r.jsonl", '{"a":' * 100_000, "line 1 is not one JSON object"),
        ("r.jsonl", lines([sample_row()]).encode("utf-16"), "line 1 is not UTF-8"),
        ("r.jsonl", lines([sample_row(instance_id=None)]), "line 1: instance_id: Field required"),
        ("r.jsonl", lines([sample_row(FAIL_TO_PASS="a, b")]), "FAIL_TO_PASS: must be a list of test ids"),
        ("r.jsonl", lines([sample_row(FAIL_TO_PASS=[], PASS_TO_PASS="[]")]), "any patch would pass"),
        ("r.jsonl", lines([sample_row(log_parser="")]), "log_parser: needed, since repo 'sample/textkit'"),
        ("r.json", json.dumps([sample_row(), sample_row()])[:-40], "it breaks off after row 1"),
        ("r.json", json.dumps([sample_row(), "stray", sample_row()]), "it breaks off after row 1"),
        ("r.json", json.dumps([sample_row()]).encode("utf-16"), "UTF-8"),
        ("r.jsonl", lines([sample_row(PASS_TO_PASS=None, PASS_TO_PAS=["a"])]), "Did you mean PASS_TO_PASS?"),
        ("r.parquet", "not Parquet", "Parquet"),
        ("r.csv", "", "must end in .jsonl, .json, .parquet"),
    ],
    ids=range(14),
)
def test_a_broken_file_is_named_with_its_fault(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UsageError, match=re.escape(message)):
        list(read_rows(tmp_path / name))


@pytest.mark.parametrize("name", ["rows.jsonl", "list.json"])
def test_a_listing_holds_no_payloads(name, tmp_path):
    (tmp_path / name).write_text(SAVED[name]([sample_row(str(n), patch="x" * 50_000) for n in range(400)]))
    tracemalloc.start()
    try:
        places = [place for place, _ in read_rows(tmp_path / name)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(places) == 400 and peak < (tmp_path / name).stat().st_size / 4


def test_the_paths_of_a_diff_are_those_that_git_sees(tmp_path):
    names = ["plain", "with space", "a b/c b/d", 'quo"te', "tab\t", "new\nline", "é", "back\\slash", "--- x"]
    git(tmp_path, "init", "-q")
    for name in ("moved", "deleted"):
        (tmp_path / name).write_text(f"{name}\n-- a/decoy\n" * 9)
    git(tmp_path, "add", "-A")
    git(tmp_path, "commit", "-qm", "start")
    (tmp_path / "moved").rename(tmp_path / "moved é")
    (tmp_path / "deleted").unlink()
    expected = {("moved", "moved é"), ("deleted", None)}
    for name in names:
        for kind, content in (("", b"++ b/decoy\ndiff --git a/x b/x\n"), ("empty", b""), ("binary", b"\0\1")):
            (tmp_path / f"{kind}{name}").parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / f"{kind}{name}").write_bytes(content)
            expected.add((None, f"{kind}{name}"))
    git(tmp_path, "add", "-A")
    patch = git(tmp_path, "diff", "--cached", "--binary", "-M")
    assert {(change.old, change.new) for change in changes(patch)} == expected
    assert "".join(change.text for change in changes(patch)) == patch


@pytest.mark.parametrize(
    ("id", "command"),
    [
        ("pallets__flask-5014", "pytest -rA tests/test_blueprints.py"),
        (
            "django__django-16667",
            "./tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1 "
            "forms_tests.field_tests.test_datefield forms_tests.widget_tests.test_selectdatewidget",
        ),
        (
            "sympy__sympy-23413",
            "PYTHONWARNINGS='ignore::UserWarning,ignore::SyntaxWarning' bin/test -C --verbose "
            "sympy/matrices/tests/test_normalforms.py sympy/polys/matrices/tests/test_normalforms.py",
        ),
    ],
    ids=["flask", "django", "sympy"],
)
def test_a_classic_row_gets_the_official_test_command(id, command):
    row = classic_row(id)
    assert classic_script(row["repo"], row["version"], row["test_patch"]).tests == command


def test_the_official_image_name():
    assert official_image("Pallets__flask-5014").endswith(
        "/swebench/sweb.eval.x86_64.pallets_1776_flask-5014:latest"
    )


@pytest.mark.parametrize(
    "columns",
    [
        {"repo": "swesmith/oauthlib__oauthlib.1fd52536", "image_name": "x", "problem_statement": ""},
        {"repo": "sympy/sympy", "version": "1.12", "install_config": {"log_parser": "parse_log_pytest"}},
        {"repo": "NodeBB/NodeBB", "before_repo_set_cmd": "git reset", "FAIL_TO_PASS": "['a']"},
        {"repo": "sphinx-doc/sphinx", "test_cmds": ["pytest -rA"], "log_parser": "pytest"},
        {"repo": "getmoto/moto", "version": "4.1"},
    ],
    ids=["smith", "rebench", "pro", "live", "gym"],
)
def test_rows_of_another_family_get_the_route_that_works(tmp_path, columns):
    row = {"instance_id": "a", "problem_statement": "b", "test_patch": "c", "FAIL_TO_PASS": ["d"]} | columns
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    with pytest.raises(
        UsageError, match=r"line 1: no test command .* Harbor tasks, with --kbench-benchmark=tb2"
    ):
        list_rows(tmp_path / "rows.jsonl", tmp_path)
