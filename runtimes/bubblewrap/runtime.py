"""The `bubblewrap` runtime. runtimes/local/confine.py holds the steps that follow bwrap's."""

import asyncio
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...protocol.errors import SetupError
from ...system.folders import remove_tree
from ..disks import buildah
from ..disks.cache import Disk, DiskCache, Draft
from ..disks.images import ImageSource
from ..disks.setup import add_venv
from ..local.confine import WORKDIR
from ..local.runtime import LocalRuntime, try_plan
from ..runtime import refuse
from ..sandbox import HostAccess, Sandbox
from ..spec import MIB, SandboxSpec
from . import rooted
from .plan import ALTERNATIVES, RESERVED, SOCKETS, BubblewrapOptions, host_variables, make_plan, view_arguments

_MIN_MEMORY = 32 * MIB


class BubblewrapRuntime(LocalRuntime):
    Options = BubblewrapOptions
    unpacks_images = True
    _overlay: str | None = None  # An overlay's options here, or None if disks are copied. Set by `disk_format`.

    @classmethod
    def check_host(cls, options: BubblewrapOptions) -> None:
        plan = make_plan(SandboxSpec(), options, view_arguments(SandboxSpec(), options.venv, None))
        if fault := try_plan(plan, ("python", "-I", "-S", "-c", ""), host_variables(options.venv)):
            raise SetupError(
                f"bubblewrap does not work here: {fault}\nIt needs user namespaces (see the sysctls "
                "user.max_user_namespaces and kernel.apparmor_restrict_unprivileged_userns), which most containers "
                f"forbid, and a Python whose files its user may read. Allow these, or {ALTERNATIVES}."
            )

    @classmethod
    def check_spec(cls, spec: SandboxSpec, options: BubblewrapOptions) -> None:
        refuse("bubblewrap", spec, "checkpoint", instead="--runtime prime")
        refuse("bubblewrap", spec, "cpu", "gpu", instead="--runtime container or prime")
        if spec.image or spec.dockerfile:
            buildah.check_buildah()
        if isinstance(spec.network, tuple):
            raise SetupError(
                'the bubblewrap runtime cannot enforce a network allow-list. Ask for "none" or "open", '
                "or use --runtime prime."
            )
        if spec.memory and spec.memory < _MIN_MEMORY:
            raise SetupError(f"a bubblewrap sandbox needs memory of 32MiB or more, not {int(spec.memory)} bytes.")
        for mount in spec.mounts:
            if not os.path.exists(mount.source):
                raise SetupError(f"{mount.source} cannot be mounted in the sandbox: it does not exist.")
            if mount.target in RESERVED:
                raise SetupError(f"{mount.target} is the sandbox's own. Mount {mount.source} below it, or elsewhere.")

    async def create(self, name: str, spec: SandboxSpec, sockets: Path) -> Sandbox:
        if spec.user or spec.workdir not in (None, WORKDIR):
            return await self.create_from(name, spec, sockets, None)
        plan = make_plan(spec, self.options, view_arguments(spec, self.options.venv, sockets))
        sandbox = await self.launch(name, plan, WORKDIR, _access(spec), host_variables(self.options.venv))
        sandbox.command_defaults.user = rooted.SANDBOX_USER
        return sandbox

    async def create_from(
        self, name: str, spec: SandboxSpec, sockets: Path, disk: Disk | None, draft: Draft | None = None
    ) -> Sandbox:
        start = rooted.plan_start(spec, self.options, sockets, disk, draft, self._overlay)
        sandbox = await self.launch(name, start.plan, start.workdir, _access(spec), start.variables)
        sandbox.command_defaults = start.defaults
        if draft and spec.setup and "config" not in draft.data:
            await add_venv(sandbox, rooted.VENV)
        return sandbox

    async def disk_format(self, cache_dir: Path) -> Any:
        self._overlay = await asyncio.to_thread(rooted.try_overlay, self.options, cache_dir)
        return self._overlay, rooted.layer_owners(self.options), self.options.user

    async def base_of(self, spec: SandboxSpec) -> Any:
        return host_variables(self.options.venv), os.path.realpath(sys.executable)

    async def build(self, source: ImageSource, variables: Mapping[str, str], draft: Draft, cache: DiskCache) -> None:
        await buildah.build(source, variables, draft, cache, rooted.layer_owners(self.options), not self._overlay)
        rooted.note_accounts(draft)

    async def save(self, sandbox: Sandbox, draft: Draft) -> None:
        await self.destroy(sandbox.name)
        await asyncio.to_thread(remove_tree, draft.folder / "work")
        below = draft.data.get("layers", []) if self._overlay else []
        draft.data["layers"] = [draft.key, *below]
        if "config" in draft.data:
            rooted.note_accounts(draft)

    async def discard(self, disk: Disk) -> None:
        if os.geteuid() != 0 and (store := disk.folder / "store").exists():  # Its files have subordinate ids.
            await asyncio.to_thread(subprocess.run, ["buildah", "unshare", "rm", "-rf", store], capture_output=True)


def _access(spec: SandboxSpec) -> HostAccess:
    return HostAccess("loopback" if spec.network == "open" else "socket", SOCKETS)
