"""The `command` harness: a scenario's own `run_command`, on the host, with the user's environment."""

import dataclasses
import functools
import json
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_kbench.gateway.otlp.receiver import Inbox, span_inbox
from pytest_kbench.providers.access import known_providers, provider_variables
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.harness import Context, Harness, HarnessInfo, Task
from pytest_kbench.records.outcome import ErrorInfo, Outcome
from pytest_kbench.records.sandbox import LONGEST_ARGUMENT, Command, Completed, Isolation
from pytest_kbench.records.settings import Settings
from pytest_kbench.system.clock import CLOCK
from pytest_kbench.system.secrets import secrets_in
from pytest_kbench.system.text import tail

STDOUT_IN_RESULT = 2**16
"""Longer output is also stored as a file, since a result keeps only so much."""

_OTLP_ENDPOINTS = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_TOOL_INSTALLERS = ("pipx_metadata.json", "uv-receipt.toml")


class RunCommand(Harness):
    """`Task.metadata` has `argv`, `input`, `stdin`, `env` and `project`. A chat's input is its messages, as JSON."""

    info = HarnessInfo(
        name="command", chats="messages", benchmarks=("scenarios",), on_host=True, timeout_s=300
    )

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._project_env = functools.cache(self._read_project_env)

    def probe(self, isolation: Isolation) -> str | None:
        self._project_env(self._settings.root)  # refuses an unreadable .env
        return None

    def run(self, task: Task, context: Context) -> Outcome:
        given, sandbox = task.metadata, context.sandbox
        argv, project, text = list(given["argv"]), given["project"], given["input"]
        if not argv:
            raise TrialError(
                "the scenario has no run_command. Add one, or name an agent with --kbench-harness.",
                status="benchmark_error",
                kind="no_command",
            )
        if task.messages:
            text = json.dumps(list(task.messages), ensure_ascii=False)
            if not given["stdin"] and len(text.encode(errors="replace")) > LONGEST_ARGUMENT:
                message = "the chat is over 128 KiB, which is too long for an argument. Add `stdin: true`."
                raise TrialError(message, status="benchmark_error", kind="chat_too_long")
        notes: list[str] = []
        env = self._project_env(project) | _agent_env(context, given["env"])
        for secret in secrets_in(self._project_env(project)):
            context.files.add_secret(secret)
        if sandbox.workdir != str(project):
            argv = _with_script_from(project, argv, sandbox.workdir)
            env["PYTHONPATH"] = os.pathsep.join(filter(None, (_value("PYTHONPATH", env), str(project))))
        if text is not None and not given["stdin"]:
            argv.append(text.encode(errors="replace").decode())
        stdin = (text or "").encode(errors="replace") if given["stdin"] else b""
        with span_inbox() as inbox:
            env |= _span_variables(inbox, env, notes)
            began = CLOCK.now()
            done = sandbox.exec(Command(argv, task.timeout_s, env=env, stdin=stdin, phase="agent"))
            took_ms = round((CLOCK.now() - began) * 1000)
        if done.exit_code in (126, 127) and not _can_start(argv[0], sandbox.workdir, env):
            raise TrialError(
                f"cannot start {argv[0]!r}: there is no such program, or it is not executable. "
                "run_command is a list of words, such as [python, agent.py].",
                status="benchmark_error",
                kind="command_not_found",
            )
        if done.stderr:
            context.files.write("artifacts/stderr.txt", done.stderr, kind="stderr")
        if len(done.stdout) > STDOUT_IN_RESULT:
            context.files.write("artifacts/stdout.txt", done.stdout, kind="stdout")
        if done.truncated:
            context.flag(
                "output_truncated", "the middle of the agent's output was past the limit and is lost"
            )
        details = {"commandMs": took_ms, **({"notes": notes} if notes else {})}
        outcome = dataclasses.replace(_outcome(done, inbox), details=details, duration_s=took_ms / 1000)
        if task.messages:  # the line end that `print` adds is not part of what was said
            outcome = dataclasses.replace(outcome, final_text=(outcome.final_text or "").rstrip("\r\n"))
        if not inbox.spans:
            return outcome
        from pytest_kbench.gateway.otlp.merge import traced_by
        from pytest_kbench.providers.prices import Prices

        return traced_by(outcome, inbox.spans, Prices(self._settings.options))

    def _read_project_env(self, project: Path) -> dict[str, str]:
        """What the agent gets besides the exported variables, which win over `.env`."""
        variables = provider_variables(dataclasses.replace(self._settings, root=project))
        env = {name: value for name, value in variables.items() if name not in os.environ}
        return env | {"PATH": _path_with_python(project), "KBENCH_PROJECT": str(project)}


