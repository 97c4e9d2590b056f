import json
import os
import signal
import time

import pytest

from pytest_kbench.benchmarks.sae.server import ExamOffice, serving
from tests.support.adapters import write_adapter
from tests.support.outside import REPOSITORY

EXAM = json.loads((REPOSITORY / "benchmarks/sae/exam.json").read_bytes())
KEY = {question["id"]: question["answer"] for question in EXAM["questions"]}
RUN = ["--kbench-benchmark=sae", "--kbench-run-dir=run"]
REGISTER = "--kbench-option=sae.register_if_missing=true"
AGENT = f"""
import os, pathlib, re, time
HERE = pathlib.Path(__file__).parent

def scholar(messages):
    id = re.match(r"Exam question (\\d+)", messages[0]["content"])[1]
    with open(HERE / "asked", "a") as asked:
        asked.write(id)
    if (HERE / f"hang-{{id}}").exists():
        time.sleep(120)
    return {KEY!r}.get(id, "ready")

def dunce(messages):
    return "no idea: " + (HERE / ".kaggle-agent-api-key").read_text()
"""


class Kaggle(ExamOffice):
    """The exam's server, with a log and with faults by step."""

    def __init__(self):
        super().__init__(EXAM)
        self.steps, self.faults, self.after = [], {}, {}

    def answer(self, method, route, token, body):
        resource, _, id = route.partition("/")
        if resource == "agentExamAgent":
            step = "history" if id else "register"
            assert not token
        else:
            step = "start" if not id else "submit" if method == "POST" else "result"
        self.steps.append(step)
        if self.faults.get(step) and (fault := self.faults[step].pop(0)):
            return fault if isinstance(fault, tuple) else (fault, {"message": "scripted"})
        reply = super().answer(method, route, token, body)
        return self.after.pop(step, lambda reply: reply)(reply)


@pytest.fixture
def kaggle(project):
    office = Kaggle()
    project.env["HOME"] = str(project.path)
    project.write("agent.py", AGENT)
    with serving(office) as base:
        settings = [f"--kbench-option=sae.api_base={base}/", "--kbench-option=sae.poll_interval_ms=1"]
        office.base = base
        office.options = [*RUN, "--kbench-dataset=kaggle", *settings]
        office.scholar = [*office.options, "--kbench-harness=agent:scholar", REGISTER]
        yield office


def exam(project):
    return project.results()["exam"]


@pytest.mark.slow
def test_the_sample_needs_no_key_and_no_credentials(project):
    done = project.pytest(
        *RUN, "--kbench-harness=oracle", "--kbench-harness=nop", env={"HOME": str(project.path)}
    )
    assert project.json("run/sae-oracle/summary.json")["benchmarkResult"]["score"] == 6, done
    nop = project.json("run/sae-nop/summary.json")
    assert (nop["benchmarkResult"]["score"], nop["accuracy"]) == (0, 0)
    assert not list(project.path.glob(".kaggle*"))


@pytest.mark.slow
def test_builtin_answers_with_no_tools_and_sees_the_options(project, kbench_scripted_model):
    model = kbench_scripted_model(lambda request: KEY[request.text.split("Exam question ")[1][0]])
    done = project.pytest(*RUN, "--kbench-harness=builtin", "--kbench-model=anthropic/m", env=model.env())
    assert done.code == 0, done
    assert [request.tools for request in model.requests if request.tools] == []
    assert "- C: 59" in model.requests[1].text


