"""What is refused before any trial."""

import pytest

from pytest_kbench.gateway.routes import check_requirements
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.harness import HarnessInfo
from pytest_kbench.records.settings import Settings
from tests.support.gateway import script_project
from tests.support.toy import started, toy_project

BUILTIN = HarnessInfo(name="builtin", uses_model="always")
CLI = HarnessInfo(name="cli", uses_model="always", provider="anthropic", own_login=True)
ADAPTER = HarnessInfo(name="adapter")
KEY = {"ANTHROPIC_API_KEY": "the-key"}
CLAUDE = "anthropic/claude-sonnet-4-6"


@pytest.mark.parametrize(
    ("harness", "model", "isolation", "variables", "settings", "message"),
    [
        (BUILTIN, None, "none", KEY, {}, "needs a model"),
        (CLI, CLAUDE, "namespace", {}, {}, "set ANTHROPIC_API_KEY.*inherit"),
        (CLI, CLAUDE, "none", {}, {}, None),
        (CLI, CLAUDE, "namespace", {}, {"config_mode": "inherit", "max_cost_usd": 1}, None),
        (CLI, CLAUDE, "namespace", {}, {"config_mode": "inherit", "network": "model"}, "network=model needs"),
        (CLI, CLAUDE, "namespace", KEY, {"network": "none"}, "cannot reach its model"),
        (BUILTIN, CLAUDE, "namespace", KEY, {"network": "none"}, None),
        (CLI, "claude-sonnet-4-6", "namespace", KEY, {}, None),
        (CLI, "openai/gpt-4o", "namespace", KEY, {}, "speaks only anthropic's API"),
        (CLI, "glm/glm-5", "namespace", KEY, {"base_url": "https://host/anthropic"}, None),
        (ADAPTER, "its/own-name", "namespace", {"MINIMAX_API_KEY": "the-key", **KEY}, {}, None),
        (ADAPTER, CLAUDE, "none", KEY, {"api_key_env": "UNSET_KEY"}, "UNSET_KEY is not set"),
        (ADAPTER, None, "none", {}, {"max_trial_cost_usd": 1}, "no provider has a key"),
        (BUILTIN, "anthropic/mine", "none", KEY, {"max_cost_usd": 1}, "price.mine="),
        (BUILTIN, CLAUDE, "remote", KEY, {"max_trial_cost_usd": 1}, None),
        (ADAPTER, CLAUDE, "remote", KEY, {"max_cost_usd": 1}, "cloud sandbox cannot reach"),
        (CLI, CLAUDE, "remote", KEY, {}, "--kbench-env ANTHROPIC_API_KEY"),
        (CLI, CLAUDE, "remote", {}, {"env": KEY}, None),
        (BUILTIN, CLAUDE, "none", KEY, {"max_cost_usd": 1, "options": {"gateway.enabled": "no"}}, "is false"),
    ],
)
def test_what_a_run_needs(
    tmp_path, monkeypatch, kbench_cache, harness, model, isolation, variables, settings, message
):
    for name, value in {**variables, "KBENCH_CACHE_DIR": str(kbench_cache)}.items():
        monkeypatch.setenv(name, value)
    try:
        check_requirements(Settings(root=tmp_path, **settings), harness, model, isolation, ())
        refusal = None
    except UsageError as error:
        refusal = error
    if message is None:
        assert refusal is None
    else:
        assert pytest.RaisesExc(UsageError, match=message).matches(refusal), refusal


def test_a_missing_key_is_one_message_and_no_trial(project):
    options = [*toy_project(project, ["a", "b"]), "--kbench-harness=builtin", "--kbench-model=gemini/m"]
    done = project.pytest(*options)
    assert (done.code, done.text.count("GEMINI_API_KEY"), started(project)) == (4, 1, []), done


def test_a_replay_needs_a_recording(project):
    done = project.pytest(*script_project(project, "", ["a"]), "--kbench-replay=nowhere")
    assert done.code == 4 and "nowhere is no recording" in done.text, done


@pytest.mark.slow
def test_an_agent_in_this_process_may_keep_its_client(project, kbench_scripted_model):
    project.write(
        "test_agent.py",
        """
        import functools, os, httpx, pytest

        @functools.cache
        def client():
            key = {"authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
            return httpx.Client(base_url=os.environ["OPENAI_BASE_URL"], headers=key, timeout=60)

        def agent(instruction):
            body = {"model": "gpt-4o", "messages": [{"role": "user", "content": instruction}]}
            return client().post("/chat/completions", json=body).raise_for_status().text

        @pytest.fixture
        def kbench_harness():
            return agent

        @pytest.mark.parametrize("number", range(2))
        def test_it(kbench_harness, number):
            assert kbench_harness.run("hi").usage.input_tokens == 1000

        def test_with_a_model_of_its_own(kbench_harness, kbench_scripted_model, monkeypatch):
            for name, value in kbench_scripted_model(["its own"]).env().items():
                monkeypatch.setenv(name, value)
            assert "its own" in kbench_harness.run("hi").text
        """,
    )
    done = project.pytest(env=kbench_scripted_model(["fine"]).env())
    assert done.code == 0 and "3 passed" in done.text, done
