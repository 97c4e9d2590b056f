"""Tasks with a Compose file: how it is read, and its services in podman."""

import contextlib
import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_kbench.benchmarks.tb2.compose import asks_as_written, read_compose
from pytest_kbench.harbor.task import read_task
from pytest_kbench.providers.scripted import Call, ScriptedModel, Shell
from pytest_kbench.records.errors import TrialError
from pytest_kbench.records.settings import Settings
from tests.support.harbor_tasks import outcomes, run_tasks, why, write_shop, write_steps, write_task
from tests.support.sandboxing import eventually

FILE = "environment/docker-compose.yaml"
PODMAN = "--kbench-sandbox=podman"


def read(folder, text, secrets=None, **files):
    task = read_task(write_task(folder, files={FILE: text, **files}, anywhere=False))
    return read_compose(task, task.sandbox_spec(Settings()), ([] if secrets is None else secrets).append)


def service(keys):
    return f"services:\n  db: {{image: db, {keys}}}\n"


def left_in(podman):
    kinds = ("ps", "--all"), ("network", "ls"), ("volume", "ls")
    return [name for kind in kinds for name in podman.run(*kind, "--quiet").split() if name != "podman"]


@pytest.mark.parametrize(
    ("text", "place"),
    [
        (service("privileged: true"), "privileged"),
        (service("privileged: '${NOT_SET:-true}'"), "privileged"),
        ("x-a: &a {pid: host}\n" + service("<<: *a"), "pid"),
        (service("network_mode: host"), "network_mode"),
        (service("cap_add: [SYS_ADMIN]"), "cap_add"),
        (service("security_opt: ['seccomp:unconfined']"), "security_opt"),
        (service("devices: [/dev/kvm]"), "devices"),
        (service("a_key_of_next_year: 1"), "a_key_of_next_year"),
        (service("extra_hosts: ['me:host-gateway']"), "extra_hosts"),
        (service("volumes: ['/var/run/docker.sock:/s']"), "volumes[0]"),
        (service("volumes: ['./a:/a', '../../b:/b:ro']"), "volumes[1]"),
        (service("volumes: ['~/x:/x']"), "volumes[0]"),
        (service("volumes: [{type: bind, source: link, target: /x}]"), "volumes[0]"),
        (service("volumes: ['${A:-${B:-${C:-/}}}:/x']"), "volumes[0]"),
        (service("volumes: ['./a/b:/b', './a:/a']"), "could make it a link to the host)"),
        (service("build: ../.."), "build"),
        ("volumes: {v: {driver_opts: {o: bind, device: /}}}", "volumes.v.driver_opts"),
        ("networks: {n: {external: true}}", "networks.n.external"),
    ],
)
def test_what_asks_for_the_host(tmp_path, text, place):
    (tmp_path / "task/environment").mkdir(parents=True)
    (tmp_path / "task/environment/link").symlink_to(tmp_path)
    [ask] = read(tmp_path / "task", text).asks_of_host
    assert ask.endswith(place) and "docker-compose.yaml:" in ask


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (service("privileged: no, ports: [80], volumes: ['./a/b:/b', './a:/a:ro']"), None),
        (service("volumes: ['$TOP/etc:/x']"), "volumes[0]"),
        (service("profiles: [debug], privileged: yes"), "privileged"),
        (service("x-podman.rootfs: /"), "x-podman.rootfs"),
        ("volumes: {v: {name: the-users-own}}", "volumes.v.name"),
        ("secrets: {s: {file: /x}}", "it cannot be checked"),
        (service("volumes: ['${A:-${B:-${C:-${D:-/}}}}:/x']"), "it cannot be checked"),
    ],
)
def test_a_file_that_harbor_runs_unchanged(tmp_path, text, said):
    files = {FILE: text, "environment/.env": "UP=../..\nTOP=$UP"}
    task = read_task(write_task(tmp_path, files=files, anywhere=False))
    asks = asks_as_written(task, task.sandbox_spec(Settings()), [].append)
    assert [said in ask for ask in asks] == [True] * bool(said), asks


