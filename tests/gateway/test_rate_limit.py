"""One rate limit for the session."""

import heapq
import itertools
import random
import threading
import time
from types import SimpleNamespace

import pytest

from pytest_kbench.gateway import rate_limit
from pytest_kbench.gateway.rate_limit import RateLimit, slowdown
from pytest_kbench.providers.scripted import Fault
from tests.perf.rate_limit import Allowance
from tests.support.gateway import script_project


class SimulatedSession:
    """Workers as threads that run one at a time, on a clock that jumps to the next of them to wake."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.now = folder, 1.8e9
        self._sleepers, self._order = [], itertools.count()
        monkeypatch.setattr(rate_limit, "time", SimpleNamespace(time=lambda: self.now))

    def sleep(self, seconds):
        woken = threading.Event()
        heapq.heappush(self._sleepers, (self.now + seconds + 1e-4, next(self._order), woken))
        self._wake_next()
        assert woken.wait(60)

    def _wake_next(self):
        if self._sleepers:
            self.now, _, woken = heapq.heappop(self._sleepers)
            woken.set()

    def run(
        self, allowance, calls, *, retry_after_s=None, fixed_per_s=None, jitter_s=0.003, workers=64, seed=0
    ):
        left, chance = iter(range(calls)), random.Random(seed)

        def work(start):
            start.wait()
            for _ in left:
                while True:
                    limit = RateLimit(self.folder, "a model", fixed_per_s)
                    limit.take_turn(self.sleep)
                    self.sleep(chance.expovariate(1 / jitter_s))
                    is_admitted = allowance.admits(self.now)
                    self.sleep(is_admitted + chance.expovariate(1 / jitter_s))
                    if is_admitted:
                        break
                    limit.refused({}, retry_after_s)
                    self.sleep(retry_after_s or 0)
            self._wake_next()

        starts = [threading.Event() for _ in range(workers)]
        self._sleepers = sorted((self.now + chance.random(), next(self._order), start) for start in starts)
        threads = [threading.Thread(target=work, args=[start], daemon=True) for start in starts]
        for thread in threads:
            thread.start()
        self._wake_next()
        for thread in threads:
            thread.join()
        assert len(allowance.admitted) == calls


@pytest.fixture
def session(tmp_path, monkeypatch):
    return SimulatedSession(tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "retry_after_s"), [("sliding", 1), ("fixed", 1), ("bucket", 1), ("bucket", None)]
)
def test_many_workers_find_the_providers_rate(session, kind, retry_after_s):
    allowance = Allowance(kind, 20)

    session.run(allowance, 512, retry_after_s=retry_after_s)

    assert allowance.share_reached >= 0.9 and allowance.share_refused < 0.1


def test_the_pace_rises_again_once_the_limit_is_lifted(session):
    allowance = Allowance("sliding", 5)
    session.run(allowance, 100, retry_after_s=1)
    assert 240 <= int(slowdown(session.folder).split()[2]) <= 360  # calls a minute

    lifted = Allowance("sliding", 1000)
    session.run(lifted, 700)

    assert slowdown(session.folder) is None and lifted.admitted[-1] - lifted.admitted[0] < 700 / 5 / 2


def test_a_fixed_limit_is_reached_and_never_passed(session):
    allowance = Allowance("sliding", 11)

    session.run(allowance, 200, fixed_per_s=10, jitter_s=0.001)

    assert not allowance.refusals and allowance.admitted[-1] - allowance.admitted[0] == pytest.approx(
        20, 0.03
    )


@pytest.mark.parametrize(
    ("name", "remaining", "reset", "pause_s"),
    [
        ("x-ratelimit-{}-requests", "0", "1m30s", 90),
        ("x-ratelimit-{}-tokens", "0", "2500ms", 2.5),
        ("anthropic-ratelimit-input-tokens-{}", "0", "2027-01-15T08:01:30Z", 90),
        ("x-ratelimit-{}", "0", "1800000090000", 90),
        ("x-ratelimit-{}", "0", "7", 7),
        ("x-ratelimit-{}-requests", "1", "1m30s", 0),
        ("x-ratelimit-{}-requests", "0", "7h", 0),
        ("x-ratelimit-{}-requests", "0", "nan", 0),
        ("x-ratelimit-{}-requests", "0", "soon", 0),
    ],
)
def test_a_spent_allowance_pauses_that_model_with_no_call_refused(session, name, remaining, reset, pause_s):
    began, headers = session.now, {name.format("remaining"): remaining, name.format("reset"): reset}
    RateLimit(session.folder, "a model", None).admitted(headers)

    RateLimit(session.folder, "another", None).take_turn(pytest.fail)
    RateLimit(session.folder, "a model", None).take_turn(session.sleep)

    assert session.now - began == pytest.approx(pause_s, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("many", ["-n2", "--kbench-concurrency=4"])
def test_one_429_holds_every_worker_back(project, kbench_scripted_model, many):
    arrivals = []

    def answer(request):
        arrivals.append(time.monotonic())
        if len(arrivals) == 8:
            return Fault(429, retry_after_s=4)
        time.sleep(0.2)
        return "fine"

    options = script_project(project, "agent = lambda: chat('hi')", [f"agent-{n}" for n in range(20)])

    done = project.pytest(*options, many, "--kbench-run-dir=run", env=kbench_scripted_model(answer).env())

    assert done.code == 0 and "(rate limit: " in done.text, done
    assert not [at for at in arrivals if 2 < at - arrivals[7] < 4]
    assert sum("waitMs" in result for result in project.results().values()) > 1
    assert not (project.path / "run/.rate-limits").exists()


@pytest.mark.slow
def test_a_fixed_limit_holds_across_workers_and_is_not_the_agents_time(project, kbench_scripted_model):
    arrivals = []
    model = kbench_scripted_model(lambda _: arrivals.append(time.monotonic()) or "fine")
    options = script_project(project, "agent = lambda: chat('hi')", [f"agent-{n}" for n in range(9)])
    options += ["--kbench-concurrency=4", "--kbench-rate-limit=60/min", "--kbench-run-dir=run"]

    done = project.pytest(*options, env=model.env())

    assert done.code == 0 and "(rate limit: 60 calls/min)" in done.text, done
    assert arrivals[-1] - arrivals[0] > 7 and project.json("run/summary.json")["waitMs"] > 7000


@pytest.mark.slow
@pytest.mark.parametrize("value", ["0", "-1", "fast", "10/day", "1e999"])
def test_a_bad_fixed_limit_is_refused(pytester, value):
    done = pytester.runpytest_inprocess("-p", "kbench", f"--kbench-rate-limit={value}")
    assert done.ret == 4 and "such as 600/min or 10/s" in done.stderr.str()
