"""A folder with `runner.sh`: any agent that bash can start, as Benchspan defines it."""

import dataclasses
from pathlib import Path

from pytest_kbench.harnesses.agent_folder import AgentFolder
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.harness import Context, Harness, HarnessInfo, Needs, Task
from pytest_kbench.records.outcome import ErrorInfo, Outcome
from pytest_kbench.records.sandbox import OUTPUT_LIMIT, Command, Completed, Isolation
from pytest_kbench.records.settings import Settings
from pytest_kbench.system.text import tail

LONGEST_VARIABLE = 127 * 2**10
"""Linux refuses to start a program with a variable of 128 KiB, name included."""
_END_OF_FLOOD = 2**20
"""As text, all that is kept of a flood could take four times its bytes."""


class Runner(Harness):
    def __init__(self, settings: Settings, folder: Path) -> None:
        for key in settings.options:
            if key.startswith("runner."):
                raise UsageError(f"--kbench-option {key}: runner.sh takes variables. Use --kbench-env.")
        self._script = folder / "runner.sh"
        self._folder = AgentFolder(folder, self._script, settings)
        self._info = HarnessInfo(name=folder.name)

    @property
    def info(self) -> HarnessInfo:
        return self._info

    def probe(self, isolation: Isolation) -> str:
        return self._folder.digest()

    def needs(self, isolation: Isolation) -> Needs:
        return Needs(folders=("/runner", "/output"))

    def run(self, task: Task, context: Context) -> Outcome:
        sandbox = context.sandbox
        home = self._folder.install(context, "/runner")
        env = {
            **context.agent_env(),
            **_statement(task.instruction, context, home),
            "WORKING_DIR": sandbox.workdir,
            "OUTPUT_DIR": sandbox.path("/output"),
            "INSTANCE_ID": context.instance_id,
        }
        if context.model:
            env.setdefault("KBENCH_MODEL", context.model)
        if (context.scratch / "output").exists():  # the trajectory of this test's last run is counted already
            sandbox.exec(Command(["rm", "-rf", f"{env['OUTPUT_DIR']}/trajectory.json"], 60))
        done = sandbox.exec(
            Command(["bash", f"{home}/runner.sh"], task.timeout_s, env=env, user=task.user, phase="agent")
        )
        context.files.write("artifacts/runner.stdout.txt", done.stdout, kind="stdout")
        context.files.write("artifacts/runner.stderr.txt", done.stderr, kind="stderr")
        said = done.stdout[-_END_OF_FLOOD:] if len(done.stdout) > OUTPUT_LIMIT else done.stdout
        outcome = dataclasses.replace(
            self._ending(done, context),
            final_text=said.decode(errors="replace").strip(),
            native={"exitCode": done.exit_code, "timedOut": done.timed_out, "truncated": done.truncated},
        )
        return _with_output(outcome, context)

    def _ending(self, done: Completed, context: Context) -> Outcome:
        kind = f"exit_{done.exit_code}"
        if done.timed_out:
            return Outcome(status="timeout", failure_kind=kind)
        if done.exit_code == 0:
            return Outcome()
        lines = [f"runner.sh exited with code {done.exit_code}.", tail(done.stderr or done.stdout)]
        if done.out_of_memory:
            lines.append("It ran out of memory.")
        if context.isolation == "none" and any(
            f" {quote}{path}/" in lines[1] for path in ("/runner", "/output") for quote in ("", "'", '"')
        ):
            lines.append(
                'The local sandbox has no /runner or /output. Write "$(dirname "$0")" and "$OUTPUT_DIR", '
                "or use --kbench-sandbox=bwrap."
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
    from pytest_kbench.harnesses.runner_trajectory import read_trajectory

    try:
        trajectory = read_trajectory(file)
    except ValueError as error:
        context.flag("unreadable_trajectory", f"trajectory.json gave no trace or usage: {error}")
        return outcome
    return dataclasses.replace(outcome, trace=trajectory.events(), usage=trajectory.usage())
