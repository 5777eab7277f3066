"""The daemon's settings. docs/settings.md explains each."""

import math
import os
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from ..envs.load.settings import EnvSettings
from ..inference.settings import InferenceSettings
from ..pool.state import Limits
from ..protocol.addresses import normal_address
from ..protocol.frames import DEFAULT_ADDRESS, DEFAULT_TIMEOUT
from ..runtimes.settings import RuntimeSettings

DialectName = Literal["verifiers-0.2", "verifiers-0.3", "verifiers-0.4"]
_DEFAULTS = Limits()


def _worker_range(value: Any) -> Any:
    parts = value if isinstance(value, list | tuple) else str(value).split(":")
    try:
        low, high = (int(part) for part in (parts * 2 if len(parts) == 1 else parts))
    except (TypeError, ValueError):
        raise ValueError("write MIN:MAX, such as 1:8, or one number for a fixed pool") from None
    if not 0 <= low <= high <= 10_000:
        raise ValueError("write MIN:MAX with 0 <= MIN <= MAX <= 10000")
    if low == 0 < high:
        raise ValueError("MIN must be at least 1, as ready means that a worker is. 0:0 leaves it all to joined workers")
    return low, high


def _networks(value: Any) -> Any:
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    try:
        return [ip_network(each.strip(), strict=False) for each in text.split(",")] if value != [] else []
    except ValueError as error:
        raise ValueError(f"{error}. Write addresses and not names, such as 10.0.0.7 or 10.0.0.0/24") from None


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Address = Annotated[str, AfterValidator(normal_address)]
Size = Annotated[ByteSize, Field(gt=0)]


class EnvConfig(EnvSettings):
    """The settings of one environment. At the top of a file, all but `env` and `bind` apply to every one."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    bind: Address | None = None
    dialect: DialectName | None = None
    python: str | None = None
    workers: Annotated[tuple[int, int], BeforeValidator(_worker_range)] = Field(default_factory=lambda: (1, cpus()))
    slots: PositiveInt = Field(default=_DEFAULTS.slots, le=2**20)
    max_slots: PositiveInt | None = None
    max_queued: PositiveInt = _DEFAULTS.max_queued
    max_queued_bytes: Size = ByteSize(_DEFAULTS.max_queued_bytes)
    max_attempts: PositiveInt = _DEFAULTS.max_attempts
    timeout: PositiveFloat = Field(default=DEFAULT_TIMEOUT, le=1e9)
    stall_timeout: PositiveFloat = _DEFAULTS.stall_timeout
    start_timeout: PositiveFloat = _DEFAULTS.start_timeout
    shrink_after: NonNegativeFloat = _DEFAULTS.shrink_after
    recycle_after: PositiveInt | None = None
    max_memory: Size | None = None

    @model_validator(mode="after")
    def _cap_holds_target(self) -> Self:
        if self.max_slots is not None and self.max_slots < self.slots:
            if "slots" in self.model_fields_set:
                raise ValueError(f"max_slots ({self.max_slots}) is below slots ({self.slots}). Raise it, or drop it")
            self.slots = self.max_slots
        return self

    def limits(self) -> Limits:
        shared = {name: getattr(self, name) for name in Limits.__dataclass_fields__.keys() & type(self).model_fields}
        shared["max_slots"] = self.max_slots or 4 * self.slots
        return Limits(min_workers=self.workers[0], max_workers=self.workers[1], **shared)


class RaySettings(BaseModel):
    """Where and how `--launcher ray` places workers: `[ray]` in TOML."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    address: str = "auto"  # Of the cluster's head.
    advertise: Address | None = None  # Where the nodes reach the daemon.

    # What each worker asks of Ray.
    cpus: float = Field(default=1, ge=0)
    gpus: float = Field(default=0, ge=0)
    memory: Size | None = None
    resources: dict[str, PositiveFloat] = {}

    exclude: list[str] = []  # Patterns of files in the environment's folder that are not shipped.
    runtime_env: dict[str, Any] = {}
    state_dir: str | None = None  # On the nodes.

    @field_validator("address")
    @classmethod
    def _is_an_existing_cluster(cls, address: str) -> str:
        try:
            return address if address == "auto" else normal_address(address).removeprefix("tcp://")
        except ValueError:
            raise ValueError("write `auto`, or the HOST:PORT that `ray start --address` takes") from None

    @field_validator("runtime_env")
    @classmethod
    def _leaves_us_the_folder(cls, runtime_env: dict[str, Any]) -> dict[str, Any]:
        if "working_dir" in runtime_env:
            raise ValueError("the environment's folder is the working_dir. Ship more code with py_modules")
        return runtime_env


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    envs: dict[str, EnvConfig]
    bind: Address = DEFAULT_ADDRESS
    http: str | None = None
    keys: str | None = None
    allow: Annotated[list[IPv4Network | IPv6Network], BeforeValidator(_networks)] = []
    secrets: dict[str, list[str]] = {}  # For verifiers' clients: a variable, and the URLs that it may be sent to.
    launcher: Literal["local", "ray"] = "local"
    ray: RaySettings = Field(default_factory=RaySettings)
    state_dir: str | None = None
    drain_timeout: NonNegativeFloat = 60.0
    reconnect_timeout: NonNegativeFloat = 30.0
    max_replay_bytes: Annotated[ByteSize, Field(ge=0)] = ByteSize(2**30)
    record: Annotated[str, Field(min_length=1)] | None = None
    record_share: float = Field(default=1.0, ge=0, le=1)
    record_max_bytes: Size = ByteSize(10 * 2**30)
    record_tokens: bool = False
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_lower)] = "info"
    log_format: Literal["auto", "console", "json"] = "auto"
    model: InferenceSettings = InferenceSettings.model_validate({})
    sandbox: RuntimeSettings = Field(default_factory=RuntimeSettings)

    @field_validator("record_max_bytes")
    @classmethod
    def _holds_some_traces(cls, size: ByteSize) -> ByteSize:
        if size < 10_000:
            raise ValueError("that is too few bytes for a recording. Write the unit, such as 10GiB")
        return size


class WorkerSpec(BaseModel):
    """The settings that a template and its workers get."""

    name: str
    env: EnvConfig
    model: InferenceSettings
    sandbox: RuntimeSettings
    secrets: dict[str, list[str]]
    log_level: str
    log_format: str
    daemon: str
    run_dir: Path
    link: str  # The broker's address.
    key: dict[str, str] | None = None  # A ClientKey's fields, for a broker with CURVE.
    remote: bool = False  # The broker cannot kill it, so it lives on a lease.

    @classmethod
    def of(cls, config: Config, name: str, run_dir: Path, link: str) -> "WorkerSpec":
        shared = {field: getattr(config, field) for field in ("model", "sandbox", "secrets", "log_level", "log_format")}
        return cls(name=name, env=config.envs[name], daemon=run_dir.name, run_dir=run_dir, link=link, **shared)


def cpus(root: Path = Path("/")) -> int:
    """The cores that this process may use: its affinity, or its cgroup's quota if that is less."""
    return max(1, math.ceil(min([len(os.sched_getaffinity(0)), *_cgroup_quotas(root)])))


def _cgroup_quotas(root: Path) -> list[float]:
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        own = Path(name.lstrip("/"))
        for group in (mount / each for each in (own, *own.parents)):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            numbers = " ".join(_read(group / file) for file in files).split()
            if len(numbers) == 2 and numbers[0].isdigit():
                quotas.append(int(numbers[0]) / int(numbers[1]))
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
