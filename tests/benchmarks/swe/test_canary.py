import ast
import json
import shutil
from pathlib import Path

import pytest

from pytest_kbench.benchmarks.swe.canary import doom
from pytest_kbench.system.patches import changes
from tests.support.swe import REAL_IDS, git, real_row

SOURCE = '''\
class T:
\tdef test_named(self):
\t\t"""Named by its docstring.

\t\tMore."""
\t\t@decorated
\t\tdef inner(): pass

\tasync def test_with_parameters(self, x):  # caf\u00e9
\t\tfor _ in x: pass

\tdef test_one_line(self): pass

\tdef test_unlisted(self):
\t\tpass
'''


def doomed_functions(source):
    functions = [node for node in ast.walk(ast.parse(source)) if hasattr(node, "returns")]
    return {f.name for f in functions if isinstance(f.body[ast.get_docstring(f) is not None], ast.Raise)}


def test_every_form_of_id_finds_its_function():
    found = ["Named by its docstring.", "t.py::T::test_with_parameters[a (b.c)", "test_with_parameters (t.T)"]
    files, doomed = doom({"t.py": SOURCE, "old.py": "print 1"}, [*found, "t.T.test_one_line", "test_absent"])
    assert doomed == found and list(files) == ["t.py"]
    assert doomed_functions(files["t.py"]) == {"test_named", "test_with_parameters"}


@pytest.mark.parametrize("id", REAL_IDS)
def test_the_real_rows_tests_are_all_found(id, tmp_path):
    row = real_row(id)
    paths = [change.path for change in changes(row["test_patch"])]
    for path in paths:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(row["repo_path"], path), tmp_path / path)
    git(tmp_path, "apply", stdin=row["test_patch"])
    listed = json.loads(row["FAIL_TO_PASS"])
    files, doomed = doom({path: (tmp_path / path).read_text() for path in paths}, listed)
    assert doomed == listed and all(doomed_functions(source) for source in files.values())
