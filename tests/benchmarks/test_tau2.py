import json
import os
import subprocess
from pathlib import Path

import pytest

from pytest_kbench.providers.scripted import Call, Fault
from tests.support import tau2_stand_in

RUN = ["--kbench-benchmark=tau2", "--kbench-run-dir=run"]
BUILTIN = [
    "--kbench-harness=builtin",
    "--kbench-model=openai/agent",
    "--kbench-option=tau2.user_model=openai/user",
]
STOP = "###STOP###"


@pytest.fixture
def stand_in(project):
    tau2_stand_in.install(project.path / "library")
    project.env |= {"PYTHONPATH": str(project.path / "library"), "KBENCH_RETRY_MAX_ATTEMPTS": "1"}
    return project


def events(project, id):
    return project.json(f"run/instances/{id}/trace/normalized/trajectory.json")["events"]


def children(project):
    """The stand-in's tools answer with their process id."""
    found = (event for id in project.results() for event in events(project, id.partition("#")[0]))
    return {int(event["message"]) for event in found if event["type"] == "tool_result"}


def verdicts(met, expected="It was polite"):
    return json.dumps({"results": [{"expectedOutcome": expected, "reasoning": "so", "metExpectation": met}]})


@pytest.mark.slow
@pytest.mark.parametrize(("parallel", "most"), [((), 1), (("-n2",), 2), (("--kbench-concurrency=2",), 2)])
def test_the_oracle_passes_with_no_key_in_one_child_for_each_worker(stand_in, parallel, most):
    done = stand_in.pytest(*RUN, "--kbench-attempts=3", *parallel)
    assert list(stand_in.statuses().values()) == ["ok"] * 6, done
    assert "they are not judged: 1 of 2 tasks" in done.text
    details = stand_in.results()["polite"]["benchmarkResult"]
    assert (details["rewardParts"], details["notJudged"]) == ({"DB": 1}, "NL_ASSERTION")
    assert 1 <= len(children(stand_in)) <= most
    assert not [pid for pid in children(stand_in) if Path(f"/proc/{pid}/cwd").exists()]


def test_nop_fails(stand_in):
    done = stand_in.pytest(*RUN, "--kbench-harness=nop")
    assert [r["failureKind"] for r in stand_in.results().values()] == ["wrong_database"] * 2, done


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["openai", "gemini"])  # Gemini gives a call no id
def test_agent_user_and_judge_go_through_the_gateway(stand_in, kbench_scripted_model, provider):
    def script(request):
        if request.model == "agent":
            return ["", ("Wait.", Call("typo"), Call("power_on")), "Press it."][request.turn]
        if request.model == "user":
            return ["No light.", *[Call("press_switch")] * ("lamp" in request.text), STOP][request.turn]
        return f"```json\n{verdicts(False)}\n```"

    model = kbench_scripted_model(script)
    options = [option.replace("openai", provider) for option in BUILTIN]
    done = stand_in.pytest(*RUN, *options, "--kbench-record=tape", env=model.env())
    lamp, polite = (stand_in.results()[id] for id in ("lamp", "polite"))
    assert (lamp["status"], polite["failureKind"]) == ("ok", "judge"), done
    assert polite["benchmarkResult"]["rewardParts"] == {"DB": 1, "NL_ASSERTION": 0}
    assert "NL_ASSERTION: expected 'It was polite'. The judge: so" in done.out
    assert (lamp["modelCalls"], lamp["toolCalls"]) == (2, {"typo": 1, "power_on": 1})
    assert [event["type"] for event in events(stand_in, "lamp")] == [
        *("message", "message", "model_call", "tool_call", "tool_call", "undelivered"),
        *("tool_result", "tool_result", "model_call", "user_tool_call", "user_tool_result", "message"),
    ]
    ids = [event["callId"] for event in events(stand_in, "lamp") if event["type"].startswith("tool_")]
    assert ids[:2] == ids[2:4]
    users = [request for request in model.requests if request.model == "user"]
    assert (list(users[0].tools), '"temperature": 0' in json.dumps(users[0].body)) == (["press_switch"], True)
    assert {"simulator", "judge"} <= stand_in.json("run/run.json")["grader"].keys()
    assert "judge" in (stand_in.path / next(stand_in.path.glob("tape/**/polite.json"))).read_text()


