"""What a judge grades by, and the files that hold it: judge files, and labelled examples to test them on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_kbench.checks.shape import TEXT, WORDS, list_of, mapping, one_of, without_nulls
from pytest_kbench.records.errors import UsageError, choices

if TYPE_CHECKING:
    from pytest_kbench.checks.yaml_file import Document

_EXAMPLE = {"output": TEXT, "label": one_of("pass", "fail"), "critique": TEXT}
JUDGE_SCHEMA = mapping(
    {
        "criterion": WORDS,
        **dict.fromkeys(("pass", "pass_definition", "fail", "fail_definition"), WORDS),
        "examples": list_of(mapping(_EXAMPLE, "output", "label")),
    },
    "criterion",
)
_CALLS = list_of(mapping({"tool": TEXT, "arguments": {"type": "object"}, "result": TEXT}, "tool"))
_SAID = mapping({"role": TEXT, "content": TEXT, "tool_calls": _CALLS}, "role", "content")
_SHOWN = {
    **{key: {} for key in ("id", "input", "expected", "expected_outcome", "context")},
    "criterion": WORDS,
    "tool_calls": _CALLS,
    "chat": list_of(_SAID),
}
_LABELLED = list_of(mapping({**_EXAMPLE, **_SHOWN}, "output", "label"), least=1)


@dataclass(frozen=True, slots=True)
class Rubric:
    criterion: str
    pass_definition: str = ""
    fail_definition: str = ""
    examples: tuple[Mapping[str, str], ...] = ()
    """Each with `output`, `label` and perhaps `critique`."""
    warnings: tuple[str, ...] = field(default=(), repr=False, compare=False)


READY_RUBRICS = {
    "faithful": "Every claim of fact that the agent makes is supported by the context, the conversation or the "
    "results of its tool calls. Fail if one is contradicted there or is not there at all, even if it is true.",
    "answers": "The agent answers what the user asked, all of it and directly. Fail if it evades the question, "
    "answers another or leaves a part out. Do not grade whether the answer is true.",
    "matches_expected": "The agent's answer says the same as the expected one in `task`, in any "
    "wording. Further detail is fine. Fail if it contradicts the expected answer or leaves out a part of it.",
}


def yaml_files(folder: Path) -> list[Path]:
    """The YAML files directly in `folder`, by name, without the hidden ones that editors leave."""
    try:
        names = sorted(entry.name for entry in folder.iterdir()) if folder.is_dir() else []
    except OSError as error:
        raise UsageError(f"cannot read {folder}: {error.strerror}.") from error
    return [folder / name for name in names if name.lower().endswith((".yaml", ".yml")) and name[0] != "."]


def named_file(folder: Path, name: str) -> Path:
    """`NAME.yaml` or `NAME.yml` in `folder`."""
    files = {file.stem: file for file in yaml_files(folder)}
    if name not in files:
        raise UsageError(f"there is no {name}.yaml in {folder}. {choices(name, files)}")
    return files[name]


def read_rubric(path: Path) -> Rubric:
    document = _read(path)
    document.require(JUDGE_SCHEMA)
    given = without_nulls(document.value)
    definitions = []
    for short in ("pass", "fail"):
        keys = [key for key in (short, f"{short}_definition") if key in given]
        if len(keys) != 1:
            raise document.refusal((), f"give one of `{short}` and `{short}_definition`.")
        definitions.append(given[keys[0]])
    examples = tuple(map(without_nulls, given.get("examples", ())))
    return Rubric(given["criterion"], definitions[0], definitions[1], examples, tuple(document.warnings))


def read_labels(path: Path) -> list[dict[str, Any]]:
    """A list of examples, bare or under `examples`, each with `output` and `label`."""
    document = _read(path)
    bare = isinstance(document.value, list)
    document.require(_LABELLED if bare else mapping({"judge": TEXT, "examples": _LABELLED}, "examples"))
    return list(map(without_nulls, document.value if bare else document.value["examples"]))


def _read(path: Path) -> "Document":
    from pytest_kbench.checks.yaml_file import read_yaml

    return read_yaml(path)
