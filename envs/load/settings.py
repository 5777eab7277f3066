"""What an operator sets for one environment."""

from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

BUDGET_NAMES = ("max_turns", "max_input_tokens", "max_output_tokens", "max_total_tokens", "max_seconds")


class EnvSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    env: str  # A built-in or installed name, file.py, file.py:Class or module:Class.
    tasks: str | None = None  # A file, a dataset's folder, or hf:NAME. It replaces the environment's own tasks.
    columns: dict[str, str] = {}  # From a task's field to the column that holds it.
    options: dict[str, Any] = {}

    # These override the environment's values, and no request can exceed them.
    max_turns: PositiveInt | None = None
    max_input_tokens: PositiveInt | None = None
    max_output_tokens: PositiveInt | None = None
    max_total_tokens: PositiveInt | None = None
    max_seconds: PositiveFloat | None = None

    reward_timeout: PositiveFloat | None = None  # Seconds. It overrides the environment's value.
