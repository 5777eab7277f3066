"""/healthz, /readyz and /metrics. They run on the broker's own loop, so a stuck broker fails them."""

import contextlib
import os
from collections.abc import AsyncIterator, Iterable, Mapping

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from ...protocol.addresses import host_and_port
from ...protocol.errors import SetupError
from .counters import Counters
from .metrics import BrokerCollector, Observed

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@contextlib.asynccontextmanager
async def serving_http(
    address: str, broker: Observed, counters: Mapping[str, Counters], more: Iterable[Collector] = ()
) -> AsyncIterator[None]:
    try:
        host, port = host_and_port(address)
    except ValueError:
        raise SetupError(f"bad setting http = {address!r}: write HOST:PORT, such as 127.0.0.1:9090") from None
    registry = CollectorRegistry()
    for collector in (BrokerCollector(broker, counters), *more):
        registry.register(collector)
    ProcessCollector(registry=registry)

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        problem = broker.problem()
        # Nobody is authenticated here, so the cause, which may be a traceback, is left to `status`.
        return web.Response(status=503 if problem else 200, text=f"{(problem or 'ready').partition(';')[0]}\n")

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": _METRICS_TYPE})

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", metrics)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, "0.0.0.0" if host == "*" else host, port).start()
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise SetupError(f"cannot serve HTTP on {address}: {reason}. Choose another with --http.") from None
        yield
    finally:
        await runner.cleanup()
