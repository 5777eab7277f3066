"""What runs in a Ray actor: one worker, below a template of its own. The actor holds the worker's resources."""

import os
from importlib.metadata import version
from typing import Any

import msgspec

from ...protocol.errors import SetupError
from ...system.linux import describe_exit
from ..config import Config
from ..daemon import raise_descriptor_limit
from ..observe.logs import configure_logs
from ..worker.spec import WorkerSpec
from .node import Node
from .shipping import CODE


class Seat:
    def __init__(self) -> None:
        self._node: Node | None = None

    async def load(self, spec_json: str, state_dir: str | None, release: str) -> dict[str, Any]:
        """Answers as a template does."""
        if (ours := version("rolloutd")) != release:
            return {"failed": f"a node has rolloutd {ours}, and the daemon {release}. Install the same on both."}
        spec = WorkerSpec.model_validate_json(spec_json)
        configure_logs(spec.log_level, spec.log_format, env=spec.name)
        raise_descriptor_limit(Config(envs={spec.name: spec.env}))
        try:
            self._node = Node(state_dir)
            os.chdir(CODE)
            return {"loaded": msgspec.to_builtins((await self._node.load(spec)).info)}
        except SetupError as error:
            return {"failed": str(error).removeprefix(f"cannot load {spec.name}: ")}  # The broker says so itself.

    async def run(self, worker: str) -> str:
        """Completes "the worker ..."."""
        cause = await self._node.run(worker) if self._node else "was stopped before it started"
        return cause or describe_exit(0)

    async def close(self) -> None:
        """End the worker, and remove all that it left. Ray would just kill us."""
        node, self._node = self._node, None
        if node:
            await node.close()
