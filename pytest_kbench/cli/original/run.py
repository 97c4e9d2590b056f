"""`kbench run`: one harness, once, in the user's folder."""

import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
from pydantic.alias_generators import to_camel

from pytest_kbench.cli.arguments import (
    ADAPTER_PATH,
    BASE_URL,
    MODEL_NAME,
    PATH,
    RUN_DIR,
    flag,
    own_flag_names,
    passed_to_pytest,
    seconds,
    timeout,
)
from pytest_kbench.cli.original.harness import ADAPTER, DESCRIPTORS, NO_ADAPTER, chosen_harness
from pytest_kbench.harnesses.adapter.harness import Adapter
from pytest_kbench.harnesses.adapter.manifest import MODE_OF
from pytest_kbench.harnesses.git_changes import GitChanges
from pytest_kbench.project.launch import changed_variables, launch
from pytest_kbench.records.base import id_stamp
from pytest_kbench.records.benchmark import Benchmark, Dataset, Instance, Trial
from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.harness import Context, Harness, HarnessInfo, Task, Turn
from pytest_kbench.records.outcome import ErrorInfo, Outcome
from pytest_kbench.records.result import Result, Verdict
from pytest_kbench.records.sandbox import Command, Completed, Isolation, Sandbox, SandboxSpec
from pytest_kbench.records.settings import Settings
from pytest_kbench.system.files import read_json_file
from pytest_kbench.system.secrets import without_password
from pytest_kbench.system.text import printable


@click.command(short_help="Run one harness once on your own prompt, ungraded.")
@flag(
    "--benchmark",
    metavar="swe|tb2|tau|sae",
    kind=click.Choice(tuple(MODE_OF), case_sensitive=False),
    required=True,
    help="tau is one step in session mode; the others are one task.",
)
@flag(
    "--harness",
    metavar="NAME|PATH",
    help="From `kbench harness list`, or an agent's folder. Required without --adapter.",
)
@ADAPTER_PATH
@MODEL_NAME
@flag("--instruction", metavar="TEXT", help="The prompt, in task mode.")
@flag("--messages-file", metavar="PATH", kind=PATH, help="For tau: a JSON list of OpenAI chat messages.")
@flag("--tools-file", metavar="PATH", kind=PATH, help="For tau: a JSON list of OpenAI tools.")
@flag("--run-id", metavar="ID", help="Default: run-<time>.")
@flag("--instance-id", metavar="ID", help="Default: <benchmark>-instance.")
@RUN_DIR
@flag(
    "--workdir",
    metavar="DIR",
    kind=click.Path(exists=True, file_okay=False, path_type=Path, resolve_path=True),
    help="Where the agent works. Default: the current folder.",
)
@flag(
    "--store-dir", metavar="DIR", kind=PATH, help="The kode SDK's store; adapters get it as config.storeDir."
)
@flag("--temperature", metavar="X", kind=click.FloatRange(0), help="For harnesses that take one.")
@timeout("The agent's limit. `kbench --help` has the defaults.")
@BASE_URL
@flag("--api-key-env", metavar="NAME", help="The variable that holds the provider's key.")
@flag(
    "--config-mode",
    metavar="inherit|isolated",
    kind=click.Choice(("inherit", "isolated"), case_sensitive=False),
    help="Whether an agent CLI uses your own login and settings.",
)
@flag("--proxy-url", metavar="URL", help="Stands for each of the next three that is not given.")
@flag("--http-proxy", metavar="URL", help="Sets HTTP_PROXY and http_proxy.")
@flag("--https-proxy", metavar="URL", help="Sets HTTPS_PROXY and https_proxy.")
@flag("--all-proxy", metavar="URL", help="Sets ALL_PROXY and all_proxy.")
@flag("--no-proxy", metavar="LIST", help="Sets NO_PROXY and no_proxy.")
@passed_to_pytest
def run(timeout_s: float | None, timeout_ms: int | None, **flags: Any) -> int:
    """Run one harness once, on this machine, with no isolation, and print its final text.

    No dataset is loaded and nothing is graded: `ok` means that the harness finished. The result goes to a run
    directory.
    """

    with own_flag_names():
        result, folder = run_once(SingleRun(**flags, timeout_s=seconds(timeout_s, timeout_ms)))
    if text := result.final_text:
        click.echo(printable(text) if sys.stdout.isatty() else text.encode(errors="replace"))
    notes = [f"{note.kind}: {note.detail}" for note in result.integrity if note.kind != "unverified_excuse"]
    if not result.ok:
        why = result.error.message if result.error else result.failure_kind or "the harness did not finish"
        notes += [f"{result.status}: {why}", f"results: {folder}"]
    for note in notes:
        click.echo(printable(note), err=True)
    return 0 if result.ok else 2


