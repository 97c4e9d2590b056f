"""An instance's files: the starting tree on the host, patches to it, and what an agent made of it."""

import contextlib
import functools
import os
import re
import shutil
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.sandbox import Command, Completed, Sandbox
from pytest_kbench.sandboxes.transfer import MOST_ENTRIES
from pytest_kbench.system.patches import changes, to_bytes, to_text
from pytest_kbench.system.process import run_process
from pytest_kbench.system.scratch import scratch_folder
from pytest_kbench.system.text import tail

PATCH_LIMIT = 16 * 2**20
WORKSPACE_LIMIT = 4 * 2**30
_MOST_LINKS = 10_000
_MOST_NEW_FILES = 1000
"""A new folder with more was installed or generated, not written."""
_GIT_TIMEOUT_S = 600
_CACHES = ("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", ".tox", ".venv")
# This outranks any `.gitattributes`, so a file's bytes are kept as they are.
_ATTRIBUTES = "* -text -filter -ident -working-tree-encoding !eol !diff\n"
_GIT_ENV = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_LITERAL_PATHSPECS": "1",
    **{f"GIT_{who}_NAME": "kbench" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_EMAIL": "kbench@localhost" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_DATE": "2020-01-01T00:00:00Z" for who in ("AUTHOR", "COMMITTER")},
}

# An image made by `clone` and `reset --hard` still holds the fix. Its past, with the tags, is kept.
_FORGET_THE_FUTURE = r"""
set -eo pipefail
git() { command git -c safe.directory='*' "$@"; }
head=$(git rev-parse HEAD)
stored=$(git cat-file --batch-all-objects --batch-check='%(objecttype)' | grep -c '^commit$')
if [ "$stored" != "$(git rev-list --count HEAD)" ]; then
    fresh=$(mktemp -d "$PWD/.git/fresh.XXXXXX")
    git init -q --template= "$fresh"
    git for-each-ref --merged HEAD --format='%(objectname) %(refname)' refs/tags >"$fresh/.git/packed-refs"
    { echo "$head"; cut -d' ' -f1 "$fresh/.git/packed-refs"; } |
        git pack-objects -q --revs "$fresh/.git/objects/pack/pack" >/dev/null
    for kept in shallow index info modules; do [ ! -e ".git/$kept" ] || cp -R ".git/$kept" "$fresh/.git/"; done
    git --git-dir="$fresh/.git" update-ref HEAD "$head"
    git --git-dir="$fresh/.git" config core.fileMode false
    mv "$fresh/.git" .git.fresh && rm -rf .git && mv .git.fresh .git
fi
git ls-files -z
"""

_NO_GIT = 99
_APPLY = rf"""
command -v git >/dev/null || exit {_NO_GIT}
patch=$(mktemp) && cat >"$patch" || exit
trap 'rm -f "$patch"' EXIT
git apply --whitespace=nowarn "$patch" ||
    patch --no-backup-if-mismatch --batch --forward --binary --fuzz=5 -p1 -i "$patch"
"""
# One at a time, since git refuses a whole list for one path inside a submodule.
_STAGE = "xargs -0 -n1 git -c safe.directory='*' update-index --add --"
_DELETE = r"""
while IFS= read -r -d '' path; do rm -f -- "$path"; rmdir -p -- "$(dirname -- "$path")"; done
"""
_READ_LINKS = r"""
while IFS= read -r -d '' path; do
    if [ -L "$path" ]; then printf 'link:'; readlink -n -- "$path"; fi
    if [ ! -L "$path" ] && [ -f "$path" -o -d "$path" ]; then printf content; fi
    printf '\0'
done
"""


class BadWorkspace(Exception):
    """What the agent left cannot be made into a patch. `kind` becomes the result's `failureKind`."""

    def __init__(self, message: str, kind: str = "workspace_unreadable") -> None:
        super().__init__(message)
        self.kind = kind


