"""The rough day's work as a taskset, and verifiers 0.4's pool for it. Usage: ADDRESS WORKERS

The harness runs in the worker. verifiers leaves retries to it, so it retries every 5xx until the engine is back.
"""

import asyncio
import random
import sys
from typing import Any

import verifiers.v1 as vf
from rough_work import use_tool
from stock_taskset import Local, connections
from verifiers.v1.runtimes import ProgramResult


class ErrandData(vf.TaskData):
    seed: int
    turns: int
    poison: bool


class Errand(vf.Task[ErrandData]):
    @vf.reward
    async def turns(self, trace: vf.Trace) -> float:
        return sum(node.sampled for node in trace.nodes)


class Errands(vf.Taskset[Errand, vf.TasksetConfig]):
    def load(self) -> list[Errand]:
        return [Errand(ErrandData(prompt="task 0.", seed=0, turns=1, poison=False), self.config.task)]


class Patient(vf.Harness[vf.HarnessConfig]):
    NEEDS_CONTAINER = EXECUTES_CODE = False

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: Any, data: ErrandData
    ) -> ProgramResult:
        messages = [{"role": "user", "content": data.prompt}]
        for turn in range(data.turns):
            messages.append(await _ask(endpoint, secret, {"model": ctx.model, "messages": messages}))
            messages.append({"role": "user", "content": await use_tool(data.seed, turn, data.poison)})
        return ProgramResult(exit_code=0, stdout="", stderr="")


async def _ask(endpoint: str, secret: str, chat: dict[str, Any]) -> dict[str, Any]:
    while True:
        bearer = {"Authorization": f"Bearer {secret}"}
        async with connections().post(f"{endpoint}/chat/completions", json=chat, headers=bearer) as response:
            if response.status < 500:
                response.raise_for_status()
                return (await response.json())["choices"][0]["message"]
        await asyncio.sleep(random.uniform(0.5, 1))


class OneErrand(vf.Env[Local]):
    async def run(self, task: Errand, agents: Any) -> None:
        await agents.agent.run(task)


__all__ = ["Errands", "OneErrand", "Patient"]

if __name__ == "__main__":
    from verifiers.v1.serve import serve_env

    config = {"taskset": {"id": "rough_taskset"}}
    serve_env(address=sys.argv[1], max_workers=int(sys.argv[2]), config_data=config, elastic=False)
