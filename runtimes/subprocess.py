"""Commands in a private folder. This is no isolation."""

import asyncio
import os
import sys
from pathlib import Path
from typing import Any

import structlog

from .local import family
from .local.keeper import remove_folder
from .local.runtime import MARKS, LocalRuntime, first_mark
from .owner import Owner
from .sandbox import HostAccess, Sandbox
from .spec import SandboxSpec

log = structlog.get_logger()


class SubprocessRuntime(LocalRuntime):
    _warned = False

    def __init__(self, name: str, options: Any, owner: Owner) -> None:
        super().__init__(name, options, owner)
        self._made: dict[str, tuple[str, int]] = {}  # name: folder and first mark

    @classmethod
    def check_spec(cls, spec: SandboxSpec, options: Any) -> None:
        if not cls._warned:
            cls._warned = True
            log.warning(
                "the subprocess runtime is no isolation: the model's code can use this user's files and network, "
                "and a spec's image, limits, network and mounts are not enforced"
            )

    async def create(self, name: str, spec: SandboxSpec, sockets: Path) -> Sandbox:
        folder, mark = self._made[name] = os.path.realpath(self.owner.folder / name), first_mark()
        env = {
            "PATH": f"{os.path.dirname(sys.executable)}:{os.environ.get('PATH', os.defpath)}",
            "HOME": f"{folder}/tmp",
            "TMPDIR": f"{folder}/tmp",
            "LANG": "C.UTF-8",
        }
        host = HostAccess("loopback", str(sockets))
        return await self.launch(name, {"folder": folder, "mark": mark}, f"{folder}/work", host, env)

    async def destroy(self, name: str) -> None:
        await super().destroy(name)
        if (made := self._made.pop(name, None)) and os.path.lexists(made[0]):
            await asyncio.to_thread(_clear_up, *made)


def _clear_up(folder: str, first: int) -> None:
    """Do the work of a keeper that was killed."""
    if first > MARKS:  # Otherwise the host had set the limit, and other processes share it.
        ours = range(first - MARKS // 2, first + 1)
        family.end(lambda: [member for member in family.everyone() if (family.mark_of(member) or 0) in ours])
    remove_folder(folder)
