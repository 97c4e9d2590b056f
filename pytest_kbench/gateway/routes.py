"""Which providers a trial may call, where each really is, and what a run needs of them before it starts."""

import contextlib
import errno
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import Field

from pytest_kbench.providers.access import (
    AZURE_VERSION_VARIABLES,
    OWNER_OF_WIRE,
    PROVIDERS,
    RECORDED_PROVIDERS,
    Provider,
    Upstream,
    client_wire,
    configured_providers,
    find_upstream,
    known_providers,
    missing_key,
    provider_variables,
    split_model,
    with_keys,
)
from pytest_kbench.providers.prices import Prices, unknown_price
from pytest_kbench.records.errors import MissingKey, UsageError
from pytest_kbench.records.harness import HarnessInfo
from pytest_kbench.records.sandbox import Isolation
from pytest_kbench.records.settings import Options, Settings

_OTHER_LOGINS = {"anthropic": "ANTHROPIC_AUTH_TOKEN", "azure": "AZURE_OPENAI_AD_TOKEN"}


class Routes:
    """The providers as they are configured now. Bad settings are a `UsageError`."""

    def __init__(
        self, settings: Settings, harness: HarnessInfo, model: str | None, here: Path | None = None
    ) -> None:
        self._settings = settings
        self.variables = provider_variables(settings, here)
        self.known = known_providers(settings)
        self._configured = configured_providers(settings, self.variables)
        self.provider, self.model = self._agents_model(harness, model)
        """The provider that the flags are meant for, and the model's name there if one was given."""
        self.upstreams: dict[str, Upstream] = {}
        """Those with a key, for the agent. In a replay, none needs one."""
        self.warning: str | None = None
        if harness.uses_model == "never":
            return
        own = self.known[self.provider]
        others = {*with_keys(settings, self.variables), *self._configured}
        for name, provider in self.known.items():
            addressed = provider.default_url or provider.url_variables[0] in self.variables or settings.replay
            if provider is own:
                wanted = bool(self.model or name in others or settings.api_key_env)
            else:
                wanted = bool(name in others and addressed and provider.prefix != own.prefix)
            if wanted and (upstream := self._find(provider, flags=provider is own)):
                self.upstreams[name] = upstream
        if model and harness.uses_model != "always":
            if self.model and self.provider not in self.upstreams:
                self.warning = f"{missing_key(own, model, settings)} Its calls are not traced."
            elif "/" in model and not self.upstreams:
                self.warning = (
                    f"{model} names no provider that we know, so the agent gets no key and its calls are not "
                    "traced. Declare one with --kbench-provider=NAME=URL."
                )

    def helper(self, model: str) -> tuple[Upstream, str]:
        """A judge's or simulator's provider, and its model's name there."""
        provider, model_name = split_model(model, self.known)
        # With a key of its own beside the agent's, it is another account, and maybe another server.
        apart = self._settings.api_key_env and any(key in self.variables for key in provider.key_variables)
        flags = provider.name == self.provider and not apart
        if upstream := self._find(provider, flags=flags):
            return upstream, model_name
        missing = missing_key(provider, model, self._settings if flags else None)
        raise MissingKey(
            f"{missing} For a judge, --kbench-option judge.model=PROVIDER/NAME names another model, and for "
            "a simulated user, simulator.model does."
        )

    def overrides(self, root: str | None, token: str) -> dict[str, str]:
        """The variables that put `token` in place of every key, and `root` in place of every address."""
        variables: dict[str, str] = {}
        for name, upstream in self.upstreams.items():
            provider = upstream.provider
            for listener in (provider, *self._stands_in_for(provider)):
                variables |= dict.fromkeys(listener.key_variables, token)
                if root:
                    variables |= listener.variables(provider.at_gateway(root, token), token)
            # An SDK would send this login in place of the key.
            if (login := _OTHER_LOGINS.get(name, "")) in self.variables:
                variables[login] = token
            if name == "azure":
                variables |= {
                    key: self.variables[key] for key in AZURE_VERSION_VARIABLES if key in self.variables
                }
        if self._settings.api_key_env and self.provider in self.upstreams:
            variables[self._settings.api_key_env] = token
        if root and any(name.upper() in ("HTTP_PROXY", "ALL_PROXY") for name in self.variables):
            exempt = self.variables.get("no_proxy") or self.variables.get("NO_PROXY")
            host = root.removeprefix("http://").rpartition(":")[0]
            if exempt != "*":
                variables |= dict.fromkeys(("NO_PROXY", "no_proxy"), f"{exempt},{host}" if exempt else host)
        return variables

    def other_keys(self, names: Iterable[str]) -> list[str]:
        """Those of these variables that hold a key which no token stands in for."""
        ours = self.overrides(None, "")
        return sorted(
            name for name in names if name not in ours and re.search(r"(?<!GPG)_(?:API)?KEY$", name)
        )

    def addresses_of(self, upstream: Upstream) -> set[str]:
        """Each base URL that a client with the user's own settings may have for this provider."""
        provider = upstream.provider
        flag = self._settings.base_url if provider.name == self.provider else None
        own = map(self.variables.get, provider.url_variables)
        return set(filter(None, (upstream.base_url, flag, provider.stand_in_root, *own)))

    def real_addresses(self) -> set[tuple[str, int]]:
        """Each host and port by which a client with the user's own settings would reach a provider."""
        urls = [self._settings.base_url]
        urls += (
            self.variables.get(name) for name in ("HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy")
        )
        for provider in self.known.values():
            urls += (provider.default_url, *map(self.variables.get, provider.url_variables))
        addresses = set()
        for url in filter(None, urls):
            with contextlib.suppress(ValueError):
                parts = urlsplit(url if "://" in url else f"http://{url}")
                addresses.add((parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)))
        return addresses

    def _stands_in_for(self, provider: Provider) -> list[Provider]:
        """The model's provider also gets the variables of its wire's own SDK, if they are free."""
        owner = OWNER_OF_WIRE[provider.wire]
        # Azure's Node client takes OPENAI_BASE_URL for its own.
        is_free = owner not in self._configured and provider.name not in (owner, "azure")
        return [PROVIDERS[owner]] if is_free and self.model and provider.name == self.provider else []

    def _find(self, provider: Provider, *, flags: bool) -> Upstream | None:
        if self._settings.replay:
            wire = client_wire(provider, self.variables)
            return Upstream(provider=provider, base_url="", api_key="", wire=wire)
        return find_upstream(provider, self.variables, self._settings if flags else None)

    def _agents_model(self, harness: HarnessInfo, model: str | None) -> tuple[str, str | None]:
        if model and harness.provider:
            return self._for_one_wire(harness, harness.provider, model)
        if model and (harness.uses_model == "always" or model.partition("/")[0].lower() in self.known):
            provider, name = split_model(model, self.known)
            return provider.name, name
        # The agent picks its own model, or has names of its own.
        keyed = self._configured
        return harness.provider or (keyed[0] if len(keyed) == 1 else "openai"), None

    def _for_one_wire(self, harness: HarnessInfo, spoken: str, model: str) -> tuple[str, str]:
        provider, name = split_model(model, self.known, spoken)
        if provider.wire == PROVIDERS[spoken].wire:
            return provider.name, name
        moved = any(variable in self.variables for variable in PROVIDERS[spoken].url_variables)
        if not (moved or self._settings.base_url or self._settings.replay):
            raise UsageError(
                f"{harness.name} speaks only {spoken}'s API, so it cannot call {model}. Use {spoken}/NAME, or "
                "give --kbench-base-url=URL of a server that offers the model in that API."
            )
        return spoken, name


