"""The audit file: the instances of a dataset that say nothing about an agent."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from pytest_kbench.records.base import Record, timestamp
from pytest_kbench.records.errors import UsageError, field_problems
from pytest_kbench.records.result import Result
from pytest_kbench.records.run import DatasetInfo, RunInfo
from pytest_kbench.system.files import parse_json

LARGEST_FILE = 64 * 2**20

Soundness = Literal["sound", "broken", "flaky", "free", "unchecked"]
FAULTS: tuple[Soundness, ...] = ("broken", "flaky", "free")


class AuditedInstance(Record):
    finding: Soundness
    """`unchecked` if an error or a skip left it open."""
    oracle: tuple[str, ...] = ()
    """The status of each attempt."""
    nop: tuple[str, ...] = ()
    reason: str | None = None


class Floor(Record):
    """What doing nothing scores."""

    passed: int
    of: int

    @property
    def rate(self) -> float:
        return self.passed / self.of


class Audit(Record):
    format: Literal["kbench.audit/v1"]
    benchmark: str
    dataset: DatasetInfo | None = None
    created_at: str | None = None
    instances: dict[str, AuditedInstance]

    def having(self, *findings: Soundness) -> list[str]:
        return [id for id, instance in self.instances.items() if instance.finding in findings]

    def covers(self, run: RunInfo) -> bool:
        """Whether it was made on the very dataset of `run`."""
        ours, theirs = self.dataset and self.dataset.digest, run.dataset and run.dataset.digest
        return self.benchmark == run.benchmark and ours == theirs

    def floor(self, ids: Iterable[str] | None = None) -> Floor | None:
        """Among `ids`, or among all. None if `nop` was graded on none of them."""
        wanted = self.instances.keys() if ids is None else self.instances.keys() & set(ids)
        graded = [nop for id in wanted if {"ok", "unresolved"} & set(nop := self.instances[id].nop)]
        return Floor(passed=sum("ok" in nop for nop in graded), of=len(graded)) if graded else None


def read_audit(path: str | os.PathLike[str]) -> Audit:
    file = Path(path)
    try:
        if file.stat().st_size > LARGEST_FILE:
            raise UsageError(
                f"{file} is larger than the limit of {LARGEST_FILE // 2**20} MiB for an audit file."
            )
        return Audit.model_validate(parse_json(file.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise UsageError(f"cannot read the audit file {file}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        why = field_problems(error) if isinstance(error, ValidationError) else error
        raise UsageError(f"{file} is not a file that `kbench audit` wrote: {why}.") from error


def excluded_instances(path: str | os.PathLike[str]) -> frozenset[str]:
    """The broken, flaky and free instances of an audit file."""
    return frozenset(read_audit(path).having(*FAULTS))


def audit_of(run: RunInfo, oracle: Iterable[Result], nop: Iterable[Result]) -> Audit:
    """Judge each instance that the oracle's `run` planned."""
    solved: dict[str, list[Result]] = defaultdict(list)
    untouched: dict[str, list[Result]] = defaultdict(list)
    for by_instance, results in ((solved, oracle), (untouched, nop)):
        for result in results:
            by_instance[result.instance_id].append(result)
    return Audit(
        format="kbench.audit/v1",
        benchmark=run.benchmark,
        dataset=run.dataset,
        created_at=timestamp(),
        instances={id: _judge(solved[id], untouched[id], len(ks)) for id, ks in (run.planned or {}).items()},
    )


def _judge(oracle: list[Result], nop: list[Result], attempts: int) -> AuditedInstance:
    # The machine's faults say nothing about an instance. The benchmark's own do.
    failed = [
        result for result in oracle if not result.ok and (result.scored or result.status == "benchmark_error")
    ]
    passes = sum(result.ok for result in oracle)
    finding: Soundness
    reason: str | None
    if any(result.ok for result in nop):
        finding, reason = "free", "doing nothing passes"
    elif failed and passes:
        finding, reason = "flaky", f"the oracle passed {passes} of {len(oracle)}: {_why(failed[0])}"
    elif failed:
        finding, reason = "broken", f"the oracle never passed: {_why(failed[0])}"
    elif ungraded := [result for result in nop if result.status == "benchmark_error"]:
        finding, reason = "broken", f"a failure cannot be graded: {_why(ungraded[0])}"
    elif left_open := [result for result in (*oracle, *nop) if not result.scored]:
        finding, reason = "unchecked", _why(left_open[0])
    elif passes < attempts or not nop:
        finding, reason = "unchecked", "some trials did not run"
    else:
        finding, reason = "sound", None
    return AuditedInstance(
        finding=finding,
        oracle=tuple(result.status for result in oracle),
        nop=tuple(result.status for result in nop),
        reason=reason,
    )


def _why(result: Result) -> str:
    said = result.reason or (result.error and result.error.message) or result.status
    first, *rest = said.split("\n")
    return f"{first} {rest[0].strip()}" if rest and first.endswith(":") else first
