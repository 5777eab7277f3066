"""The broker's side of `--launcher ray`.

Ray's client starts threads, and ends its process if it loses the cluster. So it runs in a child, `driver`, which
stands in for a template: the broker asks it for workers and hears of their exits in the same words.
"""

import importlib.util
import sys

from ...protocol.errors import SetupError, missing_extra
from ...protocol.messages import EnvInfo
from ..access.keys import new_pair
from ..access.zap import Access
from ..broker.supervisor import start_template
from ..config import Config
from ..worker.launcher import Template
from ..worker.spec import WorkerSpec


class RayCluster:
    def __init__(self, config: Config, access: Access) -> None:
        if access.keys is None or not config.bind.startswith("tcp://"):
            raise SetupError(
                "Ray's workers reach the daemon over TCP, with keys. Run `rolloutd keygen keys`, and add "
                "--keys keys --bind tcp://HOST:PORT, with an address that the nodes can reach."
            )
        if not importlib.util.find_spec("ray"):
            raise missing_extra("--launcher ray", "ray")
        self._config = config
        self._key = new_pair() | {"server_key": access.keys.public_key}  # It is good for this run alone.
        access.own_workers.add(self._key["public_key"])

    async def start(self, template: Template, spec: WorkerSpec) -> EnvInfo:
        config = self._config
        spec = spec.model_copy(update={"link": config.ray.advertise or config.bind, "key": self._key, "remote": True})
        command = [sys.executable, "-P", "-m", f"{__package__}.ray_driver"]
        return await start_template(template, command, spec, ray=config.ray.model_dump(mode="json"), keys=config.keys)
