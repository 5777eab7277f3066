"""`rolloutd worker`: keeps this machine's workers joined to a daemon on another."""

import asyncio
import contextlib
import itertools
import os
import signal
import time
from pathlib import Path

import msgspec
import structlog
import uvloop

from ...pool.scaling import STABLE_SECONDS, Crashes
from ...protocol import link
from ...protocol.addresses import normal_address
from ...protocol.errors import SetupError
from ...protocol.keys import parse_client_key
from ..config import Config
from ..daemon import raise_descriptor_limit
from ..observe.logs import configure_logs
from ..worker.lease import leaving_file
from ..worker.spec import WorkerSpec
from .inquiry import Inquiry
from .node import Loaded, Node
from .terms import difference, under_terms

log = structlog.get_logger()

MIN_LIFE = 0.5  # Seconds between starts in one place, however cleanly its workers end.


def join(config: Config, address: str, key_file: str | None, patience: float) -> None:
    """Run until drained. Raises SetupError if the daemon refuses us, and Unreachable if it stays away."""
    if len(config.envs) != 1:
        raise SetupError(f"name one of {', '.join(config.envs)}, and run `rolloutd worker` once for each")
    [(name, env)] = config.envs.items()
    if not env.workers[1]:
        raise SetupError("--workers must be at least 1")
    try:
        address = normal_address(address)
        key = msgspec.structs.asdict(parse_client_key(Path(key_file).read_bytes(), key_file)) if key_file else None
    except OSError as error:
        raise SetupError(f"cannot read {key_file}: {error.strerror}. `rolloutd keygen` makes worker.key.") from None
    except ValueError as error:
        raise SetupError(f"bad --connect: {error}") from None

    os.environ.setdefault("SPT_NOENV", "1")  # Or a title would overwrite /proc/PID/environ.
    from setproctitle import setproctitle

    setproctitle(f"rolloutd: join {name} to {address}")
    configure_logs(config.log_level, config.log_format, env=name)
    raise_descriptor_limit(config)
    uvloop.run(Member(config, address, None if address.startswith("ipc://") else key, patience).run())


class Member:
    def __init__(self, config: Config, address: str, key: dict[str, str] | None, patience: float) -> None:
        self._config, self._address, self._key, self._patience = config, address, key, patience
        [self._env] = config.envs
        self._loaded: Loaded | None = None
        self._terms: link.Terms | None = None  # That it was loaded under.
        self._workers: set[asyncio.Task[None]] = set()
        self._numbers = itertools.count(1)
        self._crashes = Crashes()
        self._signals: asyncio.Queue[None] = asyncio.Queue()

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._signals.put_nowait, None)
        self._node = Node(self._config.state_dir)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._node.close)
            stack.push_async_callback(self._drain)  # After a refusal too: other workers may still hold work.
            await self._unless_signalled(asyncio.create_task(self._keep_workers()))
        log.info("stopped")

    async def _keep_workers(self) -> None:
        wanted = self._config.envs[self._env].workers[1]
        while True:
            await asyncio.sleep(max(0.0, self._crashes.retry_at - time.monotonic()))
            # Asked each time, as the daemon may have been restarted or reloaded since.
            await self._prepare(await Inquiry(self._address, self._key, self._env).terms(self._patience))
            for _ in range(wanted - len(self._workers)):
                self._workers.add(worker := asyncio.create_task(self._run_worker()))
                worker.add_done_callback(self._workers.discard)
            await asyncio.wait(self._workers, return_when=asyncio.FIRST_COMPLETED)

    async def _prepare(self, terms: link.Terms) -> None:
        if self._loaded and self._loaded.template.alive and terms == self._terms:
            return
        config = under_terms(self._config, self._env, terms.settings)
        spec = WorkerSpec.of(config, self._env, self._node.run_dir.path, self._address)
        self._loaded, self._terms = await self._node.load(spec.model_copy(update={"key": self._key})), terms
        if problem := difference(self._env, self._loaded.info.fingerprints, terms.fingerprints):
            raise SetupError(f"this machine cannot join the daemon at {self._address}: {problem}")
        log.info("joining", address=self._address, fingerprint=self._loaded.info.fingerprint)

    async def _run_worker(self) -> None:
        worker, started = f"{self._node.run_dir.id}-w{next(self._numbers)}", time.monotonic()
        cause = await self._node.run(worker)
        now = time.monotonic()
        if cause is None or now - started >= STABLE_SECONDS:
            self._crashes.clear()
        elif started > self._crashes.last_at:  # Workers that die together count once.
            self._crashes.add(cause, now)
        if cause:
            log.error("worker died", worker=worker, cause=cause, in_a_row=self._crashes.count)
        await asyncio.sleep(max(0.0, started + MIN_LIFE - now))

    async def _drain(self) -> None:
        if not self._workers:
            return
        log.info("draining; signal again to stop at once", grace=self._config.drain_timeout)
        leaving_file(self._node.run_dir.path).touch()
        await self._unless_signalled(
            asyncio.create_task(asyncio.wait(set(self._workers), timeout=self._config.drain_timeout))
        )

    async def _unless_signalled(self, job: asyncio.Task) -> None:
        signalled = asyncio.create_task(self._signals.get())
        await asyncio.wait((job, signalled), return_when=asyncio.FIRST_COMPLETED)
        signalled.cancel()
        job.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await job
