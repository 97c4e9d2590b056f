"""CPU time of one `swe` trial on a `repo_path` of 6,800 files, against copying them. Run it as a script."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

FILES = 6800
TRIALS = 4
COMMIT = (
    "git init -q && git add -A && git -c user.name=a -c user.email=a@example.com -c gc.auto=0 commit -qm a"
)
ROW = {
    "instance_id": "a",
    "problem_statement": "Add a file.",
    "repo_path": "repo",
    "base_commit": "HEAD",
    "patch": "diff --git a/done b/done\nnew file mode 100644\n--- /dev/null\n+++ b/done\n@@ -0,0 +1 @@\n+1\n",
    "test_command": "test -e done && echo PASSED test_done",
    "log_parser": "pytest",
    "FAIL_TO_PASS": ["test_done"],
}


def cpu_s(script, folder):
    before = os.times()
    subprocess.run(["bash", "-ec", script], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def main():
    rng = random.Random(0)
    words = [rng.randbytes(4).hex() for _ in range(2000)]
    with tempfile.TemporaryDirectory() as folder:
        for number in range(FILES):
            file = Path(folder, f"repo/{number % 40}/{number % 1360}/{number}.py")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("\n".join(rng.choices(words, k=700)))
        Path(folder, "rows.json").write_text(json.dumps([ROW]))
        copy = cpu_s("cp -R repo copy; rm -rf copy", folder)
        committed = cpu_s(f"cp -R repo copy; (cd copy; {COMMIT}); rm -rf copy", folder)
        cpu_s(f"cd repo; {COMMIT}", folder)
        run = f"{sys.executable} -m pytest --kbench-benchmark=swe --kbench-dataset=rows.json --kbench-sandbox=local"
        first = cpu_s(run, folder)
        further = (cpu_s(f"{run} --kbench-attempts={1 + TRIALS}", folder) - first) / TRIALS
    ways = {
        "cp -R": copy,
        "cp -R and a commit": committed,
        "pytest with one trial": first,
        "each further trial": further,
    }
    for way, seconds in ways.items():
        print(
            f"{way:24} {seconds:5.1f} CPU s {seconds / copy:5.1f}x a copy {seconds / committed:5.1f}x with a commit"
        )


if __name__ == "__main__":
    main()
