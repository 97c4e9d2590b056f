"""The HTML report in Chromium. Every test also fails on a console error or a request."""

import itertools
import math

import pytest
from playwright.sync_api import expect

from pytest_kbench.providers.scripted import Call
from pytest_kbench.records.run import DatasetInfo
from pytest_kbench.reports.functions import render_report
from tests.support.browser import rows, section
from tests.support.outside import shared_data
from tests.support.runs import PATCH, numbered, trace_events, write_run
from tests.support.scenarios import RUN, says, scenario
from tests.support.toy import toy_project

HOSTILE = "</script><!--<script><img src=x onerror=alert(1)>"
ODD_ID = "a/b #1&x=<i>"

pytestmark = pytest.mark.slow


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


def write_page(file, *runs, **gate):
    file.write_bytes(b"".join(render_report(runs, format="html", **gate)))
    return file.as_uri()


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    before = {"alpha": "PP", "beta": "FF", "gamma": "PF", ODD_ID: "PP"}
    after = {"alpha": "FF", "beta": "PP", "gamma": "PF", ODD_ID: "E?"}
    write_run(folder / "old", before, more=more(0.1), harness="old")
    write_run(folder / "new", after, more=more(0.3), harness="new")
    return write_page(folder / "report.html", folder / "old", folder / "new")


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


def test_a_chats_task_is_its_input_and_not_its_history(page, tmp_path):
    events = [{"type": "message", "role": "user", "message": text} for text in ("Hello.", "Refund it.")]
    fields = {"events": events, "benchmark_result": {"input": "Refund it.", "chats": [{"turns": 1}]}}
    write_run(tmp_path / "run", {"a": "P"}, more=lambda *_: fields)
    page.goto(write_page(tmp_path / "report.html", tmp_path / "run") + "#instance=a")
    expect(section(page, "Task").locator("pre")).to_have_text("Refund it.")


def test_an_empty_run(page, tmp_path):
    page.goto(write_page(tmp_path / "report.html", write_run(tmp_path / "run", {}).path))
    expect(page.locator(".rate")).to_have_text("no score")


def test_a_run_of_the_original_kbench(page, tmp_path):
    page.goto(write_page(tmp_path / "report.html", shared_data("kbench-runs") / "task-ok"))
    expect(page.locator(".rate")).to_have_text("not graded")
    page.locator("#grid .square").click()
    expect(page.locator(".step .kind")).to_have_text(["edit", "assistant"])


def said(text, **extra):
    return {"type": "message", "role": "assistant", "message": text, "extra": extra}


def test_a_search_opens_the_trial_that_holds_the_phrase(page, tmp_path):
    def fields(text):
        return lambda *trial: {"events": [*trace_events(150), said(text), *trace_events(20)], "reason": "no"}

    write_run(tmp_path / "a", {"x": "F"}, more=fields("a herring, not red"), harness="a")
    write_run(tmp_path / "b", {"x": "FP"}, more=fields("a red herring"), harness="b")
    write_run(tmp_path / "c", {"x": "F"}, more=fields("nothing"), harness="c")
    page.goto(
        write_page(tmp_path / "report.html", *(tmp_path / name for name in "abc")) + "#q=red+herring&deep=1"
    )
    expect(page.locator("#grid .matched")).to_have_count(3)
    rows(page).get_by_role("link").click()
    expect(page.locator(".picker [aria-current].matched")).to_have_attribute("data-key", "B-1")
    expect(page.locator("mark")).to_have_text(["red herring"])
    expect(page.locator("mark")).to_be_in_viewport()


def test_a_search_reads_texts_and_not_their_json(page, tmp_path):
    fields = {
        "keys": {"events": [said("fine", isError=False)]},
        "trace": {"events": [said("an Error"), said("at the ÉCOLE")]},
        "diff": {"patch": PATCH.replace("the end", "école")},
        "log": {"log": "FAILED École\n" + "more\n" * 200},
    }
    run = write_run(tmp_path / "run", dict.fromkeys(fields, "P"), more=lambda name, *_: fields[name])
    address = write_page(tmp_path / "report.html", run.path)
    page.goto(f"{address}#deep=1")
    for query, found in {
        "error": ["trace"],
        "ÉCOLE": ["diff", "log", "trace"],
        "école error": ["trace"],
    }.items():
        page.fill("#q", query)
        expect(rows(page)).to_have_text(found)
    for name, title in {"diff": "Diff", "log": "Verifier log"}.items():
        page.goto(f"{address}#deep=1&q=ÉCOLE&instance={name}")
        expect(section(page, title).locator("mark")).to_be_in_viewport()


