"""`kbench view`: in Chromium, and by plain requests."""

import contextlib
import json
import os
import signal
import threading

import httpx
import pytest
from playwright.sync_api import expect

from pytest_kbench.benchmarks.scenarios.scenario import read_scenario
from pytest_kbench.checks.rubric import read_labels
from pytest_kbench.providers.scripted import ScriptedModel, Shell
from pytest_kbench.records.outcome import TraceEvent
from pytest_kbench.runs.live import LONGEST_TEXT, LiveTrace
from pytest_kbench.runs.store import DEFAULT_RUNS
from pytest_kbench.system.files import digest_paths
from pytest_kbench.system.secrets import Redactor
from pytest_kbench.viewer.server import Viewer
from tests.support.agent_clis import files_holding
from tests.support.browser import rows, section
from tests.support.runs import numbered, result, write_run
from tests.support.scenarios import reporting, says, scenario, shell, span, verdict
from tests.support.toy import toy_project

SECRET = "hunter2-0123456789"
HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture
def viewer(project, monkeypatch):
    monkeypatch.chdir(project.path)
    with contextlib.closing(Viewer(DEFAULT_RUNS)) as viewer:
        yield viewer


def ask(viewer, name, **question):
    origin = viewer.url.rsplit("/", 2)[0]
    return httpx.post(viewer.url + name, json=question, headers={"origin": origin}, timeout=60)


def trial(run="run", instance="a"):
    return [{"run": run, "instance": instance, "attempt": 1}]


@contextlib.contextmanager
def held_run(project, *options):
    """Ten trials that run a command, and whose model then answers one for each `release`."""
    answers = threading.Semaphore(0)

    def script(request):
        if not request.turn:
            return Shell(f"echo 'seen {SECRET} {HOSTILE}'; touch answer")
        answers.acquire()
        return "Done."

    options += (*toy_project(project, [f"t{n}" for n in range(10)]), "--kbench-run-id=run")
    agent = ("--kbench-harness=builtin", "--kbench-model=openai/gpt-4o")
    with ScriptedModel(script) as model:
        env = model.env("openai") | {"SHOP_PASSWORD": SECRET}
        with project.start("pytest", *options, *agent, env=env, start_new_session=True) as session:
            try:
                yield session, answers
            finally:
                answers.release(20)
                session.communicate(timeout=120)


@pytest.mark.slow
@pytest.mark.parametrize(
    "spread", [["--kbench-concurrency=8"], ["-n2", "--kbench-concurrency=4"]], ids=["forks", "xdist"]
)
def test_a_live_run(project, viewer, page, spread):
    page.goto(viewer.url)
    expect(page.get_by_text("No runs yet")).to_be_visible()
    with held_run(project, *spread) as (_, answers):
        progress = section(page, "Progress")
        expect(progress.locator(".doing")).to_contain_text(["bash echo 'seen [redacted]"] * 8)
        expect(progress).to_contain_text("0 of 10 done8 in flight$0.0")
        expect(page.locator("#grid .waiting")).to_have_count(2)
        answers.release()
        expect(progress).to_contain_text("1 of 10 done")
        expect(progress).not_to_contain_text("after the first result")
        progress.get_by_role("link").first.click()
        expect(page.locator(".verdict-head")).to_contain_text("Running")
        expect(page.locator(".step.tool .reply")).to_contain_text(f"seen [redacted] {HOSTILE}")
        assert files_holding(SECRET, project.path / DEFAULT_RUNS) == []
    expect(page.locator(".verdict-head")).to_contain_text("Failed")
    page.keyboard.press("Escape")
    expect(page.locator("#grid .fail")).to_have_count(10)
    expect(progress).to_have_count(0)
    assert not (project.path / DEFAULT_RUNS / "run/live").exists()


@pytest.mark.slow
def test_a_killed_run(project, viewer, page):
    page.goto(viewer.url)
    progress = section(page, "Progress")
    with held_run(project, "--kbench-concurrency=2") as (session, _):
        expect(progress.locator(".doing")).to_contain_text(["bash echo"] * 2)
        os.killpg(session.pid, signal.SIGKILL)
    expect(progress).to_contain_text("Stopped")
    expect(progress.locator("code")).to_have_text("pytest --kbench-resume=.kbench/runs/run")
    expect(page.locator("#grid .missing")).to_have_count(10)
    progress.get_by_role("link").first.click()
    expect(page.locator(".step.tool")).to_have_count(1)
    with ScriptedModel(["Done."]) as model:
        done = project.pytest("--kbench-resume=.kbench/runs/run", env=model.env("openai"))
    assert not (project.path / DEFAULT_RUNS / "run/live").exists(), done
    expect(page.locator(".verdict-head")).to_contain_text("Failed")