class StartingTree:
    """The files in `tree` as the only commit of a new repository, which no agent can reach. It never changes."""

    def __init__(self, tree: Path, tracked: bytes | None = None) -> None:
        """With the NUL-separated `tracked` paths, other files that git ignores stay out."""
        self.tree = tree
        _remove_repositories(tree)
        _checked(_git(tree, "-c", "init.defaultBranch=main", "init", "-q", "--template="))
        with open(tree / ".git/config", "a") as config:  # so that an agent can commit
            config.write("[user]\nname = agent\nemail = agent@localhost\n")
        (tree / ".git/info").mkdir()
        (tree / ".git/info/attributes").write_text(_ATTRIBUTES)
        (tree / ".git/info/exclude").write_text("".join(f"{name}/\n" for name in _CACHES))
        one_pack = ("-c", "core.bigFileThreshold=1", "-c", "core.compression=1")
        _checked(_git(tree, *one_pack, "add", "-A", *(["-f"] if tracked is None else [])))
        if tracked:
            files = [name for name in _paths(tracked) if os.path.isfile(tree / name)]
            _checked(_git(tree, "update-index", "--add", "-z", "--stdin", stdin=_listing(files)))
        commit = ("commit", "-q", "--allow-empty", "-m", "Starting point")
        _checked(_git(tree, "-c", "maintenance.auto=false", "-c", "gc.auto=0", *commit))
        self.files = frozenset(_paths(_checked(_git(tree, "ls-files", "-z"))))

    def search(self, *pattern: str) -> list[str]:
        """The files in which `git grep` finds this."""
        return _paths(_git(self.tree, "grep", "-lzI", *pattern).stdout)

    def env_for(self, work: Path, aside: Path) -> dict[str, str]:
        """Has git take `work` for the tree, and write only to `aside`."""
        (aside / "objects").mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self.tree / ".git/index", aside / "index")
        return {
            "GIT_DIR": str(self.tree / ".git"),
            "GIT_WORK_TREE": str(work),
            "GIT_INDEX_FILE": str(aside / "index"),
            "GIT_OBJECT_DIRECTORY": str(aside / "objects"),
            "GIT_ALTERNATE_OBJECT_DIRECTORIES": str(self.tree / ".git/objects"),
        }

    def new_part(self, path: str) -> str | None:
        """`path` up to its first name that this tree lacks. None if the tree has it all."""
        return _missing_part(self.tree, path)


def tree_of_image(sandbox: Sandbox, target: Path) -> StartingTree:
    tracked = forget_the_future(sandbox)
    try:
        _copy_whole(sandbox, target)
    except BadWorkspace as fault:
        raise TrialError(
            f"before the agent ran, {fault}", status="benchmark_error", kind="bad_image"
        ) from None
    return StartingTree(target, tracked)


def tree_of_folder(source: Path, commit: str, private: Sequence[Path]) -> StartingTree:
    """From a row's `repo_path`: at `commit` if it is a checkout, else as it stands. Its files go when it does."""
    with contextlib.ExitStack() as stack:
        target = stack.enter_context(scratch_folder()) / "tree"
        secret = [path for path in private if path != source and path.is_relative_to(source)]
        if commit and (source / ".git").exists():
            if complaint := _check_out(source / ".git", source, commit, target):
                # The folder as it stands probably has the fix.
                raise TrialError(
                    f"base_commit: {source} cannot give {commit} ({complaint}). Fetch it, as with "
                    "`git fetch --unshallow`, or remove base_commit to start from the folder as it stands.",
                    status="benchmark_error",
                    kind="bad_row",
                )
            _remove(target / path.relative_to(source) for path in secret)
        else:
            _copy_as_it_stands(source, target, secret)
        start = StartingTree(target)
        weakref.finalize(start, stack.pop_all().close)
    return start


