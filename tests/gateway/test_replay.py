"""Recording a run, and running it again with no key and no server."""

import json
import random
import re

import pytest

from pytest_kbench.gateway.replay.masking import Mask, replaced
from pytest_kbench.providers.scripted import Call, ScriptedModel
from tests.support.gateway import endings, everything_in, flags, script_project

AGENTS = """
    import datetime, random, tempfile, uuid
    from concurrent.futures import ThreadPoolExecutor

    CHANGED = os.environ.get("CHANGED")
    VENDOR = "".join(f"Rule {n} of the vendor's long prompt.\\n" for n in range(200))
    now = lambda was, changed: changed if CHANGED else was
    tool = lambda name, text="": {"type": "function", "function": {"name": name, "description": text}}

    def volatile():
        system = f"{VENDOR}Today is {datetime.datetime.now().isoformat()}. You are in {context.sandbox.workdir}."
        with tempfile.TemporaryDirectory() as folder:
            said = f"{uuid.uuid4()} took {random.random() * 20:.2f}s, order Z{random.randrange(10**6)}. Use {folder}"
            status, body = chat({"role": "system", "content": system}, said, stream=True)
        events = [json.loads(line[6:]) for line in body.splitlines() if line.startswith("data: {")]
        text = "".join(event["choices"][0]["delta"].get("content", "") for event in events)
        assert text == f"{context.sandbox.workdir} {folder} it is, and some padding", text
        return status

    def together():
        order = ["a", "b", "c"][:: now(1, -1)]
        return sorted((said, chat(said)[1]) for said in order)

    def wires():
        models = ("openai/gpt-4o", "anthropic/claude-sonnet-4-6", "gemini/gemini-2.5-pro")
        talk = [{"role": "user", "content": "call"}]
        replies = [complete(context.helper_model("judge", model), talk, timeout_s=60) for model in models]
        return [reply.tool_calls[0].arguments for reply in replies]

    def judge():
        chat("hi")
        talk = [{"role": "user", "content": now("a", "b")}]
        try:
            complete(context.helper_model("judge", "openai/m"), talk, timeout_s=60)
        except TrialError:
            pass

    prompt = lambda: chat(now("Be brief.\\nFix the bug.", "Be brief.\\nFix the test."))
    vendor = lambda: chat({"role": "system", "content": now(VENDOR, VENDOR.replace("Rule 7 ", "Law 7 "))}, "hi")
    tools = lambda: chat("hi", tools=[tool("ls"), tool("rm", now("careful", "careless"))])
    result = lambda: chat("hi", {"role": "tool", "tool_call_id": "1", "content": now("3 passed", "2 passed")})
    setting = lambda: chat("hi", temperature=now(0, 1))
    seed = lambda: chat("hi", seed=now(0, 1))
    more = lambda: [chat("hi") for _ in range(now(1, 2))]
    fewer = lambda: [chat("hi") for _ in range(now(2, 1))]
    new = lambda: chat("hi")
"""
SAME = ["volatile", "together", "wires"]
DIFFERENCES = {
    "prompt": r"message 1 \(user\), line 2\n  recorded: Fix the bug.\n  now:      Fix the test.",
    "vendor": r"message 1 \(system\), line 8\n.*\n  now:      Law 7 of",
    "tools": "rm has changed",
    "result": r"message 2 \(tool\), line 1\n  recorded: 3 passed\n  now:      2 passed",
    "setting": "the setting temperature",
    "seed": "the setting seed",
    "more": "is one more than",
    "fewer": "never made call 2",
    "judge": "the judge's request differs from call 2",
    "new": "cannot read the recording .*new.json",
}


def answer(request):
    if paths := re.findall(r"(?:You are in|Use) (/\S+?)\.?$", request.text, re.MULTILINE):
        return f"{' '.join(paths)} it is, and some padding"
    return Call("look", {"wire": request.wire}) if request.text == "call" else f"you said {request.text[:9]}"


@pytest.mark.slow
def test_a_replay_repeats_the_run_and_names_each_divergence(project):
    options = script_project(project, AGENTS, [*SAME, *DIFFERENCES])
    with ScriptedModel(answer) as model:
        record = ["--kbench-record=tape", "--kbench-option", r"replay.order=Z\d+", "-k", "not new"]
        done = project.pytest(*options, *record, "--kbench-run-dir=run", env=model.env())
    assert done.code == 0, done
    stored = everything_in(project.path / "tape")
    assert "Fix the bug." in stored and "Rule 7" not in stored
    assert model.key not in stored and "sk-kbench" not in stored
    for file in project.path.glob("tape/**/*.*"):  # as a checkout on Windows leaves them
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))

    done = project.pytest(*options, "--kbench-replay=tape", "--kbench-run-dir=again", env={"CHANGED": "1"})

    assert endings(project, "again") == {
        **dict.fromkeys(SAME, ("ok", None)),
        **dict.fromkeys(DIFFERENCES, ("infra_error", "replay_divergence")),
    }, done
    recorded, replayed = project.results(), project.results("again")
    for id in SAME:
        assert [replayed[id].get(key) for key in ("finalText", "usage")] == [
            recorded[id].get(key) for key in ("finalText", "usage")
        ]
    for id, difference in DIFFERENCES.items():
        assert re.search(difference, replayed[id]["error"]["message"]), replayed[id]["error"]
    assert done.code == 1 and not (project.path / "again/logs/spend.txt").exists()


