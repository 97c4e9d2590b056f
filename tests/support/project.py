"""An empty user project, driven through the real programs."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

BIN = Path(sys.executable).parent
# The test dependencies bring pytest plugins that would slow every start.
ONLY_OUR_PLUGINS = {
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTEST_ADDOPTS": "-p kbench -p xdist",
}


@dataclass
class Finished:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err

    def __repr__(self):
        return f"exit {self.code}\n{self.text}"


class Project:
    def __init__(self, path, cache):
        self.path = path
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        self.env = inherited | ONLY_OUR_PLUGINS | {"KBENCH_CACHE_DIR": str(cache), "COLUMNS": "160"}
        self.env["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"
        self.env["DOCKER_HOST"] = (
            f"unix://{path}/no-docker.sock"  # no test may reach the machine's own engine
        )

    def write(self, name, content, *, executable=False):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(
            content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode()
        )
        if executable:
            file.chmod(0o755)
        return file

    def start(self, program, *args, env=None, **options):
        argv = [str(BIN / program), *map(str, args)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": self.path} | options
        return subprocess.Popen(argv, env=self.env | (env or {}), stdin=subprocess.DEVNULL, **options)

    def run(self, program, *args, env=None, timeout=600, **options):
        with self.start(program, *args, env=env, **options) as process:
            try:
                out, err = process.communicate(timeout=timeout)
            finally:
                process.kill()
        return Finished(process.returncode, out.decode(errors="replace"), err.decode(errors="replace"))

    def pytest(self, *args, **options):
        return self.run("pytest", *args, **options)

    def kbench(self, *args, **options):
        return self.run("kbench", *args, **options)

    def json(self, name):
        return json.loads((self.path / name).read_bytes())

    def results(self, run="run"):
        """Each stored result by instance id, or by `id#attempt` after the first attempt."""
        found = {}
        for pattern in ("instances/*/result.json", "instances/*/attempts/*/result.json"):
            for file in (self.path / run).glob(pattern):
                result = json.loads(file.read_bytes())
                attempt = result.get("attempt", 1)
                found[result["instanceId"] + (f"#{attempt}" if attempt > 1 else "")] = result
        return found

    def statuses(self, run="run"):
        return {key: result["status"] for key, result in self.results(run).items()}


@pytest.fixture(scope="session")
def kbench_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def project(tmp_path, kbench_cache):
    path = tmp_path / "project"
    path.mkdir()
    return Project(path, kbench_cache)
