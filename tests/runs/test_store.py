import io
import json
import random
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.result import Result
from pytest_kbench.records.run import FORMAT_VERSION, RunInfo
from pytest_kbench.records.status import ERRORS, SCORED
from pytest_kbench.runs.store import RunDirectory
from pytest_kbench.runs.trial_files import TrialFolder
from pytest_kbench.system.files import case_twins
from pytest_kbench.system.secrets import Redactor
from tests.support.outside import shared_data

TIME = "2026-01-01T00:00:00.000Z"
quick = settings(derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))


def new_run(path, **fields):
    info = RunInfo(
        format_version=FORMAT_VERSION, run_id="r", benchmark="b", harness="h", started_at=TIME, **fields
    )
    return RunDirectory.create(path, info)


def result(id, attempt=1, status="ok", **fields):
    fixed = {"benchmark": "b", "harness": "h", "started_at": TIME, "ended_at": TIME, "elapsed_ms": 1}
    return Result(instance_id=id, attempt=attempt, status=status, ok=status == "ok", **fixed, **fields)


@pytest.mark.slow
@quick
@given(
    st.dictionaries(
        st.tuples(st.text() | st.text("aA./", max_size=3), st.integers(1, 11)),
        st.tuples(st.sampled_from(sorted(SCORED | ERRORS)), st.binary()),
        max_size=8,
    )
)
def test_what_is_stored_reads_back(tmp_path_factory, trials):
    run = new_run(tmp_path_factory.mktemp("run"), case_twins=case_twins(id for id, _ in trials))
    stored = {
        key: result(*key, status, patch=patch.decode(errors="surrogateescape"))
        for key, (status, patch) in trials.items()
    }
    for each in stored.values():
        run.add(each)
    assert {each.key: each for each in RunDirectory.open(run.path).results()} == stored
    assert run.rebuild()["total"] == len(trials)
    assert len({str(run.trial_dir(*key)).casefold() for key in trials}) == len(trials)


@quick
@given(st.lists(st.text("aA./\0", max_size=6), max_size=8))
def test_trial_files_never_collide_or_escape(tmp_path_factory, names):
    run = tmp_path_factory.mktemp("run")
    folder = TrialFolder(run, run / "instances/x", Redactor())
    names = [*names, "manifest.json", "manifest.json/x", "../result.json"]
    paths = [folder.write(f"artifacts/{name}", str(n)) for n, name in enumerate(names)]
    folder.finish([], None)
    assert [path.read_text() for path in paths] == [str(n) for n in range(len(names))]
    assert all(path.resolve().is_relative_to(folder.path / "artifacts") for path in paths)


def test_a_moved_and_damaged_run_opens(tmp_path):
    run = new_run(tmp_path / "here")
    folder = TrialFolder(run.path, run.trial_dir("a"), Redactor())
    folder.write("artifacts/log.txt", "text")
    run.add(result("a", artifacts=folder.finish([], None)[1], fromTheFuture=1))
    run.add(result("b"))
    (run.trial_dir("b") / "result.json").write_text("{")
    moved = RunDirectory.open(shutil.move(run.path, tmp_path / "there"))
    (kept,) = moved.results()
    assert moved.locate(kept.artifacts[0]).read_text() == "text"
    assert kept.to_json()["fromTheFuture"] == 1
    assert list(moved.damaged) == ["instances/b/result.json"]
    assert moved.locate(kept.artifacts[0].model_copy(update={"relative_path": "../../x"})) is None


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "run.json").write_text('{"formatVersion": 99}')
    with pytest.raises(UsageError, match="formatVersion 99"):
        RunDirectory.open(tmp_path)


@pytest.mark.parametrize("name", ["task-ok", "session-ok", "task-runner-crash"])
def test_runs_of_the_original_kbench_open_whole(name):
    run = RunDirectory.open(shared_data("kbench-runs") / name)
    (read,) = run.results()
    stored = json.loads((run.trial_dir(read.instance_id) / "result.json").read_bytes())
    assert json.loads(json.dumps(read.to_json())).items() >= stored.items()
    assert all(run.locate(file) for file in read.artifacts or ())
    assert len(run.trace(read)) == (3 if name == "task-ok" else 0)


def test_a_secret_is_removed_wherever_the_chunks_are_cut():
    redactor, rng = Redactor(), random.Random(7)
    redactor.add("sk-0123456789")

    class Dribble(io.BytesIO):
        def read(self, size):
            return super().read(rng.randint(1, 20))

    for _ in range(100):
        data = b"".join(rng.choice([b"sk-0123456789", b"sk-01234", b"\xff", b" "]) for _ in range(30))
        copy = io.BytesIO()
        redactor.copy_stream(Dribble(data), copy)
        assert copy.getvalue() == data.replace(b"sk-0123456789", b"[redacted]")
