import codecs
import random

import pytest

from pytest_kbench.harbor.dockerfile import Copy, read_plain
from pytest_kbench.harbor.task import read_task, script_folder, task_folders
from pytest_kbench.records.errors import TrialError, UsageError
from pytest_kbench.records.sandbox import OFFLINE, PUBLIC, Network
from pytest_kbench.records.settings import Settings
from tests.support.harbor_tasks import write_task

OLD = """
version = "1.0"
[agent]
timeout_sec = 900.0
[environment]
build_timeout_sec = 30
docker_image = "example/task:1"
cpus = 1
memory = "2g"
storage = "10G"
allow_internet = false
"""
NEW = """
schema_version = "1.4"
artifacts = ["/app/out", {source = "/var/log", exclude = ["*.gz"]}]
[task]
name = "org/task"
authors = [{name = "Example"}]
[agent]
timeout_sec = "900"
[environment]
build_timeout_sec = 30
docker_image = "example/task:1"
cpus = 1.0
gpus = 0
mcp_servers = []
memory_mb = 2048
storage_mb = 10240
network_mode = "no-network"
"""


@pytest.mark.parametrize(("toml", "name"), [(OLD, "folder"), (NEW, "org/task")])
def test_old_and_new_spellings_give_one_task(tmp_path, toml, name):
    task = read_task(write_task(tmp_path / "folder", toml=toml))
    spec = task.sandbox_spec(Settings(timeout_multiplier=2))
    assert (task.name, task.config.agent.timeout_sec, task.unsupported) == (name, 900, ())
    assert (spec.image.name, spec.image.context, spec.image.timeout_s) == ("example/task:1", None, 60)
    assert (spec.cpus, spec.memory_mb, spec.storage_mb) == (1, 2048, 10240)
    assert (spec.agent_network, spec.grader_network) == (OFFLINE, OFFLINE)


def test_each_phase_has_its_own_network(tmp_path):
    toml = """
        [agent]
        network_mode = "allowlist"
        allowed_hosts = ["example.com"]
        [environment]
        allow_internet = false
        network_mode = "Public"
    """
    spec = read_task(write_task(tmp_path, toml=toml)).sandbox_spec(Settings())
    assert (spec.agent_network, spec.grader_network) == (Network("allowlist", ("example.com",)), PUBLIC)


def test_files_saved_on_windows_read_the_same(tmp_path):
    text = "<!-- a CANARY line -->\n# canary too\n\n# Title\nFeed the canary.\n"
    files = {"instruction.md": text, "task.toml": OLD}
    task = read_task(
        write_task(
            tmp_path, files={n: codecs.BOM_UTF8 + t.replace("\n", "\r\n").encode() for n, t in files.items()}
        )
    )
    assert (task.instruction, task.config.environment.memory_mb) == ("# Title\nFeed the canary.\n", 2048)


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("[agent]\ntimeout_secs = 5", "unknown key 'agent.timeout_secs'. Did you mean 'timeout_sec'"),
        ("[Verifier]\ntimeout_sec = 5", "Did you mean 'verifier'"),
        ("[environment.healthcheck]\ncommand = 'x'\nretry = 1", "environment.healthcheck.retry"),
        ("artifacts = [{source = '/a', excludes = []}]", "artifacts.excludes"),
        ("artifacts = [{source = '/a', destination = '../b'}]", "must not contain '..'"),
        ("[agent]\ntimeout_sec = -1", "agent.timeout_sec: Input should be greater than 0"),
        ("[agent]\ntimeout_sec = true", "agent.timeout_sec"),
        ("[agent]\ntimeout_sec = nan", "agent.timeout_sec"),
        ("[environment]\nmemory = '2GB'", "memory = '2GB' must be like"),
        ("[environment]\nmemory = 2048", "memory_mb = 2048"),
        ("[environment]\nmemory = '1G'\nmemory_mb = 5", "disagree"),
        ("[environment]\nnetwork_mode = 'off'", "'public', 'no-network' or 'allowlist'"),
        ("[environment]\nallowed_hosts = ['example.com']", "allowed_hosts needs"),
        ("[environment]\nworkdir = 'app'", "absolute path"),
        ("[environment]\ndocker_image = '--privileged'", "environment.docker_image"),
        ("[environment.env]\n'A=B' = 'x'", "cannot be a variable"),
        ("[agent", "not valid TOML.*line 1"),
    ],
)
def test_a_broken_task_toml_is_named_with_its_field(tmp_path, toml, message):
    with pytest.raises(UsageError, match=f"task.toml.*{message}"):
        read_task(write_task(tmp_path, toml=toml))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"task.toml": None}, "has no task.toml"),
        ({"task.toml": "".encode("utf-16")}, "not UTF-8"),
        ({"instruction.md": None}, "cannot read .*instruction.md"),
        ({"instruction.md": "# canary\n"}, "instruction.md is empty"),
        ({"instruction.md": "x" * (2**20 + 1)}, "limit of 1 MiB"),
        ({"tests/test.sh": None}, "no tests/test.sh"),
        ({"environment/Dockerfile": None}, "has no environment"),
    ],
)
def test_an_incomplete_task_is_never_dropped(tmp_path, files, message):
    write_task(tmp_path / "half", files=files)
    (tmp_path / "docs").mkdir()
    [folder] = task_folders(tmp_path)
    with pytest.raises(UsageError, match=message):
        read_task(folder)


