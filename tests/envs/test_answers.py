import pytest
from aiohttp import web

from rolloutd.envs import final_answer, judge
from rolloutd.envs.testing import run_rollout
from tests.envs.harness import Base, serve


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (" 5\n", "5"),
        ("<think>4</think>\n5", "5"),
        ("It's 4, I'd say.</think>It's 5", "It's 5"),
        ("<think>4", ""),
        ("<think>3</think>4<think>or is it", ""),
        ("<think>I end with `</think>`, so 4", ""),
        ("<think>```python\n4</think>```python\n5\n```", "```python\n5\n```"),
        ("```python\n4\n</think>\n```python\n5\n```", "```python\n5\n```"),
        ("<think>4</think>```\nx = 'a</think>b<think>'\n```", "```\nx = 'a</think>b<think>'\n```"),
        ("    return s.split('a</think>b')", "return s.split('a</think>b')"),
        ("<|channel>thought\n4<channel|>5", "5"),
        ("<|channel>thought\n4", ""),
        ("<scratchpad>4", ""),
        ("[THINK]4[/THINK]5", "5"),
        ("<|channel|>analysis<|message|>4<|end|><|start|>assistant<|channel|>final<|message|>5", "5"),
        ("<think><answer>4</answer></think>5", "5"),
        ("<answer>4</answer> no, <answer> 5 </answer> in <answer></answer> tags", "5"),
        ("So <answer>5", "5"),
    ],
)
def test_the_answer_follows_the_reasoning(reply, answer):
    assert final_answer(reply) == answer


@pytest.mark.parametrize(
    ("message", "reward"),
    [
        ({"content": "Maybe 5"}, 0),
        ({"content": "It is 5, since"}, 0),
        ({"content": r"Adding gives \boxed{5}. This shows that"}, 1),
        ({"content": r"Adding gives \boxed{5"}, 0),
        ({"content": r"Adding gives \boxed{5}, but that ignores"}, 0),
        ({"content": r"Okay, adding gives \boxed{5}. Then"}, 0),
        ({"content": r"Adding gives \boxed{5}. Wait"}, 0),
        ({"content": r"<think>Adding gives \boxed{5}. This shows that"}, 0),
        ({"content": "", "reasoning_content": "Maybe 5"}, 0),
        ({"content": "4?</think>It is 5, since"}, 1),
        ({"content": "It is 5, since", "reasoning_content": "4?"}, 1),
    ],
)
def test_a_cut_off_reply_has_an_answer_only_if_it_is_no_draft(message, reward):
    trace = run_rollout("arithmetic", {"prompt": "?", "answer": 5}, replies=[message | {"finish_reason": "length"}])
    assert (trace.reward, trace.completion) == (reward, message["content"])


class Judged(Base):
    good = judge("Is it good?")


def test_a_judge_sees_no_reasoning_and_its_own_is_no_verdict():
    trace = run_rollout(Judged, replies=["<think>a draft</think>final", "<think>Hm.</think>yes"])
    assert trace.reward == 1 and "a draft" not in trace.branches[0].messages[0]["content"]
    trace = run_rollout(Judged, replies=["final", "<think>\nVERDICT: yes"], allow_errors=True)
    assert trace.error.code == "bad_verdict"


async def test_a_reply_too_long_for_the_judge_gets_the_worst_verdict():
    def reply(body):
        prompt = body["messages"][-1]["content"]
        if len(prompt) > 2000:
            return web.json_response({"error": {"message": "This model's maximum context length is 8"}}, status=400)
        return "VERDICT: yes" if "VERDICT" in prompt else prompt * 100

    async with serve(Judged, reply) as served:
        short, long = await served.one({"prompt": "a"}), await served.one({"prompt": "a" * 50})
    assert (short.reward, long.reward, long.metrics) == (1, 0, {"too_long_to_judge": 1})
