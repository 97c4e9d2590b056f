import json

import fastjsonschema
import pytest
import yaml

from pytest_kbench.benchmarks.scenarios.schema import editor_schema
from pytest_kbench.benchmarks.scenarios.suite import load_suite
from pytest_kbench.records.errors import UsageError
from pytest_kbench.system.files import samples_dir
from tests.support.outside import REPOSITORY

GOOD = "id: a\nrun_command: [echo]\nchecks:\n  - type: output_contains\n    params: {value: x}\n"
ROWS = GOOD.replace("{value: x}", '{value: "{{want}}"}') + "input_field: ask\n"
JSONL, CSV = ROWS + "dataset: d.jsonl\n", ROWS + "dataset: d.csv\n"
NAMED = CSV + "id_field: key\n"
BOMB = "id: a\ninput:\n  k0: &k0 [x, x]\n" + "".join(
    f"  k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(35)
)


def with_check(type, params):
    return f"id: a\nchecks:\n  - type: {type}\n    params: {params}\n"


def load(folder, files):
    (folder / "scenarios").mkdir(parents=True)
    for name, content in ({"a.yaml": files} if isinstance(files, str | bytes) else files).items():
        file = folder / "scenarios" / name
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_suite(folder / "scenarios", {})


REFUSED = [
    (
        {"a.yaml": CSV.replace("{{want}}", "is {{want}}"), "d.csv": "ask,want\nx,"},
        "d.csv:2: the row has no value",
    ),
    (with_check("max_cost", "{max: '0,05'}"), "Write it as 1200 or 0.05"),
    ({}, "holds no scenario"),
    ("# nothing\n", "a.yaml:1: the file is empty"),
    ("- id: a\n", "a.yaml:1: must be a mapping, not a list"),
    (GOOD.replace("checks", "Checks"), "a.yaml:3: Checks: unknown key. Did you mean 'checks'?"),
    (GOOD.replace("value", "text"), "a.yaml:5: checks[0].params.text: unknown key. Choose from: value"),
    (
        GOOD.replace("contains", "contain"),
        "a.yaml:4: checks[0].type: 'output_contain' is unknown. Did you mean",
    ),
    (
        GOOD.replace(": x", ": 42"),
        "a.yaml:5: checks[0].params.value: must be text, not 42. If it is meant as",
    ),
    (GOOD.replace(": x", ": ''"), "params.value: is empty"),
    (GOOD.replace(": x", ": {{x}}"), "a.yaml:5: a key must be text. A placeholder needs quotes"),
    (GOOD.replace("[echo]", "echo hi"), "a.yaml:2: run_command: must be a list"),
    (GOOD.replace("  - ", "\t- "), "a.yaml:4: not valid YAML"),
    (GOOD.replace("id: a\n", ""), "`id` is missing"),
    (GOOD + "checks: []\n", "a.yaml:6: `checks` is already given on line 3"),
    (GOOD + "---\nid: b\n", "a.yaml:7: a second document"),
    (GOOD + "timeout: 0\n", "timeout: must be more than 0"),
    (GOOD + "timeout: .nan\n", "timeout: must be a finite number"),
    (GOOD + "files: {../x: a}\n", "must be a file inside the working folder"),
    (GOOD + "files: {x: a, x/y: b}\n", "x is listed as a file"),
    (GOOD + "env_overrides: {KENSA_TRACE_DIR: x}\n", "each trial sets this itself"),
    (GOOD + "input: !!python/name:os.system\n", "is not supported"),
    (GOOD + f"input: {'x' * 140_000}\n", "Add `stdin: true`"),
    (GOOD + "judge: x\ncriteria: y\n", "Keep one of the two"),
    (GOOD + "dataset: d.csv\n", "add `input_field`"),
    ({"a.yaml": GOOD + "judge: polit\n", "../judges/polite.yaml": ""}, "Did you mean 'polite'?"),
    (
        {"a.yaml": GOOD + "judge: j\n", "../judges/j.yaml": "criterion: c\npass: p\n"},
        "j.yaml:1: give one of `fail`",
    ),
    ("id: a\nrun_command: [echo]\nchecks: []\ncriteria: ' '\n", "a.yaml:1: the scenario asserts nothing"),
    ({"a.yaml": GOOD, "b.yml": GOOD}, "b.yml:1: id: 'a' is also an id of"),
    (
        {"a.yaml": CSV, "d.csv": "ask,want\nx,y", "b.yaml": GOOD.replace(": a", ": a-1")},
        "'a-1' is also an id",
    ),
    (with_check("max_duration", "{max: 0}"), "params.max: unknown key"),
    (with_check("max_cost", "{}"), "`max_usd` is missing"),
    (with_check("max_turns", "{max: true}"), "must be a whole number, not true"),
    (with_check("tools_called", "{tools: []}"), "params.tools: is empty"),
    (
        with_check("output_matches", "{pattern: '('}"),
        "a.yaml:4: checks[0].params.pattern: not a regular expression",
    ),
    (with_check("trajectory", "{steps: [{tool: t}], ordering: any}"), "Choose from: exact, any_order"),
    (with_check("file_contains", "{path: /x, value: v}"), "inside the working folder"),
    (with_check("json_schema", "{schema: {items: {requird: [a]}}}"), "Did you mean 'required'?"),
    (with_check("json_schema", "{schema: {type: strin}}"), "not a usable JSON Schema"),
    (BOMB, "passes the limit of 100,000 values"),
    ("id: &a [*a]", "names no complete anchor"),
    ("id: " + "[" * 100, "nested deeper than the limit"),
    (GOOD + "#" * 2**20, "larger than the limit of 1 MiB"),
    (GOOD.encode("utf-16"), "Save the file as UTF-8"),
    ({"a.yaml": JSONL, "e.jsonl": ""}, "Did you mean 'e.jsonl'?"),
    ({"a.yaml": ROWS + "dataset: ../d.csv", "../d.csv": "ask\nx"}, "must be inside"),
    ({"a.yaml": JSONL, "d.jsonl": "\n\n"}, "d.jsonl:1: the dataset has no rows"),
    ({"a.yaml": CSV, "d.csv": "ask,want\r\n,\r\n"}, "d.csv:1: the dataset has no rows"),
    (
        {"a.yaml": JSONL, "d.jsonl": '{"ask": 1}\n\n{"asks": 1}'},
        "d.jsonl:3: the row has no field 'ask'. Did you",
    ),
    (
        {"a.yaml": JSONL, "d.jsonl": '{"ask": 1, "want": 1}\n{"ask": 1}'},
        "d.jsonl:2: the row has no value for 'want'",
    ),
    (
        {"a.yaml": JSONL, "d.jsonl": '{"ask": 1, "wants": 1}'},
        "no row has a field 'want'. Did you mean 'wants'?",
    ),
    ({"a.yaml": JSONL, "d.jsonl": '{"ask": 1, "want": []}'}, "d.jsonl:1.)"),
    ({"a.yaml": CSV + "\ninput: Hi", "d.csv": "ask,want\nx,y"}, "input: each row's `input_field` takes"),
    ({"a.yaml": CSV + "\ncriteria: Says {{want}}", "d.csv": "ask,want\nx,y"}, "criteria: a row's 'want'"),
    ({"a.yaml": CSV.replace("{{want}}", "{{ want }}"), "d.csv": "ask,want\nx,y"}, "{{want}} with no spaces"),
    (GOOD + "id_field: key\n", "id_field: add `dataset`"),
    (
        {"a.yaml": NAMED, "d.csv": "ask,want,keys\nx,y,1"},
        "no row has the id_field 'key'. Did you mean 'keys'?",
    ),
    ({"a.yaml": NAMED, "d.csv": "ask,want,key\nx,y,1\nx,y,"}, "d.csv:3: the row's id_field 'key' must be"),
    (
        {"a.yaml": NAMED, "d.csv": "ask,want,key\nx,y,k\nx,z, k"},
        "d.csv:3: the id_field 'key' is 'k', as on line 2",
    ),
    ({"a.yaml": JSONL, "d.jsonl": "{"}, "d.jsonl:1: not JSON"),
    ({"a.yaml": CSV, "d.csv": "asks,want\nx,y"}, "no column is called 'ask'. Did you mean 'asks'?"),
    ({"a.yaml": CSV, "d.csv": 'ask,want\n"a\nb",c\nx,y,z'}, "d.csv:4: the row has more cells"),
    ({"a.yaml": CSV, "d.csv": 'ask,want\n"x,y\n'}, "d.csv:2: not CSV"),
    ({"a.yaml": CSV, "d.csv": "ask,want\n,y\n"}, "d.csv:2: the row's 'ask' is empty"),
]


