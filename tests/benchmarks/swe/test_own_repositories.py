"""Rows made with git from a team's own repository: the oracle passes each sound one, and a wrong fix none."""

import subprocess

import pytest

from tests.support.swe import flags, git, run_scripts, write_rows

FIX = "sed -i s/1/2/ m.py"
TEST = "import m, pytest, unittest\ndef test_f():\n    assert m.f() == 2\n"
LOCAL = ("--kbench-sandbox=local", "--kbench-run-dir=run")
SUBTESTS = """
class T(unittest.TestCase):
    def test_sub(self):
        for i in (0, 1):
            with self.subTest("a - b", i=i):
                self.assertEqual(m.f() * i, 2 * i)
"""


def own_row(project, id, before="", fix=FIX, test=TEST, target="test_f", stays=(), **columns):
    repository = project.path / id
    repository.mkdir()
    git(repository, "init", "-q")
    for setting in (("user.name", "t"), ("user.email", "t@example.com")):
        git(repository, "config", *setting)

    def commit(script):
        subprocess.run(["bash", "-ec", script], cwd=repository, check=True, capture_output=True)
        git(repository, "add", "-Af")
        git(repository, "commit", "-qm", "step")
        return git(repository, "show", "--format=", "--binary")

    commit(f"printf 'def f():\\n    return 1\\n' >m.py\n{before}")
    base, patch = git(repository, "rev-parse", "HEAD").strip(), commit(fix)
    (repository / "test_m.py").write_text(test)
    return {
        "instance_id": id,
        "problem_statement": "f must return 2",
        "repo_path": id,
        "base_commit": base,
        "patch": patch,
        "test_patch": commit(""),
        "test_command": "git clean -fdq; python3 -m pytest --disable-plugin-autoload -rA test_m.py",
        "log_parser": "parse_log_pytest_v2",
        "FAIL_TO_PASS": [f"test_m.py::{target}"],
        "PASS_TO_PASS": [f"test_m.py::{name}" for name in stays],
    } | columns


@pytest.mark.slow
def test_the_oracle_passes_whatever_git_does_to_the_files(project):
    inner = "git init -q ../inner; cd ../inner; echo x=1 >helper.py; git add ."
    inner += "; git -c user.name=t -c user.email=t@example.com commit -qm s"
    reads = """echo 2 >v.json; sed -i 's/1/int(open("v.json").read())/' m.py"""
    is_crlf = "    assert b'\\r\\n' in open('m.py', 'rb').read()\n"
    rows = [
        own_row(project, "crlf", "echo '*.py text eol=crlf' >.gitattributes", test=TEST + is_crlf),
        own_row(project, "ident", "echo '* ident' >.gitattributes; echo '# $Id$' >>m.py"),
        own_row(project, "export-ignore", "echo 'm.py export-ignore' >.gitattributes"),
        own_row(
            project,
            "utf-16",
            "echo '*.txt working-tree-encoding=UTF-16LE' >.gitattributes; printf 'a\\0\\n\\0' >t.txt",
            f"{FIX}; printf 'b\\0\\n\\0' >t.txt",
        ),
        own_row(project, "force-added", "echo '*.json' >.gitignore", reads),
        own_row(project, "file-to-folder", fix=f"{FIX}; mkdir m; git mv m.py m/__init__.py"),
        own_row(
            project,
            "submodule",
            f"({inner}); git -c protocol.file.allow=always submodule -q add ../inner vendor",
            test=f"import vendor.helper\n{TEST}",
        ),
    ]
    done = project.pytest(*write_rows(project, rows), *LOCAL)
    assert done.code == 0 and not any(map(flags, project.results().values())), done


@pytest.mark.slow
def test_an_ignored_file_counts_if_the_agent_adds_it_by_force(project):
    reads = """echo 2 >w.json; sed -i 's/1/int(open("w.json").read())/' m.py"""
    scripts = {"added": f"{reads}; git add -f w.json", "forgotten": reads}
    rows = {id: own_row(project, id, "echo '*.json' >.gitignore") for id in scripts}
    results = run_scripts(project, scripts, rows=rows)
    assert (results["added"]["status"], flags(results["added"])) == ("ok", [])
    assert results["forgotten"]["reason"].endswith("left out of the patch, as ignored or as bulk: w.json")


@pytest.mark.slow
def test_a_wrong_fix_fails_where_the_official_rules_misread_the_log(project):
    xfail = TEST.replace("def test_f", "@pytest.mark.xfail(reason='known')\ndef test_f")
    rows = {
        "subtest": own_row(project, "subtest", test=TEST + SUBTESTS, target="T::test_sub"),
        "xfail": own_row(project, "xfail", test=xfail),
    }
    results = run_scripts(project, dict.fromkeys(rows, "sed -i s/1/3/ m.py"), rows=rows)
    assert [(r["failureKind"], flags(r)) for r in results.values()] == [("target_failure", [])] * 2
    verdicts = results["subtest"]["benchmarkResult"]
    assert verdicts["official"]["resolved"] and verdicts["correctedTests"] == {
        "test_m.py::T::test_sub": "FAILED"
    }


@pytest.mark.slow
def test_a_broken_instance_is_an_error_and_its_control_runs_once(project, tmp_path):
    row = own_row(project, "a", test=f"{TEST}def test_g():\n    assert False\n", stays=["test_g"])
    row["test_command"] = f"echo >>{tmp_path}/runs; {row['test_command']}"
    results = run_scripts(project, {"a": FIX}, rows={"a": row})
    assert (results["a"]["status"], results["a"]["failureKind"]) == ("benchmark_error", "broken_instance")
    (tmp_path / "runs").unlink()
    project.pytest(*write_rows(project, [row]), LOCAL[0], "--kbench-attempts=2")
    assert (tmp_path / "runs").read_text() == "\n" * 3


def test_a_test_that_the_canary_cannot_rewrite_is_named(project):
    row = own_row(project, "a", test="import m\ntest_f = lambda: None if m.f() == 2 else 1 / 0\n")
    [result] = run_scripts(project, {"a": "sed -i s/1/1+1/ m.py"}, rows={"a": row}).values()
    assert (result["status"], flags(result)) == ("ok", ["canary_incomplete"])
    assert result["integrity"][0]["detail"].endswith("test_m.py::test_f")