_ROLES = ("system", "developer", "user", "assistant", "tool")


def read_messages(file: Path) -> list[dict[str, Any]]:
    messages = _objects(file, "message", '[{"role": "user", "content": "Hello"}]')
    if not messages:
        raise UsageError(f"{file} holds no message.")
    for number, message in enumerate(messages, 1):
        if message.get("role") not in _ROLES:
            raise UsageError(f"{file}: message {number} needs a `role`, one of {', '.join(_ROLES)}.")
        if not isinstance(message.get("content"), str | list | None):
            raise UsageError(f"{file}: the `content` of message {number} must be text, a list or null.")
        calls = message.get("tool_calls") or []
        if not isinstance(calls, list) or not all(map(_names_a_function, calls)):
            raise UsageError(f"{file}: each of the `tool_calls` of message {number} needs `function.name`.")
    return messages


def read_tools(file: Path) -> list[dict[str, Any]]:
    tools = _objects(file, "tool", '[{"type": "function", "function": {"name": "search"}}], or []')
    for number, tool in enumerate(tools, 1):
        if not _names_a_function(tool):
            raise UsageError(f"{file}: tool {number} needs `function.name`.")
    return tools


def _objects(file: Path, what: str, example: str) -> list[dict[str, Any]]:
    items = read_json_file(file, most_mib=64)
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise UsageError(f"{file} must be a JSON list of {what} objects, such as {example}.")
    return items


