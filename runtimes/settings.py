"""The operator's choices: `[sandbox]` in TOML."""

from typing import Any

import pydantic
from pydantic import Field

from .spec import GIB, MIB, Size


class RuntimeSettings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)

    runtime: str | None = None  # None is bubblewrap
    max_open: int | None = Field(default=None, gt=0)  # across all workers
    create_concurrency: int = Field(default=64, gt=0)
    create_rate: float | None = Field(default=None, gt=0)  # a second
    delete_concurrency: int = Field(default=64, gt=0)
    delete_rate: float | None = Field(default=None, gt=0)
    max_output: Size = Field(default=MIB, gt=0)  # of each of a command's two streams
    cache_dir: str | None = None  # for prepared disks. None: rolloutd/disks in the user's cache folder
    cache_size: Size = Field(default=50 * GIB, gt=0)
    prepare_concurrency: int = Field(default=4, gt=0)  # on one machine
    prepare_retry_after: float = Field(default=600, ge=0)  # seconds for which a failed preparation is not repeated
    images: dict[str, str] = Field(default_factory=dict)  # an image's name or pattern: the image to use in its place
    setup_env: dict[str, str] = Field(default_factory=dict)  # variables for builds and `setup` only, such as a proxy
    options: dict[str, dict[str, Any]] = Field(default_factory=dict)  # by runtime: [sandbox.options.container]
