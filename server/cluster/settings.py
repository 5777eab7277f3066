"""Where and how `--launcher ray` places workers: `[ray]` in TOML."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ByteSize, ConfigDict, Field, PositiveFloat, field_validator

from ...protocol.addresses import normal_address


class RaySettings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    address: str = "auto"  # Of the cluster's head.
    advertise: Annotated[str, AfterValidator(normal_address)] | None = None  # Where the nodes reach the daemon.

    # What each worker asks of Ray.
    cpus: float = Field(default=1, ge=0)
    gpus: float = Field(default=0, ge=0)
    memory: Annotated[ByteSize, Field(gt=0)] | None = None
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