@pytest.mark.parametrize(("files", "message"), REFUSED, ids=[message[:50] for _, message in REFUSED])
def test_bad_input_is_refused_with_its_place_and_a_fix(tmp_path, files, message):
    with pytest.raises(UsageError) as refusal:
        load(tmp_path, files)
    assert message in str(refusal.value)


def test_the_faults_of_all_files_are_reported_at_once(tmp_path):
    with pytest.raises(UsageError, match=r"a\.yaml.*\n.*b\.yaml"):
        load(tmp_path, {"a.yaml": "id: a", "b.yaml": "id: b"})


@pytest.mark.parametrize(
    "saved",
    [
        b'\xef\xbb\xbfask,want\r\n"a, b",1\r\n"c\r\nd",2\r\n,\r\n',
        b'sep=;\nAsk;WANT;;\na, b;1;;\n\n"c\nd";2;;\n',
        b'My cases\n\nask\twant\na, b\t1\n"c\nd"\t2',
        b'ask, want\r"a, b", 1\r"c\rd", 2\r',
    ],
)
def test_csv_as_spreadsheets_save_it(tmp_path, saved):
    rows = [case.row for case in load(tmp_path, {"a.yaml": CSV, "d.csv": saved}).cases.values()]
    assert rows == [{"ask": "a, b", "want": "1"}, {"ask": "c\nd", "want": "2"}]


