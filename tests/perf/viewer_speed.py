"""`kbench view` in Chromium with 200 stored runs, one of 5,000 trials, and what watching costs a run.

    unshare --net python -m tests.perf.viewer_speed [--keep FOLDER] [--rounds N]

`--keep` holds the stored runs, so that a second call need not write them again. The CPU times are those of the
viewer's process and of the page's, and other work on the machine hardly moves them.
"""

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

from playwright.sync_api import sync_playwright

from pytest_kbench.providers.scripted import ScriptedModel, Shell
from pytest_kbench.records.base import timestamp
from pytest_kbench.runs.live import watchable
from pytest_kbench.runs.store import DEFAULT_RUNS, RunDirectory
from tests.support.project import BIN, Project
from tests.support.runs import PATCH, STARTED, numbered, result, trace_events, write_run
from tests.support.toy import toy_project

RUNS, TRIALS, NEW = 200, 5000, 10
MOST_TO_USE_S, MOST_TO_SHOW_S, MOST_SLOWDOWN = 2, 1, 0.05


def write_runs(folder):
    """The large run is the latest, and lacks its last `NEW` results."""

    def fields(name, attempt, letter):
        number = int(name[1:])
        usage = {"inputTokens": 90_000 + number, "outputTokens": 2100, "costUsd": 0.1 + number % 17 / 100}
        return {
            "usage": usage,
            "patch": PATCH,
            "metrics": {"clarity": number % 5 / 4},
            "labels": {"repo": f"repo{number % 12}"},
            "events": trace_events(30) if number == 77 else None,
            "reason": None if letter == "P" else "2 of 2 FAIL_TO_PASS tests did not pass",
        }

    for n in range(RUNS - 1):
        facts = {"started_at": timestamp(STARTED - timedelta(days=RUNS - n)), "commit": f"{n:07x}"}
        write_run(folder / f"run{n}", numbered((30 + n % 9, "P"), (20 - n % 9, "F")), more=fields, **facts)
    trials = numbered((3000, "P"), (TRIALS - 3000 - NEW, "F"), (NEW, "?"))
    write_run(folder / "large", trials, more=fields, ended_at=None)


def cpu_s(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def viewing(browser, folder):
    """A new viewer, so that nothing is read yet. Yields its page and a stopwatch: clock, viewer's CPU, page's CPU."""
    with browser.new_page() as page:
        page.set_default_timeout(120_000)
        tools = page.context.new_cdp_session(page)
        tools.send("Performance.enable")
        began = time.perf_counter()
        with subprocess.Popen(
            [BIN / "kbench", "view", "--no-open"],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as viewer:

            def watch():
                clock_s, metrics = (
                    time.perf_counter() - began,
                    tools.send("Performance.getMetrics")["metrics"],
                )
                return (
                    clock_s,
                    cpu_s(viewer.pid),
                    next(m["value"] for m in metrics if m["name"] == "ProcessTime"),
                )

            try:
                page.goto(viewer.stdout.readline().decode())
                yield page, watch
            finally:
                viewer.terminate()


def shows(page, selector, text):
    """Looks at each frame: a locator would wait up to half a second between looks."""
    page.evaluate(
        """([selector, text]) => new Promise(function look(resolve) {
            if (document.querySelector(selector)?.textContent.includes(text)) resolve();
            else requestAnimationFrame(() => look(resolve));
        })""",
        [selector, text],
    )


def since(watch, before):
    return [now - then for now, then in zip(watch(), before, strict=True)]


def time_page(browser, folder):
    run = RunDirectory.open(folder / DEFAULT_RUNS / "large")
    missing = list(run.info.planned)[-NEW:]
    for name in missing:
        shutil.rmtree(run.trial_dir(name), ignore_errors=True)
    times = {}
    with watchable(run.path), viewing(browser, folder) as (page, watch):
        shows(page, "#shown", "of 5,000")
        page.fill("#q", "i077")
        shows(page, "#shown", "1 of 5,000")
        times["from the command to a filtered grid"] = watch()
        page.evaluate("document.querySelector('#grid th a').click()")
        shows(page, ".steps", "bash")
        times["then a trial is open"] = since(watch, times["from the command to a filtered grid"])
        before = watch()
        page.evaluate("location.hash = 'page=history'")
        shows(page, "#other", f"{RUNS} runs")
        times["then the history is drawn"] = since(watch, before)
        page.evaluate("location.hash = ''")
        shows(page, "#shown", "of 5,000")
        delays = []
        for count, name in enumerate(missing, 1):
            time.sleep(0.07 * count)  # at any point between two of the page's questions
            before = watch()
            run.add(result(name, 1, "P", started_at=timestamp(), ended_at=timestamp()))
            shows(page, ".score .counts", f"{3000 + count:,}/5,000")
            delays.append(since(watch, before))
        times[f"a new result shows, the slowest of {NEW}"] = max(delays)
    return times


def time_run(browser, watched):
    """64 trials, 8 in flight, of 5 model calls that take 0.25 s. Clock, the run's CPU, and the watchers' CPU."""

    def script(request):
        time.sleep(0.25)
        return Shell("seq 300; touch answer") if request.turn < 4 else "Done."

    with (
        tempfile.TemporaryDirectory() as folder,
        ScriptedModel(script) as model,
        contextlib.ExitStack() as stack,
    ):
        project = Project(Path(folder), Path(folder, "cache"))
        options = [*toy_project(project, [f"t{n}" for n in range(64)]), "--kbench-concurrency=8"]
        page, watch = stack.enter_context(viewing(browser, folder)) if watched else (None, lambda: (0, 0, 0))
        before, used, began = watch(), os.times(), time.perf_counter()
        done = project.pytest(
            *options, "--kbench-harness=builtin", "--kbench-model=openai/gpt-4o", env=model.env()
        )
        took_s, watchers_s = time.perf_counter() - began, sum(since(watch, before)[1:])
        assert len(model.requests) == 5 * 64, done
        if page:
            shows(page, ".score .counts", "64 scored")
        return took_s, sum(os.times()[2:4]) - sum(used[2:4]), watchers_s


def main(folder, rounds):
    if not (folder / DEFAULT_RUNS / "large/summary.json").exists():
        write_runs(folder / DEFAULT_RUNS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        pages = [time_page(browser, folder) for _ in range(rounds)]
        best = {name: min(times[name] for times in pages) for name in pages[0]}
        for name, (clock_s, viewer_s, page_s) in best.items():
            print(
                f"{name:<40}{clock_s:5.2f} s; CPU: viewer {viewer_s:.2f} s, page {page_s:.2f} s", flush=True
            )
        pairs = [[time_run(browser, watched) for watched in (False, True)] for _ in range(rounds)]
    alone, watched = (
        [statistics.median(column) for column in zip(*side, strict=True)] for side in zip(*pairs, strict=True)
    )
    slowdown = watched[0] / alone[0] - 1
    print(f"a run alone {alone[0]:.2f} s, watched {watched[0]:.2f} s: {slowdown:+.1%}")
    print(f"its CPU alone {alone[1]:.2f} s, watched {watched[1]:.2f} s; viewer and page {watched[2]:.2f} s")
    print(f"at a load average of {os.getloadavg()[0]:.1f}")
    (usable_s, *_), *_, (shown_s, *_) = best.values()
    return not (usable_s < MOST_TO_USE_S and shown_s < MOST_TO_SHOW_S and slowdown < MOST_SLOWDOWN)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(arguments.keep or Path(scratch), arguments.rounds))
