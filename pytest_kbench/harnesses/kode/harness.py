"""Finding the SDK, and running the bridge: in the sandbox for a task, on the host for a session's step."""

import dataclasses
import functools
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_kbench.harnesses.event_stream import Event, EventStream, Failure, api_failure
from pytest_kbench.harnesses.git_changes import GitChanges
from pytest_kbench.harnesses.probe_report import ProbeCheck, ProbeReport
from pytest_kbench.providers.access import UpstreamAccess, provider_variables
from pytest_kbench.records.errors import TrialError, UsageError, choices
from pytest_kbench.records.harness import Context, HarnessInfo, ModelAccess, Needs, Task, Turn
from pytest_kbench.records.outcome import Outcome, ToolCall, Usage
from pytest_kbench.records.sandbox import Command, Completed, Isolation, Mount
from pytest_kbench.records.settings import Options, Settings, spelled
from pytest_kbench.system.process import run_process
from pytest_kbench.system.text import tail

_HTTP_STATUS = re.compile(r"API error: (\d{3})")
_NO_REPLY = ("fetch failed", "terminated", "No response body")


class BridgeStream(EventStream):
    def __init__(self) -> None:
        super().__init__()
        self.result: Event = {}
        self.action: ToolCall | None = None

    def read(self, event: Event) -> None:
        match event["type"]:
            case "message":
                self.add("message", role="assistant", message=event["text"])
            case "tool_call":
                self.add_call(event["id"], event["name"], event["input"])
            case "tool_result":
                self.add_result(event["id"], event.get("text"), not event["ok"])
            case "usage":
                call = Usage(
                    input_tokens=event["inputTokens"], output_tokens=event["outputTokens"], source="harness"
                )
                self.usage = Usage.total(filter(None, (self.usage, call)))
            case "result":
                self._finish(event["result"])

    def _finish(self, result: Event) -> None:
        self.result, self.succeeded = result, result["ok"]
        if self.succeeded:
            self.final_text = result.get("text")
            if call := result.get("action", {}).get("tool_call"):
                self.action = ToolCall(call["name"], call["arguments"], call["id"])
            return
        message = result["error"]
        self.add("error", message=message)
        if status := _HTTP_STATUS.search(message):
            self.failure = api_failure(message, int(status[1]))
        else:
            self.failure = (
                api_failure(message, None) if message in _NO_REPLY else Failure(message, kind="error")
            )


