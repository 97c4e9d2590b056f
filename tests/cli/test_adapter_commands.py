import json
import shlex

import pytest

from pytest_kbench.cli.adapter.scaffold import generate_adapter
from tests.support.adapters import flags_of, only_result, write_adapter
from tests.support.outside import need_program
from tests.support.toy import toy_project

TASK = ["run", "--benchmark", "swe", "--run-dir", "run", "--workdir", "work", "--model-name", "openai/m"]
PYPROJECT = '[project]\nname = "fixer"\n[project.scripts]\nfixer = "fixer.cli:main"\n'
REPOSITORIES = {
    "argparse-package": {
        "pyproject.toml": PYPROJECT,
        "src/fixer/__init__.py": "def work(text): open('answer', 'w').write(text)",
        "src/fixer/cli.py": """
            import argparse
            from . import work
            def main():
                parser = argparse.ArgumentParser()
                parser.add_argument("-t", "--task", required=True)
                parser.add_argument("--model", required=True)
                work(parser.parse_args().task)
        """,
    },
    "click-group": {
        "main.py": """
            import click
            @click.group()
            def cli(): pass
            @cli.command()
            @click.argument("prompt")
            def run(prompt): open("answer", "w").write(prompt)
            if __name__ == "__main__": cli()
        """,
    },
    "plain-python": {"agent.py": "import sys\nopen('answer', 'w').write(sys.argv[-1])\nassert sys.argv[1:]"},
    "node-bin": {
        "package.json": '{"name": "@me/fixer", "bin": "bin/fixer.mjs", "scripts": {"test": "false"}}',
        "bin/fixer.mjs": """
            import fs from "node:fs";
            import { parseArgs } from "node:util";
            const { values } = parseArgs({ options: { prompt: { type: "string", short: "p" } } });
            fs.writeFileSync("answer", values.prompt);
        """,
    },
    "npm-start": {
        "package.json": '{"name": "fixer", "scripts": {"start": "node index.js"}}',
        "index.js": 'require("fs").writeFileSync("answer", process.argv.slice(2).at(-1));',
    },
}


def write_repository(project, files):
    for name, text in files.items():
        project.write(f"my repo/{name}", text)
    return project.path / "my repo"


@pytest.mark.parametrize("kind", ["cli", "python", "node"])
def test_a_new_adapter_validates_runs_and_says_that_it_is_unwired(project, kind):
    need_program("node")
    made = json.loads(project.kbench("adapter", "init", "--type", kind, "--name", "mine").out)
    assert made["adapterDir"] == str(project.path / "mine") and len(made["files"]) == 3

    checked = project.kbench("adapter", "validate", "--adapter", "mine/adapter.manifest.json")
    (check,) = json.loads(checked.out)["executionChecks"]
    assert (checked.code, check["mode"]) == (0, "session" if kind == "python" else "task"), checked
    assert "not wired up" in check["warnings"][0]

    project.write("messages.json", '[{"role": "user", "content": "Hello"}]')
    project.write("tools.json", "[]")
    readme = (project.path / "mine/README.md").read_text()
    command = next(line for line in readme.splitlines() if line.startswith("kbench run"))
    done = project.kbench(*shlex.split(command)[1:], "--run-dir", "run")
    assert done.code == 0 and "not wired up" in done.out, done
    assert flags_of(only_result(project)) == ["unwired_adapter"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("init --type cli --name used", "not an empty folder"),
        ("init --type cli --name ../x", "--name"),
        ("generate --repo . --out used", "not an empty folder"),
        ("generate --source . --hint codx", "Did you mean 'codex'"),
        ("validate --adapter gone", "does not exist"),
        ("validate --adapter used", "not JSON"),
    ],
)
def test_bad_input_overwrites_nothing(project, arguments, cause):
    mine = project.write("used/adapter.manifest.json", "{mine")
    done = project.kbench("adapter", *arguments.split())
    assert (done.code, done.out) == (1, "") and cause in done.err, done
    assert list(project.path.rglob("*")) == [mine.parent, mine] and mine.read_text() == "{mine"