@pytest.mark.slow
def test_the_whole_flow_keeps_the_token_secret(project, kaggle):
    assert project.pytest(*kaggle.scholar, "--collect-only").code == 0
    assert kaggle.steps == []
    kaggle.after["submit"] = lambda reply: (200, {"status": "STARTED", "certificateId": "c1"})
    first = project.pytest(*kaggle.scholar, "-n2")
    assert kaggle.steps == ["register", "history", "start", "submit", "result", "history"], first
    assert exam(project)["benchmarkResult"]["certificateId"] == "c1"
    names = (
        "registration start_submission questions answers submit_answers final_submission agent_profile clock"
    )
    assert {file.stem for file in (project.path / "run/artifacts/sae").iterdir()} == set(names.split())
    key_file = project.path / ".kaggle-agent-api-key"
    assert key_file.stat().st_mode & 0o777 == 0o600

    token = key_file.read_text().strip()
    key_file.write_bytes(b"\xef\xbb\xbf" + token.encode() + b"\r\n\r\n")
    rerun = [
        "--kbench-harness=agent:dunce",
        "--kbench-run-dir=run/second",
        "-p",
        "rerunfailures",
        "--reruns=2",
    ]
    second = project.pytest(*kaggle.options, *rerun)
    assert "scored 0 of 6" in second.out
    assert (kaggle.steps.count("start"), kaggle.steps.count("register")) == (2, 1)
    stored = "".join(file.read_text() for file in (project.path / "run").rglob("*") if file.is_file())
    assert token not in stored + first.text + second.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "faults", "kind", "calls"),
    [
        ("register", [400], "http_400", 1),
        ("start", [401] * 9, "auth_error", 2),
        ("start", [403] * 9, "auth_error", 2),
        ("start", [401], None, 2),
        ("history", [404] * 9, "feature_not_available", 1),
        ("register", [409] * 9, "http_409", 2),
        ("register", [409], None, 2),
        ("start", [(200, {"code": 412, "message": "in a 200"})], "submission_limit_reached", 1),
        ("history", [(200, {"submissions": [{}] * 3})], "submission_limit_reached", 1),
        ("start", [429] * 9, "rate_limited", 6),
        ("start", [429, 429], None, 3),
        ("start", [503], "http_503", 1),
        ("submit", [503] * 9, None, 10),
        ("submit", [400], "http_400", 1),
        (
            "history",
            [(200, {"submissions": [{"status": "STARTED", "startedAt": "2020-01-01T00:00:00Z"}]})],
            None,
            2,
        ),
        ("history", [None, *[500] * 9], None, 7),
        ("start", [(200, {})], "benchmark_runtime_error", 1),
    ],
)
def test_kaggles_errors(project, kaggle, step, faults, kind, calls):
    kaggle.faults[step] = list(faults)
    done = project.pytest(*kaggle.scholar, "-p", "rerunfailures", "--reruns=1")
    assert (exam(project)["status"], exam(project).get("failureKind")) == (
        ("benchmark_error", kind) if kind else ("ok", None)
    ), done
    assert kaggle.steps.count(step) == calls
    if kind:
        assert kaggle.steps[-1] == ("result" if step == "submit" else step)
        assert project.json("run/artifacts/sae/benchmark_error.json")["failureKind"] == kind
        assert project.json("run/summary.json")["benchmarkResult"]["failureKind"] == kind


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--kbench-harness=agent:scholar"], "no credentials in"),
        ([REGISTER], "no reference solution"),
        ([REGISTER, "--kbench-harness=nop"], "failed a sound check"),
        ([REGISTER, "--kbench-harness=builtin", "--kbench-model=openai/m"], "OPENAI_API_KEY"),
        ([REGISTER, "--kbench-harness=agent:scholar", "--kbench-attempts=2"], "three attempts in all"),
        (["--kbench-option=sae.api_base=https://example.invalid/api"], "for tests, use loopback"),
    ],
)
def test_nothing_is_spent_or_registered_unless_all_is_ready(project, kaggle, args, message):
    done = project.pytest(*kaggle.options, *args, "-rs")
    assert done.code != 0
    assert message in done.text
    assert kaggle.steps == []


def test_no_answer_from_kaggle(project, kaggle):
    with serving(kaggle) as closed:
        pass
    project.pytest(*kaggle.scholar, f"--kbench-option=sae.api_base={closed}")
    assert exam(project)["failureKind"] == "benchmark_runtime_error"