def test_a_secret_is_masked_before_its_text_is_cut(tmp_path):
    redactor = Redactor()
    live = LiveTrace(tmp_path / "live.jsonl", redactor)
    live.begin("a", 1, "now")
    redactor.add(SECRET)
    live.add([TraceEvent(type="message", message="x" * (LONGEST_TEXT - 10) + SECRET * 9)])
    assert json.loads((tmp_path / "live.jsonl").read_text().splitlines()[1])["message"].endswith(
        "x[redacted]…"
    )


def as_the_output_says(request):
    return verdict("pass" if "Thanks" in json.loads(request.messages[1]["content"])["output"] else "fail")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["polite", "trials"])
def test_labels_reach_judge_validate(project, viewer, page, name):
    project.write("evals/judges/polite.yaml", "criterion: It is polite.\npass: Kind.\nfail: Rude.\n")
    rubric = {"judge": "polite"} if name == "polite" else {"criteria": "It is polite."}
    lookup = span("TOOL", 0, {"tool.name": "lookup", "input.value": '{"id": 7}', "output.value": "found"})
    for id, answer in {"a": "Thanks!", "b": "Go away.", "c": "Thanks for nothing."}.items():
        scenario(project, id, reporting(lookup, then=f"echo {answer}"), input="Hello.", **rubric)
    with ScriptedModel(as_the_output_says) as model:
        project.pytest("--kbench-benchmark=scenarios", env=model.env("openai"))
        before = digest_paths([project.path / ".kbench"])
        page.goto(viewer.url)
        section(page, "Labels").get_by_role("link", name="Review").click()
        for id, key, chip in (("a", "p", "Pass"), ("b", "f", "Fail"), ("c", "f", "Fail")):
            expect(page.locator("#trial-title")).to_have_text(id)
            page.keyboard.press(key)
            expect(page.get_by_role("button", name=chip, pressed=True)).to_be_visible()
            page.keyboard.press("j")
        expect(page.get_by_text("You disagree. The judge said pass.")).to_be_visible()
        page.keyboard.press("n")
        page.keyboard.type("Sarcasm: not polite\n")
        expect(page.get_by_label("Note")).to_have_attribute("value", "Sarcasm: not polite")
        page.keyboard.press("Escape")
        expect(rows(page)).to_have_text(["c", "a", "b"])
        expect(section(page, "Labels").locator("tr")).to_have_text(
            ["on your passes100%1/1", "on your fails50.0%1/2"]
        )
        done = project.kbench("judge", "validate", name, env=model.env("openai"))
    assert "true-positive rate: 1 of 1" in done.out and "true-negative rate: 1 of 2" in done.out, done
    assert read_labels(project.path / f"evals/labels/{name}.yaml")[2]["critique"] == "Sarcasm: not polite"
    records = [json.loads(request.messages[1]["content"]) for request in model.requests]
    assert sorted(map(json.dumps, records[:3])) == sorted(map(json.dumps, records[3:])), "as in the run"
    assert digest_paths([project.path / ".kbench"]) == before


def test_a_chat_is_labelled_and_repeated_whole(project, viewer):
    def said(role, text):
        return {"type": "message", "role": role, "message": text}

    call = {"type": "tool_call", "toolName": "find", "callId": "1", "extra": {"parameters": {"id": 7}}}
    events = [
        said("user", "Hi."),
        said("assistant", "Which?"),
        said("user", "7"),
        call,
        said("assistant", "Sent."),
    ]
    fields = {"events": events, "benchmark_result": {"chats": [{"turns": 2}]}}
    write_run(project.path / DEFAULT_RUNS / "run", {"a": "P"}, more=lambda *_: fields)
    ask(viewer, "label", trials=trial(), label="pass")
    [example] = read_labels(project.path / "evals/labels/trials.yaml")
    assert [message["content"] for message in example["chat"]] == ["Hi.", "Which?", "7", "Sent."]
    assert "input" not in example
    assert example["chat"][3]["tool_calls"] == [{"tool": "find", "arguments": {"id": 7}}]
    written = ask(viewer, "test", trials=trial(), test={"id": "again", "not_called": ["find"]}).json()
    assert read_scenario(project.path / written["file"]).turns == ["Hi.", "7"]
    assert written["command"] == "kbench eval -s again -- --kbench-harness=NAME"


OWN = "# Mine.\nexamples:\n  # The first.\n  - output: |\n      Hi\n      # no comment\n    label: pass\n# The end.\n"


