"""A machine other than the broker's: its run folder, its templates, and the workers that they fork."""

import asyncio

from ...protocol.messages import EnvInfo
from ...system.linux import describe_exit
from ...system.template import Template
from ..config import WorkerSpec
from ..rundir import RunDir, crash_file, last_words, lease_file
from ..worker.launcher import start_template


class Node:
    def __init__(self, state_dir: str | None) -> None:
        self.run_dir = RunDir(state_dir)
        self.run_dir.sweep_predecessors()
        self._templates: list[Template] = []  # The last is current.

    @property
    def has_template(self) -> bool:
        return bool(self._templates) and self._templates[-1].alive

    async def load(self, spec: WorkerSpec) -> EnvInfo:
        spec = spec.model_copy(update={"daemon": self.run_dir.id, "run_dir": self.run_dir.path, "remote": True})
        template, info = await start_template(spec, self.run_dir.new_mark())
        self._templates.append(template)
        await self._close_unused()
        return info

    async def run(self, worker: str) -> str | None:
        """Run one worker on the code last loaded. Gives words that complete "the worker ...", or None after a Stop."""
        cause = await asyncio.shield(self._templates[-1].fork(worker, self.run_dir.new_mark()))
        said, stacks = (last_words(file(self.run_dir.path, worker)) for file in (crash_file, lease_file))
        self.run_dir.sweep_worker(worker)
        await self._close_unused()
        if stacks:
            return f"ended itself, as it was cut off from the daemon or stuck (stall_timeout):\n{stacks}"
        if cause == describe_exit(0):
            return None
        return f"{cause}:\n{said}" if said else cause

    async def close(self) -> None:
        """End every worker, and remove all that they left."""
        closing, self._templates = self._templates, []
        await asyncio.gather(*(template.aclose() for template in closing))
        await self.run_dir.close()

    async def _close_unused(self) -> None:
        unused = [template for template in self._templates[:-1] if not template.children]
        self._templates = [template for template in self._templates if template not in unused]
        await asyncio.gather(*(template.aclose() for template in unused))
