import gzip
import json
import random
import sys

import pytest
import yaml
from google.protobuf.json_format import MessageToJson
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from pytest_kbench.project import trace_files
from pytest_kbench.project.trace_files import Omissions, recorded_cases
from pytest_kbench.providers.scripted import Call, ScriptedModel

KEY = "sk-proj-" + "a1B2" * 8


def chat(*texts, **more):
    roles = ["user", "assistant"] * len(texts)
    return {
        "messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)],
        **more,
    }


def lines(*records):
    return "".join(f"{record if isinstance(record, str) else json.dumps(record)}\n" for record in records)


def imported(project):
    found = [yaml.safe_load(file.read_bytes()) for file in project.path.glob("evals/scenarios/*.yaml")]
    return {scenario["input"]: scenario for scenario in found}


def tools_of(scenario):
    return [tool for check in scenario["checks"] for tool in check["params"].get("tools", ())]


def sdk_spans():
    """One trace in each convention, one that fails, one without content and one that is no agent's."""
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    span = provider.get_tracer("agent").start_as_current_span

    def gen_ai(asked, *parts):
        said = [{"role": role, "parts": [{"type": "text", "content": text}]} for role, text in asked]
        reply = json.dumps([{"role": "assistant", "parts": parts}])
        return {
            "gen_ai.operation.name": "chat",
            "gen_ai.input.messages": json.dumps(said),
            "gen_ai.output.messages": reply,
        }

    asked = [("system", "Be kind."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Where is order 7?")]
    with span("POST /chat"):
        with span(
            "chat",
            attributes=gen_ai(asked, {"type": "tool_call", "name": "find_order", "arguments": {"id": 7}}),
        ):
            pass
        with span(
            "tool", attributes={"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "find_order"}
        ) as tool:
            tool.set_status(StatusCode.ERROR)
        with span("chat", attributes=gen_ai(asked, {"type": "text", "content": "In Oslo."})):
            pass
    kind = "openinference.span.kind"
    with span(
        "agent", attributes={kind: "AGENT", "input.value": "Refund order 8", "output.value": "Refunded."}
    ):
        prompt = {
            "llm.input_messages.0.message.role": "user",
            "llm.input_messages.0.message.content": "Policy: …",
        }
        with span("llm", attributes={kind: "LLM", **prompt}):
            pass
        with span("refund", attributes={kind: "TOOL", "tool.name": "refund"}):
            pass
    with span("chat", attributes=gen_ai([("user", "Crash")], {"type": "tool_call", "name": "rm"})) as failing:
        failing.set_status(StatusCode.ERROR)
    with span("chat", attributes={"gen_ai.operation.name": "chat"}):
        pass
    with span("GET /health"):
        pass
    return exporter.get_finished_spans()


SDK_FILES = {
    "one export": lambda spans: MessageToJson(encode_spans(spans)),
    "a collector's lines": lambda spans: lines(
        *(
            MessageToJson(encode_spans([span]), indent=None)
            for span in random.Random(1).sample(spans, len(spans))
        )
    ),
    "the console exporter": lambda spans: lines(*(span.to_json() for span in spans)),
}


@pytest.mark.parametrize("form", SDK_FILES)
def test_spans_of_the_real_sdk(project, form):
    project.write("spans.json", SDK_FILES[form](sdk_spans()))
    done = project.kbench("import", "spans.json")
    found = imported(project)
    assert {text: (tools_of(one), one.get("expected_outcome")) for text, one in found.items()} == {
        "Where is order 7?": (["find_order"], "In Oslo."),
        "Refund order 8": (["refund"], "Refunded."),
        "Crash": ([], None),
    }, done
    assert found["Where is order 7?"]["history"] == chat("Hi", "Hello")["messages"]
    assert [text for text in found if "failure_pattern" in found[text]] == ["Crash"]
    assert "left out 1 with no recorded request" in done.err and "left out 1 with no model call" in done.err


AGENT = """
import json, os, sys, urllib.request
body = json.dumps({"model": "m", "messages": [{"role": "user", "content": sys.argv[1]}]}).encode()
headers = {"content-type": "application/json", "authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers))
print("Done.")
"""


def test_imported_scenarios_run_and_can_fail(project):
    project.write("spans.json", SDK_FILES["one export"](sdk_spans()))
    project.write("agent.py", AGENT)
    assert project.kbench("import", "spans.json", f"--run-command={sys.executable} agent.py").code == 0
    with ScriptedModel([Call("find_order")]) as model:
        done = project.kbench("eval", "--format=json", env=model.env("openai"))
    statuses = {result["instanceId"].rpartition("-")[0]: result["status"] for result in json.loads(done.out)}
    assert statuses == {"where-is-order-7": "ok", "refund-order-8": "unresolved", "crash": "ok"}, done
    assert "never called refund" in done.err


def test_chats_lose_duplicates_and_secrets_and_the_rest_is_named(project):
    call = {
        "role": "assistant",
        "tool_calls": [{"id": "1", "function": {"name": "login", "arguments": "{}"}}],
    }
    loop = [{"role": "user", "content": "Log in"}, call, {"role": "tool", "content": "ok"}]
    image = [{"type": "text", "text": "What is it?"}, {"type": "image_url", "image_url": {"url": "data:"}}]
    block = "-----BEGIN PRIVATE KEY-----\nMIIEvQIBADANBg\n-----END PRIVATE KEY-----"
    records = [
        {"messages": loop[:1]},
        {
            "request": {"messages": loop},
            "response": {"choices": [{"message": {"role": "assistant", "content": "In."}}]},
        },
        chat("LOG\u00a0 \uff49n"),
        chat(
            f"/use {KEY}, password: hunter2222 and {block} or from-the-env-1", "hunter2222 is set", "Thanks"
        ),
        '{"messages": [{"role": "user", "content": "cut',
        {"prompt": "?"},
        chat(image),
        chat("--version"),
        chat("x" * 200_000),
        chat("bad \ud800"),
        chat("{{a}}: yes\n# é ${HOME}")["messages"],
    ]
    project.write("log.jsonl", lines(*records))
    done = project.kbench("import", "log.jsonl", "--run-command=./agent", env={"MY_TOKEN": "from-the-env-1"})
    found = imported(project)
    masked = "/use [redacted], password: [redacted] and [redacted] or [redacted]"
    assert found.keys() == {"Log in", masked, "{{a}}: yes\n# é ${HOME}"}, done
    assert (tools_of(found["Log in"]), found["Log in"]["expected_outcome"]) == (["login"], "In.")
    assert (found[masked]["expected_outcome"], found[masked]["trace_refs"]) == (
        "[redacted] is set",
        ["log.jsonl:4"],
    )
    left_out = [line for line in done.err.splitlines() if line.startswith("left out")]
    reasons = {3: "duplicate", 5: "not JSON", 6: "neither", 7: "image", 8: "dash", 9: "--stdin", 10: "UTF-8"}
    for line, reason in reasons.items():
        assert any(reason in note and f"log.jsonl:{line})" in note for note in left_out), (reason, done)
    assert "masked in 1 " in done.err and "In 2, any answer passes" in done.err
    assert "hunter" not in done.text


def test_a_second_import_adds_only_what_is_new_with_the_projects_command(project):
    project.write(
        "log.jsonl", lines(*(chat(f"Question {n}", "Yes") for n in range(5)), chat("Oops", error="500"))
    )
    first = project.kbench("import", "log.jsonl", "--limit=2", "--run-command=./agent", "--stdin")
    assert "left out 4 past --limit=2" in first.err and "Oops" in imported(project)
    (edited := next(project.path.glob("evals/scenarios/oops-*"))).write_text(edited.read_text() + "# mine\n")
    assert project.kbench("import", "log.jsonl", "--dry-run").out.count("---\n") == 4
    assert len(imported(project)) == 2
    project.kbench("import", "log.jsonl", "--judge=matches_expected")
    assert [(one["run_command"], one["stdin"]) for one in imported(project).values()] == [
        (["./agent"], True)
    ] * 6
    assert sum("judge" in one for one in imported(project).values()) == 4
    last = project.kbench("import", "log.jsonl")
    assert (last.code, "6 as already imported" in last.err, "# mine" in edited.read_text()) == (0, True, True)


def test_the_judge_may_be_the_projects_own(project):
    project.write("evals/judges/polite.yaml", "criterion: It is polite.\npass: Kind.\nfail: Curt.\n")
    project.write("log", lines(chat("Hi", "Hello")))
    done = project.kbench("import", "log", "--judge=polite")
    assert done.code == 0 and imported(project)["Hi"]["judge"] == "polite", done


SAVED = {
    "crlf and bom": lambda text: ("\ufeff" + text.replace("\n", "\r\n\r\n")).encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "one list": lambda text: json.dumps(list(map(json.loads, text.splitlines())), indent=1).encode(),
    "other case": lambda text: text.replace('"user"', '"User"').encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_users_save_it(tmp_path, form):
    (file := tmp_path / "log").write_bytes(SAVED[form](lines(chat("École", "a"), chat("b"))))
    omissions = Omissions()
    assert {(case.input, case.answer) for case in recorded_cases([file], omissions)} == {
        ("École", "a"),
        ("b", ""),
    }
    assert not omissions.counts


def test_a_cut_gzip_file_gives_the_chats_before_the_cut(tmp_path):
    (file := tmp_path / "log.gz").write_bytes(
        gzip.compress(lines(*(chat(str(n)) for n in range(900))).encode())[:-99]
    )
    omissions = Omissions()
    found = sorted(int(case.input) for case in recorded_cases([file], omissions))
    assert len(found) > 800 and found == list(range(len(found)))
    assert sum("1 damaged end" in line for line in omissions.lines()) == 1


@pytest.mark.parametrize(
    "record",
    [
        chat("Hi", "Hello", start_time="2025-01-01T00:00:00Z"),
        chat("Hi", "Hello", spanId="a1", spans=[]),
        {"request": chat("Hi"), "response": "Hello", "start_time": 1},
    ],
)
def test_a_chat_may_have_the_other_keys_of_a_log(tmp_path, record):
    (file := tmp_path / "log").write_text(lines(record))
    assert [(case.input, case.answer) for case in recorded_cases([file], Omissions())] == [("Hi", "Hello")]


@pytest.mark.parametrize("seed", range(20))
def test_reading_in_small_pieces_finds_the_same(tmp_path, monkeypatch, seed):
    chance, spans = random.Random(seed), sdk_spans()
    export = json.loads(SDK_FILES["one export"](spans))
    talks = [
        chat("".join(chance.choices('ab "\\\n{}[],é😀', k=40)) + str(n), n=chance.random()) for n in range(60)
    ]
    parts = [json.dumps(part, indent=chance.choice([None, 1])) for part in (export, talks[:50], *talks[50:])]
    parts += ['{"messages": [1, oops', json.dumps(chat("x" * 3000))]
    (file := tmp_path / "log").write_text(lines(*chance.sample(parts, len(parts))))
    whole = {case.input for case in recorded_cases([file], Omissions())}
    monkeypatch.setattr(trace_files, "_CHUNK", chance.randint(1, 300))
    monkeypatch.setattr(trace_files, "LARGEST_RECORD", 2000)
    omissions = Omissions()
    assert {case.input for case in recorded_cases([file], omissions)} == whole - {"x" * 3000}
    assert (len(whole), omissions.counts.total(), omissions.counts["as not JSON"]) == (64, 4, 1)


@pytest.mark.parametrize(
    ("content", "args", "message"),
    [
        (b"", (), "no request to an agent is in log"),
        (b"question,answer\na,b\n", (), "left out 2 as not JSON (log:1, log:2)"),
        (b"[" * 100_000, (), "not JSON"),
        (gzip.compress(b"{}" * 9999)[:-20], (), "damaged end"),
        (b'{"resourceSpans": 3}\n{"spanId": "1", "attributes": 4}\n7', (), "3 as neither a span nor a chat"),
        (lines(chat(" ".join(f"token={n:08}" for n in range(9999)))).encode(), (), "more than 200 secrets"),
        (lines(chat("a")).encode(), ("gone",), "cannot read gone"),
        (lines(chat("a")).encode(), ("--judge=answer",), "--judge: there is no answer.yaml"),
        (lines(chat("a")).encode(), ("--run-command=sh -c",), "would be run as a program"),
        (lines(chat("a")).encode(), ("--scenario-dir=log",), "log is a file"),
    ],
    ids=range(10),
)
def test_bad_input(project, content, args, message):
    project.write("log", content)
    done = project.kbench("import", "log", *args)
    assert (done.code, message in done.err, (project.path / "evals").exists()) == (1, True, False), done


def test_generate_takes_the_same_files(project):
    project.write("spans.json", SDK_FILES["a collector's lines"](sdk_spans()))
    project.write("log.jsonl", lines(chat(f"My key is {KEY}", "Noted")))
    written = {
        "trial": 2,
        "id": "new",
        "input": "Hi",
        "checks": [{"type": "max_turns", "params": {"max": 3}}],
    }
    with ScriptedModel([json.dumps({"scenarios": [written]})]) as model:
        files = ["--trace=spans.json", "--trace=log.jsonl"]
        done = project.kbench("generate", *files, "--run-command=./agent", env=model.env("openai"))
    assert list(imported(project)) == ["Hi"] and "left out 1 with no model call" in done.err, done
    trials = {one["input"]: one for one in json.loads(model.requests[0].messages[1]["content"])["trials"]}
    assert trials.keys() == {"Where is order 7?", "Refund order 8", "Crash", "My key is [redacted]"}
    assert trials["Where is order 7?"]["tool_calls"] == [["find_order", {"id": 7}]]
    assert trials["Crash"]["status"] == "agent_error"