def test_yaml_as_editors_save_it(tmp_path):
    clean = GOOD + "input: |\n  two\n  lines\n"
    saved = f"\ufeff--- # a comment\n\n{clean}---\n".replace("\n", "\r\n")
    files = {"A.YML": saved, "._A.yml": b"\0\xff"}
    assert load(tmp_path / "saved", files).digest() == load(tmp_path / "clean", clean).digest()
    assert load(tmp_path / "other", GOOD).digest() != load(tmp_path / "same", clean).digest()


def test_anchors_merge_and_dates_stay_text(tmp_path):
    text = GOOD + "input: {a: &a {on: 2026-01-02, n: 1}, b: {<<: *a, n: 2}}"
    assert load(tmp_path, text).cases["a"].input["b"] == {"on": "2026-01-02", "n": 2}


def test_placeholders_take_the_type_that_their_place_needs(tmp_path):
    text = """{id: a, dataset: d.csv, input_field: ask, checks: [
        {type: max_turns, params: {max: "{{n}}"}},
        {type: output_contains, params: {value: "{{n}}", case_sensitive: "{{exact}}"}},
        {type: tools_called, params: {tools: "{{tools}}"}},
        {type: output_equals, params: {value: "{{ask}} {{ other }}"}}]}"""
    suite = load(tmp_path, {"a.yaml": text, "d.csv": 'ask,n,exact,tools\n{{n}},3,TRUE,"[""t""]"'})
    case = suite.cases["a-1"]
    assert [case.params(check, suite.check_types[check.type]) for check in case.scenario.checks] == [
        {"max": 3},
        {"value": "3", "case_sensitive": True},
        {"tools": ["t"]},
        {"value": "{{n}} {{ other }}"},
    ]


def test_under_kensa_a_placeholder_that_names_no_field_stays(tmp_path):
    suite = load(tmp_path / ".kensa", {"a.yaml": JSONL, "d.jsonl": '{"ask": "x"}'})
    case = suite.cases["a-1"]
    assert case.params(case.scenario.checks[0], suite.check_types["output_contains"]) == {"value": "{{want}}"}


def test_a_remote_ref_is_never_fetched(tmp_path):
    (other := tmp_path / "other.json").write_text("{}")
    for schema in ({"$ref": other.as_uri()}, {"$id": other.as_uri(), "items": {"$ref": "other.json?again"}}):
        with pytest.raises(UsageError, match="must point into the schema itself"):
            load(tmp_path / str(len(schema)), with_check("json_schema", json.dumps({"schema": schema})))


