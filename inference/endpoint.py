"""Where a model is reached, and with which credentials."""

import re
from functools import lru_cache

from yarl import URL

from ..protocol.messages import ModelSpec
from .urls import parse_url

REDACTED = "[redacted]"

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")
_SECRET_NAME = re.compile(r"auth|key|token|secret|cookie|pass|sig|cred", re.IGNORECASE)
# With these a request could reach another site behind an allowed address, or smuggle in a second request.
_RESERVED_HEADERS = {"host", "content-length", "transfer-encoding", "connection", "upgrade"}
# Placeholder keys such as "EMPTY" are words that a model may well write.
_SHORTEST_KEY_IN_REPLY = 12


class Endpoint:
    def __init__(self, base_url: str, api_key: str | None, headers: dict[str, str]) -> None:
        self.url = parse_url(base_url)
        self._path = self.url.path.rstrip("/").removesuffix("/chat/completions")
        self.chat_url = self.api("chat/completions")
        self.has_answered = False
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
        named = [*self.headers.items(), *self.url.query.items()]
        secrets = {api_key, *(value.rpartition(" ")[2] for name, value in named if _SECRET_NAME.search(name))}
        self._secrets = sorted((secret for secret in secrets if len(secret) >= 4), key=len, reverse=True)
        self._long_secrets = [secret.encode() for secret in self._secrets if len(secret) >= _SHORTEST_KEY_IN_REPLY]

    def __str__(self) -> str:
        return str(self.url.with_query(None).with_fragment(None))

    def api(self, route: str) -> URL:
        return self.url.with_path(f"{self._path}/{route}", keep_query=True)

    def native(self, route: str) -> URL:
        """An engine's own route, which stands beside /v1."""
        return self.url.with_path(f"{self._path.removesuffix('/v1')}/{route}", keep_query=True)

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, REDACTED)
        return text

    def redact_reply(self, data: bytes) -> bytes:
        for secret in self._long_secrets:
            data = data.replace(secret, REDACTED.encode())
        return data


def endpoint_of(model: ModelSpec) -> Endpoint:
    """Raises ValueError, with the fix."""
    if not model.base_url:
        raise ValueError(
            f"model {model.name!r} has no base_url, and there is no default endpoint. "
            "Give one, such as http://127.0.0.1:8000/v1, or use the model 'toy'"
        )
    return _cached(model.base_url, model.api_key, tuple(model.headers.items()))


@lru_cache(maxsize=256)
def _cached(base_url: str, api_key: str | None, headers: tuple[tuple[str, str], ...]) -> Endpoint:
    return Endpoint(base_url, api_key, dict(headers))
