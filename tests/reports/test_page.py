"""The HTML report in Chromium. Every test also fails on a console error or a request."""

import pytest
from playwright.sync_api import expect, sync_playwright

from pytest_kbench.reports.functions import render_report
from tests.support.outside import need_program, shared_data
from tests.support.runs import PATCH, numbered, trace_events, write_run

HOSTILE = "</script><!--<script><img src=x onerror=alert(1)>"
ODD_ID = "a/b #1&x=<i>"

expect.set_options(timeout=30_000)


def more(cost):
    def fields(name, attempt, letter):
        events = trace_events(3)
        if name == "gamma":
            events.append({"type": "message", "message": f"Nädel {HOSTILE}", "extra": {"n": float("nan")}})
        return {
            "events": events,
            "patch": PATCH,
            "log": f"FAILED test_total\n{HOSTILE}",
            "final_text": HOSTILE,
            "reason": None if letter == "P" else f"wrong total {HOSTILE}",
            "usage": {"costUsd": cost, "inputTokens": 1200},
            "labels": {"repo": "shop" if name == "alpha" else "bank"},
            "checks": [{"check": "output_contains", "passed": letter == "P", "detail": "looked for 42"}],
            "judge": {"verdict": "uncertain", "reasoning": "It may be right."},
            "ratings": [{"name": "clarity", "score": 0.75, "criterion": "How clear it is."}],
            "integrity": [{"kind": "planted_file", "detail": "conftest.py"}] * (name == "beta"),
        }

    return fields


def write_page(file, *runs):
    file.write_bytes(b"".join(render_report(runs, format="html")))
    return file.as_uri()


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    before = {"alpha": "PP", "beta": "FF", "gamma": "PF", ODD_ID: "PP"}
    after = {"alpha": "FF", "beta": "PP", "gamma": "PF", ODD_ID: "E?"}
    write_run(folder / "old", before, more=more(0.1), harness="old")
    write_run(folder / "new", after, more=more(0.3), harness="new")
    return write_page(folder / "report.html", folder / "old", folder / "new")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=need_program("chromium"))


@pytest.fixture
def page(browser):
    page, problems, requests = browser.new_page(), [], set()
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("request", lambda request: requests.add(request.url))
    yield page
    page.close()
    assert problems == []
    assert [url for url in requests if not (url.startswith("file:") and url.endswith(".html"))] == []


def rows(page):
    return page.locator("#grid tbody th")


def section(page, name):
    return page.get_by_role("region", name=name, exact=True)


def test_headline_filters_and_search(page, address):
    page.goto(address)
    expect(page.locator(".rate strong")).to_have_text(["62.5%", "50.0%"])
    expect(page.locator(".counts").last).to_contain_text("6 scored1 errored1 missing")
    expect(page.locator(".scatter circle")).to_have_count(2)
    expect(page.get_by_label("Caveats")).to_contain_text("planted_file in beta")
    for chip, shown in {"Broken 1": ["alpha"], "Flaky 1": ["gamma"], "Missing 1": [ODD_ID]}.items():
        page.get_by_role("button", name=chip, exact=True).click()
        expect(rows(page)).to_have_text(shown)
    page.get_by_role("button", name="shop").click()
    expect(rows(page)).to_have_text(["alpha"])
    page.get_by_role("button", name="repo: shop").click()
    page.fill("#q", "BET")
    page.reload()
    expect(rows(page)).to_have_text(["beta"])
    page.fill("#q", "nädel </script>")
    expect(rows(page)).to_have_count(0)
    page.get_by_label("in traces and logs").check()
    expect(rows(page)).to_have_text(["gamma"])
    rows(page).get_by_role("link").click()
    expect(page.locator(".step mark")).to_have_text(["Nädel </script>"])


def test_a_trial(page, address):
    page.goto(address)
    page.get_by_label("beta, old, attempt 2: unresolved, flagged").click()
    expect(section(page, "Verdict")).to_contain_text(f"wrong total {HOSTILE}")
    expect(section(page, "Verdict")).to_contain_text("conftest.py")
    expect(section(page, "Task").locator("pre")).to_have_text("Fix the cart's total.")
    expect(page.locator(".checks li")).to_contain_text(["looked for 42", "It may be right.", "clarity: 0.75"])
    expect(page.locator(".line.removed")).to_contain_text(["-- a comment in SQL", "prices[1:]"])
    expect(section(page, "Verifier log")).to_contain_text(HOSTILE)
    expect(page.locator(".step .kind")).to_have_text(["user", *["model", "bash"] * 3])
    expect(page.locator(".step.model .tokens").first).to_contain_text("900 in")
    page.locator(".step.tool summary").first.click()
    expect(page.locator(".step.tool h4")).to_have_text(["command", "result"])
    assert page.locator("img").count() == 0


def test_a_link_opens_its_trial(page, address):
    page.goto(address)
    href = page.get_by_label(f"{ODD_ID}, new, attempt 2: missing").get_attribute("href")
    page.goto("about:blank")
    page.goto(address + href)
    expect(page.locator("#trial-title")).to_have_text(ODD_ID)
    expect(section(page, "Verdict")).to_contain_text("has no result")


