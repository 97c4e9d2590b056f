import random

import pytest

from pytest_kbench.records.errors import UsageError
from pytest_kbench.reports.functions import gate_run, make_baseline
from pytest_kbench.runs.gate import Gate
from pytest_kbench.runs.scorecard import Scorecard
from tests.support.runs import each_trial, numbered, result, run_info, write_run
from tests.support.toy import started, toy_project


def gated(tmp_path, trials, baseline=None, **options):
    write_run(tmp_path / "run", trials)
    if baseline:
        options["baseline"] = write_run(tmp_path / "base", baseline).path
    decision = gate_run(tmp_path / "run", **options)
    return decision.exit_code, "\n".join(decision.lines)


@pytest.mark.parametrize(
    ("letters", "minimum", "code"),
    [
        ("PPPPPPPFFF", 0.7, 0),
        ("PPPPPPFFFF", 0.7, 1),
        ("PPPPPPPFFE", 0.7, 0),
        ("PPPPPPFFFE", 0.7, 10),
        ("PPPPPFFFFE", 0.7, 1),
        ("PPPPPPPPP?", 0.7, 10),
        ("PFFFFFFFF?", 0.7, 1),
        ("PPPFSSSSSS", 0.7, 0),
        ("EE", 0, 10),
        ("SS", 0, 10),
    ],
)
def test_minimum_pass_rate(tmp_path, letters, minimum, code):
    assert (
        gated(tmp_path, {f"i{n}": each for n, each in enumerate(letters)}, min_pass_rate=minimum)[0] == code
    )


@pytest.mark.parametrize(
    ("trials", "code"),
    [
        (numbered((20, "P")), 0),
        (numbered((4, "F"), (16, "P")), 0),
        (numbered((5, "F"), (15, "P")), 1),
        (numbered((4, "F"), (1, "E"), (15, "P")), 10),
        (numbered((3, "F"), (1, "E"), (16, "P")), 0),
        (numbered((5, "F"), (15, "?")), 1),
        (numbered((20, "E")), 10),
    ],
)
def test_baseline(tmp_path, trials, code):
    assert gated(tmp_path, trials, numbered((20, "P")))[0] == code


@pytest.mark.parametrize(("new", "code"), [("P", 0), ("F", 0), ("S", 0), ("E", 10), ("PE", 10), ("?", 10)])
@pytest.mark.parametrize("known", [{}, {"new": "E"}])
def test_a_trial_that_the_baseline_lacks_must_have_run(tmp_path, new, code, known):
    old = numbered((9, "P"))
    assert gated(tmp_path, old | {"new": new}, old | known, min_pass_rate=0.5)[0] == code


def test_a_baseline_that_cannot_fail_says_so(tmp_path):
    code, text = gated(tmp_path, numbered((4, "FFFF")), numbered((4, "PPPP"), (2, "PPPP")))
    assert code == 0
    assert "cannot fail any run" in text and "2 of the baseline's 6 instances were not run" in text


def test_no_instance_in_common_is_refused(tmp_path):
    with pytest.raises(UsageError, match="no instance in common: the baseline has b, the run a"):
        gated(tmp_path, {"a": "P"}, {"b": "P"})


def test_a_run_whose_plan_is_lost_cannot_pass(tmp_path):
    run = write_run(tmp_path / "run", {"a": "P", "b": "?"})
    (run.path / "run.json").write_text("{")
    assert gate_run(run.path, min_pass_rate=0.5).exit_code == 10


def test_an_ungraded_run_is_gated_only_on_its_benchmarks_own_score(tmp_path):
    run = write_run(tmp_path / "run", {"a": "P"}, more=lambda *trial: {"graded": False})
    assert gate_run(run.path, min_pass_rate=0.5).exit_code == 10
    with pytest.raises(UsageError, match="needs a graded run"):
        make_baseline(run.path)
    run.rebuild({"score": 4, "maxScore": 16})
    assert [gate_run(run.path, min_pass_rate=least).exit_code for least in (0.25, 0.5)] == [0, 1]


def test_a_score_that_a_harness_claims_decides_nothing(tmp_path):
    claim = {"benchmark_result": {"score": 9, "maxScore": 9}}
    run = write_run(tmp_path / "run", {"a": "F"}, more=lambda *trial: claim)
    assert gate_run(run.path, min_pass_rate=0.5).exit_code == 1


