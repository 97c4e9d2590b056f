"""What `bwrap` and containers promise beyond `local`: a file system, processes and a network of their own."""

import os
import random
import socket
import socketserver

import pytest

from pytest_kbench.records.sandbox import OFFLINE, Command, Mount, Network, SandboxSpec
from pytest_kbench.sandboxes.own_network import allows
from tests.support.sandboxing import eventually, nap, out, provider_of, running, serving, sh

FETCH = """
import sys, urllib.request
for url in sys.argv[1:]:
    try:
        print(urllib.request.urlopen(url, timeout=30).read().decode().strip())
    except OSError as error:
        print(getattr(error, "code", "unreachable"))
"""
TUNNEL = """
import http.client, os, sys
connection = http.client.HTTPConnection(os.environ["https_proxy"].removeprefix("http://"))
connection.set_tunnel(sys.argv[1])
connection.request("GET", "/tunnelled")
print(connection.getresponse().read().decode().strip())
"""


@pytest.fixture(scope="module", params=["bwrap", pytest.param("podman", marks=pytest.mark.slow)])
def provider(request):
    with provider_of(request.param, request) as provider:
        yield provider


@pytest.fixture(scope="module")
def sandbox(provider, tmp_path_factory):
    """The agent is offline, and the grader is online."""
    folder = tmp_path_factory.mktemp("mounted")
    (folder / "answers").mkdir()
    for name in ("open.txt", "secret.txt", "answers/1.txt"):
        (folder / name).write_text(name)
    spec = SandboxSpec(
        agent_network=OFFLINE,
        folders=("/logs",),
        mounts=(Mount(folder, "/data"), Mount(folder / "open.txt", "/deep/below/open.txt")),
        hidden=(folder / "answers", folder / "answers/1.txt", folder / "secret.txt", folder / "absent"),
    )
    with provider.start(spec) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def site():
    """Stands for a host on the internet: a proxy is used for any address but 127.0.0.1."""
    with serving(host="127.0.0.2") as server:
        yield f"127.0.0.2:{server.server_port}"


def python(sandbox, code, *args, **options):
    done = sandbox.exec(Command([sandbox.program("python3"), "-uc", code, *args], 120, **options))
    return done.stdout.decode().splitlines() + done.stderr.decode().splitlines()[-1:]


def assert_apart(sandbox):
    """Before anything that would harm this machine if the sandbox were none."""
    assert out(sandbox, "readlink /proc/self/ns/pid") != os.readlink("/proc/self/ns/pid")
    assert sh(sandbox, f"test -e {__file__}").exit_code == 1
    same_programs = out(sandbox, "stat -c %d:%i /usr/bin") == "{0.st_dev}:{0.st_ino}".format(
        os.stat("/usr/bin")
    )
    assert not same_programs or sh(sandbox, "test -w /usr/bin").exit_code == 1


def test_mounts_are_read_only_and_hidden_paths_empty(sandbox):
    assert out(sandbox, "find /data -type f -exec cat {} +") == "open.txt"
    assert sh(sandbox, "touch /data/new || touch /data/answers/new || umount /data/answers").exit_code


def test_another_user(sandbox):
    script = "test -r /deep/below/open.txt && id -u >/logs/who; "
    script += "cat /logs/who >/dev/stdout; grep CapEff /proc/self/status; touch /etc/new 2>&-"
    done = sh(sandbox, script, user="nobody")
    assert (done.exit_code, done.stdout.split()) == (1, [b"65534", b"CapEff:", b"0" * 16])


def test_an_agent_cannot_end_its_sandbox(sandbox):
    assert_apart(sandbox)
    sh(
        sandbox,
        "for signal in INT TERM STOP KILL; do kill -$signal 1; done; kill -KILL -1; echo log >/proc/1/fd/1",
    )
    assert out(sandbox, "echo alive") == "alive"


def test_each_phase_has_its_own_network(sandbox, site):
    with serving() as host_only:
        service = f"{sandbox.program('python3')} -m http.server 8123 --bind 127.0.0.1"
        wait = "until (: </dev/tcp/127.0.0.1/8123) 2>&-; do sleep 0.05; done"
        out(sandbox, f"echo served >page; {service} & {wait}", phase="agent")
        urls = "http://localhost:8123/page", f"http://{site}/a?b", f"http://127.0.0.1:{host_only.server_port}"
        assert python(sandbox, FETCH, *urls, phase="agent") == ["served", "unreachable", "unreachable"]
        assert python(sandbox, FETCH, *urls, phase="grader") == ["served", "got /a?b", "unreachable"]
    assert python(sandbox, TUNNEL, site) == ["got /tunnelled"]


