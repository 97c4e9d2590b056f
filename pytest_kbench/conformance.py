"""What every sandbox promises, as tests that the author of a provider can run (see docs/extending.md)."""

import contextlib
import hashlib
import http.server
import os
import random
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.sandbox import Command, Completed, Mount, Sandbox, SandboxProvider, SandboxSpec

__all__ = ["SandboxConformance"]


def _sh(sandbox: Sandbox, script: str, timeout_s: float = 120, **options: Any) -> Completed:
    return sandbox.exec(Command(["bash", "-c", script], timeout_s, **options))


def _out(sandbox: Sandbox, script: str, **options: Any) -> str:
    done = _sh(sandbox, script, **options)
    assert done.exit_code == 0, done
    return done.stdout.decode().strip()


def _nap() -> str:
    """A `sleep` command that no other test runs."""
    return f"sleep 300.{int.from_bytes(os.urandom(4)):010}"


def _running(sandbox: Sandbox, command: str) -> int:
    """How many processes that the sandbox can see run exactly this command."""
    script = (
        'for file in /proc/[0-9]*/cmdline; do mapfile -d "" words <$file && echo "${words[*]}"; done; true'
    )
    return _out(sandbox, script).splitlines().count(command)


def _running_on_host(command: str) -> int:
    count = 0
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            count += file.read_bytes() == command.replace(" ", "\0").encode() + b"\0"
    return count


class _Hello(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"got {self.path}".encode())

    def log_message(self, *arguments: object) -> None:
        pass


