"""The skills, and the pages about the commands, name only what exists."""

import json
import re
import shlex
import shutil
import subprocess

import click
import pytest
import yaml

import pytest_kbench
from pytest_kbench.checks.registry import BUILT_IN
from pytest_kbench.checks.rubric import read_labels, read_rubric
from pytest_kbench.cli.main import kbench
from pytest_kbench.plugin import OPTIONS
from pytest_kbench.providers.scripted import ScriptedModel
from tests.support.agent_clis import CLI_BIN, use_real_clis
from tests.support.outside import REPOSITORY

SKILLS = sorted(REPOSITORY.glob("skills/*/SKILL.md"))
PAGES = [
    *SKILLS,
    *(REPOSITORY / name for name in ("docs/cli.md", "docs/judges.md", "docs/mcp.md", "examples/README.md")),
]


def unknown_in(line):
    """The words of a `kbench` line that are no command or flag."""
    words, command = shlex.split(line.partition(" -- ")[0], comments=True)[1:], kbench
    context = click.Context(kbench)
    while words and isinstance(command, click.Group) and words[0] in command.list_commands(context):
        command = command.get_command(context, words.pop(0))
    flags = {flag for param in command.get_params(context) for flag in param.opts}
    if command is kbench:
        return [word for word in words if word not in flags]
    return [word for word in words if word.startswith("-") and word.partition("=")[0] not in flags]


def test_a_wrong_command_or_flag_would_be_seen():
    assert unknown_in("kbench evaluate") == ["evaluate"]
    assert unknown_in("kbench judge validate x --model=a --count=1 -- -x") == ["--count=1"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")
def test_every_command_and_flag_exists(page):
    text = page.read_text()
    lines = re.findall(r"(?m)(?:^|(?<=`))kbench [^`\n]+", text)
    options = re.findall(r"--kbench-([a-z-]+)", text)
    assert lines or options
    assert {line: unknown for line in lines if (unknown := unknown_in(line))} == {}
    assert {option.replace("-", "_") for option in options} <= OPTIONS.keys()


def test_each_skill_is_described_and_reached_from_the_first():
    entry = (REPOSITORY / "skills/evaluate-agent/SKILL.md").read_text()
    for file in SKILLS:
        head = yaml.safe_load(file.read_text().split("---\n")[1])
        assert head["name"] == file.parent.name and head["name"] in entry
        assert 0 < len(head["description"]) <= 1024


def test_the_yaml_and_the_checks_in_the_skills_are_valid(project):
    def blocks(skill):
        return re.findall(
            r"```yaml\n(.*?)```", (REPOSITORY / "skills" / skill / "SKILL.md").read_text(), re.S
        )

    rubric, labels = blocks("write-judges")
    assert read_rubric(project.write("judge.yaml", rubric)).examples
    assert len(read_labels(project.write("labels.yaml", labels))) == 2
    for number, block in enumerate(blocks("write-scenarios")):
        project.write(f"evals/scenarios/{number}.yaml", block)
    project.write("evals/scenarios/tickets.csv", "ticket,priority\nAll is down.,P1\n")
    idle = project.kbench("eval", "--", "--kbench-harness=nop", "--kbench-run-dir=run")
    assert (idle.code, project.statuses()) == (
        1,
        dict.fromkeys(["refund-too-late", "triage-1", "refund-chat"], "unresolved"),
    )

    table = (REPOSITORY / "skills/write-scenarios/SKILL.md").read_text()
    named = set()
    for checks, params in re.findall(r"(?m)^\|[^|]+\| (`[^|]+)\|([^|]*)\|$", table):
        named |= (types := set(re.findall(r"`(\w+)`", checks)))
        assert set(re.findall(r"`(\w+)`", params)) <= {
            key for t in types for key in BUILT_IN[t].schema["properties"]
        }
    assert named == BUILT_IN.keys()


def test_claude_code_installs_the_plugin(project):
    home = use_real_clis(project)
    for folder in (".claude-plugin", "skills"):
        shutil.copytree(REPOSITORY / folder, project.path / folder)
    assert (
        json.loads((project.path / ".claude-plugin/plugin.json").read_text())["version"]
        == pytest_kbench.__version__
    )
    with ScriptedModel([]) as model:
        env = project.env | model.env("anthropic") | {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
        for words in (
            "validate .claude-plugin/plugin.json",
            "marketplace add ./",
            "install kbench@pytest-kbench",
        ):
            argv = [CLI_BIN / "claude", "plugin", *words.split()]
            done = subprocess.run(
                argv, cwd=project.path, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=200
            )
            assert done.returncode == 0, done
    assert json.loads((home / ".claude/settings.json").read_text())["enabledPlugins"] == {
        "kbench@pytest-kbench": True
    }
