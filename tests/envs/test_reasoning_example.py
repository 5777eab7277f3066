"""examples/reasoning: reasoning-gym's puzzles, scored in a sandbox."""

import asyncio
import base64
import pickle

import pytest

from rolloutd.envs.load.finding import find_env
from rolloutd.envs.testing import run_group
from tests.envs.harness import load, serve
from tests.runtimes.local import need_bubblewrap
from tests.shared_data import ROOT

EXAMPLE = str(ROOT / "examples/reasoning/puzzles.py")


@pytest.mark.rig
def test_an_answer_that_is_code_neither_runs_nor_scores():
    need_bubblewrap()
    options = {"generators": ["spiral_matrix"], "count": 1, "seconds": 1}
    answer = load(find_env(EXAMPLE), options=options).tasks[0].answer
    replies = {
        f"<think>Hm.</think><answer>{answer}</answer>": 1,
        f"<think><answer>{answer}</answer>": 0,
        "<answer>entry['answer'].split()</answer>": 0,
        "<answer>__import__('os').write(1, b'1.0') and __import__('os')._exit(0)</answer>": 0,
        "<answer>9**9**9**9</answer>": 0,
    }
    traces = run_group(EXAMPLE, replies=list(replies), options=options, runtime="bubblewrap")
    assert [trace.reward for trace in traces] == list(replies.values())


@pytest.mark.slow
@pytest.mark.timeout(1800)
async def test_every_generator_that_scores_its_own_answer_1_gets_1():
    import reasoning_gym

    names = sorted(reasoning_gym.factory.DATASETS.keys() - {"composite"})
    cls, options = find_env(EXAMPLE), {"generators": names, "count": 1}
    tasks = load(cls, options=options).tasks
    own = [
        task
        for task in tasks
        if task.answer is not None
        and reasoning_gym.get_score_answer_fn(task.generator)(task.answer, pickle.loads(base64.b64decode(task.entry)))
        == 1
    ]
    two = asyncio.Semaphore(2)
    async with serve(cls, options={"generators": []}) as served:

        async def score(task):
            async with two:  # The endpoint echoes the prompt.
                return (await served.one(task.model_dump() | {"prompt": f"<answer>{task.answer}</answer>"})).reward

        rewards = await asyncio.gather(*map(score, own))
    print(f"{len(own)} of {len(names)} generators score their own answer 1")
    assert len(own) > 90
    assert [task.generator for task, reward in zip(own, rewards, strict=True) if reward != 1] == []
