"""What a user gets from `pip install`. These tests download the dependencies."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.manual import PAGES, TUTORIALS, blocks, file_name, follow
from tests.support.outside import REPOSITORY, TOOLS, need_program, unavailable

BENCHMARKS = ["swe", "tb2", "tau", "sae", "scenarios"]

pytestmark = pytest.mark.slow


def run(*argv, **options):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(python, requirement, venv):
    run(python, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--quiet", requirement)
    return venv


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, REPOSITORY)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    return install(sys.executable, wheel, tmp_path_factory.mktemp("venv"))


@pytest.mark.parametrize("page", TUTORIALS)
def test_a_new_user_can_follow_the_tutorial(project, installed, tmp_path, page):
    unshare = [need_program("unshare"), "--net", *["--map-root-user"] * (os.geteuid() != 0)]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        unavailable("network namespaces are not allowed here")
    (home := tmp_path / "home").mkdir()
    project.env = {"PATH": f"{installed}/bin:/usr/bin:/bin", "HOME": str(home), "LANG": "C.UTF-8"}
    offline = f"{need_program('ip')} link set lo up && "
    follow(page, project, lambda command: project.run(*unshare, "bash", "-c", offline + command))


def test_the_manuals_examples_pass_strict_mypy(installed, tmp_path):
    for page, text in PAGES.items():
        for number, block in enumerate(blocks(text, "py(?:thon)?")):
            # A page's files import each other, so the first of each name keeps it.
            file = tmp_path / (file_name(block) or "example.py")
            if file.exists():
                file = tmp_path / re.sub(r"\W", "_", f"{page}_{number}")
            file.with_suffix(".py").write_text(block)
    (tmp_path / "misuse.py").write_text("from pytest_kbench import Agent\n\nAgent.chat.nothing\n")
    argv = [sys.executable, "-m", "mypy", "--strict", f"--python-executable={installed}/bin/python", "."]
    said = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True).stdout
    assert re.findall(r"(?m)^(\S+): error: .*\[(\S+)\]$", said) == [("misuse.py:3", "attr-defined")], said


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("python", [sys.executable, TOOLS / "python3.13/bin/python"], ids=["this", "3.13"])
def test_a_new_install_is_light_and_runs_every_sample(request, project, tmp_path, bwrap, python, source):
    if python != sys.executable and not python.exists():
        unavailable("Python 3.13 is not installed")
    if source == "git":
        need_program("git")
        venv = install(python, f"git+{REPOSITORY.as_uri()}", tmp_path / "venv")
    elif python == sys.executable:
        venv = request.getfixturevalue("installed")
    else:
        venv = install(python, request.getfixturevalue("wheel"), tmp_path / "venv")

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
