"""Images, and engines that misbehave."""

import os
import shlex
import subprocess
import sys

import pytest

from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.sandbox import OFFLINE, Command, Image, SandboxSpec
from pytest_kbench.records.settings import Settings
from pytest_kbench.sandboxes.container import Docker
from tests.support.outside import REPOSITORY
from tests.support.sandboxing import eventually, out, provider_of, sh

pytestmark = pytest.mark.slow
IN_A_VM = 'for word; do shift; [[ $word = --mount=*/shared,* ]] || set -- "$@" "$word"; done'


@pytest.fixture
def docker(podman, tmp_path, monkeypatch, kbench_cache):
    """Installs a `docker` that logs each call, runs the given shell code, and then hands over to podman."""

    def install(code="", **options):
        (program := tmp_path / "bin/docker").parent.mkdir(exist_ok=True)
        log = shlex.quote(str(tmp_path / "calls"))
        program.write_text(
            f'#!/bin/bash\npodman={podman.program}\necho "$*" >>{log}\n{code}\nexec $podman "$@"\n'
        )
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
        monkeypatch.setenv("KBENCH_CACHE_DIR", str(kbench_cache))
        options = {"image": podman.bare} | options
        return Docker(Settings(options={f"container.{key}": value for key, value in options.items()}))

    install.calls = lambda verb: [
        line for line in (tmp_path / "calls").read_text().splitlines() if line.startswith(f"{verb} ")
    ]
    return install


def context(folder, dockerfile):
    folder.mkdir()
    (folder / "Dockerfile").write_text(dockerfile)
    return Image(context=folder)


def test_the_images_settings_apply_but_not_its_entrypoint(docker, podman, tmp_path):
    recipe = f"""
        FROM {podman.bare}
        RUN useradd -m worker && mkdir -p /logs/old && rm /usr/bin/bash
        ENV FROM_IMAGE="a b"
        WORKDIR /home/worker
        USER worker
        ENTRYPOINT ["false"]
    """
    spec = SandboxSpec(image=context(tmp_path / "task", recipe), folders=("/logs",), cpus=999, memory_mb=512)
    with docker().start(spec) as sandbox:
        script = 'echo "$(whoami) $PWD $HOME $FROM_IMAGE $KEY" $(ls /logs); touch /logs/new; sleep 300 &'
        done = sandbox.exec(Command(["sh", "-c", script], 60, env={"KEY": "dummy-key"}))
        assert (done.stdout, done.stderr) == (b"worker /home/worker /home/worker a b dummy-key\n", b"")
        assert sandbox.exec(Command(["sleep", "300"], 0.5)).timed_out
        sandbox.kill_processes()
        assert (
            sandbox.exec(Command(["pgrep", "-c", "-x", "-r", "RSDT", "sleep"], 60, user="root")).stdout
            == b"0\n"
        )
        assert len(podman.run("ps", "--quiet", "--filter=label=kbench.owner").split()) == 1
    eventually(lambda: not podman.containers())
    assert {f"--cpus={os.cpu_count()}", "--memory=512m", "--pids-limit=4096"} < set(
        docker.calls("run")[0].split()
    )
    assert "dummy-key" not in (tmp_path / "calls").read_text()


def test_an_image_with_nothing_but_sh(docker, podman, tmp_path):
    recipe = f"FROM {podman.bare}\nRUN find /usr/bin -mindepth 1 ! -name sh ! -name dash -delete"
    spec = SandboxSpec(image=context(tmp_path / "task", recipe), folders=("/logs/a",), agent_network=OFFLINE)
    with docker().start(spec) as sandbox:
        sandbox.put(b"echo $PWD $http_proxy >/logs/a/out", "/tests/test.sh")
        assert sandbox.exec(Command(["sh", "/tests/test.sh"], 60)).exit_code == 0
        assert sandbox.get("/logs/a/out", tmp_path / "out") == []
    assert (tmp_path / "out").read_text().startswith("/app http://127.0.0.1:")


USE_IMAGES = """
import pathlib, sys
from pytest_kbench.records.sandbox import *
from pytest_kbench.records.settings import Settings
from pytest_kbench.sandboxes.container import Docker

provider = Docker(Settings(options={"container.remove_images": "true"}))
for line in sys.stdin:
    name = line.strip()
    with provider.start(SandboxSpec(image=Image(context=pathlib.Path(name)) if name[0] == "/" else Image(name=name))):
        pass
    print("used", flush=True)
"""


