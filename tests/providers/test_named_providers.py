"""Azure, OpenRouter, Ollama and declared providers: their settings, and whole trials on strict stand-ins."""

import contextlib
import json
import re
import sys

import pytest

from pytest_kbench.gateway.routes import Routes
from pytest_kbench.providers.access import direct_access
from pytest_kbench.providers.client import complete
from pytest_kbench.providers.loopback import LoopbackServer
from pytest_kbench.providers.wires import WIRES, server_events
from pytest_kbench.providers.wires.shapes import ModelReply
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.harness import HarnessInfo
from pytest_kbench.records.outcome import Usage
from pytest_kbench.records.settings import Settings
from tests.support.gateway import QUICK_RETRIES, everything_in, trace_of
from tests.support.scenarios import RUN, says, scenario, verdict
from tests.support.toy import toy_project

KEY = "the-real-key-0123456789"
BEARER = {"authorization": f"Bearer {KEY}"}
# The paths that each serves, and the only login that it takes.
RULES = {
    "azure": (
        r"/openai/(deployments/m/chat/completions\?api-version=2024-10-21|responses\?api-version=2024-10-21"
        r"|v1/chat/completions|v1/responses)",
        {"api-key": KEY},
    ),
    "openrouter": ("/api/v1/chat/completions", BEARER),
    "ollama": ("/v1/chat/completions|/api/chat", {}),
    "my-lab": ("/lab/v1/chat/completions", BEARER),
}


@contextlib.contextmanager
def stand_in(name):
    paths, login = RULES[name]

    def answer(exchange):
        offered = {
            key.lower(): value for key, value in exchange.headers.items() if re.search("(?i)key|auth", key)
        }
        if not re.fullmatch(paths, exchange.path):
            return exchange.reply_error(404, "Resource not found")
        if offered != login:
            return exchange.reply_error(401, "Access denied")
        seen.append(exchange.path)
        body = json.loads(exchange.body)
        if exchange.path == "/api/chat":
            return reply_as_ollama(exchange, body)
        text = verdict("pass") if b"You grade" in exchange.body else "hello"
        reply = ModelReply(text=text, usage=Usage(input_tokens=9, output_tokens=2), model="m")
        whole, events = WIRES["responses" if "/responses" in exchange.path else "chat"].write_reply(
            reply, "1"
        )
        if body.get("stream"):
            return exchange.reply(200, {"content-type": "text/event-stream"}, b"".join(server_events(events)))
        return exchange.reply_json(200, whole)

    seen = []
    with contextlib.closing(LoopbackServer(answer)) as server:
        yield server.url, seen


def reply_as_ollama(exchange, body):
    call = {"function": {"name": "look", "arguments": {"at": "it"}}}
    parts = [{"thinking": "Hm."}, {"content": "hel"}, {"content": "lo"}, {"tool_calls": [call]}]
    if body.get("stream") is False:
        parts = [{"thinking": "Hm.", "content": "hello", "tool_calls": [call]}]
    lines = [
        {"model": "m", "message": {"role": "assistant", "content": "", **part}, "done": False}
        for part in parts
    ]
    lines[-1] |= {"done": True, "done_reason": "stop", "prompt_eval_count": 9, "eval_count": 2}
    data = "".join(f"{json.dumps(line)}\n" for line in lines).encode()
    exchange.reply(200, {"content-type": "application/x-ndjson"}, data)


def configured(name, url):
    """The variables, and the lines of `kbench_provider`."""
    return {
        "azure": ({"AZURE_OPENAI_API_KEY": KEY, "AZURE_OPENAI_ENDPOINT": f"{url}/"}, ()),
        "openrouter": ({"OPENROUTER_API_KEY": KEY, "OPENROUTER_BASE_URL": f"{url}/api/v1"}, ()),
        "ollama": ({"OLLAMA_HOST": url.removeprefix("http://")}, ()),
        "my-lab": ({"LAB_PASS": KEY}, (f"My-Lab = {url}/lab, LAB_PASS",)),
    }[name]


@pytest.mark.parametrize(
    ("name", "more", "path"),
    [
        ("azure", {}, "/openai/v1/chat/completions"),
        ("azure", {"AZURE_OPENAI_API": "responses"}, "/openai/v1/responses"),
        (
            "azure",
            {"OPENAI_API_VERSION": "2024-10-21"},
            "/openai/deployments/m/chat/completions?api-version=2024-10-21",
        ),
        ("openrouter", {}, "/api/v1/chat/completions"),
        ("ollama", {}, "/v1/chat/completions"),
        ("my-lab", {}, "/lab/v1/chat/completions"),
    ],
)
def test_our_own_client(tmp_path, name, more, path):
    with stand_in(name) as (url, seen):
        env, providers = configured(name, url)
        access = direct_access(f"{name}/m", Settings(root=tmp_path, env=env | more, providers=providers))
        assert complete(access, [{"role": "user", "content": "Hi."}], timeout_s=60).text == "hello"
    assert seen == [path]


