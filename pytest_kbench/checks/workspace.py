"""Checks of what the agent left in its working folder."""

from collections.abc import Callable

from pytest_kbench.checks.shape import check_workspace_path
from pytest_kbench.checks.work import Finding, Params, Unknown, Work
from pytest_kbench.records.sandbox import Command
from pytest_kbench.system.scratch import scratch_folder
from pytest_kbench.system.text import tail

LARGEST_FILE = 8 * 2**20
COMMAND_TIMEOUT_S = 60


def of_file(compare: Callable[[str, Params], Finding]) -> Callable[[Work, Params], Finding]:
    """The check that applies `compare` to the file at `path`."""

    def check(work: Work, params: Params) -> Finding:
        path, sandbox = params["path"], work.workspace
        with scratch_folder() as folder:
            copy = folder / "copy"
            if sandbox.get(f"{sandbox.workdir}/{path}", copy, limit=LARGEST_FILE) is None:
                return False, f"{path} does not exist"
            if not copy.is_file():
                raise Unknown(f"{path} is a folder, a link, or larger than {LARGEST_FILE // 2**20} MiB")
            passed, detail = compare(copy.read_text(encoding="utf-8-sig", errors="replace"), params)
        return passed, f"{path}: {detail}"

    return check


def validate_path(params: Params) -> None:
    check_workspace_path(params["path"], ("path",))


def command_exits(work: Work, params: Params) -> Finding:
    command, wanted = params["command"], params.get("code", 0)
    argv = ["sh", "-c", command] if isinstance(command, str) else command
    timeout_s = params.get("timeout", COMMAND_TIMEOUT_S) * work.timeout_multiplier
    done = work.workspace.exec(Command(argv, timeout_s, merge_stderr=True))
    shown = command if isinstance(command, str) else " ".join(command)
    if done.timed_out:
        return False, f"`{shown}` passed its limit of {timeout_s:g} s"
    if done.exit_code == wanted:
        return True, f"`{shown}` exited with {wanted}"
    return False, f"`{shown}` exited with {done.exit_code}, not {wanted}\n{tail(done.stdout)}".strip()
