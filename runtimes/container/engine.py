"""Reaching Docker or Podman, and learning what it can enforce."""

import asyncio
import functools
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from ...protocol.errors import SetupError, missing_extra
from ...protocol.wording import describe
from ...system.tasks import run_blocking
from ..errors import SandboxError

try:
    from aiodocker import Docker, DockerError
except ImportError:
    raise missing_extra("the container runtime", "container") from None

UNIX = "unix://"
ADVICE = (
    "Start Docker, or Podman's service (systemctl --user start podman.socket), and name its socket in DOCKER_HOST "
    "or as `url` in [sandbox.options.container]."
)


class EngineError(SandboxError):
    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


@dataclass(frozen=True, slots=True)
class Abilities:
    """An engine drops a limit that it cannot enforce, with a warning at most, so ask first."""

    cpu: bool
    memory: bool
    swap: bool
    processes: bool
    disk: bool
    gpu: bool
    cores: int
    is_podman: bool
    data_folder: str


def find_engine(url: str | None) -> str:
    if url := url or os.environ.get("DOCKER_HOST"):
        if not url.startswith(UNIX):
            raise SetupError(
                f"the container engine's address must start with {UNIX}, and {url!r} does not. "
                "Sandboxes mount the daemon's files, so the engine has to be on the same machine."
            )
        return url
    own = os.environ.get("XDG_RUNTIME_DIR", "/run")
    usual = ("/var/run/docker.sock", f"{own}/docker.sock", f"{own}/podman/podman.sock", "/run/podman/podman.sock")
    for path in usual:
        if os.access(path, os.W_OK) and Path(path).is_socket():
            return UNIX + path
    raise SetupError(f"no container engine was found. {ADVICE}")


@asynccontextmanager
async def connect(url: str) -> AsyncIterator[Docker]:
    # No limit, since each container and command holds a connection. No reuse, since Podman drops idle ones.
    async with (
        aiohttp.UnixConnector(url.removeprefix(UNIX), limit=0, force_close=True) as connector,
        Docker(f"{UNIX}localhost", connector=connector) as docker,
    ):
        yield docker


@asynccontextmanager
async def engine_call(what: str, timeout: float | None) -> AsyncIterator[None]:
    """Put a deadline on calls to the engine, and turn their faults into EngineError."""
    try:
        async with asyncio.timeout(timeout):
            yield
    except TimeoutError:
        raise EngineError(f"the container engine did not {what} within {timeout:g} s") from None
    except DockerError as error:
        raise EngineError(f"the container engine could not {what}: {error.message}", error.status) from error
    except (aiohttp.ClientError, ConnectionError) as error:
        raise EngineError(f"the container engine could not {what}: {describe(error)}") from error


@functools.cache
def abilities(url: str) -> Abilities:
    """Blocks the first time, which is when the environment loads."""

    async def ask() -> Any:
        async with connect(url) as docker, engine_call("describe itself", 30):
            return await docker.system.info()

    try:
        info = run_blocking(ask())
    except EngineError as error:
        raise SetupError(f"{url}: {error}. {ADVICE}") from None
    backing = dict(info.get("DriverStatus") or ()).get("Backing Filesystem")
    return Abilities(
        cpu=bool(info.get("CpuCfsQuota")),
        memory=bool(info.get("MemoryLimit")),
        swap=bool(info.get("SwapLimit")),
        processes=bool(info.get("PidsLimit")),
        disk=info.get("Driver") in ("btrfs", "zfs") or backing == "xfs",
        gpu="BuildahVersion" not in info,  # Podman 4's Docker API ignores requests for devices.
        cores=info["NCPU"],
        is_podman="BuildahVersion" in info,
        data_folder=info.get("DockerRootDir", ""),
    )
