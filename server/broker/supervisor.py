"""Keeps a template for each generation of each environment's code: the first load, reloads, and a lost template."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

import structlog

from ...pool import events as e
from ...pool.fleet import Fleet
from ...protocol.errors import NotReady, SetupError
from ...protocol.messages import EnvInfo
from ...system.tasks import BackgroundTasks
from ...system.template import Template
from ..config import Config, WorkerSpec
from ..rundir import RunDir

log = structlog.get_logger()

ROLL_SECONDS = 30.0

Feed = Callable[[e.Event], None]
Launch = Callable[[WorkerSpec, int], Awaitable[tuple[Template, EnvInfo]]]  # The number is the template's mark.


@dataclass(slots=True, eq=False)
class Generation:
    """One load of an environment's code."""

    template: Template
    info: EnvInfo
    # Resolves when the first worker is ready (with None) or has died (with the cause).
    first_start: asyncio.Future[str | None] = field(default_factory=asyncio.Future)

    def note_start(self, failure: str | None) -> None:
        if not self.first_start.done():
            self.first_start.set_result(failure)


class Supervisor:
    def __init__(
        self, config: Config, run_dir: RunDir, launch: Launch, fleets: Mapping[str, Fleet], feed: Feed
    ) -> None:
        self.infos: dict[str, EnvInfo] = {}  # Of the environments that have loaded.
        self._config = config
        self._run_dir = run_dir
        self._launch = launch
        self._fleets = fleets
        self._feed = feed
        self._generations: dict[tuple[str, int], Generation] = {}
        self._in_use: dict[str, set[int]] = {env: {0} for env in config.envs}  # Two during a reload.
        self._loading: dict[tuple[str, int], asyncio.Task[Generation]] = {}
        self._numbers = itertools.count(1)
        self._loads = BackgroundTasks(quiet=True)
        self._closings = BackgroundTasks()
        self._one_reload = asyncio.Lock()

    async def load(self, env: str) -> None:
        self.infos[env] = (await self.generation(env, 0)).info
        self._feed(e.Reload(env, 0))

    async def wait_for_worker(self, env: str) -> None:
        await self._wait_for_first_start(env, self._generations[env, 0])

    async def reload(self) -> None:
        """Raises NotReady, naming each environment that keeps its old workers."""
        async with self._one_reload:
            problems = await asyncio.gather(*map(self._reload, list(self.infos)))
        if any(problems):
            raise NotReady("\n".join(filter(None, problems)))

    async def generation(self, env: str, number: int) -> Generation:
        """A generation with a live template, which is loaded first if there is none. Raises SetupError."""
        key = env, number
        if key in self._generations and self._generations[key].template.alive:
            return self._generations[key]
        if key not in self._loading:
            self._loading[key] = self._loads.start(self._load(env, number))
        return await asyncio.shield(self._loading[key])

    def close_unused(self) -> None:
        """End the templates of old generations whose workers have all exited."""
        for (env, number), generation in list(self._generations.items()):
            if number not in self._in_use[env] and not generation.template.children:
                del self._generations[env, number]
                self._closings.start(generation.template.aclose())

    async def aclose(self) -> None:
        await self._loads.aclose()
        while self._generations:
            self._closings.start(self._generations.popitem()[1].template.aclose())
        await self._closings.wait()

    async def _reload(self, env: str) -> str | None:
        fleet = self._fleets[env]
        old, new = fleet.generation, next(self._numbers)
        self._in_use[env].add(new)
        try:
            generation = await self.generation(env, new)
            self._feed(e.Reload(env, new))
            await self._wait_for_first_start(env, generation)
        except SetupError as error:
            if fleet.generation == new:
                self._feed(e.Reload(env, old))
            log.error("reload failed, so the old workers stay", env=env, cause=str(error))
            return f"{error}\nThe old workers of {env} keep serving."
        finally:
            self._in_use[env] = {fleet.generation}
            self.close_unused()
        self._adopt(env, generation.info)
        # Work sent after a reload should meet the new code. The wait is bounded, as a cluster may be short of room.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ROLL_SECONDS):
                while any(worker.generation not in (None, new) for worker in fleet.ready_workers()):
                    await asyncio.sleep(0.01)
        log.info("reloaded", env=env, fingerprint=generation.info.fingerprint)
        return None

    async def _wait_for_first_start(self, env: str, generation: Generation) -> None:
        if self._config.envs[env].workers[1] and (failure := await generation.first_start):
            raise SetupError(f"cannot start {env}: its first worker {failure}")

    async def _load(self, env: str, number: int) -> Generation:
        spec = WorkerSpec.of(self._config, env, self._run_dir.path, self._run_dir.address("workers"))
        try:
            template, info = await self._launch(spec, self._run_dir.new_mark())
        finally:
            del self._loading[env, number]
        template.on_lost = lambda workers: self._feed(e.TemplateLost(workers))
        self._generations[env, number] = Generation(template, info)
        if env in self.infos and number == self._fleets[env].generation:
            self._adopt(env, info)  # The template was lost, and the files may have changed since.
        return self._generations[env, number]

    def _adopt(self, env: str, info: EnvInfo) -> None:
        before, self.infos[env] = self.infos[env], info
        if info.fingerprint != before.fingerprint:
            # We cannot reload joined workers. Their machines start new ones, which are let in if their code matches.
            for worker in [worker for worker in self._fleets[env].workers.values() if worker.generation is None]:
                self._feed(e.RecycleWorker(worker.id))
