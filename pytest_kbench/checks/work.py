"""What a check looks at."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_kbench.records.outcome import Outcome, ToolCall, TraceEvent, Usage
from pytest_kbench.records.sandbox import Sandbox

Params = Mapping[str, Any]
Finding = tuple[bool, str]
"""Whether a check passed, and what it saw."""


class Unknown(Exception):
    """What a check needs was not seen, so the check does not pass."""


@dataclass(slots=True, kw_only=True)
class Work:
    """What an agent did in one trial. A property whose data is unknown raises `Unknown`."""

    output: str
    input: Any = None
    row: Mapping[str, Any] | None = None
    """The dataset's row."""
    trace: Sequence[TraceEvent] = ()
    usage: Usage | None = None
    duration_s: float = 0.0
    sandbox: Sandbox | None = None
    """Where the agent worked; checks reach it as `workspace`. None when a stored run is graded again."""
    timeout_multiplier: float = 1.0
    used_workspace: bool = field(default=False, init=False)

    @property
    def tool_calls(self) -> list[ToolCall]:
        if not any(event.type in ("model_call", "tool_call") for event in self.trace):
            raise Unknown("no model or tool call was traced")
        return Outcome(trace=tuple(self.trace)).tool_calls

    @property
    def model_calls(self) -> list[TraceEvent]:
        if not (calls := [event for event in self.trace if event.type == "model_call"]):
            raise Unknown("no model call was traced")
        return calls

    @property
    def tokens(self) -> int:
        """Input and output together."""
        usages = [
            Usage.model_validate((e.extra or {}).get("usage") or {})
            for e in self.trace
            if e.type == "model_call"
        ]
        if self.usage and self.usage.source == "harness":  # an agent's own report may have the total alone
            usages = [self.usage]
        if not usages or any(usage.input_tokens is None or usage.output_tokens is None for usage in usages):
            raise Unknown(
                "not every model call reported its tokens" if usages else "no model call was traced"
            )
        return sum((usage.input_tokens or 0) + (usage.output_tokens or 0) for usage in usages)

    @property
    def cost_usd(self) -> float:
        if self.usage and self.usage.cost_usd is not None:
            return self.usage.cost_usd
        calls = [event.extra or {} for event in self.model_calls]
        unpriced = (call.get("model") for call in calls if (call.get("usage") or {}).get("costUsd") is None)
        model = next(unpriced, None) or "MODEL"
        raise Unknown(f"the cost is not known. Give a price with --kbench-option price.{model}=IN,OUT")

    @property
    def workspace(self) -> Sandbox:
        self.used_workspace = True
        if self.sandbox is None:
            raise Unknown("the agent's workspace is gone. Run the agent again")
        return self.sandbox
