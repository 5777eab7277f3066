"""The single-turn work as a taskset, and verifiers 0.4's pool for it. Usage: ADDRESS WORKERS [SLOTS]

With SLOTS the pool starts with one worker, and grows. The harness runs in the worker and keeps its connections, since
verifiers' own harnesses start a process for each rollout.
"""

import functools
import os
import sys
from typing import Any

import aiohttp
import verifiers.v1 as vf
from verifiers.v1.runtimes import ProgramResult, SubprocessConfig


class QuestionData(vf.TaskData):
    answer: str


class Question(vf.Task[QuestionData]):
    @vf.reward
    async def correct(self, trace: vf.Trace) -> float:
        trace.record_metric("pid", os.getpid())
        return float(trace.last_reply.endswith(self.data.answer))


class Questions(vf.Taskset[Question, vf.TasksetConfig]):
    def load(self) -> list[Question]:
        return [Question(QuestionData(prompt="What is 6 * 7?", answer="42"), self.config.task)]


@functools.cache
def connections() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())


class InProcess(vf.Harness[vf.HarnessConfig]):
    NEEDS_CONTAINER = EXECUTES_CODE = False

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: Any, data: QuestionData
    ) -> ProgramResult:
        chat = {"model": ctx.model, "messages": [{"role": "user", "content": data.prompt}]}
        bearer = {"Authorization": f"Bearer {secret}"}
        async with connections().post(f"{endpoint}/chat/completions", json=chat, headers=bearer) as response:
            await response.read()
        return ProgramResult(exit_code=int(not response.ok), stdout="", stderr="")


class Local(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig(runtime=SubprocessConfig())  # The default is a hosted one.


class OneAgent(vf.Env[Local]):
    async def run(self, task: Question, agents: Any) -> None:
        await agents.agent.run(task)


__all__ = ["InProcess", "OneAgent", "Questions"]

if __name__ == "__main__":
    from verifiers.v1.serve import serve_env

    growth = {"multiplex": int(sys.argv[3])} if sys.argv[3:] else {"elastic": False}
    config = {"taskset": {"id": "stock_taskset"}}
    serve_env(address=sys.argv[1], max_workers=int(sys.argv[2]), config_data=config, **growth)