def _names_a_function(item: Any) -> bool:
    function = item.get("function") if isinstance(item, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


Observer = Callable[[Command, Completed], None]


def _adapter(request: "SingleRun", settings: Settings) -> Harness:
    """A missing or broken adapter is a recorded result here, not a usage error."""
    path = request.adapter
    if path is None and request.harness and request.harness.lower() != ADAPTER:
        path = Path(os.path.expanduser(request.harness)).resolve()
    if path is None:
        return _UnusableAdapter(NO_ADAPTER)
    try:
        adapter = _InPlaceAdapter(settings, path, config=request.config())
    except UsageError as error:
        return _UnusableAdapter(str(error))
    adapter.observer = request.observer
    return adapter


class _InPlaceAdapter(Adapter):
    observer: Observer | None = None

    def probe(self, isolation: Isolation) -> str:
        return self.manifest.version  # nothing is copied, so nothing is listed or hashed

    def vouch(self, outcome: Outcome, context: Context) -> Outcome:
        return outcome  # with no grade there is no retry to earn

    def execute(self, command: Command, sandbox: Sandbox) -> Completed:
        done = sandbox.exec(command)
        if self.observer:
            self.observer(command, done)
        return done


class _UnusableAdapter(Harness):
    info = HarnessInfo(name=ADAPTER, modes=("task", "session"), uses_model="never")

    def __init__(self, problem: str) -> None:
        self._problem = problem

    def run(self, task: Task | Turn, context: Context) -> Outcome:
        error = ErrorInfo(message=self._problem)
        return Outcome(status="invalid_adapter", failure_kind="adapter_runtime_error", error=error)

    step = run


_PROXIES = ("http_proxy", "https_proxy", "all_proxy")


@dataclass(frozen=True, kw_only=True)
class SingleRun:
    """The flags of `kbench run`, and what `adapter validate` adds. Paths are absolute."""

    benchmark: str
    harness: str | None = None
    adapter: Path | None = None
    model_name: str | None = None
    instruction: str | None = None
    messages_file: Path | None = None
    tools_file: Path | None = None
    run_id: str | None = None
    instance_id: str | None = None
    run_dir: Path | None = None
    workdir: Path | None = None
    store_dir: Path | None = None
    temperature: float | None = None
    timeout_s: float | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    config_mode: str | None = None
    proxy_url: str | None = None
    http_proxy: str | None = None
    https_proxy: str | None = None
    all_proxy: str | None = None
    no_proxy: str | None = None
    pytest_args: Sequence[str] = ()
    title: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    observer: Observer | None = None
    """Sees the adapter's process. With one, the adapter runs whichever benchmarks it declares."""

    def config(self) -> dict[str, str]:
        """The flags that adapters and `run.json` get as they are."""
        named = {
            to_camel(name): getattr(self, name) for name in ("store_dir", "proxy_url", *_PROXIES, "no_proxy")
        }
        return {key: str(value) for key, value in {"workDir": self.workdir, **named}.items() if value}


def run_once(request: SingleRun) -> tuple[Result, Path]:
    """The result and its run directory."""
    harness = chosen_harness(request.harness, request.adapter)
    if known := DESCRIPTORS.get(harness):
        if request.benchmark not in known.benchmarks:
            raise UsageError(
                f"{harness} supports {', '.join(known.benchmarks)}, and not {request.benchmark}."
            )
        if known.needs_model and not request.model_name:
            raise UsageError(f"{harness} needs a model: add --model PROVIDER/NAME.")
    proxies = {
        spelling: value
        for name in (*_PROXIES, "no_proxy")
        if (value := getattr(request, name) or (name in _PROXIES and request.proxy_url))
        for spelling in (name, name.upper())
    }
    options = {
        "benchmark": request.benchmark,
        "harness": harness,
        "model": request.model_name,
        "run_id": request.run_id or f"run-{id_stamp()}",
        "run_dir": request.run_dir,
        "timeout": request.timeout_s,
        "option": request.store_dir and f"kode.store_dir={request.store_dir}",
        **{
            name: getattr(request, name) for name in ("temperature", "base_url", "api_key_env", "config_mode")
        },
    }
    plugin = _SingleRunPlugin(request)
    with changed_variables(proxies):
        launched = launch(options, request.pytest_args, plugins=[plugin], quiet=True, bare=True)
    if not plugin.results:
        raise UsageError(f"no trial ran. pytest said:\n{launched.output.strip()}")
    return next((stored for stored in plugin.results if not stored[0].ok), plugin.results[-1])


class _SingleRunPlugin:
    def __init__(self, request: SingleRun) -> None:
        self._request = request
        self.results: list[tuple[Result, Path]] = []

    def pytest_kbench_benchmarks(self) -> Mapping[str, Callable[[Settings], Benchmark]]:
        return {self._request.benchmark: lambda settings: _OneInstance(self._request)}

    def pytest_kbench_harnesses(self) -> Mapping[str, Callable[[Settings], Harness]]:
        return {ADAPTER: functools.partial(_adapter, self._request)}

    def pytest_kbench_result(self, result: Result, run_dir: Path) -> None:
        self.results.append((result, run_dir))


class _OneInstance(Benchmark):
    graded = False

    def __init__(self, request: SingleRun) -> None:
        self._request = request
        self.mode = MODE_OF[request.benchmark]

    def load(self, dataset: str | None) -> Dataset:
        if dataset:
            raise UsageError("`kbench run` loads no dataset. Use `kbench benchmark run`.")
        id = self._request.instance_id or f"{self._request.benchmark}-instance"
        return Dataset(
            name="command line",
            kind="path",
            instances=[Instance(id=id, requires="in_place")],
            config={"instanceId": id},
            harness_config={key: without_password(value) for key, value in self._request.config().items()},
        )

    def run(self, trial: Trial) -> Verdict:
        request, declared = self._request, trial.harness.benchmarks
        if declared is not None and request.benchmark not in declared and request.observer is None:
            raise TrialError(
                f"{trial.harness.name} does not list {request.benchmark} under supportedBenchmarks.",
                status="unsupported_capability",
                kind="unsupported_capability",
            )
        with trial.agent_sandbox(SandboxSpec(in_place=request.workdir or Path.cwd())):
            return self._step(trial) if self.mode == "session" else self._task(trial)

    def _task(self, trial: Trial) -> Verdict:
        request = self._request
        if request.instruction is None:
            raise _bad_input(f"--benchmark {request.benchmark} needs --instruction TEXT.")
        known = DESCRIPTORS.get(trial.harness.id or trial.harness.name)
        changes = None if known and known.needs_model else GitChanges(trial)  # those take their own
        timeout_s = trial.agent_timeout(1800 if request.benchmark == "sae" else None)
        task = Task(
            instruction=request.instruction,
            timeout_s=timeout_s,
            title=request.title,
            metadata=request.metadata,
        )
        outcome = trial.run_agent(task)
        return Verdict(passed=True, patch=outcome.patch or (changes.patch() if changes else None))

    def _step(self, trial: Trial) -> Verdict:
        request = self._request
        if request.messages_file is None or request.tools_file is None:
            raise _bad_input(f"--benchmark {request.benchmark} needs --messages-file and --tools-file.")
        try:
            messages, tools = read_messages(request.messages_file), read_tools(request.tools_file)
        except UsageError as error:
            raise _bad_input(str(error)) from error
        trial.step_agent(Turn(messages=messages, tools=tools, timeout_s=trial.agent_timeout(300)))
        return Verdict(passed=True)


def _bad_input(message: str) -> TrialError:
    return TrialError(message, kind="runtime_exception")