def test_variables_files_and_order(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "from-host")
    text = """\ufeffservices:\r
      main: {depends_on: [db], image: '${MAIN_IMAGE_NAME}', volumes: ['$HOST_AGENT_LOGS_PATH:$ENV_AGENT_LOGS_PATH']}\r
      debug: {image: x, profiles: [debug]}\r
      db:\r
        image: db:${TAG}\r
        privileged: false\r
        restart: no\r
        user: 0\r
        ports: [22:22]\r
        env_file: db.env\r
        command: sh -c 'echo $$HOME'\r
        environment: [TOKEN, UNSET, 'A=${UNSET:-${TAG}}', 'B=${TAG:+set}${UNSET:+not}']\r
    """
    secrets = []
    compose = read(
        tmp_path,
        text,
        secrets,
        **{"environment/.env": "TAG=7", "environment/db.env": "A=1\nC=$A$TAG\nD='$A'"},
    )
    assert (list(compose.services), compose.asks_of_host, secrets) == (["db", "main"], (), ["from-host"])
    db, main = compose.services.values()
    assert (db.image.name, main.image.context) == ("db:7", tmp_path / "environment")
    assert db.settings["environment"] == {"TOKEN": "from-host", "A": "7", "B": "set", "C": "17", "D": "$A"}
    assert db.settings["user"] == "0"
    assert (db.settings["command"], db.settings["restart"]) == (["sh", "-c", "echo $HOME"], "no")
    assert "ports" not in db.settings and main.settings["volumes"][0]["target"] == "/logs/agent"


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ("services: [", "broken_task", "not valid YAML"),
        ("services: {db: {}}", "broken_task", "needs `image` or `build`"),
        (service("depends_on: [man]"), "broken_task", "Did you mean 'main'"),
        (service("depends_on: [db]"), "broken_task", "wait for each other"),
        (service("volumes: 5"), "broken_task", "services.db: this is not a Compose service"),
        (
            service("volumes: [{type: volume, target: '/x,type=bind,src=/'}]"),
            "broken_task",
            "no path may have",
        ),
        (service("env_file: ../../x"), "broken_task", "outside the task"),
        (service("user: '${NOT_SET:?}'"), "missing_variable", "Export NOT_SET"),
        (service("extends: other"), "unsupported_capability", "services.db.extends"),
        ("include: [other.yaml]", "unsupported_capability", ":1: include"),
    ],
)
def test_a_bad_file(tmp_path, text, kind, message):
    with pytest.raises(TrialError, match=message) as raised:
        read(tmp_path, text)
    assert raised.value.kind == kind


KEYS = "build depends_on networks volumes environment env_file command deploy links cap_add network_mode extra_hosts"
VALUES = st.recursive(
    st.sampled_from([None, True, 1, "", "a:b", "main", "$", "'"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["main", "type", "context"]), inner)
    ),
    max_leaves=3,
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(KEYS.split()), VALUES, max_size=2))
def test_any_shape_is_read_or_named(tmp_path_factory, keys):
    with contextlib.suppress(TrialError):
        compose = read(tmp_path_factory.getbasetemp() / "shapes", json.dumps({"services": {"main": keys}}))
        assert list(compose.services) == ["main"]


@pytest.mark.slow
def test_the_oracle_passes_and_nop_fails_with_all_four_features(project, compose):
    write_shop(project.path / "tasks/shop", compose.python)
    write_steps(project.path / "tasks/steps", {}, {})
    done = run_tasks(project, PODMAN, "--kbench-attempts=2", "-n2", env=compose.env)
    assert list(project.statuses().values()) == ["ok"] * 4, done
    orders = [file.read_text() for file in project.path.glob("run/**/artifacts/task/tmp/orders")]
    assert orders == ["seeded\ntea\n"] * 2
    run_tasks(project, PODMAN, "--kbench-harness=nop", run="nop", env=compose.env)
    assert project.statuses("nop") == {"shop": "unresolved", "steps": "unresolved"}
    assert not left_in(compose) and not list(project.path.glob("tasks/shop/environment/data/orders"))


@pytest.mark.slow
def test_an_offline_agent_reaches_its_model_and_services_and_nothing_else(project, compose):
    write_shop(project.path / "tasks/shop", compose.python)
    looks = "getent hosts shop vault | awk '{print $2}'; awk '$2 == \"00000000\" {print \"a way out\"}' /proc/net/route"
    looks += "; grep -s eth /proc/net/if_inet6; true"
    with ScriptedModel([Shell(looks), Call("mcp__shop__order", {"item": "tea"}), "Done."]) as server:
        agent = "--kbench-harness=builtin", "--kbench-model=openai/gpt-5", "--kbench-network=model"
        done = run_tasks(project, PODMAN, *agent, env=compose.env | server.env())
    result = project.results()["shop"]
    assert (result["status"], result["integrity"]) == ("ok", []), done
    assert result["usage"]["inputTokens"] == server.billed.input_tokens
    told = [message["content"] for message in server.requests[-1].messages if message["role"] == "tool"]
    assert told == ["shop\n[exit code 0]", "ordered"]
    assert "/skills/ordering/SKILL.md" in server.requests[0].text
    assert "POST /mcp" in (project.path / "run/instances/shop/artifacts/services/shop.log").read_text()


