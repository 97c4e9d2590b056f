"""What the gateway adds to a call, to a stream's first byte, to a trial and to a worker's memory.

    python tests/perf/gateway_latency.py

The model, the pytest process with its gateway, and the agent are three processes, as in real use. Direct and
traced calls alternate, so that both meet the same load. Exits with 1 if a limit is passed.
"""

import http.client
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

CALLS, TRIALS = 300, 100
CALL_LIMIT_MS, TRIAL_LIMIT_MS = 5, 20
TALK = [{"role": role, "content": "word " * 220} for role in ("user", "assistant") * 40][:-1]
"""About 90 KB, the size of claude-code's second request."""
REQUESTS = {
    "OpenAI Chat": ("OPENAI", "/chat/completions", {"model": "gpt-4o", "messages": TALK}),
    "OpenAI Responses": ("OPENAI", "/responses", {"model": "gpt-4o", "input": TALK}),
    "Anthropic Messages": ("ANTHROPIC", "/v1/messages", {"model": "claude-sonnet-4-6", "messages": TALK}),
    "Gemini": (
        "GEMINI",
        "/v1beta/models/gemini-2.5-pro:generateContent",
        {"contents": [{"role": "user", "parts": [{"text": turn["content"]}]} for turn in TALK]},
    ),
}

SUITE = """
import json, os, resource, subprocess, sys, pytest
sys.path.insert(0, os.environ["PERF_FOLDER"])
import gateway_latency

def agent(instruction):
    if instruction == "calls":
        subprocess.run([sys.executable, gateway_latency.__file__, "agent"], check=True)
    else:
        gateway_latency.Caller(os.environ, "OPENAI").time("/chat/completions", b'{"model": "gpt-4o", "messages": []}')

@pytest.fixture
def kbench_harness():
    return agent

def test_calls(kbench_harness):
    kbench_harness.run("calls")

@pytest.mark.parametrize("number", range(gateway_latency.TRIALS))
def test_trial(kbench_harness, number):
    kbench_harness.run("one call")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    with open("trials.jsonl", "a") as file:
        print(json.dumps([gateway_latency.time.perf_counter(), peak]), file=file)
"""


class Caller:
    def __init__(self, variables, prefix):
        url = urlsplit(variables[f"{prefix}_BASE_URL"])
        self._connection, self._root = http.client.HTTPConnection(url.netloc), url.path
        self._headers = {"authorization": f"Bearer {variables[f'{prefix}_API_KEY']}"}

    def time(self, path, body):
        """Milliseconds to the first byte of the reply's body, and to its end."""
        began = time.perf_counter()
        self._connection.request("POST", self._root + path, body, self._headers)
        response = self._connection.getresponse()
        response.read(1)
        first = time.perf_counter()
        response.read()
        assert response.status == 200
        return (first - began) * 1000, (time.perf_counter() - began) * 1000


def agent():
    medians = {}
    for name, (prefix, path, fields) in REQUESTS.items():
        callers = Caller(json.loads(os.environ["DIRECT"]), prefix), Caller(os.environ, prefix)
        streamed = path.replace(":generateContent", ":streamGenerateContent?alt=sse")
        for label, route, body, which in (
            ("call", path, fields, 1),
            ("first byte", streamed, fields if name == "Gemini" else fields | {"stream": True}, 0),
        ):
            data = json.dumps(body).encode()
            pairs = [[caller.time(route, data)[which] for caller in callers] for _ in range(CALLS)]
            medians[f"{name}, {label}"] = [statistics.median(times) for times in zip(*pairs, strict=True)]
    Path("calls.json").write_text(json.dumps(medians))


def main():
    from pytest_kbench.providers.scripted import ScriptedModel

    with tempfile.TemporaryDirectory() as name, ScriptedModel(["A short answer."]) as model:
        folder = Path(name)
        (folder / "test_suite.py").write_text(SUITE)
        env = model.env() | {
            "DIRECT": json.dumps(model.env()),
            "PERF_FOLDER": str(Path(__file__).resolve().parent),
        }
        env |= {"PATH": os.environ["PATH"], "HOME": name, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

        def pytest(*options):
            argv = [sys.executable, "-m", "pytest", "-q", "-p", "kbench", "-p", "xdist", *options]
            done = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr

        def trials(*options):
            pytest("-k", "test_trial", *options)
            times, peaks = zip(
                *map(json.loads, (folder / "trials.jsonl").read_text().splitlines()), strict=True
            )
            (folder / "trials.jsonl").unlink()
            return statistics.median(times[i + 1] - times[i] for i in range(TRIALS - 1)) * 1000, peaks[-1]

        (plain_ms, plain_mb), (traced_ms, traced_mb) = (
            trials("--kbench-option=gateway.enabled=false"),
            trials(),
        )
        pytest("-k", "test_calls")
        calls = json.loads((folder / "calls.json").read_text())

    rows = [(f"{label} (ms)", *pair, pair[1] - pair[0] <= CALL_LIMIT_MS) for label, pair in calls.items()]
    rows.append(("trial with one call (ms)", plain_ms, traced_ms, traced_ms - plain_ms <= TRIAL_LIMIT_MS))
    rows.append(("peak memory (MB)", plain_mb, traced_mb, True))
    print(f"{'median':38}{'direct':>8}{'gateway':>9}{'added':>8}{'ratio':>7}")
    for label, direct, traced, within in rows:
        figures = f"{direct:8.2f}{traced:9.2f}{traced - direct:8.2f}{traced / direct:7.2f}"
        print(f"{label:38}{figures}{'' if within else '  OVER'}")
    return not all(within for *_, within in rows)


if __name__ == "__main__":
    sys.exit(agent() if sys.argv[1:] == ["agent"] else main())