def _check_out(repository: Path, source: Path, commit: str, target: Path) -> str | None:
    """With each submodule whose commit is at hand. Returns git's complaint."""
    target.mkdir(parents=True, exist_ok=True)
    with scratch_folder() as aside:
        env = {"GIT_DIR": str(repository), "GIT_WORK_TREE": str(target), "GIT_INDEX_FILE": f"{aside}/index"}
        git = functools.partial(_git, target, "-c", "core.sparseCheckout=false", env=env)
        done = git(
            "read-tree", "--reset", "-u", "--no-recurse-submodules", "--end-of-options", f"{commit}^{{tree}}"
        )
        if done.exit_code:
            return tail(done.stderr, lines=1)
        entries = _paths(_checked(git("ls-files", "-sz")))
        named = _paths(git("config", "-zf", ".gitmodules", "--get-regexp", r"^submodule\..*\.path$").stdout)
    names = {
        path: key[len("submodule.") : -len(".path")] for key, _, path in (n.partition("\n") for n in named)
    }
    for entry in entries:
        if link := re.fullmatch(r"160000 (\w+) 0\t(.*)", entry, re.S):
            pinned, path = link.groups()
            for place in (source / path / ".git", repository / "modules" / names.get(path, path)):
                if place.exists() and not _check_out(place, source / path, pinned, target / path):
                    break
    return None


def _copy_as_it_stands(source: Path, target: Path, secret: Iterable[Path]) -> None:
    left_out = set(map(str, secret))

    def skipped(folder: str, names: list[str]) -> list[str]:
        if ".git" in names:
            ignored = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
            done = _git(Path(folder), *ignored, env={"GIT_DIR": f"{folder}/.git", "GIT_WORK_TREE": folder})
            listing = _checked(done) if folder == str(source) else done.stdout
            left_out.update(str(Path(folder, name)) for name in _paths(listing))
        return [name for name in names if name in (".git", *_CACHES) or f"{folder}/{name}" in left_out]

    shutil.copytree(source, target, symlinks=True, ignore=skipped, copy_function=_copy)
    for folder, _, _ in os.walk(target):
        os.chmod(folder, 0o755)


def _copy(source: str, target: str) -> None:
    """The copy is writable even where the dataset is not."""
    shutil.copyfile(source, target)
    os.chmod(target, 0o755 if os.stat(source).st_mode & 0o100 else 0o644)


class PatchedTree:
    """A starting tree with patches. Only the files that they touch are copied, below the empty `scratch`."""

    def __init__(self, start: StartingTree, scratch: Path) -> None:
        self._start = start
        self._scratch = scratch
        self._folder = scratch / "changed"
        self._folder.mkdir()
        self._touched: set[str] = set()

    def apply(self, patch: str, *, of_row: bool = False) -> str | None:
        """Returns git's complaint. A row's patch is of files as git stores them; ours, as they are on disk."""
        if not patch:
            return None
        paths = {path for change in changes(patch) for path in (change.old, change.new) if path}
        paths.update(re.findall(r"^copy from (.*)$", patch, re.M))
        repositories = [self._start.tree / ".git"]
        if of_row and (rules := [path for path in self._start.files if path.endswith(".gitattributes")]):
            paths.update(rules)
            _checked(_git(self._scratch, "init", "-q", "--template=", "with-attributes"))
            repositories.insert(0, self._scratch / "with-attributes/.git")
        for path in (paths - self._touched) & self._start.files:
            if _has_no_link(parent := (self._folder / path).parent):
                with contextlib.suppress(FileExistsError, NotADirectoryError):  # git will name the clash
                    parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(self._start.tree / path, self._folder / path, follow_symlinks=False)
        self._touched |= paths
        return _apply_on_host(self._folder, patch, repositories)

    def read(self, path: str) -> str:
        """Empty for what is no file, or lies behind a link."""
        file = (self._folder if path in self._touched else self._start.tree) / path
        return to_text(file.read_bytes()) if _has_no_link(file) and os.path.isfile(file) else ""

    def put(self, sandbox: Sandbox) -> None:
        """Over a copy of the starting tree. The changes are staged, so that `git clean` leaves them."""
        if not self._touched:
            return
        env = self._start.env_for(self._folder, self._folder / ".git")
        stage = ("update-index", "--add", "--remove", "--replace", "-z", "--stdin")
        _git(self._folder, *stage, stdin=_listing(self._touched), env=env)
        if gone := [
            path for path in self._touched & self._start.files if not os.path.isfile(self._folder / path)
        ]:
            sandbox.exec(Command(["bash", "-c", _DELETE], 300, stdin=_listing(gone)))
        sandbox.put(self._folder, sandbox.workdir)


