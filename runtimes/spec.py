"""What an environment asks of a sandbox, whichever runtime makes it."""

import posixpath
import re
from collections.abc import Mapping
from pathlib import Path, PurePath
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

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, populate_by_name=True)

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
    env: dict[str, str] = Field(default_factory=dict)
    user: str | None = Field(None, pattern=r"^[\w.$-]+(:[\w.$-]+)?$")  # a name or number, and optionally :group
    workdir: str | None = None
    image_defaults: bool | None = None  # Use the image's user and working folder. None: only with `dockerfile`.
    dockerfile: str | None = Field(None, min_length=1)
    context: str | None = Field(None, min_length=1)  # None: the Dockerfile's folder
    # On the host: in the sandbox. The alias is needed because `copy` is a method of pydantic's.
    copies: dict[str, str] = Field(default_factory=dict, alias="copy")
    setup: tuple[str, ...] = ()  # commands for `sh -c`
    setup_network: Literal["none", "open"] = "open"
    setup_timeout: float = Field(1800, gt=0)  # seconds for the build, and as many for `copy` and `setup`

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

    @field_validator("env")
    @classmethod
    def _variables_form(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if not name or "=" in name or "\0" in name + value:
                raise ValueError(f"variable {name!r} needs a name without '=' and a value without NUL")
        return env

    @field_validator("user", mode="before")
    @classmethod
    def _user_form(cls, user: Any) -> Any:
        return str(user) if type(user) is int else user

    @field_validator("workdir")
    @classmethod
    def _workdir_form(cls, workdir: str | None) -> str | None:
        if workdir is not None and (not workdir.startswith("/") or "\0" in workdir):
            raise ValueError(f"the working folder must be an absolute path, not {workdir!r}")
        return workdir and posixpath.normpath(workdir)

    @field_validator("dockerfile", "context", mode="before")
    @classmethod
    def _path_form(cls, path: Any) -> Any:
        return str(path) if isinstance(path, PurePath) else path

    @field_validator("copies", mode="before")
    @classmethod
    def _copies_form(cls, copies: Any) -> Any:
        if not isinstance(copies, Mapping):
            raise ValueError('it maps paths of the host to paths in the sandbox, as in {"repo": "/workspace"}')
        # Parquet gives each row the keys of all rows, with None for those of others.
        paths = {cls._path_form(key): cls._path_form(value) for key, value in copies.items() if value is not None}
        if any(path == "" or "\0" in str(path) for pair in paths.items() for path in pair):
            raise ValueError('a path is empty or holds a NUL. Write "." for the working folder')
        return paths

    @field_validator("setup", mode="before")
    @classmethod
    def _setup_form(cls, setup: Any) -> Any:
        return [setup] if isinstance(setup, str) else setup or ()

    @field_validator("setup")
    @classmethod
    def _commands_form(cls, setup: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(command.replace("\r\n", "\n") for command in setup if command.strip())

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
        if self.dockerfile and (self.image or self.checkpoint):
            raise ValueError("a Dockerfile names its own base. Leave out `image` and `checkpoint`")
        return self

    @property
    def uses_image_defaults(self) -> bool:
        return bool(self.dockerfile) if self.image_defaults is None else self.image_defaults

    @property
    def gpu_type(self) -> str | None:
        return self.gpu.partition(":")[0] if isinstance(self.gpu, str) else None

    @property
    def gpu_count(self) -> int:
        return int(self.gpu.partition(":")[2] or 1) if isinstance(self.gpu, str) else self.gpu or 0

    def refine(self, other: "SandboxSpec | Mapping[str, Any] | None") -> "SandboxSpec":
        """This spec with the fields that `other` sets. Labels, mounts, variables and copies add up."""
        if other is None:
            return self
        if not isinstance(other, SandboxSpec):
            other = SandboxSpec.model_validate(other)
        changes = {name: getattr(other, name) for name in other.model_fields_set}
        if other.checkpoint:
            changes |= {"image": None, "disk": None}
        elif other.image or other.disk:
            changes["checkpoint"] = None if other.image else self.checkpoint
        if other.dockerfile:
            changes |= {"image": None, "checkpoint": None, "context": other.context}
        elif self.dockerfile and (other.image or other.checkpoint):
            changes |= {"dockerfile": None, "context": None}
        for name in ("labels", "env", "copies"):
            if added := getattr(other, name):
                changes[name] = getattr(self, name) | added
        if other.mounts:
            changes["mounts"] = tuple({mount.target: mount for mount in self.mounts + other.mounts}.values())
        return SandboxSpec(**{name: getattr(self, name) for name in self.model_fields_set} | changes)

    def relative_to(self, folder: Path) -> "SandboxSpec":
        """This spec, with the paths that it builds and copies from made absolute."""
        if not (self.dockerfile or self.copies):
            return self
        changes: dict[str, Any] = {"copies": {_anchor(folder, path): to for path, to in self.copies.items()}}
        changes |= {name: _anchor(folder, path) for name in ("dockerfile", "context") if (path := getattr(self, name))}
        return self.model_copy(update=changes)


def _anchor(folder: Path, path: str) -> str:
    return str(folder / Path(path).expanduser())