FAULTY_AGENT = """
from pytest_kbench import ToolCall

def agent(messages):
    wish = messages[2]["content"]
    if wish == "crash":
        raise RuntimeError("no")
    if wish in ("hang", "loop"):
        return ToolCall(wish, {"text": "\\ud800"})
    if wish == "respond":
        return ToolCall(wish, {"content": "Done."})
    return {"blank": " ", "surrogate": "\\ud800"}.get(wish, "Done.")
"""


@pytest.mark.slow
def test_whose_fault_it_is_and_the_next_trial_still_runs(stand_in, kbench_scripted_model):
    cases = {
        "crash": ("agent_error", "agent"),
        "hang": ("unresolved", "environment_fault"),
        "loop": ("unresolved", "step_limit"),
        "respond": ("unresolved", "user"),
        "blank": ("unresolved", "user"),
        "surrogate": ("unresolved", "user"),
        Fault(500): ("provider_error", "http_500"),
        "": ("provider_error", "empty_reply"),
        "no verdict": ("provider_error", "judge_unreadable"),
    }
    wishes, asked = iter(cases), []

    def script(request):
        if request.model != "user":
            return '{"results": []}' if asked[-1] == "no verdict" else verdicts(True)
        asked.extend([] if request.turn else [next(wishes)])
        return STOP if request.turn else asked[-1]

    stand_in.write("agent.py", FAULTY_AGENT)
    options = ["--kbench-harness=agent:agent", BUILTIN[2], "--kbench-option=tau2.max_steps=6"]
    options += ["--kbench-instance=polite", f"--kbench-attempts={len(cases)}"]
    options += ["--kbench-timeout-multiplier=0.1", "--kbench-timeout=3000"]
    done = stand_in.pytest(*RUN, *options, env=kbench_scripted_model(script).env())
    results = sorted(stand_in.results().values(), key=lambda result: result["attempt"])
    ends = [(r["status"], r["benchmarkResult"].get("endedBy") or r["failureKind"]) for r in results]
    assert ends == list(cases.values()), done


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arg", "message"),
    [
        ("--kbench-dataset=retial", "Did you mean 'retail'?"),
        ("--kbench-dataset=retail", "FileNotFoundError: retail/tasks.json\nIt reads its data from"),
        ("--kbench-option=tau2.split=dev", "mock has no split 'dev'"),
        ("--kbench-option=tau2.python=nowhere/python", "nowhere/python is no Python interpreter"),
        ("--kbench-option=tau2.python=~no-such-user/python", "is no Python interpreter"),
        ("--kbench-option=tau2.python=./python", "project/python"),
        ("--kbench-option=tau2.python=/bin/echo", "tau2, run by /bin/echo, stopped"),
    ],
)
def test_bad_input(stand_in, arg, message):
    stand_in.write("python", "#!/no/longer/there")
    (stand_in.path / "python").chmod(0o755)
    done = stand_in.pytest(*RUN, arg)
    assert (done.code, message in done.err, (stand_in.path / "run").exists()) == (4, True, False), done


def test_without_tau2(project):
    done = project.pytest(*RUN)
    assert (done.code, "tau2 is not installed" in done.err, "git clone" in done.err) == (4, True, True), done


@pytest.mark.slow
def test_doctor_names_an_interpreter_that_lacks_it(project):
    project.write("pytest.ini", "[pytest]\nkbench_option = tau2.python=python")
    checks = json.loads(project.kbench("doctor", "--offline", "--format=json").out)["checks"]
    (found,) = (check for check in checks if check["name"] == "benchmark tau2")
    assert found["hard"] and "stopped: ModuleNotFoundError: No module named 'tau2'" in found["detail"], found


@pytest.fixture
def python():
    """tau2-bench is in no package registry, so these tests need an install of it."""
    return os.environ.get("KBENCH_TEST_TAU2") or pytest.skip(
        "set KBENCH_TEST_TAU2 to tau2-bench's interpreter"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("domain", "size", "without_solution"),
    [
        ("mock", 10, {"update_task_with_history_and_env_assertions", "update_task_with_user_tools"}),
        ("retail", 114, set()),
    ],
)
def test_official_oracle(project, python, domain, size, without_solution):
    options = [f"--kbench-option=tau2.python={python}", f"--kbench-dataset={domain}"]
    done = project.pytest(*RUN, *options, timeout=3000)
    failed = {id for id, status in project.statuses().items() if status != "ok"}
    assert (len(project.statuses()), failed) == (size, without_solution), done


