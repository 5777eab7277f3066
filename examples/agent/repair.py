"""A coding agent, unmodified, repairs a function in a sandbox with no network. docs/agents.md says how to run it."""

from pathlib import Path

from pydantic import BaseModel

from rolloutd.envs import AgentPreset, Env, Rollout, Task, reward
from rolloutd.runtimes import SandboxSpec


class Bug(Task):
    files: dict[str, str]
    probe: str  # Python that prints what the code does.
    expected: str  # Compared outside the sandbox, so the agent cannot read it, or pass by exiting early.


class Repair(Env[Bug]):
    class Options(BaseModel):
        agent: AgentPreset | None = None  # By default mini-swe-agent, as the next two options give it.
        venv: Path = Path(__file__).resolve().parents[2] / ".peers" / "agent"
        model: str = "openai/policy"  # Only picks the API that litellm speaks. Try anthropic/policy.

    max_turns = 20

    @property
    def agent(self):
        return self.options.agent or AgentPreset("mini-swe-agent", self.options.venv, ["--model", self.options.model])

    def tasks(self):
        source = "def median(values):\n    ordered = sorted(values)\n    return ordered[len(ordered) // 2]\n"
        return [
            Bug(
                prompt="median() in stats.py is wrong for lists of even length. Fix it.",
                files={"stats.py": source},
                probe="from stats import median; print([float(median(v)) for v in ([3, 1, 2], [4, 1, 3, 2], [7, 9])])",
                expected="[2.0, 2.5, 8.0]",
            )
        ]

    def sandbox_for(self, task: Bug):
        return SandboxSpec(mounts=[self.agent.folder])

    async def rollout(self, task: Bug, r: Rollout):
        async with r.sandbox(keep=True) as box:
            for path, text in task.files.items():
                await box.write(path, text)
            await r.run_agent(self.agent, sandbox=box, timeout=600)

    @reward
    async def repaired(self, task: Bug, box) -> float:
        await box.kill_all()
        result = await box.run(["python3", "-c", task.probe], timeout=30)
        return float(result.stdout.strip() == task.expected)