@pytest.mark.parametrize(
    ("model", "variable", "value", "base_url"),
    [
        ("ollama/m", "UNRELATED", "1", "http://127.0.0.1:11434/v1"),
        ("ollama/m", "OLLAMA_HOST", "0.0.0.0", "http://127.0.0.1:11434/v1"),
        ("ollama/m", "OLLAMA_HOST", ":8000", "http://127.0.0.1:8000/v1"),
        ("ollama/m", "OLLAMA_HOST", "box/llm", "http://box:11434/llm/v1"),
        ("ollama/m", "OLLAMA_HOST", "https://box", "https://box/v1"),
        ("openrouter/maker/m", "OPENROUTER_API_KEY", "k", "https://openrouter.ai/api/v1"),
        ("azure/m", "AZURE_API_BASE", "https://a.test/openai/v1/", "https://a.test/openai/v1"),
        (
            "azure/m",
            "AZURE_OPENAI_ENDPOINT",
            "https://a.test/openai/deployments/m",
            "https://a.test/openai/v1",
        ),
        ("azure/m", "AZURE_OPENAI_ENDPOINT", "http://openai", "http://openai/openai/v1"),
        ("local/m", "UNRELATED", "1", "http://box"),
        ("local/m", "LOCAL_BASE_URL", "http://other/v1", "http://other"),
    ],
)
def test_addresses_as_people_write_them(tmp_path, model, variable, value, base_url):
    env = {"AZURE_API_KEY": "k", variable: value}
    settings = Settings(root=tmp_path, env=env, providers=("local=http://box/v1,none,anthropic",))
    assert direct_access(model, settings).base_url == base_url


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lab", "NAME=URL"),
        ("a b=http://h", "NAME=URL"),
        ("lab=http://h,KEY,openai,more", "NAME=URL"),
        ("lab=h", "takes an address"),
        ("lab=http://me:sk-secret@h", "LAB_BASE_URL"),
        ("lab=http://h,sk-secret", "Not the key"),
        ("lab=http://h,,bedrock", "unknown API"),
        ("Azure=http://h", "AZURE_OPENAI_ENDPOINT"),
        ("lab=http://h", "set LAB_API_KEY"),
        ("lap=http://h", "unknown provider.*lap"),
    ],
)
def test_a_bad_declaration(tmp_path, line, message):
    with pytest.raises(UsageError, match=message) as error:
        direct_access("lab/m", Settings(root=tmp_path, providers=(line,)))
    assert "sk-secret" not in str(error.value)


def test_which_variables_an_agent_gets(tmp_path):
    def given(model, **env):
        routes = Routes(Settings(root=tmp_path, env=env), HarnessInfo(name="own"), model)
        return routes.overrides("http://gateway", "token"), routes.warning

    # An agent with OpenRouter's address in its code keeps the key that works there.
    assert given(None, OPENROUTER_API_KEY="k", AZURE_OPENAI_API_KEY="k") == ({}, None)
    alone, _ = given("openrouter/maker/m", OPENROUTER_API_KEY="k")
    assert alone["OPENAI_BASE_URL"] == alone["OPENROUTER_BASE_URL"] == "http://gateway/openrouter/v1"
    both, _ = given("openrouter/maker/m", OPENROUTER_API_KEY="k", OPENAI_API_KEY="k")
    assert both["OPENAI_BASE_URL"] == "http://gateway/openai/v1"
    assert "OPENROUTER_API_KEY" in given("openrouter/maker/m", OPENAI_API_KEY="k")[1]
    assert "--kbench-provider" in given("groq/m")[1]
    assert given("maker/m", OPENAI_API_KEY="k")[1] is None


AGENT = """
import os, sys
import openai

HI = [{"role": "user", "content": "Hi."}]
def chat(client): return client.chat.completions.create(model="m", messages=HI).choices[0].message.content
def responses(client): return client.responses.create(model="m", input="Hi.").output_text
def streamed(client):
    return "".join(c.choices[0].delta.content or "" for c in client.chat.completions.create(model="m", messages=HI, stream=True))
def azure_v1():
    return openai.OpenAI(base_url=os.environ["AZURE_OPENAI_ENDPOINT"] + "/openai/v1/", api_key=os.environ["AZURE_OPENAI_API_KEY"])
def native(stream):
    import ollama
    reply = ollama.Client().chat("m", HI, stream=stream)
    return "".join(part.message.content for part in (reply if stream else [reply]))
print(*eval(sys.argv[1]))
"""  # noqa: E501
CALLS = {
    "azure": [
        "chat(openai.AzureOpenAI())",
        "streamed(openai.AzureOpenAI(azure_deployment='m'))",
        "responses(openai.AzureOpenAI())",
        "chat(azure_v1())",
        "responses(azure_v1())",
    ],
    "openrouter": [
        "chat(openai.OpenAI(base_url=os.environ['OPENROUTER_BASE_URL'], api_key=os.environ['OPENROUTER_API_KEY']))",
        "streamed(openai.OpenAI())",
    ],
    "ollama": [
        "chat(openai.OpenAI(base_url=os.environ['OLLAMA_HOST'] + '/v1', api_key='ollama'))",
        "native(stream=True)",
        "native(stream=False)",
    ],
    "my-lab": ["chat(openai.OpenAI(base_url=os.environ['MY_LAB_BASE_URL'], api_key=os.environ['LAB_PASS']))"],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RULES)
