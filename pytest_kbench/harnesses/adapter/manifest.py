"""`adapter.manifest.json`, schema `kbench.adapter/v1`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    StringConstraints,
    ValidationError,
    model_validator,
)
from pydantic.alias_generators import to_camel

from pytest_kbench.records.errors import UsageError, choices, field_problems
from pytest_kbench.records.harness import Mode
from pytest_kbench.records.sandbox import Runtime
from pytest_kbench.system.files import read_json_file

MANIFEST = "adapter.manifest.json"
SCHEMA = "kbench.adapter/v1"
Kind = Literal["cli", "python", "node"]

MODE_OF: dict[str, Mode] = {"swe": "task", "tb2": "task", "tau": "session", "sae": "task"}
"""The benchmarks of the protocol, and the run mode that each needs."""
_DECLARABLE: dict[str, Mode] = {**MODE_OF, "scenarios": "task"}

_Word = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_CAMEL_CASE = ConfigDict(alias_generator=to_camel, frozen=True, defer_build=True)


class Capabilities(BaseModel):
    model_config = _CAMEL_CASE

    run_modes: list[Mode] = Field(min_length=1)
    machine_readable_stdout: StrictBool
    supports_patch_output: StrictBool
    supports_trajectory: StrictBool
    supports_tool_call_trace: StrictBool
    supports_resume: StrictBool
    supports_images: StrictBool
    supports_sandbox_bridge: StrictBool
    supports_prompt_template: StrictBool


def capabilities(modes: tuple[Mode, ...], *supported: str) -> dict[str, Any]:
    """The stored form, in which `machineReadableStdout` and each `supports<Name>` given are true."""
    true = {"machineReadableStdout", *(f"supports{name}" for name in supported)}
    keys = [to_camel(name) for name in Capabilities.model_fields]
    return {key: list(modes) if key == "runModes" else key in true for key in keys}


class Manifest(BaseModel):
    model_config = _CAMEL_CASE

    schema_version: Literal["kbench.adapter/v1"]
    id: _Word
    kind: Kind
    entry: _Word
    version: _Word
    capabilities: Capabilities
    supported_benchmarks: Annotated[list[str], Field(min_length=1)] | None = None
    mounts: tuple[_Word, ...] = ()
    """Ours: host paths that the adapter can read in a sandbox, such as the agent's repository."""
    runtimes: tuple[Runtime, ...] = ()
    """Ours: interpreters that it needs whatever the image holds, named in `KBENCH_PYTHON3` and `KBENCH_NODE`."""

    @model_validator(mode="after")
    def _has_the_modes_of_its_benchmarks(self) -> Self:
        for name in self.supported_benchmarks or ():
            if name not in _DECLARABLE:
                raise ValueError(
                    f"supportedBenchmarks: unknown benchmark {name!r}. {choices(name, _DECLARABLE)}"
                )
            if _DECLARABLE[name] not in self.capabilities.run_modes:
                raise ValueError(f"capabilities.runModes: add {_DECLARABLE[name]!r}, which {name} needs")
        if "\0" in self.entry:
            raise ValueError("entry: must be a file's path")
        return self


def manifest_file(path: Path) -> Path:
    """From an adapter's folder, or the manifest itself."""
    return path / MANIFEST if path.is_dir() else path


def read_manifest_json(file: Path) -> Any:
    if not file.exists():
        raise UsageError(f"{file} does not exist. `kbench adapter init` makes an adapter.")
    return read_json_file(file, most_mib=1)


def read_manifest(file: Path) -> Manifest:
    try:
        return Manifest.model_validate(read_manifest_json(file))
    except ValidationError as error:
        raise UsageError(f"{file}: {field_problems(error)}") from error
