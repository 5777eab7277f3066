"""What an environment's author writes against."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..protocol.errors import Failure
    from ..protocol.trace import Trace
    from ..runtimes import Sandbox, SandboxSpec
    from .agent.presets import AgentPreset
    from .answers import final_answer
    from .chat import Chat
    from .env import Env, Task
    from .judging import judge
    from .limits import Limit
    from .rewards import NOT_APPLICABLE, group_reward, metric, reward
    from .rollout import Rollout
    from .tools.functions import ToolError
    from .tools.mcp import MCPTools
    from .tools.server import ToolServer
    from .tools.terminal import Terminal
    from .tools.tool import Tool

__all__ = [
    "NOT_APPLICABLE",
    "AgentPreset",
    "Chat",
    "Env",
    "Failure",
    "Limit",
    "MCPTools",
    "Rollout",
    "Sandbox",
    "SandboxSpec",
    "Task",
    "Terminal",
    "Tool",
    "ToolError",
    "ToolServer",
    "Trace",
    "final_answer",
    "group_reward",
    "judge",
    "metric",
    "reward",
]

# Names load on first use, because the broker imports `envs.load.settings` and wants none of the rest.
_HOMES = {
    "NOT_APPLICABLE": ".rewards",
    "AgentPreset": ".agent.presets",
    "Chat": ".chat",
    "Env": ".env",
    "Failure": "..protocol.errors",
    "Limit": ".limits",
    "MCPTools": ".tools.mcp",
    "Rollout": ".rollout",
    "Sandbox": "..runtimes",
    "SandboxSpec": "..runtimes",
    "Task": ".env",
    "Terminal": ".tools.terminal",
    "Tool": ".tools.tool",
    "ToolError": ".tools.functions",
    "ToolServer": ".tools.server",
    "Trace": "..protocol.trace",
    "final_answer": ".answers",
    "group_reward": ".rewards",
    "judge": ".judging",
    "metric": ".rewards",
    "reward": ".rewards",
}

if not TYPE_CHECKING:  # Otherwise a type checker would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name], __name__), name)

    def __dir__() -> list[str]:
        return __all__
