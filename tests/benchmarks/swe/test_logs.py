"""Our parsers and grading rules against `swebench`, on seeded logs full of its corner cases."""

import random
import subprocess
import sys

import pytest

from pytest_kbench.benchmarks.swe.logs import END, EXIT_CODE, PARSERS, START, read_report
from pytest_kbench.benchmarks.swe.scripts import PARSER_OF_REPO
from tests.support.swe import official_report, swebench

SHARED = sorted(PARSERS.keys() - {"parse_log_unittest"})
WORDS = ["PASSED"] * 6 + ["FAILED", "ERROR", "SKIPPED", "XFAIL", "XPASS", "ERROR:", "FAIL:", "PASSED:"]
IDS = [
    *(
        "t.py::test_a",
        "t.py::T::test_b[1]",
        "t.py::test_c[log(a b)]",
        "t.py::test_c[log(a c)]",
        "[100%]",
        "[1]",
    ),
    *(
        "t.py::test_d[/tmp/x/y]",
        "t.py::test_d[//h/y]",
        "t.py::test_d[/a/*]x",
        "t.py::test_e[a - b]",
        "t[a]b[/c]",
    ),
    *("t.py::test_f[MouseButton.LEFT-MouseButton.RIGHT]", "test_g", "test_h (m.C)", "test_h (m.C.test_h)"),
    *("A docstring.", "--version is equivalent to version", "a/b.py:test_g", "]t[", "-"),
    "Applying sites.0002_alter_domain_unique...test_no_migrations (m.C)",
]
ENDINGS = ["ok"] * 4 + [
    *("OK", " OK", "FAIL", "ERROR", "skipped 'why'", "expected failure", "", "noise\nok", "noise\n\nokay"),
    *("Internal Server Error: /a/\nok", "System check identified no issues (0 silenced)\nok"),
    *("Testing against Django installed in '/x'", "Testing against Django installed in x\n(0 silenced).\nok"),
]
SHAPES = [
    *(
        "{word} {id}",
        "{word} {id}",
        "{word} {id} - AssertionError: a - b",
        "{id} {word}",
        "{id} {word} [ 50%]",
    ),
    *(
        "\x1b[32m{word}\x1b[0m {id}",
        "{word}\t{id}",
        " {word} {id} ",
        "{word} [2] t.py:3: why",
        "x y {word} z",
    ),
    *("{id} ... {ending}", "{id} ... {ending}", "{id} ... {id} ... {ending}", "{id}\n... {ending}", "ok", ""),
    *("{id} ok", "{id} F", "{id} E", "{id} f", "{id} noise ok  [OK]", "____ {id} ____", "(3 silenced).\nok"),
]


def random_log(rng, lines):
    def line():
        return rng.choice(SHAPES).format(
            word=rng.choice(WORDS), id=rng.choice(IDS), ending=rng.choice(ENDINGS)
        )

    return "\n".join(line() for _ in range(rng.randint(0, lines)))


@pytest.mark.slow
def test_each_verified_repository_has_its_official_parser():
    official = swebench().log_parsers
    assert len(PARSER_OF_REPO) == 12
    for repo, name in PARSER_OF_REPO.items():
        assert official.PARSER_REGISTRY[name] is official.python.MAP_REPO_TO_PARSER_PY[repo]


@pytest.mark.parametrize("name", SHARED)
def test_parser_agrees_with_swebench(name):
    theirs = getattr(swebench().log_parsers.python, name)
    rng, found = random.Random(name), 0
    for _ in range(500):
        log = random_log(rng, 25)
        ours = PARSERS[name](log)
        assert ours == theirs(log, None), log
        found += len(ours)
    assert found > 100


