"""An agent whose client was made before its trial."""

import asyncio
import builtins
import json
import os
import urllib.request
from types import SimpleNamespace

import aiohttp
import httpx
import httpx2
import pytest
import requests

from pytest_kbench import ScriptedModel
from pytest_kbench.engine.stand_in_keys import StandInKeys
from pytest_kbench.gateway.rerouting import Rerouting
from pytest_kbench.gateway.routes import Routes
from pytest_kbench.providers.access import stand_in_variables
from pytest_kbench.providers.loopback import LoopbackServer
from pytest_kbench.records.harness import HarnessInfo
from pytest_kbench.records.settings import Settings
from tests.support.gateway import endings, everything_in
from tests.support.starting import bare_machine, loopback_only

KEY = "sk-the-real-key"


def with_httpx(library):
    return lambda url, headers: library.Client(verify=False).post(url, json={"a": 1}, headers=headers).json()


def with_async_httpx(library):
    async def post(url, headers):
        async with library.AsyncClient(verify=False, headers=headers) as client:
            return (await client.post(url, json={"a": 1})).json()

    return lambda *args: asyncio.run(post(*args))


def with_aiohttp(url, headers):
    async def post():
        async with (
            aiohttp.ClientSession(headers=headers) as session,
            session.post(url, json={"a": 1}) as reply,
        ):
            return await reply.json()

    return asyncio.run(post())


def with_urllib(url, headers):
    with urllib.request.urlopen(urllib.request.Request(url, b'{"a": 1}', headers)) as reply:
        return json.load(reply)


CLIENTS = {
    "httpx": with_httpx(httpx),
    "httpx2": with_httpx(httpx2),
    "async httpx": with_async_httpx(httpx),
    "async httpx2": with_async_httpx(httpx2),
    "requests": lambda url, headers: requests.post(url, json={"a": 1}, headers=headers).json(),
    "urllib": with_urllib,
    "aiohttp": with_aiohttp,
}


@pytest.fixture
def servers(tmp_path):
    def echo(name):
        return LoopbackServer(lambda e: e.reply_json(200, [name, e.path, e.keys()[0], json.loads(e.body)]))

    provider, gateway, flags = echo("provider"), echo("gateway"), []
    env = {"OPENAI_BASE_URL": f"{provider.url}/v1", "ANTHROPIC_BASE_URL": provider.url}
    env |= {"OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": KEY}
    routes = Routes(Settings(root=tmp_path, env=env), HarnessInfo(name="f", on_host=True), None)
    rerouting = Rerouting(routes, gateway.url, "token", lambda kind, _: flags.append(kind))
    yield SimpleNamespace(url=provider.url, in_force=rerouting.in_force, flags=flags)
    provider.close()
    gateway.close()


@pytest.mark.parametrize("post", CLIENTS.values(), ids=CLIENTS)
def test_each_library_is_rerouted_only_while_the_agent_works(servers, post):
    call = f"{servers.url}/v1/chat/completions?x=1", {"Authorization": f"Bearer {KEY}"}
    with servers.in_force():
        assert post(*call) == ["gateway", "/openai/v1/chat/completions?x=1", "token", {"a": 1}]
    assert post(*call) == ["provider", "/v1/chat/completions?x=1", KEY, {"a": 1}]


@pytest.mark.parametrize(
    ("path", "key", "goes_to", "flags"),
    [
        ("/v1/messages", KEY, ["gateway", "/anthropic/v1/messages"], []),
        ("/v1/responses", KEY, ["gateway", "/openai/v1/responses"], []),
        ("/v1/embeddings", KEY, ["gateway", "/openai/v1/embeddings"], []),
        ("/v1/traces/ingest", KEY, ["provider", "/v1/traces/ingest"], []),
        ("/orders", "a-tools-key", ["provider", "/orders"], []),
        ("/v1/responses", "another-account", ["provider", "/v1/responses"], ["gateway_bypassed"]),
    ],
)
def test_which_requests_are_model_calls(servers, path, key, goes_to, flags):
    with servers.in_force():
        assert CLIENTS["httpx"](servers.url + path, {"x-api-key": key})[:2] == goes_to
    assert servers.flags == flags


@pytest.mark.parametrize(
    ("source", "sees", "left"),
    [
        ("import os\nseen = os.getenv('OPENAI_API_KEY')", None, None),
        ("import os\nseen = os.environ['OPENAI_API_KEY']", "sk-kbench-replay", None),
        ("import os\nseen = os.environ.setdefault('OPENAI_API_KEY', 'test')", "test", "test"),
        (
            "import os, needy\nseen = needy.key, 'OPENAI_API_KEY' in os.environ",
            ("sk-kbench-replay", False),
            None,
        ),
    ],
)
def test_who_sees_a_stand_in_key(pytester, source, sees, left):
    pytester.makefile(".txt", providers="openai")
    pytester.makepyfile(needy="import os\nkey = os.getenv('OPENAI_API_KEY')", own_file=source)
    pytester.syspathinsert()
    given = SimpleNamespace(kbench_replay=".", kbench_provider=None)
    here = SimpleNamespace(dir=pytester.path)
    config = SimpleNamespace(
        known_args_namespace=given, rootpath=here.dir, invocation_params=here, getini={}.get
    )
    original = builtins.__import__

    with StandInKeys(config).importing():
        seen = __import__("own_file").seen

    assert (seen, os.environ.pop("OPENAI_API_KEY", None)) == (sees, left)
    assert builtins.__import__ is original and not [name for name in os.environ if name.startswith("OPENAI_")]


