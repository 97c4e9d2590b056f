"""OpenAI's `codex`. Its quirks are as seen in 0.177.3."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from pytest_kbench.harnesses.agent_clis.harness import AgentCli, Launch, Setup, cli_info
from pytest_kbench.harnesses.agent_clis.program import Package
from pytest_kbench.harnesses.event_stream import Event, EventStream, Failure, api_failure
from pytest_kbench.records.outcome import Usage

_KEY_VARIABLE = "KBENCH_MODEL_KEY"
_HTTP_STATUS = re.compile(r"\bstatus:? (\d{3})\b")
# codex words these failures itself, and leaves their status out.
_WORDED_FAILURES = {
    "Missing environment variable": 401,
    "refresh token": 401,
    "Quota exceeded": 402,
    "usage limit": 429,
    "high demand": 500,
    "at capacity": 503,
    "stream disconnected": None,
    "Connection failed": None,
}
_NOT_TOOLS = ("agent_message", "reasoning", "error")
_NOT_ARGUMENTS = ("id", "type", "status", "aggregated_output", "exit_code", "result", "error")


class CodexStream(EventStream):
    def __init__(self) -> None:
        super().__init__()
        self._called: set[str] = set()
        self._last_message: str | None = None

    def read(self, event: Event) -> None:
        match event["type"]:
            case "thread.started":
                self.session_id = str(event["thread_id"])
            case "item.started" | "item.completed" as stage:
                self._item(event["item"], completed=stage == "item.completed")
            case "error" if event["message"].startswith("Reconnecting"):
                self.retry_notice = event["message"]
            case "turn.completed":
                self.succeeded, self.final_text = True, self._last_message
                self.usage = _usage(event["usage"])
            case "turn.failed":
                self.add("error", message=event["error"]["message"])
                self.failure = _failure(event["error"]["message"])

    def _item(self, item: Event, *, completed: bool) -> None:
        if item["type"] == "agent_message" and completed:
            self.add("message", role="assistant", message=item["text"])
            self._last_message = item["text"]
        if item["type"] in _NOT_TOOLS:
            return
        if item["id"] not in self._called:  # a long command never completes, and a search never starts
            self._called.add(item["id"])
            arguments = {key: value for key, value in item.items() if key not in _NOT_ARGUMENTS}
            self.add_call(item["id"], item.get("tool") or item["type"], item.get("arguments", arguments))
        if completed:
            answer = item.get("result") or item.get("error")
            text = item.get("aggregated_output", answer and json.dumps(answer))
            self.add_result(item["id"], text, item.get("status") == "failed")


def _usage(tokens: Event) -> Usage:
    return Usage(
        input_tokens=tokens["input_tokens"],
        output_tokens=tokens["output_tokens"],
        cache_tokens=tokens.get("cached_input_tokens"),
        cache_write_tokens=tokens.get("cache_write_input_tokens"),
        reasoning_tokens=tokens.get("reasoning_output_tokens"),
        source="harness",
    )


def _failure(message: str) -> Failure:
    if found := _HTTP_STATUS.search(message):
        return api_failure(message, int(found[1]))
    if message.startswith("{"):  # the body of a 400, as it came
        return api_failure(message, 400)
    for words, status in _WORDED_FAILURES.items():
        if words in message:
            return api_failure(message, status)
    return Failure(message)


class Codex(AgentCli):
    info = cli_info("codex", "openai", ("stdio", "streamable-http"))
    package = Package(
        name="@openai/codex", command="codex", tested="0.177.3", binary="@openai/codex-*/vendor/*/bin/codex"
    )
    help_args = ("exec", "--help")
    help_strings: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "exec-subcommand": ("exec", "--skip-git-repo-check"),
        "json-output": ("--json",),
        "sandbox-bypass": ("--dangerously-bypass-approvals-and-sandbox",),
    }
    home_variable = "CODEX_HOME"
    login_file = "auth.json"
    stream = CodexStream
    stream_file = "codex-exec.jsonl"
    sessions_folder = "sessions"
    sessions_artifact = "codex-sessions"

    def launch(self, setup: Setup) -> Launch:
        config: dict[str, Any] = {"features.unbounded_connection_retries": False}
        if not setup.users_home:
            config |= {
                "check_for_update_on_startup": False,
                "web_search": "disabled",  # a hosted search would get past --kbench-network
                "analytics.enabled": False,
                "feedback.enabled": False,
                "features.plugins": False,
                "features.apps": False,
                "shell_environment_policy.exclude": [_KEY_VARIABLE],
            }
        env = {}
        if setup.access:  # OPENAI_BASE_URL is ignored, and the built-in provider tries a websocket first
            env[_KEY_VARIABLE] = setup.access.api_key
            provider = {"name": "kbench", "base_url": setup.access.base_url, "env_key": _KEY_VARIABLE}
            config |= {f"model_providers.kbench.{key}": value for key, value in provider.items()}
            config |= {"model_providers.kbench.wire_api": "responses", "model_provider": "kbench"}
        for server in setup.mcp_servers:
            keys = (
                {"command": server.command, "args": server.args}
                if server.transport == "stdio"
                else {"url": server.url}
            )
            keys |= {f"http_headers.{json.dumps(name)}": value for name, value in server.headers.items()}
            # Without `required`, the first turn does not wait for the server.
            table = f"mcp_servers.{re.sub(r'[^A-Za-z0-9_-]', '_', server.name)}"
            config |= {f"{table}.{key}": value for key, value in keys.items()}
            config |= {f"{table}.required": True, f"{table}.startup_timeout_sec": 60}
        lines = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in config.items()]
        args = ["exec", "--json", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"]
        args += [f"--model={setup.model}", *(("resume", setup.session) if setup.session else ()), "-"]
        if setup.users_home:
            return Launch(args=[*args, *(f"--config={line}" for line in lines)], env=env)
        return Launch(args=args, env=env, files={"config.toml": "\n".join(lines) + "\n"})

    def default_home(self) -> Path:
        return Path.home() / ".codex"

    def transcript_glob(self, session_id: str) -> str:
        return f"**/rollout-*{session_id}.jsonl"

    def transcript_usage(self, entries: Iterable[Event]) -> Usage | None:
        payloads = (entry.get("payload") or {} for entry in entries)
        counts = [p["info"] for p in payloads if p.get("type") == "token_count" and p.get("info")]
        return _usage(counts[-1]["total_token_usage"]) if counts else None
