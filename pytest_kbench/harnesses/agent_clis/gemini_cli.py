"""Google's `gemini`. Its quirks are as seen in 0.72.0."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from pytest_kbench.harnesses.agent_clis.harness import AgentCli, Launch, Setup, cli_info
from pytest_kbench.harnesses.agent_clis.program import Package
from pytest_kbench.harnesses.event_stream import Event, EventStream, Failure, api_failure
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.harness import McpServer
from pytest_kbench.records.outcome import Outcome, Usage
from pytest_kbench.records.sandbox import Completed
from pytest_kbench.system.text import tail

_NO_AUTH_EXIT = 41
_SETTINGS = ".gemini/settings.json"
_MEMORY = ".gemini/GEMINI.md"
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_EARLIER_HOME = ".gemini-cli-home"
"""Where the TypeScript kbench kept a login."""


class GeminiStream(EventStream):
    def __init__(self) -> None:
        super().__init__()
        self._chunks: list[str] = []
        self._chunks_began: str | None = None
        self._last_error = "gemini reported an error"

    def read(self, event: Event) -> None:
        at = event.get("timestamp")
        match event["type"]:
            case "init":
                self.session_id = str(event["session_id"])
            case "message" if event["role"] == "assistant":
                self._chunks_began = self._chunks_began or str(at or "")
                self._chunks.append(str(event["content"]))
            case "tool_use":
                self._end_message()
                self.add_call(event["tool_id"], event["tool_name"], event["parameters"], at=at)
            case "tool_result":
                text = event.get("output") or event.get("error", {}).get("message")
                self.add_result(event["tool_id"], text, event["status"] != "success", at=at)
            case "error":
                self.add("error", at=at, message=event["message"])
                self._last_error = str(event["message"])
            case "result":
                self.succeeded = event["status"] == "success"
                last_message = self._end_message()
                self.final_text = last_message if self.succeeded else None
                if error := event.get("error"):
                    self.add("error", at=at, message=error["message"])
                    self._last_error = str(error["message"])
                self.failure = None if self.succeeded else Failure(self._last_error)
                if (stats := event["stats"])["total_tokens"]:
                    self.usage = _usage(
                        stats["input_tokens"], stats["cached"], stats["output_tokens"], stats["total_tokens"]
                    )

    def outcome(self, completed: Completed) -> Outcome:
        self.feed(b"\n")
        self._end_message()
        return super().outcome(completed)

    def blame(self, completed: Completed) -> Failure | None:
        if completed.exit_code == _NO_AUTH_EXIT:
            return api_failure(self.failure.message if self.failure else tail(completed.stderr), 401)
        if self.failure and self.failure.message.startswith("[API Error"):
            if "API key not valid" in self.failure.message:  # the Gemini API sends this one as a 400
                return api_failure(self.failure.message, 401)
            status = completed.exit_code + 256  # it exits with the HTTP status, of which one byte is left
            return api_failure(self.failure.message, status if status >= 400 else None)
        return self.failure

    def _end_message(self) -> str | None:
        text = "".join(self._chunks)
        if text:
            self.add("message", at=self._chunks_began, role="assistant", message=text)
        self._chunks, self._chunks_began = [], None
        return text or None


def _usage(input: int, cached: int, visible_output: int, total: int) -> Usage:
    return Usage(
        input_tokens=input,
        output_tokens=total - input,
        cache_tokens=cached,
        reasoning_tokens=total - input - visible_output,
        source="harness",
    )


def _users_settings(file: Path) -> dict[str, Any]:
    if not file.is_file():
        return {}
    try:
        text = _STRING_OR_COMMENT.sub(lambda found: found[1] or "", file.read_text(encoding="utf-8-sig"))
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise TrialError(
            f"{file} is not a JSON object ({error}). Mend it, or use --kbench-config-mode=isolated."
        ) from error


def _mcp_entry(server: McpServer) -> dict[str, Any]:
    if server.transport == "stdio":
        return {"command": server.command, "args": server.args}
    return {"url" if server.transport == "sse" else "httpUrl": server.url, "headers": server.headers}


class GeminiCli(AgentCli):
    info = cli_info("gemini-cli", "gemini")
    package = Package(name="@google/gemini-cli", command="gemini", tested="0.72.0")
    help_strings: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "prompt-mode": ("--prompt",),
        "output-format": ("--output-format",),
        "stream-json": ("stream-json",),
        "yolo-mode": ("--yolo",),
    }
    fixed_env: ClassVar[Mapping[str, str]] = {
        "GEMINI_CLI_TRUST_WORKSPACE": "true",
        "GEMINI_CLI_NO_RELAUNCH": "true",  # else it starts itself a second time
    }
    home_variable = "GEMINI_CLI_HOME"
    home_folders = (".gemini",)
    skills_folder = ".gemini/skills"
    login_file = ".gemini/oauth_creds.json"
    inherits_in_place = False
    key_needs_own_home = True  # nothing that we may set beats the login that the user's settings select
    counts_whole_session = False
    stream = GeminiStream
    stream_file = "gemini-stream.jsonl"
    sessions_folder = ".gemini/tmp"
    sessions_artifact = "gemini-session"

    def launch(self, setup: Setup) -> Launch:
        args = ["--output-format=stream-json", "--yolo", f"--model={setup.model}"]
        if setup.session:
            args.append(f"--resume={setup.session}")
        if setup.users_home:
            return Launch(args=args, env={self.home_variable: str(setup.inherited)})
        env, method = {}, "oauth-personal"
        if access := setup.access:
            method = "gemini-api-key"
            env = {
                "GEMINI_API_KEY": access.api_key,
                "GOOGLE_API_KEY": access.api_key,
                "GOOGLE_GEMINI_BASE_URL": access.base_url,
                "GOOGLE_GENAI_USE_VERTEXAI": "false",
            }
        settings: dict[str, Any] = {
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "advanced": {"ignoreLocalEnv": True},
        }
        if setup.offline:
            settings["tools"] = {"exclude": ["google_web_search", "web_fetch"]}
        if setup.mcp_servers:
            settings["mcpServers"] = {server.name: _mcp_entry(server) for server in setup.mcp_servers}
        files = {}
        if setup.inherited:
            settings |= _users_settings(setup.inherited / _SETTINGS)
            if (memory := setup.inherited / _MEMORY).is_file():
                files[_MEMORY] = memory.read_text(encoding="utf-8-sig", errors="replace")
        settings["security"] = {**settings.get("security", {}), "auth": {"selectedType": method}}
        return Launch(args=args, env=env, files={**files, _SETTINGS: json.dumps(settings, indent=2)})

    def default_home(self) -> Path:
        earlier = Path.home() / _EARLIER_HOME
        return earlier if earlier.is_dir() else Path.home()

    def transcript_glob(self, session_id: str) -> str:
        return f"*/chats/session-*{session_id[:8]}.jsonl"

    def transcript_usage(self, entries: Iterable[Event]) -> Usage | None:
        by_id = {entry["id"]: entry["tokens"] for entry in entries if entry.get("tokens")}
        return Usage.total(_usage(t["input"], t["cached"], t["output"], t["total"]) for t in by_id.values())
