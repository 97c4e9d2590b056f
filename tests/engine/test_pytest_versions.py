"""The engine leans on a few of pytest's and xdist's internals, so each supported release is tried."""

import pytest

from tests.support.outside import TOOLS, unavailable
from tests.support.toy import toy_project

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("version", ["8.4", "9.0", "9.1"])
def test_older_pytest(project, version):
    if not (folder := TOOLS / f"pytest-{version}").is_dir():
        unavailable(f"pytest {version} is not installed")
    project.env["PYTHONPATH"] = str(folder)
    extra = """
import pytest

def copier(instruction, workdir):
    (workdir / "answer").write_text(instruction)

@pytest.fixture
def kbench_harness():
    return copier
"""
    options = toy_project(project, ["a", {"id": "b", "does": "kill"}, {"id": "c", "does": "raise"}], extra)
    project.write(
        "test_own.py", "def test_it(kbench_harness): assert kbench_harness.run('x', files={}).files"
    )
    done = project.run(
        "python",
        "-m",
        "pytest",
        *options,
        "test_own.py",
        "--kbench-run-dir=run",
        "--kbench-attempts=2",
        "-n2",
    )
    assert f"pytest-{version}." in done.out
    assert "4 passed, 4 errors" in done.out, done
    project.write("mended", "")
    assert (done := project.run("python", "-m", "pytest", "--kbench-resume=run")).code == 0, done
    assert list(project.statuses("run/toy-custom").values()) == ["ok"] * 6
