"""A project's settings as its trials would get them, for grading outside a trial."""

import dataclasses
from pathlib import Path

import pytest

from pytest_kbench.checks.judge import judge_model
from pytest_kbench.plugin import ENGINE
from pytest_kbench.project.launch import launch
from pytest_kbench.providers.access import direct_access
from pytest_kbench.records.harness import ModelAccess
from pytest_kbench.records.settings import Settings

CONCURRENT_VERDICTS = 10
_NO_SELECTION = ("--collect-only", "--override-ini=kbench_instance=", "--override-ini=kbench_exclude=")


def project_settings(
    model: str | None, *, record: Path | None = None, replay: Path | None = None
) -> Settings:
    """Starts pytest and collects nothing: the ini file may name the judge, and `conftest.py` may add checks."""
    reader = _Reader()
    given = {"benchmark": "scenarios", "dataset": "sample", "record": record, "replay": replay}
    launch(given, _NO_SELECTION, plugins=[reader], quiet=True)
    options = {**reader.settings.options, **({"judge.model": model} if model else {})}
    return dataclasses.replace(reader.settings, options=options)


def judge_access(settings: Settings) -> ModelAccess:
    """The base URL and key flags belong to the agents' provider, which the judge may share."""
    model = judge_model(dataclasses.replace(settings, replay=None))
    shared = any(
        other.partition("/")[0].lower() == model.partition("/")[0].lower() for other in settings.models
    )
    return direct_access(model, settings, flags=shared)


class _Reader:
    settings: Settings

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        self.settings = session.config.stash[ENGINE].settings
        return True