def _apply_on_host(tree: Path, patch: str, repositories: Sequence[Path]) -> str | None:
    """Returns git's complaint if `patch` applies by no repository's attributes, even with less context."""
    for leeway in ((), ("-C1", "--ignore-whitespace")):
        for repository in repositories:
            env = {"GIT_DIR": str(repository), "GIT_WORK_TREE": str(tree)}
            done = _git(tree, "apply", "--whitespace=nowarn", *leeway, stdin=to_bytes(patch), env=env)
            if not done.exit_code:
                return None
    return tail(done.stderr) or "git apply failed"


def forget_the_future(sandbox: Sandbox) -> bytes:
    """Leave an image's repository nothing newer than its `HEAD`. Returns its tracked paths, NUL-separated."""
    done = sandbox.exec(Command(["bash", "-c", _FORGET_THE_FUTURE], 900, output_limit=64 * 2**20))
    if done.exit_code:
        raise TrialError(
            f"the image has no usable git repository in {sandbox.workdir}: {tail(done.stderr)}",
            status="benchmark_error",
            kind="bad_image",
        )
    return done.stdout


def apply_patch(sandbox: Sandbox, patch: str) -> str | None:
    """Change a workspace that no agent has seen. Returns the complaint if `patch` does not apply."""
    if not patch:
        return None
    done = sandbox.exec(Command(["bash", "-c", _APPLY], 300, stdin=to_bytes(patch), merge_stderr=True))
    if done.exit_code == _NO_GIT:
        with scratch_folder() as scratch:
            _copy_whole(sandbox, scratch / "tree")
            patched = PatchedTree(StartingTree(scratch / "tree"), scratch)
            if not (complaint := patched.apply(patch)):
                patched.put(sandbox)
            return complaint
    if done.exit_code:
        return tail(done.stdout) or f"exit code {done.exit_code}"
    # A task's script may run `git clean`, and git may be told to ignore a new file.
    if added := [change.path for change in changes(patch) if change.new != change.old and change.new]:
        sandbox.exec(Command(["bash", "-c", _STAGE], 300, stdin=_listing(added)))
    return None


def take_patch(
    sandbox: Sandbox, start: StartingTree, work: Path, needed: Collection[str]
) -> tuple[str, list[str]]:
    """What the agent changed, and the paths left out as ignored or as bulk. Raises `BadWorkspace`.

    The workspace is copied to `work`. The `needed` paths, which the reference solution has, are never left out.
    """
    left_out = _copy_without_bulk(sandbox, start, work)
    staged = _staged_names(work / ".git/index")
    for folder in _remove_repositories(work):
        if start.new_part(path := os.path.relpath(folder, work)) and folder.exists():
            shutil.rmtree(folder)
            left_out.append(path)
    env = start.env_for(work, Path(f"{work}.git"))

    def git(*args: str, stdin: bytes = b"") -> bytes:
        done = _git(work, *args, stdin=stdin, env=env)
        if done.exit_code and b"No space left on device" in done.stderr and _disk_is_full(work):
            _checked(done)
        if done.exit_code:
            raise BadWorkspace(f"git cannot read the workspace: {tail(done.stderr, lines=3)}")
        return done.stdout

    def new_files(*which: str) -> list[str]:
        paths = _paths(git("ls-files", "-z", "--others", *which))
        return [path for path in paths if not os.path.isfile(start.tree / path)]

    new = new_files("--exclude-standard")
    for path in sorted(set(new_files(*(f"--exclude={name}/" for name in _CACHES))).difference(new)):
        name = os.fsencode(path)
        if path in needed or name in staged or bytes([len(name) % 256]) + name in staged:
            new.append(path)
        else:
            left_out.append(start.new_part(path) or path)
    parts = {path: start.new_part(path) or path for path in new}
    crowded = {part for part, count in Counter(parts.values()).items() if count > _MOST_NEW_FILES}
    touched = _paths(git("ls-files", "-z", "--modified"))
    for part in sorted(crowded):  # unless the changed code imports it
        imports = rf"^\s*(from|import) .*\b{re.escape(os.path.basename(part))}\b"
        if touched and not _git(work, "grep", "-qE", imports, "--", *touched[:500], env=env).exit_code:
            crowded.remove(part)
    left_out += crowded
    touched += [path for path in new if parts[path] not in crowded or path in needed]
    # The largest go first: by the size of the file while that spares us reading it, then by that of its diff.
    sizes = {path: _size(work / path) * (1 if path in parts else 1 / 16) for path in touched}
    left_out += (bulk := _largest(sizes, needed))
    if not (touched := sorted(set(touched).difference(bulk))):
        return "", sorted(set(left_out))
    stage = ("update-index", "--add", "--remove", "--replace", "-z", "--stdin")
    git("-c", "core.compression=0", *stage, stdin=_listing(touched))
    output = f"{work}.diff"
    git("diff", "--cached", "--binary", "--no-renames", "--no-ext-diff", f"--output={output}", "HEAD")
    if os.path.getsize(output) > 40 * PATCH_LIMIT:
        raise BadWorkspace(
            f"the patch is larger than the limit of {PATCH_LIMIT >> 20} MiB", "patch_too_large"
        )
    every = changes(to_text(Path(output).read_bytes()))
    left_out += (bulk := _largest({change.path: len(change.text) for change in every}, needed))
    return "".join(change.text for change in every if change.path not in bulk), sorted(set(left_out))


