"""The runtime's options, and the request that makes a container for a spec."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from ..runtime import RuntimeOptions
from ..spec import GIB, SandboxSpec, Size
from .engine import Abilities
from .link import KEEPER

SOCKETS = "/run/rolloutd"
# What package managers and tar need, out of the engines' default set.
CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE", "SETGID", "SETUID"]


class ContainerOptions(RuntimeOptions):
    url: str | None = None  # None: DOCKER_HOST, or the usual sockets
    image: str = "python:3.12-slim"  # This and the next two are for a spec that names none.
    memory: Size = Field(default=2 * GIB, gt=0)
    processes: int = Field(default=256, gt=0)
    network: str = "bridge"  # what network="open" joins
    call_timeout: float = Field(default=120, gt=0)
    pull_timeout: float = Field(default=1800, gt=0)


def container_config(
    spec: SandboxSpec, options: ContainerOptions, can: Abilities, sockets: Path, workdir: str
) -> dict[str, Any]:
    mounts = {mount.target: mount.source for mount in spec.mounts} | {SOCKETS: str(sockets)}
    host: dict[str, Any] = {
        "NetworkMode": options.network if spec.network == "open" else "none",
        "Mounts": binds(mounts, read_only=True),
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
        "WorkingDir": workdir,
        "Labels": spec.labels,
        "OpenStdin": True,
        "StdinOnce": True,
        "StopSignal": "SIGKILL",
        "Healthcheck": {"Test": ["NONE"]},
        "HostConfig": host,
    }


def beside(config: dict[str, Any], image: str, mounts: list[dict[str, Any]], **host: Any) -> dict[str, Any]:
    """For a further container with a sandbox's limits and labels, but other mounts."""
    return config | {"Image": image, "WorkingDir": "/", "HostConfig": config["HostConfig"] | {"Mounts": mounts, **host}}


def binds(sources: Mapping[str, str], *, read_only: bool) -> list[dict[str, Any]]:
    """`sources` is by target."""
    return [{"Type": "bind", "Source": path, "Target": to, "ReadOnly": read_only} for to, path in sources.items()]