def test_the_agent_cannot_use_the_graders_proxy(sandbox, site):
    env = {"http_proxy": out(sandbox, "echo $http_proxy")}
    assert python(sandbox, FETCH, f"http://{site}/", env=env, phase="agent") == ["unreachable"]


def test_reach_streams_and_survives_kill_processes(sandbox):
    with serving() as server:
        url = f"{sandbox.reach(server.server_port)}/stream"
        sandbox.kill_processes()
        chunks = []

        def seen(chunk):
            chunks.append(chunk)
            server.first_part_seen.set()

        code = "import sys, urllib.request\nfor line in urllib.request.urlopen(sys.argv[1], timeout=30): print(line)"
        lines = python(sandbox, code, url, phase="agent", on_stdout=seen)
    assert lines == ["b'got /stream\\n'", "b'the rest\\n'"]


def test_reach_passes_much_both_ways_and_a_half_close(sandbox):
    code = """
import random, socket, sys, threading
data = random.Random(0).randbytes(30_000_000)
connection = socket.create_connection(("127.0.0.1", int(sys.argv[1].rpartition(":")[2])))
threading.Thread(target=lambda: (connection.sendall(data), connection.shutdown(socket.SHUT_WR))).start()
print(connection.makefile("rb").read() == data + b"bye")
"""

    class Mirror(socketserver.BaseRequestHandler):
        def handle(self):
            while chunk := self.request.recv(2**16):
                self.request.sendall(chunk)
            self.request.sendall(b"bye")

    with serving(Mirror) as server:
        assert python(sandbox, code, sandbox.reach(server.server_port), phase="agent") == ["True"]


def test_allowlist(provider, site):
    with socket.create_server(("127.0.0.2", 0)) as closed:
        nobody_there = closed.getsockname()[1]
    spec = SandboxSpec(agent_network=Network("allowlist", ("127.0.0.2",)), grader_network=OFFLINE)
    with provider.start(spec) as sandbox, serving(host="127.0.0.3") as other:
        other_site = f"127.0.0.3:{other.server_port}"
        urls = f"http://{site}/", f"http://{other_site}/", f"http://127.0.0.2:{nobody_there}"
        assert python(sandbox, FETCH, *urls, phase="agent") == ["got /", "403", "502"]
        assert "403" in python(sandbox, TUNNEL, other_site, phase="agent")[-1]
        assert python(sandbox, FETCH, urls[0], phase="grader") == ["unreachable"]


def test_the_hosts_own_proxy_is_used(sandbox, monkeypatch):
    with serving() as onward:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{onward.server_port}")
        assert python(sandbox, FETCH, "http://127.0.0.2:1/far") == ["got http://127.0.0.2:1/far"]


def test_allowlist_entries():
    network = Network("allowlist", ("Example.org", "*.example.com", "10.1.0.0/16"))
    assert all(
        allows(network, host) for host in ("example.org", "EXAMPLE.ORG.", "a.b.example.com", "10.1.2.3")
    )
    assert not any(allows(network, host) for host in ("example.com", "10.2.0.1", "10.1.2.3.test", ""))
    chance = random.Random(0)
    for _ in range(200):
        extra = "".join(chance.choices("ab-.", k=chance.randint(0, 4))) + "x"
        assert not allows(network, f"{extra}example.org") and not allows(network, f"a.example.com{extra}")


def test_killing_needs_no_program_that_the_agent_can_replace(provider):
    service, child = nap(), nap()
    with provider.start(SandboxSpec()) as sandbox:
        assert_apart(sandbox)
        out(sandbox, f"setsid {service} &")
        eventually(lambda: running(service))
        sh(sandbox, "rm -f /usr/bin/{kill,pkill,ps,cat,ls,grep,timeout} /opt/local/bin/python3")
        assert sh(sandbox, f"setsid {child} & wait", 1).timed_out
        sh(sandbox, "rm -f /bin /lib64 /lib", phase="agent")
        assert sh(sandbox, "true").exit_code in (126, 127)
        sandbox.kill_processes()
        assert (running(service), running(child)) == (0, 0)