def test_images_are_made_once_and_removed_by_their_last_user(docker, podman, tmp_path):
    docker(f'[ "$1" != pull ] || exec $podman build -q -t "${{@: -1}}" {tmp_path}/registry')
    context(tmp_path / "registry", f"FROM {podman.bare}\nENV PULLED=1")
    built = context(tmp_path / "task", "from team/base:1 as first\nFROM first\nENV BUILT=1").context

    def present():
        names = podman.run("images", "--format={{.Repository}}").split()
        return {"localhost/kbench", "docker.io/team/base"} & set(names)

    def use(workers, image):
        for worker in workers:
            print(image, file=worker.stdin, flush=True)
        assert [worker.stdout.readline() for worker in workers] == ["used\n"] * len(workers)

    podman.run("rmi", "--ignore", "none", *podman.run("images", "--quiet", "localhost/kbench").split())
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": REPOSITORY}
    with (
        subprocess.Popen([sys.executable, "-c", USE_IMAGES], **options) as one,
        subprocess.Popen([sys.executable, "-c", USE_IMAGES], **options) as two,
    ):
        use([one, two], built)
        use([one], podman.bare)
        assert len(present()) == 2
        use([two], built)
    assert docker.calls("pull") == ["pull --quiet docker.io/team/base:1"]
    assert len(docker.calls("build")) == 1
    assert not present()
    assert not any(podman.bare in call for call in docker.calls("rmi"))


def test_a_runtime_from_a_donor_image(request, podman):
    options = {"container.python_image": podman.python, "container.node_image": podman.bare}
    with provider_of("podman", request, options) as provider, provider.start(SandboxSpec()) as sandbox:
        assert sh(sandbox, "command -v python3 node").stdout == b""
        assert out(sandbox, f"{sandbox.program('python3')} -c 'import ssl, sqlite3; print(6 * 7)'") == "42"
        with pytest.raises(TrialError, match=r"no node could be prepared .* container\.node_image=NAME"):
            sandbox.program("node")
    eventually(lambda: not podman.containers())


def test_an_engine_that_shares_no_folder_with_the_host(docker, tmp_path):
    """As Docker Desktop, for pipes and sockets."""
    provider = docker(IN_A_VM)
    with provider.start(SandboxSpec()) as sandbox:
        done = sh(sandbox, "cat; echo warning >&2; exit 3", stdin=b"in")
        assert (done.exit_code, done.stdout, done.stderr) == (3, b"in", b"warning\n")
        assert sh(sandbox, "sleep 300", 0.5).timed_out
        assert sandbox.reach(4000) == "http://host.docker.internal:4000"
    with (
        pytest.raises(TrialError, match="in a VM") as caught,
        provider.start(SandboxSpec(agent_network=OFFLINE)),
    ):
        pass
    assert caught.value.status == "unsupported_capability"


def test_bad_images(docker, podman, tmp_path):
    provider = docker('[ "$1" != pull ] || { echo manifest unknown >&2; exit 1; }')
    problems = {
        "manifest unknown": Image(name="team/absent"),
        "not the name of an image": Image(name="--privileged"),
        "cannot read the build context": Image(context=tmp_path / "absent"),
        "(?s)build` failed.*the reason": context(
            tmp_path / "broken", f"FROM {podman.bare}\nRUN echo the reason; false"
        ),
        "(?s)run` failed.*/bin/sh": context(tmp_path / "empty", "FROM scratch\nCOPY Dockerfile /"),
    }
    for problem, image in problems.items():
        with pytest.raises(TrialError, match=problem), provider.start(SandboxSpec(image=image)):
            pass
    eventually(lambda: not podman.containers())


def test_an_engine_that_hangs(docker, tmp_path):
    hang = tmp_path / "hang"
    provider = docker(f"[ ! -e {hang} ] || exec sleep 300", timeout="1")
    hang.touch()
    with pytest.raises(UsageError, match="`docker version` did not finish within 1 s"):
        provider.check()
    with pytest.raises(TrialError, match="`docker image` did not finish"), provider.start(SandboxSpec()):
        pass


