"""What `bwrap` shows of the host, and what it keeps from it."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

import pytest

from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.sandbox import Mount, SandboxSpec
from tests.support.outside import REPOSITORY, need_program
from tests.support.sandboxing import eventually, nap, out, provider_of, running, sh


@pytest.fixture
def provider(request):
    with provider_of("bwrap", request, {"bwrap.max_processes": "40"}) as provider:
        yield provider


def test_host_programs_work_and_host_files_are_out_of_sight(provider, tmp_path):
    with provider.start(SandboxSpec()) as sandbox:
        script = "git init -q; python3 -m pytest --version; awk 'BEGIN { print 1 + 1 }'"
        assert out(sandbox, script, merge_stderr=True) == f"pytest {pytest.__version__}\n2"
        for path in ("/etc/shadow", "/etc/ssh", "/etc/ssl/private", REPOSITORY / "pyproject.toml", tmp_path):
            assert sh(sandbox, f"test -e {path}").exit_code == 1, path
        assert sh(
            sandbox, "test -w /usr/bin || mount -o remount,rw /usr || python3 -c 'import pytest_kbench'"
        ).exit_code
        assert sh(sandbox, "cat /proc/1/environ").exit_code == 1


def test_a_sandbox_that_started_ahead_is_new_and_shows_its_mounts_as_they_are_now(provider, tmp_path):
    shown = tmp_path / "shown"
    spec = SandboxSpec(mounts=(Mount(shown, "/shown"),))
    # The venv of a clone under /tmp is mounted at its own path.
    venv = [Path(sys.prefix).parts[2]] if sys.prefix.startswith("/tmp/") else []
    for version in ("first", "second"):
        shutil.rmtree(shown, ignore_errors=True)
        shown.mkdir()
        (shown / "version").write_text(version)
        for _ in range(3):
            with provider.start(spec) as sandbox:
                seen = out(sandbox, "ls /tmp; touch /tmp/left; cat /shown/version")
                assert seen.splitlines() == [*venv, version]


@pytest.mark.parametrize("kind", ["bwrap", "local"])
@pytest.mark.slow
def test_installs_stay_in_their_sandbox(request, kind, tmp_path):
    need_program("npm")
    with zipfile.ZipFile(tmp_path / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "def main(): print('from pip')")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr(
            "tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr("tiny-1.dist-info/entry_points.txt", "[console_scripts]\ntiny-py = tiny:main\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    (tmp_path / "package.json").write_text(
        json.dumps({"name": "tiny", "version": "1.0.0", "bin": {"tiny-js": "x.js"}})
    )
    (tmp_path / "x.js").write_text("#!/usr/bin/env node\nconsole.log('from npm')")
    install = "pip install -q --no-index *.whl && npm install -g --offline --silent --no-audit . && tiny-py && tiny-js"
    with provider_of(kind, request) as provider:
        with provider.start(SandboxSpec()) as sandbox:
            sandbox.put(tmp_path, sandbox.workdir)
            assert out(sandbox, install) == "from pip\nfrom npm"
        with provider.start(SandboxSpec()) as fresh:
            assert sh(fresh, "which tiny-py || which tiny-js || python3 -c 'import tiny'").exit_code == 1
    assert not Path(sysconfig.get_path("purelib"), "tiny.py").exists()
    assert not shutil.which("tiny-js")


def test_index_settings_pass_without_their_logins(provider, monkeypatch, tmp_path):
    (tmp_path / "pip.conf").write_bytes(
        b"\xef\xbb\xbf[global]\r\nindex-url = https://me:p@ss@index.test/simple\r\n"
    )
    (tmp_path / ".npmrc").write_text("registry = https://npm.test/\n//npm.test/:_authToken=dummy-token\n")
    (tmp_path / "ca.pem").write_text("a certificate")
    for name in ("PIP_INDEX_URL", "npm_config_registry", "NPM_CONFIG_REGISTRY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setenv("https_proxy", "me:dummy-token@proxy.test:3128")
    with provider.start(SandboxSpec()) as sandbox:
        shown = out(sandbox, "echo $PIP_INDEX_URL $npm_config_registry $https_proxy; cat $SSL_CERT_FILE")
        assert shown == "https://index.test/simple https://npm.test/ proxy.test:3128\na certificate"
        assert "dummy-token" not in out(sandbox, "env")
        assert out(sandbox, f"ls -A {tmp_path}") == "ca.pem"


def test_node_from_a_version_manager(provider, monkeypatch, tmp_path):
    (node := tmp_path / ".nvm/v22/bin/node").parent.mkdir(parents=True)
    node.write_text("#!/bin/sh\necho managed")
    node.chmod(0o755)
    monkeypatch.setenv("PATH", f"{node.parent}:{os.environ['PATH']}")
    with provider.start(SandboxSpec()) as sandbox:
        assert out(sandbox, "node") == "managed"


def test_too_many_processes_end_the_command_but_not_the_sandbox(provider):
    child = nap()
    with provider.start(SandboxSpec()) as sandbox:
        done = sh(sandbox, f"for _ in {{1..60}}; do {child} & done; wait")
        assert done.exit_code == 137 and b"bwrap.max_processes" in done.stderr
        eventually(lambda: not running(child))
        assert out(sandbox, "echo alive") == "alive"


def test_an_agent_that_fills_its_storage_gets_no_free_retry(provider):
    with provider.start(SandboxSpec(storage_mb=2)) as sandbox:
        assert b"No space left" in sh(sandbox, "head -c 3000000 /dev/zero >big", phase="agent").stderr
        with pytest.raises(TrialError, match=r"bwrap\.storage_mb") as caught:
            sandbox.put(b"true", "/tests/test.sh")
    assert caught.value.status == "agent_error"


def test_an_unknown_user_is_unsupported(provider):
    with provider.start(SandboxSpec()) as sandbox, pytest.raises(TrialError, match="'agent'") as caught:
        sh(sandbox, "true", user="agent")
    assert caught.value.status == "unsupported_capability"


def test_a_refusing_bwrap_is_explained(provider, monkeypatch, tmp_path):
    (tmp_path / "bwrap").write_text(
        "#!/bin/sh\necho 'bwrap: No permissions to create a new namespace' >&2; exit 1"
    )
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(
        UsageError, match=r"No permissions to create a new namespace\. It needs user namespaces"
    ):
        provider.check()


UNPRIVILEGED = """
import os, pathlib
from pytest_kbench.records.sandbox import *
from pytest_kbench.records.settings import Settings
from pytest_kbench.sandboxes.bwrap import Bwrap

