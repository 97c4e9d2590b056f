"""The two controls: `oracle` must pass every sound instance, and `nop` none."""

import dataclasses

from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.harness import MCP_TRANSPORTS, Context, Harness, HarnessInfo, Task, Turn
from pytest_kbench.records.outcome import Outcome
from pytest_kbench.records.settings import Settings

# Neither has a use for a task's MCP servers or skills, so neither is kept from a task by them.
_NOP = HarnessInfo(
    name="nop",
    modes=("task", "session"),
    uses_model="never",
    mcp_transports=MCP_TRANSPORTS,
    takes_skills=True,
)


class Oracle(Harness):
    info = dataclasses.replace(_NOP, name="oracle", reads_answers=True)

    def __init__(self, settings: Settings) -> None:
        pass

    def run(self, task: Task | Turn, context: Context) -> Outcome:
        if task.solve is None:
            raise TrialError(
                "this instance has no reference solution for the oracle; name an agent with --kbench-harness",
                status="unsupported_capability",
                kind="no_solution",
            )
        return task.solve()

    def step(self, turn: Turn, context: Context) -> Outcome:
        return self.run(turn, context)


class Nop(Harness):
    info = _NOP

    def __init__(self, settings: Settings) -> None:
        pass

    def run(self, task: Task, context: Context) -> Outcome:
        return Outcome(final_text="")

    def step(self, turn: Turn, context: Context) -> Outcome:
        return Outcome(final_text="")