def step_request(messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """OpenAI chat messages and tools in the SDK's own form."""
    system: list[str] = []
    turns: list[dict[str, Any]] = []
    for message in messages:
        text = _text(message.get("content"))
        if message["role"] in ("system", "developer"):
            system.append(text)
        elif message["role"] == "tool":
            block = {"type": "tool_result", "tool_use_id": message.get("tool_call_id"), "content": text}
            if not (turns and any(earlier["type"] == "tool_result" for earlier in turns[-1]["content"])):
                turns.append({"role": "user", "content": []})
            turns[-1]["content"].append(block)
        else:
            said = [{"type": "text", "text": text}] if text else []
            calls = [_tool_use(call) for call in message.get("tool_calls") or ()]
            turns.append({"role": message["role"], "content": [*said, *calls]})
    functions = (tool.get("function", tool) for tool in tools)
    return {
        "system": "\n\n".join(system),
        "messages": turns,
        "tools": [
            {
                "name": function["name"],
                "description": function.get("description", ""),
                "input_schema": function.get("parameters") or {"type": "object", "properties": {}},
            }
            for function in functions
        ],
    }


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(part.get("text", "") for part in content)
    return content or ""


def _tool_use(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            arguments = {"raw": arguments}
    return {"type": "tool_use", "id": call.get("id"), "name": call["function"]["name"], "input": arguments}


PACKAGE = "@shareai-lab/kode-sdk"
_BRIDGE = Path(__file__).with_name("bridge.cjs")
_FOLDER = "/kbench-agent/kode"
_MOUNTED = "/kbench-agent/sdk"
"""What is mounted below it keeps its name, by which Node knows a `node_modules`."""
# The variable's `always` and `never` speak of falling back to whole replies.
_STREAMS = {"auto": None, "stream": True, "never": True, "non-stream": False, "always": False}


class KodeOptions(Options):
    sdk: Path | None = None
    """The SDK's package folder, where Node would not find it from the project."""
    store_dir: Path | None = None
    """Where the SDK keeps its state when it runs in place."""


class Kode:
    info = HarnessInfo(name="kode-agent-sdk", modes=("task", "session"), uses_model="always")

    def __init__(self, settings: Settings) -> None:
        self._root = settings.root
        self._options = settings.options_for("kode", KodeOptions)
        variables = provider_variables(settings)
        mode = variables.get(name := spelled("KBENCH_STREAMING_MODE", variables), "auto").strip().lower()
        if mode not in _STREAMS:
            raise UsageError(f"{name}: unknown mode {mode!r}. {choices(mode, _STREAMS)}")
        self._streams = _STREAMS[mode]
        rounds = variables.get(name := spelled("KBENCH_MAX_ROUNDS", variables), "4").strip()
        if not (rounds.isdecimal() and int(rounds)):
            raise UsageError(f"{name} must be a whole number from 1 up, not {rounds!r}.")
        self._max_rounds = int(rounds)

    @property
    def is_installed(self) -> bool:
        return self._sdk is not None

    def inspect(self) -> ProbeReport:
        version, error = None, None
        otherwise = "Or use --kbench-harness=builtin, which needs nothing."
        if not shutil.which("node"):
            error = f"kode-agent-sdk needs Node.js 18 or later, and `node` is not on PATH. {otherwise}"
        elif self._sdk is None:
            error = (
                f"kode-agent-sdk needs {PACKAGE}, which is not in {self._options.sdk or self._root}. Install it: "
                f"npm install {PACKAGE}, or name its folder with --kbench-option kode.sdk=PATH. {otherwise}"
            )
        else:
            script = (
                "require(process.argv[1]); console.log(require(process.argv[1] + '/package.json').version)"
            )
            loaded = run_process(Command(["node", "-e", script, str(self._sdk)], 120), base_env=os.environ)
            if loaded.exit_code:
                error = f"Node cannot load {self._sdk}. {otherwise}\n{tail(loaded.stderr, lines=20)}"
            else:
                version = tail(loaded.stdout, lines=1)
        checks = [
            ProbeCheck(id=f"{mode}-mode", ok=not error, detail=f"the bridge runs {PACKAGE} in {mode} mode")
            for mode in self.info.modes
        ]
        errors = [error] if error else None
        return ProbeReport(
            ok=not error, command="internal", detected_version=version, checks=checks, errors=errors
        )

    def probe(self, isolation: Isolation) -> str | None:
        return self.inspect().usable_version()

    def needs(self, isolation: Isolation) -> Needs:
        modules, _ = self._locate()
        mounts = () if isolation == "none" else (Mount(modules, f"{_MOUNTED}/{modules.name}"),)
        return Needs(mounts=mounts, runtimes=("node",), folders=(_FOLDER,))

    def run(self, task: Task, context: Context) -> Outcome:
        sandbox, began = context.sandbox, time.monotonic()
        modules, sdk = self._locate()
        folder = sandbox.path(_FOLDER)
        users_store = context.in_place and self._options.store_dir
        store = str(users_store.absolute()) if users_store else f"{folder}/store"
        request = {
            "mode": "task",
            "sdk": str(sdk if context.isolation == "none" else _MOUNTED / sdk.relative_to(modules.parent)),
            "model": self._model(context.model_access(), context),
            "instruction": task.instruction,
            "workDir": sandbox.workdir,
            "storeDir": store,
            "maxRounds": self._max_rounds,
        }
        sandbox.put(_BRIDGE.read_bytes(), f"{folder}/bridge.cjs")
        changes, stream = GitChanges(context), BridgeStream()
        completed = sandbox.exec(
            Command(
                [sandbox.program("node"), f"{folder}/bridge.cjs"],
                task.timeout_s,
                env=context.settings.env,
                stdin=json.dumps(request).encode(),
                user=task.user,
                phase="agent",
                on_stdout=stream.feed,
            )
        )
        outcome = _finish(stream, completed, context)
        context.files.write("trace/native/kode-bridge.jsonl", completed.stdout, kind="trajectory")
        copy = context.scratch / f"kode-store-{os.urandom(4).hex()}"
        if not users_store and sandbox.get(store, copy) is not None:
            context.files.adopt(copy, "artifacts/kode-store", kind="session")
        facts = {"workDir": sandbox.workdir, "storeDir": store, "modelName": context.model}
        native = {**outcome.native, "elapsedMs": round((time.monotonic() - began) * 1000), **facts}
        return dataclasses.replace(outcome, patch=changes.patch(), native=native)

    def step(self, turn: Turn, context: Context) -> Outcome:
        request = {
            "mode": "session",
            "sdk": str(self._locate()[1]),
            "model": self._model(context.model_access(from_host=True), context),
            **step_request(turn.messages, turn.tools),
        }
        if context.settings.temperature is not None:
            request["temperature"] = context.settings.temperature
        stream = BridgeStream()
        command = Command(
            ["node", str(_BRIDGE)], turn.timeout_s, stdin=json.dumps(request).encode(), on_stdout=stream.feed
        )
        outcome = _finish(stream, run_process(command, base_env=os.environ), context)
        if usage := outcome.usage:
            outcome.native["usage"] = {
                "input_tokens": usage.input_tokens,
                "output_tokens": usage.output_tokens,
            }
        return dataclasses.replace(outcome, action=stream.action)

    @functools.cached_property
    def _sdk(self) -> Path | None:
        found = (folder for folder in self._candidates() if (folder / "package.json").is_file())
        return next((folder.resolve() for folder in found), None)

    def _candidates(self) -> Iterator[Path]:
        if self._options.sdk:
            yield Path(os.path.expanduser(self._options.sdk))
            return
        for folder in (self._root, *self._root.parents):
            yield folder / "node_modules" / PACKAGE
        for folder_name in filter(None, os.environ.get("NODE_PATH", "").split(os.pathsep)):
            yield Path(folder_name, PACKAGE)
        everywhere = run_process(Command(["npm", "root", "--global"], 60), base_env=os.environ)
        if everywhere.exit_code == 0:
            yield Path(os.fsdecode(everywhere.stdout.strip()), PACKAGE)

    def _locate(self) -> tuple[Path, Path]:
        """The folder that holds the SDK and its dependencies, and the SDK."""
        if self._sdk is None:
            raise TrialError(f"{PACKAGE} is not installed", kind="enoent")
        outermost_first = reversed(self._sdk.parents)
        return next((f for f in outermost_first if f.name == "node_modules"), self._sdk), self._sdk

    def _model(self, access: ModelAccess | None, context: Context) -> dict[str, Any]:
        if access is None:
            raise TrialError(
                f"kode-agent-sdk works on a task inside the sandbox, where it cannot reach {context.model}. Use "
                "--kbench-network=model in place of none; without a gateway, pass the key with --kbench-env.",
                status="unsupported_capability",
                kind="no_model_access",
            )
        upstream = access.upstream if isinstance(access, UpstreamAccess) else None
        return {
            "extraBody": upstream.extra_body if upstream else {},
            "extraHeaders": upstream.extra_headers if upstream and not access.via_gateway else {},
            "provider": access.provider,
            "name": access.name,
            "baseUrl": access.base_url,
            "apiKey": access.api_key,
            "streams": access.provider != "glm" if self._streams is None else self._streams,
        }


def _finish(stream: BridgeStream, completed: Completed, context: Context) -> Outcome:
    outcome = stream.outcome(completed)
    if completed.stderr:
        context.files.write("artifacts/kode-agent-sdk.stderr.txt", completed.stderr, kind="stderr")
    return dataclasses.replace(outcome, native={**stream.result, "ok": outcome.status == "ok"})
