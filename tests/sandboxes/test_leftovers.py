"""Host processes and folders: bounded while a worker lives, and gone after it is killed."""

import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_kbench.records.sandbox import Command, SandboxSpec
from pytest_kbench.system.process import child_process, run_process
from tests.support.outside import REPOSITORY
from tests.support.sandboxing import eventually, nap, out, provider_of, running

WORKER = """
import os, sys
from pytest_kbench.records.sandbox import *
from pytest_kbench.records.settings import Settings
from tests.support.sandboxing import KINDS

kind, script = sys.argv[1:]
with KINDS[kind](Settings()).start(SandboxSpec()) as sandbox:
    sandbox.put(b"copied", "file")
    sandbox.exec(Command(["sh", "-c", script], 300))
"""
SWEEP = "from pytest_kbench.system.scratch import sweep; sweep()"


@pytest.fixture
def python(tmp_path, kbench_cache):
    """Starts Python code whose temporary folders go to `tmp_path`."""
    started = []

    def start(code, *args, env=None):
        env = os.environ | {"TMPDIR": str(tmp_path), "KBENCH_CACHE_DIR": str(kbench_cache)} | (env or {})
        options = {"cwd": REPOSITORY, "stdout": subprocess.PIPE, "start_new_session": True}
        started.append(subprocess.Popen([sys.executable, "-c", code, *args], env=env, **options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def lifeline_of(worker):
    children = Path(f"/proc/{worker.pid}/task/{worker.pid}/children").read_text().split()
    (pid,) = [int(pid) for pid in children if b"kbench-lifeline" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    return pid


@pytest.mark.parametrize("kind", ["local", "bwrap", pytest.param("podman", marks=pytest.mark.slow)])
def test_nothing_is_left_after_sigkill(request, kind, python, tmp_path):
    child = nap()
    with provider_of(kind, request):
        worker = python(WORKER, kind, f"(setsid {child} &); (env -i {child} &); {child}")
    eventually(lambda: running(child) == 3)
    os.killpg(worker.pid, signal.SIGKILL)
    eventually(lambda: not running(child) and not os.listdir(tmp_path))
    if kind == "podman":
        eventually(lambda: not request.getfixturevalue("podman").containers())


def test_sweep_takes_only_what_is_ours_and_dead(python, tmp_path):
    living, orphan = nap(), nap()
    python(WORKER, "local", living)
    doomed = python(WORKER, "local", orphan)
    eventually(lambda: running(living) and running(orphan))
    os.kill(lifeline_of(doomed), signal.SIGKILL)
    doomed.kill()
    doomed.wait()
    (tmp_path / "kbench-notes").mkdir(0o700)
    (tmp_path / "kbench-1-00000000").mkdir(0o700)
    before = set(os.listdir(tmp_path))

    assert python(SWEEP).wait() == 0
    (gone,) = before - set(os.listdir(tmp_path))
    assert gone.startswith(f"kbench-{doomed.pid}-")
    assert (running(living), running(orphan)) == (1, 0)


@pytest.mark.slow
def test_sweep_removes_the_containers_of_a_dead_run(podman, python, tmp_path):
    reserve = f"""
import time
from pytest_kbench.sandboxes.container.engine import ContainerOptions, ContainerEngine
engine = ContainerEngine("podman", ContainerOptions())
with engine.new_container() as reserved:
    engine.call("create", *reserved.flags, "{podman.bare}", "true")
    print(flush=True)
    time.sleep(300)
"""
    worker = python(reserve, env=podman.env)
    worker.stdout.readline()
    os.kill(lifeline_of(worker), signal.SIGKILL)
    worker.kill()
    worker.wait()
    assert len(podman.containers()) == 1
    # A sweep gives up on a slow engine, and leaves the rest to the next one.
    eventually(lambda: python(SWEEP).wait() == 0 and not os.listdir(tmp_path))
    assert podman.containers() == []


def test_a_folder_of_any_depth_is_removed(python):
    code = """
import os, subprocess
from pytest_kbench.system.scratch import scratch_folder
with scratch_folder() as folder:
    subprocess.run(["mkdir", "-p", "d/" * 1500], cwd=folder, check=True)
print(os.path.exists(folder))
"""
    assert python(code, env={"TMPDIR": "/dev/shm"}).stdout.read() == b"False\n"  # a disk is slow at this


@pytest.mark.slow
def test_a_gigabyte_of_output_takes_little_memory(python):
    code = """
import os, re
from pytest_kbench.records.sandbox import Command
from pytest_kbench.system.process import run_process
done = run_process(Command(["head", "-c", "1000000000", "/dev/zero"], 300), base_env=os.environ)
print(len(done.stdout) // 2**20, re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""
    kept_mb, peak_kb = map(int, python(code).stdout.read().split())
    assert kept_mb == 8 and peak_kb < 100_000


def test_kept_output_is_exact_at_any_limit():
    chance = random.Random(0)
    for _ in range(60):
        data = chance.randbytes(chance.choice([0, 1, 10, 70_000, 200_000]))
        limit = chance.choice([0, 1, 2, 9, 10, 11, 65_536, 140_001, 200_000])
        done = run_process(Command(["cat"], 60, stdin=data, output_limit=limit), base_env=os.environ)
        note = b"\n[%d bytes left out]\n" % (len(data) - limit)
        cut = data[: limit // 2] + note + data[len(data) - (limit - limit // 2) :]
        assert (done.stdout, done.truncated) == ((cut, True) if len(data) > limit else (data, False))


def test_a_child_without_our_variables_is_found_by_its_session():
    child = nap()
    script = f"env -i {child} & until pgrep -fx '{child}'; do sleep 0.02; done"
    assert run_process(Command(["sh", "-c", script], 60), base_env=os.environ).stdout
    assert running(child) == 0


def test_a_long_lived_child():
    helper = nap()
    with child_process(["sh", "-c", f"setsid {helper} & exec cat"], env=os.environ) as child:
        child.stdin.write(b"ping\n")
        child.stdin.flush()
        assert child.stdout.readline() == b"ping\n"
        eventually(lambda: running(helper))
    assert (child.returncode, running(helper)) == (-signal.SIGKILL, 0)


def test_in_place_has_the_users_folder_and_environment(request, tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", "mine")
    service = nap()
    with provider_of("local", request) as provider, provider.start(SandboxSpec(in_place=tmp_path)) as sandbox:
        assert (
            out(sandbox, f"echo $MINE ${{KBENCH_ROOT-no folder}} | tee kept; setsid {service} &")
            == "mine no folder"
        )
        eventually(lambda: running(service))
    assert (os.listdir(tmp_path), running(service)) == (["kept"], 0)
