"""Command line, ini file and a resumed run's options, turned into `Settings`."""

import itertools
import math
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pytest

from pytest_kbench.records.errors import UsageError, choices
from pytest_kbench.records.settings import Settings
from pytest_kbench.runs.gate import parse_bounds
from pytest_kbench.system.secrets import is_secret_name, secrets_in, without_password

_PATHS = ("run_dir", "resume", "record", "replay", "cache", "baseline", "history", "exclude", "mount")
_NAMES_OR_PATHS = ("dataset", "harness")
_NOT_REPEATED = (
    *("run_id", "run_dir", "resume", "max_cost", "min_pass_rate", "baseline", "stop_early", "sequential"),
    *("min_metric", "max_metric"),
    *("sample", "seed", "history"),  # `run.json` keeps what they gave, since a history may change
)
_BY_KEY = ("option", "provider", "min_metric", "max_metric")
"""Lists of `KEY=VALUE`: the command line replaces only the keys that it names."""
_RECORDING_MODES = ("record", "replay", "cache")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def flag(name: str) -> str:
    return f"--kbench-{name.replace('_', '-')}"


def given_options(
    config: pytest.Config, names: Iterable[str], *, resumed: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Each option's text: from the command line, else the resumed run, else the ini file."""
    given = {}
    has_paths = config.args_source is pytest.Config.ArgsSource.ARGS
    # A project's default benchmark must not tag along when the user names some tests.
    overruled = ["benchmark"] if has_paths else []
    for rivals in (_RECORDING_MODES, ("sample", "limit")):
        overruled += rivals if any(config.getoption(f"kbench_{name}") for name in rivals) else ()
    for name in names:
        value = typed = config.getoption(f"kbench_{name}")
        base = config.invocation_params.dir
        if typed is None or name in _BY_KEY:
            if resumed is not None and name not in _NOT_REPEATED:
                value = resumed.get(name)
            elif name not in overruled:
                value, base = _from_ini(config, name), config.rootpath
        if typed and name in _BY_KEY:
            value = [*(one for one in value or () if _key(one) not in map(_key, typed)), *typed]
        if isinstance(value, list):
            value = list(dict.fromkeys(_resolved(name, item, base) for item in value if item.strip()))
        elif value:
            value = _resolved(name, value, base)
        if value:
            given[name] = value
    return given


def _key(entry: str) -> str:
    return entry.partition("=")[0].strip()


def repeatable_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """What `run.json` keeps for resume. It holds no variable's value and no password."""
    kept = {name: value for name, value in given.items() if name not in _NOT_REPEATED}
    if "env" in kept:
        kept["env"] = [entry.partition("=")[0] for entry in kept["env"]]
    if "option" in kept:
        kept["option"] = [entry for entry in kept["option"] if not _holds_secret(*_option(entry))]
    if "base_url" in kept and without_password(kept["base_url"]) != kept["base_url"]:
        del kept["base_url"]
    return kept


def _holds_secret(key: str, value: str) -> bool:
    return is_secret_name(key) or any(secrets_in({key: value}, guess=False))


def mending_command(config: pytest.Config, given: Mapping[str, Any]) -> str:
    """This replay as a command that calls the models for what has changed, and saves that."""
    dropped = tuple(map(flag, ("replay", "run_dir", "run_id", "resume")))
    words, typed = ["pytest"], iter(map(str, config.invocation_params.args))
    for word in typed:
        if word in dropped:
            next(typed, None)
        elif word.partition("=")[0] not in dropped:
            words.append(word)
    if "resume" in given:
        kept = {name: value for name, value in repeatable_options(given).items() if name != "replay"}
        words += (f"{flag(n)}={one}" for n, v in kept.items() for one in (v if isinstance(v, list) else [v]))
    folder = given["replay"].removeprefix(f"{config.invocation_params.dir}{os.sep}")
    return shlex.join([*words, f"{flag('cache')}={folder}"])


def refuse_rootdir_trap(config: pytest.Config) -> None:
    """pytest picks its rootdir before it knows our options, so it takes an existing PATH for a test path."""
    here = config.invocation_params.dir
    flags = {flag(name) for name in (*_PATHS, *_NAMES_OR_PATHS)}
    args = [str(arg) for arg in config.invocation_params.args]
    for option, value in itertools.pairwise(args):
        path = Path(os.path.abspath(here / value))
        if option not in flags or not path.exists() or config.option.rootdir or config.option.inifilename:
            continue
        ours = ("conftest.py", "pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg")
        is_project = any((here / name).exists() for name in ours)
        taken_over = config.rootpath != here and config.rootpath not in here.parents
        if (taken_over and config.inipath) or (is_project and config.rootpath != here and not config.inipath):
            raise UsageError(
                f"write {option}={value}, with '='. As it stands, pytest takes {config.rootpath} for the "
                "project, and ignores your conftest.py and ini file."
            )


def parse_settings(given: Mapping[str, Any], root: Path, checks: Mapping[str, Any]) -> Settings:
    for one, other in (*itertools.combinations(_RECORDING_MODES, 2), ("run_dir", "resume")):
        if one in given and other in given and (one != "run_dir" or given[one] != given[other]):
            raise UsageError(f"{flag(one)} and {flag(other)} cannot be used together. Leave one out.")
    sequential = _word(given, "sequential", "true", "false") == "true"
    if sequential and "baseline" not in given:
        raise UsageError("--kbench-sequential needs a baseline to compare with. Add --kbench-baseline=RUN.")
    if sequential and "shard" in given:
        raise UsageError(
            "--kbench-sequential cannot be used with --kbench-shard: its gate reads all trials in one order."
        )
    if "sample" in given and "limit" in given and "resume" not in given:
        raise UsageError("--kbench-sample and --kbench-limit cannot be used together. Leave one out.")
    for mount in given.get("mount", ()):
        if not os.path.exists(mount):
            raise UsageError(f"--kbench-mount: {mount} does not exist.")
    if not _VARIABLE.fullmatch(given.get("api_key_env", "X")):
        raise UsageError("--kbench-api-key-env takes the name of a variable, such as MY_KEY, not the key.")
    if not re.fullmatch(r"[\w][\w.@+-]{0,199}", given.get("run_id", "x")):
        raise UsageError(f"--kbench-run-id: {given['run_id']!r} must be letters, digits, '.', '_' or '-'.")
    return Settings(
        root=root,
        benchmarks=tuple(dict.fromkeys(name.lower() for name in given.get("benchmark", ()))),
        dataset=given.get("dataset"),
        harnesses=tuple(given.get("harness", ())),
        models=tuple(given.get("model", ())),
        providers=tuple(given.get("provider", ())),
        base_url=given.get("base_url"),
        api_key_env=given.get("api_key_env"),
        config_mode=_word(given, "config_mode", "inherit", "isolated"),
        temperature=_number(given, "temperature", "a number from 0", zero=True),
        sandbox=given.get("sandbox", "auto"),
        network=_word(given, "network", "all", "model", "none"),
        mounts=tuple(map(Path, given.get("mount", ()))),
        env=dict(map(_variable, given.get("env", ()))),
        instances=tuple(given.get("instance", ())),
        exclude=_path(given, "exclude"),
        limit=_count(given, "limit"),
        sample=_count(given, "sample"),
        seed=_count(given, "seed", least=0, most=2**53) or 0,
        history=tuple(map(Path, given.get("history", ()))),
        attempts=_count(given, "attempts", most=1000) or 1,
        concurrency=_count(given, "concurrency", most=10_000) or 1,
        shard=_shard(given.get("shard")),
        timeout_s=_number(given, "timeout", "seconds, above 0"),
        timeout_multiplier=_number(given, "timeout_multiplier", "a number above 0") or 1.0,
        run_id=given.get("run_id"),
        run_dir=_path(given, "run_dir"),
        resume=_path(given, "resume"),
        record=_path(given, "record"),
        replay=_path(given, "replay"),
        cache=_path(given, "cache"),
        rate_limit_per_s=_rate(given.get("rate_limit")),
        max_cost_usd=_number(given, "max_cost", "dollars, above 0"),
        max_trial_cost_usd=_number(given, "max_trial_cost", "dollars, above 0"),
        min_pass_rate=_number(given, "min_pass_rate", "a share from 0 to 1, such as 0.8", zero=True, most=1),
        min_metrics=parse_bounds(flag("min_metric"), given.get("min_metric", ())),
        max_metrics=parse_bounds(flag("max_metric"), given.get("max_metric", ())),
        baseline=_path(given, "baseline"),
        stop_early=_word(given, "stop_early", "true", "false") == "true",
        sequential=sequential,
        options=dict(map(_option, given.get("option", ()))),
        checks=checks,
    )


def _from_ini(config: pytest.Config, name: str) -> str | list[str] | None:
    try:
        value = config.getini(f"kbench_{name}")
    except TypeError as error:
        raise UsageError(f'{error}. Write it as text ("3"), or as a list of texts if it repeats.') from error
    return None if value is None else [str(item) for item in value] if isinstance(value, list) else str(value)


def _resolved(name: str, value: str, base: Path) -> str:
    value = value if name == "env" else value.strip()
    looks_like_path = value.startswith((".", "/", "~")) or (
        name == "harness" and "/" in value and "://" not in value
    )
    if name in _PATHS or (name in _NAMES_OR_PATHS and looks_like_path):
        return os.path.abspath(base / os.path.expanduser(value))
    if name == "dataset" and value != "sample" and (base / value).exists():
        return os.path.abspath(base / value)
    return value


def _path(given: Mapping[str, Any], name: str) -> Path | None:
    return Path(given[name]) if name in given else None


def _word(given: Mapping[str, Any], name: str, *words: str) -> Any:
    if name in given and given[name].lower() not in words:
        raise UsageError(f"{flag(name)}: unknown value {given[name]!r}. {choices(given[name], words)}")
    return given[name].lower() if name in given else None


def _number(
    given: Mapping[str, Any], name: str, wanted: str, *, zero: bool = False, most: float = 1e9
) -> float | None:
    if name not in given:
        return None
    try:
        number = float(given[name])
    except ValueError:
        number = math.nan
    if not (0 < number <= most or (zero and number == 0)):
        raise UsageError(f"{flag(name)} takes {wanted}, not {given[name]!r}.")
    return number


def _count(given: Mapping[str, Any], name: str, *, least: int = 1, most: int = 10**9) -> int | None:
    if name in given and not (given[name].isdecimal() and least <= int(given[name]) <= most):
        raise UsageError(f"{flag(name)} takes a whole number from {least} to {most:,}, not {given[name]!r}.")
    return int(given[name]) if name in given else None


def _rate(text: str | None) -> float | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)\s*(?:/\s*(?:(s|sec|second)|m|min|minute))?", text.lower())
    if not match or not float(match[1]):
        raise UsageError(f"--kbench-rate-limit takes calls above 0, such as 600/min or 10/s, not {text!r}.")
    return float(match[1]) / (1 if match[2] else 60)


def _shard(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,6})\s*/\s*(\d{1,6})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"--kbench-shard takes I/N with I from 1 to N, such as 2/4, not {text!r}.")
    return int(match[1]), int(match[2])


def _variable(entry: str) -> tuple[str, str]:
    name, has_value, value = entry.partition("=")
    if not _VARIABLE.fullmatch(name):
        raise UsageError("--kbench-env takes NAME or NAME=VALUE, with a NAME of letters, digits and '_'.")
    if not has_value and name not in os.environ:
        raise UsageError(f"--kbench-env: {name} is not set. Export it, or pass --kbench-env {name}=VALUE.")
    return name, value if has_value else os.environ[name]


def _option(entry: str) -> tuple[str, str]:
    key, has_value, value = entry.partition("=")
    if not has_value or "." not in key:
        raise UsageError(f"--kbench-option takes OWNER.KEY=VALUE, such as tau.split=dev, not {key!r}.")
    return key.strip(), value.strip()