def test_unknown_keys_that_the_user_cannot_correct_are_reported(tmp_path):
    assert read_task(write_task(tmp_path, toml="extra = 1"), published=True).ignored_keys == ("extra",)
    newer = read_task(write_task(tmp_path, toml="schema_version = '1.10'\nextra = 1"))
    assert newer.unsupported == ("keys of a newer schema (extra)",)


def test_damaged_files_give_a_task_or_a_usage_error(tmp_path):
    rng, refused = random.Random(1), 0
    dockerfile = 'FROM a\nENV A="b c" D=${A:-x}\nWORKDIR /w\nCOPY ["a", "b/"]\nCOPY x \\\n y\n'
    for _ in range(300):
        texts = [list(rng.choice((OLD, NEW))), list(dockerfile)]
        for text in texts:
            text[rng.randrange(len(text))] = rng.choice(["", '"', "=", "\n", "[", "0", "$", " ", "\\"])
        task = write_task(tmp_path, toml="".join(texts[0]), dockerfile="".join(texts[1]))
        for read in (
            lambda t: read_task(t),
            lambda t: (p := read_plain(t / "environment/Dockerfile")) and p.layout({}),
        ):
            try:
                read(task)
            except UsageError:
                refused += 1
    assert 0 < refused < 600


def test_a_plain_dockerfile_comes_to_a_layout(tmp_path):
    file = tmp_path / "Dockerfile"
    file.write_bytes(
        b'# note\r\nfrom base\r\n\r\nENV A=1 \\\r\n# between\r\n  B="two words"\r\nenv OLD old form\r\n'
        b'ENV PATH=/x:$PATH C=${NONE:-c}\r\nWORKDIR /srv\r\nWORKDIR v$A\r\nCOPY a b .\r\nCOPY ["c d", "../e"]\r\nCMD x'
    )
    layout = read_plain(file).layout({"PATH": "/bin"})
    assert layout.env == {"A": "1", "B": "two words", "OLD": "old form", "PATH": "/x:/bin", "C": "c"}
    assert layout.workdirs == ["/srv", "/srv/v1"]
    assert layout.copies == [Copy(("a", "b"), "/srv/v1/"), Copy(("c d",), "/srv/e")]


@pytest.mark.parametrize(
    "line", ["RUN true", "USER x", "ADD a b", "COPY --from=a b c", "FROM b", "ENV A='$B'"]
)
def test_other_dockerfiles_need_a_build(tmp_path, line):
    (tmp_path / "Dockerfile").write_text(f"FROM a\n{line}\n")
    assert read_plain(tmp_path / "Dockerfile") is None


def test_harborignore_follows_gitignore_rules(tmp_path):
    names = ("a.log", "keep.log", "cache/x", "deep/b.log", "deep/c.tmp", "c.tmp")
    rules = {
        "tests/.harborignore": "*.log\r\n!keep.log\r\ncache/\r\n",
        "tests/deep/.harborignore": "!b.log\n*.tmp",
    }
    task = write_task(tmp_path / "task", files={f"tests/{name}": "" for name in names} | rules)
    (task / "tests/linked").symlink_to("../instruction.md")
    ready = script_folder(task / "tests/test.sh", lambda: tmp_path)
    sent = {str(file.relative_to(ready.path)) for file in ready.path.rglob("*") if file.is_file()}
    assert sent == set(ready.files) == {"test.sh", "keep.log", "deep/b.log", "c.tmp", "linked"}
    assert not (ready.path / "linked").is_symlink()


@pytest.mark.parametrize("target", ["../../outside", "nowhere", "."])
def test_a_link_cannot_bring_in_a_host_file(tmp_path, target):
    task = write_task(tmp_path / "task")
    (tmp_path / "outside").touch()
    (task / "tests/linked").symlink_to(target)
    with pytest.raises(TrialError, match="linked is a link"):
        script_folder(task / "tests/test.sh", lambda: tmp_path)


HUGE = {
    "dotted": ("a." * 400_000 + "a = 1", "line 1: a key has more than 32 parts"),
    "table": ("\n[[ " + '"a" . ' * 100_000 + "a ]]", "line 2: a key has more than 32 parts"),
    "inline": ("x = {b = 1, " + "'a'." * 200_000 + "a = 1}", "a key has more than 32 parts"),
    "long": ("a" * 1_000_000 + " = 1", "unknown key 'aaaa"),
    "twice": (f"[{'a' * 400_000}]\n" * 2, "not valid TOML"),
    "number": ("a = " + "1" * 500_000, "not valid TOML"),
}


@pytest.mark.parametrize("name", HUGE)
def test_a_huge_key_gets_a_short_message(tmp_path, name):
    text, message = HUGE[name]
    with pytest.raises(UsageError, match=message) as caught:
        read_task(write_task(tmp_path, files={"task.toml": text}))
    assert len(str(caught.value)) < 1000
