"""A machine other than the broker's: its run folder, its templates, and the workers that they fork."""

import asyncio
import itertools
from dataclasses import dataclass

from ...protocol.messages import EnvInfo
from ...system.linux import describe_exit, mark_for
from ..broker.supervisor import start_template
from ..rundir import RunDir, last_words
from ..worker.launcher import Template
from ..worker.lease import LEASE_RAN_OUT
from ..worker.spec import WorkerSpec, template_command


@dataclass(slots=True, eq=False)
class Loaded:
    template: Template
    info: EnvInfo
    workers: int = 0


class Node:
    def __init__(self, state_dir: str | None) -> None:
        self.run_dir = RunDir(state_dir)
        self.run_dir.sweep_predecessors()
        self._loaded: list[Loaded] = []  # The last is current.
        self._exits: dict[str, asyncio.Future[str]] = {}
        self._numbers = itertools.count(1)

    async def load(self, spec: WorkerSpec) -> Loaded:
        spec = spec.model_copy(update={"daemon": self.run_dir.id, "run_dir": self.run_dir.path, "remote": True})
        template = Template(self._new_mark(), self._on_exit)
        loaded = Loaded(template, await start_template(template, template_command(spec.env.python), spec))
        self._loaded.append(loaded)
        await self._close_unused()
        return loaded

    async def run(self, worker: str) -> str | None:
        """One worker's life, on the code last loaded. Completes "the worker ...", or is None if it was told to stop."""
        loaded = self._loaded[-1]
        if not loaded.template.alive:
            return "had no template"
        exited = self._exits[worker] = asyncio.get_running_loop().create_future()
        loaded.workers += 1
        loaded.template.spawn(worker, self._new_mark())
        cause = await asyncio.shield(exited)
        loaded.workers -= 1
        said = last_words(self.run_dir.path, worker)
        self.run_dir.sweep_worker(worker)
        await self._close_unused()
        if said.startswith(LEASE_RAN_OUT):
            return f"ended itself, as it was cut off from the daemon or stuck (stall_timeout):\n{said}"
        if cause == describe_exit(0):
            return None
        return f"{cause}:\n{said}" if said else cause

    async def close(self) -> None:
        """End every worker, and remove all that they left."""
        closing, self._loaded = self._loaded, []
        await asyncio.gather(*(loaded.template.close() for loaded in closing))
        await self.run_dir.close()

    async def _close_unused(self) -> None:
        unused = [loaded for loaded in self._loaded[:-1] if not loaded.workers]
        self._loaded = [loaded for loaded in self._loaded if loaded not in unused]
        await asyncio.gather(*(loaded.template.close() for loaded in unused))

    def _on_exit(self, worker: str, cause: str) -> None:
        self._exits.pop(worker).set_result(cause)

    def _new_mark(self) -> int:
        return mark_for(self.run_dir.id, next(self._numbers))
