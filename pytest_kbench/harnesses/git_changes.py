"""What an agent changed in the user's own git work tree."""

import os
import shutil
import subprocess
from pathlib import Path

from pytest_kbench.records.harness import Context
from pytest_kbench.system.patches import without_packed_secrets

_GIT_TIMEOUT_S = 120


class GitChanges:
    """Make it before the agent starts. It writes nothing to the repository.

    In a sandbox it does nothing: there the benchmark takes the diff, out of the agent's reach.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._folder = context.sandbox.workdir
        self._env = dict(os.environ)
        self._before: str | None = None
        if not context.in_place:
            return
        paths = self._git("rev-parse", "--git-path", "index", "--git-path", "objects")
        if paths is None:
            return
        index, objects = (Path(self._folder, path) for path in paths.splitlines())
        aside = context.scratch / f"git-{os.urandom(4).hex()}"
        aside.mkdir()
        if index.exists():
            shutil.copy2(index, aside / "index")  # its time stamps save hashing every file
        self._env |= {
            "GIT_INDEX_FILE": str(aside / "index"),
            "GIT_OBJECT_DIRECTORY": str(aside),
            "GIT_ALTERNATE_OBJECT_DIRECTORIES": str(objects),
        }
        inside = (os.path.relpath(path, self._folder) for path in context.private_paths)
        self._left_out = [
            f":(exclude,literal){path}" for path in inside if path.split("/")[0] not in (".", "..")
        ]
        self._before = self._snapshot()

    def patch(self) -> str | None:
        """New, binary, staged and committed files included; edits from before the agent are not."""
        after = self._before and self._snapshot()
        if not (self._before and after):
            return None
        whole = self._git("diff-tree", "-p", "--binary", self._before, after, "--", ".", *self._left_out)
        patch, secret_files = without_packed_secrets(whole or "", self._context.files.redact)
        for path in secret_files:
            self._context.flag("patch_file_left_out", f"{path} holds a secret, so it is not in the patch")
        return patch or None

    def _snapshot(self) -> str | None:
        self._git("-c", "core.splitIndex=false", "add", "--all", "--ignore-errors", ".")
        tree = self._git("write-tree")
        return tree and tree.strip()

    def _git(self, *args: str) -> str | None:
        try:
            done = subprocess.run(
                ["git", *args], cwd=self._folder, env=self._env, capture_output=True, timeout=_GIT_TIMEOUT_S
            )
        except (OSError, subprocess.TimeoutExpired):
            return None
        return None if done.returncode else done.stdout.decode(errors="surrogateescape")
