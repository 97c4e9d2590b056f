"""From a provider's name, the flags and the environment to an address and a key."""

import contextlib
import io
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from pytest_kbench.providers.retries import Retries
from pytest_kbench.records.errors import MissingKey, UsageError, choices
from pytest_kbench.records.harness import ModelAccess
from pytest_kbench.records.settings import Settings
from pytest_kbench.system.secrets import without_password

WireName = Literal["chat", "responses", "messages", "gemini"]


@dataclass(frozen=True, slots=True)
class Provider:
    name: str
    prefix: str
    """Of its variables, as in `OPENAI_API_KEY`."""
    wire: WireName
    default_url: str | None = None
    other_key_variables: tuple[str, ...] = ()
    other_url_variables: tuple[str, ...] = ()

    @property
    def key_variables(self) -> tuple[str, ...]:
        return (f"{self.prefix}_API_KEY", *self.other_key_variables)

    @property
    def url_variables(self) -> tuple[str, ...]:
        return (f"{self.prefix}_BASE_URL", *self.other_url_variables)

    def base_url(self, root: str) -> str:
        """A server at `root`, as the provider's SDK takes it: only OpenAI's wants the API version."""
        return f"{root}/v1" if self.wire == "chat" else root

    def variables(self, root: str, key: str) -> dict[str, str]:
        """What points the provider's SDKs and CLIs at a server."""
        return dict.fromkeys(self.key_variables, key) | dict.fromkeys(self.url_variables, self.base_url(root))


PROVIDERS = {
    provider.name: provider
    for provider in (
        Provider("openai", "OPENAI", "chat", "https://api.openai.com", (), ("OPENAI_API_BASE",)),
        Provider("anthropic", "ANTHROPIC", "messages", "https://api.anthropic.com"),
        Provider(
            "gemini",
            "GEMINI",
            "gemini",
            "https://generativelanguage.googleapis.com",
            ("GOOGLE_API_KEY",),
            ("GOOGLE_GEMINI_BASE_URL",),
        ),
        Provider("glm", "OPENAI", "chat", None, (), ("OPENAI_API_BASE",)),
        Provider("minimax", "MINIMAX", "chat"),
    )
}


def split_model(text: str, default_provider: str | None = None) -> tuple[str, str]:
    """`provider/name` in its two parts. With a default, the name may come alone."""
    provider, slash, name = (part.strip() for part in text.partition("/"))
    if provider.lower() in PROVIDERS and name:
        return provider.lower(), name
    if default_provider and provider and (name or not slash):
        return default_provider, text.strip()
    if not (provider and name):
        raise UsageError(f"the model {text!r} must be PROVIDER/NAME, with one of {', '.join(PROVIDERS)}.")
    raise UsageError(
        f"the model {text!r} has an unknown provider. {choices(provider, PROVIDERS)} For another server that "
        "speaks OpenAI's API, use openai/NAME with --kbench-base-url=URL."
    )


RECORDED_PROVIDERS = "providers.txt"
"""In a recording's folder: those that had a key, so that a replay picks the same default models."""

_VERSION = re.compile(r"/v\d+\w*(?:/|$)")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