BOT = """
    import os, httpx

    key = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    client = httpx.Client(base_url=os.environ["OPENAI_BASE_URL"], headers=key, verify=False)

    def agent(text):
        body = {"model": "gpt-4o", "messages": [{"role": "user", "content": text}]}
        for _ in text.split():
            reply = client.post("/chat/completions", json=body)
        return reply.raise_for_status().json()["choices"][0]["message"]["content"]
"""
TESTS = """
    import os, pytest
    from bot import agent

    KEY = os.getenv("OPENAI_API_KEY")

    @pytest.mark.skipif(not KEY, reason="no key")
    @pytest.mark.parametrize("text", ["before", "after"])
    def test_ordinary(text):
        assert agent(text) == "Hi." and KEY == "sk-scripted-model-key"

    def test_environment():
        assert os.getenv("OPENAI_API_KEY") == KEY

    def test_trial(kbench_harness):
        outcome = kbench_harness.run("two calls")
        assert (outcome.text, outcome.usage.input_tokens) == ("Hi.", 2000)
"""
ORDER = ["test_ordinary[before]", "test_trial", "test_ordinary[after]", "test_environment"]


@pytest.fixture
def bot(project):
    bare_machine(project)
    project.write("bot.py", BOT)
    project.write("test_bot.py", TESTS)
    project.write(
        "conftest.py", "import bot, pytest\n@pytest.fixture\ndef kbench_harness(): return bot.agent"
    )
    return [f"test_bot.py::{name}" for name in ORDER]


@pytest.mark.slow
def test_it_is_traced_capped_and_replayed_beside_ordinary_tests(project, bot, kbench_scripted_model):
    model = kbench_scripted_model(["Hi."])
    for options in ([], ["--kbench-record=tape"]):
        done = project.pytest(*bot, *options, env=model.env("openai"))
        assert done.code == 0 and "4 passed" in done.out
    assert len(model.requests) == 8 and model.key not in everything_in(project.path / "tape")

    for options in (["--kbench-replay=tape"], ["-o", "kbench_replay=tape", "-n2"]):
        done = project.pytest(*bot, *options)
        assert done.code == 0 and "2 passed, 2 skipped" in done.out

    done = project.pytest(*bot, "--kbench-replay=tape", env=model.env("openai"))
    assert "4 passed" in done.out and len(model.requests) == 10  # the ordinary tests' own

    options = ["--kbench-max-trial-cost=0.001", "--kbench-run-dir=run"]
    done = project.pytest(*bot, *options, env=model.env("openai"))
    assert list(endings(project).values()) == [("agent_error", "cost_cap")] and "3 passed" in done.out


@pytest.mark.slow
def test_ordinary_tests_can_use_a_module_that_the_option_imported(project, bot, kbench_scripted_model):
    (project.path / "conftest.py").unlink()
    model = kbench_scripted_model(["Hi."])
    options = [*bot, "--kbench-harness=bot:agent", "--kbench-attempts=2"]

    done = project.pytest(*options, "--kbench-record=tape", env=model.env("openai"))
    assert "5 passed" in done.out and "before" not in everything_in(project.path / "tape")
    done = project.pytest(*options, "--kbench-replay=tape", "--kbench-concurrency=2", env=model.env("openai"))
    assert "5 passed" in done.out and len(model.requests) == 8


def test_a_replay_turns_off_the_agents_sdks_export_and_leaves_a_real_key_alone(tmp_path):
    (tmp_path / "providers.txt").write_text("openai")
    settings = Settings(root=tmp_path, replay=tmp_path, env={"OPENAI_API_KEY": KEY})
    assert stand_in_variables(settings) == {"OPENAI_AGENTS_DISABLE_TRACING": "1"}


SDK_CLIENTS = """
    import anthropic, openai, pytest
    from google import genai

    HELLO = [{"role": "user", "content": "Hello"}]
    claude, gemini = anthropic.Anthropic(), genai.Client()
    azure = openai.AzureOpenAI(api_version="2024-10-21")

    def on_anthropic(text):
        return claude.messages.create(model="m", max_tokens=9, messages=HELLO).content[0].text

    async def on_gemini(text):
        return (await gemini.aio.models.generate_content(model="m", contents=text)).text

    def on_azure(text):
        return azure.chat.completions.create(model="m", messages=HELLO).choices[0].message.content

    @pytest.mark.parametrize("kbench_harness", [on_anthropic, on_gemini, on_azure], indirect=True)
    def test_it(kbench_harness):
        outcome = kbench_harness.run("Hello")
        assert (outcome.text, outcome.usage.input_tokens) == ("Hi.", 1000)
"""


@pytest.mark.slow
def test_the_other_providers_own_clients(project):
    bare_machine(project)
    project.write("test_it.py", SDK_CLIENTS)
    with loopback_only(), ScriptedModel(["Hi."]) as model:
        done = project.pytest("--kbench-record=tape", env=model.env("anthropic", "gemini", "azure"))
        assert "3 passed" in done.out
        done = project.pytest("--kbench-replay=tape")
    assert "3 passed" in done.out and len(model.requests) == 3