@pytest.mark.parametrize("verb", ["cp", "exec"])
def test_an_engine_that_hangs_in_a_live_container(docker, podman, verb, tmp_path):
    inspected = tmp_path / "inspected.json"  # so that a busy machine cannot pass the short limit here
    inspected.write_text(podman.run("image", "inspect", podman.bare))
    provider = docker(
        f"case $1 in {verb}) exec sleep 300 ;; image) exec cat {inspected} ;; esac", timeout="2"
    )
    with provider.start(SandboxSpec(image=Image(name=podman.bare))) as sandbox:
        call = (lambda: sandbox.put(b"", "/file")) if verb == "cp" else (lambda: sh(sandbox, "true", 0.1))
        with pytest.raises(TrialError, match=f"`docker {verb}` did not finish") as caught:
            call()
    assert caught.value.status == "infra_error"


def test_a_container_that_dies_is_no_failure_of_the_command(docker, podman):
    with docker().start(SandboxSpec()) as sandbox, pytest.raises(TrialError, match="container has ended"):
        sh(sandbox, "echo now; sleep 300", on_stdout=lambda _: podman.run("kill", *podman.containers()))
    eventually(lambda: not podman.containers())


def test_an_agent_that_blocks_the_tests_gets_no_free_retry(docker):
    with docker().start(SandboxSpec()) as sandbox:
        with pytest.raises(TrialError, match="unable to find user absent"):
            sh(sandbox, "true", user="absent")
        out(
            sandbox,
            "test -e /.kbench && mkdir -p /tests/test.sh && cp /bin/true /bin/rm && userdel games",
            phase="agent",
        )
        assert sh(sandbox, "true", user="games").exit_code == 126
        with pytest.raises(TrialError, match=r"/tests/test\.sh is in the way") as caught:
            sandbox.put(b"", "/tests/test.sh")
    assert caught.value.status == "agent_error"


def test_an_exec_that_the_engine_fails_is_no_failure_of_the_command(docker, tmp_path):
    """Also in a VM, where the client's own exit code 1 looks like a command's."""
    fault = f'[ "$1" = exec -a -e {tmp_path}/down ] && {{ echo Error response from daemon >&2; exit 1; }}'
    with docker(f"{fault}\n{IN_A_VM}").start(SandboxSpec()) as sandbox:
        seen = []
        assert sh(sandbox, "echo hello; exit 1", phase="agent", on_stdout=seen.append).stdout == b"hello\n"
        assert b"".join(seen) == b"hello\n"
        (tmp_path / "down").touch()
        with pytest.raises(TrialError, match="Error response from daemon") as caught:
            sh(sandbox, "true")
    assert (caught.value.status, caught.value.kind) == ("infra_error", "engine_exec")


def test_a_pull_outlasts_a_short_rate_limit(docker, podman, tmp_path):
    pull = f"""[ "$1" != pull ] || {{
        [ $(grep -c ^pull {tmp_path}/calls) = 3 ] && exec $podman build -q -t "${{@: -1}}" {tmp_path}/registry
        echo 'Error response from daemon: toomanyrequests: You have reached your pull rate limit' >&2; exit 1
    }}"""
    context(tmp_path / "registry", f"FROM {podman.bare}\nENV LIMITED=1")
    with docker(pull, pull_wait="0.1").start(SandboxSpec(image=Image(name="team/limited"))) as sandbox:
        assert out(sandbox, "echo $LIMITED") == "1"
    assert len(docker.calls("pull")) == 3


def test_an_image_of_another_platform_is_not_taken_for_the_one_asked(docker, podman):
    own = podman.run("image", "inspect", "--format={{.Architecture}}", podman.bare).strip()
    no_pull = '[ "$1" != pull ] || { echo no matching manifest >&2; exit 1; }'
    with docker(no_pull, platform=f"linux/{own}").start(SandboxSpec()) as sandbox:
        assert out(sandbox, "echo ran") == "ran"
    with (
        pytest.raises(TrialError, match="no matching"),
        docker(no_pull, platform="linux/s390x").start(SandboxSpec()),
    ):
        pass
    assert f"image inspect --platform=linux/s390x {podman.bare}" in docker.calls("image")