def test_a_broken_instance_opens_side_by_side(page, address):
    page.goto(address)
    page.get_by_role("button", name="1 broken").click()
    page.get_by_role("link", name="alpha", exact=True).click()
    expect(page.locator(".verdict-head")).to_have_text(["✓ PassedAold, attempt 1", "✕ FailedBnew, attempt 1"])
    expect(section(page, "Task").locator("pre")).to_have_count(1)
    left, right = (side.bounding_box() for side in section(page, "Diff").locator(".side").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]


def test_by_keyboard_alone(page, address):
    page.goto(address)
    for key in ("/", "m", "m", "Enter", "ArrowRight", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".verdict-head")).to_have_text("✕ FailedAold, attempt 2")
    page.keyboard.press("c")
    expect(page.locator(".verdict-head")).to_have_count(2)
    page.keyboard.press("Escape")
    expect(page.get_by_label("gamma, old, attempt 2")).to_be_focused()
    page.goto(f"{address}#instance=alpha")
    expect(page.locator("#trial-title")).to_have_text("alpha")
    page.keyboard.press("j")
    expect(page.locator("#trial-title")).to_have_text("beta")


def test_dark_light_and_narrow(page, address):
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 360, "height": 700})
    for view, drawn in (("", "#grid"), ("#instance=gamma&trial=A-1&beside=B-2", ".sides.two")):
        page.goto(address + view)
        expect(page.locator(drawn).first).to_be_visible()
        assert page.locator("html").evaluate("html => html.scrollWidth") <= 360
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    page.get_by_role("button", name="Light").click()
    expect(page.locator("html")).to_have_css("color-scheme", "light")


def test_damaged_and_huge_files(page, tmp_path):
    def fields(name, *_):
        return {
            "events": [{"type": "message", "message": "x" * 9_000_000 if name == "i001" else "hi"}],
            "log": "ok",
        }

    run = write_run(tmp_path / "run", numbered((2, "F")), more=fields)
    (run.path / "instances/i000/trajectory.json").write_bytes(b'{"events": [</script>\xff')
    (run.path / "instances/i000/verifier.log").unlink()
    address = write_page(tmp_path / "report.html", run.path)
    assert (tmp_path / "report.html").stat().st_size < 200_000
    page.goto(f"{address}#instance=i000")
    expect(page.locator("#trial .alarm")).to_have_text(
        ["The trace is gone or damaged.", "verifier.log is gone."]
    )
    page.goto(f"{address}#instance=i001")
    page.locator(".step summary").click()
    expect(page.locator(".step pre")).to_contain_text("the rest is left out of this page")


def test_an_untraced_agent_shows_its_task_and_output_and_caveats_name_their_run(page, tmp_path):
    stdout = tmp_path / "quiet/instances/a/stdout.txt"
    fields = {
        "events": [{"type": "message", "role": "user", "message": HOSTILE}],
        "artifacts": [{"kind": "stdout", "path": str(stdout)}],
    }
    quiet = write_run(tmp_path / "quiet", {"a": "P"}, more=lambda *trial: fields)
    stdout.write_text("working on it")
    oracle = write_run(tmp_path / "oracle", {"a": "P"}, oracle=True)
    address = write_page(tmp_path / "report.html", quiet.path, oracle.path)
    page.goto(f"{address}#instance=a&trial=A-1&beside=B-1")
    expect(page.locator("#trial section > h2")).to_have_text(["Task", "Agent output", "Record"])
    expect(section(page, "Task").locator(".side")).to_have_text([HOSTILE])
    expect(section(page, "Agent output")).to_contain_text("working on it")
    expect(page.locator("#trial .note .letter")).to_have_text(["B"])


def test_a_scenario_shows_its_input_and_its_answer_once(page, tmp_path):
    stdout = tmp_path / "run/instances/a/stdout.txt"
    fields = {"benchmark_result": {"input": "Refund A100."}, "final_text": "Done."}
    fields["artifacts"] = [{"kind": "stdout", "path": str(stdout)}]
    run = write_run(tmp_path / "run", {"a": "F"}, more=lambda *trial: fields)
    stdout.write_text("Done.\n")
    page.goto(write_page(tmp_path / "report.html", run.path) + "#instance=a")
    expect(page.locator("#trial section > h2")).to_have_text(["Task", "Answer", "Record"])
    expect(section(page, "Task")).to_contain_text("Refund A100.")
    expect(page.locator("h1")).to_have_text("toy")


def test_an_empty_run(page, tmp_path):
    page.goto(write_page(tmp_path / "report.html", write_run(tmp_path / "run", {}).path))
    expect(page.locator(".rate")).to_have_text("no score")


def test_a_run_of_the_original_kbench(page, tmp_path):
    page.goto(write_page(tmp_path / "report.html", shared_data("kbench-runs") / "task-ok"))
    expect(page.locator(".rate")).to_have_text("not graded")
    page.locator("#grid .square").click()
    expect(page.locator(".step .kind")).to_have_text(["edit", "assistant"])
