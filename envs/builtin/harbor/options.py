"""What the operator sets with `--option`."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, field_validator, model_validator

from ....runtimes import SandboxSpec
from ...agent.presets import AgentPreset


class HarborOptions(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    include: list[str] = []  # names or patterns
    exclude: list[str] = []
    exclude_from: str | None = Field(default=None, exclude=True)  # The tasks' fingerprint covers its effect.
    secrets: list[str] = []  # the host's variables that a task may read
    force_build: bool = False
    sandbox: SandboxSpec = SandboxSpec()

    agent: str | None = None
    agent_folder: str | None = None
    agent_args: list[str] = []
    system_prompt: str = "Do the task with the `bash` and `edit` tools. When it is done, reply without calling a tool."
    command_timeout: PositiveFloat = 300
    max_output: PositiveInt = Field(default=16_000, ge=2)

    weights: dict[str, float] = {}
    unreached_steps: Literal["zero", "skip"] = "zero"
    no_verdict: Literal["compare", "error"] = "compare"

    @field_validator("include", "exclude", "secrets", mode="before")
    @classmethod
    def _from_commas(cls, given: Any) -> Any:
        if isinstance(given, str) and not given.lstrip().startswith("["):
            return [name.strip() for name in given.split(",") if name.strip()]
        return given

    @model_validator(mode="after")
    def _agent_is_whole(self) -> "HarborOptions":
        if not self.preset and (self.agent_folder or self.agent_args):
            raise ValueError("agent_folder and agent_args need `agent`, such as claude-code")
        return self

    @property
    def preset(self) -> AgentPreset | None:
        if self.agent and not self.agent_folder:
            raise ValueError(f"give the folder where {self.agent} is installed as agent_folder")
        return AgentPreset(self.agent, self.agent_folder or "", self.agent_args) if self.agent else None
