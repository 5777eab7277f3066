"""The long work as a taskset, and a verifiers 0.4 server for it. Usage: ADDRESS

The harness is a process of its own, whose CPU is not counted.
"""

import asyncio
import sys
from pathlib import Path
from typing import Any

import verifiers.v1 as vf
from stock_taskset import Local
from verifiers.v1.runtimes import ProgramResult


class ErrandData(vf.TaskData):
    turns: int
    tools: bool
    agent: bool


class Errand(vf.Task[ErrandData]):
    @vf.reward
    async def turns(self, trace: vf.Trace) -> float:
        return sum(node.sampled for node in trace.nodes)


class Errands(vf.Taskset[Errand, vf.TasksetConfig]):
    def load(self) -> list[Errand]:
        return [Errand(ErrandData(prompt="Begin.", turns=1, tools=False, agent=False), self.config.task)]


class Agent(vf.Harness[vf.HarnessConfig]):
    NEEDS_CONTAINER = EXECUTES_CODE = False

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: Any, data: ErrandData
    ) -> ProgramResult:
        words = [str(data.turns), *["tools"] * data.tools, *["stream"] * data.agent]
        variables = {"OPENAI_BASE_URL": endpoint, "OPENAI_API_KEY": secret}
        program = Path(__file__).with_name("long_agent.py")
        agent = await asyncio.create_subprocess_exec(sys.executable, program, *words, env=variables)
        return ProgramResult(exit_code=await agent.wait(), stdout="", stderr="")


class OneErrand(vf.Env[Local]):
    async def run(self, task: Errand, agents: Any) -> None:
        await agents.agent.run(task)


__all__ = ["Agent", "Errands", "OneErrand"]

if __name__ == "__main__":
    from verifiers.v1.serve import serve_env

    serve_env(address=sys.argv[1], max_workers=1, config_data={"taskset": {"id": "long_taskset"}}, elastic=False)
