"""The broker's side of `--launcher ray`.

Ray's client starts threads, and ends its process if it loses the cluster. So it runs in a child, `ray_driver`,
which stands in for a template: the broker asks it for workers and hears of their exits in the same words.
"""

import importlib.util

from ...protocol.errors import SetupError, missing_extra
from ...protocol.messages import EnvInfo
from ...system.helper import module_command
from ...system.template import Template
from ..access.keys import new_pair
from ..access.zap import Access
from ..config import Config, RaySettings, WorkerSpec
from ..worker.launcher import start_template


class RaySpec(WorkerSpec):
    """The settings that the driver gets."""

    ray: RaySettings
    keys: str | None  # The daemon's key file, which must not be shipped.


class RayLauncher:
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

    async def start(self, spec: WorkerSpec, mark: int) -> tuple[Template, EnvInfo]:
        config = self._config
        remote = {"link": config.ray.advertise or config.bind, "key": self._key, "remote": True}
        spec = RaySpec.model_validate(dict(spec) | remote | {"ray": config.ray, "keys": config.keys})
        return await start_template(spec, mark, module_command(f"{__package__}.ray_driver"))
