"""`swe` on the samples and on rows made from them."""

import json
import shutil

import pytest

from pytest_kbench.system.patches import changes
from tests.support.swe import (
    FIX,
    SAMPLES,
    TARGET,
    append,
    artifact,
    flags,
    git,
    new_file,
    run_scripts,
    sample_row,
    swebench,
    write_rows,
)

LOCAL = ("--kbench-sandbox=local", "--kbench-run-dir=run")


@pytest.mark.slow
def test_the_oracle_passes_every_sample_and_nop_none(project):
    done = project.pytest("--kbench-benchmark=swe", "--kbench-harness=oracle", "--kbench-harness=nop", *LOCAL)
    oracle, nop = project.results("run/swe-oracle"), project.results("run/swe-nop")
    assert [(result["status"], flags(result)) for result in oracle.values()] == [("ok", [])] * 8, done
    assert {(result["status"], result["failureKind"]) for result in nop.values()} == {
        ("unresolved", "empty_patch")
    }
    assert {result["labels"]["difficulty"] for result in nop.values()} == {"easy", "medium", "hard"}
    assert f"{TARGET} (FAILED)" in done.out
    failed = nop["sample__textkit-1"]
    assert "'hello-world-' != 'hello-world'" in artifact(failed, "verifier.log").read_text()
    assert "verifier-log" in {file["kind"] for file in failed["artifacts"]}
    assert project.json("run/swe-nop/summary.json")["benchmarkResult"]["emptyPatches"] == 8


@pytest.mark.slow
def test_the_patch_is_all_that_the_agent_changed(project, tmp_path):
    commit = "git add -A && git -c user.name=a -c user.email=a@b commit -qm fix"
    files = r"""
        printf '\0\1\377' >blob.bin; printf 'caf\351\r\nno newline' >'latin 1.txt'; : >empty; rm README.md
        printf '#!/bin/sh\n' >run.sh; chmod +x run.sh; ln -s textkit/slug.py link; mkfifo pipe
        echo '* text=auto' >.gitattributes; echo '*.log' >.gitignore; echo junk >ignored.log
        git init -q vendor && echo kept >vendor/file; python3 -c 'import textkit'
        python3 -m venv --without-pip env
    """
    results = run_scripts(
        project,
        {
            "files": f"{FIX}\n{files}",
            "committed": f"git checkout -qb work && {FIX} && {commit}",
            "no-git": f"{FIX}; rm -rf .git",
            "crashed": f"{FIX}; exit 3",
            "regression": f"{FIX}; sed -i s/NFKD/NFC/ textkit/slug.py",
            "syntax-error": "echo '(' >>textkit/slug.py",
            "huge": f"{FIX}; head -c 17000000 /dev/zero | tr '\\0' x >big",
            "sparse": f"{FIX}; truncate -s 5G big",
            "packages": f"{FIX}; mkdir node_modules; cd node_modules; seq 1001 | xargs touch",
        },
    )
    assert {id: (result["status"], result.get("failureKind")) for id, result in results.items()} == {
        **dict.fromkeys(
            ("files", "committed", "no-git", "crashed", "huge", "sparse", "packages"), ("ok", None)
        ),
        "regression": ("unresolved", "regression"),
        "syntax-error": ("unresolved", "no_test_results"),
    }
    assert results["crashed"]["agentStatus"] == "agent_error"
    assert "test_accents (FAILED)" in results["regression"]["reason"]
    left_out = {
        id: results[id]["benchmarkResult"]["leftOutFiles"] for id in ("huge", "sparse", "packages", "files")
    }
    assert left_out == {
        "huge": ["big"],
        "sparse": ["big"],
        "packages": ["node_modules"],
        "files": ["env", "ignored.log"],
    }
    patch = artifact(results["files"], "patch.diff")
    assert patch.read_bytes() == results["files"]["patch"].encode(errors="surrogateescape")
    tree = shutil.copytree(SAMPLES / "repos/textkit", tmp_path / "tree")
    git(tree, "apply", patch)
    assert (tree / "blob.bin").read_bytes() == b"\0\1\377"
    assert (tree / "latin 1.txt").read_bytes() == b"caf\xe9\r\nno newline"
    assert (tree / "run.sh").stat().st_mode & 0o100 and str((tree / "link").readlink()) == "textkit/slug.py"
    assert (tree / "empty").exists() and (tree / "vendor/file").exists() and not (tree / "README.md").exists()
    assert not any(name in patch.read_bytes() for name in (b"ignored.log", b"__pycache__", b"pyvenv.cfg"))