@pytest.mark.parametrize(
    "before",
    [OWN, OWN.replace("\n", "\r\n"), "- {output: Hi, label: pass}\n", "# None yet.\nexamples:\n"],
    ids=["indented", "crlf", "bare", "empty"],
)
@pytest.mark.parametrize("text", ["yes", "a: b\n\n# c\n- d\u2028\x1b\n", "é " * 200])
def test_a_label_leaves_the_rest_of_its_file_alone(project, viewer, before, text):
    write_run(project.path / DEFAULT_RUNS / "run", {"a": "P", "b": "P"}, more=lambda *_: {"final_text": text})
    file = project.write("evals/labels/trials.yaml", before.encode())
    for instance, label in (("a", "pass"), ("b", "pass"), ("a", "fail")):
        reply = ask(viewer, "label", trials=trial(instance=instance), label=label, note=text)
        assert reply.status_code == 200, reply.text
    assert [(one["label"], one["output"]) for one in read_labels(file)[-2:]] == [
        ("fail", text),
        ("pass", text),
    ]
    for instance in "ab":
        ask(viewer, "label", trials=trial(instance=instance), label=None)
    assert file.read_bytes() == before.encode()


@pytest.mark.parametrize("before", ["[{output: Hi, label: pass}]\n", "- output: [\n"])
def test_a_file_that_cannot_take_a_label_is_kept(project, viewer, before):
    write_run(project.path / DEFAULT_RUNS / "run", {"a": "P"})
    file = project.write("evals/labels/trials.yaml", before)
    reply = ask(viewer, "label", trials=trial(), label="pass")
    assert (reply.status_code, file.read_text()) == (400, before) and "evals/labels/trials.yaml" in reply.text


@pytest.mark.slow
def test_a_trial_becomes_a_scenario_that_runs(project, viewer, page):
    scenario(project, "greet", shell('cat word; echo " $1"'), says("Hi"), input="yes", files={"word": "Hi"})
    project.kbench("eval")
    page.goto(viewer.url + "#instance=greet")
    page.get_by_role("button", name="Make this a test").wait_for()
    page.keyboard.press("m")
    page.get_by_role("button", name="Write the scenario").click()
    expect(page.get_by_role("dialog")).to_contain_text("would assert nothing")
    page.get_by_label("The answer contains").fill("Hi yes")
    page.get_by_role("button", name="Write the scenario").click()
    expect(page.get_by_role("dialog").locator("code")).to_have_text(
        ["evals/scenarios/greet-again.yaml", "kbench eval -s greet-again"]
    )
    done = project.kbench("eval", "-s", "greet-again")
    assert done.code == 0, done


@pytest.mark.parametrize(
    ("criteria", "kept"),
    [
        ("Same.", ("own", "The policy.", "25")),
        ("Other.", (None, "The policy.", "25")),
        ("", (None, None, None)),
    ],
)
def test_a_new_scenario_keeps_what_its_judge_needs(project, viewer, criteria, kept):
    project.write("evals/judges/own.yaml", "criterion: Same.\npass: Kind.\nfail: Curt.\n")
    scenario(project, "a", ["true"], input="Hi", judge="own")
    facts = {"scenario": "a", "input": "Hi", "judge": "own", "criterion": "Same."}
    fields = {"benchmark_result": facts | {"context": "The policy.", "expected": 25}}
    write_run(project.path / DEFAULT_RUNS / "run", {"a": "P"}, more=lambda *_: fields)
    reply = ask(viewer, "test", trials=trial(), test={"id": "b", "contains": "x", "criteria": criteria})
    new = read_scenario(project.path / reply.json()["file"])
    assert (new.judge or None, new.context or None, new.expected_outcome or None) == kept


@pytest.mark.parametrize(
    ("id", "why"), [("../up", "letters"), ("mine", "has this id"), ("other", "has this id")]
)
def test_a_scenario_replaces_no_file(project, viewer, id, why):
    write_run(project.path / DEFAULT_RUNS / "run", {"a": "P"}, more=lambda *_: {"task": "Do it."})
    project.write("evals/scenarios/other.yaml", "{id: mine, criteria: Good.}")
    before = digest_paths([project.path])
    reply = ask(viewer, "test", trials=trial(), test={"id": id, "contains": "x"})
    assert why in reply.text and digest_paths([project.path]) == before


@pytest.mark.slow
def test_history(project, viewer, page):
    for day, first in enumerate("PPFFF", 1):
        write_run(
            project.path / DEFAULT_RUNS / f"run{day}",
            numbered((1, first), (3, "P")),
            more=lambda id, *_, n=day: {
                "usage": {"costUsd": n + int(id[1:])},
                "metrics": {"words": n + int(id[1:])},
            },
            commit=f"c0ffee{day}",
            started_at=f"2026-01-0{day}T00:00:00.000Z",
        )
    page.goto(viewer.url)
    page.get_by_role("link", name="History").click()
    for plot, last in {"Pass rate": "75.0%", "Cost per trial": "$6.50", "words": "6.5"}.items():
        expect(section(page, plot).locator("a line")).to_have_count(5)
        expect(section(page, plot).locator("title").last).to_contain_text(f"{last}, 95% interval")
    page.get_by_label("Compare run5").check()
    page.get_by_label("Compare run1").check()
    page.get_by_role("link", name="Compare 2 runs").click()
    page.get_by_role("button", name="1 broken").click()
    rows(page).get_by_role("link").click()
    record = page.get_by_role("group", name="In other runs").last
    expect(record).to_contain_text("Failing since commit c0ffee3, 2026-01-03 00:00 UTC (3 runs)")
    record.get_by_role("link", name="Compare with its last pass").click()
    expect(page.locator(".verdict-head")).to_contain_text(["PassedAagent (run2)", "FailedBagent (run3)"])


