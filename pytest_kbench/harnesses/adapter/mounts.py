"""What an agent must not see of the folders that its adapter mounts."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

_FILES = re.compile(
    r"(?i).*\.env|\.env[._-].*|\.(envrc|netrc|npmrc|pypirc|git-credentials|kaggle-agent-api-key|dev\.vars)"
)
# A checkout's .git/config can hold a token, and earlier runs hold answers.
_FOLDERS = frozenset({".git", ".kbench", ".ssh", ".aws"})
_LIBRARIES = frozenset({"node_modules", "site-packages", "__pycache__"})


def secrets_below(mount: Path) -> Iterator[Path]:
    """The usual places for keys, resolved. Only a file counts as `.env`: a folder of that name is a venv."""
    for folder, folders, files in os.walk(mount):
        for name in (*filter(_FILES.fullmatch, files), *_FOLDERS.intersection(folders)):
            yield Path(os.path.realpath(f"{folder}/{name}"))
        folders[:] = set(folders) - _FOLDERS - _LIBRARIES
