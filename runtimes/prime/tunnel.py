"""The way from a Prime sandbox to a port of its worker: one public tunnel for each port, shared by all rollouts."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from prime_tunnel import Tunnel, TunnelClient
from prime_tunnel.exceptions import TunnelError

from .client import prime_call

RECHECK = 60  # seconds between checks that a tunnel has not expired


class Tunnels:
    def __init__(self, labels: list[str], timeout: float, before_first: Callable[[], None]) -> None:
        self._labels = labels
        self._timeout = timeout
        self._before_first = before_first
        self._tunnels: dict[int, Tunnel] = {}
        self._checked: dict[int, float] = {}
        self._openings: dict[int, asyncio.Task[str]] = {}
        self._closing: asyncio.Task[None] | None = None

    async def url(self, port: int) -> str:
        """Start or mend the port's tunnel. Callers share the work, and one's cancel does not undo it for the rest."""
        if port not in self._openings or self._openings[port].done():
            self._openings[port] = asyncio.create_task(self._open(port))
            self._openings[port].add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(self._openings[port])

    async def aclose(self) -> None:
        """A cancel is raised only once the tunnels have stopped: each is a public address with a process behind it."""
        self._closing = self._closing or asyncio.create_task(self._stop_all())
        cancel = None
        while not self._closing.done():
            try:
                await asyncio.wait([self._closing])
            except asyncio.CancelledError as error:
                cancel = error
        if cancel:
            raise cancel

    async def _open(self, port: int) -> str:
        async with prime_call("open a tunnel", self._timeout):
            if tunnel := self._tunnels.get(port):
                if await self._mend(port, tunnel) and tunnel.url:
                    return tunnel.url.rstrip("/")
                await asyncio.to_thread(self._tunnels.pop(port).sync_stop)
            self._before_first()
            tunnel = Tunnel(port, labels=self._labels)
            url = await tunnel.start()
            self._tunnels[port] = tunnel
            self._checked[port] = time.monotonic()
            return url.rstrip("/")

    async def _mend(self, port: int, tunnel: Tunnel) -> bool:
        """False if only a new tunnel will do. A restart is better, as running agents keep their address."""
        if time.monotonic() - self._checked[port] > RECHECK:
            self._checked[port] = time.monotonic()
            with suppress(TunnelError):  # The tunnel may well work while the API is down.
                await tunnel.status()
        if not tunnel.is_running and not tunnel.is_gone:
            try:
                await tunnel.restart()
            except TunnelError:
                if not tunnel.is_gone:
                    raise
        return not tunnel.is_gone

    async def _stop_all(self) -> None:
        await asyncio.gather(*self._openings.values(), return_exceptions=True)
        # The library's async stop also blocks, for up to 7 s, while frpc exits.
        await asyncio.gather(*(asyncio.to_thread(tunnel.sync_stop) for tunnel in self._tunnels.values()))


async def sweep_tunnels(labels: list[str], timeout: float) -> None:
    """Unregister a dead worker's tunnels. Their frpc processes ended with its other descendants."""
    client = TunnelClient()
    try:
        async with prime_call("remove tunnels", timeout):
            found, page = [], None
            while page is None or page.has_next:
                page = await client.list_tunnels_page(labels=labels[:1], page=page.page + 1 if page else 1)
                found += [tunnel.tunnel_id for tunnel in page.tunnels if set(labels) <= set(tunnel.labels)]
            for tunnel_id in found:
                await client.delete_tunnel(tunnel_id)
                (Path.home() / ".prime" / "tunnels" / f"{tunnel_id}.toml").unlink(missing_ok=True)
    finally:
        await client.close()