class SandboxConformance:
    """Subclass it as `TestYourSandbox`, beside a fixture `provider` whose scope is the class or wider.

    The provider's default image needs bash and the core utilities.
    """

    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(
        cls, provider: SandboxProvider, tmp_path_factory: pytest.TempPathFactory
    ) -> Iterator[Sandbox]:
        mounted = tmp_path_factory.mktemp('odd, "name"')
        (mounted / "tool").write_text("mounted")
        spec = SandboxSpec(
            workdir="/testbed",
            folders=("/logs/verifier",),
            env={"FROM_SPEC": "spec", "BOTH": "spec"},
            mounts=(Mount(mounted, "/opt/tools"),),
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HOST_SECRET", "hush")
            with provider.start(spec) as sandbox:
                yield sandbox

    def test_layout(self, sandbox: Sandbox) -> None:
        script = f"pwd; ls -A {sandbox.path('/logs/verifier')}; cat {sandbox.path('/opt/tools')}/tool; touch ~/mine"
        assert _out(sandbox, script) == f"{sandbox.workdir}\nmounted"
        assert sandbox.workdir == sandbox.path("/testbed")

    def test_streams_and_exit_code(self, sandbox: Sandbox) -> None:
        done = _sh(sandbox, "cat; echo warning >/dev/stderr; exit 3", stdin=b"\xff\0in")
        assert (done.exit_code, done.stdout, done.stderr, done.timed_out) == (
            3,
            b"\xff\0in",
            b"warning\n",
            False,
        )
        assert _out(sandbox, "echo 1; echo 2 >&2; echo 3", merge_stderr=True) == "1\n2\n3"

    def test_commands_that_cannot_run_or_are_killed(self, sandbox: Sandbox) -> None:
        assert sandbox.exec(Command(["no-such-program"], 60)).exit_code == 127
        assert _sh(sandbox, "true", cwd="no/such/folder").exit_code == 127
        assert _sh(sandbox, "true", env={"HUGE": "x" * 3_000_000}).exit_code == 126
        killed = _sh(sandbox, "kill -KILL $$")
        assert (killed.exit_code, killed.out_of_memory) == (137, False)

    def test_text_stays_text(self, sandbox: Sandbox) -> None:
        nasty = "a 'b' \"c\" $(id) `id` \\ \n --é"
        script = 'printf "%s|" "$1" "$VALUE" "$FROM_SPEC" "$BOTH" "${HOST_SECRET-unset}" "$HOME"'
        env = {"VALUE": nasty, "BOTH": "command", "HOME": "/elsewhere"}
        done = sandbox.exec(Command(["bash", "-c", script, "bash", nasty], 60, env=env))
        assert done.stdout.decode() == f"{nasty}|{nasty}|spec|command|unset|/elsewhere|"

    def test_large_input_whether_read_or_not(self, sandbox: Sandbox) -> None:
        data = random.Random(0).randbytes(300_000)
        assert _out(sandbox, "echo unread", stdin=data) == "unread"
        assert _out(sandbox, "sha256sum", stdin=data).split()[0] == hashlib.sha256(data).hexdigest()

    def test_output_keeps_its_start_and_end(self, sandbox: Sandbox) -> None:
        seen: list[int] = []
        script = "echo start; head -c 5000000 /dev/zero; echo end"
        done = _sh(sandbox, script, output_limit=20, on_stdout=lambda chunk: seen.append(len(chunk)))
        assert done.truncated
        assert done.stdout == b"start\n\0\0\0\0\n[4999990 bytes left out]\n\0\0\0\0\0\0end\n"
        assert sum(seen) == 5_000_010

    def test_a_service_outlives_its_command_and_can_go_on_writing(
        self, sandbox: Sandbox, tmp_path: Path
    ) -> None:
        service = "until [ -e go ]; do sleep 0.05; done; head -c 1000000 /dev/zero && echo >&2 && touch wrote"
        assert _out(sandbox, f"({service}) & echo started") == "started"
        _out(sandbox, "touch go; until [ -e wrote ]; do sleep 0.05; done", timeout_s=60)

    def test_timeout_kills_all_that_the_command_started_and_nothing_else(self, sandbox: Sandbox) -> None:
        service, child = _nap(), _nap()
        _out(sandbox, f"setsid {service} &")
        script = (
            f"trap '' TERM; (setsid {child} &); (env -i {child} &); {child} & echo so far; yes >/dev/stderr"
        )
        timeout_s = 0.5
        while not (
            done := _sh(sandbox, script, timeout_s)
        ).stdout:  # a busy machine may not even have started it
            timeout_s *= 3
        assert (done.exit_code, done.timed_out, done.stdout) == (124, True, b"so far\n")
        assert (_running(sandbox, child), _running(sandbox, service)) == (0, 1)
        sandbox.kill_processes()
        assert _running(sandbox, service) == 0
        assert _out(sandbox, "echo alive") == "alive"

    def test_a_timeout_before_the_command_has_started(self, sandbox: Sandbox) -> None:
        child = _nap()
        assert _sh(sandbox, child, 0.001).timed_out
        assert _running(sandbox, child) == 0

    def test_put_and_get(self, sandbox: Sandbox, tmp_path: Path) -> None:
        tree = tmp_path / "tree"
        (tree / "deep/empty").mkdir(parents=True)
        (tree / "deep/line\nbreak é").write_bytes(b"\0\xff")
        (tree / "run.sh").write_text("#!/bin/sh\necho ran")
        (tree / "run.sh").chmod(0o700)
        (tree / "link").symlink_to("run.sh")
        target = sandbox.path("/new/it's here")
        sandbox.put(b"kept", f"{target}/before")
        sandbox.put(tree, target)
        assert _out(sandbox, "./link; ln before again; mkfifo pipe", cwd=target) == "ran"

        back = tmp_path / "back"
        assert sorted(sandbox.get(target, back) or ()) == [f"{target}/link", f"{target}/pipe"]
        files = {str(path.relative_to(back)): path.read_bytes() for path in back.rglob("*") if path.is_file()}
        assert files == {
            "again": b"kept",
            "before": b"kept",
            "deep/line\nbreak é": b"\0\xff",
            "run.sh": b"#!/bin/sh\necho ran",
        }
        assert (back / "deep/empty").is_dir() and os.access(back / "run.sh", os.X_OK)
        assert sandbox.get(f"{target}/missing/too", tmp_path / "missing") is None
        assert sandbox.get(f"{target}/pipe", tmp_path / "pipe") == [f"{target}/pipe"]

    def test_put_of_sizes_that_end_near_a_read_buffers_end(self, sandbox: Sandbox) -> None:
        for size in (62_464, 96_256):
            sandbox.put(b"a" * size, "sized.bin")
            assert _out(sandbox, "wc -c <sized.bin") == str(size)

    def test_get_leaves_out_what_is_past_the_limit(self, sandbox: Sandbox, tmp_path: Path) -> None:
        _out(sandbox, "mkdir sized; head -c 2000 /dev/zero >sized/a; echo small >sized/b")
        assert sandbox.get("sized", tmp_path / "sized", limit=1000) == [f"{sandbox.workdir}/sized/a"]
        assert os.listdir(tmp_path / "sized") == ["b"]

    def test_links_never_lead_to_host_files(self, sandbox: Sandbox, tmp_path: Path) -> None:
        (host := tmp_path / "host").mkdir()
        (host / "file").write_text("the host's")
        _out(
            sandbox,
            f"mkdir -p trap/in; cd trap; ln -s {host} folder; ln -s {host}/file file; ln -s {host} in/host",
        )
        for name in ("file", "folder", "folder/file"):
            assert sandbox.get(f"trap/{name}", tmp_path / "got") == [f"{sandbox.workdir}/trap/{name}"]
        assert not (tmp_path / "got").exists()

        (tree := tmp_path / "tree/host").mkdir(parents=True)
        (tree / "file").write_text("new")
        sandbox.put(b"new", "trap/file")
        sandbox.put(tree, "trap/folder")
        sandbox.put(tree.parent, "trap/in")
        assert _out(sandbox, "find trap -type l; cat trap/{file,folder/file,in/host/file}") == "newnewnew"
        assert (host / "file").read_text() == "the host's"

    def test_put_replaces_what_is_in_the_way(self, sandbox: Sandbox, tmp_path: Path) -> None:
        (tmp_path / "test.sh").write_text("real")
        _out(sandbox, "mkdir -p blocked/test.sh/inside; touch was-a-file")
        sandbox.put(tmp_path, "blocked")
        sandbox.put(tmp_path, "was-a-file")
        assert _out(sandbox, "cat blocked/test.sh was-a-file/test.sh") == "realreal"

    def test_runtimes_can_start_themselves(self, sandbox: Sandbox) -> None:
        python = (
            "import subprocess, sys; subprocess.run([sys.executable, '-c', 'import ssl, zlib; print(6 * 7)'])"
        )
        node = (
            "process.stdout.write(require('child_process').execFileSync(process.execPath, ['-p', '6 * 7']))"
        )
        for argv in ([sandbox.program("python3"), "-c", python], [sandbox.program("node"), "-e", node]):
            done = sandbox.exec(Command(argv, 60))
            assert (done.stdout, done.stderr) == (b"42\n", b"")

    def test_reach(self, sandbox: Sandbox) -> None:
        fetch = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).read().decode())"
        with http.server.HTTPServer(("127.0.0.1", 0), _Hello) as server:
            try:
                url = f"{sandbox.reach(server.server_port)}/hello"
            except TrialError as error:
                if error.status != "unsupported_capability":
                    raise
                pytest.skip(str(error))
            threading.Thread(target=server.handle_request, daemon=True).start()
            assert (
                sandbox.exec(Command([sandbox.program("python3"), "-c", fetch, url], 60)).stdout
                == b"got /hello\n"
            )

    def test_nothing_is_left_after_an_interruption(self, provider: SandboxProvider) -> None:
        child = _nap()

        def interrupt(chunk: bytes) -> None:
            deadline = time.monotonic() + 20
            while _running_on_host(child) < 2:
                if time.monotonic() > deadline:
                    pytest.skip("the sandbox's processes cannot be seen from this machine")
                time.sleep(0.05)
            raise KeyboardInterrupt

        if provider.isolation == "remote":
            pytest.skip("the sandbox's processes cannot be seen from this machine")
        with pytest.raises(KeyboardInterrupt), provider.start(SandboxSpec()) as sandbox:  # noqa: PT012
            _out(sandbox, f"setsid {child} & mkdir -p locked/in; chmod 0 locked")
            _sh(sandbox, f"{child} & echo now; wait", on_stdout=interrupt)
        assert _running_on_host(child) == 0
        if provider.isolation == "none":
            assert not os.path.exists(sandbox.workdir)
