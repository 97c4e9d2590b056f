"""The one way in which commands run trials: by calling pytest."""

import contextlib
import dataclasses
import io
import os
import re
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import pytest

from pytest_kbench.checks.judge import judge_model
from pytest_kbench.engine.state import ENGINE, Engine
from pytest_kbench.plugin import engine
from pytest_kbench.providers.access import direct_access
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.harness import ModelAccess
from pytest_kbench.records.settings import Settings
from pytest_kbench.system.text import printable

_T = TypeVar("_T")

TrialOptions = Mapping[str, object]
"""`{"run_dir": path}` is `--kbench-run-dir=path`. A list repeats, True is a switch, None and False are left out."""

# A project's `addopts` are for its own tests: `--cov`, `-x` or a path would bend a run.
_IN_PROJECT = (
    "-o",
    "addopts=",
    "-p",
    "xdist",
    "-W",
    "ignore::pytest.PytestAssertRewriteWarning",
)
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


def session_arguments(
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
        arguments += _without_tests(cwd)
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
    watch = _SessionWatch(hidden=("PYTEST_ADDOPTS", "PYTEST_PLUGINS") if bare else ())
    output = io.StringIO()
    with contextlib.redirect_stdout(output if quiet else sys.stdout):
        code = int(pytest.main(session_arguments(options, extra, bare=bare), plugins=[watch, *plugins]))
    if code == pytest.ExitCode.USAGE_ERROR:
        raise UsageError("pytest could not start, for the reason above.")
    if watch.interrupted:
        raise KeyboardInterrupt
    return Launched(code, watch.folder, watch.gated, output.getvalue())


def in_project(work: Callable[[Engine], _T], extra: Sequence[str] = (), *, optional: bool = False) -> _T:
    """Give `work` the engine as trials would get it, with the project's ini file and plugins.

    Nothing is collected. If the project is `optional` and cannot be loaded, `work` gets the built-ins alone.
    """
    done: Future[_T] = Future()

    class Visitor:
        @pytest.hookimpl(tryfirst=True)
        def pytest_collection(self, session: pytest.Session) -> bool:
            started = engine(session.config)
            try:
                done.set_result(work(started))
            except Exception as error:
                done.set_exception(error)
            return True

    idle = [*_without_tests(Path.cwd()), "--collect-only", *without_defaults("benchmark", "resume"), *extra]
    try:
        launched = launch({}, idle, plugins=[Visitor()], quiet=True)
    except UsageError as error:
        if not optional:
            raise
        print(printable(f"note: going on without this project's plugins: {error}"), file=sys.stderr)
        launched = launch({}, idle, plugins=[Visitor()], quiet=True, bare=True)
    if not done.done():
        raise UsageError(f"pytest did not start:\n{launched.output.strip()}")
    return done.result()


def project_settings(judge: str | None = None) -> Settings:
    """For calling a model outside a trial."""
    settings = in_project(lambda engine: engine.settings)
    return dataclasses.replace(
        settings, options={**settings.options, **({"judge.model": judge} if judge else {})}
    )


def judge_access(settings: Settings) -> ModelAccess:
    """The base URL and key flags belong to the agents' provider, which the judge may share."""

    model = judge_model(dataclasses.replace(settings, replay=None))
    shared = any(
        other.partition("/")[0].lower() == model.partition("/")[0].lower() for other in settings.models
    )
    return direct_access(model, settings, flags=shared)


def without_defaults(*names: str) -> list[str]:
    """Arguments that blank these `kbench_*` keys of the ini file."""
    return [f"--override-ini=kbench_{name}=" for name in names]


def _without_tests(cwd: Path) -> list[str]:
    """With a folder here, pytest would import each `test*/conftest.py` below it."""
    return ["-o", f"testpaths={'conftest.py' if (cwd / 'conftest.py').is_file() else os.devnull}"]


class _SessionWatch:
    def __init__(self, hidden: Sequence[str]) -> None:
        self._hidden = hidden
        self.folder: Path | None = None
        self.gated = self.interrupted = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_parse(self) -> Generator[None, object, object]:
        with _our_usage_errors(), changed_variables(dict.fromkeys(self._hidden)):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self) -> Generator[None, object, object]:
        with _our_usage_errors():
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """The header would show our own `testpaths`, which the user never set."""
        config = session.config
        is_ours = config.getini("testpaths") in (["conftest.py"], [os.devnull])
        if is_ours and config.args_source is pytest.Config.ArgsSource.TESTPATHS:
            config.args_source = pytest.Config.ArgsSource.INVOCATION_DIR

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.interrupted = excinfo.type is KeyboardInterrupt  # pytest's own stops are subclasses

    def pytest_unconfigure(self, config: pytest.Config) -> None:
        if ENGINE in config.stash:
            settings, folder = config.stash[ENGINE].settings, config.stash[ENGINE].folder
            self.gated = settings.is_gated
            if (folder / "run.json").exists() or any(folder.glob("*/run.json")):
                self.folder = folder


@contextlib.contextmanager
def changed_variables(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Change this process's environment for a while. None removes a variable."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in changes.items():
            patch.delenv(name, raising=False) if value is None else patch.setenv(name, value)
        yield


@contextlib.contextmanager
def _our_usage_errors() -> Iterator[None]:
    """The engine's own error keeps its class. Of argparse's, the usage line and the list of files are dropped."""
    try:
        yield
    except pytest.UsageError as error:
        if isinstance(error.__context__, UsageError):
            raise error.__context__ from None
        message = "\n".join(map(str, error.args))
        complaint = re.search(r": error: (.*)", message)
        raise UsageError(f"pytest: {complaint[1]}" if complaint else message) from None
