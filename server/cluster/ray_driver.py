"""A program that stands in for a template, and places each worker with Ray. Its argument is its control socket.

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
from setproctitle import setproctitle

from ...protocol.errors import SetupError
from ...system import linux as processes
from ...system.forkserver import Control
from ..observe.logs import configure_logs
from ..worker.spec import WorkerSpec
from .settings import RaySettings
from .shipping import Shipment

# Ray reads these on import.
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("RAY_DEDUP_LOGS", "0")
os.environ.setdefault("RAY_DISABLE_WORKER_LOG_PREFIX", "1")  # Our lines name their worker, and may be JSON.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")  # Under `uv run`, it would want the project shipped.

# Without Ray installed, pyright takes this folder for it.
# pyright: reportAttributeAccessIssue=false
import ray

from .ray_actor import Seat

log = structlog.get_logger()

CLOSE_TIMEOUT = 60.0  # For a node to remove a worker's sandboxes.
EXIT_TIMEOUT = 2.5  # The same when we are ending. The broker kills us after 3 s.
_SAY_WAITING_AFTER = 20.0


class Driver:
    def __init__(self, control: Control, spec: WorkerSpec, settings: RaySettings) -> None:
        self._control, self._spec, self._settings = control, spec, settings
        wanted = {"num_cpus": settings.cpus, "num_gpus": settings.gpus, "resources": settings.resources}
        self._wanted = wanted | ({"memory": int(settings.memory)} if settings.memory else {})
        self._seats = ray.remote(max_restarts=0, **self._wanted)(Seat)  # The scheduler replaces a worker, not Ray.
        self._spare: Any = None  # The seat that first loaded the environment.
        self._placed: set[Any] = set()  # Seats that have a process, and so may have something to remove.
        self._lives: dict[str, asyncio.Task[str]] = {}
        self._seeing_off: set[asyncio.Task[None]] = set()
        self._ended = asyncio.Event()

    async def serve(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._ended.set)
        starting = asyncio.create_task(self._start())
        await self._ended.wait()
        for job in (starting, *self._lives.values()):
            job.cancel()
        await asyncio.wait([asyncio.create_task(self._close(self._spare)), *self._seeing_off], timeout=EXIT_TIMEOUT)

    async def _start(self) -> None:
        self._spare = self._seats.remote()
        answer = await self._load(self._spare)
        if "failed" in answer or not self._spec.env.workers[1]:
            await self._close(self._spare)
            self._spare = None
        self._control.send(**answer)
        asyncio.get_running_loop().add_reader(self._control.socket, self._on_orders)

    def _on_orders(self) -> None:
        try:
            orders = self._control.receive()
        except (EOFError, ConnectionError):
            asyncio.get_running_loop().remove_reader(self._control.socket)
            self._ended.set()
            return
        for order in orders:
            if "spawn" in order:
                self._spawn(order["spawn"])
            elif life := self._lives.get(order["kill"]):
                life.cancel()

    def _spawn(self, worker: str) -> None:
        spare, self._spare = self._spare, None
        seat = spare or self._seats.remote()
        self._lives[worker] = asyncio.create_task(self._live(worker, seat, loaded=spare is not None))
        self._seeing_off.add(task := asyncio.create_task(self._see_off(worker, seat)))
        task.add_done_callback(self._seeing_off.discard)

    async def _live(self, worker: str, seat: Any, loaded: bool) -> str:
        if not loaded and (failure := (await self._load(seat)).get("failed")):
            return f"could not load the environment: {failure}"
        try:
            return await seat.run.remote(worker)
        except ray.exceptions.RayError as error:
            return f"was lost with its Ray actor: {error}"

    async def _see_off(self, worker: str, seat: Any) -> None:
        life = self._lives[worker]
        await asyncio.wait([life])
        del self._lives[worker]
        await self._close(seat)
        self._control.send(exited=worker, cause="was killed" if life.cancelled() else life.result())

    async def _load(self, seat: Any) -> dict[str, Any]:
        waiting = asyncio.get_running_loop().call_later(_SAY_WAITING_AFTER, self._say_waiting)
        try:
            await seat.__ray_ready__.remote()
            self._placed.add(seat)
            waiting.cancel()
            return await seat.load.remote(self._spec.model_dump_json(), self._settings.state_dir, version("rolloutd"))
        except ray.exceptions.RayError as error:
            advice = "\nInstall rolloutd on each node; see docs/cluster.md." if "No module named" in str(error) else ""
            return {"failed": f"Ray could not run a worker: {error}{advice}"}
        finally:
            waiting.cancel()

    async def _close(self, seat: Any) -> None:
        if seat in self._placed:
            self._placed.remove(seat)
            with contextlib.suppress(ray.exceptions.RayError, TimeoutError):
                await asyncio.wait_for(seat.close.remote(), CLOSE_TIMEOUT)
        if seat is not None:
            ray.kill(seat)

    def _say_waiting(self) -> None:
        log.warning("a worker is waiting for Ray to find or add a node with room", **self._wanted)


def connect(spec: WorkerSpec, settings: RaySettings, keys: str | None) -> WorkerSpec:
    """Start the job, and return the spec as the nodes should see it."""
    shipment = Shipment(settings.exclude, keys)
    env = shipment.add_env(spec.env)
    with tempfile.TemporaryDirectory(dir=spec.run_dir / "private") as folder:
        shipment.copy_to(Path(folder))
        try:
            if settings.address != "auto":  # Ray would retry for minutes.
                host, _, port = settings.address.rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
            runtime_env = settings.runtime_env | {"working_dir": folder}
            ray.init(settings.address, runtime_env=runtime_env, configure_logging=False)
        except OSError as error:
            raise SetupError(
                f"cannot reach a Ray cluster at {settings.address}: {error}\n"
                "Run the daemon on one of the cluster's nodes, and check `address` under [ray]."
            ) from None
        except Exception as error:  # Ray has no class for a bad runtime_env, or for versions that differ.
            raise SetupError(f"Ray refused the job: {error}") from None
    host, _, port = spec.link.removeprefix("tcp://").rpartition(":")
    if host in ("0.0.0.0", "*", "[::]"):
        host = ray.util.get_node_ip_address()
        host = f"[{host}]" if ":" in host else host
    return spec.model_copy(update={"env": env, "link": f"tcp://{host}:{port}"})


def main(control: Control) -> None:
    while not (orders := control.receive()):
        pass
    processes.set_mark(orders[0]["mark"])
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # It may be ignored, under nohup.
    processes.signal_on_parent_death(signal.SIGHUP, orders[0]["parent"])
    given = orders[0]["spec"]
    spec, settings = WorkerSpec.model_validate(given), RaySettings.model_validate(given["ray"])
    configure_logs(spec.log_level, spec.log_format, env=spec.name)
    try:
        spec = connect(spec, settings, given["keys"])
        driver = Driver(control, spec, settings)
    except (SetupError, ValueError) as error:
        control.send(failed=str(error))
        return
    setproctitle(f"rolloutd: ray driver {spec.name}")
    asyncio.new_event_loop().run_until_complete(driver.serve())


if __name__ == "__main__":
    main(Control(int(sys.argv[1])))
    sys.stderr.flush()
    os._exit(0)  # Ray's own exit waits for a cluster that may be gone.
