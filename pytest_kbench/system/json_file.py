"""A JSON file that a user names."""

import json
from pathlib import Path
from typing import Any

from pytest_kbench.records.errors import UsageError


def read_json_file(file: Path, *, most_mib: int) -> Any:
    """Every problem is a `UsageError` that names the file."""
    try:
        with open(file, "rb") as content:
            data = content.read((most_mib << 20) + 1)
        if len(data) > most_mib << 20:
            raise UsageError(f"{file} is larger than the limit of {most_mib} MiB.")
        return json.loads(data)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not JSON: {error}.") from error
