"""SWE-bench rows, classic and 5.x, in `.jsonl`, `.json` and `.parquet` files."""

import codecs
import json
import mmap
import re
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)

from pytest_kbench.benchmarks.swe.scripts import PARSER_OF_REPO, marked_script
from pytest_kbench.records.errors import UsageError, field_problems

SUFFIXES = (".jsonl", ".json", ".parquet")
_LISTS = ("FAIL_TO_PASS", "PASS_TO_PASS")
# SWE-rebench, SWE-bench-Live and SWE-bench Pro share repositories with Verified, but not its images.
_COLUMNS_OF_OTHERS = frozenset({"install_config", "test_cmds", "before_repo_set_cmd"})
LARGEST_ROW = 64 * 2**20
_UP_TO_A_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"[^"\\]*+(?:\\.[^"\\]*+)*+")*+[\[\]{}]')
_HOLDS_ROWS = re.compile(rb'\s*(?:\[|\{\s*"(?:[^"\\]|\\.)*+"\s*:\s*\{)')
_BEFORE_A_ROW = re.compile(rb'(?:\xef\xbb\xbf)?\s*+[\[{,]?\s*+(?:"(?:[^"\\]|\\.)*+"\s*:\s*)?')
_AFTER_THE_ROWS = re.compile(rb"\s*+[\]}]?\s*")
# Numbers stay text: version 1.10 is not 1.1.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str)


def _decoded(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError('must be a list of test ids, or one in JSON, such as "[\\"test_x\\"]"') from None


def _ended(patch: Any) -> Any:
    """Git calls a patch without its last newline corrupt."""
    return f"{patch}\n" if isinstance(patch, str) and patch and not patch.endswith("\n") else patch


_Ids = Annotated[list[str], BeforeValidator(_decoded)]
_Word = Annotated[str, StringConstraints(strip_whitespace=True)]
_Patch = Annotated[str, BeforeValidator(_ended)]


class Row(BaseModel):
    """One instance. Only `problem_statement`, `repo` and `base_commit` are for the agent's eyes."""

    model_config = ConfigDict(frozen=True, defer_build=True, coerce_numbers_to_str=True)

    instance_id: _Word = Field(min_length=1)
    problem_statement: str = Field(min_length=1)
    repo: _Word = ""
    base_commit: _Word = ""
    version: _Word = ""
    patch: _Patch = ""
    test_patch: _Patch = ""
    fail_to_pass: _Ids = Field(alias="FAIL_TO_PASS")
    pass_to_pass: _Ids = Field([], alias="PASS_TO_PASS")
    difficulty: _Word = ""
    tags: list[_Word] = []
    image: _Word = ""
    eval_script: str = ""
    log_parser: _Word = ""
    eval_type: Literal["pass_and_fail", "fail_only"] = "pass_and_fail"
    repo_path: _Word = ""
    test_command: str = ""
    of_another_family: bool = False

    @model_validator(mode="after")
    def _has_tests(self) -> Self:
        if not self.fail_to_pass and not self.pass_to_pass:
            raise ValueError("FAIL_TO_PASS: lists no test, nor does PASS_TO_PASS, so any patch would pass")
        if not self.parser:
            raise ValueError(
                f"log_parser: needed, since repo {self.repo!r} implies none. Try parse_log_pytest_v2 for "
                "`pytest -rA`, or parse_log_unittest for `python -m unittest -v`"
            )
        return self

    @property
    def parser(self) -> str:
        if name := self.log_parser.lower():
            return f"parse_log_{name.removeprefix('parse_log_')}"
        return PARSER_OF_REPO.get(self.repo.lower(), "")

    @property
    def lists(self) -> dict[str, list[str]]:
        return {"FAIL_TO_PASS": self.fail_to_pass, "PASS_TO_PASS": self.pass_to_pass}

    def why_it_cannot_run(self) -> str | None:
        """For a row that no Harbor task carries, and so must say by itself how its tests run."""
        if bool(self.repo_path) != bool(self.test_command.strip()):
            return "repo_path and test_command go together. Give both, or neither for the official image"
        if self.repo_path:
            return None
        if self.eval_script:
            return None if marked_script(self.eval_script) else "eval_script: lacks the test output markers"
        if self.of_another_family or self.repo.lower() not in PARSER_OF_REPO:
            return _other_family(self.repo)
        missing = [name for name in ("version", "test_patch") if not getattr(self, name)]
        return f"{missing[0]}: needed to choose the test command" if missing else None


def _other_family(repo: object) -> str:
    return (
        f"no test command is known for {repo!r} here: swe knows the images of SWE-bench Verified's twelve "
        "repositories. Run another family (SWE-smith, SWE-rebench, SWE-bench Pro, SWE-bench-Live, SWE-Gym) as "
        "Harbor tasks, with --kbench-benchmark=tb2 --kbench-dataset=FOLDER. For rows of your own, give log_parser, "
        "and either repo_path and test_command or image and eval_script"
    )


class RowPlace(NamedTuple):
    """Where a row is, so that a listing need not keep it."""

    file: Path
    number: int
    """Its line in a `.jsonl` file, else its position. From 1."""
    start: int
    """In bytes; in Parquet, the row group."""
    size: int
    """In bytes; in Parquet, the position in that group."""

    def __str__(self) -> str:
        return f"{self.file}, {'line' if self.file.suffix.lower() == '.jsonl' else 'row'} {self.number}"

    def read(self) -> Row:
        if self.file.suffix.lower() == ".parquet":
            return next(
                _row(at, data) for at, data in _parquet(self.file, self.start) if at.size == self.size
            )
        with open(self.file, "rb") as file:
            file.seek(self.start)
            return _row(self, file.read(self.size))


def read_rows(file: Path) -> Iterator[tuple[RowPlace, Row]]:
    """Each row in turn, validated. A `UsageError` at the first that is broken."""
    reader = {".jsonl": _lines, ".json": _objects, ".parquet": _parquet}.get(file.suffix.lower())
    if reader is None:
        raise UsageError(f"{file}: a file of SWE-bench rows must end in {', '.join(SUFFIXES)}.")
    try:
        for place, data in reader(file):
            yield place, _row(place, data)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror or error}.") from error


def _row(place: RowPlace, data: Any) -> Row:
    if isinstance(data, bytes):
        if len(data) > LARGEST_ROW:
            raise UsageError(f"{place}: the row is larger than the limit of {LARGEST_ROW >> 20} MiB.")
        if data.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
            raise UsageError(f"{place}: a row must be a JSON object. A list of rows goes in a .json file.")
        try:
            data = _DECODER.decode(data.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise UsageError(f"{place} is not UTF-8. Save the file as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{place} is not one JSON object in UTF-8: {error}.") from None
    if not isinstance(data, dict):
        raise UsageError(f"{place}: a row must be a JSON object.")
    columns = {name.strip().lower(): value for name, value in data.items() if value is not None}
    # Unknown columns are welcome, but this one's absence would quietly make the grading weaker.
    if "pass_to_pass" not in columns and (near := get_close_matches("pass_to_pass", columns, 1, 0.8)):
        raise UsageError(f"{place}: unknown column {near[0]!r}. Did you mean PASS_TO_PASS?")
    columns["of_another_family"] = not _COLUMNS_OF_OTHERS.isdisjoint(columns)
    try:
        return Row.model_validate(
            columns | {name: columns[name.lower()] for name in _LISTS if name.lower() in columns}
        )
    except ValidationError as error:
        repo = str(columns.get("repo", "")).strip()
        foreign = columns["of_another_family"] or (repo and repo.lower() not in PARSER_OF_REPO)
        if foreign and not any(map(columns.get, ("repo_path", "test_command", "eval_script"))):
            raise UsageError(f"{place}: {_other_family(repo)}.") from None
        raise UsageError(f"{place}: {field_problems(error)}.") from None


def _lines(path: Path) -> Iterator[tuple[RowPlace, Any]]:
    with open(path, "rb", buffering=2**20) as file:
        start = 0
        for number, line in enumerate(iter(lambda: file.readline(LARGEST_ROW + 1), b""), 1):
            if line.removeprefix(codecs.BOM_UTF8).strip():
                yield RowPlace(path, number, start, len(line)), line
            start += len(line)


def _objects(path: Path) -> Iterator[tuple[RowPlace, Any]]:
    """The rows of a list, of an object by id, or on their own, without holding the whole file."""
    if not path.stat().st_size:
        return
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        end = len(codecs.BOM_UTF8) * (data[:3] == codecs.BOM_UTF8)
        row_depth = int(bool(_HOLDS_ROWS.match(data, end)))
        depth = number = start = last_end = 0
        while token := _UP_TO_A_BRACKET.match(data, end):
            end = token.end()
            if data[end - 1] in b"[{":
                start = end - 1 if depth == row_depth else start
                depth += 1
            elif (depth := depth - 1) == row_depth:
                if not _BEFORE_A_ROW.fullmatch(data, last_end, start):
                    break
                number, last_end = number + 1, end
                yield (
                    RowPlace(path, number, start, end - start),
                    data[start : min(end, start + LARGEST_ROW + 1)],
                )
                if number % 256 == 0:
                    data.madvise(mmap.MADV_DONTNEED)
        if depth or not _AFTER_THE_ROWS.fullmatch(data, last_end):
            raise UsageError(
                f"{path} is not a JSON list of rows in UTF-8: it breaks off after row {number}, where it goes on "
                f"with {data[last_end : last_end + 30].decode(errors='replace')!r}."
            )


def _parquet(path: Path, only_group: int | None = None) -> Iterator[tuple[RowPlace, Any]]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UsageError(f"{path}: Parquet needs an extra. Run: pip install 'pytest-kbench[swe]'") from None
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            number = 0
            for group in range(file.num_row_groups) if only_group is None else [only_group]:
                batches = file.iter_batches(256, row_groups=[group], use_threads=False)
                for position, data in enumerate(data for batch in batches for data in batch.to_pylist()):
                    number += 1
                    yield RowPlace(path, number, group, position), data
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path} is not a readable Parquet file: {error}") from error