def test_a_trial_with_no_trace_shows_its_task(page, project):
    done = project.pytest(*toy_project(project, ["mend-it"]), "--kbench-run-dir=run")
    assert "trace" not in project.results()["mend-it"], done
    page.goto(write_page(project.path / "report.html", project.path / "run") + "#instance=mend-it")
    expect(section(page, "Task").locator("pre")).to_have_text("mend-it")


def test_a_failed_scenario_says_what_was_wanted(page, project, kbench_scripted_model):
    check = says("25 USD") | {"description": "It names the amount."}
    scenario(
        project,
        "refund",
        ["echo"],
        check,
        input="Refund.",
        criteria="It is polite.",
        expected_outcome="Paid.",
    )
    project.pytest(*RUN, env=kbench_scripted_model([]).env("openai"))
    page.goto(write_page(project.path / "report.html", project.path / "run") + "#instance=refund")
    expect(section(page, "Checks and judge").locator("li")).to_contain_text(
        ["It names the amount.", "Judge: skipped, as a check failedCriterion: It is polite."]
    )
    expect(section(page, "Expected")).to_contain_text("Paid.")


def test_a_failed_tau_task_shows_what_was_expected_and_what_had_no_effect(
    page, project, kbench_scripted_model
):
    model = kbench_scripted_model(
        [
            ["It is due on 2026-03-19.", Call("list_items"), Call("renew_loan", {"loan_id": "L1"})],
            *["Bye."] * 5,
        ]
    )
    options = ["--kbench-harness=builtin", "--kbench-model=openai/m", "--kbench-instance=renew"]
    project.pytest("--kbench-benchmark=tau", "--kbench-run-dir=run", *options, env=model.env())
    page.goto(write_page(project.path / "report.html", project.path / "run") + "#instance=renew")
    expect(section(page, "Expected")).to_contain_text('renew_loan was not called with{"loan_id":"L1"}')
    expect(page.locator(".step.dropped summary")).to_contain_text(
        ["text never reached the userIt is due", "renew_loannever ran"]
    )
    expect(page.locator(".step.tool:not(.dropped) .kind")).to_have_text(["list_items"])


def test_runs_of_different_instances_are_kept_apart(page, tmp_path):
    def tau(name, domain, trials):
        dataset = DatasetInfo(name=f"{domain}/test", kind="official", size=9, digest=f"{domain}/test@1")
        more = {"usage": {"costUsd": 0.1}, "labels": {"split": "test"}}
        write_run(
            tmp_path / name, trials, more=lambda *_: more, benchmark="tau", harness=name, dataset=dataset
        )
        return tmp_path / name

    retail, airline = dict.fromkeys("01234567", "P"), dict.fromkeys("012", "F")
    paths = [tau("a", "retail", retail), tau("b", "airline", airline)]
    page.goto(write_page(tmp_path / "two.html", *paths))
    expect(rows(page)).to_have_count(11)
    expect(page.locator(".comparison, .scatter")).to_have_count(0)
    page.select_option("#run", "B")
    expect(rows(page)).to_have_text([f"{n}tau (airline/test)" for n in "012"])
    rows(page).first.get_by_role("link").click()
    expect(page.locator(".verdict-head")).to_have_text("✕ FailedBb, attempt 1")

    page.goto(
        write_page(tmp_path / "four.html", *paths, tau("c", "retail", retail), tau("d", "retail", retail))
    )
    expect(page.locator(".point text")).to_have_text(["A", "C", "D"])
    boxes = [circle.bounding_box() for circle in page.locator(".point circle").all()]
    for one, other in itertools.combinations(boxes, 2):
        assert math.dist(*((box["x"], box["y"]) for box in (one, other))) >= one["width"] - 1