@pytest.mark.parametrize(
    ("code", "manifest", "cause"),
    [
        (
            "",
            {"version": " ", "kind": "python", "schemaVersion": 2},
            "version: String should have at least 1",
        ),
        ("", {"entry": "gone.py"}, "gone.py is not a file"),
        ("report(trace={'normalized': [{'type': 'x', 'source': 'agent'}]})", {}, "trace.normalized.0.ts"),
        ("report(); sys.exit(1)", {}, "exited with code 1"),
        ("os.system('sleep 600')", {}, "did not end within 0.3 s"),
    ],
)
def test_validation_names_the_fault(project, code, manifest, cause):
    limit = ["--timeout-ms", "300"] if "sleep" in code else []
    done = project.kbench(
        "adapter", "validate", "--adapter", write_adapter(project, code, modes=["task"], **manifest), *limit
    )
    assert (done.code, json.loads(done.out)["ok"]) == (2, False) and cause in done.out, done


def test_validation_has_real_files_and_passes_a_well_formed_failure_with_warnings(project):
    code = """
        assert os.path.isdir(request["env"]["workdir"])
        if request["mode"] == "task":
            report(ok=False, status="agent_error", patch="x")
        else:
            assert json.load(open(request["session"]["initialObservation"]["toolsFile"]))
            report()
    """
    write_adapter(project, code)
    manifest = project.path / "agent/adapter.manifest.json"
    manifest.write_text(manifest.read_text().replace('Output": true', 'Output": false'))

    done = project.kbench("adapter", "validate", "--adapter", "agent")

    report = json.loads(done.out)
    assert done.code == 0 and "supportedBenchmarks" in report["manifestValidation"]["warnings"][0], done
    task, session = report["executionChecks"]
    assert "supportsPatchOutput" in task["warnings"][0] and "neither" in session["warnings"][0]
    assert [path.name for path in project.path.iterdir()] == ["agent"]


@pytest.mark.slow
def test_one_variable_runs_an_ordinary_repository_in_the_tasks_folder(project, bwrap):
    need_program("node")
    options = toy_project(project, ["fix it; $(true)", "--- a diff"])
    for name, files in REPOSITORIES.items():
        for file, text in files.items():
            project.write(f"my repos/{name}/{file}", text)
        source, out = str(project.path / "my repos" / name), project.path / name
        generate_adapter(source, out=out, name=name, kind=None, hint=None)
        options.append(f"--kbench-harness={out}")

    done = project.pytest(*options, bwrap, "--kbench-model=openai/m", env={"KBENCH_CLI_COMMAND": "auto"})

    assert done.code == 0 and "10 passed" in done.out, done


@pytest.mark.parametrize("kind", ["cli", "node"])
def test_the_bridge_and_its_variables(project, kind):
    need_program("node")
    write_repository(project, REPOSITORIES["node-bin"])
    project.write("work/a", "")
    echo = project.write("echo.sh", 'echo log; echo oops >&2; echo "$(basename "$PWD") $*"; exit ${CODE:-0}')
    command = {"KBENCH_CLI_COMMAND": f"bash {echo}", "KBENCH_CLI_MODEL_FLAG": ""}
    generated = json.loads(
        project.kbench("adapter", "generate", "--repo", "my repo", "--type", kind, env=command).out
    )
    assert [file.rpartition("/")[2] for file in generated["files"][3:]] == [
        "adapter.generate.json",
        "adapter.validate.json",
    ]
    stub = generated["validation"]["executionChecks"][0]["output"]["benchmarkResult"]
    assert (stub["mode"], stub["recommendedCommand"]) == ("stub", generated["report"]["recommendedCommand"])
    run = [*TASK, "--adapter", "me-fixer", "--instruction", "go"]

    assert project.kbench(*run, env=command).out == "work --prompt go --model openai/m --output-format text\n"
    assert (
        project.path / "run/instances/swe-instance/artifacts/adapter-files/stderr.txt"
    ).read_text() == "oops\n"

    changed = {
        "KBENCH_CLI_PROMPT_FLAG": "none",
        "KBENCH_CLI_MODEL_FLAG": "-m",
        "KBENCH_CLI_OUTPUT_FLAG": "none",
    }
    failed = project.kbench(
        *run, "--run-dir", "failed", env=command | changed | {"KBENCH_CLI_EXTRA_ARGS": "a  b", "CODE": "7"}
    )
    result = only_result(project, "failed")
    assert (failed.code, failed.out) == (2, "work go -m openai/m a b\n")
    assert (result["status"], result["failureKind"], result["error"]["message"]) == (
        "agent_error",
        "exit_7",
        "oops",
    )
    assert result["benchmarkResult"] == {"mode": "cli-harness", "exitCode": 7}


