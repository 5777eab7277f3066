"""The `container` runtime: each sandbox is a Docker or Podman container."""

import asyncio
import json
import os
import re
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from ...protocol.errors import SetupError
from ..errors import SandboxError, SandboxGone, SandboxStartError
from ..guest import WORKDIR
from ..owner import Owner
from ..runtime import Runtime, RuntimeOptions, refuse
from ..sandbox import HostAccess, Sandbox
from ..spec import GIB, SandboxSpec, Size
from ..sweep import remove_all
from .engine import Abilities, EngineError, abilities, connect, engine_call, find_engine
from .sandbox import KEEPER, ContainerLink, ContainerSandbox

if TYPE_CHECKING:
    from aiodocker import Docker

SOCKETS = "/run/rolloutd"
# What package managers and tar need, out of the engines' default set.
CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE", "SETGID", "SETUID"]
SWEEP_TIMEOUT = 120
# Docker passes a registry's refusal on with the status 500, or inside a 200.
_DENIED = re.compile(r"unauthorized|denied|authentication required|no basic auth|manifest unknown", re.IGNORECASE)


class ContainerOptions(RuntimeOptions):
    url: str | None = None  # None: DOCKER_HOST, or the usual sockets
    image: str = "python:3.12-slim"  # This and the next two are for a spec that names none.
    memory: Size = Field(default=2 * GIB, gt=0)
    processes: int = Field(default=256, gt=0)
    network: str = "bridge"  # what network="open" joins
    call_timeout: float = Field(default=120, gt=0)
    pull_timeout: float = Field(default=1800, gt=0)


class ContainerRuntime(Runtime):
    Options = ContainerOptions
    options: ContainerOptions

    def __init__(self, name: str, options: ContainerOptions, owner: Owner) -> None:
        super().__init__(name, options, owner)
        self._resources = AsyncExitStack()
        self._docker: Docker | None = None
        self._creations: dict[str, asyncio.Task[ContainerLink]] = {}
        self._pulls: dict[str, asyncio.Task[None]] = {}

    @classmethod
    def check_host(cls, options: ContainerOptions) -> None:
        abilities(find_engine(options.url))

    @classmethod
    def check_spec(cls, spec: SandboxSpec, options: ContainerOptions) -> None:
        refuse("container", spec, "checkpoint", instead="--runtime prime")
        if isinstance(spec.network, tuple):
            refuse("container", spec, "network", instead='"none", "open" or --runtime prime')
        if spec.gpu_type:
            refuse("container", spec, "gpu", instead="a bare count, or --runtime prime")
        for mount in spec.mounts:
            if not os.path.exists(mount.source):
                raise SetupError(f"the sandbox's mount {mount.source} does not exist")
            if "," in mount.source + mount.target:
                raise SetupError(f"Podman cannot mount {mount.source} at {mount.target}: take the comma out")
        if asked := [field for field in ("cpu", "processes", "disk", "gpu") if getattr(spec, field)]:
            can = abilities(find_engine(options.url))
            lacking = [field for field in asked if not getattr(can, field)]
            refuse("container", spec, *lacking, instead="an engine that can (see docs/containers.md)")
            if spec.cpu and not 0.01 <= spec.cpu <= can.cores:
                refuse("container", spec, "cpu", instead=f"from 0.01 to the engine's {can.cores} cores")

    async def create(self, name: str, spec: SandboxSpec, sockets: Path) -> Sandbox:
        url = find_engine(self.options.url)
        can = abilities(url)
        self.note({"url": url})
        if self._docker is None:
            self._docker = await self._resources.enter_async_context(connect(url))
        config = _config(spec, self.options, can, sockets)
        try:
            link = await self._make(self._docker, name, config)
        except EngineError as error:
            if error.status != 404:
                raise
            await self._pull(self._docker, config["Image"])
            link = await self._make(self._docker, name, config)
        # Without a memory cgroup, as under rootless cgroups v1, each process is limited instead.
        limits = "" if can.memory else f"ulimit -d {(spec.memory or self.options.memory) // 1024}; "
        return ContainerSandbox(link, HostAccess("socket", SOCKETS), limits)

    async def destroy(self, name: str) -> None:
        if not (creation := self._creations.pop(name, None)) or not self._docker:
            return
        with suppress(SandboxError):
            await (await creation).close()
        await _remove(self._docker, name, self.options.call_timeout)

    async def aclose(self) -> None:
        for pull in self._pulls.values():
            pull.cancel()
        await asyncio.gather(*self._pulls.values(), return_exceptions=True)
        await self._resources.aclose()

    @classmethod
    async def sweep(cls, owner: Owner, data: dict[str, Any]) -> int:
        filters = json.dumps({"label": [f"{name}={value}" for name, value in owner.labels.items()]})
        async with connect(data["url"]) as docker:

            async def find() -> list[str]:
                async with engine_call("list containers", SWEEP_TIMEOUT):
                    return [each.id for each in await docker.containers.list(all=True, filters=filters)]

            return await remove_all(find, lambda container: _remove(docker, container, SWEEP_TIMEOUT))

    async def _make(self, docker: "Docker", name: str, config: dict[str, Any]) -> ContainerLink:
        async def make() -> ContainerLink:
            async with engine_call("create a container", self.options.call_timeout):
                container = await docker.containers.create(config, name=name)
            link = ContainerLink(name, container, self.options.call_timeout, config["HostConfig"].get("PidsLimit"))
            try:
                async with engine_call(f"start {config['Image']}", self.options.call_timeout):
                    await link.boot()
            except SandboxError as error:
                await link.close()
                if not isinstance(error, SandboxGone):
                    raise SandboxStartError(str(error)) from error
                said = link.last_words.decode(errors="replace").strip() or "nothing"
                cause = f"`sh` ended at once in {config['Image']}, and said: {said}. Use an image for this machine."
                raise SandboxStartError(cause, retryable=False) from error
            return link

        # A delete sent while the engine is still creating would miss, so a cancel leaves this for `destroy` to await.
        self._creations[name] = asyncio.create_task(make())
        return await asyncio.shield(self._creations[name])

    async def _pull(self, docker: "Docker", image: str) -> None:
        async def pull() -> None:
            tagged = ":" in image.rpartition("/")[2]  # With no tag, Docker pulls every tag.
            try:
                async with engine_call(f"pull {image}", self.options.pull_timeout):
                    await docker.images.pull(image if tagged else f"{image}:latest")
            except EngineError as error:
                raise SandboxStartError(
                    f"{error}. Check the name, or pull the image beforehand if it needs a login.",
                    retryable=error.status not in (401, 403, 404) and not _DENIED.search(str(error)),
                ) from error

        if image not in self._pulls or self._pulls[image].done():
            self._pulls[image] = asyncio.create_task(pull())
        await asyncio.shield(self._pulls[image])


