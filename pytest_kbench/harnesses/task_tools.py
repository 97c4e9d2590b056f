"""A task's MCP servers and skills, for an agent that has no client of its own for them."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.harness import Context, Task
from pytest_kbench.records.outcome import ToolCall
from pytest_kbench.records.sandbox import Command, Completed
from pytest_kbench.system.text import tail

_START_TIMEOUT_S = 60
_LONGEST_TOOL_NAME = 64
_FRONT_MATTER = r"""for file in "$1"/*/SKILL.md; do
    [ -f "$file" ] && echo "$file" && tr -d '\r' <"$file" | sed -n '1!{/^---/q;s/^/  /p;};30q'
done"""


def skills_prompt(task: Task, context: Context) -> str:
    """Each skill's file, with its name and description."""
    if not task.skills_dir:
        return ""
    listing = Command(
        ["sh", "-c", _FRONT_MATTER, "sh", task.skills_dir], _START_TIMEOUT_S, user=task.user, phase="agent"
    )
    skills = context.sandbox.exec(listing).stdout.decode(errors="replace").strip()
    return (
        skills and f"\n\nYou have these skills. If one fits the task, read its file and follow it.\n{skills}"
    )


def copy_skills(task: Task, context: Context, folder: str) -> None:
    """For an agent that finds skills in a folder of its own."""
    if task.skills_dir:
        copy = ["sh", "-c", 'mkdir -p "$2" && cp -RL "$1"/. "$2"', "sh", task.skills_dir, folder]
        context.sandbox.exec(Command(copy, _START_TIMEOUT_S, user=task.user, phase="agent"))


class McpTools:
    """The servers are reached from the sandbox, as the agent and under its network policy. It must be closed."""

    def __init__(self, task: Task, context: Context) -> None:
        self._task, self._context = task, context
        self._socket: list[str] = []
        self._origins: dict[str, tuple[str, str]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._origins

    def connect(self) -> list[Mapping[str, Any]]:
        """The tools, in OpenAI chat format."""
        tools: list[Mapping[str, Any]] = []
        timeout_s = self._context.settings.scaled(_START_TIMEOUT_S)
        for server in self._task.mcp_servers:
            self._socket = self._socket or [self._bridge(None, timeout_s).stdout.decode().strip()]
            answer = self._ask({"connect": dataclasses.asdict(server)}, timeout_s)
            if "error" in answer:
                raise TrialError(
                    f"the MCP server {server.name} cannot be used: {answer['error']}", kind="mcp_unavailable"
                )
            for tool in answer["result"]:
                name = re.sub(r"[^A-Za-z0-9_-]", "_", f"mcp__{server.name}__{tool['name']}")
                if name in self._origins or len(name) > _LONGEST_TOOL_NAME:
                    name = f"{name[: _LONGEST_TOOL_NAME - 5]}_{len(tools)}"
                self._origins[name] = server.name, tool["name"]
                function = {"name": name, "description": tool.get("description") or ""}
                function["parameters"] = tool.get("inputSchema") or {"type": "object"}
                tools.append({"type": "function", "function": function})
        return tools

    def call(self, call: ToolCall, timeout_s: float) -> tuple[str, bool]:
        """What the model is told, and whether it is a failure."""
        server, tool = self._origins[call.name]
        answer = self._ask(
            {"server": server, "call": {"name": tool, "arguments": dict(call.arguments)}}, timeout_s
        )
        if "error" in answer:
            self._context.flag("mcp_server_failed", f"{server}: {answer['error']}"[:500])
            return str(answer["error"]), True
        text, failed = answer["result"]
        return text, failed

    def close(self) -> None:
        if self._socket:
            with contextlib.suppress(TrialError):
                self._bridge({}, _START_TIMEOUT_S)

    def _ask(self, request: Mapping[str, Any], timeout_s: float) -> dict[str, Any]:
        done = self._bridge(request, timeout_s)
        try:
            return dict(json.loads(done.stdout))
        except (ValueError, TypeError):
            said = tail(done.stderr, lines=1) or "its answer cannot be read"
            return {"error": f"no answer within {timeout_s:g} s" if done.timed_out else said}

    def _bridge(self, request: Mapping[str, Any] | None, timeout_s: float) -> Completed:
        sandbox, source = self._context.sandbox, Path(__file__).with_name("mcp_bridge.py").read_text("utf-8")
        return sandbox.exec(
            Command(
                [sandbox.program("python3"), "-ISc", source, *self._socket],
                timeout_s,
                env=self._context.settings.env,
                stdin=json.dumps(request).encode(),
                user=self._task.user,
                phase="agent",
            )
        )
