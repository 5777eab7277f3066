"""The file that lets a client or a worker in: its own CURVE keys, and the daemon's public one."""

import re
from typing import Any

from msgspec import Struct, ValidationError, convert

from .errors import SetupError
from .text import parse_toml

_Z85 = re.compile(r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}")


class ClientKey(Struct):
    public_key: str
    secret_key: str
    server_key: str

    def __repr__(self) -> str:
        return "ClientKey(...)"


def is_key(text: object) -> bool:
    return isinstance(text, str) and bool(_Z85.fullmatch(text))


def parse_key_file(data: bytes, source: object) -> dict[str, Any]:
    try:
        return parse_toml(data, ascii_values=True)
    except ValueError as error:
        line = re.search(r"line \d+", str(error))  # The rest of the message could quote the secret.
        raise SetupError(
            f"{source} is not valid TOML at {line[0] if line else 'its end'}. "
            "Copy the whole file again, as `rolloutd keygen` wrote it."
        ) from None


def parse_client_key(data: bytes, source: object) -> ClientKey:
    try:
        key = convert(parse_key_file(data, source), ClientKey)
    except ValidationError:
        key = None
    if key is None or not all(map(is_key, (key.public_key, key.secret_key, key.server_key))):
        raise SetupError(
            f"{source} is not a client's key. Use client.key, operator.key or worker.key from `rolloutd keygen`."
        )
    return key
