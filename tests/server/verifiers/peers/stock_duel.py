"""A verifiers 0.4 environment with two trained players on any taskset. The first wins a point from the second."""

import verifiers.v1 as vf
from verifiers.v1.runtimes import SubprocessConfig


class DuelConfig(vf.EnvConfig):
    first: vf.AgentConfig = vf.AgentConfig(runtime=SubprocessConfig())
    second: vf.AgentConfig = vf.AgentConfig(runtime=SubprocessConfig())


class Duel(vf.Env[DuelConfig]):
    async def run(self, task, agents):
        for agent, move, stake in ((agents.first, "first: open", 1.0), (agents.second, "second: answer", -1.0)):
            trace = await agent.run(task.with_data(prompt=move))
            trace.record_reward("won", stake)


__all__ = ["Duel"]
