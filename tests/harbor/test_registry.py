import fcntl
import importlib.util
import json
import os
import pty
import shutil
import subprocess
import termios

import pytest

from pytest_kbench.harbor.registry import open_dataset
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.settings import Settings
from tests.support.harbor_tasks import run_tasks, write_task

REGISTRY = ("--kbench-option=tb2.registry=registry.json", "--kbench-sandbox=local")


@pytest.fixture(autouse=True)
def own_cache_and_no_remote_host(project, tmp_path, monkeypatch):
    for name, value in {"KBENCH_CACHE_DIR": str(tmp_path / "cache"), "GIT_ALLOW_PROTOCOL": "file"}.items():
        monkeypatch.setenv(name, value)
        project.env[name] = value


def commit(repository):
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Tasks", "--no-gpg-sign"]):
        subprocess.run([*git, *arguments], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


@pytest.fixture
def upstream(project, tmp_path):
    """A repository whose head has moved on from the commit that the registry pins."""
    repository = tmp_path / "upstream"
    for name in ("one", "two", "unlisted"):
        write_task(repository / "datasets/set" / name, toml="custom = true")
    pinned = commit(repository)
    write_task(repository / "datasets/set/one", solve="true")
    commit(repository)
    tasks = [
        {
            "name": name,
            "git_url": repository.as_uri(),
            "git_commit_id": pinned,
            "path": f"datasets/set/{name}",
        }
        for name in ("one", "two")
    ]
    versions = {"2.0": tasks, "1.9": tasks[:1]}
    rows = [{"name": "terminal-bench", "version": version, "tasks": it} for version, it in versions.items()]
    project.write("registry.json", json.dumps(rows))
    return repository


@pytest.mark.slow
def test_the_pinned_commit_is_downloaded_once_and_then_works_offline(project, upstream, tmp_path):
    arguments = ("pytest", "--kbench-benchmark=tb2", "--kbench-dataset=terminal-bench@2.0", *REGISTRY)
    racers = [project.start(*arguments, f"--kbench-run-dir={run}", start_new_session=True) for run in "ab"]
    said = "".join(b"".join(racer.communicate()).decode() for racer in racers)
    assert said.count("downloading terminal-bench@2.0") == 1, said
    assert project.statuses("a") == project.statuses("b") == {"one": "ok", "two": "ok"}
    assert project.results("a")["one"]["benchmarkResult"]["ignoredKeys"] == ["custom"]
    assert sorted(file.parent.name for file in (tmp_path / "cache").rglob("task.toml")) == ["one", "two"]

    shutil.rmtree(upstream)
    again = run_tasks(project, *REGISTRY, dataset="Terminal-Bench")
    assert (again.code, len(project.results())) == (0, 2), again


def test_progress_goes_to_the_terminal_past_pytests_capture(project, upstream):
    screen, terminal = pty.openpty()

    def own_terminal():
        os.setsid()
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)

    run_tasks(project, *REGISTRY, "--collect-only", dataset="terminal-bench@2.0", preexec_fn=own_terminal)
    os.set_blocking(screen, False)
    shown = os.read(screen, 4096).decode()
    os.close(screen), os.close(terminal)
    assert "downloading terminal-bench@2.0" in shown and "100%" in shown


@pytest.mark.parametrize(
    ("name", "repository", "pin"),
    [
        ("terminal-bench@2.0", "terminal-bench-2.git", "69671fbaac6d67a7ef0dfec016cc38a64ef7a77c"),
        ("swebench-verified", "harbor-datasets.git", "86723674f04e4209ac479d0fb75d9d9f44b4377e"),
    ],
)
def test_an_official_name_takes_nothing_but_its_commit(tmp_path, monkeypatch, name, repository, pin):
    commit(write_task(tmp_path / "mirror" / repository / "task").parent)
    monkeypatch.setenv("GIT_CONFIG_COUNT", "1")
    monkeypatch.setenv("GIT_CONFIG_KEY_0", f"url.{tmp_path.as_uri()}/mirror/.insteadOf")
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", "https://github.com/laude-institute/")
    with pytest.raises(UsageError, match=f"(?s)cannot download.*{pin}.*tb2.registry=FILE"):
        open_dataset(name, Settings())
    assert [entry.suffix for entry in (tmp_path / "cache/datasets").iterdir()] == [".lock"]


def test_a_registry_may_list_folders_beside_it(tmp_path):
    write_task(tmp_path / "here")
    rows = [{"name": "mine", "version": "head", "tasks": [{"name": "renamed", "path": "here"}]}]
    (tmp_path / "registry.json").write_text(json.dumps(rows), encoding="utf-8-sig")
    found = open_dataset("mine", Settings(options={"tb2.registry": str(tmp_path / "registry.json")}))
    assert (found.name, found.kind, [task.name for task in found.tasks]) == ("mine@head", "path", ["renamed"])


def listing(**task):
    return json.dumps([{"name": "mine", "version": "1", "tasks": [{"name": "a", **task}]}])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[", "is not JSON"),
        ("{}", "must be a list of datasets"),
        (listing(), "tasks.0.path: Field required"),
        (listing(path="gone"), "no folder 'gone'"),
        (listing(path="../x", git_url="file:///none"), "must stay inside"),
        (listing(path="x", git_url="--upload-pack=x"), "tasks.0.git_url"),
        (listing(path="x", git_url="file:///none", git_commit_id="--x"), "tasks.0.git_commit_id"),
    ],
)
def test_a_broken_registry_is_named(tmp_path, text, message):
    (tmp_path / "registry.json").write_text(text)
    with pytest.raises(UsageError, match=f"registry.json.*{message}"):
        open_dataset("mine", Settings(options={"tb2.registry": str(tmp_path / "registry.json")}))


@pytest.mark.skipif(importlib.util.find_spec("harbor") is not None, reason="Harbor would look the name up")
def test_an_unknown_name_gets_the_choices():
    with pytest.raises(UsageError, match=r"Did you mean 'terminal-bench@2.0'.*pytest-kbench\[harbor\]"):
        open_dataset("terminalbench@2", Settings())
