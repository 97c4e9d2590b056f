"""Here `project.kbench` and `project.pytest` run in this process, which saves a start of Python for each."""

import contextlib
import gc
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from pytest_kbench.cli.main import main
from tests.support.project import Finished, Project


@contextlib.contextmanager
def captured(name, descriptor):
    with tempfile.TemporaryFile() as file, contextlib.ExitStack() as stack:
        stack.callback(os.close, saved := os.dup(descriptor))
        stack.callback(os.dup2, saved, descriptor)
        os.dup2(file.fileno(), descriptor)
        stream = stack.enter_context(open(descriptor, "w", buffering=1, encoding="utf-8", closefd=False))
        stack.enter_context(mock.patch.object(sys, name, stream))
        yield lambda: (stream.flush(), file.seek(0), file.read().decode(errors="replace"))[-1]


def without_pytests_own(variables):
    return {
        name: value
        for name, value in variables.items()
        if name not in ("PYTEST_CURRENT_TEST", "PYTEST_VERSION")
    }


class InProcess(Project):
    """`start`, and `run` of any other program, still give a process."""

    def run(self, program, *args, env=None, **options):
        own_path, env = "PYTHONPATH" in (env or {}), self.env | (env or {})
        if program not in ("kbench", "pytest") or options or own_path:
            return super().run(program, *args, env=env, **options)
        with (
            contextlib.chdir(self.path),
            mock.patch.dict(os.environ, env, clear=True),
            mock.patch.multiple(sys, argv=[program, *map(str, args)], path=list(sys.path)),
            self._own_modules(),
            captured("stdout", 1) as out,
            captured("stderr", 2) as err,
        ):
            code = main() if program == "kbench" else int(pytest.main(sys.argv[1:]))
            assert without_pytests_own(os.environ) == without_pytests_own(env), (
                "the environment was not restored"
            )
            return Finished(code, out(), err())

    @contextlib.contextmanager
    def _own_modules(self):
        """The project's modules are read anew each time, and its `conftest` is not this repository's."""
        ours, before = sys.modules.pop("conftest", None), set(sys.modules)
        gc.freeze()  # pytest collects garbage five times as it ends, which is slow among all our tests' objects
        try:
            with mock.patch.object(sys, "dont_write_bytecode", True):
                yield
        finally:
            gc.unfreeze()
            for name in sys.modules.keys() - before:
                if Path(getattr(sys.modules[name], "__file__", None) or "/").is_relative_to(self.path):
                    del sys.modules[name]
            sys.modules.update({"conftest": ours} if ours else {})


@pytest.fixture
def project(project, kbench_cache):
    return InProcess(project.path, kbench_cache)
