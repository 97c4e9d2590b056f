"""One instance, loaded: its row, where it runs and how its tests start."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pytest_kbench.benchmarks.swe import scripts
from pytest_kbench.benchmarks.swe.rows import Place, Row
from pytest_kbench.benchmarks.swe.scripts import EvalScript
from pytest_kbench.records.benchmark import Trial
from pytest_kbench.records.sandbox import Image, SandboxSpec

_TEST_TIMEOUT_S = _PULL_TIMEOUT_S = 1800.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Problem:
    row: Row
    instruction: str
    spec: SandboxSpec
    script: EvalScript
    tree: Path | None = None
    """The row's `repo_path`. None where the image holds the repository."""
    agent_user: str | None = None
    test_user: str | None = None
    test_timeout_s: float = _TEST_TIMEOUT_S
    test_env: Mapping[str, str] = field(default_factory=dict)
    test_files: Mapping[str, Path | bytes] = field(default_factory=dict)
    """What the script needs in its sandbox, by fixed path."""


def tree_of(place: Place, row: Row) -> Path:
    return (place.file.parent / Path(row.repo_path).expanduser()).resolve()


def problem_of_row(place: Place, trial: Trial) -> Problem:
    row = place.read()
    if row.repo_path:
        tree = tree_of(place, row)
        script = EvalScript("", f"(\n{row.test_command}\n)")
        spec = SandboxSpec(workdir=scripts.WORKDIR, hidden=(tree / ".git",))
        return Problem(row=row, instruction=row.problem_statement, spec=spec, script=script, tree=tree)
    image = Image(
        name=row.image or scripts.official_image(row.instance_id),
        timeout_s=trial.settings.scaled(_PULL_TIMEOUT_S),
    )
    return Problem(
        row=row,
        instruction=row.problem_statement,
        spec=SandboxSpec(image=image, workdir=scripts.WORKDIR),
        script=scripts.marked_script(row.eval_script)
        or scripts.classic_script(row.repo.lower(), row.version, row.test_patch),
    )