def test_a_group_of_one_run_shows_its_instances(page, tmp_path):
    def fields(name, *_):
        return {"labels": {"size": "rest" if name.endswith("2") else "small"}}

    write_run(tmp_path / "a", {"a1": "P", "a2": "P"}, more=fields, benchmark="one")
    write_run(tmp_path / "b", {"b1": "P", "b2": "P"}, more=fields, benchmark="two")
    page.goto(write_page(tmp_path / "report.html", tmp_path / "a", tmp_path / "b"))
    for run, shown in {"": "b1", "A": "a1"}.items():
        page.select_option("#figures", run)
        page.get_by_role("button", name="small", exact=True).click()
        expect(rows(page).get_by_role("link")).to_have_text([shown])


@pytest.mark.parametrize("width", [1280, 390])
def test_a_long_tool_name_can_be_read(page, tmp_path, width):
    name = "mcp__customer_relationship_server__look_up_the_orders_of_a_customer_by_email"
    events = [said("Hi."), {"type": "tool_call", "toolName": name, "callId": "1"}]
    run = write_run(tmp_path / "run", {"a": "P"}, more=lambda *_: {"events": events})
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(write_page(tmp_path / "report.html", run.path) + "#instance=a")
    shown = page.locator(".tool .kind")
    expect(shown).to_have_text(name)
    assert shown.evaluate(
        "kind => kind.scrollWidth <= kind.clientWidth && kind.scrollHeight <= kind.clientHeight"
    )
    assert page.locator("html").evaluate("html => html.scrollWidth") <= width


def test_back_and_reload_keep_the_view(page, address):
    page.set_viewport_size({"width": 1280, "height": 400})
    page.goto(address)
    page.locator("#q").press_sequentially("gam")
    page.get_by_role("button", name="Flaky 1").click()
    page.select_option("#figures", "A")
    page.reload()
    expect(page.locator("#figures")).to_have_value("A")
    rows(page).get_by_role("link").click()
    page.fill("#find0", "cart")
    step = page.locator(".step").last
    step.locator("summary").click()
    scrolled = page.evaluate("scrollY")
    page.reload()
    expect(page.locator("#find0")).to_have_value("cart")
    expect(step).to_have_js_property("open", False)
    expect(page.locator(".step").first).to_have_js_property("open", True)
    assert page.evaluate("scrollY") == scrolled > 0
    for _ in ("the find", "the trial", "the figures", "the filter"):
        page.go_back()
    expect(page.get_by_role("button", name="All 1")).to_have_attribute("aria-pressed", "true")
    expect(page.locator("#q")).to_have_value("gam")
    page.go_back()
    expect(rows(page)).to_have_count(4)


def test_the_grid_shows_costs_that_trials_had(page, address):
    page.goto(f"{address}#q=alpha")
    expect(page.locator("#grid td.number").first).to_have_text("$0.10–$0.30")
    page.select_option("#run", "B")
    expect(page.locator("#grid td.number").first).to_have_text("$0.30")


@pytest.mark.parametrize(
    "names", ["instance=delta", "instance=alpha&trial=B-9", "instance=alpha&trial=A-1&beside=C-1"]
)
def test_a_link_to_an_unknown_trial_opens_no_other(page, address, names):
    page.goto(f"{address}#{names}")
    expect(page.get_by_role("alert")).to_contain_text("This report has no")
    expect(page.locator("#trial")).to_be_hidden()


def test_stacked_diffs_keep_their_run_and_verdict(page, address):
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto(f"{address}#instance=alpha&trial=A-1&beside=B-1")
    heads = section(page, "Diff").locator(".whose:visible")
    expect(heads).to_have_text(["✓ PassedAold, attempt 1", "✕ FailedBnew, attempt 1"])


def test_metrics_and_the_gate(page, tmp_path):
    for name, letter, base in (("old", "P", 10), ("new", "F", 20)):
        metrics = {f"i{n:03}": {"metrics": {"words": base + n}} for n in range(8)}
        write_run(tmp_path / name, numbered((8, letter)), more=lambda id, *_, m=metrics: m[id], harness=name)
    page.goto(write_page(tmp_path / "both.html", tmp_path / "old", tmp_path / "new"))
    expect(page.locator(".metric")).to_contain_text(["13.595% interval 11.5 to 15.", "23.5"])
    expect(page.locator(".comparison")).to_contain_text("words: +10")
    page.goto(write_page(tmp_path / "gated.html", tmp_path / "new", baseline=tmp_path / "old"))
    expect(section(page, "Gate")).to_contain_text("Gate failed")
    section(page, "Gate").get_by_role("link", name="i003").click()
    expect(page.locator("#trial-title")).to_have_text("i003")
