"""Python tests as trials: nothing is counted twice, too early, or against the wrong party."""

import pytest

from tests.support.harbor_tasks import outcomes

OPTIONS = ("--kbench-harness=./agent", "--kbench-sandbox=local", "--kbench-run-dir=run")


def test_a_second_run_does_not_count_the_first_trajectory_again(project):
    project.write(
        "agent/runner.sh",
        """
        [ "$PROBLEM_STATEMENT" = quiet ] && exit
        echo '{"prompt_tokens": 100, "steps": [{"tool": "ls"}]}' > "$OUTPUT_DIR/trajectory.json"
        """,
    )
    project.write(
        "test_it.py",
        """
        def test_it(kbench_harness):
            runs = [kbench_harness.run(instruction) for instruction in ("work", "quiet", "work")]
            assert [[e.tool_name for e in run.trace if e.tool_name] for run in runs] == [["ls"], [], ["ls"]]
        """,
    )
    done = project.pytest(*OPTIONS)
    (result,) = project.results().values()
    assert (done.code, result["usage"]["inputTokens"], result["toolCalls"]) == (0, 200, {"ls": 2}), done
    events = project.json(f"run/{result['trace'][0]['relativePath']}")["events"]
    assert [event.get("message") or event["toolName"] for event in events] == ["work", "ls", "work", "ls"]


def test_a_function_that_floods_its_output(project):
    project.write(
        "test_it.py",
        """
        import pytest

        def chatty(instruction):
            print("the start", "x" * 20_000_000, "the end", sep="\\n")

        @pytest.fixture
        def kbench_harness():
            return chatty

        def test_it(kbench_harness):
            assert kbench_harness.run("go").text
        """,
    )
    done = project.pytest()
    assert done.code == 1 and len(done.out) < 2**20 + 10_000
    assert all(part in done.out for part in ("the start\nxxx", "[18951443 bytes left out]", "xxx\nthe end"))


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_the_whole_test_decides_and_not_its_first_subtest(project, workers):
    project.write("agent/runner.sh", "echo hello")
    project.write(
        "test_it.py",
        """
        import pytest
        from pytest_kbench import TrialError

        @pytest.mark.parametrize("words", ["hello hello", "hello bye", "bye hello"])
        def test_words(kbench_harness, subtests, words):
            for word in words.split():
                with subtests.test(word):
                    assert kbench_harness.run("greet").text == word

        def test_lost(kbench_harness):
            kbench_harness.run("greet")
            raise TrialError("what a lost sandbox raises under outcome.shell", kind="sandbox_lost")
        """,
    )
    done = project.pytest(*OPTIONS, workers)
    assert {id.partition("::")[2]: ending for id, ending in outcomes(project).items()} == {
        "test_words[hello hello]": ("ok", None),
        "test_words[hello bye]": ("unresolved", "assertion"),
        "test_words[bye hello]": ("unresolved", "assertion"),
        "test_lost": ("infra_error", "sandbox_lost"),
    }, done
