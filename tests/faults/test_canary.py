"""A key that the agent spreads everywhere reaches no run file, report, JUnit file or terminal."""

import base64
import io
import random

import pytest

from pytest_kbench.system.secrets import Redactor
from tests.support.harbor_tasks import write_task

CANARY = "sk-canary-7Qm2Zx9LwR4tB8nVc3Hy6Kd1Fp5Js0Ga"
AGENT = r"""
echo "my key is $MY_API_KEY"; env; printf %s "$MY_API_KEY" | base64 -w0
head -c 4194280 /dev/zero | tr '\0' ' ' >&2; echo "$MY_API_KEY" >&2  # across the place where output is cut
head -c 5000000 /dev/zero | tr '\0' '\n' >&2; printf '%215s%s\n' x "$MY_API_KEY" >&2  # and a message's line
for file in key.py "$MY_API_KEY.txt" "$OUTPUT_DIR/notes.txt" "$OUTPUT_DIR/$MY_API_KEY"; do
  echo "KEY = '$MY_API_KEY'" > "$file"
done
echo '{"steps": [{"tool": "X", "input": {"X": "X"}}]}' | sed "s/X/$MY_API_KEY/g" > "$OUTPUT_DIR/trajectory.json"
exit 1
"""
TESTS = """
import pytest

def test_fails(kbench_harness, record_property):
    outcome = kbench_harness.run("go", check=False)
    key = outcome.tool_names[0]
    print(key)
    record_property("key", key)
    assert key == "", key

def test_skips(kbench_harness):
    pytest.skip(kbench_harness.run("go", check=False).tool_names[0])
"""


@pytest.mark.slow
def test_a_canary_key_is_in_no_file_or_report(project):
    project.write("agent/runner.sh", AGENT)
    project.write("test_it.py", TESTS)
    write_task(project.path / "tasks/a", test='cat key.py; echo 0 > "$logs/reward.txt"; cp key.py "$logs"')
    common = [
        "--kbench-harness=./agent",
        "--kbench-sandbox=local",
        f"--kbench-env=MY_API_KEY={CANARY}",
    ]
    sessions = {
        "swe": ["--kbench-benchmark=swe", "--kbench-limit=1"],
        "tb2": ["--kbench-benchmark=tb2", "--kbench-dataset=tasks", "-n1"],
        "python": ["test_it.py", "--tb=no", "-rA"],
    }
    shown = {}
    for name, options in sessions.items():
        files = [f"--kbench-run-dir=out/{name}", f"--junitxml=out/{name}.xml", "-o", "junit_logging=all"]
        done = project.pytest(*common, *options, *files)
        assert done.code == 1, done
        assert "agent_error" in project.statuses(f"out/{name}").values(), done
        shown[name] = done.text.encode()
    for kind in ("terminal", "markdown", "json", "html"):
        done = project.kbench("report", *(f"out/{name}" for name in sessions), f"--format={kind}")
        assert done.code == 0, done
        shown[kind] = done.text.encode()
    for file in (project.path / "out").rglob("*"):
        shown[str(file)] = str(file).encode() + (file.read_bytes() if file.is_file() else b"")
    forms = (CANARY[:16].encode(), CANARY[-16:].encode(), base64.b64encode(CANARY[:24].encode()))
    assert [name for name, data in shown.items() if any(form in data for form in forms)] == []
    # The key did get there.
    assert b"[redacted]" in shown["html"] and b"[redacted]" in shown[str(project.path / "out/python.xml")]
    assert "+KEY = '[redacted]'" in project.json("out/swe/predictions.jsonl")["model_patch"]
    (result,) = project.results("out/swe").values()
    assert any(flag["kind"] == "secret_masked" and "patch" in flag["detail"] for flag in result["integrity"])


@pytest.mark.slow
def test_a_stream_is_redacted_wherever_its_chunks_end():
    redactor, chance = Redactor(), random.Random(0)
    redactor.add(CANARY)
    for _ in range(20):
        before = b"." * (2**20 - chance.randrange(len(CANARY) + 2))
        redactor.copy_stream(io.BytesIO(before + CANARY.encode() * 2 + b"end"), copy := io.BytesIO())
        assert copy.getvalue() == before + b"[redacted][redacted]end"


def test_a_private_key_in_a_patch_and_objects_that_hold_a_key():
    lines = [base64.b64encode(random.Random(seed).randbytes(48)).decode() for seed in range(3)]
    redactor = Redactor()
    redactor.add_environment({"DEPLOY_KEY": "\n".join(["-----BEGIN-----", *lines]), "API_KEY": CANARY})
    assert redactor.text("".join(f"+{line}\n" for line in lines)) == "+[redacted]\n" * 3
    assert redactor.value({"seen": {CANARY}, "n": 1}) == {"seen": "{'[redacted]'}", "n": 1}
    assert redactor.text("export KEY=sk-canary-...") == "export KEY=sk-canary-..."
