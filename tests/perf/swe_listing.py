"""Time and memory to list 50,000 SWE-bench rows, against loading them all. Run it as a script."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

ROWS = 50_000
_MEASURE = """
import json, resource, sys, time
from pytest_kbench.benchmarks.swe.benchmark import Swe
from pytest_kbench.records.settings import Settings
began = time.process_time()
kept = {}
print(time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""
WAYS = {
    "json.loads of each line, all kept": ("rows.jsonl", "[json.loads(line) for line in open(sys.argv[1])]"),
    "swe listing of .jsonl": ("rows.jsonl", "Swe(Settings()).load(sys.argv[1])"),
    "swe listing of .json": ("rows.json", "Swe(Settings()).load(sys.argv[1])"),
}


def row(number):
    tests = [f"tests/test_module.py::test_case_{case}" for case in range(60)]
    return {
        "instance_id": f"pallets__flask-{number}",
        "repo": "pallets/flask",
        "version": "2.3",
        "problem_statement": "Something does not work.\n" * 60,
        "patch": "+a line of the fix\n" * 100,
        "test_patch": "+a line of a test\n" * 100,
        "FAIL_TO_PASS": json.dumps(tests[:2]),
        "PASS_TO_PASS": json.dumps(tests[2:]),
    }


def main():
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/rows.jsonl", "w") as lines, open(f"{folder}/rows.json", "w") as whole:
            for number in range(ROWS):
                text = json.dumps(row(number))
                lines.write(f"{text}\n")
                whole.write(f"{',' if number else '['}{text}")
            whole.write("]")
        print(f"{ROWS:,} rows, {Path(folder, 'rows.jsonl').stat().st_size / 2**20:.0f} MiB")
        for way, (name, code) in WAYS.items():
            command = [sys.executable, "-c", _MEASURE.format(code), f"{folder}/{name}"]
            seconds, megabytes = map(float, subprocess.check_output(command).split())
            print(f"{way:36} {seconds:5.1f} CPU s {megabytes:5.0f} MiB at the peak")


if __name__ == "__main__":
    main()
