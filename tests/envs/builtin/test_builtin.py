import asyncio
import re

import psutil
import pytest

from rolloutd.envs.builtin.arithmetic import Arithmetic
from rolloutd.envs.builtin.math import Math
from rolloutd.envs.testing import run_group, run_rollout, tool_call
from tests.envs.harness import eventually, load, serve


def test_arithmetic_is_seeded_and_right():
    tasks = load(Arithmetic).tasks
    assert tasks == load(Arithmetic).tasks != load(Arithmetic, options={"seed": 1}).tasks
    sums = [re.fullmatch(r"What is (\d+ [-+*] \d+)\?", task.prompt)[1] for task in tasks]
    assert [eval(text) for text in sums] == [task.answer for task in tasks]
    assert {text.split()[1] for text in sums} == {"+", "-", "*"}


@pytest.mark.parametrize(
    ("answer", "reply", "expected"),
    [(-5, "2 - 7 = -5.", 1), (-5, "5", 0), (-5, "10-5", 0), (1200, "It is 1,200", 1), (12, "120", 0), (12, "", 0)],
)
def test_arithmetic_reads_the_last_number(answer, reply, expected):
    assert run_rollout("arithmetic", {"prompt": "?", "answer": answer}, replies=[reply]).reward == expected


def test_guess_rewards_finding_and_finding_soonest():
    def tries(*numbers):
        return [*(tool_call("guess", number=number) for number in numbers), "done"]

    scripts = [tries(50, 20, 30), tries(30), ["no", "still no"], tries(1, 2, 3, 30)]
    traces = run_group("guess", {"prompt": "?", "answer": 30}, replies=scripts, options={"guesses": 3})
    assert [m["content"] for m in traces[0].messages if m["role"] == "tool"] == ["lower", "higher", "correct"]
    assert [trace.reward for trace in traces] == [1, 1.5, 0, 0]


def checkers():
    return [child for child in psutil.Process().children() if "math_checker" in " ".join(child.cmdline())]


MATH = [
    (r"\frac{1}{2}", "So it is 0.5", 1),
    ("x^2+2x+1", r"\boxed{(x+1)^2}", 1),
    ("Work.\n#### 1,200", r"\boxed{1200}", 1),
    (0.00001, r"\boxed{0.00001}", 1),
    (r"\$18", "A: 18", 1),
    (r"\text{Evelyn}", r"\boxed{\text{Evelyn}}", 1),
    ("18", r"17 or 18, so \boxed{17}", 0),
    ("18", "\ud800\0 no idea", 0),
]


async def test_math_compares_values_and_survives_its_checker():
    async with serve(Math, options={"checkers": 1, "check_seconds": 1}) as served:
        for answer, reply, expected in MATH:
            assert (await served.one({"problem": reply, "answer": answer})).reward == expected, reply

        endless = {"problem": r"\boxed{9^{9^{9^{9}}}}", "answer": "1"}
        trace = await served.one(endless)
        assert (trace.reward, trace.metrics) == (0, {"check_timed_out": 1})

        trace = await served.one({"problem": "1", "answer": "+".join([r"\frac{x}{(y+2)}"] * 2000)})
        assert (trace.reward, trace.error.code) == (None, "bad_reward")

        job = served.job(endless)
        cancelled = asyncio.create_task(served.runner.run(job))
        await eventually(lambda: job.phases == {0: "scoring"})
        cancelled.cancel()
        assert (await served.one({"problem": "2", "answer": "2"})).reward == 1

        (checker,) = checkers()
        checker.kill()
        assert (await served.one({"problem": "2", "answer": "2"})).reward == 1
    assert checkers() == []
