"""The daemon's life: start, tick, signals, drain and stop."""

import asyncio
import contextlib
import gc
import os
import signal
import time
from collections.abc import Callable

import structlog
import uvloop
import zmq

from ..pool import events as e
from ..protocol.errors import NotReady, SetupError
from ..system.linux import keep_freed_memory, set_title, starting_patient_threads
from ..system.tasks import BackgroundTasks, run_all
from .access.zap import Access
from .broker.broker import Broker
from .broker.endpoints import Endpoints, check_exposure
from .broker.frontend import Frontend
from .cluster.ray_launcher import RayLauncher
from .config import Config
from .observe.logs import configure_logs
from .observe.systemd import Systemd
from .recording.recording import Recording
from .rundir import SWEEP_TIMEOUT, RunDir
from .worker.launcher import allow_full_workers, start_template

log = structlog.get_logger()

TICK = 0.1
STOP_GRACE = 10.0  # For workers to close sandboxes, and for clients to take their last replies.
FAILURE_LINGER = 0.5  # After a failed start, for waiting clients to ask for health once more and hear the cause.

OnReady = Callable[[str], None]


def serve(config: Config, on_private_ready: OnReady | None = None) -> None:
    """Run until drained. Raises SetupError if the start fails.

    With `on_private_ready`, listen on a private socket alone, and pass its address once ready.
    """
    configure_logs(config.log_level, config.log_format)
    if on_private_ready is None:
        check_exposure(config)
    allow_full_workers(config.envs)
    keep_freed_memory()
    set_title(f"serve {' '.join(config.envs)}" + ("" if on_private_ready else f" on {config.bind}"))
    uvloop.run(_run(config, on_private_ready))


async def _run(config: Config, on_private_ready: OnReady | None) -> None:
    async with contextlib.AsyncExitStack() as stack:
        run_dir = RunDir(config.state_dir)
        stack.push_async_callback(run_dir.close)
        context = zmq.Context()
        stack.callback(context.destroy)
        with starting_patient_threads():  # On busy cores, libzmq's thread then moves many messages at each wake-up.
            context.socket(zmq.PAIR).close()  # The first socket starts it.
        if on_private_ready:
            private = {"bind": run_dir.address("clients"), "http": None, "keys": None, "allow": [], "launcher": "local"}
            config = config.model_copy(update=private | {"record": None})
        access = stack.enter_context(contextlib.closing(Access(context, config.keys, config.allow)))
        recording = Recording(config.record, config) if config.record else None
        if recording:
            stack.callback(recording.writer.close)
        await Daemon(config, run_dir, context, access, on_private_ready, recording).run()


