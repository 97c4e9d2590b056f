"""A folder with `runner.sh`: any agent that bash can start, as Benchspan defines it."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pytest_kbench.harnesses.agent_folder import AgentFolder
from pytest_kbench.harnesses.setup_phase import AgentSetup
from pytest_kbench.records.errors import UsageError, field_problems
from pytest_kbench.records.harness import Context, Harness, HarnessInfo, Needs, SetupPlace, Task
from pytest_kbench.records.outcome import ErrorInfo, Outcome, TraceEvent, Usage
from pytest_kbench.records.sandbox import OUTPUT_LIMIT, Command, Completed, Isolation
from pytest_kbench.records.settings import Settings
from pytest_kbench.system.files import folder_name
from pytest_kbench.system.text import tail

LARGEST = 32 * 2**20

_Tokens = Annotated[int, Field(ge=0, le=10**12)] | None
_Milliseconds = Annotated[float, Field(ge=0, allow_inf_nan=False)] | None


class TrajectoryStep(BaseModel):
    model_config = ConfigDict(defer_build=True)

    step: int | None = None
    type: str | None = None
    tool: str | None = None
    input: Any = None
    output_tokens: _Tokens = None
    latency_ms: _Milliseconds = None
    cache_hit: bool | None = None


class Trajectory(BaseModel):
    model_config = ConfigDict(defer_build=True)

    model: str | None = None
    total_tokens: _Tokens = None
    prompt_tokens: _Tokens = None
    completion_tokens: _Tokens = None
    cache_read_tokens: _Tokens = None
    cache_write_tokens: _Tokens = None
    steps: list[TrajectoryStep] | None = None

    def usage(self) -> Usage | None:
        read, written = self.prompt_tokens, self.completion_tokens
        if self.total_tokens is not None:
            if read is None and written is not None:
                read = max(self.total_tokens - written, 0)
            elif written is None and read is not None:
                written = max(self.total_tokens - read, 0)
        cached = (self.cache_read_tokens or 0) + (self.cache_write_tokens or 0)
        if read is not None and cached > read:  # copied from Anthropic, whose input leaves the cache out
            read += cached
        if read is None and written is None and not cached:
            return None
        return Usage(
            input_tokens=read,
            output_tokens=written,
            cache_tokens=self.cache_read_tokens,
            cache_write_tokens=self.cache_write_tokens,
            source="harness",
        )

    def events(self) -> tuple[TraceEvent, ...]:
        events, call_id = [], None
        for position, step in enumerate(self.steps or (), 1):
            kind = (step.type or ("tool_call" if step.tool else "model_call")).lower()
            extra: dict[str, Any] = {"latencyMs": step.latency_ms, "cacheHit": step.cache_hit}
            details: dict[str, Any] = {}
            if step.output_tokens is not None:
                extra["usage"] = {"outputTokens": step.output_tokens}
            if kind == "tool_call":
                call_id = f"step-{position}"
                details = {"tool_name": step.tool, "call_id": call_id}
                extra["parameters"] = step.input
            elif kind == "observation":
                text = step.input if isinstance(step.input, str | None) else json.dumps(step.input)
                kind, details, call_id = "tool_result", {"call_id": call_id, "message": text}, None
            else:
                extra["model"] = self.model
            known = {key: value for key, value in extra.items() if value is not None}
            step_id = position if step.step is None else step.step
            events.append(TraceEvent(type=kind, step_id=step_id, extra=known or None, **details))
        return tuple(events)


def read_trajectory(file: Path) -> Trajectory:
    """A `ValueError` names what is wrong."""
    if file.stat().st_size > LARGEST:
        raise ValueError(f"it is larger than {LARGEST >> 20} MiB")
    try:
        return Trajectory.model_validate_json(file.read_text(encoding="utf-8-sig", errors="replace"))
    except ValidationError as error:
        raise ValueError(field_problems(error)[:500]) from error


LONGEST_VARIABLE = 127 * 2**10
"""Linux refuses to start a program with a variable of 128 KiB, name included."""
_END_OF_FLOOD = 2**20
"""As text, all that is kept of a flood could take four times its bytes."""
_NO_NETWORK = re.compile(
    rb"(?i)name resolution|failure resolving|not resolve host|EAI_AGAIN|ENOTFOUND|ENETUNREACH|"
    rb"network is unreachable|failed to lookup address|tunnel connection failed|\(from versions: none\)"
)


class Runner(Harness):
    def __init__(self, settings: Settings, folder: Path) -> None:
        for key in settings.options:
            if key.startswith("runner."):
                raise UsageError(f"--kbench-option {key}: runner.sh takes variables. Use --kbench-env.")
        self._folder = AgentFolder(folder, folder / "runner.sh", settings)
        self._setup = AgentSetup.of_folder(folder.name, self._folder, settings)
        self._info = HarnessInfo(name=folder.name)

    @property
    def info(self) -> HarnessInfo:
        return self._info

    def probe(self, isolation: Isolation) -> str:
        return self._folder.digest

    def set_up(self, place: SetupPlace) -> None:
        if self._setup:
            self._setup.ensure(place)

    def needs(self, isolation: Isolation) -> Needs:
        needs = Needs(folders=("/runner", "/output"))
        return self._setup.added_to(needs, isolation) if self._setup else needs

    def run(self, task: Task, context: Context) -> Outcome:
        home = self._folder.install(context, "/runner")
        env = context.agent_env() | (self._setup.env(context.isolation) if self._setup else {})
        if context.model:
            env.setdefault("KBENCH_MODEL", context.model)
        return run_script("runner.sh", ["bash", f"{home}/runner.sh"], env, task, context, home=home)


def run_script(
    name: str, argv: list[str], env: dict[str, str], task: Task, context: Context, *, home: str
) -> Outcome:
    """Run a command as Benchspan runs its script. It needs `/output`, and `home` for a long task's file."""
    sandbox, stem = context.sandbox, f"artifacts/{folder_name(name.removesuffix('.sh'))}"
    env = {
        **env,
        **_statement(task.instruction, context, home),
        "WORKING_DIR": sandbox.workdir,
        "OUTPUT_DIR": sandbox.path("/output"),
        "INSTANCE_ID": context.instance_id,
    }
    if (context.scratch / "output").exists():  # the trajectory of this test's last run is counted already
        sandbox.exec(Command(["rm", "-rf", f"{env['OUTPUT_DIR']}/trajectory.json"], 60))
    done = sandbox.exec(Command(argv, task.timeout_s, env=env, user=task.user, phase="agent"))
    context.files.write(f"{stem}.stdout.txt", done.stdout, kind="stdout")
    context.files.write(f"{stem}.stderr.txt", done.stderr, kind="stderr")
    said = done.stdout[-_END_OF_FLOOD:] if len(done.stdout) > OUTPUT_LIMIT else done.stdout
    outcome = dataclasses.replace(
        _ending(name, done, context),
        final_text=said.decode(errors="replace").strip(),
        native={"exitCode": done.exit_code, "timedOut": done.timed_out, "truncated": done.truncated},
    )
    return _with_output(outcome, context)


