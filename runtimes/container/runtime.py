"""The `container` runtime: each sandbox is a Docker or Podman container."""

import asyncio
import errno
import functools
import json
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...protocol.errors import SetupError
from ...system.tasks import BackgroundTasks
from ..disks.cache import Disk, DiskCache, Draft
from ..disks.images import ImageSource
from ..disks.runtime import DiskLost, PreparingRuntime
from ..disks.setup import settle_in
from ..errors import SandboxError, SandboxGone, SandboxStartError
from ..guest import WORKDIR
from ..owner import Owner
from ..runtime import refuse
from ..sandbox import HostAccess, Sandbox
from ..spec import MIB, SandboxSpec
from ..sweep import remove_all
from . import view
from .config import SOCKETS, ContainerOptions, beside, binds, container_config
from .engine import EngineError, abilities, connect, engine_call, find_engine
from .images import LABEL, Images, claim_tag, image_of
from .link import ContainerLink
from .sandbox import ContainerSandbox

if TYPE_CHECKING:
    from aiodocker import Docker

SWEEP_TIMEOUT = 120


class ContainerRuntime(PreparingRuntime):
    Options = ContainerOptions
    options: ContainerOptions

    def __init__(self, name: str, options: ContainerOptions, owner: Owner) -> None:
        super().__init__(name, options, owner)
        self._resources = AsyncExitStack()
        self._engine: tuple[Docker, Images] | None = None
        self._creations: dict[str, asyncio.Task[ContainerLink]] = {}
        self._views: dict[str, set[str]] = {}  # the further containers of each sandbox
        self._closings = BackgroundTasks()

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
        return await self.create_from(name, spec, sockets, None)

    async def create_from(
        self, name: str, spec: SandboxSpec, sockets: Path, disk: Disk | None, draft: Draft | None = None
    ) -> Sandbox:
        url = find_engine(self.options.url)
        can = abilities(url)
        self.note({"url": url})
        docker, images = await self._connect()
        is_plain = not (spec.user or spec.workdir or spec.uses_image_defaults)
        config = container_config(spec, self.options, can, sockets, WORKDIR if is_plain else "/")
        image = config["Image"] = image_of(disk) if disk else config["Image"]
        if draft:
            draft.data |= {"container": name, "base": image}
            claim_tag(draft)
            config["Labels"] = self.owner.labels | {LABEL: draft.data["tag"]}  # Every sandbox will inherit these.
        try:
            link = await self._make(docker, name, config)
        except EngineError as error:
            if error.status != 404:
                raise
            if disk:
                raise DiskLost(disk, f"image {image}") from None
            await images.pull(image)
            link = await self._make(docker, name, config)
        # Without a memory cgroup, as under rootless cgroups v1, each process is limited instead.
        limits = "" if can.memory else f"ulimit -d {(spec.memory or self.options.memory) // 1024}; "
        sandbox = ContainerSandbox(link, HostAccess("socket", SOCKETS), limits)
        sandbox.open_view = functools.partial(self._view, link, config, limits)
        if draft or not is_plain:
            own = disk.data["config"] if disk else await images.config(image)  # A saved image has the keeper's.
            if draft:
                draft.data["config"] = own
            if not is_plain:
                await _apply_defaults(sandbox, spec, own)
        return sandbox

    async def disk_format(self, cache_dir: Path) -> Any:
        return find_engine(self.options.url)

    async def base_of(self, spec: SandboxSpec) -> Any:
        return spec.image or self.options.image

    async def build(self, source: ImageSource, variables: Mapping[str, str], draft: Draft, cache: DiskCache) -> None:
        _, images = await self._connect()
        await images.build(source, variables, draft, self.options.network)

    async def save(self, sandbox: Sandbox, draft: Draft) -> None:
        _, images = await self._connect()
        await images.commit(sandbox.name, draft.data.pop("base"), draft)

    async def discard(self, disk: Disk) -> None:
        docker, images = await self._connect()
        if container := disk.data.get("container"):  # A dead worker's may still be in the middle of being saved.
            await _remove(docker, container, self.options.call_timeout)
        if "tag" in disk.data:
            # Docker may not notice that a build's client has gone, and the step's container holds its image.
            for step in await _labelled(docker, {LABEL: disk.data["tag"]}, self.options.call_timeout):
                await _remove(docker, step, self.options.call_timeout)
            await images.remove(disk)

    async def destroy(self, name: str) -> None:
        if not (creation := self._creations.pop(name, None)) or not self._engine:
            return
        try:
            with suppress(SandboxError):
                await (await creation).close()
            await asyncio.gather(*map(self.destroy, self._views.pop(name, ())))
        finally:
            await _remove(self._engine[0], name, self.options.call_timeout)

    async def aclose(self) -> None:
        await self._closings.wait()
        await self._resources.aclose()

    @classmethod
    async def sweep(cls, owner: Owner, data: dict[str, Any]) -> int:
        async with connect(data["url"]) as docker:
            find = functools.partial(_labelled, docker, owner.labels, SWEEP_TIMEOUT)
            return await remove_all(find, lambda container: _remove(docker, container, SWEEP_TIMEOUT))

    async def _connect(self) -> "tuple[Docker, Images]":
        if self._engine is None:
            docker = await self._resources.enter_async_context(connect(find_engine(self.options.url)))
            self._engine = docker, Images(docker, self.options.call_timeout, self.options.pull_timeout)
            self._resources.push_async_callback(self._engine[1].aclose)
        return self._engine

    @asynccontextmanager
    async def _view(
        self, of: ContainerLink, config: dict[str, Any], limits: str, private: list[str]
    ) -> AsyncIterator[Sandbox]:
        docker, _ = await self._connect()
        can, stem = abilities(find_engine(self.options.url)), f"{of.name}-{os.urandom(4).hex()}"
        names = lister, name = f"{stem}-list", f"{stem}-view"
        access = HostAccess("socket", SOCKETS)

        async def make() -> tuple[Sandbox, list[str]]:
            async with engine_call("describe a container", of.timeout):
                state = await of.container.show()
            disk = view.disk_of(state, can.data_folder)
            asked = beside(config, state["Image"], binds({view.DISK: disk}, read_only=True), NetworkMode="none")
            listing = ContainerSandbox(await self._make(docker, lister, asked), access, "")
            listing.max_output = 4 * MIB
            mounts = [mount for mount in state["Mounts"] if not view.is_within(mount["Destination"], private)]
            async with of.paused():
                argv = ["sh", "-c", view.LIST, "sh", *view.folders_above(private)]
                listed = await listing.run(argv, cwd="/", timeout=of.timeout)
                plan = view.plan_view(listed, private, [mount["Destination"] for mount in mounts])
                shared = binds({path: disk + path for path in plan.shared}, read_only=False)
                for mount in mounts:
                    shared += binds({mount["Destination"]: mount["Source"]}, read_only=not mount["RW"])
                # Podman joins no paused container by name, and fills a tmpfs with the image's files unless told not to.
                network = f"ns:/proc/{state['State']['Pid']}/ns/net" if can.is_podman else f"container:{of.name}"
                empty = dict.fromkeys(private, "rw,exec,mode=777" + ",notmpcopyup" * can.is_podman)
                asked = beside(config, state["Image"], shared, NetworkMode=network, Tmpfs=empty)
                try:
                    return ContainerSandbox(await self._make(docker, name, asked), access, limits), plan.steps
                except BaseException:  # The engine may still be mounting, so the sandbox stays paused.
                    await asyncio.wait([self._closings.start(self.destroy(name))])
                    raise

        await of.check_alive()
        self._views.setdefault(of.name, set()).update(names)
        try:
            try:
                sandbox, steps = await of.tasks.run(make())
            except SandboxStartError as error:  # The view starts with the sandbox's own `sh`.
                raise await of.damage() or error from None
            self._closings.start(self.destroy(lister))
            if steps and (done := await sandbox.run(["sh", "-c", view.MATCH, "sh", *steps], cwd="/")).exit_code:
                raise OSError(errno.EINVAL, f"The view could not be set up: {done.stderr[-500:]}", private[0])
            yield sandbox
        finally:
            await asyncio.wait([self._closings.start(self.destroy(each)) for each in names])
            self._views.get(of.name, set()).difference_update(names)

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


async def _apply_defaults(sandbox: Sandbox, spec: SandboxSpec, image: dict[str, Any]) -> None:
    own = image if spec.uses_image_defaults else {}
    workdir = spec.workdir or (own.get("WorkingDir") or "/" if own else WORKDIR)
    await settle_in(sandbox, spec.user or own.get("User"), workdir)
    sandbox.command_defaults.entrypoint = tuple(own.get("Entrypoint") or ())
    for variable in image["Env"] or ():  # An image's own HOME wins over its user's.
        sandbox.command_defaults.env.pop(variable.partition("=")[0], None)


async def _labelled(docker: "Docker", labels: Mapping[str, str], timeout: float) -> list[str]:
    """The ids of the containers that have all of these labels, running or not."""
    filters = json.dumps({"label": [f"{name}={value}" for name, value in labels.items()]})
    async with engine_call("list containers", timeout):
        return [each.id for each in await docker.containers.list(all=True, filters=filters)]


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
