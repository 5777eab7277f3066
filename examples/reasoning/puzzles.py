"""Puzzles from reasoning-gym, scored in a sandbox because some of its scorers evaluate the reply.

pip install reasoning-gym
rolloutd check examples/reasoning/puzzles.py --option 'generators=["countdown", "n_queens"]'
"""

import base64
import json
import pickle
from pathlib import Path
from typing import Any

import reasoning_gym
from pydantic import BaseModel, PositiveFloat, PositiveInt

from rolloutd.envs import Env, Rollout, SandboxSpec, Task, Trace, final_answer, reward

SCORER = Path(__file__).with_name("scorer.py").read_text()


class Puzzle(Task):
    generator: str
    answer: str | None  # Some generators accept many answers, and give none.
    entry: str  # Pickled, since scorers need its tuples and fractions. Only the sandbox unpickles it.


class Puzzles(Env[Puzzle]):
    class Options(BaseModel):
        generators: list[str] = ["countdown", "knights_knaves", "spiral_matrix"]
        count: PositiveInt = 20  # Tasks from each generator.
        seed: int = 0
        settings: dict[str, dict[str, Any]] = {}  # By generator, such as {"countdown": {"max_numbers": 4}}.
        seconds: PositiveFloat = 10  # Of CPU, to score one reply.

    options: Options
    system_prompt = "Think it through. Then give only the final answer, as <answer>your answer</answer>."
    sandbox = SandboxSpec(network="none")

    def tasks(self):
        for name in self.options.generators:
            settings = self.options.settings.get(name, {})
            for entry in reasoning_gym.create_dataset(
                name, size=self.options.count, seed=self.options.seed, **settings
            ):
                pickled = base64.b64encode(pickle.dumps(entry)).decode()
                yield Puzzle(prompt=entry["question"], generator=name, answer=entry["answer"], entry=pickled)

    def reference_reply(self, task: Puzzle) -> str | None:
        return None if task.answer is None else f"<answer>{task.answer}</answer>"

    @reward
    async def score(self, task: Puzzle, trace: Trace, r: Rollout) -> float:
        if not (answer := final_answer(trace)):
            return 0.0
        order = {
            "generator": task.generator,
            "settings": self.options.settings.get(task.generator, {}),
            "entry": task.entry,
            "answer": answer,
            "seconds": self.options.seconds,
        }
        async with r.sandbox() as box:
            command = ["python3", "-I", "-c", SCORER]
            result = await box.run(command, stdin=json.dumps(order), env={"OPENBLAS_NUM_THREADS": "1"}, timeout=240)
        ready, _, score = result.stdout.partition("\n")
        if ready != "ready":  # The scorer has not seen the reply yet, so the fault is ours, and the rollout an error.
            raise RuntimeError(f"the scorer did not start. The sandbox needs reasoning-gym. {result.stderr[-1000:]}")
        if not score:  # The reply made the scorer raise, or run out of time or memory.
            r.info["outcome"] = result.stderr[-300:] or f"the scorer ended with status {result.exit_code}"
        return float(score or 0)
