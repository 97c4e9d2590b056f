"""Harbor tasks in real sandboxes."""

import re
import socket

import pytest

from tests.support.harbor_tasks import outcomes, run_tasks, why, write_task

pytestmark = pytest.mark.slow
PASS_IF_OK = "\necho $(($? == 0)) > /logs/verifier/reward.txt"


def test_a_dockerfile_is_built_once_and_graded_under_two_workers(project, podman):
    write_task(
        project.path / "tasks/built",
        anywhere=False,
        toml="""
            [agent]
            user = "worker"
            [environment.env]
            FROM_TOML = "toml"
            [environment.healthcheck]
            command = "test -e /started"
            interval_sec = 0.2
            retries = 50
        """,
        dockerfile=f"""
            FROM {podman.bare}
            RUN useradd worker && mkdir -m 777 /work /tests && cat /proc/sys/kernel/random/uuid > /build-id
            COPY shipped /tests/
            ENV FROM_IMAGE=image
            WORKDIR /work
            ENTRYPOINT ["sh", "-c", "touch /started; exec \\"$@\\"", "sh"]
        """,
        files={"environment/shipped": "kept\n"},
        test='echo "build $(cat /build-id)"\n'
        '[ "$(cat who /tests/shipped | xargs) $(id -u)" = "worker /work image toml kept 0" ]' + PASS_IF_OK,
    )
    project.write("agent/runner.sh", 'echo "$(id -un) $PWD $FROM_IMAGE $FROM_TOML" > who')
    done = run_tasks(
        project,
        "--kbench-sandbox=podman",
        "--kbench-harness=./agent",
        "--kbench-attempts=4",
        "-n2",
        env=podman.env,
    )
    assert list(project.statuses().values()) == ["ok"] * 4, done
    for result in project.results().values():
        assert result["benchmarkResult"]["imageUsed"] and not result["integrity"]
    logs = "".join(log.read_text() for log in project.path.glob("run/**/verifier.log"))
    builds = re.findall(r"build (\S+)", logs)
    assert (len(builds), len(set(builds))) == (4, 1)
    assert not podman.containers()


def test_a_separate_verifier_gets_only_the_artifacts(project, podman):
    """The first is the layout that `harbor task init` writes."""
    listed = 'artifacts = ["/app/out", "report.txt", "/none"]\n'
    seen = (
        "[ \"$(cat /app/out/* /app/report.txt /logs/artifacts/c | xargs)\" = 'a b c' -a ! -e /app/unlisted ]"
    )
    own_image = f"FROM {podman.bare}\nCOPY . /tests/\nCOPY Dockerfile /app/out/stale\nENV BUILT=tests\n"
    tasks = {
        "own-image": ("[verifier]\nenvironment_mode = 'separate'", "tests", {"tests/Dockerfile": own_image}),
        "same-image": ("[verifier.environment]\nenv = {BUILT = 'toml'}", "toml", {}),
    }
    for name, (toml, built, files) in tasks.items():
        write_task(
            project.path / "tasks" / name,
            anywhere=False,
            toml=listed + toml,
            dockerfile=f"FROM {podman.bare}\nWORKDIR /app",
            files=files,
            test=f'[ "$BUILT" = {built} ] && {seen}' + PASS_IF_OK,
        )
    project.write(
        "agent/runner.sh",
        "[ -e /tests/test.sh ] && exit; mkdir out; echo a >out/a; echo b >report.txt; echo c >/logs/artifacts/c\n"
        "touch unlisted /logs/agent/d; echo 0 >/logs/verifier/reward.json; rm /bin/cat",
    )
    done = run_tasks(project, "--kbench-sandbox=podman", "--kbench-harness=./agent", env=podman.env)
    assert project.statuses() == dict.fromkeys(tasks, "ok"), done
    for result in project.results().values():
        stored = {file["relativePath"].partition("/artifacts/")[2] for file in result["artifacts"]}
        assert {"logs/agent/d", "logs/artifacts/c", "task/app/out/a"} <= stored and not result["integrity"]


def test_a_sample_passes_in_its_own_image(project, podman):
    done = run_tasks(project, "--kbench-sandbox=podman", "-k=stock", dataset="sample", env=podman.env)
    assert project.statuses() == {"serve-stock": "ok"}, done


def test_the_samples_need_no_container(project, bwrap):
    done = run_tasks(project, dataset="sample")
    assert [(it["status"], it["sandbox"]) for it in project.results().values()] == [("ok", "bwrap")] * 6, done


def test_bwrap_stands_in_for_a_plain_dockerfile(project, bwrap):
    tasks = project.path / "tasks"
    write_task(
        tasks / "plain",
        anywhere=False,
        dockerfile="FROM a\nENV V=1\nWORKDIR /empty\nWORKDIR /srv/x\n"
        "COPY *.txt ./\nCOPY data /data\nCOPY a.txt /tmp\nCOPY a.txt c",
        files={f"environment/{name}": "" for name in ("a.txt", "b.txt", "data/d")},
        test='ls /srv/x/{a.txt,b.txt,c,done} /data/d /tmp/a.txt /empty && [ "$V" = 1 ]' + PASS_IF_OK,
    )
    write_task(tasks / "runs", anywhere=False, dockerfile="FROM a\nRUN true")
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"(: < /dev/tcp/127.0.0.1/{server.getsockname()[1]})"
        for name, mode in {"online": "public", "offline": "no-network"}.items():
            write_task(
                tasks / name,
                toml=f'[environment]\nnetwork_mode = "{mode}"',
                solve=f"{connect} && touch done; true",
            )
        done = run_tasks(project, bwrap)
    assert outcomes(project) == {
        "plain": ("ok", None),
        "online": ("ok", None),
        "offline": ("unresolved", "tests_failed"),
        "runs": ("unsupported_capability", "unsupported_capability"),
    }, done
    assert project.results()["plain"]["benchmarkResult"]["imageUsed"] is False
    assert "docker or podman" in why(project.results()["runs"])
