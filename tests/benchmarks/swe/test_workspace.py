import os

import pytest

from pytest_kbench.benchmarks.swe.scripts import harbor_script
from pytest_kbench.benchmarks.swe.workspace import forget_the_future
from pytest_kbench.system.process import run_process
from tests.support.swe import git


class Here:
    def __init__(self, folder):
        self.workdir = str(folder)

    def exec(self, command):
        return run_process(command, base_env=os.environ)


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
