"""Leading a client that was made before its trial, as on import, to the gateway.

Such a client holds its provider's real address and key, and ordinary tests may use it as it is. So only while
an agent works in this process, the HTTP libraries that it has loaded send its model calls elsewhere.
"""

import contextlib
import copy
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pytest_kbench.gateway.routes import Routes
from pytest_kbench.providers.access import STAND_IN_KEY, Upstream
from pytest_kbench.providers.wires import wire_of

_VERSION_AT_END = re.compile(r"(?:/openai)?(?:/v1(?:beta|alpha)?)?/*$")


class Rerouting:
    def __init__(self, routes: Routes, origin: str, token: str, flag: Callable[[str, str], None]) -> None:
        self._routes, self._origin, self._token, self._flag = routes, origin, token, flag
        self._roots = [
            (_VERSION_AT_END.sub("", _plain(url), count=1), upstream)
            for upstream in routes.upstreams.values()
            for url in routes.addresses_of(upstream)
        ]

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module, owner, method, replacement in (
                *((name, "HTTPTransport", "handle_request", self._httpx) for name in ("httpx", "httpx2")),
                *(
                    (name, "AsyncHTTPTransport", "handle_async_request", self._httpx)
                    for name in ("httpx", "httpx2")
                ),
                ("requests.adapters", "HTTPAdapter", "send", self._requests),
                ("urllib.request", "OpenerDirector", "open", self._urllib),
                ("aiohttp", "ClientSession", "_request", self._aiohttp),  # `post` calls nothing public
            ):
                library = sys.modules.get(module)
                if original := getattr(kind := getattr(library, owner, None), method, None):
                    setattr(kind, method, replacement(library, kind, original))
                    stack.callback(setattr, kind, method, original)
            yield

    def _target(self, url: object, header_values: Iterable[object]) -> str | None:
        """The gateway's address for a request that is meant for a provider."""
        asked = _plain(str(url))
        found = [
            (upstream, asked[len(root) :]) for root, upstream in self._roots if asked.startswith(f"{root}/")
        ]
        if not found:
            return None
        offered = {*(str(value).split(" ")[-1] for value in header_values), *re.findall("key=([^&]+)", asked)}
        # One server may offer several providers' APIs, with one key.
        found.sort(key=lambda pair: (not _generates(*pair), len(pair[1])))
        for upstream, rest in found:
            if "/traces/" in rest:  # the OpenAI Agents SDK's export, which is no model call
                return None
            own_keys = map(self._routes.variables.get, upstream.provider.key_variables)
            has_our_key = offered & {upstream.api_key or STAND_IN_KEY, self._token, *own_keys}
            if has_our_key or (not upstream.api_key and _generates(upstream, rest)):
                return f"{self._origin}/{upstream.provider.name}{rest}"
        if _generates(*found[0]):  # the gateway would bill another account
            name = found[0][0].provider.key_variables[0]
            detail = f"a client has another key than {name}: its calls are not traced or capped"
            self._flag("gateway_bypassed", detail)
        return None

    @property
    def _login(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._token}"}

    def _httpx(self, library: Any, kind: Any, original: Any) -> Any:
        def handle(transport: Any, request: Any) -> Any:
            if url := self._target(request.url, request.headers.values()):
                headers = request.headers.copy()
                headers.update(self._login)
                request = library.Request(
                    request.method, url, headers=headers, stream=request.stream, extensions=request.extensions
                )
                # The client's own may go through a proxy, and would keep a connection to this trial's gateway.
                transport = kind(verify=False, limits=library.Limits(max_keepalive_connections=0))
            return original(transport, request)

        return handle

    def _requests(self, library: Any, kind: Any, original: Any) -> Any:
        def send(adapter: Any, request: Any, *args: Any, **options: Any) -> Any:
            if url := self._target(request.url, request.headers.values()):
                request, options["proxies"] = request.copy(), None
                request.url = url
                request.headers.update(self._login)
            return original(adapter, request, *args, **options)

        return send

    def _urllib(self, library: Any, kind: Any, original: Any) -> Any:
        def open(opener: Any, request: Any, *args: Any, **options: Any) -> Any:
            if not isinstance(request, str) and (
                url := self._target(request.full_url, dict(request.header_items()).values())
            ):
                opener, request = library.build_opener(library.ProxyHandler({})), copy.copy(request)
                request.full_url, request.unredirected_hdrs = url, self._login
            return original(opener, request, *args, **options)

        return open

    def _aiohttp(self, library: Any, kind: Any, original: Any) -> Any:
        def request(session: Any, method: str, str_or_url: Any, **options: Any) -> Any:
            given = {**session.headers, **dict(options.get("headers") or ())}
            if url := self._target(str_or_url, given.values()):
                others = {name: value for name, value in given.items() if name.lower() != "authorization"}
                str_or_url, options = url, {**options, "headers": others | self._login, "proxy": None}
            return original(session, method, str_or_url, **options)

        return request


def _plain(url: str) -> str:
    """As any library would spell it: no user, no default port, and the host in lower case."""
    parts = re.fullmatch(r"(\w+://)(?:[^/]*@)?([^/]*?)(?::80|:443)?(/.*)?", url, re.DOTALL)
    return f"{parts[1]}{parts[2]}".lower() + (parts[3] or "") if parts else url


def _generates(upstream: Upstream, target: str) -> bool:
    wire = wire_of(upstream.path_below_base(target.partition("?")[0]))
    return ("chat" if wire == "responses" else wire) == upstream.provider.wire
