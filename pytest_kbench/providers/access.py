"""From a provider's name, the flags and the environment to an address and a key."""

import contextlib
import io
import json
import os
import re
from collections.abc import Callable, Mapping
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
    """Of its variables, as in `OPENAI_PROXY_URL`."""
    wire: WireName
    default_url: str | None
    key_variables: tuple[str, ...]
    url_variables: tuple[str, ...]
    root_variables: tuple[str, ...] = ()
    """Those of `url_variables` to which clients add the whole path."""
    needs_key: bool = True
    address_in_code: bool = False
    """Agents often have its address in their code, where the gateway's token would be a wrong key. So they get
    that only if the model or an address variable asks for this provider."""
    beside_v1: str | None = None
    """The requests, as a pattern, of an API of its own that lies beside the one under `/v1`."""

    def base_url(self, root: str) -> str:
        """A server at `root`, as the SDK of its wire takes it: only OpenAI's wants the API version."""
        if self.wire != "chat":
            return root
        return f"{root}/openai/v1" if self.name == "azure" else f"{root}/v1"

    def variables(self, root: str, key: str) -> dict[str, str]:
        """What points the provider's SDKs and CLIs at a server."""
        urls = {
            name: root if name in self.root_variables else self.base_url(root) for name in self.url_variables
        }
        return dict.fromkeys(self.key_variables, key) | urls

    @property
    def stand_in_root(self) -> str:
        """Where a client that is made for a replay believes it to be."""
        return (self.default_url or f"https://{self.name}.invalid").removesuffix("/v1")

    def at_gateway(self, origin: str, token: str) -> str:
        """Its root there. Clients of a server that takes no key send none, so the address holds the token."""
        return f"{origin}/{self.name}" if self.needs_key else f"{origin}/{self.name}.{token}"


_OPENAI_URLS = ("OPENAI_BASE_URL", "OPENAI_API_BASE")
PROVIDERS = {
    provider.name: provider
    for provider in (
        Provider("openai", "OPENAI", "chat", "https://api.openai.com", ("OPENAI_API_KEY",), _OPENAI_URLS),
        Provider(
            "anthropic",
            "ANTHROPIC",
            "messages",
            "https://api.anthropic.com",
            ("ANTHROPIC_API_KEY",),
            ("ANTHROPIC_BASE_URL",),
        ),
        Provider(
            "gemini",
            "GEMINI",
            "gemini",
            "https://generativelanguage.googleapis.com",
            ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
            ("GEMINI_BASE_URL", "GOOGLE_GEMINI_BASE_URL"),
        ),
        Provider("glm", "OPENAI", "chat", None, ("OPENAI_API_KEY",), _OPENAI_URLS),
        Provider("minimax", "MINIMAX", "chat", None, ("MINIMAX_API_KEY",), ("MINIMAX_BASE_URL",)),
        Provider(
            "azure",
            "AZURE_OPENAI",
            "chat",
            None,
            ("AZURE_OPENAI_API_KEY", "AZURE_API_KEY"),
            ("AZURE_OPENAI_ENDPOINT", "AZURE_API_BASE"),
            root_variables=("AZURE_OPENAI_ENDPOINT", "AZURE_API_BASE"),
            address_in_code=True,
            beside_v1=r"/deployments/|.*[?&]api-version=\d",
        ),
        Provider(
            "openrouter",
            "OPENROUTER",
            "chat",
            "https://openrouter.ai/api/v1",
            ("OPENROUTER_API_KEY",),
            ("OPENROUTER_BASE_URL", "OPENROUTER_API_BASE"),
            address_in_code=True,
        ),
        Provider(
            "ollama",
            "OLLAMA",
            "chat",
            "http://127.0.0.1:11434",
            ("OLLAMA_API_KEY",),
            ("OLLAMA_BASE_URL", "OLLAMA_API_BASE", "OLLAMA_HOST"),
            root_variables=("OLLAMA_API_BASE", "OLLAMA_HOST"),
            needs_key=False,
            address_in_code=True,
            beside_v1="/api/",
        ),
    )
}
OWNER_OF_WIRE = {"chat": "openai", "messages": "anthropic", "gemini": "gemini"}
AZURE_VERSION_VARIABLES = ("OPENAI_API_VERSION", "AZURE_OPENAI_API_VERSION", "AZURE_API_VERSION")


def known_providers(settings: Settings) -> dict[str, Provider]:
    """Ours, and those of `--kbench-provider`."""
    providers = dict(PROVIDERS)
    for provider in map(_declared, settings.providers):
        if providers.setdefault(provider.name, provider) is not provider:
            raise UsageError(
                f"--kbench-provider: there is a provider {provider.name} already. Choose another name, or move "
                f"that one with {providers[provider.name].url_variables[0]}."
            )
    return providers