THEIR_RUNNER = """
import json, sys
from tau2.data_model.simulation import TextRunConfig
from tau2.runner import get_tasks, run_tasks

domain, *ids = sys.argv[1:]
config = TextRunConfig(domain=domain, llm_agent="openai/agent", llm_user="openai/user", max_steps=40)
results = run_tasks(config, get_tasks(domain, task_ids=ids), console_display=False)
json.dump({one.task_id: one.model_dump(mode="json") for one in results.simulations}, open("theirs.json", "w"))
"""
FIND_DATA = "import tau2.utils.utils as u; print(u.DATA_DIR)"
# What the agent does with the reference's calls, and the reward.
TALKS = {
    "retail": {
        "0": (lambda calls: calls, 1),
        "1": (lambda calls: [calls], 1),
        "5": (lambda calls: calls[:-1], 0),
        "6": (lambda calls: [*calls[:-1], Call(calls[-1].name, {**calls[-1].arguments, "item_ids": []})], 0),
        "2": (lambda calls: calls, 1),
        "3": (lambda calls: [*calls[:-1], ("Hmph.", calls[-1])], 0),
        "7": (lambda calls: calls[:1] * 30, 0),
        "8": (lambda calls: [[Call("no_such_tool")] * 10, *calls], 0),
    },
    "mock": {
        "update_task_with_user_tools": (lambda calls: calls, 0),
        "update_task_with_initialization_data": (lambda calls: calls, 0),
        "impossible_task_1": (lambda calls: calls, 1),
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("domain", TALKS)
def test_official_runner_gives_the_same_prompts_and_rewards(project, python, kbench_scripted_model, domain):
    env = project.env | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    data = subprocess.run(
        [python, "-c", FIND_DATA], env=env, capture_output=True, text=True, check=True
    ).stdout
    tasks = json.loads(Path(data.strip(), f"tau2/domains/{domain}/tasks.json").read_bytes())
    tasks = {task["id"]: task for task in tasks if task["id"] in TALKS[domain]}

    def describes(id, prompt):
        told = tasks[id]["user_scenario"]["instructions"]
        texts = filter(None, told.values()) if isinstance(told, dict) else [told]
        return all(" ".join(text.split()) in " ".join(prompt.split()) for text in texts if text != domain)

    def script(request):
        if request.model == "user":
            id = next(id for id in tasks if describes(id, request.messages[0]["content"]))
            dismiss = [Call("dismiss_notification", {"notification_id": "notif_1"})] * ("user_tools" in id)
            return [id, *dismiss, STOP][request.turn]
        if request.model == "agent":
            id = request.messages[2]["content"]
            calls = [
                Call(one["name"], one["arguments"]) for one in tasks[id]["evaluation_criteria"]["actions"]
            ]
            return [*TALKS[domain][id][0](calls), "Done."][request.turn - 1]
        return verdicts("Hmph." not in request.text)

    ours, theirs = kbench_scripted_model(script), kbench_scripted_model(script)
    options = [f"--kbench-option=tau2.python={python}", "--kbench-option=tau2.max_steps=40"]
    options += [f"--kbench-dataset={domain}", *(f"--kbench-instance={id}" for id in tasks)]
    done = project.pytest(*RUN, *BUILTIN, *options, env=ours.env(), timeout=1200)
    command = [python, "-c", THEIR_RUNNER, domain, *tasks]
    subprocess.run(command, cwd=project.path, env=env | theirs.env("openai"), check=True)
    for id, simulation in project.json("theirs.json").items():
        reward = project.results()[id]["benchmarkResult"]["reward"]
        assert reward == simulation["reward_info"]["reward"] == TALKS[domain][id][1], (id, done)
    assert project.json("theirs.json").keys() == tasks.keys()

    def prompts(model):
        return sorted(json.dumps([one.model, one.text, one.tools], sort_keys=True) for one in model.requests)

    assert prompts(ours) == prompts(theirs)
