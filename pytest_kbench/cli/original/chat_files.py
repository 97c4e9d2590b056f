"""The messages and tools of one session step, as JSON lists in OpenAI chat format."""

from pathlib import Path
from typing import Any

from pytest_kbench.records.errors import UsageError
from pytest_kbench.system.json_file import read_json_file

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