def test_a_submit_whose_reply_was_lost_still_counts(project, kaggle):
    kaggle.after["submit"] = lambda reply: (502, {})
    assert project.pytest(*kaggle.scholar).code == 0


@pytest.mark.slow
def test_a_start_whose_reply_was_lost_is_not_repeated_by_resume(project, kaggle):
    kaggle.after["start"] = lambda reply: (502, {})
    project.pytest(*kaggle.scholar)
    assert "never received its questions" in project.pytest("--kbench-resume=run").out
    assert kaggle.steps.count("start") == 1


@pytest.mark.slow
def test_a_hung_question_costs_only_itself(project, kaggle):
    project.write("hang-2", "")
    done = project.pytest(*kaggle.scholar, "--kbench-option=sae.timeout_ms=6000")
    assert exam(project)["benchmarkResult"]["score"] == 5, done
    assert project.json("run/artifacts/sae/answers.json")["answers"] == KEY | {"2": ""}


def test_a_timed_out_exam_is_no_pass(project, kaggle):
    kaggle.exam["timeLimitMinutes"] = 1e-9
    assert project.pytest(*kaggle.scholar).code == 1
    assert (exam(project)["status"], exam(project)["failureKind"]) == ("timeout", "timed_out")
    assert project.json("run/summary.json")["benchmarkResult"]["status"].endswith("TIMED_OUT")


@pytest.mark.slow
def test_a_killed_exam_resumes_where_it_was(project, kaggle):
    hang, asked = project.write("hang-4", ""), project.write("asked", "")
    with project.start("pytest", *kaggle.scholar, start_new_session=True) as process:
        while "4" not in asked.read_text() and process.poll() is None:
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGKILL)
    hang.unlink()
    again = project.pytest(*kaggle.scholar, "--kbench-run-dir=again")
    assert "is still open" in again.out, again
    done = project.pytest("--kbench-resume=run")
    assert done.code == 0, done
    assert asked.read_text() == "012340456"
    assert kaggle.steps.count("start") == 1


@pytest.mark.slow
def test_a_providers_fault_costs_no_question(project, kaggle, kbench_scripted_model):
    def script(request):
        return KEY.get(request.text.split("Exam question ")[1][0], "ready")

    model = kbench_scripted_model(script, faults=[None, None, 503])
    builtin = ["--kbench-harness=builtin", "--kbench-model=openai/m", REGISTER]
    done = project.pytest(*kaggle.options, *builtin, env=model.env() | {"KODE_BENCH_RETRY_MAX_ATTEMPTS": "1"})
    assert (exam(project)["benchmarkResult"]["score"], exam(project)["integrity"]) == (6, []), done


def test_a_parametrized_fixture_starts_no_exams(project, kaggle):
    conftest = """
        import pytest
        @pytest.fixture(params=["openai/a", "openai/b"])
        def kbench_model(request):
            return request.param
    """
    project.write("conftest.py", conftest)
    done = project.pytest(*kaggle.scholar)
    assert (done.code, "spends a real attempt" in done.err, kaggle.steps) == (4, True, []), done


def test_swapped_credential_files_send_and_show_nothing(project, kaggle):
    project.write(".kaggle-agent-id", token := "KGAT_0123456789abcdef")
    project.write(".kaggle-agent-api-key", "an-agent-id")
    done = project.pytest(*kaggle.scholar)
    assert ("swapped" in done.out, token in done.text, kaggle.steps) == (True, False, []), done


@pytest.mark.slow
def test_the_credential_files_are_not_copied_with_an_agent(project, kaggle):
    code = "report(finalText=str(os.path.exists('key')))"
    adapter = write_adapter(project, code, modes=["session"])
    own = [
        "--kbench-option=sae.api_key_file=agent/key",
        f"--kbench-harness={adapter}",
        "--kbench-sandbox=local",
    ]
    project.write("agent/key", "")
    done = project.pytest(*kaggle.options, REGISTER, *own)
    assert set(project.json("run/artifacts/sae/answers.json")["answers"].values()) == {"False"}, done
