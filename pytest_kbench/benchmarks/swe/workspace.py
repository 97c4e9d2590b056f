"""The repository inside a sandbox: clearing its future, patching it and copying it out."""

import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.sandbox import Command, Completed, Sandbox
from pytest_kbench.sandboxes.transfer import MOST_ENTRIES
from pytest_kbench.system.patches import changes, to_bytes, to_text
from pytest_kbench.system.process import run_process
from pytest_kbench.system.scratch import scratch_folder
from pytest_kbench.system.text import tail

PATCH_LIMIT = 16 * 2**20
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


class BadWorkspace(Exception):
    """What the agent left cannot be made into a patch. `kind` becomes the result's `failureKind`."""

    def __init__(self, message: str, kind: str = "workspace_unreadable") -> None:
        super().__init__(message)
        self.kind = kind


class Snapshot:
    """Makes the files in `tree` the only commit of a new repository there."""

    def __init__(self, tree: Path, tracked: bytes | None = None) -> None:
        """With the NUL-separated `tracked` paths, other files that git ignores stay out."""
        self.tree = tree
        self._changed = False
        remove_repositories(tree)
        _checked(_git(tree, "-c", "init.defaultBranch=main", "init", "-q", "--template="))
        with open(tree / ".git/config", "a") as config:  # so that an agent can commit
            config.write("[user]\nname = agent\nemail = agent@localhost\n")
        (tree / ".git/info").mkdir()
        (tree / ".git/info/attributes").write_text(_ATTRIBUTES)
        (tree / ".git/info/exclude").write_text("".join(f"{name}/\n" for name in _CACHES))
        one_pack = ("-c", "core.bigFileThreshold=1", "-c", "core.compression=1")
        _checked(_git(tree, *one_pack, "add", "-A", *(["-f"] if tracked is None else [])))
        if tracked:
            files = [name for name in tracked.split(b"\0") if os.path.isfile(tree / os.fsdecode(name))]
            _checked(_git(tree, "update-index", "--add", "-z", "--stdin", stdin=b"\0".join(files)))
        commit = ("commit", "-q", "--allow-empty", "-m", "Starting point")
        _checked(_git(tree, "-c", "maintenance.auto=false", "-c", "gc.auto=0", *commit))

    def diff(self, work: Path) -> str:
        """From the starting tree to the untrusted folder `work`. Raises `BadWorkspace`."""
        remove_repositories(work)
        self._remove_new_environments(work)
        shutil.copy(self.tree / ".git/index", index := f"{work}.index")
        # The agent's blobs stay out of the repository, which goes into the grader's sandbox.
        os.mkdir(objects := f"{work}.objects")
        env = {
            "GIT_DIR": str(self.tree / ".git"),
            "GIT_WORK_TREE": str(work),
            "GIT_INDEX_FILE": index,
            "GIT_OBJECT_DIRECTORY": objects,
            "GIT_ALTERNATE_OBJECT_DIRECTORIES": str(self.tree / ".git/objects"),
        }

        def git(*args: str) -> bytes:
            done = _git(work, *args, env=env, limit=PATCH_LIMIT)
            if done.truncated or len(done.stdout) > PATCH_LIMIT:
                raise _too_large()
            if done.exit_code and b"No space left on device" in done.stderr and _disk_is_full(work):
                _checked(done)
            if done.exit_code:
                raise BadWorkspace(f"git cannot read the workspace: {tail(done.stderr, lines=3)}")
            return done.stdout

        touched = git("ls-files", "-z", "--others", "--modified", "--exclude-standard").split(b"\0")
        if touched == [b""]:
            return ""
        if sum(_size(work / os.fsdecode(name)) for name in touched if name) > 16 * PATCH_LIMIT:
            raise _too_large()
        git("-c", "core.compression=0", "add", "-A")
        return to_text(git("diff", "--cached", "--binary", "--no-renames", "--no-ext-diff", "HEAD"))

    def _remove_new_environments(self, work: Path) -> None:
        """A virtual environment is no part of a fix, and one alone can pass the patch's limit."""
        for folder, _, files in os.walk(work):
            if "pyvenv.cfg" in files and not os.path.lexists(self.tree / os.path.relpath(folder, work)):
                shutil.rmtree(folder)

    def reset(self) -> None:
        if self._changed:
            _checked(_git(self.tree, "reset", "-q", "--hard"))
            self._changed = False

    def apply(self, patch: str) -> str | None:
        """Change `tree` until the next `reset`. Returns git's complaint if the patch does not apply."""
        if not patch:
            return None
        self._changed = True
        return apply_on_host(self.tree, patch, "--index")

    def read(self, path: str) -> str:
        """A file of `tree` as it is now; empty for anything else, and for what lies behind a link."""
        file = self.tree / path
        return (
            to_text(file.read_bytes()) if os.path.realpath(file) == str(file) and os.path.isfile(file) else ""
        )


def apply_on_host(tree: Path, patch: str, *options: str) -> str | None:
    """Returns git's complaint if `patch` does not apply, even with less context."""
    alone = {"GIT_CEILING_DIRECTORIES": str(tree.parent)}
    for leeway in ((), ("-C1", "--ignore-whitespace")):
        done = _git(tree, "apply", "--whitespace=nowarn", *options, *leeway, stdin=to_bytes(patch), env=alone)
        if not done.exit_code:
            return None
    return tail(done.stderr) or "git apply failed"


