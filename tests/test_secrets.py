"""What counts as a secret, and what masking may change."""

import json

import pytest

from pytest_kbench.providers.access import provider_variables
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.settings import Settings
from pytest_kbench.runs.trial_files import TrialFolder
from pytest_kbench.system.secrets import Redactor, secrets_in, without_password

LOW = "madeup1234567890"
MIXED = "Xk3mQ9vT2bNw7LpR5sYd8Hc4"


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("DATABASE_URL", f"postgres://shop:{LOW}@db/shop", LOW),
        ("DATABASE_URL", "postgres://shop:made%40up%2F123@db/shop", "made@up/123"),
        ("MIRRORS", f"https://a:first-pass@one,https://b:{LOW}@two", LOW),
        ("SERVICE_KEY", f"redis://:{LOW}@cache", LOW),
        ("SENTRY_DSN", f"https://{LOW}@errors.example/7", LOW),
        ("SEARCH", f"https://search.example/v1?q=x&api_key={LOW}&n=1", LOW),
        ("BLOB", f"https://files.example/a?sv=2024&sig={LOW}", LOW),
        ("HOOK", f"https://chat.example/services/T01/B02/{MIXED}", MIXED),
        ("DB", "Server=db;User Id=sa;Password=made!up#pass;", "made!up#pass"),
        ("HEADERS", f"a=b,Authorization=Bearer {LOW}", LOW),
        ("ARGS", f"--verbose --token={LOW}", LOW),
        ("LOGIN", json.dumps({"user": {"refreshToken": LOW}}), LOW),
        ("LOGIN", json.dumps([json.dumps({"url": f"amqp://u:{LOW}@q"})]), LOW),
        ("LOGIN", str({"password": LOW}), LOW),
        ("AGENT_AUTH_JSON", json.dumps({"access": LOW}), LOW),
        ("SECRET_KEY_BASE", LOW, LOW),
        ("DB_PASS", "made-up-pass-phrase", "made-up-pass-phrase"),
        ("ANYTHING", MIXED, MIXED),
        ("ANYTHING", f"use ghp_{LOW} here", f"ghp_{LOW}"),
    ],
)
def test_a_secret_is_found_inside_a_value(name, value, secret):
    redactor = Redactor()
    redactor.add_environment({name: value})
    assert redactor.for_work().text(f"got {secret}.") == "got [redacted]."


def test_ordinary_variables_hold_no_secret():
    variables = {
        "GITHUB_SHA": "9d5b9e1f0c3a4b7d8e2f6a1c5b9d3e7f0a4c8b2d",
        "RUN": "3f2b8c1e-7a4d-4e9b-b6c2-1d5e8f0a3b7c",
        "MODEL": "meta-llama/Meta-Llama-3-70B-Instruct-Turbo",
        "PATH": "/opt/hf_transfer_env/bin:/usr/bin",
        "PWD": "/srv/project2024",
        "SSH_AUTH_SOCK": f"/tmp/ssh-{MIXED}/agent.1",
        "AUTH_DOMAIN": "dev-123456.login.example",
        "MAX_TOKENS": "100000000",
        "REMOTE": "ssh://deployment@code.example/a.git?ref=release-2024",
        "AGENT_AUTH_JSON": '{"plan": "enterprise", "expires": "2026-01-02T03:04:05Z"}',
        "DEEP": "[" * 100_000,
    }
    assert list(secrets_in(variables)) == []


def test_a_url_is_shown_without_its_keys():
    assert without_password(f"https://u:pw@h/v1?key={LOW}") == "https://u:[redacted]@h/v1?key=[redacted]"


def test_an_everyday_password_is_masked_in_logs_but_not_in_work(tmp_path):
    redactor = Redactor()
    redactor.add_environment({"POSTGRES_PASSWORD": "postgres", "API_KEY": LOW})
    files = TrialFolder(tmp_path, tmp_path / "trial", redactor)
    assert files.write("log", "as postgres", kind="stderr").read_text() == "as [redacted]"
    assert files.write("a.diff", "+import postgres", kind="patch").read_text() == "+import postgres"
    assert not files.patch_masked
    assert files.write("b.diff", f"+postgres {LOW}", kind="patch").read_text() == "+postgres [redacted]"
    assert files.patch_masked


def test_a_trial_is_flagged_where_masking_changed_what_its_test_read(project):
    project.write(".env", f"DB=postgres://shop:{LOW}@db\nPOSTGRES_PASSWORD=postgres\n")
    project.write("bot.py", "def agent(text):\n    open('note', 'w').write(text)\n    return text[:20]")
    project.write(
        "test_it.py",
        f"""
        def test_word(kbench_harness):
            outcome = kbench_harness.run("use postgres")
            assert outcome.text == outcome.files["note"] == "use postgres"
        def test_answer(kbench_harness):
            assert kbench_harness.run("{LOW}").text == "[redacted]"
        def test_file(kbench_harness):
            assert kbench_harness.run("." * 20 + "{LOW}").files["note"].endswith("[redacted]")
        """,
    )
    done = project.pytest("--kbench-harness=bot:agent", "--kbench-run-dir=run")
    assert done.code == 0, done
    found = {
        id.rpartition("_")[2]: (result["finalText"][:12], [flag["kind"] for flag in result["integrity"]])
        for id, result in project.results().items()
    }
    assert found == {
        "word": ("use postgres", []),
        "answer": ("[redacted]", ["secret_masked"]),
        "file": ("." * 12, ["secret_masked"]),
    }


def test_a_nul_in_dotenv_is_refused(tmp_path):
    (tmp_path / ".env").write_text("A=1\nB=x\0y\n")
    with pytest.raises(UsageError, match=r"\.env:2: .* NUL"):
        provider_variables(Settings(root=tmp_path))
