"""A verifiers 0.4 environment with two agents on any taskset. Only the first is trained."""

import verifiers.v1 as vf
from verifiers.v1.runtimes import SubprocessConfig


class PairConfig(vf.EnvConfig):
    solver: vf.AgentConfig = vf.AgentConfig(runtime=SubprocessConfig())
    critic: vf.AgentConfig = vf.AgentConfig(runtime=SubprocessConfig())


class Pair(vf.Env[PairConfig]):
    async def setup(self, agents):
        agents.critic.trainable = False

    async def run(self, task, agents):
        await agents.solver.run(task)
        await agents.critic.run(task.with_data(prompt="Say nothing of it."))


__all__ = ["Pair"]