def _largest(sizes: Mapping[str, float], needed: Collection[str]) -> set[str]:
    """The fewest paths without which the rest fit in a patch."""
    excess, largest = sum(sizes.values()) - PATCH_LIMIT, set()
    for path in sorted(sizes, key=lambda path: (path in needed, -sizes[path])):
        if excess <= 0:
            break
        if path in needed:
            raise BadWorkspace(f"{path} takes the patch past {PATCH_LIMIT >> 20} MiB", "patch_too_large")
        excess -= sizes[path]
        largest.add(path)
    return largest


def _staged_names(index: Path) -> set[bytes]:
    """The paths in an agent's index, most behind a byte with their length. Git itself must not parse that file."""
    return set(index.read_bytes().split(b"\0")) if _has_no_link(index) and 0 < _size(index) < 2**26 else set()


def _copy_without_bulk(sandbox: Sandbox, start: StartingTree, work: Path) -> list[str]:
    """New files and folders can use up what one copy may take. They are named, and the rest is fetched again."""
    bulk: list[str] = []
    links: list[str] = []
    wanted = ["."]
    for _ in range(_MOST_NEW_FILES):
        if not wanted:
            _make_links(sandbox, work, links)
            return bulk
        top = wanted.pop()
        is_new = start.new_part(top) is not None
        missed = _get(sandbox, top, work, PATCH_LIMIT if is_new else WORKSPACE_LIMIT)
        counts = Counter(filter(None, map(start.new_part, missed)))
        dropped = {part for part, count in counts.items() if count > _MOST_NEW_FILES}
        missed = [path for path in missed if start.new_part(path) not in dropped]
        again = set()
        for path, kind in zip(missed, _kinds(sandbox, missed), strict=True):
            part = start.new_part(path)
            if kind != b"content":
                links.append(path)
            elif part and (is_new or os.path.lexists(work / part)):
                dropped.add(part)
            elif path != top:
                again.add(_missing_part(work, path) or path)
            else:  # a container's stream broke off, so what follows is unknown
                again.update(_children(sandbox, top))
        _remove(work / part for part in dropped)
        bulk += dropped
        links = [path for path in links if start.new_part(path) not in dropped]
        wanted += again - dropped - {".git"}
        if top in start.files and missed:
            break
    raise _workspace_too_large()


def _copy_whole(sandbox: Sandbox, target: Path) -> None:
    missed = _get(sandbox, ".", target, WORKSPACE_LIMIT)
    if b"content" in _make_links(sandbox, target, missed):
        raise _workspace_too_large()


