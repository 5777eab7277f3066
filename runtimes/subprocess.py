"""Commands in a private folder. This is no isolation."""

import asyncio
import os
import posixpath
import subprocess
import sys
from pathlib import Path
from typing import Any

import structlog

from ..protocol.errors import SetupError
from .disks.cache import Disk, Draft
from .disks.setup import add_venv
from .errors import SandboxStartError
from .folders import in_thread
from .local import family
from .local.confine import WORKDIR
from .local.keeper import remove_folder
from .local.runtime import MARKS, LocalRuntime, first_mark
from .owner import Owner
from .runtime import refuse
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
        refuse("subprocess", spec, "dockerfile", "user", instead="--runtime bubblewrap or container")
        for target in cls.adapt(spec).copies.values():
            if target.startswith(("/", "../")):
                raise SetupError(f"the subprocess runtime can copy only into the working folder, and not to {target}.")
        if not cls._warned:
            cls._warned = True
            log.warning(
                "the subprocess runtime is no isolation: the model's code can use this user's files and network, "
                "and a spec's image, limits, network and mounts are not enforced"
            )

    @classmethod
    def adapt(cls, spec: SandboxSpec) -> SandboxSpec:
        """The private folder stands for the spec's working folder."""
        if not spec.copies:
            return spec
        workdir = spec.workdir or WORKDIR
        copies = {
            source: posixpath.relpath(posixpath.join(workdir, target), workdir) + "/" * target.endswith("/")
            for source, target in spec.copies.items()
        }
        return spec.model_copy(update={"copies": copies})

    async def base_of(self, spec: SandboxSpec) -> Any:
        return sys.executable

    async def create_from(
        self, name: str, spec: SandboxSpec, sockets: Path, disk: Disk | None, draft: Draft | None = None
    ) -> Sandbox:
        sandbox = await self.create(name, spec, sockets)
        folder = self._made[name][0]
        if disk:
            await in_thread(_restore, disk, folder)
        elif spec.setup:
            await add_venv(sandbox, f"{folder}/venv")
        sandbox.command_defaults.env["PATH"] = f"{folder}/venv/bin:{_search_path()}"
        return sandbox

    async def save(self, sandbox: Sandbox, draft: Draft) -> None:
        folder = draft.data["folder"] = self._made[sandbox.name][0]
        await asyncio.to_thread(_copy, folder, str(draft.folder / "root"))

    async def create(self, name: str, spec: SandboxSpec, sockets: Path) -> Sandbox:
        folder, mark = self._made[name] = os.path.realpath(self.owner.folder / name), first_mark()
        env = {
            "PATH": _search_path(),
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


def _search_path() -> str:
    return f"{os.path.dirname(sys.executable)}:{os.environ.get('PATH', os.defpath)}"


def _copy(source: str, target: str) -> None:
    copied = subprocess.run(["cp", "-a", "--reflink=auto", f"{source}/.", target], capture_output=True, text=True)
    if copied.returncode:
        raise SandboxStartError(f"the prepared disk could not be copied: {copied.stderr[-500:]}")


def _restore(disk: Disk, folder: str) -> None:
    _copy(str(disk.folder / "root"), folder)
    old = os.fsencode(disk.data["folder"])
    for pattern in ("bin/*", "lib/*/site-packages/*.pth", "lib/*/site-packages/__editable__*.py"):
        for path in Path(folder, "venv").glob(pattern):  # These name the folder in which `setup` ran.
            if path.is_file() and not path.is_symlink() and old in (text := path.read_bytes()) and b"\0" not in text:
                path.write_bytes(text.replace(old, os.fsencode(folder)))


def _clear_up(folder: str, first: int) -> None:
    """Do the work of a keeper that was killed."""
    if first > MARKS:  # Otherwise the host had set the limit, and other processes share it.
        ours = range(first - MARKS // 2, first + 1)
        family.end(lambda: [member for member in family.everyone() if (family.mark_of(member) or 0) in ours])
    remove_folder(folder)
