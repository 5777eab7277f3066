"""The tables of a task.toml, as of schema 1.4."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

MAIN = "main"  # The compose service in which the policy works.

Network = Literal["none", "open"] | tuple[str, ...]
Seconds = Annotated[float, Field(gt=0)]
User = Annotated[str, BeforeValidator(lambda user: str(user) if type(user) is int else user)]


class Table(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False, coerce_numbers_to_str=True)

    def unknown_keys(self) -> Iterator[str]:
        yield from self.model_extra or ()
        for name in type(self).model_fields:
            value = getattr(self, name)
            for table in value if isinstance(value, list) else [value]:
                if isinstance(table, Table):
                    yield from (f"{name}.{key}" for key in table.unknown_keys())


class NetworkTable(Table):
    network_mode: Literal["public", "no-network", "allowlist"] | None = None
    allowed_hosts: list[str] = []

    @model_validator(mode="after")
    def _hosts_need_a_list(self) -> "NetworkTable":
        if self.allowed_hosts and self.network_mode != "allowlist":
            raise ValueError('allowed_hosts needs network_mode = "allowlist"')
        return self

    @property
    def network(self) -> Network | None:
        """As a SandboxSpec has it. None if this table does not say."""
        if self.network_mode is None:
            return None
        return "open" if self.network_mode == "public" else tuple(self.allowed_hosts) or "none"


class Healthcheck(Table):
    command: str
    interval_sec: float = Field(default=5, ge=0)
    timeout_sec: Seconds = 30
    start_period_sec: float = Field(default=0, ge=0)
    start_interval_sec: float = Field(default=5, ge=0)
    retries: int = 3


class Environment(NetworkTable):
    docker_image: str | None = None
    build_timeout_sec: Seconds = 600
    os: str = "linux"
    cpus: float | None = None
    memory_mb: int | None = None
    storage_mb: int | None = None
    gpus: int | None = None
    gpu_types: list[str] = []
    tpu: dict[str, Any] | None = None
    workdir: str | None = None
    env: dict[str, str] = {}
    skills_dir: str | None = None
    mcp_servers: list[dict[str, Any]] = []
    healthcheck: Healthcheck | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_old_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        table = dict(table)
        for key in {"memory", "storage"} & table.keys():
            if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) *([KMG])(?:I?B)?", str(table.pop(key)).strip().upper())):
                raise ValueError(f'{key} is a size such as "2G" or "512M"')
            table.setdefault(f"{key}_mb", int(float(size[1]) * 1024 ** ("KMG".index(size[2]) - 1)))
        if (allowed := table.pop("allow_internet", None)) is not None:
            if not isinstance(allowed, bool):
                raise ValueError("allow_internet is true or false, without quotes")
            table.setdefault("network_mode", "public" if allowed else "no-network")
        return table


class Agent(NetworkTable):
    timeout_sec: Seconds | None = None
    user: User | None = None


class Hook(Table):
    command: str
    service: str = MAIN
    timeout_sec: Seconds = 60
    user: User | None = None


class Verifier(NetworkTable):
    timeout_sec: Seconds | None = None
    user: User | None = None
    env: dict[str, str] = {}
    environment_mode: Literal["shared", "separate"] | None = None
    environment: Environment | None = None
    collect: list[Hook] = []

    @model_validator(mode="after")
    def _settle_mode(self) -> "Verifier":
        if self.environment:
            if self.environment_mode == "shared":
                raise ValueError("a shared verifier has no environment of its own. Remove one of the two")
            self.environment_mode = "separate"
        return self


class Artifact(Table):
    source: str = Field(min_length=1)
    destination: str | None = None  # Names a place in Harbor's results. A verifier gets the artifact at `source`.
    exclude: list[str] = []
    service: str = MAIN

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        return {"source": given} if isinstance(given, str) else given

    @field_validator("source")
    @classmethod
    def _has_no_detour(cls, source: str) -> str:
        if ".." in PurePosixPath(source).parts:
            raise ValueError("an artifact's path cannot hold '..'")
        return re.sub("^/+", "/", str(PurePosixPath(source)))


class Step(Table):
    name: str
    agent: Agent = Agent()
    verifier: Verifier = Verifier()
    healthcheck: Healthcheck | None = None
    artifacts: list[Artifact] = []
    min_reward: float | dict[str, float] | None = None

    @field_validator("name")
    @classmethod
    def _names_a_folder(cls, name: str) -> str:
        if name in ("", ".", "..") or "/" in name:
            raise ValueError("a step's name is that of a folder in steps/")
        return name


class Solution(Table):
    env: dict[str, str] = {}


class TaskToml(Table):
    schema_version: str = "1.4"
    version: str | None = None  # The old name of `schema_version`.
    source: str | None = None
    task: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    environment: Environment = Environment()
    agent: Agent = Agent()
    verifier: Verifier = Verifier()
    solution: Solution = Solution()
    artifacts: list[Artifact] = []
    steps: list[Step] = []
    multi_step_reward_strategy: Literal["mean", "final"] = "mean"

    @field_validator("steps")
    @classmethod
    def _have_own_names(cls, steps: list[Step]) -> list[Step]:
        if len({step.name for step in steps}) < len(steps):
            raise ValueError("two steps have the same name")
        return steps