def test_an_early_answer_is_the_final_answer():
    chance, early = random.Random(1), 0

    def draw(size, letters):
        attempts, weights = chance.randint(1, 3), [chance.random() ** 2 for _ in letters]
        return {f"i{n}": "".join(chance.choices(letters, weights, k=attempts)) for n in range(size)}

    for _ in range(150):
        size = chance.randint(2, 12)
        before, trials = draw(size, "PPPF"), draw(size, "PPFFF" + chance.choice(["", "E", "S"]))
        baseline = Scorecard(run_info(before), (result(*trial) for trial in each_trial(before)))
        minimum = chance.choice([None, chance.random()])
        gate = Gate(min_pass_rate=minimum, baselines=[baseline] * (minimum is None or chance.random() < 0.5))
        card, answers = Scorecard(run_info(trials)), []
        order = list(each_trial(trials))
        chance.shuffle(order)
        for trial in order:
            card.add(result(*trial))
            answers.append(gate.answer_so_far(card))
        given = [answer for answer in answers if answer != "undecided"]
        assert given == answers[len(answers) - len(given) :] and len(set(given)) <= 1
        early += len(given) > 1
    assert early > 50


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: "\ufeff" + text.replace("\n", "\r\n"), None),
        (
            lambda text: text.replace('"baselineVersion": 1', '"baselineVersion": 2'),
            "baselineVersion 2.*Upgrade",
        ),
        (lambda text: text.replace('"1/1"', '"2/1"'), "instances.a: must be passed/scored"),
        (lambda text: "[" * 100_000, "base.json is not a baseline file .*nested too deeply"),
        (lambda text: "<<<<<<< HEAD\n" + text, "base.json is not a baseline file"),
        (lambda text: text.replace('"toy"', '"swe"'), "It holds: agent on swe"),
    ],
)
def test_a_baseline_file_as_it_comes_back_from_a_repository(tmp_path, change, message):
    run = write_run(tmp_path / "run", {"a": "P"})
    file = tmp_path / "base.json"
    file.write_bytes(change(make_baseline(run.path)[0]).encode())
    if message:
        with pytest.raises(UsageError, match=message):
            gate_run(run.path, baseline=file)
    else:
        assert gate_run(run.path, baseline=file).exit_code == 0


def test_a_runs_own_files_are_not_written_over_or_taken_for_a_baseline(project):
    run = write_run(project.path / "run", {"a": "P"})
    for command, name in (("baseline", "run.json"), ("report", "summary.json")):
        before = (run.path / name).read_bytes()
        ran = project.kbench(command, "run", "-o", f"run/{name}")
        assert ran.code == 1 and "belongs to a run" in ran.err, ran
        assert (run.path / name).read_bytes() == before
    assert project.kbench("baseline", "run", "-o", "evals/summary.json").code == 0
    assert gate_run("run", baseline="evals/summary.json", root=project.path).exit_code == 0
    assert gate_run("run", baseline="run/summary.json", root=project.path).exit_code == 0


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "2"])
def test_pytest_gates_on_a_committed_baseline(project, workers):
    write_run(project.path / "main", numbered((12, "P")))
    assert project.kbench("baseline", "main", "-o", "evals/base.json").code == 0
    assert project.json("evals/base.json")["runs"][0]["instances"]["i000"] == "1/1"
    for broken, code in ((2, 0), (6, 1)):
        toy = toy_project(project, [{"id": f"i{n:03}", "does": "fail" * (n < broken)} for n in range(12)])
        ran = project.pytest(*toy, "-n", workers, "--kbench-baseline=evals/base.json")
        assert ran.code == code, ran
        assert f"{broken} of 12 instances worse" in ran.out and "the dataset differs" in ran.out
    again = project.kbench("gate", "--baseline=evals/base.json")
    assert again.code == 1 and again.out.partition("gate FAILED")[2] in ran.out


def test_a_passing_gate_does_not_hide_a_failing_ordinary_test(project):
    project.write("test_unit.py", "def test_sum(): assert 1 + 1 == 3")
    ran = project.pytest(*toy_project(project, ["a"]), "test_unit.py", "--kbench-min-pass-rate=0.5")
    assert ran.code == 1 and "gate PASSED" in ran.out and "1 failed, 1 passed" in ran.out, ran


@pytest.mark.slow
def test_pytest_gives_10_if_an_error_could_change_the_answer(project):
    toy = toy_project(project, ["a", {"id": "b", "does": "infra_error"}])
    ran = project.pytest(*toy, "--kbench-min-pass-rate=0.8", "--kbench-run-dir=run")
    assert ran.code == 10 and "so add: --kbench-min-pass-rate=0.8\n" in ran.out, ran
    project.write("mended", "")
    assert project.pytest("--kbench-resume=run", "--kbench-min-pass-rate=0.8").code == 0


@pytest.mark.slow
@pytest.mark.parametrize(("does", "code", "trials"), [("fail", 1, 6), (None, 0, 5)])
def test_stopping_early(project, does, code, trials):
    toy = toy_project(project, [{"id": f"i{n}", "does": does} for n in range(10)])
    ran = project.pytest(*toy, "--kbench-min-pass-rate=0.5", "--kbench-stop-early")
    assert (ran.code, len(started(project))) == (code, trials), ran
    assert f"stopping early saved {10 - trials} of 10 trials" in ran.out
    assert project.kbench("gate", "--min-pass-rate=0.5").code == code


@pytest.mark.slow
def test_stopping_early_with_workers(project):
    toy = toy_project(project, [{"id": f"i{n}", "sleep": 0.05} for n in range(40)])
    ran = project.pytest(*toy, "-n2", "--kbench-min-pass-rate=0.1", "--kbench-stop-early")
    assert ran.code == 0 and "the gate has passed" in ran.out, ran


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--kbench-stop-early", "needs a gate"),
        ("--kbench-baseline=nothing.json", "nothing.json does not exist"),
        ("--kbench-baseline=other", "no instance in common"),
    ],
)
def test_a_bad_gate_is_refused_before_anything_runs(project, option, message):
    write_run(project.path / "other", {"z": "P"})
    ran = project.pytest(*toy_project(project, ["a"]), option)
    assert (ran.code, started(project)) == (4, []) and message in ran.err, ran
