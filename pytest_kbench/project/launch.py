"""The one way in which commands run trials: by calling pytest."""

import contextlib
import io
import os
import sys
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_kbench.plugin import ENGINE
from pytest_kbench.records.errors import UsageError

TrialOptions = Mapping[str, object]
"""`{"run_dir": path}` is `--kbench-run-dir=path`. A list repeats, True is a switch, None and False are left out."""

# A project's `addopts` are for its own tests: `--cov`, `-x` or a path would bend a run.
_IN_PROJECT = ("-o", "addopts=", "-p", "xdist", "-W", "ignore::pytest.PytestAssertRewriteWarning")
_UNUSED_WHEN_BARE = (
    *("cacheprovider", "stepwise", "doctest", "unittest", "pastebin", "logging", "faulthandler", "debugging"),
    *("legacypath", "tmpdir", "threadexception", "unraisableexception"),
)
_BARE = (
    "--disable-plugin-autoload",
    "--noconftest",
    "--assert=plain",
    "--capture=no",
    *(f"-pno:{name}" for name in _UNUSED_WHEN_BARE),
)


@dataclass(frozen=True)
class Launched:
    exit_code: int
    """pytest's, or the gate's."""
    folder: Path | None
    """Holds the run, or a subfolder for each of several. None if no run began."""
    gated: bool
    output: str
    """What pytest printed, if `quiet`."""


def pytest_arguments(
    options: TrialOptions, extra: Sequence[str] = (), *, bare: bool = False, cwd: Path | None = None
) -> list[str]:
    """`extra` comes last, so that it wins. `bare` leaves out the ini file, `conftest.py` and other plugins."""
    cwd = cwd or Path.cwd()
    arguments = ["-p", "kbench"]
    if bare:
        arguments += [*_BARE, f"--config-file={os.devnull}", f"--rootdir={cwd}"]
    else:
        arguments += _IN_PROJECT
    if options.get("benchmark") or options.get("resume"):
        # With a folder here, pytest would import each `test*/conftest.py` below it.
        anchor = "conftest.py" if (cwd / "conftest.py").is_file() else os.devnull
        arguments += ["-o", f"testpaths={anchor}"]
    for name, given in options.items():
        flag = f"--kbench-{name.replace('_', '-')}"
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is not None and value is not False:
                arguments.append(flag if value is True else f"{flag}={value}")
    return [*arguments, *extra]


def launch(
    options: TrialOptions,
    extra: Sequence[str] = (),
    *,
    plugins: Sequence[object] = (),
    quiet: bool = False,
    bare: bool = False,
) -> Launched:
    """Run pytest in this process. xdist workers do not get `plugins`: name a module with `-p` for them.

    Raises a `UsageError` where pytest would exit with 4, and `KeyboardInterrupt` after Ctrl-C.
    """
    watch = _Watch(hidden=("PYTEST_ADDOPTS", "PYTEST_PLUGINS") if bare else ())
    output = io.StringIO()
    with contextlib.redirect_stdout(output if quiet else sys.stdout):
        code = int(pytest.main(pytest_arguments(options, extra, bare=bare), plugins=[watch, *plugins]))
    if code == pytest.ExitCode.USAGE_ERROR:
        raise UsageError("pytest could not start, for the reason above.")
    if watch.interrupted:
        raise KeyboardInterrupt
    return Launched(code, watch.folder, watch.gated, output.getvalue())


def child_command(options: TrialOptions, extra: Sequence[str] = (), *, cwd: Path | None = None) -> list[str]:
    """The same run as a program to start in `cwd`, for a caller that lives on. SIGTERM ends it cleanly."""
    return [sys.executable, "-P", "-m", "pytest", *pytest_arguments(options, extra, cwd=cwd)]


class _Watch:
    def __init__(self, hidden: Sequence[str]) -> None:
        self._hidden = hidden
        self.folder: Path | None = None
        self.gated = self.interrupted = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_parse(self) -> Generator[None, object, object]:
        with _our_usage_errors(), without_variables(self._hidden):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self) -> Generator[None, object, object]:
        with _our_usage_errors():
            return (yield)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.interrupted = excinfo.type is KeyboardInterrupt  # pytest's own stops are subclasses

    def pytest_unconfigure(self, config: pytest.Config) -> None:
        if engine := config.stash.get(ENGINE, None):
            self.gated = engine.settings.min_pass_rate is not None or engine.settings.baseline is not None
            if (engine.folder / "run.json").exists() or any(engine.folder.glob("*/run.json")):
                self.folder = engine.folder


@contextlib.contextmanager
def without_variables(names: Sequence[str]) -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextlib.contextmanager
def _our_usage_errors() -> Iterator[None]:
    try:
        yield
    except pytest.UsageError as error:
        message = "\n".join(map(str, error.args))
        if message.startswith("usage:"):  # argparse's complaint lies between a usage line and a list of files
            message = "pytest: " + message.partition(": error: ")[2].partition("\n")[0]
        raise UsageError(message) from None