def secrets_of(upstream: Upstream) -> list[str]:
    """What must never be stored or shown."""
    headers = [
        value.split(" ")[-1]
        for name, value in upstream.extra_headers.items()
        if any(word in name for word in ("auth", "key", "token", "secret", "cookie"))
    ]
    passwords = [urlsplit(url).password for url in (upstream.base_url, upstream.proxy or "")]
    return list(filter(None, (upstream.api_key, *headers, *passwords)))


class _GatewayOptions(Options):
    enabled: bool = True
    max_wait: float | None = Field(None, ge=0, allow_inf_nan=False)
    """Seconds for which the agent's clock may stop in one task or step."""


def longest_wait_s(settings: Settings) -> float | None:
    return settings.options_for("gateway", _GatewayOptions).max_wait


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
    if settings.record or settings.replay or settings.cache:
        from pytest_kbench.gateway.replay.masking import own_patterns

        own_patterns(settings.options)
    if folder := settings.record or settings.cache:
        option = "--kbench-record" if settings.record else "--kbench-cache"
        _begin_recording(option, folder, {*routes.upstreams, *(provider for provider, _ in billed)})


def _check_agent(
    settings: Settings, harness: HarnessInfo, model: str | None, isolation: Isolation, routes: Routes
) -> None:
    provider = routes.known[routes.provider]
    if harness.provider and settings.network == "none":
        raise UsageError(
            f"{harness.name} cannot reach its model with --kbench-network=none. Use model instead."
        )
    if routes.provider not in routes.upstreams and (harness.uses_model == "always" or settings.api_key_env):
        inherits = settings.config_mode == "inherit" or (settings.config_mode is None and isolation == "none")
        if settings.api_key_env or not (harness.own_login and inherits):
            hint = " Or use its own login, with --kbench-config-mode=inherit." if harness.own_login else ""
            raise MissingKey(missing_key(provider, model or harness.name, settings) + hint)
    if not routes.upstreams:
        wanted = provider.key_variables[0]
        why = f"no provider has a key, such as {wanted}"
        # The run's cap can still go by the cost that the agent reports.
        _refuse_gateway_options(settings, why, network=harness.uses_model == "always", run_cap=False)
    elif not calls_from_host(harness) and (isolation == "remote" or not gateway_enabled(settings)):
        why = "a cloud sandbox cannot reach it" if isolation == "remote" else "gateway.enabled is false"
        _refuse_gateway_options(settings, why, network=True)
        key = settings.api_key_env or provider.key_variables[0]
        if (
            provider.needs_key
            and harness.uses_model == "always"
            and isolation != "none"
            and key not in settings.env
        ):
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
        "--kbench-cache": settings.cache,
        "--kbench-rate-limit": settings.rate_limit_per_s,
        "--kbench-max-cost": run_cap and settings.max_cost_usd,
        "--kbench-max-trial-cost": settings.max_trial_cost_usd,
        "--kbench-network=model": network and settings.network == "model",
    }
    if option := next((option for option, value in given.items() if value), None):
        raise UsageError(f"{option} needs the gateway, but {why}.")


def _begin_recording(option: str, folder: Path, providers: set[str]) -> None:
    file = folder / RECORDED_PROVIDERS
    try:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = file.read_text(encoding="utf-8-sig", errors="replace").split() if file.exists() else None
        if earlier is None or not providers.issubset(earlier):
            names = providers.union(earlier or ())
            file.write_text("".join(f"{name}\n" for name in sorted(names)), encoding="utf-8")
        if not os.access(folder, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        raise UsageError(f"{option}: cannot write to {folder}: {error.strerror}.") from None


def refuse_damaged_cache(folder: Path) -> None:
    """A trial would pay for its calls again, and then write over what could still be mended."""
    from pytest_kbench.gateway.replay.recording import read_recording

    for file in sorted(folder.glob("*/*/**/*.json")):
        try:
            read_recording(file)
        except UsageError as error:
            raise UsageError(f"--kbench-cache: {error} A cache needs a folder of its own.") from None
