"""An engine's images: pulling one, and building, saving and removing those that are prepared disks."""

import asyncio
import base64
import io
import json
import os
import re
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..disks.cache import Disk, Draft
from ..disks.images import ImageSource, full_name, rewrite
from ..errors import PreparationFailed, SandboxStartError
from .engine import EngineError, engine_call
from .logins import HUB, find_logins

if TYPE_CHECKING:
    from aiodocker import Docker

REPOSITORY = "localhost/rolloutd-disk"
LABEL = "rolloutd.disk"  # Its value is the disk's tag. The untagged images of a build's steps have it too.

_DOCKERFILE = ".rolloutd.Dockerfile"
# Docker passes a registry's refusal on with the status 500, or inside a 200.
_DENIED = re.compile(r"unauthorized|denied|authentication required|no basic auth|manifest unknown", re.IGNORECASE)


def image_of(disk: Disk) -> str:
    return f"{REPOSITORY}:{disk.data['tag']}"


def claim_tag(draft: Draft) -> None:
    """Record the name of the draft's image, so that it can be removed if this process is killed."""
    draft.data["tag"] = f"{draft.key[:12]}-{os.urandom(4).hex()}"  # Another cache may have the same key.
    draft.save()


class Images:
    def __init__(self, docker: "Docker", call_timeout: float, pull_timeout: float) -> None:
        self._docker = docker
        self._call_timeout = call_timeout
        self._pull_timeout = pull_timeout
        self._pulls: dict[str, asyncio.Task[None]] = {}

    async def aclose(self) -> None:
        for pull in self._pulls.values():
            pull.cancel()
        await asyncio.gather(*self._pulls.values(), return_exceptions=True)

    async def pull(self, image: str) -> None:
        if image not in self._pulls or self._pulls[image].done():
            self._pulls[image] = asyncio.create_task(self._pull(image))
        await asyncio.shield(self._pulls[image])

    async def config(self, image: str) -> dict[str, Any]:
        """The image's variables, user, working folder and entry point."""
        config = (await self._inspect(image)).get("Config") or {}
        return {name: config.get(name) for name in ("Env", "User", "WorkingDir", "Entrypoint")}

    async def build(self, source: ImageSource, variables: Mapping[str, str], draft: Draft, network: str) -> None:
        claim_tag(draft)
        label = f"{LABEL}={draft.data['tag']}"
        context = draft.folder / "context.tar"
        await asyncio.to_thread(_pack, source, rewrite(source.dockerfile, {}, [f"LABEL {label}"]), context)
        logins = await asyncio.to_thread(find_logins, lambda host: host == HUB or host in source.dockerfile)
        by_address = json.dumps({login["serveraddress"]: login for login in logins.values()})
        headers = {"Content-Type": "application/x-tar"}
        if logins:
            headers["X-Registry-Config"] = base64.urlsafe_b64encode(by_address.encode()).decode()
        query = {"t": image_of(draft), "dockerfile": _DOCKERFILE, "rm": True, "forcerm": True}
        query |= {"buildargs": json.dumps(variables), "networkmode": network}
        with open(context, "rb") as archive:
            async with (
                engine_call("build an image", None),
                # aiodocker's own `build` sends neither logins nor a network.
                self._docker._query(
                    "build", "POST", params=query, headers=headers, data=archive, timeout=None
                ) as reply,
            ):
                try:
                    async for line in reply.content:
                        event = json.loads(line)
                        draft.log((event.get("stream") or "").encode(errors="replace"))
                        if fault := event.get("error"):
                            raise PreparationFailed(f"the image's build failed: {fault.strip()[-1000:]}")
                finally:
                    reply.close()  # The engine ends a build whose client has gone.
        context.unlink()
        draft.data["config"] = await self.config(image_of(draft))
        async with engine_call("describe an image", self._call_timeout):
            steps: Any = await self._docker.images.history(image_of(draft))  # newest first
        own = next((at for at, step in enumerate(steps) if draft.data["tag"] in step["CreatedBy"]), len(steps))
        draft.size = sum(step["Size"] for step in steps[: own + 1])

    async def commit(self, container: str, base: str, draft: Draft) -> None:
        async with engine_call("save a container as an image", None):
            saved = self._docker.containers.container(container)
            await saved.commit(
                repository=REPOSITORY, tag=draft.data["tag"], pause=False, config={}
            )  # Podman needs a body.
        draft.size = max((await self._inspect(image_of(draft)))["Size"] - (await self._inspect(base))["Size"], 0)

    async def remove(self, disk: Disk) -> None:
        """Remove the disk's image, and those of its build's steps."""
        query = {"all": True, "filters": {"label": [f"{LABEL}={disk.data['tag']}"]}}
        while True:
            async with engine_call("list images", self._call_timeout):
                images = await self._docker.images.list(**query)
            parents = {image.get("ParentId") for image in images}
            if not (leaves := [image["Id"] for image in images if image["Id"] not in parents]):
                return
            for leaf in leaves:
                try:
                    async with engine_call("remove an image", self._call_timeout):
                        await self._docker.images.delete(leaf)
                except EngineError as error:
                    if error.status != 404:
                        raise

    async def _inspect(self, image: str) -> dict[str, Any]:
        async with engine_call(f"describe {image}", self._call_timeout):
            return await self._docker.images.inspect(image)

    async def _pull(self, image: str) -> None:
        name = full_name(image)
        registry = name.partition("/")[0]
        login = (await asyncio.to_thread(find_logins, registry.__eq__)).get(registry)
        tagged = ":" in image.rpartition("/")[2]  # With no tag, Docker pulls every tag.
        try:
            async with engine_call(f"pull {image}", self._pull_timeout):
                await self._docker.images.pull(name if login else image if tagged else f"{image}:latest", auth=login)
        except EngineError as error:
            raise SandboxStartError(
                f"{error}. Check the name. If it needs a login, run `docker login` as the daemon's user.",
                retryable=error.status not in (401, 403, 404) and not _DENIED.search(str(error)),
            ) from error


def _pack(source: ImageSource, dockerfile: str, path: Path) -> None:
    # The context's own .dockerignore is applied here. This one keeps our two files out of a `COPY . .`.
    own = {_DOCKERFILE: dockerfile, ".dockerignore": f"{_DOCKERFILE}\n.dockerignore\n"}
    with tarfile.open(path, "w") as archive:
        for file in source.files():
            if (name := os.path.relpath(file, source.context)) not in (*own, ".containerignore"):
                archive.add(file, name, recursive=False)
        for name, text in own.items():
            member = tarfile.TarInfo(name)
            member.size = len(data := text.encode(errors="replace"))
            archive.addfile(member, io.BytesIO(data))
