"""The two classes that an environment extends."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict

from ..protocol.trace import Message
from ..runtimes import SandboxSpec
from .rollout import Rollout
from .tools.tool import ToolLike


class Task(BaseModel):
    """One problem. Subclass it to add fields, such as the answer."""

    # Frozen, because all rollouts of a task in one worker share the object.
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    prompt: str | list[Message]


TaskT = TypeVar("TaskT", bound=Task)


class Env(Generic[TaskT]):
    """An environment: tasks, a way to attempt one, and rewards.

    One instance serves all of a worker's rollouts at once, so keep a rollout's state in local variables or `r.info`.
    """

    system_prompt: str | None = None
    tools: Sequence[ToolLike] = ()  # What the default `rollout` offers.
    task_file: str | Path | None = None  # Read in place of `tasks()`. Relative to the environment's own file.
    required_secrets: Sequence[str] = ()  # Variables that must be set. Their values are redacted.

    max_turns: int | None = None
    max_input_tokens: int | None = None
    max_output_tokens: int | None = None
    max_total_tokens: int | None = None
    max_seconds: float | None = None

    reward_timeout: float = 300.0  # Seconds for all of one rollout's rewards.
    tool_timeout: float | None = None  # Seconds for one tool call. The model is told of a late one.
    repeatable: bool = True  # False if a request must never run twice, even after its worker dies.

    sandbox: SandboxSpec | None = None
    keep_sandbox: bool = False  # Whether `r.sandbox()` stays open while rewards run.

    options: Any  # An instance of the nested pydantic model `Options`. It is set before `__init__` runs.

    def tasks(self) -> Iterable[TaskT | Mapping[str, Any]]:
        """The tasks, in the same order at every load."""
        return ()

    async def setup(self) -> None:
        """Runs once in each worker before its first rollout. Start threads, tasks and connections here."""

    async def teardown(self) -> None:
        """Runs when a worker stops in good order."""

    async def rollout(self, task: TaskT, r: Rollout) -> None:
        """One attempt at `task`."""
        await r.chat(tools=self.tools).send(task.prompt)

    def reference_reply(self, task: TaskT) -> str | Sequence[str | Message] | None:
        """A reply to `task` that deserves full marks, or a list with one for each turn. `rolloutd check` scores it."""
        return None

    def sandbox_for(self, task: TaskT) -> SandboxSpec | None:
        """The sandbox that `task` needs. Override it to refine `sandbox` by the task's fields."""
        return self.sandbox
