import dataclasses
import io
import os
import subprocess

import pytest

from pytest_kbench.benchmarks.swe.scripts import harbor_script
from pytest_kbench.benchmarks.swe.workspace import StartingTree, forget_the_future, take_patch
from pytest_kbench.sandboxes import transfer
from pytest_kbench.system.patches import changes
from pytest_kbench.system.process import run_process
from tests.support.swe import git


class Here:
    def __init__(self, folder):
        self.workdir = str(folder)

    def exec(self, command):
        return run_process(dataclasses.replace(command, cwd=self.workdir), base_env=os.environ)

    def get(self, source, target, *, limit):
        folder, name = os.path.split(source)
        if self.through_a_stream:
            stream = subprocess.check_output(["tar", "-c", "--sort=name", "-C", folder, name])
            return transfer.unpack(io.BytesIO(stream), source, target, limit)
        with transfer.closing(os.open(folder, os.O_RDONLY)) as root:
            return transfer.copy_out(root, folder, source, target, limit)


def test_git_still_works_beside_a_submodule_once_the_future_is_gone(tmp_path, monkeypatch):
    """As in astropy's older images."""
    for name in ("helpers", "main"):
        git(tmp_path, "init", "-q", name)
        git(tmp_path / name, "commit", "-q", "--allow-empty", "-m", "first")
    main = tmp_path / "main"
    git(main, "-c", "protocol.file.allow=always", "submodule", "add", tmp_path / "helpers")
    git(main, "commit", "-qm", "base")
    git(main, "commit", "-q", "--allow-empty", "-m", "the fix")
    git(main, "tag", "later")
    git(main, "reset", "-q", "--hard", "HEAD~")
    monkeypatch.chdir(main)
    forget_the_future(Here(main))
    assert git(main, "log", "--all", "--format=%s") == "base\nfirst\n"
    assert git(main, "status", "--short") == ""


@pytest.mark.parametrize("order", ["{apply}{record}", "{record}{apply}"])
def test_the_hidden_tests_are_in_place_before_the_last_step(order):
    steps = order.format(apply="  git apply tests.diff\n", record='  exec > >(tee "$LOG_FILE") 2>&1\n')
    script = harbor_script(
        f"{steps}\n  set +x\n  pytest -rA a.py || true\n  exec 1>&3 2>&4\nuv run parser.py\n"
    )
    assert "git apply" in script.setup and script.tests.strip() == "pytest -rA a.py"


@pytest.mark.parametrize("through_a_stream", [False, True])
def test_bulk_that_uses_up_a_copy_does_not_hide_the_files_after_it(tmp_path, monkeypatch, through_a_stream):
    monkeypatch.setattr(transfer, "MOST_ENTRIES", 20)
    (tmp_path / "sandbox").mkdir()
    sandbox = Here(tmp_path / "sandbox")
    sandbox.through_a_stream = through_a_stream
    (tmp_path / "start/src").mkdir(parents=True)
    (tmp_path / "start/src/m.py").write_text("old\n")
    start = StartingTree(tmp_path / "start")
    files = ["src/m.py", "tools/new.py", *(f"node_modules/{number}" for number in range(40))]
    for path in files:
        (tmp_path / "sandbox" / path).parent.mkdir(exist_ok=True)
        (tmp_path / "sandbox" / path).write_text("new\n")
    patch, left_out = take_patch(sandbox, start, tmp_path / "work", ())
    assert ([change.path for change in changes(patch)], left_out) == (files[:2], ["node_modules"])
