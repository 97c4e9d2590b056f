"""Docker's own client, on podman's API. This tests the client's flags and output, and not Docker's engine."""

import contextlib
import http.server
import json
import os
import socket
import subprocess

import pytest

from tests.support.harbor_tasks import run_tasks, write_task
from tests.support.outside import TOOLS, unavailable
from tests.support.sandboxing import eventually, serving
from tests.support.swe import FIX

pytestmark = pytest.mark.slow

CLIENT = TOOLS / "docker-cli/bin/docker"
REGISTRY = TOOLS / "registry/usr/bin/docker-registry"
# podman's API ignores its own default_ulimits, and asks for more than a machine in CI may allow.
WRAPPER = """#!/bin/sh
echo "$*" >>{folder}/calls
[ "$1" != run ] || {{ shift; set -- run --ulimit nofile=1024:4096 --ulimit nproc=4096:4096 "$@"; }}
exec {client} "$@"
"""


@contextlib.contextmanager
def service(*argv):
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


@pytest.fixture
def docker(podman, project, tmp_path):
    with docker_on(podman, project, tmp_path) as calls:
        yield calls


@contextlib.contextmanager
def docker_on(podman, project, tmp_path):
    """Gives the project the client, and yields a function that lists its calls with one verb."""
    if not (CLIENT.exists() and REGISTRY.exists()):
        unavailable("Docker's client or the registry is not installed")
    (program := tmp_path / "bin/docker").parent.mkdir()
    program.write_text(WRAPPER.format(folder=tmp_path, client=CLIENT))
    program.chmod(0o755)
    api = podman.program.parent / "api.sock"
    api.unlink(missing_ok=True)
    with service(podman.program, "system", "service", "--time=0", f"unix://{api}"):
        eventually(api.exists)
        project.env |= {
            "PATH": f"{program.parent}{os.pathsep}{project.env['PATH']}",
            "DOCKER_HOST": f"unix://{api}",
            "DOCKER_CONFIG": str(tmp_path / "config"),
            "DOCKER_BUILDKIT": "0",
        }
        yield lambda verb: [
            line for line in (tmp_path / "calls").read_text().splitlines() if line.startswith(f"{verb} ")
        ]


@pytest.fixture
def registry(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    host = f"127.0.0.1:{address[1]}"
    storage = {"filesystem": {"rootdirectory": str(tmp_path / "registry")}}
    (config := tmp_path / "registry.yml").write_text(
        json.dumps({"version": "0.1", "storage": storage, "http": {"addr": host}})
    )

    def listens():
        with socket.socket() as client:
            return client.connect_ex(address) == 0

    with service(REGISTRY, "serve", config):
        eventually(listens)
        yield host


def test_it_builds_pulls_and_grades(project, podman, docker, registry):
    name = podman.build(f"{registry}/team/task:1", f"FROM {podman.bare}\nENV ORIGIN=registry")
    podman.run("push", "--quiet", name)
    podman.run("rmi", name)
    passes_if = '[ "$ORIGIN" = {} -a -e done ]; echo $(($? == 0)) > "$logs/reward.txt"'
    tasks = project.path / "tasks"
    prebuilt = f'[environment]\ndocker_image = "{name}"\nworkdir = "/app"'
    write_task(tasks / "pulled", anywhere=False, toml=prebuilt, test=passes_if.format("registry"))
    recipe = f"FROM {podman.bare}\nRUN mkdir /app\nENV ORIGIN=recipe\nWORKDIR /app"
    write_task(tasks / "built", anywhere=False, dockerfile=recipe, test=passes_if.format("recipe"))
    write_task(tasks / "not-solved", anywhere=False, toml=prebuilt, test=passes_if.format("nowhere"))
    project.write("agent/runner.sh", f"[ -d textkit ] && {FIX} || touch done")
    options = "--kbench-sandbox=docker", "--kbench-harness=./agent"

    tb2 = run_tasks(project, *options)
    assert project.statuses() == {"pulled": "ok", "built": "ok", "not-solved": "unresolved"}, tb2
    assert (docker("pull"), len(docker("build"))) == ([f"pull --quiet {name}"], 1)

    swe = project.pytest(
        *("--kbench-benchmark=swe", "--kbench-run-dir=swe", podman.default_image_option, *options),
        *("--kbench-instance=sample__textkit-1", "--kbench-instance=sample__ledger-1"),
    )
    assert project.statuses("swe") == {"sample__textkit-1": "ok", "sample__ledger-1": "unresolved"}, swe
    for result in (*project.results().values(), *project.results("swe").values()):
        assert (result["sandbox"], result["integrity"]) == ("docker", [])
    eventually(lambda: not podman.containers())


def test_dockers_compose_tool(project, compose, tmp_path):
    """This podman has no name server, so the services meet in a volume."""
    if not (tool := TOOLS / "docker-compose/bin/docker-compose").exists():
        unavailable("docker-compose is not installed")
    services = f"""
        x-both: &both
          volumes: ["box:/box"]
          ulimits: {{nofile: 1024, nproc: 4096}}
        services:
          main: {{<<: *both, environment: {{PRICE: $$5}}, depends_on: {{clerk: {{condition: service_healthy}}}}}}
          clerk:
            <<: *both
            image: {compose.bare}
            command: sh -c 'touch /box/open; sleep 600'
            healthcheck: {{test: test -e /box/open, interval: 5s, retries: 30}}
        volumes: {{box: }}
    """
    write_task(
        project.path / "tasks/a",
        anywhere=False,
        toml=f"""
            artifacts = [{{source = "/box/order", service = "clerk"}}]
            environment.docker_image = "{compose.bare}"
        """,
        solve='test -e /box/open && echo "$PRICE" > /box/order && touch done',
        files={"environment/docker-compose.yaml": services},
    )
    with docker_on(compose, project, tmp_path):
        (plugins := tmp_path / "config/cli-plugins").mkdir(parents=True)
        (plugins / tool.name).symlink_to(tool)
        done = run_tasks(project, "--kbench-sandbox=docker")
    assert project.statuses() == {"a": "ok"}, done
    assert (project.path / "run/instances/a/artifacts/task/box/order").read_text() == "$5\n"
    assert not compose.containers() and not compose.run("volume", "ls", "--quiet")


class SpentQuota(http.server.BaseHTTPRequestHandler):
    """The error is the one that the OCI distribution specification names."""

    def do_GET(self):
        body = json.dumps({"errors": [{"code": "TOOMANYREQUESTS", "message": "pull rate limit"}]}).encode()
        self.send_response(200 if self.path == "/v2/" else 429)
        for header in {
            "Content-Type": "application/json",
            "Content-Length": len(body),
            "Retry-After": 0,
        }.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


def test_a_spent_quota_stops_the_run_and_blames_nobody(project, docker):
    with serving(SpentQuota) as server:
        for name in "ab":
            image = f'[environment]\ndocker_image = "127.0.0.1:{server.server_port}/team/{name}"'
            write_task(project.path / "tasks" / name, anywhere=False, toml=image)
        done = run_tasks(project, "--kbench-sandbox=docker", "--kbench-option=container.pull_wait=0.3")
    assert done.code and not project.results(), done
    assert "docker login" in done.text
    assert len(docker("pull")) == 5
