"""Seeded kills, each followed by a resume, against an undisturbed run. Start it with scripts/kill-and-resume."""

import argparse
import contextlib
import itertools
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support.containers import private_podman
from tests.support.faults import SIGNALS, TARGETS, Kill, KillRig
from tests.support.project import Project

SANDBOXES = ("local", "bwrap", "podman")


def main():
    parser = argparse.ArgumentParser(prog="scripts/kill-and-resume", description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="signals that must reach a living run")
    parser.add_argument("--seed", type=int, default=0, help="of the first kill; the others count on from it")
    parser.add_argument("--sandbox", action="append", choices=SANDBOXES, help="repeatable (default: all)")
    parser.add_argument("--concurrency", type=int, default=1, help="of the runs that are killed")
    arguments = parser.parse_args()
    sandboxes = arguments.sandbox or SANDBOXES
    with tempfile.TemporaryDirectory() as top, contextlib.ExitStack() as stack:
        podman = stack.enter_context(private_podman()) if "podman" in sandboxes else None

        def rig(name, sandbox):
            (folder := Path(top, name)).mkdir()
            project = Project(folder, Path(top, "cache"))
            if sandbox == "podman":
                return KillRig(project, sandbox, tasks=("serves", "hangs"), podman=podman)
            return KillRig(project, sandbox)

        trial_s = {}
        for sandbox in sandboxes:
            calm, began = rig(sandbox, sandbox), time.monotonic()
            assert calm.undisturbed() == calm.verdicts
            trial_s[sandbox] = (time.monotonic() - began) / len(calm.verdicts)
        tally = Counter()
        for seed in itertools.count(arguments.seed):
            if tally["passed"] + tally["FAILED"] == arguments.kills:
                break
            # Every 15 seeds hold each signal with each target, and the next 15 another sandbox.
            kill = Kill(SIGNALS[seed % 3], *TARGETS[seed % 5], seed, arguments.concurrency)
            if kill.concurrency > 1 and kill.target == "worker" and seed % 2:
                kill = kill._replace(workers=0)  # so that the target is a fork
            sandbox = sandboxes[seed // 15 % len(sandboxes)]
            try:
                aftermath = rig(f"{seed}-run", sandbox).kill_and_resume(
                    kill, longest_delay_s=trial_s[sandbox]
                )
            except AssertionError as error:
                tally["FAILED"] += 1
                print(f"{sandbox:7}{kill!s:34}FAILED: {error}", flush=True)
                continue
            if aftermath.exit_code is None:
                tally["came too late, and are not counted"] += 1
                continue
            tally.update({"passed": 1, f"in {sandbox}": 1, "finished results kept": aftermath.kept})
            print(f"{sandbox:7}{kill!s:34}exit {aftermath.exit_code:3}, {aftermath.kept} kept", flush=True)
    print(", ".join(f"{count} {what}" for what, count in tally.items()))
    return bool(tally["FAILED"])


if __name__ == "__main__":
    sys.exit(main())
