"""Reaches a running daemon: the flags that name one, and the operator's commands `reload` and `drain`."""

import argparse
import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from ..clients import AsyncClient
from ..protocol.frames import DEFAULT_ADDRESS

_DONE = {
    "reload": "Reloaded: new work goes to the new code, and the old workers finish what they have.",
    "drain": "Draining: the daemon refuses new work, and exits when the rest is done.",
}


def add_connect_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--connect", metavar="ADDR", help=f"the daemon's address (default {DEFAULT_ADDRESS})")
    parser.add_argument("--key", metavar="FILE", help="a key from `rolloutd keygen`, for a daemon that has --keys")


def connect_options(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments for a client."""
    return {
        "address": args.connect or os.environ.get("ROLLOUTD_CONNECT") or DEFAULT_ADDRESS,
        "key": args.key or os.environ.get("ROLLOUTD_KEY"),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_connect_arguments(parser)
    if parser.get_default("command") == "reload":
        parser.add_argument("--timeout", type=float, default=1200.0, metavar="SECONDS", help="for the new code to load")


def run(args: argparse.Namespace) -> int:
    asyncio.run(_send(args, args.command, getattr(args, "timeout", 10)))
    print(_DONE[args.command])
    return 0


async def _send(args: argparse.Namespace, method: str, timeout: float) -> None:
    async with operator_client(args) as client:
        await client._operate(method, timeout)


@asynccontextmanager
async def operator_client(args: argparse.Namespace) -> AsyncIterator[AsyncClient]:
    """A client with the most rights that the flags and this user have."""
    options = connect_options(args)
    async with AsyncClient(**options) as client:
        control = (await client.status(timeout=5)).control
        # Anyone on the machine can reach a TCP port. Opening the daemon's own socket shows that we are its user.
        if options["key"] or not os.access(control.removeprefix("ipc://"), os.W_OK):
            yield client
            return
    async with AsyncClient(control) as client:
        yield client