with Bwrap(Settings()).start(SandboxSpec(agent_network=OFFLINE)) as sandbox:
    script = "id -u; mkdir -p /tests/in /locked/in; touch /locked/in/file; chmod 0 /tests/in /tests /locked/in /locked"
    print(sandbox.exec(Command(["sh", "-c", script], 60)).stdout)
    os.makedirs("tree/in")
    pathlib.Path("tree/in/file").write_text("copied")
    sandbox.put(pathlib.Path("tree"), "/tests")
    print(sandbox.exec(Command(["cat", "/tests/in/file"], 60)).stdout)
"""


def test_without_privileges(bwrap):
    version = subprocess.getoutput("/usr/bin/python3 -V")
    if os.getuid() or not version.startswith("Python {}.{}.".format(*sys.version_info)):
        pytest.skip("this needs root, and a system Python that can use our packages")
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        # Copied, since the checkout may be in root's home.
        shutil.copytree(REPOSITORY / "pytest_kbench", f"{home}/lib/pytest_kbench")
        for needed in ("pydantic*", "typing_*", "annotated_types"):
            for path in Path(sysconfig.get_path("purelib")).glob(needed):
                (shutil.copytree if path.is_dir() else shutil.copy)(path, f"{home}/lib/{path.name}")
        os.mkdir(f"{home}/tmp")
        for folder in (home, f"{home}/tmp"):
            os.chown(folder, 65534, 65534)
        env = {"HOME": home, "TMPDIR": f"{home}/tmp", "PATH": "/usr/bin:/bin", "PYTHONPATH": f"{home}/lib"}
        nobody = {"user": 65534, "group": 65534, "extra_groups": []}
        argv = ["/usr/bin/python3", "-c", UNPRIVILEGED]
        done = subprocess.run(argv, env=env, cwd=home, capture_output=True, text=True, **nobody)
        assert (done.stdout, done.stderr) == ("b'0\\n'\nb'copied'\n", "")
        assert os.listdir(f"{home}/tmp") == []
