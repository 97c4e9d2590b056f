"""What this repository's tests share."""

import os
import signal

import pytest

pytest.register_assert_rewrite("pytest_kbench.conformance")
pytest_plugins = ["pytester", "tests.support.project", "tests.support.containers"]

_PROVIDER_PREFIXES = (
    "OPENAI_",
    "ANTHROPIC_",
    "GEMINI_",
    "GOOGLE_API_",
    "GOOGLE_GEMINI_",
    "MINIMAX_",
    "AZURE_",
    "OPENROUTER_",
    "OLLAMA_",
    "KENSA_",
    "KBENCH_JUDGE_",
)


@pytest.fixture(scope="session", autouse=True)
def _no_real_provider():
    """No test may reach a real model with the developer's key."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(_PROVIDER_PREFIXES):
                patch.delenv(name)
        yield


def pytest_configure():
    # A shell starts a background job with SIGINT ignored, which the programs under test would inherit.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    """Show the whole output of a program that an assertion names, which pytest would cut short."""
    from tests.support.project import Finished

    report = yield
    if report.failed and call.excinfo:
        for name, value in call.excinfo.traceback[-1].locals.items():
            if isinstance(value, Finished):
                report.sections.append((f"output of `{name}`", repr(value)[-6000:]))
    return report