@dataclass(frozen=True, slots=True, kw_only=True)
class Upstream:
    """A provider's real address, and all that a call to it needs."""

    provider: Provider
    base_url: str
    api_key: str = field(repr=False)
    wire: WireName
    """The one that our own client speaks to it."""
    gemini_version: str = "v1beta"
    unversioned_url: str | None = field(default=None, repr=False)
    """The address as the user gave it, if that names no version of the API."""
    proxy: str | None = field(default=None, repr=False)
    extra_headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    retries: Retries = field(default_factory=Retries)

    def direct(self, name: str) -> "UpstreamAccess":
        return UpstreamAccess(
            provider=self.provider.name,
            name=name,
            base_url=self.base_url,
            api_key=self.api_key,
            via_gateway=False,
            upstream=self,
        )

    def path_below_base(self, path: str) -> str:
        """An agent's path as `base_url` takes it. Clients differ on whether a base URL holds the version."""
        versions = re.match(r"(?:/v1(?:beta|alpha)?(?=/))*", path)
        assert versions
        rest = path[versions.end() :]
        if self.provider.wire == "chat" or rest.startswith(("/api/", "/upload/")):
            return rest
        usual = self.gemini_version if self.provider.wire == "gemini" else "v1"
        return f"/{versions[0].rpartition('/')[2] or usual}{rest}"

    def urls(self, target: str) -> list[str]:
        """Where to send a request, and where else if that is not found: a server need not have a version."""
        url, given = self.base_url + target, self.unversioned_url
        if given and (version := re.match(r"/v1(?:beta)?(?=/)", url.removeprefix(given))):
            return [url, given + url.removeprefix(given)[version.end() :]]
        return [url]

    def headers(self) -> dict[str, str]:
        """The key, where the provider wants it, and the user's own headers."""
        name = {"messages": "x-api-key", "gemini": "x-goog-api-key"}.get(self.wire, "authorization")
        value = f"Bearer {self.api_key}" if name == "authorization" else self.api_key
        return {name: value, **self.extra_headers}


@dataclass(frozen=True, slots=True, kw_only=True)
class UpstreamAccess(ModelAccess):
    """A `ModelAccess` that also carries the user's settings for the provider, for our own client."""

    upstream: Upstream = field(repr=False)


def provider_variables(settings: Settings, here: Path | None = None) -> Mapping[str, str]:
    """`--kbench-env` over the environment over the `.env` nearest to `here`. A blank value is unset."""
    sources = (dotenv_variables(settings, here), os.environ, settings.env)
    return {name: text for source in sources for name, value in source.items() if (text := value.strip())}


def dotenv_variables(settings: Settings, here: Path | None = None) -> dict[str, str]:
    """Of the `.env` nearest to `here`."""
    here = here or Path.cwd()
    start = here if here.is_relative_to(settings.root) else settings.root
    file = next(filter(os.path.isfile, (folder / ".env" for folder in (start, *start.parents))), None)
    if file is None:
        return {}
    from dotenv import dotenv_values

    try:
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise UsageError(f"cannot read {file}: {why}.") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UsageError(
            f"{file}:{line}: a variable cannot hold a NUL character. Save the file as UTF-8 text."
        )
    return {name: value for name, value in dotenv_values(stream=io.StringIO(text)).items() if value}


def configured_providers(settings: Settings, variables: Mapping[str, str] | None = None) -> list[str]:
    """Those that have a key. In a replay, those that had one when it was recorded."""
    if settings.replay:
        with contextlib.suppress(OSError, UnicodeDecodeError):
            names = (settings.replay / RECORDED_PROVIDERS).read_text(encoding="utf-8-sig").split()
            return [name for name in PROVIDERS if name in names]
    return with_keys(provider_variables(settings) if variables is None else variables)


def with_keys(variables: Mapping[str, str]) -> list[str]:
    # glm shares OpenAI's variables, so only a model's name can ask for it.
    return [
        name
        for name, provider in PROVIDERS.items()
        if name != "glm" and any(variable in variables for variable in provider.key_variables)
    ]


def direct_access(model: str, settings: Settings, *, flags: bool = True) -> ModelAccess:
    """`provider/name` with no gateway. Without `flags`, the agent's base URL and key variable do not apply."""
    name, model_name = split_model(model)
    flagged = settings if flags else None
    upstream = find_upstream(PROVIDERS[name], provider_variables(settings), flagged)
    if upstream is None:
        raise MissingKey(missing_key(PROVIDERS[name], model, flagged))
    return upstream.direct(model_name)


def missing_key(provider: Provider, model: str, flags: Settings | None) -> str:
    if flags and flags.api_key_env:
        return f"--kbench-api-key-env: {flags.api_key_env} is not set, so {model} has no key."
    return f"{model} has no key: set {provider.key_variables[0]}, in the environment or the project's .env."


