"""Harbor datasets by path, by official name, or by their name in a registry file."""

import importlib.util
import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pytest_kbench.harbor.checkout import checkout
from pytest_kbench.harbor.task import HarborTask, read_task, task_folders
from pytest_kbench.records.errors import UsageError, choices, field_problems
from pytest_kbench.records.settings import Settings

LARGEST_REGISTRY = 256 * 2**20


@dataclass(frozen=True, slots=True)
class _Pin:
    url: str
    commit: str
    folder: str


_OFFICIAL = {
    "terminal-bench@2.0": _Pin(
        "https://github.com/laude-institute/terminal-bench-2.git",
        "69671fbaac6d67a7ef0dfec016cc38a64ef7a77c",
        ".",
    ),
    "swebench-verified@1.0": _Pin(
        "https://github.com/laude-institute/harbor-datasets.git",
        "86723674f04e4209ac479d0fb75d9d9f44b4377e",
        "datasets/swebench-verified",
    ),
}


class _Listed(BaseModel):
    model_config = ConfigDict(defer_build=True)

    name: Annotated[str, Field(min_length=1)]
    path: Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$")]
    git_url: Annotated[str, Field(pattern=r"^[^-\x00-\x1f][^\x00-\x1f]*$")] | None = None
    git_commit_id: Annotated[str, Field(pattern=r"^\w[\w./-]*$")] | None = None


class _Entry(BaseModel):
    model_config = ConfigDict(defer_build=True)

    tasks: list[_Listed]


@dataclass(frozen=True, slots=True, kw_only=True)
class HarborDataset:
    """The fields of a `Dataset`, with tasks for instances."""

    name: str
    kind: Literal["official", "path"]
    tasks: Sequence[HarborTask]
    paths: tuple[Path, ...]
    digest: str | None = None


def open_dataset(dataset: str, settings: Settings, owner: str = "tb2") -> HarborDataset:
    """Read every task of an absolute path or a name, which is downloaded the first time.

    `owner` is the benchmark whose option `OWNER.registry` may name a registry file.
    """
    option = f"--kbench-option {owner}.registry"
    if Path(dataset).is_absolute():
        return _from_folder(dataset, Path(dataset), published=False)
    entries = {}
    if given := settings.options.get(f"{owner}.registry"):
        registry = Path(os.path.expanduser(given)).absolute()
        entries = _read_registry(registry, option)
        if name := _full_name(dataset, list(entries)):
            return _from_registry(name, entries[name], registry)
    if name := _full_name(dataset, list(_OFFICIAL)):
        pin = _OFFICIAL[name]
        try:
            folder = checkout(name, pin.url, pin.commit, [pin.folder]) / pin.folder
        except UsageError as error:
            advice = f"Give a copy with --kbench-dataset=PATH, or a mirror with {option}=FILE."
            raise UsageError(f"{error}\n{advice}") from error
        tasks = [read_task(task, name=task.name, published=True) for task in task_folders(folder)]
        return HarborDataset(
            name=name, kind="official", tasks=tasks, paths=(folder,), digest=f"git:{pin.commit}"
        )
    if importlib.util.find_spec("harbor"):
        from pytest_kbench.harbor.datasets import download_with_harbor

        return _from_folder(dataset, download_with_harbor(dataset, settings), published=True)
    known = dict.fromkeys(["sample", *entries, *_OFFICIAL])
    raise UsageError(
        f"--kbench-dataset: {dataset!r} is neither a folder nor a known name. {choices(dataset, known)} "
        f"Harbor's other datasets need `pip install 'pytest-kbench[harbor]'`, or {option}=FILE."
    )


def _from_folder(name: str, path: Path, *, published: bool) -> HarborDataset:
    folders = task_folders(path)
    tasks = [read_task(folder, published=published) for folder in folders]
    return HarborDataset(name=name, kind="path", tasks=tasks, paths=tuple(folders))


def _full_name(asked: str, known: Sequence[str]) -> str | None:
    """`name@version`. Without a version it is `head`, else the highest, as in Harbor."""
    asked = asked.casefold()
    found = [name for name in known if asked in (name.casefold(), name.casefold().rpartition("@")[0])]

    def rank(name: str) -> tuple[bool, list[int]]:
        version = name.rpartition("@")[2]
        return version == "head", [int(number) for number in re.findall(r"\d{1,9}", version)]

    return max(found, key=rank, default=None)


def _read_registry(file: Path, option: str) -> dict[str, object]:
    where = f"{option}: {file}"
    try:
        if file.stat().st_size > LARGEST_REGISTRY:
            raise UsageError(f"{where} is larger than the limit of {LARGEST_REGISTRY // 2**20} MiB.")
        rows = json.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{where} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where} is not JSON in UTF-8: {error}.") from error
    if not isinstance(rows, list) or not all(
        isinstance(r, dict) and {"name", "version"} <= r.keys() for r in rows
    ):
        raise UsageError(f"{where} must be a list of datasets, each with name, version and tasks.")
    return {f"{row['name']}@{row['version']}": row for row in rows}


def _from_registry(name: str, row: object, file: Path) -> HarborDataset:
    try:
        listed = _Entry.model_validate(row).tasks
    except ValidationError as error:
        raise UsageError(f"{file}: {name}: {field_problems(error)}.") from error
    wanted = defaultdict(list)
    for task in listed:
        if task.git_url:
            if task.path.startswith("/") or ".." in task.path.split("/"):
                raise UsageError(
                    f"{file}: {name}: the path of {task.name!r} must stay inside its repository."
                )
            wanted[task.git_url, task.git_commit_id].append(task.path)
    roots = {
        (url, commit): checkout(name, url, commit or "HEAD", paths) for (url, commit), paths in wanted.items()
    }
    tasks = []
    for task in listed:
        folder = (roots[task.git_url, task.git_commit_id] if task.git_url else file.parent) / task.path
        if not folder.is_dir():
            raise UsageError(f"{file}: {name}: there is no folder {task.path!r} for the task {task.name!r}.")
        tasks.append(read_task(folder, name=task.name, published=bool(task.git_url)))
    return HarborDataset(name=name, kind="path", tasks=tasks, paths=tuple(task.folder for task in tasks))