@pytest.mark.slow
def test_what_does_not_start_is_no_fault_of_the_agents(project, compose):
    health = "healthcheck: {test: 'echo not yet; exit 1', interval: 1s, retries: 1}"
    files = {
        "exits": f"command: sh -c 'echo no config; exit 4', {health}",
        "unhealthy": f"command: sleep 600, {health}",
        "invalid": "command: sleep 600, mem_limit: plenty",
        "greedy": "command: sleep 600, volumes: ['../../../outside:/outside']",
    }
    (project.path / "outside").mkdir()
    for name, keys in files.items():
        text = f"services:\n  db: {{image: {compose.bare}, {keys}}}"
        write_task(project.path / "tasks" / name, anywhere=False, files={FILE: text})
    done = run_tasks(project, PODMAN, env=compose.env)
    failed = "infra_error", "compose_failed"
    expected = {"exits": failed, "unhealthy": failed, "greedy": ("benchmark_error", "compose_refused")}
    assert outcomes(project) == expected | {"invalid": ("infra_error", "engine_compose")}, done
    said = {name: why(result) for name, result in project.results().items()}
    assert said["exits"] == "the service db exited with 4\nno config"
    assert said["unhealthy"] == "the service db failed its health check\nnot yet"
    assert "plenty" in said["invalid"]
    assert "container.allow_host=true" in said["greedy"] and "services.db.volumes[0]" in said["greedy"]

    allowed = PODMAN, "--kbench-option=container.allow_host=true", "--kbench-instance=greedy"
    run_tasks(project, *allowed, run="allowed", env=compose.env)
    assert project.statuses("allowed") == {"greedy": "ok"}
    assert not left_in(compose)


@pytest.mark.slow
def test_a_service_that_dies_is_an_error_in_doubt(project, compose):
    ends = "sh -c 'until [ -e /data/go ]; do sleep 0.1; done; echo bye; exit 3'"
    mount = "volumes: ['./data:/data']"
    text = f"services:\n  main: {{{mount}}}\n  db: {{image: {compose.bare}, command: {json.dumps(ends)}, {mount}}}"
    # Once the container is gone, nothing refuses a connection to its address.
    waits = "while timeout 2 bash -c ': </dev/tcp/db/1' 2>&1 | grep -q refused; do sleep 0.1; done"
    project.write("agent/runner.sh", f"touch /data/go; {waits}")
    write_task(project.path / "tasks/a", anywhere=False, files={FILE: text})
    done = run_tasks(project, PODMAN, "--kbench-harness=./agent", env=compose.env)
    assert outcomes(project) == {"a": ("infra_error", "service_died")}, done
    result = project.results()["a"]
    assert why(result).startswith("the service db exited with 3 during the trial, and the work did not pass")
    assert [flag["kind"] for flag in result["integrity"]] == ["unverified_excuse"]
    assert (project.path / "run/instances/a/artifacts/services/db.log").read_text() == "bye\n"


@pytest.mark.slow
def test_a_missing_compose_tool(project, podman):
    if shutil.which("podman-compose") or shutil.which("docker-compose"):
        pytest.skip("this machine has one")
    write_task(project.path / "tasks/a", anywhere=False, files={FILE: "services: {}"})
    run_tasks(project, PODMAN, env=podman.env)
    assert outcomes(project) == {"a": ("infra_error", "missing_compose")}
    assert "pip install podman-compose" in why(project.results()["a"])


@pytest.mark.slow
def test_nothing_is_left_after_a_kill(project, compose):
    text = f"services:\n  db: {{image: {compose.bare}, command: sleep 600, volumes: ['data:/data']}}"
    write_task(project.path / "tasks/a", anywhere=False, solve="sleep 600", files={FILE: text})
    options = "--kbench-benchmark=tb2", "--kbench-dataset=tasks", PODMAN
    with project.start("pytest", *options, env=compose.env) as run:
        try:
            eventually(lambda: len(compose.run("ps", "--quiet").split()) == 2)
            assert len(left_in(compose)) == 4
        finally:
            run.kill()
    eventually(lambda: not left_in(compose))
