"""Under `-n`: one trial at a time for each worker, longest first.

An xdist worker starts an item only once it holds the next one, and that one cannot be taken back. So
xdist's own scheduler parks trials behind long ones. We send a spacer as the next item instead.
"""

import contextlib
import statistics
from collections.abc import Generator
from typing import Any

import pytest
from xdist.scheduler import LoadScheduling

from pytest_kbench.engine.plan import PYTHON, RunKey
from pytest_kbench.engine.state import Engine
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


_BATCH_S = 0.1
"""Trials much shorter than this go in batches, or a worker would mostly wait for the next one."""


class _Spacer(pytest.Item):
    def runtest(self) -> None:
        pass


class Scheduling:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        needed = ("_check_nodes_have_same_collection", "check_schedule", "mark_test_complete")
        if config.option.maxschedchunk is not None or not all(hasattr(LoadScheduling, n) for n in needed):
            return None  # xdist's own
        return _OneAtATime(config, log, self._engine)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if self._engine.is_worker:
            session.items.append(_Spacer.from_parent(session, name="kbench-spacer"))
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        return True if isinstance(item, _Spacer) else None


class _OneAtATime(LoadScheduling):  # type: ignore[misc]
    collection: list[str] | None

    def __init__(self, config: pytest.Config, log: Any, engine: Engine) -> None:
        super().__init__(config, log)
        self._engine = engine
        self._trials: set[int] = set()
        self._slowest_s: float | None = None

    @property
    def tests_finished(self) -> bool:
        return bool(self.collection_is_completed and not self.pending and not any(self.node2pending.values()))

    def schedule(self) -> None:
        if self.collection is None:
            if not self._check_nodes_have_same_collection():
                return
            self.collection = next(iter(self.node2collection.values()))
            expected = self._expected_seconds()
            trials = {index: expected[id] for index, id in enumerate(self.collection or ()) if id in expected}
            self._trials = set(trials)
            others = [index for index in range(len(self.collection or ())) if index not in trials]
            self.pending[:] = sorted(trials, key=lambda index: -trials[index]) + others
        for node in self.nodes:
            self.check_schedule(node)

    def mark_test_complete(self, node: Any, item_index: int, duration: float = 0) -> None:
        if item_index != len(self.collection or ()):
            self._slowest_s = max(duration, (self._slowest_s or 0) * 0.98)
            super().mark_test_complete(node, item_index, duration)

    def check_schedule(self, node: Any, duration: float = 0) -> None:
        if node.shutting_down or node not in self.node2collection or self.node2pending[node]:
            return
        if not self.pending:
            node.shutdown()
            return
        share = max(len(self.pending) // len(self.nodes) // 4, 1)
        if self.pending[0] not in self._trials:
            size = max(share, 2)  # runs of neighbours, as xdist deals them, so that they share fixtures
        else:
            size = min(share, max(int(_BATCH_S / self._slowest_s), 1)) if self._slowest_s else 1
        batch, self.pending[:size] = self.pending[:size], []
        self.node2pending[node].extend(batch)
        # If it has just died, xdist will hear of that and take the batch back.
        with contextlib.suppress(OSError):
            node.send_runtest_some([*batch, len(self.collection or ())])

    def _expected_seconds(self) -> dict[str, float]:
        """By node id: the earlier duration, else the declared limit scaled to match the known ones."""
        expected: dict[str, float] = {}
        for run in self._engine.plan.runs:
            if run.key.benchmark == PYTHON:
                continue
            earlier = Durations(self._engine.config).earlier(run.key)
            limits = {i.id: i.timeout_s or 1.0 for i in self._engine.selected[run.key.benchmark]}
            used = [earlier[id] / limit for id, limit in limits.items() if id in earlier]
            scale = statistics.median(used) if used else 1.0
            expected |= {node: earlier.get(id, limits[id] * scale) for node, (id, _) in run.trials.items()}
        return expected
