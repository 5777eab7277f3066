"""What runs in a Ray actor: one worker, below a template of its own. The actor holds the worker's resources."""

import os
from importlib.metadata import version

from ...protocol.errors import SetupError
from ...system.linux import describe_exit
from ...system.template import Loaded, LoadFailed
from ..config import WorkerSpec
from ..observe.logs import configure_logs
from ..worker.launcher import allow_full_workers
from .node import Node
from .shipping import CODE


class WorkerActor:
    def __init__(self) -> None:
        self._node: Node | None = None

    async def load(self, spec_json: str, state_dir: str | None, release: str) -> Loaded | LoadFailed:
        if (ours := version("rolloutd")) != release:
            return LoadFailed(f"a node has rolloutd {ours}, and the daemon {release}. Install the same on both.")
        spec = WorkerSpec.model_validate_json(spec_json)
        configure_logs(spec.log_level, spec.log_format, env=spec.name)
        allow_full_workers({spec.name: spec.env})
        try:
            self._node = Node(state_dir)
            os.chdir(CODE)
            return Loaded(await self._node.load(spec))
        except SetupError as error:
            return LoadFailed(str(error).removeprefix(f"cannot load {spec.name}: "))  # The broker says so itself.

    async def run(self, worker: str) -> str:
        """Run the worker, and give words that complete "the worker ..."."""
        cause = (await self._node.run(worker))[0] if self._node else "was stopped before it started"
        return cause or describe_exit(0)

    async def close(self) -> None:
        """End the worker, and remove all that it left. Ray would just kill us."""
        node, self._node = self._node, None
        if node:
            await node.close()
