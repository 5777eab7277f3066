"""An environment in which a preset edits a file. Each task names its own agent."""

from rolloutd.envs import AgentPreset, Env, Rollout, SandboxSpec, Task, reward

BEFORE, AFTER = "x = 1\ny = 2\n", "x = 3\ny = 4\n"


class Edit(Task):
    agent: AgentPreset
    env: dict[str, str] = {}
    submits: bool = False


class Editing(Env[Edit]):
    def tasks(self):
        return [Edit(prompt="Fix a.py", agent=AgentPreset("codex", "/nowhere"))]

    async def rollout(self, task: Edit, r: Rollout):
        async def submit() -> str:
            """Hand in the work."""
            r.stop()
            return "Thanks."

        async with r.sandbox(SandboxSpec(mounts=[task.agent.folder]), keep=True) as box:
            await box.write("a.py", BEFORE)
            result = await r.run_agent(task.agent, sandbox=box, env=task.env, tools=[submit] * task.submits)
            r.info["exit_code"] = result.exit_code

    @reward
    async def edited(self, box) -> float:
        return float(await box.read("a.py") == AFTER.encode())
