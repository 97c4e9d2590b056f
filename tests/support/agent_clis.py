"""Running the real agent CLIs: always with a fresh home, a dummy key and a model on loopback."""

import json
import os

from tests.support.outside import REPOSITORY, TOOLS, unavailable
from tests.support.project import BIN, ONLY_OUR_PLUGINS

CLI_BIN = TOOLS / "agent-clis" / "bin"
MODELS = {
    "codex": "openai/gpt-5",
    "claude-code": "anthropic/claude-sonnet-4-6",
    "gemini-cli": "gemini/gemini-2.5-pro",
}


def use_real_clis(project):
    """Give `project` an environment built from nothing, with the CLIs on PATH. Returns its home folder."""
    if not CLI_BIN.exists():
        unavailable("the agent CLIs are not installed")
    home = project.path.parent / "home"
    home.mkdir(exist_ok=True)
    project.env = ONLY_OUR_PLUGINS | {
        "HOME": str(home),
        "PATH": os.pathsep.join([str(CLI_BIN), str(BIN), os.environ["PATH"]]),
        "KBENCH_CACHE_DIR": project.env["KBENCH_CACHE_DIR"],
        "COLUMNS": "160",
    }
    return home


def rows_for_a_bare_image(project, instance):
    """The sample's own tests need a Python, so the grader borrows the one that kbench mounts off PATH."""
    samples = REPOSITORY / "benchmarks/swe"
    rows = map(json.loads, (samples / "rows.jsonl").read_text().splitlines())
    row = next(row for row in rows if row["instance_id"] == instance)
    python = "$(ls /.kbench/runtimes/python3-*/bin/python3 | head -n 1)"  # other tests share the cache
    row["test_command"] = row["test_command"].replace("python3", python)
    project.write("rows.jsonl", json.dumps(row | {"repo_path": str(samples / row["repo_path"])}))
    return "--kbench-dataset=rows.jsonl"


def by_instruction(scripts):
    """One script for a scripted model, out of one for each task, keyed by words of its instruction."""

    def step(request):
        asked = "\n".join(
            str(message["content"]) for message in request.messages if message["role"] == "user"
        )
        script = next(script for words, script in scripts.items() if words in asked)
        return script[request.turn] if request.turn < len(script) else "Done."

    return step


def kbench_run(project, harness, model, env, *options, benchmark="swe"):
    """One ungraded trial in the project's own folder. Returns its result."""
    flags = [f"--benchmark={benchmark}", f"--harness={harness}", f"--model-name={model}", "--run-dir=run"]
    done = project.kbench("run", *flags, *options, env=env)
    assert project.results(), done
    [result] = project.results().values()
    return result


def one_step(project, harness, model, env, history=()):
    """One step of a session about an order."""
    messages = [{"role": "system", "content": "Help."}, {"role": "user", "content": "Order 7?"}, *history]
    parameters = {"type": "object", "properties": {"id": {"type": "integer"}}}
    tool = {"name": "find_order", "description": "Look it up.", "parameters": parameters}
    project.write("messages.json", json.dumps(messages))
    project.write("tools.json", json.dumps([{"type": "function", "function": tool}]))
    files = ["--messages-file=messages.json", "--tools-file=tools.json"]
    return kbench_run(project, harness, model, env, *files, benchmark="tau")


def files_holding(secret, folder):
    return [file for file in folder.rglob("*") if file.is_file() and secret.encode() in file.read_bytes()]