def test_a_runner_on_the_official_clients_is_traced_judged_and_replayed(project, name):
    calls = CALLS[name]
    project.write("agent/agent.py", AGENT)
    project.write("agent/runner.sh", f'{sys.executable} "$(dirname "$0")/agent.py" "$PROBLEM_STATEMENT"')
    content = {
        "id": "a",
        "input": f"[{', '.join(calls)}]",
        "criteria": "Polite.",
        "checks": [says(" ".join(["hello"] * len(calls)))],
    }
    project.write("evals/scenarios/a.yaml", json.dumps(content))
    options = [*RUN, "--kbench-harness=./agent", "--kbench-sandbox=local", f"--kbench-model={name}/m"]
    options.append(f"--kbench-option=judge.model={name}/m")
    version = {"OPENAI_API_VERSION": "2024-10-21"}
    with stand_in(name) as (url, seen):
        env, providers = configured(name, url)
        project.write("pytest.ini", f"[pytest]\nkbench_provider = {''.join(providers)}\n")
        done = project.pytest(*options, "--kbench-record=recording", env=env | version | QUICK_RETRIES)
    result = project.results()["a"]
    assert (result["status"], result["judge"]["verdict"]) == ("ok", "pass"), done
    assert (result["modelCalls"], result["usage"]["inputTokens"], len(seen)) == (
        len(calls),
        9 * len(calls),
        len(calls) + 1,
    )
    replies = [event for event in trace_of(project, result) if event["type"] == "model_call"]
    assert {event["message"] for event in replies} == {"hello"}
    if name == "ollama":
        assert (result["toolCalls"], replies[1]["extra"]["reasoning"]) == ({"look": 2}, "Hm.")
    assert KEY not in everything_in(project.path)
    done = project.pytest(*options, "--kbench-replay=recording", "--kbench-run-dir=again", env=version)
    assert project.statuses("again") == {"a": "ok"}, done


SIMULATED = """
from pytest_kbench.providers.client import complete

class Simulated(Toy):
    def run(self, trial):
        access = trial.helper_model("simulator", os.environ["SIMULATOR"])
        assert complete(access, [{"role": "user", "content": "Hi."}], timeout_s=60).text == "hello"
        return super().run(trial)

Toy = Simulated
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", RULES)
def test_builtin_and_a_simulator(project, name):
    options = [
        *toy_project(project, ["a"], SIMULATED),
        "--kbench-harness=builtin",
        f"--kbench-model={name}/m",
    ]
    simulator = {"SIMULATOR": f"{name}/m"}
    with stand_in(name) as (url, seen):
        env, providers = configured(name, url)
        options += [f"--kbench-provider={line}" for line in providers]
        env |= {"OPENAI_API_VERSION": "2024-10-21"} | simulator | QUICK_RETRIES
        done = project.pytest(*options, "--kbench-run-dir=run", "--kbench-record=recording", env=env)
    result = project.results()["a"]
    assert (result.get("finalText"), result.get("modelCalls"), len(seen)) == ("hello", 1, 2), done
    done = project.pytest(*options, "--kbench-run-dir=again", "--kbench-replay=recording", env=simulator)
    assert project.results("again")["a"].get("finalText") == "hello", done


@pytest.mark.slow
def test_a_model_with_no_key_is_pointed_out(project):
    scenario(project, "a", ["echo"], says("hi"), input="hi")
    done = project.pytest(*RUN, "--kbench-model=openrouter/maker/m")
    assert "kbench warning: openrouter/maker/m has no key: set OPENROUTER_API_KEY" in done.out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ollama", "my-lab"])
def test_doctor_calls_the_projects_model(project, name):
    with stand_in(name) as (url, seen):
        env, providers = configured(name, url)
        project.write(
            "pytest.ini", f"[pytest]\nkbench_model = {name}/m\nkbench_provider = {''.join(providers)}\n"
        )
        done = project.kbench("doctor", env=env)
    assert len(seen) == 1 and "answered and traced" in done.out, done
