"""The kinds of agent that `kbench adapter generate` knows."""

from dataclasses import dataclass

from pytest_kbench.harnesses.adapter.manifest import Kind
from pytest_kbench.records.harness import Mode


@dataclass(frozen=True)
class Profile:
    description: str
    placeholder: str
    """The command that is reported where the source shows none."""
    kind: Kind | None = "cli"
    modes: tuple[Mode, ...] = ("task",)
    """Empty where the source decides."""
    mentions: tuple[str, ...] = ()
    """Words in the source that suggest it."""
    tool: str | None = None
    """A command that names this is preferred."""


_BOTH: tuple[Mode, ...] = ("task", "session")
PROFILES = {
    "generic": Profile("Any repository: the modes and the language are inferred.", "./agent", None, ()),
    "cli-harness": Profile("An agent with a command line that takes a prompt.", "./agent"),
    "codex": Profile("A wrapper or fork of the Codex CLI.", "codex exec", mentions=("codex",), tool="codex"),
    "claude-code": Profile(
        "A wrapper of Claude Code.", "claude --print", mentions=("claude code", "claude-code"), tool="claude"
    ),
    "gemini-cli": Profile(
        "A wrapper or fork of Gemini CLI.", "gemini", mentions=("gemini cli", "gemini-cli"), tool="gemini"
    ),
    "langchain-runner": Profile(
        "An agent built on LangChain or LangGraph.",
        "python3 agent.py",
        "python",
        _BOTH,
        ("langchain", "langgraph"),
        "langchain",
    ),
    "kode-agent-sdk": Profile(
        "An agent built on the kode agent SDK.", "node agent.mjs", "node", _BOTH, tool="kode"
    ),
}