def test_the_published_schema_is_current():
    published = json.loads((REPOSITORY / "docs/scenario.schema.json").read_text())
    assert published == editor_schema(), "python -m pytest_kbench.benchmarks.scenarios.schema writes it"


def test_the_published_schema_takes_the_sample_and_refuses_typos():
    validate = fastjsonschema.compile(editor_schema())
    for file in (samples_dir() / "scenarios").glob("*.yaml"):
        validate(yaml.safe_load(file.read_text()))
    validate(yaml.safe_load(with_check("max_turns", '{max: "{{turns}}"}')))
    for typo in (
        GOOD.replace("checks", "check"),
        GOOD.replace("value", "text"),
        with_check("max_turns", "{max: x}"),
    ):
        with pytest.raises(fastjsonschema.JsonSchemaValueException):
            validate(yaml.safe_load(typo))


def test_a_new_row_moves_no_named_id(tmp_path):
    suite = load(tmp_path, {"a.yaml": NAMED, "d.csv": "Ask,want,Key\nnew,y,top\nold,y,007"})
    assert {id: case.input for id, case in suite.cases.items()} == {"a-top": "new", "a-007": "old"}


def only_case(folder, text, checks=None):
    (folder / "a.yaml").write_text(text)
    suite = load_suite(folder / "a.yaml", checks or {})
    (case,) = suite.cases.values()
    return case, [case.params(check, suite.check_types[check.type]) for check in case.scenario.checks], suite


@pytest.mark.parametrize("word", ["02134", "12:30", "NO", "on", "0x1F", "1_000", "+4930123", "1.", ".inf"])
def test_an_unquoted_value_stays_as_typed(tmp_path, word):
    text = with_check("output_equals", f"{{value: {word}}}") + f"input: {{a: [{word}], b: [7, .5, true, ~]}}"
    case, (params,), _ = only_case(tmp_path, text)
    assert json.loads(case.input_text) == {"a": [word], "b": [7, 0.5, True, None]}
    assert params == {"value": word}


def test_yes_and_no_work_where_a_boolean_is_meant(tmp_path):
    text = """
        id: 007
        stdin: yes
        timeout: 030
        checks:
          - {type: output_contains, params: {value: no, case_sensitive: no}}
          - type: json_schema
            params: {schema: {additionalProperties: no, properties: {title: {enum: [yes, NO], uniqueItems: on}}}}
          - {type: own, params: {strict: off, country: NO, loud: yes}}
    """
    case, (contains, shaped, own), _ = only_case(tmp_path, text, {"own": lambda work, params: True})
    assert (case.id, case.scenario.stdin, case.scenario.timeout) == ("007", True, 30)
    assert contains == {"value": "no", "case_sensitive": False}
    title = {"enum": ["yes", "NO"], "uniqueItems": True}
    assert shaped["schema"] == {"additionalProperties": False, "properties": {"title": title}}
    assert (bool(own["strict"]), own["country"], bool(own["loud"])) == (False, "NO", True)


@pytest.mark.parametrize(
    ("line", "warns"),
    [
        ("input: Rückgabe für order #12 please", True),
        ("input: Press # twice", True),
        ("input: #general", True),
        ("input: 'Refund order #12'", False),
        ("input: Refund an order  # the usual request", False),
        ("output: reply # not stdout", False),
        ("input: issue#12", False),
    ],
)
def test_a_comment_that_cuts_text_short_is_pointed_out(tmp_path, line, warns):
    *_, suite = only_case(tmp_path, f"{GOOD}{line}\r\n")
    assert ["a.yaml:6: ` #` starts a comment" in warning for warning in suite.warnings] == [True] * warns


def test_the_warning_is_shown_before_the_run(project):
    project.write("evals/scenarios/a.yaml", GOOD + "input: x #12")
    done = project.pytest("--kbench-benchmark=scenarios", "-q", "-Werror")
    assert done.code == 0 and "the value ends at 'x'" in done.out, done
