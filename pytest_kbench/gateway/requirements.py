"""What a run needs of its providers and of the gateway, checked once before any trial."""

from collections.abc import Sequence

from pytest_kbench.gateway.routes import Routes
from pytest_kbench.providers.access import PROVIDERS, RECORDED_PROVIDERS, missing_key
from pytest_kbench.providers.prices import Prices, unknown_price
from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.harness import HarnessInfo
from pytest_kbench.records.sandbox import Isolation
from pytest_kbench.records.settings import Options, Settings


class _GatewayOptions(Options):
    enabled: bool = True


def gateway_enabled(settings: Settings) -> bool:
    return settings.options_for("gateway", _GatewayOptions).enabled


def calls_from_host(harness: HarnessInfo) -> bool:
    """A harness that is tied to no provider's own program does its calling on the host."""
    return harness.uses_model == "always" and harness.provider is None


def check_requirements(
    settings: Settings, harness: HarnessInfo, model: str | None, isolation: Isolation, helpers: Sequence[str]
) -> None:
    if harness.uses_model == "always" and model is None:
        raise UsageError(f"{harness.name} needs a model: add --kbench-model=PROVIDER/NAME.")
    prices = Prices(settings.options)
    if settings.replay and not (settings.replay / RECORDED_PROVIDERS).is_file():
        raise UsageError(
            f"--kbench-replay: {settings.replay} is no recording. Make one with --kbench-record=DIR."
        )
    routes = Routes(settings, harness, model)
    billed = [(upstream.provider.name, name) for upstream, name in map(routes.helper, helpers)]
    if harness.uses_model != "never":
        _check_agent(settings, harness, model, isolation, routes)
        billed += [(routes.provider, routes.model)] if routes.model else []
    if not gateway_enabled(settings):
        _refuse_gateway_options(settings, "gateway.enabled is false")
    if settings.max_cost_usd or settings.max_trial_cost_usd:
        for provider, name in billed:
            if not prices.knows(provider, name):
                raise UsageError(unknown_price(name))
    if settings.record or settings.replay:
        from pytest_kbench.gateway.replay.masking import own_patterns

        own_patterns(settings.options)
    if settings.record:
        _begin_recording(settings, routes, [provider for provider, _ in billed])


def _check_agent(
    settings: Settings, harness: HarnessInfo, model: str | None, isolation: Isolation, routes: Routes
) -> None:
    provider = PROVIDERS[routes.provider]
    if harness.provider and settings.network == "none":
        raise UsageError(
            f"{harness.name} cannot reach its model with --kbench-network=none. Use model instead."
        )
    if routes.provider not in routes.upstreams and (harness.uses_model == "always" or settings.api_key_env):
        inherits = settings.config_mode == "inherit" or (settings.config_mode is None and isolation == "none")
        if settings.api_key_env or not (harness.own_login and inherits):
            hint = " Or use its own login, with --kbench-config-mode=inherit." if harness.own_login else ""
            raise UsageError(missing_key(provider, model or harness.name, settings) + hint)
    if not routes.upstreams:
        wanted = provider.key_variables[0]
        why = f"no provider has a key, such as {wanted}"
        # The run's cap can still go by the cost that the agent reports.
        _refuse_gateway_options(settings, why, network=harness.uses_model == "always", run_cap=False)
    elif not calls_from_host(harness) and (isolation == "remote" or not gateway_enabled(settings)):
        why = "a cloud sandbox cannot reach it" if isolation == "remote" else "gateway.enabled is false"
        _refuse_gateway_options(settings, why, network=True)
        key = settings.api_key_env or provider.key_variables[0]
        if harness.uses_model == "always" and isolation != "none" and key not in settings.env:
            raise UsageError(
                f"{harness.name} has no gateway, because {why}. To put the real key in its sandbox, add "
                f"--kbench-env {key}."
            )


def _refuse_gateway_options(
    settings: Settings, why: str, *, network: bool = False, run_cap: bool = True
) -> None:
    given = {
        "--kbench-record": settings.record,
        "--kbench-replay": settings.replay,
        "--kbench-max-cost": run_cap and settings.max_cost_usd,
        "--kbench-max-trial-cost": settings.max_trial_cost_usd,
        "--kbench-network=model": network and settings.network == "model",
    }
    if option := next((option for option, value in given.items() if value), None):
        raise UsageError(f"{option} needs the gateway, but {why}.")


def _begin_recording(settings: Settings, routes: Routes, billed: Sequence[str]) -> None:
    assert settings.record
    file = settings.record / RECORDED_PROVIDERS
    try:
        settings.record.mkdir(parents=True, exist_ok=True)
        earlier = file.read_text(encoding="utf-8-sig", errors="replace").split() if file.exists() else []
        names = {*earlier, *routes.upstreams, *billed}
        file.write_text("".join(f"{name}\n" for name in PROVIDERS if name in names), encoding="ascii")
    except OSError as error:
        raise UsageError(f"--kbench-record: cannot write to {settings.record}: {error.strerror}.") from None
