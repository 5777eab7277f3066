"""mini-swe-agent, unmodified, repairs a function in a sandbox with no network. docs/agents.md says how to run it."""

import json
from pathlib import Path

from pydantic import BaseModel

from rolloutd.envs import Env, Rollout, Task, reward
from rolloutd.runtimes import SandboxSpec

OFFLINE = {
    "MSWEA_CONFIGURED": "1",  # Skips the questions at first start.
    "MSWEA_COST_TRACKING": "ignore_errors",  # The trainer's model has no price.
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",  # litellm would download these two lists.
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "true",
}


class Bug(Task):
    files: dict[str, str]
    probe: str  # Python that prints what the code does.
    expected: str  # Compared outside the sandbox, so the agent cannot read it, or pass by exiting early.


class Repair(Env[Bug]):
    class Options(BaseModel):
        venv: Path = Path(__file__).resolve().parents[2] / ".peers" / "agent"  # Holds mini-swe-agent.
        model: str = "openai/policy"  # Only picks the API that litellm speaks. Try anthropic/policy.

    max_turns = 20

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
        return SandboxSpec(mounts=[self.options.venv])

    async def rollout(self, task: Bug, r: Rollout):
        async with r.sandbox(keep=True) as box:
            for path, text in task.files.items():
                await box.write(path, text)
            # JSON is YAML, and a file holds a longer task than --task can.
            await box.write(".task.yaml", json.dumps({"run": {"task": task.prompt}}, ensure_ascii=False))
            mini = self.options.venv.absolute() / "bin" / "mini"
            settings = ["-c", "mini.yaml", "-c", ".task.yaml", "--model", self.options.model]
            await r.run_agent([mini, *settings, "--agent-class", "default"], sandbox=box, env=OFFLINE, timeout=600)

    @reward
    async def repaired(self, task: Bug, box) -> float:
        await box.kill_all()
        result = await box.run(["python3", "-c", task.probe], timeout=30)
        return float(result.stdout.strip() == task.expected)
