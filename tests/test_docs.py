"""The manual is run: each `$` line of a console block, after the files that the page's Python blocks name."""

import re
import shutil

import pytest

import pytest_kbench
from pytest_kbench import Shell
from pytest_kbench.plugin import OPTIONS
from tests.support.outside import REPOSITORY

PAGES = {
    str(page.relative_to(REPOSITORY)): page.read_text()
    for page in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
}
FLAGS = {f"--kbench-{name.replace('_', '-')}" for name in OPTIONS}


def blocks(text, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


def commands(text):
    return [
        line[2:] for block in blocks(text, "console") for line in block.splitlines() if line.startswith("$ ")
    ]


def write_files(project, text):
    for block in blocks(text, "python"):
        if named := re.match(r"# (\w+\.py)\n", block):
            project.write(named[1], block)


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if commands(text)])
def test_commands_run(project, page):
    write_files(project, PAGES[page])
    for command in commands(PAGES[page]):
        done = project.run(shutil.which("bash"), "-c", command)
        assert done.code == 0, command


def test_the_readmes_python_example(project, kbench_scripted_model, bwrap):
    def script(request):
        if not request.tools:
            return '{"verdict": "pass"}'
        return "Your refund is 25 USD." if request.turn else Shell("echo $((30 - 5)) > refund.txt")

    write_files(project, PAGES["README.md"])
    (command,) = [block for block in blocks(PAGES["README.md"], "sh") if "test_support.py" in block]
    done = project.run(shutil.which("bash"), "-c", command, env=kbench_scripted_model(script).env("openai"))
    assert (done.code, "5 passed" in done.out) == (0, True)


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


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", PAGES[page]):
        file = (REPOSITORY / page).parent / target if target else REPOSITORY / page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                target
            )