@pytest.mark.parametrize(
    ("files", "hint", "kind", "benchmarks", "command"),
    [
        (REPOSITORIES["argparse-package"], "cli-harness", "cli", "swe tb2", "fixer"),
        (REPOSITORIES["npm-start"], "generic", "node", "swe", "npm run start"),
        (
            {"package.json": '{"dependencies": {"@shareai-lab/kode-sdk": "2"}}'},
            "kode-agent-sdk",
            "node",
            "swe tb2 tau",
            "node agent.mjs",
        ),
        (
            {"README.md": "Built on LangChain and Codex"},
            "langchain-runner",
            "python",
            "swe tb2 tau",
            "python3 agent.py",
        ),
        ({"readme.txt": "Wraps Claude Code"}, "claude-code", "cli", "swe tb2", "claude --print"),
        ({"README.md": "Wraps Codex"}, "codex", "cli", "swe tb2", "codex exec"),
        ({"README.md": "Wraps Gemini CLI"}, "gemini-cli", "cli", "swe tb2", "gemini"),
        (
            {"README.md": "One tool call a step", "app.py": "", "node_modules/cli.js": ""},
            "generic",
            "python",
            "tau",
            "python3 app.py",
        ),
        (
            {"package.json": '{"bin": 3, "scripts": [', "pyproject.toml": "project = 1"},
            "generic",
            "node",
            "swe",
            "./agent",
        ),
    ],
)
def test_what_is_inferred(project, files, hint, kind, benchmarks, command):
    source = str(write_repository(project, files))
    report = generate_adapter(source, out=project.path / "out", name=None, kind=None, hint=None)["report"]
    found = [
        report[key] for key in ("harnessHint", "inferredType", "supportedBenchmarks", "recommendedCommand")
    ]
    assert found == [hint, kind, benchmarks.split(), command]


def test_a_url_gives_only_a_name(project):
    done = project.kbench(
        "adapter",
        "generate",
        "--repo",
        "https://me:hunter2@example.invalid/My.Agent.git",
        "--validate",
        "false",
    )
    generated = json.loads(done.out)
    assert (generated["report"]["sourceType"], generated["report"]["inferredName"]) == (
        "remote-url",
        "my-agent",
    )
    assert "validation" not in generated and "hunter2" not in done.out


def test_a_mounted_repository_shows_no_keys(project, bwrap):
    agent = """
        import pathlib, sys
        files = [file for file in pathlib.Path(__file__).parent.rglob("*") if file.is_file()]
        print(sorted(file.name for file in files if file.read_text().startswith("KEY")), sys.argv[1:2])
    """
    secrets = (".env", "app/.env.local", "prod.env", ".git/config", ".npmrc", "linked", "shown.txt")
    source = write_repository(project, {"agent.py": agent, **dict.fromkeys(secrets, "KEY=1")})
    (source / "app/.env").symlink_to("../linked")
    generate_adapter(str(source), out=project.path / "out", name=None, kind="python", hint=None)
    options = [*toy_project(project, ["a"]), bwrap, "--kbench-harness=./out"]
    done = project.pytest(*options, "--kbench-run-dir=run", env={"KBENCH_CLI_COMMAND": "auto"})
    assert only_result(project)["finalText"] == "['shown.txt'] ['a']", done