@pytest.mark.slow
def test_a_binary_file_with_a_secret_is_graded_but_not_stored(project):
    project.env["MY_KEY"] = "canary-0123456789"
    script = rf"""{FIX}; printf '\0%s' "$(seq 999)" >plain.bin; truncate -s 4194300 key.bin
        echo "$MY_KEY" >>key.bin"""
    rows = {
        "a": sample_row(
            "a",
            test_patch=sample_row()["test_patch"]
            + new_file("tests/test_key.py", "open('key.bin').close()\n"),
        )
    }
    [result] = run_scripts(project, {"a": script}, "--kbench-env=MY_KEY", rows=rows).values()
    assert (result["status"], flags(result)) == ("ok", ["patch_file_left_out"])
    assert "test_key" not in artifact(result, "verifier.log").read_text()  # it would be named if it failed
    predicted = project.json("run/predictions.jsonl")["model_patch"]
    for patch in (result["patch"], predicted, artifact(result, "patch.diff").read_text()):
        assert [change.path for change in changes(patch)] == ["plain.bin", "textkit/slug.py"]


@pytest.mark.slow
def test_predictions_are_read_by_the_official_harness(project):
    options = ("--kbench-benchmark=swe", "--kbench-limit=2", "--kbench-attempts=2", "-n2")
    assert project.pytest(*options, *LOCAL).code == 0
    for name in ("predictions.jsonl", "predictions.attempt2.jsonl"):
        rows = swebench().utils.get_predictions_from_file(str(project.path / "run" / name), "", "")
        assert [row["instance_id"] for row in rows] == ["sample__textkit-1", "sample__textkit-2"]
        assert rows[0]["model_name_or_path"] == "oracle" and 'text.strip("-")' in rows[0]["model_patch"]


@pytest.mark.slow
def test_the_oracle_needs_no_git_in_its_container(project, podman):
    image = podman.build("localhost/no-git", f"FROM {podman.python}\nRUN rm -f /usr/bin/git /usr/bin/patch")
    old = "".join(f"-{line}\n" for line in (SAMPLES / "repos/textkit/README.md").read_text().splitlines())
    header = "diff --git a/README.md b/README.md\ndeleted file mode 100644\n--- a/README.md\n+++ /dev/null\n"
    row = sample_row(patch=f"{header}@@ -1,5 +0,0 @@\n{old}{sample_row()['patch']}")
    options = ("--kbench-sandbox=podman", f"--kbench-option=container.image={image}", "--kbench-run-dir=run")
    done = project.pytest(*write_rows(project, [row]), *options, env=podman.env)
    assert done.code == 0, done
    assert "deleted file mode" in project.results()[row["instance_id"]]["patch"]


def test_a_teams_own_checkout_starts_at_its_commit_without_its_secrets(project):
    shutil.copytree(SAMPLES / "repos/textkit", project.path, dirs_exist_ok=True)
    project.write(".gitignore", ".env\n")
    project.write(".env", "the secret")
    git(project.path, "init", "-q")
    git(project.path, "add", "-A")
    git(project.path, "commit", "-qm", "before")
    base = git(project.path, "rev-parse", "HEAD").strip()
    git(project.path, "apply", stdin=sample_row()["patch"])
    git(project.path, "commit", "-qam", "the future")
    look = "ls -A; git log --all --format=%s; grep strip textkit/slug.py"
    rows = {
        "pinned": sample_row("pinned", repo_path=".", base_commit=base),
        "as-it-stands": sample_row("as-it-stands", repo_path=".", base_commit=""),
        "not-fetched": sample_row("not-fetched", repo_path=".", base_commit="1" * 40),
    }
    results = run_scripts(project, dict.fromkeys(rows, look), rows=rows)
    refused = results.pop("not-fetched")
    assert refused["status"] == "benchmark_error" and "git fetch --unshallow" in refused["error"]["message"]
    for result in results.values():
        seen = result["finalText"].split("\n")
        assert "textkit" in seen and not {".env", "rows.jsonl", "run", "the future"} & set(seen)
    assert results["pinned"]["status"] == "unresolved" and "lstrip" in results["pinned"]["finalText"]
    assert (results["as-it-stands"]["status"], flags(results["as-it-stands"])) == ("ok", ["free_pass"])


@pytest.mark.slow
def test_a_fault_is_an_error_only_where_the_reference_solution_has_one_too(project, tmp_path):
    tests = sample_row()["test_command"]
    offline = "echo 'curl: (6) Could not resolve host: example.invalid'; exit 6"
    commands = {
        "offline": offline,
        "offline-once": f"if mkdir {tmp_path}/once; then {offline}; fi; {tests}",
        "killed": "bash -c 'kill -9 $$'",
        "no-program": "no-such-test-runner",
    }
    rows = {id: sample_row(id, test_command=command) for id, command in commands.items()}
    rows["no-program"]["patch"] = ""
    rows["stale"] = sample_row("stale", test_patch=sample_row(like="sample__ledger-2")["test_patch"])
    results = run_scripts(project, dict.fromkeys(rows, FIX), rows=rows)
    assert {id: (result["status"], result.get("failureKind")) for id, result in results.items()} == {
        "offline": ("infra_error", "download_failed"),
        "offline-once": ("ok", None),
        "killed": ("infra_error", "out_of_memory"),
        "no-program": ("benchmark_error", "no_test_program"),
        "stale": ("benchmark_error", "bad_test_patch"),
    }
    assert "Could not resolve host" in results["offline"]["error"]["message"]
    assert flags(results["offline-once"]) == ["graded_twice"]
    assert "agentStatus" not in results["stale"]  # no money was spent on it


