"""`kbench init`, `doctor` and `eval`."""

import json

import pytest

from pytest_kbench.providers.scripted import Fault, ScriptedModel
from tests.support.scenarios import check, says, scenario, shell, verdict
from tests.support.starting import bare_machine


@pytest.fixture(autouse=True)
def programs(project):
    return bare_machine(project)


def doctor(project, *options, **keys):
    done = project.kbench("doctor", "--format=json", *options, **keys)
    report = json.loads(done.out)
    assert done.code == (not report["ready"])
    return report, {one["name"]: one["detail"] for one in report["checks"]}


@pytest.mark.slow
def test_from_an_empty_folder_with_no_key(project):
    empty = project.kbench("eval")
    assert empty.code == 1 and "kbench init" in empty.err and not list(project.path.iterdir())
    assert project.kbench("init").code == 0
    done = project.kbench("eval")
    assert done.code == 0 and "6 passed" in done.out and "sample" not in done.out
    assert "testpaths" not in done.out
    assert (project.path / done.out.rpartition("Report: ")[2].strip()).is_file()

    edited = project.write("evals/agents/help_desk.py", "mine")
    assert "wrote" not in project.kbench("init").out and edited.read_text() == "mine"
    project.kbench("init", "--force")
    assert "lookup_order" in edited.read_text()


@pytest.mark.slow
def test_init_neither_hides_nor_adds_to_existing_scenarios(project):
    scenario(project, "mine", shell("echo hi"), says("hi"), folder=".kensa/scenarios")
    assert project.kbench("init").code == 0
    assert [file.name for file in project.path.rglob("*.yaml")] == ["mine.yaml"]
    assert not (project.path / "evals").exists()


@pytest.mark.slow
def test_init_says_when_the_ini_files_harness_would_run_in_place_of_the_examples(project):
    project.write("pytest.ini", "[pytest]\nkbench_harness = nop\n")
    assert "kbench eval -- --kbench-harness=command" in project.kbench("init").out


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_with_a_key_the_example_calls_a_model(project, provider):
    with ScriptedModel(lambda request: "P1" if "down" in request.text else "P3") as model:
        assert "paid calls" in project.kbench("init", env=model.env(provider)).out
        assert not model.requests
        done = project.kbench("eval", "-s", "triage", "--format=json", env=model.env(provider))
    assert [(one["status"], one["modelCalls"]) for one in json.loads(done.out)] == [("ok", 1)] * 2


@pytest.mark.slow
def test_doctor_tells_the_absent_from_the_broken(project):
    assert project.kbench("init", "--blank").code == 0
    report, details = doctor(project)
    assert report["ready"] and "traced call" not in report["failures"] and "traced call" in details
    assert {"scenarios", "keys", "sandbox docker", "harness codex"} <= set(report["failures"])
    assert "npm install" in details["harness codex"] and "OPENAI_API_KEY" in details["keys"]

    project.write("pytest.ini", "[pytest]\nkbench_sandbox = podman")
    scenario(project, "a", ["python", "gone.py"], criteria="It is kind.")
    (project.path / ".kbench/runs").touch()
    report, details = doctor(project)
    assert report["hard_failures"] == ["judge", "run folder", "sandbox podman"]
    assert "gone.py does not exist" in details["run_command"]


@pytest.mark.slow
def test_doctor_shows_why_a_traced_call_fails(project):
    project.write("broken/httpx.py", "raise ImportError('httpx is half installed')")
    scenario(project, "a", ["true"], check("max_turn", max=1))
    report, details = doctor(project, env={"PYTHONPATH": str(project.path / "broken")})
    assert report["hard_failures"] == ["scenarios", "traced call"]
    assert "half installed" in details["traced call"] and "Did you mean 'max_turns'" in details["scenarios"]


@pytest.mark.slow
def test_doctor_calls_each_provider_that_has_a_key(project):
    def step(request):
        return Fault(401, f"bad key {ScriptedModel.key}") if request.wire == "messages" else "OK"

    with ScriptedModel(step) as model:
        project.write(".env", "\n".join(f"{name}={value}" for name, value in model.env("openai").items()))
        report, details = doctor(project, env=model.env("anthropic", "gemini"))
    assert {request.wire for request in model.requests} == {"chat", "messages"}
    assert report["hard_failures"] == ["call to anthropic/claude-sonnet-4-6"]
    assert "401" in details[report["hard_failures"][0]] and model.key not in json.dumps(report)
    assert "--model=gemini/NAME" in details["call to gemini"]
    assert "traced, for" in details["call to openai/gpt-5.4-mini"]


def test_eval_selects_a_row_by_its_own_id(project):
    project.write("evals/scenarios/rows.csv", "name,q\nann,hi\nbob,ho\n")
    scenario(
        project, "rows", shell("echo $1"), says("hi"), dataset="rows.csv", input_field="q", id_field="name"
    )
    project.write("pytest.ini", "[pytest]\nkbench_option = price.m=1,2\n")
    done = project.kbench("eval", "-s", "rows-ann", "--judge-model=openai/m", "--", "--kbench-run-dir=run")
    assert (done.code, project.statuses()) == (0, {"rows-ann": "ok"})
    assert project.json("run/run.json")["options"]["option"] == ["price.m=1,2", "judge.model=openai/m"]
    assert "rows has no row 'rows-eve'" in project.kbench("eval", "-s", "rows-eve").err


def test_eval_takes_kensas_flags_and_passes_on_the_rest(project):
    project.write("suite/rows.csv", "q\nhi\nho\n")
    scenario(
        project, "rows", shell("echo $1"), says("hi"), folder="suite", dataset="rows.csv", input_field="q"
    )
    scenario(project, "rows-2fa", shell("echo hi"), says("hi"), folder="suite")
    scenario(project, "slow", shell("sleep 600"), says("hi"), folder="suite")
    scenario(project, "judged", shell("echo hi"), folder="suite", criteria="It greets.")

    def evaluate(*options, **keys):
        return project.kbench("eval", "--scenario-dir=suite", *options, **keys)

    rows = evaluate("-s", "rows", "--format=json", "--", "--kbench-attempts=2")
    assert rows.code == 1
    assert [(one["instanceId"], one["ok"]) for one in json.loads(rows.out)] == [
        *[("rows-1", True)] * 2,
        *[("rows-2", False)] * 2,
    ]
    assert json.loads(evaluate("-s", "slow", "--timeout=0.2", "--format=json").out)[0]["status"] == "timeout"
    with ScriptedModel([verdict("pass")]) as model:
        options = ("-s", "judged", "-s", "rows-1", "--model=openai/strict", "--format=markdown")
        judged = evaluate(*options, env=model.env("openai"))
    assert judged.code == 0 and judged.out.startswith("#") and model.requests[0].model == "strict"

    listed = evaluate("--dry-run")
    assert listed.code == 0 and "5 tests collected" in listed.out and "Report" not in listed.out
    unknown = evaluate("-s", "slwo")
    assert unknown.code == 1 and "Did you mean 'slow'" in unknown.err


def test_progress_lines_stay_aligned_with_a_long_id(project):
    for id in ("a", "b" * 50):
        scenario(project, id, shell("echo Hi"), says("Hi"))
    done = project.kbench("eval")
    columns = [line.index(" passed") for line in done.out.splitlines() if line.startswith("[")]
    assert len(columns) == 2 and len(set(columns)) == 1, done
