"""The `--kbench-*` options, parsed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

from pydantic import BaseModel, ConfigDict, ValidationError

from pytest_kbench.records.errors import UsageError, choices, field_problems


class Options(BaseModel):
    """Base of the settings that one owner takes through `--kbench-option OWNER.KEY=VALUE`."""

    model_config = ConfigDict(frozen=True, defer_build=True)


OptionsT = TypeVar("OptionsT", bound=Options)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Given to the factory of every benchmark, harness and sandbox. Paths are absolute."""

    root: Path = field(default_factory=Path.cwd)
    """The user's project: pytest's rootdir."""
    benchmarks: tuple[str, ...] = ()
    dataset: str | None = None
    harnesses: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    providers: tuple[str, ...] = ()
    """Those that the project declares, each as `NAME=URL[,KEY_VARIABLE[,API]]`."""
    base_url: str | None = None
    api_key_env: str | None = None
    config_mode: Literal["inherit", "isolated"] | None = None
    temperature: float | None = None
    sandbox: str = "auto"
    network: Literal["all", "model", "none"] | None = None
    """None leaves it to the task."""
    mounts: tuple[Path, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    instances: tuple[str, ...] = ()
    exclude: Path | None = None
    limit: int | None = None
    sample: int | None = None
    seed: int = 0
    history: tuple[Path, ...] = ()
    attempts: int = 1
    concurrency: int = 1
    shard: tuple[int, int] | None = None
    timeout_s: float | None = None
    timeout_multiplier: float = 1.0
    run_id: str | None = None
    run_dir: Path | None = None
    resume: Path | None = None
    record: Path | None = None
    replay: Path | None = None
    cache: Path | None = None
    rate_limit_per_s: float | None = None
    max_cost_usd: float | None = None
    max_trial_cost_usd: float | None = None
    min_pass_rate: float | None = None
    min_metrics: Mapping[str, float] = field(default_factory=dict)
    max_metrics: Mapping[str, float] = field(default_factory=dict)
    baseline: Path | None = None
    stop_early: bool = False
    sequential: bool = False
    options: Mapping[str, str] = field(default_factory=dict)
    checks: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Check types added through `pytest_kbench_checks`."""

    @property
    def is_gated(self) -> bool:
        return self.min_pass_rate is not None or bool(self.baseline or self.min_metrics or self.max_metrics)

    def options_for(self, owner: str, model: type[OptionsT]) -> OptionsT:
        """The options whose key starts with `owner.`, validated."""
        prefix = f"{owner}."
        given = {key[len(prefix) :]: value for key, value in self.options.items() if key.startswith(prefix)}
        if not given and not any(field.is_required() for field in model.model_fields.values()):
            return cast(OptionsT, model.model_construct())  # saves building the validator
        for key in given.keys() - model.model_fields.keys():
            known = [prefix + name for name in model.model_fields]
            raise UsageError(f"--kbench-option: unknown key {prefix + key!r}. {choices(prefix + key, known)}")
        try:
            return model.model_validate(given)
        except ValidationError as error:
            raise UsageError(f"--kbench-option {prefix}{field_problems(error)}") from error

    def scaled(self, timeout_s: float) -> float:
        """The limit of a phase after `--kbench-timeout-multiplier`."""
        return timeout_s * self.timeout_multiplier


def spelled(name: str, variables: Mapping[str, str]) -> str:
    """A `KBENCH_*` variable's name, or its name in the original kbench or in kensa if only that is set."""
    older = name.replace("KBENCH", "KENSA" if name == "KBENCH_JUDGE_MODEL" else "KODE_BENCH", 1)
    return older if older in variables and name not in variables else name