def _get(sandbox: Sandbox, path: str, target: Path, limit: int) -> list[str]:
    """No program of the sandbox has a say in what a file holds. Returns the paths that the copy lacks."""
    missed = sandbox.get(os.path.normpath(f"{sandbox.workdir}/{path}"), target / path, limit=limit)
    if path == "." and (missed is None or target.is_symlink() or not target.is_dir()):
        raise BadWorkspace(f"the workspace {sandbox.workdir} is gone")
    return [os.path.relpath(path, sandbox.workdir) for path in missed or ()]


def _children(sandbox: Sandbox, folder: str) -> list[str]:
    listing = Command(
        ["find", f"./{folder}", "-mindepth", "1", "-maxdepth", "1", "-print0"], 10, phase="agent"
    )
    names = {os.path.basename(path) for path in _paths(sandbox.exec(listing).stdout)} - {"", ".", ".."}
    if not names:
        raise _workspace_too_large()
    return [os.path.normpath(f"{folder}/{name}") for name in names]


def _kinds(sandbox: Sandbox, paths: Sequence[str]) -> list[bytes]:
    """For each: `link:` and its target, `content`, or nothing for a special file."""
    if not paths:
        return []
    if len(paths) > _MOST_LINKS:
        raise _workspace_too_large()
    done = sandbox.exec(Command(["bash", "-c", _READ_LINKS], 120, stdin=_listing(paths), phase="agent"))
    kinds = done.stdout.split(b"\0")[:-1]
    if done.exit_code or len(kinds) != len(paths):
        raise BadWorkspace(f"the workspace's links cannot be read: {tail(done.stderr, lines=3)}")
    return kinds


def _make_links(sandbox: Sandbox, target: Path, paths: Sequence[str]) -> list[bytes]:
    for path, kind in zip(paths, kinds := _kinds(sandbox, paths), strict=True):
        link = target / path
        if kind.startswith(b"link:") and _has_no_link(link.parent) and not os.path.lexists(link):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.fsdecode(kind.removeprefix(b"link:")))
    return kinds


def _git(
    folder: Path, *args: str, stdin: bytes = b"", env: Mapping[str, str] = {}, limit: int = 4 * PATCH_LIMIT
) -> Completed:
    command = Command(["git", *args], _GIT_TIMEOUT_S, str(folder), env, stdin, output_limit=limit)
    return run_process(command, base_env={"PATH": os.environ.get("PATH", os.defpath), **_GIT_ENV})


def _checked(done: Completed) -> bytes:
    if done.exit_code:
        raise TrialError(f"git failed on the host: {tail(done.stderr)}", kind="git_failed")
    return done.stdout


def _paths(listing: bytes) -> list[str]:
    return [os.fsdecode(name) for name in listing.split(b"\0") if name]


def _listing(paths: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(path) + b"\0" for path in paths)


def _missing_part(tree: Path, path: str) -> str | None:
    names = path.split("/")
    starts = ("/".join(names[:end]) for end in range(1, len(names) + 1))
    return next((start for start in starts if not os.path.lexists(f"{tree}/{start}")), None)


def _has_no_link(path: Path) -> bool:
    return os.path.realpath(path) == str(path)


def _remove_repositories(tree: Path) -> list[Path]:
    """Git would read their configuration, and leave their files out. Returns the virtual environments seen."""
    environments = []
    for folder, folders, files in os.walk(tree):
        _remove(Path(folder, name) for name in (*folders, *files) if name.lower() == ".git")
        environments += [Path(folder)] * ("pyvenv.cfg" in files)
    return environments


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _size(path: Path) -> int:
    return path.lstat().st_size if os.path.lexists(path) else 0


def _disk_is_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < 32 * PATCH_LIMIT


def _workspace_too_large() -> BadWorkspace:
    limits = f"{WORKSPACE_LIMIT >> 30} GiB, {MOST_ENTRIES:,} files or {_MOST_LINKS:,} links"
    return BadWorkspace(f"the workspace is past its limit: {limits}", "patch_too_large")
