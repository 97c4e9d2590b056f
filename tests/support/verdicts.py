"""A benchmark whose verdicts are given, so that hundreds of trials take seconds."""

from tests.support.toy import toy_project

_GIVEN = """
def given(self, trial):
    row = trial.instance.data
    with open(HERE / "started.log", "a") as log:
        log.write(json.dumps([trial.instance_id, trial.harness.name, trial.attempt]) + "\\n")
    if row["verdict"] == "error" and not (HERE / "mended").exists():
        raise TrialError("it broke")
    return Verdict(passed=bool(row["verdict"]))

Toy.run = given
"""


def verdicts_project(project, verdicts):
    """`verdicts` has 1, 0 or "error" for each id. Returns the options that run them, into `run`."""
    rows = [{"id": id, "verdict": verdict} for id, verdict in verdicts.items()]
    return [*toy_project(project, rows, _GIVEN), "--kbench-run-dir=run", "--tb=no"]
