"""A Python function as the harness."""

import dataclasses
import datetime
import enum
import time
from types import SimpleNamespace

import pydantic
import pytest

from pytest_kbench.harnesses.function import FunctionHarness
from pytest_kbench.records.harness import Task
from pytest_kbench.runs.trial_files import TrialFolder
from pytest_kbench.system.secrets import Redactor
from tests.support.gateway import endings

AGENTS = """
    import functools, openai

    ASKED = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}
    client = openai.OpenAI(max_retries=0)
    cached = functools.cache(lambda: openai.AsyncOpenAI(max_retries=0))

    def at_import(instruction):
        return client.chat.completions.create(**ASKED).choices[0].message.content

    async def kept(instruction):
        return (await cached().chat.completions.create(**ASKED)).choices[0].message.content
"""
TEST = """
    def test_it(kbench_harness):
        outcome = kbench_harness.run("Hello")
        assert (outcome.text, outcome.usage.input_tokens) == ("Hi.", 1000)
"""


@pytest.mark.slow
def test_a_client_made_at_import_or_kept_is_traced_and_replayed(project, kbench_scripted_model):
    project.write("bot.py", AGENTS)
    project.write("test_bot.py", TEST)
    model = kbench_scripted_model(["Hi."])
    options = ["--kbench-harness=bot:at_import", "--kbench-harness=bot:kept", "--kbench-attempts=2"]

    for option, env in [("--kbench-record=tape", model.env("openai")), ("--kbench-replay=tape", {})]:
        done = project.pytest(*options, option, env=env)
        assert done.code == 0 and "4 passed" in done.out, done
    assert len(model.requests) == 4


BARE_CLIENT = """
    import http.client, os

    host, key = os.environ["OPENAI_BASE_URL"].split("/")[2], os.environ["OPENAI_API_KEY"]

    def at_import(instruction):
        connection = http.client.HTTPConnection(host)
        connection.request("POST", "/v1/responses", '{"input": "Hello"}', {"x-api-key": key})
        return connection.getresponse().read()
"""


@pytest.mark.slow
def test_a_replay_keeps_a_client_that_cannot_be_rerouted_from_the_provider(project, kbench_scripted_model):
    project.write("bot.py", BARE_CLIENT)
    project.write("conftest.py", "import bot")
    project.write("test_bot.py", "def test_it(kbench_harness): kbench_harness.run('Hello', check=False)")
    model = kbench_scripted_model(["Hi."])
    options, env = ["--kbench-harness=bot:at_import"], model.env("openai")
    project.pytest(*options, "--kbench-record=tape", env=env)

    done = project.pytest(*options, "--kbench-replay=tape", "--kbench-run-dir=run", env=env)

    assert list(endings(project).values()) == [("infra_error", "replay_divergence")], done
    assert "went around the gateway" in done.out and len(model.requests) == 1


def test_a_module_that_fails_to_import_is_a_usage_error(project):
    project.write("bot.py", "import os; key = os.environ['OPENAI_API_KEY']")
    project.write("test_bot.py", TEST)

    done = project.pytest("--kbench-harness=bot:agent")

    assert done.code == 4 and "KeyError('OPENAI_API_KEY')" in done.text and "Traceback" not in done.text, done


@dataclasses.dataclass
class Refund:
    usd: float
    day: datetime.date


class Reply(pydantic.BaseModel):
    text: str


async def spoken(_):
    yield "I will "
    yield None
    yield "pay."


async def opens_a_stream(text):
    return spoken(text)


def endless(_):
    while True:
        yield time.sleep(0.01)


def breaks_off(_):
    yield "I will"
    raise OSError("gone")


def outcome_of(function, tmp_path, timeout_s=5):
    files = TrialFolder(tmp_path, tmp_path / "trial", Redactor())
    sandbox = SimpleNamespace(workdir=tmp_path)
    context = SimpleNamespace(sandbox=sandbox, model=None, agent_env=dict, files=files)
    return FunctionHarness(function).run(Task(instruction="Hi", timeout_s=timeout_s), context)


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (spoken, "I will pay."),
        (opens_a_stream, "I will pay."),
        (lambda text: (letter for letter in text), "Hi"),
        (lambda _: iter([b"\xc3", b"\xa9"]), "é"),
        (lambda _: b"Hi", "Hi"),
        (lambda _: 42, "42"),
        (lambda _: Reply(text="é"), '{"text": "é"}'),
        (lambda _: Refund(2.5, datetime.date(2026, 1, 2)), '{"usd": 2.5, "day": "2026-01-02"}'),
        (lambda _: {"all": (Reply(text="a"), {2, 1})}, '{"all": [{"text": "a"}, [1, 2]]}'),
        (lambda _: enum.Enum("Label", {"SPAM": "spam"}).SPAM, "spam"),
    ],
)
def test_a_return_value_becomes_text(tmp_path, function, text):
    assert outcome_of(function, tmp_path).final_text == text


@pytest.mark.parametrize("value", [object(), [{"a": object()}], iter([Reply(text="a")]), Reply])
def test_a_value_with_no_text_is_refused(tmp_path, value):
    outcome = outcome_of(lambda _: value, tmp_path)
    assert (outcome.status, outcome.final_text) == ("invalid_adapter", None)
    assert "Return text" in outcome.error.message


def test_a_stream_is_read_in_the_agents_time(tmp_path):
    assert outcome_of(endless, tmp_path, timeout_s=0.05).status == "timeout"
    assert outcome_of(breaks_off, tmp_path).status == "agent_error"