class Daemon:
    def __init__(
        self,
        config: Config,
        run_dir: RunDir,
        context: zmq.Context,
        access: Access,
        on_ready: OnReady | None,
        recording: Recording | None,
    ) -> None:
        self._recording = recording
        self._config = config
        self._on_ready = on_ready
        self._run_dir = run_dir
        self._access = access
        launch = RayLauncher(config, access).start if config.launcher == "ray" else start_template
        self._broker = broker = Broker(config, run_dir, launch, recording)
        self._frontend = Frontend(
            config,
            broker.supervisor.infos,
            broker.scheduler,
            broker.feed,
            broker.workers,
            broker.monitor,
            broker.counters,
            broker.kept,
            self._reload,
            self._drain,
        )
        self._endpoints = Endpoints(context, config, run_dir, self._frontend, self._access)
        self._systemd = Systemd()
        self._reloads = BackgroundTasks(quiet=True)  # Each logs its own failure.
        self._started = asyncio.Event()
        self._signalled = False
        self._hurried = False

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._on_stop_signal)
        loop.add_signal_handler(signal.SIGHUP, self._reload)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._close_endpoints)
            self._endpoints.bind(self._broker.workers.on_message)
            if self._config.http:
                from .observe.http import serving_http
                from .recording.metrics import RecordingCollector

                more = [RecordingCollector(self._recording.writer)] if self._recording else []
                await stack.enter_async_context(
                    serving_http(self._config.http, self._broker.monitor, self._broker.counters, more)
                )
            stack.push_async_callback(self._stop_workers)
            stack.callback(self._reloads.cancel)
            self._run_dir.sweep_predecessors()
            await run_all(self._start(), self._tick(), self._broker.drained.wait(), until=asyncio.FIRST_COMPLETED)
        log.info("stopped")

    async def _start(self) -> None:
        supervisor = self._broker.supervisor
        try:
            await run_all(*map(supervisor.load, self._config.envs))
            self._endpoints.choose_dialects(supervisor.infos)
            self._frontend.open()
            await run_all(*map(supervisor.wait_for_worker, self._config.envs))
        except SetupError as error:
            self._broker.monitor.start_failure = str(error)
            self._broker.workers.stop_all()
            await asyncio.sleep(FAILURE_LINGER if self._frontend.health_was_asked else 0)
            raise
        self._started.set()
        gc.freeze()  # What exists now lasts, so collections need not walk it.
        log.info("ready", address=self._config.bind, envs=list(self._config.envs), pid=os.getpid())
        self._systemd.notify("READY=1", f"STATUS=Serving {', '.join(self._config.envs)}")
        if self._on_ready:
            self._on_ready(self._config.bind)
        await asyncio.Future()

    async def _tick(self) -> None:
        while True:
            before = time.monotonic()
            await asyncio.sleep(TICK)
            if time.monotonic() - before > 1:
                # We were paused. Read the beats that came meanwhile, before judging anyone by their silence.
                await asyncio.sleep(TICK)
            now = time.monotonic()
            self._broker.feed(e.Tick(self._broker.workers.silent(now)))
            for router in self._endpoints.routers:
                router.check_peers(now)
            self._broker.kept.expire(now)
            if self._recording:
                self._recording.writer.watch()
            self._systemd.feed_watchdog(now)

    def _on_stop_signal(self) -> None:
        if self._signalled:
            log.warning("stopping at once")
            self._hurried = True
            self._broker.feed(e.Drain(0.0))
        else:
            self._signalled = True
            self._drain()

    def _drain(self) -> None:
        if not self._broker.scheduler.draining:
            outstanding = sum(map(len, self._broker.scheduler.requests.values()))
            log.info("draining; signal again to stop at once", requests=outstanding, grace=self._config.drain_timeout)
            longest = self._config.drain_timeout + 2 * STOP_GRACE + SWEEP_TIMEOUT
            self._systemd.notify("STOPPING=1", "STATUS=Draining", f"EXTEND_TIMEOUT_USEC={longest * 1e6:.0f}")
            self._broker.feed(e.Drain(self._config.drain_timeout))

    def _reload(self) -> "asyncio.Task[None]":
        return self._reloads.start(self._reload_keys_and_code())

    async def _reload_keys_and_code(self) -> None:
        await self._started.wait()  # The start needs its own generation of each environment until then.
        try:
            self._access.reload()
        except SetupError as error:
            log.error("reload failed, so the old keys and workers stay", cause=str(error))
            raise NotReady(str(error)) from None
        await self._broker.supervisor.reload()

    async def _stop_workers(self) -> None:
        self._broker.workers.stop_all()
        await self._wait_until(lambda: not self._broker.workers.any_own_linked)
        await self._broker.supervisor.aclose()

    async def _close_endpoints(self) -> None:
        await self._wait_until(lambda: all(router.flushed for router in self._endpoints.routers))
        self._endpoints.close(linger_ms=200 if self._hurried else int(STOP_GRACE * 1000))

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        give_up = time.monotonic() + STOP_GRACE
        while not (condition() or self._hurried or time.monotonic() > give_up):
            await asyncio.sleep(0.005)
