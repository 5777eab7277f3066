"""The file that lets a client or a worker in: its own CURVE keys, and the daemon's public one."""

import re
import tomllib

from msgspec import Struct, ValidationError, convert

from .errors import SetupError

_Z85 = re.compile(r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}")


class ClientKey(Struct):
    public_key: str
    secret_key: str
    server_key: str

    def __repr__(self) -> str:
        return "ClientKey(...)"


def is_key(text: object) -> bool:
    return isinstance(text, str) and bool(_Z85.fullmatch(text))


def parse_client_key(data: bytes, source: object) -> ClientKey:
    try:
        key = convert(tomllib.loads(data.decode("utf-8-sig")), ClientKey)
    except (ValueError, ValidationError):
        key = None  # The parser's message could quote the secret.
    if key is None or not all(map(is_key, (key.public_key, key.secret_key, key.server_key))):
        raise SetupError(
            f"{source} is not a client's key. Use client.key, operator.key or worker.key from `rolloutd keygen`."
        )
    return key
