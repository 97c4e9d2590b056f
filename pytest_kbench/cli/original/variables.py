"""The environment variables that steer `kbench benchmark run`. A blank one counts as unset."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

import pytest

from pytest_kbench.engine.state import PLANNED
from pytest_kbench.records.errors import UsageError

OFFICIAL = {"swe": "swebench-verified", "tb2": "terminal-bench@2.0", "tau": "retail", "sae": "kaggle"}
_EXAM_SETTINGS = (
    *("api_base", "agent_id_file", "api_key_file", "register_if_missing", "timeout_ms", "poll_interval_ms"),
    *("agent_name", "agent_description", "agent_version", "agent_type"),
)
_PINNED = "the official datasets are pinned; HARBOR_DIR names another registry"
_ERRORS_ONLY = "HARBOR_MAX_RETRIES repeats every trial that ended in an error, and no other"
_OWN_CHECKOUT = "tau-bench comes from your own install, or from TAU_DIR"
_HARBOR_UNUSED = {
    "HARBOR_REF": _PINNED,
    "HARBOR_RETRY_INCLUDE": _ERRORS_ONLY,
    "HARBOR_RETRY_EXCLUDE": _ERRORS_ONLY,
    "AGENT_NODE_VERSION": "a sandbox gets this machine's Node, or a cached one",
}
_UNUSED = {
    "swe": _HARBOR_UNUSED,
    "tb2": _HARBOR_UNUSED,
    "tau": {
        "TAU_REF": _OWN_CHECKOUT,
        "TAU_GIT_URL": _OWN_CHECKOUT,
        "TAU_SHUFFLE": "the order of tasks changes no result",
        "TAU_SEED": "it only ordered the tasks",
    },
}


@dataclass
class Variables:
    options: dict[str, object] = field(default_factory=dict)
    owner_options: list[str] = field(default_factory=list)
    """For `--kbench-option`."""
    pytest_args: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    retries: int = 0


def read_variables(benchmark: str, given: Mapping[str, str]) -> Variables:
    """`given` is the environment. For sae it holds the flags, with `--sae-api-base` as `SAE_API_BASE`."""
    if benchmark == "sae":
        return _sae(given)
    return _tau(given) if benchmark == "tau" else _harbor(benchmark, given)


def unused_variables(benchmark: str, given: Mapping[str, str]) -> list[str]:
    """A note for each variable that is set and has no effect here."""
    return [
        f"note: {name} is not used: {why}."
        for name, why in _UNUSED.get(benchmark, {}).items()
        if _text(given, name)
    ]


def _harbor(benchmark: str, given: Mapping[str, str]) -> Variables:
    names = [name.strip() for name in _text(given, "TASK_NAMES").split(",") if name.strip()]
    options: dict[str, object] = {
        "instance": names,
        "limit": None if names else _whole(given, "N_TASKS", 0) or None,
        "attempts": _whole(given, "N_ATTEMPTS", 1),
        "timeout_multiplier": _number(given, "TIMEOUT_MULTIPLIER"),
    }
    checkout = _absolute(_text(given, "HARBOR_DIR"))
    return Variables(
        options,
        owner_options=[f"{benchmark}.registry={checkout}/registry.json"]
        if checkout and benchmark in OFFICIAL
        else [],
        pytest_args=_workers(given, "N_CONCURRENT"),
        retries=_whole(given, "HARBOR_MAX_RETRIES", 0) or 0,
    )


def _tau(given: Mapping[str, str]) -> Variables:
    ids = _text(given, "TAU_TASK_IDS").replace(",", " ").split()
    variables = Variables(
        {
            "dataset": _text(given, "TAU_ENV").lower(),
            "instance": ids,
            "attempts": _whole(given, "TAU_NUM_TRIALS", 1),
            "temperature": _number(given, "TAU_TEMPERATURE") or 0,
        },
        pytest_args=_workers(given, "TAU_MAX_CONCURRENCY"),
    )
    start, end = _whole(given, "TAU_START_INDEX", 0), _whole(given, "TAU_END_INDEX", -1)
    if not ids and (start or end not in (None, -1)):
        positions = f"{start or 0}:{'' if end in (None, -1) else end}"
        variables.pytest_args += [
            "-p",
            __name__,
            f"--instance-range={positions}",
        ]
    provider, model = _text(given, "TAU_USER_MODEL_PROVIDER").lower(), _text(given, "TAU_USER_MODEL")
    if provider or (model and "/" not in model):
        provider = provider or "openai"
        model = f"{provider}/{(model or 'gpt-4o').removeprefix(f'{provider}/')}"
    settings = {
        "split": _text(given, "TAU_TASK_SPLIT").lower(),
        "user_model": model,
        "user_strategy": _text(given, "TAU_USER_STRATEGY").lower(),
        "checkout": _absolute(_text(given, "TAU_DIR")),
    }
    variables.owner_options = [f"tau.{key}={value}" for key, value in settings.items() if value]
    first_s, longest_s = _number(given, "TAU_RETRY_INITIAL_DELAY"), _number(given, "TAU_RETRY_MAX_DELAY")
    retry = {
        "MAX_ATTEMPTS": _whole(given, "TAU_RETRY_ATTEMPTS", 1),
        "INITIAL_DELAY_MS": None if first_s is None else round(first_s * 1000),
        "MAX_DELAY_MS": None if longest_s is None else round(longest_s * 1000),
        "BACKOFF_MULTIPLIER": _number(given, "TAU_RETRY_BACKOFF"),
    }
    variables.environment = {f"KODE_BENCH_RETRY_{k}": str(v) for k, v in retry.items() if v is not None}
    return variables


def _sae(given: Mapping[str, str]) -> Variables:
    exam = {key: text for key in _EXAM_SETTINGS if (text := _text(given, f"SAE_{key.upper()}"))}
    if "register_if_missing" in exam:  # a typo must not make a public profile
        agreed = exam["register_if_missing"].lower() in ("1", "true", "yes", "on")
        exam["register_if_missing"] = str(agreed).lower()
    for key in exam.keys() & {"agent_id_file", "api_key_file"}:
        exam[key] = _absolute(exam[key])
    return Variables(owner_options=[f"sae.{key}={value}" for key, value in exam.items()])


def _absolute(path: str) -> str:
    return path and os.path.abspath(os.path.expanduser(path))


def _workers(given: Mapping[str, str], name: str) -> list[str]:
    count = _whole(given, name, 1) or 1
    return [f"--numprocesses={count}"] if count > 1 else []


def _text(given: Mapping[str, str], name: str) -> str:
    return given.get(name, "").strip()


def _whole(given: Mapping[str, str], name: str, least: int) -> int | None:
    if not (text := _text(given, name)):
        return None
    if not text.removeprefix("-").isdecimal() or len(text) > 9 or int(text) < least:
        raise UsageError(f"the variable {name} must be a whole number from {least}, not {text!r}.")
    return int(text)


def _number(given: Mapping[str, str], name: str) -> float | None:
    if not (text := _text(given, name)):
        return None
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number < 10**9:
        raise UsageError(f"the variable {name} must be a number from 0, such as 1.5, not {text!r}.")
    return number


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--instance-range", metavar="START:END", default=":", help="as a Python slice")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    start, end = (int(part) if part else None for part in config.option.instance_range.split(":"))
    ids = {item: item.stash[PLANNED].instance.id for item in items if PLANNED in item.stash}
    kept = set(list(dict.fromkeys(ids.values()))[start:end])
    dropped = {item: id for item, id in ids.items() if id not in kept}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
