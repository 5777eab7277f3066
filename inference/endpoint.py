"""A model's endpoint: its checked URL, and its credentials."""

import re
from functools import cached_property, lru_cache
from ipaddress import ip_address
from urllib.parse import parse_qsl, unquote

from yarl import URL

from ..protocol.messages import ModelSpec
from ..protocol.redaction import sought_in_replies

MAX_ENGINES = 256

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")
_SECRET_NAME = re.compile(r"auth|key|token|secret|cookie|pass|sig|cred", re.IGNORECASE)
# With these a request could reach another site behind an allowed address, or smuggle in a second request.
_RESERVED_HEADERS = {"host", "content-length", "transfer-encoding", "connection", "upgrade"}
# Servers disagree on what these mean in a path, so a prefix check could pass for a path that ends up elsewhere.
_AMBIGUOUS = re.compile(r"[\\;%\x00-\x20]|(^|/)\.\.?(/|$)")


class ModelEndpoint:
    def __init__(self, base_url: str, api_key: str | None, headers: dict[str, str]) -> None:
        self.url = parse_url(base_url)
        self._path = self.url.path.rstrip("/").removesuffix("/chat/completions")
        self.chat_url = self.api("chat/completions")
        self.name = str(self.url.with_query(None).with_fragment(None))  # It holds no secret.
        self.headers = {"content-type": "application/json"}
        # A key read from a file often ends in a newline.
        api_key = (api_key or "").strip()
        if api_key:
            self.headers["authorization"] = f"Bearer {api_key}"
        self.headers.update((name.lower(), value.strip()) for name, value in headers.items())
        for name, value in self.headers.items():
            if name in _RESERVED_HEADERS:
                raise ValueError(f"the header {name!r} cannot be set for a model. Leave it out")
            if not _HEADER_NAME.fullmatch(name) or not _HEADER_VALUE.fullmatch(value):
                raise ValueError("the model's api_key and headers must be printable ASCII on one line")
        self.secrets = {api_key, *_secret_values([*self.headers.items(), *self.url.query.items()])}
        self.reply_secrets = sought_in_replies(self.secrets)

    def __str__(self) -> str:
        return self.name

    @cached_property
    def proxy(self) -> str | None:
        """The proxy that the environment's variables name for this endpoint. Loopback never has one."""
        from urllib.request import getproxies, proxy_bypass  # Slow to import, and seldom needed.

        host = self.url.host or ""
        if _is_loopback(host) or proxy_bypass(f"{host}:{self.url.port}"):
            return None
        proxy = getproxies().get(self.url.scheme)
        return proxy and (proxy if "://" in proxy else f"http://{proxy}")

    def api(self, route: str) -> URL:
        return self.url.with_path(f"{self._path}/{route}", keep_query=True)

    def native(self, route: str) -> URL:
        """An engine's own route, which stands beside /v1."""
        return self.url.with_path(f"{self._path.removesuffix('/v1')}/{route}", keep_query=True)


def endpoints_of(model: ModelSpec) -> list[ModelEndpoint]:
    """Raises ValueError, with the fix."""
    if not model.base_url:
        raise ValueError(
            f"model {model.name!r} has no base_url, and there is no default endpoint. "
            "Give one, such as http://127.0.0.1:8000/v1, or use the model 'toy'"
        )
    headers = tuple(model.headers.items())
    if isinstance(model.base_url, str):
        return [_cached(model.base_url, model.api_key, headers)]
    if len(model.base_url) > MAX_ENGINES:
        raise ValueError(f"base_url lists {len(model.base_url)} engines; the limit is {MAX_ENGINES}. Use a router")
    return [_cached(url, model.api_key, headers) for url in model.base_url]


@lru_cache(maxsize=4 * MAX_ENGINES)
def _cached(base_url: str, api_key: str | None, headers: tuple[tuple[str, str], ...]) -> ModelEndpoint:
    return ModelEndpoint(base_url, api_key, dict(headers))


def secrets_of(model: ModelSpec) -> list[str]:
    """The credentials that a request gave, for any of its endpoints."""
    urls = model.base_url if isinstance(model.base_url, list) else [model.base_url or ""]
    queries = [pair for url in urls if "?" in url for pair in parse_qsl(url.partition("?")[2])]
    return [(model.api_key or "").strip(), *_secret_values([*model.headers.items(), *queries])]


def _secret_values(named: list[tuple[str, str]]) -> list[str]:
    return [value.strip().rpartition(" ")[2] for name, value in named if _SECRET_NAME.search(name)]


def parse_url(text: str) -> URL:
    """Parse as aiohttp does, so that what is checked is what is called. Errors never quote a URL: it may hold a key."""
    example = "such as http://127.0.0.1:8000/v1"
    try:
        url = URL(text.strip())
        usable = url.scheme in ("http", "https") and url.host and url.port
    except ValueError:
        usable, url = False, URL()
    if not usable or "*" in (url.host or ""):
        raise ValueError(f"a model URL needs http:// or https://, one host and a valid port, {example}")
    if "@" in url.raw_authority:
        raise ValueError("a model URL cannot hold a user or a password. Give them as api_key or in headers")
    if _AMBIGUOUS.search(unquote(url.raw_path)):
        raise ValueError(f"a model URL needs a plain path, without dots, spaces, backslashes or semicolons, {example}")
    return url


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def lies_under(url: URL, allowed: URL) -> bool:
    same_origin = (url.scheme, url.raw_host, url.port) == (allowed.scheme, allowed.raw_host, allowed.port)
    return same_origin and f"{url.raw_path}/".startswith(allowed.raw_path.rstrip("/") + "/")
