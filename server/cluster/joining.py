"""`rolloutd worker`: keeps this machine's workers joined to a daemon on another."""

import asyncio
import contextlib
import itertools
import signal
import time
from pathlib import Path

import msgspec
import structlog
import uvloop
import zmq

from ...pool.scaling import STABLE_SECONDS, Crashes
from ...protocol import link
from ...protocol.addresses import normal_address
from ...protocol.errors import SetupError, Unreachable
from ...protocol.keys import ClientKey, parse_client_key
from ...system.linux import set_title
from ...system.sockets import Dealer
from ...system.tasks import BackgroundTasks, run_all
from ..config import Config, WorkerSpec
from ..observe.logs import configure_logs
from ..worker.launcher import allow_full_workers
from ..worker_files import leaving_file
from .node import Node
from .terms import difference, under_terms

log = structlog.get_logger()

MIN_LIFE = 0.5  # Seconds from a worker's start to that of its replacement, however cleanly it ends.
ASK_EVERY = 0.5
_SAY_WAITING_AFTER = 3.0


def join(config: Config, address: str, key_file: str | None, patience: float) -> None:
    """Run until drained. Raises SetupError if the daemon refuses us, and Unreachable if it stays away."""
    if len(config.envs) != 1:
        raise SetupError(f"name one of {', '.join(config.envs)}, and run `rolloutd worker` once for each")
    [(name, env)] = config.envs.items()
    if not env.workers[1]:
        raise SetupError("--workers must be at least 1")
    try:
        address = normal_address(address)
        key = parse_client_key(Path(key_file).read_bytes(), key_file) if key_file else None
    except OSError as error:
        raise SetupError(f"cannot read {key_file}: {error.strerror}. `rolloutd keygen` makes worker.key.") from None
    except ValueError as error:
        raise SetupError(f"bad --connect: {error}") from None

    set_title(f"join {name} to {address}")
    configure_logs(config.log_level, config.log_format, env=name)
    allow_full_workers(config.envs)
    uvloop.run(JoinedMachine(config, address, None if address.startswith("ipc://") else key, patience).run())


async def ask_for_terms(address: str, key: ClientKey | None, env: str, patience: float) -> link.Terms:
    """Raises SetupError if the daemon refuses this machine, and Unreachable after `patience` seconds with no answer."""
    loop = asyncio.get_running_loop()
    answers: asyncio.Queue[link.Terms | str] = asyncio.Queue()  # Text is a refusal.

    def ask() -> None:
        if dealer.connected:  # Or questions would pile up for a daemon that is away.
            dealer.send((link.LINK, link.encode(link.Inquire(env))))

    def on_answer(frames: list[zmq.Frame]) -> None:
        try:
            answer = link.decode_order(frames[0].bytes)
        except msgspec.DecodeError:
            answer = link.Stop("it does not speak as this release does. Run the same release on both machines.")
        if isinstance(answer, link.Terms):
            answers.put_nowait(answer)
        elif isinstance(answer, link.Stop) and answer.refusal:
            answers.put_nowait(f"the daemon at {address} refused this machine: {answer.refusal}")

    try:
        dealer = Dealer(address, key, "worker.key", on_answer, answers.put_nowait, on_connected=ask)
    except zmq.ZMQError as error:
        raise SetupError(f"cannot connect to {address}: {error}") from None
    waiting = loop.call_later(_SAY_WAITING_AFTER, lambda: log.warning("waiting for the daemon", at=address))
    give_up = loop.time() + patience
    with contextlib.closing(dealer):
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    answer = await asyncio.wait_for(answers.get(), ASK_EVERY)
                    break
                if loop.time() > give_up:
                    raise Unreachable(
                        f"no daemon at {address} was ready for workers within {patience:g} s. "
                        "Check --connect and the daemon's --bind, or raise --wait."
                    )
                ask()
        finally:
            waiting.cancel()
    if isinstance(answer, str):
        raise SetupError(answer)
    return answer


class JoinedMachine:
    def __init__(self, config: Config, address: str, key: ClientKey | None, patience: float) -> None:
        self._config, self._address, self._key, self._patience = config, address, key, patience
        [self._env] = config.envs
        self._terms: link.Terms | None = None  # Those that the current template was loaded under.
        self._workers = BackgroundTasks()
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
            await run_all(self._keep_workers(), self._signals.get(), until=asyncio.FIRST_COMPLETED)
        log.info("stopped")

    async def _keep_workers(self) -> None:
        wanted = self._config.envs[self._env].workers[1]
        while True:
            await asyncio.sleep(max(0.0, self._crashes.retry_at - time.monotonic()))
            # Asked each time, as the daemon may have been restarted or reloaded since.
            await self._prepare(await ask_for_terms(self._address, self._key, self._env, self._patience))
            for _ in range(wanted - len(self._workers)):
                self._workers.start(self._run_worker())
            await asyncio.wait(set(self._workers), return_when=asyncio.FIRST_COMPLETED)

    async def _prepare(self, terms: link.Terms) -> None:
        if self._node.has_template and terms == self._terms:
            return
        config = under_terms(self._config, self._env, terms.settings)
        spec = WorkerSpec.of(config, self._env, self._node.run_dir.path, self._address)
        info = await self._node.load(spec.model_copy(update={"key": self._key and msgspec.structs.asdict(self._key)}))
        self._terms = terms
        if problem := difference(self._env, info.fingerprints, terms.fingerprints):
            fix = "Give it the same files and flags."
            raise SetupError(f"this machine cannot join the daemon at {self._address}: {problem}. {fix}")
        log.info("joining", address=self._address, fingerprint=info.fingerprint)

    async def _run_worker(self) -> None:
        worker, started = f"{self._node.run_dir.id}-w{next(self._numbers)}", time.monotonic()
        cause, by_task = await self._node.run(worker)
        now = time.monotonic()
        if cause is None or by_task or now - started >= STABLE_SECONDS:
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
        await run_all(
            self._workers.wait(self._config.drain_timeout), self._signals.get(), until=asyncio.FIRST_COMPLETED
        )
