"""How well a session with many trials in flight keeps to a provider's rate limit.

    python tests/perf/rate_limit.py [PROVIDER...] [-- PYTEST_OPTION...]

Each provider admits 20 calls a second in its own way, and takes 1 s for a reply. Exits with 1 unless each run reaches
90% of that rate from its first refusal on, has under 10% of its requests refused, and passes every trial. The second
figure also counts the time in which the workers start. It needs an idle machine: late calls arrive in bunches.
"""

import contextlib
import json
import math
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from pytest_kbench.providers.loopback import LoopbackServer

TRIALS, PER_S, LATENCY_S, TIMEOUT_S = 512, 20, 1, 10
PROVIDERS = ("sliding", "fixed", "bucket", "sliding-bare", "bucket-bare")
"""A sliding or a fixed window of one second, or a bucket of 20. A bare one sends no `Retry-After`."""
REPLY = {
    "choices": [{"finish_reason": "stop", "message": {"role": "assistant", "content": "ok"}}],
    "usage": {"prompt_tokens": 10, "completion_tokens": 1},
}
SUITE = f"""
import json, os, urllib.request, pytest

def agent(instruction):
    body = json.dumps(dict(model="gpt-4o-mini", messages=[dict(role="user", content=instruction)])).encode()
    key = dict(authorization="Bearer " + os.environ["OPENAI_API_KEY"])
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]

@pytest.fixture
def kbench_harness():
    return agent

@pytest.mark.parametrize("number", range({TRIALS}))
def test_trial(kbench_harness, number):
    assert kbench_harness.run(str(number), timeout_s={TIMEOUT_S}).text == "ok"
"""


class Allowance:
    """A provider's count of the calls that it admits."""

    def __init__(self, kind, per_s):
        self._kind, self._per_s = kind, per_s
        self._tokens, self._filled = per_s, 0
        self.admitted, self.refusals = [], []

    def admits(self, now):
        per_s = self._per_s
        if self._kind == "bucket":
            self._tokens, self._filled = min(self._tokens + (now - self._filled) * per_s, per_s), now
            self._tokens -= (has_room := self._tokens >= 1)
        else:
            start = now - 1 if self._kind == "sliding" else math.floor(now)
            has_room = len(self.admitted) < per_s or self.admitted[-per_s] < start
        (self.admitted if has_room else self.refusals).append(now)
        return has_room

    @property
    def share_reached(self):
        """From the first refusal: until then, the limit holds nobody back."""
        began = self.refusals[0]
        return sum(at > began for at in self.admitted) / self._per_s / (self.admitted[-1] - began)

    @property
    def share_reached_with_start(self):
        """From the first call, without the burst that is admitted at once."""
        return (len(self.admitted) - self._per_s) / self._per_s / (self.admitted[-1] - self.admitted[0])

    @property
    def share_refused(self):
        return len(self.refusals) / (len(self.refusals) + len(self.admitted))


def measure(name, options):
    kind, _, bare = name.partition("-")
    provider, lock = Allowance(kind, PER_S), threading.Lock()

    def answer(exchange):
        with lock:
            is_admitted = provider.admits(time.monotonic())
        if not is_admitted:
            return exchange.reply_error(429, "Rate limit reached", {} if bare else {"retry-after": "1"})
        time.sleep(LATENCY_S)
        return exchange.reply_json(200, REPLY)

    with contextlib.closing(LoopbackServer(answer)) as server, tempfile.TemporaryDirectory() as folder:
        Path(folder, "pytest.ini").touch()
        Path(folder, "test_many.py").write_text(SUITE)
        env = {"PATH": "/usr/bin:/bin", "HOME": folder, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        env |= {"OPENAI_API_KEY": "sk-a-dummy-key", "OPENAI_BASE_URL": server.url}
        pytest = [sys.executable, "-m", "pytest", "-p", "kbench", "-p", "xdist"]
        argv = [*pytest, "--kbench-run-dir=run", *options]
        done = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True)
        if not provider.refusals:
            sys.exit(f"{done.stdout}{done.stderr}The session never met the limit.")
        statuses = json.loads(Path(folder, "run/summary.json").read_text())["byStatus"]
    reached, refused = provider.share_reached, provider.share_refused
    rate = f"{reached:.1%} of the rate ({provider.share_reached_with_start:.1%} with the start)"
    print(f"{name:<13} {rate}, {refused:.1%} of requests refused, {statuses}", flush=True)
    return reached >= 0.9 and refused < 0.1 and statuses == {"ok": TRIALS}


if __name__ == "__main__":
    words = sys.argv[1:]
    cut = words.index("--") if "--" in words else len(words)
    options = words[cut + 1 :] or ["--kbench-concurrency=64"]
    met = [measure(name, options) for name in words[:cut] or PROVIDERS]
    sys.exit(not all(met))
