"""People's verdicts on trials, kept as the labelled examples that `kbench judge validate` reads."""

import contextlib
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from pytest_kbench.checks.judge import shortened
from pytest_kbench.checks.rubric import read_labels, yaml_files
from pytest_kbench.checks.yaml_file import LARGEST_FILE, read_text, read_yaml
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.outcome import Outcome, TraceEvent
from pytest_kbench.records.result import Result
from pytest_kbench.system.files import folder_name, write_atomically

UNNAMED = "trials"
"""The file of the trials that no named judge has graded."""
_LONGEST_TEXT = 8000
_LONGEST_RESULT = 500
_MOST_CALLS = 40
_NO_EXAMPLE = re.compile(r"(?m)^(?:\s*#.*|judge:.*|examples:\s*(?:#.*)?|---\s*)$")


def label_key(result: Result) -> str:
    """The same when a trial is graded again or merged, so that its label follows it."""
    return f"{result.instance_id}#{result.attempt} {result.harness} {result.model or '-'} {result.started_at}"


def facts_in(result: Result) -> Mapping[str, Any]:
    return result.benchmark_result if isinstance(result.benchmark_result, dict) else {}


def request_of(result: Result, trace: Sequence[TraceEvent]) -> Any:
    """What the agent was first asked."""
    asked = (event.message for event in trace if event.type == "message" and event.role == "user")
    return facts_in(result).get("input") or result.task or next(asked, None)


def example_of(result: Result, trace: Sequence[TraceEvent], label: str, note: str) -> dict[str, Any]:
    """All that the judge is shown of a trial, so that the example outlives its run."""
    facts = facts_in(result)
    texts = {
        "criterion": result.judge and result.judge.criterion,
        "input": facts.get("input") if facts.get("chats") else request_of(result, trace),
        "expected": facts.get("expected"),
        "expected_outcome": facts.get("expectedOutcome"),
    }
    example = {
        "id": label_key(result),
        "label": label,
        "critique": note.strip(),
        **{key: shortened(text, _LONGEST_TEXT) for key, text in texts.items() if text},
        "context": facts.get("context"),
        **({"chat": _chat(trace)} if facts.get("chats") else {"tool_calls": _calls(trace)}),
    }
    output = shortened(facts.get("judgedOutput") or result.final_text or "", _LONGEST_TEXT)
    return {key: value for key, value in example.items() if value} | {"output": output}


def _calls(trace: Sequence[TraceEvent]) -> list[dict[str, Any]]:
    return [
        {
            "tool": call.name,
            "arguments": {name: shortened(value, _LONGEST_RESULT) for name, value in call.arguments.items()},
            **({"result": shortened(call.result, _LONGEST_RESULT)} if call.result else {}),
        }
        for call in Outcome(trace=tuple(trace)).tool_calls[:_MOST_CALLS]
    ]


def _chat(trace: Sequence[TraceEvent]) -> list[dict[str, Any]]:
    starts = [n for n, event in enumerate(trace) if event.type == "message" and event.role != "assistant"]
    chat: list[dict[str, Any]] = []
    for start, end in zip(starts, [*starts[1:], len(trace)], strict=False):
        said, *work = trace[start:end]
        chat.append({"role": said.role or "user", "content": shortened(said.message or "", _LONGEST_TEXT)})
        replies = [
            event.message for event in work if event.type in ("message", "model_call") and event.message
        ]
        if work:
            reply = {"role": "assistant", "content": shortened(replies[-1] if replies else "", _LONGEST_TEXT)}
            chat.append(reply | ({"tool_calls": calls} if (calls := _calls(work)) else {}))
    return chat


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Line breaks are written as escapes, so that no line of a text can pass for a comment."""
        style = None if text.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text.encode(errors="replace").decode(), style)


_Dumper.add_representer(str, _Dumper.represent_text)


class Labels:
    """The files of one folder. A change keeps all else in its file as it is, comments included."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.by_key: dict[str, tuple[Path, dict[str, Any]]] = {}
        self.problems: list[str] = []
        self.state: object = None

    def refresh(self) -> None:
        files = [file for file in yaml_files(self.folder) if file.is_file()]
        state = [(file, (found := file.stat()).st_ino, found.st_mtime_ns, found.st_size) for file in files]
        if state != self.state:
            self.by_key, self.problems, self.state = {}, [], state
            for file in files:
                try:
                    self.by_key |= {str(one.get("id")): (file, one) for one in _examples(file)}
                except UsageError as error:
                    self.problems.append(str(error))

    def file_for(self, result: Result) -> Path:
        if known := self.by_key.get(label_key(result)):
            return known[0]
        name = str((result.judge and facts_in(result).get("judge")) or UNNAMED)
        own = (file for file in yaml_files(self.folder) if file.stem == name)
        is_plain = re.fullmatch(r"\w[\w .-]{0,99}", name)
        return next(own, self.folder / f"{name if is_plain else folder_name(name)}.yaml")

    def put(self, result: Result, example: dict[str, Any] | None) -> None:
        """None takes the trial's label away."""
        file, key = self.file_for(result), label_key(result)
        before = _examples(file) if file.exists() else []
        place = next((n for n, one in enumerate(before) if one.get("id") == key), len(before))
        new = (
            yaml.dump([example], Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)
            if example
            else ""
        )
        text = _spliced(file, len(before), place, new)
        if len(text.encode()) > LARGEST_FILE:
            raise UsageError(
                f"{file} would pass the limit of 1 MiB. Move some of its examples to another file."
            )
        others = before[:place] + before[place + 1 :]
        if not _holds(text, others, key, wanted=bool(example)):
            raise UsageError(f"cannot edit {file}. Write its examples last, as a list with a `- ` for each.")
        if text.strip():
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(file.resolve(), text.encode())
        else:
            file.unlink(missing_ok=True)
        self.state = None


def _examples(file: Path) -> list[dict[str, Any]]:
    return read_labels(file) if _NO_EXAMPLE.sub("", read_text(file, LARGEST_FILE)).strip() else []


def _spliced(file: Path, count: int, place: int, new: str) -> str:
    """The file's text with `new` as its example number `place`, from 0."""
    if not file.exists():
        return new
    lines = [f"{line}\n" for line in read_text(file, LARGEST_FILE).removesuffix("\n").split("\n")]
    indent, start, end = "", len(lines), len(lines)
    if count:
        document = read_yaml(file)
        above = () if isinstance(document.value, list) else ("examples",)
        starts = [*(document.lines[*above, n] - 1 for n in range(count)), len(lines), len(lines)]
        indent = " " * (len(lines[starts[0]]) - len(lines[starts[0]].lstrip(" ")))
        start, end = starts[place : place + 2]
        while end > start and re.match(rf" {{0,{len(indent)}}}#|\s*$", lines[end - 1]):
            end -= 1
    lines[start:end] = [f"{indent}{line}\n" for line in new.split("\n")[:-1]]
    return "".join(lines).replace("\n", "\r\n" if b"\r\n" in file.read_bytes() else "\n")


def _holds(text: str, others: list[dict[str, Any]], key: str, *, wanted: bool) -> bool:
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(UsageError):
        (file := Path(folder, "labels.yaml")).write_bytes(text.encode())
        examples = _examples(file)
        return [one for one in examples if one.get("id") != key] == others and len(examples) == len(
            others
        ) + wanted
    return False
