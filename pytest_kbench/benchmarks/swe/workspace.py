"""The repository inside a sandbox: clearing its future, patching it and copying it out."""

import os
from pathlib import Path

from pytest_kbench.benchmarks.swe.snapshot import BadWorkspace, apply_on_host, remove_repositories
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.sandbox import Command, Sandbox
from pytest_kbench.sandboxes.transfer import MOST_ENTRIES
from pytest_kbench.system.patches import changes, to_bytes
from pytest_kbench.system.scratch import scratch_folder
from pytest_kbench.system.text import tail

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
