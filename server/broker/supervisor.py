"""Keeps a launcher for each generation of each environment's code: the first load, reloads, and a lost template."""

import asyncio
import contextlib
import itertools
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec
import structlog

from ...pool import events as e
from ...pool.fleet import Fleet
from ...protocol.errors import NotReady, SetupError
from ...protocol.link import Hello
from ...protocol.messages import EnvInfo
from ...system.linux import mark_for
from ..cluster.terms import difference
from ..worker.launcher import Launcher, Template
from ..worker.spec import WorkerSpec, template_command

if TYPE_CHECKING:
    from ..cluster.ray_launcher import RayCluster
    from .broker import Broker

log = structlog.get_logger()

ROLL_SECONDS = 30.0


@dataclass(slots=True, eq=False)
class Generation:
    env: str
    launcher: Launcher
    info: EnvInfo
    workers: set[str] = field(default_factory=set)
    # Resolves when its first worker is ready (None) or has died (the cause).
    verdict: asyncio.Future[str | None] = field(default_factory=asyncio.Future)


async def start_template(template: Template, command: list[str], spec: WorkerSpec, **more: Any) -> EnvInfo:
    """`more` travels with the spec, for a command that stands in for a template."""
    timeout = spec.env.start_timeout
    try:
        async with asyncio.timeout(timeout):
            return msgspec.convert(await template.start(command, spec.model_dump(mode="json") | more), EnvInfo)
    except TimeoutError:
        raise SetupError(f"cannot load {spec.name}: it took over {timeout:g} s (start_timeout)") from None
    except SetupError as error:
        raise SetupError(f"cannot load {spec.name}: {error}") from None