def test_results_are_followed_through_a_torn_line_a_correction_and_a_rebuild(project, viewer):
    run = write_run(project.path / DEFAULT_RUNS / "run", {"a": "P", "b": "?", "c": "?"}, ended_at=None)

    def statuses():
        return [each["status"] for each in ask(viewer, "report").json()["report"]["runs"][0]["trials"]]

    assert ask(viewer, "report", stamp=ask(viewer, "report").json()["stamp"]).json()["report"] is None
    run.add(result("b", 1, "F"))
    with open(run.path / "output.jsonl", "a") as output:
        output.write('{"instanceId": "c", ')
    assert statuses() == ["ok", "unresolved"]
    run.add(result("b", 1, "E"))
    assert statuses() == ["ok", "infra_error"]
    run.add(result("c", 1, "P"))
    run.rebuild_outputs()
    assert statuses() == ["ok", "infra_error", "ok"]


def test_refusals(project, viewer):
    write_run(project.path / DEFAULT_RUNS / "run", {"a": "P"})
    write_run(project.path / "elsewhere", {"a": "P"})
    root, token, _ = viewer.url.rsplit("/", 2)
    label = {"trials": trial(), "label": "pass"}
    own = {"origin": root}
    for status, method, url, headers, body in [
        (403, "GET", f"{root}/", {}, None),
        (403, "GET", f"{root}/{token[:-1]}/", {}, None),
        (403, "POST", f"{root}/é/label", own, label),
        (403, "GET", viewer.url, {"host": "runs.example"}, None),
        (403, "GET", viewer.url, {"host": "localhost.example"}, None),
        (403, "POST", f"{viewer.url}label", {}, label),
        (403, "POST", f"{viewer.url}label", {"origin": "null"}, label),
        (403, "POST", f"{viewer.url}label", {"origin": "http://127.0.0.1:1"}, label),
        (404, "GET", f"{viewer.url}label", {}, None),
        (404, "GET", f"{viewer.url}run/run.json", {}, None),
        (400, "POST", f"{viewer.url}report", own, {"runs": ["../../elsewhere"]}),
        (400, "POST", f"{viewer.url}report", own, {"runs": [str(project.path / "elsewhere")]}),
        (
            400,
            "POST",
            f"{viewer.url}label",
            own,
            label | {"trials": trial(instance="../../../../elsewhere/instances/a")},
        ),
        (400, "POST", f"{viewer.url}label", own, label | {"label": "maybe"}),
        (400, "POST", f"{viewer.url}label", own, []),
    ]:
        reply = httpx.request(method, url, headers=headers, json=body, timeout=60)
        assert (reply.status_code, token in reply.text) == (status, False), (url, headers, body)
    assert not (project.path / "evals").exists()
    assert [httpx.get(viewer.single_use_url, timeout=60).status_code for _ in range(2)] == [303, 403]


@pytest.mark.slow
def test_another_site_in_the_browser_cannot_label_or_frame(project, viewer, browser):
    write_run(project.path / DEFAULT_RUNS / "run", {"a": "P"})
    with ScriptedModel([]) as other_site, browser.new_page() as page:
        page.goto(other_site.url)
        send = "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body}).catch(() => {})"
        page.evaluate(send, [f"{viewer.url}label", json.dumps({"trials": trial(), "label": "pass"})])
        with page.expect_console_message(lambda message: "frame-ancestors" in message.text):
            page.set_content(f'<iframe src="{viewer.url}"></iframe>')
    assert not (project.path / "evals").exists()


@pytest.mark.slow
def test_the_command_opens_a_browser_with_an_address_that_works_once(project):
    opener = project.write("opener", '#!/bin/sh\necho "$1"\n', executable=True)
    with project.start("kbench", "view", env={"BROWSER": str(opener)}) as command:
        try:
            printed, opened = (command.stdout.readline().decode().strip() for _ in range(2))
            assert str(httpx.get(opened, follow_redirects=True, timeout=60).url) == printed != opened
            done = project.kbench("view", f"--port={httpx.URL(printed).port}")
            assert done.code == 1 and "Choose another --port" in done.err
        finally:
            command.send_signal(signal.SIGINT)
    assert command.returncode == 0
