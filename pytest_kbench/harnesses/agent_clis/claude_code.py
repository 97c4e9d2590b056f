"""Anthropic's `claude`. Its quirks are as seen in 2.1.358."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from pytest_kbench.harnesses.agent_clis.harness import AgentCli, Launch, Setup, cli_info
from pytest_kbench.harnesses.agent_clis.program import Package
from pytest_kbench.harnesses.event_stream import Event, EventStream, Failure, api_failure
from pytest_kbench.records.harness import McpServer
from pytest_kbench.records.outcome import Usage

_STATUS_BY_ERROR = {"authentication_failed": 401, "billing_error": 402, "rate_limit": 429}
_OWN_FAULTS = ("invalid_request", "max_output_tokens")


class ClaudeStream(EventStream):
    def __init__(self) -> None:
        super().__init__()
        self._api_error: str | None = None

    def read(self, event: Event) -> None:
        match event["type"], event.get("subtype"):
            case "system", "init":
                self.session_id = str(event["session_id"])
            case "system", "api_retry":
                self.retry_notice = f"{event['error']} ({event.get('error_status') or 'no reply'})"
            case "assistant", _ if event["message"].get("model") == "<synthetic>":
                self._api_error = event.get("error")  # the CLI's own words, and no answer
            case "assistant" | "user", _:
                for block in event["message"]["content"]:
                    self._block(block, event["type"], event.get("timestamp"))
            case "result", _:
                self._result(event)
                self.usage = Usage.total(map(_model_usage, event["modelUsage"].values()))

    def _block(self, block: Event, role: str, at: str | None) -> None:
        match block["type"]:
            case "text":
                self.add("message", at=at, role=role, message=block["text"])
            case "tool_use":
                self.add_call(block["id"], block["name"], block["input"], at=at)
            case "tool_result":
                self.add_result(
                    block["tool_use_id"], _text(block.get("content")), bool(block.get("is_error")), at=at
                )

    def _result(self, event: Event) -> None:
        said = str(event.get("result") or "\n".join(event.get("errors") or ()))
        self.succeeded = not event["is_error"] and event["num_turns"] > 0  # `subtype` says success either way
        if self.succeeded:
            self.final_text = said
            return
        self.add("error", message=said)
        if not event["is_error"]:
            self.failure = Failure(f"the model was never called: {said}", kind="no_model_call")
        elif event.get("terminal_reason") == "api_error":
            status = event.get("api_error_status") or _STATUS_BY_ERROR.get(self._api_error or "")
            self.failure = api_failure(said, status or (400 if self._api_error in _OWN_FAULTS else None))
        else:
            self.failure = Failure(said, kind=str(event.get("terminal_reason") or event["subtype"]))


def _text(content: Any) -> str | None:
    if isinstance(content, list):
        return "\n".join(part.get("text") or f"[{part['type']}]" for part in content)
    return None if content is None else str(content)


def _usage(uncached: int, read: int, written: int, output: int, **more: Any) -> Usage:
    return Usage(
        input_tokens=uncached + read + written,
        output_tokens=output,
        cache_tokens=read,
        cache_write_tokens=written,
        source="harness",
        **more,
    )


def _model_usage(tokens: Event) -> Usage:
    return _usage(
        tokens["inputTokens"],
        tokens["cacheReadInputTokens"],
        tokens["cacheCreationInputTokens"],
        tokens["outputTokens"],
        reasoning_tokens=tokens.get("thinkingTokens") or None,  # 0 also where the API did not say
        cost_usd=None if tokens.get("costBasis") == "unknown" else tokens.get("costUSD"),
    )


def _mcp_entry(server: McpServer) -> dict[str, Any]:
    if server.transport == "stdio":
        return {"type": "stdio", "command": server.command, "args": server.args}
    return {
        "type": server.transport.removeprefix("streamable-"),
        "url": server.url,
        "headers": server.headers,
    }


class ClaudeCode(AgentCli):
    info = cli_info("claude-code", "anthropic")
    package = Package(
        name="@anthropic-ai/claude-code",
        command="claude",
        tested="2.1.358",
        binary="@anthropic-ai/claude-code-*/claude",
    )
    help_strings: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "print-mode": ("--print",),
        "output-format": ("--output-format",),
        "stream-json": ("stream-json",),
        "permission-mode": ("--permission-mode", "bypassPermissions"),
    }
    fixed_env: ClassVar[Mapping[str, str]] = {
        "IS_SANDBOX": "1",  # else it refuses to bypass permissions as root
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
        "CLAUDE_CODE_MAX_RETRIES": "4",  # its usual 10 spend three minutes on a bad key
    }
    home_variable = "CLAUDE_CONFIG_DIR"
    login_file = ".credentials.json"
    login_variables = ("CLAUDE_CODE_OAUTH_TOKEN",)
    stream = ClaudeStream
    stream_file = "claude-stream.jsonl"
    sessions_folder = "projects"
    sessions_artifact = "claude-sessions"

    def launch(self, setup: Setup) -> Launch:
        args = ["--print", "--verbose", "--output-format=stream-json", "--permission-mode=bypassPermissions"]
        args.append(f"--model={setup.model}")
        if setup.session:
            args.append(f"--resume={setup.session}")
        if setup.offline:
            args.append("--disallowedTools=WebSearch")
        files = {}
        if setup.mcp_servers:
            args.append(f"--mcp-config={setup.home}/kbench-mcp.json")
            servers = {server.name: _mcp_entry(server) for server in setup.mcp_servers}
            files["kbench-mcp.json"] = json.dumps({"mcpServers": servers}, indent=2)
        if setup.access is None:
            return Launch(args=args, env={}, files=files)
        env = {
            "ANTHROPIC_BASE_URL": setup.access.base_url,
            "ANTHROPIC_API_KEY": setup.access.api_key,
            "ANTHROPIC_AUTH_TOKEN": "",
        }
        # The `env` of the user's or the workspace's settings beats real variables, and only --settings beats it.
        return Launch(
            args=[*args, f"--settings={setup.home}/kbench-settings.json"],
            env=env,
            files={**files, "kbench-settings.json": json.dumps({"env": env}, indent=2)},
        )

    def default_home(self) -> Path:
        return Path.home() / ".claude"

    def transcript_glob(self, session_id: str) -> str:
        return f"*/{session_id}.jsonl"

    def transcript_usage(self, entries: Iterable[Event]) -> Usage | None:
        replies = (entry["message"] for entry in entries if entry.get("type") == "assistant")
        by_id = {reply["id"]: reply["usage"] for reply in replies if reply["model"] != "<synthetic>"}
        keys = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")
        return Usage.total(_usage(*(tokens.get(key) or 0 for key in keys)) for tokens in by_id.values())
