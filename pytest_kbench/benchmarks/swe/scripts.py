"""The eval scripts of SWE-bench instances, and what the twelve Verified repositories need for one."""

import re
import shlex
from dataclasses import dataclass

from pytest_kbench.benchmarks.swe.logs import END, EXIT_CODE, START
from pytest_kbench.system.patches import changes

WORKDIR = "/testbed"
_HEREDOC = "KBENCH_TEST_PATCH_5f1c9e"
_DATA_FILES = (".json", ".png", "csv", ".txt", ".md", ".jpg", ".jpeg", ".pkl", ".yml", ".yaml", ".toml")
_PIP = "python -m pip install"
_DJANGO_TESTS = "./tests/runtests.py --verbosity 2"

PARSER_OF_REPO = {
    "astropy/astropy": "parse_log_astropy",
    "django/django": "parse_log_django",
    "matplotlib/matplotlib": "parse_log_matplotlib",
    "mwaskom/seaborn": "parse_log_seaborn",
    "pallets/flask": "parse_log_flask",
    "psf/requests": "parse_log_requests",
    "pydata/xarray": "parse_log_xarray",
    "pylint-dev/pylint": "parse_log_pylint",
    "pytest-dev/pytest": "parse_log_pytest",
    "scikit-learn/scikit-learn": "parse_log_scikit",
    "sphinx-doc/sphinx": "parse_log_sphinx",
    "sympy/sympy": "parse_log_sympy",
}


@dataclass(frozen=True, slots=True)
class Recipe:
    install: str = f"{_PIP} -e ."
    test: str = "pytest -rA"
    locale: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class EvalScript:
    """Bash, cut where the tests start and end."""

    setup: str
    tests: str

    def text(self, last_step: str = "") -> str:
        """With the markers and the exit code that the log must show. `last_step` runs just before the tests."""
        return (
            f"{self.setup}\n{last_step}\n{{ set +ex; }} 2>/dev/null\necho '{START}'\n{self.tests.rstrip()}\n"
            f"kbench_exit_code=$?\necho\necho '{END}'\necho \"{EXIT_CODE}: $kbench_exit_code\"\n"
        )


def official_image(instance_id: str) -> str:
    return f"docker.io/swebench/sweb.eval.x86_64.{instance_id.lower().replace('__', '_1776_')}:latest"


def recipe(repo: str, version: str) -> Recipe:
    """How `swebench` 4.1.0, the last release to know, installs and tests this version."""
    release = tuple(map(int, re.findall(r"\d{1,9}", version)[:2]))
    match repo:
        case "django/django":
            return _django_recipe(release)
        case "sympy/sympy":
            quiet = "PYTHONWARNINGS='ignore::UserWarning,ignore::SyntaxWarning'"
            return Recipe(test=f"{quiet} bin/test -C --verbose")
        case "sphinx-doc/sphinx":
            return Recipe(f"{_PIP} -e .[test]", "tox --current-env -epy39 -v --")
        case "scikit-learn/scikit-learn":
            return Recipe(f"{_PIP} -v --no-use-pep517 --no-build-isolation -e .")
        case "astropy/astropy":
            classic = " -vv -o console_output_style=classic --tb=no" if release < (3,) else ""
            return Recipe(f"{_PIP} -e .[test] --verbose", f"pytest -rA{classic}")
        case "matplotlib/matplotlib" if release >= (3, 8):
            return Recipe(f'{_PIP} --no-build-isolation -e ".[dev]"')
        case "matplotlib/matplotlib" if release < (3,):
            return Recipe("python setup.py build; python setup.py install")
        case "psf/requests":
            return Recipe(f"{_PIP} .")
        case "mwaskom/seaborn":
            return Recipe(f"{_PIP} -e ." + ("[dev]" if release >= (0, 12) else ""), "pytest --no-header -rA")
    return Recipe()


def _django_recipe(release: tuple[int, ...]) -> Recipe:
    test = _DJANGO_TESTS if release == (1, 9) else f"{_DJANGO_TESTS} --settings=test_sqlite --parallel 1"
    english = "export LANG=en_US.UTF-8 LC_ALL=en_US.UTF-8 LANGUAGE=en_US:en"
    if release >= (4,):
        return Recipe(test=test)
    if release >= (3,):
        return Recipe(
            test=test, locale=("sed -i '/en_US.UTF-8/s/^# //g' /etc/locale.gen && locale-gen", english)
        )
    return Recipe(
        "python setup.py install", test, (f"{english} PYTHONIOENCODING=utf8",) * (release >= (1, 7))
    )


def classic_script(repo: str, version: str, test_patch: str) -> EvalScript:
    """For a row with no `eval_script`. The files of `test_patch` must be as the image has them."""
    steps = recipe(repo, version)
    files = [change.path for change in changes(test_patch) if not change.path.endswith(_DATA_FILES)]
    if repo == "django/django":
        files = [file.removesuffix(".py").removeprefix("tests/").replace("/", ".") for file in files]
    setup = (
        "source /opt/miniconda3/bin/activate",
        "conda activate testbed",
        "set -xo pipefail",
        f"cd {WORKDIR}",
        *steps.locale,
        f"git config --global --add safe.directory {WORKDIR}",
        steps.install,
        f"git apply -v - <<'{_HEREDOC}'\n{test_patch}\n{_HEREDOC}",
    )
    return EvalScript("\n".join(setup), f"{steps.test} {shlex.join(files)}")


def marked_script(script: str) -> EvalScript | None:
    """A 5.x row's `eval_script`. None if it lacks a marker."""
    return _cut(script, f"^.*{START}.*\n", f"^.*{END}")


def harbor_script(script: str) -> EvalScript:
    """A Harbor task's `test.sh`, without its last part, which downloads `swebench` only to read the log."""
    cut = _cut(script, r'^\s*exec > >\(tee "\$LOG_FILE"\) 2>&1\n', r"^\s*exec 1>&3 2>&4")
    if cut:
        # Whatever comes between the start of its log and the last `set +x` is still set-up.
        more_setup, _, tests = cut.tests.rpartition("set +x\n")
        return EvalScript(cut.setup + more_setup, tests.rstrip().removesuffix("|| true"))
    return marked_script(script) or EvalScript("", "bash /tests/test.sh || true")


def _cut(script: str, start: str, end: str) -> EvalScript | None:
    starts = list(re.finditer(start, script, re.M))  # a test patch may quote the markers
    ending = starts and re.compile(end, re.M).search(script, starts[-1].end())
    if not ending:
        return None
    return EvalScript(script[: starts[-1].start()], script[starts[-1].end() : ending.start()])