def _declared(text: str) -> Provider:
    name, _, value = (part.strip() for part in text.partition("="))
    url, key, api, rest = (part.strip() for part in f"{value},,,".split(",", 3))
    if not (re.fullmatch(r"[a-zA-Z][\w-]*", name, re.ASCII) and url) or rest.strip(","):
        raise UsageError(
            "--kbench-provider takes NAME=URL[,KEY_VARIABLE[,API]], such as groq=https://api.groq.com/openai/v1."
        )
    source, prefix = f"--kbench-provider {name}", name.upper().replace("-", "_")
    if urlsplit(_checked_url(url, source)).password:
        raise UsageError(
            f"{source}: runs store this address, so give one with a password in {prefix}_BASE_URL."
        )
    needs_key, key = key.lower() != "none", f"{prefix}_API_KEY" if key.lower() in ("", "none") else key
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", key):
        raise UsageError(
            f"{source}: after the address comes the name of a variable in capitals, or none. Not the key."
        )
    if (api := api.lower() or "openai") not in OWNER_OF_WIRE.values():
        raise UsageError(f"{source}: unknown API {api!r}. {choices(api, OWNER_OF_WIRE.values())}")
    urls = (f"{prefix}_BASE_URL", f"{prefix}_API_BASE")
    return Provider(name.lower(), prefix, PROVIDERS[api].wire, url, (key,), urls, needs_key=needs_key)


def split_model(
    text: str, providers: Mapping[str, Provider], default: str | None = None
) -> tuple[Provider, str]:
    """`provider/name` in its two parts. With a default, the name may come alone."""
    provider, slash, name = (part.strip() for part in text.partition("/"))
    if provider.lower() in providers and name:
        return providers[provider.lower()], name
    if default and provider and (name or not slash):
        return providers[default], text.strip()
    if not (provider and name):
        raise UsageError(f"the model {text!r} must be PROVIDER/NAME, with one of {', '.join(providers)}.")
    raise UsageError(
        f"the model {text!r} has an unknown provider. {choices(provider, providers)} For another server that "
        "speaks OpenAI's API, use openai/NAME with --kbench-base-url=URL, or declare it with --kbench-provider."
    )


RECORDED_PROVIDERS = "providers.txt"
"""In a recording's folder: those that had a key, so that a replay picks the same default models."""

STAND_IN_KEY = "sk-kbench-replay"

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
    azure_version: str | None = None
    """With a date, our own client uses deployment URLs in place of the v1 API."""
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
            api_key=self.api_key or "none",  # SDKs refuse an empty one
            via_gateway=False,
            upstream=self,
        )

    def path_below_base(self, path: str) -> str:
        """An agent's path as `base_url` takes it. Clients differ on whether a base URL holds the version."""
        if self.provider.name == "azure":
            return re.sub(r"^(?:/(?:openai|v1)(?=/))*", "", path)
        versions = re.match(r"(?:/v1(?:beta|alpha)?(?=/))*", path)
        assert versions
        rest = path[versions.end() :]
        if self.provider.wire == "chat" or rest.startswith(("/api/", "/upload/")):
            return rest
        usual = self.gemini_version if self.provider.wire == "gemini" else "v1"
        return f"/{versions[0].rpartition('/')[2] or usual}{rest}"

    def urls(self, target: str) -> list[str]:
        """Where to send a request, and where else if that is not found: a server need not have a version."""
        if self.provider.beside_v1 and re.match(self.provider.beside_v1, target):
            return [self.base_url.removesuffix("/v1") + target]
        url, given = self.base_url + target, self.unversioned_url
        if given and (version := re.match(r"/v1(?:beta)?(?=/)", url.removeprefix(given))):
            return [url, given + url.removeprefix(given)[version.end() :]]
        return [url]

    def headers(self) -> dict[str, str]:
        """The key, where the provider wants it, and the user's own headers."""
        name = {"messages": "x-api-key", "gemini": "x-goog-api-key"}.get(self.wire, "authorization")
        name = "api-key" if self.provider.name == "azure" else name
        value = f"Bearer {self.api_key}" if name == "authorization" else self.api_key
        return {**({name: value} if self.api_key else {}), **self.extra_headers}


@dataclass(frozen=True, slots=True, kw_only=True)
class UpstreamAccess(ModelAccess):
    """A `ModelAccess` that also carries the user's settings for the provider, for our own client."""

    upstream: Upstream = field(repr=False)
    replays_first_revision: bool = False
    """The answers come from a recording that the first release made, so our prompts must be as they were."""
    reject_since: Callable[[float], None] | None = field(default=None, repr=False, compare=False)
    """Keeps the replies since that `time.monotonic()` out of the cache."""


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
            return [name for name in known_providers(settings) if name in names]
    return with_keys(settings, provider_variables(settings) if variables is None else variables)


