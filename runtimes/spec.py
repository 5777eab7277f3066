"""What an environment asks of a sandbox, whichever runtime makes it."""

import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pydantic
from pydantic import Field, field_validator, model_validator

if TYPE_CHECKING:
    Size = int
else:
    Size = pydantic.ByteSize  # An int of bytes, which may be given as "512MiB" or "2GB".

MIB = 1 << 20
GIB = 1 << 30


class Mount(pydantic.BaseModel):
    """A file or folder of the host, shown read-only. A plain path is shown at that same path."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)

    source: str
    target: str

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        if isinstance(given, str | Path):
            given = {"source": given}
        if isinstance(given, Mapping) and isinstance(given.get("source"), str | Path):
            if not given["source"]:
                raise ValueError("a mount's source is empty")
            source = str(Path(given["source"]).expanduser().absolute())
            return {**given, "source": source, "target": str(given.get("target") or source)}
        return given

    @field_validator("target")
    @classmethod
    def _absolute(cls, target: str) -> str:
        if not target.startswith("/") or not posixpath.normpath(target).strip("/"):
            raise ValueError(f"a mount's target must be an absolute path below /, not {target!r}")
        return posixpath.normpath(target)


class SandboxSpec(pydantic.BaseModel):
    """None leaves a choice to the runtime. A runtime refuses a value that it cannot enforce."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    image: str | None = Field(None, min_length=1)
    cpu: float | None = Field(None, gt=0)  # cores
    memory: Size | None = None
    disk: Size | None = None
    processes: int | None = Field(None, gt=0)  # threads count too
    gpu: int | str | None = None  # "A100", "A100:2" or a count
    network: Literal["none", "open"] | tuple[str, ...] = "none"  # a tuple lists the hosts allowed
    mounts: tuple[Mount, ...] = ()
    labels: dict[str, str] = Field(default_factory=dict)
    idle_timeout: float | None = Field(None, gt=0)  # seconds
    checkpoint: str | None = Field(None, min_length=1)

    if TYPE_CHECKING:  # Sizes, mounts and hosts are accepted in more forms than they are kept in.

        def __init__(self, **fields: Any) -> None: ...

    @field_validator("memory", "disk")
    @classmethod
    def _has_unit(cls, size: int | None) -> int | None:
        if size is not None and size < MIB:
            raise ValueError(f'{int(size)} bytes is less than 1 MiB. Give a unit, as in "2GiB"')
        return size

    @field_validator("gpu")
    @classmethod
    def _gpu_form(cls, gpu: int | str | None) -> int | str | None:
        if gpu is None or str(gpu).isdecimal():
            return int(gpu or 0) or None
        if not re.fullmatch(r"[A-Za-z0-9][\w. -]*(:[1-9]\d*)?", str(gpu)):
            raise ValueError(f'{gpu!r} is not a GPU. Write a type ("A100"), a type and count ("A100:2"), or a count')
        return gpu

    @field_validator("network", mode="before")
    @classmethod
    def _network_form(cls, network: Any) -> Any:
        if isinstance(network, list | tuple):
            return network or "none"
        if network not in ("none", "open"):
            raise ValueError(f'{network!r} is not "none", "open" or a list of hosts')
        return network

    @field_validator("labels")
    @classmethod
    def _not_reserved(cls, labels: dict[str, str]) -> dict[str, str]:
        if reserved := [name for name in labels if name.startswith("rolloutd.")]:
            raise ValueError(f"labels that start with 'rolloutd.' belong to the daemon. Rename {reserved[0]!r}")
        return labels

    @model_validator(mode="after")
    def _checkpoint_alone(self) -> "SandboxSpec":
        if self.checkpoint and (self.image or self.disk):
            raise ValueError("a checkpoint brings its own image and disk. Leave out `image` and `disk`")
        return self

    @property
    def gpu_type(self) -> str | None:
        return self.gpu.partition(":")[0] if isinstance(self.gpu, str) else None

    @property
    def gpu_count(self) -> int:
        return int(self.gpu.partition(":")[2] or 1) if isinstance(self.gpu, str) else self.gpu or 0

    def refine(self, other: "SandboxSpec | Mapping[str, Any] | None") -> "SandboxSpec":
        """This spec with the fields that `other` sets. Labels and mounts add up."""
        if other is None:
            return self
        if not isinstance(other, SandboxSpec):
            other = SandboxSpec.model_validate(other)
        changes = {name: getattr(other, name) for name in other.model_fields_set}
        if other.checkpoint:
            changes |= {"image": None, "disk": None}
        elif other.image or other.disk:
            changes["checkpoint"] = None if other.image else self.checkpoint
        if other.labels:
            changes["labels"] = self.labels | other.labels
        if other.mounts:
            changes["mounts"] = tuple({mount.target: mount for mount in self.mounts + other.mounts}.values())
        return SandboxSpec(**{name: getattr(self, name) for name in self.model_fields_set} | changes)
