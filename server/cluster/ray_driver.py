"""A program that stands in for a template, and places each worker with Ray.

It is one Ray job, for one generation of one environment's code. When it ends, however it ends, Ray kills its actors.
"""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import structlog

from ...protocol.addresses import host_and_port
from ...protocol.errors import SetupError
from ...system import linux
from ...system.helper import MessageSocket, connect_to_parent
from ...system.tasks import BackgroundTasks, run_all
from ...system.template import Exited, ForkOrder, KillOrder, Loaded, LoadFailed, TemplateOrder
from ..observe.logs import configure_logs
from .ray_launcher import RaySpec
from .shipping import Shipment

# Ray reads these on import.
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("RAY_DEDUP_LOGS", "0")
os.environ.setdefault("RAY_DISABLE_WORKER_LOG_PREFIX", "1")  # Our lines name their worker, and may be JSON.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")  # Under `uv run`, it would want the project shipped.

import ray  # pyright: ignore[reportMissingImports]

from .ray_actor import WorkerActor

log = structlog.get_logger()

CLOSE_TIMEOUT = 60.0  # For a node to remove a worker's sandboxes.
EXIT_TIMEOUT = 2.5  # The same when we are ending. The broker kills us after 3 s.
_SAY_WAITING_AFTER = 20.0


class Driver:
    def __init__(self, broker: MessageSocket[TemplateOrder], spec: RaySpec) -> None:
        self._broker, self._spec = broker, spec
        wanted = {"num_cpus": spec.ray.cpus, "num_gpus": spec.ray.gpus, "resources": spec.ray.resources}
        self._wanted = wanted | ({"memory": int(spec.ray.memory)} if spec.ray.memory else {})
        # The scheduler replaces a worker, not Ray.
        self._actors = ray.remote(max_restarts=0, **self._wanted)(WorkerActor)
        self._spare: Any = None  # The actor that first loaded the environment.
        self._placed: set[Any] = set()  # Actors that have a process, and so may have something to remove.
        self._lives: dict[str, asyncio.Task[str]] = {}
        self._cleanups = BackgroundTasks()

    async def serve(self) -> None:
        hung_up = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hung_up.set)
        with contextlib.suppress(EOFError):
            await run_all(self._obey(), hung_up.wait(), until=asyncio.FIRST_COMPLETED)
        for life in self._lives.values():
            life.cancel()
        self._cleanups.start(self._close(self._spare))
        await self._cleanups.wait(EXIT_TIMEOUT)

    async def _obey(self) -> None:
        self._spare = self._actors.remote()
        outcome = await self._load(self._spare)
        if isinstance(outcome, LoadFailed) or not self._spec.env.workers[1]:
            await self._close(self._spare)
            self._spare = None
        self._broker.post(outcome)
        while True:
            match order := await self._broker.listen():
                case ForkOrder():
                    spare, self._spare = self._spare, None
                    actor = spare or self._actors.remote()
                    self._lives[order.name] = asyncio.create_task(self._live(order.name, actor, spare is not None))
                    self._cleanups.start(self._clean_up_after(order.name, actor))
                case KillOrder() if order.name in self._lives:
                    self._lives[order.name].cancel()

    async def _live(self, worker: str, actor: Any, loaded: bool) -> str:
        if not loaded and isinstance(outcome := await self._load(actor), LoadFailed):
            return f"could not load the environment: {outcome.cause}"
        try:
            return await actor.run.remote(worker)
        except ray.exceptions.RayError as error:
            return f"was lost with its Ray actor: {error}"

    async def _clean_up_after(self, worker: str, actor: Any) -> None:
        life = self._lives[worker]
        await asyncio.wait([life])
        del self._lives[worker]
        await self._close(actor)
        self._broker.post(Exited(worker, "was killed" if life.cancelled() else life.result()))

    async def _load(self, actor: Any) -> Loaded | LoadFailed:
        waiting = asyncio.get_running_loop().call_later(_SAY_WAITING_AFTER, self._say_waiting)
        try:
            await actor.__ray_ready__.remote()
            self._placed.add(actor)
            waiting.cancel()
            spec = self._spec.model_dump_json(exclude={"ray", "keys"})
            return await actor.load.remote(spec, self._spec.ray.state_dir, version("rolloutd"))
        except ray.exceptions.RayError as error:
            advice = "\nInstall rolloutd on each node; see docs/cluster.md." if "No module named" in str(error) else ""
            return LoadFailed(f"Ray could not run a worker: {error}{advice}")
        finally:
            waiting.cancel()

    async def _close(self, actor: Any) -> None:
        if actor in self._placed:
            self._placed.remove(actor)
            with contextlib.suppress(ray.exceptions.RayError, TimeoutError):
                await asyncio.wait_for(actor.close.remote(), CLOSE_TIMEOUT)
        if actor is not None:
            ray.kill(actor)

    def _say_waiting(self) -> None:
        log.warning("a worker is waiting for Ray to find or add a node with room", **self._wanted)


def connect(spec: RaySpec) -> RaySpec:
    """Start the job, and return the spec as the nodes should see it."""
    settings = spec.ray
    shipment = Shipment(settings.exclude, spec.keys)
    env = shipment.add_env(spec.env)
    with tempfile.TemporaryDirectory(dir=spec.run_dir / "private") as folder:
        shipment.copy_to(Path(folder))
        try:
            if settings.address != "auto":  # Ray would retry for minutes.
                socket.create_connection(host_and_port(settings.address), timeout=10).close()
            runtime_env = settings.runtime_env | {"working_dir": folder}
            ray.init(settings.address, runtime_env=runtime_env, configure_logging=False)
        except OSError as error:
            raise SetupError(
                f"cannot reach a Ray cluster at {settings.address}: {error}\n"
                "Run the daemon on one of the cluster's nodes, and check `address` under [ray]."
            ) from None
        except Exception as error:  # Ray has no class for a bad runtime_env, or for versions that differ.
            raise SetupError(f"Ray refused the job: {error}") from None
    host, port = host_and_port(spec.link)
    if host in ("0.0.0.0", "*", "::"):
        host = ray.util.get_node_ip_address()
    return spec.model_copy(update={"env": env, "link": f"tcp://{f'[{host}]' if ':' in host else host}:{port}"})


def main() -> None:
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # It may be ignored, under nohup.
    broker = connect_to_parent(TemplateOrder, signal.SIGHUP)
    order = broker.receive()
    linux.set_mark(order.mark)
    spec = RaySpec.model_validate_json(order.spec)
    configure_logs(spec.log_level, spec.log_format, env=spec.name)
    try:
        driver = Driver(broker, connect(spec))
    except (SetupError, ValueError) as error:
        broker.send(LoadFailed(str(error)))
        return
    linux.set_title(f"ray driver {spec.name}")
    asyncio.new_event_loop().run_until_complete(driver.serve())


if __name__ == "__main__":
    main()
    sys.stderr.flush()
    os._exit(0)  # Ray's own exit waits for a cluster that may be gone.