def _ending(name: str, done: Completed, context: Context) -> Outcome:
    kind = f"exit_{done.exit_code}"
    if done.timed_out:
        return Outcome(status="timeout", failure_kind=kind)
    if done.exit_code == 0:
        return Outcome()
    lines = [f"{name} exited with code {done.exit_code}.", tail(done.stderr or done.stdout)]
    if done.out_of_memory:
        lines.append("It ran out of memory.")
    if context.isolation == "none" and any(
        f" {quote}{path}/" in lines[1] for path in ("/runner", "/output") for quote in ("", "'", '"')
    ):
        lines.append(
            'The local sandbox has no /runner or /output. Write "$(dirname "$0")" and "$OUTPUT_DIR", '
            "or use --kbench-sandbox=bwrap."
        )
    if name == "runner.sh" and _NO_NETWORK.search(done.stdout[-(2**14) :] + done.stderr[-(2**14) :]):
        lines.append(
            "It could not reach the network. If it was installing the agent, move that to a setup.sh beside it, "
            'which runs once, with the network, and start the agent from "$SETUP_DIR/bin".'
        )
    error = ErrorInfo(message="\n".join(filter(None, lines)))
    return Outcome(status="agent_error", failure_kind=kind, error=error)


def _statement(instruction: str, context: Context, home: str) -> dict[str, str]:
    data = instruction.encode(errors="replace")
    if len(data) <= LONGEST_VARIABLE and b"\0" not in data:
        return {"PROBLEM_STATEMENT": data.decode()}
    file = f"{home}/.problem-statement.txt"
    context.sandbox.put(data, file)
    return {
        "PROBLEM_STATEMENT": f"The task does not fit in a variable. Read all of {file}, and do what it says.",
        "PROBLEM_STATEMENT_FILE": file,
    }


def _with_output(outcome: Outcome, context: Context) -> Outcome:
    """Keep `/output` as artifacts, and read the trajectory in it."""
    output = context.scratch / "output"
    while output.exists():  # a Python test may run the agent more than once
        output = output.with_name(f"{output.name}_")
    if left_out := context.sandbox.get(context.sandbox.path("/output"), output):
        names = ", ".join(left_out[:5])
        context.flag("artifacts_left_out", f"links, special files or files past the size limit: {names}")
    context.files.adopt(output, "artifacts/output")
    file = output / "trajectory.json"
    if file.is_symlink() or not file.is_file():
        return outcome

    try:
        trajectory = read_trajectory(file)
    except ValueError as error:
        context.flag("unreadable_trajectory", f"trajectory.json gave no trace or usage: {error}")
        return outcome
    return dataclasses.replace(outcome, trace=trajectory.events(), usage=trajectory.usage())
