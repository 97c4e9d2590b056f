"""Harbor datasets by path, by official name, or by their name in a registry file."""

import contextlib
import hashlib
import importlib.util
import json
import os
import re
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, BinaryIO, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pytest_kbench.harbor.task import HarborTask, read_task, task_folders
from pytest_kbench.records.errors import UsageError, choices, field_problems
from pytest_kbench.records.sandbox import Command
from pytest_kbench.records.settings import Settings
from pytest_kbench.system.files import cache_dir, folder_name, locked
from pytest_kbench.system.process import run_process
from pytest_kbench.system.secrets import without_password
from pytest_kbench.system.text import printable, tail

DOWNLOAD_TIMEOUT_S = 3600
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
# A git hook that runs pytest has these set, and they would point our commands at the user's repository.
_OTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")


def checkout(dataset: str, url: str, commit: str, folders: Sequence[str]) -> Path:
    """The root of a cached tree that holds at least `folders`. It exists only when whole."""
    folders = sorted({str(PurePosixPath(folder)) for folder in folders})
    key = hashlib.sha256(repr((url, commit, folders)).encode()).hexdigest()[:16]
    tree = cache_dir() / "datasets" / f"{folder_name(dataset.replace('@', '-'))}-{key}"
    if tree.is_dir():
        return tree
    aside = Path(f"{tree}.partial")
    try:
        with locked(Path(f"{tree}.lock")):
            if not tree.is_dir():
                shutil.rmtree(aside, ignore_errors=True)
                aside.mkdir()
                try:
                    _download(dataset, url, commit, folders, aside)
                    aside.rename(tree)
                finally:
                    shutil.rmtree(aside, ignore_errors=True)
    except OSError as error:
        raise UsageError(
            f"cannot store {dataset} in {tree.parent}: {error.strerror}. KBENCH_CACHE_DIR names another folder."
        ) from error
    return tree


def _download(dataset: str, url: str, commit: str, folders: Sequence[str], tree: Path) -> None:
    if not shutil.which("git"):
        raise UsageError(f"{dataset} is downloaded with git, which is not installed.")
    source = printable(f"{without_password(url)} at {commit[:12]}")
    environment = {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY}
    environment["GIT_TERMINAL_PROMPT"] = "0"
    with _terminal() as terminal:
        terminal.write(f"kbench: downloading {printable(dataset)} from {source}, once\n".encode())

        def show(progress: bytes) -> None:
            if terminal.isatty():
                terminal.write(progress)

        def git(*arguments: str, stdin: str = "") -> None:
            argv = ["git", "-c", "core.autocrlf=false", "-c", "advice.detachedHead=false", *arguments]
            command = Command(
                argv, DOWNLOAD_TIMEOUT_S, str(tree), stdin=stdin.encode(), merge_stderr=True, on_stdout=show
            )
            done = run_process(command, base_env=environment)
            if done.exit_code:
                said = (
                    f"no end after {DOWNLOAD_TIMEOUT_S} s" if done.timed_out else tail(done.stdout, lines=4)
                )
                raise UsageError(
                    f"cannot download {dataset} from {source}:\n{printable(without_password(said))}"
                )

        git("init", "--quiet")
        git("remote", "add", "origin", url)
        is_whole = "." in folders
        if not is_whole:
            git("sparse-checkout", "init", "--cone")  # `set` has --cone only from git 2.35
            git("sparse-checkout", "set", "--stdin", stdin="\n".join(folders))
        only_needed = () if is_whole else ("--filter=blob:none",)
        git("fetch", "--progress", "--depth=1", "--no-tags", *only_needed, "origin", commit)
        git("checkout", "--progress", "FETCH_HEAD")
        if pointer := _lfs_pointer(tree):
            if not shutil.which("git-lfs"):
                raise UsageError(f"{dataset} keeps {pointer} in Git LFS. Install git-lfs and run again.")
            git("lfs", "install", "--local")
            git("lfs", "pull")
    shutil.rmtree(tree / ".git")


def _lfs_pointer(tree: Path) -> Path | None:
    """A file that stands for content kept in Git LFS, if there is one."""
    for rules in tree.rglob(".gitattributes"):
        if rules.is_file() and b"filter=lfs" in rules.read_bytes():
            for file in rules.parent.rglob("*"):
                if (
                    file.is_file()
                    and file.stat().st_size < 1024
                    and file.read_bytes().startswith(_LFS_POINTER)
                ):
                    return file.relative_to(tree)
    return None


@contextlib.contextmanager
def _terminal() -> Iterator[BinaryIO]:
    """The user's terminal, past pytest's capture, or else standard error."""
    try:
        descriptor = os.open("/dev/tty", os.O_WRONLY | os.O_NOCTTY)
    except OSError:
        descriptor = os.dup((sys.__stderr__ or sys.stderr).fileno())
    with open(descriptor, "wb", buffering=0) as terminal:
        yield terminal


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
