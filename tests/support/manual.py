"""The manual's pages, and a reader who follows one from top to bottom."""

import re

from tests.support.outside import REPOSITORY

PAGES = {
    str(page.relative_to(REPOSITORY)): page.read_text()
    for page in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
}
TUTORIALS = ["docs/test-your-agent.md", "docs/run-a-benchmark.md"]


def blocks(text, language=r"\w+"):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


def file_name(block):
    """A block is a file if its first line is a comment that names one."""
    named = re.match(r"# ([\w/-]+\.\w+)\n", block)
    return named and named[1]


def follow(page, project, run):
    """Write each file and run each `$` line. The lines below it are output, of which the page may show a part.

    A command must succeed, unless the page shows failed tests or a failed gate.
    """
    for block in blocks(PAGES[page]):
        if name := file_name(block):
            project.write(name, block)
        for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", block):
            done = run(command)
            assert done.code == (1 if re.search(r"(?m)^(\d+ failed|gate FAILED)", shown) else 0), (
                f"{command}\n{done}"
            )
            for line in shown.splitlines():
                assert " ".join(line.split()) in " ".join(done.text.split()), f"{command}\n{done}"
