"""Sends an operator's order to a daemon."""

import argparse
import asyncio
import os

from ..clients import AsyncClient
from .connect import connect_options


def send_order(args: argparse.Namespace, method: str, timeout: float) -> None:
    asyncio.run(_send(args, method, timeout))


async def _send(args: argparse.Namespace, method: str, timeout: float) -> None:
    options = connect_options(args)
    async with AsyncClient(**options) as client:
        control = (await client.status(timeout=5)).control
        # Anyone on the machine can reach a TCP port. Opening the daemon's own socket shows that we are its user.
        if options["key"] or not os.access(control.removeprefix("ipc://"), os.W_OK):
            await client._operate(method, timeout)
            return
    async with AsyncClient(control) as client:
        await client._operate(method, timeout)