def stand_in_variables(settings: Settings) -> dict[str, str]:
    """For a replay: the keys and addresses that the recorded providers' SDKs would miss."""
    variables = provider_variables(settings)
    stand_ins: dict[str, str] = {}
    for provider in map(known_providers(settings).__getitem__, configured_providers(settings)):
        if provider.needs_key and not variables.keys() & provider.key_variables:
            stand_ins |= dict.fromkeys(provider.key_variables, STAND_IN_KEY)
            if not variables.keys() & provider.url_variables:
                stand_ins |= provider.variables(provider.stand_in_root, STAND_IN_KEY)
        if provider.name == "openai":  # the Agents SDK would export to OpenAI, which a replay does not allow
            stand_ins["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
    return stand_ins


def with_keys(settings: Settings, variables: Mapping[str, str]) -> list[str]:
    # glm shares OpenAI's variables, so only a model's name can ask for it.
    return [
        name
        for name, provider in known_providers(settings).items()
        if name != "glm"
        and variables.keys() & provider.key_variables
        and (variables.keys() & provider.url_variables or not provider.address_in_code)
    ]


def direct_access(model: str, settings: Settings, *, flags: bool = True) -> ModelAccess:
    """`provider/name` with no gateway. Without `flags`, the agent's base URL and key variable do not apply."""
    provider, name = split_model(model, known_providers(settings))
    flagged = settings if flags else None
    upstream = find_upstream(provider, provider_variables(settings), flagged)
    if upstream is None:
        raise MissingKey(missing_key(provider, model, flagged))
    return upstream.direct(name)


def missing_key(provider: Provider, model: str, flags: Settings | None) -> str:
    if flags and flags.api_key_env:
        return f"--kbench-api-key-env: {flags.api_key_env} is not set, so {model} has no key."
    return f"{model} has no key: set {provider.key_variables[0]}, in the environment or the project's .env."


def find_upstream(
    provider: Provider, variables: Mapping[str, str], flags: Settings | None
) -> Upstream | None:
    """None if the provider has no key. `flags` wins over the variables."""
    names = (flags.api_key_env,) if flags and flags.api_key_env else provider.key_variables
    key_name = next((name for name in names if name in variables), "")
    if not key_name and (provider.needs_key or (flags and flags.api_key_env)):
        return None
    if key_name and not re.fullmatch(r"[ -~]+", variables[key_name]):
        raise UsageError(f"{key_name} holds a line break or a character that no key has. Copy the key again.")
    urls = {name: variables.get(name) for name in provider.url_variables}
    urls = {"--kbench-base-url": flags.base_url if flags else None, **urls, "default": provider.default_url}
    source = next((name for name, url in urls.items() if url), None)
    if source is None:
        raise UsageError(
            f"{provider.name} has no default address: set {provider.url_variables[0]}, or --kbench-base-url=URL."
        )
    url = urls[source] or ""
    url = _checked_url(_ollama_url(url) if source == "OLLAMA_HOST" else url, source).rstrip("/")
    azure_version = next(filter(None, map(variables.get, AZURE_VERSION_VARIABLES)), "")
    is_official = source == "default" and provider.name in PROVIDERS
    return Upstream(
        provider=provider,
        base_url=_as_sdk_takes_it(provider, url),
        api_key=variables.get(key_name, ""),
        wire=client_wire(provider, variables),
        gemini_version="v1" if url.endswith("/v1") else "v1beta",
        azure_version=azure_version if provider.name == "azure" and azure_version[:1].isdigit() else None,
        unversioned_url=None if _VERSION.search(urlsplit(url).path) or is_official else url,
        proxy=_proxy(provider, url, variables),
        extra_headers=_extra_headers(f"{provider.prefix}_EXTRA_HEADERS", variables),
        extra_body=_json_object(f"{provider.prefix}_EXTRA_BODY", variables),
        retries=Retries.from_variables(variables),
    )


def client_wire(provider: Provider, variables: Mapping[str, str]) -> WireName:
    asked = variables.get(f"{provider.prefix}_API", "").lower()
    return (
        "responses"
        if asked == "responses" and provider.wire == "chat" and provider.name != "glm"
        else provider.wire
    )


def _ollama_url(host: str) -> str:
    """As Ollama reads it: the scheme and port may be left out, and the host may be the one that it binds."""
    if "://" not in host:
        address, slash, path = host.partition("/")
        port = "" if re.search(r":\d+$", address) else ":11434"
        host = "https://ollama.com" if host == "ollama.com" else f"http://{address}{port}{slash}{path}"
    return re.sub(r"//(?:0\.0\.0\.0|\[::\])?(?=:)", "//127.0.0.1", host, count=1)


def _checked_url(url: str, source: str, schemes: tuple[str, ...] = ("http", "https")) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        plain = not re.search(r"[\s?#]", url) and url.isprintable()
        if plain and parts.scheme in schemes and parts.hostname and parts.port != 0:
            return url
    shown = without_password(url).partition("?")[0]
    raise UsageError(f"{source} takes an address such as https://host/path, with no query, not {shown!r}.")


def _as_sdk_takes_it(provider: Provider, url: str) -> str:
    if provider.name == "azure":  # the portal shows addresses that go on to a deployment
        return provider.base_url(re.sub(r"(?<=[^/])/openai(?:/v1|/deployments/.*)?$", "", url))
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
