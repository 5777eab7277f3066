"""A verifiers taskset that lists a running daemon's tasks, for trainers on verifiers 0.3 and 0.4.

It is installed under the top-level name `rolloutd_taskset`, because verifiers finds a taskset by such a name.
"""

# pyright: reportMissingImports=false

import os
from collections.abc import Iterator

import verifiers.v1 as vf

from rolloutd.clients import Client
from rolloutd.protocol.frames import DEFAULT_ADDRESS

__all__ = ["DaemonTaskset"]

PAGE = 1000


class DaemonTasksetConfig(vf.TasksetConfig):
    address: str = os.environ.get("ROLLOUTD_CONNECT") or DEFAULT_ADDRESS
    """The daemon's endpoint: the same one that runs the rollouts."""
    env: str | None = None
    """Which environment, if the endpoint serves several."""
    timeout: float = 600.0
    """Seconds to wait for the daemon to be ready."""


class DaemonTaskData(vf.TaskData):
    rolloutd_task: int
    """The task's index in the daemon. `idx` would not do: verifiers may renumber it."""


class DaemonTask(vf.Task[DaemonTaskData]):
    """The daemon runs and scores it, so it has no behaviour here."""


class DaemonTaskset(vf.Taskset[DaemonTask, DaemonTasksetConfig]):
    def load(self) -> list[DaemonTask]:
        return [
            DaemonTask(DaemonTaskData(idx=idx, rolloutd_task=idx, prompt=prompt), self.config.task)
            for idx, prompt in enumerate(self._prompts())
        ]

    def _prompts(self) -> Iterator[str | None]:
        env = self.config.env
        with Client(self.config.address) as client:
            client.wait_ready(timeout=self.config.timeout, env=env)
            total, listed = client.info(env=env).num_tasks, 0
            while listed < total and (page := client.tasks(listed, min(PAGE, total - listed), env=env)):
                listed += len(page)
                for fields in page:
                    prompt = fields.get("prompt")
                    # The stock client cannot send a lone surrogate.
                    yield prompt.encode(errors="replace").decode() if isinstance(prompt, str) else None