def copy_starting_tree(source: Path, commit: str, target: Path, private: Sequence[Path]) -> None:
    """Fill `target` from a row's `repo_path`: with `commit` if it is a checkout, else as it stands."""
    secret = [str(path) for path in private if path != source and path.is_relative_to(source)]
    if (source / ".git").exists():
        theirs = {"GIT_DIR": str(source / ".git"), "GIT_WORK_TREE": str(source)}
        aside = theirs | {"GIT_WORK_TREE": str(target), "GIT_INDEX_FILE": f"{target}.index"}
        target.mkdir()
        wanted = ("--end-of-options", f"{commit}^{{tree}}")
        if commit:
            if (done := _git(target, "read-tree", "--reset", "-u", *wanted, env=aside)).exit_code:
                # The folder as it stands probably has the fix.
                raise TrialError(
                    f"base_commit: {source} cannot give {commit} ({tail(done.stderr, lines=1)}). Fetch it, as with "
                    "`git fetch --unshallow`, or remove base_commit to start from the folder as it stands.",
                    status="benchmark_error",
                    kind="bad_row",
                )
            _remove(target / os.path.relpath(path, source) for path in secret)
            return
        ignored = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
        listing = _checked(_git(source, *ignored, env=theirs))
        secret += [str(source / os.fsdecode(name)) for name in listing.split(b"\0") if name]
    left_out = frozenset(secret)

    def skipped(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if name in (".git", *_CACHES) or f"{folder}/{name}" in left_out]

    shutil.copytree(source, target, symlinks=True, ignore=skipped, dirs_exist_ok=True, copy_function=_copy)
    for folder, _, _ in os.walk(target):
        os.chmod(folder, 0o755)


def _copy(source: str, target: str) -> None:
    """The copy is writable even where the dataset is not."""
    shutil.copyfile(source, target)
    os.chmod(target, 0o755 if os.stat(source).st_mode & 0o100 else 0o644)


def _git(
    folder: Path, *args: str, stdin: bytes = b"", env: Mapping[str, str] = {}, limit: int = 4 * PATCH_LIMIT
) -> Completed:
    command = Command(["git", *args], _GIT_TIMEOUT_S, str(folder), env, stdin, output_limit=limit)
    return run_process(command, base_env={"PATH": os.environ.get("PATH", os.defpath), **_GIT_ENV})


def _checked(done: Completed) -> bytes:
    if done.exit_code:
        raise TrialError(f"git failed on the host: {tail(done.stderr)}", kind="git_failed")
    return done.stdout


def remove_repositories(tree: Path) -> None:
    """Git would read their configuration, and leave their files out."""
    for folder, folders, files in os.walk(tree):
        _remove(Path(folder, name) for name in (*folders, *files) if name.lower() == ".git")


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


def _too_large() -> BadWorkspace:
    return BadWorkspace(f"the patch is larger than the limit of {PATCH_LIMIT >> 20} MiB", "patch_too_large")


WORKSPACE_LIMIT = 4 * 2**30
_MOST_LINKS = 10_000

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

_READ_LINKS = r"""
while IFS= read -r -d '' path; do
    if [ -L "$path" ]; then printf 'link:'; readlink -n -- "$path"; fi
    if [ ! -L "$path" ] && [ -f "$path" -o -d "$path" ]; then printf content; fi
    printf '\0'
done
"""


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
    if done.exit_code != _NO_GIT:
        return (tail(done.stdout) or f"exit code {done.exit_code}") if done.exit_code else None
    with scratch_folder() as scratch:
        copy_out(sandbox, tree := scratch / "tree")
        remove_repositories(tree)
        if complaint := apply_on_host(tree, patch):
            return complaint
        if gone := [change.old for change in changes(patch) if change.old and change.old != change.new]:
            sandbox.exec(Command(["rm", "-f", "--", *gone], 300))
        sandbox.put(tree, sandbox.workdir)
    return None


def copy_out(sandbox: Sandbox, target: Path) -> None:
    """Copy the workspace to the host. No program of the sandbox has a say in what a file holds."""
    left_out = sandbox.get(sandbox.workdir, target, limit=WORKSPACE_LIMIT)
    if left_out is None or target.is_symlink() or not target.is_dir():
        raise BadWorkspace(f"the workspace {sandbox.workdir} is gone")
    if not left_out:
        return
    too_large = BadWorkspace(
        f"the workspace is past its limit: {WORKSPACE_LIMIT >> 30} GiB, {MOST_ENTRIES:,} files or "
        f"{_MOST_LINKS:,} links",
        "patch_too_large",
    )
    if len(left_out) > _MOST_LINKS:
        raise too_large
    paths = b"".join(os.fsencode(path) + b"\0" for path in left_out)
    done = sandbox.exec(Command(["bash", "-c", _READ_LINKS], 120, stdin=paths, phase="agent"))
    kinds = done.stdout.split(b"\0")[:-1]
    if done.exit_code or len(kinds) != len(left_out):
        raise BadWorkspace(f"the workspace's links cannot be read: {tail(done.stderr, lines=3)}")
    if b"content" in kinds:
        raise too_large
    for path, kind in zip(left_out, kinds, strict=True):
        link = target / os.path.relpath(path, sandbox.workdir)
        if kind.startswith(b"link:") and Path(os.path.realpath(link.parent)).is_relative_to(target):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.fsdecode(kind.removeprefix(b"link:")))