@pytest.mark.slow
def test_a_failed_provider_leaves_the_old_recording_and_a_newer_format_is_named(
    project, kbench_scripted_model
):
    options = script_project(project, "agent = lambda: chat('hi')", ["agent"])
    env = kbench_scripted_model(["fine"]).env()
    project.pytest(*options, "--kbench-record=tape", env=env)
    [file] = project.path.glob("tape/**/agent.json")
    good = file.read_text()

    project.pytest(*options, "--kbench-record=tape", env=env | {"OPENAI_API_KEY": "sk-a-wrong-key"})
    assert file.read_text() == good

    file.write_text(good.replace("recording/v1", "recording/v2"))
    done = project.pytest(*options, "--kbench-replay=tape")
    assert done.code == 1 and "its format is 'kbench.recording/v2'" in done.text, done


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("===== 3 passed in 0.02s =====", "=== 3 passed in 71.50s (0:01:11) ==="),
        ("Ran 2 tests in 0.001s", "Ran 2 tests in 12ms"),
        ("0.20s call     a.py::b\n0.01s setup    a.py::c\n\nend", "1.00s call     a.py::c\nend"),
        ("Recent commits:\n1234567 Start\n\nend", "Recent commits:\n9f8e7d6 Start\n\nend"),
        ("real 0m0.003s", "real 1m2.100s"),
        ("Today is Friday, December 25, 2026 (local)", "Today is Monday, May 3, 2027 (local)"),
        ("-rw-r--r-- 1 root 5 Dec 25 16:33 a.py", "-rw-r--r-- 1 root 5 Jan  2 09:01 a.py"),
        ("at 2026-12-25T15:31:07.152Z.", "at 2027-01-02T01:00:00+02:00."),
        ("/tmp/pytest-of-a/pytest-1/test_x0/f", "/tmp/pytest-of-b/pytest-22/popen-gw1/test_x0/f"),
        ("in /tmp/tmpab_x1 now", "in /private/var/folders/zz/abc/T/tmpqq now"),
        ("<A object at 0x7f3a2b1c>", "<A object at 0x104ffee0>"),
        ("Chunk ID: 123456\nWall time: 0.0000 seconds", "Chunk ID: abcdef\nWall time: 1.2000 seconds"),
        ("HEAD is now at 1a2b3c4 start", "HEAD is now at 9f8e7d6 start"),
    ],
)
def test_what_varies_is_masked(one, other):
    assert Mask({}).text(one) == Mask({}).text(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("3 passed in 0.02s", "3 failed in 0.02s"),
        ("wait 5 seconds", "wait 9 seconds"),
        ("/tmp/a.txt", "/tmp/b.txt"),
        ("/tmp/x1/a.py", "/tmp/x1/b.py"),
        ("total 1234567", "total 1234568"),
        ("a.py:10:15: error", "a.py:10:16: error"),
        ("Mark 12", "Mark 13"),
        ("call_function", "call_procedure"),
        ("price 1.50", "price 2.50"),
    ],
)
def test_what_matters_is_not(one, other):
    assert Mask({}).text(one) != Mask({}).text(other)


def test_a_path_is_replaced_however_a_stream_cuts_it():
    rng, text = random.Random(1), "cd /tmp/old && ls /tmp/old/a /tmp/ol"
    for _ in range(300):
        cuts = [0, *sorted(rng.choices(range(len(text)), k=rng.randrange(12))), len(text)]
        events = [{"delta": {"text": text[a:b]}} for a, b in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
        before = json.dumps(events)

        changed = replaced(events, {"/tmp/old": "/new"})

        assert "".join(event["delta"]["text"] for event in changed) == "cd /new && ls /new/a /tmp/ol"
        assert json.dumps(events) == before


@pytest.mark.slow
def test_calls_around_the_gateway_are_never_silent(project, kbench_scripted_model):
    options = script_project(
        project, "traced = lambda: chat('hi')\nuntraced = lambda: 1", ["traced", "untraced"]
    )
    options.append("--kbench-sandbox=local")
    env = kbench_scripted_model(["fine"]).env()

    def flagged(run, option, env):
        project.pytest(*options, option, f"--kbench-run-dir={run}", env=env)
        return {id: flags(result) for id, result in project.results(run).items()}

    assert flagged("a", "--kbench-record=tape", env) == {"traced": [], "untraced": ["nothing_recorded"]}
    assert flagged("b", "--kbench-replay=tape", env) == {"traced": [], "untraced": ["maybe_live"]}
    assert flagged("c", "--kbench-replay=tape", {"GROQ_API_KEY": "gsk-some-key"})["traced"] == ["maybe_live"]


@pytest.mark.slow
def test_an_isolated_agent_reaches_only_the_gateway_in_a_replay(project, kbench_scripted_model, bwrap):
    model = kbench_scripted_model(["fine"])
    agents = f"""
        knock = lambda url: run("bash", "-c", f"exec 3<>/dev/tcp/127.0.0.1/{{urlsplit(url).port}}").status
        agent = lambda: [knock(env["OPENAI_BASE_URL"]), knock("{model.url}")]
    """
    options = [*script_project(project, agents, ["agent"]), "--kbench-sandbox=bwrap"]

    project.pytest(*options, "--kbench-record=tape", "--kbench-run-dir=run", env=model.env())
    project.pytest(*options, "--kbench-replay=tape", "--kbench-run-dir=again")

    assert json.loads(project.results()["agent"]["finalText"]) == ["ok", "ok"]
    assert json.loads(project.results("again")["agent"]["finalText"]) == ["ok", "agent_error"]
