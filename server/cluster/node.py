"""A machine other than the broker's: its run folder, its templates, and the workers that they fork."""

import asyncio
import contextlib

import zmq

from ...protocol import link
from ...protocol.keys import ClientKey
from ...protocol.messages import EnvInfo
from ...system.linux import describe_exit
from ...system.sockets import Dealer
from ...system.template import Template
from ..config import WorkerSpec
from ..rundir import RunDir
from ..worker.launcher import start_template
from ..worker_files import crash_file, last_words, lease_file, read_evidence

REPORT_TIMEOUT = 2.0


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
        self._spec = spec
        await self._close_unused()
        return info

    async def run(self, worker: str) -> tuple[str | None, bool]:
        """Run one worker on the code last loaded.

        Gives words that complete "the worker ...", or None after a Stop, and whether a request's code crashed it.
        """
        cause = await asyncio.shield(self._templates[-1].fork(worker, self.run_dir.new_mark()))
        said, stacks = (last_words(file(self.run_dir.path, worker)) for file in (crash_file, lease_file))
        evidence = read_evidence(self.run_dir.path, worker, None if stacks else cause)
        self.run_dir.sweep_worker(worker)
        if stacks:
            cause = f"ended itself, as it was cut off from the daemon or stuck (stall_timeout):\n{stacks}"
        elif cause == describe_exit(0) and not evidence.executing:
            cause = None
        elif said:
            cause = f"{cause}:\n{said}"
        if cause:
            await self._report(link.Died(worker, cause, evidence.executing, evidence.crashed))
        await self._close_unused()
        return cause, evidence.crashed and bool(evidence.executing)

    async def close(self) -> None:
        """End every worker, and remove all that they left."""
        closing, self._templates = self._templates, []
        await asyncio.gather(*(template.aclose() for template in closing))
        await self.run_dir.close()

    async def _report(self, death: link.Died) -> None:
        """Tell the daemon. If this is late or lost, the daemon sees a lost connection, which blames no request."""
        answered, key = asyncio.Event(), ClientKey(**self._spec.key) if self._spec.key else None

        def end(*_: object) -> None:
            answered.set()

        with (
            contextlib.suppress(TimeoutError, zmq.ZMQError),
            contextlib.closing(Dealer(self._spec.link, key, "worker.key", end, end, on_closed=end)) as dealer,
        ):
            dealer.send((link.LINK, link.encode(death)))
            await asyncio.wait_for(answered.wait(), REPORT_TIMEOUT)

    async def _close_unused(self) -> None:
        unused = [template for template in self._templates[:-1] if not template.children]
        self._templates = [template for template in self._templates if template not in unused]
        await asyncio.gather(*(template.aclose() for template in unused))
