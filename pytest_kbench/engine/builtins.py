"""The built-in names, offered through the same hooks as anyone else's."""

from collections.abc import Mapping

OTHER_OPTION_OWNERS = ("adapter", "container", "gateway", "judge", "kode", "price", "replay", "runner")
"""Prefixes of `--kbench-option` keys that are not the name of a benchmark, harness or sandbox."""

FOLDER_HARNESSES = {
    "adapter.manifest.json": "pytest_kbench.harnesses.adapter.harness:Adapter",
    "runner.sh": "pytest_kbench.harnesses.runner:Runner",
}
"""By the file that marks the folder, first match first. These take the settings and the folder."""


def pytest_kbench_benchmarks() -> Mapping[str, str]:
    return {
        "swe": "pytest_kbench.benchmarks.swe.benchmark:Swe",
        "tb2": "pytest_kbench.benchmarks.tb2.benchmark:Tb2",
        "tau": "pytest_kbench.benchmarks.tau:Tau",
        "sae": "pytest_kbench.benchmarks.sae:Sae",
        "scenarios": "pytest_kbench.benchmarks.scenarios.benchmark:Scenarios",
    }


def pytest_kbench_harnesses() -> Mapping[str, str]:
    return {
        "oracle": "pytest_kbench.harnesses.controls:Oracle",
        "nop": "pytest_kbench.harnesses.controls:Nop",
        "builtin": "pytest_kbench.harnesses.builtin:Builtin",
        "codex": "pytest_kbench.harnesses.agent_clis:Codex",
        "claude-code": "pytest_kbench.harnesses.agent_clis:ClaudeCode",
        "gemini-cli": "pytest_kbench.harnesses.agent_clis:GeminiCli",
        "kode-agent-sdk": "pytest_kbench.harnesses.kode:Kode",
        "command": "pytest_kbench.harnesses.command:RunCommand",
    }


def pytest_kbench_sandboxes() -> Mapping[str, str]:
    return {
        "local": "pytest_kbench.sandboxes.local:Local",
        "bwrap": "pytest_kbench.sandboxes.bwrap:Bwrap",
        "docker": "pytest_kbench.sandboxes.container:Docker",
        "podman": "pytest_kbench.sandboxes.container:Podman",
        "harbor": "pytest_kbench.sandboxes.harbor:Harbor",
    }
