import random
from statistics import fmean

import pytest

from pytest_kbench.records.errors import UsageError
from pytest_kbench.reports.functions import gate_run, make_baseline, render_report
from pytest_kbench.runs.gate import Gate
from pytest_kbench.runs.history import trial_order
from pytest_kbench.runs.scorecard import Scorecard
from pytest_kbench.runs.sequential import stop_of
from tests.support.runs import each_trial, numbered, result, run_info, write_run
from tests.support.toy import started
from tests.support.verdicts import verdicts_project

BROKEN, FIXED, SAME = ((1, 1), (0, 1)), ((0, 1), (1, 1)), ((1, 1), (1, 1))


def card(trials, **fields):
    return Scorecard(run_info(trials, **fields), (result(*trial) for trial in each_trial(trials)))


@pytest.mark.parametrize(
    ("pairs", "why", "instances"),
    [
        ([BROKEN] * 200, "drop", 9),
        ([FIXED] * 200, "balanced", 5),
        ([SAME] * 200, "steady", 113),
        ([BROKEN] * 6 + [SAME], "drop", 7),
        ([BROKEN] * 5 + [SAME], "no drop", 6),
    ],
)
def test_where_the_test_stops(pairs, why, instances):
    stop = stop_of(pairs, 1, pass_early=True)
    assert (stop.why, stop.instances) == (why, instances)


@pytest.mark.parametrize(("before", "after"), [(1, 1), (4, 4), (4, 1), (1, 4)])
@pytest.mark.parametrize("sticky", [0, 0.7])
def test_an_unchanged_agent_seldom_fails(before, after, sticky):
    chance = random.Random(0)

    def tries(rate, attempts):
        if chance.random() < sticky:
            rate = chance.random() < rate
        return sum(chance.random() < rate for _ in range(attempts)), attempts

    def fails():
        rates = [chance.betavariate(2, 1) for _ in range(40)]
        pairs = [(tries(rate, before), tries(rate, after)) for rate in rates]
        return stop_of(pairs, after, pass_early=False).why == "drop"

    assert fmean(fails() for _ in range(300)) <= 0.05


@pytest.mark.slow
def test_the_answer_does_not_depend_on_which_trials_end_first():
    chance, given = random.Random(2), set()
    for _ in range(25):
        attempts, rate = chance.randint(1, 2), chance.choice([0.15, 0.5, 0.8])
        before = {f"i{n}": chance.choice("PF") for n in range(45)}
        after = {id: "".join(chance.choices("PFE", [rate, 1 - rate, 0.03], k=attempts)) for id in before}
        gate, trials, answers = Gate(baselines=[card(before)]), list(each_trial(after)), set()
        for arrival in (lambda trial: 0, lambda trial: trial[2] == "P", lambda trial: trial[2] != "P"):
            so_far = Scorecard(run_info(after, order=list(after)))
            for trial in sorted(trials, key=arrival)[:-1]:
                so_far.add(result(*trial))
                answers.add(gate.answer_so_far(so_far))
        assert not {"passed", "failed"} <= answers
        given |= answers
    assert given == {"passed", "failed", "undecided"}


@pytest.mark.parametrize(
    ("letters", "code"),
    [("F" * 9 + "?" * 21, 1), ("F" * 8 + "E" + "?" * 21, 10), ("?" * 21 + "F" * 9, 10), ("E" * 29 + "?", 10)],
)
def test_an_error_or_a_late_failure_is_no_proof_of_a_drop(tmp_path, letters, code):
    before = numbered((9, "P"), (12, "F"), (9, "P"))
    write_run(tmp_path / "base", before)
    write_run(tmp_path / "run", dict(zip(before, letters, strict=True)), order=list(before))
    assert gate_run(tmp_path / "run", baseline=tmp_path / "base").exit_code == code


def test_a_finished_run_is_not_excused_by_a_good_start(tmp_path):
    write_run(tmp_path / "base", numbered((5, "F"), (30, "P")))
    trials = numbered((5, "P"), (30, "F"))
    write_run(tmp_path / "run", trials, order=list(trials))
    assert gate_run(tmp_path / "run", baseline=tmp_path / "base").exit_code == 1


def test_new_and_doubtful_instances_come_first_whatever_the_baseline_got():
    baseline = card({"easy": "F", "doubtful": "P", "fair": "P"}, run_id="baseline")
    history = [card({"easy": "PPPP", "doubtful": "PFPF", "fair": "PPPF", "new": "FFFF"})]
    for past in (history, [*history, baseline]):
        order = trial_order(["easy", "fair", "doubtful", "new"], [baseline], past, 0)
        assert order == ["new", "doubtful", "fair", "easy"]


def test_a_run_that_ended_early_is_no_score_and_no_baseline(tmp_path):
    trials = {"a": "P", "b": "P", "c": "?"}
    run = write_run(tmp_path / "run", trials, order=list(trials), stopped_early=True)
    assert (run.rebuild()["passRate"], run.rebuild()["endedEarly"]) == (None, True)
    for format in ("terminal", "markdown"):
        text = b"".join(render_report([run.path], format=format)).decode()
        assert "ended early" in text and "100%" not in text
    with pytest.raises(UsageError, match="ended early"):
        make_baseline(run.path)
    with pytest.raises(UsageError, match="ended early"):
        gate_run(write_run(tmp_path / "next", {"a": "P"}).path, baseline=run.path)


GATE = ["--kbench-baseline=base", "--kbench-sequential"]


@pytest.mark.slow
@pytest.mark.parametrize(("passes", "code", "changes"), [(False, 1, 9), (True, 0, 5)])
def test_pytest_stops_once_the_gate_knows(project, passes, code, changes):
    before = numbered((30, "P"), (30, "F"))
    write_run(project.path / "base", before)
    done = project.pytest(*verdicts_project(project, dict.fromkeys(before, passes)), *GATE)
    order = project.json("run/run.json")["order"]
    trials = [at for at, id in enumerate(order, 1) if before[id] != "FP"[passes]][changes - 1]
    assert done.code == code and f"saved {60 - trials} of 60 trials" in done.out, done
    assert ("This could miss" in done.out) == (code == 0)
    assert [id for id, _, _ in started(project)] == order[:trials]
    assert gate_run("run", baseline="base", root=project.path).exit_code == code


@pytest.mark.slow
def test_a_resume_finishes_a_run_that_ended_early_though_it_has_the_same_options(project):
    before = numbered((10, "P"))
    write_run(project.path / "base", before)
    done = project.pytest(*verdicts_project(project, dict.fromkeys(before, False)), *GATE)
    assert "saved 4 of 10 trials" in done.out, done
    done = project.pytest("--kbench-resume=run", *GATE)
    assert (done.code, project.json("run/summary.json")["scored"]) == (1, 10), done


@pytest.mark.slow
def test_a_worker_keeps_the_order_and_so_does_a_resume(project):
    before = numbered((30, "P"))
    write_run(project.path / "base", before)
    write_run(project.path / "past", numbered((20, "PP"), (10, "PF")))
    options = verdicts_project(project, dict.fromkeys(before, "error"))
    assert project.pytest(*options, *GATE, "--kbench-history=past", "-n1").code == 10
    order = project.json("run/run.json")["order"]
    assert [id for id, _, _ in started(project)] == order and min(order[:10]) == "i020"

    project.write("mended", "")
    done = project.pytest("--kbench-resume=run", *GATE, "--kbench-seed=5")
    assert done.code == 0, done
    assert [id for id, _, _ in started(project)][30:] == order[: len(started(project)) - 30]
