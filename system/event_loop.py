"""The event loop of a worker."""

import socket
from contextlib import suppress
from typing import Any

import uvloop


class EventLoop(uvloop.Loop):
    """uvloop, without a trip to its thread pool for each new connection."""

    async def getaddrinfo(self, host: Any, port: Any, *, family: int = 0, type: int = 0, **options: int) -> Any:
        # uvloop's `sock_connect` gives no type. Without one, uvloop asks the resolver even about a numeric address.
        if family and not type and not options.get("proto"):
            with suppress(OSError, TypeError):
                socket.inet_pton(family, host)
                type = socket.SOCK_STREAM
        return await super().getaddrinfo(host, port, family=family, type=type, **options)
