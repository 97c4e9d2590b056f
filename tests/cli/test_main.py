import json
import os
import re

import pytest

from pytest_kbench import Settings, UsageError
from pytest_kbench.checks.judge import judge_model
from pytest_kbench.cli.main import COMMANDS
from pytest_kbench.providers.retries import Retries


def test_the_help_is_the_whole_reference(project):
    whole, one = project.kbench(), project.kbench("help", "adapter", "init")
    assert (whole.code, one.code) == (0, 0)
    assert whole.out == project.kbench("--help").out
    for part in (
        "--sae-poll-interval-ms",
        "--all-proxy",
        "KBENCH_CLI_COMMAND",
        "TAU_ENV",
        "kbench compare",
        one.out,
    ):
        assert part.strip() in whole.out
    assert "--all-proxy" not in one.out


def test_the_help_opens_with_one_screen_and_has_the_tables(project):
    first, *rest = project.kbench("--help").out.split("\n\n\n")
    lines = first.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    assert set(COMMANDS) <= set(re.findall(r"\w+", first))
    for table, part in zip(rest, ("claude-code", "OPENAI_API_KEY", "1800", "130"), strict=False):
        assert part in table


@pytest.mark.parametrize("prefix", ["KBENCH", "KODE_BENCH"])
def test_a_variable_has_our_name_and_its_older_one(prefix):
    assert (
        Retries.from_variables(
            {"KODE_BENCH_RETRY_MAX_ATTEMPTS": "5", f"{prefix}_RETRY_MAX_ATTEMPTS": "3"}
        ).attempts
        == 3
    )
    with pytest.raises(UsageError, match=f"^{prefix}_RETRY_MAX_ATTEMPTS takes"):
        Retries.from_variables({f"{prefix}_RETRY_MAX_ATTEMPTS": "often"})
    names = {"KENSA_JUDGE_MODEL": "older", "KBENCH_JUDGE_MODEL": "ours" if prefix == "KBENCH" else ""}
    assert judge_model(Settings(env=names)) == f"openai/{names['KBENCH_JUDGE_MODEL'] or 'older'}"


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [(["benchmrak"], "'benchmark'"), (["harness", "lsit"], "'list'"), (["run", "--modle"], "--model")],
)
def test_a_typo_gets_a_suggestion(project, arguments, meant):
    done = project.kbench(*arguments)
    assert (done.code, done.out) == (1, "") and meant in done.err.partition("Did you mean")[2], done


@pytest.mark.parametrize(
    "command", ["--help", "benchmark run --benchmark tau --dataset sample --harness nop -- --kbench-limit=1"]
)
def test_a_closed_pipe_gives_no_traceback(project, command):
    reader, writer = os.pipe()
    os.close(reader)
    with project.start("kbench", *command.split(), stdout=writer) as process:
        os.close(writer)
        assert process.communicate(timeout=120)[1].decode() == ""


def test_the_lists(project):
    assert project.kbench("benchmark", "list").out == "swe\ntb2\ntau\nsae\ntau2\n"
    assert [line.split("\t")[:-1] for line in project.kbench("harness", "list").out.splitlines()[:5]] == [
        ["kode-agent-sdk", "sdk", "swe,tb2,tau,sae"],
        ["codex", "cli", "swe,tb2"],
        ["claude-code", "cli", "swe,tb2"],
        ["gemini-cli", "cli", "swe,tb2"],
        ["custom-adapter", "workflow", "swe,tb2,tau,sae"],
    ]
    profiles = dict(line.split("\t") for line in project.kbench("adapter", "profiles").out.splitlines())
    assert (
        " ".join(profiles)
        == "generic cli-harness codex claude-code gemini-cli langchain-runner kode-agent-sdk"
    )


def test_harness_probe(project):
    missing = project.kbench("harness", "probe", "--harness", "codex", env={"PATH": str(project.path)})
    report = json.loads(missing.out)
    assert (missing.code, report["probe"]["ok"], report["probe"]["command"]) == (0, False, "codex")
    able = [key for key, value in report["descriptor"]["capabilities"].items() if value is True]
    assert able == ["machineReadableStdout", "supportsPatchOutput", "supportsToolCallTrace"]

    probe = json.loads(project.kbench("harness", "probe", "--harness", "custom-adapter").out)["probe"]
    assert probe["ok"] and [check["id"] for check in probe["checks"]] == ["manifest-required", "protocol"]


def test_harness_validate(project):
    def validate(harness):
        done = project.kbench("harness", "validate", "--harness", harness, "--benchmark", "tau")
        found = done.out and json.loads(done.out)["validation"]
        return done.code, found and (found["requiredRunMode"], len(found["errors"]), len(found["warnings"]))

    assert validate("kode-agent-sdk") == (0, ("session", 0, 1))
    assert validate("codex") == (2, ("session", 2, 0))
    assert validate("nobody") == (1, "")