class Supervisor:
    def __init__(self, broker: "Broker") -> None:
        self.infos: dict[str, EnvInfo] = {}  # Of the environments that have loaded.
        self.ray: RayCluster | None = None  # Where workers go, if not on this machine.
        self._broker = broker
        self._generations: dict[tuple[str, int], Generation] = {}
        self._in_use: dict[str, set[int]] = {env: {0} for env in broker.config.envs}  # Two during a reload.
        self._loading: dict[tuple[str, int], asyncio.Task[Generation]] = {}
        self._workers: dict[str, Generation] = {}
        self._withdrawn: set[str] = set()
        self._numbers = itertools.count(1)  # For generations and for marks.
        self._tasks: set[asyncio.Task[Any]] = set()
        self._one_reload = asyncio.Lock()
        self._closed = False

    @property
    def has_linked_workers(self) -> bool:
        return not self._workers.keys().isdisjoint(self._broker.workers.linked)

    async def load(self, env: str) -> None:
        self.infos[env] = (await self._load_once(env, 0)).info
        self._broker.feed(e.Reload(env, 0))

    async def wait_for_worker(self, env: str) -> None:
        if cause := await self._verdict(self._generations[env, 0]):
            raise SetupError(f"cannot start {env}: its first worker {cause}")

    async def reload(self) -> None:
        """Raises NotReady, naming each environment that keeps its old workers."""
        async with self._one_reload:
            problems = await asyncio.gather(*map(self._reload, list(self.infos)))
        if any(problems):
            raise NotReady("\n".join(filter(None, problems)))

    def spawn(self, worker: str, env: str, number: int) -> None:
        if self._closed:
            return
        generation = self._generations.get((env, number))
        if generation and generation.launcher.alive:
            self._launch(worker, generation)
        else:
            self._in_background(self._spawn_after_load(worker, env, number))

    def kill(self, worker: str, cause: str | None = None) -> None:
        if generation := self._workers.get(worker):
            generation.launcher.kill(worker)
            if cause:
                _decide(generation, cause)

    def withdraw(self, worker: str) -> None:
        """It is no longer wanted, and has not started. Left waiting, it would have Ray add a node for it."""
        if self.ray and worker in self._workers:
            self._withdrawn.add(worker)
            self.kill(worker)

    def env_of(self, worker: str) -> str | None:
        return self._workers[worker].env if worker in self._workers else None

    def mismatch(self, hello: Hello) -> str | None:
        """How a worker on another machine differs from the pool's, if it does."""
        generation = self._workers.get(hello.worker)
        ours = generation.info if generation else self.infos[hello.env]
        return difference(hello.env, hello.fingerprints, ours.fingerprints)

    def on_ready(self, worker: str) -> None:
        if generation := self._workers.get(worker):
            _decide(generation, None)

    def on_exit(self, worker: str, cause: str) -> None:
        if generation := self._workers.pop(worker, None):
            generation.workers.remove(worker)
            if worker not in self._withdrawn:
                _decide(generation, cause)
            self._withdrawn.discard(worker)
            self._close_unused()

    def stop_spawning(self) -> None:
        self._closed = True
        for task in self._loading.values():
            task.cancel()

    async def close(self) -> None:
        closing = [generation.launcher.close() for generation in self._generations.values()]
        self._generations.clear()
        await asyncio.gather(*closing, *self._tasks, *self._loading.values(), return_exceptions=True)

    async def _reload(self, env: str) -> str | None:
        fleet = self._broker.scheduler.fleets[env]
        old, new = fleet.generation, next(self._numbers)
        self._in_use[env].add(new)
        try:
            generation = await self._load_once(env, new)
            self._broker.feed(e.Reload(env, new))
            if cause := await self._verdict(generation):
                self._broker.feed(e.Reload(env, old))
                raise SetupError(f"cannot start {env}: its first worker {cause}")
        except SetupError as error:
            log.error("reload failed, so the old workers stay", env=env, cause=str(error))
            return f"{error}\nThe old workers of {env} keep serving."
        finally:
            self._in_use[env] = {fleet.generation}
            self._close_unused()
        self._adopt(generation)
        await self._wait_for_the_rest(fleet)
        log.info("reloaded", env=env, fingerprint=generation.info.fingerprint)
        return None

    async def _wait_for_the_rest(self, fleet: Fleet) -> None:
        """So that work sent after a reload meets the new code. Only for a while: a cluster may be short of room."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ROLL_SECONDS):
                while any(worker.generation not in (None, fleet.generation) for worker in fleet.ready_workers()):
                    await asyncio.sleep(0.01)

    async def _verdict(self, generation: Generation) -> str | None:
        return await generation.verdict if self._broker.config.envs[generation.env].workers[1] else None

    async def _spawn_after_load(self, worker: str, env: str, number: int) -> None:
        try:
            generation = await self._load_once(env, number)
        except SetupError as error:
            if env in self.infos:  # Otherwise the start fails, with this same error.
                self._broker.workers.on_exit(worker, f"had no template: {error}")
        else:
            self._launch(worker, generation)

    def _launch(self, worker: str, generation: Generation) -> None:
        self._workers[worker] = generation
        generation.workers.add(worker)
        generation.launcher.spawn(worker, self._new_mark())

    async def _load_once(self, env: str, number: int) -> Generation:
        key = env, number
        if key not in self._loading:
            self._loading[key] = asyncio.create_task(self._load(env, number))
            self._loading[key].add_done_callback(lambda _: self._loading.pop(key))
        return await asyncio.shield(self._loading[key])

    async def _load(self, env: str, number: int) -> Generation:
        broker = self._broker
        spec = WorkerSpec.of(broker.config, env, broker.run_dir.path, broker.run_dir.address("workers"))
        template = Template(self._new_mark(), broker.workers.on_exit, lambda lost: broker.feed(e.WorkersDoomed(lost)))
        if self.ray:
            info = await self.ray.start(template, spec)
        else:
            info = await start_template(template, template_command(spec.env.python), spec)
        generation = self._generations[env, number] = Generation(env, template, info)
        if env in self.infos and number == broker.scheduler.fleets[env].generation:
            self._adopt(generation)  # The template was lost, and the files may have changed since.
        return generation

    def _adopt(self, generation: Generation) -> None:
        before, self.infos[generation.env] = self.infos[generation.env], generation.info
        if generation.info.fingerprint != before.fingerprint:
            self._broker.workers.dismiss_joined(generation.env)

    def _close_unused(self) -> None:
        for (env, number), generation in list(self._generations.items()):
            if number not in self._in_use[env] and not generation.workers:
                del self._generations[env, number]
                self._in_background(generation.launcher.close())

    def _new_mark(self) -> int:
        return mark_for(self._broker.run_dir.id, next(self._numbers))

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _decide(generation: Generation, cause: str | None) -> None:
    if not generation.verdict.done():
        generation.verdict.set_result(cause)