def find_upstream(
    provider: Provider, variables: Mapping[str, str], flags: Settings | None
) -> Upstream | None:
    """None if the provider has no key. `flags` wins over the variables."""
    names = (flags.api_key_env,) if flags and flags.api_key_env else provider.key_variables
    key_name = next((name for name in names if name in variables), None)
    if key_name is None:
        return None
    if not re.fullmatch(r"[ -~]+", variables[key_name]):
        raise UsageError(f"{key_name} holds a line break or a character that no key has. Copy the key again.")
    urls = {name: variables.get(name) for name in provider.url_variables}
    urls = {"--kbench-base-url": flags.base_url if flags else None, **urls, "default": provider.default_url}
    source = next((name for name, url in urls.items() if url), None)
    if source is None:
        raise UsageError(
            f"{provider.name} has no default address: set {provider.url_variables[0]}, or --kbench-base-url=URL."
        )
    url = _checked_url(urls[source] or "", source).rstrip("/")
    return Upstream(
        provider=provider,
        base_url=_as_sdk_takes_it(provider, url),
        api_key=variables[key_name],
        wire=client_wire(provider, variables),
        gemini_version="v1" if url.endswith("/v1") else "v1beta",
        unversioned_url=None if source == "default" or _VERSION.search(urlsplit(url).path) else url,
        proxy=_proxy(provider, url, variables),
        extra_headers=_extra_headers(f"{provider.prefix}_EXTRA_HEADERS", variables),
        extra_body=_json_object(f"{provider.prefix}_EXTRA_BODY", variables),
        retries=Retries.from_variables(variables),
    )


def client_wire(provider: Provider, variables: Mapping[str, str]) -> WireName:
    if provider.name == "openai" and variables.get("OPENAI_API", "").lower() == "responses":
        return "responses"
    return provider.wire


def _checked_url(url: str, source: str, schemes: tuple[str, ...] = ("http", "https")) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        plain = not re.search(r"[\s?#]", url) and url.isprintable()
        if plain and parts.scheme in schemes and parts.hostname and parts.port != 0:
            return url
    shown = without_password(url).partition("?")[0]
    raise UsageError(f"{source} takes an address such as https://host/path, with no query, not {shown!r}.")


def _as_sdk_takes_it(provider: Provider, url: str) -> str:
    if provider.wire != "chat":
        return re.sub(r"/v1(?:beta)?$", "", url)
    return url if _VERSION.search(urlsplit(url).path) else provider.base_url(url)


def _proxy(provider: Provider, url: str, variables: Mapping[str, str]) -> str | None:
    parts = urlsplit(url)
    own, usual = f"{provider.prefix}_PROXY_URL", f"{parts.scheme}_proxy"
    source = next((n for n in (own, usual, usual.upper(), "all_proxy", "ALL_PROXY") if n in variables), None)
    if source is None:
        return None
    if source != own and (exempt := variables.get("no_proxy") or variables.get("NO_PROXY")):
        import urllib.request

        if urllib.request.proxy_bypass_environment(parts.netloc, {"no": exempt}):  # type: ignore[attr-defined]
            return None
    proxy = variables[source] if "://" in variables[source] else f"http://{variables[source]}"
    if proxy.startswith("socks"):
        from importlib.util import find_spec

        if not find_spec("socksio"):
            raise UsageError(f"{source} is a SOCKS proxy, which needs: pip install 'httpx[socks]'.")
    return _checked_url(proxy, source, ("http", "https", "socks5", "socks5h"))


def _json_object(name: str, variables: Mapping[str, str]) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(variables.get(name, "{}")), dict):
            return value
    raise UsageError(f'{name} must be a JSON object, such as {{"name": "value"}}.')


def _extra_headers(name: str, variables: Mapping[str, str]) -> dict[str, str]:
    headers = {header.lower(): str(value).strip() for header, value in _json_object(name, variables).items()}
    for header, value in headers.items():
        if not (_HEADER_NAME.fullmatch(header) and value.isascii() and value.isprintable()):
            raise UsageError(f"{name}: {header!r} needs a plain name, and one line of ASCII as its value.")
    return headers