async def _remove(docker: "Docker", container: str, timeout: float) -> None:
    for pause in (0.05, 0.5, 2, None):
        try:
            async with engine_call("remove a container", timeout):
                await docker.containers.container(container).delete(force=True, v=True)
            return
        except EngineError as error:
            if error.status == 404:
                return
            if pause is None or error.status not in (409, 500):  # These come when it is stopping by itself.
                raise
            await asyncio.sleep(pause)


def _config(spec: SandboxSpec, options: ContainerOptions, can: Abilities, sockets: Path) -> dict[str, Any]:
    mounts = {mount.target: mount.source for mount in spec.mounts} | {SOCKETS: str(sockets)}
    host: dict[str, Any] = {
        "NetworkMode": options.network if spec.network == "open" else "none",
        "Mounts": [
            {"Type": "bind", "Source": source, "Target": target, "ReadOnly": True} for target, source in mounts.items()
        ],
        "CapDrop": ["ALL"],
        "CapAdd": CAPABILITIES,
        "SecurityOpt": ["no-new-privileges"],
        "LogConfig": {"Type": "none"},
        "Init": False,
    }
    if can.memory:
        host["Memory"] = int(spec.memory or options.memory)
        if can.swap:
            host["MemorySwap"] = host["Memory"]  # memory plus swap
    if can.processes:
        host["PidsLimit"] = spec.processes or options.processes
    if spec.cpu:
        host |= {"CpuPeriod": 100_000, "CpuQuota": round(spec.cpu * 100_000)}
    if spec.disk:
        host["StorageOpt"] = {"size": str(int(spec.disk))}
    if spec.gpu:
        host["DeviceRequests"] = [{"Count": spec.gpu_count, "Capabilities": [["gpu"]]}]
    return {
        "Image": spec.image or options.image,
        "Entrypoint": ["sh"],
        "Cmd": ["-c", KEEPER],
        "User": "0",
        "WorkingDir": WORKDIR,
        "Labels": spec.labels,
        "OpenStdin": True,
        "StdinOnce": True,
        "StopSignal": "SIGKILL",
        "Healthcheck": {"Test": ["NONE"]},
        "HostConfig": host,
    }
