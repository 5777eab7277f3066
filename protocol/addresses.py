"""Where a daemon listens."""

import re

_TCP = re.compile(r"(?:tcp://)?(\[[0-9a-fA-F:.]+\]|[\w.*-]+):(\d{1,5})/?")
MAX_IPC_PATH = 107  # Linux's limit on a socket's path.


def normal_address(address: str) -> str:
    """`tcp://HOST:PORT` or `ipc://PATH`. Raises ValueError."""
    address = address.strip()
    if address.startswith("ipc://"):
        path = address.removeprefix("ipc://")
        if not path or path[0] in "@*" or "\0" in path:
            raise ValueError(f"{address!r} names no file. Write ipc:///path/to/rolloutd.sock")
        if len(path.encode()) > MAX_IPC_PATH:
            raise ValueError(f"the path in {address!r} is longer than {MAX_IPC_PATH} bytes. Choose a shorter one")
        return address
    found = _TCP.fullmatch(address)
    if not found or not 0 < int(found[2]) < 2**16:
        raise ValueError(
            f"{address!r} is not an address. Write tcp://HOST:PORT, with a port from 1 to 65535, or ipc://PATH"
        )
    return f"tcp://{'127.0.0.1' if found[1] == 'localhost' else found[1]}:{found[2]}"


def host_and_port(address: str) -> tuple[str, int]:
    """The parts of `[SCHEME://]HOST:PORT`, with an IPv6 host's brackets removed. Raises ValueError."""
    host, _, port = address.rpartition("://")[2].rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"{address!r} is not HOST:PORT")
    return host.strip("[]"), int(port)
