"""Under `-n`: one trial at a time for each worker, longest first."""

import statistics
from collections.abc import Generator
from typing import Any

import pytest

from pytest_kbench.engine import private
from pytest_kbench.engine.state import PYTHON, Engine, RunKey
from pytest_kbench.records.result import Result
from pytest_kbench.system.files import folder_name

_WORTH_KEEPING_S = 0.05


class Durations:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._new: dict[RunKey, dict[str, float]] = {}

    def earlier(self, run: RunKey) -> dict[str, float]:
        """Seconds by instance id. Another model of the same harness is a good guide too."""
        cache = getattr(self._config, "cache", None)
        stored = cache.get(_cache_key(run), {}) if cache else {}
        return stored if isinstance(stored, dict) else {}

    def note(self, run: RunKey, result: Result) -> None:
        if result.scored and result.graded and result.elapsed_ms >= _WORTH_KEEPING_S * 1000:
            self._new.setdefault(run, {})[result.instance_id] = result.elapsed_ms / 1000

    def save(self) -> None:
        if cache := getattr(self._config, "cache", None):
            for run, seconds in self._new.items():
                cache.set(_cache_key(run), self.earlier(run) | seconds)


def _cache_key(run: RunKey) -> str:
    return f"kbench/durations/{folder_name(run.benchmark)}/{folder_name(run.harness)}"


class Scheduling:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        if config.option.maxschedchunk is not None:
            return None  # xdist's own
        return private.one_at_a_time(
            config, log, self._expected_seconds, batches=self._engine.settings.concurrency == 1
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if self._engine.is_worker:
            session.items.append(private.Spacer.from_parent(session, name="kbench-spacer"))
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        return True if isinstance(item, private.Spacer) else None

    def _expected_seconds(self) -> dict[str, float]:
        """By node id: the earlier duration, else the declared limit scaled to match the known ones."""
        expected: dict[str, float] = {}
        for run in self._engine.plan.runs:
            if run.order:  # a sequential gate's order wins
                expected |= {node: -place for node, place in run.places().items()}
                continue
            if run.key.benchmark == PYTHON:
                if self._engine.settings.concurrency > 1:  # else they are dealt as ordinary tests are
                    expected |= dict.fromkeys(run.trials, 0.0)
                continue
            earlier = Durations(self._engine.config).earlier(run.key)
            limits = {i.id: i.timeout_s or 1.0 for i in self._engine.selected[run.key.benchmark]}
            used = [earlier[id] / limit for id, limit in limits.items() if id in earlier]
            scale = statistics.median(used) if used else 1.0
            expected |= {node: earlier.get(id, limits[id] * scale) for node, (id, _) in run.trials.items()}
        return expected
