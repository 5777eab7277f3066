"""The fields of an eval's tasks, which its rows hold so that a reply can be read beside the reference answer."""

import asyncio
from typing import Any

from ..clients import AsyncClient
from ..protocol.errors import RolloutdError
from ..protocol.recording import saved_fields

REMEMBERED = 256


class TaskFields:
    """Asks the daemon once for all of a task's rollouts."""

    def __init__(self, client: AsyncClient, env: str) -> None:
        self._client, self._env = client, env
        self._known: dict[int, dict[str, Any] | None] = {}
        self._asking: dict[int, asyncio.Lock] = {}

    async def of(self, task: int) -> dict[str, Any] | None:
        """None if the daemon cannot say, which must not cost a rollout."""
        async with self._asking.setdefault(task, asyncio.Lock()):
            if task not in self._known:
                try:
                    self._known[task] = saved_fields((await self._client.tasks(task, 1, self._env))[0])
                except (RolloutdError, IndexError, ValueError):
                    return None
                finally:
                    self._asking.pop(task, None)
                if len(self._known) > REMEMBERED:
                    del self._known[next(iter(self._known))]
            return self._known[task]
