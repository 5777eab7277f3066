"""The operator's choices: `[sandbox]` in TOML."""

from typing import Any

import pydantic
from pydantic import Field

from .spec import MIB, Size


class RuntimeSettings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)

    runtime: str | None = None  # None is bubblewrap
    max_open: int | None = Field(default=None, gt=0)  # across all workers
    create_concurrency: int = Field(default=64, gt=0)
    create_rate: float | None = Field(default=None, gt=0)  # a second
    delete_concurrency: int = Field(default=64, gt=0)
    delete_rate: float | None = Field(default=None, gt=0)
    max_output: Size = Field(default=MIB, gt=0)  # of each of a command's two streams
    options: dict[str, dict[str, Any]] = Field(default_factory=dict)  # by runtime: [sandbox.options.container]
