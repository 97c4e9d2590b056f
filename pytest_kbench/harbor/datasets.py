"""Datasets that only Harbor's own resolver knows, downloaded once by its command line."""

import os
import shutil
import sys
from pathlib import Path

from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.sandbox import Command
from pytest_kbench.records.settings import Settings
from pytest_kbench.system.files import folder_name, locked
from pytest_kbench.system.folders import cache_dir
from pytest_kbench.system.process import run_process
from pytest_kbench.system.text import printable, tail

_TIMEOUT_S = 3600


def download_with_harbor(name: str, settings: Settings) -> Path:
    """A folder of tasks. `harbor.repo` names a git registry in place of Harbor's hosted one."""
    repo = settings.options.get("harbor.repo")
    folder = cache_dir() / "datasets" / "harbor" / folder_name(f"{name} {repo or ''}")
    with locked(Path(f"{folder}.lock")):
        if not folder.is_dir():
            print(printable(f"kbench: downloading {name} with Harbor"), file=sys.stderr)
            shutil.rmtree(aside := Path(f"{folder}.partial"), ignore_errors=True)
            argv = [sys.executable, "-Pc", "from harbor.cli.main import app; app()", "dataset", "download"]
            argv += [f"--output-dir={aside}", *([f"--repo={repo}"] if repo else []), "--", name]
            command = Command(argv, _TIMEOUT_S, env={"HARBOR_TELEMETRY": "0"}, merge_stderr=True)
            done = run_process(command, base_env=os.environ)
            if done.exit_code or not (task := next(aside.glob("*/*/task.toml"), None)):
                said = printable(tail(done.stdout, lines=4))
                raise UsageError(
                    f"--kbench-dataset: {name!r} is no folder, and Harbor cannot get it:\n{said}"
                )
            task.parents[1].rename(folder)
            shutil.rmtree(aside)
    return folder
