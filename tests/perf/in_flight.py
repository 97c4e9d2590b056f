"""512 one-call trials on a model that takes a second, beside Inspect and a bare pool of threads.

    unshare --net python -m tests.perf.in_flight --inspect PATH/bin/inspect [--pytest PATH/bin/pytest] [N...]

N is the number in flight, 64 by default. Install `openai` beside both programs first. Memory is the peak sum of PSS.
"""

import argparse
import contextlib
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pytest_kbench import ScriptedModel

TRIALS = 512
AGENT = """
import functools, openai
client = functools.cache(openai.OpenAI)

def agent(text):
    reply = client().chat.completions.create(model="gpt-4o-mini", messages=[{"role": "user", "content": text}])
    return reply.choices[0].message.content
"""
TESTS = f"""
import pytest

@pytest.mark.parametrize("n", range({TRIALS}))
def test_one_call(kbench_harness, n):
    assert kbench_harness.run(str(n)).text == "ok"
"""
INSPECT_TASK = f"""
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes

@task
def one_call():
    return Task([Sample(input=str(n), target="ok") for n in range({TRIALS})], scorer=includes())
"""
POOL = f"""
import sys, agent
from concurrent.futures import ThreadPoolExecutor
agent.client()
assert set(ThreadPoolExecutor(int(sys.argv[1])).map(agent.agent, map(str, range({TRIALS})))) == {{"ok"}}
"""


def write_project(folder):
    files = {
        "pytest.ini": "",
        "agent.py": AGENT,
        "test_a.py": TESTS,
        "task.py": INSPECT_TASK,
        "pool.py": POOL,
    }
    for n in range(TRIALS):
        checks = [{"type": "output_equals", "params": {"value": "ok"}}]
        files[f"evals/scenarios/s{n}.yaml"] = json.dumps({"id": f"s{n}", "input": str(n), "checks": checks})
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def megabytes_under(pid):
    total = 0.0
    with contextlib.suppress(OSError, IndexError):  # it has just ended
        total = int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1024
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(map(megabytes_under, children.read_text().split()))
    return total


def cpu_s():
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def measure(argv):
    """Wall seconds, CPU seconds and megabytes."""
    with tempfile.TemporaryDirectory() as folder, ScriptedModel(lambda _: time.sleep(1) or "ok") as model:
        write_project(Path(folder))
        env = {"PATH": "/usr/bin:/bin", "HOME": folder, **model.env("openai")}
        env |= {"LOOP_API_KEY": env["OPENAI_API_KEY"], "LOOP_BASE_URL": env["OPENAI_BASE_URL"]}
        began, used_s, peak = time.monotonic(), cpu_s(), 0.0
        with open(Path(folder, "log"), "w") as log:
            process = subprocess.Popen(argv, cwd=folder, env=env, stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, megabytes_under(process.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)
        if process.returncode or len(model.requests) != TRIALS:
            sys.exit(f"{argv} made {len(model.requests)} calls:\n{Path(folder, 'log').read_text()[-2000:]}")
        return time.monotonic() - began, cpu_s() - used_s, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inspect", required=True, type=Path)
    parser.add_argument("--pytest", type=Path, default=Path(sys.executable).with_name("pytest"))
    parser.add_argument("counts", nargs="*", type=int, default=[64])
    arguments = parser.parse_args()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for count in arguments.counts:
        ours = [arguments.pytest, "-q", "--kbench-harness=agent:agent", f"--kbench-concurrency={count}"]
        peer = ["eval", "task.py", "--model=openai-api/loop/gpt-4o-mini", "--display=none"]
        rows = {
            "Inspect": [arguments.inspect, *peer, f"--max-connections={count}"],
            "a pool of threads": [arguments.pytest.with_name("python"), "pool.py", str(count)],
            "Python tests": [*ours, "test_a.py"],
            "scenarios": [*ours, "--kbench-benchmark=scenarios"],
        }
        inspect_s = None
        for name, argv in rows.items():
            wall_s, used_s, megabytes = measure(argv)
            inspect_s = inspect_s or wall_s
            figures = f"{wall_s:5.1f} s, {wall_s / inspect_s:.2f}× Inspect, {used_s:5.1f} s of CPU, {megabytes:5.0f} MB"
            print(f"{count} in flight, {name:18}{figures}", flush=True)


if __name__ == "__main__":
    main()