def _path_with_python(project: Path) -> str:
    """`python` is the active environment's, else the project's `.venv`, else the one that pytest runs in."""
    path, ours = os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)
    # An environment that holds this tool alone lacks the agent's packages.
    is_shared = sys.prefix != sys.base_prefix and not any(
        Path(sys.prefix, f).exists() for f in _TOOL_INSTALLERS
    )
    if "VIRTUAL_ENV" not in os.environ:
        if (project / ".venv/bin/python").exists():
            return f"{project}/.venv/bin{os.pathsep}{path}"
        if is_shared and ours not in path.split(os.pathsep):
            return f"{ours}{os.pathsep}{path}"
    return path if ours in path.split(os.pathsep) else f"{path}{os.pathsep}{ours}"


def _agent_env(context: Context, overrides: Mapping[str, str]) -> dict[str, str]:
    """A scenario that names a provider's address calls it directly, so it needs the user's key, not our token."""
    env = context.agent_env()
    for provider in known_providers(context.settings).values() if overrides else ():
        if (name := next((name for name in provider.url_variables if name in overrides), None)) in env:
            context.flag(
                "gateway_bypassed", f"env_overrides sets {name}: those calls are not traced or capped"
            )
            theirs = (*provider.url_variables, *provider.key_variables)
            env = {name: value for name, value in env.items() if name not in theirs}
    return env | dict(overrides)


def _with_script_from(project: Path, argv: Sequence[str], workdir: str) -> list[str]:
    """Away from the project, the first word that names one of its files is the agent, and gets a full path."""
    words = list(argv)
    for index, word in enumerate(words):
        is_ours = os.path.isfile(os.path.join(project, word)) and not os.path.exists(
            os.path.join(workdir, word)
        )
        if is_ours and (index or os.sep in word):
            words[index] = os.path.normpath(os.path.join(project, word))
            break
    return words


def _value(name: str, env: Mapping[str, str]) -> str:
    return env[name] if name in env else os.environ.get(name, "")


def _span_variables(inbox: Inbox, env: Mapping[str, str], notes: list[str]) -> dict[str, str]:
    traces = f"{inbox.url}/v1/traces"
    variables = dict.fromkeys(("KBENCH_TRACE_DIR", "KENSA_TRACE_DIR"), inbox.folder)
    variables["KBENCH_OTLP_TRACES_ENDPOINT"] = traces
    if _value("http_proxy", env) or _value("HTTP_PROXY", env):
        exempt = _value("no_proxy", env) or _value("NO_PROXY", env)
        variables |= dict.fromkeys(("no_proxy", "NO_PROXY"), f"{exempt},127.0.0.1".lstrip(","))
    if own := next((name for name in _OTLP_ENDPOINTS if _value(name, env)), None):
        notes.append(
            f"{own} is set, so the agent's spans go there and not to kbench. Unset it, or export to "
            "$KBENCH_OTLP_TRACES_ENDPOINT too."
        )
        return variables
    if not _value("OTEL_EXPORTER_OTLP_PROTOCOL", env).startswith("http/"):
        variables["OTEL_EXPORTER_OTLP_PROTOCOL"] = "http/protobuf"
    return variables | dict(zip(_OTLP_ENDPOINTS, (traces, inbox.url), strict=True))


def _can_start(program: str, workdir: str, env: Mapping[str, str]) -> bool:
    return bool(
        shutil.which(os.path.join(workdir, program) if os.sep in program else program, path=env["PATH"])
    )


def _outcome(done: Completed, inbox: Inbox) -> Outcome:
    text = done.stdout.decode(errors="replace")
    if done.timed_out:
        return Outcome(status="timeout", failure_kind="timeout", final_text=text)
    if done.exit_code:
        kind, message = "nonzero_exit", f"the agent exited with code {done.exit_code}\n{tail(done.stderr)}"
    elif inbox.problem:  # with a span lost, a forbidden call could go unseen
        kind, message = "bad_spans", f"cannot read the agent's spans in {inbox.problem}"
    else:
        return Outcome(final_text=text)
    error = ErrorInfo(message=message.strip())
    return Outcome(status="agent_error", failure_kind=kind, error=error, final_text=text)
