"""What a user gets from `pip install`. These tests download the dependencies."""

import json
import subprocess
import sys

import pytest

from tests.support.outside import REPOSITORY, TOOLS, need_program, unavailable

BENCHMARKS = ["swe", "tb2", "tau", "sae", "scenarios"]


def run(*argv, **options):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("python", [sys.executable, TOOLS / "python3.13/bin/python"], ids=["this", "3.13"])
def test_a_new_install_is_light_and_runs_every_sample(project, tmp_path, bwrap, python, source):
    if python != sys.executable and not python.exists():
        unavailable("Python 3.13 is not installed")
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, REPOSITORY)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        need_program("git")
        requirement = f"git+{REPOSITORY.as_uri()}"
    venv = tmp_path / "venv"
    run(python, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--quiet", requirement)

    (packages,) = venv.glob("lib/*/site-packages")
    count = len(list(packages.glob("*.dist-info")))
    megabytes = sum(file.stat().st_size for file in packages.rglob("*") if file.is_file()) / 1e6
    print(f"{count} packages, {megabytes:.1f} MB")
    assert count <= 30
    assert megabytes <= 50

    env = {name: value for name, value in project.env.items() if not name.startswith("PYTEST_")}
    options = [f"--kbench-benchmark={name}" for name in BENCHMARKS]
    run(venv / "bin/pytest", *options, bwrap, "--kbench-run-dir=run", cwd=project.path, env=env)
    summaries = [json.loads(file.read_bytes()) for file in project.path.glob("run/*/summary.json")]
    assert [summary["passed"] == summary["planned"] > 0 for summary in summaries] == [True] * 5
    run(venv / "bin/kbench", "report", "run", "-o", "report.html", cwd=project.path, env=env)
    assert "adapter" in run(venv / "bin/kbench", "--help", env=env)
