"""The manual is run and checked. test_packaging.py does the tutorials and the types, on an installed wheel."""

import re
import shutil

import pytest

import pytest_kbench
from pytest_kbench import Shell
from pytest_kbench.plugin import OPTIONS
from tests.support.manual import PAGES, TUTORIALS, blocks, follow
from tests.support.outside import REPOSITORY

FLAGS = {f"--kbench-{name.replace('_', '-')}" for name in OPTIONS}
WITH_COMMANDS = [
    page for page, text in PAGES.items() if "\n$ " in text and page not in ("README.md", *TUTORIALS)
]


def shell(project, env=None):
    return lambda command: project.run(shutil.which("bash"), "-c", command, env=env)


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_COMMANDS)
def test_commands_run(project, page):
    follow(page, project, shell(project))


@pytest.mark.slow
def test_the_readmes_example(project, kbench_scripted_model, bwrap):
    def script(request):
        if not request.tools:
            return '{"verdict": "pass"}'
        return "Your refund is 25 USD." if request.turn else Shell("echo $((30 - 5)) > refund.txt")

    follow("README.md", project, shell(project, kbench_scripted_model(script).env("openai")))


def test_the_readme_leads_to_every_page():
    assert [page for page in PAGES if f"]({page})" not in PAGES["README.md"]] == ["README.md"]


def test_every_option_and_command_that_is_named_exists(project):
    reference = project.kbench("--help").out
    for page, text in PAGES.items():
        assert set(re.findall(r"--kbench-[a-z][a-z-]*[a-z]", text)) <= FLAGS, page
        for line in (line for block in blocks(text, "(?:sh|console)") for line in block.splitlines()):
            if called := re.match(r"(?:\$ )?kbench ([a-z]+)(.*?)(?: -- |#|$)", line):
                for word in (f"kbench {called[1]}", *re.findall(r" (--[a-z-]+)", called[2])):
                    assert word in reference, f"{page}: {line}"


def test_the_generated_tables_are_current(project):
    done = project.run("python", REPOSITORY / "scripts/write-reference", "--check")
    assert done.code == 0, done


def test_the_reference_lists_the_public_surface():
    reference = PAGES["docs/reference.md"]
    assert [flag for flag in FLAGS if not re.search(f"`{flag}[=`]", reference)] == []
    listed = reference.partition("These are imported from")[2]
    named = set(re.findall(r"`(\w+)`", listed))
    assert set(pytest_kbench.__all__) <= named
    assert {name for name in named if name[0].isupper()} <= set(pytest_kbench.__all__)


@pytest.mark.parametrize("page", [*PAGES, "CONTRIBUTING.md", "examples/README.md"])
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", (REPOSITORY / page).read_text()
    ):
        file = (REPOSITORY / page).parent / target if target else REPOSITORY / page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                target
            )
