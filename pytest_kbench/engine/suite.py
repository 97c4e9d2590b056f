"""The one test function behind every benchmark item."""

import pytest

from pytest_kbench.engine.execution import run_benchmark_item
from pytest_kbench.engine.python_tests import Agent
from pytest_kbench.records.benchmark import Instance
from pytest_kbench.records.sandbox import SandboxProvider


def test_instance(
    request: pytest.FixtureRequest,
    kbench_instance: Instance,
    kbench_harness: Agent,
    kbench_model: str | None,
    kbench_attempt: int,
    kbench_sandbox: str | SandboxProvider,
) -> None:
    run_benchmark_item(request.node, kbench_harness.harness)