@pytest.mark.parametrize("name", sorted(PARSER_OF_REPO.values()))
def test_verdicts_agree_with_swebench(name, tmp_path):
    rng, seen = random.Random(name), set()
    for _ in range(200):
        parts = [random_log(rng, 3), START, random_log(rng, 40), END, random_log(rng, 3)]
        parts += [f"{EXIT_CODE}: {rng.choice(['0', '0', '1', '-9', '00'])}"] * rng.randint(0, 2)
        if rng.random() < 0.2:
            parts[rng.randrange(len(parts))] = rng.choice(["", START, END, ">>>>> Tests Timed Out"])
        log = rng.choice(["\n", "\n", "\r\n", "\r"]).join(parts)
        ids = [*PARSERS[name](log), "absent", "t.py::test_c[log(a", "t.py::test_d[/"]
        lists = {key: rng.sample(ids, rng.randint(0, 2)) for key in ("FAIL_TO_PASS", "PASS_TO_PASS")}
        (tmp_path / "log").write_bytes(log.encode())
        theirs = official_report({"instance_id": "x", **lists}, name, tmp_path / "log")
        ours = read_report(log, name, lists)
        assert (ours.resolved, not ours.refusal) == (
            theirs["resolved"],
            theirs["patch_successfully_applied"],
        ), log
        if not ours.refusal:
            assert ours.tests == {key: theirs["tests_status"][key] for key in lists}, log
        seen.add((ours.resolved, not ours.refusal))
    assert seen == {(True, True), (False, True), (False, False)}


@pytest.mark.parametrize(
    "piece",
    [
        " ",
        "_ a.py:",
        "[",
        "PASSED [",
        "ERROR:\n",
        "a ... Testing against Django installed in x\n",
        "a ... Internal Server Error: /",
    ],
)
def test_a_hostile_log_is_read_to_its_end(piece):
    """At this size, the official patterns would run for hours, or raise."""
    log = f"{piece * (300_000 // len(piece))}\n"
    for parse in set(PARSERS.values()):
        assert "test_x" not in parse(log)


def test_unittest_parser_on_the_real_runner(tmp_path):
    (tmp_path / "test_m.py").write_text(
        '''
import sys, unittest
class T(unittest.TestCase):
    def test_plain(self): pass
    def test_described(self): """Has a docstring."""
    def test_noisy(self): print("one\\ntwo", file=sys.stderr)
    def test_fails(self): self.fail()
    def test_raises(self): 1 / 0
    def test_subtests(self):
        for n in (0, 1):
            with self.subTest(n): self.assertTrue(n)
    @unittest.skip("why")
    def test_skipped(self): pass
    @unittest.expectedFailure
    def test_known(self): self.fail()
    @unittest.expectedFailure
    def test_surprise(self): pass
'''
    )
    done = subprocess.run(
        [sys.executable, "-m", "unittest", "-v"], cwd=tmp_path, capture_output=True, text=True
    )
    expected = dict(plain="PASSED", described="PASSED", noisy="PASSED", fails="FAILED", raises="ERROR")  # noqa: C408
    expected |= {"subtests": "FAILED", "skipped": "SKIPPED", "known": "XFAIL", "surprise": "FAILED"}
    assert PARSERS["parse_log_unittest"](done.stderr) == {
        f"test_m.T.test_{k}": v for k, v in expected.items()
    }
    assert PARSERS["parse_log_unittest"]("test_a (m.C) ... ok") == {
        "m.C.test_a": "PASSED"
    }  # before Python 3.11


@pytest.mark.parametrize("parser", ["parse_log_pytest", "parse_log_pytest_v2"])
@pytest.mark.parametrize(
    ("id", "lines", "status"),
    [
        ("t.py::a[5m]", "PASSED {}", "PASSED"),
        ("t.py::a[x  y]", "\x1b[32mPASSED\x1b[0m {}", "PASSED"),
        ("t.py::a[x - y]", "FAILED {} - assert 1 - 2", "FAILED"),
        ("t.py::a", "XFAIL {} - known", "XFAIL"),
        ("t.py::a", "XPASS {} known", "PASSED"),
        ("t.py::a", "PASSED {0}\nERROR {0} - in the teardown", "ERROR"),
        ("t.py::a", "FAILED {0}\nPASSED {0}", "FAILED"),
        ("t.py::T::a", "PASSED {0}\nSUBFAILED[a b] (i=1) {0} - no", "FAILED"),
        ("t.py::T::a", "PASSED {0}\n(i=1) SUBFAIL {0} - no", "FAILED"),
        ("t.py::a[x", "PASSED t.py::a[x y]\nSUBFAILED(i=1) t.py::a[x y]", "FAILED"),
        ("t.py::a", "PASSED {}\nSUBFAILED(i=1) t.py::unlisted", "PASSED"),
    ],
)
def test_our_reading_of_pytests_summary(parser, id, lines, status):
    log = f"{START}\n{lines.format(id)}\n{END}\n{EXIT_CODE}: {int('FAIL' in lines.replace('XFAIL', ''))}"
    assert read_report(log, parser, {"FAIL_TO_PASS": [id]}, official=False).statuses == {id: status}