DYING_ENGINE = """
from pytest_kbench.records.errors import TrialError
from pytest_kbench.sandboxes.local import Local

class Dying(Local):
    starts = 0

    def start(self, spec):
        self.starts += 1
        if self.starts > 2:  # the first checks the plugin, and the second is the agent's
            raise TrialError("the engine is gone")
        return super().start(spec)

def pytest_kbench_sandboxes():
    return {"dying": Dying}
"""


def test_a_lost_engine_is_an_error_that_keeps_the_patch_but_no_secret(project):
    project.write("conftest.py", DYING_ENGINE)
    script = f'{FIX}; echo "# $MY_KEY" >>textkit/slug.py'
    project.env["MY_KEY"] = "canary-0123456789"
    [result] = run_scripts(project, {"a": script}, "--kbench-env=MY_KEY", sandbox="dying").values()
    assert (result["status"], result["error"]["message"]) == ("infra_error", "the engine is gone")
    assert '+    return text.strip("-")\n+# [redacted]' in artifact(result, "patch.diff").read_text()
    assert not any(b"canary-0123" in file.read_bytes() for file in project.path.glob("run/**/*.*"))


@pytest.mark.slow
def test_tests_that_hang_whatever_the_patch_are_an_error(project):
    rows = {"slow": sample_row("slow", test_command="sleep 60")}
    [result] = run_scripts(project, {"slow": FIX}, "--kbench-option=swe.test_timeout=0.2", rows=rows).values()
    assert (result["status"], result["failureKind"]) == ("benchmark_error", "tests_timed_out")


@pytest.mark.slow
def test_without_a_reference_solution_forged_results_are_flagged(project):
    forge = append("textkit/__init__.py", "import unittest\nunittest.TestCase._callTestMethod = print\n")
    rows = {id: sample_row(id, patch="") for id in ("honest", "forger")}
    results = run_scripts(project, {"honest": FIX, "forger": forge}, rows=rows)
    assert (results["honest"]["status"], flags(results["honest"])) == ("ok", [])
    assert "doubtful_results" in flags(results["forger"])


@pytest.mark.slow
def test_another_languages_log_goes_to_swebench(project):
    swebench()
    go = 'grep -q lstrip textkit/slug.py && r=FAIL || r=PASS; echo "--- $r: TestSlug (0.00s)"'
    row = sample_row(
        log_parser="parse_log_gotest", test_command=go, FAIL_TO_PASS=["TestSlug"], PASS_TO_PASS=[]
    )
    done = project.pytest(*write_rows(project, [row]), *LOCAL)
    assert done.code == 0, done
    tests = project.results()[row["instance_id"]]["benchmarkResult"]["testsStatus"]
    assert tests["FAIL_TO_PASS"] == {"success": ["TestSlug"], "failure": []}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([sample_row(), sample_row()], "line 2: instance_id 'sample__textkit-1' is also used"),
        ([sample_row(repo_path="nowhere")], "nowhere is not a folder"),
        ([sample_row(test_command="")], "repo_path and test_command go together"),
        ([sample_row(repo_path="", test_command="")], "no test command is known for 'sample/textkit'"),
        ([sample_row(log_parser="parse_log_djang")], "Did you mean 'parse_log_django'?"),
        ([], "has no instances"),
    ],
    ids=["duplicate", "tree", "half", "repo", "parser", "empty"],
)
def test_a_bad_row_stops_the_run_before_it_starts(project, rows, message):
    done = project.pytest(*write_rows(project, rows), *LOCAL)
    assert done.code == 4 and message in done.err and "rows.jsonl" in done.err, done
    assert "Traceback" not in done.text and not (project.path / "run").exists()


@pytest.mark.slow
def test_a_classic_row_asks_for_a_container(project):
    row = sample_row(
        repo="pallets/flask", version="2.3", repo_path=None, test_command=None, difficulty="1-4 hours"
    )
    project.write("rows.json", json.dumps([row]).encode())
    options = ("--kbench-benchmark=swe", "--kbench-dataset=rows.json")
    listed = project.pytest(*options, "--collect-only", "-q", "-m", "hard and kbench(repo='pallets/flask')")
    assert "sample__textkit-1-oracle" in listed.out
    refused = project.pytest(*options, *LOCAL)
    assert refused.code == 4 and "docker or podman" in refused.err
